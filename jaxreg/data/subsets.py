"""The part of a sample that belongs to some of its groups."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxreg.data.columns import Labels
from jaxreg.data.frames import Frame
from jaxreg.data.groups import Groups
from jaxreg.data.sample import Sample
from jaxreg.data.selection import DroppedRows


class Subset(NamedTuple):
    """A sample, and the indices that its groups, levels and rows have in the whole."""

    sample: Sample
    groups: Int[np.ndarray, " g"]
    levels: list[Int[np.ndarray, " levels"]]
    rows: Int[np.ndarray, " n"] | None


def find_key(groups: Groups, key: Any) -> tuple[list[Hashable], Int[np.ndarray, " g"]]:
    """Return the leading key columns for which `key` has values, and the groups that match."""
    values = key if isinstance(key, tuple) else (key,)
    names = groups.names[: len(values)]
    if not 0 < len(values) <= len(groups.names) or not all(np.ndim(v) == 0 for v in values):
        raise KeyError(f"A key has one value for each of {groups.names}; got {key!r}.")
    frame = Frame({name: [value] for name, value in zip(names, values, strict=True)})
    keys, codes = groups.project(names)
    (index,) = keys.locate_rows({name: Labels.from_column(frame[name]) for name in names})
    if index < 0:
        raise KeyError(
            f"No group has the key {key!r}; they start {groups.get_keys()[:3].tolist()}."
        )
    return names, np.flatnonzero(codes == index)


def drop_key_columns(keys: Groups, names: list[Hashable]) -> Groups | None:
    kept = [name for name in keys.names if name not in names]
    return (
        Groups({n: keys.levels[n] for n in kept}, {n: keys.codes[n] for n in kept})
        if kept
        else None
    )


def select_groups(sample: Sample, names: list[Hashable], indices: np.ndarray) -> Subset:
    """Return the groups at `indices`, without the key columns `names`, on which they agree."""
    assert sample.groups is not None
    selected, effects, level_indices = sample.groups.select(indices), [], []
    for effect in sample.effects:
        level_indices.append(np.flatnonzero(selected.find_groups(effect.levels) >= 0))
        levels = effect.levels.select(level_indices[-1])
        effects.append(replace(effect, levels=drop_key_columns(levels, names) or levels))
    *by, unit = sample.derived.units or (None,)
    units = (*(name for name in by if name not in names), unit) if sample.derived.units else ()
    changes: dict[str, Any] = {
        "groups": drop_key_columns(selected, names),
        "effects": tuple(effects),
        "derived": replace(sample.derived, units=units),
        "dropped": DroppedRows(0, 0, 0, (), 0),
    }
    if not sample.has_rows:
        return Subset(replace(sample, **changes), indices, level_indices, None)
    group = _renumber(indices, len(sample.groups)).take(sample.row_groups)
    index = np.flatnonzero(group >= 0)
    rows, keep = sample.rows.select(index), sample.keep[index]
    codes = tuple(
        _renumber(used, len(effect.levels)).take(old_codes)
        for used, effect, old_codes in zip(level_indices, sample.effects, rows.levels, strict=True)
    )
    weights, times = (None if a is None else a[index] for a in (sample.weights, sample.times))
    zero_count = 0 if weights is None else int((weights == 0).sum())
    changes["dropped"] = DroppedRows(
        int((~keep).sum()) - zero_count, zero_count, 0, (), int(keep.sum())
    )
    part = replace(
        sample,
        **changes,
        rows=replace(rows, group=group[index] if changes["groups"] else None, levels=codes),
        keep=keep,
        weights=weights,
        times=times,
        clusters={name: codes[index] for name, codes in sample.clusters.items()},
    )
    return Subset(part, indices, level_indices, index)


def _renumber(used: np.ndarray, count: int) -> Int[np.ndarray, " count+1"]:
    """Map the codes in `used` to their positions there, and all others, with -1, to -1."""
    mapping = np.full(count + 1, -1, np.int32)
    mapping[used] = np.arange(len(used))
    return mapping
