"""Sets of fixed effects: the levels that the kept rows use, within each group."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxreg.data.columns import Labels
from jaxreg.data.groups import Groups
from jaxreg.data.variables import Mask


@dataclass(frozen=True, eq=False)
class Effect:
    """One set of fixed effects, such as `firm` or `state^year`."""

    name: str
    levels: Groups  # keyed by the `by` columns, then the effect's columns
    slope: str | None = None  # the column that multiplies the effects, as in `state[year]`
    parent: int | None = None  # for a slope, the index of the set with the same levels

    @staticmethod
    def from_labels(
        columns: Sequence[str],
        by: Sequence[Hashable],
        labels: Mapping[Hashable, Labels],
        keep: Mask,
    ) -> tuple["Effect", Int[np.ndarray, " n"]]:
        """Return the effect and each row's level code, or -1 if no kept row has that level."""
        levels, codes = Groups.from_used_labels(
            {name: labels[name] for name in (*by, *columns)}, keep
        )
        return Effect("^".join(columns), levels), codes
