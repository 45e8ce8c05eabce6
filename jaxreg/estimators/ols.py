"""Least squares on a data frame."""

__lazy_modules__ = [
    "jaxreg.estimators.outcomes",
    "jaxreg.partitioned.problem",
    "jaxreg.partitioned.shuffled_fit",
]

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxreg.data.model_spec import ColumnRoles
from jaxreg.estimators.least_squares import fit_problem, fit_sample, read_model, warn_about_fit
from jaxreg.estimators.outcomes import fit_outcomes
from jaxreg.partitioned.base import PartitionedData
from jaxreg.partitioned.dispatch import (
    as_partitioned,
    can_shuffle,
    check_covariance,
    open_partitions,
)
from jaxreg.partitioned.problem import PartitionedProblem
from jaxreg.partitioned.shuffled_fit import fit_shuffled
from jaxreg.results.fit import Fit
from jaxreg.runtime.threads import run_in_worker, use_float64


def ols(
    formula: str,
    data: Any,
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    vcov: str | None = None,
    cluster: str | Sequence[str] | None = None,
    *,
    outcomes: Sequence[str] | None = None,
    lags: int | None = None,
    order: str | None = None,
    df: str = "effective",
    panel: tuple[str, str] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> Fit:
    """Fit a linear regression, or one for each group.

    Args:
        formula: Such as `"log(wage) ~ educ + I(exper**2) + C(region)"`. Fixed effects to
            absorb follow a bar: `"y ~ x | firm + state^year"`, or with a trend per state,
            `"y ~ x | firm + state[year]"`.
        data: A pandas, Polars or Arrow table, or a dict of columns. For data larger than memory,
            a PyArrow dataset or a Dask DataFrame.
        by: The columns whose combinations are fitted separately.
        weights: A column of precision weights. Rows of weight zero are dropped.
        vcov: "iid" or "HC0" to "HC3", case-insensitive. The default is "HC3", or "HC1" with
            several sets of fixed effects. "NW" or "HAC" gives Newey-West errors. With `cluster`,
            "CR1" (the default) or "CR3", the cluster jackknife.
        cluster: One or two columns, or interactions such as "state^year", for clustered errors.
        outcomes: Columns to fit on one design, for a formula without a left side: `"~ x + z"`.
            They are groups of the fit, with the key `outcome`, and each uses the rows that it has.
        lags: With `vcov="NW"`, the maximum lag of the Bartlett kernel, in fitted periods. The
            default for n periods is `floor(1.3 * sqrt(n))`.
        order: With `vcov="NW"`, the time column. The default is the row order; fixed effects
            require it. Scores that share a period are summed first: Driscoll-Kraay errors.
        df: "effective" for each estimate's own degrees of freedom under robust errors, or
            "conventional" for rows minus terms, or clusters minus one.
        panel: The unit and time columns, for `lag(x, 1)`, `lead` and `diff` in `formula`.
        functions: Additional elementwise functions that the formula may call, by name.

    Returns:
        A `Fit`. A group with a numerical problem gets NaN, a `status` and a `JaxregWarning`.

    Raises:
        ValueError: If the formula, a column or a combination of options is invalid.
        TypeError: If an argument has an unsupported type.

    Example:
        >>> data = {"x": [0, 1, 2, 3] * 2, "y": [1, 3, 4, 8, 2, 1, 1, 0], "g": list("aaaabbbb")}
        >>> ols("y ~ x", data, by="g").coef.round(2)
        array([[ 0.7,  2.2],
               [ 1.9, -0.6]])
    """
    roles = ColumnRoles.from_arguments(by, weights, cluster, order, panel, can_absorb_slopes=True)
    if outcomes is not None:
        arguments = formula, data, roles, outcomes, (vcov, lags, df), functions or {}
        fit: Fit = run_in_worker(lambda: fit_outcomes(*arguments))
    elif (partitions := as_partitioned(data)) is not None:
        fit = _fit_partitions(formula, partitions, roles, (vcov, lags, df), functions or {})
    else:
        # A worker thread has float64 enabled, whatever the caller's JAX settings.
        fit = run_in_worker(
            lambda: fit_sample(*read_model(formula, data, roles, functions, vcov, lags, df))
        )
    warn_about_fit(fit)
    return fit


def _fit_partitions(
    formula: str,
    partitions: PartitionedData,
    roles: ColumnRoles,
    covariance_arguments: tuple[Any, Any, Any],
    functions: Any,
) -> Fit:
    schema_frame = partitions.get_schema_frame()
    parsed = roles.parse(formula, schema_frame)
    covariance = roles.parse_covariance(*covariance_arguments, parsed)
    check_covariance(covariance)
    if not can_shuffle(partitions, roles):
        for is_requested, feature in (
            (parsed.slopes, "varying slopes"),
            (
                parsed.effects[1:] and covariance.needs_row_leverage,
                f"vcov={covariance.kind!r} with several sets of fixed effects",
            ),
        ):
            if is_requested:
                raise ValueError(
                    f"A dataset, or a Dask DataFrame without by=, does not support {feature}."
                )
    partitions, reader = open_partitions(partitions, parsed, roles, functions)
    if can_shuffle(partitions, roles):
        return fit_shuffled(partitions, reader, lambda sample: [fit_sample(sample, covariance)])[0]
    with use_float64():
        return fit_problem(
            PartitionedProblem.from_partitions(partitions, reader, schema_frame.backend), covariance
        )
