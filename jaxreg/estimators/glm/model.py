"""Generalized linear models on a data frame."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxreg.data.model_spec import ColumnRoles
from jaxreg.estimators.glm.fitting import GLMFit, fit_glm
from jaxreg.estimators.least_squares import warn_about_fit
from jaxreg.estimators.reweighted import GroupedInput
from jaxreg.formula.expression import Name, parse_expression, walk
from jaxreg.formula.parse import Offset
from jaxreg.kernels.glm.families import parse_family
from jaxreg.kernels.status import JaxregWarning


def glm(
    formula: str,
    data: Any,
    family: str = "poisson",
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    vcov: str | None = None,
    cluster: str | Sequence[str] | None = None,
    *,
    offset: str | None = None,
    lags: int | None = None,
    order: str | None = None,
    df: str = "effective",
    panel: tuple[str, str] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> GLMFit:
    """Fit a generalized linear model by maximum likelihood, or one for each group.

    Args:
        formula: The outcome and the linear index, as for `ols`: `"trade ~ log(km) | origin"`.
        data: A pandas, Polars or Arrow table, or a dict of columns. With `by`, also a Dask
            DataFrame.
        family: "poisson" or "gamma", with a log link; "logit" or "probit". A Poisson outcome need
            not be a count, and a binary one may be a share.
        by: The columns whose combinations are fitted separately.
        weights: A column of weights. Rows of weight zero are dropped.
        vcov: The covariance type, with the choices and the default of `ols`.
        cluster: One or two columns, for clustered errors, as in `ols`.
        offset: A column or an expression, such as "log(population)", whose coefficient is one.
        lags: With `vcov="NW"`, the maximum lag. The default is that of `ols`.
        order: With `vcov="NW"`, the time column. The default is the row order.
        df: "effective" for each estimate's own degrees of freedom under robust errors, or
            "conventional" for rows minus terms, or clusters minus one.
        panel: The unit and time columns, for `lag(x, 1)`, `lead` and `diff` in `formula`.
        functions: Additional elementwise functions that the formula may call, by name.

    Returns:
        A `GLMFit`. Rows that are predicted perfectly are left out, with a `JaxregWarning`.

    Raises:
        ValueError: If the outcome is outside the family's range, or an option is invalid.
        TypeError: If an argument has an unsupported type.

    Example:
        >>> glm("y ~ x", {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}, "poisson").predict({"x": [0, 1]})
        array([2., 6.])
    """
    likelihood = parse_family(family)
    if not isinstance(offset, str | None):
        raise TypeError(f"offset= takes the name of a column; got a {type(offset).__name__}.")
    roles = ColumnRoles.from_arguments(by, weights, cluster, order, panel, can_absorb_slopes=True)
    source, inputs = GroupedInput(data, roles, "glm"), []
    if offset is not None:
        inputs = [
            Offset(
                offset, Name(offset) if offset in source.frame.names else parse_expression(offset)
            )
        ]
    reserved = [
        leaf.name for factor in inputs for leaf in walk(factor.node) if isinstance(leaf, Name)
    ]
    parsed = replace(roles.parse(formula, source.frame, reserved), inputs=tuple(inputs))
    covariance = roles.parse_covariance(vcov, lags, df, parsed)
    fit = source.fit(
        parsed, covariance, functions, partial(fit_glm, family=likelihood, covariance=covariance)
    )
    if count := fit.count_separated_rows():
        message = f"Left out {count:,} separated row(s), which the model predicts perfectly."
        warnings.warn(message, JaxregWarning, 2)
    warn_about_fit(fit)
    return fit
