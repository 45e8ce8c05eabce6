"""The mapping from a flat parameter vector to the caller's pytree."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np


@dataclass(frozen=True)
class ParameterLayout:
    """The tree structure and leaf shapes of the parameters."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def from_names(names: list[str]) -> "ParameterLayout":
        """Return the layout of a dict of scalars. JAX sorts keys, so the vector is sorted too."""
        return ParameterLayout(jax.tree.structure(dict.fromkeys(names, 0)), ((),) * len(names))

    def unravel(self, flat: Any) -> Any:
        """Leading axes of `flat` become leading axes of every leaf."""
        offsets = np.cumsum([0, *map(math.prod, self.shapes)]).tolist()
        leaves = [
            flat[..., start:stop].reshape((*flat.shape[:-1], *shape))
            for start, stop, shape in zip(offsets, offsets[1:], self.shapes, strict=False)
        ]
        return jax.tree.unflatten(self.structure, leaves)
