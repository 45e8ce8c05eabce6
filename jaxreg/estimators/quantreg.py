"""Quantile regression on a data frame."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, overload, override

import jax
import numpy as np
from jaxtyping import Float

from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles, read_sample
from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample, with_columns
from jaxreg.estimators.least_squares import warn_about_sample
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import Grouping, group_rows, sum_by
from jaxreg.kernels.options import SolveOptions, parse_quantile_levels
from jaxreg.kernels.quantile.solver import WHITENING_OPTIONS, fit_blocks
from jaxreg.kernels.quantile.summary import QuantileSummary
from jaxreg.kernels.status import Status, warn_about_statuses
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.partitioned.dispatch import as_partitioned, open_partitions, require_shuffle
from jaxreg.partitioned.shuffled_fit import fit_shuffled
from jaxreg.results.collection import FitCollection
from jaxreg.results.estimates import Estimates, divide_or_nan, freeze_array
from jaxreg.results.estimator import Estimator, Resampler
from jaxreg.results.fit import Fit
from jaxreg.results.predictor import LinearPredictor
from jaxreg.results.summary import describe_missing_terms
from jaxreg.results.tables import GroupValues, Table, stack_tables
from jaxreg.runtime.pytrees import select_items
from jaxreg.runtime.threads import run_in_worker


@dataclass(frozen=True, eq=False)
class QuantileEstimates(Estimates):
    """`Estimates` whose `r2` is the Koenker-Machado pseudo R-squared."""

    objective: Float[np.ndarray, " g"]
    # the null model's loss; lazy because it requires a sort
    compute_null_loss: Callable[[], Float[np.ndarray, " g"]]

    @cached_property
    def r2(self) -> Float[np.ndarray, " g"]:
        """Koenker and Machado's pseudo R²."""
        return freeze_array(1 - divide_or_nan(self.objective, self.compute_null_loss()))


@dataclass(frozen=True, eq=False, repr=False)
class QuantileFit(Fit):
    """A `Fit` at one quantile. Its `r2` is the Koenker-Machado pseudo R-squared.

    Attributes:
        q: The quantile level.
        objective: The minimized quantile loss.

    Example:
        >>> data = {"x": [0, 1, 2, 3, 4, 5, 6], "y": [1, 4, 4, 7, 8, 11, 99]}
        >>> fit = quantreg("y ~ x", data)
        >>> fit.q, round(fit.objective, 6)
        (0.5, 44.5)
    """

    estimates: QuantileEstimates
    q: float

    @property
    def objective(self) -> GroupValues:
        """The weighted sum of `u * (q - (u < 0))` over the residuals `u`."""
        return self._to_public(self.estimates.objective)

    @property
    def __maketables_depvar__(self) -> str:
        return f"{super().__maketables_depvar__}, q = {self.q:g}"


@dataclass(frozen=True, eq=False, repr=False)
class QuantileFits(FitCollection):
    """Fits at several quantiles. `fits[0.9]` selects one, and iteration yields each in turn.

    The array attributes of `QuantileFit`, such as `coef`, gain a quantile axis after the group or
    row axis. Tables gain a column `q`.

    Attributes:
        fits: One `QuantileFit` per level.
        q: The quantile levels.
        terms: The names of the coefficients.
        groups: The sorted group keys, or None without `by=`.

    Example:
        >>> data = {"x": [0, 1, 2, 3, 4, 5, 6], "y": [1, 4, 4, 7, 8, 11, 99]}
        >>> fits = quantreg("y ~ x", data, q=[0.4, 0.5])
        >>> fits.coef.shape, fits[0.5].coef.round(6)
        ((2, 2), array([1., 2.]))
    """

    fits: tuple[QuantileFit, ...]

    @property
    def q(self) -> list[float]:
        """The quantile levels, in the order of `fits`."""
        return [fit.q for fit in self.fits]

    def __getitem__(self, q: float) -> QuantileFit:
        for fit in self.fits:
            if abs(fit.q - q) < 1e-12:
                return fit
        raise KeyError(f"The quantiles are {self.q}, not {q!r}.")

    def __iter__(self) -> Iterator[QuantileFit]:
        return iter(self.fits)

    def to_list(self) -> list[QuantileFit]:
        """Return the fits as a list; maketables calls this to give each a column."""
        return list(self.fits)

    def __getattr__(self, name: str) -> Any:
        if name in ("terms", "groups"):
            return getattr(self.fits[0], name)
        if not isinstance(getattr(QuantileFit, name, None), property | cached_property):
            raise AttributeError(
                f"Fits at several quantiles have no {name!r}; select one, as in fit[0.5]."
            )
        axis = name in ("fitted", "residuals") or self.groups is not None
        return np.stack([getattr(fit, name) for fit in self.fits], axis=int(axis))

    def concatenate_tables(self, function: Callable[[Fit], Any]) -> Table:
        """Apply `function` to each fit and concatenate the tables, with a first column `q`."""
        return stack_tables("q", self.q, list(map(function, self.fits)))

    def tidy(self, *args: Any, **options: Any) -> Table:
        """Return `Fit.tidy` of each quantile as one table; the arguments are passed to it."""
        return self.concatenate_tables(lambda fit: fit.tidy(*args, **options))

    def glance(self) -> Table:
        """Return `Fit.glance` of each quantile as one table."""
        return self.concatenate_tables(Fit.glance)

    def predict(self, newdata: Any = None) -> Float[np.ndarray, "n q"]:
        """Return `Fit.predict(newdata)` with one column per quantile."""
        return np.stack([fit.predict(newdata) for fit in self.fits], axis=1)

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.fits))

    def _repr_html_(self) -> str:
        return "".join(fit._repr_html_() for fit in self.fits)


@overload
def quantreg(
    formula: str,
    data: Any,
    q: float = ...,
    by: str | Sequence[str] | None = ...,
    weights: str | None = ...,
    *,
    cluster: str | Sequence[str] | None = ...,
    df: str = ...,
    panel: tuple[str, str] | None = ...,
    functions: Mapping[str, Callable[..., Any]] | None = ...,
) -> QuantileFit: ...
@overload
def quantreg(
    formula: str,
    data: Any,
    q: Sequence[float],
    by: str | Sequence[str] | None = ...,
    weights: str | None = ...,
    *,
    cluster: str | Sequence[str] | None = ...,
    df: str = ...,
    panel: tuple[str, str] | None = ...,
    functions: Mapping[str, Callable[..., Any]] | None = ...,
) -> QuantileFits: ...
def quantreg(
    formula: str,
    data: Any,
    q: float | Sequence[float] = 0.5,
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    *,
    cluster: str | Sequence[str] | None = None,
    df: str = "effective",
    panel: tuple[str, str] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> QuantileFit | QuantileFits:
    """Fit a linear quantile regression exactly, or one for each group.

    Standard errors use Powell's kernel sandwich, which allows the error density to vary by row.
    They are NaN, with the status "tied_outcome", if the outcome is too discrete to have a density.

    Args:
        formula: As for `ols`, without fixed effects.
        data: A pandas, Polars or Arrow table, or a dict of columns. With `by`, also a Dask
            DataFrame.
        q: A quantile level between 0 and 1, or a list of them. 0.5 gives least absolute deviations.
        by: The columns whose combinations are fitted separately.
        weights: A column of weights on each row's loss.
        cluster: One or two columns, for clustered errors.
        df: "effective" or "conventional" degrees of freedom, as in `ols`.
        panel: The unit and time columns, for `lag(x, 1)`, `lead` and `diff` in `formula`.
        functions: Additional elementwise functions that the formula may call, by name.

    Returns:
        A `QuantileFit`, or `QuantileFits` if `q` is a list.

    Raises:
        ValueError: If `q` is outside (0, 1), `formula` has fixed effects, or a column is invalid.

    Example:
        >>> data = {"x": [0, 1, 2, 3, 4, 5, 6], "y": [1, 4, 4, 7, 8, 11, 99]}
        >>> quantreg("y ~ x", data).coef.round(9)
        array([1., 2.])
    """
    levels, roles, partitions = (
        parse_quantile_levels(q),
        ColumnRoles.from_arguments(by, weights, cluster, panel=panel, can_absorb=False),
        as_partitioned(data),
    )
    frame = Frame(data) if partitions is None else partitions.get_schema_frame()
    parsed = roles.parse(formula, frame)
    if parsed.effects:
        raise ValueError("quantreg cannot absorb fixed effects; write them as C(...) dummies.")
    covariance = roles.parse_covariance(None, None, df, parsed)
    covariance = covariance if roles.clusters else replace(covariance, kind="Powell")
    fit = partial(fit_quantiles, levels=levels, covariance=covariance)
    if partitions is None:
        fits = fit(run_in_worker(lambda: read_sample(parsed, frame, roles, functions or {})))
    else:
        require_shuffle(partitions, roles, "quantreg")
        fits = fit_shuffled(*open_partitions(partitions, parsed, roles, functions or {}), fit)
    _warn_per_quantile(fits)
    return QuantileFits(tuple(fits)) if np.ndim(q) else fits[0]


def _warn_per_quantile(fits: Sequence[QuantileFit]) -> None:
    """Emit one warning per set of quantiles whose groups have identical statuses."""
    warn_about_sample(fits[0].sample, stacklevel=4)
    fits_by_status: dict[tuple[bytes, str], list[QuantileFit]] = {}
    for fit in fits:
        key = fit.estimates.status.tobytes(), describe_missing_terms(fit.terms, fit.estimates)
        fits_by_status.setdefault(key, []).append(fit)
    for (_, detail), matching_fits in fits_by_status.items():
        if len(fits) > 1:
            detail += f" This applies to q = {', '.join(f'{fit.q:g}' for fit in matching_fits)}."
        warn_about_statuses(
            matching_fits[0].estimates.status, "groups", detail.strip(), stacklevel=4
        )


def whiten_problem(
    problem: LinearProblem, options: SolveOptions = WHITENING_OPTIONS
) -> tuple[Any, Float[np.ndarray, "k n"]]:
    """Return the least squares solution of `problem` and its whitened regressors `Q`."""
    Q = np.empty((problem.source.term_count, len(problem.sample.keep)))
    return problem.solve(options, Q), Q


def fit_quantiles(
    sample: Sample, levels: Sequence[float], covariance: CovarianceSpec
) -> list[QuantileFit]:
    """Return one fit per quantile level."""
    problem, y = LinearProblem.from_sample(sample), sample.compute_outcomes()
    # The degrees of freedom, and which terms rest on one unit, depend on the design alone.
    options = WHITENING_OPTIONS._replace(
        vcov="CR1" if sample.clusters else "HC0", include_support=True
    )
    (linear, Q), is_centered = whiten_problem(problem, options), problem.spans_constant()
    linear.status[linear.status == Status.INDEFINITE_COVARIANCE] = Status.OK
    solutions = fit_blocks(linear, Q, y, sample.weights, problem.grouping, levels)
    nobs, rank = (array[:, 0].astype(np.int64) for array in (linear.nobs, linear.rank))
    details, linear_predictor = (
        linear.description,
        LinearPredictor.from_solution(sample, linear.description, rank, None),
    )
    tss = np.where(is_centered, details.centered_tss[:, 0], details.uncentered_tss[:, 0])
    note = "R² is Koenker and Machado's: the share of the quantile loss that the terms remove."

    fits, label = [], "Powell, CR1" if sample.clusters else "Powell"
    for i, q in enumerate(levels):
        solution = jax.tree.map(lambda array, i=i: array[:, i].copy(), solutions)
        estimates = QuantileEstimates(
            coef=solution.coef, se=solution.se, vcov=solution.vcov, nobs=nobs, rank=rank,
            absorbed_rank=0 * rank, df=linear.df[:, 0], rss=solution.rss, tss=tss, within_tss=tss,
            is_centered=is_centered, status=solution.status, objective=solution.objective,
            compute_null_loss=partial(_compute_null_loss, sample, q, is_centered),
            **linear.support._asdict(),
        )  # fmt: skip
        if sample.clusters:
            estimates = _cluster_errors(
                estimates, sample, covariance, (Q, y, linear.root), solution.whitened, q
            )
        lacks_error = np.isnan(linear.se[:, 0]) & np.isfinite(estimates.se)
        estimates = estimates.mask_errors(lacks_error, Status.DEGENERATE_VARIANCE)
        reference_value = np.where(
            np.isnan(solution.rss),
            np.nan,
            np.einsum("gk,gk->g", linear_predictor.reference_row, solution.solution),
        )
        predictor, names = (
            replace(linear_predictor, theta=solution.solution, reference_value=reference_value),
            tuple(sample.design.names),
        )
        estimator = QuantileRegression(f"Quantile {q:g}", covariance, q)
        fits.append(QuantileFit(estimator, label, names, sample, estimates, predictor, (note,), q))
    return fits


def _cluster_errors(
    estimates: QuantileEstimates,
    sample: Sample,
    covariance: CovarianceSpec,
    whitened_data: tuple[
        Float[np.ndarray, "k n"], Float[np.ndarray, " n"], Float[np.ndarray, "g k k"]
    ],
    summary: QuantileSummary,
    q: float,
) -> QuantileEstimates:
    """Replace the meat by that of the clusters' scores (Parente and Santos Silva 2016)."""
    (Q, y, root), units, weights = whitened_data, sample.get_units(covariance), sample.kept_weights
    Q, y = Q[:, sample.kept_rows], y[sample.kept_rows]
    with np.errstate(all="ignore"):
        residuals = y - np.einsum("kn,nk->n", Q, summary.coef[units.group])
        # The sign of a zero residual is rounding error, so its score is zero.
        is_nonzero = abs(weights * residuals) > summary.residual_tolerance[units.group]
        scores = Q * (weights * np.where(is_nonzero, q - (residuals < 0), 0))
        meat, _ = units.estimate_covariance(scores, estimates.df_resid)
        bread = root @ summary.bread
        vcov = bread @ meat @ bread.mT
    min_variance = get_tolerances(float).negligible * estimates.se**2
    is_degenerate = ~(vcov.diagonal(axis1=1, axis2=2) > min_variance) & (estimates.se > 0)
    estimates = estimates.replace_covariance(vcov).mask_errors(
        is_degenerate, Status.DEGENERATE_VARIANCE
    )
    return estimates.flag_indefinite(meat) if covariance.is_two_way else estimates


@dataclass(frozen=True, eq=False)
class QuantileRegression(Estimator):
    """The `Estimator` of a quantile regression at level `q`."""

    q: float

    can_linearize = True

    @override
    def predict_observations(self, fit: Fit, means: Any, level: float) -> dict[str, Any]:
        raise ValueError(
            "A quantile fit has no interval='prediction'; its ends are the predictions of "
            f"quantreg(..., q=[{(1 - level) / 2:g}, {(1 + level) / 2:g}])."
        )

    @override
    def linearize(self, fit: Fit) -> LinearProblem:
        return LinearProblem.from_sample(fit.sample)

    def linearize_at(self, fit: Fit, index: int, value: float) -> tuple[LinearProblem, Any]:
        """Use the quantile score `q - (u < 0)` of each restricted residual `u` as the outcome."""
        sample = fit.sample
        columns = np.empty((len(fit.terms) + 1, len(sample.keep)))
        sample.write(slice(None), columns)
        other_columns = [*np.delete(columns[:-1], index, 0)] or [np.zeros(columns.shape[1])]
        outcome = columns[-1] - value * columns[index]
        refit = self.regress(
            with_columns(
                sample, list(map(str, range(len(other_columns)))), [*other_columns, outcome]
            )
        )
        scale = divide_or_nan(refit.estimates.objective, refit.estimates.nobs)[sample.row_groups]
        # Interpolated rows get a score of 0, whatever the sign of their rounding error.
        magnitude = abs(outcome) + (
            abs(refit.predictor.theta[sample.row_groups].T * other_columns)
        ).sum(0)
        is_nonzero = abs(refit.residuals) > 1e-8 * scale / sample.row_weights + 2e-15 * magnitude
        signs = np.where(is_nonzero, self.q - (refit.residuals < 0), 0)
        is_usable = np.isfinite(fit.estimates.coef[:, index])
        for status in (fit.estimates.status, refit.estimates.status):
            is_usable &= status != Status.NOT_CONVERGED
        return LinearProblem.from_sample(
            with_columns(sample, fit.terms, [*columns[:-1], signs])
        ), is_usable

    @override
    def regress(self, sample: Sample) -> QuantileFit:
        return fit_quantiles(sample, [self.q], self.covariance)[0]

    @override
    def make_resampler(self, fit: Fit) -> Resampler:
        sample, (linear, Q), y = (
            fit.sample,
            whiten_problem(self.linearize(fit)),
            fit.sample.compute_outcomes(),
        )

        def refit(grouping: Grouping, groups: np.ndarray) -> np.ndarray:
            whitening = select_items(linear._replace(description=None), groups)
            fits = fit_blocks(whitening, Q, y, sample.weights, grouping, [self.q])
            return np.where(fits.has_full_rank[:, 0, None], fits.coef[:, 0], np.nan)

        return refit

    @override
    def get_dispersion(self, fit: Fit, residual_variance: np.ndarray) -> Float[np.ndarray, " g"]:
        return divide_or_nan(fit.estimates.objective, fit.estimates.df_resid) ** 2


def _compute_null_loss(sample: Sample, q: float, is_centered: Any) -> Float[np.ndarray, " g"]:
    """Return each group's loss at its own quantile `q`, or at 0 if its terms span no constant."""
    rows, group_count, y = (
        np.flatnonzero(sample.keep),
        sample.group_count,
        sample.compute_outcomes(),
    )
    rows = rows[y[rows].argsort()]
    order, starts, sizes = group_rows(len(rows), sample.row_groups[rows], group_count, None)
    rows = rows if order is None else rows[order]
    y, group = y[rows], sample.row_groups[rows]
    weights = np.ones(len(y)) if sample.weights is None else sample.weights[rows]
    # Normalize the weights per group, so that rounding error in the cumulative sum over a heavily
    # weighted group does not dominate a lightly weighted one.
    cumulative_weights = (weights / sum_by(group, weights, group_count)[group]).cumsum()
    quantile_indices = np.minimum(
        cumulative_weights.searchsorted(np.append(0, cumulative_weights)[starts] + q),
        starts + sizes - 1,
    )
    residual = y - np.where(is_centered, y.take(quantile_indices, mode="clip"), 0)[group]
    return sum_by(group, weights * residual * (q - (residual < 0)), group_count)
