"""The `Estimator` of a nonlinear fit: its linearization and its refits."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.estimators.least_squares import LeastSquares
from jaxreg.estimators.nonlinear.linearization import (
    compute_working_columns,
    make_gauss_newton_problem,
)
from jaxreg.estimators.nonlinear.options import NonlinearOptions
from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.nonlinear.convergence import OptimizeResult
from jaxreg.results.estimator import Estimator, Objective, ProfilePoint, Profiler, Resampler
from jaxreg.results.fit import Fit
from jaxreg.results.nonlinear_predictor import CurveRows
from jaxreg.results.observations import Means

# The median absolute deviation of a standard normal, and that estimator's efficiency.
_NORMAL_MAD, _MAD_EFFICIENCY = 0.67449, 0.37


@dataclass(frozen=True, eq=False)
class CurveEstimator(Estimator):
    """The `Estimator` of a fit with shared parameters, whose groups cannot be refitted alone."""

    options: NonlinearOptions

    @property
    def has_known_variance(self) -> bool:
        return self.options.has_known_variance

    def predict_observations(self, fit: Fit, means: Means, level: float) -> dict[str, Any]:
        options, sample, estimates = self.options, fit.sample, cast(Any, fit.estimates)
        df = np.where(
            estimates.nobs > estimates.parameter_count,
            estimates.nobs - estimates.parameter_count,
            np.nan,
        )
        if options.loss == "poisson":
            return means.add_positive_noise(sample, fit.fitted, df, 1, level)
        if options.has_sigma:
            variance = np.ones(len(df))
        elif options.loss != "squared":
            sizes = pd.Series(abs(fit.residuals) * np.sqrt(sample.row_weights))[sample.keep]
            medians = sizes.groupby(sample.row_groups[sample.keep]).median().reindex(range(len(df)))
            variance = (medians.to_numpy() / _NORMAL_MAD) ** 2 * estimates.nobs / df
            df = np.maximum(_MAD_EFFICIENCY * df, 1)
        elif options.shared and self.covariance.is_classical:  # it pools the groups' variances
            variance, df = (
                np.full(len(df), estimates.joint_totals[0, 2]) / estimates.df,
                estimates.df,
            )
        else:
            variance = estimates.rss / df
        return means.add_normal_noise(
            variance[means.groups] / means.weights, df[means.groups], level
        )

    def get_objective(self, fit: Any) -> Objective:
        options, estimates = self.options, fit.estimates
        loss = options.loss if options.loss == "squared" else (options.loss, options.loss_scale)
        return Objective(
            estimates.deviance,
            estimates.parameter_count,
            None if options.estimates_scale else loss,
            bool(options.shared),
        )


@dataclass(frozen=True, eq=False)
class NonlinearLeastSquares(CurveEstimator, LeastSquares):
    """The `Estimator` of separate nonlinear fits. Refits keep the scale of a robust loss."""

    is_linear_least_squares = False

    def _make_rows(self, fit: Any) -> CurveRows:
        return CurveRows(fit.predictor.curve, fit.sample, fit.sample.rows, self.options.loss)

    def _make_solver(self, fit: Any) -> Any:
        options, y = self.options, fit.sample.compute_outcomes()
        return partial(self._make_rows(fit).make_solver, y, options.optimizer, options.max_steps)

    def _solve_with_fixed_parameter(
        self, fit: Any, solver: Any, index: int, groups: Any, values: Any, start: Any
    ) -> OptimizeResult:
        """Solve with parameter `index` fixed at `values`, by setting both of its bounds."""
        bounds = np.tile([self.options.lower, self.options.upper], (len(groups), 1, 1))
        bounds[..., index] = np.reshape(values, (-1, 1))
        lower, upper = bounds.swapaxes(0, 1)
        start = np.where(lower == upper, lower, np.clip(start, lower, upper))
        return solver.solve(groups, start, lower, upper, _get_precision(fit, groups))

    def _linearize_optimum(self, fit: Any, optimum: OptimizeResult) -> LinearProblem:
        # With each group's mean curvature, the working residuals of a robust loss are bounded.
        rows, y = self._make_rows(fit), fit.sample.compute_outcomes()
        columns, _ = compute_working_columns(rows, optimum, y, is_classical=True)
        return make_gauss_newton_problem(rows, columns, optimum)

    def linearize(self, fit: Any) -> LinearProblem:
        return self._linearize_optimum(fit, fit.predictor.optimum)

    def linearize_at(self, fit: Any, index: int, value: float) -> tuple[LinearProblem, Any]:
        theta = fit.predictor.theta
        optimum = self._solve_with_fixed_parameter(
            fit, self._make_solver(fit)(), index, np.arange(len(theta)), value, theta
        )
        active_bounds = optimum.active_bounds & (np.arange(theta.shape[1]) != index)
        # Include groups whose unrestricted fit diverged; omitting them would understate
        # heterogeneity.
        problem = self._linearize_optimum(fit, optimum._replace(active_bounds=active_bounds))
        return problem, optimum.is_optimal

    def regress(self, sample: Sample) -> Fit:
        fit = super().regress(sample)
        if not self.has_known_variance:
            return fit
        return replace(fit, estimates=fit.estimates.remove_dispersion())

    def make_resampler(self, fit: Any) -> Resampler:
        make_solver, predictor = self._make_solver(fit), fit.predictor

        def refit(grouping: Grouping, groups: np.ndarray) -> np.ndarray:
            optimum = make_solver(grouping).solve(
                np.arange(len(groups)),
                predictor.theta[groups],
                predictor.lower,
                predictor.upper,
                _get_precision(fit, groups),
            )
            # A resample is valid only if its Jacobian has the rank of the full sample's.
            is_valid = optimum.is_optimal & (optimum.rank >= predictor.optimum.rank[groups])
            is_valid |= optimum.is_strict
            return np.where(
                is_valid[:, None] & np.isfinite(fit.estimates.coef[groups]), optimum.theta, np.nan
            )

        return refit

    def make_profiler(self, fit: Any, index: int) -> Profiler:
        solver, options, best = self._make_solver(fit)(), self.options, fit.predictor.optimum

        def refit(groups: np.ndarray, values: np.ndarray, start: np.ndarray) -> ProfilePoint:
            optimum = self._solve_with_fixed_parameter(fit, solver, index, groups, values, start)
            is_converged = optimum.is_optimal | optimum.is_flat | optimum.is_strict
            increase = optimum.rss - best.rss[groups]
            return ProfilePoint(
                optimum.theta, increase, optimum.rss_rounding, is_converged, optimum.is_flat
            )

        estimates = fit.estimates
        dispersion = np.where(
            estimates.df_resid > 0, estimates.deviance / estimates.df_resid, np.nan
        )
        return Profiler(
            refit,
            options.lower[index],
            options.upper[index],
            best.typical_size[:, index],
            np.ones_like(dispersion) if self.has_known_variance else dispersion,
        )

    def get_active_bounds(self, fit: Any) -> Bool[np.ndarray, "g k"]:
        return fit.predictor.active_bounds


def _get_precision(fit: Any, groups: np.ndarray) -> np.ndarray | None:
    precision = fit.predictor.optimum.loss_precision
    return None if precision is None else precision[groups]
