"""The core reduction: per tile, sum the outer product of a few values computed per row.

The implementation (fused loop or matmul) is selected here, by column count and device. `Segments`
then sums the tiles of each group, and a layout decides how rows become tiles.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxreg.kernels.tiles import Columns, Tile
from jaxreg.runtime import devices, tuning
from jaxreg.runtime.namespace import (
    get_namespace,
    matmul,
)
from jaxreg.runtime.tuning import FUSED_COLUMNS


def is_fused(array: Any, axis: int) -> bool:
    """Return whether a fused loop over the columns on `axis` is faster than a matmul."""
    return array.shape[axis] < FUSED_COLUMNS and not isinstance(array, np.ndarray)


def sum_outer_products(
    columns: Float[Array, "t k r"], weights: Float[Array, "t r"] | None
) -> Float[Array, "t k k"]:
    """Return the weighted Gram matrix of each tile, for materialized `columns`."""
    if weights is None or not is_fused(columns, 1):
        return compute_gram_matmul(columns, weights, differentiable=True)
    k = columns.shape[1]
    column_list = [columns[:, j] for j in range(k)]
    return assemble_block(
        sum_rows(multiply_pairs([c * weights for c in column_list], column_list)),
        range(k),
        range(k),
    )


def sum_cross_products(
    columns: Float[Array, "t k r"], values: Float[Array, "t r"]
) -> Float[Array, "t k"]:
    """Return `columns @ values` for each tile."""
    if not is_fused(columns, 1):
        return matmul(columns, values[..., None])[..., 0]
    return jnp.stack(sum_rows([columns[:, j] * values for j in range(columns.shape[1])]), axis=1)


def accumulate[T](chunk_count: int | Array, add_chunk: Callable[[Any, T], T], totals: T) -> T:
    """Fold `add_chunk` over the chunk indices. Only a single chunk is reverse-differentiable."""
    if isinstance(chunk_count, int) and chunk_count == 1:
        return add_chunk(0, totals)
    return lax.fori_loop(0 * chunk_count, chunk_count, add_chunk, totals)


def sum_terms(terms: Sequence[Array]) -> Array:
    return reduce(add, terms)


def combine_columns(
    coefficients: Float[Array, "*t j k"], columns: Float[Array, "*t k r"]
) -> Float[Array, "*t j r"]:
    """Compute `coefficients @ columns`; for few columns, as a sum that XLA fuses and vectorizes."""
    if isinstance(columns, np.ndarray) or max(coefficients.shape[-2:]) > FUSED_COLUMNS:
        return matmul(coefficients, columns)
    return sum_terms(
        [
            coefficients[..., i, None] * columns[..., i, None, :]
            for i in range(coefficients.shape[-1])
        ]
    )


def sum_rows(values: Sequence[Array]) -> Sequence[Array]:
    """Sum each array over its last axis, in one variadic reduction. Booleans use logical OR."""
    if all(isinstance(value, np.ndarray) for value in values):
        return [value.sum(-1, value.dtype) for value in values]

    def add_pair(a: Array, b: Array) -> Array:
        return lax.bitwise_or(a, b) if a.dtype == bool else lax.add(a, b)

    zeros = tuple(np.zeros((), value.dtype) for value in values)
    axis = values[0].ndim - 1
    return lax.reduce(tuple(values), zeros, lambda a, b: tuple(map(add_pair, a, b)), (axis,))


def find_row_maxima(values: Sequence[Array]) -> Sequence[Array]:
    """Return each array's maximum over its last axis, at least zero, in one variadic reduction."""
    if isinstance(values[0], np.ndarray):
        return [value.max(-1, initial=0) for value in values]
    zeros = tuple(np.zeros((), value.dtype) for value in values)
    return lax.reduce(
        tuple(values), zeros, lambda a, b: tuple(map(lax.max, a, b)), (values[0].ndim - 1,)
    )


def multiply_pairs(left: Columns, right: Columns) -> list[Float[Array, "t r"]]:
    """Return the lower triangle of a symmetric outer product, in row-major order."""
    return [lax.mul(left[i], right[j]) for i in range(len(left)) for j in range(i + 1)]


def assemble_block(
    sums: Sequence[Array] | Array, rows: range, columns: range
) -> Float[Array, "t rows columns"]:
    """Unpack a block of the symmetric matrix whose lower triangle is `sums`.

    `sums` is in the order of `multiply_pairs`.
    """
    pairs = [(max(i, j), min(i, j)) for i in rows for j in columns]
    indices = [i * (i + 1) // 2 + j for i, j in pairs]
    if isinstance(sums, Sequence):
        stacked = get_namespace(sums[0]).stack([sums[index] for index in indices], axis=1)
    else:
        stacked = sums[np.array(indices)].T
    return stacked.reshape(-1, len(rows), len(columns))


def sum_strided_rows(
    tile: Tile, compute_values: Callable[[Tile], Columns], *, step: int
) -> Sequence[Float[Array, " t"]]:
    """Sum `compute_values(tile)` over each tile's rows.

    XLA fuses `compute_values` into the loop, so the data is read once and nothing is stored per
    row. The accumulators outnumber a CPU's registers. Unrolling by `step` rows reduces register
    spills, which is a gain if the values are cheap to compute. A GPU's threads share a tile's
    rows, so it takes no unrolling.
    """
    forms = [partial(_sum_unrolled, tile, compute_values, size) for size in (step, 1)]
    return forms[1]() if step == 1 else devices.select_by_platform(*forms)


def _sum_unrolled(tile: Tile, compute_values: Callable[[Tile], Columns], step: int) -> list[Array]:
    height = tile.X.shape[1]
    step = min(step, height)
    unrolled_row_count = height // step * step
    parts = [
        compute_values(tile.select_rows(slice(i, unrolled_row_count - step + i + 1, step)))
        for i in range(step)
    ]
    sums = sum_rows([sum_terms(terms) for terms in zip(*parts, strict=True)])
    if unrolled_row_count < height:
        tail_sums = sum_rows(compute_values(tile.select_rows(slice(unrolled_row_count, None))))
        return list(map(lax.add, sums, tail_sums))
    return list(sums)


def compute_gram_matmul(
    columns: Float[Array, "t k r"], weights: Float[Array, "t r"] | None, *, differentiable: bool
) -> Float[Array, "t k k"]:
    """Return the weighted Gram matrix of each tile by matmul, which suits many columns.

    `differentiable=False` scales both operands by `sqrt(weights)`, which saves a temporary but
    has no derivative at zero weight.
    """
    left = right = columns
    if weights is not None and differentiable:
        left = columns * weights[:, None]
    elif weights is not None:
        left = right = columns * get_namespace(weights).sqrt(weights)[:, None]
    return matmul(left, right.mT)


def sum_blocked_rows[T](
    function: Callable[[T], Sequence[Array]], columns: T, step: int
) -> Float[Array, " sums"]:
    """Sum `function(columns)` over the rows, unrolled by `step`.

    Long columns are summed in blocks, which bounds the rounding error and uses every core.
    """
    n, max_height = len(jax.tree.leaves(columns)[0]), tuning.get_max_tile_height(1)
    # Unrolling materializes the columns, which is faster only while they fit in cache.
    step = min(step, n) if n <= tuning.MAX_NONLINEAR_TILE_HEIGHT else 1
    height = n // step if n <= 4 * max_height else max_height // step
    unrolled_row_count = n - n % (step * height)

    def select_part(index: int, column: Array) -> Array:
        return lax.index_in_dim(
            column[:unrolled_row_count].reshape(-1, step, height), index, 1, False
        )

    parts = [function(jax.tree.map(partial(select_part, index), columns)) for index in range(step)]
    sums = jnp.stack(sum_rows([sum_terms(terms) for terms in zip(*parts, strict=True)])).sum(1)
    if unrolled_row_count < n:
        sums += sum_blocked_rows(
            function, jax.tree.map(lambda column: column[unrolled_row_count:], columns), 1
        )
    return sums
