"""Parameters that all problems share: a joint fit in time linear in the number of problems.

The joint Hessian is block diagonal with a border. Eliminating each problem's own parameters leaves
a small Schur complement in the shared ones. Everything here is portable.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.kernels.linalg import (
    dot,
    get_diagonal,
    invert_independent,
    multiply_vector,
    select_groups,
)
from jaxreg.kernels.nonlinear import damping
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import clip, get_namespace, matmul, while_loop

_MAX_ITERATIONS = 100
_MAX_STALLED_ITERATIONS = 10


class Elimination(NamedTuple):
    """The blocks of the inverse of a bordered matrix, with `s` shared parameters."""

    local_inverse: Float[Array, "g k k"]  # zero in the shared rows and columns
    response: Float[Array, "g k s"]  # of all of a problem's parameters to the shared ones
    complement: Float[Array, "s s"]
    pivot_floor: Float[Array, " s"]

    @staticmethod
    def from_blocks(
        matrices: Float[Array, "g k k"],
        pivot_floor: Float[Array, "g k"],
        is_used: Bool[Array, " g"],
        shared: tuple[int, ...],
    ) -> "Elimination":
        """Eliminate the local parameters. One whose `pivot_floor` is infinite is held fixed."""
        xp, k, indices = get_namespace(matrices), matrices.shape[-1], np.array(shared)
        matrices = xp.where(is_used[:, None, None] & xp.isfinite(matrices), matrices, 0)
        is_shared = np.isin(np.arange(k), indices)[None]
        inverse, _ = invert_independent(matrices, xp.where(is_shared, np.inf, pivot_floor))
        response = np.eye(k, dtype=matrices.dtype)[None, :, indices] - matmul(
            inverse, matrices[..., indices]
        )
        floor = pivot_floor + get_tolerances(matrices.dtype).negligible * get_diagonal(matrices)
        return Elimination(
            inverse,
            response,
            matmul(matrices[:, indices], response).sum(0),
            xp.where(is_used[:, None], floor, 0).sum(0)[indices],
        )

    def reduce(self, vectors: Float[Array, "g k"]) -> Float[Array, " s"]:
        return multiply_vector(self.response.mT, vectors).sum(0)

    def solve(self, vectors: Float[Array, "g k"]) -> Float[Array, "g k"]:
        """Solve the joint system. `vectors` holds each problem's part of the right side."""
        inverse, _ = invert_independent(self.complement, self.pivot_floor)
        step = multiply_vector(inverse, self.reduce(vectors))
        return multiply_vector(self.local_inverse, vectors) + dot(self.response, step[None, None])


class _JointState(NamedTuple):
    values: Float[Array, " s"]  # to try next; NaN leaves a parameter free in each problem
    start: Float[Array, "g k"]
    best: OptimizeResult
    optimizer: damping.MarquardtState
    gap: Float[Array, ""]  # the predicted reduction at `best`, relative to its tolerance
    iteration: Any
    stalled_count: Any


def solve_jointly(
    solve: Callable[[DescentJob], OptimizeResult],
    shared: tuple[int, ...],
    jobs: DescentJob,
    initial: OptimizeResult,
) -> OptimizeResult:
    """Minimize the total RSS by variable projection, with Levenberg-Marquardt on `shared`.

    `solve` minimizes each problem separately, and `initial` has an infinite RSS. Shared parameters
    without a start begin at the median of the separate estimates.
    """
    xp, indices = get_namespace(jobs.start), np.array(shared)
    lower, upper = jobs.lower[:, indices].max(0), jobs.upper[:, indices].min(0)
    k = jobs.start.shape[1]
    sources = np.array([shared.index(j) if j in shared else -1 for j in range(k)])

    def iterate(state: _JointState) -> _JointState:
        values = xp.where(sources >= 0, state.values[sources], np.nan)[None]
        start, low, high = (
            xp.where(xp.isnan(values), array, values)
            for array in (state.start, jobs.lower, jobs.upper)
        )
        trial = solve(jobs._replace(start=start, lower=low, upper=high))
        point, gap = _reduce_to_shared(trial, shared, jobs, state.values, lower, upper)
        is_lost = (trial.rss == np.inf) & (state.best.rss < np.inf)
        point = point._replace(value=xp.where(is_lost.any(), np.inf, point.value))
        slack = _sum_fitted(trial, trial.rss_rounding + trial.reduction_tolerance * trial.is_flat)
        update, optimizer = damping.take_step(state.optimizer, point, slack, True, False)
        is_accepted = (optimizer.best.params == state.values).all()
        best = select_groups(is_accepted, trial, state.best)
        is_progress = is_accepted & (
            (gap < state.gap / 2) | (point.value < state.optimizer.best.value - slack)
        )
        stepped = _JointState(
            clip(state.values + update, lower, upper),
            xp.where((best.rss < np.inf)[:, None], best.theta, jobs.start),
            best,
            optimizer,
            xp.where(is_accepted, gap, state.gap),
            state.iteration + 1,
            xp.where(is_progress, 0, state.stalled_count + 1).astype(np.int32),
        )
        medians = xp.where(
            xp.isnan(state.values), _find_medians(_select_identified(trial))[indices], state.values
        )
        started = state._replace(values=medians, iteration=state.iteration + 1)
        return select_groups(
            xp.isnan(state.values).any() & (state.iteration == 0), started, stepped
        )

    def should_continue(state: _JointState) -> Any:
        max_stalled = xp.where(state.gap <= 1, 1, _MAX_STALLED_ITERATIONS)
        is_running = (state.stalled_count < max_stalled) & (state.iteration < _MAX_ITERATIONS)
        return is_running & (state.gap > 1e-4)

    values, zero = clip(_find_medians(jobs.start)[indices], lower, upper), np.int32(0)
    optimizer = damping.initialize_state(values)
    state = _JointState(values, jobs.start, initial, optimizer, optimizer.best.value, zero, zero)
    state = while_loop(xp, should_continue, iterate, state)
    return state.best.reject(~(state.gap <= 1))


def _sum_fitted(results: OptimizeResult, values: Float[Array, " g"]) -> Float[Array, ""]:
    return get_namespace(values).where(results.rss < np.inf, values, 0).sum()


def _select_identified(results: OptimizeResult) -> Float[Array, "g k"]:
    """Return the identified optima or, if there is none, all finite points; NaN elsewhere."""
    xp, k = get_namespace(results.rss), results.theta.shape[1]
    is_identified = results.is_optimal & (results.rank == k)
    is_used = xp.where(is_identified.any(), is_identified, results.rss < np.inf)
    return xp.where(is_used[:, None], results.theta, np.nan)


def _find_medians(theta: Float[Array, "g k"]) -> Float[Array, " k"]:
    """Return an upper median, since the mean of two branches is on neither. NaN is skipped."""
    xp = get_namespace(theta)
    ranks = (~xp.isnan(theta)).sum(0, keepdims=True) // 2
    return xp.take_along_axis(xp.sort(theta, axis=0), ranks, 0)[0]


def _reduce_to_shared(
    results: OptimizeResult, shared: tuple[int, ...], jobs: DescentJob, *values_and_bounds: Any
) -> tuple[damping.Point, Float[Array, ""]]:
    """Return the quadratic model of the profiled RSS / 2, and the gap to its convergence."""
    xp, (values, lower, upper) = get_namespace(results.rss), values_and_bounds
    is_used = results.rss < np.inf
    is_held = (results.theta <= jobs.lower) | (results.theta >= jobs.upper)
    is_held &= ~np.isin(np.arange(is_held.shape[1]), shared)[None]
    floor = xp.where(is_held, np.inf, results.pivot_floor)
    hessian = select_groups(results.is_optimal & ~results.is_flat, results.hessian, results.gram)
    gauss_newton, newton = (
        Elimination.from_blocks(matrices, floor, is_used, shared)
        for matrices in (results.gram, hessian)
    )
    gradient = gauss_newton.reduce(xp.where(is_used[:, None], results.gradient, 0))
    is_active = (values <= lower) & (gradient <= 0) | (values >= upper) & (gradient >= 0)
    inverse, is_free = invert_independent(
        gauss_newton.complement, xp.where(is_active, np.inf, gauss_newton.pivot_floor)
    )
    _, is_convex = invert_independent(
        newton.complement, xp.where(is_free, newton.pivot_floor, np.inf)
    )
    curvature = xp.where((is_convex == is_free).all(), newton.complement, gauss_newton.complement)
    point = damping.Point(
        values,
        xp.where(is_used.any(), _sum_fitted(results, results.rss) / 2, np.inf),
        xp.where(is_free, -gradient, 0),
        xp.where(is_free[:, None] & is_free[None], curvature, 0),
    )
    reduction = dot(multiply_vector(inverse, gradient), gradient)
    tolerance = _sum_fitted(results, results.reduction_tolerance)
    return point, xp.where(reduction > 0, reduction / tolerance, 0)
