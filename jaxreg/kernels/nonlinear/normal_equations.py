"""The pass over the rows: the RSS, gradient, Gram matrix and Hessian at given parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.kernels.nonlinear.loss import LossTerms, evaluate_loss
from jaxreg.kernels.nonlinear.model import Inputs, Model
from jaxreg.kernels.reductions import (
    accumulate,
    multiply_pairs,
    sum_blocked_rows,
    sum_rows,
    sum_terms,
)
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import tuning
from jaxreg.runtime.namespace import (
    einsum,
    has_jax_arrays,
    jit_portable,
)
from jaxreg.tracing.interpreter import interpret


def map_tiles(function: Callable[[Any], Any], tile: Tile) -> Tile:
    """Apply `function` to every array that has a tile axis. The result has no segments."""
    per_tile, demeaned, y, weights = jax.tree.map(
        function, (tile.X.per_tile, tile.X.demeaned, *tile[1:3])
    )
    return Tile(Inputs(per_tile, tile.X.shared, demeaned), y, weights)


def list_tiles(first_tiles: np.ndarray, tile_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the tiles of some jobs, and the job of each."""
    jobs = np.arange(len(first_tiles)).repeat(tile_counts)
    return np.arange(len(jobs)) + (first_tiles - tile_counts.cumsum() + tile_counts)[jobs], jobs


def vmap_tiles[T](function: Callable[..., T], model: Model, tile: Tile, *args: Any) -> T:
    """Compute `function(model, *args, tile)` for each tile; the `args` have an entry per group.

    NumPy arrays are interpreted, so `function` must then be module-level.
    """
    args, tile = tile.segments.gather(args), tile._replace(segments=Segments())
    if not has_jax_arrays((args, tile)):
        shared = tuple(array[None] for array in tile.X.shared)
        return interpret(function, (model,), *args, tile._replace(X=tile.X._replace(shared=shared)))
    axes = *[0] * len(args), Tile(Inputs(0, None, 0), 0, 0)  # type: ignore[arg-type]
    with jax.default_matmul_precision("highest"):
        return jax.vmap(partial(function, model), axes)(*args, tile)


class NormalEquations(NamedTuple):
    """Weighted sums, where r is the residual, J the Jacobian, and Z = J @ basis.

    Under a loss other than the square, the weights include its IRLS weights.
    """

    rss: Float[Array, ""]  # or the sum of the loss
    gradient: Float[Array, " k"]  # Z'r
    gram: Float[Array, "k k"]  # Z'Z
    hessian_correction: Float[Array, "k k"]  # sum of r times the model's Hessian
    squares: Float[Array, " k+2"]  # of J's columns, the outcome, and the terms that cancel
    loss_gram: Float[Array, "k k"] | None = None  # Z'Z under the curvature of the loss


def sum_over_tiles[T](
    data: Tile, first_tile: Any, tile_count: Any, max_tile_count: Any, function: Callable[[Tile], T]
) -> T:
    """Sum `function` over one problem's tiles. `max_tile_count` bounds all problems in a vmap."""

    def evaluate_tile(index: Int[Array, ""]) -> T:
        tile_index = first_tile + jnp.minimum(index, jnp.maximum(tile_count - 1, 0))
        tile = map_tiles(lambda array: lax.dynamic_index_in_dim(array, tile_index, 0, False), data)
        return function(tile._replace(weights=tile.weights * (index < tile_count)))

    if tile_count is None:
        return function(
            map_tiles(lambda array: lax.dynamic_index_in_dim(array, first_tile, 0, False), data)
        )
    evaluate_tile = jax.jit(evaluate_tile)  # noqa: TID251 (not compiled alone: traced once for both uses)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate_tile, max_tile_count))
    return accumulate(
        max_tile_count, lambda index, sums: jax.tree.map(jnp.add, sums, evaluate_tile(index)), zeros
    )


def _linearize_tile(
    model: Model, theta: Float[Array, " k"], tile: Tile
) -> tuple[Any, Float[Array, " r"]]:
    """Return the Jacobian's columns and the residuals."""
    values = model.evaluate(list(theta) if model.uses_fused_loop else theta, tile.X)
    return model.compute_jacobian(theta, tile.X), tile.Y - values


@partial(jit_portable, static_argnums=0)
def linearize_tiles(
    model: Model, theta: Float[Array, "t k"], data: Tile
) -> Float[Array, "t k+1 r"]:
    """Return each tile's Jacobian columns, followed by its residuals."""
    return vmap_tiles(_stack_columns, model, data, theta)


def _stack_columns(model: Model, theta: Array, tile: Tile) -> Array:
    J, r = _linearize_tile(model, theta, tile)
    return jnp.concatenate([jnp.asarray(J), r[None]])


def _compute_magnitudes(model: Model, theta: Array, tile: Tile) -> list[Array]:
    """Return the outcome and the size of the model's terms, which set the rounding error."""
    _, magnitude = model.evaluate_with_magnitude(
        list(theta) if model.uses_fused_loop else theta, tile.X
    )
    return [_mask_zero_weight_rows(model, tile, values) for values in (tile.Y, magnitude)]


def _apply_loss(model: Model, tile: Tile, r: Array, precision: Any) -> tuple[Tile, Any]:
    """Return `tile` with the IRLS weights, and the weighted `LossTerms` unless it is the square."""
    if model.loss == "squared":
        return tile, None
    y = _mask_zero_weight_rows(model, tile, tile.Y)
    terms = evaluate_loss(model.loss, y, r, tile.weights, precision)
    terms = LossTerms(*(_apply_weights(tile, values) for values in terms))
    return tile._replace(weights=terms.weight), terms


def _mask_zero_weight_rows(model: Model, tile: Tile, values: Array) -> Array:
    """Zero the rows of zero weight, which may be non-finite unless they are layout padding."""
    if tile.weights is None or model.is_rowwise:
        return values
    return jnp.where(jnp.broadcast_to(tile.weights > 0, values.shape), values, 0)


def _apply_weights(tile: Tile, values: Array) -> Array:
    return values if tile.weights is None else values * jnp.broadcast_to(tile.weights, values.shape)


def _sum_by_shard[T](
    model: Model, function: Callable[[T], Sequence[Array]], columns: T, unroll_factor: int
) -> Float[Array, " sums"]:
    """Sum the terms of `function` per shard first, so that XLA moves no rows between devices."""
    if model.shard_count == 1:
        return sum_blocked_rows(function, columns, unroll_factor)
    shards = jax.tree.map(lambda column: column.reshape(model.shard_count, -1), columns)
    return jax.vmap(lambda shard: sum_blocked_rows(function, shard, unroll_factor))(shards).sum(0)


def _compute_fused_sums(
    model: Model, theta: Array, basis: Array, precision: Any, tile: Tile
) -> Float[Array, " sums"]:
    """Compute every sum in `NormalEquations` in one fused loop, for a small model."""
    jacobian, r = jax.tree.map(
        partial(_mask_zero_weight_rows, model, tile), _linearize_tile(model, theta, tile)
    )
    *J, r = (*jacobian, r) if tile.X.demeaned is None else tile.X.demeaned
    Z = [sum_terms([J[j], *(J[i] * basis[i, j] for i in range(j))]) for j in range(model.k)]

    def compute_terms(block: Any) -> list[Array]:
        augmented, squared_columns, second_derivatives, weights, loss = block

        def apply_weights(column: Array) -> Array:
            return column if weights is None else lax.mul(column, weights)

        weighted = list(map(apply_weights, augmented))
        squares = (lax.mul(apply_weights(column), column) for column in squared_columns)
        terms = [
            *multiply_pairs(weighted, augmented),
            *squares,
            *(lax.mul(weighted[-1], s) for s in second_derivatives),
        ]
        if loss is None:
            return terms
        curved = [lax.mul(column, loss.curvature) for column in augmented[:-1]]
        return [*terms, *multiply_pairs(curved, augmented[:-1]), loss.value]

    reweighted, loss = _apply_loss(model, tile, r, precision)
    operands = (
        [*Z, r],
        [*jacobian, *_compute_magnitudes(model, theta, tile)],
        model.compute_second_derivatives(theta, tile.X),
        reweighted.weights,
        loss,
    )
    return _sum_by_shard(model, compute_terms, operands, tuning.get_unroll_factor(model.k))


def compute_normal_equations(
    model: Model, theta: Array, basis: Array, precision: Any, sum_over_rows: Callable[..., Any]
) -> NormalEquations:
    """Compute the sums at `theta`. `sum_over_rows` sums a function of a tile over a problem."""
    if not model.uses_fused_loop:
        return sum_over_rows(
            partial(compute_normal_equations_by_matmul, model, theta, basis, precision)
        )
    k, sums = model.k, sum_over_rows(partial(_compute_fused_sums, model, theta, basis, precision))
    gram_size = (k + 1) * (k + 2) // 2
    gram_indices, hessian_indices = np.zeros((k + 1, k + 1), int), np.full((k, k), len(sums))
    gram_indices[np.tril_indices(k + 1)] = gram_indices.T[np.tril_indices(k + 1)] = np.arange(
        gram_size
    )
    for index, (i, j) in enumerate(model.hessian_pairs, gram_size + k + 2):
        hessian_indices[i, j] = hessian_indices[j, i] = index
    field_indices = [
        gram_indices[k, k],
        gram_indices[k, :k],
        gram_indices[:k, :k],
        hessian_indices,
        gram_size + np.arange(k + 2),
    ]
    if model.loss != "squared":
        field_indices[0] = len(sums) - 1
        field_indices.append(gram_indices[:k, :k] + len(sums) - 1 - k * (k + 1) // 2)
    return NormalEquations(*(jnp.append(sums, 0)[indices] for indices in field_indices))


def compute_normal_equations_by_matmul(
    model: Model, theta: Array, basis: Array, precision: Any, tile: Tile, *, masked: bool = True
) -> NormalEquations:
    """Compute one tile's sums for a model of any size, differentiably in reverse mode.

    With `masked=False`, finite rows of zero weight are kept, for the derivative with respect to
    their weight.
    """
    raw = _stack_columns(model, theta, tile)
    raw = (
        _mask_zero_weight_rows(model, tile, raw) if masked else jnp.where(jnp.isfinite(raw), raw, 0)
    )
    augmented = raw if tile.X.demeaned is None else tile.X.demeaned
    Z, r = einsum("ij,ir->jr", basis, augmented[:-1]), augmented[-1]
    squared_columns = jnp.concatenate(
        [raw[:-1], jnp.stack(_compute_magnitudes(model, theta, tile))]
    )
    tile, loss = _apply_loss(model, tile, r, precision)
    weighted_residuals, k = _apply_weights(tile, r), model.k
    if model.uses_fused_loop:
        hessian_correction = jnp.zeros_like(basis)
        for (i, j), column in zip(
            model.hessian_pairs, model.compute_second_derivatives(theta, tile.X), strict=True
        ):
            is_entry = np.zeros((k, k), bool)
            is_entry[[i, j], [j, i]] = True
            hessian_correction = jnp.where(
                is_entry, einsum("r,r", weighted_residuals, column), hessian_correction
            )
    else:
        nonlinear = np.flatnonzero(~model.linear)
        compute_gradient = jax.grad(
            lambda theta: einsum("r,r", weighted_residuals, model.evaluate(theta, tile.X))
        )
        hessian_columns = jax.jacfwd(
            lambda nonlinear_theta: compute_gradient(theta.at[nonlinear].set(nonlinear_theta))
        )(theta[nonlinear])
        hessian_columns = jnp.where(jnp.isfinite(hessian_columns), hessian_columns, 0)
        hessian_correction = (
            jnp.zeros((k, k), hessian_columns.dtype)
            .at[:, nonlinear]
            .set(hessian_columns)
            .at[nonlinear]
            .set(hessian_columns.T)
        )
    return NormalEquations(
        rss=einsum("r,r", weighted_residuals, r) if loss is None else loss.value.sum(),
        gradient=einsum("ir,r", Z, weighted_residuals),
        gram=einsum("ir,jr->ij", _apply_weights(tile, Z), Z),
        hessian_correction=hessian_correction,
        squares=(_apply_weights(tile, squared_columns) * squared_columns).sum(1),
        loss_gram=loss and einsum("ir,jr->ij", loss.curvature[None] * Z, Z),
    )


def compute_gradient_sums(
    model: Model, theta: Array, precision: Any, tile: Tile
) -> Float[Array, " k+1"]:
    """Return J'r followed by the RSS, which suffices for a first-order optimizer."""
    if model.uses_fused_loop:
        J, r = jax.tree.map(
            partial(_mask_zero_weight_rows, model, tile), _linearize_tile(model, theta, tile)
        )
    else:
        value, vjp_function = jax.vjp(lambda theta: model.evaluate(theta, tile.X), theta)
        r = _mask_zero_weight_rows(model, tile, tile.Y - value)
    tile, loss = _apply_loss(model, tile, r, precision)
    scores = _apply_weights(tile, r)
    values = scores * r if loss is None else loss.value
    if model.uses_fused_loop:
        return _sum_by_shard(model, list, [*(scores * column for column in J), values], 1)
    return jnp.append(vjp_function(scores)[0], values.sum())


def compute_linear_sums(
    model: Model, points: Float[Array, "m k"], tile: Tile
) -> Float[Array, "m sums"]:
    """Return the lower triangle of the Gram matrix of the linear columns and the residuals."""

    def compute_columns(theta: Array) -> list[Array]:
        J, r = _linearize_tile(model, theta, tile)
        return [_mask_zero_weight_rows(model, tile, c) for c in (*J[: model.linear_count], r)]

    columns = jax.vmap(compute_columns)(points)
    weighted = columns if tile.weights is None else [c * tile.weights[None] for c in columns]
    return jnp.stack(sum_rows(multiply_pairs(weighted, columns)), axis=1)
