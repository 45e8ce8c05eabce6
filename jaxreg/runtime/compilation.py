"""`jit` for jaxreg's kernels, with a bound on the compiled code that a process retains.

JAX caches thousands of executables per function. On a CPU each holds memory mappings, up to 700 for
a nonlinear model, and a Linux process crashes above 65,530 (`vm.max_map_count`).
"""

import gc
import math
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import jax

# Under half of the limit, because kernels that are running outlive their eviction.
_MAX_NEW_MAPPINGS = 30_000

_compiled_kernels: dict[Callable[..., Any], Callable[..., Any]] = {}
_baseline_mapping_count = math.inf  # minimum since the last eviction: mappings we cannot free


def jit[T](function: Callable[..., T], compiler: Any = jax.jit, **options: Any) -> Callable[..., T]:
    """Wrap a module-level `function` in `compiler(function, **options)`, rebuilt after eviction."""

    def build_kernel() -> Callable[..., T]:
        @wraps(function)
        def evict_and_trace(*args: Any, **kwargs: Any) -> T:
            _evict_kernels_if_over_limit()
            return function(*args, **kwargs)

        return compiler(evict_and_trace, **options)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        return (_compiled_kernels.get(call) or _compiled_kernels.setdefault(call, build_kernel()))(
            *args, **kwargs
        )

    return call


def _evict_kernels_if_over_limit() -> None:
    """Clear the kernel cache if the mapping count has grown by more than `_MAX_NEW_MAPPINGS`.

    JAX frees executables when their function is garbage collected, so a kernel that another thread
    is running stays valid.
    """
    global _baseline_mapping_count
    mapping_count = count_memory_mappings()
    if mapping_count > _baseline_mapping_count + _MAX_NEW_MAPPINGS:
        _baseline_mapping_count = mapping_count
        _compiled_kernels.clear()
        gc.collect()
    _baseline_mapping_count = min(_baseline_mapping_count, mapping_count)


def count_memory_mappings() -> int:
    """Return this process's number of memory mappings, or 0 without Linux's `/proc`."""
    with suppress(OSError):
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    return 0
