"""Solve the normal equations by LDL factorization, check the accuracy, and refine the basis."""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.least_squares.basis import Basis, OrthogonalBasis, ShiftedBasis, is_scalarizable
from jaxreg.kernels.least_squares.moments import Moments
from jaxreg.kernels.linalg import dot, factor_ldl, get_diagonal, map_over_groups, select_groups
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import (
    get_namespace,
    jit_portable,
    stop_gradient,
)

# An orthogonal basis is refined until no variance inflation factor exceeds this limit.
_MAX_ORTHOGONAL_INFLATION = 16.0


class OutcomeMoments(NamedTuple):
    """The outcome's weighted mean minus its reference value, and its centered sum of squares."""

    mean: Float[Array, "*g m"]
    squares: Float[Array, "*g m"]


class Factorization(NamedTuple):
    """A fit in the coordinates of a basis."""

    whitening: Float[Array, "*g k k"]  # Z @ whitening is orthonormal
    step: Float[Array, "*g m k"]  # the coefficients of E on Z
    coef: Float[Array, "*g m k"]  # of Y on X; one particular solution if rank deficient
    rss: Float[Array, "*g m"]
    rank_tolerance: Float[Array, "*g k"]  # bounds the rounding in each sum of squares of Z
    is_independent: Bool[Array, "*g k"]  # whether Z's sum of squares exceeds `rank_tolerance`
    row_count: Int[Array, "*g"]
    total_weight: Float[Array, "*g"]
    is_perfect: Bool[Array, "*g m"]
    is_invalid: Bool[Array, "*g m"]
    is_accurate: Bool[Array, "*g m"]  # if false, refine the basis; also true for invalid data
    outcome_moments: OutcomeMoments | None

    @property
    def estimability_tolerance(self) -> Float[Array, "*g k"]:
        """The upper bound on `Z**2` for a row that lies in the span of the fitted rows.

        It is infinite for an independent column. For an aliased column it is 100 times
        `rank_tolerance`, which covers all rows together, divided by the mean weight.
        """
        inverse_mean_weight = self.row_count.astype(self.total_weight.dtype) / self.total_weight
        return get_namespace(self.total_weight).where(
            self.is_independent, np.inf, 100 * self.rank_tolerance * inverse_mean_weight[..., None]
        )


class _ColumnScales(NamedTuple):
    """Column sums of squares of X and Y, and the rank decision derived from them."""

    x: Float[Array, "*g k"]
    y: Float[Array, "*g m"]
    rank_tolerance: Float[Array, "*g k"]
    is_independent: Bool[Array, "*g k"]


@partial(jit_portable, static_argnames="recomputes_rss")
def factor_moments(moments: Moments, basis: Basis, *, recomputes_rss: bool) -> Factorization:
    """Factor all groups. Set `recomputes_rss` if a later pass sums the squared residuals."""
    function = partial(factor_group, recomputes_rss=recomputes_rss)
    return map_over_groups(function, moments, basis, scalar=is_scalarizable(basis))


@jit_portable
def refine_basis(moments: Moments, basis: OrthogonalBasis) -> tuple[OrthogonalBasis, Factorization]:
    """Factor all groups, and reorthogonalize the basis of those that are not yet accurate.

    Each iteration resolves about six more digits of collinearity. An aliased column of Z shrinks
    until it falls below `rank_tolerance`, so the rank is decided from the data, not from a pivot.
    """
    return map_over_groups(_refine_group_basis, moments, basis, scalar=False)


def factor_group(moments: Moments, basis: Basis, *, recomputes_rss: bool) -> Factorization:
    """Factor each group's Gram matrix and solve its normal equations."""
    moments = _mask_out_of_range(moments, basis)
    scales = _compute_column_scales(moments, basis)
    unit_upper, inverse_pivots = factor_ldl(
        moments.zz, scales.rank_tolerance, unroll=isinstance(basis, ShiftedBasis)
    )
    return _solve_factored(
        moments, basis, scales, unit_upper, inverse_pivots, recomputes_rss=recomputes_rss
    )


def _refine_group_basis(
    moments: Moments, basis: OrthogonalBasis
) -> tuple[OrthogonalBasis, Factorization]:
    xp, moments = get_namespace(moments.zz), _mask_out_of_range(moments, basis)
    scales = _compute_column_scales(moments, basis)
    unit_upper, inverse_pivots = factor_ldl(moments.zz, scales.rank_tolerance, unroll=False)
    fit = _solve_factored(moments, basis, scales, unit_upper, inverse_pivots, recomputes_rss=False)

    # A column that is detected as aliased in a late iteration may already have been projected out
    # of other columns. Reset those entries of the transform.
    is_aliased_entry = ~scales.is_independent[..., None] & (
        np.eye(basis.high.shape[-2], basis.high.shape[-1]) == 0
    )
    needs_reset = (is_aliased_entry & (basis.high + basis.low != 0)).any((-2, -1))
    is_accurate = fit.is_accurate & ~needs_reset[..., None]
    transform = xp.concatenate([basis.matrix @ unit_upper, -fit.coef.mT], axis=-1)
    reference = basis.reference
    if fit.outcome_moments is not None:
        reference = reference._replace(y=reference.y + fit.outcome_moments.mean)
    squares = xp.concatenate([scales.x, scales.y], axis=-1)
    refined = OrthogonalBasis.from_transform(
        reference, squares, moments.total_weight, xp.where(is_aliased_entry, 0, transform)
    )
    return select_groups(is_accurate.all(-1), basis, refined), fit._replace(is_accurate=is_accurate)


def _mask_out_of_range(moments: Moments, basis: Basis) -> Moments:
    """Zero the sums that overflowed or underflowed, and mark their outcomes as invalid."""
    if isinstance(basis, ShiftedBasis):
        return moments  # such sums fail the accuracy check and return in an orthogonal basis
    xp, smallest = get_namespace(moments.zz), get_tolerances(moments.zz.dtype).min_sum_of_squares

    def is_in_range(squares: Array, raw_squares: Array) -> Array:
        return (squares < np.inf) & ((squares > smallest) | (squares == 0) | (raw_squares > 0))

    k = moments.zz.shape[-1]
    is_x_in_range = is_in_range(get_diagonal(moments.zz), basis.squares[..., :k]).all(
        -1, keepdims=True
    )
    is_outcome_in_range = is_x_in_range & is_in_range(moments.ee, basis.squares[..., k:])
    return moments._replace(
        zz=xp.where(is_x_in_range[..., None], moments.zz, 0),
        ez=xp.where(is_outcome_in_range[..., None], moments.ez, 0),
        ee=xp.where(is_outcome_in_range, moments.ee, 0),
        invalid_count=xp.where(is_outcome_in_range, moments.invalid_count, 1),
    )


def _compute_column_scales(moments: Moments, basis: Basis) -> _ColumnScales:
    zz, ee = stop_gradient(get_diagonal(moments.zz)), stop_gradient(moments.ee)
    xp, k = get_namespace(zz), zz.shape[-1]
    x_squares, y_squares = basis.get_raw_squares(zz, ee)
    if (absorbed := basis.reference.absorbed) is not None:
        x_squares = xp.maximum(x_squares, absorbed.squares[..., :k])
        y_squares = xp.maximum(y_squares, absorbed.squares[..., k:])
    rank_tolerance = get_tolerances(zz.dtype).collinear ** 2 * _sum_squared_terms(
        basis.matrix.mT, x_squares
    )
    return _ColumnScales(x_squares, y_squares, rank_tolerance, ~(zz <= rank_tolerance))


def _sum_squared_terms(
    coef: Float[Array, "*g l k"], squares: Float[Array, "*g k"]
) -> Float[Array, "*g l"]:
    """Return the scale before cancellation, `sum(coef**2 * squares)`, of linear combinations."""
    return dot(coef * squares[..., None, :], coef)


def _solve_factored(
    moments: Moments,
    basis: Basis,
    scales: _ColumnScales,
    unit_upper: Array,
    inverse_pivots: Array,
    *,
    recomputes_rss: bool,
) -> Factorization:
    """Solve with `inv(zz) = unit_upper @ diag(inverse_pivots) @ unit_upper.T`.

    The result is accurate if every independent column's variance inflation factor, and the
    cancellation in `rss`, are within the limit for `basis`.
    """
    xp, tolerance, k = (
        get_namespace(unit_upper),
        get_tolerances(unit_upper.dtype),
        unit_upper.shape[-1],
    )
    max_inflation = (
        tolerance.max_inflation if isinstance(basis, ShiftedBasis) else _MAX_ORTHOGONAL_INFLATION
    )
    projections = moments.ez @ unit_upper
    orthogonal_coef = projections * inverse_pivots[..., None, :]
    step = orthogonal_coef @ unit_upper.mT
    coef = basis.offset + basis.restore_coefficients(step)
    rss = moments.ee - dot(projections, orthogonal_coef)

    zz, has_pivot = get_diagonal(moments.zz), inverse_pivots > 0
    unit_variance = _sum_squared_terms(unit_upper, inverse_pivots)
    is_resolved = has_pivot & (unit_variance * zz < max_inflation)
    if isinstance(basis, ShiftedBasis):
        # Defer columns near the rank tolerance or near underflow to the orthogonal basis.
        is_resolved &= (dot(unit_variance, scales.rank_tolerance)[..., None] < 1 / 16) & (
            zz > tolerance.min_sum_of_squares
        )
    is_x_accurate = (is_resolved | ~scales.is_independent & (scales.rank_tolerance < np.inf)).all(
        -1
    )

    rss_tolerance = (
        (k + 1) * tolerance.perfect_fit**2 * (scales.y + _sum_squared_terms(coef, scales.x))
    )
    rank = scales.is_independent.sum(-1, np.int32)
    is_saturated = (rank + basis.reference.absorbed_rank >= moments.row_count)[..., None]
    cancellation_scale = moments.ee + _sum_squared_terms(step, zz)
    # Explicit residuals lose only half as many digits to cancellation as this `rss` does.
    max_cancellation = (
        max_inflation**2 / (dot(unit_variance, zz)[..., None] + 1)
        if recomputes_rss
        else max_inflation
    )
    is_y_accurate = (
        is_saturated | (moments.ee <= rss_tolerance) | (rss * max_cancellation > cancellation_scale)
    )
    is_y_accurate &= cancellation_scale + rss_tolerance < np.inf
    if isinstance(basis, ShiftedBasis):
        is_y_accurate &= (moments.ee > tolerance.min_sum_of_squares) | (moments.ee == 0)
    outcome_moments = None
    if (totals := moments.totals) is not None:
        mean = totals.y / xp.where(moments.total_weight > 0, moments.total_weight, 1)[..., None]
        outcome_moments = OutcomeMoments(mean, totals.yy - totals.y * mean)
        is_y_accurate &= (outcome_moments.squares * max_inflation >= totals.yy) | (
            totals.yy <= rss_tolerance
        )

    is_perfect = is_saturated | (rss <= rss_tolerance)
    is_invalid = moments.invalid_count > 0
    root_pivots = xp.where(has_pivot, xp.sqrt(xp.where(has_pivot, inverse_pivots, 1)), 0)
    return Factorization(
        whitening=unit_upper * root_pivots[..., None, :],
        step=step,
        coef=coef,
        rss=xp.where(is_perfect, rss - stop_gradient(rss), rss),
        rank_tolerance=scales.rank_tolerance,
        is_independent=scales.is_independent,
        row_count=moments.row_count,
        total_weight=moments.total_weight,
        is_perfect=is_perfect,
        is_invalid=is_invalid,
        is_accurate=is_x_accurate[..., None] & is_y_accurate | is_invalid,
        outcome_moments=outcome_moments,
    )
