"""One-way fixed effects on partitioned data: one pass computes the mean of each level."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.data.frames import Frame
from jaxreg.data.groups import Groups
from jaxreg.data.sample import Sample
from jaxreg.data.selection import DroppedRows
from jaxreg.kernels.grouping import Codes, combine_codes, group_rows
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.kernels.least_squares.merging import merge_moments, sum_about_reference
from jaxreg.partitioned.base import PartitionedData, make_data_changed_error
from jaxreg.partitioned.keys import KeyedTable
from jaxreg.partitioned.reader import PartitionReader


class LevelStatistics(NamedTuple):
    dropped: DroppedRows
    groups: Groups | None
    levels: KeyedTable  # `ReferencedMoments` of each column's regression on a constant
    cells: list[Groups]  # per cluster variable, at most two (level, cluster) pairs per level


def limit_cells_per_level(cells: Groups, names: Sequence[Hashable]) -> Groups:
    """Keep two cells per level of the keys `names`, which suffices to test nesting in clusters."""
    codes = (Codes(cells.codes[name], np.arange(len(cells.levels[name]))) for name in names)
    level_codes = np.pad(combine_codes(*codes).codes, (2, 0), constant_values=-1)  # sorted
    return cells.select(level_codes[2:] != level_codes[:-2])


def find_cluster_cells(sample: Sample, labels: Any, names: Sequence[Hashable]) -> list[Groups]:
    cells = (
        Groups.from_used_labels({name: labels[name] for name in (*names, cluster)}, sample.keep)[0]
        for cluster in sample.clusters
    )
    return [limit_cells_per_level(table, names) for table in cells]


def collect_level_statistics(
    partitions: PartitionedData, reader: PartitionReader
) -> LevelStatistics:
    roles, (columns,) = reader.spec.roles, reader.spec.formula.effects
    names, keys = list(dict.fromkeys([*roles.by, *columns])), reader.keys

    def map_partition(frame: Frame) -> LevelStatistics:
        selection = reader.select_rows(frame)
        sample, labels = reader.make_sample(selection), selection.variables.labels
        (effect,), (codes,) = sample.effects, sample.rows.levels

        def write_rows(rows: RowIndex, out: np.ndarray) -> None:
            out[0] = 1
            sample.write(rows, out[1:])

        source = RowSource(write_rows, 1, len(sample.design.names) + 1, sample.weights)
        grouping = group_rows(len(codes), codes, len(effect.levels), sample.keep)
        levels = KeyedTable(effect.levels, sum_about_reference(source, grouping, totals=False))
        cells = find_cluster_cells(sample, labels, names)
        return LevelStatistics(sample.dropped, sample.groups, levels, cells)

    def merge(results: Sequence[LevelStatistics]) -> LevelStatistics:
        dropped, groups, levels, cells = zip(*results, strict=True)
        return LevelStatistics(
            reduce(add, dropped),
            keys.union(groups)[0],
            keys.merge_tables(levels, merge_moments),
            [
                limit_cells_per_level(keys.union(cluster)[0], names)
                for cluster in zip(*cells, strict=True)
            ],
        )

    return partitions.map_reduce(map_partition, merge)


@dataclass(frozen=True, eq=False)
class LevelMeans:
    """Per-level means of the regressors and outcome, as a reference row plus a small offset."""

    levels: Groups
    reference_rows: Float[np.ndarray, "levels p"]
    offsets: Float[np.ndarray, "levels p"]
    weights: Float[np.ndarray, " levels"]
    is_singleton: np.ndarray  # whether the level has a single row

    @staticmethod
    def from_sums(levels: Any) -> "LevelMeans":
        reference, sums = levels.values
        offsets = sums.ez[..., 0] / sums.total_weight[:, None]
        return LevelMeans(levels.keys, reference.y, offsets, sums.total_weight, sums.row_count == 1)

    def demean_source(self, sample: Sample, source: RowSource, *, leverage: bool) -> RowSource:
        """Return `source` with each row's level means subtracted."""
        (effect,), (codes,) = sample.effects, sample.rows.levels
        level_indices = self.levels.find_groups(effect.levels)
        if (level_indices < 0).any():
            raise make_data_changed_error()
        means = [
            np.ascontiguousarray(component[level_indices].T)
            for component in (self.reference_rows, self.offsets)
        ]

        def write_rows(rows: RowIndex, out: np.ndarray) -> None:
            source.write(rows, out)
            row_codes = codes[rows].astype(np.intp)
            for table in means:
                for column, values in zip(out, table, strict=True):
                    column -= values.take(row_codes)

        if not leverage:
            return replace(source, write=write_rows)
        # A singleton has zero residual and regressors, so it cannot affect a slope's variance.
        inverse_weights = np.append(
            np.where(self.is_singleton, 0, 1 / self.weights)[level_indices], 0
        ).take(codes)
        return replace(source, write=write_rows, leverage=inverse_weights * sample.row_weights)
