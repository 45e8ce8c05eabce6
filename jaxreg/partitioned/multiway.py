"""Several sets of fixed effects on partitioned data, from their levels and links.

A link is a distinct combination of levels, with its total weight. The links define the normal
equations of the effects, and passes over the rows supply right sides and check the residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxreg.data.frames import Frame
from jaxreg.data.groups import Groups
from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.data.selection import DroppedRows
from jaxreg.kernels.fixed_effects.projector import (
    CG_TOLERANCE,
    MAX_REFINEMENT_ROUNDS,
    ORTHOGONALITY_TOLERANCE,
    FixedEffectsProjector,
)
from jaxreg.kernels.fixed_effects.structure import EffectLevels, FixedEffectsStructure
from jaxreg.kernels.fixed_effects.within import Absorption, WithinTransform, compute_ranks
from jaxreg.kernels.grouping import make_indicator, sum_by
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.partitioned.base import PartitionedData, make_data_changed_error
from jaxreg.partitioned.effects import find_cluster_cells, limit_cells_per_level
from jaxreg.partitioned.keys import KeyedTable
from jaxreg.partitioned.reader import PartitionReader

# Residuals are recomputed from the total effects, which leaves this relative rounding error.
_ROUNDING = 1e-14


class Links(NamedTuple):
    dropped: DroppedRows
    groups: KeyedTable  # with the weighted sums of the columns
    weights: KeyedTable  # by link
    cells: list[list[Groups]]  # per set, as in `LevelStatistics`


def _list_key_names(reader: PartitionReader) -> list[list[Any]]:
    return [
        list(dict.fromkeys([*reader.spec.roles.by, *columns]))
        for columns in reader.spec.formula.effects
    ]


def _read_columns(sample: Sample, source: RowSource) -> Float[np.ndarray, "kept p"]:
    columns = np.empty((source.term_count + 1, len(sample.keep)))
    source.write(slice(0, len(sample.keep)), columns)
    return columns.T[sample.kept_rows]


def collect_links(partitions: PartitionedData, reader: PartitionReader) -> Links:
    keys, key_names = reader.keys, _list_key_names(reader)

    def map_partition(frame: Frame) -> Links:
        selection = reader.select_rows(frame)
        sample, labels = reader.make_sample(selection), selection.variables.labels
        kept, weights = sample.kept_rows, sample.kept_weights * np.ones(sample.dropped.kept)
        links, codes = Groups.from_used_labels(
            {n: labels[n] for names in key_names for n in names}, sample.keep
        )
        weighted = _read_columns(sample, LinearProblem.make_source(sample)) * weights[:, None]
        sums = make_indicator(sample.row_groups[kept], sample.group_count) @ weighted
        return Links(
            sample.dropped,
            KeyedTable(sample.groups, sums),
            KeyedTable(links, np.bincount(codes[kept], weights, len(links)).astype(np.float64)),
            [find_cluster_cells(sample, labels, names) for names in key_names],
        )

    def merge(results: Sequence[Links]) -> Links:
        dropped, groups, weights, cells = zip(*results, strict=True)
        merged_cells = [
            [
                limit_cells_per_level(keys.union(parts)[0], names)
                for parts in zip(*sets, strict=True)
            ]
            for names, sets in zip(key_names, zip(*cells, strict=True), strict=True)
        ]
        return Links(
            reduce(add, dropped),
            keys.merge_tables(groups),
            keys.merge_tables(weights),
            merged_cells,
        )

    return partitions.map_reduce(map_partition, merge)


@dataclass(frozen=True, eq=False)
class MultiwayEffects:
    """The means and effects to subtract from each column."""

    groups: Groups | None
    levels: list[Groups]
    means: Float[np.ndarray, "g p"]
    effects: list[Float[np.ndarray, "levels p"]]

    def locate_rows(self, sample: Sample) -> list[np.ndarray]:
        """Return each row's group and then its level in each set, among those of all the data."""
        is_grouped = self.groups is not None and sample.groups is not None
        tables = [self.groups.find_groups(sample.groups) if is_grouped else np.zeros(1, int)]  # type: ignore[union-attr, arg-type]
        tables += [
            levels.find_groups(e.levels)
            for levels, e in zip(self.levels, sample.effects, strict=True)
        ]
        if any((table < 0).any() for table in tables):
            raise make_data_changed_error()
        codes = sample.row_groups, *sample.rows.levels
        return [
            np.append(table, 0)[row_codes] for table, row_codes in zip(tables, codes, strict=True)
        ]

    def demean_source(
        self, sample: Sample, source: RowSource, *, leverage: bool = False
    ) -> RowSource:
        indices = self.locate_rows(sample)

        def write_rows(rows: RowIndex, out: np.ndarray) -> None:
            source.write(rows, out)
            for table, codes in zip((self.means, *self.effects), indices, strict=True):
                out -= table.take(codes[rows], 0).T

        return replace(source, write=write_rows)


def _sum_residuals(
    reader: PartitionReader, current: MultiwayEffects, frame: Frame
) -> list[np.ndarray]:
    """Return the residuals' weighted squares by group, and then their sums by level."""
    sample = reader.make_sample(reader.select_rows(frame))
    residuals = _read_columns(
        sample, current.demean_source(sample, LinearProblem.make_source(sample))
    )
    weighted = residuals * np.reshape(sample.kept_weights, (-1, 1))
    values = weighted * residuals, *[weighted] * len(current.effects)
    parts = zip(current.locate_rows(sample), (current.means, *current.effects), values, strict=True)
    return [
        make_indicator(codes[sample.kept_rows], len(table)) @ value for codes, table, value in parts
    ]


def absorb_partitions(
    partitions: PartitionedData, reader: PartitionReader, links: Links
) -> tuple[MultiwayEffects, WithinTransform]:
    """Solve for the effects by iterative refinement, with one pass per round."""
    (groups, sums), (keys, weights) = links.groups, links.weights
    assert keys is not None
    group_count = len(sums)

    def find_groups(table: Groups) -> np.ndarray:
        return np.zeros(len(table), np.intp) if groups is None else groups.find_groups(table)

    pairs = [keys.project(names) for names in _list_key_names(reader)]
    sets = [EffectLevels(codes, find_groups(levels)) for levels, codes in pairs]
    projector = FixedEffectsProjector(FixedEffectsStructure(sets, group_count), weights)
    total_weight = sum_by(sets[0].group, projector.totals[0], group_count)[:, None]
    effects = [np.zeros((levels.size, sums.shape[1])) for levels in sets]
    current = MultiwayEffects(groups, [levels for levels, _ in pairs], sums / total_weight, effects)

    centered_squares: Any = None
    for round_index in range(MAX_REFINEMENT_ROUNDS + 1):
        squares, *level_sums = partitions.map_reduce(
            partial(_sum_residuals, reader, current),
            lambda results: jax.tree.map(lambda *arrays: reduce(add, arrays), *results),
        )
        centered_squares = squares if centered_squares is None else centered_squares
        tolerance = ORTHOGONALITY_TOLERANCE**2 * squares + _ROUNDING**2 * centered_squares
        is_active = projector.sum_explained_squares(level_sums) > tolerance
        if round_index == MAX_REFINEMENT_ROUNDS or not is_active.any():
            break
        steps = projector.solve_effects(
            level_sums, np.where(is_active, CG_TOLERANCE**2 * squares, np.inf)
        )
        current = replace(current, effects=list(map(add, current.effects, steps)))

    is_nested = [
        [
            np.bincount(find_groups(table), minlength=group_count)
            == np.bincount(levels.group, minlength=group_count)
            for levels, table in zip(sets, tables, strict=True)
        ]
        for tables in zip(*links.cells, strict=True)
    ]
    rank, unnested_rank, is_rank_exact, is_all_nested = compute_ranks(projector, [], is_nested)
    effects = [np.ascontiguousarray(table.T) for table in current.effects]
    return current, WithinTransform(
        columns=np.empty((sums.shape[1], 0)),
        absorption=Absorption(current.means, effects, is_rank_exact, projector.draw_null_effects()),
        raw_squares=centered_squares + np.nan_to_num(current.means) ** 2 * total_weight,
        iterated_squares=squares + (_ROUNDING / ORTHOGONALITY_TOLERANCE) ** 2 * centered_squares,
        converged=~is_active.any(1),
        rank=rank,
        unnested_rank=unnested_rank,
        is_nested=is_all_nested,
        tss=centered_squares[:, -1],
        leverage=None,
    )
