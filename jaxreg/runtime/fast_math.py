"""Fast-math compilation on a CPU: reassociation lets XLA vectorize sums.

NaN, infinities and division keep their IEEE semantics, but the order of `a + b + c` is unspecified.
Do not use it for reorthogonalization: an orthogonal basis depends on how each sum is rounded.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxreg.runtime import devices
from jaxreg.runtime.compilation import jit

_COMPILER_OPTIONS = {"xla_cpu_enable_fast_math": True} | {
    f"xla_cpu_fast_math_honor_{feature}": True
    for feature in ("nans", "infs", "division", "functions")
}
_probe_kernel = jax.jit(lambda: 0, compiler_options=_COMPILER_OPTIONS)  # noqa: TID251 (only ever one program)


def jit_with_fast_math[T](
    function: Callable[..., T], static_argnums: tuple[int, ...]
) -> Callable[..., T]:
    """Like `jit`, but with fast-math in the calls that support it."""
    strict_kernel = jit(function, static_argnums=static_argnums)
    fast_math_kernel = jit(
        function, static_argnums=static_argnums, compiler_options=_COMPILER_OPTIONS
    )

    def call(*args: Any) -> T:
        return (fast_math_kernel if _supports_fast_math() else strict_kernel)(*args)

    return call


def _supports_fast_math() -> bool:
    """Return whether the fast-math compiler options can be used in the current context.

    JAX rejects `compiler_options` inside a caller's `jit`, and XLA may remove these flags.
    """
    if devices.is_accelerated():
        return False
    try:
        _probe_kernel()
    except (ValueError, jax.errors.JaxRuntimeError):
        return False
    return True
