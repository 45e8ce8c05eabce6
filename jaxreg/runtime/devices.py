"""The choice of device for data on the host, and of a kernel's form for its operands' device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import jax
from jax import lax

_state = threading.local()


class Placement(NamedTuple):
    """A `jax.default_device` setting, and whether jaxreg chose it, and not its caller."""

    device: Any
    is_automatic: bool


def get_default_device() -> Any:
    """Return this thread's `jax.default_device` setting: a device, a platform name or None."""
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def resolve_device() -> Any:
    setting = get_default_device()
    return jax.local_devices(backend=setting)[0] if isinstance(setting, str | None) else setting


def is_accelerated() -> bool:
    """Return whether JAX's default device is not a CPU. The name "cpu" starts no back end."""
    return get_default_device() != "cpu" and resolve_device().platform != "cpu"


def find_accelerator() -> Any:
    """Return the first accelerator, or None."""
    device = jax.local_devices()[0]
    return None if device.platform == "cpu" else device


def get_placement() -> Placement:
    """Return the placement for work on host data: the caller's device, or else the CPU.

    A linear fit reads its data about twice, so a transfer would cost more than it saves.
    """
    if (device := get_default_device()) is not None:
        return Placement(device, getattr(_state, "is_automatic", False))
    platforms = jax.config.jax_platforms or "cpu"  # type: ignore[attr-defined]
    return Placement("cpu" if "cpu" in platforms else None, is_automatic=True)


@contextmanager
def use_placement(placement: Placement) -> Iterator[None]:
    previous, _state.is_automatic = getattr(_state, "is_automatic", False), placement.is_automatic
    try:
        with jax.default_device(placement.device):
            yield
    finally:
        _state.is_automatic = previous


def is_host_data_accelerated() -> bool:
    """Return whether work on host data that starts in this thread goes to an accelerator."""
    with use_placement(get_placement()):
        return is_accelerated()


def prefer_accelerator(is_worthwhile: bool) -> AbstractContextManager[None]:
    """Move a worker's iterative fit to an accelerator, unless the caller chose a device."""
    if is_worthwhile and get_placement().is_automatic and (device := find_accelerator()):
        return use_placement(Placement(device, is_automatic=True))
    return nullcontext()


def select_by_platform[T](cpu_form: Callable[[], T], accelerator_form: Callable[[], T]) -> T:
    """Trace both forms, and compile the one for the device that the operands turn out to be on."""
    if find_accelerator() is None:
        return cpu_form()
    return lax.platform_dependent(cpu=cpu_form, default=accelerator_form)
