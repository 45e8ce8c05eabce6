"""Linear algebra on one group's small matrices, and its vectorization over groups."""

__lazy_modules__ = ["jaxreg.tracing.scalarize"]

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.kernels.reductions import sum_rows
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime import tuning
from jaxreg.runtime.namespace import (
    get_namespace,
    has_jax_arrays,
    matmul,
)
from jaxreg.runtime.tuning import SCALAR_TERMS, get_panel_width
from jaxreg.tracing.scalarize import UnsupportedError, scalarize

_MAX_LEAF_COLUMNS = 4


def map_over_groups[T](function: Callable[..., T], *args: Any, scalar: bool) -> T:
    """Compute `vmap(function)(*args)`. `scalar` tries scalarization, faster for small systems.

    On NumPy arrays, `function` gets the whole batch.
    """
    if not has_jax_arrays(args):
        return function(*args)
    # On a GPU, float32 matmuls would default to TF32, which has a 10-bit mantissa.
    with jax.default_matmul_precision("highest"):
        if scalar:
            with suppress(UnsupportedError):
                return scalarize(function, *args, sum_rows=sum_rows)
        return jax.vmap(function)(*args)


def select_groups[T](is_first: Bool[Array, "*g"], first: T, second: T) -> T:
    """Take each group's arrays from the pytree `first` where `is_first`, and else from `second`."""
    xp = get_namespace(is_first)
    if xp is np and (count := np.count_nonzero(is_first)) in (0, is_first.size):
        return first if count else second
    return jax.tree.map(
        lambda a, b: xp.where(is_first[..., *[None] * (a.ndim - is_first.ndim)], a, b),
        first,
        second,
    )


def get_diagonal(a: Float[Array, "*batch k k"]) -> Float[Array, "*batch k"]:
    if isinstance(a, np.ndarray):
        return a.diagonal(0, -2, -1)
    k = a.shape[-1]  # a strided slice, since `jnp.diagonal` would gather
    return lax.slice_in_dim(a.reshape(*a.shape[:-2], k * k), 0, None, k + 1, axis=-1)


@cache
def get_lower_mask(k: int) -> Bool[np.ndarray, "k k"]:
    return np.tri(k, dtype=bool)


def mask_upper_triangle(a: Float[Array, "*batch k k"]) -> Float[Array, "*batch k k"]:
    """Return the upper triangular `a` with its lower triangle as compile-time zeros."""
    return a if isinstance(a, np.ndarray) else jnp.where(get_lower_mask(a.shape[-1]).T, a, 0)


def symmetrize(a: Float[Array, "*batch k k"]) -> Float[Array, "*batch k k"]:
    """Mirror the lower triangle of `a`, which is symmetric up to rounding error."""
    return get_namespace(a).where(get_lower_mask(a.shape[-1]), a, a.mT)


def dot(a: Float[Any, "*batch k"], b: Float[Any, "*batch k"]) -> Float[Any, "*batch"]:
    """Sum `a * b` over the last axis, with broadcasting. NumPy's `sum` is slow on a short axis."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        has_short_rows = a.shape[-1] < 32 and a.size > 256
        return np.einsum("...k,...k", a, b) if has_short_rows else np.vecdot(a, b)
    return (a * b).sum(-1)


def multiply_vector(
    matrix: Float[Array, "*batch j k"], vector: Float[Array, "*batch k"]
) -> Float[Array, "*batch j"]:
    return matmul(matrix, vector[..., None])[..., 0]


def factor_ldl(
    gram: Float[Array, "*g k k"], min_pivot: Float[Array, "*g k"], *, unroll: bool
) -> tuple[Float[Array, "*g k k"], Float[Array, "*g k"]]:
    """Compute the LDL factorization of `gram = X.T @ X`, without pivoting.

    This is Gram-Schmidt in column order, on the Gram matrix. It returns the unit upper triangular
    `U = inv(L).T`, which makes the columns of `X @ U` orthogonal, and the reciprocal pivots `1 /
    D`. A column whose pivot is below `min_pivot`, or is within rounding error of zero, is aliased:
    its reciprocal is zero and it is not projected out of later columns. `unroll` trades compile
    time for speed.

    LAPACK's Cholesky cannot skip aliased columns, and JAX's batched LAPACK calls can deadlock when
    two threads make them concurrently.
    """
    min_pivot = min_pivot + get_tolerances(gram.dtype).negligible * get_diagonal(gram)
    if isinstance(gram, np.ndarray):
        return _factor_panel(gram, min_pivot, unroll=True)
    is_scalar = tuning.should_scalarize_iteration(gram.shape[-1])
    factor = partial(_factor_one, unroll=unroll or is_scalar)
    if gram.ndim > 2:
        return map_over_groups(factor, gram, min_pivot, scalar=is_scalar)
    return factor(gram, min_pivot)


def _factor_one(gram: Array, min_pivot: Array, *, unroll: bool) -> tuple[Array, Array]:
    if (width := get_panel_width(len(gram), unroll=unroll)) < len(gram):
        return _factor_by_panels(gram, min_pivot, width, unroll=unroll)
    return _factor_panel(gram, min_pivot, unroll=unroll)


def _factor_panel(gram: Array, min_pivot: Array, *, unroll: bool) -> tuple[Array, Array]:
    if unroll and gram.shape[-1] > SCALAR_TERMS:
        return _factor_recursively(gram, min_pivot)
    return _factor_by_columns(gram, min_pivot, unroll=unroll)


def _factor_by_columns(gram: Array, min_pivot: Array, *, unroll: bool) -> tuple[Array, Array]:
    xp, k = get_namespace(gram), gram.shape[-1]

    def eliminate_column(j: Any, augmented: Array) -> Array:
        inverse_pivot = _invert_pivots(augmented[..., j, j], min_pivot[..., j])
        multipliers = xp.where(
            np.arange(k) > j, augmented[..., :k, j] * inverse_pivot[..., None], 0
        )
        return augmented - augmented[..., j, None] * multipliers[..., None, :]

    # The column operations that reduce `gram` to its pivots transform the identity into U.
    augmented = xp.concatenate([gram, xp.broadcast_to(np.eye(k, dtype=gram.dtype), gram.shape)], -2)
    if unroll:
        for j in range(k - 1):
            augmented = eliminate_column(j, augmented)
    else:
        augmented = lax.fori_loop(0, k - 1, eliminate_column, augmented)
    return augmented[..., k:, :], _invert_pivots(get_diagonal(augmented[..., :k, :]), min_pivot)


def _factor_recursively(gram: Array, min_pivot: Array) -> tuple[Array, Array]:
    """Factor the leading half of the columns, then its Schur complement, mostly by matmuls."""
    xp, k = get_namespace(gram), gram.shape[-1]
    if k <= _MAX_LEAF_COLUMNS:
        return _factor_by_columns(gram, min_pivot, unroll=True)
    first, second = slice(k // 2), slice(k // 2, None)
    first_upper, first_pivots = _factor_recursively(gram[..., first, first], min_pivot[..., first])
    cross_products = first_upper.mT @ gram[..., first, second]
    multipliers = cross_products * first_pivots[..., None]
    second_upper, second_pivots = _factor_recursively(
        gram[..., second, second] - cross_products.mT @ multipliers, min_pivot[..., second]
    )
    blocks = [
        [first_upper, -(first_upper @ multipliers) @ second_upper],
        [xp.zeros_like(multipliers.mT), second_upper],
    ]
    return xp.concatenate([xp.concatenate(row, -1) for row in blocks], -2), xp.concatenate(
        [first_pivots, second_pivots], -1
    )


def _invert_pivots(pivot: Array, min_pivot: Array) -> Array:
    return 1 / get_namespace(pivot).where(pivot > min_pivot, pivot, np.inf)


def _factor_by_panels(
    gram: Array, min_pivot: Array, width: int, *, unroll: bool
) -> tuple[Array, Array]:
    """Compute a blocked LDL in a loop over panels, which bounds the size of the program."""
    k = len(gram)
    gram, min_pivot = (jnp.pad(array, (0, -k % width)) for array in (gram, min_pivot))

    def eliminate_panel(
        carry: tuple[Array, Array], start: Any
    ) -> tuple[tuple[Array, Array], Array]:
        schur_complement, unit_upper = carry
        slice_panel = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=width)
        rows, columns = slice_panel(schur_complement), slice_panel(unit_upper, axis=1)
        panel_upper, inverse_pivots = _factor_panel(
            slice_panel(rows, axis=1), slice_panel(min_pivot), unroll=unroll
        )
        is_trailing = np.arange(len(gram)) >= start + width
        cross_products = jnp.where(is_trailing[None], panel_upper.T @ rows, 0)
        columns = columns @ panel_upper
        unit_upper = lax.dynamic_update_slice_in_dim(unit_upper, columns, start, 1)
        multipliers = cross_products * inverse_pivots[:, None]
        return (
            schur_complement - cross_products.T @ multipliers,
            unit_upper - columns @ multipliers,
        ), inverse_pivots

    initial_carry = gram, jnp.eye(len(gram), dtype=gram.dtype)
    (_, unit_upper), inverse_pivots = lax.scan(
        eliminate_panel, initial_carry, np.arange(0, len(gram), width)
    )
    return unit_upper[:k, :k], inverse_pivots.ravel()[:k]


def invert_independent(
    gram: Float[Array, "*g k k"], min_pivot: Float[Array, "*g k"]
) -> tuple[Float[Array, "*g k k"], Bool[Array, "*g k"]]:
    """Return the inverse of `gram` on its independent columns, zero elsewhere, and their mask."""
    transform, inverse_pivots = factor_ldl(gram, min_pivot, unroll=False)
    return matmul(transform * inverse_pivots[..., None, :], transform.mT), inverse_pivots > 0


def mask_covariance(vcov: Float[Any, "g k k"], mask: Any) -> Float[Any, "g k k"]:
    """Return `vcov` with NaN in the rows and columns of the `(g, k)` `mask`."""
    return get_namespace(vcov).where(mask[:, None] | mask[..., None], np.nan, vcov)
