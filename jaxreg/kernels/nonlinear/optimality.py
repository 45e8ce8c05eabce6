"""The final check for any optimizer: the Gauss-Newton regression of residuals on the Jacobian.

Its rank determines which parameters are identified, its covariance is that of the parameters,
and its explained sum of squares is zero at an optimum.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.kernels.linalg import (
    factor_ldl,
    get_diagonal,
    invert_independent,
    mask_covariance,
    multiply_vector,
)
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult
from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.status import Status
from jaxreg.kernels.tiles import AbsorbedEffects
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import get_namespace, matmul

# An interval that is too short by this factor covers 91% instead of 95%.
_MAX_ERROR_RATIO = 1.15
_MAX_RELATIVE_STEP = 3e-3  # of a parameter, by Newton's method at a strict minimum


def diagnose_optimum(model: Model, jobs: DescentJob, optimum: OptimizeResult) -> OptimizeResult:
    """Return `optimum` with its active bounds, their effect on errors, and its strictness."""
    xp, theta = get_namespace(optimum.theta), optimum.theta
    at_bound = active_bounds = has_invalid_error = (theta <= jobs.lower) | (theta >= jobs.upper)
    if xp is not np or at_bound.any():
        active_bounds, has_invalid_error = _analyze_bounds(jobs, optimum, at_bound)
    is_strict = optimum.is_optimal & ~optimum.is_flat & (optimum.rank == model.k)
    if xp is not np or not is_strict.all() or at_bound.any():
        is_strict = _is_strict_minimum(model, optimum, active_bounds)
    return optimum._replace(
        is_strict=is_strict,
        active_bounds=active_bounds,
        has_invalid_error=has_invalid_error,
        loss_precision=jobs.loss_precision,
    )


def compute_bread(optimum: OptimizeResult, is_fixed: Any) -> Float[Any, "g k k"]:
    """Return the inverse of J'J, with zeros for the parameters in the mask `is_fixed`."""
    xp = get_namespace(is_fixed)
    inverse, _ = invert_independent(optimum.gram, xp.where(is_fixed, np.inf, optimum.pivot_floor))
    return matmul(matmul(optimum.basis, inverse), optimum.basis.mT)


def _analyze_bounds(jobs: DescentJob, optimum: OptimizeResult, at_bound: Any) -> tuple[Any, Any]:
    """Return the bounds that constrain the fit, and the parameters whose errors they invalidate.

    A bound does not constrain a parameter that the others can replace, as `a` in `a * b * x`.
    """
    xp, gram, floor = get_namespace(at_bound), optimum.gram, optimum.pivot_floor
    inverse, _ = invert_independent(gram, xp.where(at_bound, np.inf, floor))
    squares, is_fixed = get_diagonal(gram), jobs.lower == jobs.upper
    unexplained = squares - (matmul(gram, inverse) * gram).sum(-1)
    is_replaceable = (squares > floor) & (
        unexplained < get_tolerances(gram.dtype).converged * squares
    )
    active_bounds = at_bound & (is_fixed | ~is_replaceable)
    conditional, marginal = (
        get_diagonal(compute_bread(optimum, mask)) for mask in (active_bounds, is_fixed)
    )
    return active_bounds, ~active_bounds & (marginal > _MAX_ERROR_RATIO**2 * conditional)


def _is_strict_minimum(model: Model, optimum: OptimizeResult, active_bounds: Any) -> Any:
    """Return whether the Hessian is clearly positive definite, and a Newton step negligible.

    Along a curve of equal minima, a pivot is not zero but proportional to the remaining gradient.
    Near a minimum that is only a limit, the Newton step stays comparable to the parameter.
    """
    xp, tolerance = get_namespace(optimum.rss), get_tolerances(optimum.rss.dtype)
    floor = xp.where(active_bounds, np.inf, tolerance.converged * get_diagonal(optimum.gram))
    transform, inverse_pivots = factor_ldl(optimum.hessian, floor, unroll=False)
    projected = multiply_vector(transform.mT, optimum.gradient)
    reductions = projected * projected * inverse_pivots  # by a Newton step, per direction
    decrement = reductions.sum(1, keepdims=True)
    noise = 100 * xp.sqrt((decrement - reductions) * optimum.rounding_squares[:, -1:])
    noise += (tolerance.flat * optimum.rss + optimum.reduction_tolerance)[:, None]
    magnitude = xp.maximum(abs(optimum.theta), optimum.typical_size)
    is_curved = magnitude**2 > inverse_pivots * (noise + reductions / _MAX_RELATIVE_STEP**2)
    is_definite = (active_bounds | (inverse_pivots > 0) & (is_curved | model.linear[None])).all(1)
    # A descent stops at a singular Jacobian, shortly before its usual tolerance.
    is_converged = decrement[:, 0] <= 100 * optimum.reduction_tolerance
    return is_definite & is_converged & (optimum.rss < np.inf)


def get_column_rounding_scales(optimum: OptimizeResult) -> AbsorbedEffects:
    """Return the rounding level of each column, for the regression's rank decision.

    The `is_flat` term covers a curve that converges to a step function: the optimizer stops just
    short of the limit, which leaves tiny nonzero Jacobian entries in the other rows.
    """
    zeros, dtype = 0 * optimum.steps, optimum.rss.dtype
    return AbsorbedEffects(
        optimum.rounding_squares,
        zeros,
        zeros,
        optimum.is_flat.astype(dtype) * get_tolerances(dtype).flat ** 1.5,
    )


class Inference(NamedTuple):
    """The outputs of the Gauss-Newton regression, or of the fit. `vcov` may be None."""

    coef: Any
    status: Any
    rank: Any
    rss: Any
    vcov: Any


def use_known_variance(regression: Inference, bread: Float[Any, "g k k"]) -> Inference:
    """Return `regression` for an error variance of one, which needs no residuals."""
    xp, status = get_namespace(bread), regression.status
    needs_residuals = (status == Status.NO_RESIDUAL_DF) | (status == Status.PERFECT_FIT)
    return regression._replace(
        status=xp.where(needs_residuals, np.int8(Status.OK), status),
        vcov=mask_covariance(bread, xp.isnan(regression.coef)),
    )


def check_optimum(
    optimum: OptimizeResult, regression: Inference, rss: Any, shared_count: Any = 0
) -> Inference:
    """Return the fit's estimates and status. `rss` is that of the regressed residuals.

    The regression omits the active bounds and `shared_count` shared parameters.
    """
    xp, status, active_bounds = get_namespace(rss), regression.status, optimum.active_bounds
    is_singular = regression.rank + shared_count < (~active_bounds).sum(1)
    tolerance = get_tolerances(rss.dtype).converged * rss + optimum.reduction_tolerance
    is_optimal = (rss - regression.rss <= tolerance) & (optimum.is_optimal | is_singular)
    # These codes describe the data, so they take precedence over the optimizer's outcome.
    is_terminal = (status != Status.OK) & (status <= Status.TOO_FEW_ROWS)
    is_strict = (
        optimum.is_strict & ~is_terminal & (is_singular | optimum.is_flat | ~optimum.is_optimal)
    )
    # An extreme outlier can make a robust loss too large to resolve the other rows.
    is_resolved = (optimum.rss - optimum.rss_rounding) * get_tolerances(rss.dtype).negligible <= rss
    failed = ~((is_optimal | is_strict) & is_resolved | is_terminal)
    for mask, code in (
        (active_bounds.any(1) & ~is_singular & ~is_terminal, Status.AT_BOUND),
        (is_strict & is_singular, Status.SINGULAR_JACOBIAN),
        (failed, Status.NOT_CONVERGED),
    ):
        status = xp.where(mask, np.int8(code), status)
    # The regression does not test a parameter at a bound, nor a fit that has not converged.
    is_untested = (active_bounds | (failed | is_strict)[:, None]) & xp.isfinite(regression.rss)[
        :, None
    ]
    vcov = regression.vcov
    if vcov is not None:
        vcov = mask_covariance(vcov, failed[:, None] | optimum.has_invalid_error | active_bounds)
    coef = xp.where(xp.isfinite(regression.coef) | is_untested, optimum.theta, np.nan)
    return regression._replace(coef=coef, status=status, vcov=vcov)
