"""A short search for large batches, which settles the problems that have one clear minimum.

One kernel draws starts and ranks them by their projected RSS, with no derivative by a nonlinear
parameter. Two descents follow: from the best draw with the reference signs, and from the best
distant one. Any problem whose result is not clear-cut then gets the full search.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.kernels.linalg import factor_ldl, get_diagonal, map_over_groups
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult
from jaxreg.kernels.nonlinear.descent import SolverConfig
from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.nonlinear.multistart import find_local_minima, needs_restart
from jaxreg.kernels.nonlinear.normal_equations import compute_linear_sums, sum_over_tiles
from jaxreg.kernels.nonlinear.optimality import compute_bread
from jaxreg.kernels.nonlinear.starts import ParameterScales, draw_starts
from jaxreg.kernels.nonlinear.symmetry import get_reference_parameters, relabel_signs_and_order
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.compilation import jit

DRAW_COUNTS = {1: 32, 2: 127}  # by the number of nonlinear parameters
MAX_STEPS = 16
MAX_RIVAL_STEPS = 6
# The likelihood ratio statistic by which a clear minimum beats the typical draw.
_MIN_STATISTIC = 30
_MAX_RELATIVE_ERROR = 0.18  # of a nonlinear parameter at a clear minimum
_RIVAL_TOLERANCE = 1e-9


def can_screen(config: SolverConfig) -> bool:
    model = config.model
    return (
        model.units is not None
        and config.optimizer is None
        and model.uses_fused_loop
        and model.loss == "squared"
        and model.k - model.linear_count in DRAW_COUNTS
        and not model.units.frequency_signs.any()
    )


def find_screenable(model: Model, jobs: DescentJob) -> np.ndarray:
    """Return the jobs with no start to follow, and no bound that a projection would ignore."""
    is_open = np.isnan(jobs.start)[:, ~model.linear]
    is_pinned = (jobs.lower == jobs.upper)[:, ~model.linear]
    is_unbounded = (np.isinf(jobs.lower) & np.isinf(jobs.upper))[:, model.linear]
    has_steps = jobs.max_steps >= MAX_STEPS
    return is_open.any(1) & (is_open | is_pinned).all(1) & is_unbounded.all(1) & has_steps


@partial(jit, static_argnums=0)
def choose_starts(
    model: Model, data: Tile, batch: tuple[ParameterScales, DescentJob]
) -> tuple[Float[Array, "g 2 k"], Float[Array, " g"], Float[Array, " g"]]:
    """Return each job's two starts, the geometric mean RSS of its draws, and its residual df."""
    assert model.units is not None
    (scales, jobs), size = batch, model.linear_count + 1
    draws = draw_starts(model, scales, [], DRAW_COUNTS[model.k - model.linear_count], jobs)
    (m, g, k), max_tile_count = (
        draws.shape,
        None if jobs.tile_count is None else jobs.tile_count.max(),
    )

    def sum_job(first_tile: Any, tile_count: Any, points: Array) -> tuple[Array, Array]:
        def sum_tile(tile: Tile) -> tuple[Array, Array]:
            row_count = jnp.sum(jnp.ones_like(tile.Y) if tile.weights is None else tile.weights > 0)
            sums = compute_linear_sums(model, points, tile)
            return sums, row_count.astype(sums.dtype)

        return sum_over_tiles(data, first_tile, tile_count, max_tile_count, sum_tile)

    def project(sums: Array) -> Array:
        indices = np.zeros((size, size), int)
        indices[np.tril_indices(size)] = np.arange(len(sums))
        gram = jnp.array(
            [[sums[j] for j in row] for row in np.maximum(indices, indices.T).tolist()]
        )
        return 1 / factor_ldl(gram, jnp.zeros_like(gram[0]), unroll=True)[1][-1]

    points = jnp.where(model.linear[None, None], 0, draws).swapaxes(0, 1)
    sums, row_counts = jax.vmap(sum_job)(jobs.first_tile, jobs.tile_count, points)
    rss = map_over_groups(project, sums.reshape(g * m, -1), scalar=True).reshape(g, m).T
    rss = jnp.where(rss > 0, rss, np.inf)

    flat, reference = (
        draws.reshape(-1, k),
        jnp.tile(get_reference_parameters(model, scales, jobs), (m, 1)),
    )
    is_canonical = jnp.ones((m, g), bool)
    for proposal in relabel_signs_and_order(model, flat, reference):
        is_canonical &= ~(abs(proposal - flat) > 0).any(1).reshape(m, g)
    best = jnp.where(is_canonical, rss, np.inf).argmin(0)
    others = jnp.where(np.arange(m)[:, None] == best[None], np.inf, rss)
    is_shift = model.units.get_offset_mask("shift")[None, None]
    positions = jnp.where(is_shift, draws / scales.size[None], jnp.log(abs(draws)) / 2)[
        ..., size - 1 :
    ]
    is_distant = (abs(positions - jnp.take_along_axis(positions, best[None, :, None], 0)) > 1).any(
        2
    )
    rival = jnp.where(is_distant, others, np.inf).argmin(0)
    if k - model.linear_count == 1:
        minima = jnp.where(find_local_minima(draws[..., -1], rss), others, np.inf)
        rival = jnp.where(minima.min(0) < np.inf, minima.argmin(0), rival)
    starts = jnp.take_along_axis(draws, jnp.stack([best, rival])[..., None], 0)
    typical_rss = jnp.exp(jnp.mean(jnp.log(rss), axis=0, where=rss < np.inf))
    return starts.swapaxes(0, 1), typical_rss, row_counts - k


def find_settled(
    model: Model,
    scales: ParameterScales,
    jobs: DescentJob,
    best: OptimizeResult,
    rival: OptimizeResult,
    typical_rss: Float[Any, " g"],
    df: Float[Any, " g"],
) -> np.ndarray:
    """Return the mask of problems for which `best` is a regular, canonical and clear minimum."""
    is_unbeaten = rival.rss + rival.rss_rounding >= best.rss * (1 - _RIVAL_TOLERANCE)
    is_converged = (best.steps < MAX_STEPS) & ~needs_restart(model, scales, jobs, best)
    is_clear = df * np.log(typical_rss / best.rss) > _MIN_STATISTIC
    if model.k - model.linear_count > 1:  # the draws are too sparse to show every minimum
        assert model.units is not None
        variances = (
            get_diagonal(compute_bread(best, jobs.lower == jobs.upper)) * (best.rss / df)[:, None]
        )
        sizes = np.where(model.units.get_offset_mask("shift"), best.typical_size, best.theta)
        is_clear &= ((variances <= (_MAX_RELATIVE_ERROR * sizes) ** 2) | model.linear).all(1)
    return is_converged & is_unbeaten & is_clear
