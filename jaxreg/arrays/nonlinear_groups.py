"""Layout for `nls(groups=...)`, which evaluates the model on fixed-height tiles of each group."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.arrays.batch import flatten_group_ids
from jaxreg.kernels.layouts.ragged import TileIndex
from jaxreg.kernels.nonlinear.convergence import DescentJob
from jaxreg.kernels.nonlinear.model import Inputs, Model
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.threads import run_in_worker

_COLUMN_COUNT = 1  # the tile height is chosen from the group sizes alone


@dataclass(frozen=True)
class GroupLayout:
    """The static shapes of a grouped fit; `height` is the row count of a tile."""

    shape: tuple[int, ...]  # (*batch, n)
    group_count: int
    height: int

    @staticmethod
    def from_ids(ids: Any, shape: tuple[int, ...], group_count: int) -> "GroupLayout":
        pairs = zip(ids.shape[::-1], shape[::-1], strict=False)
        if (
            ids.shape[-1:] != shape[-1:]
            or ids.ndim > len(shape)
            or any(a not in (1, b) for a, b in pairs)
        ):
            raise ValueError(f"groups has shape {ids.shape}, which does not match y's {shape}.")
        return GroupLayout(
            shape,
            group_count,
            TileIndex.get_chunk_shape(shape[-1], group_count, _COLUMN_COUNT).height,
        )

    def _has_rows(self, shape: tuple[int, ...]) -> bool:
        return shape[:1] == self.shape[-1:]

    def get_tile_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape that the model sees for a per-problem array of `x` of this `shape`."""
        return (self.height, *shape[1:]) if self._has_rows(shape) else shape

    def check_rowwise(self, model: Model, x: Inputs, shared_count: int, dtype: Any) -> None:
        """Raise if, on random inputs, a row's value depends on its index or on other rows.

        The first `shared_count` shared inputs come from `x`, and the rest from the closure.
        """
        rng, half_height, batch_ndim = (
            np.random.default_rng(0),
            self.height // 2,
            len(self.shape) - 1,
        )
        shapes = [a.shape[batch_ndim:] for a in x.per_tile] + [a.shape for a in x.shared]
        original_inputs, permuted_inputs = [], []
        for index, (shape, array) in enumerate(zip(shapes, (*x.per_tile, *x.shared), strict=True)):
            has_rows = index < len(x.per_tile) + shared_count and self._has_rows(shape)
            values = rng.uniform(
                0.5, 1.5, (2, *(self.get_tile_shape(shape) if has_rows else shape))
            )
            if has_rows:
                values[1, -half_height:] = values[0, :half_height][::-1]
            original_inputs.append(values[0].astype(array.dtype))
            permuted_inputs.append(values[int(has_rows)].astype(array.dtype))
        theta = rng.uniform(0.5, 1, model.k).astype(dtype)
        original_values, permuted_values = run_in_worker(
            lambda: [
                np.asarray(model.evaluate(theta, Inputs(tuple(inputs), ())))
                for inputs in (original_inputs, permuted_inputs)
            ]
        )
        if not np.allclose(
            original_values[:half_height],
            permuted_values[-half_height:][::-1],
            1e-5,
            0,
            equal_nan=True,
        ):
            raise ValueError(
                "With groups=, the model must compute each row's value from that row alone. "
                "Compute terms such as x - x.mean() by group first, and pass them in x."
            )

    def gather_tiles(
        self, data: Tile, jobs: DescentJob, ids: Any, shared_count: int
    ) -> tuple[Tile, DescentJob]:
        """Regroup one tile per problem into consecutive tiles per (problem, group) pair."""
        problem_count, n = math.prod(self.shape[:-1]), self.shape[-1]
        ids = flatten_group_ids(
            jnp.broadcast_to(ids, self.shape).reshape(-1, n), problem_count, self.group_count
        )
        index = TileIndex(ids.ravel(), len(jobs.start), _COLUMN_COUNT, single_chunk=True)
        flat_row_indices, valid_mask, segments = index.locate_chunk(0)
        problem_indices, row_indices = flat_row_indices // n, flat_row_indices % n
        tile_inputs = [
            a[problem_indices, row_indices]
            if self._has_rows(a.shape[1:])
            else a[problem_indices[:, 0]]
            for a in data.X.per_tile
        ]
        for array in data.X.shared[:shared_count]:
            has_rows = self._has_rows(array.shape)
            tile_inputs.append(
                array[row_indices]
                if has_rows
                else jnp.broadcast_to(array, (len(row_indices), *array.shape))
            )
        weights = (
            jnp.ones((), data.Y.dtype)
            if data.weights is None
            else data.weights[problem_indices, row_indices]
        )
        inputs = Inputs(tuple(tile_inputs), data.X.shared[shared_count:])
        tiles = Tile(
            inputs,
            data.Y[problem_indices, row_indices],
            jnp.where(valid_mask, weights, 0),
            segments=segments,
        )
        return tiles, jobs._replace(
            first_tile=index.tile_ends - index.tile_counts, tile_count=index.tile_counts
        )
