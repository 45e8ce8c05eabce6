"""Convert a factorization to estimates and a status, with NaN for non-estimable values."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.least_squares.basis import Basis, ShiftedBasis, is_scalarizable
from jaxreg.kernels.least_squares.clusters import ClusterMeat
from jaxreg.kernels.least_squares.factorization import Factorization, factor_group
from jaxreg.kernels.least_squares.inference import compute_group_covariance
from jaxreg.kernels.least_squares.meat import Meat, compute_bread_root
from jaxreg.kernels.least_squares.moments import Moments
from jaxreg.kernels.linalg import get_diagonal, map_over_groups, mask_upper_triangle, symmetrize
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.status import Status
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import (
    get_namespace,
    jit_portable,
    stop_gradient,
)


class FitDetails(NamedTuple):
    """The statistics that R-squared and prediction need in addition to the coefficients.

    A prediction is `reference_value + (x - reference_row) @ solution`, which avoids cancellation
    between a large intercept and a large regressor.
    """

    centered_tss: Float[Any, "*g m"]
    uncentered_tss: Float[Any, "*g m"]
    solution: Float[Any, "*g m k"]
    reference_row: Float[Any, "*g k"]
    reference_value: Float[Any, "*g m"]
    null_space: Float[Any, "*g k k"]  # scaled: x is estimable where |x @ null_space| <= 1


class Support(NamedTuple):
    """How many independent units each coefficient's variance estimate rests on."""

    concentration: Float[Any, "*g k"]  # see `covariance/reference.py`
    cluster_counts: Int[Any, "*g clusterings"]

    @staticmethod
    def from_meat(meat: Meat | list[ClusterMeat]) -> "Support":
        """Collect the statistics. An intersection of two clusterings is left out."""
        if isinstance(meat, Meat):
            assert meat.concentration is not None
            return Support(meat.concentration, np.zeros((len(meat.rss), 0), np.int32))
        xp, parts = get_namespace(meat[0].concentration), meat[:2]
        return Support(
            xp.stack([part.concentration for part in parts]).max(0),
            xp.stack([part.cluster_count for part in parts], axis=1),
        )


class Linearization(NamedTuple):
    """The basis and factorization of a solve, as constants for its derivatives."""

    matrix: Float[Array, "*g k k"]  # Z = X @ matrix
    offset: Float[Array, "*g m k"]  # E = Y - offset @ X.T
    whitening: Float[Array, "*g k k"]
    step: Float[Array, "*g m k"]
    squares: Float[Array, "*g k+m"]  # as in `OrthogonalBasis`; zero for a `ShiftedBasis`
    column_rms: Float[Array, "*g k"]
    is_extended: Bool[Array, "*g"]  # whether Z and E need extended precision

    @staticmethod
    def from_factorization(fit: Factorization, basis: Basis, has_failed: Array) -> "Linearization":
        xp, (m, k) = get_namespace(fit.step), fit.step.shape
        if isinstance(basis, ShiftedBasis):
            squares, column_rms = (xp.zeros(size, fit.step.dtype) for size in (k + m, k))
        else:
            squares, column_rms = basis.squares, basis.column_rms
        arrays = (
            basis.matrix,
            basis.offset,
            mask_upper_triangle(fit.whitening),
            fit.step,
            squares,
            column_rms,
        )
        # Extended precision also masks the non-finite values that a failed problem may have.
        is_extended = has_failed.any() | (not isinstance(basis, ShiftedBasis))
        return Linearization._make([*(xp.where(xp.isfinite(a), a, 0) for a in arrays), is_extended])


class Solution(NamedTuple):
    """Estimates per group `g` and outcome `m`. `SolveOptions` selects the optional fields."""

    coef: Float[Any, "*g m k"]
    rss: Float[Any, "*g m"]
    rank: Int[Any, "*g m"]
    nobs: Int[Any, "*g m"]
    df: Int[Any, "*g m"]  # conventional, of the t distribution
    status: Int[Any, "*g m"]
    is_accurate: Bool[Any, "*g m"]
    se: Float[Any, "*g m k"] | None
    vcov: Float[Any, "*g m k k"] | None
    description: FitDetails | None
    per_row: Float[Any, "*g values n"] | None = None
    root: Float[Any, "*g k k"] | None = None
    support: Support | None = None
    linearization: Linearization | None = None


@partial(jit_portable, static_argnames="options")
def finalize_solution(
    fit: Factorization, basis: Basis, meat: Meat | list[ClusterMeat] | None, options: SolveOptions
) -> Solution:
    return map_over_groups(
        partial(_finalize_group, options), fit, basis, meat, scalar=is_scalarizable(basis)
    )


@partial(jit_portable, static_argnames="options")
def factor_and_finalize(moments: Moments, basis: Basis, options: SolveOptions) -> Solution:
    """Fuse `factor_moments` and `finalize_solution`, for options that need no second pass."""

    def solve_group(moments: Moments, basis: Basis) -> Solution:
        return _finalize_group(
            options, factor_group(moments, basis, recomputes_rss=False), basis, None
        )

    return map_over_groups(solve_group, moments, basis, scalar=is_scalarizable(basis))


def _finalize_group(
    options: SolveOptions, fit: Factorization, basis: Basis, meat: Meat | list[ClusterMeat] | None
) -> Solution:
    xp, k, kind = get_namespace(fit.rss), fit.is_independent.shape[-1], options.vcov
    if isinstance(meat, Meat):
        fit = fit._replace(rss=xp.where(fit.is_perfect, fit.rss, meat.rss))
    rank = fit.is_independent.sum(-1, np.int32)
    df = fit.row_count - rank - basis.reference.absorbed_rank
    root, matrix = compute_bread_root(basis, fit.whitening), basis.matrix
    if isinstance(basis, ShiftedBasis):
        is_involved = matrix != 0
    else:  # an aliased column involves a term if omitting it would exceed `rank_tolerance`
        unit_se = xp.sqrt((stop_gradient(root) ** 2).sum(-1, keepdims=True))
        is_involved = abs(matrix) > unit_se * xp.sqrt(fit.rank_tolerance)[..., None, :]
        is_involved |= np.eye(k, dtype=bool)
    is_involved &= ~fit.is_independent[..., None, :]
    row_count, rank = fit.row_count[..., None], rank[..., None]
    has_failed = fit.is_invalid | ~fit.is_accurate | (row_count == 0)
    is_identified = ~is_involved.any(-1)[..., None, :] & ~has_failed[..., None]
    flags = {
        Status.NO_DATA: (row_count == 0) & ~fit.is_invalid,
        Status.INVALID_DATA: fit.is_invalid,
        Status.ILL_CONDITIONED: ~fit.is_accurate,
        Status.TOO_FEW_ROWS: row_count < k,
        Status.RANK_DEFICIENT: rank < k,
        Status.NO_RESIDUAL_DF: df[..., None] <= 0,
        Status.PERFECT_FIT: fit.is_perfect,
    }

    is_accurate, se, vcov = fit.is_accurate, None, None
    if kind is not None:
        vcov, is_defined, df, covariance_flags = compute_group_covariance(
            fit, root, meat, kind, df, is_identified, basis.reference.absorbed
        )
        variance = get_diagonal(vcov)
        is_positive = is_defined & (variance > 0) & (variance < np.inf)
        is_out_of_range = (is_defined & ~is_positive).any(-1) & ~fit.is_perfect
        is_accurate = is_accurate & ~is_out_of_range
        flags |= covariance_flags | {Status.INVALID_DATA: fit.is_invalid | is_out_of_range}
        se = xp.sqrt(xp.where(is_positive, variance, 1))
        se = xp.where(is_positive, se, xp.where(is_defined & fit.is_perfect[..., None], 0, np.nan))
        vcov = symmetrize(xp.where(is_defined[..., None, :] & is_defined[..., None], vcov, np.nan))

    status = xp.zeros(fit.rss.shape, np.int8)
    for code in sorted(flags, reverse=True):
        status = xp.where(flags[code], np.int8(code), status)
    return Solution(
        coef=xp.where(is_identified, fit.coef, np.nan),
        rss=xp.where(has_failed, np.nan, fit.rss),
        rank=xp.broadcast_to(rank, status.shape),
        nobs=xp.broadcast_to(row_count, status.shape),
        df=xp.broadcast_to(df[..., None], status.shape),
        status=status,
        is_accurate=is_accurate,
        se=se,
        vcov=vcov,
        description=None
        if fit.outcome_moments is None
        else _compute_fit_details(fit, basis, is_involved, has_failed),
        linearization=Linearization.from_factorization(fit, basis, has_failed)
        if options.include_linearization
        else None,
    )


def _compute_fit_details(
    fit: Factorization, basis: Basis, is_involved: Array, has_failed: Array
) -> FitDetails:
    assert fit.outcome_moments is not None
    xp, reference, tolerance = get_namespace(fit.rss), basis.reference, fit.estimability_tolerance
    Z, E = basis.apply(reference.x[..., None], reference.y[..., None])
    centered_tss = xp.maximum(fit.outcome_moments.squares, 0)
    null_tolerance = xp.sqrt(
        xp.where(
            tolerance > 0,
            tolerance,
            get_tolerances(Z.dtype).min_sum_of_squares,
        )
    )
    return FitDetails(
        centered_tss=centered_tss,
        uncentered_tss=centered_tss
        + fit.total_weight[..., None] * (reference.y + fit.outcome_moments.mean) ** 2,
        solution=fit.coef,
        reference_row=reference.x,
        reference_value=xp.where(
            has_failed, np.nan, reference.y - E[..., 0] + (fit.step @ Z)[..., 0]
        ),
        null_space=xp.where(is_involved, basis.matrix * (1 / null_tolerance)[..., None, :], 0),
    )
