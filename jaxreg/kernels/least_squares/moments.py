"""The first pass over the rows: cross-products of regressors and outcomes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.least_squares.basis import Basis, OrthogonalBasis, ShiftedBasis
from jaxreg.kernels.linalg import dot
from jaxreg.kernels.reductions import (
    assemble_block,
    compute_gram_matmul,
    is_fused,
    multiply_pairs,
    sum_rows,
    sum_strided_rows,
)
from jaxreg.kernels.tiles import Columns, Tile
from jaxreg.runtime.namespace import (
    get_namespace,
    matmul,
    stop_gradient,
)


class OutcomeTotals(NamedTuple):
    """Weighted sums of `Y - reference.y` and of its square, for R-squared."""

    y: Float[Array, "*g m"]
    yy: Float[Array, "*g m"]


class Moments(NamedTuple):
    """Weighted cross-products per group, additive over tiles, chunks and devices."""

    zz: Float[Array, "*g k k"]
    ez: Float[Array, "*g m k"]
    ee: Float[Array, "*g m"]
    row_count: Int[Array, "*g"]  # rows with positive weight
    total_weight: Float[Array, "*g"]
    invalid_count: Int[Array, "*g m"]  # rows with non-finite data or an invalid weight
    totals: OutcomeTotals | None


def uses_fused_loop(tile: Tile, basis: Basis) -> bool:
    return isinstance(basis, ShiftedBasis) and tile.Y.shape[1] == 1 and is_fused(tile.X, 2)


def mask_nonfinite(tile: Tile, basis: Basis) -> tuple[Tile, Bool[Array, "t m r"]]:
    """Replace non-finite values by zero, and return a mask of the rows that invalidate the fit.

    A NaN would otherwise propagate from a row of zero weight, or into other groups' gradients.
    A `ShiftedBasis` skips the replacement: a NaN in its sums triggers reorthogonalization.
    """
    (X, Y, weights), xp = tile[:3], get_namespace(tile.Y)
    is_invalid = xp.zeros(Y.shape, bool)
    if isinstance(basis, OrthogonalBasis):
        is_invalid = ~(xp.isfinite(X).all(2)[:, None] & xp.isfinite(Y))
        X, Y = xp.where(xp.isfinite(X), X, 0), xp.where(xp.isfinite(Y), Y, 0)
    if weights is not None:
        is_valid_weight = (weights >= 0) & (weights < np.inf)
        is_padding = is_invalid.all(1) & (weights == 0)  # its weight gets no derivative
        is_invalid = is_invalid & (weights > 0)[:, None] | ~is_valid_weight[:, None]
        if isinstance(basis, OrthogonalBasis):
            weights = xp.where(is_valid_weight & ~is_padding, weights, 0)
    return tile._replace(X=X, Y=Y, weights=weights), is_invalid


def compute_moments(tile: Tile, basis: Basis) -> Moments:
    """Compute each tile's moments in `basis`."""
    tile, is_invalid = mask_nonfinite(tile, basis)
    (tile_count, height, k), xp = tile.X.shape, get_namespace(tile.Y)
    if isinstance(basis, ShiftedBasis) and uses_fused_loop(tile, basis):

        def compute_summands(subtile: Tile) -> Columns:
            columns = basis.apply_by_column(subtile)
            return multiply_pairs([subtile.apply_weights(column) for column in columns], columns)

        sums, z, e = (
            sum_strided_rows(tile, compute_summands, step=tile.unroll_factor),
            range(k),
            range(k, k + 1),
        )
        zz, ez, ee = (
            assemble_block(sums, z, z),
            assemble_block(sums, e, z),
            assemble_block(sums, e, e)[:, 0],
        )
    else:
        Z, E = basis.apply(tile.X.mT, tile.Y)
        zz = compute_gram_matmul(Z, tile.weights, differentiable=isinstance(basis, OrthogonalBasis))
        weighted = tile.apply_weights(E)
        ez, ee = matmul(weighted, Z.mT), dot(weighted, E)

    if tile.weights is None:
        row_count = xp.full(tile_count, height, np.int32)
        return Moments(
            zz, ez, ee, row_count, row_count.astype(zz.dtype), is_invalid.sum(2, np.int32), None
        )
    weights = stop_gradient(xp.broadcast_to(tile.weights[:, None], is_invalid.shape))
    row_count, total_weight, invalid_count = sum_rows(
        [(weights > 0).astype(np.int32), weights, is_invalid.astype(np.int32)]
    )
    return Moments(zz, ez, ee, row_count[:, 0], total_weight[:, 0], invalid_count, None)


def compute_moments_with_totals(tile: Tile, basis: Basis) -> Moments:
    """`compute_moments`, with `totals` filled in."""
    masked, _ = mask_nonfinite(tile, basis)
    y = masked.Y - basis.reference.y[..., None]
    weighted = masked.apply_weights(y)
    return compute_moments(tile, basis)._replace(
        totals=OutcomeTotals(*sum_rows([weighted, weighted * y]))
    )
