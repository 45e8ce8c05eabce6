"""Crossover from an interior point to the k equations that determine a quantile fit.

A unique optimum interpolates k rows, its basis. Otherwise the loss is flat in some directions,
and the interior-point method stops at an arbitrary point along them. Pivoted Gram-Schmidt selects
one equation per step: a basic row, or else the midpoint between the two rows that bound a flat
direction. That gives the center of an interval, or of a box as in a model with only dummies. In a
nearly flat direction, rounding can leave the wrong rows in the basis; simplex pivots replace them.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.kernels.quantile.interior_point import DualState, WhitenedRows
from jaxreg.kernels.tiles import Tile
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import (
    einsum,
    get_namespace,
    jit_portable,
    scan,
    while_loop,
)

_MAX_PIVOTS = 32


class BasisEquations(NamedTuple):
    """The k equations `sum(row_weights[j] * residuals) = 0` that hold at the optimum."""

    row_weights: Float[Array, "k t r"]
    inverse: Float[Array, "g k k"]  # of the equations' matrix in whitened coordinates


@jit_portable
def refine_optimum(
    tile: Tile, q: Float[Array, ""], coef: Float[Array, "g k"], dual: DualState
) -> Float[Array, "g k"]:
    return solve_basis(WhitenedRows(tile), q, coef, dual)[0]


def solve_basis(
    design: WhitenedRows, q: Float[Array, ""], coef: Float[Array, "g k"], dual: DualState
) -> tuple[Float[Array, "g k"], BasisEquations]:
    """Return the refined coefficients and the equations that determine them."""
    coef, equations, is_vertex = _select_equations(design, q, coef, dual)
    _, _, coef, equations = while_loop(
        design.xp,
        lambda carry: (carry[0] < _MAX_PIVOTS) & carry[1].any(),
        lambda carry: (carry[0] + 1, *_pivot_basis(design, q, *carry[1:])),
        (0, is_vertex, coef, equations),
    )
    return coef, equations


def _select_equations(
    design: WhitenedRows, q: Array, coef: Float[Array, "g k"], dual: DualState
) -> tuple[Float[Array, "g k"], BasisEquations, Bool[Array, " g"]]:
    """Return `coef` centered along flat directions, its equations, and whether it is a vertex."""
    xp, (group_count, k), dtype = design.xp, coef.shape, coef.dtype
    row_norms = xp.where(design.weights > 0, (design.Q * design.Q).sum(1), 0)
    threshold = get_tolerances(dtype).negligible * row_norms

    def add_equation(carry: Any, index: Any) -> Any:
        coef, normals, inverse, free_norms, is_vertex = carry
        is_free = (free_norms > threshold) & (row_norms > 0)
        is_pivot = _find_max_row(design, dual.row_weights * free_norms, is_free)
        direction = _orthonormalize(design.multiply_transposed(is_pivot.astype(dtype)), normals)
        slope, residual = design.multiply(direction), design.y - design.multiply(coef)

        is_moving, step = is_free & (slope * slope > threshold), residual / slope
        is_lower = _find_max_row(design, step, is_moving & (step < 0))
        is_upper = _find_max_row(design, -step, is_moving & (step >= 0))
        midpoint_weights = xp.where(is_lower | is_upper, 0.5 / slope, 0)
        descent = xp.where(is_free, design.weights * (q - (residual < 0)) * slope, 0)
        total_descent, descent_scale, midpoint, end_count, basic_count = design.sum_rows(
            descent,
            abs(descent),
            midpoint_weights * residual,
            (is_lower | is_upper).astype(dtype),
            (is_pivot & dual.is_basic).astype(dtype),
        )
        is_flat = (basic_count == 0) & (end_count == 2)
        is_flat &= abs(total_descent) <= _get_descent_tolerance(dtype) * descent_scale
        coef = coef + xp.where(is_flat, midpoint, 0)[:, None] * direction

        row_weights = xp.where(design.segments.gather(is_flat)[:, None], midpoint_weights, is_pivot)
        equation = design.multiply_transposed(row_weights)
        normal = _orthonormalize(equation, normals)
        inverse = _update_inverse(inverse, np.arange(k)[None] == index, direction, equation)
        free_norms = free_norms - design.multiply(normal) ** 2
        normals = xp.where(np.arange(k)[None, :, None] == index, normal[:, None], normals)
        return (coef, normals, inverse, free_norms, is_vertex & ~is_flat), row_weights

    zeros = xp.zeros((group_count, k, k), dtype)
    initial = coef, zeros, zeros, row_norms, xp.ones(group_count, bool)
    (coef, _, inverse, _, is_vertex), row_weights = scan(xp, add_equation, initial, k)
    return coef, BasisEquations(row_weights, inverse), is_vertex


def _pivot_basis(
    design: WhitenedRows, q: Array, is_active: Array, coef: Array, equations: BasisEquations
) -> tuple[Bool[Array, " g"], Float[Array, "g k"], BasisEquations]:
    """Move to the vertex of the basis, and exchange one row if an edge is a descent direction."""
    (row_weights, inverse), weights, dtype, xp = equations, design.weights, coef.dtype, design.xp

    def sum_basic(values: Float[Array, "t r"]) -> Float[Array, "g k"]:
        return design.segments.sum(einsum("jtr,tr->tj", row_weights, values))

    correction = einsum("gij,gj->gi", inverse, sum_basic(design.y - design.multiply(coef)))
    vertex = coef + xp.where(is_active[:, None], correction, 0)
    fitted = design.multiply(vertex)
    residual, rounding_error = (
        design.y - fitted,
        np.finfo(dtype).eps * (abs(design.y) + abs(fitted)),
    )
    is_tied = (row_weights != 0).any(0) | (abs(residual) <= rounding_error)
    scores = xp.where(is_tied, 0, weights * (q - (residual < 0)))

    # Along edge j, only basic row j gets a nonzero residual: positive at a cost of q, or negative
    # at a cost of 1 - q.
    edge_descents, basic_weights = (
        einsum("gi,gij->gj", design.multiply_transposed(scores), inverse),
        sum_basic(weights),
    )
    excess = xp.maximum(edge_descents - (1 - q) * basic_weights, -edge_descents - q * basic_weights)
    leaving = xp.where(basic_weights > 0, excess, -np.inf).argmax(1)
    is_leaving = np.arange(coef.shape[1])[None] == leaving[:, None]
    direction = einsum("gij,gj->gi", inverse, xp.sign(edge_descents) * is_leaving)

    slope = design.multiply(direction)
    descent = xp.where(is_tied, weights * (q - (slope > 0)), scores) * slope
    step = residual / slope
    is_entering = _find_max_row(design, -step, ~is_tied & (weights > 0) & (step > 0))
    total_descent, descent_scale, step_length = design.sum_rows(
        descent, abs(descent), xp.where(is_entering, step, 0)
    )
    is_active = (
        is_active
        & (total_descent > _get_descent_tolerance(dtype) * descent_scale)
        & (step_length < np.inf)
    )
    is_active &= step_length > 0

    updated = _update_inverse(
        inverse, is_leaving, direction, design.multiply_transposed(is_entering.astype(dtype))
    )
    is_replaced = design.segments.gather(is_leaving & is_active[:, None]).T[..., None]
    return (
        is_active,
        vertex + xp.where(is_active[:, None], step_length[:, None] * direction, 0),
        BasisEquations(
            xp.where(is_replaced, is_entering[None], row_weights),
            xp.where(is_active[:, None, None], updated, inverse),
        ),
    )


def _get_descent_tolerance(dtype: Any) -> float:
    """Return the rounding error of a directional derivative, relative to its absolute terms."""
    return max(float(np.finfo(dtype).eps) / 2, 1e-12)


def _find_max_row(
    design: WhitenedRows, values: Array, mask: Bool[Array, "t r"]
) -> Bool[Array, "t r"]:
    """Return a one-hot mask per group of the argmax of `values` within `mask`, if any."""
    xp = design.xp

    def find_maxima(values: Array, mask: Array, initial: Any) -> Array:
        values = xp.where(mask, values, initial)
        if xp is not np:  # gives the maximum and the comparison the same rounding of `values`
            values = lax.optimization_barrier(values)
        return mask & (
            values == design.segments.gather(design.segments.max(values.max(1)))[:, None]
        )

    row_ids = xp.arange(mask.size, dtype=np.int32).reshape(mask.shape)
    if design.segments.shards:
        row_ids += design.segments.shards.index * mask.size
    return find_maxima(row_ids, find_maxima(values, mask, -np.inf), -1)


def _update_inverse(
    inverse: Float[Array, "g k k"], is_new: Bool[Any, "#g k"], direction: Array, equation: Array
) -> Float[Array, "g k k"]:
    """Update `inverse` by rank one after `equation` replaces the row marked by `is_new`.

    The other equations must be constant along `direction`.
    """
    xp = get_namespace(equation)
    scale = (equation * direction).sum(1, keepdims=True)
    column = (direction / xp.where(scale != 0, scale, 1))[..., None]
    other_columns = inverse - column * einsum("gi,gij->gj", equation, inverse)[:, None]
    return xp.where(is_new[:, None], column, other_columns)


def _orthonormalize(vectors: Float[Array, "g k"], basis: Float[Array, "g k k"]) -> Array:
    """Orthonormalize `vectors` against the rows of `basis`. A zero vector stays zero."""
    xp = get_namespace(vectors)
    for _ in range(2):  # the second pass removes the rounding of the first
        vectors = vectors - einsum("gj,gji->gi", einsum("gji,gi->gj", basis, vectors), basis)
    norms = xp.sqrt((vectors * vectors).sum(1, keepdims=True))
    return vectors / xp.where(norms > 0, norms, 1)
