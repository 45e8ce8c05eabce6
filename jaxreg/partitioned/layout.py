"""The least-squares row layout for partitioned data, in which each reduction is one pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxreg.data.columns import Labels
from jaxreg.data.frames import Frame
from jaxreg.data.groups import Groups
from jaxreg.data.sample import Sample
from jaxreg.data.selection import DroppedRows
from jaxreg.kernels.covariance.sandwich import list_cluster_combinations
from jaxreg.kernels.grouping import Grouping, factorize, group_rows
from jaxreg.kernels.layouts.blocked import BlockedGroups
from jaxreg.kernels.layouts.chunked import (
    HostLayout,
    RowSource,
)
from jaxreg.kernels.layouts.host_clusters import HostClusters, sum_cluster_grams
from jaxreg.kernels.least_squares.basis import ShiftedBasis
from jaxreg.kernels.least_squares.merging import (
    ReferencedMoments,
    merge_moments,
    sum_about_reference,
    sum_by_index,
)
from jaxreg.kernels.tiles import AbsorbedEffects, Tile
from jaxreg.partitioned.base import InMemoryPartition, PartitionedData, make_data_changed_error
from jaxreg.partitioned.keys import KeyedTable, concatenate_tables, take_table_rows
from jaxreg.partitioned.reader import PartitionReader
from jaxreg.runtime import tuning
from jaxreg.runtime.pytrees import concatenate_trees, select_items


class FirstPass(NamedTuple):
    """The result of the first pass, which discovers the groups and sums their moments."""

    dropped: DroppedRows
    table: KeyedTable  # of `ReferencedMoments` sums


def run_first_pass(
    partitions: PartitionedData, reader: PartitionReader, make_source: Callable[[Sample], RowSource]
) -> FirstPass:
    def map_partition(frame: Frame) -> FirstPass:
        sample = reader.make_sample(reader.select_rows(frame))
        grouping = group_rows(len(sample.keep), sample.rows.group, sample.group_count, sample.keep)
        sums = sum_about_reference(make_source(sample), grouping, totals=True)
        return FirstPass(sample.dropped, KeyedTable(sample.groups, sums))

    def merge(results: Sequence[FirstPass]) -> FirstPass:
        table = reader.keys.merge_tables([result.table for result in results], merge_moments)
        return FirstPass(reduce(add, (result.dropped for result in results)), table)

    return partitions.map_reduce(map_partition, merge)


class _LoadedPartition(NamedTuple):
    sample: Sample
    labels: dict[Any, Labels]
    source: RowSource
    grouping: Grouping  # of the selected groups only
    group_indices: Int[np.ndarray, " g"]  # their indices among all selected groups
    is_selected: np.ndarray  # per group of the partition, plus a final False for missing keys


@dataclass(frozen=True, eq=False)
class _Loader:
    """The state that is serialized to a worker to load a partition."""

    reader: PartitionReader
    make_source: Callable[[Sample], RowSource]
    groups: Groups | None

    def __call__(self, frame: Frame) -> _LoadedPartition:
        selection = self.reader.select_rows(frame)
        sample = self.reader.make_sample(selection)
        group_indices = np.zeros(1, np.intp)
        if self.groups is not None and sample.groups is not None:
            group_indices = self.groups.find_groups(sample.groups)
        order, starts, sizes = group_rows(
            len(sample.keep), sample.rows.group, len(group_indices), sample.keep
        )
        is_selected = group_indices >= 0
        grouping = Grouping(order, starts[is_selected], sizes[is_selected])
        labels = selection.variables.labels
        return _LoadedPartition(
            sample,
            labels,
            self.make_source(sample),
            grouping,
            group_indices[is_selected],
            np.append(is_selected, False),
        )


@dataclass(frozen=True, eq=False)
class PartitionedLayout(HostLayout):
    """Rows in partitions. Merged sums are NumPy arrays, so the per-group algebra is eager."""

    partitions: PartitionedData
    load: _Loader
    initial_moments: ReferencedMoments
    initial_basis: ShiftedBasis

    @staticmethod
    def from_first_pass(
        partitions: PartitionedData,
        reader: PartitionReader,
        make_source: Callable[[Sample], RowSource],
        table: KeyedTable,
        absorbed: AbsorbedEffects | None,
    ) -> "PartitionedLayout":
        reference = table.values.reference
        initial_basis = ShiftedBasis.from_reference(reference._replace(absorbed=absorbed))
        return PartitionedLayout(
            partitions, _Loader(reader, make_source, table.keys), table.values, initial_basis
        )

    def select_groups(self, group_indices: Int[np.ndarray, " selected"]) -> "PartitionedLayout":
        """Restrict to `group_indices`, loading their rows into memory if they fit a partition."""
        groups = None if self.load.groups is None else self.load.groups.select(group_indices)
        initial_moments, partitions = (
            select_items(self.initial_moments, group_indices),
            self.partitions,
        )
        initial_basis = ShiftedBasis.from_reference(
            select_items(self.initial_basis.reference, group_indices)
        )
        if initial_moments.sums.row_count.sum() <= tuning.get_partition_row_count(
            self.initial_basis.reference.x.shape[1] + 2
        ):
            partitions = InMemoryPartition(
                partitions.map_reduce(
                    partial(_take_group_rows, self.load.reader, groups), concatenate_tables
                )
            )
        return PartitionedLayout(
            partitions, replace(self.load, groups=groups), initial_moments, initial_basis
        )

    def get_shift(self) -> ShiftedBasis:
        return self.initial_basis

    def _run_pass[T](
        self, map_partition: Callable[[_LoadedPartition], T], merge: Callable[[Sequence[T]], T]
    ) -> T:
        """Run one pass, and raise if its row count differs from that of the first pass."""
        load = self.load

        def map_and_count(frame: Frame) -> tuple[int, T]:
            partition = load(frame)
            return int(partition.grouping.sizes.sum()), map_partition(partition)

        def merge_counted(results: Sequence[tuple[int, T]]) -> tuple[int, T]:
            return sum(row_count for row_count, _ in results), merge(
                [value for _, value in results]
            )

        row_count, result = self.partitions.map_reduce(map_and_count, merge_counted)
        if row_count != self.initial_moments.sums.row_count.sum():
            raise make_data_changed_error()
        return result

    def sum[P, T](self, per_tile: Callable[[Tile, P], T], params: P) -> T:
        if params is self.initial_basis:
            return cast(T, self.initial_moments.sums)
        host_params = jax.tree.map(np.asarray, params)

        def map_partition(partition: _LoadedPartition) -> Any:
            return partition.group_indices, BlockedGroups(partition.source, partition.grouping).sum(
                per_tile, select_items(host_params, partition.group_indices)
            )

        group_indices, sums = self._run_pass(map_partition, _merge_group_sums)
        return sum_by_index(sums, group_indices, len(self.initial_basis.reference.x))

    def sum_by_cluster[P](
        self, per_row: Callable[[Tile, P], Array], params: P
    ) -> Iterator[HostClusters]:
        host_params, keys = jax.tree.map(np.asarray, params), self.load.reader.keys
        roles, (group_count, k) = self.load.reader.spec.roles, self.initial_basis.reference.x.shape

        def map_partition(partition: _LoadedPartition) -> list[KeyedTable]:
            scores = np.empty((2 * k + 1, len(partition.sample.keep)))
            source = replace(partition.source, output=scores)
            BlockedGroups(source, partition.grouping).map_rows(
                per_row, select_items(host_params, partition.group_indices)
            )
            is_selected = partition.sample.keep & partition.is_selected[partition.sample.row_groups]
            tables = []
            for clusters in list_cluster_combinations(roles.clusters):
                cells, codes = Groups.from_used_labels(
                    {name: partition.labels[name] for name in (*roles.by, *clusters)}, is_selected
                )
                sums = [
                    np.bincount(codes[is_selected], score[is_selected], len(cells))
                    for score in scores
                ]
                tables.append(KeyedTable(cells, np.stack(sums, axis=1)))
            return tables

        def merge(results: Sequence[list[KeyedTable]]) -> list[KeyedTable]:
            return list(map(keys.merge_tables, zip(*results, strict=True)))

        for cells, sums in self._run_pass(map_partition, merge):
            groups = self.load.groups
            cell_groups = (
                groups.find_groups(cells) if groups and cells else np.zeros(len(sums), int)
            )
            yield HostClusters(sums.T, cell_groups, group_count, partial(self._sum_grams, cells))

    def _sum_grams(self, cells: Any, is_selected: np.ndarray, transforms: Any) -> np.ndarray:
        """Run a pass for `HostClusters.sum_grams`; `cells` holds the keys of the clusters."""
        selected_cells = cells.select(is_selected)

        def map_partition(partition: _LoadedPartition) -> Any:
            clusters = selected_cells.locate_rows(partition.labels)
            rows = np.flatnonzero(partition.sample.keep & (clusters >= 0))
            is_present = np.bincount(clusters[rows], minlength=len(selected_cells)) > 0
            grams = sum_cluster_grams(
                partition.source,
                rows,
                clusters[rows],
                is_present,
                select_items(transforms, is_present),
            )
            return np.flatnonzero(is_present), grams

        indices, grams = self._run_pass(map_partition, _merge_group_sums)
        return sum_by_index(grams, indices, len(selected_cells))


def _merge_group_sums(results: Sequence[Any]) -> Any:
    group_indices, sums = concatenate_trees(results)
    distinct = factorize(group_indices)
    return group_indices[distinct.representative_rows], sum_by_index(
        sums, distinct.codes, distinct.distinct_count
    )


def _take_group_rows(reader: PartitionReader, groups: Groups | None, frame: Frame) -> Any:
    selection = reader.select_rows(frame)
    is_selected = selection.keep
    if groups is not None:
        is_selected &= groups.locate_rows(selection.variables.labels) >= 0
    return take_table_rows(frame.data, np.flatnonzero(is_selected))
