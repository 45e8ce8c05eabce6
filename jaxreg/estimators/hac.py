"""Newey-West (HAC) standard errors, from each row's influence on the coefficients."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jaxreg.data.problem import LinearProblem
from jaxreg.kernels.covariance.scores import Units
from jaxreg.kernels.least_squares import rowwise
from jaxreg.kernels.status import Status
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.results.estimates import Estimates


def compute_row_influence(
    problem: LinearProblem,
) -> tuple[Float[np.ndarray, "k kept"], Float[np.ndarray, " kept"]]:
    """Return the derivative of the coefficients by each fitted row's outcome, and the residuals."""
    _, values = problem.solve_per_row(rowwise.compute_influence, problem.source.term_count + 2)
    return values[1:-1, problem.sample.kept_rows], values[-1, problem.sample.kept_rows]


def apply_newey_west(problem: LinearProblem, estimates: Estimates, units: Units) -> Estimates:
    """Return `estimates` with a Newey-West covariance.

    `estimates` must have the errors of zero lags, which determine the terms that have a variance.
    """
    with np.errstate(all="ignore"):
        influence, residuals = compute_row_influence(problem)
        vcov, df = units.estimate_covariance(influence * residuals, estimates.df_resid)
        shares = units.compute_shares(influence, problem.sample.kept_weights)
        concentration = units.compute_concentration(shares)
    min_variance = get_tolerances(float).negligible * estimates.se**2
    is_degenerate = ~(vcov.diagonal(axis1=1, axis2=2) > min_variance) & (estimates.se > 0)
    estimates = replace(estimates, df=df, concentration=concentration)
    return estimates.replace_covariance(vcov).mask_errors(is_degenerate, Status.DEGENERATE_VARIANCE)
