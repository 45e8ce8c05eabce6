"""Fit a curve to a sample: optimize, then infer by the Gauss-Newton regression."""

__lazy_modules__ = ["scipy.special"]

from dataclasses import fields, replace
from typing import Any

import numpy as np
import scipy.special
from jaxtyping import Float

from jaxreg.data.sample import Sample
from jaxreg.data.within import make_projector
from jaxreg.estimators.least_squares import fit_problem
from jaxreg.estimators.nonlinear.domain import drop_undefined_rows
from jaxreg.estimators.nonlinear.estimator import CurveEstimator, NonlinearLeastSquares
from jaxreg.estimators.nonlinear.linearization import (
    SortedRows,
    compute_working_columns,
    make_gauss_newton_problem,
)
from jaxreg.estimators.nonlinear.options import NonlinearOptions
from jaxreg.estimators.nonlinear.result import CurveEstimates, CurveFit
from jaxreg.formula.curve import Curve
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import sum_by
from jaxreg.kernels.linalg import get_diagonal
from jaxreg.kernels.nonlinear.convergence import OptimizeResult
from jaxreg.kernels.nonlinear.loss import TUNING_CONSTANTS, estimate_scale
from jaxreg.kernels.nonlinear.optimality import (
    Inference,
    check_optimum,
    compute_bread,
    use_known_variance,
)
from jaxreg.kernels.nonlinear.shared_covariance import Cells, JointInference, infer_jointly
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.status import Status
from jaxreg.kernels.tiles import Tile
from jaxreg.results.estimates import Estimates
from jaxreg.results.nonlinear_predictor import CurvePredictor, CurveRows


def fit_curve(sample: Sample, curve: Curve, options: NonlinearOptions) -> CurveFit:
    """Minimize the loss, then regress the residuals on the Jacobian.

    That Gauss-Newton regression verifies convergence and supplies the rank and the covariance.
    """
    y, group_count = sample.compute_outcomes(), sample.group_count
    if options.loss == "poisson" and (y[sample.keep] < 0).any():
        raise ValueError(
            f"loss='poisson' needs an outcome that is not negative; the minimum of "
            f"{sample.outcome.text} is {y[sample.keep].min():g}."
        )

    def make_rows(sample: Sample) -> CurveRows:
        return CurveRows(curve, sample, sample.rows, options.loss)

    rows = make_rows(sample)
    sample = drop_undefined_rows(
        rows, lambda part: _find_optimum(make_rows(part), y, options).theta
    )
    rows = rows if sample is rows.sample else make_rows(sample)
    optimum, covariance = _find_optimum(rows, y, options), options.covariance

    columns, residuals = compute_working_columns(
        rows, optimum, y, is_classical=covariance.is_classical
    )
    local_columns = [np.zeros(len(y)) if j in options.shared else c for j, c in enumerate(columns)]
    problem = make_gauss_newton_problem(rows, local_columns, optimum)
    local_covariance = CovarianceSpec("iid") if options.shared else covariance
    linear_fit = fit_problem(problem, local_covariance, is_centered=np.ones(group_count, bool))
    step = linear_fit.estimates
    regression, shared_rank = Inference(*(getattr(step, name) for name in Inference._fields)), 0
    if options.shared:
        joint = _infer_jointly(sample, options, optimum, regression, columns)
        regression, shared_rank = joint.inference, joint.shared_rank
        step = replace(
            step,
            df=np.full(group_count, joint.df),
            concentration=joint.concentration,
            cluster_counts=np.full((group_count, len(sample.clusters)), joint.df + 1),
        )
    elif options.has_known_variance:
        regression = use_known_variance(regression, compute_bread(optimum, optimum.active_bounds))
    if options.has_known_variance:
        step = replace(step, df=np.full(group_count, np.inf))
    if problem.within:
        residuals = columns[-1] = problem.within.columns[-1]
    rss = _sum_weighted(sample, columns[-1] ** 2)
    coef, status, _, _, vcov = check_optimum(optimum, regression, rss, shared_rank)

    rss = rss if residuals is columns[-1] else _sum_weighted(sample, residuals**2)
    rss = np.where((step.rss == 0) & (status != Status.NOT_CONVERGED), 0, rss + 0 * step.rss)
    se = np.sqrt(get_diagonal(vcov))
    step = replace(step, coef=coef, se=se, vcov=vcov, rss=rss, status=status)
    estimates = _add_statistics(sample, options, optimum, step, y, shared_rank)
    # Predictions exclude the Gauss-Newton step, so zero it and release the Jacobian columns.
    linear: Any = linear_fit.predictor
    linear = replace(
        linear,
        sample=replace(linear.sample, rows=replace(sample.rows, values={})),
        theta=np.zeros_like(linear.theta),
        reference_value=0 * linear.reference_value,
        null_space_indices=np.where(
            status == Status.SINGULAR_JACOBIAN, -1, linear.null_space_indices
        ),
    )
    predictor = CurvePredictor(
        sample, curve, optimum.theta, optimum, options.lower, options.upper, linear, options.shared
    )
    name = "NLS" + f", {options.loss} loss" * (options.loss != "squared")
    estimator = (
        CurveEstimator(f"{name} with shared parameters", covariance, options)
        if options.shared
        else NonlinearLeastSquares(name, covariance, options)
    )
    label = covariance.kind if options.shared else linear_fit.vcov_type
    notes = linear_fit.notes + ("Errors take the variances as known.",) * options.has_known_variance
    return CurveFit(estimator, label, linear_fit.names, sample, estimates, predictor, notes)


def _find_optimum(rows: CurveRows, y: np.ndarray, options: NonlinearOptions) -> OptimizeResult:
    sample, scale = rows.sample, options.loss_scale
    sorted_rows = SortedRows.from_sample(sample) if options.estimates_scale else None

    def estimate_residual_scale(theta: np.ndarray) -> np.ndarray:
        assert sorted_rows is not None
        r, weights = map(
            sorted_rows.make_tiles, (rows.compute_jacobian(theta, y)[-1], sample.weights)
        )
        return estimate_scale(r, weights, sorted_rows.segments, rows.model.k)

    return rows.make_solver(y, options.optimizer, options.max_steps).solve(
        np.arange(sample.group_count),
        options.broadcast_starts(rows.curve.names, sample.group_count),
        options.lower,
        options.upper,
        None if scale is None else np.full(sample.group_count, float(scale) ** -2),
        shared=options.shared,
        estimate_scale=estimate_residual_scale if sorted_rows else None,
    )


def _infer_jointly(
    sample: Sample,
    options: NonlinearOptions,
    optimum: OptimizeResult,
    local: Inference,
    columns: list[np.ndarray],
) -> JointInference:
    rows, cells = SortedRows.from_sample(sample), None
    for codes in sample.clusters.values():
        order = np.lexsort((codes[rows.indices], rows.segments.ids))
        rows = rows._replace(indices=rows.indices[order])
        keys = np.stack([rows.segments.ids, codes[rows.indices]])
        is_first = np.diff(keys, prepend=-1).any(0)
        groups, clusters = keys[:, is_first]
        cell_rows = Segments(is_first.cumsum() - 1, len(groups))
        cells = Cells(cell_rows, Segments(groups, sample.group_count), clusters)
    *J, r, weights = map(rows.make_tiles, (*columns, sample.weights))
    tile = Tile(np.stack(J, axis=1), r, weights, segments=rows.segments)
    kind = None if options.has_known_variance else options.covariance.kind
    return infer_jointly(kind, options.shared, optimum, local, tile, cells)


def _add_statistics(
    sample: Sample,
    options: NonlinearOptions,
    optimum: OptimizeResult,
    estimates: Estimates,
    y: np.ndarray,
    shared_rank: int,
) -> CurveEstimates:
    """Return `estimates` with the outcome's sums of squares and the likelihood."""
    rss, nobs, is_fitted = estimates.rss, estimates.nobs, np.isfinite(estimates.rss)
    weight_sums = nobs if sample.weights is None else _sum_weighted(sample, np.ones(len(y)))
    centered = y - (_sum_weighted(sample, y) / weight_sums)[sample.row_groups]
    within_tss = tss = np.where(is_fitted, _sum_weighted(sample, centered**2), np.nan)
    if sample.effects:
        within_tss = make_projector(sample).demean(centered[sample.keep]).residual_squares

    deviance = rss if options.loss == "squared" else np.where(is_fitted, optimum.rss, np.nan)
    if options.loss == "poisson":
        saturated = scipy.special.xlogy(y, y) - y - scipy.special.gammaln(y + 1)
        log_likelihood = _sum_weighted(sample, saturated) - deviance / 2
    elif options.loss in TUNING_CONSTANTS:
        log_likelihood = np.nan * rss
    else:
        variance = np.nansum(rss) / nobs[is_fitted].sum() if options.shared else rss / nobs
        variance = 1 if options.has_sigma else np.where(variance > 0, variance, np.nan)
        log_likelihood = -(nobs * np.log(2 * np.pi * variance) + rss / variance) / 2
        if sample.weights is not None:
            log_likelihood += _sum_weighted(sample, np.log(sample.weights) / sample.weights) / 2
    # A parameter at a bound, or one that collapsed to a limit, was still estimated.
    count = estimates.coef.shape[1] - len(options.shared)
    rank = np.minimum(count, estimates.rank + optimum.active_bounds.sum(1))
    count = np.where(optimum.is_flat | optimum.is_strict, np.minimum(count, nobs), rank)
    changes = {
        "tss": tss,
        "within_tss": within_tss,
        "rank": estimates.rank + shared_rank * is_fitted,
    }
    return CurveEstimates(
        **{field.name: getattr(estimates, field.name) for field in fields(estimates)} | changes,
        deviance=deviance,
        joint_totals=np.tile(
            [is_fitted.sum(), nobs[is_fitted].sum(), np.nansum(rss)], (len(rss), 1)
        ),
        log_likelihood=log_likelihood,
        parameter_count=count
        + estimates.absorbed_rank
        + shared_rank / max(int(is_fitted.sum()), 1),
    )


def _sum_weighted(sample: Sample, values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " g"]:
    """Return the weighted sum of `values` over each group's fitted rows."""
    kept = sample.kept_rows
    values = values if sample.weights is None else values * sample.weights
    return sum_by(sample.row_groups[kept], values[kept], sample.group_count)
