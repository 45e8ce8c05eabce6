"""Distinct combinations of key columns, sorted and in the input's native types."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxreg.data.columns import Labels
from jaxreg.data.conversion import as_numpy, take
from jaxreg.data.variables import Mask
from jaxreg.formula.categories import find_indices
from jaxreg.kernels.grouping import Codes, combine_codes, factorize, recode


@dataclass(frozen=True, eq=False)
class Groups:
    """A table of distinct keys, used for `by=` groups, fixed-effect levels and periods."""

    levels: dict[Hashable, Any]  # per key column, a series of its distinct values
    codes: dict[Hashable, Int[np.ndarray, " g"]]  # each group's index into `levels`

    @staticmethod
    def from_labels(keys: Mapping[Hashable, Labels]) -> tuple["Groups", Int[np.ndarray, " n"]]:
        """Return the groups and each row's group index, or -1 where a key is missing."""
        combined = combine_codes(*(labels.encoding for labels in keys.values()))
        levels = {name: labels.native for name, labels in keys.items()}
        codes = {
            name: labels.encoding.codes[combined.representative_rows]
            for name, labels in keys.items()
        }
        return Groups(levels, codes), combined.codes

    @staticmethod
    def from_used_labels(
        keys: Mapping[Hashable, Labels], keep: Mask
    ) -> tuple["Groups", Int[np.ndarray, " n"]]:
        """Like `from_labels`, but omit the groups that have no row in the mask `keep`."""
        groups, codes = Groups.from_labels(keys)
        encoding = Codes(codes, np.arange(len(groups)))
        if (is_used := encoding.find_used(keep)).all():
            return groups, codes
        return groups.select(is_used), recode(encoding, np.where(is_used, is_used.cumsum() - 1, -1))

    @property
    def names(self) -> list[Hashable]:
        return list(self.levels)

    def __len__(self) -> int:
        return len(next(iter(self.codes.values())))

    def select(self, selection: np.ndarray) -> "Groups":
        return Groups(self.levels, {name: codes[selection] for name, codes in self.codes.items()})

    def make_key_columns(self, repeats: int = 1) -> dict[Hashable, Any]:
        """Build the key columns of a table with `repeats` rows per group."""
        return {
            name: take(self.levels[name], codes.repeat(repeats))
            for name, codes in self.codes.items()
        }

    def get_keys(self) -> np.ndarray:
        """Return one key per group: a tuple if there are several key columns."""
        arrays = [as_numpy(self.levels[name])[codes] for name, codes in self.codes.items()]
        if len(arrays) == 1:
            return arrays[0]
        columns = [list(array) if array.dtype.kind in "mM" else array.tolist() for array in arrays]
        return np.fromiter(zip(*columns, strict=True), object, len(self))

    def argsort_by_time(self) -> Int[np.ndarray, " g"]:
        """Sort period keys chronologically, ignoring the declared order of unordered categories."""
        keys = {
            name: Labels(Codes(self.codes[name], np.arange(len(levels))), levels).sort_by_time(name)
            for name, levels in self.levels.items()
        }
        return np.lexsort([labels.encoding.codes for labels in reversed(keys.values())])

    def find_groups(self, other: "Groups") -> Int[np.ndarray, " other"]:
        """Return the index of each group of `other`, or -1. Extra key columns are ignored."""
        return self.locate_rows(other.get_labels())

    def project(self, names: Sequence[Hashable]) -> tuple["Groups", Int[np.ndarray, " g"]]:
        """Return the distinct keys in the columns `names`, and each group's index into them."""
        labels = self.get_labels()
        codes, rows = factorize(combine_codes(*(labels[name].encoding for name in names)).codes)
        return Groups(
            {n: self.levels[n] for n in names}, {n: self.codes[n][rows] for n in names}
        ), codes

    def get_labels(self) -> dict[Hashable, Labels]:
        """Return the key columns, with one row per group."""
        return {
            name: Labels(Codes(self.codes[name], np.arange(len(levels))), levels)
            for name, levels in self.levels.items()
        }

    def locate_rows(self, keys: Mapping[Hashable, Labels]) -> Int[np.ndarray, " n"]:
        """Return the group index of each row of `keys`, or -1 if its key is missing or unseen."""
        columns = []
        for name, levels in self.levels.items():
            level_indices = find_indices(as_numpy(levels), as_numpy(keys[name].native))
            codes = np.concatenate([self.codes[name], recode(keys[name].encoding, level_indices)])
            columns.append(Codes(codes, np.arange(len(levels))))
        # Factorizing the known and new keys together joins them on any number of columns.
        combined = combine_codes(*columns)
        group_by_code = np.full(combined.distinct_count + 1, -1)
        group_by_code[combined.codes[: len(self)]] = np.arange(len(self))
        return group_by_code[combined.codes[len(self) :]]
