"""Control of the BLAS library's own threads."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

_lock, _limits = threading.Lock(), ExitStack()
_user_count = 0


@cache
def _get_controller() -> Any:
    from threadpoolctl import ThreadpoolController  # only wide fits need it

    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Keep BLAS to one thread, since its threads would compete with those that call it.

    The limit is process-wide, so the last of several concurrent users restores it.
    """
    global _user_count
    with _lock:
        if not _user_count:
            _limits.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _user_count += 1
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if not _user_count:
                _limits.close()
