"""Grouped fits on Dask: shuffle by group, fit each partition, and concatenate the results."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from jaxreg.data.frames import Frame
from jaxreg.data.sample import RowlessSample, Sample
from jaxreg.data.selection import DroppedRows
from jaxreg.partitioned.keys import KeyMerger
from jaxreg.partitioned.reader import PartitionReader
from jaxreg.results.predictor import GroupOrder


class _PartitionFits(NamedTuple):
    dropped: DroppedRows
    fits: list[Any]  # e.g. one per quantile; empty if the partition has no groups


def fit_shuffled(
    partitions: Any, reader: PartitionReader, fit: Callable[[Sample], list[Any]]
) -> list[Any]:
    def map_partition(frame: Frame) -> _PartitionFits:
        sample = reader.make_sample(reader.select_rows(frame))
        fits = fit(sample) if sample.group_count else []
        dropped = fits[0].sample.dropped if fits else sample.dropped  # a fit may drop more
        return _PartitionFits(dropped, list(map(_drop_rows, fits)))

    def merge(results: Sequence[_PartitionFits]) -> _PartitionFits:
        dropped = reduce(add, (result.dropped for result in results))
        fits = zip(*(result.fits for result in results if result.fits), strict=True)
        return _PartitionFits(
            dropped, [_join_fits(pieces, reader.keys, dropped) for pieces in fits]
        )

    dropped, fits = partitions.shuffle_by(reader.spec.roles.by).map_reduce(map_partition, merge)
    dropped.require_rows()
    return fits


def _drop_rows(fit: Any) -> Any:
    """Evaluate the lazy estimates and drop per-row data, so that `fit` is cheap to serialize."""
    estimates = fit.estimates
    for field in fields(estimates):
        if callable(compute_value := getattr(estimates, field.name)):
            estimates = replace(estimates, **{field.name: partial(np.copy, compute_value())})
    return replace(
        fit,
        sample=RowlessSample.from_sample(fit.sample),
        estimates=estimates,
        predictor=fit.predictor.drop_rows(),
    )


def _join_fits(fits: Sequence[Any], keys: KeyMerger, dropped: DroppedRows) -> Any:
    first_fit, samples = fits[0], [fit.sample for fit in fits]
    groups, group_indices = keys.union([sample.groups for sample in samples])
    if len(groups) < len(group_indices):
        raise ValueError(
            "Dask sent a group's rows to several partitions, as it does when a `by` column's "
            "type differs between them. Cast the column to one type."
        )
    effects, level_orders = [], []
    for partition_effects in zip(*(sample.effects for sample in samples), strict=True):
        levels, level_indices = keys.union([effect.levels for effect in partition_effects])
        effects.append(replace(partition_effects[0], levels=levels))
        level_orders.append(level_indices.argsort())
    warnings = dict(item for sample in samples for item in sample.key_warnings.items())
    sample = RowlessSample.from_sample(
        first_fit.sample,
        groups=groups,
        effects=tuple(effects),
        dropped=dropped,
        key_warnings=warnings | keys.warnings,
    )
    order = GroupOrder(sample, group_indices.argsort(), level_orders)
    names = (field.name for field in fields(first_fit.estimates))
    return replace(
        first_fit,
        sample=sample,
        estimates=replace(
            first_fit.estimates, **order.join_fields([fit.estimates for fit in fits], *names)
        ),
        predictor=first_fit.predictor.concatenate([fit.predictor for fit in fits], order),
        notes=tuple(dict.fromkeys(note for fit in fits for note in fit.notes)),
    )
