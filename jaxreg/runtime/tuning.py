"""Device-dependent sizes and kernel choices. They change a result by rounding error at most.

The CPU values are measured. The accelerator values follow the heuristic that a few large kernel
launches are faster than many small ones.
"""

import os
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.runtime import devices

# Up to this many columns, one fused loop over all column products is faster than a matmul.
FUSED_COLUMNS = 12
# Up to this many terms, per-group linear algebra is scalarized. Compile time grows cubically.
SCALAR_TERMS = 8
# More than 8 host threads would mostly wait for the GIL.
THREAD_COUNT = min(8, getattr(os, "process_cpu_count", os.cpu_count)() or 1)
# The number of chunks cached between the passes over a block of groups.
MAX_CACHED_CHUNKS = 3
# The number of values per partition of a dataset.
PARTITION_VALUE_COUNT = 12_000_000
# The number of rows per batch of NumPy operations, chosen to fit in the CPU cache.
CACHE_BATCH_ROW_COUNT = 1 << 15
# The maximum number of rows per tile of a large group in a nonlinear fit.
MAX_NONLINEAR_TILE_HEIGHT = 8192

_SLICES_PER_HOST_CALL = 4  # cache-sized slices per call, to amortize the dispatch overhead
_TILE_HEIGHTS: tuple[int, ...] = (8, 32, 256)
_ITERATIVE_TILE_HEIGHTS = (8, 16, 24, 32, 64, 104, 160, 208, 256)  # padding costs every iteration
_INTERPRETED_TILE_HEIGHTS = (16, 64, 256)
_TILE_OVERHEAD_ROWS = 24  # cost of one tile's gather and scatter, in row equivalents
_SMALL_DATA_ROWS = 3300
_SMALL_CHUNK_ROWS = 4096
_MAX_EAGER_VALUES = 1 << 20  # about 30 ms on NumPy, which is half the speed of compiled kernels
_MIN_TRANSFER_ROWS = 1 << 18
_ITERATIVE_PASS_COUNT = 6  # the cost of a quantile fit or a GLM, in linear fits
_MIN_BLAS_COLUMNS = 16  # from here on, BLAS beats compiled kernels on dense batches
_MIN_RAGGED_BLAS_COLUMNS = 26  # the same where rows must first be packed into tiles
_EAGER_BATCH_VALUES = 1 << 16
_EAGER_CHUNK_VALUES = 1 << 19


class ChunkShape(NamedTuple):
    """The static shape of a kernel's input: `tile_count` tiles of `height` rows."""

    tile_count: int
    height: int
    is_eager: bool = False  # for NumPy, where `tile_count` is only a limit and no tile is padding


@cache
def get_device_capacity(device: Any) -> int:
    """Return the number of float64 values that fit in the memory of `device`."""
    return (device.memory_stats() or {}).get("bytes_limit", 1 << 32) // 8


def get_chunk_capacity(*, resident: bool = False) -> int:
    """Return the number of values per kernel call: a few megabytes on a CPU, to stay in cache.

    An accelerator holds several chunks per host thread, so that transfers overlap computation. If
    the rows are already `resident` on the device, only temporaries need memory.
    """
    if not devices.is_accelerated():
        return 1 << 19
    capacity = _floor_power_of_two(get_device_capacity(devices.resolve_device()))
    return (
        min(1 << 27, capacity // 32) if resident else min(1 << 21, capacity // (32 * THREAD_COUNT))
    )


def is_small_job(value_count: int) -> bool:
    """Return whether NumPy takes milliseconds for a job, where compiling would take a second.

    The choice depends on the size alone, so that a call's results repeat to the last bit.
    """
    is_device_requested = devices.get_default_device() is not None and devices.is_accelerated()
    return value_count <= _MAX_EAGER_VALUES and not is_device_requested


def is_eager_job(
    row_count: int, group_count: int, column_count: int, *, is_dense: bool = False
) -> bool:
    """Return whether a linear fit runs on NumPy: it is small, or so wide that BLAS is faster."""
    return is_small_job((row_count + 4 * group_count * column_count) * column_count) or (
        column_count >= (_MIN_BLAS_COLUMNS if is_dense else _MIN_RAGGED_BLAS_COLUMNS)
        and not devices.is_accelerated()
    )


def uses_parallel_blas(row_count: int, term_count: int) -> bool:
    """Return whether several host threads call BLAS on matrices that it would also parallelize."""
    return (
        term_count >= 2 * _MIN_BLAS_COLUMNS
        and row_count * term_count > _MAX_EAGER_VALUES
        and not devices.is_accelerated()
    )


def should_compile_algebra(problem_count: int, term_count: int) -> bool:
    """Return whether, after sums by BLAS, the matrices are too many and small for NumPy."""
    return term_count <= 32 and 4 * problem_count * term_count**2 > _MAX_EAGER_VALUES


def get_eager_batch_size(height: int, column_count: int) -> int:
    """Return the tiles per NumPy operation, so that its temporaries stay in cache.

    Wide jobs run on several threads, where each operation also costs a handover of the GIL.
    """
    value_count = _EAGER_BATCH_VALUES if column_count < _MIN_BLAS_COLUMNS else _EAGER_CHUNK_VALUES
    return max(1, value_count // (height * column_count))


def choose_eager_shape(sizes: np.ndarray, column_count: int) -> ChunkShape:
    """Return the chunk shape with the least padding and overhead, for groups of `sizes`."""
    max_size = max(int(sizes.max(initial=1)), 1)
    max_height = max(_EAGER_BATCH_VALUES // 2 // column_count, 4 * column_count)
    height = -(-max_size // -(-max_size // max_height))
    if len(sizes) > 1:
        heights = np.append(
            height, (height * 0.7 ** np.arange(1, 20)).astype(int).clip(min(4, height))
        )
        sample = sizes[:: len(sizes) // 256 + 1, None]
        tile_counts = (-(-sample // heights)).sum(0)
        height = int(
            heights[(tile_counts * (heights + _TILE_OVERHEAD_ROWS + column_count)).argmin()]
        )
    tile_count = _MAX_EAGER_VALUES // (column_count * max(height, column_count))
    return ChunkShape(
        max(tile_count, min(8, _EAGER_CHUNK_VALUES * 4 // (height * column_count)), 1),
        height,
        is_eager=True,
    )


def get_partition_row_count(column_count: int) -> int:
    """Return the rows per partition of a dataset. Each partition has a fixed cost per group."""
    return PARTITION_VALUE_COUNT // max(column_count, 6)


def get_descent_width(problem_count: int, row_count: int, term_count: int) -> int:
    """Return the number of nonlinear fits to vectorize. Multi-start needs several per problem."""
    values_per_problem = (row_count + term_count) * term_count
    if devices.is_accelerated():
        max_size = _floor_power_of_two(get_chunk_capacity(resident=True) // values_per_problem)
        return min(1 << 8 if problem_count < 1 << 8 else 1 << 14, max_size)
    return min(
        8 if problem_count < 64 else 64 if row_count <= 32 else 32,
        _floor_power_of_two((1 << 16) // values_per_problem),
    )


def is_worth_screening(problem_count: int, row_count: int) -> bool:
    """Return whether a full search takes about as long as compiling the kernel that shortens it."""
    return 32 * problem_count + row_count >= 1 << 16


def get_screening_width(height: int) -> int:
    """Return the problems per call of that kernel, whose tiles have `height` rows."""
    return _floor_power_of_two(4096 // height)


def is_worth_transfer(row_count: int) -> bool:
    """Return whether an iterative fit of host data should gain from an accelerator."""
    return row_count >= _MIN_TRANSFER_ROWS


def round_up_count(count: int) -> int:
    """Round `count` up to a power of four, which limits the shapes to compile."""
    return 4 ** -(-max(count - 1, 1).bit_length() // 2)


def choose_device_block(sizes: np.ndarray, column_count: int) -> tuple[int, int]:
    """Return the rows and groups of the blocks in which groups of `sizes` go to an accelerator."""
    row_count = min(
        _floor_power_of_two(get_chunk_capacity() // column_count), round_up_count(int(sizes.sum()))
    )
    group_count = min(len(sizes), row_count * len(sizes) // max(int(sizes.sum()), 1))
    return row_count, min(
        round_up_count(group_count), _floor_power_of_two(get_chunk_capacity() // column_count**2)
    )


def get_restart_batch_size(width: int, start_count: int) -> int:
    """Return the problems that a compiled search restarts together."""
    return max(4, 4 * width // start_count) if devices.is_accelerated() else 4


def get_descent_queue_size(width: int) -> int:
    """Return the number of nonlinear fits per kernel call, given `get_descent_width`."""
    return width if devices.is_accelerated() else 16 * width


def choose_nonlinear_shapes(sizes: np.ndarray, width: int) -> tuple[ChunkShape, ChunkShape]:
    """Return the chunk shapes for ordinary and for large groups, with `width` values per row."""
    chunk_rows, heights = _SMALL_CHUNK_ROWS, _TILE_HEIGHTS[1:2]
    if sizes.sum() > _SMALL_DATA_ROWS:
        chunk_rows = max(
            chunk_rows, _choose_block_size(get_chunk_capacity() // (4 * width), sizes.sum())
        )
        heights = _ITERATIVE_TILE_HEIGHTS if len(sizes) > 64 else _TILE_HEIGHTS[-1:]
    height = min(
        heights,
        key=partial(_estimate_tiling_cost, sizes[sizes <= 2 * MAX_NONLINEAR_TILE_HEIGHT], 1),
    )
    # XLA parallelizes within a tile only if it has many rows.
    min_large_size = sizes[sizes > 2 * MAX_NONLINEAR_TILE_HEIGHT].min(initial=1 << 30)
    use_max_height = min_large_size >= 1 << 18 or devices.is_accelerated()
    large_height = 1 << 15 if use_max_height else MAX_NONLINEAR_TILE_HEIGHT // 2
    tile_count = _floor_power_of_two(2 * -(-int(sizes.max()) // large_height) - 1)
    return ChunkShape(chunk_rows // height, height), ChunkShape(max(tile_count, 32), large_height)


def is_small_descent(iteration_count: int, value_count: int, term_count: int) -> bool:
    """Return whether NumPy is quick with that many solver iterations and model inputs in all."""
    return is_small_job((iteration_count * (term_count + 4) ** 2 + value_count * term_count) // 8)


def choose_interpreted_shape(sizes: np.ndarray) -> ChunkShape:
    """Return a shape that holds all groups. Each of the few heights needs a trace of the model."""
    height = min(_INTERPRETED_TILE_HEIGHTS, key=partial(_estimate_tiling_cost, sizes, 1))
    return ChunkShape(int((sizes // height + 1).sum()), height, is_eager=True)


def get_max_rows_for_default_shape(ordinary: ChunkShape) -> int:
    """Return the size of the largest group that uses the `ordinary` chunk shape."""
    return min(ordinary.tile_count * ordinary.height, 2 * MAX_NONLINEAR_TILE_HEIGHT)


def get_block_descent_width(shape: ChunkShape, term_count: int, group_count: int) -> int:
    return (
        1
        if shape.height > _TILE_HEIGHTS[-1]
        else get_descent_width(group_count, shape.height, term_count)
    )


def get_jacobian_chunk_size(row_count: int, values_per_row: int) -> int:
    """Return the number of rows to linearize per kernel call."""
    return _choose_block_size(get_chunk_capacity() // max(values_per_row, 32), row_count)


def choose_iterative_shape(sizes: np.ndarray, term_count: int, state_count: int) -> ChunkShape:
    """Return a chunk shape that stays in cache through all Newton or interior-point steps.

    The solver holds `state_count` values per row besides the terms.
    """
    if is_small_job(
        _ITERATIVE_PASS_COUNT * (int(sizes.sum()) + term_count * len(sizes)) * (term_count + 4)
    ):
        height = choose_eager_shape(sizes, term_count).height
        return ChunkShape(max(1, _EAGER_BATCH_VALUES // 2 // height), height, is_eager=True)
    chunk_rows = max(
        _SMALL_CHUNK_ROWS,
        _choose_block_size(get_chunk_capacity() // (term_count + state_count), sizes.sum()),
    )
    chunk_rows = _SMALL_CHUNK_ROWS if sizes.sum() <= _SMALL_DATA_ROWS else chunk_rows
    height = min(
        _ITERATIVE_TILE_HEIGHTS if len(sizes) > 64 else _TILE_HEIGHTS,
        key=partial(_estimate_tiling_cost, sizes, 1),
    )
    return ChunkShape(chunk_rows // height, height)


def choose_single_group_shape(row_count: int, *, is_eager: bool) -> ChunkShape:
    """Return a chunk shape that covers one large group. Tile counts are 2^i or 1.5 * 2^i."""
    height = _TILE_HEIGHTS[-1]
    tile_count = -(-row_count // height)
    granularity = max(1, _floor_power_of_two(tile_count) // 2)
    return ChunkShape(-(-tile_count // granularity) * granularity, height, is_eager)


def get_slope_chunk_size(row_count: int, term_count: int, *, is_eager: bool = False) -> int:
    size = max(256, _choose_block_size(2 * get_chunk_capacity() // max(term_count, 16), row_count))
    if is_eager:  # each size needs a trace
        return min(size, _SMALL_CHUNK_ROWS * (1 if row_count <= 2 * _SMALL_CHUNK_ROWS else 4))
    return size


def get_window_chunk_size(row_count: int, sums_per_window: int, *, is_eager: bool) -> int:
    """Return the number of rolling windows to solve per kernel call."""
    if is_eager:
        return max(8, 2 * _EAGER_BATCH_VALUES // sums_per_window)
    return max(8, _choose_block_size(4 * get_chunk_capacity() // sums_per_window, row_count))


def _choose_block_size(max_size: int, row_count: int) -> int:
    """Return a power of two up to `max_size`. `row_count` only limits blocks above 2^17 rows.

    Only an accelerator has blocks that large.
    """
    return _floor_power_of_two(min(max_size, max(2 * int(row_count), 1 << 17)))


def _floor_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


def get_unroll_factor(term_count: int) -> int:
    """Return the unroll factor of a nonlinear model's row loop: 2x faster on a CPU.

    Unrolling increases compile time, so models with many terms get less.
    """
    return 1 if devices.is_accelerated() else 4 if term_count <= 6 else 2


def should_scalarize(term_count: int, outcome_count: int) -> bool:
    return term_count <= SCALAR_TERMS and outcome_count == 1


def should_scalarize_iteration(term_count: int) -> bool:
    """Return whether an iterative solver's algebra is worth compiling into a few kernels."""
    return term_count <= 6 and devices.is_accelerated()


def get_panel_width(term_count: int, *, unroll: bool) -> int:
    """Return the number of columns per panel of the blocked LDL factorization."""
    if unroll:
        panel_count = 1 if term_count <= 32 else -(-term_count // (16 if term_count <= 128 else 32))
    else:
        panel_count = 1 if term_count <= FUSED_COLUMNS else round(term_count**0.5 / 2.2)
    return -(-term_count // panel_count)


def get_outcome_slice_size(row_count: int, term_count: int, outcome_count: int) -> int:
    """Return the outcomes per slice: enough to amortize factoring their shared design matrix."""
    return min(
        outcome_count,
        max(get_chunk_capacity() // (row_count + term_count**2), 16 * term_count) // 8 * 8,
    )


def get_dense_slice_size(
    problem_count: int,
    row_count: int,
    term_count: int,
    outcome_count: int,
    *,
    resident: bool = True,
) -> int:
    """Return the number of equally sized problems per slice that stays in cache."""
    values_per_problem = (
        row_count * (term_count + outcome_count) + (term_count + 1) ** 2 * outcome_count
    )
    size = max(1, get_chunk_capacity(resident=resident) // values_per_problem)
    # Multiples of eight keep every slice aligned if the first is.
    return min(problem_count, size if size < 8 else size // 8 * 8)


def get_eager_slice_size(
    problem_count: int, row_count: int, term_count: int, outcome_count: int
) -> int:
    """Like `get_dense_slice_size`, for NumPy, whose cost per call needs larger slices."""
    values_per_problem = (
        row_count * (term_count + outcome_count) + (term_count + 1) ** 2 * outcome_count
    )
    slice_count = -(-problem_count * values_per_problem // (2 * _EAGER_CHUNK_VALUES))
    return -(-problem_count // slice_count)


def get_dense_block_size(
    problem_count: int, row_count: int, term_count: int, outcome_count: int
) -> int:
    """Like `get_dense_slice_size`, inside a compiled program, where slicing costs a copy."""
    is_fused = should_scalarize(term_count, outcome_count) and row_count > 3 * (term_count + 1)
    if is_fused and not devices.is_accelerated():
        return problem_count  # on a CPU, fused kernels store nothing per row
    size = get_dense_slice_size(problem_count, row_count, term_count, outcome_count)
    return problem_count if problem_count <= _SLICES_PER_HOST_CALL * size else size


@lru_cache(maxsize=256)
def _get_compiled_slice_sizes(row_count: int, term_count: int, outcome_count: int) -> list[int]:
    """Return the mutable list of slice sizes already compiled for this problem shape."""
    return []


def get_host_slice_size(
    problem_count: int, row_count: int, term_count: int, outcome_count: int
) -> int:
    """Return the problems per call from the host: a compiled size if one fits, or an even split."""
    max_size = _SLICES_PER_HOST_CALL * get_dense_slice_size(
        1 << 30, row_count, term_count, outcome_count, resident=False
    )
    slice_count = -(-problem_count // (max_size * 2)) * 2
    even_size = -(-problem_count // slice_count)
    compiled_sizes = _get_compiled_slice_sizes(row_count, term_count, outcome_count)
    for size in compiled_sizes:
        if even_size / 2 <= size <= problem_count:
            return size
    compiled_sizes.append(
        min(problem_count, even_size if even_size < 64 else -(-even_size // 8) * 8)
    )
    return compiled_sizes[-1]


def get_max_tile_height(column_count: int) -> int:
    """Return the maximum rows per tile, which bounds the rounding error of sequential sums."""
    return _TILE_HEIGHTS[-1] if column_count <= 4 * FUSED_COLUMNS else 2048


def _estimate_tiling_cost(sizes: np.ndarray | int, counts: np.ndarray | int, height: int) -> int:
    """Estimate the cost, in rows, of tiling `counts` groups of each of `sizes` at `height`."""
    return int(np.sum(-(-sizes // height) * counts)) * (height + _TILE_OVERHEAD_ROWS)


def choose_chunk_shape(
    sizes: np.ndarray | int, counts: np.ndarray | int, column_count: int, *, resident: bool = False
) -> ChunkShape:
    """Return the cheapest of a few fixed shapes for `counts` groups of each of `sizes`.

    The shapes depend only coarsely on the data, so new data seldom causes recompilation.
    """
    estimate_cost = partial(_estimate_tiling_cost, sizes, counts)
    height = min(sorted({*_TILE_HEIGHTS, get_max_tile_height(column_count)}), key=estimate_cost)
    tile_count = get_chunk_capacity(resident=resident) // (column_count * max(height, column_count))
    if np.sum(sizes * counts) <= _SMALL_DATA_ROWS:
        tile_count = min(tile_count, _SMALL_CHUNK_ROWS // height)
    return ChunkShape(max(tile_count, 1), height)
