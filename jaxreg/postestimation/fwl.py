"""The Frisch-Waugh-Lovell theorem: a coefficient as the slope between two residuals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.data.model_spec import ColumnRoles
from jaxreg.data.problem import LinearProblem
from jaxreg.estimators.least_squares import fit_problem, read_model, warn_about_fit
from jaxreg.kernels.least_squares import rowwise
from jaxreg.kernels.options import SolveOptions
from jaxreg.postestimation.terms import find_columns
from jaxreg.results.estimates import compute_t_tests, freeze_array
from jaxreg.results.fit import Fit
from jaxreg.results.report import Report
from jaxreg.results.tables import Table, TextColumn, drop_single_group_axis, make_group_table


@dataclass(frozen=True, eq=False, repr=False)
class FWL(Report):
    """The Frisch-Waugh-Lovell decomposition that `fwl` returns.

    `coef`, `se` and `partial_corr` have one entry per focus term, with a leading group axis under
    `by=`.

    Attributes:
        fit: The full model.
        terms: The names of the focus terms.
        coef: Their coefficients in the full model.
        se: Their standard errors in the full model.
        partial_corr: The correlation of the outcome and each focus term, given all other terms.
        outcome_residuals: The residuals of the outcome on the controls, per input row; NaN for rows
            that were not fitted.
        focus_residuals: The same for the focus terms, one column each.

    Example:
        >>> data = {"x": [0, 1, 2, 3, 4], "z": [1, 0, 1, 0, 1], "y": [1, 3, 4, 8, 9]}
        >>> fwl("y ~ x + z", data, focus="x").focus_residuals[:2, 0].round(2)
        array([-2., -1.])
    """

    fit: Fit
    terms: list[str]
    coef: Float[np.ndarray, "*g f"]
    se: Float[np.ndarray, "*g f"]
    partial_corr: Float[np.ndarray, "*g f"]
    outcome_residuals: Float[np.ndarray, " n"]
    focus_residuals: Float[np.ndarray, "n f"]

    def tidy(self, level: float = 0.95) -> Table:
        """Return the focus terms' t tests, with intervals at `level`, and `partial_corr`."""
        coef, se, correlation = np.atleast_2d(self.coef, self.se, self.partial_corr)
        indices = [self.fit.terms.index(term) for term in self.terms]
        columns = {
            "term": TextColumn.cycle(self.terms, len(coef)),
            **compute_t_tests(coef, se, self.fit.term_df[:, indices], level),
        }
        return make_group_table(
            self.fit.sample, columns | {"partial_corr": correlation}, len(self.terms)
        )


def fwl(
    formula: str,
    data: Any,
    focus: str | Sequence[str],
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    vcov: str | None = None,
    cluster: str | Sequence[str] | None = None,
    *,
    lags: int | None = None,
    order: str | None = None,
    df: str = "effective",
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> FWL:
    """Partial the controls out of the outcome and the `focus` terms.

    The controls are the formula's other terms and its fixed effects. Regressing the outcome's
    residuals on the focus terms' residuals gives the full model's coefficients. The standard errors
    are the full model's.

    Args:
        formula: The full model, as in `ols`.
        data: A pandas, Polars or Arrow table, or a dict of columns.
        focus: The names of the terms or coefficients of interest.
        by: The columns whose combinations are fitted separately.
        weights: A column of precision weights.
        vcov: "iid", "HC0" to "HC3", or "NW" for Newey-West errors. The default is as in `ols`.
        cluster: One or two columns, for clustered errors, as in `ols`.
        lags: The maximum lag for `vcov="NW"`. The default is that of `ols`.
        order: The time column for `vcov="NW"`. The default is the row order.
        df: "effective" for each estimate's own degrees of freedom under robust errors, or
            "conventional" for rows minus terms, or clusters minus one.
        functions: Additional elementwise functions that a formula may call, by name.

    Returns:
        The residuals, and the focus terms' coefficients and partial correlations.

    Raises:
        ValueError: If `focus` is empty or names a term that is not in `formula`.

    Example:
        >>> data = {"x": [0, 1, 2, 3, 4], "z": [1, 0, 1, 0, 1], "y": [1, 3, 4, 8, 9]}
        >>> fwl("y ~ x + z", data, focus="x").coef.round(2)
        array([2.1])
    """
    roles = ColumnRoles.from_arguments(by, weights, cluster, order, can_absorb_slopes=True)
    sample, covariance = read_model(formula, data, roles, functions, vcov, lags, df)
    focus_columns, k = find_columns(sample.design, focus), len(sample.design.names)
    problem = LinearProblem.from_sample(sample)
    fit = fit_problem(problem, covariance)
    warn_about_fit(fit)
    controls = [j for j in range(k) if j not in focus_columns]
    partialled, residuals = problem.select_columns(controls, [k, *focus_columns]).solve_per_row(
        rowwise.compute_residuals, 1 + len(focus_columns)
    )

    # s'My / sqrt(s'Ms y'My) is t / sqrt(t^2 + df), with the classical t statistic.
    classical = problem.solve(SolveOptions("iid", include_description=True))
    coef, residual_df = fit.estimates.coef[:, focus_columns], fit.estimates.df_resid[:, None]
    with np.errstate(invalid="ignore"):
        correlation = coef / np.sqrt(coef**2 + residual_df * classical.se[:, 0, focus_columns] ** 2)
    # In a perfect fit the correlation is 1 or -1 if the fit needs the term, and otherwise 0 / 0.
    is_needed = (partialled.rss[:, 0] > 0) & (len(focus_columns) == 1)
    correlation[(fit.estimates.rss == 0) & ~is_needed] = np.nan
    coef, se, correlation = (
        drop_single_group_axis(sample, freeze_array(a))
        for a in (coef, fit.estimates.se[:, focus_columns], correlation)
    )
    terms = [fit.terms[j] for j in focus_columns]
    return FWL(fit, terms, coef, se, correlation, freeze_array(residuals)[0], residuals[1:].T)
