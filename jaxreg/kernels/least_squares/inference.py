"""Compute each group's covariance matrix, and determine the terms for which it is undefined."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.covariance.sandwich import ScoreSum, compute_covariance
from jaxreg.kernels.least_squares.clusters import ClusterMeat
from jaxreg.kernels.least_squares.factorization import Factorization
from jaxreg.kernels.least_squares.meat import Meat
from jaxreg.kernels.linalg import dot, factor_ldl, get_diagonal, symmetrize
from jaxreg.kernels.reductions import sum_terms
from jaxreg.kernels.status import Status
from jaxreg.kernels.tiles import AbsorbedEffects
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import (
    get_namespace,
    stop_gradient,
)


class GroupCovariance(NamedTuple):
    matrix: Float[Array, "*g m k k"]
    is_defined: Bool[Array, "*g m k"]
    df: Int[Array, "*g"]  # of the t distribution
    flags: dict[Status, Array]


def compute_group_covariance(
    fit: Factorization,
    root: Float[Array, "*g k k"],
    meat: Meat | list[ClusterMeat] | None,
    kind: str,
    df: Int[Array, "*g"],
    is_defined: Bool[Array, "*g m k"],
    absorbed: AbsorbedEffects | None,
) -> GroupCovariance:
    """Compute the classical covariance if `meat` is None, and otherwise the sandwich.

    `root @ root.T` is `inv(X'WX)`, `df` is the residual degrees of freedom, and `is_defined` marks
    the identified terms on input. A list `meat` has one entry per clustering.
    """
    xp, tolerance = get_namespace(root), get_tolerances(root.dtype)
    negligible = tolerance.negligible
    is_defined = is_defined & (df[..., None, None] > 0)
    variance = fit.rss * (1 / xp.maximum(df[..., None], 1).astype(root.dtype))
    if meat is None:
        return GroupCovariance(
            symmetrize(root @ root.mT)[..., None, :, :] * variance[..., None, None],
            is_defined,
            df,
            {},
        )

    unit_variance = dot(root, root)
    flags = {}
    score_sums = (
        [ScoreSum(part.scores[..., None, :, :], part.cluster_count) for part in meat]
        if isinstance(meat, list)
        else [ScoreSum(meat.scores, fit.row_count)]
    )
    nested_rank = 0 if absorbed is None else absorbed.rank - absorbed.unnested_rank
    compute_sandwich: Any = partial(
        compute_covariance,
        kind,
        meats=score_sums,
        row_count=fit.row_count,
        residual_df=df,
        nested_rank=nested_rank,
    )
    matrix, df = compute_sandwich(root[..., None, :, :])
    has_unit_leverage = None
    if isinstance(meat, list):
        flags[Status.TOO_FEW_CLUSTERS] = df[..., None] < 1
        is_defined &= df[..., None, None] >= 1
        has_unit_leverage = (
            sum_terms([part.exclusive_share for part in meat]) > tolerance.exclusive_share
        )
        if len(meat) > 1:
            is_indefinite = _is_indefinite(compute_sandwich(None)[0][..., 0, :, :], meat[-1].scores)
            flags[Status.INDEFINITE_COVARIANCE] = is_indefinite[..., None] & ~fit.is_perfect
    elif meat.unit_leverage_variance is not None:
        # A leverage that is only approximately 1 contributes far more than this tolerance to the
        # other terms too.
        leverage_tolerance = (
            0
            if absorbed is None or absorbed.leverage_tolerance is None
            else absorbed.leverage_tolerance[..., None]
        )
        has_unit_leverage = (
            meat.unit_leverage_variance > (negligible**2 + leverage_tolerance) * unit_variance
        )
    if has_unit_leverage is not None:
        flags[Status.LEVERAGE_ONE] = (is_defined & has_unit_leverage[..., None, :]).any(-1)
        is_defined &= ~has_unit_leverage[..., None, :]

    matrix = xp.where(fit.is_perfect[..., None, None], 0, matrix)
    min_variance = negligible * unit_variance[..., None, :] * variance[..., None]
    is_degenerate = (get_diagonal(matrix) <= min_variance) & ~fit.is_perfect[..., None]
    flags[Status.DEGENERATE_VARIANCE] = (is_defined & is_degenerate).any(-1)
    return GroupCovariance(matrix, is_defined & ~is_degenerate, df, flags)


def _is_indefinite(
    meat: Float[Array, "*g k k"], subtracted_meat: Float[Array, "*g k k"]
) -> Bool[Array, "*g"]:
    """Return whether a two-way `meat` has an eigenvalue that is negative beyond rounding error."""
    margin = get_tolerances(meat.dtype).exclusive_share * (
        abs(get_diagonal(meat)) + get_diagonal(subtracted_meat)
    ).sum(-1)
    shifted = stop_gradient(
        meat + margin[..., None, None] * np.eye(meat.shape[-1], dtype=meat.dtype)
    )
    _, inverse_pivots = factor_ldl(
        shifted, get_namespace(meat).zeros_like(shifted[..., 0]), unroll=False
    )
    return (inverse_pivots == 0).any(-1) & (margin > 0)
