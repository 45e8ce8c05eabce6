"""The tile: the input format of the row kernels, for every estimator and layout."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.kernels.segments import Segments
from jaxreg.runtime import tuning
from jaxreg.runtime.pytrees import concatenate_trees, select_items

Columns = Sequence[Float[Array, "t r"]]


class AbsorbedEffects(NamedTuple):
    """Statistics of the effects, such as fixed effects, already projected out of the columns.

    A nonlinear fit without effects uses it, at rank zero, for the rounding scale of its Jacobian.
    """

    squares: Float[Array, "*g k+m"]  # sums of squares before projection: the rounding scale
    rank: Int[Array, "*g"]
    unnested_rank: Int[Array, "*g"]  # the part of `rank` that the CR1 correction counts
    # For columns known only as a limit: the share of a variance allowed to a row of leverage one.
    leverage_tolerance: Float[Array, "*g"] | None = None


class ColumnMajor(NamedTuple):
    """`Tile.X` or `Tile.Y` as the host packs it. `Tile.view_rows` transposes it in the kernel."""

    values: Float[Any, "columns t r"]


class Tile(NamedTuple):
    """`t` tiles of `r` rows, each from one group. Padding repeats a row at zero weight."""

    X: Any  # (t, r, k) regressors, or a nonlinear model's inputs
    Y: Any  # (t, m, r) outcomes, or (t, r) for a nonlinear model
    weights: Float[Any, "t r"] | None
    leverage: Float[Any, "t r"] | None = None  # on absorbed effects
    absorbed: AbsorbedEffects | None = None  # where each tile is a whole problem
    segments: Segments = Segments()  # each tile's group
    is_column_major: Literal[True] | None = None  # None, not False, which `jit` would trace

    def view_rows(self) -> "Tile":
        """Transpose `ColumnMajor` fields to the documented axes. XLA fuses the transposes."""
        if not isinstance(self.X, ColumnMajor):
            return self
        X, Y = self.X.values.transpose(1, 2, 0), self.Y.values.swapaxes(0, 1)
        return self._replace(X=X, Y=Y, is_column_major=True)

    @property
    def unroll_factor(self) -> int:
        """The unroll factor of a loop of cheap sums. Contiguous columns vectorize without one."""
        return 1 if self.is_column_major else 4

    def select_rows(self, index: slice) -> "Tile":
        weights, leverage = (None if array is None else array[:, index] for array in self[2:4])
        return Tile(self.X[:, index], self.Y[..., index], weights, leverage)

    def evaluate[P, T](self, function: Callable[["Tile", P], T], params: P) -> T:
        """Compute `function(self, params)`, given per-tile `params`; on NumPy, in batches."""
        if not isinstance(self.Y, np.ndarray):
            return function(self, params)
        count, m, height = self.Y.shape
        size = tuning.get_eager_batch_size(height, self.X.shape[2] + m)
        if count <= size + size // 2:
            return function(self, params)

        def evaluate_batch(start: int) -> T:
            tile, batch_params = select_items((Tile(*self[:4]), params), slice(start, start + size))
            if tile.weights is not None and (tile.weights == 1).all():  # saves several passes
                tile = tile._replace(weights=None)
            return function(tile, batch_params)

        return concatenate_trees(list(map(evaluate_batch, range(0, count, size))))

    def apply_weights(self, values: Float[Array, "t *any r"]) -> Float[Array, "t *any r"]:
        if self.weights is None:
            return values
        return values * self.weights[:, *[None] * (values.ndim - 2)]
