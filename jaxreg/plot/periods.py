"""The plot of an event study's coefficients by period."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxreg.plot.canvas import prepare_axes
from jaxreg.postestimation.terms import find_columns, get_columns_by_term
from jaxreg.results.estimates import compute_t_tests
from jaxreg.results.fit import Fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def event_study(
    fit: Fit, term: str | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Plot the coefficients of an `i(period, treated, ref=...)` term, with confidence intervals.

    A reference period is a hollow point at zero, unless it is a code far outside the others.

    Args:
        fit: A fit without `by=`.
        term: The term as the formula writes it. Defaults to the first `i(...)`.
        level: The confidence level of the pointwise intervals.
        ax: The Matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `fit` has groups, or no such term.

    Example:
        >>> import jaxreg
        >>> from matplotlib.figure import Figure
        >>> data = {"t": [1, 2, 3] * 2, "d": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2, 1, 2, 6]}
        >>> data = {name: column * 2 for name, column in data.items()} | {"e": [0] * 6 + [1] * 6}
        >>> fit = jaxreg.ols("I(y + e) ~ i(t, d, ref=2) | d + t", data)
        >>> jaxreg.plot.event_study(fit, ax=Figure().subplots()).lines[1].get_ydata().round(2) + 0
        array([0., 3.])
    """
    if not isinstance(fit, Fit) or fit.groups is not None:
        raise ValueError(f"event_study takes one fit without by=; got {type(fit).__name__}.")
    design = fit.sample.design
    terms = get_columns_by_term(design)
    candidates = [
        (terms[factor.text], categories)
        for factor, categories in design.categories.items()
        if categories.coding.references is not None and factor.text in terms
        if term is None or find_columns(design, term) == terms[factor.text]
    ]
    if not candidates:
        raise ValueError(
            f"event_study needs a term such as i(year, treated, ref=2005); got {list(terms)}."
        )
    columns, categories = candidates[0]
    levels, references, retained = (
        categories.levels,
        categories.reference_indices,
        categories.retained,
    )
    if retained is None:
        references, retained = np.split(np.arange(len(levels)), [len(levels) - len(columns)])
    if len(retained) != len(columns) or not columns:
        raise ValueError(
            "event_study needs a numeric second argument in i(), with one column per period."
        )
    is_numeric = levels.dtype.kind in "iufM"
    x = levels if is_numeric else np.arange(len(levels))
    low, high = x[retained].min(), x[retained].max()
    if len(columns) > 1:
        references = references[
            (x[references] >= low - (high - low)) & (x[references] <= high + (high - low))
        ]
    estimates = fit.estimates
    tests = compute_t_tests(estimates.coef, estimates.se, fit.term_df, level)
    estimate, *limits = (tests[name][0, columns] for name in ("estimate", "conf_low", "conf_high"))

    period = fit.terms[columns[0]].partition("::")[0]
    ax = prepare_axes(ax, period, f"Effect on {fit.sample.outcome.text}, with {level:.0%} interval")
    ax.axhline(0, color="0.7", linewidth=0.8)
    ax.vlines(x[retained], *limits, color="C0")
    ax.plot(x[retained], estimate, "o", color="C0")
    ax.plot(x[references], np.zeros(len(references)), "o", color="C0", markerfacecolor="white")
    if not is_numeric:
        ax.set_xticks(x, list(map(str, categories.labels)), parse_math=False)
    elif levels.dtype.kind != "M" and not (levels % 1).any():
        ax.locator_params(axis="x", integer=True)
    return ax
