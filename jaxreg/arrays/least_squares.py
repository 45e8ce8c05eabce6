"""Dispatch of linear least squares to the host, compiled or sharded path."""

__lazy_modules__ = ["jaxreg.kernels.fixed_effects.ragged"]

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays.batch import Batch, flatten_group_ids, is_traced
from jaxreg.arrays.dispatch import Target
from jaxreg.arrays.sharding import ArrayAxes, ShardingPlan, align_axes
from jaxreg.kernels.fixed_effects.ragged import absorb_rows
from jaxreg.kernels.grouping import Grouping, factorize, group_rows
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.kernels.layouts.ragged import RaggedData
from jaxreg.kernels.least_squares.compiled import (
    fit_dense,
    fit_ragged,
    solve_dense_normal_equations,
)
from jaxreg.kernels.least_squares.host import fit_groups, fit_slices
from jaxreg.kernels.least_squares.solution import Solution
from jaxreg.kernels.least_squares.underdetermined import is_underdetermined
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.status import Status
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.buffers import allocate_aligned
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.fast_math import jit_with_fast_math
from jaxreg.runtime.namespace import get_namespace
from jaxreg.runtime.tuning import should_scalarize


class LinearInputs(NamedTuple):
    """Validated arrays with their original batch axes; `ids` are the group ids."""

    X: Any
    y: Any
    weights: Any
    ids: Any = None
    clusters: tuple[Any, ...] = ()
    effects: tuple[Any, ...] = ()

    @property
    def is_dense(self) -> bool:
        return self.ids is None and not self.clusters and not self.effects

    def _align_axes(self, batch: Batch) -> list[ArrayAxes]:
        shape = (*batch.shape, self.y.shape[-1])
        X, *others = jax.tree.leaves(self)
        return [align_axes(shape, X, 1), *(align_axes(shape, array) for array in others)]

    def get_target(self, batch: Batch) -> Target:
        return Target.from_inputs(self[:3], self[3:], self.find_sharding(batch))

    def find_sharding(self, batch: Batch) -> ShardingPlan | None:
        return ShardingPlan.from_arrays((*batch.shape, self.y.shape[-1]), self._align_axes(batch))

    def map_over_devices(
        self,
        function: Callable[["LinearInputs", Batch], Any],
        batch: Batch,
        sharding: ShardingPlan,
        out_spec: Any,
    ) -> Any:
        """Apply `function` to each device's shard and its local `Batch`."""
        specs = [sharding.get_spec(*array_axes) for array_axes in self._align_axes(batch)]
        local_batch = replace(batch, shape=sharding.local_shape[:-1])
        return sharding.map(
            lambda arrays: function(arrays, local_batch),
            self,
            jax.tree.unflatten(jax.tree.structure(self), specs),
            out_spec,
        )


@dataclass(frozen=True)
class LinearJob:
    """The static (hashable) configuration of one least-squares call."""

    batch: Batch
    options: SolveOptions
    # Returns a pytree of arrays shaped (designs, outcomes, ...).
    select_outputs: Callable[[Solution, Tile], Any]
    group_count: int | None = None
    level_counts: tuple[int, ...] = ()  # of each set of `LinearInputs.effects`

    def make_result(self, solution: Solution, tile: Tile) -> Any:
        def restore_axes(array: Any) -> Any:
            if self.group_count is not None and not self.options.row_function:
                array = array.reshape(-1, self.group_count, *array.shape[1:]).swapaxes(1, 2)
            return self.batch.restore_axes(array)

        is_ragged = self.group_count is not None or self.level_counts
        if is_ragged and solution.per_row is not None:
            # `per_row` has the designs concatenated along its row axis.
            design_count, outcome_count, row_count = tile.Y.shape
            solution = solution._replace(
                per_row=solution.per_row.reshape(outcome_count, design_count, row_count).swapaxes(
                    0, 1
                )
            )
        return jax.tree.map(restore_axes, self.select_outputs(solution, tile))


def run_linear_job(arrays: LinearInputs, job: LinearJob) -> Any:
    """Solve `job` on the fastest path that supports the arrays' type, device and sharding."""
    target = arrays.get_target(job.batch)
    if arrays.effects and target.sharding:
        raise ValueError("absorb= is not supported with sharded arrays; gather them on one device.")
    if (
        job.batch.design_count * (job.group_count or 1) * max(job.level_counts, default=0) >= 2**31
        and not target.on_host
    ):
        raise ValueError(
            f"The problems times num_levels={job.level_counts} exceed 2**31; number the levels "
            "from zero within each problem."
        )
    is_concrete_jax = target.is_jax and not (target.is_traced or target.sharding)
    is_batch = 1 < job.batch.design_count == math.prod(job.batch.shape)
    if (
        is_concrete_jax
        and arrays.is_dense
        and (not target.on_host or (is_batch and should_scalarize(arrays.X.shape[-1], 1)))
    ):
        # The normal equations usually suffice, which avoids compiling reorthogonalization.
        with target.use_device():
            result, is_accurate = _solve_normal_equations(arrays, job, target.dtype)
        if not is_traced(is_accurate) and is_accurate:
            return result
        target = replace(target, on_host=False)

    def run_compiled(arrays: LinearInputs) -> Any:
        # JAX would truncate 64-bit NumPy ids, and so could merge distinct clusters.
        clusters = (
            ids if isinstance(ids, jax.Array) else _compact_ids(ids) for ids in arrays.clusters
        )
        arrays = arrays._replace(clusters=tuple(clusters))
        if target.sharding:
            return _fit_sharded(arrays, job, target.dtype, target.sharding)
        return _fit_compiled(arrays, job, target.dtype)

    if target.on_host and not arrays.is_dense and _needs_zero_weight_rows(arrays, job):
        return target.run(arrays, None, run_compiled)
    return target.run(arrays, partial(_fit_on_host, job=job, dtype=target.dtype), run_compiled)


def _needs_zero_weight_rows(arrays: LinearInputs, job: LinearJob) -> bool:
    """Return whether zero-weight rows need per-row outputs; the streaming path skips them."""
    return bool(
        job.options.row_function
        and arrays.weights is not None
        and not np.asarray(arrays.weights).all()
    )


@partial(jit, static_argnums=(1, 2, 3))
def _fit_sharded(arrays: LinearInputs, job: LinearJob, dtype: Any, sharding: ShardingPlan) -> Any:
    options = job.options._replace(shards=sharding.row_shards)

    def fit_shard(local_arrays: LinearInputs, batch: Batch) -> Any:
        return _fit_compiled(local_arrays, replace(job, batch=batch, options=options), dtype)

    out_spec = sharding.row_spec if options.row_function else sharding.problem_spec
    return arrays.map_over_devices(fit_shard, job.batch, sharding, out_spec)


@partial(jit_with_fast_math, static_argnums=(1, 2))
def _solve_normal_equations(arrays: LinearInputs, job: LinearJob, dtype: Any) -> Any:
    tile = make_device_tile(arrays, job.batch, dtype)
    solution = solve_dense_normal_equations(tile, job.options)
    return job.make_result(solution, tile), solution.is_accurate.all()


@partial(jit, static_argnums=(1, 2))
def _fit_compiled(arrays: LinearInputs, job: LinearJob, dtype: Any) -> Any:
    tile = make_device_tile(arrays, job.batch, dtype)
    if arrays.is_dense:
        return job.make_result(fit_dense(tile, job.options), tile)
    data, ids, clusters, groups = concatenate_designs(tile, arrays, job.batch, job.group_count)
    data, converged = _absorb_effects(arrays, job, data, ids, clusters, groups)
    solution = fit_ragged(data, ids, clusters, groups, job.options)
    return job.make_result(_flag_unconverged(solution, converged), tile)


def _absorb_effects(
    arrays: LinearInputs,
    job: LinearJob,
    data: RaggedData,
    ids: Any,
    clusters: Any,
    group_count: int,
) -> tuple[RaggedData, Any]:
    """Return `data` without its fixed effects, and which groups converged, or None."""
    if not arrays.effects:
        return data, None
    xp, shape = get_namespace(data.X), (job.batch.design_count, arrays.y.shape[-1])
    codes = (xp.broadcast_to(job.batch.flatten_design(a, 1), shape).ravel() for a in arrays.effects)
    keys = list(zip(codes, job.level_counts, strict=True))
    return absorb_rows(
        data, ids, group_count, keys, clusters, has_row_output=bool(job.options.row_function)
    )


def _flag_unconverged(solution: Solution, converged: Any) -> Solution:
    if converged is None:
        return solution
    code = np.int8(Status.NOT_CONVERGED)
    return solution._replace(
        status=get_namespace(converged).where(converged[:, None], solution.status, code)
    )


def make_device_tile(arrays: LinearInputs, batch: Batch, dtype: Any) -> Tile:
    return batch.make_tile(*jax.tree.map(lambda array: jnp.asarray(array, dtype), arrays[:3]))


def _fit_on_host(arrays: LinearInputs, job: LinearJob, dtype: Any) -> Any:
    tile = job.batch.make_tile(*arrays[:3])
    has_row_output = job.options.row_function is not None
    needs_zero_weight_rows = _needs_zero_weight_rows(arrays, job)
    is_wide = not has_row_output and tile.Y.shape[1] == 1 and is_underdetermined(*tile.X.shape[1:])
    if arrays.is_dense and not is_wide and (tile.Y.shape[:2] != (1, 1) or needs_zero_weight_rows):
        return job.make_result(fit_slices(tile, job.options, dtype), tile)
    data, ids, clusters, group_count = concatenate_designs(tile, arrays, job.batch, job.group_count)
    if arrays.effects:
        data = jax.tree.map(lambda array: np.asarray(array, dtype), data)
    data, converged = _absorb_effects(arrays, job, data, ids, clusters, group_count)
    source, grouping = _make_row_source(
        data, ids, clusters, group_count, dtype, has_row_output * tile.Y.shape[1]
    )
    solution: Any = _flag_unconverged(fit_groups(source, grouping, job.options), converged)
    if has_row_output:
        if (is_failed := np.isnan(solution.rss)).any():
            source.output[is_failed[ids].T] = np.nan
        solution = solution._replace(per_row=source.output[None])
    return job.make_result(solution, tile)


def make_host_rows(
    arrays: LinearInputs, batch: Batch, group_count: int | None, dtype: Any, output_count: int = 0
) -> tuple[Any, Grouping, np.ndarray]:
    """Return a row source over all designs, its grouping, and the `(outcomes, rows)` array."""
    rows = concatenate_designs(batch.make_tile(*arrays[:3]), arrays, batch, group_count)
    return *_make_row_source(*rows, dtype, output_count), rows[0].Y


def _make_row_source(
    data: RaggedData, ids: Any, clusters: Any, total_group_count: int, dtype: Any, output_count: int
) -> tuple[Any, Grouping]:
    """Return a source whose output buffer has `output_count` values per row, and its grouping."""
    (X, Y, weights, absorbed, leverage), k = data, data.X.shape[1]

    def write_rows(rows: RowIndex, out: np.ndarray) -> None:
        out[:k] = (X[rows] if isinstance(rows, slice) else X.take(rows, axis=0)).T
        out[k:] = Y[:, rows]

    clusters, output = (
        tuple(map(_compact_ids, clusters)),
        allocate_aligned((output_count, len(X)), dtype),
    )
    source = RowSource(write_rows, k, len(Y), weights, clusters, dtype, absorbed, leverage, output)
    grouping = group_rows(
        len(X),
        ids if total_group_count > 1 else None,
        total_group_count,
        None if weights is None else weights != 0,
    )
    return source, grouping


def _compact_ids(ids: np.ndarray) -> np.ndarray:
    """Renumber `ids` as consecutive codes from zero."""
    return factorize(ids.ravel()).codes.reshape(ids.shape)


def concatenate_designs(
    tile: Tile, arrays: LinearInputs, batch: Batch, group_count: int | None
) -> tuple[Any, Any, tuple[Any, ...], int]:
    """Return the designs as one ragged problem: data, group ids, cluster ids, group count."""
    xp, groups_per_design = tile.Y.__array_namespace__(), group_count or 1
    (design_count, m, n), k = tile.Y.shape, tile.X.shape[-1]

    def flatten_rows(array: Any) -> Any:
        return xp.broadcast_to(array, (design_count, n)).reshape(-1)

    ids = xp.zeros((1, 1), xp.int32) if arrays.ids is None else batch.flatten_design(arrays.ids, 1)
    flat_ids = flatten_group_ids(xp.asarray(ids), design_count, groups_per_design)
    X = xp.broadcast_to(tile.X, (design_count, n, k)).reshape(-1, k)
    weights = None if tile.weights is None else flatten_rows(tile.weights)
    data = RaggedData(X, tile.Y.swapaxes(0, 1).reshape(m, -1), weights)
    clusters = tuple(flatten_rows(batch.flatten_design(keys, 1)) for keys in arrays.clusters)
    return data, flatten_rows(flat_ids), clusters, design_count * groups_per_design
