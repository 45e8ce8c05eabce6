"""The CEF as means within cells: of discrete values, or of bins."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Array, Float

from jaxreg.data.sample import RowValues, Sample
from jaxreg.estimators.cef.grid import CELL_FACTOR, CellGrid, compute_cell_means
from jaxreg.formula.design import Values
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import Codes
from jaxreg.kernels.status import Status
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.results.estimates import Estimates, divide_or_nan
from jaxreg.results.estimator import Estimator, Whitening
from jaxreg.results.fit import Fit
from jaxreg.results.predictor import INESTIMABLE_KEY, Predictor


@dataclass(frozen=True, eq=False)
class CellPredictor(Predictor):
    """Cell means. The slope along a numeric factor comes from the neighboring cells."""

    sample: Sample
    grid: CellGrid
    theta: Float[np.ndarray, "1 k"]
    pooled_variance: Float[np.ndarray, " k"]

    has_gaps = True

    def prepare_values(self, values: Values) -> dict[Any, Any]:
        return {**values, **self.grid.locate_rows(values)}

    def predict(self, rows: RowValues) -> Float[np.ndarray, " n"]:
        cells = self.grid.locate_rows(rows.values)
        return np.where(
            rows.valid, self.theta[0, cells[CELL_FACTOR]] + cells[INESTIMABLE_KEY], np.nan
        )

    def compute_mean(self, theta: Float[Array, "k #rows"], values: Values, changed: Any) -> Array:
        def gather_means(cells: Any) -> Array:
            return theta[cells, np.arange(len(cells)) % theta.shape[1]]

        return gather_means(values[CELL_FACTOR]) + self.grid.attach_slopes(
            gather_means, values, changed
        )

    def adjust_covariance(self, vcov: Float[np.ndarray, "1 k k"]) -> Float[np.ndarray, "1 k k"]:
        """Substitute the pooled variance for a cell's NaN variance, so that averages have one."""
        has_no_variance = np.isnan(vcov[0].diagonal())
        return np.nan_to_num(vcov) + np.diag(np.where(has_no_variance, self.pooled_variance, 0))


@dataclass(frozen=True, eq=False)
class CellMeans(Estimator):
    """The `Estimator` of cell means, whose regressors are one dummy per cell."""

    def whiten_regressors(self, fit: Any) -> Whitening:
        sample = fit.sample
        cell, n = fit.predictor.grid.locate_rows(sample.rows.values)[CELL_FACTOR], len(sample.keep)
        scale = np.bincount(cell, np.where(sample.keep, sample.row_weights, 0)) ** -0.5
        dummies = scipy.sparse.csc_array((scale[cell], cell, np.arange(n + 1)), (len(scale), n))
        return Whitening(dummies, np.diag(scale)[None])


def fit_cells(grid: CellGrid, cells: Codes, spec: CovarianceSpec, name: str) -> Fit:
    """Fit the saturated regression on one dummy per cell, using only per-cell sums."""
    sample, cell, n, k = grid.sample, cells.codes, len(cells.codes), cells.distinct_count
    y, w = sample.compute_outcomes()[sample.keep], np.broadcast_to(sample.kept_weights, n)
    coef, weight_sums, units = (
        compute_cell_means(sample, cells, y),
        np.bincount(cell, w),
        sample.get_units(spec),
    )
    residuals = y - coef[cell]
    rss, tss = w @ residuals**2, w @ (y - np.average(y, weights=w)) ** 2
    pooled_variance = divide_or_nan(rss, np.array(n - k)) / weight_sums
    vcov, df, concentration = np.diag(pooled_variance)[None], np.array([n - k]), np.zeros((1, k))

    def scatter_to_cells(values: np.ndarray) -> Any:
        return scipy.sparse.csc_array((values, cell, np.arange(n + 1)), (k, n))

    if not spec.is_classical:
        shares = leverage = w / weight_sums[cell]
        if spec.kind == "CR3":
            parts = cells.split_by(units.dependence.clusters).codes
            leverage = np.bincount(parts, shares)[parts]
        leverage = np.where(leverage < 1 - get_tolerances(float).negligible, leverage, 0)
        vcov, df = units.estimate_covariance(
            scatter_to_cells(shares * residuals), df, leverage=leverage
        )
        concentration = units.compute_concentration(scatter_to_cells(shares))
    has_no_variance = ~(vcov[0].diagonal() > get_tolerances(float).negligible * pooled_variance) & (
        rss > 0
    ) | (df < 1)
    # The pooled variance ignores cluster shocks, so it is invalid for a cell within one cluster.
    for clusters in units.dependence.clusters:
        is_within_cluster = (
            np.bincount(cell, clusters != clusters[cells.representative_rows][cell]) == 0
        )
        pooled_variance[is_within_cluster] = np.nan
        has_no_variance |= is_within_cluster & (rss > 0)
    reasons = {
        Status.NO_RESIDUAL_DF: n == k,
        Status.PERFECT_FIT: rss == 0,
        Status.TOO_FEW_CLUSTERS: df < 1,
    }
    status = next((reason for reason, applies in reasons.items() if applies), Status.OK)
    scalars = [
        np.array([value]) for value in (n, k, 0, df[0], rss, tss, tss, True, np.int8(status))
    ]
    se, cluster_counts = (
        np.sqrt(vcov.diagonal(axis1=1, axis2=2)),
        units.counts[:, : len(sample.clusters)],
    )
    fields = [coef[None], se, vcov, *scalars, concentration, cluster_counts]
    estimates = Estimates(*fields)
    estimates = estimates.mask_errors(has_no_variance[None], Status.DEGENERATE_VARIANCE)
    estimates = estimates.flag_indefinite(vcov) if spec.is_two_way else estimates
    predictor = CellPredictor(sample, grid, coef[None], pooled_variance)
    return Fit(CellMeans(name, spec), units.label, grid.names, sample, estimates, predictor, ())
