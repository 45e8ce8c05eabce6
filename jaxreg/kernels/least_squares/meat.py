"""The second pass over the rows: the meat of the sandwich covariance estimator.

It uses whitened coordinates, in which leverage is a row's squared norm and the bread is the
identity.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxreg.kernels.least_squares.basis import Basis, ShiftedBasis, is_scalarizable
from jaxreg.kernels.least_squares.moments import mask_nonfinite, uses_fused_loop
from jaxreg.kernels.linalg import dot, map_over_groups, mask_upper_triangle
from jaxreg.kernels.reductions import (
    assemble_block,
    combine_columns,
    compute_gram_matmul,
    multiply_pairs,
    sum_strided_rows,
    sum_terms,
)
from jaxreg.kernels.tiles import Columns, Tile
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import (
    einsum,
    get_namespace,
    jit_portable,
    matmul,
)


class WhiteningTransform(NamedTuple):
    """The map from a row to its whitened regressors and residuals."""

    basis: Basis
    whitening: Float[Array, "g k k"]
    step: Float[Array, "g m k"]
    estimability_tolerance: Float[Array, "g k"] | None = None  # set only for `rowwise`
    directions: Float[Array, "g k k"] | None = None  # from `compute_directions`


class Meat(NamedTuple):
    scores: Float[Array, "*g m k k"]  # the sum of the scores' outer products
    rss: Float[Array, "*g m"]  # summed from explicit residuals, which avoids cancellation
    # The contribution of rows with leverage 1 to diag(inv(X'WX)).
    unit_leverage_variance: Float[Array, "*g k"] | None
    concentration: Float[Array, "*g k"] | None  # see `covariance/reference.py`


def whiten_tile(
    tile: Tile, transform: WhiteningTransform
) -> tuple[Float[Array, "t k r"], Float[Array, "t m r"]]:
    """Return the whitened regressors and residuals of a tile from `mask_nonfinite`."""
    Z, E = transform.basis.apply(tile.X.mT, tile.Y)
    xp, k = get_namespace(Z), Z.shape[1]
    products = combine_columns(xp.concatenate([transform.whitening.mT, transform.step], axis=1), Z)
    return products[:, :k], E - products[:, k:]


def compute_influence_values(
    Q: Float[Array, "t k r"], transform: WhiteningTransform
) -> Float[Array, "t k r"]:
    """Return `inv(X'WX) @ x`, the direction of influence on the coefficients, for each row."""
    roots = map_over_groups(compute_bread_root, transform.basis, transform.whitening, scalar=False)
    return combine_columns(roots, Q)


def compute_bread_root(basis: Basis, whitening: Float[Array, "*g k k"]) -> Float[Array, "*g k k"]:
    """Return the matrix `root` that whitens X, so that `root @ root.T` is `inv(X'WX)`."""
    return basis.restore_coefficients(mask_upper_triangle(whitening).mT).mT


@jit_portable
def compute_directions(
    basis: Basis, whitening: Float[Array, "g k k"]
) -> tuple[Float[Array, "g k k"], Float[Array, "g k k"]]:
    """Return `compute_bread_root`, and its normalized rows: each coefficient's direction."""

    def normalize_root(basis: Basis, whitening: Array) -> tuple[Array, Array]:
        xp, root = get_namespace(whitening), compute_bread_root(basis, whitening)
        variance = dot(root, root)[..., None]
        return root, root * (1 / xp.sqrt(xp.where(variance > 0, variance, 1)))

    return map_over_groups(normalize_root, basis, whitening, scalar=is_scalarizable(basis))


def compute_share_columns(tile: Tile, q: Columns, directions: Float[Array, "t k k"]) -> Columns:
    """Return each row's share of each coefficient's unit variance, for `whiten_columns`."""
    k = len(q)
    return [
        tile.apply_weights(sum_terms([q[i] * directions[:, j, i, None] for i in range(j, k)]) ** 2)
        for j in range(k)
    ]


def whiten_columns(
    tile: Tile, transform: WhiteningTransform
) -> tuple[Columns, Float[Array, "t r"]]:
    """`whiten_tile` for one outcome, as separate columns that XLA fuses into their consumer."""
    assert isinstance(transform.basis, ShiftedBasis)
    *z, e = transform.basis.apply_by_column(tile)
    k = len(z)
    whitening, step = transform.whitening[..., None], transform.step[:, 0, :, None]
    q = [sum_terms([z[i] * whitening[:, i, j] for i in range(j + 1)]) for j in range(k)]
    return q, e - sum_terms([z[i] * step[:, i] for i in range(k)])


@cache
def get_meat_function(leverage_power: int) -> Callable[[Tile, WhiteningTransform], Meat]:
    """Return the tile function that divides squared residuals by (1 - leverage)**leverage_power."""
    return partial(_compute_meat, leverage_power)


def _compute_meat(leverage_power: int, tile: Tile, transform: WhiteningTransform) -> Meat:
    tile, _ = mask_nonfinite(tile, transform.basis)
    xp, tolerance = get_namespace(tile.Y), get_tolerances(tile.X.dtype)
    is_shifted, directions = isinstance(transform.basis, ShiftedBasis), transform.directions

    def compute_leverage_correction(leverage: Array) -> Array:
        complement = 1 - leverage if tile.leverage is None else 1 - tile.leverage - leverage
        if is_shifted:  # a leverage near 1 is inaccurate here; NaN triggers reorthogonalization
            is_accurate = complement > 1 / tolerance.max_inflation
            return (
                (1 / xp.where(is_accurate, complement, np.nan)) ** leverage_power
                if leverage_power
                else xp.where(is_accurate, xp.ones_like(complement), np.nan)
            )
        is_regular = complement > tolerance.negligible
        return xp.where(is_regular, xp.where(is_regular, complement, 1) ** -leverage_power, 0)

    def compute_summands(subtile: Tile) -> Columns:
        q, residual = whiten_columns(subtile, transform)
        variance = subtile.apply_weights(residual) ** 2 * compute_leverage_correction(
            subtile.apply_weights(sum_terms([column * column for column in q]))
        )
        shares = [] if directions is None else compute_share_columns(subtile, q, directions)
        return [
            *multiply_pairs([column * variance for column in q], q),
            *(share * share for share in shares),
            subtile.apply_weights(residual) * residual,
        ]

    if uses_fused_loop(tile, transform.basis):
        *sums, rss = sum_strided_rows(tile, compute_summands, step=1)
        terms = range(tile.X.shape[2])
        concentration = None if directions is None else xp.stack(sums[-len(terms) :], axis=1)
        return Meat(assemble_block(sums, terms, terms)[:, None], rss[:, None], None, concentration)

    Q, residuals = whiten_tile(tile, transform)
    corrections = compute_leverage_correction(tile.apply_weights(einsum("tir,tir->tr", Q, Q)))
    weighted = tile.apply_weights(residuals)
    variances = weighted**2 * corrections[:, None]
    unit_leverage_variance = concentration = None
    if not is_shifted:
        unit_leverage_weights = tile.apply_weights(corrections == 0)[:, None]
        unit_leverage_variance = (
            compute_influence_values(Q, transform) ** 2 * unit_leverage_weights
        ).sum(2)
    if directions is not None:
        shares = tile.apply_weights(combine_columns(directions, Q) ** 2)
        concentration = dot(shares, shares)
    if variances.shape[1] == 1:
        scores = compute_gram_matmul(Q, variances[:, 0], differentiable=not is_shifted)[:, None]
    else:
        if tile.weights is not None and not is_shifted:  # an excluded row's square may overflow
            Q = xp.where((tile.weights[:, None] > 0) | xp.isfinite(Q * Q), Q, 0)
        scores = _sum_scores_by_outcome(Q, variances)
    return Meat(scores, dot(weighted, residuals), unit_leverage_variance, concentration)


def _sum_scores_by_outcome(
    Q: Float[Array, "t k r"], variances: Float[Array, "t m r"]
) -> Float[Array, "t m k k"]:
    """Return each outcome's weighted Gram matrix of `Q`, with the smaller of two temporaries."""
    (tile_count, m, _), k = variances.shape, Q.shape[1]
    if 2 * m < k:
        return matmul(Q[:, None] * variances[:, :, None], Q.mT[:, None])
    rows, columns = np.tril_indices(k)
    sums = matmul(variances, (Q[:, rows] * Q[:, columns]).mT).reshape(tile_count * m, -1)
    return assemble_block(sums.T, range(k), range(k)).reshape(tile_count, m, k, k)
