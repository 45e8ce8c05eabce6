"""The variance that estimated fixed effects add to a function of a regression.

Such a target has two parts. One is linear in the coefficients, and one is a combination of the
effects at fixed coefficients. Their influence values are orthogonal, so classical variances add,
and a sandwich also has their covariance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxreg.kernels.covariance.sandwich import (
    ScoreSum,
    compute_covariance,
    list_cluster_combinations,
)
from jaxreg.kernels.covariance.scores import Scores, Units
from jaxreg.kernels.fixed_effects.leverage import count_other_levels, whiten_complement
from jaxreg.kernels.fixed_effects.projector import FixedEffectsProjector
from jaxreg.kernels.grouping import multiply_by_group, rank_within_groups, sum_by
from jaxreg.runtime.threads import map_in_threads

MAX_SOLVED_VALUES = 5 * 10**8  # rows times targets per group
_MAX_BASIS_VALUES = 10**8
_MAX_BASIS_PRODUCTS = 2 * 10**11
_FEW_TARGETS = 8


class Targets(NamedTuple):
    """Each target's gradient by the whitened coefficients, and by the effects of each set."""

    directions: Float[np.ndarray, "t k"]
    level_weights: Sequence[scipy.sparse.csr_array]  # (t, levels)
    groups: Int[np.ndarray, " t"]


@dataclass(frozen=True, eq=False)
class AbsorbedRegression:
    """The fitted rows of a regression with fixed effects."""

    projector: FixedEffectsProjector
    regressors: Float[np.ndarray, "k n"]  # demeaned and whitened
    scores: Float[np.ndarray, " n"]  # weights times residuals, with any leverage correction
    units: Units
    dispersion: Float[np.ndarray, " g"]
    residual_df: Int[np.ndarray, " g"]
    nested_rank: Int[np.ndarray, " g"]

    def compute_added_variance(self, targets: Targets) -> Float[np.ndarray, " t"] | None:
        """Return each target's variance less that of its first part; None if that is too costly."""
        structure, n = self.projector.structure, len(self.scores)
        ranks = rank_within_groups(targets.groups)
        solve_count, size = int(ranks.max()) + 1, count_other_levels(structure)
        width, count = size + len(self.regressors), len(ranks) + n
        has_basis = (
            all(levels.values is None for levels in structure.sets)
            and not self.units.dependence.spec.is_hac
            and max(count, structure.group_count * width) * width <= _MAX_BASIS_VALUES
            and (count + 10 * structure.group_count * size) * width**2 <= _MAX_BASIS_PRODUCTS
        )
        if has_basis and solve_count > max(_FEW_TARGETS, width // 4):
            return self._use_basis(targets)
        return (
            self._solve_adjoints(targets, ranks) if solve_count * n <= MAX_SOLVED_VALUES else None
        )

    def _solve_adjoints(self, targets: Targets, ranks: np.ndarray) -> Float[np.ndarray, " t"]:
        """Get each target's influence values from one solve, which all groups share."""
        projector, units, variance = self.projector, self.units, np.empty(len(ranks))

        def solve(rank: int) -> None:
            selected = np.flatnonzero(ranks == rank)
            groups = targets.groups[selected]
            sums = [matrix[selected].sum(0)[:, None] for matrix in targets.level_weights]
            effects = [effect[:, 0] for effect in projector.solve_effects(sums)]
            influence: Any = sum(map(projector.expand_levels, range(len(effects)), effects))
            if units.dependence.spec.is_classical:
                weights = 1 if projector.weights is None else projector.weights
                squares = sum_by(units.group, weights * influence**2, units.group_count)
                variance[selected] = (self.dispersion * squares)[groups]
                return
            directions = np.zeros((units.group_count, len(self.regressors)))
            directions[groups] = targets.directions[selected]
            linear = np.einsum("kn,nk->n", self.regressors, directions[units.group])
            matrix, _ = units.estimate_covariance(
                np.stack([influence, linear]) * self.scores,
                self.residual_df,
                nested_rank=self.nested_rank,
            )
            variance[selected] = matrix[groups, 0, 0] + 2 * matrix[groups, 0, 1]

        list(map_in_threads(solve, range(ranks.max() + 1)))
        return variance

    def _use_basis(self, targets: Targets) -> Float[np.ndarray, " t"]:
        """Treat all sets but the largest as whitened regressors, so that targets need no solve."""
        projector, structure, units = self.projector, self.projector.structure, self.units
        (first,), k, groups = structure.eliminated, len(self.regressors), targets.groups
        codes, basis, vectors = projector.sets[first].codes, self.regressors, targets.directions
        if projector.system is not None:
            root, means = whiten_complement(projector.system)
            level_vectors = dict(
                zip(structure.others, np.split(root, structure.offsets[1:-1]), strict=True)
            )
            level_vectors[first] = -(means @ root)
            row_part: Any = sum(a[projector.sets[i].codes] for i, a in level_vectors.items())
            target_part: Any = sum(targets.level_weights[i] @ a for i, a in level_vectors.items())
            basis, vectors = np.vstack([basis, row_part.T]), np.hstack([vectors, target_part])
        level_means = (targets.level_weights[first] * projector.inverse_totals[first]).tocsr()
        if units.dependence.spec.is_classical:
            squares = (level_means * targets.level_weights[first]).sum(1)
            return self.dispersion[groups] * (squares + np.vecdot(vectors[:, k:], vectors[:, k:]))

        rows, meats = Scores(basis * self.scores, units.group, units.group_count), []
        for keys in list_cluster_combinations(units.dependence.clusters) or [()]:
            cells = rows.find_cells(keys) if keys else None
            sums = rows if cells is None else rows.sum_within(cells)
            unit_ids = np.arange(len(codes)) if cells is None else cells.codes
            level_scores = scipy.sparse.csr_array((self.scores, (codes, unit_ids)))
            meat = sums.sum_outer_products() if len(basis) else np.zeros((1, 0, 0))
            meat[:, :k, :k] = 0
            products = multiply_by_group(vectors, meat, groups)
            products += 2 * (level_means @ (level_scores @ sums.values.T))
            if np.diff(level_means.indptr).max() <= 1:
                squares = level_means.power(2) @ level_scores.power(2).sum(1)
            else:
                squares = (level_means @ level_scores).power(2).sum(1)
            meats.append(
                ScoreSum(np.vecdot(products, vectors) + squares, sums.count_units()[groups])
            )
        counts = (a[groups] for a in (rows.count_units(), self.residual_df, self.nested_rank))
        return compute_covariance(units.dependence.spec.kind, None, meats, *counts)[0]

    def compute_level_concentration(self, i: int) -> Float[np.ndarray, " levels"]:
        """Return the sum of the units' squared shares of the weight in each level of set `i`."""
        levels, totals, weights = (
            self.projector.sets[i],
            self.projector.totals[i],
            self.projector.weights,
        )
        weights, squares = np.ones(len(levels.codes)) if weights is None else weights, []
        for cells in self.units.partitions:
            if cells is None:
                squares.append(np.bincount(levels.codes, weights**2))
            else:
                table = scipy.sparse.csr_array((weights, (levels.codes, cells.codes)))
                squares.append(table.power(2).sum(1))
        return np.max(squares, axis=0) / totals**2
