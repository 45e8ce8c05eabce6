"""The layout for equally sized problems, under `jit` or on NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxreg.kernels.layouts.chunked import HostLayout
from jaxreg.kernels.layouts.compiled import CompiledLayout, sum_chunks
from jaxreg.kernels.least_squares.basis import ReferenceRow, ShiftedBasis
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.shards import UNSHARDED, Shards
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import tuning


@dataclass
class DenseLayout:
    """One tile per problem. Without `single_chunk`, long problems are summed in chunks."""

    tile: Tile
    shards: Shards = UNSHARDED
    single_chunk: bool = False

    def get_shift(self) -> ShiftedBasis:
        x, y = self.shards.take_first((self.tile.X[:, 0], self.tile.Y[..., 0]), np.ones(1, bool))
        shift = ShiftedBasis.from_reference(ReferenceRow(x, y, self.tile.absorbed))
        # The shift cannot be fused into a matmul, and a shifted copy of X would double the cost.
        return shift if self.tile.X.shape[2] < tuning.FUSED_COLUMNS else shift._replace(x=None)

    def sum[P, T](self, per_tile: Callable[[Tile, P], T], params: P) -> T:
        return self.shards.sum(self._sum_local_rows(per_tile, params))

    def _sum_local_rows[P, T](self, per_tile: Callable[[Tile, P], T], params: P) -> T:
        X, Y, weights, *_ = self.tile
        (group_count, n, k), m = X.shape, Y.shape[1]
        height = tuning.get_max_tile_height(k + 1)
        if self.single_chunk or n <= 4 * height or isinstance(Y, np.ndarray):  # BLAS sums in blocks
            return self.tile.evaluate(per_tile, params)
        chunk_count = max(
            2, -(-group_count * n * (k + m) // tuning.get_chunk_capacity(resident=True))
        )
        tiles_per_group = -(-n // (chunk_count * height))
        chunk_rows = tiles_per_group * height

        def load_chunk(index: Array) -> Tile:
            # The last chunk overlaps the previous one; the duplicated rows get zero weight.
            start = jnp.minimum(index * chunk_rows, n - chunk_rows)
            is_new_row = start + jnp.arange(chunk_rows) >= index * chunk_rows
            chunk_weights = jnp.ones((group_count, chunk_rows), X.dtype)
            if weights is not None:
                chunk_weights = lax.dynamic_slice_in_dim(weights, start, chunk_rows, 1)
            outcomes = lax.dynamic_slice_in_dim(Y, start, chunk_rows, 2).reshape(
                group_count, m, tiles_per_group, height
            )
            return Tile(
                lax.dynamic_slice_in_dim(X, start, chunk_rows, 1).reshape(-1, height, k),
                outcomes.swapaxes(1, 2).reshape(-1, m, height),
                jnp.where(is_new_row[None], chunk_weights, 0).reshape(-1, height),
                segments=Segments(
                    jnp.arange(group_count * tiles_per_group) // tiles_per_group, group_count
                ),
            )

        return sum_chunks(load_chunk, -(-n // chunk_rows), per_tile, params)

    def iterate[P, T](self, step: Callable[[P], tuple[P, T, Array]], state: P) -> tuple[P, T]:
        loops = HostLayout() if isinstance(self.tile.Y, np.ndarray) else CompiledLayout()
        return loops.iterate(step, state)

    def map_rows[P](self, per_row: Callable[[Tile, P], Array], params: P) -> Array:
        return self.tile.evaluate(per_row, params)

    def expand_to_rows(self, flags: Bool[Array, "g m"]) -> Bool[Array, "g m 1"]:
        return flags[..., None]
