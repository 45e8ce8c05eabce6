"""Quantile regression by a primal-dual interior-point method (Mehrotra's predictor-corrector).

The dual program maximizes `y'a` subject to `X'a = (1 - q) X'1` and `0 <= a <= 1`. Each Newton step
solves a weighted least-squares problem. The regressors are already whitened, so their scale and
conditioning do not matter, and an aliased column is zero.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.kernels.linalg import factor_ldl, get_diagonal
from jaxreg.kernels.reductions import (
    combine_columns,
    find_row_maxima,
    sum_cross_products,
    sum_outer_products,
    sum_rows,
)
from jaxreg.kernels.tiles import Tile
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import einsum, get_namespace, jit_portable, while_loop

MAX_STEPS = 200


class Optimum(NamedTuple):
    coef: Float[Any, "g k"]
    converged: Bool[Any, " g"]
    residual_tolerance: Float[Any, " g"]  # a smaller weighted residual counts as zero


class DualState(NamedTuple):
    """Row statistics derived from the dual variables at the optimum."""

    row_weights: Float[Any, "t r"]  # of the last Newton step; largest for the basic rows
    is_basic: Bool[Any, "t r"]  # whether the residual is zero at every optimum
    is_unique: Bool[Any, " g"]  # whether the basic rows numerically have full rank


class WhitenedRows:
    """Matrix products with a tile's whitened regressors `Q`, reduced per group."""

    def __init__(self, tile: Tile) -> None:
        tile = tile.view_rows()
        self.Q, self.y, self.segments = tile.X.mT, tile.Y[:, 0], tile.segments
        self.xp = get_namespace(self.y)
        self.weights: Any = tile.weights  # zero for padding, which must be finite

    def sum_rows(self, *values: Float[Array, "t r"]) -> Float[Array, "values g"]:
        return self.segments.sum(self.xp.stack(sum_rows(values), axis=1)).T

    def multiply(self, coef: Float[Array, "g k"]) -> Float[Array, "t r"]:
        return combine_columns(self.segments.gather(coef)[:, None], self.Q)[:, 0]

    def multiply_transposed(self, values: Float[Array, "t r"]) -> Float[Array, "g k"]:
        return self.segments.sum(sum_cross_products(self.Q, values))

    def compute_gram(self, weights: Float[Array, "t r"]) -> Float[Array, "g k k"]:
        return self.segments.sum(sum_outer_products(self.Q, weights))


class _Iterate(NamedTuple):
    """Dual variables with `a + s = 1`, and the parts of the residual, `positive - negative`.

    At the optimum, complementary slackness gives `a * negative = s * positive = 0`.
    """

    a: Array
    s: Array
    negative: Array
    positive: Array


def compute_inverse_root(gram: Float[Array, "g k k"]) -> Float[Array, "g k k"]:
    """Return `W` such that `W @ W.mT` is a generalized inverse of `gram`, by LDL factorization."""
    xp = get_namespace(gram)
    unit_upper, inverse_pivots = factor_ldl(gram, xp.zeros_like(gram[:, 0]), unroll=False)
    is_independent = inverse_pivots > 0
    scale = xp.where(is_independent, xp.sqrt(xp.where(is_independent, inverse_pivots, 1)), 0)
    return unit_upper * scale[:, None]


def solve_with_root(root: Float[Array, "g k k"], rhs: Float[Array, "g k"]) -> Float[Array, "g k"]:
    return einsum("gij,gj->gi", root, einsum("gij,gi->gj", root, rhs))


@jit_portable
def solve_interior_point(
    tile: Tile, q: Float[Array, ""], initial_coef: Float[Array, "g k"] | None
) -> tuple[Optimum, DualState]:
    """Solve for quantile level `q`.

    If `initial_coef` is None, start from the least-squares fit, assuming orthonormal columns.
    """
    design = WhitenedRows(tile)
    xp = design.xp
    w, valid_mask, dtype = design.weights, design.weights > 0, design.y.dtype
    eps, tolerance = float(np.finfo(dtype).eps), get_tolerances(dtype)
    coef = design.multiply_transposed(w * design.y) if initial_coef is None else initial_coef
    initial_residual = w * (design.y - design.multiply(coef))
    row_count, residual_sum, outcome_sum, total_weight = design.sum_rows(
        valid_mask.astype(dtype), abs(initial_residual), abs(w * design.y), w
    )
    row_count = xp.maximum(row_count, 1)

    def broadcast_to_rows(values: Array) -> Array:
        return design.segments.gather(values)[:, None]

    def compute_duality_gap(
        iterate: _Iterate, coef: Array, residual_scale: Array
    ) -> tuple[Array, Array, Array]:
        """Return the duality gap, its tolerance, and a residual scale robust to outliers."""
        fitted = w * design.multiply(coef)
        products = xp.where(
            valid_mask, iterate.a * iterate.negative + iterate.s * iterate.positive, 0
        )
        clipped = xp.minimum(abs(w * design.y - fitted), 8 * broadcast_to_rows(residual_scale))
        gap, residual_sum, fitted_sum = design.sum_rows(products, clipped, abs(fitted))
        return (
            gap,
            (eps**0.75 * residual_sum + eps * (fitted_sum + eps * outcome_sum)) / row_count,
            residual_sum / row_count,
        )

    def compute_step_lengths(iterate: _Iterate, delta: _Iterate) -> tuple[Array, Array]:
        """Return the longest dual and primal steps, at most 1, that keep `iterate` positive."""
        rates = [xp.where(valid_mask, -d / x, 0) for x, d in zip(iterate, delta, strict=True)]
        max_rates = find_row_maxima([xp.maximum(*rates[:2]), xp.maximum(*rates[2:])])
        max_rates = design.segments.max(xp.stack(max_rates, axis=1)).T
        return 1 / xp.maximum(max_rates[0], 1), 1 / xp.maximum(max_rates[1], 1)

    def apply_step(iterate: _Iterate, delta: _Iterate, dual: Array, primal: Array) -> _Iterate:
        steps = (broadcast_to_rows(dual),) * 2 + (broadcast_to_rows(primal),) * 2
        return _Iterate(
            *(
                x + xp.where(valid_mask & (t > 0), t * d, 0)
                for x, d, t in zip(iterate, delta, steps, strict=True)
            )
        )

    def take_newton_step(carry: Any) -> Any:
        step_count, iterate, coef, gap, gap_tolerance, residual_scale = carry
        a, s, negative, positive = iterate
        residual, D = w * (design.y - design.multiply(coef)), _compute_newton_weights(iterate)
        root = compute_inverse_root(design.compute_gram(w * D * w))

        def solve_newton_system(target_a: Any, target_s: Any) -> tuple[Array, _Iterate]:
            """Linearize and solve `a * negative = target_a` and `s * positive = target_s`."""
            target = residual + target_a / a - target_s / s
            delta = solve_with_root(root, design.multiply_transposed(w * D * target))
            da = D * (target - w * design.multiply(delta))
            return delta, _Iterate(
                da,
                -da,
                (target_a - negative * da) / a - negative,
                (target_s + positive * da) / s - positive,
            )

        _, predictor = solve_newton_system(0, 0)
        trial = apply_step(iterate, predictor, *compute_step_lengths(iterate, predictor))
        (predicted_gap,) = design.sum_rows(
            xp.where(valid_mask, trial.a * trial.negative + trial.s * trial.positive, 0)
        )
        barrier = broadcast_to_rows((predicted_gap / gap) ** 3 * gap / (2 * row_count))
        delta, corrector = solve_newton_system(
            barrier - predictor.a * predictor.negative, barrier - predictor.s * predictor.positive
        )
        # Fraction-to-boundary rule: keeping a distance from the boundary allows long steps later.
        # The fraction approaches 1 once the gap decreases quickly.
        step_fraction = xp.where(
            gap > gap_tolerance, 1 - xp.clip(predicted_gap / gap, eps**0.25, 0.02), 0
        )
        dual, primal = (
            xp.where(gap > gap_tolerance, step_fraction * length, 0)
            for length in compute_step_lengths(iterate, corrector)
        )
        iterate = apply_step(iterate, corrector, dual, primal)
        coef = coef + xp.where(primal[:, None] > 0, primal[:, None] * delta, 0)
        return step_count + 1, iterate, coef, *compute_duality_gap(iterate, coef, residual_scale)

    margin = xp.where(valid_mask, broadcast_to_rows(residual_sum / row_count), 1)
    initial = _Iterate(
        xp.full_like(w, 1 - q),
        xp.full_like(w, q),
        *(xp.maximum(sign * initial_residual, 0) + margin for sign in (-1, 1)),
    )
    _, iterate, coef, gap, gap_tolerance, residual_scale = while_loop(
        xp,
        lambda carry: (carry[0] < MAX_STEPS) & (carry[3] > carry[4]).any(),
        take_newton_step,
        (0, initial, coef, *compute_duality_gap(initial, coef, residual_sum / row_count)),
    )

    # The gap bounds the error only if the dual is still feasible.
    is_feasible = abs(design.multiply_transposed(w * (iterate.a - (1 - q)))).max(
        1
    ) <= tolerance.converged * xp.sqrt(total_weight)
    row_weights = xp.where(
        valid_mask,
        xp.where(broadcast_to_rows(gap) > 0, w * _compute_newton_weights(iterate) * w, w),
        0,
    )
    # `gap_tolerance` may be mostly the rounding error of a large outcome, so its factor is small.
    residual_tolerance = 8 * gap_tolerance + 1e3 * eps**0.75 * residual_scale
    is_basic = valid_mask & (
        xp.minimum(iterate.a, iterate.s) * broadcast_to_rows(residual_scale)
        >= iterate.positive + iterate.negative
    )
    dual = DualState(
        row_weights,
        is_basic,
        _has_full_rank(design, xp.where(is_basic, iterate.a * iterate.s, 0) ** 2),
    )
    return Optimum(coef, (gap <= gap_tolerance) & is_feasible, residual_tolerance), dual


def _has_full_rank(design: WhitenedRows, weights: Float[Array, "t r"]) -> Bool[Array, " g"]:
    """Return whether the rows, under `weights`, numerically span all nonzero columns."""
    gram = design.compute_gram(weights)
    pivot_tolerance = (
        100 * get_tolerances(gram.dtype).negligible * get_diagonal(gram).sum(1, keepdims=True)
    )
    _, inverse_pivots = factor_ldl(gram, pivot_tolerance, unroll=False)
    is_used = design.segments.sum((abs(design.Q) * design.weights[:, None]).sum(2)) > 0
    return ((inverse_pivots > 0) | ~is_used).all(1)


def _compute_newton_weights(iterate: _Iterate) -> Array:
    return iterate.a * iterate.s / (iterate.positive * iterate.a + iterate.negative * iterate.s)
