"""Absorption for the array functions: on NumPy, or differentiably under any JAX transformation.

On a CPU, a compiled program calls back to the host's projector, whose sparse factorization XLA
cannot express. On an accelerator it iterates on the device.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.fixed_effects import schur
from jaxreg.kernels.fixed_effects.device import (
    Effects,
    Levels,
    count_components,
    demean_on_device,
    solve_on_device,
)
from jaxreg.kernels.fixed_effects.projector import CG_TOLERANCE, FixedEffectsProjector
from jaxreg.kernels.fixed_effects.structure import EffectLevels, FixedEffectsStructure
from jaxreg.kernels.fixed_effects.within import absorb_columns, compute_reference_squares
from jaxreg.kernels.grouping import factorize
from jaxreg.kernels.layouts.ragged import RaggedData
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.tiles import AbsorbedEffects
from jaxreg.runtime import devices
from jaxreg.runtime.jax_config import use_kernel_config
from jaxreg.runtime.namespace import get_namespace
from jaxreg.runtime.threads import run_in_worker

_MAX_UNEXPLAINED = 1e-3  # of a sum of random effects of size one, in a row that they determine


class Demeaned(NamedTuple):
    columns: Float[Any, "n p"]
    rank: Int[Any, " g"]
    unnested_rank: Int[Any, " g"]
    converged: Bool[Any, " g"]


def absorb_rows(
    data: RaggedData,
    ids: Int[Any, " n"],
    group_count: int,
    keys: Sequence[tuple[Int[Any, " n"], int]],
    clusters: Sequence[Int[Any, " n"]],
    *,
    has_row_output: bool,
) -> tuple[RaggedData, Bool[Any, " g"]]:
    """Project out the effects `keys`, each with its level count. Also return who converged.

    With `has_row_output`, a row of zero weight is NaN unless the others determine its effects.
    """
    xp, k, dtype = get_namespace(data.X), data.X.shape[1], data.X.dtype
    weights = xp.ones(len(ids), dtype) if data.weights is None else data.weights
    is_member = (ids >= 0) & (ids < group_count)
    ids, weights = xp.where(is_member, ids, 0), xp.where(is_member, weights, 0)
    levels = Levels(*zip(*(_encode_levels(ids, group_count, *key) for key in keys), strict=True))
    columns = xp.concatenate([data.X, data.Y.T], axis=1)
    is_known = xp.isfinite(columns).all(1)
    is_invalid = ~xp.isfinite(weights) | (weights < 0) | (weights > 0) & ~is_known
    for codes, size in keys:
        is_invalid |= (weights != 0) & ((codes < 0) | (codes >= size))
    is_known = (is_known & ~is_invalid)[:, None]
    columns, weights = xp.where(is_known, columns, 0), xp.where(is_known[:, 0], weights, 0)
    if has_probe := has_row_output and data.weights is not None:
        rng = np.random.default_rng(0)
        probes = tuple(xp.asarray(rng.normal(size=(len(g), 1)), dtype) for g in levels.groups)
        columns = xp.concatenate([columns, levels.expand(probes)], axis=1)

    demean = _demean_on_host if xp is np else _demean
    residuals, rank, unnested_rank, converged = demean(
        group_count, columns, weights, levels, tuple(clusters)
    )
    if has_probe:
        is_known &= abs(residuals[:, -1:]) < _MAX_UNEXPLAINED
        columns, residuals = columns[:, :-1], residuals[:, :-1]

    def sum_squares(values: Any) -> Any:
        values = weights[:, None] * values * values
        if xp is np:
            return np.stack([np.bincount(ids, column, group_count) for column in values.T], axis=1)
        return lax.stop_gradient(Segments(ids, group_count).sum(values))

    squares = compute_reference_squares(
        sum_squares(columns), sum_squares(residuals) * (len(keys) > 1), k
    )
    leverage = None
    if len(keys) == 1:
        codes, length = (
            levels.codes[0],
            {"minlength" if xp is np else "length": len(levels.groups[0])},
        )
        is_shared = xp.bincount(codes, (weights > 0).astype(dtype), **length)[codes] > 1
        totals = xp.where(is_shared, xp.bincount(codes, weights, **length)[codes], 1)
        leverage = xp.where(is_shared, weights / totals, 0).astype(dtype)
    # NaN gives a group with invalid rows its status.
    residuals = xp.where(is_known & converged[ids, None], residuals, np.nan)
    absorbed = AbsorbedEffects(squares.astype(dtype), rank, unnested_rank)
    return RaggedData(
        residuals[:, :k], residuals[:, k:].T, data.weights, absorbed, leverage
    ), converged


def _encode_levels(ids: Any, group_count: int, codes: Any, size: int) -> tuple[Any, Any]:
    """Return codes that are distinct between groups, and the group of each level."""
    xp = get_namespace(ids)
    if xp is np:
        cells = factorize(ids.astype(np.int64) * size + codes.clip(0, size - 1))
        return cells.codes, ids[cells.representative_rows]
    cells = ids.astype(np.int32) * size + jnp.clip(codes.astype(np.int32), 0, size - 1)
    if group_count * size <= 2 * len(ids):
        return cells, jnp.arange(group_count * size, dtype=np.int32) // size
    distinct, inverse = jnp.unique(cells, return_inverse=True, size=len(ids))
    return inverse.astype(np.int32), distinct // size


def _make_projector(
    group_count: int, weights: np.ndarray, levels: Levels
) -> tuple[FixedEffectsProjector, Any, list[np.ndarray]]:
    """Return the projector of the rows of positive weight, their index, and their used levels."""
    kept: Any = slice(None) if weights.all() else np.flatnonzero(weights)
    sets, used = [], []
    for codes, groups in zip(*jax.tree.map(np.asarray, levels), strict=True):
        compact = factorize(codes[kept])
        used.append(codes[kept][compact.representative_rows])
        sets.append(EffectLevels(compact.codes, groups[used[-1]]))
    kept_weights = None if (weights[kept] == 1).all() else weights[kept].astype(np.float64)
    return FixedEffectsProjector(FixedEffectsStructure(sets, group_count), kept_weights), kept, used


def _demean_on_host(
    group_count: int, columns: Any, weights: Any, levels: Levels, clusters: Any
) -> Demeaned:
    columns, weights, levels, clusters = jax.tree.map(
        np.asarray, (columns, weights, levels, clusters)
    )
    zeros = np.zeros(group_count, np.int32)
    if not weights.any():
        return Demeaned(columns, zeros, zeros, zeros == 0)

    def demean() -> Demeaned:
        projector, kept, used = _make_projector(group_count, weights, levels)
        within = absorb_columns(
            projector, np.array(columns.T, np.float64, order="C"), kept, clusters
        )
        residuals, excluded = within.columns.T, np.flatnonzero(weights == 0)
        residuals[excluded] -= np.nan_to_num(within.absorption.means)[
            levels.groups[0][levels.codes[0][excluded]]
        ]
        for codes, groups, indices, effects in zip(
            *levels, used, within.absorption.effects, strict=True
        ):
            table = np.zeros((len(groups), len(effects)))
            table[indices] = effects.T
            residuals[excluded] -= table[codes[excluded]]
        ranks = within.rank.astype(np.int32), within.unnested_rank.astype(np.int32)
        return Demeaned(residuals.astype(columns.dtype, copy=False), *ranks, within.converged)

    return run_in_worker(demean)


def _solve_on_host(group_count: int, weights: Any, levels: Levels, sums: Effects) -> Any:
    weights, levels, sums = jax.tree.map(np.asarray, (weights, levels, sums))
    effects = tuple(np.zeros_like(part) for part in sums)

    def solve() -> None:
        projector, _, used = _make_projector(group_count, weights, levels)
        used_sums = [
            part[indices].astype(np.float64) for part, indices in zip(sums, used, strict=True)
        ]
        precision = max(CG_TOLERANCE, 4 * float(np.finfo(weights.dtype).eps))
        tolerance = precision**2 * projector.sum_explained_squares(used_sums)
        solutions = projector.solve_effects(used_sums, tolerance)
        for effect, indices, solution in zip(effects, used, solutions, strict=True):
            effect[indices] = solution

    if weights.any():
        run_in_worker(solve)
    return effects


def _call_host(function: Any, like: Any, *args: Any) -> Any:
    """Call `function` from a compiled program. Bytes keep float64 in a thread without x64."""
    specs = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), (args, like))

    def to_bytes(array: Array) -> Array:
        return array if array.itemsize < 8 else lax.bitcast_convert_type(array, np.uint32)

    def call(*encoded: Any) -> Any:
        decoded = jax.tree.map(
            lambda array, spec: np.ascontiguousarray(array).view(spec.dtype).reshape(spec.shape),
            encoded,
            specs[0],
        )
        return jax.tree.map(
            lambda a: a if a.itemsize < 8 else np.ascontiguousarray(a)[..., None].view(np.uint32),
            function(*decoded),
        )

    encode = partial(jax.tree.map, to_bytes)
    results = jax.pure_callback(
        call, jax.eval_shape(encode, specs[1]), *encode(args), vmap_method="sequential"
    )
    return jax.tree.map(
        lambda a, spec: a if a.dtype == spec.dtype else lax.bitcast_convert_type(a, spec.dtype),
        results,
        specs[1],
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _demean(
    group_count: int, columns: Array, weights: Array, levels: Levels, clusters: Any
) -> Demeaned:
    zeros = jnp.zeros(group_count, np.int32)

    def run_on_device() -> Demeaned:
        residuals, converged = demean_on_device(levels, weights, group_count, columns)
        return Demeaned(
            residuals, *_count_ranks(levels, weights > 0, clusters, group_count), converged
        )

    host_function, like = (
        partial(_demean_on_host, group_count),
        Demeaned(columns, zeros, zeros, zeros == 0),
    )
    return devices.select_by_platform(
        lambda: _call_host(host_function, like, columns, weights, levels, clusters), run_on_device
    )


@_demean.defjvp
@use_kernel_config()
def _compute_demean_jvp(group_count: int, primals: Any, tangents: Any) -> Any:
    """The derivative is one more projection: `dr = dv - D (D'WD)^+ D'(W dv + dW r)`."""
    result, (_, weights, levels, _) = _demean(group_count, *primals), primals
    column_tangents, weight_tangents = tangents[:2]
    sums = levels.sum_rows(
        weights[:, None] * column_tangents + weight_tangents[:, None] * result.columns
    )

    def solve(_: Any, sums: Effects) -> Effects:
        return devices.select_by_platform(
            lambda: _call_host(partial(_solve_on_host, group_count), sums, weights, levels, sums),
            lambda: solve_on_device(levels, weights, group_count, sums, schur.MAX_STEPS)[0],
        )

    effects = lax.custom_linear_solve(
        lambda effects: levels.sum_rows(weights[:, None] * levels.expand(effects)),
        sums,
        solve,
        symmetric=True,
    )
    no_tangents = (np.zeros(array.shape, jax.dtypes.float0) for array in result[1:])
    return result, Demeaned(column_tangents - levels.expand(effects), *no_tangents)


def _count_ranks(
    levels: Levels, is_used: Bool[Array, " n"], clusters: Any, group_count: int
) -> tuple[Int[Array, " g"], Int[Array, " g"]]:
    """Return the rank, counted in pairs of sets, and the rank that is not nested in `clusters`."""
    order = sorted(range(len(levels.codes)), key=lambda i: -len(levels.groups[i]))
    row_groups = levels.groups[0][levels.codes[0]]
    counts, is_nested = {}, {}
    for i in order:
        codes, groups = levels.codes[i], levels.groups[i]
        has_rows = jnp.zeros(len(groups), np.int32).at[codes].max(is_used.astype(np.int32))
        counts[i], is_nested[i] = (
            jax.ops.segment_sum(has_rows, groups, group_count),
            jnp.zeros(group_count, bool),
        )
        for keys in clusters:
            level_keys = jax.ops.segment_max(
                jnp.where(is_used, keys, keys.min()), codes, len(groups)
            )
            is_nested[i] |= ~jnp.zeros(group_count, bool).at[row_groups].max(
                is_used & (level_keys[codes] != keys)
            )
    rank = unnested_rank = zeros = jnp.zeros(group_count, np.int32)
    for position, j in enumerate(order):
        overlap = unnested_overlap = zeros
        for i in order[:position]:
            components = count_components(levels, i, j, is_used, group_count)
            overlap = jnp.maximum(overlap, components)
            unnested_overlap = jnp.maximum(unnested_overlap, jnp.where(is_nested[i], 0, components))
        rank += counts[j] - overlap
        unnested_rank += jnp.where(is_nested[j], 0, counts[j] - unnested_overlap)
    return rank, jnp.maximum(unnested_rank, jnp.minimum(rank, 1))
