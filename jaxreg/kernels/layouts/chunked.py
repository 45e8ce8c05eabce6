"""The layout for host-resident rows, which are sent to the kernels in fixed-shape chunks.

The fixed shape bounds memory use and avoids recompilation for new data. Python loops over chunks,
never over groups.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.layouts.packer import RowIndex, TilePacker, Tiling
from jaxreg.kernels.least_squares.basis import OrthogonalBasis, ReferenceRow, ShiftedBasis
from jaxreg.kernels.least_squares.solver import MAX_ROUNDS
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.tiles import AbsorbedEffects, ColumnMajor, Tile
from jaxreg.runtime import devices, tuning
from jaxreg.runtime.chunking import pad_items
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.fast_math import jit_with_fast_math
from jaxreg.runtime.namespace import (
    clip,
    has_jax_arrays,
    jit_portable,
    select_backend,
)
from jaxreg.runtime.pytrees import pack_tree
from jaxreg.runtime.threads import map_in_threads, raise_if_cancelled
from jaxreg.runtime.tuning import ChunkShape


@dataclass(frozen=True)
class RowSource:
    """A source of rows. `write(rows, out)` stores their regressors, then outcomes, in `out`."""

    write: Callable[[RowIndex, Float[np.ndarray, "k+m rows"]], None]
    term_count: int
    outcome_count: int = 1
    weights: Float[np.ndarray, " n"] | None = None  # positive in the rows that are used
    clusters: Sequence[Int[np.ndarray, " n"]] = ()
    dtype: Any = np.float64
    absorbed: AbsorbedEffects | None = None
    leverage: Float[np.ndarray, " n"] | None = None  # on the absorbed effects
    output: Float[np.ndarray, "values n"] | None = None  # receives the `row_function` values


def pack_tile(
    packer: TilePacker, source: RowSource, segments: Segments, *, omit_unit_weights: bool = False
) -> Tile:
    """Pack one chunk of the rows of `source` into a `Tile`."""
    values = packer.pack_columns(
        source.write, source.term_count + source.outcome_count, source.dtype
    )
    has_unit_weights = (
        source.weights is None and packer.is_full and packer.used_count == packer.shape[0]
    )
    return Tile(
        ColumnMajor(values[: source.term_count]),
        ColumnMajor(values[source.term_count :]),
        None
        if omit_unit_weights and has_unit_weights
        else packer.pack_weights(source.weights, source.dtype),
        None if source.leverage is None else packer.pack(source.leverage, source.dtype),
        segments=segments,
    )


def make_segments(packer: TilePacker, shape: ChunkShape, group_count: int) -> Segments:
    """Return the segments of a chunk, from a block of `group_count` groups."""
    if not shape.is_eager:
        return Segments(packer.segment_ids, shape.tile_count)
    ids: Any = packer.segment_ids
    is_tile_per_group = len(ids) == group_count and (group_count == 1 or np.diff(ids).all())
    return Segments(None if is_tile_per_group else ids, group_count)


@partial(jit_portable, static_argnums=0)
def _evaluate_tiles[P, T](function: Callable[[Tile, P], T], chunk: Tile, params: P) -> T:
    return chunk.view_rows().evaluate(function, _apply_packed(chunk.segments.gather, params))


@partial(jit_portable, static_argnums=0)
def _evaluate_columns[P](
    function: Callable[[Tile, P], Array], chunk: Tile, params: P
) -> Float[Array, "values t r"]:
    return _evaluate_tiles(function, chunk, params).swapaxes(0, 1)


def _sum_by_group[P, T](function: Callable[[Tile, P], T], chunk: Tile, params: P) -> T:
    return _apply_packed(chunk.segments.sum, _evaluate_tiles(function, chunk, params))


def _apply_packed[T](function: Callable[[Any], Any], tree: T) -> T:
    """Apply a gather or a segment sum to `tree`. XLA is faster with one matrix per dtype."""
    return function(pack_tree(tree)).unpack() if has_jax_arrays(tree) else function(tree)


@jit_portable
def _add_trees[T](a: T, b: T) -> T:
    return jax.tree.map(operator.add, a, b)


_make_device_shift = jit(ShiftedBasis.from_reference)
_sum_by_group_strictly = jit(_sum_by_group, static_argnums=0)
_sum_by_group_fast_math = jit_with_fast_math(_sum_by_group, static_argnums=(0,))


def _has_orthogonal_basis(params: Any) -> bool:
    """Return whether `params` contains an `OrthogonalBasis`, which rules out fast-math."""

    def is_orthogonal_basis(node: Any) -> bool:
        return isinstance(node, OrthogonalBasis)

    return any(map(is_orthogonal_basis, jax.tree.leaves(params, is_orthogonal_basis)))


class HostLayout:
    """Base class of the layouts whose passes over the rows are Python loops."""

    def iterate[P, T](self, step: Callable[[P], tuple[P, T, Array]], state: P) -> tuple[P, T]:
        state, result, done = step(state)
        for _ in range(MAX_ROUNDS - 1):
            if np.asarray(done).all():
                break
            state, result, done = step(state)
        return state, result


class ChunkedLayout(HostLayout):
    """A block of at most `shape.tile_count` groups.

    Unless `shape.is_eager`, per-group arrays are padded to that length, and stay on the device.
    """

    def __init__(self, source: RowSource, grouping: Grouping, shape: ChunkShape) -> None:
        self.source, self.grouping, self.shape = source, grouping, shape
        self.tiling = Tiling(grouping, shape.height)
        self.padded_count = max(len(grouping.sizes), 1) if shape.is_eager else shape.tile_count
        self.chunk_indices = range(max(1, -(-len(self.tiling) // shape.tile_count)))
        # Only a single large group exceeds the cache; its other chunks are re-read on each pass.
        self.cached_chunks = [
            self._read_chunk(index) for index in self.chunk_indices[: tuning.MAX_CACHED_CHUNKS]
        ]
        # One asynchronous transfer serves all passes, and overlaps other threads' kernels.
        is_on_host = shape.is_eager or not devices.is_accelerated()
        self._device_chunks = (
            self.cached_chunks if is_on_host else jax.device_put(self.cached_chunks)
        )

    def make_packer(self, index: int) -> TilePacker:
        return self.tiling.make_chunk_packer(self.shape, index)

    def _read_chunk(self, index: int) -> Tile:
        raise_if_cancelled()
        packer = self.make_packer(index)
        segments = make_segments(packer, self.shape, self.padded_count)
        return pack_tile(packer, self.source, segments, omit_unit_weights=self.shape.is_eager)

    def _map_chunks[T](self, kernel: Callable[..., T], function: Any, params: Any) -> Iterator[T]:
        """Yield `kernel(function, chunk, params)` for each chunk."""
        if not has_jax_arrays(params):
            params = select_backend(params, is_eager=self.shape.is_eager)

        def run_chunk(index: int) -> T:
            if index < len(self.cached_chunks):
                return kernel(function, self._device_chunks[index], params)
            # Waiting bounds the memory of the chunks that are queued on the device.
            return jax.block_until_ready(kernel(function, self._read_chunk(index), params))

        is_cheap = len(self.cached_chunks) == len(self.chunk_indices)
        return map_in_threads(run_chunk, self.chunk_indices, is_cheap=is_cheap)

    def get_shift(self) -> ShiftedBasis:
        """Shift by the median of each group's first 3 rows, so an outlier costs no precision."""
        k, tile_count = self.source.term_count, self.shape.tile_count
        chunk_indices, tiles = np.divmod(self.tiling.first_tiles, tile_count)
        chunk_indices[self.grouping.sizes == 0] = -1
        first_rows = np.zeros(
            (k + self.source.outcome_count, self.padded_count, 3), self.source.dtype
        )
        rows = slice(3) if self.shape.height >= 3 else slice(1)
        for index, chunk in enumerate(self.cached_chunks):
            (groups,) = np.nonzero(chunk_indices == index)
            first_rows[:k, groups] = chunk.X.values[:, tiles[groups], rows]
            first_rows[k:, groups] = chunk.Y.values[:, tiles[groups], rows]
        a, b, c = first_rows.T
        median = clip(c, np.minimum(a, b), np.maximum(a, b))
        absorbed = pad_items(self.source.absorbed, self.padded_count)
        reference = ReferenceRow(median[:, :k].copy(), median[:, k:].copy(), absorbed)
        return (ShiftedBasis.from_reference if self.shape.is_eager else _make_device_shift)(
            reference
        )

    def sum[P, T](self, per_tile: Callable[[Tile, P], T], params: P) -> T:
        if self.shape.is_eager:
            kernel: Any = _sum_by_group
        else:
            kernel = (
                _sum_by_group_strictly if _has_orthogonal_basis(params) else _sum_by_group_fast_math
            )
        return reduce(_add_trees, self._map_chunks(kernel, per_tile, params))

    def map_rows[P](self, per_row: Callable[[Tile, P], Array], params: P) -> None:
        assert self.source.output is not None
        for index, chunk in enumerate(self._map_chunks(_evaluate_tiles, per_row, params)):
            self.make_packer(index).unpack_columns(np.asarray(chunk), self.source.output)

    def map_columns[P](
        self, per_row: Callable[[Tile, P], Array], params: P
    ) -> Iterator[Float[np.ndarray, "values t r"]]:
        """Yield the values of `per_row` for each chunk."""
        return map(np.asarray, self._map_chunks(_evaluate_columns, per_row, params))
