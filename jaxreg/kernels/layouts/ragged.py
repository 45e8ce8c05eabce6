"""The layout for groups defined by an id per row, under `jit`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.covariance.sandwich import list_cluster_combinations
from jaxreg.kernels.layouts.compiled import CompiledLayout, sum_chunks
from jaxreg.kernels.least_squares.basis import ReferenceRow, ShiftedBasis
from jaxreg.kernels.least_squares.clusters import (
    ClusterMeat,
    compute_cluster_meat,
    compute_whitened_gram,
    delete_clusters,
)
from jaxreg.kernels.reductions import accumulate
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.shards import UNSHARDED, Shards
from jaxreg.kernels.tiles import AbsorbedEffects, Tile
from jaxreg.runtime import tuning
from jaxreg.runtime.pytrees import pack_tree


class RaggedData(NamedTuple):
    X: Float[Any, "n k"]
    Y: Float[Any, "m n"]
    weights: Float[Any, " n"] | None
    absorbed: AbsorbedEffects | None = None  # per group
    leverage: Float[Any, " n"] | None = None  # on the absorbed effects


class TileIndex:
    """Maps groups of any size to tiles. Rows whose id is out of range belong to no group.

    With `single_chunk`, all tiles form a single chunk.
    """

    def __init__(
        self, ids: Int[Array, " n"], group_count: int, column_count: int, *, single_chunk: bool
    ) -> None:
        # The barrier stops XLA from constant-folding the sort of closed-over ids, which is slow.
        ids, n = lax.optimization_barrier(ids), len(ids)
        self.group_count = group_count
        self.ids = ids = jnp.where((ids >= 0) & (ids < group_count), ids, group_count).astype(
            jnp.int32
        )
        rows = jnp.arange(n, dtype=jnp.int32)
        self.order = lax.cond(
            (ids[1:] >= ids[:-1]).all(), lambda: rows, lambda: _argsort(ids, rows)
        )
        self.sizes = jnp.zeros(group_count, jnp.int32).at[ids].add(1, mode="drop")
        self.starts = jnp.cumsum(self.sizes, dtype=jnp.int32) - self.sizes
        tile_capacity, self.height, _ = self.get_chunk_shape(n, group_count, column_count)
        max_tile_count = n // self.height + min(group_count, n)
        self.tiles_per_chunk = (
            max_tile_count if single_chunk else min(tile_capacity, max_tile_count)
        )
        self.tile_counts = -(-self.sizes // self.height)
        self.tile_ends = jnp.cumsum(self.tile_counts, dtype=jnp.int32)
        self.chunk_count = (
            1
            if self.tiles_per_chunk == max_tile_count
            else -(-self.tile_ends[-1] // self.tiles_per_chunk)
        )

    @staticmethod
    def get_chunk_shape(row_count: int, group_count: int, column_count: int) -> tuning.ChunkShape:
        mean_size = -(-row_count // group_count)
        return tuning.choose_chunk_shape(mean_size, group_count, column_count, resident=True)

    def locate_chunk(self, index: Any) -> tuple[Int[Array, "t r"], Bool[Array, "t r"], Segments]:
        """Return the row indices of chunk `index`, its mask of valid rows, and its segments."""
        tile_indices = index * self.tiles_per_chunk + jnp.arange(
            self.tiles_per_chunk, dtype=jnp.int32
        )
        segments = Segments(
            jnp.searchsorted(self.tile_ends, tile_indices, side="right"), self.group_count
        )
        packed = pack_tree((self.starts, self.sizes, self.tile_ends))
        start, size, end = (array[:, None] for array in segments.gather(packed).unpack())
        tile_offsets = (tile_indices[:, None] - end - (-size // self.height)) * self.height
        offsets = tile_offsets + jnp.arange(self.height, dtype=jnp.int32)[None]
        rows = jnp.take(self.order, start + jnp.minimum(offsets, size - 1), mode="clip")
        return rows, offsets < size, segments


class RaggedLayout(TileIndex, CompiledLayout):
    """Least-squares data with a group id per row."""

    def __init__(
        self,
        data: RaggedData,
        ids: Int[Array, " n"],
        group_count: int,
        clusters: Sequence[Int[Array, " n"]] = (),
        shards: Shards = UNSHARDED,
        *,
        single_chunk: bool = False,
    ) -> None:
        self.X, self.Y, self.weights, self.absorbed, self.leverage = data
        super().__init__(ids, group_count, self.X.shape[1] + len(self.Y), single_chunk=single_chunk)
        self.clusters, self.shards, self.single_chunk = (
            lax.optimization_barrier(clusters),
            shards,
            single_chunk,
        )

    def load_chunk(self, index: Any) -> tuple[Tile, Int[Array, "t r"]]:
        """Return chunk `index` and its row indices, which are out of range for padding."""
        rows, valid_mask, segments = self.locate_chunk(index)
        weights = jnp.ones((), self.X.dtype) if self.weights is None else self.weights[rows]
        Y, weights = self.Y[:, rows].swapaxes(0, 1), jnp.where(valid_mask, weights, 0)
        leverage = None if self.leverage is None else self.leverage[rows]
        tile = Tile(self.X[rows], Y, weights, leverage, segments=segments)
        return tile, jnp.where(valid_mask, rows, len(self.X))

    def get_shift(self) -> ShiftedBasis:
        rows = jnp.take(self.order, self.starts, mode="clip")
        x, y = self.shards.take_first((self.X[rows], self.Y[:, rows].T), self.sizes > 0)
        return ShiftedBasis.from_reference(ReferenceRow(x, y, self.absorbed))

    def sum[P, T](self, per_tile: Callable[[Tile, P], T], params: P) -> T:
        local_sums = sum_chunks(lambda i: self.load_chunk(i)[0], self.chunk_count, per_tile, params)
        return self.shards.sum(local_sums)

    def _scatter[P](self, per_row: Callable[[Tile, P], Array], params: P) -> Float[Array, "n c"]:
        """Evaluate `per_row`, which returns `(t, r, c)` values, and scatter them to row order."""
        packed = pack_tree(params)

        def compute_chunk(index: Any) -> tuple[Array, Array]:
            tile, rows = self.load_chunk(index)
            return per_row(tile, tile.segments.gather(packed).unpack()), rows

        def add_chunk(index: Any, totals: Array) -> Array:
            values, rows = compute_chunk(index)
            return totals.at[rows].add(values, mode="drop")

        shape = len(self.X), jax.eval_shape(compute_chunk, 0)[0].shape[2]
        return accumulate(self.chunk_count, add_chunk, jnp.zeros(shape, self.X.dtype))

    def map_rows[P](self, per_row: Callable[[Tile, P], Array], params: P) -> Float[Array, "1 c n"]:
        return self._scatter(lambda tile, p: per_row(tile, p).mT, params).T[None]

    def expand_to_rows(self, flags: Bool[Array, "g m"]) -> Bool[Array, "1 m n"]:
        """Gather per-group `flags` to rows. Rows that belong to no group get True."""
        return jnp.take(flags, self.ids, axis=0, mode="fill", fill_value=True).T[None]

    def sum_by_cluster[P](
        self, per_row: Callable[[Tile, P], Array], params: P
    ) -> Iterator["_RaggedClusters"]:
        values = self.map_rows(per_row, params)[0].T
        for keys in list_cluster_combinations(self.clusters):
            yield _RaggedClusters(self, (self.ids, *keys), values)


class _RaggedClusters:
    """The `Clusters` of a `RaggedLayout`, padded to the number of rows."""

    def __init__(
        self, layout: RaggedLayout, keys: Sequence[Int[Array, " n"]], values: Float[Array, "n v"]
    ) -> None:
        n, self.layout = len(values), layout
        order, cell_ids = _sort_into_cells(keys)
        self.row_cells = jnp.zeros_like(cell_ids).at[order].set(cell_ids)
        self.keys = [jnp.zeros_like(key).at[cell_ids].set(key[order]) for key in keys]
        self.groups = jnp.where(jnp.arange(n) <= cell_ids[-1], self.keys[0], layout.group_count)
        has_weight = jnp.ones(n, bool) if layout.weights is None else layout.weights > 0
        sums = jax.ops.segment_sum(values[order], cell_ids, n)
        self.weights = (
            jnp.zeros(n, sums.dtype).at[self.row_cells].max(has_weight.astype(sums.dtype))
        )
        if layout.shards:
            sums, self.weights = _merge_cells_across_shards(
                layout.shards, self.keys, sums, self.weights
            )
        self.sums = sums.T

    def delete_selected(
        self, is_selected: Bool[Array, " n"], transform: Any, max_per_group: int | None
    ) -> Float[Array, "2k n"]:
        layout, (n, k) = self.layout, self.layout.X.shape
        capacity = n if max_per_group is None else min(n, max_per_group * layout.group_count)
        is_selected &= self.groups < layout.group_count
        data = RaggedData(layout.X, layout.Y, layout.weights)
        if max_per_group is not None:  # only a status depends on the result
            data, transform = lax.stop_gradient((data, transform))
        zeros = jnp.zeros((n, 2 * k), layout.X.dtype)

        def delete() -> Array:
            (cells,) = jnp.nonzero(is_selected, size=capacity, fill_value=n)
            ids = jnp.where(is_selected, jnp.cumsum(is_selected) - 1, -1)[self.row_cells]
            transforms = Segments(jnp.take(self.groups, cells, mode="clip")).gather(transform)
            rows = RaggedLayout(data, ids, capacity, single_chunk=layout.single_chunk)
            grams = rows.sum(compute_whitened_gram, transforms)
            if layout.shards:
                keys = Segments(cells).gather(self.keys)
                flat = grams.reshape(capacity, -1)
                flat, _ = _merge_cells_across_shards(layout.shards, keys, flat, flat[:, 0])
                grams = flat.reshape(grams.shape)
            return zeros.at[cells].set(delete_clusters(grams, transforms.directions), mode="drop")

        return lax.cond(layout.shards.sum(is_selected.sum()) > 0, delete, lambda: zeros).T

    def sum_by_group(self, values: Float[Array, "3k n"]) -> ClusterMeat:
        layout = self.layout
        data = RaggedData(values.T, jnp.zeros_like(layout.Y), self.weights)
        rows = RaggedLayout(
            data,
            self.groups,
            layout.group_count,
            (),
            layout.shards,
            single_chunk=layout.single_chunk,
        )
        return rows.sum(compute_cluster_meat, jnp.zeros(layout.group_count, values.dtype))


def _sort_into_cells(keys: Sequence[Int[Array, " n"]]) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
    """Return the order that sorts `keys`, and each sorted row's cell (key combination) id."""
    *sorted_keys, order = lax.sort((*keys, jnp.arange(len(keys[0]))), num_keys=len(keys))
    is_new_cell = jnp.stack([key[1:] != key[:-1] for key in sorted_keys]).any(0)
    return order, jnp.cumsum(jnp.concatenate([jnp.zeros(1, bool), is_new_cell]))


def _merge_cells_across_shards(
    shards: Shards,
    keys: Sequence[Array],
    sums: Float[Array, "n k"],
    cell_weights: Float[Array, " n"],
) -> tuple[Array, Array]:
    """Sum each cell across devices, and count it only on the first device that has its rows.

    One device broadcasts at a time, so no device holds more than twice its local cells.
    """
    n = len(sums)

    def add_remote_cells(sender: Array, totals: Float[Array, "n k+1"]) -> Array:
        local_values = jnp.column_stack([sums, cell_weights])
        remote_keys, remote_values = shards.broadcast_from((keys, local_values), sender[None])
        order, cell_ids = _sort_into_cells(
            [jnp.concatenate(pair) for pair in zip(keys, remote_keys, strict=True)]
        )
        cell_ids = jnp.zeros_like(cell_ids).at[order].set(cell_ids)
        remote_values = remote_values.at[:, -1].multiply(sender < shards.index)
        return totals + jax.ops.segment_sum(remote_values, cell_ids[n:], 2 * n)[cell_ids[:n]]

    totals = lax.fori_loop(
        0, shards.count, add_remote_cells, jnp.zeros((n, sums.shape[1] + 1), sums.dtype)
    )
    return totals[:, :-1], jnp.where(totals[:, -1] > 0, 0, cell_weights)


def _argsort(ids: Int[Array, " n"], rows: Int[Array, " n"]) -> Int[Array, " n"]:
    if jnp.result_type(int) != jnp.int64:
        return lax.sort_key_val(ids, rows)[1]
    # XLA sorts one integer array several times faster than a key-value pair.
    return lax.sort(ids.astype(jnp.int64) << 32 | rows, is_stable=False).astype(jnp.int32)
