"""The distance-decay curve, and the table of sources that it may sum over."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float

from jaxreg.data import text_checks
from jaxreg.data.conversion import as_numpy
from jaxreg.data.frames import Frame
from jaxreg.data.groups import Groups
from jaxreg.data.variables import Variables
from jaxreg.formula.curve import Curve
from jaxreg.formula.design import Design, Values
from jaxreg.formula.expression import Name
from jaxreg.formula.parse import Factor
from jaxreg.kernels.grouping import group_rows

# The column that `Sources.extend_frame` adds: each row's index into `Sources.keys`, or NaN.
SOURCE_INDEX = Factor("sources", Name("(sources)"))
MAX_SOURCE_VALUES = 5 * 10**8


@dataclass(frozen=True, eq=False)
class Sources:
    """The sources of each key in the data, one row per key, padded with sources of size zero."""

    keys: Groups
    distance: Float[np.ndarray, "keys max_sources"]
    size: Float[np.ndarray, "keys max_sources"]
    is_complete: Bool[np.ndarray, " keys"]  # whether none of its sources has a missing value
    sourceless_count: int  # keys that have no source
    missing_key_count: int  # pairs whose key is missing
    unmatched_warning: str | None  # about pairs whose key no row of the data has

    @staticmethod
    def from_table(
        frame: Frame, table: Any, on: Sequence[Hashable], distance: str, size: str
    ) -> "Sources":
        labels = Variables(frame, [], on).labels
        keys, _ = Groups.from_labels(labels)
        try:
            pairs = Variables(Frame(table), [Name(distance), Name(size)], on)
        except ValueError as error:
            raise ValueError(f"In sources=: {error}") from None
        for name in on:
            texts = [key_labels[name].get_text() for key_labels in (labels, pairs.labels)]
            if all(text is not None for text in texts):
                text_checks.check_distinct(name, pa.concat_arrays(texts).unique())
        key_index = keys.locate_rows(pairs.labels)
        order, _, counts = group_rows(pairs.n, key_index, len(keys), key_index >= 0)
        if len(frame) * int(counts.max()) > MAX_SOURCE_VALUES:
            raise ValueError(
                f"One key has {counts.max():,} sources, and each of the {len(frame):,} rows would "
                "be padded to that count. Drop the most distant sources, or merge neighboring ones."
            )
        valid_mask = np.arange(max(counts.max(), 1)) < counts[:, None]
        rows = np.arange(pairs.n) if order is None else order
        distances, sizes = np.zeros((2, *valid_mask.shape))
        distances[valid_mask], sizes[valid_mask] = (
            pairs.values[Name(name)][rows] for name in (distance, size)
        )
        check_distances(distance, distances)
        is_known, is_in_range = (
            ~np.isnan(distances) & np.isfinite(sizes),
            valid_mask & (np.inf > distances),
        )
        # Pad with the median distance, because the distances set the scale of the decay rate.
        distances = np.where(
            is_in_range, distances, np.median(distances[is_in_range]) if is_in_range.any() else 0
        )
        has_missing_key = np.any(
            [key_labels.encoding.codes < 0 for key_labels in pairs.labels.values()], axis=0
        )
        diagnostic_counts = int(np.sum(counts == 0)), int(has_missing_key.sum())
        warning = None
        if len(unmatched := np.flatnonzero((key_index < 0) & ~has_missing_key)):
            example = {
                name: as_numpy(key_labels.native).tolist()[key_labels.encoding.codes[unmatched[0]]]
                for name, key_labels in pairs.labels.items()
            }
            warning = (
                f"{len(unmatched):,} row(s) of sources= match no row of the data and are ignored, "
                f"such as {example}."
            )
        return Sources(
            keys,
            distances,
            np.where(is_known & is_in_range, sizes, 0),
            is_known.all(1),
            *diagnostic_counts,
            warning,
        )

    def extend_frame(self, frame: Frame) -> tuple[Frame, list[str]]:
        """Return `frame` with the `SOURCE_INDEX` column, and a description of unseen keys."""
        variables = Variables(frame, [], self.keys.names)
        key_index = self.keys.locate_rows(variables.labels)
        unseen_count = np.count_nonzero((key_index < 0) & ~variables.missing)
        column = np.where((key_index >= 0) & self.is_complete[key_index], key_index, np.nan)
        unseen_descriptions = [
            f"{unseen_count:,} with a new key, which needs predict(newdata, sources=...)"
        ] * bool(unseen_count)
        return frame.with_column(SOURCE_INDEX.node.name, column), unseen_descriptions  # type: ignore[union-attr]


def check_distances(name: str, values: np.ndarray) -> None:
    if (values < 0).any():
        raise ValueError(f"Column {name!r} has negative distances; use NaN where one is unknown.")


@dataclass(frozen=True, eq=False)
class Decay(Curve):
    """The design's terms, plus `delta * sum(exp(-lam * distance) * size)`."""

    sources: Sources | None

    def compute_inputs(self, design: Design, values: Values, xp: Any = np) -> list[Any]:
        inputs = super().compute_inputs(design, values, xp)
        if self.sources is not None:
            key_index = xp.nan_to_num(inputs[0]).astype(int)
            inputs = [
                xp.take(array, key_index, axis=0)
                for array in (self.sources.distance, self.sources.size)
            ]
        return [
            *(column for block in design.compute_blocks(values, xp) for column in block),
            *inputs,
        ]

    def compute_mean(self, theta: Sequence[Any], row: Sequence[Any]) -> Any:
        (*slopes, delta, lam), (*terms, distance, size) = theta, row
        exposure = jnp.exp(-lam * distance) * size
        spillover = delta * (exposure.sum() if self.sources else exposure)
        return sum((slope * term for slope, term in zip(slopes, terms, strict=True)), spillover)

    def extend_frame(self, frame: Any) -> tuple[Any, list[str]]:
        return self.sources.extend_frame(frame) if self.sources else (frame, [])
