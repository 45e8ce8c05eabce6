"""Each group's covariance matrix in a joint fit, with the uncertainty of the shared parameters.

A row moves its own group's estimates directly, and every group's through the shared parameters.
All of it is portable, except for clusters, which only frames have.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.kernels.covariance.sandwich import ScoreSum, compute_covariance
from jaxreg.kernels.covariance.spec import LEVERAGE_POWER
from jaxreg.kernels.linalg import get_diagonal, invert_independent, mask_covariance
from jaxreg.kernels.nonlinear.convergence import OptimizeResult
from jaxreg.kernels.nonlinear.optimality import Inference
from jaxreg.kernels.nonlinear.shared import Elimination
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.status import Status
from jaxreg.kernels.tiles import Tile
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import get_namespace, matmul


class Cells(NamedTuple):
    """The intersections of groups and clusters, for tiles of one row in sorted order."""

    rows: Segments
    groups: Segments  # of the cells
    clusters: Int[np.ndarray, " cells"]


class JointInference(NamedTuple):
    inference: Inference
    shared_rank: Any
    residual_df: Any
    df: Any  # the conventional degrees of freedom of t tests
    concentration: Float[Any, "g k"]


def infer_jointly(
    kind: str | None,
    shared: tuple[int, ...],
    optimum: OptimizeResult,
    local: Inference,
    tile: Tile,
    cells: Cells | None = None,
) -> JointInference:
    """Extend `local`, the regression on the local parameters, to the joint fit.

    `tile.X` is the Jacobian, `(t, k, r)`, and `tile.Y` the residuals. `kind` is a
    `CovarianceSpec.kind`, or None for a known error variance of one.
    """
    xp, segments, basis = get_namespace(tile.Y), tile.segments, optimum.basis
    tolerance, is_used = get_tolerances(tile.Y.dtype), xp.isfinite(local.rss)
    is_shared = np.isin(np.arange(basis.shape[1]), shared)[None]
    weights = xp.ones_like(tile.Y) if tile.weights is None else tile.weights
    is_row = segments.gather(is_used)[:, None] & (weights > 0)
    root = xp.where(is_row, xp.sqrt(xp.where(is_row, weights, 1)), 0)
    basis = xp.where(is_used[:, None, None], basis, 0)
    Z = matmul(segments.gather(basis).mT, xp.where(is_row[:, None], tile.X, 0)) * root[:, None]
    e = xp.where(is_row, tile.Y, 0) * root

    gram = segments.sum(matmul(Z, Z.mT))
    floor = xp.where(optimum.active_bounds, np.inf, optimum.pivot_floor)
    elimination = Elimination.from_blocks(gram, floor, is_used, shared)
    shared_bread, is_free = invert_independent(elimination.complement, elimination.pivot_floor)
    response = matmul(basis, elimination.response)
    bread = matmul(matmul(basis, elimination.local_inverse), basis.mT)
    bread = bread + matmul(matmul(response, shared_bread), response.mT)

    # A parameter is not identified if it moves along a null direction of the complement.
    is_aliased = ~is_free & (elimination.pivot_floor < np.inf)
    null_space = np.eye(len(shared), dtype=e.dtype) - matmul(shared_bread, elimination.complement)
    null_space = xp.where(is_aliased[None], null_space, 0)
    moves = abs(matmul(response, null_space))
    sizes = xp.sqrt(segments.sum((xp.where(is_row[:, None], tile.X, 0) ** 2).sum(2)))[..., None]
    is_missing = (moves * sizes > tolerance.optimal * (moves * sizes).max(1, keepdims=True)).any(2)
    is_missing |= (moves > 0).any(2) & is_shared
    is_missing |= xp.isnan(local.coef) & ~is_shared | ~is_used[:, None]

    row_count, local_rank = is_row.sum(), xp.where(is_used, local.rank, 0)
    df = residual_df = row_count - local_rank.sum() - is_free.sum()
    concentration, lacks_variance = xp.zeros_like(floor), xp.zeros(floor.shape, bool)
    if kind in (None, "iid"):
        vcov = bread if kind is None else bread * ((e * e).sum() / residual_df).astype(e.dtype)
    else:
        reduced = matmul(segments.gather(elimination.response).mT, Z)
        own, common = (
            matmul(segments.gather(elimination.local_inverse), Z),
            matmul(shared_bread, reduced),
        )
        complement = 1 - (own * Z).sum(1) - (common * reduced).sum(1)
        is_exact = is_row & (complement < tolerance.exclusive_share)
        scores = e / xp.where(is_exact, 1, complement) ** (LEVERAGE_POWER.get(kind, 0) / 2)
        own = matmul(segments.gather(basis), own)
        meat = _sum_influences(
            own * scores[:, None], common * scores[:, None], response, tile, cells
        )
        vcov, df = compute_covariance(kind, None, [meat], row_count, residual_df)
        shares = (own + matmul(segments.gather(response), common)) ** 2
        concentration = _compute_concentration(
            shares, common**2, get_diagonal(bread), shared, tile, cells
        )
        exact_shares = segments.sum(xp.where(is_exact[:, None], shares, 0).sum(2))
        lacks_variance = exact_shares > tolerance.optimal * get_diagonal(bread)
        lacks_variance = xp.where(is_shared, lacks_variance.any(0)[None], lacks_variance)
        if cells:
            is_single = cells.groups.sum(np.ones(len(cells.clusters))) < 2
            lacks_variance |= is_single[:, None] & ~is_shared | (meat.unit_count < 2)
    lacks_variance &= ~optimum.active_bounds

    status = xp.full_like(local.status, Status.OK)
    for mask, code in (
        (lacks_variance.any(1), Status.TOO_FEW_CLUSTERS if cells else Status.LEVERAGE_ONE),
        ((residual_df <= 0) & (kind is not None), Status.NO_RESIDUAL_DF),
        ((is_missing & ~optimum.active_bounds).any(1), Status.RANK_DEFICIENT),
    ):
        status = xp.where(mask, np.int8(code), status)
    has_no_error = is_missing | lacks_variance | (residual_df <= 0) & (kind is not None)
    inference = local._replace(
        coef=xp.where(is_missing, np.nan, optimum.theta),
        status=xp.where(is_used, status, local.status),
        vcov=mask_covariance(vcov, has_no_error),
    )
    return JointInference(inference, is_free.sum(), residual_df, df, concentration)


def _sum_cells(values: Float[Array, "t j r"], cells: Cells | None) -> Float[Array, "units j r"]:
    return cells.rows.sum(values) if cells else values


def _sum_clusters(values: Float[Array, "units j r"], cells: Cells | None) -> Any:
    """Return the sums over clusters, and those sums for each cell. A row is its own cluster."""
    if cells is None:
        return values, values
    totals = np.zeros((cells.clusters.max() + 1, *values.shape[1:]))
    np.add.at(totals, cells.clusters, values)
    return totals, totals[cells.clusters]


def _sum_influences(
    own: Float[Array, "t k r"],
    common: Float[Array, "t s r"],
    response: Float[Array, "g k s"],
    tile: Tile,
    cells: Cells | None,
) -> ScoreSum:
    """Sum the outer products of the units' influences on each group's parameters."""
    segments, own = cells.groups if cells else tile.segments, _sum_cells(own, cells)
    totals, common = _sum_clusters(_sum_cells(common, cells), cells)
    cross = matmul(segments.sum(matmul(own, common.mT)), response.mT)
    indirect = matmul(matmul(response, matmul(totals, totals.mT).sum(0)), response.mT)
    matrix = segments.sum(matmul(own, own.mT)) + cross + cross.mT + indirect
    return ScoreSum(matrix, np.int64(len(np.unique(cells.clusters)) if cells else 0))


def _compute_concentration(
    shares: Float[Array, "t k r"],
    common_shares: Float[Array, "t s r"],
    variances: Float[Array, "g k"],
    shared: tuple[int, ...],
    tile: Tile,
    cells: Cells | None,
) -> Float[Array, "g k"]:
    """Return the concentrations. The other groups' rows are taken to have the shared ones'."""
    xp, segments = get_namespace(shares), cells.groups if cells else tile.segments
    totals, _ = _sum_clusters(_sum_cells(common_shares, cells), cells)
    common = xp.nan_to_num((totals**2).sum((0, 2)) / totals.sum((0, 2)) ** 2)
    shares = _sum_cells(shares, cells)
    outside = variances - segments.sum(shares.sum(2))
    result = (segments.sum((shares**2).sum(2)) + outside**2 * common.max()) / variances**2
    sources = np.array([shared.index(j) if j in shared else -1 for j in range(result.shape[1])])
    return xp.where((sources >= 0)[None], common[sources][None], xp.nan_to_num(result))
