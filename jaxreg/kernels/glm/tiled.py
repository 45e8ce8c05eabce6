"""Plain Newton steps on blocks of groups that stay in cache, or on an accelerator.

There is no step control and no treatment of separation or collinearity. A group that needs one is
reported as unsolved, and `host.py` fits it from the beginning.
"""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from jaxreg.kernels.glm.families import Family
from jaxreg.kernels.glm.irls import is_small_step
from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.layouts.chunked import RowSource, make_segments, pack_tile
from jaxreg.kernels.layouts.packer import Tiling
from jaxreg.kernels.layouts.planner import plan_blocks
from jaxreg.kernels.linalg import factor_ldl, get_diagonal, map_over_groups, multiply_vector
from jaxreg.kernels.reductions import combine_columns, sum_cross_products, sum_outer_products
from jaxreg.kernels.tiles import Tile
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime import devices, tuning
from jaxreg.runtime.chunking import trim_items
from jaxreg.runtime.fast_math import jit_with_fast_math
from jaxreg.runtime.namespace import get_namespace, while_loop
from jaxreg.runtime.threads import map_in_threads
from jaxreg.runtime.tuning import ChunkShape

_MAX_STEPS = 12


def _solve_step(gram: Any, gradient: Any) -> tuple[Any, Any]:
    """Return the Newton step, and whether every column that is not zero took part in it."""
    diagonal = get_diagonal(gram)
    min_pivot = get_tolerances(gram.dtype).exclusive_share * diagonal
    transform, inverse_pivots = factor_ldl(gram, min_pivot, unroll=True)
    step = multiply_vector(transform, inverse_pivots * multiply_vector(transform.mT, gradient))
    return step, ((inverse_pivots > 0) | (diagonal == 0)).all(-1)


def solve_block(family: Family, tile: Tile) -> tuple[Float[Any, "t r"], Bool[Any, " g"]]:
    """Return the linear index, and the groups for which it is the optimum.

    `tile.Y` holds the outcome and the offset.
    """
    X, (y, offset), weights = tile.X.values.swapaxes(0, 1), tile.Y.values, cast(Any, tile.weights)
    xp, segments, is_row = get_namespace(y), tile.segments, weights > 0
    y = xp.where(is_row, y, 1)
    average = segments.gather(segments.sum((weights * y).sum(1)) / segments.sum(weights.sum(1)))
    average = average[:, None]

    def count_rows(mask: Any) -> Any:
        return segments.sum((mask & is_row).sum(1, np.int32))

    def take_step(carry: Any) -> Any:
        count, index, _, _ = carry
        excess = (index - offset) * (count == 0)  # the start is no combination of the terms
        score, information = family.compute_derivatives(y, index)
        columns = weights * (score + information * excess), weights * information
        # The exponential is vectorized only outside the reductions.
        score, information = columns if xp is np else lax.optimization_barrier(columns)
        sums = segments.sum((sum_outer_products(X, information), sum_cross_products(X, score)))
        is_scalar = tuning.should_scalarize(X.shape[1], 1)
        change, is_regular = map_over_groups(_solve_step, *sums, scalar=is_scalar)
        step = combine_columns(segments.gather(change)[:, None], X)[:, 0] - excess
        return count + 1, index + step, count_rows(~is_small_step(step, index)) == 0, is_regular

    def should_continue(carry: Any) -> Any:
        return (carry[0] < _MAX_STEPS) & (~carry[2] & carry[3]).any()

    is_regular = count_rows(is_row) > 0
    start = 0, family.compute_start(y, average), xp.zeros_like(is_regular), is_regular
    _, index, is_done, is_regular = while_loop(xp, should_continue, take_step, start)
    tolerance = get_tolerances(y.dtype).exclusive_share
    is_interior = count_rows(family.find_boundary_rows(y, index, average, tolerance)) == 0
    return index, is_done & is_regular & is_interior


_solve_compiled_block = jit_with_fast_math(solve_block, static_argnums=(0,))


def solve_regular_groups(
    family: Family, source: RowSource, grouping: Grouping, index: Float[np.ndarray, " n"]
) -> Bool[np.ndarray, " g"]:
    """Write the linear index of each group's rows to `index`, and return the solved groups."""
    (order, starts, sizes), is_solved = grouping, np.zeros(len(grouping.sizes), bool)

    def solve_groups(block: tuple[np.ndarray, ChunkShape]) -> None:
        groups, shape = block
        tiling = Tiling(Grouping(order, starts[groups], sizes[groups]), shape.height)
        packer = tiling.make_chunk_packer(shape)
        segments = make_segments(packer, shape, len(groups))
        if shape != ordinary_shape:
            segments = replace(segments, count=1)
        kernel = solve_block if shape.is_eager else _solve_compiled_block
        result = kernel(family, pack_tile(packer, source, segments))
        values, is_optimal = trim_items(result, max(len(tiling), len(groups)))
        packer.unpack_columns(values[: len(tiling), None], index[None])
        is_solved[groups] = is_optimal[: len(groups)]

    with devices.prefer_accelerator(tuning.is_worth_transfer(int(sizes.sum()))):
        ordinary_shape = shape = tuning.choose_iterative_shape(
            sizes, source.term_count, state_count=2
        )
        blocks = plan_blocks(
            sizes,
            shape,
            max_rows=shape.tile_count * shape.height,
            get_large_shape=partial(tuning.choose_single_group_shape, is_eager=shape.is_eager),
        )
        list(map_in_threads(solve_groups, blocks))
    return is_solved
