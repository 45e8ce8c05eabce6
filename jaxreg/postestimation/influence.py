"""Exact leave-one-out diagnostics, without refitting."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.kernels.grouping import make_group_sum
from jaxreg.kernels.least_squares import rowwise
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.postestimation.terms import require_ols
from jaxreg.results.estimates import divide_or_nan, freeze_array
from jaxreg.results.fit import Fit
from jaxreg.results.report import Report
from jaxreg.results.tables import Table, make_keyed_table
from jaxreg.runtime.threads import run_in_worker

_NEGLIGIBLE = get_tolerances(np.float64).negligible


class RowInfluence(NamedTuple):
    """Values per input row. A coefficient's error is `sum(influence_values * errors)`."""

    solution: Any
    leverage: Float[
        np.ndarray, " n"
    ]  # includes the fixed effects if the problem has their leverage
    influence_values: Float[np.ndarray, "k n"]
    residuals: Float[np.ndarray, "m n"]

    @staticmethod
    def from_problem(problem: LinearProblem) -> "RowInfluence":
        """Solve `problem`, and keep its values per row."""
        k = problem.source.term_count
        m = problem.source.outcome_count
        absorbed_leverage = problem.source.leverage
        # "HC3" triggers reorthogonalization in groups with a leverage near one.
        solution, values = problem.solve_per_row(rowwise.compute_influence, 1 + k + m, "HC3")
        leverage = values[0]
        if absorbed_leverage is not None:
            leverage += np.where(absorbed_leverage == 0, 1, absorbed_leverage)
        leverage[leverage > 1 - _NEGLIGIBLE] = 1
        return RowInfluence(solution, leverage, values[1 : 1 + k], values[1 + k :])

    def get_corrected_residuals(self, power: float) -> Float[np.ndarray, "m n"]:
        """Return `residuals / (1 - leverage) ** power`, or zero where the leverage is one."""
        has_unit_leverage = self.leverage == 1
        return (
            np.where(has_unit_leverage, 0, self.residuals)
            / np.where(has_unit_leverage, 1, 1 - self.leverage) ** power
        )


@dataclass(frozen=True, eq=False, repr=False)
class Influence(Report):
    """The diagnostics that `influence` returns, per input row; NaN for rows not fitted.

    Attributes:
        fit: The diagnosed fit.
        leverage: The diagonal of the hat matrix.
        cooks_distance: Cook's distance.
        coef: The coefficients of the row's group, fitted without the row.

    Example:
        >>> from jaxreg import ols
        >>> fit = ols("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 4, 8]}, vcov="iid")
        >>> influence(fit).coef[-1].round(2)
        array([1.17, 1.5 ])
    """

    fit: Fit
    leverage: Float[np.ndarray, " n"]
    cooks_distance: Float[np.ndarray, " n"]
    coef: Float[np.ndarray, "n k"]

    def tidy(self) -> Table:
        """Return a table of `leverage` and `cooks_distance`, in input order."""
        columns = {"leverage": self.leverage, "cooks_distance": self.cooks_distance}
        return make_keyed_table(self.fit.sample.backend, {}, columns)


def influence(fit: Fit) -> Influence:
    """Compute leverages, leave-one-out coefficients and Cook's distances.

    Stateful transforms such as `center` keep their full-sample parameters. For a row of leverage
    one, Cook's distance is NaN, as are the leave-one-out coefficients that only that row
    identifies.

    Args:
        fit: A fit by `ols`.

    Returns:
        The diagnostics of each input row.

    Raises:
        TypeError: If `fit` is not a linear least-squares fit.
        ValueError: If `fit` has no terms, or too many fixed effects for exact leverages.

    Example:
        >>> from jaxreg import ols
        >>> fit = ols("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 4, 8]}, vcov="iid")
        >>> influence(fit).leverage.round(2)
        array([0.7, 0.3, 0.3, 0.7])
    """
    require_ols(fit, "influence")
    sample, estimates = fit.sample, fit.estimates
    if not fit.terms:
        raise ValueError("influence needs a fit with at least one term besides fixed effects.")
    row_influence = run_in_worker(
        lambda: RowInfluence.from_problem(LinearProblem.from_sample(sample).add_leverage())
    )
    group = sample.row_groups
    (deleted_residuals,) = row_influence.get_corrected_residuals(1)
    leverage = row_influence.leverage
    coef = estimates.coef[group] - (row_influence.influence_values * deleted_residuals).T
    if (has_unit_leverage := leverage == 1).any():
        variance_shares = row_influence.influence_values**2 / sample.row_weights
        is_unidentified = (
            _NEGLIGIBLE**2 * sum_by_group(sample, variance_shares)[group[has_unit_leverage]]
            < variance_shares[:, has_unit_leverage].T
        )
        coef[has_unit_leverage] = np.where(is_unidentified, np.nan, coef[has_unit_leverage])
    scale = (estimates.sigma**2 * (estimates.nobs - estimates.df_resid))[group]
    distance = np.where(
        has_unit_leverage,
        np.nan,
        divide_or_nan(sample.row_weights * deleted_residuals**2 * leverage, scale),
    )
    return Influence(fit, *map(freeze_array, (leverage, distance, coef)))


def sum_by_group(sample: Sample, values: Any) -> Float[np.ndarray, "g m"]:
    """Sum each of the `m` arrays in `values` over the fitted rows of each group."""
    kept = sample.kept_rows
    sum_groups = make_group_sum(sample.row_groups[kept], sample.group_count)
    return np.stack([sum_groups(row[kept]) for row in values], axis=1)
