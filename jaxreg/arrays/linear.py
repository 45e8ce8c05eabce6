"""Least squares on arrays."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxreg.arrays.absorption import as_effect_ids, name_effect_ids
from jaxreg.arrays.batch import Batch, as_array, as_group_ids, as_weights
from jaxreg.arrays.dispatch import warn_if_numpy
from jaxreg.arrays.least_squares import LinearInputs, LinearJob, run_linear_job
from jaxreg.kernels.covariance.spec import LEVERAGE_POWER, parse_covariance_kind
from jaxreg.kernels.least_squares.solution import Solution
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.jax_config import use_kernel_config


class OLSResult(eqx.Module):
    """The result of `ols`. With `groups=`, the last batch axis indexes the groups.

    Attributes:
        coef: Coefficients, `(*batch, k)`; NaN where a coefficient is not identified.
        rank: Numerical rank of `X`.
        rss: Weighted sum of squared residuals.
        status: A `Status` code; zero means that everything was estimated.
        se: Standard errors, `(*batch, k)`; None unless `vcov=` or `cluster=` was passed.
        vcov: Covariance matrix of `coef`, `(*batch, k, k)`; None whenever `se` is.

    Example:
        >>> fit = ols(np.array([[1.0, 0], [1, 1], [1, 2]]), np.array([1.0, 2, 6]))
        >>> fit.coef.round(2), int(fit.rank), round(float(fit.rss), 2)
        (array([0.5, 2.5]), 2, 1.5)
    """

    coef: Float[Array | np.ndarray, "*batch k"]
    rank: Int[Array | np.ndarray, "*batch"]
    rss: Float[Array | np.ndarray, "*batch"]
    status: Int[Array | np.ndarray, "*batch"]
    se: Float[Array | np.ndarray, "*batch k"] | None
    vcov: Float[Array | np.ndarray, "*batch k k"] | None


@use_kernel_config()
def ols(
    X: Float[ArrayLike, "*batch n k"],
    y: Float[ArrayLike, "*batch n"],
    *,
    weights: Float[ArrayLike, "*batch n"] | None = None,
    groups: Int[ArrayLike, "*batch n"] | None = None,
    num_groups: int | None = None,
    vcov: str | None = None,
    cluster: Int[ArrayLike, "*batch n"] | tuple[ArrayLike, ArrayLike] | None = None,
    absorb: Int[ArrayLike, "*batch n"] | tuple[ArrayLike, ...] | None = None,
    num_levels: int | tuple[int, ...] | None = None,
) -> OLSResult:
    """Minimize `sum(weights * (y - X @ coef) ** 2)` for each problem in a batch.

    Leading axes broadcast, and an `X` shared by many `y` is factored once. No intercept is added.

    Args:
        X: Regressors.
        y: Outcomes.
        weights: Precision weights. A row of weight zero is excluded, even if it contains NaN.
        groups: An id from 0 to `num_groups - 1` per row, in any order, for one fit per id.
        num_groups: The number of groups. Required if `groups` is traced; defaults to the largest
            id plus one.
        vcov: "iid" or "HC0" to "HC3", to also get `se` and `vcov`. With `cluster`, "CR1" or "CR3".
        cluster: An integer id per row, or a tuple of two such arrays, for clustered errors.
        absorb: Integer ids per row, or a tuple of such arrays, for fixed effects in each problem.
        num_levels: For each array in `absorb`, a bound on its ids. Required if they are traced.

    Returns:
        An `OLSResult`. Numerical failures are reported per problem in its `status`.

    Raises:
        TypeError: If an array is not real-valued, or `groups` or `cluster` is not integer.
        ValueError: If the shapes do not broadcast, a weight is negative, a group id is out of
            range, or `vcov` is invalid.

    Example:
        >>> X = np.array([[1.0, 0], [1, 1], [1, 2]])
        >>> ols(X, np.array([[1.0, 2, 6], [3, 1, 2]])).coef.round(2)
        array([[ 0.5,  2.5],
               [ 2.5, -0.5]])
    """
    fit = solve_ols(
        X,
        y,
        weights,
        vcov,
        cluster,
        groups=groups,
        num_groups=num_groups,
        absorb=absorb,
        num_levels=num_levels,
    )
    warn_if_numpy(fit.status)
    return OLSResult(fit.coef, fit.rank, fit.rss, fit.status, fit.se, fit.vcov)


def solve_ols(
    X: Any,
    y: Any,
    weights: Any,
    vcov: Any,
    cluster: Any,
    *,
    groups: Any = None,
    num_groups: Any = None,
    absorb: Any = None,
    num_levels: Any = None,
) -> Solution:
    """Compute `ols` without its warning, for the estimators that are built on it."""
    ids, group_count = as_group_ids(groups, num_groups)
    clusters = as_cluster_ids(cluster)
    effects, level_counts = as_effect_ids(absorb, num_levels)
    arrays = LinearInputs(
        as_array("X", X), as_array("y", y), as_weights(weights), ids, clusters, effects
    )
    options = SolveOptions(parse_covariance_kind(vcov, len(clusters)))
    if (effects and options.vcov == "CR3") or (
        effects[1:] and LEVERAGE_POWER.get(options.vcov or "")
    ):
        raise ValueError(
            f"vcov={vcov!r} with {len(effects)} set(s) in absorb= is available only on frames; "
            "use HC1 or CR1 here."
        )
    per_row = {"weights": arrays.weights, "groups": ids} | name_effect_ids(effects)
    per_row |= zip(("cluster", "cluster[1]"), clusters, strict=False)
    batch = Batch.from_arrays(arrays.X, ("y", arrays.y), per_row, share=not clusters)
    return run_linear_job(
        arrays, LinearJob(batch, options, _make_result, group_count, level_counts)
    )


def _make_result(fit: Solution, tile: Tile) -> Solution:
    """Keep the fields that have a value per problem and outcome."""
    fields = "coef", "rank", "rss", "status", "se", "vcov", "df"
    return Solution(
        **dict.fromkeys(Solution._fields) | {name: getattr(fit, name) for name in fields}
    )


def as_cluster_ids(cluster: Any) -> tuple[Any, ...]:
    """Return an integer array for each clustering in `cluster`."""
    if cluster is None:
        return ()
    is_multiway = isinstance(cluster, tuple | list) and len(cluster) > 0 and np.ndim(cluster[0]) > 0
    return tuple(
        as_array("cluster", ids, integer=True) for ids in (cluster if is_multiway else [cluster])
    )
