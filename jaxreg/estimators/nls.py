"""Nonlinear least squares on a data frame."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles, read_sample
from jaxreg.data.sample import Sample
from jaxreg.data.variables import take_rows
from jaxreg.estimators.least_squares import warn_about_fit
from jaxreg.estimators.nonlinear.fitting import fit_curve
from jaxreg.estimators.nonlinear.options import NonlinearOptions
from jaxreg.formula.curve import make_call_formula, parse_curve
from jaxreg.formula.parse import Formula
from jaxreg.kernels.nonlinear.loss import check_loss_scale, get_default_scale, parse_loss
from jaxreg.kernels.status import JaxregWarning
from jaxreg.partitioned.dispatch import (
    as_partitioned,
    check_covariance,
    open_partitions,
    require_shuffle,
)
from jaxreg.partitioned.shuffled_fit import fit_shuffled
from jaxreg.results.fit import Fit
from jaxreg.runtime.threads import run_in_worker

_ELEMENTWISE_CHECK_ROWS = 64


def nls(
    formula: str | Callable[..., Any],
    data: Any,
    params: Sequence[str] | None = None,
    start: Mapping[str, Any] | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    optimizer: Any = None,
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    vcov: str | None = None,
    cluster: str | Sequence[str] | None = None,
    *,
    loss: str = "squared",
    loss_scale: float | None = None,
    sigma: str | None = None,
    fixed: Mapping[str, float] | None = None,
    shared: str | Sequence[str] = (),
    lags: int | None = None,
    order: str | None = None,
    df: str = "effective",
    outcome: str | None = None,
    max_steps: int | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> Fit:
    """Fit a model that is nonlinear in its parameters, or one for each group.

    Args:
        formula: Such as `"weight ~ A / (1 + exp((m - Time) / s))"`, in ordinary arithmetic. Fixed
            effects to absorb follow a bar. Or an elementwise `jax.numpy` function whose arguments
            are named after columns and parameters, with `outcome=`.
        data: A pandas, Polars or Arrow table, or a dict of columns. With `by`, also a Dask
            DataFrame.
        params: The parameters that get automatic starting values.
        start: Starting values of the other parameters: a number, or one per group in sorted order.
        bounds: `(lower, upper)` by parameter name, with None for no bound.
        optimizer: Any optax optimizer. The default is `levenberg_marquardt()`.
        by: The columns whose combinations are fitted separately.
        weights: A column of precision weights.
        vcov: "iid", "HC0" to "HC3" or "NW", as in `ols`.
        cluster: One or two columns, for clustered errors, as in `ols`.
        loss: "squared"; "huber", "soft_l1" or "cauchy", which resist outliers; or "poisson".
        loss_scale: The weighted residual at which a robust loss departs from the square. The
            default is estimated for each group.
        sigma: A column of known standard deviations, instead of `weights`. Unless `vcov` is
            robust, the standard errors then do not depend on the residuals.
        fixed: Constant values of names in the formula. They are not among the fit's terms.
        shared: The parameters that all groups of `by` have in common.
        lags: With `vcov="NW"`, the maximum lag. The default is that of `ols`.
        order: With `vcov="NW"`, the time column. The default is the row order.
        df: "effective" for each estimate's own degrees of freedom under robust errors, or
            "conventional" for rows minus terms, or clusters minus one.
        outcome: The left side of the formula, if `formula` is a function.
        max_steps: The step limit per descent. The default is 1,000, or 20,000 for optimizers
            other than Levenberg-Marquardt.
        functions: Additional elementwise functions that the formula may call, by name.

    Returns:
        A `Fit` whose terms are the names in `params` and then those in `start`. A group that does
        not converge gets the status "not_converged" and a `JaxregWarning`.

    Raises:
        ValueError: If no parameter is named, one is named twice, or the formula, a column or an
            option is invalid.
        TypeError: If only one of a callable `formula` and `outcome` is given, or an argument has
            an unsupported type.

    Example:
        >>> data = {"dose": [1, 2, 4, 8, 16, 32], "rate": [2.0, 3.4, 4.9, 6.7, 8.0, 8.9]}
        >>> nls("rate ~ top * dose / (half + dose)", data, params=["top", "half"]).coef.round(1)
        array([10.,  4.])
    """
    fixed, functions = _parse_fixed(fixed), dict(functions or {})
    shared = [shared] if isinstance(shared, str) else list(shared or ())
    names = _parse_parameter_names(params, start, fixed)
    start, bounds = _omit_names(start, fixed), _omit_names(bounds, fixed)
    loss = parse_loss(
        loss, loss_scale, has_sigma=sigma is not None, has_weights=weights is not None
    )
    if callable(formula) != (outcome is not None):
        raise TypeError(
            'Pass a formula such as "y ~ a * exp(b * x)", or a function and outcome=; got a '
            f"formula of type {type(formula).__name__} and outcome={outcome!r}."
        )
    text: Any = formula
    if callable(formula):
        text, model_function = make_call_formula(formula, str(outcome), [*names, *fixed])
        functions |= model_function
    if sigma is not None and not isinstance(sigma, str):
        raise TypeError(f"sigma= takes the name of a column; got a {type(sigma).__name__}.")
    roles = ColumnRoles.from_arguments(
        by, sigma or weights, cluster, order, weights_are_sigma=sigma is not None
    )
    partitions = as_partitioned(data)
    frame = Frame(data) if partitions is None else partitions.get_schema_frame()
    parsed, curve = parse_curve(text, names, functions, frame.names, fixed)
    if sigma and vcov is None and not roles.clusters:
        vcov = "iid"
    covariance = roles.parse_covariance(vcov, lags, df, parsed)
    options = NonlinearOptions.from_arguments(
        names, start, bounds, optimizer, max_steps, covariance
    )
    options = replace(
        options,
        loss=loss,
        loss_scale=_parse_loss_scale(loss, loss_scale, has_sigma=sigma is not None),
        has_sigma=sigma is not None,
        shared=_find_shared(shared, names),
    )
    _check_combination(options, parsed, roles, is_partitioned=partitions is not None)
    notes = [f"Standard deviations: {sigma}."] * bool(sigma)
    notes += [f"Fixed: {', '.join(f'{n} = {v:g}' for n, v in fixed.items())}."] * bool(fixed)
    notes += [f"Shared by all groups: {', '.join(shared)}."] * bool(shared)

    if shadowed := [name for name in (*names, *fixed) if name in frame.names]:
        warnings.warn(
            f"The columns {shadowed} are ignored: those names are parameters.", JaxregWarning, 2
        )

    def fit_nonlinear_sample(sample: Sample) -> list[Fit]:
        if curve.bound_calls and sample.keep.any():
            rows = np.resize(np.flatnonzero(sample.keep), 2 * _ELEMENTWISE_CHECK_ROWS)
            curve.check_elementwise(
                curve.compute_inputs(sample.design, take_rows(sample.rows.values, rows))
            )
        fit = fit_curve(sample, curve, options)
        # A partition's fit loses its rows, which the note on symmetries needs.
        symmetries = [] if partitions is None else [fit.symmetry_note]
        return [replace(fit, notes=(*notes, *fit.notes, *symmetries))]

    frame.hint = " If it is a parameter, name it in params= or start=."
    if partitions is None:
        (result,) = run_in_worker(
            lambda: fit_nonlinear_sample(read_sample(parsed, frame, roles, functions))
        )
    else:
        require_shuffle(partitions, roles, "nls")
        check_covariance(covariance)
        if any(value.ndim for value in options.start.values()):
            raise ValueError("On a Dask DataFrame, start= takes one number for each parameter.")
        (result,) = fit_shuffled(
            *open_partitions(partitions, parsed, roles, functions, frame.hint), fit_nonlinear_sample
        )
    result.sample.dropped.require_rows()
    warn_about_fit(result)
    return result


def _parse_fixed(fixed: Any) -> dict[str, float]:
    if fixed is not None and not hasattr(fixed, "keys"):
        raise TypeError(f'fixed= takes a dict, such as {{"top": 100}}; got {type(fixed).__name__}.')
    values = {} if fixed is None else dict(fixed)
    for name, value in values.items():
        if np.asarray(value).dtype.kind not in "iuf" or np.ndim(value) or not np.isfinite(value):
            raise TypeError(
                f"fixed[{name!r}] must be one finite number; got {value!r}. For a value per group, "
                "add it to the data as a column."
            )
    return {name: float(value) for name, value in values.items()}


def _omit_names(mapping: Any, names: Mapping[str, float]) -> Any:
    if not hasattr(mapping, "keys"):
        return mapping
    return {name: value for name, value in dict(mapping).items() if name not in names}


def _parse_loss_scale(loss: str, loss_scale: Any, *, has_sigma: bool) -> float | None:
    if loss_scale is None:
        return get_default_scale(loss, has_sigma=has_sigma)
    if np.ndim(loss_scale):
        raise TypeError(f"loss_scale= takes one number; got shape {np.shape(loss_scale)}.")
    check_loss_scale(np.asarray(loss_scale))
    return float(loss_scale)


def _find_shared(shared: list[str], names: list[str]) -> tuple[int, ...]:
    for name in shared:
        if name not in names:
            raise ValueError(f"shared= names {name!r}, but the parameters are {names}.")
    return tuple(index for index, name in enumerate(names) if name in shared)


def _check_combination(
    options: NonlinearOptions, parsed: Formula, roles: ColumnRoles, *, is_partitioned: bool
) -> None:
    """Raise for the combinations of options that have no method."""
    if parsed.effects and options.loss != "squared":
        raise ValueError(
            f"loss={options.loss!r} cannot absorb fixed effects; use by=, or a parameter per level."
        )
    if not options.shared:
        return
    if not roles.by:
        raise ValueError("shared= needs by=, the groups that share the parameters.")
    covariance = options.covariance
    for is_requested, feature in (
        (parsed.effects, "fixed effects"),
        (is_partitioned, "a dataset or a Dask DataFrame"),
        (covariance.is_two_way, "two cluster variables"),
        (covariance.kind in ("CR3", "NW"), f"vcov={covariance.kind!r}"),
    ):
        if is_requested:
            raise ValueError(f"shared= cannot be combined with {feature}.")


def _parse_parameter_names(params: Any, start: Any, fixed: Mapping[str, float]) -> list[str]:
    if not isinstance(start, Mapping | None) and not hasattr(start, "keys"):
        raise TypeError(f'start= takes a dict, such as {{"lam": 0.1}}; got {type(start).__name__}.')
    if isinstance(params, Mapping | set):
        raise TypeError(
            f"params= takes a list of names; got {type(params).__name__}. Pass starting values in "
            "start=."
        )
    param_names = [params] if isinstance(params, str) else [] if params is None else list(params)
    names = [*param_names, *(() if start is None else start.keys())]
    names = [name for name in names if not isinstance(name, str) or name not in fixed]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(
            'Name the parameters, as in params=["a", "b"] or start={"lam": 0.1}; '
            f"got the names {names!r}."
        )
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"The parameter {name!r} is named twice; put it in params= or start=.")
    return names
