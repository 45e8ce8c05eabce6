"""Two-stage least squares on arrays."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxreg.arrays.absorption import as_effect_ids
from jaxreg.arrays.batch import as_array, as_weights
from jaxreg.arrays.dispatch import warn_if_numpy
from jaxreg.arrays.linear import as_cluster_ids, solve_ols
from jaxreg.arrays.projection import residualize
from jaxreg.arrays.row_groups import RowGroups, cast_inputs, get_batch_shape, make_probe_outcome
from jaxreg.kernels.linalg import get_diagonal
from jaxreg.kernels.status import Status
from jaxreg.kernels.tolerances import get_weak_instrument_threshold
from jaxreg.runtime.jax_config import use_kernel_config
from jaxreg.runtime.namespace import get_namespace, matmul, stop_gradient


class IVResult(eqx.Module):
    """The result of `iv`. With `groups=`, the last batch axis indexes the groups.

    Attributes:
        coef: Coefficients, `(*batch, k)`; NaN where the instruments do not identify one.
        rss: Weighted sum of the squared structural residuals, `y - X @ coef`. It and `se` are
            NaN if an endogenous column is not identified.
        f_statistic: The smallest classical first-stage F of a column, given the other columns.
            It is NaN if the first stage has no residual degrees of freedom.
        status: A `Status` code. With `WEAK_INSTRUMENTS`, `se` gives no valid t interval.
        se: Standard errors, `(*batch, k)`; None unless `vcov=` or `cluster=` was passed.
        vcov: Covariance matrix of `coef`, `(*batch, k, k)`; None whenever `se` is.

    Example:
        >>> z = np.arange(1.0, 9)[:, None]
        >>> int(iv(z + np.cos(z), z, 2 * z[:, 0]).status)
        0
    """

    coef: Float[Array | np.ndarray, "*batch k"]
    rss: Float[Array | np.ndarray, "*batch"]
    f_statistic: Float[Array | np.ndarray, "*batch"]
    status: Int[Array | np.ndarray, "*batch"]
    se: Float[Array | np.ndarray, "*batch k"] | None
    vcov: Float[Array | np.ndarray, "*batch k k"] | None


@use_kernel_config()
def iv(
    X: Float[ArrayLike, "*batch n k"],
    Z: Float[ArrayLike, "*batch n m"],
    y: Float[ArrayLike, "*batch n"],
    *,
    weights: Float[ArrayLike, "*batch n"] | None = None,
    groups: Int[ArrayLike, "*batch n"] | None = None,
    num_groups: int | None = None,
    vcov: str | None = None,
    cluster: Int[ArrayLike, "*batch n"] | tuple[ArrayLike, ArrayLike] | None = None,
    absorb: Int[ArrayLike, "*batch n"] | tuple[ArrayLike, ...] | None = None,
    num_levels: int | tuple[int, ...] | None = None,
) -> IVResult:
    """Fit `y` on `X` by two-stage least squares, for each problem in a batch.

    Args:
        X: Regressors. No intercept is added.
        Z: All the instruments, including the exogenous columns of `X`.
        y: Outcomes.
        weights: Weights of the rows. A row of weight zero is excluded.
        groups: An id per row, for one fit per id, as in `ols`.
        num_groups: The number of groups. Required if `groups` is traced.
        vcov: The covariance type, as in `ols`, to also get `se` and `vcov`.
        cluster: An integer id per row, or a tuple of two such arrays, for clustered errors.
        absorb: Integer ids per row, or a tuple of such arrays, for fixed effects in each problem.
        num_levels: For each array in `absorb`, a bound on its ids. Required if they are traced.

    Returns:
        An `IVResult`, differentiable with respect to `X`, `Z`, `y` and `weights`.

    Raises:
        TypeError: If an array is not real-valued, or ids are not integer.
        ValueError: If `Z` has fewer columns than `X`, or an argument is invalid as in `ols`.

    Example:
        >>> z = np.arange(1.0, 9)[:, None]
        >>> iv(z + np.cos(z), z, 2 * z[:, 0]).coef.round(1)
        array([1.9])
    """
    layout = RowGroups.from_arguments(groups, num_groups)
    absorb, cluster = as_effect_ids(absorb, num_levels)[0] or None, as_cluster_ids(cluster) or None
    data = as_array("X", X), as_array("Z", Z), as_array("y", y), as_weights(weights)
    xp, (regressors, instruments, outcome, row_weights) = cast_inputs(
        data, (layout.ids, cluster, absorb)
    )
    shape = get_batch_shape(
        [regressors, instruments], (outcome, row_weights, layout.ids, cluster, absorb)
    )
    k, extra_count = regressors.shape[-1], instruments.shape[-1] - regressors.shape[-1]
    if extra_count < 0:
        raise ValueError(
            f"Too few instruments: Z has {instruments.shape[-1]} columns and X has {k}. Z must "
            "include the exogenous columns of X."
        )
    options: dict[str, Any] = layout.options | {"absorb": absorb, "num_levels": num_levels}
    columns = xp.moveaxis(xp.broadcast_to(regressors, (*shape, k)), -1, 0)
    errors = residualize(instruments, columns, weights=row_weights, **options)
    if row_weights is not None:
        errors = xp.where(
            xp.broadcast_to(row_weights, errors.shape) == 0, xp.nan_to_num(errors), errors
        )
    fitted = xp.moveaxis(columns - errors, 0, -1)
    second_stage = solve_ols(fitted, outcome, row_weights, None, None, **options)
    coef = layout.expand(xp.moveaxis(xp.nan_to_num(second_stage.coef), -1, 0))
    # With this outcome the coefficients stay the same, and the residuals are the structural ones.
    adjusted = xp.broadcast_to(outcome, shape) - (errors * coef).sum(0)
    fit = solve_ols(fitted, adjusted, row_weights, vcov, cluster, **options)

    def sum_weighted(values: Any) -> Any:
        weights = 1 if row_weights is None else xp.broadcast_to(row_weights, values.shape)
        return xp.moveaxis(
            layout.sum(stop_gradient(xp.where(weights > 0, values * weights, 0))), 0, -1
        )

    gram = xp.stack([sum_weighted(errors * column[None]) for column in errors], -1)
    probe = make_probe_outcome(xp.broadcast_to(outcome, shape))
    constants = jax.tree.map(stop_gradient, (instruments, fitted, row_weights))
    first_stage, probe_fit = (
        solve_ols(design, probe, constants[2], "iid", None, **options) for design in constants[:2]
    )
    with np.errstate(all="ignore"):
        f_statistic = _compute_f_statistic(first_stage, probe_fit, gram)
    threshold = get_weak_instrument_threshold(first_stage.rank - second_stage.rank)
    is_weak = (fit.status == Status.OK) & ~(f_statistic >= threshold)
    status = xp.where(is_weak, np.int8(Status.WEAK_INSTRUMENTS), fit.status)
    warn_if_numpy(status)
    # Without the coefficient of an endogenous column, the structural residuals are unknown.
    is_endogenous = get_diagonal(gram) > np.finfo(gram.dtype).eps * sum_weighted(columns**2)
    is_unknown = (xp.isnan(fit.coef) & is_endogenous).any(-1)
    rss, se, covariance = jax.tree.map(
        lambda a: xp.where(is_unknown[..., *[None] * (a.ndim - is_unknown.ndim)], np.nan, a),
        (fit.rss, fit.se, fit.vcov),
    )
    f_statistic = xp.where(xp.isnan(fit.coef).any(-1), np.nan, f_statistic)
    return IVResult(fit.coef, rss, f_statistic, status, se, covariance)


def _compute_f_statistic(first_stage: Any, second_stage: Any, error_gram: Any) -> Any:
    """Return the smallest F of a column's part that the other fitted columns do not explain."""
    xp, variances = get_namespace(error_gram), get_diagonal(second_stage.vcov)
    directions = second_stage.vcov / variances[..., None]
    signal = (second_stage.rss / second_stage.df)[..., None] / variances
    noise = (matmul(directions, error_gram) * directions).sum(-1)
    ratio = xp.where(noise <= 0, np.inf, signal / noise).min(-1)
    excluded_count = first_stage.rank - second_stage.rank + 1
    return xp.where(first_stage.df > 0, ratio * first_stage.df / excluded_count, np.nan)
