"""Aligned host arrays that XLA can read without a copy."""

import math
import threading
from typing import Any

import numpy as np
import pyarrow as pa

# Per-thread staging buffers, reused between calls so that they stay in the CPU cache.
_staging_buffers = threading.local()
_MAX_CACHED_BYTES = 1 << 24


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Allocate an uninitialized, 64-byte aligned array. Arrow's memory pool avoids page faults."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(pa.allocate_buffer(byte_count), dtype).reshape(shape)


def copy_aligned(array: np.ndarray) -> np.ndarray:
    copy = allocate_aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def ensure_aligned(array: np.ndarray) -> np.ndarray:
    """Return `array` if it is C-contiguous and aligned, or else an aligned copy."""
    return array if _is_aligned(array) else copy_aligned(array)


def stage_array(dtype: Any, buffer_name: str, array: Any) -> Any:
    """Return `array` as an aligned array of `dtype`, copying into a staging buffer if needed.

    The copy is valid until this thread next stages an array with the same `buffer_name`.
    """
    if array is None or (array.dtype == dtype and _is_aligned(array)):
        return array
    byte_count = array.size * np.dtype(dtype).itemsize
    buffer = getattr(_staging_buffers, buffer_name, None)
    if buffer is None or len(buffer) < byte_count:
        buffer = allocate_aligned((byte_count,), np.uint8)
        if byte_count <= _MAX_CACHED_BYTES:
            setattr(_staging_buffers, buffer_name, buffer)
    copy = buffer[:byte_count].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _is_aligned(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.ctypes.data % 64 == 0
