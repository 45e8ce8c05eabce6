"""The binding of a curve to the solver kernels, and the predictor of a nonlinear fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.data.frames import Frame
from jaxreg.data.sample import (
    RowlessSample,
    RowValues,
    Sample,
    make_placeholder_columns,
    read_new_rows,
)
from jaxreg.data.variables import make_row_slices, take_rows
from jaxreg.formula.curve import Curve
from jaxreg.formula.design import Values
from jaxreg.kernels.grouping import Grouping, group_rows
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult
from jaxreg.kernels.nonlinear.descent import SolverConfig
from jaxreg.kernels.nonlinear.grouped import GroupedRows, compute_row_jacobians
from jaxreg.kernels.nonlinear.model import Inputs, Model
from jaxreg.kernels.nonlinear.parameters import ParameterLayout
from jaxreg.kernels.nonlinear.strategy import find_optimum, iterate_loss_scale
from jaxreg.kernels.nonlinear.symmetry import relabel_signs_and_order
from jaxreg.results.predictor import GroupOrder, LinearPredictor, Predictor
from jaxreg.runtime.buffers import allocate_aligned
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.threads import map_in_threads, run_in_worker
from jaxreg.tracing.program import trace_program


class CurveRows:
    """A traced curve with its input arrays. Parameter vectors follow the order of `curve.names`."""

    def __init__(
        self, curve: Curve, sample: Sample, rows: RowValues, loss: str = "squared"
    ) -> None:
        self.curve, self.sample, self.rows, n = curve, sample, rows, len(rows.valid)

        def compute_inputs(row_index: slice) -> list[np.ndarray]:
            return curve.compute_inputs(sample.design, take_rows(rows.values, row_index)) or [
                np.zeros(1)
            ]

        def write_chunk(row_index: slice) -> None:
            for output, part in zip(arrays, compute_inputs(row_index), strict=True):
                output[row_index] = part

        arrays = tuple(
            allocate_aligned((n, *a.shape[1:]), np.float64) for a in compute_inputs(slice(1))
        )
        list(map_in_threads(write_chunk, make_row_slices(n)))

        # Optimizers receive a dict of parameters, which JAX flattens in sorted key order.
        sorted_order = np.argsort(curve.names)

        def compute_mean(theta: list[Any], row: list[Any]) -> Any:
            return curve.compute_mean([theta[index] for index in sorted_order.argsort()], row)

        scalars = [jax.ShapeDtypeStruct((), np.float64)] * len(sorted_order)
        inputs = [jax.ShapeDtypeStruct(array.shape[1:], np.float64) for array in arrays]
        program, constants = trace_program(compute_mean, scalars, inputs, ())
        self.model, self.x = (
            Model.from_program(program, rowwise=True, loss=loss),
            Inputs(arrays, tuple(constants)),
        )
        self.solver_order = self.model.to_solver_order(sorted_order)

    def compute_jacobian(self, theta: Float[np.ndarray, "g k"], y: np.ndarray) -> list[np.ndarray]:
        """Return the columns of the Jacobian, followed by the residuals."""
        group = np.zeros(len(y), np.int8) if self.rows.group is None else self.rows.group
        columns = compute_row_jacobians(self.model, theta[:, self.solver_order], group, self.x, y)
        return [*(columns[index] for index in self.solver_order.argsort()), columns[-1]]

    def list_relabelings(self, theta: Float[np.ndarray, " k"]) -> Float[np.ndarray, "m k"]:
        """Return `theta` with each sign, and the order of each exchangeable set, reversed."""
        ordered = theta[None, self.solver_order]
        proposals = relabel_signs_and_order(self.model, ordered, -ordered)
        return np.reshape(proposals, (-1, len(theta)))[:, self.solver_order.argsort()]

    def make_solver(
        self, y: np.ndarray, optimizer: Any, max_steps: int | None, grouping: Grouping | None = None
    ) -> "CurveSolver":
        sample, layout = self.sample, ParameterLayout.from_names(self.curve.names)
        config = SolverConfig.from_model(self.model, layout, optimizer)
        grouping = grouping or group_rows(len(y), self.rows.group, sample.group_count, sample.keep)
        rows = GroupedRows(self.x, y, sample.weights, self.rows.levels, grouping)
        return CurveSolver(config, rows, config.get_max_steps(max_steps), self.solver_order)


@dataclass(frozen=True, eq=False)
class CurveSolver:
    """Fits groups of rows. Parameter vectors and indices follow the order of `curve.names`."""

    config: SolverConfig
    rows: GroupedRows
    max_steps: int
    solver_order: Int[np.ndarray, " k"]

    def solve(
        self,
        groups: Int[np.ndarray, " g"],
        start: Float[np.ndarray, "g k"],
        lower: Float[np.ndarray, "*#g k"],
        upper: Float[np.ndarray, "*#g k"],
        loss_precision: Float[np.ndarray, " g"] | None = None,
        *,
        shared: tuple[int, ...] = (),
        estimate_scale: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> OptimizeResult:
        """Return each group's optimum. `estimate_scale` maps parameters to residual scales."""
        model, curve_order = self.config.model, self.solver_order.argsort()
        start, lower, upper = (vector[..., self.solver_order] for vector in (start, lower, upper))
        jobs = DescentJob.from_starts(len(groups), start, lower, upper, self.max_steps)
        jobs = jobs._replace(first_tile=groups, loss_precision=loss_precision)

        def solve_separately(jobs: DescentJob) -> OptimizeResult:
            with Progress(len(groups), "Fitting") as progress:
                return self.rows.solve(self.config, jobs, progress)

        indices = tuple(sorted(curve_order[list(shared)].tolist()))
        solve = partial(find_optimum, model, indices, solve_separately)
        if estimate_scale is None:
            return solve(jobs).reorder(curve_order)
        return iterate_loss_scale(
            model, solve, lambda optimum: estimate_scale(optimum.theta[:, curve_order]), jobs
        ).reorder(curve_order)


@dataclass(frozen=True, eq=False)
class CurvePredictor(Predictor):
    """The mean function of a nonlinear least squares fit."""

    sample: Sample
    curve: Curve
    theta: Float[np.ndarray, "g k"]
    optimum: OptimizeResult
    lower: Float[np.ndarray, " k"]
    upper: Float[np.ndarray, " k"]
    # From the regression of the residuals on the Jacobian; supplies fixed effects and estimability.
    linear_predictor: LinearPredictor
    shared: tuple[int, ...]  # parameter indices, which that regression omits

    is_linear = False

    @property
    def active_bounds(self) -> Any:
        return self.optimum.active_bounds

    def compute_mean(self, theta: Float[Array, "k #rows"], values: Values, changed: Any) -> Array:
        n = len(next(iter(values.values())))
        columns = [*theta, *self.curve.compute_inputs(self.sample.design, values, jnp)]
        columns = [jnp.broadcast_to(column, (n, *column.shape[1:])) for column in columns]
        return jax.vmap(self.curve.compute_mean)(columns[: len(theta)], columns[len(theta) :])

    def get_absorbed_shifts(
        self, rows: RowValues, row_index: RowIndex
    ) -> Float[np.ndarray, "#k rows"]:
        return self.linear_predictor.get_absorbed_shifts(rows, row_index)

    def adjust_covariance(self, vcov: Float[np.ndarray, "g k k"]) -> Float[np.ndarray, "g k k"]:
        return np.where(self.active_bounds[:, None] | self.active_bounds[..., None], 0, vcov)

    def get_effects_predictor(self) -> LinearPredictor | None:
        return self.linear_predictor.get_effects_predictor()

    def drop_rows(self) -> Self:
        return replace(
            self,
            sample=RowlessSample.from_sample(self.sample),
            linear_predictor=self.linear_predictor.drop_rows(),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self], order: GroupOrder) -> Self:
        linear = LinearPredictor.concatenate([part.linear_predictor for part in parts], order)
        joined = order.join_fields(parts, "theta", "optimum")
        return replace(parts[0], sample=order.sample, linear_predictor=linear, **joined)

    def read_rows(self, data: Any) -> tuple[RowValues, list[str]]:
        frame, key_reasons = self.curve.extend_frame(Frame(data))
        rows, level_reasons = read_new_rows(self.sample, frame)
        return rows, key_reasons + level_reasons

    def predict(self, rows: RowValues) -> Float[np.ndarray, " n"]:
        def predict() -> np.ndarray:
            curve = CurveRows(self.curve, self.sample, rows)
            is_omitted = self.active_bounds | np.isin(np.arange(self.theta.shape[1]), self.shared)
            *J, negative_mean = compute_free_jacobian(
                curve, self.theta, is_omitted, np.zeros(len(rows.valid))
            )
            values = (
                self.linear_predictor.predict(
                    replace(rows, values=make_placeholder_columns([*J, negative_mean]))
                )
                - negative_mean
            )
            return np.where(np.isfinite(values), values, np.nan)

        return run_in_worker(predict) if len(rows.valid) else np.zeros(0)


def compute_free_jacobian(
    curve: CurveRows, theta: Any, active_bounds: Any, y: np.ndarray
) -> list[np.ndarray]:
    """Return `curve.compute_jacobian`, with zeros for the parameters in `active_bounds`."""
    columns, group = curve.compute_jacobian(theta, y), curve.rows.group
    for j in np.flatnonzero(active_bounds.any(0)):
        columns[j][slice(None) if group is None else active_bounds[group, j]] = 0
    return columns
