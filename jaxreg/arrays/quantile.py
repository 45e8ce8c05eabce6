"""Quantile regression on arrays."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxreg.arrays.batch import Batch, as_array, as_group_ids, as_weights, is_traced
from jaxreg.arrays.dispatch import Target, warn_if_numpy
from jaxreg.arrays.least_squares import (
    LinearInputs,
    concatenate_designs,
    make_device_tile,
    make_host_rows,
)
from jaxreg.arrays.sharding import ShardingPlan
from jaxreg.kernels.least_squares.host import fit_groups
from jaxreg.kernels.options import parse_quantile_levels
from jaxreg.kernels.quantile.solver import (
    WHITENING_OPTIONS,
    QuantileSolution,
    fit_blocks,
    fit_compiled,
    fit_compiled_groups,
)
from jaxreg.kernels.shards import UNSHARDED, Shards
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.jax_config import use_kernel_config

_Inputs = tuple[LinearInputs, Any]  # with the quantile levels


class QuantileResult(eqx.Module):
    """The result of `quantreg`. The batch axes end with the groups, then the quantiles, if any.

    Attributes:
        coef: Coefficients, `(*batch, k)`; NaN where a coefficient is not identified.
        objective: Weighted sum of the check loss `u * (q - (u < 0))` over the residuals `u`.
        status: A `Status` code; zero means that everything was estimated.
        se: Standard errors from Powell's sandwich, which is robust to heterogeneous error
            densities. Not differentiable.
        vcov: The corresponding covariance matrix, `(*batch, k, k)`.

    Example:
        >>> fit = quantreg(np.ones((5, 1)), np.array([1.0, 2, 3, 4, 100]), [0.3, 0.5])
        >>> fit.coef.shape, fit.objective.round(1)
        ((2, 1), array([31. , 50.5]))
    """

    coef: Float[Array | np.ndarray, "*batch k"]
    objective: Float[Array | np.ndarray, "*batch"]
    status: Int[Array | np.ndarray, "*batch"]
    se: Float[Array | np.ndarray, "*batch k"]
    vcov: Float[Array | np.ndarray, "*batch k k"]


@use_kernel_config()
def quantreg(
    X: Float[ArrayLike, "*batch n k"],
    y: Float[ArrayLike, "*batch n"],
    q: Any = 0.5,
    *,
    weights: Float[ArrayLike, "*batch n"] | None = None,
    groups: Int[ArrayLike, "*batch n"] | None = None,
    num_groups: int | None = None,
) -> QuantileResult:
    """Minimize the quantile loss exactly, for each problem in a batch.

    Leading axes broadcast as in `ols`, and no intercept is added.

    Args:
        X: Regressors.
        y: Outcomes.
        q: A quantile level strictly between 0 and 1, or a list of levels, which adds a batch axis.
            It may be traced; a traced level outside that range gives the status `invalid_data`.
        weights: Non-negative weights of the rows' losses. A row of weight zero is excluded.
        groups: An id from 0 to `num_groups - 1` per row, in any order, for one fit per id.
        num_groups: The number of groups. Required if `groups` is traced; defaults to the largest
            id plus one.

    Returns:
        A `QuantileResult`. Numerical failures are reported per problem in its `status`.

    Raises:
        TypeError: If an array is not real-valued, or `groups` is not integer.
        ValueError: If `q` is outside (0, 1), the shapes do not broadcast, a weight is negative,
            or a group id is out of range.

    Example:
        >>> quantreg(np.ones((5, 1)), np.array([1.0, 2, 3, 4, 100]), [0.3, 0.5]).coef.round(9)
        array([[2.],
               [3.]])
    """
    ids, group_count = as_group_ids(groups, num_groups)
    levels = as_array("q", q) if is_traced(q) else np.reshape(parse_quantile_levels(q), np.shape(q))
    if levels.ndim > 1:
        raise ValueError(f"q must be a number or a list of levels; got shape {levels.shape}.")
    arrays = LinearInputs(as_array("X", X), as_array("y", y), as_weights(weights), ids)
    batch = Batch.from_arrays(
        arrays.X, ("y", arrays.y), {"weights": arrays.weights, "groups": ids}, share=False
    )
    target = Target.from_inputs(arrays[:3], (ids, levels), arrays.find_sharding(batch))
    job = _QuantileJob(levels.shape, group_count, target.dtype)
    compiled = partial(_fit_sharded, sharding=target.sharding) if target.sharding else _fit_compiled
    result = target.run(
        (arrays, levels.ravel()),
        partial(_fit_on_host, batch=batch, job=job),
        partial(compiled, batch=batch, job=job),
    )
    warn_if_numpy(result.status)
    return result


class _QuantileJob(NamedTuple):
    level_shape: tuple[int, ...]
    group_count: int | None
    dtype: Any

    def make_result(self, solution: QuantileSolution, batch: Batch) -> QuantileResult:
        shape = *batch.shape, *filter(None, [self.group_count]), *self.level_shape
        outputs = solution.coef, solution.objective, solution.status, solution.se, solution.vcov
        return QuantileResult(*(a.reshape((*shape, *a.shape[2:])) for a in outputs))


def _fit_on_host(inputs: _Inputs, batch: Batch, job: _QuantileJob) -> QuantileResult:
    arrays, levels = inputs
    source, grouping, outcomes = make_host_rows(
        arrays, batch, job.group_count, job.dtype, arrays.X.shape[-1]
    )
    ols_solution = fit_groups(source, grouping, WHITENING_OPTIONS)
    return job.make_result(
        fit_blocks(ols_solution, source.output, outcomes[0], source.weights, grouping, levels),
        batch,
    )


@partial(jit, static_argnames=("batch", "job", "shards"))
def _fit_compiled(
    inputs: _Inputs, batch: Batch, job: _QuantileJob, shards: Shards = UNSHARDED
) -> QuantileResult:
    arrays, levels = inputs[0], inputs[1].astype(job.dtype)
    tile = make_device_tile(arrays, batch, job.dtype)
    if arrays.is_dense:
        return job.make_result(fit_compiled(tile, levels, shards), batch)
    data, ids, _, group_count = concatenate_designs(tile, arrays, batch, job.group_count)
    return job.make_result(fit_compiled_groups(data, ids, group_count, levels, shards), batch)


@partial(jit, static_argnames=("batch", "job", "sharding"))
def _fit_sharded(
    inputs: _Inputs, batch: Batch, job: _QuantileJob, sharding: ShardingPlan
) -> QuantileResult:
    def fit(arrays: LinearInputs, batch: Batch) -> QuantileResult:
        return _fit_compiled((arrays, inputs[1]), batch, job, sharding.row_shards)

    return inputs[0].map_over_devices(fit, batch, sharding, sharding.problem_spec)
