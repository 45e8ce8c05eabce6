"""Plots of a fit against one variable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.estimators.decay.model import DecayFit
from jaxreg.formula.expression import Name
from jaxreg.kernels.status import Status
from jaxreg.plot.canvas import draw_band, draw_scatter, prepare_axes, subsample_rows
from jaxreg.postestimation.delta_method import DeltaMethod
from jaxreg.postestimation.fwl import FWL
from jaxreg.postestimation.marginal_effects.averages import Average
from jaxreg.postestimation.marginal_effects.contrasts import Contrast, Regressors
from jaxreg.postestimation.marginal_effects.sensitivity import Scale, Sensitivity
from jaxreg.postestimation.marginal_effects.slopes import SlopeSpec
from jaxreg.postestimation.marginal_effects.yitzhaki import Yitzhaki
from jaxreg.results.estimates import compute_delta_errors, compute_t_tests
from jaxreg.results.fit import Fit
from jaxreg.runtime.threads import run_in_worker

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID_SIZE = 120
_MAX_DISCRETE_VALUES = 40  # with at most this many distinct values, the grid is those values
_MAX_AVERAGED_ROWS = 500
_DEFAULT_GROUP_COUNT = 6
_MAX_GROUP_COUNT = 10  # the colors of the default cycle


def cef(
    fit: Fit, variable: str | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Plot the conditional expectation function (CEF) and its linear projection.

    The CEF is averaged over the other variables. The scatter, and so the linear projection, uses
    partial residuals, which are adjusted for those variables.

    Args:
        fit: A fit without `by=`, for a single quantile if any.
        variable: The numeric variable on the x axis. Defaults to the model's first variable.
        level: The confidence level of the pointwise band.
        ax: The Matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `fit` is not a single fit, or `variable` is not one of its numeric variables.

    Example:
        >>> import jaxreg
        >>> from matplotlib.figure import Figure
        >>> data = {"x": [1.0, 2, 3, 4, 5, 6], "y": [1.0, 3, 2, 5, 4, 7]}
        >>> ax = jaxreg.plot.cef(jaxreg.ols("y ~ x", data), ax=Figure().subplots())
        >>> [line.get_label() for line in ax.lines]
        ['CEF, with 95% band', 'Linear projection']
    """
    name, x = _get_variable(fit, variable)
    grid = _make_grid(x[fit.sample.keep], trim=0)
    tests = run_in_worker(
        lambda: _estimate_on_grid(fit, name, grid, Contrast(name), Scale(), level)
    )
    is_finite = np.isfinite(tests["estimate"][:, 0])
    is_univariate = len(Regressors(fit.sample).names) == 1 and not fit.sample.effects
    curve = (
        fit.fitted
        if is_univariate
        else np.interp(x, grid[is_finite], tests["estimate"][is_finite, 0])
    )
    y = curve + fit.residuals
    is_used = fit.sample.keep & np.isfinite(y)
    sqrt_weights = np.sqrt(np.broadcast_to(fit.sample.row_weights, len(x))[is_used])
    line = np.polynomial.Polynomial.fit(x[is_used], y[is_used], 1, w=sqrt_weights)

    ax = prepare_axes(ax, name, fit.sample.outcome.text)
    draw_scatter(ax, x[is_used], y[is_used])
    draw_band(
        ax, grid, tests, "CEF", level, marker="." if len(grid) <= _MAX_DISCRETE_VALUES else ""
    )
    ax.plot(grid, line(grid), "--", color="C1", label="Linear projection")
    ax.legend(frameon=False)
    return ax


def curves(
    fit: Fit,
    variable: str | None = None,
    groups: Sequence[Any] | None = None,
    *,
    log_x: bool = False,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot the data, the fitted curve and its confidence band, for some of a fit's groups.

    The curve averages over any other variables, and the data is adjusted for them.

    Args:
        fit: A fit, usually by `nls`.
        variable: The numeric variable on the x axis. Defaults to the model's first variable.
        groups: Keys from `fit.groups`, at most 10. The default is the first six.
        log_x: Whether the x axis is logarithmic. A dose of zero is then drawn at its left end.
        level: The confidence level of the pointwise bands.
        ax: The Matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `variable` is not a numeric variable of `fit`, or a key is not a group.

    Example:
        >>> import jaxreg
        >>> from matplotlib.figure import Figure
        >>> data = {"x": [1, 2, 4, 8] * 2, "y": [2, 3, 4, 5, 1, 2, 2, 3], "g": list("aaaabbbb")}
        >>> fit = jaxreg.nls("y ~ top * x / (half + x)", data, ["top", "half"], by="g")
        >>> [line.get_label() for line in jaxreg.plot.curves(fit, ax=Figure().subplots()).lines]
        ['a', 'b']
    """
    name, x = _get_variable(fit, variable, allows_groups=True)
    sample, labels = fit.sample, _select_groups(fit, groups)
    is_drawn = sample.keep & np.isin(sample.row_groups, list(labels)) & np.isfinite(x)
    if log_x and ((x[is_drawn] < 0).any() or not x[is_drawn].any()):
        raise ValueError(
            f"log_x=True needs positive values of {name!r}, and none that is negative."
        )
    ax = prepare_axes(ax, name, sample.outcome.text)
    if log_x:
        smallest = x[is_drawn & (x > 0)].min()
        if x[is_drawn].all():
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=smallest)
    transform, lines = ax.xaxis.get_transform(), []
    for position, (group, label) in enumerate(labels.items()):
        rows, color = np.flatnonzero(is_drawn & (sample.row_groups == group)), f"C{position}"
        if fit.estimates.status[group]:
            label = f"{label} ({Status(fit.estimates.status[group]).label})"
        grid, y = np.zeros(0), sample.compute_outcomes()[rows]
        low = estimate = high = grid
        if len(rows):
            ends = transform.transform([x[rows].min(), x[rows].max()])
            grid = transform.inverted().transform(np.linspace(ends[0], ends[1], _GRID_SIZE))
            tests = run_in_worker(
                partial(_estimate_on_grid, fit, name, grid, Contrast(name), Scale(), level, group)
            )
            low, estimate, high = (
                tests[key].ravel() for key in ("conf_low", "estimate", "conf_high")
            )
            if len(Regressors(sample).names) > 1 or sample.effects:
                y = (
                    np.interp(x[rows], grid, estimate) + fit.residuals.T.ravel()[rows]
                )  # outcomes are stacked
        draw_scatter(ax, x[rows], y, alpha=0.7, color=color, size=16)
        lines += ax.plot(grid, estimate, color=color, label=label)
        ax.fill_between(grid, low, high, color=color, alpha=0.2, linewidth=0)
    for text in ax.legend(lines, [line.get_label() for line in lines], frameon=False).get_texts():
        text.set_parse_math(False)
    return ax


def _select_groups(fit: Fit, keys: Any) -> dict[int, str]:
    """Return the label of each group to draw, by its index."""
    if fit.groups is None:
        if keys is not None:
            raise ValueError("groups= needs a fit with by=.")
        return {0: "Fit"}
    all_keys = fit.groups.tolist()
    if keys is None:
        keys = all_keys[:_DEFAULT_GROUP_COUNT]
    keys = [keys] if isinstance(keys, str | tuple) or np.ndim(keys) == 0 else list(keys)
    if not 0 < len(keys) <= _MAX_GROUP_COUNT:
        raise ValueError(f"groups= takes 1 to {_MAX_GROUP_COUNT} keys; got {len(keys)}.")
    index_by_key = {key: i for keys in (all_keys, fit.groups) for i, key in enumerate(keys)}
    for key in keys:
        if key not in index_by_key:
            raise ValueError(f"The fit has no group {key!r}. Its first are {all_keys[:5]}.")
    return {index_by_key[key]: str(all_keys[index_by_key[key]]) for key in keys}


def slopes(
    fit: Fit,
    variable: str | None = None,
    scale: str = "dydx",
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot a variable's marginal effect over its range, averaged over the other variables.

    The plot spans the 1st to the 99th percentile of the variable.

    Args:
        fit: A fit without `by=`, for a single quantile if any.
        variable: The numeric variable on the x axis. Defaults to the model's first variable.
        scale: "dydx" (derivative), "eyex" (elasticity), or "eydx" or "dyex" (semi-elasticities).
        level: The confidence level of the pointwise band.
        ax: The Matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `fit` is not a single fit, `variable` is not one of its numeric variables,
            or `scale` is unknown.

    Example:
        >>> import jaxreg
        >>> from matplotlib.figure import Figure
        >>> data = {"x": [1.0, 2, 3, 4, 5, 6], "y": [1.0, 3, 2, 5, 4, 7]}
        >>> ax = jaxreg.plot.slopes(jaxreg.ols("y ~ x", data), ax=Figure().subplots())
        >>> ax.lines[-1].get_ydata().round(2).tolist()
        [1.03, 1.03, 1.03, 1.03]
    """
    name, x = _get_variable(fit, variable)
    grid = _make_grid(x[fit.sample.keep], trim=0.01)  # slopes in the extreme tails are too noisy
    slope_options = run_in_worker(
        lambda: SlopeSpec.from_arguments(fit, name, scale, None, None, None)
    )
    tests = run_in_worker(
        lambda: _estimate_on_grid(
            fit, name, grid, slope_options.contrasts[0], slope_options.scale, level
        )
    )
    ax = prepare_axes(
        ax, name, f"{slope_options.contrasts[0].contrast} of {fit.sample.outcome.text}"
    )
    ax.axhline(0, color="0.7", linewidth=0.8)
    draw_band(
        ax,
        grid,
        tests,
        "Slope",
        level,
        marker="." if len(grid) <= _MAX_DISCRETE_VALUES else "",
    )
    ax.legend(frameon=False)
    return ax


def yitzhaki(result: Yitzhaki, *, ax: Axes | None = None) -> Axes:
    """Plot the weight that OLS gives to the local slope at each value of the regressor.

    Weights are per unit of the regressor, and are summed over cells.

    Args:
        result: The result of `jaxreg.yitzhaki`.
        ax: The Matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    Example:
        >>> import jaxreg
        >>> from matplotlib.figure import Figure
        >>> data = {"x": [1.0, 1, 2, 2, 3, 3], "y": [1.0, 3, 2, 5, 4, 7]}
        >>> ax = jaxreg.plot.yitzhaki(jaxreg.yitzhaki("y ~ x", data), ax=Figure().subplots())
        >>> ax.patches[0].get_data().values.round(2).tolist()
        [0.5, 0.5]
    """
    if not isinstance(result, Yitzhaki):
        raise ValueError(
            f"yitzhaki takes the result of yitzhaki; got {_describe_argument(result)}."
        )
    edges = np.unique([result.previous, result.value])
    density = result.weight / (result.value - result.previous)
    starts, ends = (
        np.bincount(edges.searchsorted(endpoints), density, len(edges))
        for endpoints in (result.previous, result.value)
    )
    ax = prepare_axes(ax, result.factor.text, "Weight per unit")
    ax.stairs((starts - ends).cumsum()[:-1], edges, fill=True, alpha=0.7)
    ax.set_title(f"OLS slope {result.estimate:.4g}: where it comes from", loc="left")
    return ax


def added_variable(result: FWL, *, ax: Axes | None = None) -> Axes:
    """Plot the outcome against one regressor, with the controls partialled out of both.

    Args:
        result: The result of `jaxreg.fwl` for one focus term, without `by=`.
        ax: The Matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `result` is not from `fwl`, or has several focus terms or groups.

    Example:
        >>> import jaxreg
        >>> from matplotlib.figure import Figure
        >>> data = {"x": [1.0, 2, 3, 4, 5, 6], "z": [0, 1, 0, 1, 0, 1], "y": [1.0, 3, 2, 5, 4, 7]}
        >>> result = jaxreg.fwl("y ~ x + z", data, "x")
        >>> jaxreg.plot.added_variable(result, ax=Figure().subplots()).get_xlabel()
        'x, given the controls'
    """
    if not isinstance(result, FWL) or np.shape(result.coef) != (1,):
        raise ValueError(
            "added_variable takes the result of fwl for one term, without by=; "
            f"got {_describe_argument(result)}."
        )
    x, outcome = result.focus_residuals[:, 0], result.fit.sample.outcome.text
    ax = prepare_axes(
        ax, f"{result.terms[0]}, given the controls", f"{outcome}, given the controls"
    )
    draw_scatter(ax, x, result.outcome_residuals)
    x_range = np.array([np.nanmin(x), np.nanmax(x)])
    ax.plot(
        x_range, result.coef[0] * x_range, label=f"Slope {result.coef[0]:.4g} ({result.se[0]:.2g})"
    )
    ax.legend(frameon=False)
    return ax


def decay(fit: DecayFit, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Plot the effect of a source of unit size against its distance, and mark the half-distance.

    Args:
        fit: The result of `jaxreg.distance_decay`, without `by=`.
        level: The confidence level of the pointwise band.
        ax: The Matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `fit` is not from `distance_decay`, or has groups.

    Example:
        >>> import jaxreg
        >>> from matplotlib.figure import Figure
        >>> distance, size = np.arange(12.0), np.tile([1.0, 2, 3], 4)
        >>> y = size * 0.5 ** (distance / 2) + np.tile([0.01, -0.01], 6)
        >>> fit = jaxreg.distance_decay("y ~ 1", {"y": y, "D": distance, "U": size})
        >>> jaxreg.plot.decay(fit, ax=Figure().subplots()).get_ylabel()
        'Effect on y per unit of U'
    """
    if not isinstance(fit, DecayFit) or fit.groups is not None:
        raise ValueError(
            f"decay takes the result of distance_decay, without by=; got {_describe_argument(fit)}."
        )
    sample, (delta, lam) = fit.sample, fit.coef[-2:]
    distances = fit.predictor.curve.compute_inputs(sample.design, sample.rows.values)[-2][
        sample.keep
    ]
    grid = np.linspace(0, np.fmin(distances.max(), 6 * fit.half_distance), _GRID_SIZE)
    decay_factor = np.exp(-lam * grid)
    vcov = fit.predictor.adjust_covariance(fit.estimates.vcov)[:, -2:, -2:]
    se = compute_delta_errors(np.stack([decay_factor, -delta * grid * decay_factor], axis=1), vcov)
    ax = prepare_axes(
        ax, fit.columns[0], f"Effect on {sample.outcome.text} per unit of {fit.columns[1]}"
    )
    ax.axhline(0, color="0.7", linewidth=0.8)
    draw_band(
        ax,
        grid,
        compute_t_tests(delta * decay_factor[None], se[None], fit.df[-2:].min(), level),
        "Effect",
        level,
    )
    if fit.half_distance < grid[-1]:
        ax.plot(fit.half_distance, delta / 2, "o", label=f"Half-distance {fit.half_distance:.4g}")
    ax.legend(frameon=False)
    return ax


def _describe_argument(value: object) -> str:
    """Describe a rejected argument for an error message."""
    if isinstance(value, FWL):
        return f"FWL with coef of shape {np.shape(value.coef)}"
    is_grouped = isinstance(value, Fit) and value.groups is not None
    return type(value).__name__ + (" with by=" if is_grouped else "")


def _get_variable(
    fit: Fit, name: str | None, *, allows_groups: bool = False
) -> tuple[str, np.ndarray]:
    """Validate `fit`, and return the name and the values of the variable to plot."""
    if not isinstance(fit, Fit) or (fit.groups is not None and not allows_groups):
        raise ValueError(
            f"fit must be a single fit, {'without by= and ' * (not allows_groups)}for one "
            f"quantile; got {_describe_argument(fit)}."
        )
    regressors = Regressors(fit.sample)
    name = regressors.select_variables(name, None)[0]
    if Name(name) not in fit.sample.rows.values:
        raise ValueError(
            f"variable={name!r} is not a number in this model; pass a numeric variable."
        )
    return name, fit.sample.rows.values[Name(name)].astype(np.float64)


def _make_grid(x: np.ndarray, trim: float) -> np.ndarray:
    """Return evaluation points between the quantiles `trim` and `1 - trim` of `x`."""
    low, high = np.quantile(x, [trim, 1 - trim])
    distinct = np.unique(x[(x >= low) & (x <= high)])
    return distinct if len(distinct) <= _MAX_DISCRETE_VALUES else np.linspace(low, high, _GRID_SIZE)


def _estimate_on_grid(
    fit: Fit,
    name: str,
    grid: np.ndarray,
    contrast: Contrast,
    scale: Scale,
    level: float,
    group: int = 0,
) -> Any:
    """Average `contrast` over a subsample of rows, with `name` set to each value of `grid`."""
    sample, rows = fit.sample, fit.sample.rows
    sampled_rows = subsample_rows(
        np.flatnonzero(sample.keep & (sample.row_groups == group)), _MAX_AVERAGED_ROWS
    )
    index, cells = np.tile(sampled_rows, len(grid)), np.arange(len(grid)).repeat(len(sampled_rows))
    stacked = rows.select(index)
    changes = Regressors(sample).assign_column(name, grid[cells], stacked.values)
    stacked = replace(stacked, values={**stacked.values, **changes})
    weights = np.broadcast_to(sample.row_weights, len(sample.keep))[index].astype(np.float64)
    groups = np.full(len(grid), group)
    estimate, se, df, _ = Average.from_cells(cells, groups, weights).estimate(
        Sensitivity(DeltaMethod(fit), stacked, scale), contrast
    )
    se = np.nan * se if fit.predictor.is_debiased else se
    tests = compute_t_tests(estimate[:, None], se[:, None], df[:, None], level)
    if not (contrast.variable or contrast.settings):
        margin = tests["conf_high"] - tests["estimate"]
        tests["conf_low"], tests["conf_high"] = fit.predictor.make_interval(
            tests["estimate"], margin
        )
    return tests
