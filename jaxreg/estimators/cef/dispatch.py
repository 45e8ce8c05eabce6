"""Nonparametric estimation of the conditional expectation function (CEF)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxreg.data.model_spec import ColumnRoles
from jaxreg.estimators.cef.binscatter import fit_bins
from jaxreg.estimators.cef.cells import fit_cells
from jaxreg.estimators.cef.grid import CellGrid
from jaxreg.estimators.cef.neural import fit_neural
from jaxreg.estimators.cef.splines import add_splines
from jaxreg.estimators.least_squares import fit_sample, read_model, warn_about_fit
from jaxreg.kernels.network import TrainingConfig
from jaxreg.results.fit import Fit
from jaxreg.runtime.threads import run_in_worker

_METHODS = ("spline", "cells", "bins", "neural")


def cef(
    formula: str,
    data: Any,
    method: str = "spline",
    weights: str | None = None,
    vcov: str | None = None,
    cluster: str | Sequence[str] | None = None,
    *,
    lags: int | None = None,
    order: str | None = None,
    df: str = "effective",
    interactions: bool | None = None,
    bins: Any = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    **training: int,
) -> Fit:
    """Estimate the mean of the outcome given the variables, for `predict` and `avg_slopes`.

    Args:
        formula: The outcome and the variables: `"y ~ x + z"`.
        data: A pandas, Polars or Arrow table, or a dict of columns.
        method: "spline" for a sum of splines; "cells" for means within each combination
            of values; "bins" for means within bins; "neural" for a network, with many variables.
        weights: A column of precision weights.
        vcov: "iid", "HC0" to "HC3" or "NW", as in `ols`.
        cluster: One or two columns, for clustered errors, as in `ols`.
        lags: With `vcov="NW"`, the maximum lag. The default is that of `ols`.
        order: With `vcov="NW"`, the time column. The default is the row order.
        df: "effective" for each estimate's own degrees of freedom under robust errors, or
            "conventional" for rows minus terms, or clusters minus one.
        interactions: Whether every pair of variables interacts, or none. By default the data
            select the pairs. To require one pair, write `x*z`.
        bins: For "bins", a number of quantile bins or a list of edges for the first numeric
            variable, or a dict of these by variable. Variables that are not binned, and do not
            interact with one that is, are additive controls.
        functions: Additional elementwise functions that the formula may call, by name.
        **training: For "neural": `width=32`, `depth=2`, `folds=5`, `max_steps=4000`, `seed=0`.

    Returns:
        A `Fit` whose coefficients are cell means or spline coefficients. For "neural" they are
        those of the spline correction to the network.

    Raises:
        ValueError: If `method`, `bins` or a training value is invalid, `formula` has no variable,
            or "cells" or "neural" is given fixed effects, `poly` or `bs`.
        TypeError: If a keyword in `training` is unknown, or `method` is not "neural".

    Example:
        >>> cef("y ~ x", {"x": [0, 0, 1, 1, 2, 2], "y": [0, 2, 4, 6, 5, 7]}, "cells").coef
        array([1., 5., 6.])
    """
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, not {method!r}.")
    for name, value in training.items():
        if name not in TrainingConfig._fields or method != "neural":
            raise TypeError(f"cef with method={method!r} takes no {name}=.")
        if not isinstance(value, int) or value < {"folds": 2, "seed": 0}.get(name, 1):
            raise ValueError(f"{name} must be a positive integer (2 or more folds), not {value!r}.")
    if bins is not None and method != "bins":
        raise ValueError(f'bins= goes with method="bins"; got method={method!r}.')
    is_additive = method in ("spline", "bins")
    roles = ColumnRoles.from_arguments(
        None, weights, cluster, order, can_absorb=is_additive, can_group=False
    )
    sample, covariance = read_model(formula, data, roles, functions, vcov, lags, df)
    design = sample.design
    factors = list(dict.fromkeys(factor for term in design.terms for factor in term))
    if not factors:
        raise ValueError(f"The formula {formula!r} has no variable to condition on.")
    if not is_additive and (sample.effects or any(design.get_expansion(f.node) for f in factors)):
        raise ValueError(f"method={method!r} takes plain variables: no fixed effects, poly or bs.")

    def fit_model() -> Fit:
        if method == "spline":
            fit = fit_sample(add_splines(sample, covariance, interactions=interactions), covariance)
            return replace(fit, estimator=replace(fit.estimator, name="CEF by splines"))
        if method == "neural":
            return fit_neural(
                sample, factors, covariance, TrainingConfig(**training), interactions=interactions
            )
        if method == "bins":
            return fit_bins(sample, factors, covariance, bins, interactions=interactions)
        grid, cells = CellGrid.from_sample(sample, factors, None, binned=False)
        return fit_cells(grid, cells, covariance, "CEF by cells")

    fit = run_in_worker(fit_model)
    warn_about_fit(fit)
    return fit
