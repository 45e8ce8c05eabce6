"""Merge, on the host, the moments that several partitions hold for the same groups."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxreg.kernels.grouping import Grouping, make_indicator
from jaxreg.kernels.layouts.blocked import BlockedGroups
from jaxreg.kernels.layouts.chunked import ChunkedLayout, RowSource
from jaxreg.kernels.least_squares.basis import ReferenceRow, ShiftedBasis
from jaxreg.kernels.least_squares.moments import (
    Moments,
    OutcomeTotals,
    compute_moments,
    compute_moments_with_totals,
)
from jaxreg.runtime.pytrees import select_items


class ReferencedMoments(NamedTuple):
    """Moments about reference rows that come from the same partition."""

    reference: ReferenceRow
    sums: Moments


def sum_about_reference(
    source: RowSource, grouping: Grouping, *, totals: bool
) -> ReferencedMoments:
    """Compute each group's moments about a reference row that is taken from `source` alone."""

    def sum_block(block: ChunkedLayout, _: None) -> ReferencedMoments:
        shift = block.get_shift()
        sums = block.sum(compute_moments_with_totals if totals else compute_moments, shift)
        return ReferencedMoments(shift.reference, sums)

    return BlockedGroups(source, grouping).map_all_groups(sum_block, None)


def sum_by_index(values: Any, indices: Int[np.ndarray, " n"], count: int) -> Any:
    """Segment-sum each array of the pytree `values` by `indices`, into `count` entries."""
    n, indicator = len(indices), make_indicator(indices, count)

    def sum_array(array: np.ndarray) -> np.ndarray:
        array = array.astype(np.int64) if array.dtype.kind == "i" else array
        flat = array.reshape(n, int(np.prod(array.shape[1:])))
        return (indicator @ flat).reshape(count, *array.shape[1:])

    return jax.tree.map(sum_array, values)


def merge_moments(
    parts: ReferencedMoments, indices: Int[np.ndarray, " n"], count: int
) -> ReferencedMoments:
    """Sum `parts` by group index, about the reference row of each group's largest part."""
    row_counts, max_row_counts, reference_parts = (
        parts.sums.row_count,
        np.zeros(count, np.int64),
        np.zeros(count, np.intp),
    )
    np.maximum.at(max_row_counts, indices, row_counts.astype(np.int64))
    largest_parts = np.flatnonzero(row_counts == max_row_counts[indices])
    reference_parts[indices[largest_parts]] = largest_parts
    reference = select_items(parts.reference, reference_parts)
    old_basis, new_basis = (
        ShiftedBasis.from_reference(parts.reference),
        select_items(ShiftedBasis.from_reference(reference), indices),
    )
    return ReferencedMoments(
        reference, sum_by_index(_shift_moments(parts.sums, old_basis, new_basis), indices, count)
    )


def _shift_moments(sums: Moments, old_basis: Any, new_basis: Any) -> Moments:
    """Change basis: add to each column a multiple of the first column, which is never shifted."""
    dx, dy = old_basis.x - new_basis.x, old_basis.y - new_basis.y
    dx[:, 0] = 0
    first_row = sums.zz[:, 0]
    shifted_first_row = first_row + dx * first_row[:, :1]
    zz_update = np.einsum("gi,gj->gij", dx, (first_row + shifted_first_row) / 2)
    ez = sums.ez + np.einsum("gm,gj->gmj", dy, shifted_first_row)
    ez += np.einsum("gm,gj->gmj", sums.ez[..., 0], dx)
    zz_update += zz_update.mT.copy()
    totals = None
    if sums.totals is not None:
        reference_shift = old_basis.reference.y - new_basis.reference.y
        y = sums.totals.y + reference_shift * sums.total_weight[:, None]
        totals = OutcomeTotals(y, sums.totals.yy + reference_shift * (sums.totals.y + y))
    ee = sums.ee + dy * (sums.ez[..., 0] + ez[..., 0])
    return sums._replace(zz=np.add(zz_update, sums.zz, out=zz_update), ez=ez, ee=ee, totals=totals)
