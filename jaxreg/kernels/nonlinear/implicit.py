"""Derivatives of an optimum, by the implicit function theorem on the condition `J'r = 0`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from jaxreg.kernels.linalg import factor_ldl
from jaxreg.kernels.nonlinear.model import Inputs, Model
from jaxreg.kernels.nonlinear.normal_equations import (
    NormalEquations,
    compute_normal_equations_by_matmul,
    map_tiles,
    vmap_tiles,
)
from jaxreg.kernels.nonlinear.shared import Elimination
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.jax_config import use_kernel_config


def isolate_failed_problems(data: Tile, is_solved: Bool[Array, " g"]) -> Tile:
    """Return `data` guarded so that no NaN reaches a gradient.

    An unsolved problem contributes no gradient, even to shared inputs. In rows of zero weight,
    non-finite values are replaced by 1.
    """

    def guard_array(array: Array) -> Array:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        if data.weights is not None and array.shape[:2] == data.Y.shape:
            zero_weight_mask = jnp.expand_dims(data.weights == 0, range(2, array.ndim))
            array = jnp.where(zero_weight_mask & ~jnp.isfinite(array), 1, array)
        solved_mask = jnp.expand_dims(data.segments.gather(is_solved), range(1, array.ndim))
        return jnp.where(solved_mask, array, lax.stop_gradient(array))

    shared = [jnp.broadcast_to(array, (len(data.Y), *array.shape)) for array in data.X.shared]
    if data.weights is not None:  # a row with a non-finite outcome has no weight derivative
        weights = jnp.where(jnp.isfinite(data.Y), data.weights, lax.stop_gradient(data.weights))
        data = data._replace(weights=weights)
    guarded = map_tiles(guard_array, data._replace(X=Inputs((*data.X.per_tile, *shared), ())))
    return guarded._replace(segments=data.segments)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def attach_implicit_derivative(
    model: Model,
    shared: tuple[int, ...],
    theta: Float[Array, "g k"],
    data: Tile,
    precision: Float[Array, " g"] | None,
    basis: Array,
    pivot_floor: Float[Array, "g k"],
) -> Float[Array, "g k"]:
    """Return `theta`, differentiable with respect to `data` and the loss's `precision`.

    Directions of `basis` whose curvature is below `pivot_floor` get a zero tangent.
    """
    return theta


@partial(attach_implicit_derivative.defjvp, symbolic_zeros=True)
@use_kernel_config()
def _compute_optimum_jvp(model: Model, shared: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    # Calling the custom_jvp function itself makes higher-order derivatives correct too.
    theta = attach_implicit_derivative(model, shared, *primals)
    _, data, precision, basis, pivot_floor = primals
    leaves, structure = jax.tree.flatten((theta, data, precision))
    tangent_leaves = jax.tree.leaves(tangents[:3])
    perturbed_indices = [
        i for i, tangent in enumerate(tangent_leaves) if not isinstance(tangent, SymbolicZero)
    ]

    def compute_gradient(*values: Array) -> tuple[Array, NormalEquations]:
        perturbed = dict(zip(perturbed_indices, values, strict=True))
        theta, data, precision = jax.tree.unflatten(
            structure, [perturbed.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        compute_sums = partial(compute_normal_equations_by_matmul, masked=False)
        equations = data.segments.sum(
            vmap_tiles(compute_sums, model, data, theta, basis, precision)
        )
        return equations.gradient, equations

    def solve_tangent(hessian: Array, tangent: Array, pivot_floor: Array) -> Array:
        transform, inverse_pivots = factor_ldl(hessian, pivot_floor, unroll=False)
        return transform @ (tangent @ transform * inverse_pivots)

    with jax.default_matmul_precision("highest"):
        _, tangent, equations = jax.jvp(
            compute_gradient,
            [leaves[i] for i in perturbed_indices],
            [tangent_leaves[i] for i in perturbed_indices],
            has_aux=True,
        )
        gram = equations.gram if equations.loss_gram is None else equations.loss_gram
        hessian = gram - basis.mT @ equations.hessian_correction @ basis
        hessian, is_free = jnp.where(jnp.isfinite(hessian), hessian, 0), pivot_floor < jnp.inf
        tangent = jnp.where(is_free, tangent, 0)
        if shared:
            tangent = Elimination.from_blocks(hessian, pivot_floor, is_free.any(1), shared).solve(
                tangent
            )
        else:
            tangent = jax.vmap(solve_tangent)(hessian, tangent, pivot_floor)
        tangent = (basis @ tangent[..., None])[..., 0]
    return theta, tangent + tangent_leaves[0] if 0 in perturbed_indices else tangent
