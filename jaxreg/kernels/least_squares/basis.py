"""Changes of basis that make a group's Gram matrix well conditioned.

A basis replaces the regressors by `Z = X @ matrix` and the outcomes by `E = Y - offset @ X.T`,
with `matrix` unit upper triangular. The fit is the same in every basis; only the rounding error
differs. A basis therefore needs no derivative and may be inexact, but must be applied accurately.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.linalg import get_lower_mask
from jaxreg.kernels.reductions import combine_columns
from jaxreg.kernels.tiles import AbsorbedEffects, Columns, Tile
from jaxreg.runtime import tuning
from jaxreg.runtime.namespace import (
    get_namespace,
    jit_portable,
)


class ReferenceRow(NamedTuple):
    """A typical row and any absorbed effects of each group, available before the first pass."""

    x: Float[Array, "*g k"]
    y: Float[Array, "*g m"]
    absorbed: AbsorbedEffects | None = None

    @property
    def absorbed_rank(self) -> Int[Array, "*g"] | int:
        return 0 if self.absorbed is None else self.absorbed.rank


class ShiftedBasis(NamedTuple):
    """Subtracts the reference row if the first column is an intercept, which is cheap and exact."""

    reference: ReferenceRow
    x: Float[Array, "*g k"] | None  # None leaves the regressors unshifted
    y: Float[Array, "*g m"]

    @staticmethod
    def from_reference(reference: ReferenceRow) -> "ShiftedBasis":
        xp = get_namespace(reference.x)
        has_intercept = reference.x[:, :1] == 1
        return ShiftedBasis(
            reference,
            xp.where(has_intercept, reference.x, 0),
            xp.where(has_intercept, reference.y, 0),
        )

    @property
    def _is_first_column(self) -> Bool[np.ndarray, "*g k"]:
        return _get_first_column_mask(self.reference.x.ndim, self.reference.x.shape[-1])

    @property
    def _shifts(self) -> Float[Array, "*g k"]:
        xp = get_namespace(self.y)
        return (
            xp.zeros_like(self.reference.x)
            if self.x is None
            else xp.where(self._is_first_column, 0, self.x)
        )

    @property
    def matrix(self) -> Float[Array, "*g k k"]:
        identity = np.eye(self.reference.x.shape[-1], dtype=bool)
        is_shift = self._is_first_column[..., None] & ~identity
        return get_namespace(self.y).where(is_shift, -self._shifts[..., None, :], identity)

    @property
    def offset(self) -> Float[Array, "*g m k"]:
        return get_namespace(self.y).where(
            self._is_first_column[..., None, :], self.y[..., None], 0
        )

    def restore_coefficients(self, v: Float[Array, "*g l k"]) -> Float[Array, "*g l k"]:
        """Map coefficients on `Z` to coefficients on `X`: `v @ matrix.T`."""
        if self.x is None:
            return v
        xp, is_first = get_namespace(v), self._is_first_column
        first_row = xp.where(is_first, 1, -self.x)
        return xp.where(is_first[..., None, :], v @ first_row[..., None], v)

    def get_raw_squares(
        self, zz: Array, ee: Array
    ) -> tuple[Float[Array, "*g k"], Float[Array, "*g m"]]:
        """Approximate the sums of squares of `X` and `Y` from those of `Z` and `E`."""
        shifts, first = self._shifts, zz[..., :1]
        return zz + shifts * first * shifts, ee + self.y * first * self.y

    def apply(self, X: Float[Array, "*t k r"], Y: Float[Array, "*t m r"]) -> tuple[Array, Array]:
        """Return `Z` and `E`, with rows on the last axis."""
        first_column = X[..., :1, :]
        Z = X if self.x is None else _subtract_product(X, first_column, self._shifts[..., None])
        return Z, self._shift_outcomes(Y, first_column, self.y[..., None])

    @staticmethod
    def _shift_outcomes(Y: Array, first_column: Array, shift: Array) -> Any:
        shifted = _subtract_product(Y, first_column, shift)
        if isinstance(shifted, np.ndarray):
            return shifted
        # `isfinite(shift)` is 1 but not a compile-time constant, so fast-math cannot reassociate
        # the subtraction into a later reduction.
        return shifted * get_namespace(shifted).isfinite(shift).astype(Y.dtype)

    def apply_by_column(self, tile: Tile) -> Columns:
        """`apply` for one outcome, as separate columns that XLA fuses into their consumer."""
        assert self.x is not None
        first_column = tile.X[..., 0]
        shifted = [
            tile.X[..., j] - first_column * self.x[:, j, None] for j in range(1, self.x.shape[1])
        ]
        return [first_column, *shifted, self._shift_outcomes(tile.Y[:, 0], first_column, self.y)]


class OrthogonalBasis(NamedTuple):
    """A general triangular basis, applied in 1.5 times the working precision.

    The data and the transform are each split into a high part, rounded to under half the
    significand on matching grids, and a remainder. The product of the high parts is exact, and the
    remainders are so small that their rounding error is negligible.
    """

    reference: ReferenceRow
    squares: Float[Array, "*g k+m"]  # column sums of squares of X and Y; initially zero
    column_rms: Float[Array, "*g k"]  # weighted root mean square of each column of X
    high: Float[Array, "*g k k+m"]  # [matrix, -offset.T] = high + low
    low: Float[Array, "*g k k+m"]

    @staticmethod
    @jit_portable
    def identity(reference: ReferenceRow) -> "OrthogonalBasis":
        xp = get_namespace(reference.x)
        (group_count, k), m, dtype = reference.x.shape, reference.y.shape[1], reference.x.dtype
        high = xp.broadcast_to(np.eye(k, k + m, dtype=dtype), (group_count, k, k + m))
        x, y = (xp.where(xp.isfinite(a), a, 0) for a in reference[:2])
        reference = reference._replace(x=x, y=y)
        zeros = xp.zeros_like(high)
        return OrthogonalBasis(reference, zeros[:, 0], xp.zeros_like(reference.x), high, zeros)

    @staticmethod
    def from_transform(
        reference: ReferenceRow,
        squares: Float[Array, "*g k+m"],
        total_weight: Float[Array, "*g"],
        transform: Float[Array, "*g k k+m"],
    ) -> "OrthogonalBasis":
        """Split `transform`, `[matrix, -offset.T]`, into high and low parts."""
        xp, x_squares = get_namespace(squares), squares[..., : transform.shape[-2]]
        column_rms = xp.where(x_squares > 0, xp.sqrt(x_squares / total_weight[..., None]), 0)
        return OrthogonalBasis.from_scales(reference, squares, column_rms, transform)

    @staticmethod
    def from_scales(
        reference: Any,
        squares: Float[Array, "*g k+m"],
        column_rms: Float[Array, "*g k"],
        transform: Float[Array, "*g k k+m"],
    ) -> "OrthogonalBasis":
        inverse_rms = get_namespace(column_rms).where(column_rms > 0, 1 / column_rms, 0)
        high = _round_to_half_precision(
            transform, inverse_rms[..., None] * (column_rms[..., None, :] @ abs(transform))
        )
        return OrthogonalBasis(reference, squares, column_rms, high, transform - high)

    @property
    def matrix(self) -> Float[Array, "*g k k"]:
        k = self.column_rms.shape[-1]
        return get_namespace(self.high).where(
            get_lower_mask(k), np.eye(k, dtype=self.high.dtype), (self.high + self.low)[..., :k]
        )

    @property
    def offset(self) -> Float[Array, "*g m k"]:
        return -(self.high + self.low)[..., self.column_rms.shape[-1] :].mT

    def restore_coefficients(self, v: Float[Array, "*g l k"]) -> Float[Array, "*g l k"]:
        return v @ self.matrix.mT

    def get_raw_squares(
        self, zz: Array, ee: Array
    ) -> tuple[Float[Array, "*g k"], Float[Array, "*g m"]]:
        xp, k = get_namespace(zz), zz.shape[-1]
        x_squares, y_squares = self.squares[..., :k], self.squares[..., k:]
        return xp.where(x_squares > 0, x_squares, zz), xp.where(y_squares > 0, y_squares, ee)

    def apply(self, X: Float[Array, "*t k r"], Y: Float[Array, "*t m r"]) -> tuple[Array, Array]:
        xp = get_namespace(X)
        high = _round_to_half_precision(X, self.column_rms[..., None])
        exact_product = combine_columns(self.high.mT, high)
        remainder = combine_columns(self.high.mT, X - high) + combine_columns(self.low.mT, X)
        transformed = (xp.concatenate([xp.zeros_like(X), Y], axis=-2) + exact_product) + remainder
        return transformed[..., : X.shape[-2], :], transformed[..., X.shape[-2] :, :]


class AppliedBasis(OrthogonalBasis):
    """An `OrthogonalBasis` for rows that are already `Z` and `E`."""

    def apply(self, X: Float[Array, "*t k r"], Y: Float[Array, "*t m r"]) -> tuple[Array, Array]:
        return X, Y


Basis = ShiftedBasis | OrthogonalBasis


@cache
def _get_first_column_mask(ndim: int, k: int) -> Bool[np.ndarray, "*g k"]:
    return np.arange(k).reshape(*[1] * (ndim - 1), k) == 0


def is_scalarizable(basis: Basis) -> bool:
    """Return whether the linear algebra in `basis` is small enough to scalarize."""
    return (
        isinstance(basis, ShiftedBasis)
        and not isinstance(basis.y, np.ndarray)
        and tuning.should_scalarize(basis.reference.x.shape[-1], basis.y.shape[-1])
    )


def _subtract_product(values: Any, column: Any, shifts: Any) -> Any:
    """Return `values - column * shifts`. NumPy skips the product if `column` is an intercept."""
    if isinstance(shifts, np.ndarray) and isinstance(column, np.ndarray) and (column == 1).all():
        return values - shifts
    return values - column * shifts


def _round_to_half_precision(values: Array, magnitude: Array) -> Array:
    """Round off the digits of `values` that are half a significand or more below `magnitude`."""
    mantissa_bits = int(np.finfo(values.dtype).nmant)
    # Five guard bits allow for rows that are several times larger than `magnitude`.
    rounding_offset = magnitude * 2.0 ** (mantissa_bits - (mantissa_bits - 5) // 2)
    return (values + rounding_offset) - rounding_offset
