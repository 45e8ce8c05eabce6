"""Weighted averages of effects within cells of rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxreg.kernels.covariance.reference import compute_t_df
from jaxreg.kernels.covariance.scores import RowDependence, Units
from jaxreg.kernels.grouping import group_rows, sum_by
from jaxreg.postestimation.marginal_effects.contrasts import Contrast
from jaxreg.postestimation.marginal_effects.sensitivity import Sensitivity


@dataclass(frozen=True, eq=False)
class Average:
    """The rows of a weighted average, sorted by cell."""

    index: Int[np.ndarray, " n"]
    cells: Int[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"]
    groups: Int[np.ndarray, " cells"]  # each cell's group in the fit
    dependence: RowDependence | None  # of all input rows, if they are a sample; None if fixed

    @staticmethod
    def from_cells(
        cells: Int[np.ndarray, " rows"],
        groups: Any,
        weights: Any,
        dependence: RowDependence | None = None,
    ) -> "Average":
        """Sort the rows by cell, excluding those with a cell of -1 or a weight of zero."""
        order, _, sizes = group_rows(len(cells), cells, len(groups), (cells >= 0) & (weights > 0))
        index = np.arange(len(cells)) if order is None else order
        weights = np.asarray(weights if order is None else weights[order], np.float64)
        return Average(index, np.arange(len(groups)).repeat(sizes), weights, groups, dependence)

    def estimate(
        self, sensitivity: Sensitivity, contrast: Contrast
    ) -> Float[np.ndarray, "4 cells"]:
        """Return each cell's estimate, standard error, df and number of excluded rows."""
        index, cells, weights, cell_count = self.index, self.cells, self.weights, len(self.groups)
        effects, gradients, factors = sensitivity.sum_effects(
            contrast, index, weights, cells, cell_count
        )
        if sensitivity.fit.predictor.has_gaps and not (is_finite := np.isfinite(effects)).all():
            finite_average = replace(
                self, index=index[is_finite], cells=cells[is_finite], weights=weights[is_finite]
            )
            result = finite_average.estimate(sensitivity, contrast)
            result[-1] = np.bincount(cells[~is_finite], minlength=cell_count)
            return result
        total_weight = self._total_weight
        mean = sum_by(cells, weights * effects, cell_count) / total_weight
        gradients /= total_weight[:, None]
        results = sensitivity.compute_errors(mean, gradients, self.groups)
        if factors is not None:
            bounds = cells.searchsorted(np.arange(cell_count + 1))
            sensitivity.add_effect_errors(
                results,
                gradients,
                self.groups,
                (factors / total_weight[cells], index, bounds),
                is_unconditional=self.dependence is not None,
            )
        estimate, se, df = results
        if self.dependence is not None and (effects != effects[:1]).any():
            variance = self._compute_row_variance(effects, mean)
            spec, limit = (
                sensitivity.fit.estimator.covariance,
                sensitivity.fit.estimates.df[self.groups],
            )
            # Satterthwaite's degrees of freedom for the sum of two independent variance estimates.
            share, row_df = (
                variance / (se**2 + variance),
                compute_t_df(spec, self._concentration, limit),
            )
            combined_df = 1 / ((1 - share) ** 2 / df + share**2 / row_df)
            df, se = (
                np.where(share > 0, np.minimum(combined_df, limit), df),
                np.sqrt(se**2 + variance),
            )
        return np.stack([estimate, se, df, np.zeros(cell_count)])

    @cached_property
    def _total_weight(self) -> Float[np.ndarray, " cells"]:
        return sum_by(self.cells, self.weights, len(self.groups))

    @cached_property
    def _units(self) -> Units:
        assert self.dependence is not None
        return Units(self.dependence.select_rows(self.index), self.cells, len(self.groups))

    @cached_property
    def _concentration(self) -> Float[np.ndarray, " cells"]:
        shares = self._units.compute_shares(self.weights[None], 1)
        return self._units.compute_concentration(shares)[:, 0]

    def _compute_row_variance(
        self, effects: Float[np.ndarray, " n"], mean: Float[np.ndarray, " cells"]
    ) -> Float[np.ndarray, " cells"]:
        """Return the sampling variance of `mean` over the rows, with the coefficients fixed."""
        cells, cell_count = self.cells, len(self.groups)
        scores = effects - (mean if cell_count == 1 else mean[cells])
        scores *= self.weights
        variance = self._units.estimate_covariance(scores[None])[0][:, 0, 0] / self._total_weight**2
        # An effect that is constant within a cell leaves only the rounding error of its mean.
        is_constant = (
            sum_by(cells, abs(scores), cell_count) <= 1e-12 * abs(mean) * self._total_weight
        )
        return np.where(is_constant, 0, np.maximum(variance, 0))
