"""The resampling units of a bootstrap: rows or clusters, ordered by group."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.kernels.grouping import factorize, group_rows


@dataclass(frozen=True, eq=False)
class ResamplingUnits:
    rows: Int[np.ndarray, " n"]  # row indices, ordered by unit
    bounds: Int[np.ndarray, " units+1"]  # each unit's offset in `rows`
    sizes: Int[np.ndarray, " g"]  # units in each group

    @staticmethod
    def from_sample(sample: Sample, *, clustered: bool) -> "ResamplingUnits":
        rows = np.flatnonzero(sample.keep)
        groups = sample.row_groups[rows]
        keys = [codes[rows] for codes in sample.clusters.values()] if clustered else []
        cells = factorize(groups).split_by(keys)
        order, starts, _ = group_rows(len(rows), cells.codes, cells.distinct_count, None)
        bounds = np.append(starts, len(rows)) if clustered else np.arange(len(rows) + 1)
        sizes = np.bincount(
            groups[cells.representative_rows] if clustered else groups, minlength=sample.group_count
        )
        return ResamplingUnits(rows if order is None else rows[order], bounds, sizes)


@dataclass(frozen=True, eq=False)
class WhitenedUnits:
    """A fit's regression in coordinates where the Gram matrix is the identity."""

    units: ResamplingUnits
    values: Float[np.ndarray, "k+1 n"]  # regressors and residuals, times sqrt(weights)
    root: Float[np.ndarray, "g k k"]  # maps whitened coefficients to the fit's

    @staticmethod
    def from_problem(problem: LinearProblem, units: ResamplingUnits) -> "WhitenedUnits":
        values, root = problem.whiten()
        values *= np.sqrt(problem.sample.row_weights)
        return WhitenedUnits(units, values[:, units.rows], root)

    def compute_cross_products(self, unit_slice: slice) -> Float[np.ndarray, "k k+1 units"]:
        """Compute `X' [X, residuals]` for each unit in `unit_slice`."""
        bounds = self.units.bounds[unit_slice.start : unit_slice.stop + 1]
        rows, k = self.values[:, bounds[0] : bounds[-1]], len(self.values) - 1
        if len(bounds) - 1 == rows.shape[1]:
            return rows[:k, None] * rows
        return np.stack(
            [np.add.reduceat(column * rows, bounds[:-1] - bounds[0], axis=1) for column in rows[:k]]
        )

    def get_group_indices(self, unit_slice: slice) -> Any:
        """Return the group index of each unit in `unit_slice`."""
        return self.units.sizes.cumsum().searchsorted(
            np.arange(unit_slice.start, unit_slice.stop), "right"
        )
