"""Many outcome columns on one design, and their long form, in which each is a group."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from jaxreg.data.frames import Frame
from jaxreg.data.groups import Groups
from jaxreg.data.model_spec import ColumnRoles, read_sample
from jaxreg.data.sample import RowValues, Sample
from jaxreg.data.selection import DroppedRows
from jaxreg.formula.expression import Name, walk
from jaxreg.formula.parse import Factor, Formula
from jaxreg.runtime.pytrees import select_items

OUTCOME_KEY = "outcome"
MAX_STACKED_ROWS = 10**8
_OUTCOME = Name("\0outcome")
_ROW_FIELDS = ("rows", "keep", "weights", "times")


def parse_shared_formula(text: Any, frame: Frame, roles: ColumnRoles, names: Any) -> Formula:
    """Validate `names`, the argument `outcomes`, and parse a formula without a left side."""
    if isinstance(names, str) or not all(isinstance(name, str | int) for name in names):
        raise TypeError('outcomes= takes a list of column names, as in ["y1", "y2"].')
    if not len(names):
        raise ValueError("outcomes= is empty.")
    if len(set(names)) < len(names):
        raise ValueError(f"outcomes= names {Counter(names).most_common(1)[0][0]!r} twice.")
    if not (isinstance(text, str) and text.lstrip().startswith("~")):
        raise ValueError(
            f'With outcomes=, the formula has no left side, as in "~ x"; got {text!r}.'
        )
    if OUTCOME_KEY in roles.by:
        raise ValueError(
            f"by={OUTCOME_KEY!r} clashes with the key of outcomes=; rename the column."
        )
    parsed = roles.parse(f"_ {text}", frame, names)
    used = {
        leaf.name
        for term in parsed.terms
        for f in term
        for leaf in walk(f.node)
        if isinstance(leaf, Name)
    }
    if both := used.intersection(names):
        raise ValueError(f"Column {both.pop()!r} is both in outcomes= and in the formula.")
    return replace(parsed, text=text, outcome=Factor(OUTCOME_KEY, _OUTCOME))


@dataclass(frozen=True, eq=False)
class OutcomeTable:
    """A sample whose outcome is a placeholder, and the values that take its place."""

    base: Sample
    names: Sequence[Any]
    values: Float[np.ndarray, "m n"]
    is_finite: Bool[np.ndarray, "m n"] | None  # None if all are

    @staticmethod
    def from_frame(
        parsed: Formula, frame: Frame, roles: ColumnRoles, functions: Any, names: list[Any]
    ) -> "OutcomeTable":
        values = frame.read_matrix(names)
        is_finite = None if np.isfinite(np.einsum("mn->", values)) else np.isfinite(values)
        is_used = np.ones(values.shape[1], bool) if is_finite is None else is_finite.any(0)
        frame = frame.with_column(_OUTCOME.name, np.where(is_used, 0, np.nan))
        return OutcomeTable(read_sample(parsed, frame, roles, functions), names, values, is_finite)

    def select(self, index: Any) -> "OutcomeTable":
        names = [self.names[i] for i in index]
        return OutcomeTable(
            self.base, names, *select_items((self.values, self.is_finite), np.array(index))
        )

    def find_patterns(self) -> Int[np.ndarray, " m"]:
        """Number the distinct sets of rows that the outcomes have."""
        if self.is_finite is None:
            return np.zeros(len(self.names), np.intp)
        packed, codes = np.packbits(self.is_finite & self.base.keep, 1), dict[bytes, int]()
        return np.array([codes.setdefault(row.tobytes(), len(codes)) for row in packed])

    def stack_keys(self, keys: Groups | None) -> Groups:
        """Return each outcome's name with each of `keys`."""
        has_one_type = len(set(map(type, self.names))) == 1
        names = pa.chunked_array([self.names if has_one_type else list(map(str, self.names))])
        m, count = len(self.names), len(keys) if keys else 1
        levels: Any = {
            OUTCOME_KEY: pd.Series(names.to_pandas()) if self.base.backend == "pandas" else names
        }
        codes: Any = {OUTCOME_KEY: np.arange(m).repeat(count)}
        if keys:
            levels |= keys.levels
            codes |= {name: np.tile(array, m) for name, array in keys.codes.items()}
        return Groups(levels, codes)

    def stack_rows(self, rows: RowValues) -> RowValues:
        """Repeat `rows` for each outcome, with groups and levels of its own."""
        base, m, n = self.base, len(self.names), len(rows.valid)
        if m * n > MAX_STACKED_ROWS:
            raise ValueError(
                f"This repeats {n:,} rows for each of {m:,} outcomes; the limit is "
                f"{MAX_STACKED_ROWS:,} in all. Pass fewer outcomes= at a time."
            )

        def stack_codes(codes: np.ndarray, count: int) -> np.ndarray:
            return np.where(codes < 0, -1, codes + count * np.arange(m)[:, None]).ravel()

        group = np.zeros(n, np.intp) if rows.group is None else rows.group
        sizes = (len(effect.levels) for effect in base.effects)
        return replace(
            rows.select(np.tile(np.arange(n), m)),
            group=stack_codes(group, base.group_count),
            levels=tuple(map(stack_codes, rows.levels, sizes)),
        )

    @cached_property
    def dropped(self) -> DroppedRows:
        """The rows of the long form that are not fitted."""
        base, m = self.base.dropped, len(self.names)
        missing: Any = False if self.is_finite is None else ~self.is_finite & self.base.keep
        count, infinite_count = (
            np.count_nonzero(missing),
            np.count_nonzero(np.isinf(self.values[missing])),
        )
        return DroppedRows(
            int(m * base.missing + count - infinite_count),
            m * base.zero_weight,
            int(m * base.not_finite + infinite_count),
            base.not_finite_terms + (OUTCOME_KEY,) * bool(infinite_count),
            int(m * base.kept - count),
        )

    def stack(self) -> Sample:
        """Return the long form."""
        base, rows = self.base, self.stack_rows(self.base.rows)

        def repeat(array: Any) -> Any:
            return None if array is None else np.tile(array, len(self.names))

        sample = replace(
            base,
            groups=self.stack_keys(base.groups),
            effects=tuple(replace(e, levels=self.stack_keys(e.levels)) for e in base.effects),
            rows=replace(rows, values={**rows.values, _OUTCOME: self.values.ravel()}),
            keep=repeat(base.keep),
            weights=repeat(base.weights),
            times=repeat(base.times),
            clusters={name: repeat(codes) for name, codes in base.clusters.items()},
        )
        return replace(
            sample.drop_rows(~np.isfinite(self.values).ravel(), base.dropped), dropped=self.dropped
        )


class LazySample(Sample):
    """The long form of a table without groups, effects or clusters, stacked on first use."""

    @staticmethod
    def from_table(table: OutcomeTable) -> Sample:
        sample, names = object.__new__(LazySample), (field.name for field in fields(Sample))
        vars(sample).update({n: getattr(table.base, n) for n in names if n not in _ROW_FIELDS})
        vars(sample).update(table=table, groups=table.stack_keys(None), dropped=table.dropped)
        return sample

    def __getattr__(self, name: str) -> Any:
        if name not in _ROW_FIELDS:
            raise AttributeError(name)
        stacked = self.table.stack()
        vars(self).update({field: getattr(stacked, field) for field in _ROW_FIELDS})
        return vars(self)[name]
