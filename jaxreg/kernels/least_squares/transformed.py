"""The rows of a solved problem in the basis of its solve, for derivatives.

All tiles take the cheap shift. A loop then replaces the results of the tiles whose problems needed
extended precision, so that only those pay for it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxreg.kernels.least_squares.basis import OrthogonalBasis
from jaxreg.kernels.least_squares.solution import Linearization
from jaxreg.kernels.linalg import get_diagonal, map_over_groups
from jaxreg.kernels.reductions import combine_columns, is_fused, sum_rows
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import tuning
from jaxreg.runtime.namespace import (
    matmul,
)

_MAX_INFLATION = 100
# Maps Z `(t, k, r)`, E `(t, m, r)` and per-tile operands to a per-tile result.
TileFunction = Callable[..., Array]


class TransformedRows:
    """`Z = X @ matrix` and `E` of each tile, which are never stored.

    `tile.X` and `tile.weights` may have a leading axis of 1. Non-finite values are read as zero.
    """

    def __init__(self, tile: Tile, linearization: Linearization) -> None:
        self.tile, self.linearization = tile, linearization
        (tile_count, m, height), k = tile.Y.shape, tile.X.shape[2]
        self.block_size = min(
            tile_count, -(-tuning.get_chunk_capacity(resident=True) // (8 * (height + k) * (k + m)))
        )
        is_extended = tile.segments.gather(linearization.is_extended)
        self.extended_count, size = is_extended.sum(dtype=jnp.int32), tile_count + self.block_size
        self.queue = lax.cond(
            self.extended_count > 0,
            lambda: jnp.nonzero(is_extended, size=size, fill_value=tile_count)[0].astype(jnp.int32),
            lambda: jnp.zeros(size, jnp.int32),
        )

    def _shift_rows(self) -> tuple[Float[Array, "t k r"], Float[Array, "t m r"]]:
        """Return Z and E, which are right for the problems that need no extended precision."""
        (X, Y), segments = lax.stop_gradient(self.tile[:2]), self.tile.segments
        (matrix, offset, *_), k, first_column = self.linearization, X.shape[2], X.mT[:, :1]
        shifts = jnp.where(np.arange(k)[None] > 0, matrix[:, 0], 0), offset[..., 0]
        x_shift, y_shift = (a[..., None] for a in segments.gather(shifts))
        is_shifted = is_fused(X, 2) or segments.ids is not None  # as in the layouts' `get_shift`
        Z = X.mT + first_column * x_shift if is_shifted else X.mT
        return jnp.broadcast_to(Z, (len(Y), *Z.shape[1:])), Y - first_column * y_shift

    def solve(self, rhs: Float[Array, "g m k"]) -> Float[Array, "g m k"]:
        """Solve `step @ Z'WZ = rhs` with the factorization."""
        return self._refine(self._apply_inverse(rhs), rhs)

    def refine_step(self) -> Float[Array, "g m k"]:
        """Return the coefficients of E on Z, as accurately as `solve` would."""
        return self._refine(self.linearization.step, None)

    def _apply_inverse(self, rhs: Float[Array, "g m k"]) -> Float[Array, "g m k"]:
        whitening = self.linearization.whitening
        return combine_columns(combine_columns(rhs, whitening), whitening.mT)

    def _refine(self, step: Float[Array, "g m k"], rhs: Float[Array, "g m k"] | None) -> Array:
        """Take a step of iterative refinement where the normal equations lost over two digits.

        A `rhs` of None stands for `E @ WZ`.
        """
        tile, whitening = lax.stop_gradient(self.tile), self.linearization.whitening
        # The ratio is a lower bound on a column's variance inflation factor.
        is_inflated = ((whitening**2).sum(2) > _MAX_INFLATION * get_diagonal(whitening) ** 2).any(1)
        is_refined = is_inflated & ~self.linearization.is_extended

        def refine() -> Array:
            Z, E = self._shift_rows()
            errors = (E if rhs is None else 0) - _multiply(tile.segments.gather(step), Z)
            products = tile.segments.sum(_multiply_transposed(tile.apply_weights(errors), Z))
            correction = self._apply_inverse(products if rhs is None else rhs + products)
            return jnp.where(is_refined[:, None, None], step + correction, step)

        return lax.cond(is_refined.any(), refine, lambda: step)

    def _map_tiles(self, function: TileFunction, per_group: Any = (), per_tile: Any = ()) -> Any:
        """Evaluate `function(Z, E, *per_group, *per_tile)`; E is NaN in non-finite rows."""
        (X, Y), segments = lax.stop_gradient(self.tile[:2]), self.tile.segments
        linearization = self.linearization

        def replace_block(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            start, results = carry
            indices = lax.dynamic_slice_in_dim(self.queue, start, self.block_size)
            groups = indices if segments.ids is None else _take(segments.ids, indices)
            block, operands = _take((linearization, per_group), groups)
            transform = jnp.concatenate([block.matrix, -block.offset.mT], axis=2)
            scales = block.squares, block.column_rms
            basis = map_over_groups(
                OrthogonalBasis.from_scales, None, *scales, transform, scalar=False
            )
            x, y = _take((X, Y), indices)
            is_finite = jnp.isfinite(x).all(2)[:, None] & jnp.isfinite(y)
            Z, E = basis.apply(*(jnp.where(jnp.isfinite(a), a, 0) for a in (x.mT, y)))
            Z = jnp.where(jnp.isfinite(Z), Z, 0)
            values = function(
                Z, jnp.where(is_finite, E, jnp.nan), *operands, *_take(per_tile, indices)
            )
            results = jax.tree.map(lambda a, b: a.at[indices].set(b, mode="drop"), results, values)
            return start + self.block_size, results

        results = function(*self._shift_rows(), *segments.gather(per_group), *per_tile)
        return lax.while_loop(
            lambda carry: carry[0] < self.extended_count, replace_block, (jnp.int32(0), results)
        )[1]

    def compute_residuals(self) -> Float[Array, "t m r"]:
        return self._map_tiles(
            lambda Z, E, step: E - _multiply(step, Z), (self.linearization.step,)
        )

    def compute_columns(self) -> Float[Array, "t k r"]:
        return self._map_tiles(lambda Z, _: Z)

    def multiply(self, coef: Float[Array, "g m k"]) -> Float[Array, "t m r"]:
        """Return `coef @ Z.T`. It is linear in `coef`, and differentiable in `X`."""
        return self._apply_accurately(coef, transposed=False)

    def multiply_transposed(self, values: Float[Array, "t m r"]) -> Float[Array, "g m k"]:
        """Return `values @ Z`, summed over each group's rows."""
        return self.tile.segments.shards.sum(self._apply_accurately(values, transposed=True))

    def _apply_accurately(self, operand: Array, *, transposed: bool) -> Array:
        tile, matrix = self.tile, self.linearization.matrix
        segments = tile.segments.without_shards()

        def multiply(coef: Array) -> Array:
            return self._map_tiles(lambda Z, _, coef: _multiply(coef, Z), (coef,))

        def multiply_transposed(values: Array) -> Array:
            return segments.sum(
                self._map_tiles(lambda Z, _, a: _multiply_transposed(a, Z), (), (values,))
            )

        def multiply_plainly(operand: Array) -> Array:
            X = tile.X if tile.weights is None else jnp.where(jnp.isfinite(tile.X), tile.X, 0)
            if transposed:
                return combine_columns(segments.sum(sum_products(operand, X)), matrix)
            return multiply_rows(segments.gather(combine_columns(operand, matrix.mT)), X)

        if transposed:
            return _attach_transpose(multiply_transposed, multiply, multiply_plainly, operand)
        return _attach_transpose(multiply, multiply_transposed, multiply_plainly, operand)


def _attach_transpose(
    apply: Callable[[Array], Array],
    transpose: Callable[[Array], Array],
    reference: Callable[[Array], Array],
    operand: Array,
) -> Array:
    """Return `apply(operand)`, a linear map with loops that JAX cannot transpose.

    It is the solution of the triangular system `(u - reference(v), v) = (0, operand)`. So
    `custom_linear_solve` takes its transpose from `transpose`, and its derivative from `reference`,
    the same map in plain arithmetic. Work on the zero component is dead code.
    """
    # An empty sum is zero and is linear in `operand`, which JAX 0.11 requires to transpose it.
    zeros = jnp.broadcast_to(operand[:0].sum(), jax.eval_shape(reference, operand).shape)
    return lax.custom_linear_solve(
        lambda x: (x[0] - reference(x[1]), x[1]),
        (zeros, operand),
        solve=lambda _, b: (b[0] + apply(b[1]), b[1]),
        transpose_solve=lambda _, b: (b[0], b[1] + transpose(b[0])),
    )[0]


def _take[T](tree: T, indices: Array) -> T:
    return jax.tree.map(lambda array: jnp.take(array, indices, axis=0, mode="clip"), tree)


def _multiply(coef: Float[Array, "t m k"], Z: Float[Array, "t k r"]) -> Float[Array, "t m r"]:
    if Z.shape[2] == 1 and not is_fused(Z, 1):
        return multiply_rows(coef, Z.mT)
    return combine_columns(coef, Z)


def _multiply_transposed(
    values: Float[Array, "t m r"], Z: Float[Array, "t k r"]
) -> Float[Array, "t m k"]:
    if values.shape[1] == 1 and Z.shape[2] > 1 and is_fused(Z, 1):
        return jnp.stack(sum_rows([Z[:, j, None] * values for j in range(Z.shape[1])]), axis=2)
    return sum_products(values, Z.mT)


def multiply_rows(coef: Float[Array, "t m k"], X: Float[Array, "#t r k"]) -> Float[Array, "t m r"]:
    """Return `coef @ X.T`, if possible in a form whose transpose in `X` is elementwise."""
    if _is_elementwise(coef.shape[1], len(coef), X):
        return (X[:, None] * coef[:, :, None]).sum(3)
    return matmul(coef, X.mT)


def sum_products(values: Float[Array, "t m r"], X: Float[Array, "#t r k"]) -> Float[Array, "t m k"]:
    """Return `values @ X`, in the form of `multiply_rows`."""
    if _is_elementwise(values.shape[1], len(values), X):
        return (X[:, None] * values[..., None]).sum(2)
    return matmul(values, X)


def _is_elementwise(outcome_count: int, tile_count: int, X: Array) -> bool:
    return X.shape[1] == 1 or (outcome_count == 1 and len(X) == tile_count)
