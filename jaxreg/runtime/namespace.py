"""The operations that let one kernel run on NumPy arrays, eagerly, or on JAX arrays, compiled.

A portable kernel takes `xp = get_namespace(array)` and uses only what NumPy and `jax.numpy` share.
It must not update an argument in place. NumPy has no `vmap`, so it accepts leading batch axes.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.runtime.compilation import jit

_NUMPY_TYPES = np.ndarray, np.generic


def get_namespace(array: Any) -> Any:
    return np if isinstance(array, _NUMPY_TYPES) else jnp


def has_jax_arrays(tree: Any) -> bool:
    return any(map(_is_jax_type, set(map(type, jax.tree_util.tree_leaves(tree)))))


@cache
def _is_jax_type(leaf_type: type) -> bool:
    return issubclass(leaf_type, jax.Array | jax.core.Tracer)


def jit_portable[T](function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """Compile a portable kernel for the calls that pass a JAX array; run the others on NumPy."""
    compiled = jit(function, **options)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        return (compiled if has_jax_arrays(args) else function)(*args, **kwargs)

    call.compiled = compiled  # type: ignore[attr-defined]
    return call


def select_kernel[T](kernel: Callable[..., T], *, is_eager: bool) -> Callable[..., T]:
    """Return the version of a `jit_portable` kernel to call on NumPy arrays that are used once."""
    return kernel if is_eager else kernel.compiled  # type: ignore[attr-defined]


def select_backend[T](arrays: T, *, is_eager: bool) -> T:
    """Return NumPy `arrays` in the form that makes portable kernels run eagerly, or compiled."""
    return arrays if is_eager else jax.device_put(arrays)


def stop_gradient[T](array: T) -> T:
    return array if isinstance(array, _NUMPY_TYPES) else lax.stop_gradient(array)


def clip(array: Any, low: Any, high: Any) -> Any:
    """Compute `clip`, whose NumPy version has several times the overhead."""
    xp = get_namespace(array)
    return xp.minimum(xp.maximum(array, low), high)


def matmul(a: Any, b: Any) -> Any:
    """Compute `a @ b` at full precision. On a GPU, float32 would default to TF32 (10 bits)."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def einsum(subscripts: str, *operands: Any) -> Any:
    """Compute `einsum` at full precision. NumPy's does not use BLAS, so prefer `matmul`."""
    if all(isinstance(operand, np.ndarray) for operand in operands):
        return np.einsum(subscripts, *operands)
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def while_loop[T](
    xp: Any, should_continue: Callable[[T], Any], step: Callable[[T], T], carry: T
) -> T:
    if xp is not np:
        return lax.while_loop(should_continue, step, carry)
    while should_continue(carry):
        carry = step(carry)
    return carry


def fori_loop[T](xp: Any, count: int, step: Callable[[Any, T], T], carry: T) -> T:
    if xp is not np:
        return lax.fori_loop(0, count, step, carry)
    for index in range(count):
        carry = step(index, carry)
    return carry


def scan[T](
    xp: Any, step: Callable[[T, Any], tuple[T, Any]], carry: T, count: int
) -> tuple[T, Any]:
    """Fold `step` over `range(count)`, and stack the array that each step also returns."""
    if xp is not np:
        return lax.scan(step, carry, np.arange(count, dtype=np.int32))
    outputs = []
    for index in range(count):
        carry, output = step(carry, index)
        outputs.append(output)
    return carry, np.stack(outputs)
