"""The objective and the covariance of a quantile regression at its optimum."""

from typing import Any, NamedTuple

import jax.scipy.special
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import special

from jaxreg.kernels.linalg import get_diagonal
from jaxreg.kernels.quantile.interior_point import Optimum, WhitenedRows, compute_inverse_root
from jaxreg.kernels.tiles import Tile
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import (
    einsum,
    fori_loop,
    jit_portable,
)

_BANDWIDTH_ROUNDS = 12
_MAX_TIED_SHARE = 1 / 3  # of the kernel's mass, on the two outcome values nearest to the fit
_SQRT_2PI = np.sqrt(2 * np.pi).item()


class QuantileSummary(NamedTuple):
    """Estimates and fit statistics per group, in whitened coordinates."""

    coef: Float[Any, "g k"]
    vcov: Float[Any, "g k k"]
    bread: Float[Any, "g k k"]
    objective: Float[Any, " g"]
    rss: Float[Any, " g"]
    converged: Bool[Any, " g"]
    rank: Int[Any, " g"]  # of the fitted rows
    # A variance above this multiple of diag(inv(X'WX)) has no density estimate to support it.
    max_variance_ratio: Float[Any, " g"]
    residual_tolerance: Float[Any, " g"]
    is_tied: Bool[Any, " g"]  # whether the outcome is too discrete for a density estimate


@jit_portable
def summarize_optimum(tile: Tile, q: Float[Array, ""], optimum: Optimum) -> QuantileSummary:
    """Compute the objective, rank and Powell's sandwich at `optimum`."""
    design = WhitenedRows(tile)
    xp, w, residual = design.xp, design.weights, design.y - design.multiply(optimum.coef)
    loss = residual * (q - (residual < 0))
    is_nonzero = abs(w * residual) > design.segments.gather(optimum.residual_tolerance)[:, None]
    objective, rss, row_count, nonzero_count, total_weight = design.sum_rows(
        w * loss, w * residual**2, (w > 0).astype(w.dtype), is_nonzero.astype(w.dtype), w
    )
    meat = design.compute_gram(w * w)
    rank = (get_diagonal(compute_inverse_root(meat)) > 0).sum(1)
    kernel, width = _fit_kernel(design, residual, is_nonzero, q, row_count, nonzero_count)

    # With this floor, a term determined only by zero-residual rows gets a very large variance and
    # does not affect the other terms.
    kernel_floor = get_tolerances(w.dtype).negligible ** 0.6
    scale = row_count / nonzero_count / (width * _SQRT_2PI)
    root = compute_inverse_root(
        design.compute_gram(w * (kernel + kernel_floor)) * scale[:, None, None]
    )
    # With under one expected row in the tail, the estimate is an extreme and has no variance
    # estimate.
    is_defined = ((get_diagonal(root) > 0) | (get_diagonal(meat) == 0)).all(1) & (
        row_count * xp.minimum(q, 1 - q) >= 1
    )
    bread = xp.where(is_defined[:, None, None], einsum("gij,gkj->gik", root, root), np.nan)

    # The count of rows below a sample quantile has this standard deviation. More ties than that
    # mean that the outcome's steps are wider than the standard error.
    max_ties = xp.sqrt(row_count * q * (1 - q))
    tie_count, tied_mass, mass = _count_nearest_ties(design, residual, is_nonzero, kernel)
    # A continuous outcome also has residuals within the tolerance, which matters in float32.
    chance_count = 2 * optimum.residual_tolerance * row_count / total_weight * mass * scale
    zero_count = row_count - nonzero_count - rank - 2 * xp.nan_to_num(chance_count)
    is_tied = (zero_count > max_ties * xp.sqrt(rank.astype(w.dtype))) | (
        (tie_count - 2 > 2 * max_ties) & (tied_mass > _MAX_TIED_SHARE * mass)
    )
    return QuantileSummary(
        coef=optimum.coef,
        vcov=q * (1 - q) * einsum("gij,gjk,gkl->gil", bread, meat, bread),
        bread=bread,
        objective=objective,
        rss=rss,
        converged=optimum.converged,
        rank=rank,
        max_variance_ratio=total_weight / row_count / scale**2 / kernel_floor**1.2,
        residual_tolerance=optimum.residual_tolerance,
        is_tied=is_tied,
    )


def _fit_kernel(
    design: WhitenedRows,
    residual: Float[Array, "t r"],
    is_nonzero: Bool[Array, "t r"],
    q: Array,
    row_count: Float[Array, " g"],
    nonzero_count: Float[Array, " g"],
) -> tuple[Float[Array, "t r"], Float[Array, " g"]]:
    """Return the Gaussian kernel at each residual, and its width.

    The width is iterated until the kernel covers the fraction of rows given by the Hall-Sheather
    bandwidth. Zero residuals carry no information on the density and are excluded.
    """
    xp = design.xp
    z = (special if xp is np else jax.scipy.special).ndtri(q)
    density = xp.exp(-z * z / 2) / _SQRT_2PI
    bandwidth = (1.96**2 * 1.5 * density**2 / (2 * z * z + 1) / row_count) ** (1 / 3)
    mass = xp.minimum(bandwidth, xp.minimum(q, 1 - q)) * _SQRT_2PI / 3**0.5 * nonzero_count
    (log_residuals,) = design.sum_rows(xp.log(xp.where(is_nonzero, abs(residual), 1)))

    def evaluate_kernel(width: Array) -> Array:
        standardized = residual / design.segments.gather(width)[:, None]
        return xp.where(is_nonzero, xp.exp(-0.5 * standardized**2), 0)

    def update_width(_: Any, width: Array) -> Array:
        return width * xp.clip(mass / design.sum_rows(evaluate_kernel(width))[0], 1 / 8, 4) ** 0.7

    width = fori_loop(xp, _BANDWIDTH_ROUNDS, update_width, xp.exp(log_residuals / nonzero_count))
    return evaluate_kernel(width), width


def _count_nearest_ties(
    design: WhitenedRows,
    residual: Float[Array, "t r"],
    is_nonzero: Bool[Array, "t r"],
    kernel: Float[Array, "t r"],
) -> Float[Array, "3 g"]:
    """Count the rows whose outcome is that of the nearest row above or below the fit.

    Also return the sum of `kernel` over those rows, and over all rows.
    """
    xp = design.xp

    def get_maximum(values: Array, mask: Array) -> Array:
        maxima = design.segments.max(xp.where(mask, values, -np.inf).max(1))
        return design.segments.gather(maxima)[:, None]

    is_tied = xp.zeros_like(is_nonzero)
    for signed in (residual, -residual):
        is_on_side = is_nonzero & (signed < 0)
        is_nearest = is_on_side & (signed >= get_maximum(signed, is_on_side))
        is_tied |= is_nonzero & (design.y == get_maximum(design.y, is_nearest))
    return design.sum_rows(is_tied.astype(kernel.dtype), xp.where(is_tied, kernel, 0), kernel)
