"""Any number of host-resident groups, as blocks that each fit a `ChunkedLayout`."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Array

from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.layouts.chunked import ChunkedLayout, RowSource
from jaxreg.kernels.layouts.planner import plan_blocks
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import tuning
from jaxreg.runtime.chunking import collect_items, pad_items, trim_items
from jaxreg.runtime.pytrees import select_items
from jaxreg.runtime.threads import map_in_threads
from jaxreg.runtime.tuning import ChunkShape


class BlockedGroups:
    """A `Reducible` over any number of groups, which processes one block per thread at a time."""

    def __init__(
        self, source: RowSource, grouping: Grouping, layout: type[ChunkedLayout] = ChunkedLayout
    ) -> None:
        self.source, self.grouping, self.layout = source, grouping, layout

    def _choose_shape(self, sizes: np.ndarray) -> ChunkShape:
        column_count = self.source.term_count + self.source.outcome_count
        if tuning.is_eager_job(int(sizes.sum()), len(sizes), column_count):
            return tuning.choose_eager_shape(sizes, column_count)
        return tuning.choose_chunk_shape(sizes, 1, column_count)

    def map_blocks[T](
        self, function: Callable[[ChunkedLayout, np.ndarray], T], groups: np.ndarray
    ) -> Iterator[tuple[np.ndarray, T]]:
        """Split `groups` into blocks, and yield each block's indices and `function` result."""
        (order, starts, sizes), source = self.grouping, self.source
        shape = self._choose_shape(sizes[groups])

        def run_block(group_indices: np.ndarray) -> tuple[np.ndarray, T]:
            block_source = replace(source, absorbed=select_items(source.absorbed, group_indices))
            block = self.layout(
                block_source,
                Grouping(order, starts[group_indices], sizes[group_indices]),
                shape,
            )
            return group_indices, trim_items(function(block, group_indices), len(group_indices))

        # If `groups` is empty, one empty block still supplies the pytree structure.
        blocks = plan_blocks(sizes[groups], shape, max_chunks=tuning.MAX_CACHED_CHUNKS)
        return map_in_threads(run_block, [groups[indices] for indices, _ in blocks] or [groups])

    def map_all_groups[P, T](self, function: Callable[[ChunkedLayout, P], T], params: P) -> T:
        params = jax.tree.map(np.asarray, params)

        def run_block(block: ChunkedLayout, group_indices: np.ndarray) -> T:
            return function(
                block, pad_items(select_items(params, group_indices), block.padded_count)
            )

        groups = np.arange(len(self.grouping.sizes))
        return collect_items(self.map_blocks(run_block, groups), groups.shape, None)

    def sum[P, T](self, per_tile: Callable[[Tile, P], T], params: P) -> T:
        return self.map_all_groups(
            lambda block, block_params: block.sum(per_tile, block_params), params
        )

    def map_rows[P](self, per_row: Callable[[Tile, P], Array], params: P) -> None:
        self.map_all_groups(
            lambda block, block_params: block.map_rows(per_row, block_params), params
        )
