"""Fit a generalized linear model to a sample: IRLS, then inference by its last regression."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self, override

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.problem import LinearProblem, check_size
from jaxreg.data.sample import Sample, with_columns
from jaxreg.data.selection import DroppedRows
from jaxreg.data.subsets import Subset
from jaxreg.data.within import absorb_effects, list_effect_levels
from jaxreg.estimators.glm.predictor import GlmPredictor, compute_offset
from jaxreg.estimators.least_squares import fit_problem
from jaxreg.estimators.reweighted import ReweightedEstimator, remove_effects
from jaxreg.formula.expression import Name
from jaxreg.formula.parse import Factor
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.glm import irls
from jaxreg.kernels.glm.families import Family, Logit
from jaxreg.kernels.glm.host import GlmProblem, solve_glm
from jaxreg.kernels.glm.tiled import solve_regular_groups
from jaxreg.kernels.grouping import Grouping, factorize, group_rows, make_group_sum
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.kernels.linalg import get_diagonal, mask_covariance
from jaxreg.kernels.status import Status
from jaxreg.results.estimates import Estimates, divide_or_nan, freeze_array
from jaxreg.results.estimator import Objective
from jaxreg.results.fit import Fit
from jaxreg.results.observations import Means
from jaxreg.results.tables import GroupValues
from jaxreg.runtime.chunking import map_elementwise

_WORKING_OUTCOME = Name("\0working")


@dataclass(frozen=True, eq=False)
class GlmEstimates(Estimates):
    """`Estimates` whose `rss` is the deviance, and whose `tss` is that of a constant."""

    log_likelihood: Float[np.ndarray, " g"]
    null_log_likelihood: Float[np.ndarray, " g"]
    separated_count: Int[np.ndarray, " g"]


@dataclass(frozen=True, eq=False, repr=False)
class GLMFit(Fit):
    """A `Fit` by `glm`. `fitted` and `predict` are means, and `r2` is of the deviance.

    Attributes:
        deviance: Twice the log likelihood of the saturated model, less that of the fit.
        separated: A mask of the input rows that were left out as perfectly predicted.

    Example:
        >>> from jaxreg import glm
        >>> glm("y ~ 1", {"y": [0, 1, 2, 5]}, family="poisson").separated.tolist()
        [False, False, False, False]
    """

    estimator: "GeneralizedLinear"
    estimates: GlmEstimates
    separated_rows: Int[np.ndarray, " separated"]

    @property
    def deviance(self) -> GroupValues:
        """Twice the log likelihood of the saturated model, less that of the fit."""
        return self.rss

    @cached_property
    def separated(self) -> Bool[np.ndarray, " n"]:
        """A mask of the input rows that were left out as perfectly predicted."""
        return freeze_array(np.isin(np.arange(len(self.sample.keep)), self.separated_rows))

    def _select(self, subset: Subset) -> Self:
        rows = self.separated_rows
        if subset.rows is not None:
            rows = np.flatnonzero(np.isin(subset.rows, rows))
            dropped = subset.sample.dropped
            dropped = replace(dropped, missing=dropped.missing - len(rows))
            subset = subset._replace(sample=replace(subset.sample, dropped=dropped))
        return replace(super()._select(subset), separated_rows=rows)

    def _get_statistics(self) -> dict[str, np.ndarray]:
        estimates = self.estimates
        count, log_likelihood = estimates.rank + estimates.absorbed_rank, estimates.log_likelihood
        is_density = self.estimator.family.has_dispersion  # its log likelihood has units
        with np.errstate(divide="ignore", invalid="ignore"):
            return {
                "nobs": estimates.nobs,
                "rank": estimates.rank,
                "separated": estimates.separated_count,
                "deviance": estimates.rss,
                "null_deviance": estimates.tss,
                "log_likelihood": log_likelihood,
                "aic": 2 * count - 2 * log_likelihood,
                "bic": np.log(estimates.nobs) * count - 2 * log_likelihood,
                "pseudo_r2": estimates.r2
                if is_density
                else 1 - log_likelihood / estimates.null_log_likelihood,
            }

    def count_separated_rows(self) -> int:
        """Return the number of rows that were left out as perfectly predicted."""
        return int(self.estimates.separated_count.sum())

    def _get_notes(self) -> list[str]:
        count = self.count_separated_rows()
        separation = f"{count:,} separated rows are left out." * bool(count)
        return ["R² and sigma are those of the deviance.", separation, *self.notes]


@dataclass(frozen=True, eq=False)
class GeneralizedLinear(ReweightedEstimator):
    """The `Estimator` of a generalized linear model."""

    family: Family

    @property
    def has_known_variance(self) -> bool:
        return self.covariance.is_classical and not self.family.has_dispersion

    @override
    def estimate(self, fit: Fit, sample: Sample) -> Float[np.ndarray, "g k"]:
        _, regression, _, converged = _solve_sample(
            sample, self.family, CovarianceSpec("iid"), is_expected=False
        )
        return np.where(converged[:, None], regression.estimates.coef, np.nan)

    def _get_last_regression(self, fit: Any) -> Sample:
        index = fit.predictor.predict_index(fit.sample.rows)
        return _make_working_sample(
            fit.sample, self.family, index, is_expected=self.covariance.is_classical
        )

    @override
    def linearize_with_effects(self, fit: Fit) -> LinearProblem:
        return LinearProblem.from_sample(self._get_last_regression(fit))

    @override
    def predict_observations(self, fit: Fit, means: Means, level: float) -> dict[str, Any]:
        if not isinstance(self.family, Logit):
            power = 1 + self.family.has_dispersion
            return means.add_positive_noise(
                fit.sample, fit.fitted, fit.estimates.df_resid, power, level
            )
        if (fit.sample.compute_outcomes()[fit.sample.keep] % 1).any():
            raise ValueError("interval='prediction' needs outcomes of 0 or 1, not shares.")
        return means.add_binary_noise(level)

    @override
    def linearize(self, fit: Any) -> LinearProblem:
        """Return the last regression, demeaned, with its weights moved into its columns."""
        sample, working = fit.sample, self._get_last_regression(fit)
        columns = absorb_effects(working).columns if sample.effects else _read_columns(working)
        columns *= np.sqrt(working.row_weights / sample.row_weights)
        return LinearProblem.from_sample(
            with_columns(remove_effects(sample), fit.terms, list(columns))
        )

    @override
    def regress(self, sample: Sample) -> Fit:
        fit = super().regress(remove_effects(sample))
        if not self.has_known_variance:
            return fit
        return replace(fit, estimates=fit.estimates.remove_dispersion())

    @override
    def get_objective(self, fit: Fit) -> Objective:
        estimates = fit.estimates
        return Objective(estimates.rss, estimates.rank + estimates.absorbed_rank, self.family)


def _read_columns(sample: Sample) -> Float[np.ndarray, "k+1 n"]:
    columns = np.empty((len(sample.design.names) + 1, len(sample.keep)))
    sample.write(slice(None), columns)
    return columns


def _make_problem(sample: Sample, mask: Bool[np.ndarray, " n"]) -> GlmProblem:
    """Return the problem of the rows in `mask`: whole groups, and all of them with effects."""
    rows: Any = slice(None) if mask.all() else np.flatnonzero(mask)
    columns = np.empty((len(sample.design.names) + 1, np.count_nonzero(mask)))
    sample.write(rows, columns)
    weights, offset = (
        np.broadcast_to(values, len(mask))[rows]
        for values in (sample.row_weights, compute_offset(sample, sample.rows.values))
    )
    groups = sample.row_groups[rows]
    groups = groups if sample.effects else factorize(groups).codes
    return GlmProblem(
        columns[:-1], columns[-1], weights, offset, groups, list_effect_levels(sample)
    )


def _solve_regular_groups(
    sample: Sample, family: Family, grouping: Grouping, index: np.ndarray
) -> Bool[np.ndarray, " n"]:
    """Write to `index` what plain Newton steps solve, and return the rows that they leave."""
    if sample.effects or not sample.design.names:
        return sample.keep
    offset = np.broadcast_to(compute_offset(sample, sample.rows.values), len(index))

    def write_rows(rows: RowIndex, out: np.ndarray) -> None:
        sample.write(rows, out[:-1])
        out[-1] = offset[rows]

    source = RowSource(write_rows, len(sample.design.names), 2, sample.weights)
    if (is_solved := solve_regular_groups(family, source, grouping, index)).all():
        return np.zeros(len(index), bool)
    return sample.keep & ~is_solved[sample.row_groups]


def _make_working_sample(
    sample: Sample, family: Family, index: np.ndarray, *, is_expected: bool
) -> Sample:
    """Return the weighted regression that is one Newton step from `index`."""
    offset = compute_offset(sample, sample.rows.values)
    rows = irls.GlmRows(sample.compute_outcomes(), sample.row_weights, offset, np.sum)
    outcome, weights = irls.compute_working_values(family, rows, index, is_expected=is_expected)
    values = {**sample.rows.values, _WORKING_OUTCOME: outcome}
    return replace(
        sample,
        outcome=Factor(sample.outcome.text, _WORKING_OUTCOME),
        weights=weights,
        rows=replace(sample.rows, values=values),
    )


def _solve_sample(
    sample: Sample,
    family: Family,
    covariance: CovarianceSpec,
    *,
    is_expected: bool,
    is_inexact: bool = True,
) -> tuple[Sample, Fit, np.ndarray, Bool[np.ndarray, " g"]]:
    """Return the unseparated sample, the last regression, the index, and who converged."""
    check_size(sample)
    n, start, is_inexact = len(sample.keep), None, is_inexact and len(sample.effects) > 1
    index, is_removed, is_pending = np.zeros(n), np.zeros(n, bool), np.zeros(n, bool)
    part, grouping = sample, group_rows(n, sample.rows.group, sample.group_count, sample.keep)
    is_left = _solve_regular_groups(sample, family, grouping, index)
    while True:
        if (rows := part.keep & is_left).any():
            state = solve_glm(family, _make_problem(part, rows), start, is_inexact=is_inexact)
            index[rows], is_removed[rows] = state.index, state.is_removed
            is_pending[rows] = ~state.is_done & ~state.is_removed
        part = _drop_separated(sample, is_removed)
        working = _make_working_sample(part, family, index, is_expected=is_expected)
        is_whole = part is sample and not sample.effects
        problem = (
            LinearProblem.from_parts(working, grouping, None)
            if is_whole
            else LinearProblem.from_sample(working)
        )
        fit = fit_problem(problem, covariance, is_centered=np.ones(sample.group_count, bool))
        if start is not None or not (is_inexact or is_removed.any()):
            break
        # A removed row whose index the others determine is extreme, but not separated.
        is_known = sample.keep & np.all([codes >= 0 for codes in part.rows.levels], axis=0)
        predicted = fit.predictor.predict(replace(working.rows, valid=is_known))
        predicted += compute_offset(sample, sample.rows.values)
        is_off = part.keep & np.isfinite(predicted) & ~irls.is_small_step(predicted - index, index)
        if is_inexact and (is_off | is_pending).any():
            return _solve_sample(
                sample, family, covariance, is_expected=is_expected, is_inexact=False
            )
        if not (is_restored := is_removed & np.isfinite(predicted)).any():
            break
        index, is_removed = np.where(is_restored, predicted, index), is_removed & ~is_restored
        part = _drop_separated(sample, is_removed)
        start, is_inexact = index[part.keep & is_left], False
    return (
        part,
        fit,
        index,
        np.bincount(sample.row_groups[is_pending], minlength=sample.group_count) == 0,
    )


def _drop_separated(sample: Sample, mask: Bool[np.ndarray, " n"]) -> Sample:
    if sample.effects and not (sample.keep & ~mask).any():
        raise ValueError(
            f"Every row is separated: the terms and fixed effects predict {sample.outcome.text} "
            "perfectly, so no estimate exists."
        )
    return sample.drop_rows(mask, DroppedRows(0, 0, 0, (), 0)) if mask.any() else sample


def fit_glm(sample: Sample, family: Family, covariance: CovarianceSpec) -> GLMFit:
    """Maximize the likelihood of each group of `sample`."""
    y, group_count = sample.compute_outcomes(), sample.group_count
    if (is_invalid := sample.keep & ~family.is_valid(y)).any():
        raise ValueError(
            f"family={family.name!r} needs an outcome that is {family.domain}; "
            f"{sample.outcome.text} has the value {y[is_invalid][0]:g}."
        )
    estimator = GeneralizedLinear(f"GLM ({family.name})", covariance, family)
    part, fit, index, converged = _solve_sample(
        sample, family, covariance, is_expected=covariance.is_classical
    )
    step, separated = fit.estimates, np.flatnonzero(sample.keep & ~part.keep)
    if estimator.has_known_variance:
        step = _use_unit_dispersion(fit)
    separated_count = np.bincount(sample.row_groups[separated], minlength=group_count)
    status = np.where(
        (separated_count > 0) & np.isnan(step.coef).any(1), np.int8(Status.SEPARATED), step.status
    )
    vcov = mask_covariance(step.vcov, ~converged[:, None] | np.isnan(step.coef))
    step = replace(
        step,
        coef=np.where(converged[:, None], step.coef, np.nan),
        se=np.sqrt(get_diagonal(vcov)),
        vcov=vcov,
        status=np.where(converged, status, np.int8(Status.NOT_CONVERGED)),
    )
    statistics = _compute_likelihoods(part, family, y, index, step.df_resid)
    statistics = {
        name: np.where(converged & np.isfinite(step.rss), a, np.nan)
        for name, a in statistics.items()
    }
    values = {field.name: getattr(step, field.name) for field in fields(step)} | statistics
    estimates = GlmEstimates(
        **values | {"within_tss": np.full(group_count, np.nan)}, separated_count=separated_count
    )
    linear: Any = fit.predictor
    level = np.where(converged, linear.reference_value, np.nan)
    predictor = GlmPredictor(
        part, linear.theta, family, replace(linear, sample=part, reference_value=level)
    )
    part = replace(part, rows=predictor.add_effect_values(part.rows))
    predictor = replace(predictor, sample=part, linear=replace(predictor.linear, sample=part))
    return GLMFit(
        estimator, fit.vcov_type, fit.names, part, estimates, predictor, fit.notes, separated
    )


def _use_unit_dispersion(fit: Fit) -> Estimates:
    """Return the estimates of the last regression with its bread alone as the covariance."""
    estimates, bread = fit.estimates, fit.estimates.vcov / fit.estimates.sigma[:, None, None] ** 2
    is_exact = np.isin(estimates.status, (Status.NO_RESIDUAL_DF, Status.PERFECT_FIT))
    if (is_exact | (estimates.rss == 0)).any():  # there are no residuals to divide by
        root = LinearProblem.from_sample(fit.sample).whiten()[1]
        bread = root @ root.mT
    return replace(
        estimates,
        vcov=bread,
        df=np.full(len(bread), np.inf),
        status=np.where(is_exact, np.int8(Status.OK), estimates.status),
    )


def _compute_likelihoods(
    sample: Sample, family: Family, y: np.ndarray, index: np.ndarray, residual_df: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the deviances and log likelihoods of the fit, and of a constant with the offset."""
    kept, count = sample.kept_rows, sample.group_count
    y, index, groups, weights = (
        y[kept],
        index[kept],
        sample.row_groups[kept],
        sample.kept_weights,
    )

    sum_groups = make_group_sum(groups, count)

    def total(values: np.ndarray) -> np.ndarray:
        return sum_groups(values if sample.weights is None else weights * values)

    dispersion: Any = 1.0
    if family.has_dispersion:
        squares = family.compute_derivatives(y, index)[0] ** 2
        dispersion = divide_or_nan(total(squares), residual_df)

    def compute_terms(y: Any, index: Any, weights: Any, dispersion: Any) -> tuple[Any, ...]:
        normalizer = family.compute_normalizer(y, weights, dispersion) / weights
        return family.compute_loss(y, index), family.compute_saturated_loss(y), normalizer

    row_dispersion = dispersion[groups] if family.has_dispersion else dispersion
    terms = map_elementwise(compute_terms, y, index, weights, row_dispersion)
    loss, saturated, normalizer = map(total, terms)
    if sample.inputs and len(y):
        offset = np.broadcast_to(compute_offset(sample, sample.rows.values), len(sample.keep))
        null_loss = total(
            family.compute_loss(y, _fit_constant(family, y, weights, offset[kept], groups))
        )
    else:  # the loss is linear in y
        total_weight = sum_groups(np.broadcast_to(weights, len(y)))
        average = total(y) / total_weight
        is_constant = np.isin(average, family.list_boundaries())
        null_loss = total_weight * family.compute_loss(average, family.compute_index(average))
        null_loss[is_constant] = 0
    return {
        "rss": np.maximum(2 * (loss - saturated), 0),
        "tss": np.maximum(2 * (null_loss - saturated), 0),
        "log_likelihood": normalizer - loss / dispersion,
        "null_log_likelihood": normalizer - null_loss / dispersion,
    }


def _fit_constant(family: Family, y: np.ndarray, weights: Any, offset: Any, groups: Any) -> Any:
    """Return the index of a constant per group, with `offset`."""

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values)[groups]

    def compute_mean(outcome: np.ndarray, weights: Any) -> np.ndarray:
        return total(weights * outcome) / total(weights * np.ones(len(y)))

    rows = irls.GlmRows(y, weights, offset, total)
    state = irls.initialize_state(family, rows)
    return irls.iterate(family, rows, compute_mean, state, irls.MAX_STEPS).index
