"""IRLS on host rows in groups of any size, with warm-started fixed effects."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.kernels.fixed_effects.projector import FixedEffectsProjector
from jaxreg.kernels.fixed_effects.structure import EffectLevels, FixedEffectsStructure
from jaxreg.kernels.fixed_effects.within import compute_reference_squares
from jaxreg.kernels.glm.families import Family, Logit
from jaxreg.kernels.glm.irls import MAX_STEPS, GlmRows, IrlsState, initialize_state, iterate
from jaxreg.kernels.grouping import factorize, group_rows, make_group_sum
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.kernels.least_squares import rowwise
from jaxreg.kernels.least_squares.host import fit_groups
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.tiles import AbsorbedEffects
from jaxreg.runtime.threads import map_in_threads, raise_if_cancelled

_START_SHARE = 0.1  # of the outcome in the starting mean, which keeps the first step finite
_SAMPLED_ROWS = 4096
_REDUCTION_RANGE = 1e-4, 3e-2
_STEPS_PER_ROUND = 7  # after each round, only the unfinished groups go on


@dataclass(frozen=True, eq=False)
class GlmProblem:
    """The fitted rows of a sample. `offset` and `weights` have a value per row."""

    X: Float[np.ndarray, "k n"]
    y: Float[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"]
    offset: Float[np.ndarray, " n"]
    groups: Int[np.ndarray, " n"]
    effects: Sequence[EffectLevels]

    def select_rows(self, index: Int[np.ndarray, " m"]) -> "GlmProblem":
        """Return the problem of some rows, with their groups and levels numbered from zero."""
        groups, effects = factorize(self.groups[index]).codes, []
        for codes, _, values, parent in self.effects:
            levels = factorize(codes[index])
            slopes = None if values is None else values[index]
            effects.append(
                EffectLevels(levels.codes, groups[levels.representative_rows], slopes, parent)
            )
        columns = (array[index] for array in (self.y, self.weights, self.offset))
        return GlmProblem(self.X.take(index, 1), *columns, groups, effects)  # type: ignore[call-arg, arg-type]

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    def get_rows(self) -> GlmRows:
        groups, count = self.groups, self.group_count
        sum_groups = make_group_sum(groups, count)

        def total(values: np.ndarray) -> np.ndarray:
            sums = sum_groups(values)
            return sums if count == 1 else sums.take(groups)

        return GlmRows(self.y, self.weights, self.offset, total)


class _Regression:
    """Weighted regressions of changing outcomes, each starting from the last one's demeaning.

    If `is_inexact`, several sets of effects are solved to a tolerance like the last step's size.
    """

    def __init__(self, problem: GlmProblem, *, is_inexact: bool) -> None:
        self.is_inexact = is_inexact and len(problem.effects) > 1
        self.problem, self.row_count, self.whole = problem, len(problem.y), problem
        self.kept: Any = slice(None)
        self.last_step, self.sampled = np.inf, np.full(1, np.inf)
        self._prepare()

    def _prepare(self) -> None:
        problem, count = self.problem, self.problem.group_count
        # With no term, a column of zeros gives the kernels their one regressor.
        self.columns = np.zeros((max(len(problem.X), 1) + 1, len(problem.y)))
        self.columns[: len(problem.X)], self.outcome = problem.X, np.zeros(len(problem.y))
        self.grouping = group_rows(len(problem.y), problem.groups, count, None)
        self.structure = FixedEffectsStructure(problem.effects, count) if problem.effects else None
        self.absorbed: AbsorbedEffects | None = None

    def __call__(self, outcome: np.ndarray, weights: np.ndarray) -> np.ndarray:
        raise_if_cancelled()
        fitted = np.full(len(outcome), np.nan)
        if (row_count := int(np.count_nonzero(weights))) != self.row_count:
            if not row_count:
                return fitted
            self.kept, self.row_count = np.flatnonzero(weights), row_count
            self.problem = self.whole.select_rows(self.kept)
            self._prepare()
        outcome, weights, columns = outcome[self.kept], weights[self.kept], self.columns
        if self.structure is None:
            columns[-1] = outcome
        else:
            columns[-1] += outcome - self.outcome
            self.outcome = outcome
            self._demean(weights)

        def write_rows(rows: RowIndex, out: np.ndarray) -> None:
            out[:] = columns[:, rows] if isinstance(rows, slice) else columns.take(rows, 1)

        residuals = np.full((1, len(outcome)), np.nan)
        source = RowSource(
            write_rows, len(columns) - 1, 1, weights, absorbed=self.absorbed, output=residuals
        )
        fit_groups(
            source, self.grouping, SolveOptions(None, row_function=rowwise.compute_residuals)
        )
        fitted[self.kept] = outcome - residuals[0]
        if self.is_inexact:
            # The next outcome then differs from its residual by a step, not by the whole index.
            np.copyto(columns[-1], residuals[0], where=np.isfinite(residuals[0]))
            sampled = fitted[:: len(fitted) // _SAMPLED_ROWS + 1]
            self.last_step, self.sampled = (
                np.nanmax(abs(sampled - self.sampled), initial=0),
                sampled,
            )
        return fitted

    def _demean(self, weights: np.ndarray) -> None:
        assert self.structure is not None
        projector, columns = FixedEffectsProjector(self.structure, weights), self.columns
        is_first = self.absorbed is None
        initial = projector.sum_squares(columns) if is_first else None
        if self.is_inexact:
            reduction = np.clip(self.last_step, *_REDUCTION_RANGE)
            # The regressors' error multiplies the step, so it soon stops mattering.
            is_late = not is_first and self.last_step < _REDUCTION_RANGE[1]
            demean: Any = partial(projector.demean_inexactly, reduction=reduction)
            list(map_in_threads(demean, columns[-1:] if is_late else columns))
        else:
            list(map_in_threads(projector.demean, columns))
        if is_first:
            residual = projector.sum_squares(columns)
            squares = compute_reference_squares(initial, residual, len(columns) - 1)
            squares[:, -1] = 0
            ranks: Any = np.zeros(len(squares), np.int32)
            self.absorbed = AbsorbedEffects(squares, ranks, ranks)


def _find_boundary_levels(family: Family, problem: GlmProblem) -> Bool[np.ndarray, " n"]:
    """Return the rows of the fixed effects whose outcomes all lie at one end of the range."""
    is_removed, count = np.zeros(len(problem.y), bool), -1
    while count < (count := int(np.count_nonzero(is_removed))):
        for boundary in family.list_boundaries():
            for levels in problem.effects:
                is_inside = (problem.y != boundary) & ~is_removed
                is_removed |= (np.bincount(levels.codes, is_inside, levels.size) == 0).take(
                    levels.codes
                )
    return is_removed


def _match_level_totals(problem: GlmProblem) -> Float[np.ndarray, " n"]:
    """Return a start for a log link: one sweep of iterative proportional fitting."""
    outcomes, offset = problem.weights * problem.y, problem.offset - problem.offset.max()
    mean = np.exp(np.maximum(offset, -100))
    for codes, _, values, _ in problem.effects:
        if values is None:
            totals = np.bincount(codes, outcomes)
            ratios = totals / np.bincount(codes, problem.weights * mean)
            mean *= np.where(totals > 0, ratios, 1).take(codes)
    return np.log(mean + _START_SHARE * (problem.y - mean))


def solve_glm(
    family: Family, problem: GlmProblem, start: Float[np.ndarray, " n"] | None, *, is_inexact: bool
) -> IrlsState:
    """Maximize each group's likelihood. From the index `start`, no row is removed.

    With `is_inexact`, the caller must check the result by an exact step.
    """
    state = initialize_state(family, problem.get_rows())
    if start is None:
        state = state._replace(is_removed=_find_boundary_levels(family, problem))
        if problem.effects and not isinstance(family, Logit):
            state = state._replace(index=_match_level_totals(problem))
    else:
        state = state._replace(index=start.copy(), has_started=np.True_)
    for _ in range(MAX_STEPS // _STEPS_PER_ROUND):
        if not len(pending := np.flatnonzero(~state.is_done & ~state.is_removed)):
            break
        if problem.effects[1:]:  # each new projector would sort its weights by the largest set
            largest = max(problem.effects, key=lambda levels: levels.size)
            order = group_rows(len(pending), largest.codes[pending], largest.size, None).order
            pending = pending if order is None else pending[order]
        is_whole = len(pending) == len(problem.y) and not problem.effects[1:]
        part = problem if is_whole else problem.select_rows(pending)
        part_state = IrlsState(*(array[pending] for array in state[:3]), state.has_started)  # type: ignore[call-arg]
        # A single group keeps its warm start.
        step_count = _STEPS_PER_ROUND if problem.group_count > 1 else MAX_STEPS
        result = iterate(
            family,
            part.get_rows(),
            _Regression(part, is_inexact=is_inexact),
            part_state,
            step_count,
            can_remove=start is None,
        )
        for array, values in zip(state[:3], result[:3], strict=True):
            array[pending] = values
        state = state._replace(has_started=np.True_)
        if step_count == MAX_STEPS:
            break
    return state
