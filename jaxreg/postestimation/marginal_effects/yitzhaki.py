"""The OLS slope as a weighted average of the CEF's slopes (Yitzhaki 1996)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles, parse_column_names, read_sample
from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import RowValues, Sample
from jaxreg.data.variables import take_rows
from jaxreg.estimators.least_squares import fit_problem, warn_about_sample
from jaxreg.formula.expression import Name, evaluate
from jaxreg.formula.parse import Factor
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import group_rows
from jaxreg.postestimation.delta_method import DeltaMethod
from jaxreg.postestimation.marginal_effects.averages import Average
from jaxreg.postestimation.marginal_effects.contrasts import Contrast
from jaxreg.postestimation.marginal_effects.sensitivity import Scale, Sensitivity
from jaxreg.postestimation.marginal_effects.slopes import SlopeSpec
from jaxreg.results.estimates import compute_t_tests, freeze_array
from jaxreg.results.fit import Fit
from jaxreg.results.report import Report
from jaxreg.results.tables import Table, TextColumn, make_keyed_table
from jaxreg.runtime.threads import run_in_worker

_QUADRATURE_NODES = 3  # Gauss-Legendre nodes per step


@dataclass(frozen=True, eq=False, repr=False)
class Yitzhaki(Report):
    """The decomposition that `yitzhaki` returns.

    A step is the interval between consecutive values of the regressor within a cell. The arrays
    have one entry per step, except `row_step`.

    Attributes:
        sample: The fitted rows.
        factor: The regressor.
        covariance: The covariance specification of `fit`.
        cell: The index of the step's cell.
        previous: The regressor's value at the start of the step.
        value: The regressor's value at the end of the step.
        slope: The change in the mean outcome over the step, divided by its length.
        weight: Non-negative weights that sum to one.
        row_step: For each input row, the index of the step that ends at its value, or -1.

    Example:
        >>> round(yitzhaki("y ~ s", {"s": [0, 1, 3], "y": [0, 2, 3]}).estimate, 3)
        0.929
    """

    sample: Sample
    factor: Factor
    covariance: CovarianceSpec
    cell: Int[np.ndarray, " steps"]
    previous: Float[np.ndarray, " steps"]
    value: Float[np.ndarray, " steps"]
    slope: Float[np.ndarray, " steps"]
    weight: Float[np.ndarray, " steps"]
    row_step: Int[np.ndarray, " n"]

    @property
    def estimate(self) -> float:
        """The weighted average of the slopes, which is OLS with a dummy for each cell."""
        return float(self.weight @ self.slope)

    @cached_property
    def fit(self) -> Fit:
        """The OLS regression whose slope is `estimate`."""
        return fit_problem(LinearProblem.from_sample(self.sample), self.covariance)

    def tidy(self) -> Table:
        """Return a row per step, with the `cells` columns, `value`, `slope` and `weight`."""
        keys: dict[Any, Any] = {}
        for cells in (effect.levels for effect in self.sample.effects):
            keys = cells.select(self.cell).make_key_columns()
        columns = {"value": self.value, "slope": self.slope, "weight": self.weight}
        return make_keyed_table(self.sample.backend, keys, columns)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\nWeighted average: {self.estimate:.6g}"

    def compare(self, cef: Fit, level: float = 0.95) -> Table:
        """Compare OLS with the Yitzhaki-weighted and the ordinary average of a CEF's derivative.

        The derivative is averaged across each step, with the other variables at their values in the
        rows where the step ends.

        Args:
            cef: A fit to the same rows, without `by=`.
            level: The confidence level.

        Returns:
            A table with the rows "OLS", "weighted derivative" and "average derivative".

        Raises:
            ValueError: If the regressor is a transform, or `cef` has groups or different rows.
        """
        rows = run_in_worker(lambda: self._compute_average_derivatives(cef))
        ols_row = self.estimate, self.fit.se[-1], self.fit.df[-1]
        estimate, se, df = np.array([ols_row, *rows]).T[..., None]
        tests = compute_t_tests(estimate, se, df, level)
        terms = TextColumn.cycle(["OLS", "weighted derivative", "average derivative"], 1)
        return make_keyed_table(self.sample.backend, {}, {"term": terms, **tests})

    def _compute_average_derivatives(self, cef: Fit) -> list[Any]:
        variable, sample = self.factor.node, self.sample
        if not isinstance(variable, Name):
            raise ValueError(f"compare needs a column, not {self.factor.text}; compute it first.")
        spec = SlopeSpec.from_arguments(cef, variable.name, "dydx", None, None, None)
        cef_sample = cef.sample
        cef_column = cef_sample.rows.values.get(variable)
        if (
            cef_sample.groups
            or cef_column is None
            or not np.array_equal(cef_column, sample.rows.values[variable], equal_nan=True)
            or not cef_sample.rows.valid[sample.keep].all()
        ):
            raise ValueError(
                f"The CEF must be fitted without by=, to the same rows, with "
                f"{variable.name} as a number."
            )
        weights = np.nan_to_num(np.broadcast_to(sample.row_weights, len(sample.keep)) * sample.keep)
        index = np.flatnonzero(self.row_step >= 0)
        step = self.row_step[index]
        node_weights = self.weight[step] * weights[index] / np.bincount(step, weights[index])[step]
        low, step_length = self.previous[step], (self.value - self.previous)[step]
        contrast, set_regressor = (
            spec.contrasts[0],
            partial(spec.regressors.assign_column, variable.name),
        )
        values = take_rows(cef_sample.rows.values, index)
        if not (
            spec.regressors.has_steps(variable.name) or contrast.settings or cef.predictor.has_gaps
        ):
            nodes, masses = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)
            values = take_rows(values, np.tile(np.arange(len(index)), _QUADRATURE_NODES))
            values |= set_regressor((low + step_length * (nodes[:, None] + 1) / 2).ravel(), values)
            node_weights = (node_weights * masses[:, None]).ravel()
            step_contrast = contrast
            scale = 1.0
        else:  # for a discontinuous CEF, use the difference over each step
            values["low"], node_weights = low, node_weights / step_length
            step_contrast = Contrast(
                "",
                settings=(
                    lambda row_values: set_regressor(row_values["low"], row_values),
                    lambda _: {},
                ),
            )
            scale = node_weights.sum()

        delta = DeltaMethod(cef)

        def compute_average(
            rows: RowValues, contrast: Contrast, weights: np.ndarray, dependence: Any
        ) -> Any:
            cells = np.zeros(len(weights), np.int32)
            average = Average.from_cells(cells, cells[:1], weights, dependence)
            return average.estimate(Sensitivity(delta, rows, Scale()), contrast)[:3, 0]

        step_rows = replace(cef_sample.rows, values=values, valid=np.ones(len(node_weights), bool))
        weighted = compute_average(step_rows, step_contrast, node_weights, None) * [scale, scale, 1]
        if cef.predictor.is_debiased:
            weighted[1] = np.nan
        # A jump is not a slope per unit of the regressor.
        is_slope = contrast.variable or contrast.contrast == "1 - 0"
        dependence = cef_sample.get_dependence(cef.estimator.covariance)
        return [
            weighted,
            compute_average(cef_sample.rows, contrast, weights, dependence)
            * (1 if is_slope else np.nan),
        ]


def yitzhaki(
    formula: str,
    data: Any,
    cells: str | Sequence[str] | None = None,
    weights: str | None = None,
    vcov: str | None = None,
    cluster: str | Sequence[str] | None = None,
    *,
    lags: int | None = None,
    order: str | None = None,
    df: str = "effective",
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> Yitzhaki:
    """Decompose the OLS slope of `"y ~ s"` into slopes between consecutive values of s.

    The weight of the step that ends at s is `(E[S | S >= s] - E[S | S < s]) P(S >= s) P(S < s)`
    times its length. With `cells`, this applies within each cell, times the cell's share of the
    rows.

    Args:
        formula: An outcome and one numeric regressor, such as `"y ~ s"`.
        data: A pandas, Polars or Arrow table, or a dict of columns.
        cells: Discrete control columns; each combination of their values is a cell.
        weights: A column of precision weights.
        vcov: "iid", "HC0" to "HC3", or "NW" for Newey-West errors. The default is as in `ols`.
        cluster: One or two columns, for clustered errors, as in `ols`.
        lags: The maximum lag for `vcov="NW"`. The default is that of `ols`.
        order: The time column for `vcov="NW"`. The default is the row order.
        df: "effective" for each estimate's own degrees of freedom under robust errors, or
            "conventional" for rows minus terms, or clusters minus one.
        functions: Additional elementwise functions that a formula may call, by name.

    Returns:
        The slope and weight of each step. The covariance options apply to its `fit` and `compare`.

    Raises:
        ValueError: If `formula` does not have exactly one numeric regressor and an intercept, or
            the regressor does not vary within any cell.

    Example:
        >>> yitzhaki("y ~ s", {"s": [0, 1, 3], "y": [0, 2, 3]}).tidy().round(3)
           value  slope  weight
        0    1.0    2.0   0.286
        1    3.0    0.5   0.714
    """
    roles = ColumnRoles.from_arguments(
        None, weights, cluster, order, can_absorb=False, can_group=False
    )
    frame = Frame(data)
    keys = parse_column_names("cells", cells)
    parsed = roles.parse(formula, frame, keys)
    factors = [factor for term in parsed.terms for factor in term]
    if len(factors) != 1 or parsed.effects or () not in parsed.terms:
        raise ValueError('yitzhaki takes one regressor, as in "y ~ s"; name controls in cells=.')
    if keys:
        parsed = replace(parsed, terms=((factors[0],),), effects=(tuple(map(str, keys)),))
    covariance = roles.parse_covariance(vcov, lags, df, parsed)
    sample = run_in_worker(lambda: read_sample(parsed, frame, roles, functions or {}))
    if sample.design.categories or sample.design.widths[-1] != 1:
        raise ValueError(f"The regressor {factors[0].text} must be a single column of numbers.")
    warn_about_sample(sample, stacklevel=3)
    return Yitzhaki(
        sample,
        factors[0],
        covariance,
        *map(freeze_array, run_in_worker(lambda: _compute_steps(sample, factors[0]))),
    )


def _compute_steps(sample: Sample, factor: Factor) -> tuple[np.ndarray, ...]:
    """Return the array fields of `Yitzhaki`, in order."""
    s, n = (
        evaluate(factor.node, sample.rows.values, sample.design.bound_calls).ravel(),
        len(sample.keep),
    )
    rows = np.flatnonzero(sample.keep)
    rows = rows[s[rows].argsort()]
    cell = sample.rows.levels[0] if sample.effects else np.zeros(n, np.int32)
    order, starts, _ = group_rows(len(rows), cell[rows], int(cell.max()) + 1, None)
    rows = rows if order is None else rows[order]
    s, y, cell = s[rows], sample.compute_outcomes()[rows], cell[rows]
    w = np.broadcast_to(sample.row_weights, n)[rows].astype(np.float64)

    # Aggregate by distinct value within each cell. Subtract offsets first to avoid cancellation.
    is_new_value = np.append(True, (s[1:] != s[:-1]) | (cell[1:] != cell[:-1]))
    value_starts = np.flatnonzero(is_new_value)
    y = y - y[starts][cell]
    shifted = s - s[starts][cell]
    mass = np.add.reduceat(w, value_starts)
    mean = np.add.reduceat(w * y, value_starts) / mass
    value = s[value_starts]
    value_cells = cell[value_starts]
    weighted_deviation = mass * (
        shifted[value_starts] - (np.bincount(cell, w * shifted) / np.bincount(cell, w))[value_cells]
    )
    # The weight is also the gap times the sum of S - E[S] over the rows at or above the step.
    sum_below = weighted_deviation.cumsum() - weighted_deviation
    sum_above = np.maximum(sum_below[value_cells.searchsorted(value_cells)] - sum_below, 0)
    (step_ends,) = np.nonzero(np.append(False, value_cells[1:] == value_cells[:-1]))
    if not len(step_ends):
        raise ValueError(f"{factor.text} does not vary{' within any cell' * bool(sample.effects)}.")
    step_length = value[step_ends] - value[step_ends - 1]
    weight = sum_above[step_ends] * step_length
    step, row_step = np.full(len(value_starts), -1), np.full(n, -1)
    step[step_ends] = np.arange(len(step_ends))
    row_step[rows] = step[is_new_value.cumsum() - 1]
    slope = (mean[step_ends] - mean[step_ends - 1]) / step_length
    return (
        value_cells[step_ends],
        value[step_ends - 1],
        value[step_ends],
        slope,
        weight / weight.sum(),
        row_step,
    )
