"""The portable steps of Levenberg-Marquardt: accept or reject a point, then solve for the next."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.kernels.linalg import dot, factor_ldl, get_diagonal, multiply_vector, select_groups
from jaxreg.runtime.namespace import clip, get_namespace

DEFAULT_DAMPING = 1e-4


class Point(NamedTuple):
    """Flat parameters, and a quadratic model of the loss around them."""

    params: Float[Array, "*q k"]
    value: Float[Array, "*q"]
    gradient: Float[Array, "*q k"]
    curvature: Float[Array, "*q k k"]


class MarquardtState(NamedTuple):
    """The best point so far, and the state of the damping schedule."""

    best: Point
    scale: Float[Array, "*q k"]  # running maximum of the Jacobian's squared column norms
    damping: Float[Array, "*q"]
    damping_growth: Float[Array, "*q"]  # factor applied at the next rejected step
    predicted_reduction: Float[Array, "*q"]  # of the loss, by the last step
    halving_damping: Float[Array, "*q"]  # would have roughly halved the last step


def initialize_state(
    params: Float[Array, "*q k"], damping: float = DEFAULT_DAMPING
) -> MarquardtState:
    xp = get_namespace(params)
    zeros, zero = xp.zeros_like(params), xp.zeros_like(params[..., 0])
    best = Point(params, zero + np.inf, zeros, zeros[..., None] * zeros[..., None, :])
    return MarquardtState(best, zeros, zero + damping, zero + 2, zero, zero)


def take_step(
    state: MarquardtState, trial: Point, slack: Any, damped: Any, relative: Any
) -> tuple[Float[Array, "*q k"], MarquardtState]:
    """Accept or reject `trial`, and return the update from it to the next point.

    `levenberg_marquardt` documents the other arguments.
    """
    xp, state = get_namespace(trial.params), accept_or_reject_step(state, trial, slack)
    best = state.best
    scale = xp.where(relative, get_diagonal(best.curvature), state.scale)
    step, state = solve_damped_step(state._replace(scale=scale), damped)
    log_step_params = best.params * xp.exp(clip(step / best.params, -16, 16))
    return xp.where(
        relative, log_step_params - trial.params, best.params - trial.params + step
    ), state


def is_finite(point: Point) -> Bool[Array, "*q"]:
    total = point.value + (point.gradient + get_diagonal(point.curvature)).sum(-1)
    return get_namespace(total).isfinite(total)


def accept_point(state: MarquardtState, point: Point) -> MarquardtState:
    scale = get_namespace(point.curvature).maximum(state.scale, get_diagonal(point.curvature))
    return state._replace(best=point, scale=scale)


def accept_or_reject_step(state: MarquardtState, trial: Point, tolerance: Any) -> MarquardtState:
    reduction = state.best.value - trial.value
    xp = get_namespace(reduction)
    # Nielsen's rule with a faster decrease. A reduction below `tolerance` is not measurable.
    gain_ratio = xp.where(
        state.predicted_reduction > tolerance, reduction / state.predicted_reduction, 1
    )
    factor = xp.where(state.best.value < np.inf, clip(1 - (2 * gain_ratio - 1) ** 3, 1 / 16, 2), 1)
    min_damping = float(np.finfo(reduction.dtype).eps) ** 2
    accepted = accept_point(state, trial)._replace(
        damping=xp.maximum(state.damping * factor, min_damping),
        damping_growth=xp.full_like(reduction, 2),
    )
    increased_damping = xp.maximum(state.damping * state.damping_growth, state.halving_damping)
    rejected = state._replace(
        damping=xp.minimum(increased_damping, 1 / min_damping),
        damping_growth=xp.minimum(2 * state.damping_growth, 1e6),
    )
    return select_groups((reduction >= -tolerance) & is_finite(trial), accepted, rejected)


def solve_damped_step(state: MarquardtState, damped: Any) -> tuple[Array, MarquardtState]:
    """Solve `(curvature + damping * diag(scale)) step = -gradient` at the best point by LDL."""
    _, _, gradient, curvature = state.best
    xp, k = get_namespace(gradient), gradient.shape[-1]
    scale = xp.where(damped, state.scale, 0)
    diagonal = (state.damping[..., None] * scale)[..., None, :]
    system = curvature + xp.where(np.eye(k, dtype=bool), diagonal, 0)
    transform, inverse_pivots = factor_ldl(system, xp.zeros_like(scale), unroll=False)
    step = -multiply_vector(transform, multiply_vector(transform.mT, gradient) * inverse_pivots)
    linear_reduction, squared_length = -dot(step, gradient), dot(step * scale, step)
    return step, state._replace(
        predicted_reduction=(linear_reduction + state.damping * squared_length) / 2,
        halving_damping=xp.where(
            squared_length > 0, state.damping + linear_reduction / squared_length, 0
        ),
    )
