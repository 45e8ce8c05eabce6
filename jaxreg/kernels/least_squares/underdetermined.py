"""Solve groups with fewer rows than terms by the singular value decomposition.

The normal equations cost O(k³) per group regardless of n; this costs O(n·k²). It accepts only
groups whose rank and identified terms are unambiguous, and leaves the rest to the general solver.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.least_squares.solution import FitDetails, Solution, Support
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.status import Status
from jaxreg.runtime.threads import map_in_threads
from jaxreg.runtime.tuning import FUSED_COLUMNS

_MAX_CONDITION = 1e3
_NULL_TOLERANCE = 1e-11  # of a row's null-space component, in units of the column norms
_BATCH_VALUES = 1 << 19


def is_underdetermined(
    row_count: Int[np.ndarray, "*g"] | int, term_count: int
) -> Bool[np.ndarray, "*g"]:
    return np.asarray((row_count > 0) & (row_count < term_count) & (term_count > 2 * FUSED_COLUMNS))


def solve_underdetermined(
    source: RowSource, grouping: Grouping, options: SolveOptions
) -> Iterator[tuple[Int[np.ndarray, " batch"], Solution]]:
    """Yield the group indices and the solution of each batch of accepted groups."""
    is_supported = (
        source.outcome_count == 1 and source.absorbed is None and options.row_function is None
    )
    groups = np.flatnonzero(is_underdetermined(grouping.sizes, source.term_count))
    if not (len(groups) and is_supported and source.dtype == np.float64):
        return iter(())
    sizes, batch_size = grouping.sizes[groups], max(1, _BATCH_VALUES // source.term_count**2)
    batches = [
        members[start : start + batch_size]
        for members in (groups[sizes == size] for size in np.unique(sizes))
        for start in range(0, len(members), batch_size)
    ]
    return map_in_threads(lambda batch: _solve_batch(source, grouping, options, batch), batches)


def _solve_batch(
    source: RowSource, grouping: Grouping, options: SolveOptions, groups: np.ndarray
) -> tuple[np.ndarray, Solution]:
    """Solve groups of equal size. With full row rank, the fit is exact for any weights."""
    n, k = int(grouping.sizes[groups[0]]), source.term_count
    rows = grouping.starts[groups, None] + np.arange(n)
    rows = rows if grouping.order is None else grouping.order[rows].astype(np.intp)
    values = np.empty((k + 1, rows.size))
    source.write(rows.ravel(), values)
    values = values.T.reshape(*rows.shape, k + 1)
    weights = (
        np.ones(rows.shape) if source.weights is None else source.weights[rows] * np.float64(1)
    )

    is_in_range = (values == 0) | (abs(values) > 1e-100) & (abs(values) < 1e100)
    is_accepted = is_in_range.all((1, 2)) & (weights.min(1) > weights.max(1) / _MAX_CONDITION**2)
    X, y = np.where(is_accepted[:, None, None], values[..., :-1], 0), values[..., -1]
    norms = np.linalg.norm(X, axis=1)
    scale = np.where(norms > 0, 1 / norms, 1e140)  # near-zero tolerance for a zero column
    U, singular_values, Vt = np.linalg.svd(X * scale[:, None], full_matrices=False)
    Vt *= (norms > 0)[:, None]
    null_space = np.eye(k) - Vt.mT @ Vt
    null_norms = np.linalg.norm(null_space, axis=2)
    is_identified = null_norms < _NULL_TOLERANCE / 100
    is_accepted &= singular_values[:, -1] * _MAX_CONDITION > singular_values[:, 0]
    is_accepted &= (is_identified | (null_norms > 1e-6)).all(1)

    coef = np.einsum("gik,gi->gk", Vt, np.einsum("gni,gn->gi", U, y) / singular_values) * scale
    accepted_count = int(is_accepted.sum())
    coef, y, weights, is_identified = (a[is_accepted] for a in (coef, y, weights, is_identified))
    description = None
    if options.include_description:
        deviations = y - y[:, :1]
        deviations -= np.average(deviations, 1, weights, keepdims=True)
        null_scale = np.where(is_identified, 0, scale[is_accepted] / _NULL_TOLERANCE)
        description = FitDetails(
            centered_tss=(weights * deviations**2).sum(1, keepdims=True),
            uncentered_tss=(weights * y**2).sum(1, keepdims=True),
            solution=coef[:, None],
            reference_row=np.zeros((accepted_count, k)),
            reference_value=np.zeros((accepted_count, 1)),
            null_space=null_space[is_accepted] * null_scale[..., None],
        )
    row_counts = np.full((accepted_count, 1), n, np.int32)
    cluster_counts = np.empty((accepted_count, len(source.clusters)), np.int32)
    for counts, keys in zip(cluster_counts.T, source.clusters, strict=True):
        counts[:] = 1 + np.count_nonzero(np.diff(np.sort(keys[rows[is_accepted]])), axis=1)
    support = Support(np.ones((accepted_count, k)), cluster_counts)
    return groups[is_accepted], Solution(
        coef=np.where(is_identified, coef, np.nan)[:, None],
        rss=np.zeros((accepted_count, 1)),
        rank=row_counts,
        nobs=row_counts,
        df=0 * row_counts,
        status=np.full((accepted_count, 1), Status.TOO_FEW_ROWS, np.int8),
        is_accurate=np.ones((accepted_count, 1), bool),
        se=options.vcov and np.broadcast_to(np.nan, (accepted_count, 1, k)),
        vcov=options.vcov and np.broadcast_to(np.nan, (accepted_count, 1, k, k)),
        description=description,
        root=np.full((accepted_count, k, k), np.nan) if options.include_root else None,
        support=support if options.include_support else None,
    )
