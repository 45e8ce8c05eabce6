"""The assignment of tiles to groups, and the reductions from tiles to groups."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxreg.kernels.shards import UNSHARDED, Shards
from jaxreg.runtime.namespace import (
    get_namespace,
)

_MIN_LOOP_VALUES = 256  # per tile; from here on, `reduceat`'s strided access is slower than a loop


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments:
    """The group id of each tile. A tile whose id is `count` or more is padding.

    If `ids` is None, each tile is its own group. NumPy `ids` are sorted, and have no padding.
    """

    ids: Any = None  # (t,)
    count: int = field(default=0, metadata={"static": True})
    shards: Shards = UNSHARDED  # devices that hold other rows of the same groups

    def without_shards(self) -> "Segments":
        return Segments(self.ids, self.count)

    def gather[T](self, values: T) -> T:
        """Index per-group `values` by `ids`, giving per-tile values."""
        if self.ids is None:
            return values
        return jax.tree.map(
            lambda leaf: get_namespace(leaf).take(leaf, self.ids, axis=0, mode="clip"), values
        )

    def sum[T](self, values: T) -> T:
        return self.shards.sum(self._reduce(jax.ops.segment_sum, np.add, values))

    def max[T](self, values: T) -> T:
        return self.shards.max(self._reduce(jax.ops.segment_max, np.maximum, values))

    def add_to[T](self, totals: T, values: T) -> T:
        """Scatter-add `values` into `totals` in place, so a chunk loop does not copy all groups."""
        return jax.tree.map(lambda a, b: a.at[self.ids].add(b, mode="drop"), totals, values)

    def _reduce[T](self, reduce_segments: Any, ufunc: np.ufunc, values: T) -> T:
        if self.ids is None:
            return values

        def reduce_array(array: Any) -> Any:
            if not isinstance(array, np.ndarray):
                return reduce_segments(array, self.ids, self.count)
            result, starts = np.zeros((self.count, *array.shape[1:]), array.dtype), self._starts
            if array[0].size < _MIN_LOOP_VALUES:
                result[self.ids[starts]] = ufunc.reduceat(array, starts)
            else:
                for index, part in zip(self.ids[starts], np.split(array, starts[1:]), strict=True):
                    ufunc.reduce(part, out=result[index])
            return result

        return jax.tree.map(reduce_array, values)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.ids, prepend=-1))
