"""Stateful transforms, fitted to the sample: `center`, `scale`, `poly` and `bs`.

Each function takes a `ColumnSummary` and the options written in the formula. It returns a
picklable object that is called as `transform(xp, x)`, where `xp` is NumPy or `jax.numpy`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.formula.limits import MAX_BASIS_COLUMNS


class ColumnSummary(NamedTuple):
    """A column's values or, for partitioned data, a quadrature rule that matches its moments."""

    row_count: int
    low: float
    high: float
    quantiles: Any  # (levels, low, high) -> quantiles of the values in [low, high]
    points: Float[np.ndarray, " n"]  # relative to `origin`
    weights: Float[np.ndarray, " n"] | None = None
    origin: float = 0.0

    @staticmethod
    def from_values(x: Float[np.ndarray, " n"]) -> "ColumnSummary":
        def compute_quantiles(levels: np.ndarray, low: float, high: float) -> np.ndarray:
            in_bounds = x[(x >= low) & (x <= high)]
            return np.quantile(in_bounds, levels) if len(in_bounds) else np.nan * levels

        return ColumnSummary(
            len(x), x.min(initial=np.inf), x.max(initial=-np.inf), compute_quantiles, x
        )

    def sum_weighted(self, values: Float[np.ndarray, " n"]) -> float:
        return float((values if self.weights is None else values * self.weights).sum())

    def center_points(self, center: float) -> Float[np.ndarray, " n"]:
        return self.points - (center - self.origin)

    def compute_recurrence(
        self, standardize: "Affine", degree: int
    ) -> tuple[list[float], list[float]]:
        """Compute the three-term recurrence of orthonormal polynomials (Stieltjes procedure).

        Returns fewer than `degree` norms if the column has too few distinct values.
        """
        x = self.center_points(standardize.center) / standardize.scale
        column = np.broadcast_to(1 if self.weights is None else np.sqrt(self.weights), len(x))
        previous_column, column, means, norms = 0 * x, column * self.row_count**-0.5, [], [0.0]
        for _ in range(degree):
            means.append(float(np.einsum("n,n,n", x, column, column)))
            previous_column, column = column, (x - means[-1]) * column - norms[-1] * previous_column
            if (norm := float(np.sqrt(np.einsum("n,n", column, column)))) < 1e-9:
                break
            norms.append(norm)
            column /= norm
        return means, norms[1:]


@dataclass(frozen=True)
class Affine:
    center: float
    scale: float

    def __call__(self, xp: Any, x: Any) -> Any:
        return (x - self.center) / self.scale


@dataclass(frozen=True)
class Expansion:
    """A basis expansion: a transform to several columns, stacked on the first axis."""

    labels: range

    @property
    def spans_intercept(self) -> bool:
        return False


@dataclass(frozen=True)
class Powers(Expansion):
    """The raw monomials `x, x**2, ...`."""

    def __call__(self, xp: Any, x: Any) -> Any:
        return xp.stack([x ** (label + 1) for label in self.labels])


@dataclass(frozen=True)
class Polynomials(Expansion):
    """Polynomials orthonormal on the sample, evaluated by the three-term recurrence."""

    standardize: Affine
    constant: float  # the polynomial of degree 0
    means: tuple[float, ...]
    norms: tuple[float, ...]

    def __call__(self, xp: Any, x: Any) -> Any:
        x = self.standardize(xp, x)
        columns = [0.0, self.constant]
        for mean, previous_norm, norm in zip(
            self.means, (0.0, *self.norms), self.norms, strict=False
        ):
            columns.append(((x - mean) * columns[-1] - previous_norm * columns[-2]) / norm)
        return xp.stack(columns[2:])


@dataclass(frozen=True)
class Splines(Expansion):
    """B-splines by the Cox-de Boor recurrence."""

    breaks: tuple[float, ...]  # lower bound, interior knots, upper bound
    degree: int
    extrapolation: str

    @property
    def spans_intercept(self) -> bool:
        return self.labels.start == 0

    def __call__(self, xp: Any, x: Any) -> Any:
        low, high = self.breaks[0], self.breaks[-1]
        unclipped = x
        if self.extrapolation in ("clip", "straight"):
            x = xp.where(x < low, low, xp.where(x > high, high, x))
        elif self.extrapolation != "extend":
            x = x + xp.where((x < low) | (x > high), xp.nan, 0)
        knots = np.pad(self.breaks, self.degree, mode="edge")[:, None]
        # Unbounded outer intervals keep values and derivatives correct at `low` and `high`.
        edges = np.where(knots == low, -np.inf, np.where(knots == high, np.inf, knots))
        basis = xp.where((edges[:-1] <= x[None]) & (x[None] < edges[1:]), 1.0, 0 * x[None])
        for order in range(1, self.degree + 1):
            width = knots[order:] - knots[:-order]
            weight = (x[None] - knots[:-order]) * (1 / np.where(width > 0, width, np.inf))
            basis = weight[:-1] * basis[:-1] + (1 - weight[1:]) * basis[1:]
        if self.extrapolation == "straight":
            boundary_slopes = np.zeros((2, len(basis), 1))  # for linear extrapolation
            boundary_slopes[0, :2, 0] = np.array([-1, 1]) * self.degree / (self.breaks[1] - low)
            boundary_slopes[1, -2:, 0] = np.array([-1, 1]) * self.degree / (high - self.breaks[-2])
            basis = (
                basis + xp.where(unclipped[None] < low, *boundary_slopes) * (unclipped - x)[None]
            )
        return basis[self.labels.start :]


def center(x: ColumnSummary) -> Affine:
    return scale(x, scale=False)


def scale(
    x: ColumnSummary, center: bool | float = True, scale: bool | float = True, ddof: float = 1
) -> Affine:
    location = (
        x.origin + x.sum_weighted(x.points) / x.row_count if center is True else float(center)
    )
    if scale is not True:
        return Affine(location, float(scale) or 1.0)
    if center is True and x.low == x.high:
        raise ValueError("the variable is constant, so it cannot be scaled")
    return Affine(
        location,
        float(
            np.sqrt(
                np.divide(x.sum_weighted(np.square(x.center_points(location))), x.row_count - ddof)
            )
        ),
    )


def poly(x: ColumnSummary, degree: int = 1, raw: bool = False) -> Powers | Polynomials:
    _check_count("degree", degree, 1)
    if raw:
        return Powers(range(degree))
    standardize = scale(x)
    means, norms = x.compute_recurrence(standardize, degree)
    if len(norms) < degree:
        raise ValueError(
            f"the degree must be less than the number of distinct values; got degree={degree}"
        )
    return Polynomials(
        range(1, degree + 1), standardize, x.row_count**-0.5, tuple(means), tuple(norms)
    )


def bs(
    x: ColumnSummary,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "raise",
) -> Splines:
    _check_count("degree", degree, 0)
    if extrapolation not in ("raise", "na", "clip", "extend"):
        raise ValueError(
            f'extrapolation must be "raise", "na", "clip" or "extend"; got {extrapolation!r}'
        )
    low = float(x.low if lower_bound is None else lower_bound)
    high = float(x.high if upper_bound is None else upper_bound)
    if not low < high or x.high < low or x.low > high:
        raise ValueError(f"the variable must vary between the bounds, {low:g} and {high:g}")
    if extrapolation == "raise" and not low <= x.low <= x.high <= high:
        raise ValueError(
            f"some values lie beyond the bounds [{low:g}, {high:g}]; widen them or set "
            "extrapolation="
        )
    if df is not None:
        if knots is not None:
            raise ValueError("give df or knots, not both")
        min_df = degree + include_intercept
        _check_count("df", df, max(min_df, 1))
        levels = np.linspace(0, 1, df - min_df + 2)[1:-1]
        # As in formulaic, values beyond the bounds count only if the basis extends to them.
        limits = (x.low, x.high) if extrapolation == "extend" else (low, high)
        knots = x.quantiles(levels, *limits).tolist() if len(levels) else []
    breaks = (low, *sorted(map(float, np.ravel([] if knots is None else knots))), high)
    if not all(low <= knot <= high for knot in breaks):
        raise ValueError(f"the knots must lie between the bounds, {low:g} and {high:g}")
    labels = range(0 if include_intercept else 1, len(breaks) + degree - 1)
    return Splines(labels, breaks, degree, extrapolation)


def _check_count(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int) or not minimum <= value <= MAX_BASIS_COLUMNS:
        raise ValueError(
            f"{name} must be a whole number from {minimum} to {MAX_BASIS_COLUMNS}; got {value!r}"
        )


EXPANSIONS: dict[str, Callable[..., Any]] = {"poly": poly, "bs": bs}
TRANSFORMS: dict[str, Callable[..., Any]] = {"center": center, "scale": scale, **EXPANSIONS}
