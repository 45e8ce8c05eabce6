"""Collectives inside `shard_map`, for problems whose rows are sharded across devices."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int


@jax.tree_util.register_static
@dataclass(frozen=True)
class Shards:
    """The mesh axes that shard the rows. With no axes, `sum`, `max` and `take_first` are no-ops."""

    axes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.axes)

    @property
    def count(self) -> int:
        return lax.axis_size(self.axes)

    @property
    def index(self) -> Int[Array, ""]:
        return lax.axis_index(self.axes)

    def sum[T](self, values: T) -> T:
        return lax.psum(values, self.axes) if self else values

    def max[T](self, values: T) -> T:
        return lax.pmax(values, self.axes) if self else values

    def broadcast_from[T](self, values: T, sender: Int[Array, " #g"]) -> T:
        """Broadcast each group's `values` from the device whose index is `sender`."""

        def mask_non_senders(array: Any) -> Array:
            is_sender = jnp.expand_dims(sender == self.index, range(1, array.ndim))
            return jnp.where(is_sender, array, 0)

        return self.sum(jax.tree.map(mask_non_senders, values))

    def take_first[T](self, values: T, has_rows: Bool[Any, " #g"]) -> T:
        """Return each group's `values` from the first device on which `has_rows` is true."""
        if not self:
            return values
        return self.broadcast_from(
            values, lax.pmin(jnp.where(has_rows, self.index, self.count), self.axes)
        )


UNSHARDED = Shards()
