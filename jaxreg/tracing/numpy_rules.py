"""NumPy implementations of JAX primitives, on values that have an extra leading batch axis.

A rule takes a primitive's params and returns its implementation, or raises `UnsupportedError`. The
batch axis of any operand may have length 1.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax
from scipy import special

from jaxreg.tracing.scalarize import UnsupportedError

Implementation = Callable[..., Any]

_SAME_NAME = (
    "abs add cbrt ceil exp exp2 expm1 floor log log1p pow sign sqrt square "
    "cos cosh sin sinh tan tanh acos acosh asin asinh atan atan2 atanh"
)
_ELEMENTWISE: dict[str, Implementation] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative,
    "max": np.maximum, "min": np.minimum, "is_finite": np.isfinite, "eq": np.equal,
    "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert,
    "logistic": special.expit, "erf": special.erf, "erfc": special.erfc, "lgamma": special.gammaln,
    "digamma": special.digamma, "copy": np.asarray, "stop_gradient": np.asarray,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}  # fmt: skip
_REDUCTIONS = {
    "reduce_sum": np.add, "reduce_prod": np.multiply, "reduce_max": np.maximum,
    "reduce_min": np.minimum, "reduce_and": np.bitwise_and, "reduce_or": np.bitwise_or,
}  # fmt: skip


def get_implementation(name: str, params: dict[str, Any]) -> Implementation:
    """Return the function that computes the primitive `name`, with a list for several results."""
    if name in _ELEMENTWISE and params.get("out_dtype") is None:
        return partial(_apply_elementwise, _ELEMENTWISE[name])
    if name in _REDUCTIONS:
        return partial(_reduce, _REDUCTIONS[name], _shift_axes(params["axes"]))
    match name:
        case "div" | "rem" | "select_n":
            rules: dict[str, Any] = {"div": _divide, "rem": _take_remainder, "select_n": _select}
            return partial(_apply_elementwise, rules[name])
        case "reduce" if ufuncs := _find_reducers(params["jaxpr"].jaxpr):
            return partial(_reduce_variadic, ufuncs, _shift_axes(params["dimensions"]))
        case "convert_element_type":
            return partial(_convert, np.dtype(params["new_dtype"]))
        case "integer_pow":
            return lambda x: x ** params["y"]
        case "round" if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return np.rint
        case "reshape" if params["dimensions"] is None:
            return lambda x: x.reshape(len(x), *params["new_sizes"])
        case "squeeze":
            return lambda x: x.squeeze(_shift_axes(params["dimensions"]))
        case "transpose":
            return lambda x: x.transpose(0, *_shift_axes(params["permutation"]))
        case "slice":
            strides = params["strides"] or [1] * len(params["start_indices"])
            index = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
            return lambda x: x[:, *index]
        case "concatenate":
            return lambda *parts: np.concatenate(_broadcast_batch(parts), params["dimension"] + 1)
        case "stack":
            return lambda *parts: np.stack(_broadcast_batch(parts), params["axis"] + 1)
        case "unstack":
            return lambda x: list(np.moveaxis(x, params["axis"] + 1, 0))
        case "split":
            return lambda x: np.split(x, np.cumsum(params["sizes"][:-1]), params["axis"] + 1)
        case "iota":
            shape, axis = params["shape"], params["dimension"]
            return lambda: _broadcast(
                shape, (axis,), np.arange(shape[axis], dtype=params["dtype"])[None]
            )
        case "broadcast_in_dim":
            return partial(_broadcast, params["shape"], params["broadcast_dimensions"])
        case "pad" if all(
            min(low, high) >= 0 == interior for low, high, interior in params["padding_config"]
        ):
            return partial(_pad, params["padding_config"])
        case "dot_general":
            return partial(_contract, params["dimension_numbers"], params["preferred_element_type"])
        case "gather" if not params["dimension_numbers"].operand_batching_dims:
            return partial(_gather, params)
        case "dynamic_slice":
            return partial(_slice_dynamically, params["slice_sizes"])
    raise UnsupportedError(name)


def _shift_axes(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _convert(dtype: np.dtype, x: np.ndarray) -> np.ndarray:
    """Cast as XLA does, which saturates a float at the integers' limits and maps NaN to zero."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype, copy=False)
    info = np.iinfo(dtype)
    low, high = dtype.type(info.min), dtype.type(info.max)
    return np.where(x >= high, high, np.where(x <= low, low, np.nan_to_num(x).astype(dtype)))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind not in "iu":
        return a / b
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)  # rounds toward zero


def _take_remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, a, np.fmod(a, b)) if a.dtype.kind in "iu" else np.fmod(a, b)


def _select(index: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if index.dtype == bool and len(cases) == 2:
        return np.where(index, *cases[::-1])
    return np.choose(index, cases, mode="clip")


def _reduce(ufunc: np.ufunc, axes: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    if x.size or ufunc.identity is not None:
        return ufunc.reduce(x, axes, x.dtype)
    info: Any = np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
    limits = (info.min, info.max) if info else (-np.inf, np.inf)
    return ufunc.reduce(x, axes, initial=limits[ufunc is np.minimum])


def _find_reducers(jaxpr: Any) -> list[np.ufunc] | None:
    """Return a variadic reduction's function for each operand, if they are independent."""
    count, ufuncs = len(jaxpr.outvars), {"add": np.add, "min": np.minimum, "max": np.maximum}
    is_independent = len(jaxpr.eqns) == count and all(
        equation.primitive.name in ufuncs
        and list(equation.invars) == list(jaxpr.invars[i::count])
        and equation.outvars[0] is jaxpr.outvars[i]
        for i, equation in enumerate(jaxpr.eqns)
    )
    return [ufuncs[equation.primitive.name] for equation in jaxpr.eqns] if is_independent else None


def _reduce_variadic(
    ufuncs: list[np.ufunc], axes: tuple[int, ...], *operands: np.ndarray
) -> list[np.ndarray]:
    arrays, initial_values = operands[: len(ufuncs)], operands[len(ufuncs) :]
    return [
        _apply_elementwise(ufunc, _reduce(ufunc, axes, array), initial)
        for ufunc, array, initial in zip(ufuncs, arrays, initial_values, strict=True)
    ]


def _apply_elementwise(function: Implementation, *operands: np.ndarray) -> np.ndarray:
    """Apply `function`, where a scalar operand has only the batch axis."""
    ndim = max([operand.ndim for operand in operands])
    return function(*[a if a.ndim == ndim else a.reshape(-1, *[1] * (ndim - 1)) for a in operands])


def _broadcast_batch(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    size = max(map(len, parts))
    return [part if len(part) == size else part.repeat(size, 0) for part in parts]


def _broadcast(shape: tuple[int, ...], axes: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    sizes = dict(zip(axes, x.shape[1:], strict=True))
    x = x.reshape(len(x), *[sizes.get(axis, 1) for axis in range(len(shape))])
    return x if x.shape[1:] == shape else np.broadcast_to(x, (len(x), *shape))


def _pad(config: Sequence[tuple[int, int, int]], x: np.ndarray, fill: np.ndarray) -> np.ndarray:
    bounds = [
        (low, low + size, low + size + high)
        for (low, high, _), size in zip(config, x.shape[1:], strict=True)
    ]
    result = np.empty((max(len(x), len(fill)), *(size for *_, size in bounds)), x.dtype)
    result.T[...] = fill
    result[:, *(slice(start, stop) for start, stop, _ in bounds)] = x
    return result


def _contract(numbers: Any, dtype: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute `dot_general` by `matmul`."""

    def to_matrices(x: np.ndarray, summed: Any, shared: Any) -> tuple[np.ndarray, tuple[int, ...]]:
        summed, shared = _shift_axes(summed), (0, *_shift_axes(shared))
        free = [axis for axis in range(x.ndim) if axis not in summed + shared]
        x = x.transpose(*shared, *free, *summed)
        free_shape = x.shape[len(shared) : len(shared) + len(free)]
        return x.reshape(*x.shape[: len(shared)], math.prod(free_shape), -1), free_shape

    (left, a_shape), (right, b_shape) = map(to_matrices, (a, b), *numbers)
    product = np.matmul(left, right.mT, dtype=dtype)
    return product.reshape(*product.shape[:-2], *a_shape, *b_shape)


def _gather(params: dict[str, Any], x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    offset_axes, ndim = (
        _shift_axes(numbers.offset_dims),
        indices.ndim - 1 + len(numbers.offset_dims),
    )
    starts = dict(
        zip(numbers.start_index_map, np.moveaxis(indices.astype(np.intp), -1, 0), strict=True)
    )
    kept_axes = [axis for axis in range(len(sizes)) if axis not in numbers.collapsed_slice_dims]
    output_axes = dict(zip(kept_axes, offset_axes, strict=True))

    def make_range(size: int, axis: int) -> np.ndarray:
        return np.arange(size).reshape([size if i == axis else 1 for i in range(ndim)])

    index, is_in_bounds = [make_range(len(x), 0)], np.True_
    for axis, size in enumerate(sizes):
        start = np.expand_dims(starts[axis], offset_axes) if axis in starts else np.intp(0)
        clipped = np.clip(start, 0, x.shape[axis + 1] - size)
        is_in_bounds = is_in_bounds & (start == clipped)
        index.append(clipped + make_range(size, output_axes.get(axis, 0)))
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return np.where(is_in_bounds, x[*index], x.dtype.type(params["fill_value"]))
    return x[*index]


def _slice_dynamically(sizes: tuple[int, ...], x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    axes = tuple(range(len(sizes)))
    params = {
        "dimension_numbers": lax.GatherDimensionNumbers(axes, (), axes),
        "slice_sizes": sizes,
        "mode": None,
    }
    return _gather(params, x, np.stack(_broadcast_batch(starts), axis=-1))
