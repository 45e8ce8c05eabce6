"""Pytrees of per-group arrays: indexing, concatenation, and packing for a single gather."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedTree[T]:
    """A pytree of arrays with a common first axis, stored as one matrix per dtype."""

    matrices: dict[str, Any]
    structure: Any = field(metadata={"static": True})
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})

    def unpack(self) -> T:
        offsets, arrays = dict.fromkeys(self.matrices, 0), []
        for dtype, shape in self.leaves:
            start, offsets[dtype] = offsets[dtype], offsets[dtype] + math.prod(shape)
            arrays.append(self.matrices[dtype][:, start : offsets[dtype]].reshape(-1, *shape))
        return jax.tree.unflatten(self.structure, arrays)


def pack_tree[T](tree: T) -> PackedTree[T]:
    """Concatenate the leaves of `tree` by dtype."""
    arrays, structure = jax.tree.flatten(tree)
    columns: dict[str, list[Any]] = {}
    for array in map(jnp.asarray, arrays):
        columns.setdefault(array.dtype.char, []).append(array.reshape(len(array), -1))
    matrices = {dtype: jnp.concatenate(blocks, axis=1) for dtype, blocks in columns.items()}
    return PackedTree(matrices, structure, tuple((a.dtype.char, a.shape[1:]) for a in arrays))


def select_items(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], tree)


def concatenate_trees(parts: Any) -> Any:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
