"""Least squares on partitioned data, from moments that are merged across partitions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from jaxreg.data.effects import Effect
from jaxreg.data.problem import LinearProblem, check_size
from jaxreg.data.sample import RowlessSample, Sample
from jaxreg.kernels.covariance.spec import LEVERAGE_POWER
from jaxreg.kernels.fixed_effects.within import Absorption, WithinTransform
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.least_squares.host import solve_in_stages
from jaxreg.kernels.least_squares.merging import sum_by_index
from jaxreg.kernels.least_squares.solver import solve_normal_equations
from jaxreg.kernels.options import SolveOptions
from jaxreg.partitioned.base import PartitionedData, make_data_changed_error
from jaxreg.partitioned.effects import LevelMeans, LevelStatistics, collect_level_statistics
from jaxreg.partitioned.keys import KeyedTable
from jaxreg.partitioned.layout import PartitionedLayout, run_first_pass
from jaxreg.partitioned.multiway import MultiwayEffects, absorb_partitions, collect_links
from jaxreg.partitioned.reader import PartitionReader


@dataclass(frozen=True, eq=False)
class PartitionedProblem(LinearProblem):
    """A problem whose `source` has no rows; each partition's source gets the same `transforms`."""

    partitions: PartitionedData
    reader: PartitionReader
    means: LevelMeans | MultiwayEffects | None
    initial_moments: KeyedTable | None  # moments from the group-discovery pass, if still valid
    transforms: tuple[Callable[[RowSource], RowSource], ...] = ()

    @staticmethod
    def from_partitions(
        partitions: PartitionedData, reader: PartitionReader, backend: str
    ) -> "PartitionedProblem":
        formula, roles, design = reader.spec.formula, reader.spec.roles, reader.design
        statistics, initial_moments, within, effects = None, None, None, []
        means: Any = None
        if formula.effects[1:]:
            links = collect_links(partitions, reader)
            dropped, groups = links.dropped, links.groups.keys
            dropped.require_rows()
            means, within = absorb_partitions(partitions, reader, links)
            effects = list(map(Effect, map("^".join, formula.effects), means.levels))
        elif formula.effects:
            statistics = collect_level_statistics(partitions, reader)
            dropped, groups, means = (
                statistics.dropped,
                statistics.groups,
                LevelMeans.from_sums(statistics.levels),
            )
            effects = [Effect("^".join(formula.effects[0]), means.levels)]
        else:
            dropped, initial_moments = run_first_pass(partitions, reader, LinearProblem.make_source)
            groups = initial_moments.keys
        dropped.require_rows()
        sample: Any = RowlessSample(
            formula.text, formula.outcome, design, (), groups, tuple(effects), roles.weights,
            dict.fromkeys(roles.clusters), dropped, backend, reader.keys.warnings,
        )  # fmt: skip
        check_size(sample)
        within = _make_within_transform(sample, statistics, means) if statistics else within
        source = RowSource(
            _reject_row_access, len(design.names), absorbed=within.absorbed if within else None
        )
        grouping: Any = None  # each partition groups its own rows
        return PartitionedProblem(
            sample, source, grouping, within, partitions, reader, means, initial_moments
        )

    def transform_source(self, transform: Callable[[RowSource], RowSource]) -> "PartitionedProblem":
        transforms = (*self.transforms, transform)
        return replace(
            self, source=transform(self.source), transforms=transforms, initial_moments=None
        )

    def _fit_groups(self, options: SolveOptions, output: None) -> Any:
        make_source = partial(
            _make_partition_source, self.means, self.transforms, options.vcov in LEVERAGE_POWER
        )
        table = self.initial_moments
        if table is None:
            dropped, table = run_first_pass(self.partitions, self.reader, make_source)
            if dropped.kept != self.sample.dropped.kept:
                raise make_data_changed_error()
        layout = PartitionedLayout.from_first_pass(
            self.partitions, self.reader, make_source, table, self.source.absorbed
        )

        def run_stage(stage: Any, groups: np.ndarray) -> Iterator[Any]:
            yield (
                groups,
                stage(
                    layout if stage is solve_normal_equations else layout.select_groups(groups),
                    options,
                ),
            )

        return solve_in_stages(run_stage, self.sample.group_count, self.source.term_count, options)


def _reject_row_access(rows: Any, out: Any) -> None:
    raise NotImplementedError


def _make_partition_source(
    means: LevelMeans | MultiwayEffects | None, transforms: Any, leverage: bool, sample: Sample
) -> RowSource:
    source = LinearProblem.make_source(sample)
    source = means.demean_source(sample, source, leverage=leverage) if means else source
    return replace(
        reduce(lambda source, transform: transform(source), transforms, source), absorbed=None
    )


def _make_within_transform(
    sample: Sample, statistics: LevelStatistics, means: LevelMeans
) -> WithinTransform:
    """Derive the within transform's statistics from the level sums, without another pass."""
    sums, group_indices, group_count = (
        statistics.levels.values.sums,
        sample.get_group_indices(means.levels),
        sample.group_count,
    )
    weights, level_means = means.weights[:, None], means.reference_rows + means.offsets
    total_weights = sum_by_index(weights, group_indices, group_count)
    grand_means = sum_by_index(weights * level_means, group_indices, group_count) / total_weights
    effects = (means.reference_rows - grand_means[group_indices]) + means.offsets
    centered_squares = sum_by_index(
        sums.ee - weights * means.offsets**2 + weights * effects**2, group_indices, group_count
    )
    rank = np.bincount(group_indices, minlength=group_count)
    # As in memory, a fixed effect nested in the clusters counts only as an intercept.
    is_nested = [
        np.bincount(sample.get_group_indices(cells), minlength=group_count) == rank
        for cells in statistics.cells
    ]
    return WithinTransform(
        columns=np.empty((level_means.shape[1], 0)),
        absorption=Absorption(grand_means, [np.ascontiguousarray(effects.T)], is_rank_exact=True),
        raw_squares=centered_squares + np.nan_to_num(grand_means) ** 2 * total_weights,
        iterated_squares=np.zeros_like(centered_squares),
        converged=np.ones(group_count, bool),
        rank=rank,
        unnested_rank=np.where(np.any(is_nested, axis=0), np.minimum(rank, 1), rank),
        is_nested=bool(is_nested and np.all(is_nested)),
        tss=centered_squares[:, -1],
        leverage=None,
    )
