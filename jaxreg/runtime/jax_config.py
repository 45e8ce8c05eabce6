"""The JAX settings that the kernels assume, applied per thread to preserve the caller's."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def use_kernel_config() -> Iterator[None]:
    """Disable the debugging and strictness options that valid kernels would violate.

    Kernels return NaN for what cannot be estimated, multiply floats by boolean masks, and transfer
    NumPy inputs implicitly. As a decorator, this also covers rules that JAX traces later.
    """
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
    ):
        yield
