"""The cells that slopes are averaged within: a fit's groups, split by further columns."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxreg.data.columns import Labels
from jaxreg.data.conversion import as_numpy
from jaxreg.data.frames import Frame
from jaxreg.data.sample import RowValues
from jaxreg.formula.expression import Name
from jaxreg.kernels.grouping import Codes, combine_codes
from jaxreg.postestimation.marginal_effects.contrasts import Regressors
from jaxreg.results.fit import Fit


@dataclass(frozen=True, eq=False)
class Subgroups:
    fit: Fit
    codes: Int[np.ndarray, " n"]  # each row's cell, or -1
    groups: Int[np.ndarray, " cells"]
    keys: dict[Hashable, np.ndarray]

    @staticmethod
    def from_fit(fit: Fit, rows: RowValues, by: Sequence[Hashable], newdata: Any) -> "Subgroups":
        fit_groups, group_count = fit.sample.groups, fit.sample.group_count
        group = np.where(rows.valid, np.int32(0) if rows.group is None else rows.group, -1)
        by = [name for name in by if fit_groups is None or name not in fit_groups.names]
        if not by:
            return Subgroups(fit, group, np.arange(group_count), {})
        columns = {name: _encode_column(fit, rows, name, newdata) for name in by}
        cells = combine_codes(
            Codes(group, np.arange(group_count)),
            *(Codes(c, labels) for c, labels in columns.values()),
        )
        keys = {
            name: labels[codes[cells.representative_rows]]
            for name, (codes, labels) in columns.items()
        }
        return Subgroups(fit, cells.codes, group[cells.representative_rows], keys)

    def make_key_columns(self, repeats: int) -> dict[Hashable, Any]:
        """Return the key columns of the cells, with each cell repeated `repeats` times."""
        fit_groups = self.fit.sample.groups
        to_native = np.asarray if self.fit.sample.backend == "pandas" else pa.array
        keys = {name: to_native(labels.repeat(repeats)) for name, labels in self.keys.items()}
        if fit_groups is None:
            return keys
        return fit_groups.select(self.groups).make_key_columns(repeats) | keys


def _encode_column(
    fit: Fit, rows: RowValues, name: Hashable, newdata: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's code in column `name`, and the labels that the codes index."""
    sample = fit.sample
    if newdata is None and (factor := Regressors(sample).find_categorical_factor(str(name))):
        return rows.values[factor], sample.design.categories[factor].levels
    for effect, levels in zip(sample.effects, rows.levels, strict=True):
        if newdata is None and name in effect.levels.names:
            return effect.levels.codes[name][levels], as_numpy(effect.levels.levels[name])
    if newdata is None and Name(str(name)) not in rows.values:
        raise ValueError(f"The fit keeps no values of {name!r}; pass the data again as newdata=.")
    data = {name: rows.values[Name(str(name))]} if newdata is None else newdata
    labels = Labels.from_column(Frame(data)[name])
    return labels.encoding.codes, as_numpy(labels.native)
