"""The fit of a curve: its likelihood statistics, and the notes on its optimum."""

__lazy_modules__ = ["scipy.special"]

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special
from jaxtyping import Float

from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.nonlinear.loss import TUNING_CONSTANTS
from jaxreg.kernels.status import Status
from jaxreg.results.estimates import Estimates
from jaxreg.results.fit import Fit
from jaxreg.results.nonlinear_predictor import CurvePredictor, CurveRows
from jaxreg.runtime.threads import run_in_worker

_SYMMETRY_ROW_COUNT = 256
_SYMMETRY_TOLERANCE = 1e-16  # of the RSS about the fitted curve, relative to its sum of squares


@dataclass(frozen=True, eq=False)
class CurveEstimates(Estimates):
    """`Estimates` with the likelihood. In a joint fit, a group has its share of the totals."""

    deviance: Float[np.ndarray, " g"]  # the minimized sum: the RSS, or that of the loss
    log_likelihood: Float[np.ndarray, " g"]
    parameter_count: Float[np.ndarray, " g"]  # identified parameters and effects, not the variance
    joint_totals: Float[np.ndarray, "g 3"]  # of the fitted groups, their rows and their RSS


@dataclass(frozen=True, eq=False, repr=False)
class CurveFit(Fit):
    """A `Fit` by `nls`."""

    estimator: Any
    estimates: CurveEstimates
    predictor: CurvePredictor

    def _get_statistics(self) -> dict[str, np.ndarray]:
        options, estimates = self.estimator.options, self.estimates
        statistics, count = {"rss": estimates.rss}, estimates.parameter_count
        group_count, row_count = (
            estimates.joint_totals.T[:2] if options.shared else (1, estimates.nobs)
        )
        if options.loss in TUNING_CONSTANTS:
            precision: Any = self.predictor.optimum.loss_precision
            statistics["loss_scale"] = np.where(precision > 0, precision, np.nan) ** -0.5
        elif options.loss == "poisson":
            statistics["deviance"] = estimates.deviance
        elif options.has_sigma:
            df = np.where(estimates.nobs > count, estimates.nobs - count, np.nan)
            statistics["chi_squared"] = estimates.rss
            statistics["reduced_chi_squared"] = estimates.rss / df
            statistics["chi_squared_p_value"] = scipy.special.chdtrc(df, estimates.rss)
        else:
            count = count + 1 / np.maximum(group_count, 1)
        return (
            super()._get_statistics()
            | statistics
            | {
                "log_likelihood": estimates.log_likelihood,
                "aic": 2 * count - 2 * estimates.log_likelihood,
                "bic": np.log(np.maximum(row_count, 1)) * count - 2 * estimates.log_likelihood,
            }
        )

    def get_advice(self) -> str:
        """Return what a parameter without an effect means in a curve, if there is one."""
        is_flat = self.predictor.optimum.is_flat & (self.estimates.status == Status.RANK_DEFICIENT)
        return (
            "A nonlinear parameter is not identified if it trades off against another, or if it "
            "tends to a limit, as when a curve is too steep for the spacing of its doses or times. "
            "profile_interval gives the range of values that the data allow."
        ) * bool(is_flat.any())

    def _get_notes(self) -> list[str]:
        return [self.get_advice(), *self.notes, self.symmetry_note]

    @cached_property
    def symmetry_note(self) -> str:
        """The relabelings that give the same curve; empty if none is found."""
        if not self.sample.has_rows or self.sample.effects:
            return ""
        changes = run_in_worker(self._find_symmetries)
        return (
            f"Other optima fit equally well: {'; '.join(changes)}. Signs and order follow start=, "
            "or else are positive and ascending; bounds= selects another branch."
        ) * bool(changes)

    def _find_symmetries(self) -> list[str]:
        """Refit one group's fitted values with each relabeling held fixed."""
        sample, predictor, optimum = self.sample, self.predictor, self.predictor.optimum
        rows = CurveRows(predictor.curve, sample, sample.rows)
        is_regular = optimum.is_optimal & (optimum.rank == len(self.terms))
        if not is_regular.any() or rows.model.units is None:
            return []
        group = is_regular.argmax()
        theta, indices = (
            optimum.theta[group],
            np.flatnonzero(sample.keep & (sample.row_groups == group)),
        )
        indices = indices[:: -(-len(indices) // _SYMMETRY_ROW_COUNT)]
        starts = rows.list_relabelings(theta)
        is_feasible = ((starts >= predictor.lower) & (starts <= predictor.upper)).all(1)
        starts = starts[is_feasible & (starts != theta).any(1)]
        changes = ["a whole period added to a phase"] * bool(rows.model.units.phases)
        if not len(starts):
            return changes
        is_moved, y = starts != theta, self.fitted
        grouping = Grouping(indices, np.zeros(1, int), np.array([len(indices)]))
        refit = rows.make_solver(y, None, None, grouping).solve(
            np.zeros(len(starts), int),
            starts,
            np.where(is_moved, starts, predictor.lower),
            np.where(is_moved, starts, predictor.upper),
        )
        squares = (y * y * sample.row_weights)[indices].sum()
        for mask in is_moved[refit.rss <= _SYMMETRY_TOLERANCE * squares]:
            names = [name for name, moved in zip(self.terms, mask, strict=True) if moved]
            changes.append(
                f"{' and '.join(names)} " + ("exchanged" if len(names) > 1 else "of opposite sign")
            )
        return changes
