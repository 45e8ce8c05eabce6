"""The cells that the rows fall in, by discrete values or by bins, and slopes between cells."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.data.sample import Sample
from jaxreg.formula.design import Values
from jaxreg.formula.expression import Name, evaluate, walk
from jaxreg.formula.limits import MAX_COLUMNS
from jaxreg.formula.parse import Factor
from jaxreg.kernels.grouping import Codes, factorize
from jaxreg.results.predictor import INESTIMABLE_KEY

CELL_FACTOR = Factor("bin", Name("\0cell"))  # the key of each row's cell index
_ROWS_PER_BIN = 25
_MAX_DEFAULT_BINS = 20
_MIN_SECANT_DETERMINANT = 0.1  # below this, a cell's secants are too close to parallel


@dataclass(frozen=True, eq=False)
class _Axis:
    """The partition of the rows by one factor: by category, distinct value or bin."""

    factor: Factor
    points: np.ndarray | None  # distinct values or edges; None for a categorical factor
    binned: bool
    labels: list[str]

    def evaluate_factor(self, sample: Sample, values: Values, xp: Any = np) -> Any:
        return evaluate(self.factor.node, values, sample.design.bound_calls, xp)

    def compute_codes(self, sample: Sample, values: Values) -> Int[np.ndarray, " n"]:
        """Return each row's category, value or bin index; -1 if it has none."""
        if self.points is None:
            return values[self.factor]
        x, points = self.evaluate_factor(sample, values), self.points
        if self.binned:
            index = np.minimum(points.searchsorted(x, "right") - 1, len(points) - 2)
            return np.where((x >= points[0]) & (x <= points[-1]), index, -1)
        index = points.searchsorted(x).clip(max=len(points) - 1)
        return np.where(points[index] == x, index, -1)


class _Secants(NamedTuple):
    """Each cell's nearest neighbors along each numeric axis; itself where it has none.

    Correlated variables differ between neighbors along other axes too. So the slope along axis a is
    the sum over axes b of `weights[a, b]` times the difference between the neighbors along b.
    """

    below: Int[np.ndarray, "axes k"]
    above: Int[np.ndarray, "axes k"]
    weights: Float[np.ndarray, "axes axes k"]


@dataclass(frozen=True, eq=False)
class CellGrid:
    """The `k` cells of the grid of `axes` that have fitted rows."""

    sample: Sample
    axes: list[_Axis]
    keys: Int[np.ndarray, " k"]  # sorted flat indices in the grid
    positions: Float[np.ndarray, "numeric k"]  # each cell's mean along each numeric axis
    secants: _Secants

    @staticmethod
    def from_sample(
        sample: Sample, factors: list[Factor], bins: Any, *, binned: bool
    ) -> tuple["CellGrid", Codes]:
        """Return the grid, and the cell of each fitted row."""
        numeric = [factor.text for factor in factors if factor not in sample.design.categories]
        count_per_axis = (np.count_nonzero(sample.keep) / _ROWS_PER_BIN) ** (
            1 / max(len(numeric), 1)
        )
        default = int(np.clip(count_per_axis, 2, _MAX_DEFAULT_BINS)) if binned else None
        if not isinstance(bins, Mapping):
            bins = dict.fromkeys(numeric, default if bins is None else bins)
        axes = [_make_axis(sample, factor, bins.get(factor.text, default)) for factor in factors]
        shape = [len(axis.labels) for axis in axes]
        if math.prod(shape) >= 2**62:
            _check_cell_count(math.prod(shape))
        row_keys = _compute_cell_keys(sample, axes, sample.rows.values)[sample.keep]
        cells = factorize(row_keys)
        _check_cell_count(cells.distinct_count)
        keys = row_keys[cells.representative_rows]
        indices = [i for i, axis in enumerate(axes) if axis.points is not None]
        columns = (
            axes[i].evaluate_factor(sample, sample.rows.values)[sample.keep] for i in indices
        )
        positions = np.reshape(
            [compute_cell_means(sample, cells, x) for x in columns], (-1, len(keys))
        )
        secants = _make_secants(np.array(np.unravel_index(keys, shape)), indices, positions)
        return CellGrid(sample, axes, keys, positions, secants), cells

    @property
    def numeric_axes(self) -> list[_Axis]:
        return [axis for axis in self.axes if axis.points is not None]

    @property
    def names(self) -> tuple[str, ...]:
        coordinates = np.unravel_index(self.keys, [len(axis.labels) for axis in self.axes])
        return tuple(
            ", ".join(
                f"{a.factor.text}={a.labels[i]}" for a, i in zip(self.axes, cell, strict=True)
            )
            for cell in zip(*coordinates, strict=True)
        )

    def locate_rows(self, values: Values) -> dict[Any, Any]:
        """Return each row's cell index, and whether that cell has no fitted rows."""
        keys = _compute_cell_keys(self.sample, self.axes, values)
        cell = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return {CELL_FACTOR: cell, INESTIMABLE_KEY: np.where(self.keys[cell] == keys, 0, np.nan)}

    def attach_slopes(
        self, gather_levels: Callable[[Any], Array], values: Values, changed: Any
    ) -> Array:
        """Return zeros whose derivative by each of the `changed` variables is the cells' slope."""
        cell = values[CELL_FACTOR]
        total, (below, above, weights) = jnp.zeros(cell.shape), map(jnp.asarray, self.secants)
        if changed is None or CELL_FACTOR in changed:
            return total
        for a, axis in enumerate(self.numeric_axes):
            if not changed.isdisjoint(walk(axis.factor.node)):
                x = axis.evaluate_factor(self.sample, values, jnp)
                for b in np.flatnonzero(self.secants.weights[a].any(1)):
                    difference = gather_levels(above[b][cell]) - gather_levels(below[b][cell])
                    total += (x - lax.stop_gradient(x)) * weights[a, b][cell] * difference
        return total


def compute_cell_means(
    sample: Sample, cells: Codes, values: Float[np.ndarray, " kept"]
) -> Float[np.ndarray, " k"]:
    # Shifting by one row per cell makes constant cells exact and large offsets harmless.
    shift, weights = (
        values[cells.representative_rows],
        np.broadcast_to(sample.kept_weights, len(values)),
    )
    return shift + np.bincount(cells.codes, weights * (values - shift[cells.codes])) / np.bincount(
        cells.codes, weights
    )


def _compute_cell_keys(sample: Sample, axes: list[_Axis], values: Values) -> Int[np.ndarray, " n"]:
    """Return each row's flat index in the grid of cells; -1 if it is outside the grid."""
    codes = [axis.compute_codes(sample, values) for axis in axes]
    keys = np.ravel_multi_index(codes, [len(axis.labels) for axis in axes], mode="clip")
    return np.where(np.min(codes, axis=0) < 0, -1, keys)


def _make_axis(sample: Sample, factor: Factor, bins: Any) -> _Axis:
    if factor in sample.design.categories:
        return _Axis(factor, None, False, list(map(str, sample.design.categories[factor].labels)))
    x = evaluate(factor.node, sample.rows.values, sample.design.bound_calls)[sample.keep]
    if np.ndim(bins):
        edges = np.array(bins, float)
        if edges.ndim != 1 or len(edges) < 2 or not (np.diff(edges) > 0).all():
            raise ValueError(
                f"The edges for {factor.text} must be two or more increasing numbers; "
                f"got bins={bins!r}."
            )
        if x.min() < edges[0] or x.max() > edges[-1]:
            raise ValueError(
                f"{factor.text} runs from {x.min():g} to {x.max():g}, beyond its edges; widen them "
                "or drop those rows."
            )
    elif bins is not None and (not isinstance(bins, int | np.integer) or bins < 1):
        raise ValueError(f"bins= takes a positive count or a list of edges, not {bins!r}.")
    elif len(distinct := np.unique(x)) <= (bins or len(x)):
        _check_cell_count(len(distinct))
        return _Axis(factor, distinct, False, [f"{value:.15g}" for value in distinct])
    else:
        inner_edges = np.unique(np.quantile(x, np.linspace(0, 1, int(bins or 1) + 1)[1:-1]))
        # A point mass at the minimum, such as zeros, gets a separate bin.
        inner_edges = np.maximum(inner_edges, distinct[1])
        edges = np.r_[-np.inf, np.unique(inner_edges), np.inf]
    digits = next(d for d in range(4, 18) if len({f"{e:.{d}g}" for e in edges}) == len(edges))
    labels = [f"[{low:.{digits}g}, {high:.{digits}g})" for low, high in itertools.pairwise(edges)]
    return _Axis(factor, edges, True, labels)


def _check_cell_count(cell_count: int) -> None:
    if cell_count > MAX_COLUMNS:
        raise ValueError(
            f"There would be {cell_count:,} cells or more, and the limit is {MAX_COLUMNS:,}. "
            'Use fewer variables, few bins with method="bins", or method="spline".'
        )


def _make_secants(
    coordinates: Int[np.ndarray, "axes k"],
    numeric_axes: list[int],
    positions: Float[np.ndarray, "numeric k"],
) -> _Secants:
    below, above = np.broadcast_to(np.arange(positions.shape[1]), (2, *positions.shape)).copy()
    for index, axis in enumerate(numeric_axes):
        others = np.delete(coordinates, axis, 0)
        order = np.lexsort([coordinates[axis], *others])
        is_adjacent = (others[:, order[1:]] == others[:, order[:-1]]).all(0)
        lower, upper = order[:-1][is_adjacent], order[1:][is_adjacent]
        below[index, upper], above[index, lower] = lower, upper
    # Row b holds the step between the neighbors along axis b, in units of each axis's own step.
    is_isolated, identity = (below == above).T, np.eye(len(numeric_axes))
    steps = (positions[:, above] - positions[:, below]).T
    lengths = np.where(
        is_isolated, np.ptp(positions, axis=1) + 1e-300, steps.diagonal(axis1=1, axis2=2)
    )
    steps = np.where(is_isolated[..., None], identity, steps / lengths[:, None])
    is_singular = ~(abs(np.linalg.det(steps)) > _MIN_SECANT_DETERMINANT)
    weights = np.linalg.inv(np.where(is_singular[:, None, None], identity, steps))
    weights[abs(weights) < 1e-12] = 0
    weights[is_singular[:, None, None] | (is_isolated[:, None] & (weights != 0))] = np.nan
    return _Secants(below, above, (weights / lengths[..., None]).transpose(1, 2, 0))
