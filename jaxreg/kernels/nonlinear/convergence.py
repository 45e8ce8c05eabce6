"""Convergence checks, variable projection and basis changes, after each pass over the rows.

The optimizer updates coordinates `u`, where `theta = origin + basis @ u`. The basis starts as the
identity. If the Gram matrix cannot resolve two columns, as for `a + b * timestamp`, the basis is
replaced by one that orthogonalizes them. A bounded parameter always equals its coordinate.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.linalg import dot, factor_ldl, get_diagonal, multiply_vector, select_groups
from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.nonlinear.normal_equations import NormalEquations
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import (
    clip,
    get_namespace,
)

_MAX_REBASES = 3
_MAX_PROJECTIONS = 4  # consecutive
_NEWTON_THRESHOLD = 0.1  # use the full Hessian if predicted reduction / RSS is below this


class DescentJob(NamedTuple):
    """The inputs of one local descent: a problem, a start, bounds and a step limit."""

    first_tile: Int[Any, "*q"]
    tile_count: Int[Any, "*q"] | None  # None means one tile
    start: Float[Any, "*q k"]  # NaN for a linear parameter without a start
    lower: Float[Any, "*q k"]
    upper: Float[Any, "*q k"]
    typical_size: Float[Any, "*q k"]  # each parameter's magnitude inferred from data, or zero
    max_steps: Int[Any, "*q"]
    loss_precision: Float[Any, "*q"] | None = None  # see `loss.py`

    @staticmethod
    def from_starts(count: int, start: Any, lower: Any, upper: Any, max_steps: int) -> "DescentJob":
        """Return jobs for `count` single-tile problems. The vectors broadcast to `(count, k)`."""
        xp: Any = start.__array_namespace__()
        start, lower, upper = (
            xp.broadcast_to(a, (count, a.shape[-1])) for a in (start, lower, upper)
        )
        first_tiles = xp.arange(count, dtype=np.int32)
        step_limits = xp.full(count, max_steps, np.int32)
        return DescentJob(first_tiles, None, start, lower, upper, xp.zeros_like(start), step_limits)


class OptimizeResult(NamedTuple):
    """The best point of a descent."""

    theta: Float[Any, "*q k"]
    rss: Float[Any, "*q"]  # infinite if the model was not finite at any point
    rss_rounding: Float[Any, "*q"]  # bound on the rounding error of `rss`
    reduction_tolerance: Float[Any, "*q"]  # largest predicted reduction allowed at an optimum
    is_optimal: Bool[Any, "*q"]  # first- and second-order conditions, in identified directions
    is_flat: Bool[Any, "*q"]  # whether some nonlinear parameter is unidentified
    rank: Int[Any, "*q"]  # number of parameters that are identified or at a bound
    # As `AbsorbedEffects.squares`, for the Jacobian and the residuals.
    rounding_squares: Float[Any, "*q k+1"]
    basis: Float[Any, "*q k k"]
    typical_size: Float[Any, "*q k"]  # copied from the job
    steps: Int[Any, "*q"]
    # In the coordinates of `basis`: J'r, J'J, and the Hessian of half the RSS.
    gradient: Float[Any, "*q k"]
    gram: Float[Any, "*q k k"]
    hessian: Float[Any, "*q k k"]
    # Set by `optimality.diagnose_optimum`, after all descents.
    is_strict: Any = None  # (*q): a strict minimum by the Hessian, whatever the Jacobian's rank
    active_bounds: Any = None  # (*q, k): counted as fixed in the covariance
    has_invalid_error: Any = None  # (*q, k): much more uncertain if the active bounds are released
    loss_precision: Any = None  # (*q)

    def reject(self, mask: Any) -> "OptimizeResult":
        """Return a copy that fails the final check where `mask` is set, whatever its rank."""
        tolerance = get_namespace(self.rss).where(mask, -np.inf, self.reduction_tolerance)
        is_strict = None if self.is_strict is None else self.is_strict & ~mask
        return self._replace(
            is_optimal=self.is_optimal & ~mask, is_strict=is_strict, reduction_tolerance=tolerance
        )

    def reorder(self, order: np.ndarray) -> "OptimizeResult":
        """Return the result for the parameters `theta[order]`."""
        vectors = "theta", "typical_size", "gradient", "active_bounds", "has_invalid_error"
        matrices = "basis", "gram", "hessian"
        return self._replace(
            rounding_squares=self.rounding_squares[..., [*order, -1]],
            **{name: getattr(self, name)[..., order] for name in vectors},
            **{name: getattr(self, name)[..., order[:, None], order] for name in matrices},
        )

    @property
    def pivot_floor(self) -> Float[Any, "*q k"]:
        """The pivots of `gram` or `hessian` below which a direction is not identified."""
        squares = multiply_vector((self.basis * self.basis).mT, self.rounding_squares[..., :-1])
        return squares * get_tolerances(self.rss.dtype).collinear ** 2


class SolverState(NamedTuple):
    """The loop state of a descent, apart from the optimizer's own state."""

    u: Float[Array, "*q k"]
    origin: Float[Array, "*q k"]
    basis: Float[Array, "*q k k"]
    best: OptimizeResult
    best_predicted_reduction: Float[Array, "*q"]
    stalled_checks: Int[Array, "*q"]  # convergence checks since `best` improved
    projection_count: Int[Array, "*q"]
    rebase_count: Int[Array, "*q"]
    done: Bool[Array, "*q"]

    @staticmethod
    def from_job(job: DescentJob, linear: Bool[np.ndarray, " k"]) -> "SolverState":
        xp, (*batch, k) = get_namespace(job.start), job.start.shape
        u = clip(
            xp.where(
                xp.broadcast_to(linear, job.start.shape) & ~xp.isfinite(job.start), 0, job.start
            ),
            job.lower,
            job.upper,
        )
        zero, zero_count, false = (
            xp.zeros(batch, u.dtype),
            xp.zeros_like(job.max_steps),
            xp.zeros(batch, bool),
        )
        basis = xp.broadcast_to(np.eye(k, dtype=u.dtype), (*batch, k, k))
        rounding_squares = xp.zeros((*batch, k + 1), u.dtype)
        best = OptimizeResult(
            u,
            zero + np.inf,
            zero,
            zero,
            false,
            false,
            zero_count,
            rounding_squares,
            basis,
            job.typical_size,
            zero_count,
            xp.zeros_like(u),
            xp.zeros_like(basis),
            xp.zeros_like(basis),
        )
        return SolverState(
            u, xp.zeros_like(u), basis, best, zero, zero_count, zero_count, zero_count, false
        )

    def get_parameters(self, u: Float[Array, "*q k"]) -> Float[Array, "*q k"]:
        return self.origin + multiply_vector(self.basis, u)

    def is_cold(self, job: DescentJob) -> Bool[Array, "*q"]:
        """Return whether the linear parameters still lack values."""
        is_first_pass = (self.best.rss == np.inf) & (self.projection_count == 0)
        return is_first_pass & get_namespace(self.u).isnan(job.start).any(-1)

    def get_loss_precision(self, job: DescentJob) -> Float[Array, "*q"] | None:
        """Return the precision for the next pass. Least squares fills in the missing starts."""
        if job.loss_precision is None:
            return None
        return get_namespace(self.u).where(self.is_cold(job), 0, job.loss_precision)


class QuadraticModel(NamedTuple):
    """The quadratic model of RSS / 2 around `u`, without the directions at active bounds."""

    should_step: Bool[Array, "*q"]  # whether the optimizer takes a step in this pass
    should_reset: Bool[Array, "*q"]  # whether a basis change invalidated the optimizer state
    value: Float[Array, "*q"]
    gradient: Float[Array, "*q k"]
    curvature: Float[Array, "*q k k"]


class OptimizerSchedule(NamedTuple):
    """How optimizer steps and convergence checks alternate."""

    uses_variable_projection: bool  # whether linear parameters are solved for between steps
    steps_per_check: int
    max_stalled_checks: int  # checks without improvement before the descent stops


def is_bounded(job: DescentJob) -> Bool[Array, "*q k"]:
    return (job.lower > -np.inf) | (job.upper < np.inf)


class _PointAnalysis(NamedTuple):
    """Quantities derived from the normal equations at one point."""

    result: OptimizeResult
    is_finite: Bool[Array, "*q"]
    predicted_reduction: Float[Array, "*q"]  # of the RSS, by a Gauss-Newton step
    rounding_floor: Float[Array, "*q"]  # the reduction attributable to rounding error
    transform: Float[Array, "*q k k"]  # orthogonalizes the columns (from the LDL factorization)
    coefficients: Float[Array, "*q k"]  # of the residuals on the orthogonalized columns
    is_unresolved: Bool[Array, "*q k"]  # numerically collinear with earlier columns
    gradient: Float[Array, "*q k"]
    curvature: Float[Array, "*q k k"]


def _analyze_point(
    model: Model, state: SolverState, job: DescentJob, equations: NormalEquations
) -> _PointAnalysis:
    rss, gradient, gram, hessian_correction, squares, loss_gram = equations
    xp = get_namespace(rss)
    k, tolerance, eps = model.k, get_tolerances(rss.dtype), float(np.finfo(rss.dtype).eps)
    theta, basis, squared_norms = state.get_parameters(state.u), state.basis, get_diagonal(gram)

    # A column is aliased if it is rounding error, or if its parameter's effect is negligible.
    magnitude = xp.maximum(abs(theta), job.typical_size)
    column_squares, outcome_squares = squares[..., :k], squares[..., k]
    negligible_rss = tolerance.flat**2 * rss + tolerance.collinear**2 * outcome_squares
    flat_floor = xp.where(
        ~model.linear & (magnitude > 0), negligible_rss[..., None] / (magnitude * magnitude), 0
    )
    pivot_floor = multiply_vector(
        (basis * basis).mT, tolerance.collinear**2 * column_squares + flat_floor
    )
    active_bounds = (theta <= job.lower) & (gradient <= 0) | (theta >= job.upper) & (gradient >= 0)
    is_free = ~active_bounds & (squared_norms > pivot_floor)
    transform, inverse_pivots = factor_ldl(
        gram, xp.where(active_bounds, np.inf, pivot_floor), unroll=False
    )
    is_independent, orthogonal_gradient = (
        inverse_pivots > 0,
        multiply_vector(transform.mT, gradient),
    )
    predicted_reduction = dot(orthogonal_gradient * inverse_pivots, orthogonal_gradient)
    hessian = (gram if loss_gram is None else loss_gram) - basis.mT @ hessian_correction @ basis
    hessian_transform, inverse_hessian_pivots = factor_ldl(
        hessian, xp.where(is_independent, 0, np.inf).astype(rss.dtype), unroll=False
    )
    is_convex = ((inverse_hessian_pivots > 0) | ~is_independent).all(-1)
    optimality_gap = predicted_reduction
    if model.loss == "poisson":  # near a mean of zero, the weight 1 / mean hides the gradient
        projected = multiply_vector(hessian_transform.mT, gradient)
        optimality_gap = xp.maximum(
            optimality_gap, dot(projected * inverse_hessian_pivots, projected)
        )

    cancellation_squares = outcome_squares + xp.maximum(
        dot(theta * column_squares, theta), squares[..., k + 1]
    )
    rounding_floor = eps**2 * cancellation_squares
    reduction_tolerance = (
        tolerance.optimal**2 * rss + 256 * rounding_floor + tolerance.collinear**2 * outcome_squares
    )
    result = OptimizeResult(
        theta=theta,
        rss=rss,
        rss_rounding=32 * eps * rss + 2 * xp.sqrt(rss) * xp.sqrt(rounding_floor) + rounding_floor,
        reduction_tolerance=reduction_tolerance,
        is_optimal=(optimality_gap <= reduction_tolerance)
        & (is_convex | (rss <= reduction_tolerance)),
        is_flat=(~is_independent & ~active_bounds & ~model.linear).any(-1),
        rank=(is_independent | active_bounds).sum(-1, job.max_steps.dtype),
        # The final rank decision is slightly stricter, so an aliased column stays aliased.
        rounding_squares=xp.concatenate(
            [
                column_squares + flat_floor * (10 / tolerance.collinear**2),
                cancellation_squares[..., None],
            ],
            -1,
        ),
        basis=basis,
        typical_size=job.typical_size,
        steps=state.best.steps,
        gradient=gradient,
        gram=gram,
        hessian=hessian,
    )
    # The variance of a coefficient on an underflowing column would overflow.
    is_underflowing = (
        model.linear & (squared_norms > 0) & (squared_norms < tolerance.min_sum_of_squares**0.8)
    )
    resolution = tolerance.max_inflation**-2 * squared_norms
    uses_newton = (
        is_convex
        & (predicted_reduction < _NEWTON_THRESHOLD * rss)
        & (is_independent | ~is_free).all(-1)
    )
    return _PointAnalysis(
        result=result,
        is_finite=xp.isfinite(rss + squared_norms.sum(-1) + predicted_reduction)
        & ~is_underflowing.any(-1),
        predicted_reduction=predicted_reduction,
        rounding_floor=rounding_floor,
        transform=transform,
        coefficients=orthogonal_gradient * inverse_pivots,
        is_unresolved=is_free
        & (pivot_floor < resolution)
        & (~is_independent | (inverse_pivots * resolution > 1)),
        gradient=xp.where(is_free, -gradient, 0),
        curvature=xp.where(
            is_free[..., None, :] & is_free[..., None], select_groups(uses_newton, hessian, gram), 0
        ),
    )


def _project_linear_parameters(
    model: Model,
    state: SolverState,
    job: DescentJob,
    equations: NormalEquations,
    point: _PointAnalysis,
) -> tuple[Array, ...]:
    """Return the variable projection step, the RSS after it, and whether to take it."""
    xp = get_namespace(state.u)
    solution = multiply_vector(point.transform, xp.where(model.linear, point.coefficients, 0))
    best_rss = state.best.rss
    step = xp.where(model.linear, clip(solution, job.lower - state.u, job.upper - state.u), 0)
    reduction = dot(step, 2 * equations.gradient - multiply_vector(equations.gram, step))
    projected_rss = equations.rss - reduction
    distance_to_best = xp.where(best_rss < np.inf, abs(best_rss - projected_rss), 0)
    min_reduction = (
        xp.where(state.projection_count > 0, equations.rss / 100, distance_to_best / 4)
        + point.result.rss_rounding
    )
    can_improve = (
        projected_rss < best_rss + get_tolerances(projected_rss.dtype).optimal * equations.rss
    )
    return (
        step,
        projected_rss,
        point.is_finite
        & (reduction > min_reduction)
        & can_improve
        & (state.projection_count < _MAX_PROJECTIONS),
    )


def _rebase_state(state: SolverState, job: DescentJob, point: _PointAnalysis) -> SolverState:
    """Orthogonalize the unresolved columns of the basis, keeping `theta` unchanged."""
    xp, theta, identity = (
        get_namespace(state.u),
        point.result.theta,
        np.eye(state.u.shape[-1], dtype=bool),
    )
    basis_change = xp.where(
        point.is_unresolved[..., None, :] & ~is_bounded(job)[..., None] & ~identity,
        point.transform,
        identity,
    )
    u, basis = xp.where(is_bounded(job), theta, 0), state.basis @ basis_change
    return state._replace(
        u=u,
        origin=theta - multiply_vector(basis, u),
        basis=basis,
        rebase_count=state.rebase_count + 1,
    )


def check_convergence(
    model: Model,
    schedule: OptimizerSchedule,
    state: SolverState,
    job: DescentJob,
    equations: NormalEquations,
) -> tuple[SolverState, QuadraticModel]:
    """Update the best point, test for convergence, and choose the next action.

    In order of priority, the action is a variable projection, a basis change or an optimizer step.
    """
    point = _analyze_point(model, state, job, equations)
    xp, rss = get_namespace(equations.rss), equations.rss
    tolerance = get_tolerances(equations.rss.dtype)
    is_near_best = point.is_finite & (rss <= state.best.rss + state.best.rss_rounding)
    is_better = is_near_best & (
        (rss < state.best.rss - state.best.rss_rounding)
        | (point.predicted_reduction < state.best_predicted_reduction)
    )
    # A gain that may be the point's own rounding error is none.
    is_better &= rss + point.result.rss_rounding <= state.best.rss + 4 * state.best.rss_rounding
    is_cold = state.is_cold(job) if model.loss != "squared" else np.False_
    is_better &= ~is_cold
    best = select_groups(is_better, point.result, state.best)

    step, projected_rss, should_project = _project_linear_parameters(
        model, state, job, equations, point
    )
    if not schedule.uses_variable_projection:  # project only to fill in missing starts
        should_project &= (best.steps == 0) & xp.isnan(job.start).any(-1)
    # An IRLS step lowers a robust loss, but can raise the Poisson deviance.
    should_project = should_project & (model.loss != "poisson") | is_cold & point.is_finite
    should_rebase = (
        is_near_best
        & ~should_project
        & point.is_unresolved.any(-1)
        & (state.rebase_count < _MAX_REBASES)
    )
    should_rebase &= model.units is not None or bool(model.linear.all())
    # With max_steps == 0 the projected RSS ranks a start, unless cancellation made it inaccurate.
    is_ranking_only = (
        should_project & (job.max_steps == 0) & (projected_rss > tolerance.optimal * rss)
    )
    is_ranking_only &= ~is_cold | (model.loss == "poisson")
    is_ranking_only &= ~(point.is_unresolved & model.linear).any(-1)
    best = select_groups(
        is_ranking_only,
        point.result._replace(theta=state.get_parameters(state.u + step), rss=projected_rss),
        best,
    )
    should_project &= ~is_ranking_only

    stalled_checks = xp.where(is_better, 0, state.stalled_checks + 1)
    target_tolerance = (
        tolerance.converged if schedule.uses_variable_projection else tolerance.optimal / 10
    )
    should_stop = is_near_best & (
        point.predicted_reduction <= target_tolerance**2 * rss + point.rounding_floor
    ) | (best.steps >= job.max_steps)
    should_stop |= stalled_checks > xp.where(
        best.is_optimal & schedule.uses_variable_projection, 2, schedule.max_stalled_checks
    )
    should_stop |= ~point.is_finite & (
        (best.rss == np.inf) | (not schedule.uses_variable_projection)
    )
    done = state.done | should_stop & ~should_project & ~should_rebase
    should_step = ~(done | should_project | should_rebase)
    best = best._replace(steps=best.steps + should_step * np.int32(schedule.steps_per_check))
    next_state = select_groups(should_rebase, _rebase_state(state, job, point), state)
    next_state = next_state._replace(
        u=xp.where(
            should_project[..., None], clip(state.u + step, job.lower, job.upper), next_state.u
        ),
        best=select_groups(state.done, state.best, best),
        best_predicted_reduction=xp.where(
            is_better, point.predicted_reduction, state.best_predicted_reduction
        ),
        stalled_checks=xp.where(should_project, state.stalled_checks, stalled_checks),
        projection_count=xp.where(should_project, state.projection_count + 1, 0),
        done=done,
    )
    value = xp.where(point.is_finite, rss / 2, np.inf)
    return next_state, QuadraticModel(
        should_step, should_rebase, value, point.gradient, point.curvature
    )
