"""Quantile regression drivers, for blocks of host data and for compiled programs."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.layouts.chunked import RowSource, make_segments, pack_tile
from jaxreg.kernels.layouts.packer import RowIndex, Tiling
from jaxreg.kernels.layouts.planner import plan_blocks
from jaxreg.kernels.layouts.ragged import RaggedData, RaggedLayout
from jaxreg.kernels.least_squares import rowwise
from jaxreg.kernels.least_squares.compiled import fit_dense, fit_ragged
from jaxreg.kernels.least_squares.solution import Solution
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.quantile.interior_point import (
    Optimum,
    WhitenedRows,
    compute_inverse_root,
    solve_interior_point,
    solve_with_root,
)
from jaxreg.kernels.quantile.simplex import BasisEquations, refine_optimum, solve_basis
from jaxreg.kernels.quantile.summary import QuantileSummary, summarize_optimum
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.shards import UNSHARDED, Shards
from jaxreg.kernels.status import Status
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import devices, tuning
from jaxreg.runtime.chunking import collect_items, trim_items
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.namespace import (
    einsum,
    select_backend,
)
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.threads import map_in_threads, run_in_worker
from jaxreg.runtime.tuning import ChunkShape

# A least-squares solve with these options determines the rank and whitens the rows.
WHITENING_OPTIONS = SolveOptions(
    None, include_description=True, row_function=rowwise.whiten_rows, include_root=True
)
_MAX_CORRECTIONS = 6


class QuantileSolution(NamedTuple):
    coef: Float[Any, "g q k"]  # NaN where not identified
    solution: Float[Any, "g q k"]
    se: Float[Any, "g q k"]
    vcov: Float[Any, "g q k k"]
    objective: Float[Any, "g q"]
    rss: Float[Any, "g q"]
    status: Any
    has_full_rank: Any  # whether the fitted rows have the rank of the whitened rows
    whitened: QuantileSummary


def fit_blocks(
    ols_solution: Solution,
    Q: Float[np.ndarray, "k n"],
    y: Any,
    weights: Any,
    grouping: Grouping,
    levels: Any,
) -> QuantileSolution:
    """Fit each group at each of `levels`. `Q` and `ols_solution` come from `WHITENING_OPTIONS`."""
    order, starts, sizes = grouping
    sizes = np.where(np.isnan(np.asarray(ols_solution.rss[:, 0])), 0, sizes)

    def fit() -> QuantileSummary:
        # A few large groups are preprocessed on the host, which leaves little to accelerate.
        is_worthwhile = len(sizes) > 64 and tuning.is_worth_transfer(int(sizes.sum()))
        with devices.prefer_accelerator(is_worthwhile):
            return _fit_whitened(Q, y, weights, Grouping(order, starts, sizes), levels)

    return _unwhiten_summary(ols_solution, run_in_worker(fit))


def _fit_whitened(
    Q: Float[np.ndarray, "k n"], y: Any, weights: Any, grouping: Grouping, levels: Any
) -> QuantileSummary:
    order, starts, sizes = grouping
    shape = tuning.choose_iterative_shape(sizes, len(Q), state_count=16)

    def fit_block(block: tuple[np.ndarray, ChunkShape]) -> tuple[np.ndarray, QuantileSummary]:
        groups, block_shape = block
        is_large, is_eager = block_shape != shape, shape.is_eager
        tile = _pack_whitened_rows(
            Q, y, weights, Grouping(order, starts[groups], sizes[groups]), block_shape, is_large
        )
        device_tile = select_backend(tile, is_eager=is_eager)

        def fit_level(level: float) -> QuantileSummary:
            q, optimum = Q.dtype.type(level), None
            if len(groups) == 1 and (is_large or is_eager):
                optimum = _solve_with_preprocessing(tile, q, sizes[groups[0]], is_eager=is_eager)
            if optimum is None and devices.is_accelerated():
                summary = _solve_and_summarize(device_tile, q)
            else:
                summary = summarize_optimum(
                    device_tile, q, optimum or _solve_block(device_tile, q, None)
                )
            summary = trim_items(summary, len(groups))
            progress.advance(len(groups))
            return summary

        return groups, jax.tree.map(
            lambda *arrays: np.stack(arrays, axis=1), *map_in_threads(fit_level, levels)
        )

    max_rows = shape.tile_count * shape.height
    get_large_shape = partial(tuning.choose_single_group_shape, is_eager=shape.is_eager)
    blocks = plan_blocks(sizes, shape, max_rows=max_rows, get_large_shape=get_large_shape)
    with Progress(len(sizes) * len(levels), "Fitting") as progress:
        return collect_items(map_in_threads(fit_block, blocks), sizes.shape)


def _solve_block(tile: Tile, q: Any, initial_coef: Any) -> Optimum:
    """Solve a block. `refine_optimum` is compiled and run only if an optimum is not unique."""
    optimum, dual = solve_interior_point(tile, q, initial_coef)
    if np.asarray(dual.is_unique).all():
        return optimum
    return optimum._replace(coef=refine_optimum(tile, q, optimum.coef, dual))


@jit
def _solve_and_summarize(tile: Tile, q: Any) -> QuantileSummary:
    """Compute `_solve_block` and its summary in one program, with no wait for the host."""
    optimum, dual = solve_interior_point(tile, q, None)
    coef = lax.cond(
        dual.is_unique.all(),
        lambda: optimum.coef,
        lambda: refine_optimum(tile, q, optimum.coef, dual),
    )
    return summarize_optimum(tile, q, optimum._replace(coef=coef))


def _pack_whitened_rows(
    Q: Any, y: Any, weights: Any, grouping: Grouping, shape: ChunkShape, is_single_group: bool
) -> Tile:
    def write(rows: RowIndex, out: np.ndarray) -> None:
        for target, column in zip(out, (*Q, y), strict=True):
            target[:] = column[rows] if isinstance(rows, slice) else column.take(rows)

    packer = Tiling(grouping, shape.height).make_chunk_packer(shape)
    segments = make_segments(packer, shape, len(grouping.sizes))
    if is_single_group:
        segments = replace(segments, count=1)
    return pack_tile(packer, RowSource(write, len(Q), 1, weights, dtype=Q.dtype), segments)


def _solve_with_preprocessing(tile: Tile, q: Any, n: int, *, is_eager: bool) -> Optimum | None:
    """Solve one large group by Portnoy-Koenker (1997) preprocessing, or return None on failure.

    A fit to a subsample identifies the rows far above or below the optimum. Each of the two sets is
    merged into one row, which is exact as long as none of their residuals changes sign.
    """
    k = len(tile.X.values)
    sample_size = int(1.2 * (k * n) ** (2 / 3))
    if 4 * sample_size > n:
        return None
    # Use einsum throughout: BLAS worker threads busy-wait and starve the XLA kernels.
    shape, w = (
        tuning.choose_single_group_shape(sample_size + sample_size // 4, is_eager=is_eager),
        np.ravel(cast(Any, tile.weights))[:n],
    )
    Q, y = tile.X.values.reshape(k, -1)[:, :n], tile.Y.values.ravel()[:n]

    def solve_subproblem(
        rows: np.ndarray, merged_masks: list[np.ndarray], initial_coef: np.ndarray
    ) -> Optimum:
        # Each merged set becomes its weighted mean, with its total weight.
        merged_weights = [w * mask for mask in merged_masks if mask.any()]
        reduced_Q = np.column_stack(
            [
                Q[:, rows],
                *(np.einsum("kn,n", Q, weights) / weights.sum() for weights in merged_weights),
            ]
        )
        reduced_y = np.append(
            y[rows], [np.einsum("n,n", y, weights) / weights.sum() for weights in merged_weights]
        )
        reduced_w = np.append(w[rows], [weights.sum() for weights in merged_weights])
        grouping = Grouping(None, np.zeros(1, int), np.array([len(reduced_y)]))
        reduced_tile = _pack_whitened_rows(
            reduced_Q.astype(Q.dtype), reduced_y, reduced_w, grouping, shape, is_single_group=True
        )
        return jax.tree.map(
            np.asarray,
            _solve_block(select_backend(reduced_tile, is_eager=is_eager), q, initial_coef),
        )

    optimum = solve_subproblem(
        np.random.default_rng(0).integers(n, size=sample_size),
        [],
        np.einsum("kn,n", Q, w * y)[None],
    )
    # The row norm is proportional to the standard error of the fitted value.
    standardized = (y - np.einsum("k,kn", optimum.coef[0], Q)) / np.sqrt(
        np.einsum("kn,kn->n", Q, Q)
    )
    ranks = np.clip(
        np.count_nonzero(standardized < 0) + np.array([-sample_size, sample_size]) // 2, 0, n - 1
    )
    low, high = np.partition(standardized, ranks)[ranks]
    is_below, is_above = standardized < low, standardized > high
    for _ in range(_MAX_CORRECTIONS):
        if (
            len(rows := np.flatnonzero(~(is_below | is_above))) + 2
            > shape.tile_count * shape.height
        ):
            break
        optimum = solve_subproblem(rows, [is_below, is_above], optimum.coef)
        residual = w * (y - np.einsum("k,kn", optimum.coef[0], Q))
        has_wrong_sign = is_below & (residual > optimum.residual_tolerance) | is_above & (
            residual < -optimum.residual_tolerance
        )
        if not has_wrong_sign.any():
            return optimum if optimum.converged else None
        is_below, is_above = is_below & ~has_wrong_sign, is_above & ~has_wrong_sign
    return None


@jit
def fit_compiled(
    tile: Tile, levels: Float[Array, " q"], shards: Shards = UNSHARDED
) -> QuantileSolution:
    """Fit one problem per tile."""
    ols_solution: Any = fit_dense(
        lax.stop_gradient(tile), WHITENING_OPTIONS._replace(shards=shards)
    )
    X = jnp.broadcast_to(tile.X, (len(tile.Y), *tile.X.shape[1:]))
    tile = tile._replace(X=X, segments=Segments(shards=shards))
    return _fit_tiles(tile, ols_solution.per_row, ols_solution, levels)


@partial(jit, static_argnums=2)
def fit_compiled_groups(
    data: RaggedData,
    ids: Int[Array, " n"],
    group_count: int,
    levels: Float[Array, " q"],
    shards: Shards = UNSHARDED,
) -> QuantileSolution:
    """Fit one problem per distinct value of `ids`."""
    ols_solution: Any = fit_ragged(
        lax.stop_gradient(data), ids, (), group_count, WHITENING_OPTIONS._replace(shards=shards)
    )
    tile, rows = RaggedLayout(data, ids, group_count, single_chunk=True).load_chunk(0)
    Q = jnp.take(ols_solution.per_row[0], rows, axis=1, mode="fill", fill_value=0).swapaxes(0, 1)
    return _fit_tiles(
        tile._replace(segments=replace(tile.segments, shards=shards)), Q, ols_solution, levels
    )


def _fit_tiles(
    tile: Tile, Q: Float[Array, "t k r"], ols_solution: Any, levels: Float[Array, " q"]
) -> QuantileSolution:
    """Fit each of `levels`, where `Q` is the whitened `tile.X`.

    Derivatives come from the implicit function theorem, applied to the `BasisEquations`.
    """
    y, segments = tile.Y[:, 0], tile.segments
    is_valid_level = (levels > 0) & (levels < 1)  # a traced level was not validated
    levels = jnp.where(is_valid_level, levels, 0.5)
    weights = jnp.broadcast_to(1 if tile.weights is None else tile.weights, y.shape).astype(y.dtype)
    valid_mask = (weights > 0) & ~jnp.isnan(segments.gather(ols_solution.rss))
    X, y = jnp.where(valid_mask[..., None], tile.X, 0), jnp.where(valid_mask, y, 0)
    Q = jnp.where(valid_mask[:, None], Q, 0)
    whitened = lax.stop_gradient(
        Tile(Q.mT, y[:, None], jnp.where(valid_mask, weights, 0), segments=segments)
    )

    def fit_level(q: Array) -> tuple[QuantileSummary, BasisEquations]:
        optimum, dual = solve_interior_point(whitened, q, None)
        coef, equations = solve_basis(WhitenedRows(whitened), q, optimum.coef, dual)
        return summarize_optimum(whitened, q, optimum._replace(coef=coef)), equations

    summary, equations = lax.map(fit_level, lax.stop_gradient(levels))
    fits = _unwhiten_summary(
        ols_solution, jax.tree.map(lambda array: array.swapaxes(0, 1), summary)
    )

    def attach_derivatives(
        coef: Array, equations: BasisEquations, level: Any
    ) -> tuple[Array, Array]:
        """Return increments of `coef` and the objective that are zero but carry derivatives."""
        row_weights, inverse = jax.tree.map(jnp.nan_to_num, equations)
        # In these coordinates the equations' matrix is nearly the identity.
        root = einsum("gij,gjk->gik", jnp.nan_to_num(ols_solution.root), inverse)
        residual = y - einsum("trk,tk->tr", X, segments.gather(jnp.nan_to_num(coef)))
        columns = einsum("tri,tik->trk", X, segments.gather(root))
        matrix = segments.sum(einsum("jtr,trk->tjk", row_weights, columns))
        rhs = segments.sum(einsum("jtr,tr->tj", row_weights, residual))
        gram = einsum("gji,gjk->gik", matrix, matrix)
        step = solve_with_root(compute_inverse_root(gram), einsum("gjk,gj->gk", matrix, rhs))
        step = einsum("gkj,gj->gk", root, step - lax.stop_gradient(step))
        residual -= einsum("trk,tk->tr", X, segments.gather(step))
        losses = jnp.where(jnp.isfinite(weights), weights, 0) * residual * (level - (residual < 0))
        objective = segments.sum(losses.sum(1))
        return step, objective - lax.stop_gradient(objective)

    step, objective_change = jax.vmap(attach_derivatives, (1, 0, 0), 1)(
        fits.solution, equations, levels
    )
    outputs = {
        "coef": fits.coef + step,
        "objective": fits.objective + objective_change,
        "se": fits.se,
        "vcov": fits.vcov,
    }
    for name, array in outputs.items():
        is_valid = jnp.expand_dims(is_valid_level, (0, *range(2, array.ndim)))
        outputs[name] = jnp.where(is_valid & ~jnp.isnan(array), array, jnp.nan)
    return fits._replace(
        **outputs, status=jnp.where(is_valid_level[None], fits.status, np.int8(Status.INVALID_DATA))
    )


def _unwhiten_summary(ols_solution: Any, summary: QuantileSummary) -> QuantileSolution:
    """Transform `summary` to the original coordinates. `ols_solution` decides identification."""
    xp, root, status = (
        ols_solution.root.__array_namespace__(),
        ols_solution.root[:, None],
        ols_solution.status,
    )
    with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        solution, vcov = (root @ summary.coef[..., None])[..., 0], root @ summary.vcov @ root.mT
        is_fitted, is_perfect = ~xp.isnan(ols_solution.rss), ols_solution.rss == 0
        converged, is_tied = summary.converged | is_perfect, summary.is_tied & ~is_perfect
        is_identified = ~xp.isnan(ols_solution.coef) & converged[..., None]
        vcov = xp.where(is_perfect[..., None, None], 0, vcov)
        max_variance = summary.max_variance_ratio[..., None] * (root**2).sum(-1)
        is_defined = (
            is_identified
            & (ols_solution.df > 0)[..., None]
            & ~(vcov.diagonal(axis1=-2, axis2=-1) > max_variance)
            & ~is_tied[..., None]
        )
        vcov = xp.where(is_defined[..., None] & is_defined[..., None, :], vcov, np.nan)
        se = xp.sqrt(vcov.diagonal(axis1=-2, axis2=-1))
    status = xp.where((status == 0) & is_tied, np.int8(Status.TIED_OUTCOME), status)
    status = xp.where(
        (status == 0) & xp.isnan(se).any(-1), np.int8(Status.DEGENERATE_VARIANCE), status
    )
    status = xp.where(is_fitted & ~converged, np.int8(Status.NOT_CONVERGED), status)
    objective, rss = (
        xp.where(is_fitted & converged, xp.where(is_perfect, 0, a), np.nan)
        for a in (summary.objective, summary.rss)
    )
    return QuantileSolution(
        xp.where(is_identified, solution, np.nan),
        solution,
        se,
        vcov,
        objective,
        rss,
        status,
        summary.rank >= ols_solution.rank,
        summary,
    )
