"""Sharded arrays: each device processes its own shard, and only sums are communicated."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as Spec

from jaxreg.arrays.batch import is_traced
from jaxreg.kernels.shards import Shards

Axes = tuple[str, ...]
# An array and, for each of its leading axes, the index of the matching axis of `(*batch, n)`.
ArrayAxes = tuple[Any, Sequence[int | None]]


def align_axes(shape: tuple[int, ...], array: Any, core_ndim: int = 0) -> ArrayAxes:
    """Right-align the axes of `array`, except its last `core_ndim`, with those of `shape`."""
    return array, range(len(shape) + core_ndim - array.ndim, len(shape))


def _get_named_sharding(array: Any) -> NamedSharding | None:
    """Return None for an array on one device, or inside a caller's `shard_map`."""
    if not isinstance(array, jax.Array):
        return None
    sharding: Any = jax.typeof(array).sharding if is_traced(array) else array.sharding
    if isinstance(sharding, NamedSharding):
        # Explicit axes are part of an array's type, even on a mesh of one device.
        is_sharded = sharding.mesh.size > 1 or sharding.mesh.explicit_axes
        return sharding if is_sharded and not sharding.mesh.manual_axes else None
    if len(sharding.device_set) > 1:
        raise TypeError(f"Shard arrays with a NamedSharding, not a {type(sharding).__name__}.")
    return None


@dataclass(frozen=True)
class ShardingPlan:
    """The assignment of mesh axes to the batch axes and the row axis."""

    mesh: jax.sharding.AbstractMesh
    shape: tuple[int, ...]  # (*batch, n)
    axes: tuple[Axes, ...]  # for each axis of `shape`, the mesh axes that shard it

    @staticmethod
    def from_arrays(shape: tuple[int, ...], arrays: Sequence[ArrayAxes]) -> "ShardingPlan | None":
        """Infer a plan from the shardings of `arrays`; earlier arrays take precedence."""
        sharded_arrays = [
            (a, axis_indices, named)
            for a, axis_indices in arrays
            if (named := _get_named_sharding(a))
        ]
        if not sharded_arrays:
            return None
        if shape[-1] >= 2**31:
            raise ValueError(
                f"A sharded problem can have at most 2**31 - 1 rows; got {shape[-1]:,}."
            )
        mesh, axes = sharded_arrays[0][2].mesh.abstract_mesh, list[Axes]([()] * len(shape))

        def assign_mesh_axis(axis_index: int | None, name: str) -> None:
            if axis_index is None:
                return
            shard_count = math.prod(
                mesh.shape[mesh_axis] for mesh_axis in (*axes[axis_index], name)
            )
            if (
                not any(name in assigned for assigned in axes)
                and shape[axis_index] % shard_count == 0
            ):
                axes[axis_index] += (name,)

        for array, axis_indices, sharding in sharded_arrays:
            for axis, entry in enumerate(sharding.spec):
                for name in jax.tree.leaves(entry):
                    if axis >= len(axis_indices):
                        raise ValueError(
                            f"An array of shape {array.shape} is sharded over its columns; shard "
                            "it over problems or over rows."
                        )
                    assign_mesh_axis(axis_indices[axis], name)
        # Under `jit`, the sharding over automatic mesh axes is unknown at trace time. If this
        # assignment differs from it, XLA reshards the data with an all-to-all.
        if is_traced([array for array, *_ in sharded_arrays]):
            first_array, axis_indices = arrays[0]
            nontrivial_axes = [
                axis_index
                for axis_index, size in zip(axis_indices, first_array.shape, strict=False)
                if size > 1
            ]
            for name in mesh.auto_axes:
                for axis_index in (*nontrivial_axes, *range(len(shape))):
                    assign_mesh_axis(axis_index, name)
        return ShardingPlan(mesh, shape, tuple(axes))

    @property
    def row_shards(self) -> Shards:
        return Shards(self.axes[-1])

    @property
    def local_shape(self) -> tuple[int, ...]:
        return NamedSharding(self.mesh, Spec(*self.axes)).shard_shape(self.shape)

    @property
    def problem_spec(self) -> Spec:
        return Spec(*self.axes[:-1])

    @property
    def row_spec(self) -> Spec:
        return Spec(*self.axes)

    def get_spec(self, array: Any, axis_indices: Sequence[Any]) -> Spec:
        pairs = zip(axis_indices, np.shape(array), strict=False)
        return Spec(*(self.axes[axis_index] if size > 1 else () for axis_index, size in pairs))

    def map(
        self,
        function: Callable[[Any], Any],
        data: Any,
        specs: Any,
        out_spec: Spec,
        *,
        whole_rows: bool = False,
    ) -> Any:
        """Apply `function` to each device's shard of `data`. Must be called under `jit`.

        With `whole_rows`, `function` sees all rows of its problems, and XLA partitions the work.
        """
        manual_axes = set(self.mesh.axis_names) - set(self.row_shards.axes if whole_rows else ())
        if manual_axes:
            # The kernels' loop carries start as constants, which `check_vma=True` rejects.
            function = jax.shard_map(
                function,
                in_specs=(specs,),
                out_specs=out_spec,
                axis_names=manual_axes,
                check_vma=False,
            )
        with jax.sharding.use_abstract_mesh(self.mesh):
            if explicit_axes := self.mesh.explicit_axes:
                explicit_entries = (
                    tuple(n for n in jax.tree.leaves(entry) if n in explicit_axes)
                    for entry in out_spec
                )
                function = jax.sharding.auto_axes(
                    function, axes=explicit_axes, out_sharding=Spec(*explicit_entries)
                )
            return function(data)
