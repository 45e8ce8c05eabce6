"""Projections onto the column space of `X` and onto its orthogonal complement."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxreg.arrays.absorption import as_effect_ids, name_effect_ids
from jaxreg.arrays.batch import Batch, as_array, as_group_ids, as_weights
from jaxreg.arrays.least_squares import LinearInputs, LinearJob, run_linear_job
from jaxreg.kernels.least_squares import rowwise
from jaxreg.kernels.least_squares.solution import Solution
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.jax_config import use_kernel_config


@use_kernel_config()
def project(
    X: Float[ArrayLike, "*batch n k"],
    v: Float[ArrayLike, "*batch n"],
    *,
    weights: Float[ArrayLike, "*batch n"] | None = None,
    groups: Int[ArrayLike, "*batch n"] | None = None,
    num_groups: int | None = None,
    absorb: Int[ArrayLike, "*batch n"] | tuple[ArrayLike, ...] | None = None,
    num_levels: int | tuple[int, ...] | None = None,
) -> Float[Array | np.ndarray, "*batch n"]:
    """Compute `P_X v`, the fitted values of the regression of `v` on `X`.

    Leading axes broadcast as in `ols`, and memory is linear in `n`. A problem with a NaN in a
    row of positive weight gives NaN throughout.

    Args:
        X: Regressors, of any rank. No intercept is added.
        v: Vectors to project.
        weights: Precision weights. A row of weight zero does not affect the coefficients, but
            still gets a value.
        groups: An id from 0 to `num_groups - 1` per row, in any order, to project within groups.
        num_groups: The number of groups. Required if `groups` is traced; defaults to the largest
            id plus one.
        absorb: Integer ids per row, or a tuple of such arrays, for fixed effects in each problem.
        num_levels: For each array in `absorb`, a bound on its ids. Required if they are traced.

    Returns:
        An array of shape `(*batch, n)`, in the row order of `v`.

    Raises:
        TypeError: If an array is not real-valued, or `groups` is not integer.
        ValueError: If the shapes do not broadcast, a weight is negative, or a group id is out of
            range.

    Example:
        >>> project(np.ones((3, 1)), np.array([1.0, 2, 6]))
        array([3., 3., 3.])
    """
    return _run_projection(X, v, weights, groups, num_groups, (absorb, num_levels), _compute_fitted)


@use_kernel_config()
def residualize(
    X: Float[ArrayLike, "*batch n k"],
    v: Float[ArrayLike, "*batch n"],
    *,
    weights: Float[ArrayLike, "*batch n"] | None = None,
    groups: Int[ArrayLike, "*batch n"] | None = None,
    num_groups: int | None = None,
    absorb: Int[ArrayLike, "*batch n"] | tuple[ArrayLike, ...] | None = None,
    num_levels: int | tuple[int, ...] | None = None,
) -> Float[Array | np.ndarray, "*batch n"]:
    """Compute `M_X v = v - P_X v`, the residuals of the regression of `v` on `X`.

    The residuals are not multiplied by the weights. Broadcasting and NaN are as in `project`.

    Args:
        X: Regressors, of any rank. No intercept is added.
        v: Vectors to project.
        weights: Precision weights. A row of weight zero does not affect the coefficients, but
            still gets a value.
        groups: An id from 0 to `num_groups - 1` per row, in any order, to project within groups.
        num_groups: The number of groups. Required if `groups` is traced; defaults to the largest
            id plus one.
        absorb: Integer ids per row, or a tuple of such arrays, for fixed effects in each problem.
        num_levels: For each array in `absorb`, a bound on its ids. Required if they are traced.

    Returns:
        An array of shape `(*batch, n)`, in the row order of `v`.

    Raises:
        TypeError: If an array is not real-valued, or `groups` is not integer.
        ValueError: If the shapes do not broadcast, a weight is negative, or a group id is out of
            range.

    Example:
        >>> residualize(np.ones((3, 1)), np.array([1.0, 2, 6]))
        array([-2., -1.,  3.])
    """
    return _run_projection(X, v, weights, groups, num_groups, (absorb, num_levels), _get_residuals)


def _get_residuals(solution: Solution, tile: Tile) -> Any:
    return solution.per_row


def _compute_fitted(solution: Solution, tile: Tile) -> Any:
    residuals = _get_residuals(solution, tile)
    return tile.Y.astype(residuals.dtype) - residuals


def _run_projection(
    X: Any,
    v: Any,
    weights: Any,
    groups: Any,
    num_groups: Any,
    absorption: tuple[Any, Any],
    select_outputs: Callable[[Solution, Tile], Any],
) -> Any:
    ids, group_count = as_group_ids(groups, num_groups)
    effects, level_counts = as_effect_ids(*absorption)
    arrays = LinearInputs(as_array("X", X), as_array("v", v), as_weights(weights), ids, (), effects)
    batch = Batch.from_arrays(
        arrays.X,
        ("v", arrays.y),
        {"weights": arrays.weights, "groups": ids} | name_effect_ids(effects),
        share=True,
    )
    return run_linear_job(
        arrays,
        LinearJob(
            batch,
            SolveOptions(None, row_function=rowwise.compute_residuals),
            select_outputs,
            group_count,
            level_counts,
        ),
    )
