"""Descents whose solver runs on NumPy, so that only the model is compiled, or nothing is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxreg.kernels.layouts.planner import split_runs
from jaxreg.kernels.linalg import map_over_groups
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult
from jaxreg.kernels.nonlinear.descent import SolverConfig, advance_state, initialize_states
from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.nonlinear.multistart import estimate_pass_count
from jaxreg.kernels.nonlinear.normal_equations import (
    NormalEquations,
    compute_normal_equations,
    compute_normal_equations_by_matmul,
    list_tiles,
    map_tiles,
    sum_over_tiles,
    vmap_tiles,
)
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import tuning
from jaxreg.runtime.chunking import collect_items, map_in_chunks
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.pytrees import concatenate_trees, select_items
from jaxreg.runtime.threads import map_in_threads, raise_if_cancelled
from jaxreg.tracing.scalarize import UnsupportedError

# Maps each job's first tile, tile count, parameters, basis and loss precision to its sums.
RowPass = Callable[[Any, Any, Any, Any, Any], NormalEquations]


def has_eager_solver(config: SolverConfig, problem_count: int) -> bool:
    """Return whether the solver's iterations are few enough for NumPy."""
    iteration_count = problem_count * estimate_pass_count(config)
    return config.optimizer is None and tuning.is_small_descent(iteration_count, 0, config.model.k)


def is_interpreted(
    config: SolverConfig, problem_count: int, value_count: int, example: Tile
) -> bool:
    """Return whether the model, too, runs on NumPy. `example` holds one NumPy tile."""
    pass_count, model = estimate_pass_count(config), config.model
    if not (
        model.uses_fused_loop
        and config.optimizer is None
        and tuning.is_small_descent(problem_count * pass_count, value_count * pass_count, model.k)
    ):
        return False
    ones = np.ones((1, model.k, model.k), example.Y.dtype)
    try:
        precision = None if model.loss == "squared" else ones[:, 0, 0]
        vmap_tiles(compute_normal_equations_by_matmul, model, example, ones[:, 0], ones, precision)
    except UnsupportedError:
        return False
    return True


def run_descents_eagerly(
    config: SolverConfig, run_pass: RowPass, jobs: DescentJob
) -> OptimizeResult:
    """Iterate all `jobs` together, dropping each when it is done."""
    count, parts = len(jobs.start), []
    indices, (states, optimizer_states) = np.arange(count), initialize_states(config, jobs)
    while len(indices):
        raise_if_cancelled()
        point = states.get_parameters(states.u), states.basis, states.get_loss_precision(jobs)
        equations = run_pass(jobs.first_tile, jobs.tile_count, *point)
        states, optimizer_states = advance_state(
            config, None, jobs, states, optimizer_states, equations
        )
        if states.done.any():
            parts.append(select_items((indices, states.best), states.done))
            indices, jobs, states, optimizer_states = select_items(
                (indices, jobs, states, optimizer_states), np.flatnonzero(~states.done)
            )
    return collect_items(parts, (count,))


def make_interpreted_pass(model: Model, data: Tile) -> RowPass:
    """Return the pass over the NumPy tiles of `data`, in batches that stay in cache."""
    max_tiles = max(1, tuning.CACHE_BATCH_ROW_COUNT // 2 // data.Y.shape[1])

    def sum_batch(first_tiles: Any, tile_counts: Any, *point: np.ndarray) -> NormalEquations:
        segments, tiles = Segments(), first_tiles
        if tile_counts.max() > 1:
            tiles, ids = list_tiles(first_tiles, tile_counts)
            segments = Segments(ids, len(first_tiles))
        batch = map_tiles(lambda array: array.take(tiles, 0), data)._replace(segments=segments)
        return segments.sum(vmap_tiles(compute_normal_equations_by_matmul, model, batch, *point))

    def run_pass(first_tiles: Any, tile_counts: Any, *point: np.ndarray) -> NormalEquations:
        tile_counts = np.ones_like(first_tiles) if tile_counts is None else tile_counts
        if tile_counts.sum() <= max_tiles:
            return sum_batch(first_tiles, tile_counts, *point)
        jobs = first_tiles, tile_counts, *point
        runs = split_runs(tile_counts, max_tiles)
        return concatenate_trees(
            list(map_in_threads(lambda run: sum_batch(*select_items(jobs, run)), runs))
        )

    return run_pass


def make_compiled_pass(model: Model, data: Tile, width: int) -> RowPass:
    """Return the pass over the device tiles of `data`, for `width` jobs per kernel call."""

    def run_pass(*jobs: Any) -> NormalEquations:
        return map_in_chunks(
            partial(_sum_jobs, model, data), partial(select_items, jobs), len(jobs[0]), width
        )

    return run_pass


@partial(jit, static_argnums=0)
def _sum_jobs(model: Model, data: Tile, jobs: Any) -> NormalEquations:
    max_tile_count = None if jobs[1] is None else jobs[1].max()

    def sum_job(
        first_tile: Any, tile_count: Any, theta: Any, basis: Any, precision: Any
    ) -> NormalEquations:
        sum_over_rows = partial(sum_over_tiles, data, first_tile, tile_count, max_tile_count)
        return compute_normal_equations(model, theta, basis, precision, sum_over_rows)

    return map_over_groups(sum_job, *jobs, scalar=False)
