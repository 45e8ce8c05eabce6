"""The within transformation: demean columns, with the statistics that least squares needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.kernels.fixed_effects.leverage import compute_leverage, compute_rank
from jaxreg.kernels.fixed_effects.projector import FixedEffectsProjector
from jaxreg.kernels.grouping import sum_by
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.kernels.tiles import AbsorbedEffects
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.threads import map_in_threads

# Relative error of iterative demeaning: a floor for the collinearity and perfect-fit tolerances.
_ITERATIVE_REGRESSOR_TOLERANCE = 1e-7
_ITERATIVE_OUTCOME_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class Absorption:
    """The group means and fixed effects subtracted from each column of `[X, y]`."""

    means: Float[np.ndarray, "g k+1"]
    effects: list[Float[np.ndarray, "k+1 levels"]]
    is_rank_exact: bool
    # Null-space effects for estimability checks, precomputed if the rows are not kept.
    null_effects: list[Float[np.ndarray, " levels"]] | None = None


@dataclass(frozen=True, eq=False)
class WithinTransform:
    """The `p` demeaned columns of `[X, y]`, and statistics of the projection."""

    columns: Float[np.ndarray, "p n"]
    absorption: Absorption
    raw_squares: Float[np.ndarray, "g p"]
    iterated_squares: Float[np.ndarray, "g p"]  # after iterative demeaning; zero with one set
    converged: Bool[np.ndarray, " g"]
    rank: Int[np.ndarray, " g"]
    unnested_rank: Int[np.ndarray, " g"]
    is_nested: bool  # whether there are clusters, and every set is nested in every clustering
    tss: Float[np.ndarray, " g"]  # of the outcome about its mean, before demeaning
    leverage: Float[np.ndarray, " n"] | None  # see `compute_leverage`; None if costly

    def write(self, rows: RowIndex, out: np.ndarray) -> None:
        out[:] = self.columns[:, rows] if isinstance(rows, slice) else self.columns.take(rows, 1)

    def select_columns(self, indices: list[int], columns: np.ndarray) -> "WithinTransform":
        """Return the transform of `columns`, which have the same effects as those at `indices`."""
        means, effects = (
            self.absorption.means[:, indices],
            [a[indices] for a in self.absorption.effects],
        )
        return replace(
            self,
            columns=columns,
            absorption=replace(self.absorption, means=means, effects=effects),
            raw_squares=self.raw_squares[:, indices],
            iterated_squares=self.iterated_squares[:, indices],
        )

    @property
    def absorbed(self) -> AbsorbedEffects:
        return self.get_absorbed_effects(range(len(self.columns)), len(self.columns) - 1)

    def get_absorbed_effects(
        self, column_indices: Sequence[int], term_count: int
    ) -> AbsorbedEffects:
        """Return reference sums of squares and ranks for a regression on `column_indices`.

        The first `term_count` indices are regressors. The index `p` selects a column of zeros.
        """
        raw, iterated = (
            np.pad(array, ((0, 0), (0, 1)))[:, column_indices]
            for array in (self.raw_squares, self.iterated_squares)
        )
        squares = compute_reference_squares(raw, iterated, term_count)
        ranks: Any = self.rank.astype(np.int32), self.unnested_rank.astype(np.int32)
        return AbsorbedEffects(squares, *ranks)


def compute_reference_squares(raw: Any, iterated: Any, term_count: int) -> Any:
    """Return `AbsorbedEffects.squares`, given the squares before and after iterative demeaning."""
    tolerance = get_tolerances(raw.dtype)
    ratios = (
        max(_ITERATIVE_REGRESSOR_TOLERANCE / tolerance.collinear, 1),
        max(_ITERATIVE_OUTCOME_TOLERANCE / tolerance.perfect_fit, 1),
    )
    is_term = np.arange(raw.shape[1])[None] < term_count
    return raw + iterated * np.where(is_term, *ratios).astype(raw.dtype) ** 2


def absorb_columns(
    projector: FixedEffectsProjector,
    columns: Float[np.ndarray, "p n"],
    kept: Any,
    clusters: Sequence[Int[np.ndarray, " n"]],
    find_starts: Callable[[np.ndarray], Sequence[np.ndarray]] | None = None,
) -> WithinTransform:
    """Demean the rows `kept` of `columns` in place, one column per thread.

    `find_starts` maps all the centered columns to approximate effects, `(levels, p)` per set.
    """
    group, weights, group_count = projector.row_group, projector.weights, projector.group_count
    total_weight = sum_by(projector.sets[0].group, projector.totals[0], group_count)

    def center_column(index: int) -> Any:  # so that the effects carry no large offset
        column = columns[index, kept]
        sums = sum_by(group, column if weights is None else column * weights, group_count)
        column -= (sums / total_weight)[group]
        return sums / total_weight, column

    centered = list(map(center_column, range(len(columns)))) if find_starts else []
    starts = find_starts(np.stack([column for _, column in centered])) if find_starts else None

    def demean_column(index: int) -> Any:
        mean, column = centered[index] if centered else center_column(index)
        projection = projector.demean(column, starts and [effects[:, index] for effects in starts])
        if not isinstance(kept, slice):
            columns[index, kept] = column
        return mean, projection

    jobs: list[Callable[[], Any]] = [partial(demean_column, j) for j in range(len(columns))]
    jobs.append(partial(compute_ranks, projector, [keys[kept] for keys in clusters]))
    *results, ranks = map_in_threads(lambda job: job(), jobs)
    means = np.stack([mean for mean, _ in results], axis=1)
    effects, centered_squares, residual_squares, converged = zip(
        *(projection for _, projection in results), strict=True
    )
    rank, unnested_rank, is_rank_exact, is_nested = ranks
    leverage = None
    if not projector.structure.others:
        leverage = np.zeros(columns.shape[1])
        leverage[kept] = compute_leverage(projector)
    return WithinTransform(
        columns=columns,
        absorption=Absorption(
            means,
            [np.stack(set_effects) for set_effects in zip(*effects, strict=True)],
            is_rank_exact,
        ),
        raw_squares=np.stack(centered_squares, axis=1)
        + np.nan_to_num(means) ** 2 * total_weight[:, None],
        iterated_squares=np.stack(residual_squares, axis=1) * (len(projector.sets) > 1),
        converged=np.all(converged, axis=0),
        rank=rank,
        unnested_rank=unnested_rank,
        is_nested=is_nested,
        tss=centered_squares[-1],
        leverage=leverage,
    )


def compute_ranks(
    projector: FixedEffectsProjector, clusters: list[np.ndarray], is_nested: Any = None
) -> tuple[np.ndarray, np.ndarray, bool, bool]:
    """Return the rank, the rank not nested in `clusters`, whether both are exact, and `is_nested`.

    As in fixest, a set nested in the clusters is not counted, but its slopes and an intercept are.
    A caller without the rows passes the `(clusterings, sets, groups)` mask `is_nested`.
    """
    structure, set_indices = projector.structure, np.arange(len(projector.sets))
    rank, is_rank_exact = compute_rank(projector, set_indices.tolist())
    if is_nested is None:
        is_nested = [
            [structure.is_nested(i, keys) for i in structure.families] for keys in clusters
        ]
    is_nested = np.array(is_nested, bool).reshape(-1, len(set_indices), structure.group_count)
    is_unnested = ~is_nested.any(0).T
    unnested_rank = rank.copy()
    for pattern in np.unique(is_unnested[~is_unnested.all(1)], axis=0):
        pattern_rank = (
            compute_rank(projector, set_indices[pattern].tolist())[0]
            if pattern.any()
            else np.minimum(rank, 1)
        )
        slope_count = sum(
            sum_by(structure.sets[i].group, projector.totals[i] > 0, len(rank)).astype(np.int64)
            for i in set_indices[~pattern]
            if structure.sets[i].values is not None
        )
        has_pattern, counted_rank = (is_unnested == pattern).all(1), pattern_rank + slope_count
        unnested_rank[has_pattern] = np.minimum(counted_rank, rank)[has_pattern]
    return rank, unnested_rank, is_rank_exact, bool(len(is_nested) and is_nested.all())
