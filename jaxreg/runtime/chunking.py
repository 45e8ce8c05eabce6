"""Run a fixed-size kernel over any number of items: pad, map on threads, and trim."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import numpy as np

from jaxreg.runtime import devices, tuning
from jaxreg.runtime.buffers import allocate_aligned, ensure_aligned
from jaxreg.runtime.namespace import (
    select_kernel,
)
from jaxreg.runtime.threads import map_in_threads

_MATRIX_CHUNK_VALUES = 1 << 15
_ELEMENTWISE_ROWS = 1 << 17  # smaller slices spend their time on handing over the GIL


def pad_items[T](tree: T, size: int, *, fill: Any = None, axis: int = 0, dtype: Any = None) -> T:
    """Pad each leaf to an aligned array of length `size` along `axis`.

    The padding is `fill`, or a repeat of the last item if `fill` is None.
    """

    def pad(array: np.ndarray) -> np.ndarray:
        count = array.shape[axis]
        if count == size and array.dtype == (dtype or array.dtype):
            return ensure_aligned(array)
        shape = list(array.shape)
        shape[axis] = size
        padded = allocate_aligned(tuple(shape), dtype or array.dtype)
        source, target = array.swapaxes(axis, 0), padded.swapaxes(axis, 0)
        target[:count] = source
        target[count:] = fill if fill is not None else source[-1:] if count else 0
        return padded

    return jax.tree.map(lambda leaf: pad(np.asarray(leaf)), tree)


def trim_items[T](tree: T, count: int) -> T:
    """Return the first `count` items of each leaf, as NumPy arrays."""
    if devices.is_accelerated():
        tree = jax.device_get(tree)  # starts all the copies before it waits for one
    return jax.tree.map(lambda array: np.asarray(array)[:count], tree)


def collect_items[T](
    parts: Iterable[tuple[Any, T]],
    shape: tuple[int, ...],
    out: Any = None,
    order: Literal["C", "F"] = "C",
) -> T:
    """Write each `(index, part)` into the pytree `out`, whose leading axes are `shape`.

    If `out` is None, it is allocated from the first part, in memory order `order`.
    """
    for index, part in parts:
        if out is None:
            out = jax.tree.map(
                lambda a: np.empty(shape + a.shape[len(shape) :], a.dtype, order), part
            )
        for out_leaf, part_leaf in zip(jax.tree.leaves(out), jax.tree.leaves(part), strict=True):
            out_leaf[index] = part_leaf
    return out


def map_in_chunks[A, T](
    kernel: Callable[[A], T],
    load: Callable[[slice], A],
    count: int,
    chunk_size: int,
    order: Literal["C", "F"] = "C",
) -> T:
    """Compute `kernel(load(slice(count)))`, passing exactly `chunk_size` items per call."""

    def run_chunk(start: int) -> tuple[slice, T]:
        items = slice(start, min(start + chunk_size, count))
        return items, trim_items(kernel(pad_items(load(items), chunk_size)), items.stop - start)

    starts = range(0, max(count, 1), chunk_size)  # if count is 0, one call gives the structure
    return collect_items(map_in_threads(run_chunk, starts), (count,), order=order)


def map_matrices[T](
    kernel: Callable[..., T], load: Callable[[slice], tuple[np.ndarray, ...]], count: int, k: int
) -> T:
    """Compute the portable `kernel(*load(slice(count)))`, whose items are `(k, k)` matrices."""
    is_eager = tuning.is_eager_job(0, count, k)
    chunk_size = max(1, _MATRIX_CHUNK_VALUES // k**2)
    return map_in_chunks(
        lambda arrays: select_kernel(kernel, is_eager=is_eager)(*arrays),
        load,
        count,
        min(chunk_size, max(count, 1)) if is_eager else chunk_size,
    )


def map_elementwise[T](function: Callable[..., T], *arrays: Any) -> T:
    """Compute `function(*arrays)`; for long NumPy vectors, on threads and in slices."""
    first, size = arrays[0], _ELEMENTWISE_ROWS
    if not isinstance(first, np.ndarray) or first.ndim != 1 or len(first) < 2 * size:
        return function(*arrays)

    def evaluate_slice(rows: slice) -> T:
        return function(*(a[rows] if np.shape(a) == first.shape else a for a in arrays))

    out = jax.tree.map(lambda a: allocate_aligned(first.shape, a.dtype), evaluate_slice(slice(2)))
    slices = [slice(start, start + size) for start in range(0, len(first), size)]
    list(
        map_in_threads(lambda rows: collect_items([(rows, evaluate_slice(rows))], (), out), slices)
    )
    return out
