"""Plots of coefficients: those of one fit, or one across groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np
from scipy import special

from jaxreg.kernels.status import Status
from jaxreg.plot.canvas import MAX_POINTS, draw_scatter, prepare_axes
from jaxreg.postestimation.pooling.base import find_usable_estimates
from jaxreg.postestimation.pooling.noise import estimate_moderated_covariance
from jaxreg.postestimation.pooling.shrink import Shrunk
from jaxreg.postestimation.terms import find_names, get_columns_by_term
from jaxreg.results.fit import Fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABELS = 40
_MAX_INTERVALS = 200
_BAND_BINS = 25


def coefficients(
    result: Fit | Shrunk,
    term: str | Sequence[str] | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot estimates with confidence intervals: one fit's terms, or one term in each group.

    Groups are sorted by their estimates. Up to 40 are labeled, and a dotted line marks one without
    an interval. Over 200 are drawn as a curve, with the median interval of neighboring ranks.

    Args:
        result: A fit, or the result of `jaxreg.shrink`.
        term: For a single fit, the terms to plot; the default is all but the intercept. For
            groups, one coefficient; the default is the first other than the intercept.
        level: The confidence level of the intervals.
        ax: The Matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If the fit has no term named `term`.

    Example:
        >>> import jaxreg
        >>> from matplotlib.figure import Figure
        >>> data = {"g": list("aaaabbbb"), "x": [1.0, 2, 3, 4] * 2, "y": [2.0, 5, 5, 9, 1, 3, 2, 4]}
        >>> ax = jaxreg.plot.coefficients(jaxreg.ols("y ~ x", data, by="g"), ax=Figure().subplots())
        >>> ax.lines[0].get_xdata().round(2).tolist()
        [0.8, 2.1]
    """
    fit = result.fit if isinstance(result, Shrunk) else result
    if not isinstance(fit, Fit):
        raise TypeError(f"coefficients takes one fit; got {type(fit).__name__}.")
    table, shape = nw.from_native(result.tidy(level)), (fit.sample.group_count, -1)
    values = np.stack(
        [
            table[name].to_numpy() if name in table.columns else np.full(len(table), np.nan)
            for name in ("conf_low", "estimate", "conf_high")
        ]
    ).reshape(3, *shape)
    if fit.groups is None:
        columns = (
            get_columns_by_term(fit.sample.design) if fit.sample.design.names == fit.terms else None
        )
        default = range(_find_term_index(fit, None), len(fit.terms))
        indices = list(default if term is None else find_names(fit.terms, term, columns))[::-1]
        ax = prepare_axes(
            ax, "Estimate" + f", with {level:.0%} interval" * fit.estimator.has_covariance, ""
        )
        _draw_intervals(ax, values[:, 0, indices], [fit.terms[j] for j in indices])
        ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
        return ax

    j = _find_term_index(fit, term)
    is_usable = np.isfinite(values[1, :, j]) & (fit.estimates.status != Status.NOT_CONVERGED)
    order = np.flatnonzero(is_usable)[values[1, is_usable, j].argsort()]
    has_labels, values = len(order) <= _MAX_LABELS, values[:, order, j]
    label = fit.terms[j] + ", shrunken" * isinstance(result, Shrunk)
    ax = prepare_axes(ax, label, "" if has_labels else "Rank")
    if len(order) <= _MAX_INTERVALS:
        _draw_intervals(ax, values, list(map(str, fit.groups[order])) if has_labels else None)
    else:
        _draw_ranked_band(ax, values, level)
    # The wide intervals of a few small groups would dominate the axis range.
    if len(widths := (values[2] - values[0])[np.isfinite(values[2] - values[0])]):
        _crop_axis(ax, ax.set_xlim, values[1], np.median(widths))
    return ax


def _draw_intervals(ax: Axes, values: np.ndarray, labels: list[str] | None) -> None:
    (low, estimate, high), ranks = values, np.arange(1, values.shape[1] + 1)
    is_bounded = np.isfinite(low + high)
    width = 1.5 if labels else 0.8
    ax.hlines(ranks[is_bounded], low[is_bounded], high[is_bounded], alpha=0.6, linewidth=width)
    ax.plot(estimate, ranks, "o", color="C1", markersize=4 if labels else 2)
    # Unmarked, the estimates without an interval would look the most precise.
    ax.hlines(
        ranks[~is_bounded], 0, 1, "0.8", "dotted", transform=ax.get_yaxis_transform(), zorder=0
    )
    if labels:
        ax.set_yticks(ranks, labels, parse_math=False)
        ax.set_ylim(0.4, len(ranks) + 0.6)


def _draw_ranked_band(ax: Axes, values: np.ndarray, level: float) -> None:
    (low, estimate, high), ranks = values, np.arange(values.shape[1])
    shown = np.unique(np.linspace(0, ranks[-1], MAX_POINTS).astype(int))
    ax.plot(estimate[shown], shown + 1, color="C1", label=f"{len(ranks):,} estimates")
    bins = np.array_split(ranks[np.isfinite(low + high)], _BAND_BINS)
    if len(bins[-1]):
        centers = [rows.mean() for rows in bins]
        ends = (
            estimate
            + np.interp(ranks, centers, [np.median((end - estimate)[rows]) for rows in bins])
            for end in (low, high)
        )
        label = f"Typical {level:.0%} interval"
        ax.fill_betweenx(
            shown + 1, *(end[shown] for end in ends), alpha=0.25, linewidth=0, label=label
        )
    ax.legend(frameon=False, loc="center left")


def funnel(
    fit: Fit, term: str | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Plot each group's estimate against its precision (a funnel plot).

    If the groups share one coefficient, about `level` of them lie within the limits. Standard
    errors are moderated as in `shrink`, because a small group's is often severely underestimated.
    A note counts the extreme estimates that the axis leaves out.

    Args:
        fit: A fit with `by=`.
        term: The coefficient to plot. Defaults to the first term other than the intercept.
        level: The coverage of the limits around the precision-weighted mean.
        ax: The Matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `fit` has fewer than two groups, or no term named `term`.

    Example:
        >>> import jaxreg
        >>> from matplotlib.figure import Figure
        >>> data = {"g": list("aaaabbbb"), "x": [1.0, 2, 3, 4] * 2, "y": [2.0, 5, 5, 9, 1, 3, 2, 4]}
        >>> ax = jaxreg.plot.funnel(jaxreg.ols("y ~ x", data, by="g"), ax=Figure().subplots())
        >>> ax.collections[0].get_offsets()[:, 1].round(2).tolist()
        [2.1, 0.8]
    """
    is_usable, j = find_usable_estimates(fit, "funnel"), _find_term_index(fit, term)
    variance = estimate_moderated_covariance(fit).covariance[:, j, j]
    is_used = is_usable[:, j] & (variance > 0)
    estimate, precision = fit.estimates.coef[is_used, j], variance[is_used] ** -0.5
    pooled_estimate = np.average(estimate, weights=precision**2)
    ax = prepare_axes(ax, "Precision (1 / moderated standard error)", fit.terms[j])
    draw_scatter(ax, precision, estimate, alpha=0.5)
    if len(estimate) > MAX_POINTS:
        ax.set_title(
            f"A sample of {MAX_POINTS:,} groups", loc="left", fontsize="small", color="0.4"
        )
    grid = np.geomspace(precision.min(), precision.max(), 200)
    margin = special.ndtri((1 + level) / 2) / grid
    ax.axhline(pooled_estimate, color="C1", label=f"Common value {pooled_estimate:.4g}")
    ax.plot(
        grid,
        pooled_estimate + margin,
        "--",
        color="C0",
        label=f"{level:.0%} limits if groups are alike",
    )
    ax.plot(grid, pooled_estimate - margin, "--", color="C0")
    if len(estimate) > _MAX_LABELS:
        _crop_axis(ax, ax.set_ylim, estimate)
    ax.legend(frameon=False)
    return ax


def _find_term_index(fit: Fit, term: Any) -> int:
    """Return the index of `term`, or by default of the first term other than the intercept."""
    if term is None:
        return int(fit.terms[0] == "Intercept" and len(fit.terms) > 1)
    return find_names(fit.terms, term)[0]


def _crop_axis(ax: Axes, set_limits: Any, values: np.ndarray, min_margin: float = 0) -> None:
    """Limit an axis to `values` and a margin. Of many, crop 1% at each end, and count those."""
    tail = 0.01 * (len(values) > _MAX_LABELS)
    low, high = np.quantile(values, [tail, 1 - tail])
    if (margin := max((high - low) / 4, min_margin)) > 0:
        low, high = low - margin, high + margin
        set_limits(low, high)
        if count := np.count_nonzero((values < low) | (values > high)):
            note = f"{count:,} of {len(values):,} estimates lie outside the axis range"
            ax.set_title(note, loc="right", fontsize="small", color="0.4")
