"""Ridge regression on standardized terms at any penalty, from one decomposition on the host.

Choosing a penalty takes dozens of fits. After a singular value decomposition, each costs only
O(n·k), for any rank and for more terms than rows.
"""

__lazy_modules__ = ["scipy.optimize.elementwise"]

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize.elementwise import find_minimum

from jaxreg.kernels.tolerances import get_tolerances

_TOLERANCES = get_tolerances(np.float64)
_GRID_SIZE = 24
_MARGIN = 1e5  # of the penalties searched, beyond the squared singular values


class RidgeEstimates(NamedTuple):
    coef: Float[np.ndarray, "g k"]
    x_mean: Float[np.ndarray, "g k"]
    y_mean: Float[np.ndarray, " g"]
    penalty: Float[np.ndarray, " g"]
    rss: Float[np.ndarray, " g"]
    tss: Float[np.ndarray, " g"]
    loo_mse: Float[np.ndarray, " g"]
    effective_rank: Float[np.ndarray, " g"]  # the trace of the hat matrix
    rank: np.ndarray


class RidgePath:
    """A batch of problems of `n` rows, padded at weight zero. `values` is `[X, y]`."""

    def __init__(
        self,
        values: Float[np.ndarray, "g k+1 n"],
        weights: Float[np.ndarray, "g n"],
        *,
        is_centered: bool,
    ) -> None:
        self.total_weight, self.is_centered = weights.sum(1), is_centered
        shares = weights / self.total_weight[:, None]

        def average(array: np.ndarray) -> Float[np.ndarray, "g k+1"]:
            return np.einsum("gkn,gn->gk", array, shares)

        magnitudes, self.means = np.sqrt(average(values**2)), np.zeros(values.shape[:2])
        for _ in range(2 * is_centered):  # the second pass removes the first mean's rounding error
            self.means += (means := average(values))
            values = values - means[..., None]
        scales = np.sqrt(average(values**2))
        self.inverse_scales = np.where(scales > _TOLERANCES.collinear * magnitudes, 1 / scales, 0)[
            :, :-1
        ]
        values = values * np.sqrt(weights)[:, None]
        X, y = values[:, :-1] * self.inverse_scales[..., None], values[:, -1]
        self.V, singular_values, Ut = np.linalg.svd(X, full_matrices=False)
        rounding = np.linalg.norm(magnitudes[:, :-1] * self.inverse_scales, axis=1) * np.sqrt(
            self.total_weight
        )
        is_used = singular_values > _TOLERANCES.collinear * rounding[:, None]
        self.squares, self.Ut = np.where(is_used, singular_values**2, 0), Ut * is_used[..., None]
        self.projections, self.tss = (self.Ut @ y[..., None])[..., 0], np.square(y).sum(1)
        # The residuals and the complements of the leverages without a penalty.
        complement = 1 - shares * is_centered - np.square(self.Ut).sum(1)
        is_interpolated = complement < _TOLERANCES.negligible
        self.complement = np.where(is_interpolated, 0, complement)
        self.residuals = np.where(
            is_interpolated, 0, y - (self.projections[:, None] @ self.Ut)[:, 0]
        )
        self.min_square = self.squares.min(1, where=is_used, initial=np.inf).clip(
            max=self.total_weight
        )

    def _evaluate(
        self, penalties: Float[np.ndarray, "b l"], index: Any = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted residuals `(b, l, n)` and the leave-one-out errors `(b, l)`."""
        # An interpolated row's error is the limit of a ratio of two terms that vanish at zero.
        penalties = np.maximum(penalties, 1e-30 * self.min_square[index, None])[..., None]
        shrinkage, Ut = penalties / (self.squares[index, None] + penalties), self.Ut[index]
        residuals = (shrinkage * self.projections[index, None]) @ Ut
        residuals += self.residuals[index, None]
        errors = shrinkage @ np.square(Ut)
        errors += self.complement[index, None]
        np.divide(residuals, errors, out=errors)
        return residuals, np.einsum("bln,bln->bl", errors, errors) / self.total_weight[index, None]

    def select_penalty(self) -> Float[np.ndarray, " g"]:
        """Minimize the leave-one-out error: on a logarithmic grid, then between its neighbors."""
        limits = (
            self.min_square / _MARGIN,
            np.maximum(self.squares.max(1, initial=0), self.min_square) * _MARGIN,
        )
        grid = np.linspace(np.log(limits[0]), np.log(limits[1]), _GRID_SIZE, axis=1)
        best, groups = self._evaluate(np.exp(grid))[1].argmin(1), np.arange(len(grid))
        result, inner = grid[groups, best], groups[(best > 0) & (best < _GRID_SIZE - 1)]
        optimum = find_minimum(
            lambda x, index: self._evaluate(np.exp(x)[:, None], index.astype(int))[1][:, 0],
            [grid[inner, best[inner] + offset] for offset in (-1, 0, 1)],
            args=(inner,),
            tolerances={"xatol": 1e-5, "xrtol": 0},
        )
        result[inner] = np.where(optimum.success, optimum.x, result[inner])
        return np.exp(result)

    def fit(self, penalty: Float[np.ndarray, " g"]) -> RidgeEstimates:
        residuals, loo_mse = self._evaluate(penalty[:, None])
        inverses = np.where(self.squares > 0, 1 / (self.squares + penalty[:, None]), 0)
        coef = (self.V @ (np.sqrt(self.squares) * inverses * self.projections)[..., None])[..., 0]
        return RidgeEstimates(
            coef=coef * self.inverse_scales,
            x_mean=self.means[:, :-1],
            y_mean=self.means[:, -1],
            penalty=penalty,
            rss=np.square(residuals).sum((1, 2)),
            tss=self.tss,
            loo_mse=loo_mse[:, 0],
            effective_rank=(self.squares * inverses).sum(1) + self.is_centered,
            rank=(self.squares > 0).sum(1) + self.is_centered,
        )
