"""Compiled, differentiable least squares on JAX arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Int

from jaxreg.kernels.layouts.dense import DenseLayout
from jaxreg.kernels.layouts.ragged import RaggedData, RaggedLayout
from jaxreg.kernels.least_squares.derivatives import solve_differentiably
from jaxreg.kernels.least_squares.solution import Solution
from jaxreg.kernels.least_squares.solver import (
    Layout,
    solve_normal_equations,
    solve_with_reorthogonalization,
)
from jaxreg.kernels.linalg import select_groups
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import tuning
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.jax_config import use_kernel_config


def fit_dense(tile: Tile, options: SolveOptions) -> Solution:
    """Fit one problem per tile. An array whose leading axis has length 1 is shared by all."""
    tile = tile._replace(segments=Segments(shards=options.shards))
    return solve_differentiably(_DenseProblem(options), tile, ())


def fit_ragged(
    data: RaggedData,
    ids: Int[Array, " n"],
    clusters: tuple[Int[Array, " n"], ...],
    group_count: int,
    options: SolveOptions,
) -> Solution:
    """Fit one problem per distinct value of `ids`."""
    ids = jnp.where((ids >= 0) & (ids < group_count), ids, group_count).astype(jnp.int32)
    weights, leverage = (None if a is None else a[:, None] for a in (data.weights, data.leverage))
    # Derivatives need no sort: each row is a tile, and a segment sum adds a group's tiles.
    segments = Segments(ids, group_count, options.shards)
    tile = Tile(data.X[:, None], data.Y.T[..., None], weights, leverage, data.absorbed, segments)
    solution = solve_differentiably(_RaggedProblem(options), tile, clusters)
    return _transpose_row_values(solution)


@dataclass(frozen=True)
class _DenseProblem:
    options: SolveOptions

    def solve(self, tile: Tile, keys: Any, options: SolveOptions) -> Solution:
        return _solve_dense(tile, options)

    def make_layout(self, tile: Tile, keys: Any) -> Layout:
        return DenseLayout(tile, self.options.shards, single_chunk=True)


@dataclass(frozen=True)
class _RaggedProblem:
    options: SolveOptions

    def solve(self, tile: Tile, keys: Any, options: SolveOptions) -> Solution:
        ids, group_count = tile.segments.ids, tile.segments.count
        return _transpose_row_values(
            _solve_ragged(_get_rows(tile), ids, keys, group_count, options)
        )

    def make_layout(self, tile: Tile, keys: Any) -> Layout:
        segments = tile.segments
        return RaggedLayout(
            _get_rows(tile), segments.ids, segments.count, keys, segments.shards, single_chunk=True
        )


def _get_rows(tile: Tile) -> RaggedData:
    weights, leverage = (None if a is None else a[:, 0] for a in (tile.weights, tile.leverage))
    return RaggedData(tile.X[:, 0], tile.Y[..., 0].T, weights, tile.absorbed, leverage)


def _transpose_row_values(solution: Solution) -> Solution:
    """Convert `per_row` between one tile of all rows and a tile per row."""
    return solution if solution.per_row is None else solution._replace(per_row=solution.per_row.T)


def _solve_dense(tile: Tile, options: SolveOptions) -> Solution:
    @custom_vmap
    def fit(tile: Tile) -> Solution:
        if options.skip_first_stage:
            tile = _select_problems(tile, lambda array: array, len(tile.Y))
            return solve_with_reorthogonalization(DenseLayout(tile, options.shards), options)
        return reorthogonalize_dense(tile, solve_dense_normal_equations(tile, options), options)

    @fit.def_vmap
    @use_kernel_config()
    def merge_axes(axis_size: int, mapped: Any, tile: Tile) -> Any:
        # Merging the mapped axis into the batch keeps reorthogonalization conditional per problem.
        problem_count = tile.Y.shape[-3]

        def merge(array: Array, is_mapped: bool) -> Array:
            if not is_mapped and len(array) == 1 and array is not tile.Y:
                return array
            core_shape = array.shape[1 + is_mapped :]
            return jnp.broadcast_to(array, (axis_size, problem_count, *core_shape)).reshape(
                -1, *core_shape
            )

        merged = fit(jax.tree.map(merge, tile, mapped[0]))
        solution = jax.tree.map(
            lambda leaf: leaf.reshape(axis_size, problem_count, *leaf.shape[1:]), merged
        )
        return solution, jax.tree.map(lambda _: True, solution)

    return fit(tile)


def _solve_ragged(
    data: RaggedData,
    ids: Int[Array, " n"],
    clusters: tuple[Int[Array, " n"], ...],
    group_count: int,
    options: SolveOptions,
) -> Solution:
    @sequential_vmap  # vmap would turn the cond into a select and always reorthogonalize
    def fit(data: Any, ids: Array, clusters: Any) -> Solution:
        layout = RaggedLayout(data, ids, group_count, clusters, options.shards)
        initial = solve_normal_equations(layout, options)
        is_accurate = initial.is_accurate.all(1)

        def reorthogonalize() -> Solution:
            refined = solve_with_reorthogonalization(layout, options)
            merged = select_groups(
                is_accurate, initial._replace(per_row=None), refined._replace(per_row=None)
            )
            if initial.per_row is None or refined.per_row is None:
                return merged
            is_row_accurate = layout.expand_to_rows(is_accurate[:, None])
            return merged._replace(
                per_row=jnp.where(is_row_accurate, initial.per_row, refined.per_row)
            )

        return lax.cond(is_accurate.all(), lambda: initial, reorthogonalize)

    return fit(data, ids, clusters)


def _select_problems(tile: Tile, select: Callable[[Array], Array], problem_count: int) -> Tile:
    """Apply `select` to each array of `tile`, and broadcast shared arrays to `problem_count`."""

    def select_or_broadcast(array: Array) -> Array:
        is_shared = len(array) == 1
        return (
            jnp.broadcast_to(array, (problem_count, *array.shape[1:]))
            if is_shared
            else select(array)
        )

    return jax.tree.map(select_or_broadcast, tile)


def get_dimensions(tile: Tile) -> tuple[int, int, int, int]:
    """Return the numbers of problems, rows, terms and outcomes."""
    (_, n, k), (problem_count, m, _) = tile.X.shape, tile.Y.shape
    return problem_count, n, k, m


@partial(jit, static_argnums=1)
def solve_dense_normal_equations(tile: Tile, options: SolveOptions) -> Solution:
    """Solve the normal equations in the shifted basis, one block of problems at a time."""
    problem_count, block_size = len(tile.Y), tuning.get_dense_block_size(*get_dimensions(tile))

    @jax.jit  # noqa: TID251 (a closure over tracers, traced once for both uses)
    def solve_block(start: Any) -> Solution:
        block = _select_problems(
            tile, lambda array: lax.dynamic_slice_in_dim(array, start, block_size), block_size
        )
        return solve_normal_equations(DenseLayout(block, options.shards), options)

    def store_block(index: Array, solution: Solution) -> Solution:
        start = jnp.minimum(
            index * block_size, problem_count - block_size
        )  # the last block may overlap
        update = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(update, solution, solve_block(start))

    if block_size == problem_count:
        return solve_block(0)
    initial = jax.tree.map(
        lambda leaf: jnp.zeros((problem_count, *leaf.shape[1:]), leaf.dtype),
        jax.eval_shape(solve_block, 0),
    )
    return lax.fori_loop(0, -(-problem_count // block_size), store_block, initial)


@partial(jit, static_argnums=2)
def reorthogonalize_dense(tile: Tile, solution: Solution, options: SolveOptions) -> Solution:
    """Refit with reorthogonalization the problems for which `solution.is_accurate` is false."""
    problem_count, block_size = (
        len(tile.Y),
        -(-tuning.get_dense_slice_size(*get_dimensions(tile)) // 8),
    )
    is_pending = ~solution.is_accurate.all(1)
    pending_count = is_pending.sum()

    def solve_block(carry: tuple[Any, Solution]) -> tuple[Any, Solution]:
        start, solution = carry
        indices = lax.dynamic_slice_in_dim(queue, start, block_size)
        block = _select_problems(
            tile, lambda array: jnp.take(array, indices, axis=0, mode="clip"), block_size
        )
        refined = solve_with_reorthogonalization(DenseLayout(block, options.shards), options)
        merged = jax.tree.map(lambda a, b: a.at[indices].set(b, mode="drop"), solution, refined)
        return start + block_size, merged

    (queue,) = jnp.nonzero(is_pending, size=problem_count + block_size, fill_value=problem_count)
    loop = partial(lax.while_loop, lambda carry: carry[0] < pending_count, solve_block)
    # Without the cond, XLA may hoist work out of the loop and run it even for an empty queue.
    return lax.cond(pending_count > 0, loop, lambda carry: carry, (0, solution))[1]
