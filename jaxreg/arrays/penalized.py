"""Ridge regression on arrays."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxreg.arrays.batch import Batch, as_array, as_weights, is_traced
from jaxreg.arrays.dispatch import Target, warn_if_numpy
from jaxreg.arrays.least_squares import LinearInputs, make_device_tile
from jaxreg.kernels.least_squares.ridge import fit_ridge
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.jax_config import use_kernel_config


class RidgeResult(eqx.Module):
    """The result of `ridge`.

    Attributes:
        coef: Coefficients, `(*batch, k)`.
        rss: Weighted sum of squared residuals, without the penalty.
        loo_mse: Weighted mean squared error of predicting each row from a fit without it.
        status: A `Status` code. It is zero for any rank; otherwise everything is NaN.

    Example:
        >>> fit = ridge(np.ones((3, 1)), np.array([1.0, 2, 6]), 0.0)
        >>> fit.coef.round(2), round(float(fit.rss), 2), round(float(fit.loo_mse), 2)
        (array([3.]), 14.0, 10.5)
    """

    coef: Float[Array | np.ndarray, "*batch k"]
    rss: Float[Array | np.ndarray, "*batch"]
    loo_mse: Float[Array | np.ndarray, "*batch"]
    status: Int[Array | np.ndarray, "*batch"]


@use_kernel_config()
def ridge(
    X: Float[ArrayLike, "*batch n k"],
    y: Float[ArrayLike, "*batch n"],
    penalty: Float[ArrayLike, "*batch #k"] | float,
    *,
    weights: Float[ArrayLike, "*batch n"] | None = None,
) -> RidgeResult:
    """Minimize `sum(weights * (y - X @ coef) ** 2) + sum(penalty * coef**2)` for each problem.

    Leading axes broadcast as in `ols`. No intercept is added, and no column is standardized.

    Args:
        X: Regressors of any rank, with any number of columns.
        y: Outcomes.
        penalty: A non-negative number, or one per column on the last axis. Shape `(p, 1)` fits `p`
            penalties. Where zeros leave several solutions, the one of least norm is returned.
        weights: Precision weights. A row of weight zero is excluded, even if it contains NaN.

    Returns:
        A `RidgeResult`, differentiable with respect to all four arguments.

    Raises:
        TypeError: If an array is not real-valued.
        ValueError: If the shapes do not broadcast, a weight is negative, or a penalty is negative
            or not finite.

    Example:
        >>> ridge(np.ones((3, 1)), np.array([1.0, 2, 6]), 0.0).coef.round(2)
        array([3.])
    """
    arrays = LinearInputs(as_array("X", X), as_array("y", y), as_weights(weights))
    penalties = as_array("penalty", penalty)
    is_positive = False
    if not is_traced(penalties):
        if not ((values := np.asarray(penalties)) >= 0).all() or np.isinf(values).any():
            raise ValueError(
                f"penalty must be finite, and 0 or more; got {values.min():g} to {values.max():g}."
            )
        is_positive = bool((values > 0).all())
    if arrays.X.ndim > 1 and penalties.shape[-1:] not in ((), (1,), arrays.X.shape[-1:]):
        raise ValueError(
            f"penalty has shape {penalties.shape}, but X of shape {arrays.X.shape} needs a number "
            f"or (..., {arrays.X.shape[-1]}). For one per problem, pass penalty[..., None]."
        )
    # Only the shape of a per-row argument is read, so this makes the penalty part of the design.
    per_problem = np.broadcast_to(0, (*penalties.shape[:-1], *arrays.X.shape[-2:-1]))
    batch = Batch.from_arrays(
        arrays.X, ("y", arrays.y), {"weights": arrays.weights, "penalty": per_problem}, share=True
    )
    # A scalar penalty, such as `jnp.exp(0.0)`, must not widen or narrow the data's precision.
    has_jax_data = any(isinstance(array, jax.Array) for array in arrays[:3])
    target = Target.from_inputs(arrays if has_jax_data else (arrays, penalties))
    fit = partial(_fit_compiled, batch=batch, dtype=target.dtype, is_positive=is_positive)
    result = target.run((arrays, penalties), None, fit)
    warn_if_numpy(result.status)
    return result


@partial(jit, static_argnames=("batch", "dtype", "is_positive"))
def _fit_compiled(
    inputs: tuple[LinearInputs, Any], batch: Batch, dtype: Any, is_positive: bool
) -> RidgeResult:
    penalty = batch.flatten_design(jnp.atleast_1d(jnp.asarray(inputs[1], dtype)), 1)
    solution = fit_ridge(
        make_device_tile(inputs[0], batch, dtype), penalty, is_positive=is_positive
    )
    return RidgeResult(*map(batch.restore_axes, solution))
