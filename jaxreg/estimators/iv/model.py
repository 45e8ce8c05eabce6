"""Two-stage least squares on a data frame, and the Anderson-Rubin test of such a fit."""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, override

import numpy as np
import scipy.special
from jaxtyping import Float

from jaxreg.data.model_spec import ColumnRoles
from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.estimators.iv.reduced_form import SHAPES, ReducedForm
from jaxreg.estimators.iv.stages import FirstStage, Instruments, Stages, assess_instruments
from jaxreg.estimators.least_squares import fit_problem, warn_about_fit
from jaxreg.estimators.reweighted import GroupedInput, ReweightedEstimator
from jaxreg.formula.design import Design
from jaxreg.formula.parse import split_instruments
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.status import Status
from jaxreg.kernels.tolerances import get_weak_instrument_threshold
from jaxreg.results.estimates import Estimates, compute_t_tests, get_critical_value
from jaxreg.results.fit import Fit
from jaxreg.results.report import Report
from jaxreg.results.summary import format_quantiles
from jaxreg.results.tables import Table, TextColumn, make_group_table
from jaxreg.runtime.threads import run_in_worker


@dataclass(frozen=True, eq=False)
class IvEstimates(Estimates):
    """`Estimates` with the statistics of the first stage."""

    first_stage: FirstStage


@dataclass(frozen=True, eq=False)
class TwoStageLeastSquares(ReweightedEstimator):
    """The `Estimator` of an instrumental-variables fit."""

    instruments: Instruments

    @override
    def estimate(self, fit: Fit, sample: Sample) -> Float[np.ndarray, "g k"]:
        return Stages.from_sample(sample, self.instruments).solve().coef[:, 0]

    @override
    def linearize(self, fit: Fit) -> LinearProblem:
        return Stages.from_sample(fit.sample, self.instruments).make_second_stage(
            fit.predictor.theta
        )


@dataclass(frozen=True, eq=False, repr=False)
class IVFit(Fit):
    """A `Fit` by `iv`, whose last terms are the endogenous ones.

    Where the status is "weak_instruments", t tests and intervals are NaN. A single endogenous term
    then has, in `tidy()`, the larger p-value of `anderson_rubin` and the t test, and the hull of
    their confidence sets.

    Attributes:
        first_stage: A table of the instruments' strength for each endogenous term.

    Example:
        >>> z = np.arange(20.0)
        >>> fit = iv("y ~ 1 | x ~ z", {"z": z, "x": z + np.cos(z), "y": 2 * z + np.sin(z)})
        >>> fit.first_stage.term.tolist()
        ['x']
    """

    estimator: TwoStageLeastSquares
    estimates: IvEstimates

    @property
    def _endogenous_terms(self) -> list[str]:
        return self.terms[self.estimator.instruments.exogenous_count :]

    @cached_property
    def _reduced_form(self) -> ReducedForm:
        return ReducedForm(
            Stages.from_sample(self.sample, self.estimator.instruments), self.estimator.covariance
        )

    @property
    def first_stage(self) -> Table:
        """A row per endogenous term: the classical F test, `effective_f` and `partial_r2`."""
        stage, terms = self.estimates.first_stage, self._endogenous_terms
        count, df = (
            a[:, None].repeat(len(terms), 1) for a in (stage.instrument_count, stage.first_stage_df)
        )
        columns = {
            "term": TextColumn.cycle(terms, len(count)),
            "f_statistic": stage.f_statistic,
            "df": count,
            "df_resid": df,
            "p_value": scipy.special.fdtrc(count, df, stage.f_statistic),
            "effective_f": stage.effective_f,
            "partial_r2": stage.partial_r2,
        }
        return make_group_table(self.sample, columns, len(terms))

    @override
    def compute_reference(self, concentration: Any, groups: Any, restriction_count: Any = 1) -> Any:
        """Return no degrees of freedom, and so no test, where the instruments are weak."""
        df, scale = super().compute_reference(concentration, groups, restriction_count)
        return np.where(_find_weak(self.estimates.first_stage)[groups], np.nan, df), scale

    def _compute_tests(self, level: float) -> tuple[list[str], dict[str, np.ndarray]]:
        names, tests = super()._compute_tests(level)
        is_weak, estimate = _find_weak(self.estimates.first_stage), self.estimates.coef[:, -1]
        tests["statistic"][is_weak] = np.nan
        is_weak &= np.isfinite(estimate)
        if is_weak.any() and len(self._endogenous_terms) == 1 and self.sample.has_rows:
            columns = anderson_rubin(self, level=level).columns
            # The two tests err in opposite tails, so switching on F would add their errors.
            estimates, groups = self.estimates, np.arange(len(is_weak))[:, None]
            df, _ = Fit.compute_reference(self, estimates.concentration, groups)
            t_tests = compute_t_tests(estimates.coef, estimates.se, df, level)
            for name in ("p_value", "conf_low", "conf_high"):
                widen = np.minimum if name == "conf_low" else np.maximum
                tests[name][is_weak, -1] = widen(columns[name], t_tests[name][:, -1])[is_weak]
        return names, tests

    def _get_statistics(self) -> dict[str, np.ndarray]:
        stage = self.estimates.first_stage
        extra_count = stage.instrument_count - len(self._endogenous_terms)
        return super()._get_statistics() | {
            "effective_f": stage.effective_f.min(1),
            "overid_statistic": stage.overid_statistic,
            "overid_p_value": scipy.special.chdtrc(extra_count, stage.overid_statistic),
        }

    def _get_notes(self) -> list[str]:
        (f_statistic,) = format_quantiles(self.estimates.first_stage.effective_f.min(1), [0.5], 4)
        label = "Effective" if self.groups is None else "Median effective"
        return [
            f"Instrumented: {', '.join(self._endogenous_terms)}. {label} F: {f_statistic}.",
            *self.notes,
        ]


def _find_weak(stage: FirstStage) -> np.ndarray:
    threshold = get_weak_instrument_threshold(stage.instrument_count - stage.effective_f.shape[1])
    return ~(stage.effective_f.min(1) >= threshold)


def iv(
    formula: str,
    data: Any,
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    vcov: str | None = None,
    cluster: str | Sequence[str] | None = None,
    *,
    lags: int | None = None,
    order: str | None = None,
    df: str = "effective",
    panel: tuple[str, str] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> IVFit:
    """Fit a linear model with endogenous terms by two-stage least squares, or one for each group.

    Args:
        formula: Such as `"lwage ~ exper | region | educ ~ nearc4"`: the exogenous terms, any fixed
            effects, and then the endogenous terms and their excluded instruments.
        data: A pandas, Polars or Arrow table, or a dict of columns. With `by`, also a Dask
            DataFrame.
        by: The columns whose combinations are fitted separately.
        weights: A column of weights. Rows of weight zero are dropped.
        vcov: The covariance type, with the choices and the default of `ols`.
        cluster: One or two columns, for clustered errors, as in `ols`.
        lags: With `vcov="NW"`, the maximum lag. The default is that of `ols`.
        order: With `vcov="NW"`, the time column. The default is the row order.
        df: "effective" for each estimate's own degrees of freedom under robust errors, or
            "conventional" for rows minus terms, or clusters minus one.
        panel: The unit and time columns, for `lag(x, 1)`, `lead` and `diff` in `formula`.
        functions: Additional elementwise functions that the formula may call, by name.

    Returns:
        An `IVFit`. A group whose first stage is too weak for t tests gets a status.

    Raises:
        ValueError: If there are fewer instruments than endogenous terms, a term has two roles, or
            the formula, a column or an option is invalid.
        TypeError: If an argument has an unsupported type.

    Example:
        >>> z = np.arange(20.0)
        >>> data = {"z": z, "x": z + np.cos(z), "y": 2 * z + np.sin(z)}
        >>> iv("y ~ 1 | x ~ z", data).coef[1].round(1)
        np.float64(2.0)
    """
    roles = ColumnRoles.from_arguments(by, weights, cluster, order, panel, can_absorb_slopes=True)
    source = GroupedInput(data, roles, "iv")
    head, effects, *tails = split_instruments(formula)
    outcome = head.partition("~")[0]
    endogenous, excluded = (
        roles.parse(f"{outcome} ~ 0 + {text}", source.frame).terms for text in tails
    )
    parsed = roles.parse(f"{head} + {tails[0]} {effects}", source.frame)
    exogenous = tuple(term for term in parsed.terms if term not in endogenous)
    explicit = roles.parse(f"{head} + 1", source.frame).terms
    for term in (*endogenous, *excluded):
        if term and [*explicit, *endogenous, *excluded].count(term) > 1:
            raise ValueError(
                f"The term {':'.join(factor.text for factor in term)} has two roles in "
                f"{formula!r}; make it exogenous, endogenous or an instrument."
            )
    parsed = replace(parsed, text=formula, terms=(*exogenous, *endogenous, *excluded))
    covariance = roles.parse_covariance(vcov, lags, df, parsed)
    fit_sample = partial(_fit_sample, len(exogenous), len(endogenous), covariance)
    fit = source.fit(parsed, covariance, functions, fit_sample)
    warn_about_fit(fit)
    return fit


def _select_terms(design: Design, terms: Any) -> Design:
    factors = {factor for term in terms for factor in term}
    return replace(
        design, terms=terms, categories={f: c for f, c in design.categories.items() if f in factors}
    )


def _fit_sample(
    exogenous_count: int, endogenous_count: int, covariance: CovarianceSpec, whole: Sample
) -> IVFit:
    """Fit a sample whose terms are the exogenous, the endogenous and the instruments."""
    terms, end = whole.design.terms, exogenous_count + endogenous_count
    sample = replace(whole, design=_select_terms(whole.design, terms[:end]))
    instruments = Instruments(
        _select_terms(whole.design, terms[:exogenous_count] + terms[end:]),
        len(_select_terms(whole.design, terms[:exogenous_count]).names),
    )
    names = sample.design.names[instruments.exogenous_count :]
    if instruments.excluded_count < len(names) or not names:
        raise ValueError(
            f"Too few instruments: the endogenous columns {names[:30]} need at least as many "
            f"excluded ones, and have {instruments.design.names[instruments.exogenous_count :]}."
        )
    stages = Stages.from_sample(sample, instruments)
    solution = stages.solve()
    coef, details = solution.description.solution[:, 0], solution.description
    is_centered = LinearProblem.from_parts(
        sample, stages.whole.grouping, stages.whole.within
    ).spans_constant()
    linear = fit_problem(stages.make_second_stage(coef), covariance, is_centered=is_centered)
    stage = assess_instruments(stages, coef, covariance, linear.estimates)
    values = {field.name: getattr(linear.estimates, field.name) for field in fields(Estimates)}
    values["within_tss"] = np.where(
        is_centered, details.centered_tss[:, 0], details.uncentered_tss[:, 0]
    )
    values["tss"] = values["tss"] if sample.effects else values["within_tss"] + 0 * values["rss"]
    is_weak = _find_weak(stage) & np.isfinite(values["se"][:, -1]) & (values["rss"] > 0)
    values["status"] = np.where(is_weak, np.int8(Status.WEAK_INSTRUMENTS), values["status"])
    return IVFit(
        TwoStageLeastSquares("2SLS", covariance, instruments),
        linear.vcov_type,
        linear.names,
        sample,
        IvEstimates(**values, first_stage=stage),
        replace(linear.predictor, sample=sample),  # type: ignore[type-var]
        linear.notes,
    )


@dataclass(frozen=True, eq=False, repr=False)
class AndersonRubin(Report):
    """The result of `anderson_rubin`.

    Attributes:
        fit: The tested fit.
        columns: The columns of `tidy()`, each with a value per group.

    Example:
        >>> z = np.arange(20.0)
        >>> fit = iv("y ~ 1 | x ~ z", {"z": z, "x": z + np.cos(z), "y": 2 * z + np.sin(z)})
        >>> anderson_rubin(fit).tidy()["shape"].tolist()
        ['interval']
    """

    fit: IVFit
    columns: dict[str, Any]

    def tidy(self) -> Table:
        """Return a row per group: the F test and, for one endogenous term, the confidence set.

        The set runs from `conf_low` to `conf_high`, which may be infinite. If its `shape` is
        "union", the values from `gap_low` to `gap_high` are excluded. It is "empty" if every value
        is rejected, which is evidence against the instruments.
        """
        return make_group_table(self.fit.sample, self.columns)


def anderson_rubin(
    fit: IVFit, null: float | Sequence[float] = 0, *, level: float = 0.95
) -> AndersonRubin:
    """Test the endogenous coefficients jointly, in a way that holds with weak instruments.

    It regresses the outcome less the endogenous terms times `null` on all the instruments, and
    tests the excluded ones with the fit's covariance.

    Args:
        fit: A fit by `iv`.
        null: The value under test of every endogenous coefficient, or a list of values.
        level: The level of the confidence set, which is given for a single endogenous term.

    Returns:
        The test and the confidence set.

    Raises:
        TypeError: If `fit` is not by `iv`.
        ValueError: If `null` has the wrong length, or `level` is not between 0 and 1.

    Example:
        >>> z = np.arange(20.0)
        >>> fit = iv("y ~ 1 | x ~ z", {"z": z, "x": z + np.cos(z), "y": 2 * z + np.sin(z)})
        >>> bool(anderson_rubin(fit, 2).tidy().p_value[0] > 0.05)
        True
    """
    if not isinstance(fit, IVFit):
        raise TypeError(f"anderson_rubin takes a fit by iv; got {type(fit).__name__}.")
    get_critical_value(np.ones(1), level)  # validates level
    terms, group_count, values = (
        fit._endogenous_terms,
        fit.sample.group_count,
        np.asarray(null, np.float64),
    )
    if values.shape not in ((), (len(terms),)) or not np.isfinite(values).all():
        raise ValueError(f"null takes one finite number, or one for each of {terms}; got {null!r}.")

    def compute_columns() -> dict[str, Any]:
        columns: dict[str, Any] = {"term": TextColumn.cycle([", ".join(terms)], group_count)}
        columns |= fit._reduced_form.test(np.broadcast_to(values, (group_count, len(terms))))
        if len(terms) > 1:
            return columns
        region = fit._reduced_form.find_confidence_set(fit.estimates.coef[:, -1], level)
        return columns | region._asdict() | {"shape": TextColumn(SHAPES, region.shape)}

    return AndersonRubin(fit, run_in_worker(compute_columns))
