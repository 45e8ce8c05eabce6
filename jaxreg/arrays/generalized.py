"""Generalized linear models on arrays."""

import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxreg.arrays.absorption import as_effect_ids
from jaxreg.arrays.batch import as_array, as_weights
from jaxreg.arrays.dispatch import warn_if_numpy
from jaxreg.arrays.linear import as_cluster_ids, solve_ols
from jaxreg.arrays.projection import project
from jaxreg.arrays.row_groups import RowGroups, cast_inputs, get_batch_shape, make_probe_outcome
from jaxreg.kernels.covariance.spec import parse_covariance_kind
from jaxreg.kernels.glm import irls
from jaxreg.kernels.glm.families import Family, parse_family
from jaxreg.kernels.glm.host import GlmProblem, solve_glm
from jaxreg.kernels.glm.tiled import solve_regular_groups
from jaxreg.kernels.grouping import factorize, group_rows
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.kernels.linalg import get_diagonal
from jaxreg.kernels.status import Status
from jaxreg.runtime.jax_config import use_kernel_config
from jaxreg.runtime.namespace import get_namespace, jit_portable, stop_gradient
from jaxreg.runtime.threads import run_in_worker


class GLMResult(eqx.Module):
    """The result of `glm`. With `groups=`, the last batch axis indexes the groups.

    Attributes:
        coef: Coefficients, `(*batch, k)`; NaN where one is not identified or would be infinite.
        deviance: Twice the log likelihood of the saturated model, less that of the fit.
        separated_count: The number of rows left out because they are predicted perfectly.
        status: A `Status` code; zero means that everything was estimated.
        se: Standard errors, `(*batch, k)`; None unless `vcov=` or `cluster=` was passed.
        vcov: Covariance matrix of `coef`, `(*batch, k, k)`; None whenever `se` is.

    Example:
        >>> int(glm(np.ones((4, 1)), np.array([0, 1, 1, 1]), "logit").separated_count)
        0
    """

    coef: Float[Array | np.ndarray, "*batch k"]
    deviance: Float[Array | np.ndarray, "*batch"]
    separated_count: Int[Array | np.ndarray, "*batch"]
    status: Int[Array | np.ndarray, "*batch"]
    se: Float[Array | np.ndarray, "*batch k"] | None
    vcov: Float[Array | np.ndarray, "*batch k k"] | None


@use_kernel_config()
def glm(
    X: Float[ArrayLike, "*batch n k"],
    y: Float[ArrayLike, "*batch n"],
    family: str,
    *,
    offset: Float[ArrayLike, "*batch n"] | None = None,
    weights: Float[ArrayLike, "*batch n"] | None = None,
    groups: Int[ArrayLike, "*batch n"] | None = None,
    num_groups: int | None = None,
    vcov: str | None = None,
    cluster: Int[ArrayLike, "*batch n"] | tuple[ArrayLike, ArrayLike] | None = None,
    absorb: Int[ArrayLike, "*batch n"] | tuple[ArrayLike, ...] | None = None,
    num_levels: int | tuple[int, ...] | None = None,
) -> GLMResult:
    """Fit a generalized linear model by maximum likelihood, for each problem in a batch.

    Derivatives by `X`, `y`, `offset` and `weights` come from the optimality condition. They are
    exact to the third order for `coef`, and to the first for `se`.

    Args:
        X: Regressors. No intercept is added.
        y: Outcomes. One outside the family's range gives its problem the status `INVALID_DATA`.
        family: "poisson" or "gamma", with a log link; "logit" or "probit".
        offset: A term of the linear index whose coefficient is one.
        weights: Weights of the rows. A row of weight zero is excluded.
        groups: An id per row, for one fit per id, as in `ols`.
        num_groups: The number of groups. Required if `groups` is traced.
        vcov: The covariance type, as in `ols`, to also get `se` and `vcov`.
        cluster: An integer id per row, or a tuple of two such arrays, for clustered errors.
        absorb: Integer ids per row, or a tuple of such arrays, for fixed effects in each problem.
        num_levels: For each array in `absorb`, a bound on its ids. Required if they are traced.

    Returns:
        A `GLMResult`. Numerical failures are reported per problem in its `status`.

    Raises:
        TypeError: If an array is not real-valued, or ids are not integer.
        ValueError: If `family` is unknown, or an argument is invalid as in `ols`.

    Example:
        >>> np.exp(glm(np.ones((4, 1)), np.array([0, 1, 1, 1]), "logit").coef).round(6)
        array([3.])
    """
    layout, (effects, level_counts) = (
        RowGroups.from_arguments(groups, num_groups),
        as_effect_ids(absorb, num_levels),
    )
    # JAX would truncate 64-bit NumPy ids.
    clusters = tuple(
        ids if isinstance(ids, jax.Array) else factorize(ids.ravel()).codes.reshape(ids.shape)
        for ids in as_cluster_ids(cluster)
    )
    ids, kind = (layout.ids, effects, clusters), parse_covariance_kind(vcov, len(clusters))
    row_weights = np.ones(()) if weights is None else as_weights(weights)
    data = (
        as_array("X", X),
        as_array("y", y),
        row_weights,
        as_array("offset", 0.0 if offset is None else offset),
    )
    xp, (regressors, *vectors) = cast_inputs(data, ids)
    shape = get_batch_shape([regressors], (*vectors, ids))
    vectors = [xp.broadcast_to(vector, shape) for vector in vectors]
    with np.errstate(all="ignore"):
        result = _fit_glm(
            parse_family(family), kind, layout.group_count, level_counts, regressors, vectors, ids
        )
    warn_if_numpy(result.status)
    return result


@partial(jit_portable, static_argnums=(0, 1, 2, 3))
def _fit_glm(
    family: Family,
    vcov: str | None,
    group_count: int | None,
    level_counts: Any,
    X: Any,
    vectors: Any,
    ids: Any,
) -> GLMResult:
    (y, weights, offset), xp, layout = vectors, get_namespace(X), RowGroups(ids[0], group_count)
    options = layout.options | {"absorb": ids[1] or None, "num_levels": level_counts or None}
    is_valid = family.is_valid(y) & xp.isfinite(y + offset) & (weights >= 0)
    is_invalid = layout.sum(~is_valid & (weights != 0)) > 0
    weights = xp.where(is_valid & ~layout.expand(is_invalid), weights, 0)
    y, offset = xp.where(is_valid, y, 1), xp.where(is_valid, offset, 0)

    def total(values: Any) -> Any:
        return layout.expand(layout.sum(values))

    def regress(X: Any, outcome: Any, weights: Any) -> Any:
        return project(X, outcome, weights=weights, **options)

    constant = irls.GlmRows(stop_gradient(y), stop_gradient(weights), stop_gradient(offset), total)
    if xp is np and not ids[1] and X.size and y.size:
        state = run_in_worker(partial(_solve_on_host, family, X, constant, layout))
    else:
        state = irls.initialize_state(family, constant)
        state = irls.iterate(
            family, constant, partial(regress, stop_gradient(X)), state, irls.MAX_STEPS
        )
    # At the optimum, a Newton step does not depend on its start to the first order. So two steps
    # from a constant carry the derivatives.
    rows = irls.GlmRows(y, xp.where(state.is_removed, 0, weights), offset, total)
    index = state.index
    if xp is not np or state.is_removed.any():
        index = regress(X, *irls.compute_working_values(family, rows, index)) + offset
    is_known = xp.isfinite(index)
    index, is_separated = xp.where(is_known, index, 0), state.is_removed & ~is_known & (weights > 0)
    rows = rows._replace(weights=xp.where(is_separated, 0, weights))
    outcome, working_weights = irls.compute_working_values(family, rows, index)
    fit = solve_ols(
        X, outcome, working_weights, None if vcov == "iid" else vcov, ids[2] or None, **options
    )
    covariance = fit.vcov
    if vcov == "iid":
        outcome, working_weights = irls.compute_working_values(
            family, rows, index, is_expected=True
        )
        outcome = outcome if family.has_dispersion else make_probe_outcome(y)
        classical = solve_ols(X, outcome, working_weights, vcov, None, **options)
        covariance = classical.vcov
        if not family.has_dispersion:
            covariance = covariance * (classical.df / classical.rss)[..., None, None]

    # A restored row must still be at its boundary.
    is_moved = (
        state.is_removed
        & is_known
        & ~family.find_boundary_rows(y, index, total(weights * y) / total(weights), 1e-3)
    )
    is_failed = layout.sum((~state.is_done | is_moved) & (weights > 0)) > 0
    separated_count = layout.sum(is_separated).astype(np.int32)
    status = fit.status
    for mask, code in (
        ((separated_count > 0) & xp.isnan(fit.coef).any(-1), Status.SEPARATED),
        (is_failed, Status.NOT_CONVERGED),
        (is_invalid, Status.INVALID_DATA),
    ):
        status = xp.where(mask, np.int8(code), status)
    losses = family.compute_half_deviance(y, index)
    deviance = xp.where(
        is_failed | xp.isnan(fit.rss), np.nan, 2 * layout.sum(rows.weights * losses)
    )
    se = None
    if covariance is not None:
        covariance = xp.where(is_failed[..., None, None], np.nan, covariance)
        variances = get_diagonal(covariance)
        se = xp.where(
            variances > 0, xp.sqrt(xp.where(variances > 0, variances, 1)), stop_gradient(variances)
        )
    coef = xp.where(is_failed[..., None], np.nan, fit.coef)
    return GLMResult(coef, deviance, separated_count, status, se, covariance)


def _solve_on_host(
    family: Family, X: np.ndarray, rows: irls.GlmRows, layout: RowGroups
) -> irls.IrlsState:
    """Iterate as frames do, so that a slow problem does not hold up the others."""
    shape, k = rows.y.shape, X.shape[-1]
    y, weights, offset = (np.ravel(array) for array in rows[:3])
    designs = np.arange(math.prod(X.shape[:-1])).reshape(X.shape[:-1])
    design_rows, flat_X = np.broadcast_to(designs, shape).ravel(), X.reshape(-1, k)
    problems = np.arange(math.prod(shape[:-1]) * (layout.group_count or 1))
    ids = layout.expand(problems.reshape((*shape[:-1], *filter(None, [layout.group_count]))))
    ids, index = np.broadcast_to(ids, shape).ravel(), np.zeros(len(y))

    def write_rows(row_index: RowIndex, out: np.ndarray) -> None:
        out[:k] = flat_X.take(design_rows[row_index], axis=0).T
        out[k], out[k + 1] = y[row_index], offset[row_index]

    source, grouping = (
        RowSource(write_rows, k, 2, weights),
        group_rows(len(y), ids, len(problems), weights > 0),
    )
    is_solved = solve_regular_groups(family, source, grouping, index)
    is_removed, is_done = np.zeros(len(y), bool), np.ones(len(y), bool)
    if len(left := np.flatnonzero(~is_solved[ids] & (weights > 0))):
        columns = flat_X.take(design_rows[left], axis=0).T
        problem = GlmProblem(
            columns, y[left], weights[left], offset[left], factorize(ids[left]).codes, []
        )
        index[left], is_removed[left], is_done[left], _ = solve_glm(
            family, problem, None, is_inexact=False
        )
    arrays = (array.reshape(shape) for array in (index, is_removed, is_done | is_removed))
    return irls.IrlsState(*arrays, np.True_)  # type: ignore[call-arg]
