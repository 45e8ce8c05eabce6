"""Host-side partitioning of groups into blocks that fit a kernel's fixed shape."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxreg.runtime.tuning import ChunkShape


def split_runs(
    costs: Int[np.ndarray, " g"], capacity: int, max_count: int | None = None, max_chunks: int = 1
) -> Iterator[slice]:
    """Yield slices of at most `max_count` items, whose `costs` nearly fill whole chunks.

    A slice costs at most `max_chunks * capacity`. An item that costs more gets its own slice.
    """
    cumulative_costs, start = np.append(0, costs.cumsum()), 0
    while start < len(costs):
        stop = min(start + (max_count or len(costs)), len(costs))
        if (total := cumulative_costs[stop] - cumulative_costs[start]) > capacity:
            limit = cumulative_costs[start] + min(total // capacity, max_chunks) * capacity
            stop = max(start + 1, min(stop, int(cumulative_costs.searchsorted(limit, "right")) - 1))
        yield slice(start, stop)
        start = stop


def plan_blocks(
    sizes: Int[np.ndarray, " g"],
    shape: ChunkShape,
    *,
    max_chunks: int = 1,
    max_rows: float = np.inf,
    get_large_shape: Callable[[int], ChunkShape] | None = None,
) -> list[tuple[Int[np.ndarray, " some"], ChunkShape]]:
    """Return the group indices and the chunk shape of each block.

    Groups with more than `max_rows` rows use `get_large_shape(size)`, and are scheduled first for
    load balancing.
    """
    is_large = sizes > max_rows
    large_groups_by_shape: dict[ChunkShape, Any] = {}
    for index in np.flatnonzero(is_large):
        assert get_large_shape is not None
        large_groups_by_shape.setdefault(get_large_shape(int(sizes[index])), []).append(index)
    blocks = []
    for block_shape, indices in (
        *large_groups_by_shape.items(),
        (shape, np.flatnonzero(~is_large)),
    ):
        indices = np.asarray(indices)
        # An empty group counts as one tile, because a nonlinear fit gives it a zero-weight tile.
        tile_counts = np.maximum(-(-sizes[indices] // block_shape.height), 1)
        runs = split_runs(tile_counts, block_shape.tile_count, block_shape.tile_count, max_chunks)
        blocks += [(indices[run], block_shape) for run in runs]
    return blocks
