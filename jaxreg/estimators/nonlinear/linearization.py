"""The Gauss-Newton regression of a nonlinear fit: its residuals on its Jacobian."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample, with_columns
from jaxreg.kernels.grouping import group_rows
from jaxreg.kernels.nonlinear.convergence import OptimizeResult
from jaxreg.kernels.nonlinear.loss import compute_working_factors
from jaxreg.kernels.nonlinear.optimality import get_column_rounding_scales
from jaxreg.kernels.segments import Segments
from jaxreg.results.nonlinear_predictor import CurveRows, compute_free_jacobian


class SortedRows(NamedTuple):
    """A sample's fitted rows in group order, as tiles of one row for the portable kernels."""

    indices: Int[np.ndarray, " kept"]
    segments: Segments

    @staticmethod
    def from_sample(sample: Sample) -> "SortedRows":
        n, count = len(sample.keep), sample.group_count
        order, _, sizes = group_rows(n, sample.rows.group, count, sample.keep)
        ids = np.arange(count).repeat(sizes)
        return SortedRows(np.arange(n) if order is None else order, Segments(ids, count))

    def make_tiles(self, column: np.ndarray | None) -> Any:
        return None if column is None else column[self.indices, None]


def compute_working_columns(
    rows: CurveRows, optimum: OptimizeResult, y: np.ndarray, *, is_classical: bool
) -> tuple[list[np.ndarray], Float[np.ndarray, " n"]]:
    """Return the Jacobian and residuals, scaled for the loss, and the plain residuals."""
    columns = compute_free_jacobian(rows, optimum.theta, optimum.active_bounds, y)
    if rows.model.loss == "squared":
        return columns, columns[-1]
    sorted_rows, factors = SortedRows.from_sample(rows.sample), np.zeros((2, len(y)))
    tile_factors = compute_working_factors(
        rows.model.loss,
        sorted_rows.make_tiles(y),
        sorted_rows.make_tiles(columns[-1]),
        sorted_rows.make_tiles(rows.sample.weights),
        precision=optimum.loss_precision,
        segments=sorted_rows.segments,
        parameter_count=rows.model.k,
        is_classical=is_classical,
    )
    factors[:, sorted_rows.indices] = np.array(tile_factors)[..., 0]
    return [*(column * factors[0] for column in columns[:-1]), columns[-1] * factors[1]], columns[
        -1
    ]


def make_gauss_newton_problem(
    rows: CurveRows, columns: list[np.ndarray], optimum: OptimizeResult
) -> LinearProblem:
    """Return the regression of the last of `columns` on the others."""
    problem = LinearProblem.from_sample(with_columns(rows.sample, rows.curve.names, columns))
    absorbed: Any = get_column_rounding_scales(optimum)
    if (effects := problem.source.absorbed) is not None:
        squares = np.fmax(effects.squares, absorbed.squares)
        absorbed = absorbed._replace(
            squares=squares, rank=effects.rank, unnested_rank=effects.unnested_rank
        )
    return replace(problem, source=replace(problem.source, absorbed=absorbed))
