"""Fitting of a design to all partitions: transform state and categorical levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxreg.data.columns import Column
from jaxreg.data.conversion import as_numpy, take
from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ModelSpec
from jaxreg.data.sample import Sample
from jaxreg.data.selection import DroppedRows, RowSelection, find_unfitted_transforms, fit_transform
from jaxreg.formula.categories import Categories
from jaxreg.formula.design import Design
from jaxreg.formula.expression import Call, Name
from jaxreg.formula.functions import BoundCalls, annotate_errors
from jaxreg.formula.parse import Factor
from jaxreg.formula.transforms import ColumnSummary
from jaxreg.partitioned.base import PartitionedData, make_data_changed_error
from jaxreg.partitioned.keys import KeyMerger
from jaxreg.partitioned.summaries import compute_exact_quantiles, merge_summaries, summarize_column


@dataclass(frozen=True, eq=False)
class PartitionReader:
    """Builds the sample of any partition with the design fitted to the full data."""

    spec: ModelSpec
    design: Design
    keys: KeyMerger

    def select_rows(self, frame: Frame) -> RowSelection:
        return self.spec.select_rows(frame, self.design.bound_calls)

    def make_sample(self, selection: RowSelection) -> Sample:
        sample = self.spec.make_sample(selection, self.design)
        if (sample.keep & ~sample.rows.valid).any():  # a level that `fit_design` did not see
            raise make_data_changed_error()
        return sample


class _DesignStatistics(NamedTuple):
    dropped: DroppedRows
    summaries: list[ColumnSummary]  # one per transform fitted in this pass
    levels: list[Any]  # per categorical factor, a series of the levels in the kept rows


def fit_design(partitions: PartitionedData, spec: ModelSpec, keys: KeyMerger) -> PartitionReader:
    """Fit the design in one pass per transform nesting level; levels usually share the last."""
    bound, levels = dict(spec.functions), None
    while (pending := find_unfitted_transforms(spec.expressions, bound)) or (
        spec.codings and levels is None
    ):
        ready_calls = [
            call
            for call, factor in pending.items()
            if not find_unfitted_transforms({factor: call.args[0]}, bound)
        ]
        is_last_pass = len(ready_calls) == len(pending) and all(
            _keeps_rows(*item) for item in pending.items()
        )
        statistics = partitions.map_reduce(
            partial(_collect_statistics, spec, bound, ready_calls, is_last_pass),
            partial(_merge_statistics, spec, keys),
        )
        statistics.dropped.require_rows()
        levels = statistics.levels if is_last_pass else None
        for call, summary in zip(ready_calls, statistics.summaries, strict=True):
            read_values = partial(_read_argument, spec, dict(bound), call)
            summary = summary._replace(
                quantiles=partial(compute_exact_quantiles, partitions, read_values)
            )
            bound[call] = fit_transform(pending[call], call, summary)

    categories = {}
    for factor, native in zip(spec.codings, levels or (), strict=True):
        if isinstance(factor.node, Name):
            Column(factor.node.name, native, declared_order=False).check_regressor()
        with annotate_errors(factor):
            categories[factor] = Categories.from_labels(spec.codings[factor], as_numpy(native))
    return PartitionReader(spec, spec.make_design(categories, bound), keys)


def _keeps_rows(call: Call, factor: Factor) -> bool:
    """Return whether the transform is guaranteed to keep every row it was fitted on."""
    return call == factor.node and not (
        call.function == "bs" and (call.args[6:] or _has_bound_option(call))
    )


def _has_bound_option(call: Call) -> bool:
    return any(option.endswith("_bound") for option, _ in call.options)


def _read_argument(spec: ModelSpec, bound: BoundCalls, call: Call, frame: Frame) -> np.ndarray:
    return spec.select_rows(frame, spec.functions).get_transform_argument(call, bound)


def _collect_statistics(
    spec: ModelSpec, bound: BoundCalls, ready_calls: list[Call], is_last_pass: bool, frame: Frame
) -> _DesignStatistics:
    # As in memory, every transform is fitted on the rows kept before any transform is fitted.
    selection = spec.select_rows(frame, spec.functions if ready_calls else bound)
    summaries = [
        summarize_column(selection.get_transform_argument(call, bound), call)
        for call in ready_calls
    ]
    levels, variables = [], selection.variables
    for coding in spec.codings.values() if is_last_pass else ():
        codes, labels = variables.get_labels(coding, bound)
        is_column = isinstance(coding.variable, Name)
        native = variables.labels[coding.variable.name].native if is_column else pd.Series(labels)  # type: ignore[union-attr]
        levels.append(take(native, np.flatnonzero(codes.find_used(selection.keep))))
    return _DesignStatistics(selection.count_dropped(), summaries, levels)


def _merge_statistics(
    spec: ModelSpec, keys: KeyMerger, results: Sequence[_DesignStatistics]
) -> _DesignStatistics:
    dropped, summaries, levels = zip(*results, strict=True)
    names = (getattr(coding.variable, "name", None) for coding in spec.codings.values())
    merged = [labels.native for labels in map(keys.merge_labels, names, zip(*levels, strict=True))]
    return _DesignStatistics(
        reduce(add, dropped), list(map(merge_summaries, zip(*summaries, strict=True))), merged
    )
