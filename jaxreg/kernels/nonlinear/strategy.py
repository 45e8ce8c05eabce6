"""The outer loops of a fit, around a solver of separate problems. They are portable."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult, SolverState
from jaxreg.kernels.nonlinear.loss import TUNING_CONSTANTS
from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.nonlinear.optimality import diagnose_optimum
from jaxreg.kernels.nonlinear.shared import solve_jointly
from jaxreg.runtime.namespace import fori_loop, get_namespace, stop_gradient

Solver = Callable[[DescentJob], OptimizeResult]

# A fixed count, unlike a convergence test, leaves the estimates differentiable.
_SCALE_ROUNDS = 8
_RESTART_ROUND = 4  # outliers may have led least squares to another local minimum


def find_optimum(
    model: Model, shared: tuple[int, ...], solve: Solver, jobs: DescentJob
) -> OptimizeResult:
    """Solve `jobs`, jointly if any parameter is `shared`, and diagnose the result."""
    if not shared:
        return diagnose_optimum(model, jobs, solve(jobs))
    xp = get_namespace(jobs.start)
    results = solve_jointly(solve, shared, jobs, SolverState.from_job(jobs, model.linear).best)
    # A group's own sums decide only on its local parameters, and prove no joint minimum strict.
    is_shared = np.isin(np.arange(model.k), shared)[None]
    lower, upper = (xp.where(is_shared, results.theta, bound) for bound in (jobs.lower, jobs.upper))
    optimum = diagnose_optimum(model, jobs._replace(lower=lower, upper=upper), results)
    at_bound = (results.theta <= jobs.lower) | (results.theta >= jobs.upper)
    active_bounds = xp.where(is_shared, at_bound, optimum.active_bounds)
    return optimum._replace(
        is_strict=xp.zeros_like(optimum.is_strict),
        active_bounds=active_bounds,
        has_invalid_error=optimum.has_invalid_error
        | (active_bounds & is_shared).any(1, keepdims=True),
    )


def iterate_loss_scale(
    model: Model,
    solve: Solver,
    estimate_scale: Callable[[OptimizeResult], Float[Any, " g"]],
    jobs: DescentJob,
) -> OptimizeResult:
    """Alternate between a fit and the scale of its residuals, beginning with least squares."""
    xp = get_namespace(jobs.start)

    def run_round(index: Any, carry: Any) -> Any:
        start, precision, _ = carry
        start = xp.where(index == _RESTART_ROUND, stop_gradient(jobs.start), start)
        optimum = solve(jobs._replace(start=start, loss_precision=precision))
        scale = TUNING_CONSTANTS[model.loss] * estimate_scale(optimum)
        estimate = xp.where(scale > 0, 1 / xp.where(scale > 0, scale, 1) ** 2, precision)
        # A scale that still falls quickly is far too large, and one that is too small does no harm.
        growth = estimate / xp.where(precision > 0, precision, np.inf) / 2
        factor = xp.where(index < _RESTART_ROUND, xp.clip(growth, 1, 10) ** 4, 1)
        is_diverging = (growth > 2) & (optimum.rss > optimum.reduction_tolerance)
        optimum = optimum.reject(is_diverging & (index == _SCALE_ROUNDS - 1))
        start = xp.where((optimum.rss < np.inf)[:, None], optimum.theta, jobs.start)
        return stop_gradient(start), estimate * factor, optimum

    zeros = xp.zeros_like(jobs.start[:, 0])
    initial = SolverState.from_job(jobs, model.linear).best
    initial = initial._replace(
        is_strict=initial.is_flat,
        active_bounds=xp.zeros(jobs.start.shape, bool),
        has_invalid_error=xp.zeros(jobs.start.shape, bool),
        loss_precision=zeros,
    )
    return fori_loop(xp, _SCALE_ROUNDS, run_round, (stop_gradient(jobs.start), zeros, initial))[2]
