"""A progress bar that appears only for long runs, and only on a terminal or in a notebook."""

__lazy_modules__ = ["tqdm.auto"]  # in a notebook, importing it probes for widgets

import threading
from functools import cache
from typing import Any

from tqdm.auto import tqdm

from jaxreg.runtime.threads import raise_if_cancelled

_DELAY_SECONDS = 3


@cache
def _get_bar_class() -> type:
    """Subclass tqdm without its monitor thread and its multiprocessing lock.

    Creating that lock would set the process's multiprocessing start method.
    """
    return type("ProgressBar", (tqdm,), {"_lock": threading.RLock(), "monitor_interval": 0})


class Progress:
    """A thread-safe progress bar. `advance` is also a cancellation point."""

    def __init__(self, total: float, description: str) -> None:
        self._bar = _get_bar_class()(
            desc=description,
            total=total,
            delay=_DELAY_SECONDS,
            leave=False,
            disable=None,
            miniters=0,
            bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
        )
        self._lock = threading.Lock()

    def advance(self, amount: float) -> None:
        raise_if_cancelled()
        with self._lock:
            self._bar.update(amount)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exc_info: Any) -> None:
        with self._lock:
            self._bar.close()
