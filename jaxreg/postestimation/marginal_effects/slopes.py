"""Derivatives of a fitted mean with respect to the raw variables, with standard errors."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from jaxtyping import Float

from jaxreg.data.columns import Labels
from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import parse_column_names
from jaxreg.data.panel import add_interactions
from jaxreg.data.sample import RowlessSample, RowValues
from jaxreg.formula.expression import Call, Name, walk
from jaxreg.formula.functions import UserFunction
from jaxreg.kernels.covariance.scores import INDEPENDENT_ROWS, RowDependence
from jaxreg.kernels.options import parse_slope_scale
from jaxreg.kernels.status import JaxregWarning
from jaxreg.postestimation.delta_method import DeltaMethod
from jaxreg.postestimation.marginal_effects.averages import Average
from jaxreg.postestimation.marginal_effects.contrasts import Contrast, Regressors
from jaxreg.postestimation.marginal_effects.derived_columns import check_derived_columns
from jaxreg.postestimation.marginal_effects.sensitivity import Scale, Sensitivity
from jaxreg.postestimation.marginal_effects.subgroups import Subgroups
from jaxreg.results.collection import FitCollection
from jaxreg.results.estimates import compute_t_tests
from jaxreg.results.fit import Fit
from jaxreg.results.predictor import INESTIMABLE_KEY
from jaxreg.results.tables import Table, TextColumn, make_keyed_table
from jaxreg.runtime.threads import map_in_threads, run_in_worker

_NATURAL_LOG_FACTORS = {"log": 1, "log2": np.log(2), "log10": np.log(10)}


def avg_slopes(
    fit: Any,
    variables: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    scale: str = "dydx",
    *,
    newdata: Any = None,
    at: Mapping[str, Any] | None = None,
    step: float | Mapping[str, float] | None = None,
    unconditional: bool | None = None,
    level: float = 0.95,
) -> Table:
    """Compute each variable's slope, averaged over the rows with the fit's weights.

    A slope is the exact derivative with respect to the data column, through every transform and
    interaction. For a binary or categorical variable, or a condition such as `I(x > 2)`, it is a
    difference.

    Args:
        fit: Any fit. With `by=`, each group is averaged separately.
        variables: Column names. The default is all.
        by: Columns whose values are averaged separately. Those that the fit did not use must be in
            `newdata`.
        scale: "dydx"; "eyex" for elasticities; "eydx" or "dyex" for semi-elasticities. If the
            outcome is `log(y)`, "ey" still refers to `y`, and "dy" to the outcome as written.
        newdata: Rows to average over instead of the fitted rows.
        at: Values to assign to variables in every row, such as `{"exper": [5, 10]}`.
        step: An increment whose effect replaces the derivative, or a dict of them by variable.
        unconditional: Whether the errors include the sampling variation of the averaged rows.
            By default they do for the fitted rows, and `newdata` is held fixed.
        level: The confidence level.

    Returns:
        A table with the group, `by` and `at` columns, `term`, `contrast`, `estimate`, `std_error`,
        `statistic`, `p_value`, `conf_low`, `conf_high` and `df`.

    Raises:
        TypeError: If `fit` is not a fit, or `at` gives a numeric variable a non-numeric value.
        ValueError: If a variable is unknown or is computed from another column of the model, or
            `scale`, `step` or `at` is invalid.

    Example:
        >>> from jaxreg import ols
        >>> fit = ols("y ~ x + I(x**2)", {"x": [0, 1, 2, 3, 4], "y": [0.1, 0.9, 4, 9.1, 15.9]})
        >>> avg_slopes(fit)[["term", "contrast", "estimate"]].round(2)
          term contrast  estimate
        0    x    dy/dx      3.98
    """
    if isinstance(fit, FitCollection):
        options = {
            "newdata": newdata,
            "at": at,
            "step": step,
            "unconditional": unconditional,
            "level": level,
        }
        return fit.concatenate_tables(
            lambda single_fit: avg_slopes(single_fit, variables, by, scale, **options)
        )  # type: ignore[arg-type]

    def compute_table() -> tuple[Any, list[str]]:
        spec = SlopeSpec.from_arguments(fit, variables, scale, newdata, at, step)
        cells, average = make_average(fit, spec.rows, by, newdata, unconditional)
        cases = spec.make_cases(fit)
        results = list(map_in_threads(lambda case: average.estimate(*case), cases))
        estimate, se, df, excluded_counts = np.stack(results, axis=2)
        notes = describe_nan_results(cases[0][0].delta, estimate, se, "averages")
        if fit.predictor.is_debiased and (scale != "dydx" or by or at or newdata is not None):
            se[:] = np.nan
        tests = compute_t_tests(estimate, se, df, level, exact=fit.estimates.rss[cells.groups] == 0)
        table = make_keyed_table(
            fit.sample.backend,
            cells.make_key_columns(len(results)),
            spec.make_label_columns(len(estimate), 1) | tests,
        )
        if max_excluded := int(excluded_counts.sum(0).max()):
            notes.append(
                f"Up to {max_excluded:,} rows have no cell to compare with, and are left out"
            )
        return table, spec.notes + notes + describe_averaged_rows(fit, newdata)

    return warn_and_return(*run_in_worker(compute_table))


def slopes(
    fit: Any,
    variables: str | Sequence[str] | None = None,
    scale: str = "dydx",
    *,
    newdata: Any = None,
    at: Mapping[str, Any] | None = None,
    step: float | Mapping[str, float] | None = None,
    level: float = 0.95,
) -> Table:
    """Compute each variable's slope at each row; `avg_slopes` averages them.

    Args:
        fit: Any fit.
        variables: Column names. The default is all.
        scale: "dydx"; "eyex" for elasticities; "eydx" or "dyex" for semi-elasticities.
        newdata: Rows to evaluate instead of the fitted rows.
        at: Values to assign to variables in every row, such as `{"exper": [5, 10]}`.
        step: An increment whose effect replaces the derivative, or a dict of them by variable.
        level: The confidence level.

    Returns:
        A table with a block of rows per variable, each in input order. `row` is the index in the
        data or in `newdata`; the estimate and test columns are those of `avg_slopes`. A dropped row
        has NaN.

    Raises:
        TypeError: If `fit` is not a fit, or `at` gives a numeric variable a non-numeric value.
        ValueError: If a variable is unknown or is computed from another column of the model, or
            `scale`, `step` or `at` is invalid.

    Example:
        >>> from jaxreg import ols
        >>> fit = ols("y ~ x + I(x**2)", {"x": [0, 1, 2, 3, 4], "y": [0.1, 0.9, 4, 9.1, 15.9]})
        >>> slopes(fit)["estimate"].round(1).tolist()[1:]
        [2.0, 4.0, 6.0, 8.0]
    """
    if isinstance(fit, FitCollection):
        options = {"newdata": newdata, "at": at, "step": step, "level": level}
        return fit.concatenate_tables(
            lambda single_fit: slopes(single_fit, variables, scale, **options)
        )  # type: ignore[arg-type]

    def compute_table() -> tuple[Any, list[str]]:
        spec = SlopeSpec.from_arguments(fit, variables, scale, newdata, at, step)
        n, index = len(spec.rows.valid), np.flatnonzero(spec.rows.valid)
        cases = spec.make_cases(fit)
        estimate, se, df = results = np.full((3, len(cases), n), np.nan)
        for i, (sensitivity, contrast) in enumerate(cases):
            results[:, i, index] = sensitivity.compute_row_effects(contrast, index)
        notes = describe_nan_results(cases[0][0].delta, estimate[:, index], se[:, index], "slopes")
        if fit.predictor.is_debiased:
            se[:] = np.nan
        tests = compute_t_tests(estimate, se, df, level)
        columns = {
            "row": np.tile(np.arange(n), len(cases)),
            **spec.make_label_columns(1, n),
            **tests,
        }
        return make_keyed_table(fit.sample.backend, {}, columns), spec.notes + notes

    return warn_and_return(*run_in_worker(compute_table))


@dataclass(frozen=True, eq=False)
class SlopeSpec:
    """The validated arguments of `slopes` and `avg_slopes`: the contrasts and the rows."""

    regressors: Regressors
    contrasts: list[Contrast]
    scale: Scale
    rows: RowValues
    notes: list[str]
    points: list[dict[str, Any]]  # the combinations of `at`

    @staticmethod
    def from_arguments(
        fit: Any, variables: Any, scale: str, newdata: Any, at: Any, step: Any
    ) -> "SlopeSpec":
        """Validate the arguments that `slopes` and `avg_slopes` share."""
        if not isinstance(fit, Fit):
            raise TypeError(
                f"Slopes need a fit, not {type(fit).__name__}; for a JAX function or an Equinox "
                "model, use jaxreg.arrays.slopes."
            )
        sample, (by_y, by_x) = fit.sample, parse_slope_scale(scale)
        rows, notes = (sample.rows, []) if newdata is None else fit.predictor.read_rows(newdata)
        if not sample.has_rows:  # then `rows` determines which variables are binary
            sample = cast(RowlessSample, sample).with_rows(rows)
        regressors = Regressors(sample)
        names, at = regressors.select_variables(variables, step), dict(at or {})
        check_derived_columns(
            regressors.get_numeric_columns(), np.flatnonzero(sample.keep), [*names, *at]
        )
        outcome_names = [leaf.name for leaf in walk(sample.outcome.node) if isinstance(leaf, Name)]
        sample.derived.check_slopes(
            [*names, *at], names * by_x + outcome_names * by_y, regressors.names
        )
        contrasts = []
        for name in names:
            step_size: Any = step.get(name) if isinstance(step, Mapping) else step
            if step_size is not None and not (np.isreal(step_size) and 0 < abs(step_size) < np.inf):
                raise ValueError(f"step must be a number other than zero, not {step_size!r}.")
            for contrast in regressors.generate_contrasts(name, step_size):
                label = contrast.contrast + " (log ratio)" * by_y
                if contrast.variable and (by_x or not contrast.settings):
                    label = f"{scale[:2]}/{scale[2:]}" + f", step {contrast.contrast}" * bool(
                        contrast.settings
                    )
                contrasts.append(replace(contrast, contrast=label))
        if not contrasts:
            raise ValueError(f"The variables {names} have a single level, so no slope.")
        log_factor = _get_log_factor(fit) if by_y else None
        if at:
            regressors.select_variables(list(at), None)
        points = [
            dict(zip(at, combination, strict=True))
            for combination in itertools.product(*(np.ravel(v).tolist() for v in at.values()))
        ]
        if not points:
            raise ValueError("at= needs at least one value for each variable.")
        notes = [f"Rows left out: {'; '.join(notes)}"] * bool(notes)
        return SlopeSpec(
            regressors,
            contrasts,
            Scale(by_x, by_y and not log_factor, log_factor or 1),
            rows,
            notes,
            points,
        )

    def make_cases(self, fit: Fit) -> list[tuple[Sensitivity, Contrast]]:
        """Return a case for each combination of a point of `at` and a contrast."""
        scenarios, delta = [], DeltaMethod(fit)
        for point in self.points:
            values = dict(self.rows.values)
            for name, value in point.items():
                if Name(name) in values and not isinstance(value, int | float):
                    raise TypeError(
                        f"at= gives {name!r} the value {value!r}, which is not a number."
                    )
                values |= self.regressors.assign_column(name, value, values)
                if np.isnan(
                    values.pop(INESTIMABLE_KEY, np.zeros(len(self.rows.valid)))[self.rows.valid]
                ).any():
                    raise ValueError(
                        f"at= gives {name!r} the level {value!r}, which the fit never saw."
                    )
            scenarios.append(Sensitivity(delta, replace(self.rows, values=values), self.scale))
        return list(itertools.product(scenarios, self.contrasts))

    def make_label_columns(self, tile_count: int, rows_per_case: int) -> dict[str, Any]:
        """Return the label columns: `rows_per_case` rows per case, tiled `tile_count` times."""
        columns: dict[str, Any] = {}
        for name in self.points[0]:
            if name in ("term", "contrast", "row", "estimate", "statistic"):
                raise ValueError(f"The variable {name!r} clashes with a column of the table.")
            values = [point[name] for point in self.points]
            cycle = TextColumn.cycle(values, tile_count, rows_per_case * len(self.contrasts))
            columns[name] = cycle if isinstance(values[0], str) else np.array(values)[cycle.codes]
        for name in ("term", "contrast"):
            texts = [getattr(contrast, name) for contrast in self.contrasts]
            columns[name] = TextColumn.cycle(texts, tile_count * len(self.points), rows_per_case)
        return columns


def make_average(
    fit: Fit, rows: RowValues, by: Any, newdata: Any, unconditional: bool | None
) -> tuple[Subgroups, Average]:
    """Return the cells of `rows`, and their weighted average, for the options of `avg_slopes`."""
    weights = _get_row_weights(fit, newdata, len(rows.valid))
    weighted_rows = replace(rows, valid=rows.valid & (weights > 0))
    cells = Subgroups.from_fit(fit, weighted_rows, parse_column_names("by", by), newdata)
    is_unconditional = newdata is None if unconditional is None else unconditional
    is_unconditional |= fit.predictor.is_debiased and newdata is None
    dependence = _get_dependence(fit, newdata) if is_unconditional else None
    return cells, Average.from_cells(cells.codes, cells.groups, weights, dependence)


def describe_averaged_rows(fit: Fit, newdata: Any) -> list[str]:
    """Return a sentence if an average has other rows or weights than a caller would assume."""
    if newdata is None:
        count = fit.count_separated_rows()
        return [f"Averages leave out the {count:,} separated rows"] * bool(count)
    name = fit.sample.weights_name
    is_missing = name is not None and name not in Frame(newdata).names
    return [f"newdata has no column {name!r}, so its rows have equal weights"] * is_missing


def _get_row_weights(fit: Fit, newdata: Any, n: int) -> Float[np.ndarray, " n"]:
    name, weights = fit.sample.weights_name, None
    if newdata is None and name is not None:
        weights = fit.sample.weights
    if newdata is not None and name is not None:
        frame = Frame(newdata)
        weights = frame[name].to_numbers() if name in frame.names else None
    return np.ones(n) if weights is None else weights.astype(np.float64)


def _get_dependence(fit: Fit, newdata: Any) -> RowDependence:
    """Return the dependence among the averaged rows. For `newdata`, only clusters apply."""
    if newdata is None:
        return fit.sample.get_dependence(fit.estimator.covariance)
    frame = add_interactions(Frame(newdata), list(fit.sample.clusters))
    frame.hint = " The fit is clustered by it, so unconditional errors need it."
    clusters = [Labels.from_column(frame[name]).encoding.codes + 1 for name in fit.sample.clusters]
    return INDEPENDENT_ROWS._replace(clusters=clusters)


def _get_log_factor(fit: Fit) -> float | None:
    """Return the factor that converts a log outcome to natural logarithms, or else None."""
    node = fit.sample.outcome.node
    while isinstance(node, Call) and node.function == "I":
        node = node.args[0]
    calls = [call for call in walk(node) if isinstance(call, Call)]
    if (
        isinstance(node, Call)
        and node.function in _NATURAL_LOG_FACTORS
        and node not in fit.sample.design.bound_calls
    ):
        return float(_NATURAL_LOG_FACTORS[node.function])
    has_user_function = any(
        isinstance(fit.sample.design.bound_calls.get(call), UserFunction) for call in calls
    )
    if has_user_function or any(
        call.function in (*_NATURAL_LOG_FACTORS, "log1p", "arcsinh") for call in calls
    ):
        raise ValueError(
            f"An elasticity of {fit.sample.outcome.text} is ambiguous. Write the outcome as "
            'log(...), or use scale="dydx" or "dyex" for the outcome as written.'
        )
    return None


def describe_nan_results(delta: DeltaMethod, estimates: Any, se: Any, noun: str) -> list[str]:
    """Return a sentence for the NaN estimates, and one for the NaN standard errors."""
    nan_count = np.count_nonzero(np.isnan(estimates))
    reasons = "they need a coefficient that was not estimated, or a value outside the model's range"
    notes = [f"{nan_count:,} of {estimates.size:,} {noun} are NaN: {reasons}"] * bool(nan_count)
    missing_se_count = np.count_nonzero(np.isnan(se)) - nan_count
    if missing_se_count and delta.fit.estimator.has_covariance:
        reasons = "; ".join(delta.effect_errors.reasons) or (
            "a coefficient has none, or it is lost to rounding error, which centering the "
            "variables prevents"
        )
        notes.append(
            f"{missing_se_count:,} of {se.size:,} {noun} have no standard error: {reasons}"
        )
    return notes


def warn_and_return(table: Any, notes: list[str]) -> Any:
    """Warn with `notes` in the caller of a public function, and return `table`."""
    if notes:
        warnings.warn(f"{'. '.join(notes)}.", JaxregWarning, 3)
    return table
