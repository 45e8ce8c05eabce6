"""Sums by cluster for the layouts whose rows are on the host."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.covariance.sandwich import list_cluster_combinations
from jaxreg.kernels.grouping import Codes, Grouping, factorize, group_rows
from jaxreg.kernels.layouts.blocked import BlockedGroups
from jaxreg.kernels.layouts.chunked import ChunkedLayout, RowSource
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.kernels.least_squares.clusters import (
    ClusterMeat,
    compute_cluster_meat,
    compute_whitened_gram,
    delete_clusters,
)
from jaxreg.kernels.least_squares.meat import WhiteningTransform
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.chunking import (
    map_matrices,
    pad_items,
)
from jaxreg.runtime.pytrees import select_items

_MAX_GRAM_VALUES = 1 << 25  # of the clusters whose Gram matrices are in memory together


class ClusteredChunks(ChunkedLayout):
    """A `ChunkedLayout` that is also a `ClusteredLayout`."""

    def sum_by_cluster[P](
        self, per_row: Callable[[Tile, P], Array], params: P
    ) -> Iterator["HostClusters"]:
        order, starts, sizes = self.grouping
        segment_ids = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
        offsets = starts - (sizes.cumsum() - sizes)  # from block-local index to position
        rows = np.arange(len(segment_ids)) + offsets[segment_ids]
        rows = rows if order is None else order[rows]
        clusterings = [
            factorize(segment_ids).split_by(keys)
            for keys in list_cluster_combinations([keys[rows] for keys in self.source.clusters])
        ]
        totals = list[np.ndarray]()
        for index, chunk in enumerate(self.map_columns(per_row, params)):
            totals = totals or [
                np.zeros((len(chunk), cells.distinct_count), chunk.dtype) for cells in clusterings
            ]
            packer: Any = self.make_packer(index)
            local_indices = (
                packer.positions - offsets[packer.segment_ids[: packer.used_count], None]
            )
            for cells, sums in zip(clusterings, totals, strict=True):
                cell_ids = cells.codes[local_indices.ravel()].astype(np.intp)
                for total, column in zip(sums, chunk[:, : len(local_indices)], strict=True):
                    np.add.at(total, cell_ids, column.ravel())

        def sum_grams(cells: Codes, is_selected: np.ndarray, transform: Any) -> np.ndarray:
            return sum_cluster_grams(self.source, rows, cells.codes, is_selected, transform)

        for cells, sums in zip(clusterings, totals, strict=True):
            groups = segment_ids[cells.representative_rows]
            yield HostClusters(sums, groups, self.padded_count, partial(sum_grams, cells))


@dataclass(frozen=True, eq=False)
class HostClusters:
    """The `Clusters` of a host layout."""

    sums: Float[np.ndarray, "values c"]
    groups: Int[np.ndarray, " c"]
    group_count: int
    # Maps a mask of the clusters, and the selected ones' transforms, to their whitened Grams.
    sum_grams: Callable[[np.ndarray, WhiteningTransform], np.ndarray]

    def delete_selected(
        self, is_selected: np.ndarray, transform: WhiteningTransform, max_per_group: int | None
    ) -> Float[np.ndarray, "2k c"]:
        k, transform = transform.whitening.shape[1], jax.tree.map(np.asarray, transform)
        deletions, selected = (
            np.zeros((2 * k, len(self.groups)), self.sums.dtype),
            np.flatnonzero(is_selected),
        )
        batch_size = max(1, _MAX_GRAM_VALUES // k**2)
        for start in range(0, len(selected), batch_size):
            batch = selected[start : start + batch_size]
            is_in_batch = np.zeros(len(is_selected), bool)
            is_in_batch[batch] = True
            transforms = select_items(transform, self.groups[batch])
            arrays = self.sum_grams(is_in_batch, transforms), transforms.directions
            deletions[:, batch] = map_matrices(
                delete_clusters, partial(select_items, arrays), len(batch), k
            ).T
        return deletions

    def sum_by_group(self, values: Float[np.ndarray, "3k c"]) -> ClusterMeat:
        def write(rows: RowIndex, out: np.ndarray) -> None:
            out[:-1], out[-1] = values[:, rows], 0

        used_count = int(self.groups.max(initial=0)) + 1
        source = RowSource(write, len(values), dtype=values.dtype)
        blocks = BlockedGroups(source, group_rows(len(self.groups), self.groups, used_count, None))
        meat = blocks.sum(compute_cluster_meat, np.zeros(used_count))
        return pad_items(meat, self.group_count, fill=0)


def sum_cluster_grams(
    source: RowSource,
    rows: Int[np.ndarray, " n"],
    clusters: Int[np.ndarray, " n"],
    is_selected: Bool[np.ndarray, " c"],
    transforms: WhiteningTransform,
) -> Float[np.ndarray, "selected k k+1"]:
    """Sum `compute_whitened_gram` by selected cluster, given the cluster of each of `rows`."""
    order, starts, sizes = group_rows(len(rows), clusters, len(is_selected), is_selected[clusters])
    grouping = Grouping(
        rows if order is None else rows[order], starts[is_selected], sizes[is_selected]
    )
    blocks = BlockedGroups(replace(source, absorbed=None), grouping)
    return np.asarray(blocks.sum(compute_whitened_gram, transforms))
