"""Derivatives of a least-squares solve, from its optimality condition.

With A = X'WX and residuals e, `d coef = inv(A) [dX'We + X'(dW e + W (dy - dX coef))]`. This reuses
the solve's factorization, and is linear in the tangents, so JAX can transpose it. The coefficients
and residuals in it come from the function that is being differentiated, and `inv(A)` is a
differentiable solve, so every order is exact. No iteration or square root of a weight is
differentiated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from jaxreg.kernels.least_squares import rowwise
from jaxreg.kernels.least_squares.basis import AppliedBasis
from jaxreg.kernels.least_squares.solution import Solution
from jaxreg.kernels.least_squares.solver import Layout, solve_in_basis
from jaxreg.kernels.least_squares.transformed import TransformedRows, multiply_rows, sum_products
from jaxreg.kernels.linalg import get_diagonal
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.reductions import combine_columns
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.jax_config import use_kernel_config


class Problem(Protocol):
    """How to solve the rows of a `Tile`. It is hashable; `keys` holds its integer arrays."""

    @property
    def options(self) -> SolveOptions: ...

    def solve(self, tile: Tile, keys: Any, options: SolveOptions) -> Solution:
        """Solve in both stages. Per-row results are `(t, values, r)`."""
        ...

    def make_layout(self, tile: Tile, keys: Any) -> Layout:
        """Return a layout whose passes JAX can differentiate in reverse mode."""
        ...


class _Optimum(NamedTuple):
    """A solution, and the finite values that its derivative is written in."""

    solution: Solution  # with its `linearization`
    coef: Float[Array, "g m k"]  # a particular solution; zero for a failed problem
    residuals: Float[Array, "t m r"]  # zero where not `is_valid`
    is_valid: Bool[Array, "t m r"]  # false for a non-finite row and for a failed problem


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve_differentiably(problem: Problem, tile: Tile, keys: Any) -> Solution:
    """Solve `problem`, with derivatives by the `X`, `Y` and `weights` of `tile`."""
    return problem.solve(tile, keys, problem.options)


@partial(solve_differentiably.defjvp, symbolic_zeros=True)
@use_kernel_config()
def _solve_jvp(problem: Problem, primals: Any, tangents: Any) -> Any:
    return _linearize_solution(problem, *primals, _get_perturbations(tangents[0]))


@partial(jit, static_argnums=0)
def _linearize_solution(problem: Problem, tile: Tile, keys: Any, perturbations: Any) -> Any:
    optimum, tangent = _linearize_optimum(problem, tile, keys, perturbations)
    return optimum.solution._replace(linearization=None), tangent.solution._replace(
        linearization=None
    )


def _get_perturbations(tangent: Tile) -> tuple[Any, ...]:
    """Return the tangents of `X`, `Y` and `weights`, with None for those known to be zero."""
    return tuple(None if isinstance(array, SymbolicZero) else array for array in tangent[:3])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _find_optimum(problem: Problem, tile: Tile, keys: Any) -> _Optimum:
    solution: Any = problem.solve(tile, keys, problem.options._replace(include_linearization=True))
    is_solved, linearization = ~jnp.isnan(solution.rss), solution.linearization
    linearization = linearization._replace(step=TransformedRows(tile, linearization).refine_step())
    if problem.options.row_function is rowwise.compute_residuals:
        residuals = solution.per_row
    else:
        residuals = TransformedRows(tile, linearization).compute_residuals()
    is_valid = jnp.isfinite(residuals) & tile.segments.gather(is_solved)[..., None]
    if tile.segments.ids is not None:
        is_valid &= (tile.segments.ids < tile.segments.count)[:, None, None]
    coef = linearization.offset + combine_columns(linearization.step, linearization.matrix.mT)
    return _Optimum(
        solution._replace(linearization=linearization),
        jnp.where(is_solved[..., None], coef, 0),
        jnp.where(is_valid, residuals, 0),
        is_valid,
    )


@partial(_find_optimum.defjvp, symbolic_zeros=True)
@use_kernel_config()
def _find_optimum_jvp(problem: Problem, primals: Any, tangents: Any) -> Any:
    tile, keys = primals
    return _linearize_optimum(problem, tile, keys, _get_perturbations(tangents[0]))


def _linearize_optimum(
    problem: Problem, tile: Tile, keys: Any, perturbations: Any
) -> tuple[_Optimum, _Optimum]:
    optimum = _find_optimum(problem, tile, keys)
    solution, coef, residuals, is_valid = optimum
    linearization: Any = lax.stop_gradient(solution.linearization)
    rows, segments, (dX, dY, dw) = (
        TransformedRows(tile, linearization),
        tile.segments,
        perturbations,
    )

    def mask(values: Array) -> Array:
        return jnp.where(is_valid, values, 0)

    def apply_weights(values: Array) -> Array:
        return mask(values) if tile.weights is None else mask(values) * mask(tile.weights[:, None])

    # The changes in the residuals and in the normal equations, at fixed coefficients.
    shift, rhs = jnp.zeros_like(residuals) if dY is None else dY, jnp.zeros_like(coef)
    if dX is not None:
        if tile.weights is not None:  # the tangent of an excluded NaN may be NaN too
            dX = jnp.where(jnp.isfinite(tile.X), dX, 0)
        shift -= multiply_rows(segments.gather(coef), dX)
        rhs = combine_columns(
            segments.sum(sum_products(apply_weights(residuals), dX)), linearization.matrix
        )
    weighted_shift = apply_weights(shift)
    reweighted = 0 if dw is None else mask(dw[:, None]) * residuals
    rhs += rows.multiply_transposed(weighted_shift + reweighted)

    step = lax.custom_linear_solve(
        lambda step: rows.multiply_transposed(apply_weights(rows.multiply(step))),
        jnp.where(jnp.isnan(solution.rss)[..., None], 0, rhs),
        lambda _, rhs: rows.solve(rhs),
        symmetric=True,
    )
    d_coef, d_residuals = (
        combine_columns(step, linearization.matrix.mT),
        mask(shift - rows.multiply(step)),
    )
    tangents = {
        "coef": d_coef,
        "rss": segments.sum(((2 * weighted_shift + reweighted) * residuals).sum(2)),
    }
    if problem.options.row_function is rowwise.compute_residuals:
        tangents["per_row"] = d_residuals
    if problem.options.vcov is not None:
        tangents |= _linearize_covariance(problem, rows, keys, optimum, perturbations)
    tangents = {
        name: jnp.where(jnp.isnan(getattr(solution, name)), 0, a) for name, a in tangents.items()
    }
    zeros = jax.tree.map(_make_zero_tangent, optimum)
    return optimum, _Optimum(
        zeros.solution._replace(**tangents), d_coef, d_residuals, zeros.is_valid
    )


def _make_zero_tangent(array: Array) -> Any:
    return (
        jnp.zeros_like(array)
        if jnp.isdtype(array.dtype, "real floating")
        else np.zeros(array.shape, jax.dtypes.float0)
    )


def _linearize_covariance(
    problem: Problem, rows: TransformedRows, keys: Any, optimum: _Optimum, perturbations: Any
) -> dict[str, Array]:
    """Differentiate `se` and `vcov` by solving again, in a fixed basis with orthogonal columns.

    The equations hold in any basis, so this too is exact to every order.
    """
    tile, linearization, segments = rows.tile, rows.linearization, rows.tile.segments
    coef, residuals = lax.stop_gradient((optimum.coef, optimum.residuals))
    pivots = get_diagonal(linearization.whitening)[:, None]
    identity = np.eye(coef.shape[2], dtype=coef.dtype)[None]
    unit_upper = jnp.where(pivots > 0, linearization.whitening / pivots, identity)
    matrix = combine_columns(linearization.matrix, unit_upper)
    Z = combine_columns(segments.gather(unit_upper).mT, rows.compute_columns())
    is_used = optimum.is_valid.any(1)

    def solve(X: Array, Y: Array, weights: Any) -> dict[str, Any]:
        dX = jnp.where(is_used[..., None], X - lax.stop_gradient(X), 0)
        dY = jnp.where(optimum.is_valid, Y - lax.stop_gradient(Y), 0)
        transformed = tile._replace(
            X=(
                jnp.where(is_used[:, None], Z, 0)
                + combine_columns(segments.gather(matrix).mT, dX.mT)
            ).mT,
            Y=residuals + dY - multiply_rows(segments.gather(coef), dX),
            weights=None if weights is None else jnp.where(is_used, weights, 0),
        )
        layout = problem.make_layout(transformed, keys)
        transform = jnp.concatenate([matrix, -coef.mT], axis=2)
        reference = lax.stop_gradient(layout.get_shift().reference)
        basis = AppliedBasis(
            reference,
            linearization.squares,
            linearization.column_rms,
            transform,
            jnp.zeros_like(transform),
        )
        solution = solve_in_basis(layout, basis, SolveOptions(problem.options.vcov))
        return {"se": solution.se, "vcov": solution.vcov}

    return _differentiate_perturbed(solve, tile[:3], perturbations)


def _differentiate_perturbed(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """Return the tangent of `function`, holding fixed the arguments whose tangent is None."""
    indices = [i for i, tangent in enumerate(tangents) if tangent is not None]

    def evaluate(*values: Array) -> Any:
        perturbed = dict(zip(indices, values, strict=True))
        return function(*(perturbed.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(evaluate, [primals[i] for i in indices], [tangents[i] for i in indices])[1]
