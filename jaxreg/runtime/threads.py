"""Host thread pools that prepare data and call the kernels."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import jax
import numpy as np

from jaxreg.runtime import devices, tuning
from jaxreg.runtime.jax_config import use_kernel_config

_worker_state = threading.local()

# Limits the results queued for a slow consumer. Python 3.12 (GPU images) has no `buffersize`.
_MAP_OPTIONS = {"buffersize": 8 * tuning.THREAD_COUNT} if sys.version_info >= (3, 14) else {}


@cache
def _get_pool(depth: int) -> ThreadPoolExecutor:
    """Return the pool for nesting level `depth`. Tasks wait only on deeper pools: no deadlock."""
    return ThreadPoolExecutor(
        tuning.THREAD_COUNT, "jaxreg", lambda: setattr(_worker_state, "depth", depth)
    )


@contextmanager
def use_float64() -> Iterator[None]:
    """Enable float64 and silence NumPy's floating-point warnings, in this thread only."""
    with jax.enable_x64(True), use_kernel_config(), np.errstate(all="ignore"):
        yield


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if `cancel_event` is set, as after the caller's `KeyboardInterrupt`.

    Long-running loops on the host must call this.
    """
    if (cancel_event := getattr(_worker_state, "cancel_event", None)) and cancel_event.is_set():
        raise CancelledError


def map_in_threads[A, T](
    function: Callable[[A], T], items: Iterable[A], *, is_cheap: bool = False
) -> Iterator[T]:
    """Yield `map(function, items)` from a pool, under `use_float64`, where `get_placement` says.

    JAX's settings and tracing state are thread-local, so the tasks neither change the caller's
    settings nor are captured by a `jit` that the caller is tracing. A worker thread runs the tasks
    inline if there is one item or `is_cheap` is set, because dispatching them would cost more.
    """
    items, depth = list(items), getattr(_worker_state, "depth", 0)
    if depth and (is_cheap or len(items) == 1):
        raise_if_cancelled()
        yield from map(function, items)
        return
    placement = devices.get_placement()
    cancel_event = _worker_state.cancel_event if depth else threading.Event()

    def run_task(item: A) -> T:
        _worker_state.cancel_event = cancel_event
        raise_if_cancelled()
        with use_float64(), devices.use_placement(placement):
            return function(item)

    try:
        yield from _get_pool(depth + 1).map(run_task, items, **_MAP_OPTIONS)
    finally:
        if not depth:
            cancel_event.set()


def run_in_worker[T](function: Callable[[], T]) -> T:
    """Call `function` on a worker thread, with the isolation of `map_in_threads`."""
    (result,) = map_in_threads(lambda _: function(), [None])
    return result
