"""Nonlinear least squares on arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as Spec
from jaxtyping import Array, ArrayLike, Float, Int

from jaxreg.arrays.batch import as_array, as_group_ids, as_weights, is_traced
from jaxreg.arrays.dispatch import Target, warn_if_numpy
from jaxreg.arrays.nonlinear_groups import GroupLayout
from jaxreg.arrays.parameters import Parameters, remove_fixed
from jaxreg.arrays.sharding import ArrayAxes, ShardingPlan, align_axes
from jaxreg.kernels.covariance.spec import parse_covariance_kind
from jaxreg.kernels.nonlinear.batched import (
    FitOptions,
    NonlinearSolution,
    fit_compiled,
    fit_from_host,
)
from jaxreg.kernels.nonlinear.convergence import DescentJob
from jaxreg.kernels.nonlinear.descent import SolverConfig
from jaxreg.kernels.nonlinear.loss import (
    TUNING_CONSTANTS,
    check_loss_scale,
    get_default_scale,
    has_known_variance,
    parse_loss,
)
from jaxreg.kernels.nonlinear.model import Inputs, Model
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.jax_config import use_kernel_config
from jaxreg.runtime.namespace import get_namespace
from jaxreg.tracing.program import Program, trace_program


class NLSResult(eqx.Module):
    """The result of `nls`. Every array has leading batch axes, the groups last among them.

    Attributes:
        params: Estimates, with the structure of `start`. If a parameter is not identified, one of
            the minimizers.
        rss: Weighted sum of squared residuals.
        steps: Optimizer steps, excluding those of discarded multi-start candidates.
        status: A `Status` code; zero means a strict local optimum with everything estimated.
        se: Standard errors, with the structure of `params`; NaN for a parameter that is not
            identified or is on a bound. None unless `vcov=` was passed.
        vcov: Covariance matrix, `(*batch, k, k)`, in `jax.tree.leaves(params)` order; None
            whenever `se` is.

    Example:
        >>> x = np.linspace(0, 4, 9)
        >>> y = np.array([[3.0], [5.0]]) * np.exp(-0.5 * x) + 0.01 * np.cos(7 * x)
        >>> def decay(p, x):
        ...     return p["size"] * jnp.exp(-p["rate"] * x)
        >>> fit = nls(decay, {"size": 1, "rate": 1}, x, y)
        >>> fit.params["size"].round(1), fit.status.tolist()
        (array([3., 5.]), [0, 0])
    """

    params: Any
    rss: Float[Array | np.ndarray, "*batch"]
    steps: Int[Array | np.ndarray, "*batch"]
    status: Int[Array | np.ndarray, "*batch"]
    se: Any
    vcov: Float[Array | np.ndarray, "*batch k k"] | None


@use_kernel_config()
def nls(
    model: Callable[[Any, Any], Float[Array, " n"]],
    start: Any,
    x: Any,
    y: Float[ArrayLike, "*batch n"],
    *,
    weights: Float[ArrayLike, "*batch n"] | None = None,
    groups: Int[ArrayLike, "*batch n"] | None = None,
    num_groups: int | None = None,
    bounds: Any = None,
    optimizer: Any = None,
    vcov: str | None = None,
    batched_start: bool = False,
    max_steps: int | None = None,
    loss: str = "squared",
    loss_scale: Float[ArrayLike, "*#batch"] | None = None,
    sigma: Float[ArrayLike, "*batch n"] | None = None,
    fixed: Mapping[str, Any] | None = None,
    shared: str | Sequence[str] = (),
) -> NLSResult:
    """Minimize `sum(weights * (y - model(params, x)) ** 2)` for each problem in a batch.

    The results are differentiable with respect to `x`, `y`, `weights`, `sigma`, `bounds`,
    `fixed`, `loss_scale` and whatever `model` closes over.

    Args:
        model: A JAX function `model(params, x)` that returns one problem's `n` fitted values.
        start: Any pytree of numbers, such as a dict, an array or an Equinox module. NaN requests
            an automatic start.
        x: Any pytree. Arrays that begin with the batch's axes are split; others are shared.
        y: Outcomes. The leading axes are the batch.
        weights: Precision weights. A row of weight zero is excluded.
        groups: An id from 0 to `num_groups - 1` per row, in any order, for one fit per id. `model`
            must then compute each row independently, and in the per-row arrays of `x` the row axis
            must directly follow the batch axes. Not supported with sharded arrays.
        num_groups: The number of groups. Required if `groups` is traced; defaults to the largest
            id plus one.
        bounds: `(lower, upper)`, each None, a number or shaped like `start`. For a dict of
            parameters, also `{"rate": (0, None)}`.
        optimizer: Any optax optimizer. The default is `jaxreg.levenberg_marquardt()`.
        vcov: "iid" or "HC0" to "HC3", to also get `se` and `vcov`.
        batched_start: Whether `start` has leading batch axes, with one start per problem.
        max_steps: Step limit per start. The default is 1,000, or 20,000 for other optimizers.
        loss: "squared"; "huber", "soft_l1" or "cauchy", which resist outliers; or "poisson".
        loss_scale: The weighted residual at which a robust loss departs from the square. The
            default is estimated for each problem.
        sigma: Known standard deviations of `y`, instead of `weights`. Standard errors are then
            computed, and unless `vcov` is robust, they do not depend on the residuals.
        fixed: For a dict `start`, values to hold constant, by key. `params` includes them.
        shared: For a dict `start`, the keys whose values are common to all problems of the call.

    Returns:
        An `NLSResult`. Convergence failures are reported per problem in its `status`.

    Raises:
        TypeError: If an array is not real-valued, or `groups` is not integer.
        ValueError: If the shapes do not match; if `start`, `bounds`, `weights` or `vcov` is
            invalid; or if `groups` is combined with sharded arrays or a model that mixes rows.

    Example:
        >>> x = np.linspace(0, 4, 9)
        >>> y = np.array([[3.0], [5.0]]) * np.exp(-0.5 * x) + 0.01 * np.cos(7 * x)
        >>> def decay(p, x):
        ...     return p["size"] * jnp.exp(-p["rate"] * x)
        >>> fit = nls(decay, {"size": 1, "rate": 1}, x, y)
        >>> fit.params["size"].round(1), fit.params["rate"].round(2)
        (array([3., 5.]), array([0.5, 0.5]))
    """
    loss = parse_loss(
        loss, loss_scale, has_sigma=sigma is not None, has_weights=weights is not None
    )
    vcov_kind = parse_covariance_kind(vcov, None) or (None if sigma is None else "iid")
    y = as_array("y", y)
    weights = as_weights(weights if sigma is None else _convert_sigma(sigma, y))
    _check_shapes(y, weights)
    batch, n = y.shape[:-1], y.shape[-1]
    ids, group_count = as_group_ids(groups, num_groups)
    layout = None if group_count is None else GroupLayout.from_ids(ids, y.shape, group_count)
    problem_shape = *batch, *filter(None, [group_count])
    start, bounds, fixed = remove_fixed(start, bounds, fixed)
    loss_scale = _parse_loss_scale(loss, loss_scale, problem_shape, has_sigma=sigma is not None)
    parameters = Parameters.from_start(start, problem_shape if batched_start else ())
    lower, upper = parameters.parse_bounds(bounds)
    shared_indices = parameters.find_shared(shared)
    per_problem, common, rebuild_x = _partition_inputs(x, batch, n)

    def evaluate_flat_model(leaves: list[Any], arrays: list[Any]) -> Any:
        numeric_tree = jax.tree.unflatten(parameters.layout.structure, leaves)
        params = parameters.restore(numeric_tree)
        return model(params | fixed if fixed else params, rebuild_x(arrays))

    def trace_model(dtype: Any) -> tuple[Program, list[Any], list[Any]]:
        """Trace `model`; return the program, its closed-over constants and the input dtypes.

        Integers in `x` are cast to `dtype` to avoid overflow, unless the model needs integers.
        """
        shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in parameters.layout.shapes]

        def trace_with_integer_dtype(integer_dtype: Any) -> Any:
            dtype_by_kind = {"b": np.bool_, "i": integer_dtype, "u": integer_dtype}
            dtypes = [dtype_by_kind.get(array.dtype.kind, dtype) for array in per_problem + common]
            core_shapes = [array.shape[len(batch) :] for array in per_problem] + [
                array.shape for array in common
            ]
            inputs = list(
                map(
                    jax.ShapeDtypeStruct,
                    map(layout.get_tile_shape, core_shapes) if layout else core_shapes,
                    dtypes,
                )
            )
            return *trace_program(
                evaluate_flat_model, shapes, inputs, (layout.height if layout else n,)
            ), dtypes

        precision = jax.enable_x64(True) if dtype == np.float64 else nullcontext()
        # Trace with an empty mesh, since the program may run on one shard inside `shard_map`.
        with precision, jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            with suppress(TypeError, IndexError, ValueError):
                return trace_with_integer_dtype(dtype)
            return trace_with_integer_dtype(jnp.result_type(int))

    # Starts, bounds and constants set the precision only if they are being traced.
    start_and_bounds = [parameters.leaves, lower, upper], loss_scale
    data = per_problem, common, y, weights
    sharding = _infer_sharding(per_problem, common, y, weights)
    target = Target.from_inputs(data, (start_and_bounds, ids), sharding)
    program, constants, dtypes = trace_model(dtype := target.dtype)
    target = Target.from_inputs(data, (start_and_bounds, ids, constants), sharding)
    if target.dtype != dtype:
        program, constants, dtypes = trace_model(dtype := target.dtype)
    config = SolverConfig.from_model(
        Model.from_program(program, rowwise=False, loss=loss), parameters.layout, optimizer
    )
    options = FitOptions(
        vcov_kind,
        config.get_max_steps(max_steps),
        tuple(sorted(map(config.model.order.index, shared_indices))),
        estimates_scale=loss in TUNING_CONSTANTS and loss_scale is None,
        has_known_variance=vcov_kind == "iid"
        and has_known_variance(loss, has_sigma=sigma is not None),
    )

    def make_problems(xp: Any, inputs: Any) -> _Problems:
        (per_problem, common, y, weights), constants, (vectors, scale) = inputs
        cast_arrays = list(map(xp.asarray, per_problem + common, dtypes))
        return _Problems(
            Inputs(
                tuple(cast_arrays[: len(per_problem)]),
                (*cast_arrays[len(per_problem) :], *map(xp.asarray, constants)),
            ),
            xp.asarray(y, dtype),
            None if weights is None else xp.asarray(weights, dtype),
            [parameters.ravel(leaves, xp, dtype) for leaves in vectors],
            None if scale is None else xp.asarray(scale, dtype)[..., None] ** -2,
        )

    def fit_on_host(inputs: Any) -> NonlinearSolution:
        return make_problems(np, inputs).fit(
            partial(fit_from_host, config, options), config, options
        )

    def fit_on_device(inputs: Any) -> NonlinearSolution:
        problems = make_problems(jnp, inputs)
        if layout:
            layout.check_rowwise(config.model, problems.x, len(common), dtype)
            return _fit_groups(config, options, layout, len(common), problems, ids)
        if sharding:
            return _fit_sharded(config, options, sharding, problems)
        return problems.fit(partial(fit_compiled, config, options), config, options)

    if layout and target.sharding:
        raise ValueError(
            "groups= is not supported with sharded arrays in nls; shard a padded batch."
        )
    if options.shared and target.sharding:
        raise ValueError("shared= is not supported with sharded arrays; gather them on one device.")
    inputs = data, constants, start_and_bounds
    theta, rss, steps, status, se, covariance = target.run(
        inputs, None if layout else fit_on_host, fit_on_device
    )
    warn_if_numpy(status)
    params, standard_errors = jax.tree.map(parameters.layout.unravel, (theta, se))
    params, xp = parameters.restore(params), get_namespace(rss)
    if fixed:
        params |= jax.tree.map(
            lambda value: xp.broadcast_to(xp.asarray(value, dtype), rss.shape + np.shape(value)),
            fixed,
        )
    return NLSResult(params, rss, steps, status, standard_errors, covariance)


class _Problems(NamedTuple):
    """Solver inputs, each with leading batch axes or broadcastable to them."""

    x: Inputs
    y: Any
    weights: Any
    vectors: list[Any]  # flattened [start, lower, upper]
    loss_precision: Any  # with a last axis of length one

    def fit(
        self,
        solve: Callable[[Tile, DescentJob], NonlinearSolution],
        config: SolverConfig,
        options: FitOptions,
        group_count: int | None = None,
    ) -> NonlinearSolution:
        """Call `solve` with one tile per problem, and one job per problem and group."""
        xp, (*batch, n) = self.y.__array_namespace__(), self.y.shape
        shape = *batch, *filter(None, [group_count])

        def flatten_batch(array: Any, *core_shape: int) -> Any:
            return xp.broadcast_to(array, (*batch, *core_shape)).reshape(
                math.prod(batch), *core_shape
            )

        x = self.x._replace(
            per_tile=tuple(flatten_batch(a, *a.shape[len(batch) :]) for a in self.x.per_tile)
        )
        outcomes = jax.tree.map(lambda array: flatten_batch(array, n), (self.y, self.weights))
        start, lower, upper = (
            config.model.to_solver_order(a.reshape(-1, a.shape[-1])) for a in self.vectors
        )
        jobs = DescentJob.from_starts(math.prod(shape), start, lower, upper, options.max_steps)
        if self.loss_precision is not None:
            precision = xp.broadcast_to(self.loss_precision, (*shape, 1)).ravel()
            jobs = jobs._replace(loss_precision=precision)
        solutions = solve(Tile(x, *outcomes), jobs)
        return jax.tree.map(lambda array: array.reshape((*shape, *array.shape[1:])), solutions)


@partial(jit, static_argnums=(0, 1, 2, 3))
def _fit_groups(
    config: SolverConfig,
    options: FitOptions,
    layout: GroupLayout,
    shared_count: int,
    problems: _Problems,
    ids: Any,
) -> NonlinearSolution:
    def fit(data: Tile, jobs: DescentJob) -> NonlinearSolution:
        return fit_compiled(config, options, *layout.gather_tiles(data, jobs, ids, shared_count))

    return problems.fit(fit, config, options, layout.group_count)


def _infer_sharding(
    per_problem: list[Any], shared: list[Any], y: Any, weights: Any
) -> ShardingPlan | None:
    """Infer the sharding plan. Any axis of `x` of length `n` is treated as a row axis."""

    def map_axes(array: Any, batch_ndim: int) -> ArrayAxes:
        return array, [
            *range(batch_ndim),
            *(y.ndim - 1 if size == y.shape[-1] else None for size in array.shape[batch_ndim:]),
        ]

    arrays = [align_axes(y.shape, array) for array in jax.tree.leaves((y, weights))]
    arrays += [map_axes(array, y.ndim - 1) for array in per_problem] + [
        map_axes(a, 0) for a in shared
    ]
    return ShardingPlan.from_arrays(y.shape, arrays)


@partial(jit, static_argnums=(0, 1, 2))
def _fit_sharded(
    config: SolverConfig,
    options: FitOptions,
    sharding: ShardingPlan,
    problems: _Problems,
) -> NonlinearSolution:
    """Fit on shards. The model sees all rows, since it may mix them, as in `x - x.mean()`."""
    shard_count = sharding.shape[-1] // sharding.local_shape[-1]
    config = replace(config, model=replace(config.model, shard_count=shard_count))
    fit = partial(fit_compiled, config, options, shards=sharding.row_shards)

    def get_batch_spec(array: Any) -> Any:
        return sharding.get_spec(*align_axes(sharding.shape[:-1], array, 1))

    specs = _Problems(
        Inputs(sharding.problem_spec, Spec()),  # type: ignore[arg-type]
        *jax.tree.map(get_batch_spec, problems[1:]),
    )
    return sharding.map(
        lambda local_problems: local_problems.fit(fit, config, options),
        problems,
        specs,
        sharding.problem_spec,
        whole_rows=True,
    )


def _convert_sigma(sigma: Any, y: Any) -> Any:
    """Return the weights of rows whose standard deviations are `sigma`."""
    sigma = as_array("sigma", sigma)
    if not is_traced(sigma) and (np.asarray(sigma) <= 0).any():
        raise ValueError(f"sigma must be positive; its minimum is {np.nanmin(sigma)}.")
    xp = get_namespace(sigma)
    weights = xp.where(sigma > 0, 1 / sigma / sigma, np.nan)
    return weights if sigma.ndim else xp.broadcast_to(weights, y.shape[-1:])


def _parse_loss_scale(
    loss: str, loss_scale: Any, shape: tuple[int, ...], *, has_sigma: bool
) -> Any:
    """Return the scale of `loss` for problems of `shape`; None if it has none or is estimated."""
    if loss_scale is None:
        return get_default_scale(loss, has_sigma=has_sigma)
    scale = as_array("loss_scale", loss_scale)
    if scale.shape not in ((), shape):
        raise ValueError(f"loss_scale must be a number or have shape {shape}; got {scale.shape}.")
    if not is_traced(scale):
        check_loss_scale(np.asarray(scale))
    return scale


def _check_shapes(y: Any, weights: Any) -> None:
    if y.ndim == 0 or y.size == 0:
        raise ValueError(f"y has shape {y.shape}: there is nothing to fit.")
    if y.ndim > 1 and y.shape[-1] == 1:
        raise ValueError(f"y has shape {y.shape}, but rows go on its last axis; pass y[:, 0].")
    if weights is not None and not (
        1 <= weights.ndim <= y.ndim
        and weights.shape[-1] == y.shape[-1]
        and all(a in (1, b) for a, b in zip(weights.shape[::-1], y.shape[::-1], strict=False))
    ):
        raise ValueError(f"weights has shape {weights.shape}, which does not match y's {y.shape}.")


def _partition_inputs(
    x: Any, batch: tuple[int, ...], n: int
) -> tuple[list[Any], list[Any], Callable[..., Any]]:
    """Return the per-problem arrays of `x`, its shared arrays, and a function to rebuild `x`."""

    def is_array(node: Any) -> bool:
        is_number_list = isinstance(node, list) and all(
            isinstance(item, int | float) for item in node
        )
        return hasattr(node, "__array__") or is_number_list

    leaves, structure = jax.tree.flatten(x, is_array)
    arrays = {i: as_array("x", leaf) for i, leaf in enumerate(leaves) if is_array(leaf)}
    if batch == (n,) and n > 1 and any(array.shape == batch for array in arrays.values()):
        raise ValueError(
            f"With {n} problems of {n} rows, an x of shape {batch} matches both the batch "
            "and the rows, and could be either's axis. Broadcast x to y's shape."
        )
    per_problem_indices = [i for i, array in arrays.items() if array.shape[: len(batch)] == batch]
    shared_indices = [i for i in arrays if i not in per_problem_indices]

    def rebuild_x(values: list[Any]) -> Any:
        value_by_index = dict(zip(per_problem_indices + shared_indices, values, strict=True))
        return jax.tree.unflatten(
            structure, [value_by_index.get(i, leaf) for i, leaf in enumerate(leaves)]
        )

    return [arrays[i] for i in per_problem_indices], [arrays[i] for i in shared_indices], rebuild_x
