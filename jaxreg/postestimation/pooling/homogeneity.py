"""A score test that groups share a coefficient, valid for many small groups.

Each group is refitted with the coefficient at its common value. Its score is the sum of those
residuals times the partialled-out term. The squared score, minus a variance estimate that is
unbiased even for a few heteroskedastic rows, has mean zero under the null hypothesis. It is divided
by the group's residual variance, so that no group dominates.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from jaxreg.data.problem import LinearProblem
from jaxreg.kernels.status import JaxregWarning
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.postestimation.influence import RowInfluence, sum_by_group
from jaxreg.postestimation.pooling.base import Pooled, find_usable_estimates, require_separate_rows
from jaxreg.postestimation.pooling.noise import estimate_moderated_covariance
from jaxreg.postestimation.terms import find_names, get_columns_by_term
from jaxreg.results.estimates import divide_or_nan, freeze_array
from jaxreg.results.fit import Fit
from jaxreg.results.tables import Table, TextColumn, make_keyed_table
from jaxreg.runtime.threads import run_in_worker

# The row count at which a group's ratio of robust to classical variance gets half the weight.
_HALF_WEIGHT_ROWS = 50


@dataclass(frozen=True, eq=False, repr=False)
class Homogeneity(Pooled):
    """The tests that `homogeneity` returns, with one entry per tested term.

    Attributes:
        fit: The grouped fit.
        terms: The names of the tested terms.
        used: A mask, `(groups, terms)`, of the estimates in each test. `left_out` lists the others.
        statistic: Approximately chi-square on `df` under the null hypothesis.
        df: The degrees of freedom, which need not be integers.
        p_value: The p-value of `statistic`.

    Example:
        >>> from jaxreg import ols
        >>> g, x = np.arange(60) // 10, np.arange(60) % 10
        >>> fit = ols("y ~ x", {"g": g, "x": x, "y": g * x + np.sin(np.arange(60))}, by="g")
        >>> homogeneity(fit, "x").used.sum(0)
        array([6])
    """

    statistic: Float[np.ndarray, " terms"]
    df: Float[np.ndarray, " terms"]
    p_value: Float[np.ndarray, " terms"]

    def tidy(self) -> Table:
        """Return a row per term, with `statistic`, `df`, `p_value` and the count of `groups`."""
        columns = {name: getattr(self, name) for name in ("statistic", "df", "p_value")}
        columns = {"term": TextColumn.cycle(self.terms, 1), **columns, "groups": self.used.sum(0)}
        return make_keyed_table(self.fit.sample.backend, {}, columns)


def homogeneity(fit: Fit, terms: str | Sequence[str] | None = None) -> Homogeneity:
    """Test, for each term, that all groups share its coefficient while the others may differ.

    The test assumes that the groups are independent.

    Args:
        fit: A fit with `by=`.
        terms: The names of the terms or coefficients to test. The default is all.

    Returns:
        A chi-square test per coefficient.

    Raises:
        TypeError: If `fit` is not a single regression fit.
        ValueError: If `fit` has fewer than two groups, `terms` names an unknown term, or the groups
            have too few clusters or periods for a valid test.

    Example:
        >>> from jaxreg import ols
        >>> g, x = np.arange(60) // 10, np.arange(60) % 10
        >>> fit = ols("y ~ x", {"g": g, "x": x, "y": g * x + np.sin(np.arange(60))}, by="g")
        >>> homogeneity(fit, "x").p_value < 0.05
        array([ True])
    """
    is_usable = find_usable_estimates(fit, "homogeneity")
    require_separate_rows(fit, "homogeneity")
    columns_by_term = get_columns_by_term(fit.sample.design) if fit.predictor.is_linear else None
    tested_columns = (
        range(len(fit.terms)) if terms is None else find_names(fit.terms, terms, columns_by_term)
    )
    moderated = estimate_moderated_covariance(fit)
    variances, weighted_fit = moderated.covariance.diagonal(axis1=1, axis2=2), fit
    # Heteroskedasticity biases each group's statistic slightly. The sum matters only with many
    # small groups; reweight the rows then.
    sizes = fit.estimates.nobs[is_usable.any(1)]
    if fit.predictor.is_linear and np.sum(1 / sizes) > np.sqrt(len(sizes)) / 2:
        weights = fit.sample.row_weights / moderated.relative_variance
        weighted_fit = replace(fit, sample=replace(fit.sample, weights=weights))

    unrestricted: Any = None
    if fit.estimator.is_linear_least_squares and not fit.estimator.covariance.has_dependent_rows:
        problem = run_in_worker(lambda: fit.estimator.linearize(weighted_fit))
        unrestricted = run_in_worker(lambda: RowInfluence.from_problem(problem))

    def test_term(j: int) -> tuple[np.ndarray, float, float]:
        precision = np.where(is_usable[:, j], np.nan_to_num(divide_or_nan(1, variances[:, j])), 0)
        if np.count_nonzero(precision) < 2:
            return np.zeros(len(is_usable), bool), np.nan, np.nan
        if fit.estimator.covariance.has_dependent_rows or not fit.estimator.can_restrict:
            return _compute_cochran_q(fit, j, precision)
        if unrestricted:
            return _compute_score_test(
                fit, _remove_term(problem, unrestricted, j, precision), precision
            )
        return _compute_score_test(fit, _refit_restricted(weighted_fit, j, precision), precision)

    used, statistic, df = map(
        np.array, zip(*run_in_worker(lambda: list(map(test_term, tested_columns))), strict=True)
    )
    if np.isnan(statistic).any():
        warnings.warn(
            "A test is NaN: fewer than two groups have a usable estimate.", JaxregWarning, 2
        )
    statistic = np.maximum(statistic, 0)
    results = map(freeze_array, (statistic, df, special.chdtrc(df, statistic)))
    return Homogeneity(fit, [fit.terms[j] for j in tested_columns], used.T, *results)


class _RestrictedFit(NamedTuple):
    """The regression of one term and of the outcome on the other terms, per group."""

    problem: LinearProblem
    residuals: Float[np.ndarray, "2 n"]
    leverage: Float[np.ndarray, " n"]
    rank: Int[np.ndarray, " g"]
    is_eligible: Bool[np.ndarray, " g"]


def _remove_term(
    problem: LinearProblem, full: RowInfluence, j: int, precision: np.ndarray
) -> _RestrictedFit:
    """Get the restricted fit from the full one: a term's influence values are its residuals."""
    sample, solution = problem.sample, full.solution
    direction = full.influence_values[j] / sample.row_weights
    leverage = direction * full.influence_values[j]
    variance = sum_by_group(sample, leverage[None])[:, 0]
    inverse, coef = divide_or_nan(1, variance)[sample.row_groups], solution.coef[:, 0, j]
    z, leverage = direction * inverse, full.leverage - leverage * inverse
    leverage[leverage > 1 - get_tolerances(np.float64).negligible] = 1
    tss = solution.description.centered_tss[:, 0]
    has_residuals = (solution.rss[:, 0] > 0) | (coef**2 > 1e-20 * tss * variance) & (tss > 0)
    residuals = np.stack([z, full.residuals[0] + z * coef[sample.row_groups]])
    is_eligible = (precision > 0) & has_residuals
    return _RestrictedFit(problem, residuals, leverage, solution.rank[:, 0] - 1, is_eligible)


def _refit_restricted(fit: Fit, j: int, precision: np.ndarray) -> _RestrictedFit:
    (problem, is_eligible), k = _linearize_restricted_fit(fit, j, precision), len(fit.terms)
    rows = RowInfluence.from_problem(
        problem.select_columns([i for i in range(k) if i != j], [j, k])
    )
    is_eligible = is_eligible & (rows.solution.rss > 0).all(1)
    return _RestrictedFit(
        problem, rows.residuals, rows.leverage, rows.solution.rank[:, 0], is_eligible
    )


def _compute_score_test(
    fit: Fit, restricted: _RestrictedFit, precision: Float[np.ndarray, " g"]
) -> tuple[Any, float, float]:
    """Return the mask of groups used, the score statistic, and its df."""
    problem, residuals, leverage, rank, is_eligible = restricted
    sample, group, n = problem.sample, problem.sample.row_groups, fit.estimates.nobs
    z, e = residuals if sample.weights is None else residuals * np.sqrt(sample.row_weights)
    df = n - rank - problem.absorbed_rank
    if problem.within and problem.source.leverage is None:
        leverage = leverage + (problem.absorbed_rank / n)[group]
    zz, ze = sum_by_group(sample, [z * z, z * e]).T
    # With at most two residual df, a large score is indistinguishable from a large variance.
    used = is_eligible & (df > 2)
    if used.sum() < 2:
        return used, np.nan, np.nan
    # Other scores, such as a quantile's, have constant variance, so the design gives the weights.
    weight = precision if fit.estimator.is_least_squares else zz
    e = e - z * np.average((ze / zz)[used], weights=weight[used])

    leverage_complement = 1 - leverage
    leverage_correction = leverage_complement * np.maximum(
        1 - leverage * (n / (n - 1))[group], leverage_complement / 2
    )
    variance_weights = np.where(leverage_complement > 0, z * z / leverage_correction, 0)
    variance_weights -= (
        (sum_by_group(sample, (variance_weights * leverage_complement)[None])[:, 0] - zz) / df
    )[group]
    sums = sum_by_group(sample, [z * e, e * e, variance_weights * e * e, variance_weights * z * z])
    (score, rss, variance, overlap), zz, df, n = sums[used].T, zz[used], df[used], n[used]
    classical_variance = zz * rss / df
    excess = (score**2 - variance) / classical_variance
    variance_ratio = variance / classical_variance
    variance_ratio = (n * variance_ratio + _HALF_WEIGHT_ROWS * variance_ratio.mean()) / (
        n + _HALF_WEIGHT_ROWS
    )
    excess_variance = 2 * np.maximum(1 - overlap / zz**2, 0) * df / (df + 2) * variance_ratio**2
    # Match the moments of a chi-square, minus one df for the estimated common value.
    effective_df = (
        excess_variance.sum() ** 2 / (excess_variance**2).sum() if len(excess_variance) > 2 else 2
    )
    chi2_scale = np.sqrt(excess_variance.sum() / (2 * effective_df))
    return (
        used,
        (excess.sum() + variance_ratio.mean()) / chi2_scale + effective_df - 1,
        effective_df - 1,
    )


def _linearize_restricted_fit(
    fit: Fit, j: int, precision: np.ndarray
) -> tuple[LinearProblem, Bool[np.ndarray, " g"]]:
    """Linearize `fit` with term `j` at a common value; also return the eligible groups.

    The problem's residuals are those of the restricted fit, up to a shift along term `j`.
    """
    eligible = precision > 0
    estimates = fit.estimates.coef[eligible, j]
    # Use the weighted median, since nonlinear estimates can have heavy tails.
    order = estimates.argsort()
    common_value = estimates[order][
        precision[eligible][order].cumsum().searchsorted(precision.sum() / 2)
    ]
    problem, is_usable = fit.estimator.linearize_at(fit, j, common_value)
    return problem, eligible if is_usable is None else is_usable


def _compute_cochran_q(
    fit: Fit, j: int, precision: Float[np.ndarray, " g"]
) -> tuple[Any, float, float]:
    """Compute Cochran's Q from each group's standard errors, where no score test applies."""
    coef, se, df = fit.estimates.coef[:, j], fit.estimates.se[:, j], fit.term_df[:, j]
    df = np.minimum(df, fit.estimates.df_resid)
    used = (precision > 0) & (se > 0) & (df > 0)
    if used.sum() < 2:
        return used, np.nan, np.nan
    # Each standard error has a relative bias of about 1 / df, which accumulates over the groups.
    if 10 * np.sum(1 / df[used]) > np.sqrt(2 * used.sum()):
        raise ValueError(
            f"With {fit.vcov_type} errors, {used.sum():,} groups need about "
            f"{7 * np.sqrt(used.sum()):.0f} degrees of freedom each for a valid test, and have "
            f"{np.median(df[used]):.3g}: too few rows, clusters or periods."
            + " If rows are independent within groups, fit without cluster= or vcov='NW'."
            * fit.estimator.covariance.has_dependent_rows
        )
    t = (coef[used] - np.average(coef[used], weights=precision[used])) / se[used]
    return (
        used,
        float(np.sum(special.ndtri(special.stdtr(df[used], -abs(t))) ** 2)),
        used.sum() - 1.0,
    )
