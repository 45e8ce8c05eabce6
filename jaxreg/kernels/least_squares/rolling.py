"""Rolling least squares, in time independent of the window length.

The rows are split into blocks about as long as a window. Each window is then a suffix of one block
plus a prefix of the next, and both are cumulative sums. No row is ever subtracted, so a row
outside a window contributes no rounding error to it.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxreg.kernels.grouping import Grouping, as_slice
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.layouts.packer import RowIndex, TilePacker, Tiling
from jaxreg.kernels.layouts.planner import split_runs
from jaxreg.kernels.least_squares.basis import ReferenceRow, ShiftedBasis
from jaxreg.kernels.least_squares.moments import Moments, OutcomeTotals
from jaxreg.kernels.least_squares.solution import Solution, factor_and_finalize
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.reductions import assemble_block
from jaxreg.runtime import tuning
from jaxreg.runtime.buffers import allocate_aligned
from jaxreg.runtime.namespace import (
    get_namespace,
    jit_portable,
    select_kernel,
)
from jaxreg.runtime.pytrees import select_items
from jaxreg.runtime.threads import map_in_threads

_MIN_LOOP_VALUES = 256  # values per step above which an explicit loop is faster than cumsum


class Series(NamedTuple):
    """Ordered rows. A row where `is_kept` is false counts toward the window but is not fitted."""

    source: RowSource
    grouping: Grouping
    is_kept: Bool[np.ndarray, " n"]
    has_intercept: bool  # as its first column

    def get_source_rows(self, positions: RowIndex) -> Any:
        return positions if self.grouping.order is None else self.grouping.order[positions]


class WindowBlocks(NamedTuple):
    """Blocks of positions in a `Series`, each with the number of earlier rows that it reaches."""

    starts: Int[np.ndarray, " b"]
    row_counts: Int[np.ndarray, " b"]
    previous_counts: Int[np.ndarray, " b"]
    # The start and stop of each position's window; None if all have `previous_counts` rows.
    bounds: tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]] | None

    @staticmethod
    def from_length(grouping: Grouping, length: int) -> "WindowBlocks":
        tiling = Tiling(grouping, length)
        has_previous = tiling.starts > grouping.starts[tiling.segment_ids]
        return WindowBlocks(tiling.starts, tiling.row_counts, length * has_previous, None)

    @staticmethod
    def from_bounds(first: Int[np.ndarray, " n"], stop: Int[np.ndarray, " n"]) -> "WindowBlocks":
        """Start a block wherever the windows stop reaching the last block's start."""
        successors, edges = np.bincount(first, minlength=len(first)).cumsum(), [0]
        while edges[-1] < len(first):
            edges.append(int(successors[edges[-1]]))
        starts = np.array(edges[:-1], np.intp)
        return WindowBlocks(starts, np.diff(edges), starts - first[starts], (first, stop))

    def select(self, index: slice) -> "WindowBlocks":
        return WindowBlocks(*select_items(self[:3], index), self.bounds)  # type: ignore[call-arg]


@partial(jit_portable, static_argnums=(0, 1, 2))
def _solve_windows(
    select_results: Callable[[Solution], Any],
    is_shifted: bool,
    describe: bool,
    sums: Array,
    references: Array,
) -> Any:
    """Solve one window per column of `sums`, and return the selected results and `is_accurate`.

    The rows of `sums` are the packed cross-products, the row count and, unless `is_shifted`, the
    total weight and the two `OutcomeTotals`.
    """
    k = len(references) - 1
    z, e = range(k), range(k, k + 1)
    # Separate arrays fuse into the scalarized solve, but thousands take minutes to compile.
    entries = list(sums) if k <= tuning.SCALAR_TERMS and not isinstance(sums, np.ndarray) else sums
    # With an intercept, the totals are among the products.
    row_count, total_weight, y, yy = (
        (entries[-1], entries[0], entries[-k - 2], entries[-2]) if is_shifted else entries[-4:]
    )
    totals = OutcomeTotals(y[:, None], yy[:, None]) if describe else None
    zz, ez, ee = (
        assemble_block(entries, z, z),
        assemble_block(entries, e, z),
        assemble_block(entries, e, e)[:, 0],
    )
    moments = Moments(
        zz,
        ez,
        ee,
        row_count.astype(np.int32),
        total_weight,
        get_namespace(ee).zeros(ee.shape, np.int32),
        totals,
    )
    reference = ReferenceRow(references[:k].T, references[k:].T)
    solution = factor_and_finalize(
        moments,
        ShiftedBasis(reference, reference.x * is_shifted, reference.y * is_shifted),
        SolveOptions("iid"),
    )
    return select_results(solution), solution.is_accurate[:, 0]


def _take_sums(sums: np.ndarray, indices: Int[np.ndarray, "blocks rows"]) -> np.ndarray:
    return np.take_along_axis(sums, indices.T[:, None], 0)


def fit_windows(
    series: Series,
    window_blocks: WindowBlocks,
    select_results: Callable[[Solution], Any],
    store: Callable[[RowIndex, Any, Bool[np.ndarray, " rows"]], None],
    *,
    describe: bool,
) -> None:
    """Fit the window that ends at each row of `window_blocks`.

    Worker threads call `store(rows, select_results(solution), is_accurate)` for each chunk of rows.
    """
    source, (_, starts, sizes) = series.source, series.grouping
    k, (all_starts, row_counts, previous_counts, bounds) = source.term_count, window_blocks
    heights = np.maximum(row_counts, previous_counts)
    pairs = [(i, j) for i in range(k + 1) for j in range(i + 1)]
    is_eager = tuning.is_eager_job(0, int(sizes.sum()) // 4, k + 1)
    chunk_size = tuning.get_window_chunk_size(int(sizes.sum()), len(pairs), is_eager=is_eager)
    solve = select_kernel(_solve_windows, is_eager=is_eager)
    # A block's reference is the last kept row up to its start, which is in nearly all its windows.
    kept_positions = np.append(
        -1, np.flatnonzero(series.is_kept[series.get_source_rows(slice(sizes.sum()))])
    )
    reference_positions = np.maximum(
        kept_positions[kept_positions.searchsorted(all_starts, "right") - 1],
        starts[starts.searchsorted(all_starts, "right") - 1],
    )

    def read_blocks(packer: TilePacker) -> tuple[np.ndarray, np.ndarray]:
        values = packer.pack_columns(source.write, k + 1, np.float64)
        is_kept = packer.pack_weights(series.is_kept, bool)
        if not is_kept.all():
            values[:, ~is_kept] = 0
        return values, is_kept if source.weights is None else np.where(
            is_kept, packer.pack(source.weights), 0
        )

    def accumulate_products(
        values: np.ndarray, weights: np.ndarray, references: np.ndarray
    ) -> np.ndarray:
        """Return cumulative sums `(rows, products, blocks)`, so each step is a contiguous add."""
        values, weights, references = values.mT.copy(), weights.T, references.mT
        sums = np.empty(
            (len(weights), len(pairs) + (1 if series.has_intercept else 4), weights.shape[1])
        )
        if series.has_intercept:
            values[1:] -= references[1:]
        else:
            outcome = values[-1] - references[-1]
            sums[:, -3:] = np.stack([weights, weights * outcome, weights * outcome**2], axis=1)
        weighted = values if weights.dtype == bool and weights.all() else values * weights
        for index, (i, j) in enumerate(pairs):
            np.multiply(weighted[i], values[j], out=sums[:, index])
        sums[:, len(pairs)] = weights > 0
        if sums[0].size < _MIN_LOOP_VALUES:
            return np.cumsum(sums, axis=0, out=sums)
        for previous, current in itertools.pairwise(sums):
            current += previous
        return sums

    def fit_batch(blocks: np.ndarray) -> None:
        height, block_starts, order = (
            int(heights[blocks].max()),
            all_starts[blocks],
            series.grouping.order,
        )
        references, _ = read_blocks(
            TilePacker(order, reference_positions[blocks], np.ones(len(blocks), int), 1)
        )
        references[0] = 1 if series.has_intercept else references[0]
        packer = TilePacker(order, block_starts, row_counts[blocks], height)
        positions, valid_mask = packer.positions, packer.valid_mask
        sums = accumulate_products(*read_blocks(packer), references)
        if bounds is not None:  # rows that share a time share their window
            sums = _take_sums(sums, bounds[1][positions] - 1 - block_starts[:, None])
        if (previous_lengths := previous_counts[blocks]).any():
            values, weights = read_blocks(
                TilePacker(order, block_starts - previous_lengths, previous_lengths, height)
            )
            values, weights = values[..., ::-1], weights[..., ::-1]  # to get suffix sums
            suffixes = accumulate_products(values, weights, references)
            if bounds is None:
                sums[:-1] += suffixes[:-1][::-1]
            else:  # the padding comes first, and adds nothing
                reached = block_starts[:, None] - bounds[0][positions]
                indices = (height - previous_lengths)[:, None] + reached - 1
                sums += np.where(reached.T[:, None] > 0, _take_sums(suffixes, indices), 0)
        padding = 0 if is_eager else -valid_mask.size % chunk_size
        flat_sums = allocate_aligned((sums.shape[1], valid_mask.size + padding), np.float64)
        flat_sums[:, valid_mask.size :] = 0
        flat_sums[:, : valid_mask.size].reshape(-1, *valid_mask.shape)[:] = sums.transpose(1, 2, 0)
        references = np.pad(references[..., 0].repeat(height, 1), ((0, 0), (0, padding)))
        for chunk in (
            slice(start, start + chunk_size) for start in range(0, valid_mask.size, chunk_size)
        ):
            results = solve(
                select_results,
                series.has_intercept,
                describe,
                flat_sums[:, chunk],
                references[:, chunk],
            )
            if len(valid_indices := np.flatnonzero(valid_mask.ravel()[chunk])):
                rows = series.get_source_rows(as_slice(positions.ravel()[chunk][valid_indices]))
                store(
                    rows, *select_items(jax.tree.map(np.asarray, results), as_slice(valid_indices))
                )

    # Batch blocks of similar height, so that short groups are not padded to the window length.
    order = (-heights).argsort(kind="stable")
    padded_heights = np.minimum(np.minimum(2 * heights, heights.max(initial=1)), chunk_size)[order]
    list(
        map_in_threads(
            fit_batch,
            (order[run] for run in split_runs(padded_heights, chunk_size)),
        )
    )
