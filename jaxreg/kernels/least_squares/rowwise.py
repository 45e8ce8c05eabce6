"""Functions for `SolveOptions.row_function`. Each returns an array `(tiles, values, rows)`."""

import numpy as np
from jaxtyping import Array, Float

from jaxreg.kernels.least_squares.basis import ShiftedBasis
from jaxreg.kernels.least_squares.meat import (
    WhiteningTransform,
    compute_influence_values,
    whiten_columns,
    whiten_tile,
)
from jaxreg.kernels.least_squares.moments import mask_nonfinite, uses_fused_loop
from jaxreg.kernels.reductions import combine_columns
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.namespace import get_namespace


def compute_residuals(raw_tile: Tile, transform: WhiteningTransform) -> Float[Array, "t m r"]:
    """Return residuals, with NaN for a zero-weight row that is non-finite or not estimable."""
    xp, (tile, _) = get_namespace(raw_tile.Y), mask_nonfinite(raw_tile, transform.basis)
    Z, E = transform.basis.apply(tile.X.mT, tile.Y)
    if uses_fused_loop(tile, transform.basis):
        residuals = whiten_columns(tile, transform)[1][:, None]
    else:
        residuals = E - combine_columns(transform.step, Z)
    if raw_tile.weights is None:
        return residuals
    assert transform.estimability_tolerance is not None
    is_estimable = xp.isfinite(raw_tile.Y) & (
        transform.estimability_tolerance[..., None] >= Z * Z
    ).all(1, keepdims=True)
    if not isinstance(transform.basis, ShiftedBasis):
        is_estimable &= xp.isfinite(raw_tile.X).all(2)[:, None]
    return xp.where(is_estimable | (raw_tile.weights > 0)[:, None], residuals, np.nan)


def compute_influence(tile: Tile, transform: WhiteningTransform) -> Float[Array, "t 1+k+m r"]:
    """Return the leverage `w x'Ax`, the direction `w Ax` and the residuals; `A = inv(X'WX)`."""
    tile, _ = mask_nonfinite(tile, transform.basis)
    Q, E = whiten_tile(tile, transform)
    leverage = tile.apply_weights((Q * Q).sum(1, keepdims=True))
    return get_namespace(Q).concatenate(
        [leverage, tile.apply_weights(compute_influence_values(Q, transform)), E], axis=1
    )


def whiten_rows(tile: Tile, transform: WhiteningTransform) -> Float[Array, "t k r"]:
    """Return regressors that are orthonormal under the weights. Aliased columns are zero."""
    return whiten_tile(mask_nonfinite(tile, transform.basis)[0], transform)[0]


def whiten_rows_with_residuals(
    tile: Tile, transform: WhiteningTransform
) -> Float[Array, "t k+m r"]:
    return get_namespace(tile.Y).concatenate(
        whiten_tile(mask_nonfinite(tile, transform.basis)[0], transform), axis=1
    )
