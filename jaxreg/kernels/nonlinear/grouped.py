"""Rowwise models on host data, in groups of any size.

Groups of similar size share a block of tiles. Blocks have a few fixed shapes, so new data needs
no recompilation.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.layouts.chunked import make_segments
from jaxreg.kernels.layouts.packer import Tiling
from jaxreg.kernels.layouts.planner import plan_blocks
from jaxreg.kernels.nonlinear import eager, host
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult
from jaxreg.kernels.nonlinear.descent import SolverConfig
from jaxreg.kernels.nonlinear.fixed_effects import make_absorbing_descent
from jaxreg.kernels.nonlinear.model import Inputs, Model
from jaxreg.kernels.nonlinear.normal_equations import linearize_tiles
from jaxreg.kernels.nonlinear.traced import solve_on_device
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import devices, tuning
from jaxreg.runtime.chunking import collect_items, map_in_chunks, pad_items, trim_items
from jaxreg.runtime.namespace import (
    select_backend,
    select_kernel,
)
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.pytrees import select_items
from jaxreg.runtime.threads import map_in_threads
from jaxreg.runtime.tuning import ChunkShape
from jaxreg.tracing.scalarize import UnsupportedError


@dataclass(frozen=True, eq=False)
class GroupedRows:
    """The rows of a sample and their partition into independently fitted groups."""

    x: Inputs  # the `per_tile` arrays have rows on their first axis
    y: Float[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"] | None
    levels: Sequence[Int[np.ndarray, " n"]]  # level codes, per set of fixed effects
    grouping: Grouping

    def solve(self, config: SolverConfig, jobs: DescentJob, progress: Progress) -> OptimizeResult:
        """Solve each job. On input, `jobs.first_tile` holds the group index."""
        row_count = int(self.grouping.sizes[jobs.first_tile].sum())
        with devices.prefer_accelerator(not self.levels and tuning.is_worth_transfer(row_count)):
            return self._solve_blocks(config, jobs, progress)

    def _solve_blocks(
        self, config: SolverConfig, jobs: DescentJob, progress: Progress
    ) -> OptimizeResult:
        sizes = self.grouping.sizes[jobs.first_tile]
        order = (-sizes).argsort(kind="stable")  # largest first, to balance the threads

        def fit_block(block: tuple[np.ndarray, ChunkShape]) -> tuple[np.ndarray, OptimizeResult]:
            job_indices, shape = order[block[0]], block[1]
            data, levels, block_jobs = self._pack_block(select_items(jobs, job_indices), shape)
            width = tuning.get_block_descent_width(shape, config.model.k, len(self.grouping.sizes))
            if devices.is_accelerated() and not levels:
                results = _solve_block_on_device(config, width, data, block_jobs)
                progress.advance(len(job_indices))
                return job_indices, results
            if levels:
                run_jobs = make_absorbing_descent(config, data, levels, width)
                data = jax.device_put(data)
            else:
                data = select_backend(data, is_eager=shape.is_eager)
                run_jobs = host.make_descent(config, data, width, len(sizes))
            is_large = not levels and tuning.is_worth_screening(len(sizes), int(sizes.sum()))
            return job_indices, host.solve_on_host(
                config,
                data,
                block_jobs,
                run_jobs,
                progress,
                is_large=is_large and not shape.is_eager,
            )

        if not self.levels and len(sizes):
            shape, value_count = (
                tuning.choose_interpreted_shape(sizes),
                int(sizes.sum()) * _get_row_width(self.x),
            )
            if eager.is_interpreted(config, len(sizes), value_count, self._make_example(shape)):
                return collect_items(
                    map_in_threads(fit_block, [(np.arange(len(sizes)), shape)]), sizes.shape
                )
        ordinary_shape, large_shape = tuning.choose_nonlinear_shapes(
            self.grouping.sizes, _get_row_width(self.x)
        )
        max_rows = tuning.get_max_rows_for_default_shape(ordinary_shape)
        blocks = plan_blocks(
            sizes[order], ordinary_shape, max_rows=max_rows, get_large_shape=lambda _: large_shape
        )
        return collect_items(map_in_threads(fit_block, blocks), sizes.shape)

    def _make_example(self, shape: ChunkShape) -> Tile:
        rows = np.zeros((1, shape.height), int)
        inputs = Inputs(
            select_items(self.x.per_tile, rows), jax.tree.map(np.asarray, self.x.shared)
        )
        return Tile(inputs, self.y[rows], self.y[rows])

    def _pack_block(
        self, jobs: DescentJob, shape: ChunkShape
    ) -> tuple[Tile, list[np.ndarray], DescentJob]:
        order, starts, sizes = self.grouping
        # An empty group gets one placeholder row of zero weight.
        is_empty, last_row = sizes[jobs.first_tile] == 0, sizes.sum() - 1
        grouping = Grouping(
            order, np.minimum(starts[jobs.first_tile], last_row), sizes[jobs.first_tile] + is_empty
        )
        tiling = Tiling(grouping, shape.height)
        packer = tiling.make_chunk_packer(shape)
        weights = packer.pack_weights(self.weights, self.y.dtype)
        weights[tiling.first_tiles[is_empty]] = 0
        inputs = Inputs(
            tuple(map(packer.pack, self.x.per_tile)), jax.tree.map(np.asarray, self.x.shared)
        )
        data = Tile(
            inputs,
            packer.pack(self.y),
            weights,
            segments=make_segments(packer, shape, len(is_empty)),
        )
        jobs = jobs._replace(
            first_tile=np.int32(tiling.first_tiles), tile_count=np.int32(tiling.tile_counts)
        )
        return data, list(map(packer.pack, self.levels)), jobs


def _solve_block_on_device(
    config: SolverConfig, width: int, data: Tile, jobs: DescentJob
) -> OptimizeResult:
    count = len(jobs.start)
    padded_count = min(tuning.round_up_count(count), len(data.Y))
    data = data._replace(segments=replace(data.segments, count=padded_count))
    inputs = jax.device_put(
        (data, host.disable_padding(pad_items(jobs, padded_count), count), np.int32(count))
    )
    return trim_items(solve_on_device(config, int(jobs.max_steps[0]), width, *inputs), count)


def _get_row_width(x: Inputs) -> int:
    return max(array[:1].size for array in x.per_tile)


def compute_row_jacobians(
    model: Model, theta: Float[np.ndarray, "g k"], group: Int[np.ndarray, " n"], x: Inputs, y: Any
) -> Float[np.ndarray, "k+1 n"]:
    """Return each row's Jacobian and residual, at the parameters of its group."""

    def load_rows(rows: slice) -> Any:
        arrays = jax.tree.map(lambda array: array[rows, None], (x.per_tile, y))
        return theta.take(group[rows], 0, mode="clip"), *arrays

    def linearize_rows(chunk: Any, *, is_eager: bool = False) -> Any:
        row_theta, inputs, outcomes = chunk
        data = Tile(Inputs(inputs, jax.tree.map(np.asarray, x.shared)), outcomes, None)
        return np.asarray(
            select_kernel(linearize_tiles, is_eager=is_eager)(model, row_theta, data)
        )[..., 0]

    row_count, values_per_row = len(group), _get_row_width(x) * model.k
    if row_count and tuning.is_small_job(row_count * values_per_row):
        with suppress(UnsupportedError):
            size = min(row_count, tuning.CACHE_BATCH_ROW_COUNT)
            return map_in_chunks(
                partial(linearize_rows, is_eager=True), load_rows, row_count, size, order="F"
            ).T
    chunk_size = tuning.get_jacobian_chunk_size(row_count, values_per_row)
    return map_in_chunks(linearize_rows, load_rows, row_count, chunk_size, order="F").T
