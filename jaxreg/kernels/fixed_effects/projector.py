"""Project fixed effects out of columns, without forming their dummy matrices.

The set of effects with the most levels is eliminated exactly, and `schur.py` solves for the others.
A slope is first made orthogonal, within each level, to its level's dummy and earlier slopes. So the
largest set's slopes are eliminated with it, and a slope on a timestamp is well conditioned.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float

from jaxreg.kernels.fixed_effects.schur import SchurSystem
from jaxreg.kernels.fixed_effects.structure import FixedEffectsStructure
from jaxreg.kernels.grouping import make_indicator
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.tuning import CACHE_BATCH_ROW_COUNT

# Both tolerances are cosines between a column and the span of the dummies, so are scale-free.
CG_TOLERANCE = 1e-12
ORTHOGONALITY_TOLERANCE = 1e-10
MAX_REFINEMENT_ROUNDS = 5


class DemeanResult(NamedTuple):
    """The effects that `FixedEffectsProjector.demean` removed, and per-group diagnostics."""

    effects: list[Float[np.ndarray, " levels"]]
    initial_squares: Float[np.ndarray, " g"]  # weighted sums of squares
    residual_squares: Float[np.ndarray, " g"]
    converged: Bool[np.ndarray, " g"]


class FixedEffectsProjector:
    """The weighted projection onto the orthogonal complement of the fixed-effect dummies.

    For other `weights`, construct another projector from the same `structure`.
    """

    def __init__(
        self, structure: FixedEffectsStructure, weights: Float[np.ndarray, " n"] | None
    ) -> None:
        self.structure, self.weights = structure, weights
        self.sets, self.group_count = structure.sets, structure.group_count
        self.row_group = structure.row_group
        self.values: list[Any] = []  # per set: None for dummies, or the orthogonalized slope
        self.totals: list[np.ndarray] = []  # the weighted squares of each level's column
        self.inverse_totals: list[np.ndarray] = []  # zero where a slope does not vary
        self._eliminations: list[tuple[int, int, np.ndarray]] = []
        for index in range(len(self.sets)):
            self._add_set(index)
        self.system = self._make_system() if structure.others else None

    def _add_set(self, index: int) -> None:
        codes, _, values, parent = levels = self.sets[index]
        if values is None:
            totals = np.bincount(codes, self.weights, levels.size).astype(np.float64)
        else:
            values = np.array(values, np.float64)
            raw_squares = np.bincount(codes, self._weigh(values) * values, levels.size)
            relatives = [i for i in range(index) if self.structure.families[i] == parent]
            for i in relatives * 2:  # Gram-Schmidt twice is orthogonal to rounding error
                coefficients = self.sum_levels(i, self._weigh(values)) * self.inverse_totals[i]
                values -= self.expand_levels(i, coefficients)
                self._eliminations.append((i, index, coefficients))
            totals = np.bincount(codes, self._weigh(values) * values, levels.size)
            totals *= totals > get_tolerances(np.float64).collinear ** 2 * raw_squares
            values *= (totals > 0).take(codes)
        self.values.append(values)
        self.totals.append(totals)
        self.inverse_totals.append(1 / np.where(totals > 0, totals, np.inf))

    def orthogonalize_slopes(self, codes: Sequence[Any], slopes: Mapping[int, Any]) -> list[Any]:
        """Return each set's value in new rows: one, or the slope as `values` transforms it."""
        values = [slopes.get(i, 1.0) for i in range(len(self.sets))]
        for i, j, coefficients in self._eliminations:
            values[j] = values[j] - coefficients.take(codes[i]) * values[i]
        return values

    def _weigh(self, column: np.ndarray) -> np.ndarray:
        return column if self.weights is None else column * self.weights

    def sum_levels(self, i: int, column: np.ndarray) -> Float[np.ndarray, " levels"]:
        """Return the products of `column` with the columns of set `i`."""
        values, levels = self.values[i], self.sets[i]
        return np.bincount(levels.codes, column if values is None else column * values, levels.size)

    def expand_levels(self, i: int, effects: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        column = effects.take(self.sets[i].codes[rows], mode="clip")
        return column if self.values[i] is None else column * self.values[i][rows]

    def _subtract_levels(self, column: np.ndarray, i: int, effects: np.ndarray) -> None:
        """Subtract `expand_levels` in place, in slices that stay in cache."""
        for start in range(0, len(column), CACHE_BATCH_ROW_COUNT):
            rows = slice(start, start + CACHE_BATCH_ROW_COUNT)
            column[rows] -= self.expand_levels(i, effects, rows)

    def _multiply_sets(self, i: int, j: int) -> Float[np.ndarray, " n"] | None:
        """Return each row's weight times its values in two sets, or None if all are one."""
        product = self.weights
        for values in (self.values[i], self.values[j]):
            product = values if product is None else product if values is None else product * values
        return product

    def _cross_tabulate(self, i: int, j: int) -> scipy.sparse.csr_array:
        a, b, products = self.sets[i], self.sets[j], self._multiply_sets(i, j)
        if a.size * b.size <= len(a.codes):
            table = np.bincount(a.codes * b.size + b.codes, products, a.size * b.size)
            return scipy.sparse.csr_array(table.reshape(a.size, b.size), dtype=np.float64)
        products = np.ones(len(a.codes)) if products is None else products
        return scipy.sparse.csr_array((products, (a.codes, b.codes)), (a.size, b.size))

    def _make_system(self) -> SchurSystem:
        structure, others = self.structure, self.structure.others
        (order, indices, pointers), blocks = structure.cross_pattern, []
        for i in structure.eliminated:
            entries = np.ones((len(self.sets[i].codes), len(others)))
            for column, j in zip(entries.T, others, strict=True):
                if (products := self._multiply_sets(i, j)) is not None:
                    column[:] = products[order]
            # Duplicate entries are not merged; sparse products sum them.
            shape = self.sets[i].size, structure.offsets[-1]
            blocks.append(scipy.sparse.csr_array((entries.ravel(), indices, pointers), shape))
        gram: list[list[Any]] = [[None] * len(others) for _ in others]
        for row, i in enumerate(others):
            gram[row][row] = scipy.sparse.diags_array(self.totals[i])
            for index, j in enumerate(others[:row]):
                if structure.families[i] != structure.families[j]:
                    gram[row][index] = self._cross_tabulate(i, j)
                    gram[index][row] = gram[row][index].T
        return SchurSystem(
            scipy.sparse.block_array(gram, format="csr"),
            scipy.sparse.vstack(blocks, "csr") if blocks[1:] else blocks[0],
            np.concatenate([self.inverse_totals[i] for i in structure.eliminated]),
            np.concatenate([self.sets[i].group for i in others]),
            self.group_count,
        )

    def demean(
        self, column: Float[np.ndarray, " n"], warm_start: Sequence[np.ndarray] | None = None
    ) -> DemeanResult:
        """Replace `column` by its residual, in place, starting from the effects in `warm_start`.

        This is iterative refinement: each round checks the residual's orthogonality on the rows,
        and solves again if rounding error remains, as when the effects are much larger than the
        residual.
        """
        effects = [np.zeros(levels.size) for levels in self.sets]
        initial_squares: Any = None
        if warm_start is not None:
            initial_squares = self._sum_squares(column, self._weigh(column))
            effects = [np.array(effect, np.float64) for effect in warm_start]
            for i, j, coefficients in self._eliminations:
                effects[i] += coefficients * effects[j]
            for i, effect in enumerate(effects):
                self._subtract_levels(column, i, effect)
        for round_index in range(MAX_REFINEMENT_ROUNDS + 1):
            weighted = self._weigh(column)
            squares = self._sum_squares(column, weighted)
            initial_squares = squares if initial_squares is None else initial_squares
            level_sums = [self.sum_levels(i, weighted)[:, None] for i in range(len(self.sets))]
            explained = self.sum_explained_squares(level_sums)[:, 0]
            # If the effects explain the whole column, the residual is rounding error: skip the
            # cosine.
            converged = (explained <= ORTHOGONALITY_TOLERANCE**2 * squares) | (
                squares <= 1e-36 * initial_squares
            )
            active = ~converged & np.isfinite(squares)
            if round_index == MAX_REFINEMENT_ROUNDS or not active.any():
                break
            tolerance = np.where(active, CG_TOLERANCE**2 * squares, np.inf)
            for i, step in enumerate(self.solve_effects(level_sums, tolerance[:, None])):
                step[~active[self.sets[i].group]] = 0
                effects[i] += step[:, 0]
                self._subtract_levels(column, i, step[:, 0])
        self._restore_slopes(effects)
        return DemeanResult(effects, initial_squares, squares, converged | ~np.isfinite(squares))

    def demean_inexactly(self, column: Float[np.ndarray, " n"], reduction: float) -> None:
        """Subtract effects from `column` until the part that they explain falls by `reduction`."""
        weighted = self._weigh(column)
        level_sums = [self.sum_levels(i, weighted)[:, None] for i in range(len(self.sets))]
        tolerance = reduction**2 * self.sum_explained_squares(level_sums)
        tolerance += CG_TOLERANCE**2 * self._sum_squares(column, weighted)[:, None]
        for i, step in enumerate(self.solve_effects(level_sums, tolerance)):
            self._subtract_levels(column, i, step[:, 0])

    def _restore_slopes(self, effects: list[np.ndarray]) -> None:
        """Convert `effects`, in place, from the orthogonalized slopes to the slopes as given."""
        for i, j, coefficients in reversed(self._eliminations):
            effects[i] -= coefficients * effects[j]

    def draw_null_effects(self) -> list[Float[np.ndarray, " levels"]]:
        """Return a null vector: random effects minus those recovered from their row sums."""
        rng, column, drawn = np.random.default_rng(0), np.zeros(len(self.sets[0].codes)), []
        for i, levels in enumerate(self.sets):
            size = 1 if levels.values is None else np.ptp(levels.values) or 1
            drawn.append(rng.normal(size=levels.size) / size)
            column += self.expand_levels(i, drawn[-1])
        self._restore_slopes(drawn)
        return [a - b for a, b in zip(drawn, self.demean(column).effects, strict=True)]

    def sum_squares(self, columns: Float[np.ndarray, "p n"]) -> Float[np.ndarray, "g p"]:
        return np.stack([self._sum_squares(a, self._weigh(a)) for a in columns], axis=1)

    def _sum_squares(self, column: np.ndarray, weighted: np.ndarray) -> Float[np.ndarray, " g"]:
        if self.group_count == 1:
            return np.einsum("i,i", column, weighted)[None]
        return np.bincount(self.row_group, column * weighted, self.group_count)

    def sum_explained_squares(
        self, level_sums: list[Float[np.ndarray, "levels m"]]
    ) -> Float[np.ndarray, "g m"]:
        """Return the sum over the sets of the squares that each would explain alone."""
        total = np.zeros((self.group_count, level_sums[0].shape[1]))
        for levels, sums, inverse in zip(self.sets, level_sums, self.inverse_totals, strict=True):
            squares = sums * (sums * inverse[:, None])
            is_single = self.group_count == 1
            total += (
                squares.sum(0) if is_single else make_indicator(levels.group, len(total)) @ squares
            )
        return total

    def solve_effects(
        self,
        level_sums: list[Float[np.ndarray, "levels m"]],
        squared_tolerance: Float[np.ndarray, "g m"] | None = None,
    ) -> list[Float[np.ndarray, "levels m"]]:
        """Solve the normal equations for the effects of `m` columns, from their `sum_levels`.

        An infinite `squared_tolerance` skips a group. The default is relative to `level_sums`.
        """
        structure, system = self.structure, self.system
        means = [level_sums[i] * self.inverse_totals[i][:, None] for i in structure.eliminated]
        if system is None:
            return means
        if squared_tolerance is None:
            squared_tolerance = ORTHOGONALITY_TOLERANCE**2 * self.sum_explained_squares(level_sums)
        stacked = np.concatenate(means)
        rhs = np.concatenate([level_sums[i] for i in structure.others]) - system.cross.T @ stacked
        is_solved = np.isfinite(squared_tolerance)[system.level_group]
        solution = system.solve(np.where(is_solved, rhs, 0), squared_tolerance)
        stacked -= system.cross @ solution * system.inverse_totals
        steps = *np.split(stacked, len(means)), *np.split(solution, structure.offsets[1:-1])
        return [steps[i] for i in np.argsort([*structure.eliminated, *structure.others])]
