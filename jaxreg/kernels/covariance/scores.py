"""Host-side covariance of estimates, computed from their per-row influence values."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxreg.kernels.covariance.reference import compute_bandwidth_ratio
from jaxreg.kernels.covariance.sandwich import (
    ScoreSum,
    compute_covariance,
    list_cluster_combinations,
)
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import Codes, Grouping, factorize, group_rows, make_indicator, sum_by
from jaxreg.kernels.layouts.packer import Tiling

_MAX_TILED_COLUMNS = 8  # with more, one call to BLAS is faster


class RowDependence(NamedTuple):
    """The assumed error correlation: within clusters, or between rows close in time."""

    spec: CovarianceSpec
    clusters: Sequence[Int[np.ndarray, " n"]] = ()
    times: Int[np.ndarray, " n"] | None = None  # rank of each row's period; required for HAC

    def select_rows(self, rows: Any) -> "RowDependence":
        times = None if self.times is None else self.times[rows]
        return RowDependence(self.spec, [keys[rows] for keys in self.clusters], times)


INDEPENDENT_ROWS = RowDependence(CovarianceSpec("HC0"))


class Scores(NamedTuple):
    """Influence values: an estimate's error is the sum of `values` over the units of its group."""

    values: Any  # (k, units); may be a SciPy sparse array if there is one group
    group: Int[np.ndarray, " units"]
    group_count: int

    def find_cells(self, keys: Sequence[Int[np.ndarray, " units"]]) -> Codes:
        """Encode the combinations of group and `keys`, in sorted order."""
        return factorize(self.group).split_by(keys)

    def sum_within(self, cells: Codes) -> "Scores":
        """Sum the scores into one unit for each of `cells`."""
        if scipy.sparse.issparse(self.values):
            sums = self.values @ make_indicator(cells.codes, cells.distinct_count).T
        else:
            sums = np.stack(
                [sum_by(cells.codes, component, cells.distinct_count) for component in self.values]
            )
        return Scores(sums, self.group[cells.representative_rows], self.group_count)

    def count_units(self) -> Int[np.ndarray, " g"]:
        if self.group_count == 1:
            return np.array([len(self.group)])
        return np.bincount(self.group, minlength=self.group_count)

    def sum_outer_products(self) -> Float[np.ndarray, "g k k"]:
        if scipy.sparse.issparse(self.values):
            return (self.values @ self.values.T).toarray()[None]
        if len(self.values) == 1 == self.group_count:
            return np.einsum("in,in->i", self.values, self.values)[None, None]
        if self.group_count == 1 and len(self.values) > _MAX_TILED_COLUMNS:
            return (self.values @ self.values.T)[None]
        if len(self.values) == 1:
            return sum_by(self.group, self.values[0] ** 2, self.group_count)[:, None, None]
        order, _, sizes = group_rows(len(self.group), self.group, self.group_count, None)
        return compute_gram_matrices(self.values if order is None else self.values[:, order], sizes)


@dataclass(frozen=True, eq=False)
class Units:
    """The units over which a sandwich sums the scores of `n` rows: rows, clusters or periods."""

    dependence: RowDependence
    group: Int[np.ndarray, " n"]
    group_count: int

    @cached_property
    def partitions(self) -> list[Codes | None]:
        """Each row's unit, in each clustering but not their intersection; None for the row."""
        spec, clusters, times = self.dependence
        keys = [times] if spec.is_hac and times is not None else clusters
        return [self._make_scores(None).find_cells([key]) for key in keys] or [None]

    @cached_property
    def counts(self) -> Int[np.ndarray, "g partitions"]:
        groups = (
            self.group if cells is None else self.group[cells.representative_rows]
            for cells in self.partitions
        )
        return np.stack([Scores(None, a, self.group_count).count_units() for a in groups], axis=1)

    @property
    def lags(self) -> Int[np.ndarray, " g"]:
        """The maximum lag of HAC errors. The default is that of Lazarus et al. (2018)."""
        lags, period_counts = self.dependence.spec.lags, self.counts[:, 0]
        default = np.sqrt(1.69 * period_counts + 1e-6).astype(int)
        return default if lags is None else np.full_like(period_counts, lags)

    @property
    def is_panel(self) -> bool:
        """Whether some period has several rows."""
        return bool(self.counts.sum() < len(self.group))

    @property
    def label(self) -> str:
        """The name of the covariance estimator, for summaries."""
        if not self.dependence.spec.is_hac:
            return self.dependence.spec.kind
        name = "Driscoll-Kraay" if self.is_panel else "Newey-West"
        lags = self.lags[self.counts[:, 0] > 0] if self.counts.any() else self.lags
        return f"{name}, {' to '.join(map(str, sorted({lags.min(), lags.max()})))} lags"

    def _make_scores(self, values: Any) -> Scores:
        return Scores(values, self.group, self.group_count)

    def sum_scores(self, values: Any) -> list[Scores]:
        """Sum `values`, of shape `(k, n)`, within the units of each of `partitions`."""
        rows = self._make_scores(values)
        return [rows if cells is None else rows.sum_within(cells) for cells in self.partitions]

    def compute_meats(self, values: Any) -> list[Float[np.ndarray, "g k k"]]:
        """Return the meat of `values` for each of `partitions`."""
        if not self.dependence.spec.is_hac:
            return [units.sum_outer_products() for units in self.sum_scores(values)]
        (periods,), sizes, lags = self.sum_scores(values), self.counts[:, 0], self.lags
        matrix = compute_bartlett_sums(periods.values, sizes, lags * (lags < sizes))
        matrix[lags >= sizes] = np.nan  # the estimate degenerates toward zero
        return [matrix]

    def estimate_covariance(
        self,
        values: Any,
        residual_df: Int[np.ndarray, " g"] | None = None,
        *,
        leverage: Float[np.ndarray, " n"] | None = None,
        nested_rank: Any = 0,
    ) -> tuple[Float[np.ndarray, "g k k"], Any]:
        """Return the sandwich covariance of per-row influence `values`, and its conventional df.

        HC2, HC3 and CR3 use the `leverage` of each row's unit. See `compute_covariance` for
        `residual_df` and `nested_rank`.
        """
        spec, clusters, _ = self.dependence
        if leverage is not None and spec.leverage_power:
            values = values * (1 - leverage) ** (-spec.leverage_power / 2)
        rows = self._make_scores(values)
        meats = list(map(ScoreSum, self.compute_meats(values), self.counts.T))
        for keys in list_cluster_combinations(clusters)[2:]:
            cells = rows.sum_within(rows.find_cells(keys))
            meats.append(ScoreSum(cells.sum_outer_products(), cells.count_units()))
        return compute_covariance(
            spec.kind, None, meats, rows.count_units(), residual_df, nested_rank
        )

    def compute_shares(
        self, influence: Float[np.ndarray, "c n"], weights: Any
    ) -> Float[np.ndarray, "c n"]:
        """Return each row's share of the variance of `sum(influence * y)` within its group."""
        shares = influence**2 / weights
        for column in shares:
            totals = sum_by(self.group, column, self.group_count)
            column /= totals if self.group_count == 1 else totals[self.group]
        return shares

    def compute_concentration(self, shares: Any) -> Float[np.ndarray, "g c"]:
        """Return the concentration of estimates, given each row's shares as `(c, n)`.

        An estimate's shares sum to one in each group; see `reference.py`.
        """
        if scipy.sparse.issparse(shares):
            squares = [meat.diagonal(axis1=1, axis2=2) for meat in self.compute_meats(shares)]
            return self.combine_squares(squares, np.arange(self.group_count))
        columns = [self.compute_meats(column[None]) for column in shares]
        squares = [np.concatenate(meats, axis=2)[:, 0] for meats in zip(*columns, strict=True)]
        return self.combine_squares(squares, np.arange(self.group_count))

    def compute_joint_concentration(
        self, columns: Sequence[np.ndarray], counts: Int[np.ndarray, " g"]
    ) -> Float[np.ndarray, " g"]:
        """Return the concentration of a joint test, given `counts` orthonormal columns."""
        counts = np.maximum(counts, 1)
        leverage = np.sum(np.square(columns), axis=0)
        if self.dependence.spec.is_hac:
            return self.compute_concentration((leverage / counts[self.group])[None])[:, 0]
        total = np.array(self.compute_meats(leverage[None]))
        if not self.dependence.clusters:  # a row's outer product has rank one
            total *= 2
        else:
            for i, j in itertools.combinations_with_replacement(range(len(columns)), 2):
                meats = self.compute_meats((columns[i] * columns[j])[None])
                total += (1 + (i != j)) * np.array(meats)
        return total.max(0)[:, 0, 0] / (counts * (counts + 1))

    def combine_squares(
        self, squares: Sequence[Float[np.ndarray, "e c"]], groups: Int[np.ndarray, " e"]
    ) -> Float[np.ndarray, "e c"]:
        """Return concentrations from the meats of the shares, one for each of `partitions`."""
        largest = np.max(squares, axis=0)
        if not self.dependence.spec.is_hac:
            return largest
        return compute_bandwidth_ratio(largest, self.lags[groups, None], self.counts[groups])


def compute_gram_matrices(
    values: Float[np.ndarray, "k n"], sizes: Int[np.ndarray, " g"]
) -> Float[np.ndarray, "g k k"]:
    """Return `V @ V.T` for each block `V` of consecutive columns, of lengths `sizes`."""
    grouping = Grouping(None, sizes.cumsum() - sizes, sizes)
    tiling = Tiling(grouping, int(np.clip(sizes.mean(), 1, 256)))
    packer = tiling.make_packer()
    tiles = packer.pack(values.T)
    tiles[: len(tiling)][~packer.valid_mask] = 0
    result = np.zeros((len(sizes), len(values), len(values)))
    result[sizes > 0] = np.add.reduceat(tiles.mT @ tiles, tiling.first_tiles[sizes > 0])
    return result


def compute_bartlett_sums(
    values: Float[np.ndarray, "k n"], sizes: Int[np.ndarray, " g"], lags: Int[np.ndarray, " g"]
) -> Float[np.ndarray, "g k k"]:
    """Return the Newey-West meat (Bartlett kernel) of each group.

    It equals the Gram matrix of the moving sums over `lags + 1` periods, divided by `lags + 1`.
    """
    if scipy.sparse.issparse(values):
        (size,), (width,) = sizes, lags + 1
        window = scipy.sparse.diags_array(
            np.ones(width), offsets=range(width), shape=(size, size + width - 1)
        )
        return Scores(values @ window, sizes, 1).sum_outer_products() / width
    windows = Tiling(Grouping(None, sizes.cumsum() - sizes, sizes + lags), 1)
    group, ends = windows.segment_ids, sizes.cumsum()
    # Normalize each group, so that a shared cumulative sum does not lose small groups to rounding.
    scale = np.sqrt(compute_gram_matrices(values, sizes).diagonal(axis1=1, axis2=2)).T
    scaled = values / np.where(scale > 0, scale, 1).repeat(sizes, axis=1)
    cumulative_sums = np.pad(np.nan_to_num(scaled).cumsum(1), ((0, 0), (1, 0)))
    stops = np.minimum(windows.starts + 1, ends[group])
    starts = np.maximum(windows.starts - lags[group], (ends - sizes)[group])
    sums = compute_gram_matrices(
        cumulative_sums[:, stops] - cumulative_sums[:, starts], sizes + lags
    )
    return sums * scale.T[:, None] * scale.T[..., None] / (lags + 1)[:, None, None]
