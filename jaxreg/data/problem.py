"""Adapt a sample to the least-squares kernels: grouped rows with fixed effects projected out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.sample import Sample, SampleMetadata
from jaxreg.data.within import absorb_effects, make_projector
from jaxreg.kernels.covariance.spec import LEVERAGE_POWER
from jaxreg.kernels.fixed_effects.leverage import compute_leverage
from jaxreg.kernels.fixed_effects.within import WithinTransform
from jaxreg.kernels.grouping import Grouping, group_rows
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.kernels.least_squares import rowwise
from jaxreg.kernels.least_squares.host import fit_groups
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.status import Status
from jaxreg.kernels.tiles import AbsorbedEffects

MAX_COVARIANCE_VALUES = 10**9


@dataclass(frozen=True, eq=False)
class LinearProblem:
    """One least-squares problem per group, whose rows are streamed from `source`."""

    sample: Sample
    source: RowSource
    grouping: Grouping
    within: WithinTransform | None

    @staticmethod
    def from_sample(sample: Sample) -> "LinearProblem":
        check_size(sample)
        grouping = group_rows(len(sample.keep), sample.rows.group, sample.group_count, sample.keep)
        return LinearProblem.from_parts(
            sample, grouping, absorb_effects(sample) if sample.effects else None
        )

    @staticmethod
    def from_parts(
        sample: Sample, grouping: Grouping, within: WithinTransform | None
    ) -> "LinearProblem":
        source = LinearProblem.make_source(sample)
        if within:
            source = replace(
                source, write=within.write, absorbed=within.absorbed, leverage=within.leverage
            )
        return LinearProblem(sample, source, grouping, within)

    @staticmethod
    def make_source(sample: Sample) -> RowSource:
        clusters = list(sample.clusters.values())
        return RowSource(sample.write, len(sample.design.names), 1, sample.weights, clusters)

    def select_columns(
        self, regressors: Sequence[int | None], outcomes: Sequence[int]
    ) -> "LinearProblem":
        """Return the regression of `outcomes` on `regressors`, both indices into `[X, y]`.

        None selects a column of zeros, which drops a term but reuses the compiled kernels.
        """
        zero_column_index = self.source.term_count + self.source.outcome_count
        column_indices = [
            zero_column_index if column is None else column
            for column in (*(regressors or [None]), *outcomes)
        ]
        term_count = len(column_indices) - len(outcomes)
        absorbed = (
            self.within.get_absorbed_effects(column_indices, term_count) if self.within else None
        )
        return self.transform_source(
            partial(_select_source_columns, column_indices, term_count, absorbed)
        )

    def add_leverage(self) -> "LinearProblem":
        """Return the problem with each row's leverage on several sets of fixed effects."""
        sample = self.sample
        if not self.within or self.source.leverage is not None or len(sample.effects) == 1:
            return self
        leverage = np.zeros(len(sample.keep))
        leverage[sample.kept_rows] = compute_leverage(make_projector(sample))
        return replace(self, source=replace(self.source, leverage=leverage))

    def transform_source(self, transform: Callable[[RowSource], RowSource]) -> "LinearProblem":
        return replace(self, source=transform(self.source))

    def _fit_groups(self, options: SolveOptions, row_output: Any) -> Any:
        leverage = self.source.leverage if options.vcov in LEVERAGE_POWER else None
        source = replace(self.source, leverage=leverage, output=row_output)
        return fit_groups(source, self.grouping, options)

    def solve(self, options: SolveOptions, row_output: np.ndarray | None = None) -> Any:
        """Return the `Solution` of every group, with NaN where demeaning did not converge."""
        if not self.source.term_count:
            return self._solve_without_terms(options)
        solution = self._fit_groups(options, row_output)
        if self.within and (failed := ~self.within.converged).any():
            level = solution.description.reference_value if solution.description else None
            for array in (solution.coef, solution.se, solution.vcov, solution.rss, level):
                if array is not None:
                    array[failed] = np.nan
            solution.status[failed] = Status.NOT_CONVERGED
        return solution

    def _solve_without_terms(self, options: SolveOptions) -> Any:
        """Fit only the fixed effects, passing a zero column because the kernels require k >= 1."""
        solution = self.select_columns([], [0]).solve(options)
        status = np.where(solution.rss == 0, Status.PERFECT_FIT, Status.OK)
        status = np.where(
            solution.nobs > self.absorbed_rank[:, None], status, Status.NO_RESIDUAL_DF
        )
        description = solution.description
        return solution._replace(
            coef=solution.coef[..., :0],
            se=solution.se[..., :0],
            vcov=solution.vcov[..., :0, :0],
            status=np.where(solution.status == Status.RANK_DEFICIENT, status, solution.status),
            support=solution.support
            and solution.support._replace(concentration=solution.support.concentration[:, :0]),
            description=description._replace(
                solution=description.solution[..., :0],
                reference_row=description.reference_row[..., :0],
                null_space=description.null_space[:0, :0, :0],
            ),
        )

    def solve_per_row(
        self, function: Callable[..., Any], count: int, vcov: str | None = None
    ) -> tuple[Any, Float[np.ndarray, "count n"]]:
        """Return the solution and `count` outputs of `function` per row; NaN if not fitted."""
        values = np.full((count, len(self.sample.keep)), np.nan)
        solution = self.solve(
            SolveOptions(vcov, include_description=True, row_function=function), values
        )
        values[:, np.isnan(solution.rss).any(1)[self.sample.row_groups]] = np.nan
        return solution, values

    def whiten(self) -> tuple[Float[np.ndarray, "k+1 n"], Float[np.ndarray, "g k k"]]:
        """Return the whitened regressors with the residuals as the last row, and `root`.

        `root` maps coefficients on the whitened (orthonormal) regressors to the original ones.
        Rows that are not fitted are zero.
        """
        values = np.zeros((self.source.term_count + 1, len(self.sample.keep)))
        options = SolveOptions(
            None,
            include_description=True,
            row_function=rowwise.whiten_rows_with_residuals,
            include_root=True,
        )
        solution = self.solve(options, values)
        if (has_failed := np.isnan(solution.rss[:, 0])).any():
            values[:, has_failed[self.sample.row_groups]] = 0
        return values, np.nan_to_num(solution.root)

    def refit_reweighted(self, factors: Float[np.ndarray, " n"]) -> Float[np.ndarray, "g k"]:
        """Return the coefficients of `sample`, absorbed again, with its weights times `factors`."""
        problem = LinearProblem.from_sample(self.sample.reweight(factors))
        return problem.solve(SolveOptions(None, include_description=True)).coef[:, 0]

    @property
    def has_unnested_effects(self) -> bool:
        """Whether the level of some fixed effect spans several clusters."""
        return self.within is not None and not self.within.is_nested

    @property
    def absorbed_rank(self) -> Int[np.ndarray, " g"]:
        return self.within.rank if self.within else np.zeros(self.sample.group_count, np.int32)

    def spans_constant(self) -> Bool[np.ndarray, " g"]:
        """Whether each group's regressors fit a constant exactly, as dummies or shares do."""
        if self.within or self.sample.design.spans_intercept:
            return np.ones(self.sample.group_count, bool)
        solution = self.transform_source(_make_constant_outcome_source).solve(
            SolveOptions(None, include_description=True)
        )
        return np.asarray(solution.rss[:, 0] == 0)


def check_size(sample: SampleMetadata) -> None:
    """Raise if the groups' covariance matrices exceed `MAX_COVARIANCE_VALUES` in total."""
    k, group_count = len(sample.design.names), sample.group_count
    if group_count * k * k > MAX_COVARIANCE_VALUES:
        raise ValueError(
            f"{group_count:,} groups of {k:,} terms would need "
            f"{group_count * k * k * 8e-9:,.0f} GB for their covariance matrices. "
            "Fit fewer groups or terms"
            + ", or absorb fixed effects with `| id`" * sample.design.can_absorb
            + "."
        )


def _select_source_columns(
    column_indices: list[int], term_count: int, absorbed: AbsorbedEffects | None, source: RowSource
) -> RowSource:
    def write(rows: RowIndex, out: np.ndarray) -> None:
        columns = np.zeros((source.term_count + source.outcome_count + 1, out.shape[1]))
        source.write(rows, columns[:-1])
        out[:] = columns[column_indices]

    outcome_count = len(column_indices) - term_count
    return replace(
        source, write=write, term_count=term_count, outcome_count=outcome_count, absorbed=absorbed
    )


def _make_constant_outcome_source(source: RowSource) -> RowSource:
    def write(rows: RowIndex, out: np.ndarray) -> None:
        source.write(rows, out)
        out[-1] = 1

    return replace(source, write=write)
