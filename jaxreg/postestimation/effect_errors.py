"""Standard errors that include the uncertainty of absorbed fixed effects."""

import threading
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxreg.data.sample import RowValues
from jaxreg.data.within import make_projector
from jaxreg.kernels.covariance.reference import compute_t_df
from jaxreg.kernels.fixed_effects.variance import MAX_SOLVED_VALUES, AbsorbedRegression, Targets
from jaxreg.kernels.grouping import multiply_by_group, sum_by
from jaxreg.results.estimates import divide_or_nan
from jaxreg.results.fit import Fit

# Of an estimate's variance, for a level whose rows all lie in one unit of the sandwich.
_MAX_UNMEASURED_SHARE = 0.1


class EffectErrors:
    """Adds the fixed effects' part to errors from the delta method. Use it on worker threads."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self._lock = fit, threading.Lock()
        self.reasons: dict[str, None] = {}  # why some errors are NaN, as an ordered set

    @cached_property
    def _linearized(self) -> tuple[AbsorbedRegression, Float[np.ndarray, "g k k"]]:
        fit, spec = self.fit, self.fit.estimator.covariance
        problem = fit.estimator.linearize_with_effects(fit)
        problem = problem.add_leverage() if spec.needs_row_leverage else problem
        sample, within, k = problem.sample, problem.within, len(fit.terms)
        assert within is not None
        values, root = (problem if k else problem.select_columns([], [0])).whiten()
        regressors, residuals = values[:k, sample.kept_rows], values[-1, sample.kept_rows]
        scores, residual_df = residuals * sample.kept_weights, fit.estimates.df_resid
        # The effects have no jackknife.
        units = sample.get_units(replace(spec, kind="CR1") if spec.kind == "CR3" else spec)
        dispersion = divide_or_nan(sum_by(units.group, scores * residuals, len(root)), residual_df)
        if spec.needs_row_leverage:
            absorbed: Any = problem.source.leverage
            leverage = absorbed[sample.kept_rows] + (regressors**2).sum(0) * sample.kept_weights
            scores *= np.maximum(1 - leverage, 1e-8) ** (-spec.leverage_power / 2)
        regression = AbsorbedRegression(
            make_projector(sample),
            regressors,
            scores,
            units,
            np.ones(len(root)) if fit.estimator.has_known_variance else dispersion,
            residual_df,
            within.rank - within.unnested_rank,
        )
        return regression, root[:, :k, :k]

    def add_to(
        self,
        results: Float[np.ndarray, "3 t"],
        gradients: Float[np.ndarray, "t k"],
        groups: Int[np.ndarray, " t"],
        rows: RowValues,
        weights: scipy.sparse.csr_array,
        *,
        is_unconditional: bool = False,
    ) -> None:
        """Update the errors and df in `results`, whose first row holds the estimates.

        `weights`, of shape `(t, rows)`, has each estimate's derivative by each row's effect.
        """
        if not len(usable := np.flatnonzero(np.isfinite(results[:2]).all(0))):
            return
        (_, se, df), spec = results[:, usable], self.fit.estimator.covariance
        results[1, usable] = np.nan
        if not self.fit.sample.has_rows:
            self.reasons["the error of the fixed effects needs the fitted rows in memory"] = None
            return
        with self._lock:
            regression, root = self._linearized
        groups = groups[usable]
        directions = multiply_by_group(gradients[usable], root, groups)
        targets = Targets(directions, _sum_levels(regression, rows, weights[usable]), groups)
        if (variance := regression.compute_added_variance(targets)) is None:
            self.reasons[
                "the error of so many fixed effects is too costly; pass at most "
                f"{MAX_SOLVED_VALUES // len(regression.scores):,} rows a group as newdata="
            ] = None
            return
        if not spec.is_classical:
            unmeasured, largest, total, df = self._assess_levels(regression, targets, df)
            # The variation between the averaged units includes that part, if there are several.
            is_missed = (largest > 0.75 * unmeasured) | (not is_unconditional)
            variance += regression.dispersion[groups] * unmeasured * is_missed
            if (rests_on_one := is_missed & (largest > _MAX_UNMEASURED_SHARE * total)).any():
                variance[rests_on_one] = np.nan
                self.reasons[
                    "a fixed effect lies in one row, cluster or period, whose residuals cannot "
                    "show its error; for independent rows, fit without cluster= or with vcov='iid'"
                ] = None
        results[1:, usable] = np.sqrt(se**2 + variance), df

    def _assess_levels(
        self, regression: AbsorbedRegression, targets: Targets, df: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return the variance that the sandwich misses, the most in one level, the total, and df.

        These use the variance of each level's mean, per unit of dispersion.
        """
        projector, spec = regression.projector, self.fit.estimator.covariance
        total = np.vecdot(targets.directions, targets.directions)
        inverse_df, unmeasured, largest = total**2 / df, 0 * total, 0 * total
        for i, matrix in enumerate(targets.level_weights):
            if projector.sets[i].values is not None:
                continue
            variances = (matrix.power(2) * projector.inverse_totals[i]).tocsr()
            concentration = regression.compute_level_concentration(i)
            missed = (variances * (concentration > 1 - 1e-9)).tocsr()
            total, unmeasured = total + variances.sum(1), np.maximum(unmeasured, missed.sum(1))
            largest = np.maximum(largest, missed.max(1).toarray())
            inverse_df += variances.power(2) @ (1 / compute_t_df(spec, concentration, np.inf))
        if spec.has_effective_df and not spec.is_hac:  # Satterthwaite's approximation
            combined = np.minimum(total**2 / inverse_df, self.fit.estimates.df[targets.groups])
            df = np.where(total > 0, combined, df)
        return unmeasured, largest, total, df


def _sum_levels(regression: AbsorbedRegression, rows: RowValues, weights: Any) -> list[Any]:
    """Sum the columns of `weights` by the levels of each set."""
    codes, projector = [np.maximum(a, 0) for a in rows.levels], regression.projector
    values, indices = projector.orthogonalize_slopes(codes, rows.slopes), np.arange(len(rows.valid))
    return [
        weights
        @ scipy.sparse.csr_array(
            (np.where(rows.valid, value, 0), (indices, level_codes)), (len(indices), levels.size)
        )
        for value, level_codes, levels in zip(values, codes, projector.sets, strict=True)
    ]
