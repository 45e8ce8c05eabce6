"""Validation of input arrays, and conversion between batch axes and the kernels' layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.kernels.tiles import Tile


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_on_accelerator(*values: Any) -> bool:
    """Return whether any of the concrete arrays in `values` is on a non-CPU device."""
    arrays = (leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, jax.Array))
    return any(device.platform != "cpu" for array in arrays for device in array.devices())


def as_array(name: str, value: Any, *, integer: bool = False) -> Any:
    """Validate the dtype of argument `name`; convert anything but a JAX array to NumPy."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked values; fill them, and give those rows zero weight.")
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if array.dtype == object and not integer:
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold real numbers: {error}.") from None
    if integer and not jnp.isdtype(array.dtype, "integral"):
        raise TypeError(
            f"{name} must hold integer ids, not {array.dtype}; "
            "np.unique(keys, return_inverse=True) makes them."
        )
    if not jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def get_working_dtype(values: Sequence[Any]) -> np.dtype:
    """Return float64 without JAX arrays; otherwise their widest dtype, at least float32."""
    float_dtypes = [
        array.dtype
        for array in values
        if isinstance(array, jax.Array) and jnp.isdtype(array.dtype, "real floating")
    ]
    if not any(isinstance(value, jax.Array) for value in values):
        return np.dtype(np.float64)
    if not float_dtypes:
        return np.dtype(jnp.result_type(float))
    return np.dtype(np.float64 if np.float64 in float_dtypes else np.float32)


def _has_negative(array: Any) -> bool:
    """Evaluate eagerly on the array's device, even inside a caller's `jit`."""
    with jax.ensure_compile_time_eval():
        return bool((array < 0).any())


def as_weights(weights: Any) -> Any:
    if weights is None:
        return None
    weights = as_array("weights", weights)
    if not is_traced(weights) and _has_negative(weights):
        raise ValueError("weights must not be negative; use weight 0 to exclude a row.")
    return weights


def as_group_ids(groups: Any, num_groups: int | None) -> tuple[Any, int | None]:
    """Validate `groups` and `num_groups`; return the ids and the group count, or two Nones."""
    if groups is None:
        if num_groups is not None:
            raise ValueError(f"num_groups={num_groups!r} requires groups=; got groups=None.")
        return None, None
    ids = as_array("groups", groups, integer=True)
    if num_groups is not None and (not isinstance(num_groups, int | np.integer) or num_groups < 1):
        raise ValueError(f"num_groups must be a positive Python integer, not {num_groups!r}.")
    if is_traced(ids):
        if num_groups is None:
            raise ValueError("groups is traced, so pass num_groups= to fix the result's shape.")
        return ids, int(num_groups)
    with jax.ensure_compile_time_eval():  # reduce on the device, without copying `ids`
        min_id, max_id = int(ids.min(initial=0)), int(ids.max(initial=0))
    id_limit = num_groups or max(2 * ids.size, 1 << 20)
    if min_id < 0 or max_id >= id_limit:
        raise ValueError(
            f"groups contains the id {min_id if min_id < 0 else max_id}, but ids must run from "
            "0 to num_groups - 1; np.unique(keys, return_inverse=True) makes such ids."
        )
    return ids, int(num_groups or max_id + 1)


def flatten_group_ids(ids: Any, problem_count: int, group_count: int) -> Any:
    """Offset `(problems, n)` ids to be unique across problems; out-of-range ids become -1."""
    xp = ids.__array_namespace__()
    is_in_range = (ids >= 0) & (ids <= min(group_count - 1, xp.iinfo(ids.dtype).max))
    offsets = xp.arange(problem_count, dtype=xp.int32)[:, None] * group_count
    return xp.where(is_in_range, offsets + ids.astype(xp.int32), -1)


@dataclass(frozen=True)
class Batch:
    """The batch shape, and which axes vary the design; the other axes vary only the outcome."""

    shape: tuple[int, ...]
    design_axes: tuple[int, ...]

    @staticmethod
    def from_arrays(
        X: Any, outcome: tuple[str, Any], per_row: dict[str, Any], *, share: bool
    ) -> "Batch":
        """Validate and broadcast the batch shapes.

        `outcome` is a `(name, array)` pair. `per_row` maps names to `(..., n)` arrays that are part
        of the design, such as weights. Without `share`, every batch axis is a design axis.
        """
        if X.ndim < 2:
            raise ValueError(f"X must have shape (..., n, k), not {X.shape}; try X[:, None].")
        if X.size == 0:
            raise ValueError(f"X has shape {X.shape}: there is nothing to fit.")
        n = X.shape[-2]
        per_row = {name: array for name, array in per_row.items() if array is not None}
        named_arrays = dict([outcome], **per_row)
        for name, array in named_arrays.items():
            if array.shape[-1:] != (n,):
                raise ValueError(
                    f"{name} has shape {array.shape}, but X of shape {X.shape} needs (..., {n}): "
                    "rows go on the last axis, and a batch on the axes before it."
                )
        try:
            shape = np.broadcast_shapes(
                X.shape[:-2], *(a.shape[:-1] for a in named_arrays.values())
            )
        except ValueError:
            shapes = ", ".join(f"{name} {array.shape}" for name, array in named_arrays.items())
            raise ValueError(
                f"The leading axes of X {X.shape}, {shapes} do not broadcast."
            ) from None
        if 0 in shape:
            raise ValueError(f"The batch has shape {shape}: there is nothing to fit.")
        design_shape = np.broadcast_shapes(
            (1,) * len(shape), X.shape[:-2], *(array.shape[:-1] for array in per_row.values())
        )
        return Batch(shape, tuple(a for a in range(len(shape)) if design_shape[a] > 1 or not share))

    @property
    def _axis_order(self) -> list[int]:
        return [
            *self.design_axes,
            *(axis for axis in range(len(self.shape)) if axis not in self.design_axes),
        ]

    @property
    def design_count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.design_axes)

    def flatten_design(self, array: Any, core_ndim: int) -> Any:
        """Flatten the batch axes to `(designs, ...)`, or `(1, ...)` if `array` is shared.

        The last `core_ndim` axes are not batch axes.
        """
        trailing = array.shape[array.ndim - core_ndim :]
        if array.size == math.prod(trailing):
            return array.reshape(1, *trailing)
        shape = [size if axis in self.design_axes else 1 for axis, size in enumerate(self.shape)]
        return (
            array.__array_namespace__()
            .broadcast_to(array, (*shape, *trailing))
            .reshape(-1, *trailing)
        )

    def make_tile(self, X: Any, y: Any, weights: Any) -> Tile:
        n = y.shape[-1]
        Y = y.__array_namespace__().broadcast_to(y, (*self.shape, n))
        Y = Y.transpose(*self._axis_order, -1).reshape(self.design_count, -1, n)
        return Tile(
            self.flatten_design(X, 2),
            Y,
            None if weights is None else self.flatten_design(weights, 1),
        )

    def restore_axes(self, array: Any) -> Any:
        """Reshape `(designs, outcomes, ...)` to `(*batch, ...)`."""
        trailing = array.shape[2:]
        array = array.reshape((*(self.shape[axis] for axis in self._axis_order), *trailing))
        return array.transpose(
            (*np.argsort(self._axis_order).tolist(), *range(len(self.shape), array.ndim))
        )
