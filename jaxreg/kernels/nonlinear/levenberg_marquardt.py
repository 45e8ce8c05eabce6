"""Levenberg-Marquardt as an optax transformation."""

__lazy_modules__ = ["optax"]

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxreg.kernels.nonlinear.damping import (
    MarquardtState,
    Point,
    accept_or_reject_step,
    accept_point,
    initialize_state,
    is_finite,
    solve_damped_step,
    take_step,
)
from jaxreg.runtime.namespace import einsum


@lru_cache(maxsize=16)  # equal arguments return one object, which avoids recompilation
def levenberg_marquardt(damping: float = 1e-4) -> "optax.GradientTransformationExtraArgs":
    """Return a Levenberg-Marquardt optimizer for the loss `r'r / 2`, with residuals `r`.

    A step solves `(J'J + damping * D) step = -J'r`, where `J` is the Jacobian of `r`. `D` is the
    running maximum of the diagonal of `J'J`, which makes the method scale invariant. The damping
    decreases when the loss decreases as predicted, and increases otherwise.

    In `update(grads, state, params, residual_fn=...)`, `residual_fn` maps the parameters to the
    residuals, an array or any pytree. The gradient is derived from it, so `grads` may be None. A
    step that would not reduce the loss gives zero updates.

    A loop that computes its own sums passes the loss's `grads`, `value=` and `curvature=`, a
    positive semidefinite matrix over the flattened parameters. Each call then accepts or rejects
    `params`, and steps from the best point so far. A loss increase of at most `slack=` counts as
    rounding error. Parameters that are False in `damped=` are not damped, and those that are True
    in `relative=` step in their logarithm.

    Args:
        damping: The initial damping factor, relative to `D`.

    Returns:
        An optax gradient transformation, for an optax loop or an `optimizer=` argument.

    Raises:
        ValueError: If `damping` is not positive and finite.

    Example:
        >>> import optax
        >>> x = jnp.linspace(0, 4, 20)
        >>> def residuals(p):
        ...     return p["size"] * jnp.exp(-p["rate"] * x) - 3 * jnp.exp(-0.5 * x)
        >>> optimizer, params = levenberg_marquardt(), {"size": 1.0, "rate": 1.0}
        >>> state = optimizer.init(params)
        >>> for _ in range(12):
        ...     updates, state = optimizer.update(None, state, params, residual_fn=residuals)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"{params['size']:.3f} {params['rate']:.3f}")
        3.000 0.500
    """
    if not 0 < damping < np.inf:
        raise ValueError(f"damping must be positive and finite; got {damping!r}.")

    def init(params: Any) -> MarquardtState:
        return initialize_state(jnp.asarray(ravel_pytree(params)[0]), damping)

    def update(
        grads: Any,
        state: Any,
        params: Any = None,
        *,
        residual_fn: Callable[[Any], Any] | None = None,
        value: Any = None,
        curvature: Any = None,
        slack: Any = 0,
        damped: Any = True,
        relative: Any = False,
        **extra_args: Any,
    ) -> tuple[Any, MarquardtState]:
        if params is None or (residual_fn is None and (value is None or curvature is None)):
            raise ValueError(
                "levenberg_marquardt requires params, and either residual_fn or both value and "
                "curvature. Call update(grads, state, params, residual_fn=...)."
            )
        flat, unravel = ravel_pytree(params)
        if residual_fn is None:
            trial = Point(jnp.asarray(flat), value, ravel_pytree(grads)[0], curvature)
            step, state = take_step(state, trial, slack, damped, relative)
            return unravel(step), state

        def compute_residuals(flat: Array) -> Array:
            return ravel_pytree(residual_fn(unravel(flat)))[0]

        current = _linearize(compute_residuals, flat)
        step, state = solve_damped_step(accept_point(state, current), damped)
        slack = 4 * jnp.finfo(flat.dtype).eps * current.value
        state = accept_or_reject_step(state, _linearize(compute_residuals, flat + step), slack)
        # Propagate a non-finite loss as NaN updates, like other optimizers, instead of stalling.
        return unravel(jnp.where(is_finite(current), state.best.params - flat, jnp.nan)), state

    return optax.GradientTransformationExtraArgs(init, update)


def _linearize(compute_residuals: Callable[[Array], Array], params: Array) -> Point:
    r, J = compute_residuals(params), jax.jacfwd(compute_residuals)(params)
    parts = einsum("n,n", r, r) / 2, einsum("nk,n", J, r), einsum("ni,nj", J, J)
    return Point(params, *(part.astype(params.dtype) for part in parts))
