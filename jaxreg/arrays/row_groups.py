"""The options that estimators built on `ols` pass on to it, and sums over their problems."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.arrays.batch import as_group_ids, flatten_group_ids
from jaxreg.arrays.dispatch import Target
from jaxreg.runtime.namespace import get_namespace

_PROBE_SEED = 0x9E3779B97F4A7C15  # not one that a simulated regressor would share


class RowGroups(NamedTuple):
    """The problems of `(*batch, n)` rows: one per batch entry, or one per id in each."""

    ids: Any
    group_count: int | None

    @staticmethod
    def from_arguments(groups: Any, num_groups: int | None) -> "RowGroups":
        return RowGroups(*as_group_ids(groups, num_groups))

    @property
    def options(self) -> dict[str, Any]:
        return {"groups": self.ids, "num_groups": self.group_count}

    def sum(self, values: Any) -> Any:
        """Sum `(*batch, n)` values to `(*batch,)`, or to `(*batch, groups)`."""
        if self.group_count is None:
            return values.sum(-1)
        xp, (*batch, n) = get_namespace(values), values.shape
        ids = xp.broadcast_to(self.ids, values.shape).reshape(-1, n)
        flat_ids, size = (
            flatten_group_ids(ids, len(ids), self.group_count).ravel(),
            len(ids) * self.group_count,
        )
        if xp is np:
            return np.bincount(flat_ids, values.ravel(), size).reshape(*batch, self.group_count)
        values = values.astype(np.int32) if values.dtype == bool else values
        return jax.ops.segment_sum(values.ravel(), flat_ids, size).reshape(*batch, self.group_count)

    def expand(self, values: Any) -> Any:
        """Return per-problem `values` in a shape that broadcasts against the rows."""
        if self.group_count is None:
            return values[..., None]
        xp = get_namespace(values)
        ids = xp.broadcast_to(self.ids, (*values.shape[:-1], self.ids.shape[-1]))
        return xp.take_along_axis(values, xp.clip(ids, 0, self.group_count - 1), -1)


def get_batch_shape(matrices: list[Any], vectors: Any) -> tuple[int, ...]:
    """Return the broadcast `(*batch, n)` of `(..., n, k)` matrices and a pytree of vectors."""
    shapes = [array.shape[:-1] for array in matrices]
    shapes += [
        np.shape(array) for array in jax.tree.leaves(vectors, lambda node: isinstance(node, list))
    ]
    if min(map(len, shapes[: len(matrices) + 1])) < 1:
        raise ValueError(f"X needs the shape (..., n, k) and y (..., n); got rows of {shapes}.")
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"The arrays' shapes up to their rows do not broadcast: {shapes}."
        ) from None


def cast_inputs(data: Any, options: Any) -> tuple[Any, Any]:
    """Return the namespace of the call, and the arrays in `data` in its working precision."""
    target = Target.from_inputs(data, options)
    xp = jax.numpy if target.is_jax else np
    return xp, jax.tree.map(lambda array: xp.asarray(array, target.dtype), data)


def make_probe_outcome(y: Any) -> Any:
    """Return an outcome like `y` that no design fits exactly, so its covariance gives the bread."""
    values = np.random.default_rng(_PROBE_SEED).normal(size=y.shape[-1]).astype(y.dtype)
    return get_namespace(y).broadcast_to(values, y.shape)
