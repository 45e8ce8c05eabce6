"""Least squares on host data, split into blocks that are fitted in a thread pool."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.layouts.blocked import BlockedGroups
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.layouts.dense import DenseLayout
from jaxreg.kernels.layouts.host_clusters import ClusteredChunks
from jaxreg.kernels.least_squares.compiled import (
    fit_dense,
    get_dimensions,
    reorthogonalize_dense,
    solve_dense_normal_equations,
)
from jaxreg.kernels.least_squares.resident import SolverStage, fits_on_device, solve_resident_blocks
from jaxreg.kernels.least_squares.solution import Solution
from jaxreg.kernels.least_squares.solver import (
    solve_normal_equations,
    solve_with_reorthogonalization,
)
from jaxreg.kernels.least_squares.underdetermined import solve_underdetermined
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import devices, tuning
from jaxreg.runtime.blas import limit_blas_threads
from jaxreg.runtime.buffers import stage_array
from jaxreg.runtime.chunking import collect_items, trim_items
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.fast_math import jit_with_fast_math
from jaxreg.runtime.pytrees import select_items
from jaxreg.runtime.threads import map_in_threads

_solve_slice_normal_equations = jit_with_fast_math(
    solve_dense_normal_equations, static_argnums=(1,)
)
_fit_slice_on_device = jit(fit_dense, static_argnums=1)


def fit_groups(source: RowSource, grouping: Grouping, options: SolveOptions) -> Solution:
    """Fit each group, returning NumPy arrays. Only rank-deficient groups keep a null space."""
    blocks = BlockedGroups(source, grouping, ClusteredChunks)
    is_on_device = devices.is_host_data_accelerated()

    def run_stage(stage: SolverStage, group_indices: np.ndarray) -> Iterator[Any]:
        if is_on_device:
            is_resident = fits_on_device(source, grouping.sizes[group_indices])
            yield from solve_resident_blocks(
                source, grouping, stage, options, group_indices[is_resident]
            )
            group_indices = group_indices[~is_resident]
        if len(group_indices):
            yield from blocks.map_blocks(lambda block, _: stage(block, options), group_indices)

    solved = solve_underdetermined(source, grouping, options)
    with _share_cores(int(grouping.sizes.sum()), source.term_count):
        return solve_in_stages(run_stage, len(grouping.sizes), source.term_count, options, solved)


def _share_cores(row_count: int, term_count: int) -> AbstractContextManager[None]:
    return (
        limit_blas_threads() if tuning.uses_parallel_blas(row_count, term_count) else nullcontext()
    )


def solve_in_stages(
    run_stage: Callable[[SolverStage, np.ndarray], Iterable[tuple[np.ndarray, Solution]]],
    group_count: int,
    term_count: int,
    options: SolveOptions,
    solved: Iterable[tuple[np.ndarray, Solution]] = (),
) -> Solution:
    """Solve the normal equations, then reorthogonalize the groups that are not accurate.

    `run_stage(stage, group_indices)` yields pairs of group indices and their padded solutions.
    `solved` holds such pairs for the groups that need neither stage.
    """
    null_spaces = []

    def extract_null_spaces(stage: SolverStage, result: tuple[np.ndarray, Any]) -> Any:
        group_indices, block_solution = result[0], trim_items(result[1], len(result[0]))
        if options.include_description:
            is_final = block_solution.is_accurate.all(1) | (stage is solve_with_reorthogonalization)
            rank_deficient = is_final & (block_solution.rank[:, 0] < term_count)
            null_spaces.append(
                (
                    group_indices[rank_deficient],
                    block_solution.description.null_space[rank_deficient],
                )
            )
            block_solution = _replace_null_space(block_solution, None)
        return group_indices, block_solution

    is_pending = np.ones(group_count, bool)

    def update_pending(stage: SolverStage, result: tuple[np.ndarray, Any]) -> Any:
        group_indices, block_solution = extract_null_spaces(stage, result)
        is_pending[group_indices] = ~block_solution.is_accurate.all(1)
        return group_indices, block_solution

    solution: Any = collect_items(
        map(partial(update_pending, solve_with_reorthogonalization), solved), (group_count,), None
    )
    for stage in (solve_normal_equations, solve_with_reorthogonalization):
        if is_pending.any():
            results = map(
                partial(update_pending, stage), run_stage(stage, np.flatnonzero(is_pending))
            )
            solution = collect_items(results, (group_count,), solution)
    if options.include_description:
        rank_deficient, matrices = map(np.concatenate, zip(*null_spaces, strict=True))
        solution = _replace_null_space(solution, matrices[rank_deficient.argsort()])
    return solution


def _replace_null_space(solution: Any, null_space: np.ndarray | None) -> Solution:
    return solution._replace(description=solution.description._replace(null_space=null_space))


def fit_slices(tile: Tile, options: SolveOptions, dtype: Any) -> Solution:
    """`fit_dense` for NumPy arrays, in equal slices that are copied only if XLA requires it."""
    problem_count, n, k, outcome_count = get_dimensions(tile)
    row_count = problem_count * n * (k + outcome_count) // (k + 1)  # as if with one outcome
    is_eager = tuning.is_eager_job(row_count, problem_count * outcome_count, k + 1, is_dense=True)
    layout = _BlasLayout if tuning.should_compile_algebra(problem_count, k) else DenseLayout
    outcomes_per_slice = tuning.get_outcome_slice_size(n, k, outcome_count)
    get_slice_size = (
        tuning.get_eager_slice_size
        if is_eager and layout is DenseLayout
        else tuning.get_host_slice_size
    )
    problems_per_slice = get_slice_size(problem_count, n, k, outcomes_per_slice)

    def fit_slice(index: tuple[slice, slice]) -> Any:
        X, Y, weights, *_ = jax.tree.map(lambda a: a if len(a) == 1 else a[index[0]], tile)
        arrays = X, Y[:, index[1]], weights
        if is_eager:
            return index, fit_eagerly(
                Tile(*jax.tree.map(lambda a: np.asarray(a, dtype), arrays)), options, layout
            )
        staged = Tile(*map(partial(stage_array, dtype), Tile._fields, arrays))
        if devices.is_accelerated():
            return index, jax.device_get(_fit_slice_on_device(jax.device_put(staged), options))
        solution = _solve_slice_normal_equations(staged, options)
        if not np.asarray(solution.is_accurate).all():  # usually skips one compilation
            solution = reorthogonalize_dense(staged, solution, options)
        return index, jax.tree.map(np.asarray, solution)

    slices = itertools.product(
        _split_into_slices(problem_count, problems_per_slice),
        _split_into_slices(outcome_count, outcomes_per_slice),
    )
    with _share_cores(problem_count * n, k):
        return collect_items(map_in_threads(fit_slice, slices), (problem_count, outcome_count))


class _BlasLayout(DenseLayout):
    """NumPy rows, which BLAS sums, with a basis on the device, so that the algebra is compiled."""

    def get_shift(self) -> Any:
        shift = super().get_shift()
        return shift._replace(y=jax.device_put(shift.y))

    def sum[P, T](self, per_tile: Callable[[Tile, P], T], params: P) -> T:
        return super().sum(per_tile, jax.tree.map(np.asarray, params))

    def map_rows[P](self, per_row: Callable[[Tile, P], Any], params: P) -> Any:
        return super().map_rows(per_row, jax.tree.map(np.asarray, params))


def fit_eagerly(
    tile: Tile, options: SolveOptions, layout: type[DenseLayout] = DenseLayout
) -> Solution:
    """Compute `fit_dense` on NumPy."""
    count = len(tile.Y)
    tile = jax.tree.map(
        lambda a: a if len(a) == count else np.broadcast_to(a, (count, *a.shape[1:])), tile
    )
    solution = jax.tree.map(np.asarray, solve_normal_equations(layout(tile), options))
    if len(pending := np.flatnonzero(~solution.is_accurate.all(1))):
        refined = solve_with_reorthogonalization(DenseLayout(select_items(tile, pending)), options)
        return collect_items([(slice(None), solution), (pending, refined)], (count,))
    return solution


def _split_into_slices(count: int, size: int) -> list[slice]:
    """Cover `range(count)` with slices of length `size`. The last two may overlap."""
    return [slice(min(start, count - size), start + size) for start in range(0, count, size)]
