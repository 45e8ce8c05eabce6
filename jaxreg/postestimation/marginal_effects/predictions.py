"""Fitted means and new observations, with standard errors and intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg.data.frames import Frame
from jaxreg.data.sample import RowValues
from jaxreg.postestimation.delta_method import DeltaMethod
from jaxreg.postestimation.marginal_effects.contrasts import Contrast
from jaxreg.postestimation.marginal_effects.sensitivity import Scale, Sensitivity
from jaxreg.postestimation.marginal_effects.slopes import (
    describe_averaged_rows,
    describe_nan_results,
    make_average,
    warn_and_return,
)
from jaxreg.results.collection import FitCollection
from jaxreg.results.estimates import compute_t_tests, get_critical_value
from jaxreg.results.fit import Fit
from jaxreg.results.observations import Means
from jaxreg.results.tables import Table, make_keyed_table
from jaxreg.runtime.threads import run_in_worker

_MEAN = Contrast("")


def predictions(
    fit: Any,
    newdata: Any = None,
    interval: str = "confidence",
    *,
    level: float = 0.95,
    average: bool = False,
    by: str | Sequence[str] | None = None,
    unconditional: bool | None = None,
) -> Table:
    """Predict the formula's left side, with errors that include those of any fixed effects.

    Args:
        fit: A fit by any estimator but `rolling_ols`.
        newdata: The rows to predict. The default is the fitted data.
        interval: "confidence" for the mean of a row, or "prediction" for a new observation.
        level: The level of the intervals.
        average: Whether to average the means over each group's rows, with the fit's weights.
        by: Columns whose values are averaged separately, as in `avg_slopes`. It implies `average`.
        unconditional: Whether an average's error includes the sampling variation of its rows.
            By default it does for the fitted rows, and `newdata` is held fixed.

    Returns:
        A table with `row`, the index in the data or in `newdata`, and the inference columns of
        `tidy()`. An average has its keys instead of `row`. New observations have no test.

    Raises:
        TypeError: If `fit` is not a fit.
        ValueError: If `interval` or `level` is invalid, or new observations need weights that
            `newdata` lacks.

    Example:
        >>> from jaxreg import ols
        >>> fit = ols("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 4, 8]}, vcov="iid")
        >>> predictions(fit, {"x": [4]}, "prediction")[["estimate", "conf_low"]].round(1)
           estimate  conf_low
        0       9.5       3.0
    """
    if isinstance(fit, FitCollection):
        options: Any = {
            "level": level,
            "average": average,
            "by": by,
            "unconditional": unconditional,
        }
        return fit.concatenate_tables(lambda one: predictions(one, newdata, interval, **options))
    if not isinstance(fit, Fit):
        raise TypeError(f"predictions takes a fit, such as by ols; got {type(fit).__name__}.")
    is_average = average or by is not None
    if interval not in ("confidence", "prediction"):
        raise ValueError(f'interval must be "confidence" or "prediction"; got {interval!r}.')
    if is_average and interval == "prediction":
        raise ValueError("interval='prediction' is for single rows; got average=True or by=.")
    get_critical_value(np.ones(1), level)  # validates level

    def compute_table() -> tuple[Table, list[str]]:
        predictor, delta = fit.predictor, DeltaMethod(fit)
        rows, reasons = (fit.sample.rows, []) if newdata is None else predictor.read_rows(newdata)
        sensitivity, keys = Sensitivity(delta, rows, Scale()), {}
        if is_average:
            cells, cell_average = make_average(fit, rows, by, newdata, unconditional)
            results, groups = cell_average.estimate(sensitivity, _MEAN)[:3], cells.groups
            keys, is_valid = cells.make_key_columns(1), np.ones(len(groups), bool)
        else:
            results, is_valid = np.full((3, len(rows.valid)), np.nan), rows.valid
            results[:, is_valid] = sensitivity.compute_row_effects(_MEAN, np.flatnonzero(is_valid))
            groups = np.zeros(len(is_valid), int) if rows.group is None else rows.group
        estimate, se, df = results
        notes = [f"Some predictions are NaN: {'; '.join(reasons)}"] * bool(reasons)
        notes += describe_nan_results(delta, estimate[is_valid], se[is_valid], "predictions")
        notes += describe_averaged_rows(fit, newdata) if is_average else []
        if predictor.is_debiased:
            se[:] = np.nan
            notes.append("A network's predictions have no valid standard errors")
        if interval == "prediction":
            means = Means(estimate, se, df, groups, _read_weights(fit, newdata, rows), rows)
            columns = {"estimate": estimate} | fit.estimator.predict_observations(fit, means, level)
        else:
            is_exact = fit.estimates.rss[groups] == 0
            columns = compute_t_tests(
                estimate[:, None], se[:, None], df[:, None], level, exact=is_exact
            )
            if not is_average:
                margin = get_critical_value(df, level) * se
                ends = predictor.make_interval(estimate, margin)
                columns["conf_low"], columns["conf_high"] = ends
        columns = columns if is_average else {"row": np.arange(len(estimate))} | columns
        return make_keyed_table(fit.sample.backend, keys, columns), notes

    return warn_and_return(*run_in_worker(compute_table))


def _read_weights(fit: Fit, newdata: Any, rows: RowValues) -> np.ndarray:
    """Return the precision of each new observation, relative to a weight of one."""
    sample = fit.sample
    if (name := sample.sigma_name or sample.weights_name) is None:
        return np.ones(len(rows.valid))
    if newdata is None:
        weights: Any = sample.weights
    else:
        frame = Frame(newdata)
        frame.hint = " The variance of a new observation depends on it."
        if ((values := frame[name].to_numbers().astype(np.float64)) < 0).any():
            raise ValueError(f"Column {name!r} of newdata has negative values.")
        weights = values ** (-2 if sample.sigma_name else 1)
    return np.where(weights > 0, weights, np.nan)
