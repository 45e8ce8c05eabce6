"""Refits of resampled rows or clusters."""

from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxreg.data.problem import LinearProblem
from jaxreg.kernels import resampling
from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.linalg import dot, factor_ldl
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.postestimation.bootstrap.units import ResamplingUnits, WhitenedUnits
from jaxreg.results.fit import Fit
from jaxreg.runtime.chunking import map_matrices
from jaxreg.runtime.namespace import (
    get_namespace,
    jit_portable,
    matmul,
)
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.threads import map_in_threads

_MAX_BATCH_ROWS = 1 << 21


@jit_portable
def _solve_coefficient_shifts(
    sums: Float[Array, "c k k+1"], root: Float[Array, "c k k"]
) -> Float[Array, "c k"]:
    """Solve each resample's normal equations by LDL for the coefficient change; NaN if aliased."""
    xp, tolerance = get_namespace(sums), get_tolerances(sums.dtype).negligible
    min_pivot = xp.full(sums.shape[:2], tolerance)
    unit_upper, inverse_pivots = factor_ldl(sums[..., :-1], min_pivot, unroll=False)
    directions = matmul(root, unit_upper)
    is_unidentified = dot(directions**2, 1.0 * (inverse_pivots == 0)[:, None]) > tolerance * dot(
        root, root
    )
    steps = matmul(sums[:, None, :, -1], unit_upper) * inverse_pivots[:, None]
    return xp.where(is_unidentified, np.nan, dot(directions, steps))


def draw_by_reweighting(
    fit: Fit, units: ResamplingUnits, reps: int, seed: int, progress: Progress
) -> Any:
    """Draw linear coefficients by reweighting the units' cross-products, without copying rows."""
    if (problem := fit.estimator.linearize(fit)).has_unnested_effects:
        return _draw_by_reabsorbing(problem, units, reps, seed, progress)
    whitened, k = WhitenedUnits.from_problem(problem, units), len(fit.terms)
    upper = np.triu_indices(k, m=k + 1)
    draws = np.empty((len(units.sizes), reps, k))

    def compute_features(unit_slice: slice) -> np.ndarray:
        return whitened.compute_cross_products(unit_slice)[upper]

    def load_systems(
        sums: np.ndarray, roots: np.ndarray, items: slice
    ) -> tuple[np.ndarray, np.ndarray]:
        systems = np.empty((items.stop - items.start, k, k + 1))
        systems[:, *upper] = sums[items]
        systems[..., :k] = np.triu(systems[..., :k]) + np.triu(systems[..., :k], 1).mT
        return systems, roots[np.arange(items.start, items.stop) // reps]

    for group_slice, sums in resampling.compute_weighted_sums(
        compute_features, units.sizes, resampling.draw_counts, reps, seed, progress
    ):
        load = partial(load_systems, sums.reshape(-1, sums.shape[-1]), whitened.root[group_slice])
        shifts = map_matrices(_solve_coefficient_shifts, load, len(sums) * reps, k)
        draws[group_slice] = shifts.reshape(-1, reps, k)
    return draws + fit.estimates.coef[:, None]


def _draw_by_reabsorbing(
    problem: LinearProblem, units: ResamplingUnits, reps: int, seed: int, progress: Progress
) -> Any:
    """Draw linear coefficients by refitting, with fixed effects that span the clusters."""

    def refit(batch: tuple[np.random.Generator, int]) -> np.ndarray:
        factors, (counts,) = (
            np.zeros(len(problem.sample.keep)),
            resampling.draw_counts(batch[0], units.sizes, 1),
        )
        factors[units.rows] = counts.repeat(np.diff(units.bounds))
        progress.advance(len(units.sizes))
        return problem.refit_reweighted(factors)

    return np.stack([*map_in_threads(refit, resampling.make_seeded_batches(reps, 1, seed))], axis=1)


def draw_by_refitting(
    fit: Fit, units: ResamplingUnits, reps: int, seed: int, progress: Progress
) -> Any:
    """Draw coefficients by refitting each resample of each group as a separate group."""
    refit = fit.estimator.make_resampler(fit)
    group_count, unit_sizes = len(units.sizes), np.diff(units.bounds)
    row_groups, draws = np.arange(group_count).repeat(units.sizes).repeat(unit_sizes), []
    for rng, batch_reps in resampling.make_seeded_batches(
        reps, max(1, _MAX_BATCH_ROWS // len(units.rows)), seed
    ):
        copies = (
            resampling.draw_counts(rng, units.sizes, batch_reps)
            .astype(np.intp)
            .repeat(unit_sizes, axis=1)
        )
        sizes = np.concatenate(
            [np.bincount(row_groups, row_copies, group_count) for row_copies in copies]
        ).astype(np.intp)
        grouping = Grouping(
            np.tile(units.rows, batch_reps).repeat(copies.ravel()), sizes.cumsum() - sizes, sizes
        )
        draws.append(
            refit(grouping, np.tile(np.arange(group_count), batch_reps)).reshape(
                batch_reps, group_count, -1
            )
        )
        progress.advance(batch_reps * group_count)
    return np.concatenate(draws).swapaxes(0, 1)
