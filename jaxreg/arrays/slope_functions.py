"""Slopes of any JAX function or Equinox model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg.arrays.batch import as_array, as_weights, is_traced
from jaxreg.arrays.dispatch import Target
from jaxreg.kernels.options import parse_slope_scale
from jaxreg.runtime import tuning
from jaxreg.runtime.chunking import map_in_chunks
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.jax_config import use_kernel_config
from jaxreg.runtime.threads import use_float64
from jaxreg.tracing.program import Program, trace_program


@use_kernel_config()
def slopes(
    function: Callable[[Array], Array],
    X: Float[ArrayLike, "n *d"],
    scale: str = "dydx",
    *,
    step: float | None = None,
) -> Float[Array | np.ndarray, "n *d"]:
    """Differentiate the scalar `function(row)` with respect to each entry of each row of `X`.

    Args:
        function: A JAX function or Equinox model that maps one row to one number.
        X: Evaluation points, of shape `(n,)` or `(n, d)`.
        scale: "dydx" (derivative), "eyex" (elasticity), or "eydx" or "dyex" (semi-elasticities).
        step: If given, return the effect of adding `step` to each entry instead of the derivative.

    Returns:
        The slopes, with the shape of `X`.

    Raises:
        TypeError: If `X` is not real-valued.
        ValueError: If `X` is not 1-D or 2-D, `scale` is unknown, `step` is zero or not finite, or
            `function` does not return one number.

    Example:
        >>> slopes(lambda x: x[0] ** 2 * x[1], np.array([[1.0, 2], [3, 4]]), "eyex")
        array([[2., 1.],
               [2., 1.]])
    """
    X, scale_flags = as_array("X", X), parse_slope_scale(scale)
    if X.ndim not in (1, 2):
        raise ValueError(f"X must have shape (n,) or (n, d), not {X.shape}.")

    if step is not None and not is_traced(step) and not 0 < abs(step) < np.inf:
        raise ValueError(f"step must be finite and not zero; got step={step!r}.")
    compute_slopes = partial(_compute_slopes, function, *scale_flags, step)

    def trace_slopes(rows: Any) -> tuple[Program, list[Any]]:
        """Trace on every call, since values that `function` closes over may have changed."""
        return trace_program(
            lambda _, inputs: compute_slopes(*inputs), [], [rows], rows.shape, lift_literals=True
        )

    target = Target.from_inputs(X, (function, step))
    if not target.is_jax:
        # Chunks fit in cache, and their few distinct sizes limit recompilation.
        chunk_size = tuning.get_slope_chunk_size(len(X), 4 * X[:1].size)
        with use_float64():
            program, constants = trace_slopes(
                jax.ShapeDtypeStruct((chunk_size, *X.shape[1:]), np.float64)
            )
        if not (target := Target.from_inputs(X, constants)).is_jax:
            run_chunk = partial(_run_program, program, constants=constants)
            return map_in_chunks(
                run_chunk,
                lambda rows: np.asarray(X)[rows].astype(np.float64, copy=False),
                len(X),
                chunk_size,
            )
    X = jnp.asarray(X, target.dtype)
    program, constants = trace_slopes(X)
    return _run_program(program, X, constants)


@partial(jit, static_argnums=0)
def _run_program(program: Program, X: Any, constants: list[Any]) -> Array:
    return program.run([], (X, *constants), [program.output])[0]


@use_kernel_config()
def avg_slopes(
    function: Callable[[Array], Array],
    X: Float[ArrayLike, "n *d"],
    scale: str = "dydx",
    *,
    step: float | None = None,
    weights: Float[ArrayLike, " n"] | None = None,
) -> Float[Array | np.ndarray, " *d"]:
    """Compute the weighted mean of `slopes` over the rows of `X`.

    Args:
        function: A JAX function or Equinox model that maps one row to one number.
        X: Evaluation points, of shape `(n,)` or `(n, d)`.
        scale: "dydx" (derivative), "eyex" (elasticity), or "eydx" or "dyex" (semi-elasticities).
        step: If given, average the effect of adding `step` to each entry instead of the derivative.
        weights: Non-negative row weights. A row of weight zero is excluded, even if it is NaN.

    Returns:
        The average slopes, with the shape of one row of `X`.

    Raises:
        TypeError: If `X` or `weights` is not real-valued.
        ValueError: If a weight is negative, or in the cases listed for `slopes`.

    Example:
        >>> avg_slopes(lambda x: x[0] ** 2 * x[1], np.array([[1.0, 2], [3, 4]]), "eyex")
        array([2., 1.])
    """
    row_slopes, weights = slopes(function, X, scale, step=step), as_weights(weights)
    xp: Any = jnp if is_traced(weights) else row_slopes.__array_namespace__()
    if weights is not None:
        row_slopes = xp.where(
            (weights != 0).reshape(-1, *[1] * (row_slopes.ndim - 1)), row_slopes, 0
        )
    return xp.average(row_slopes, 0, weights)


def _compute_slopes(
    function: Any, relative_to_y: bool, relative_to_x: bool, step: float | None, X: Array
) -> Array:
    def evaluate_row(row: Array) -> Array:
        result = jnp.asarray(function(row))
        if result.size != 1:
            raise ValueError(f"function must return one number per row; got shape {result.shape}.")
        return result.reshape(())

    def compute_row_slopes(row: Array) -> Array:
        baseline = evaluate_row(row)
        if step is None:
            effect = jax.grad(evaluate_row)(row) / (baseline if relative_to_y else 1)
        else:
            shifted_rows = row[None] + step * jnp.eye(row.size, dtype=row.dtype).reshape(
                -1, *row.shape
            )
            effect = jax.vmap(evaluate_row)(shifted_rows).reshape(row.shape) - baseline
            effect = jnp.log1p(effect / baseline) if relative_to_y else effect
        return effect * row / (1 if step is None else step) if relative_to_x else effect

    return jax.vmap(compute_row_slopes)(X)
