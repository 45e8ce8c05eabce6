"""Least squares of host data on an accelerator: each block is one transfer and one program."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxreg.kernels.grouping import Grouping, as_slice
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.layouts.planner import split_runs
from jaxreg.kernels.layouts.ragged import RaggedData, RaggedLayout
from jaxreg.kernels.least_squares.solution import Solution
from jaxreg.kernels.least_squares.solver import Layout
from jaxreg.kernels.options import SolveOptions
from jaxreg.runtime import tuning
from jaxreg.runtime.buffers import allocate_aligned
from jaxreg.runtime.chunking import pad_items
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.pytrees import select_items
from jaxreg.runtime.threads import map_in_threads

SolverStage = Callable[[Layout, SolveOptions], Solution]


def fits_on_device(source: RowSource, sizes: Int[np.ndarray, " g"]) -> np.ndarray:
    """Mask the groups that can stay on the device whole, with room for their temporaries."""
    return sizes * (source.term_count + source.outcome_count) <= tuning.get_chunk_capacity(
        resident=True
    )


def solve_resident_blocks(
    source: RowSource,
    grouping: Grouping,
    stage: SolverStage,
    options: SolveOptions,
    groups: Int[np.ndarray, " some"],
) -> Iterator[tuple[np.ndarray, Solution]]:
    """Yield each block's groups and padded solution. Threads overlap transfers with work."""
    sizes = grouping.sizes[groups]
    row_capacity, group_capacity = tuning.choose_device_block(
        sizes, source.term_count + source.outcome_count
    )

    def solve_block(run: slice) -> tuple[np.ndarray, Solution]:
        block, (order, starts, _) = groups[run], grouping
        ids = np.arange(len(block), dtype=np.int32).repeat(sizes[run])
        positions = np.arange(len(ids)) + (starts[block] - sizes[run].cumsum() + sizes[run])[ids]
        rows = as_slice(positions if order is None else order[positions].astype(np.intp))
        row_count, group_count = row_capacity, group_capacity
        if len(ids) > row_capacity:
            shape = tuning.choose_single_group_shape(len(ids), is_eager=False)
            row_count, group_count = shape.tile_count * shape.height, 1

        values = allocate_aligned(
            (source.term_count + source.outcome_count, row_count), source.dtype
        )
        values[:, len(ids) :] = 0
        if len(ids):
            source.write(rows, values[:, : len(ids)])
        pad = partial(pad_items, size=row_count, fill=0)
        inputs = (
            values,
            pad(select_items((source.weights, source.leverage), rows), dtype=source.dtype),
            pad_items(select_items(source.absorbed, block), group_count),
            pad(ids, fill=group_count),
            pad(select_items(tuple(source.clusters), rows)),
        )
        solution = jax.device_get(
            _solve_block(stage, options, source.term_count, group_count, *jax.device_put(inputs))
        )
        if solution.per_row is not None:
            assert source.output is not None
            source.output[:, rows] = solution.per_row[0, :, : len(ids)]
        return block, solution._replace(per_row=None)

    return map_in_threads(solve_block, split_runs(sizes, row_capacity, group_capacity))


@partial(jit, static_argnums=(0, 1, 2, 3))
def _solve_block(
    stage: SolverStage,
    options: SolveOptions,
    k: int,
    group_count: int,
    values: Any,
    row_scalars: Any,
    absorbed: Any,
    ids: Any,
    clusters: Any,
) -> Solution:
    weights, leverage = row_scalars
    data = RaggedData(values[:k].T, values[k:], weights, absorbed, leverage)
    return stage(RaggedLayout(data, ids, group_count, clusters), options)
