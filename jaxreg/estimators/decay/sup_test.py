"""The sup score test of `delta = 0`, where `lam` is unidentified under the null (Hansen 1996).

Each rate on a grid has a robust score statistic for adding its exposure to the linear model; the
test statistic is the largest in absolute value. Its null distribution comes from a multiplier
bootstrap of the row or cluster scores. The largest scores get Rademacher multipliers, which
preserves the test's size when a few rows dominate. The others get normal multipliers, whose sum is
drawn directly from its covariance, so the cost of a draw does not grow with the row count.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample, with_columns
from jaxreg.formula.curve import Curve
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import group_rows, sum_by
from jaxreg.kernels.least_squares import rowwise
from jaxreg.results.estimates import divide_or_nan, freeze_array
from jaxreg.results.report import Report
from jaxreg.results.tables import drop_single_group_axis, make_group_table
from jaxreg.runtime.threads import map_in_threads

_RATE_COUNT = 16
_RADEMACHER_COUNT = 48  # scores per group that get Rademacher multipliers
_DRAWS_PER_CHUNK = 1 << 18


@dataclass(frozen=True, eq=False, repr=False)
class SupTest(Report):
    """The result of `DecayFit.test`. With `by=`, each attribute has one entry per group.

    Attributes:
        statistic: The largest absolute score statistic over the grid of rates.
        p_value: The multiplier bootstrap p-value for `delta = 0`.
        lam: The rate on the grid that attains `statistic`.

    Example:
        >>> import jaxreg
        >>> D, U = np.arange(12.0), np.tile([1.0, 2.0, 3.0], 4)
        >>> y = 1 + 2 * np.exp(-0.5 * D) * U + 0.01 * np.cos(3 * D)
        >>> test = jaxreg.distance_decay("y ~ 1", {"y": y, "D": D, "U": U}).test(reps=99)
        >>> list(test.tidy().columns)
        ['statistic', 'p_value', 'lam']
    """

    sample: Sample
    statistic: Any
    p_value: Any
    lam: Any

    def tidy(self) -> Any:
        """Return a table with one row per group."""
        names = "statistic", "p_value", "lam"
        return make_group_table(
            self.sample, {name: np.atleast_1d(getattr(self, name)) for name in names}
        )


def run_sup_test(
    sample: Sample, curve: Curve, spec: CovarianceSpec, reps: int, seed: int
) -> SupTest:
    *terms, distance, size = curve.compute_inputs(sample.design, sample.rows.values)
    n, k, keep, group_count = len(sample.keep), len(terms), sample.keep, sample.group_count
    distance, size, group = distance.reshape(n, -1), size.reshape(n, -1), sample.row_groups
    rates, min_distance = _make_rate_grid(distance[keep], size[keep], group[keep], group_count)
    excess_distance = np.maximum(distance - min_distance[group, None], 0)
    exposures = map_in_threads(
        lambda rate: (np.exp(-rate[group, None] * excess_distance) * size).sum(1), rates.T
    )
    columns = [*(np.broadcast_to(term, n) for term in terms), *exposures, sample.compute_outcomes()]
    problem = LinearProblem.from_sample(
        with_columns(sample, list(map(str, range(k + _RATE_COUNT))), columns)
    )
    null_solution, residuals = problem.select_columns(
        range(k), range(k, k + _RATE_COUNT + 1)
    ).solve_per_row(rowwise.compute_residuals, _RATE_COUNT + 1)
    scores = (residuals[:-1] * (residuals[-1] * sample.row_weights))[:, keep]

    group, independent_units = group[keep], sample.get_units(spec)
    covariance, _ = independent_units.estimate_covariance(scores)
    units = independent_units.sum_scores(scores)[0]
    absorbed_rank = problem.within.unnested_rank if problem.within else 0
    inflation = divide_or_nan(
        null_solution.nobs[:, 0],
        null_solution.nobs[:, 0] - null_solution.rank[:, 0] - absorbed_rank,
    )
    score_se = np.sqrt(covariance.diagonal(axis1=1, axis2=2))
    # The statistic is undefined for an exposure collinear with the terms, and for a perfect fit.
    is_defined = (null_solution.rss[:, :-1] > 0) & (null_solution.rss[:, -1:] > 0) & (score_se > 0)
    inverse_se = np.where(is_defined, 1 / score_se, 0)
    totals = np.stack([sum_by(group, rate_scores, group_count) for rate_scores in scores], axis=1)
    t = abs(np.nan_to_num(totals)) * inverse_se / np.sqrt(inflation)[:, None]
    statistic = np.where(is_defined.any(1), t.max(1), np.nan)
    correlation = np.nan_to_num(covariance * inverse_se[:, None] * inverse_se[..., None])
    # Independent signs would break serial correlation, so HAC scores get normal multipliers only.
    largest_scores = _select_largest_scores(units.values, units.group, inverse_se) * (
        not spec.is_hac
    )
    exceedance_count = _count_exceedances(correlation, largest_scores, statistic, reps, seed)
    p_value = np.where(np.isnan(statistic), np.nan, (1 + exceedance_count) / (1 + reps))
    rate = np.where(np.isnan(statistic), np.nan, rates[np.arange(group_count), t.argmax(1)])
    return SupTest(
        sample,
        *(drop_single_group_axis(sample, freeze_array(a)) for a in (statistic, p_value, rate)),
    )


def _make_rate_grid(
    distance: Float[np.ndarray, "n m"], size: Float[np.ndarray, "n m"], group: Any, group_count: int
) -> tuple[Float[np.ndarray, "g rates"], Float[np.ndarray, " g"]]:
    """Return each group's geometric grid of rates, and its minimum distance.

    The rates range from almost no decay to a decay that leaves only the closest rows.
    """
    closest = np.where(size != 0, distance, np.inf).min(1)
    low, high = np.full(group_count, np.inf), np.zeros(group_count)
    np.minimum.at(low, group, closest)
    np.maximum.at(high, group, np.where(size != 0, distance, 0).max(1))
    gaps = closest - low[group]
    has_gap = (gaps > 0) & (gaps < np.inf)
    mean_log_gap = sum_by(group, np.log(np.where(has_gap, gaps, 1)), group_count) / sum_by(
        group, 1.0 * has_gap, group_count
    )
    distance_range = np.where(high > low, high - low, 1)
    typical_gap = np.where(np.isfinite(mean_log_gap), np.exp(mean_log_gap), distance_range)
    return np.geomspace(0.5 / distance_range, 20 / typical_gap, _RATE_COUNT, axis=1), np.where(
        low < np.inf, low, 0
    )


def _select_largest_scores(
    scores: Float[np.ndarray, "rates n"], group: Any, inverse_se: np.ndarray
) -> np.ndarray:
    """Return each group's largest standardized scores, by descending norm.

    The shape is `(g, _RATE_COUNT, _RADEMACHER_COUNT)`, padded with zeros for small groups.
    """
    standardized = np.nan_to_num(scores.T * inverse_se[group], copy=False)
    order = (-np.einsum("nr,nr->n", standardized, standardized)).argsort()
    within, starts, sizes = group_rows(len(order), group[order], len(inverse_se), None)
    order, ranks = order if within is None else order[within], np.arange(_RADEMACHER_COUNT)
    selected = standardized[order.take(starts[:, None] + ranks, mode="clip")]
    return (selected * (ranks < sizes[:, None])[..., None]).mT


def _count_exceedances(
    correlation: Any, largest_scores: Any, statistic: Any, reps: int, seed: int
) -> Any:
    """Count, per group, the bootstrap draws whose sup statistic is at least `statistic`."""
    values, vectors = np.linalg.eigh(correlation - largest_scores @ largest_scores.mT)
    # The symmetric square root is unique, so the draws do not depend on eigenvector signs.
    roots = vectors * np.sqrt(np.maximum(values, 0))[:, None] @ vectors.mT
    loadings, rng = np.concatenate([largest_scores, roots], axis=2), np.random.default_rng(seed)
    draws = np.vstack(
        [rng.choice([-1, 1], (_RADEMACHER_COUNT, reps)), rng.standard_normal((_RATE_COUNT, reps))]
    )
    chunk_size = max(1, _DRAWS_PER_CHUNK // (_RATE_COUNT * reps))

    def count_chunk(start: int) -> np.ndarray:
        chunk = slice(start, start + chunk_size)
        return (abs(loadings[chunk] @ draws).max(1) >= statistic[chunk, None]).sum(1)

    return np.concatenate(list(map_in_threads(count_chunk, range(0, len(roots), chunk_size))))
