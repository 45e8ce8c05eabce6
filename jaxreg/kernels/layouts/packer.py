"""Host-side splitting of groups into tiles, and packing of per-row arrays into that shape."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.kernels.grouping import Grouping, as_slice
from jaxreg.runtime.buffers import allocate_aligned
from jaxreg.runtime.tuning import ChunkShape

RowIndex = slice | Int[np.ndarray, " rows"]


class Tiling:
    """The tiles of `height` rows that cover `grouping`. Positions index `grouping.order`."""

    def __init__(self, grouping: Grouping, height: int) -> None:
        self.order, starts, sizes = grouping
        self.height, self.tile_counts = height, -(-sizes // height)
        self.first_tiles = self.tile_counts.cumsum() - self.tile_counts
        self.segment_ids = np.arange(len(sizes), dtype=np.int32).repeat(self.tile_counts)
        offsets = (np.arange(len(self)) - self.first_tiles[self.segment_ids]) * height
        self.starts = starts[self.segment_ids] + offsets
        self.row_counts = np.minimum(sizes[self.segment_ids] - offsets, height)

    def __len__(self) -> int:
        return len(self.segment_ids)

    def make_chunk_packer(self, shape: ChunkShape, index: int = 0) -> "TilePacker":
        """Return the packer for chunk `index`. An eager chunk is not padded to `shape`."""
        tiles = slice(index * shape.tile_count, (index + 1) * shape.tile_count)
        segment_ids = self.segment_ids[tiles]
        if (
            padding := (not len(segment_ids))
            if shape.is_eager
            else shape.tile_count - len(segment_ids)
        ):
            padding_id = 0 if shape.is_eager else shape.tile_count
            segment_ids = np.append(segment_ids, np.full(int(padding), padding_id, np.int32))
        return TilePacker(
            self.order, self.starts[tiles], self.row_counts[tiles], self.height, segment_ids
        )

    def make_packer(self, capacity: int | None = None) -> "TilePacker":
        """Return the packer for all tiles, padded to `capacity` tiles."""
        return self.make_chunk_packer(
            ChunkShape(len(self) if capacity is None else capacity, self.height)
        )


class TilePacker:
    """Copies rows to and from the tiles of one chunk.

    A partial tile is padded with its last row, and the tiles beyond `len(starts)` are zero.
    """

    def __init__(
        self,
        order: Int[np.ndarray, " n"] | None,
        starts: Int[np.ndarray, " used"],
        row_counts: Int[np.ndarray, " used"],
        height: int,
        segment_ids: Int[np.ndarray, " t"] | None = None,
    ) -> None:
        self.order, self.starts, self.row_counts = order, starts, row_counts
        self.segment_ids, self.used_count = segment_ids, len(starts)
        self.shape = len(starts if segment_ids is None else segment_ids), height
        self.is_full = row_counts.min(initial=height) == height

    @cached_property
    def positions(self) -> Int[np.ndarray, "used r"]:
        last_offsets = np.maximum(self.row_counts[:, None] - 1, 0)
        offsets = np.arange(self.shape[1])
        positions = np.minimum(offsets, last_offsets)
        positions += self.starts[:, None]
        return positions

    @property
    def valid_mask(self) -> Bool[np.ndarray, "used r"]:
        return np.arange(self.shape[1]) < self.row_counts[:, None]

    @property
    def _is_contiguous(self) -> bool:
        """Whether the tiles are adjacent, and all but the last are full."""
        is_full = (self.row_counts[:-1] == self.shape[1]).all()
        return bool(self.used_count and is_full and (np.diff(self.starts) == self.shape[1]).all())

    def _get_rows(self, positions: RowIndex) -> RowIndex:
        return (
            positions if self.order is None else self.order[positions].astype(np.intp, copy=False)
        )

    @cached_property
    def rows(self) -> RowIndex:
        """The input row in each position of the used tiles, as a slice if possible."""
        if self.is_full and self._is_contiguous:
            return self._get_rows(slice(self.starts[0], self.starts[-1] + self.shape[1]))
        return self._get_rows(self.positions.ravel())

    def pack(self, array: np.ndarray, dtype: Any = None) -> np.ndarray:
        """Gather `array` of shape `(n, ...)` into tiles of shape `(t, r, ...)`."""
        tiles = allocate_aligned((*self.shape, *array.shape[1:]), dtype or array.dtype)
        tiles[self.used_count :] = 0
        used = tiles[: self.used_count].reshape(-1, *array.shape[1:])
        if (
            isinstance(self.rows, slice)
            or tiles.dtype != array.dtype
            or not array.flags.c_contiguous
        ):
            used[...] = array[self.rows]
        else:
            array.take(self.rows, 0, used, "clip")
        return tiles

    def pack_columns(
        self, write: Callable[[RowIndex, np.ndarray], None], column_count: int, dtype: Any
    ) -> Float[np.ndarray, "columns t r"]:
        """Return column-major tiles, filled in place by `write(rows, out)`."""
        tiles = allocate_aligned((column_count, *self.shape), dtype)
        tiles[:, self.used_count :] = 0
        if self.used_count:
            write(self.rows, tiles.reshape(column_count, -1)[:, : self.used_count * self.shape[1]])
        return tiles

    def pack_weights(self, weights: np.ndarray | None, dtype: Any) -> Float[np.ndarray, "t r"]:
        """Return the tiled `weights` (ones if None), with zero for all padding."""
        tiles = allocate_aligned(self.shape, dtype)
        tiles[: self.used_count] = True if self.is_full else self.valid_mask
        tiles[self.used_count :] = 0
        if weights is not None:
            tiles[: self.used_count] *= weights[self.rows].reshape(-1, self.shape[1])
        return tiles

    def unpack_columns(self, tiles: Float[np.ndarray, "t columns r"], out: np.ndarray) -> None:
        """Scatter the valid rows of `tiles` into `out`, of shape `(columns, n)`."""
        valid: RowIndex = slice(self.row_counts.sum())
        if self._is_contiguous:
            rows = self._get_rows(slice(self.starts[0], self.starts[-1] + self.row_counts[-1]))
        else:
            valid = np.flatnonzero(self.valid_mask)
            rows = self._get_rows(as_slice(self.positions.take(valid)))
        for column, values in zip(out, tiles.swapaxes(0, 1), strict=True):
            column[rows] = values.ravel()[valid]
