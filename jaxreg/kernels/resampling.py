"""Host-side bootstrap multipliers for the units of each group, and the sums they weight."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.layouts.packer import TilePacker, Tiling
from jaxreg.kernels.layouts.planner import split_runs
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.threads import map_in_threads
from jaxreg.runtime.tuning import ChunkShape

_CACHED_VALUES = 1 << 18  # multipliers per batch of replications, to stay in cache
_MAX_VALUES = 1 << 23  # feature values or sums in memory at a time

# `(rng, sizes, reps, draws) -> (reps, units)` multipliers for groups of `sizes` units.
# For a slice of one group, the last argument is each replication's number of draws in that slice.
Multipliers = Callable[..., np.ndarray]


def draw_counts(
    rng: np.random.Generator, sizes: Int[np.ndarray, " g"], reps: int, draws: Any = None
) -> Float[np.ndarray, "reps n"]:
    """Return multinomial counts: each group resamples its size in units, with replacement."""
    n = int(sizes.sum())
    unit_indices: Any
    if draws is not None:
        unit_indices = (rng.integers(n, size=count) for count in draws)
    elif len(sizes) == 1:
        unit_indices = rng.integers(n, size=(reps, n))
    else:
        unit_indices = (rng.random((reps, n)) * sizes.repeat(sizes)).astype(np.intp)
        unit_indices += (sizes.cumsum() - sizes).repeat(sizes)
    counts = np.empty((reps, n))
    for row, indices in zip(counts, unit_indices, strict=True):
        row[:] = np.bincount(indices, minlength=n)
    return counts


def draw_signs(
    rng: np.random.Generator, sizes: Int[np.ndarray, " g"], reps: int, draws: Any = None
) -> Float[np.ndarray, "reps n"]:
    """Return Rademacher multipliers, for the wild bootstrap."""
    return 2.0 * rng.integers(2, size=(reps, sizes.sum()), dtype=np.int8) - 1


def get_batch_size(unit_count: int) -> int:
    """Return the number of replications whose multipliers stay in cache."""
    return max(_CACHED_VALUES // unit_count, 16)


def make_seeded_batches(
    reps: int, batch_size: int, *key: int
) -> list[tuple[np.random.Generator, int]]:
    """Return `(generator, count)` per batch, so that draws are independent of thread scheduling."""
    return [
        (np.random.default_rng([*key, start]), min(batch_size, reps - start))
        for start in range(0, reps, batch_size)
    ]


def compute_weighted_sums(
    load_features: Callable[[slice], Float[np.ndarray, "m units"]],
    sizes: Int[np.ndarray, " g"],
    draw_multipliers: Multipliers,
    reps: int,
    seed: int,
    progress: Progress,
) -> Iterator[tuple[slice, Float[np.ndarray, "g reps m"]]]:
    """Yield `(group slice, sums)`: each replication's multiplier-weighted sums of features.

    `load_features` takes a slice of unit indices. The units are sorted by group.
    """
    feature_count, group_starts, max_block_units = (
        len(load_features(slice(0, 0))),
        sizes.cumsum() - sizes,
        _CACHED_VALUES // 16,
    )

    def sum_block(
        group_slice: slice, block_sizes: np.ndarray, first_unit: int, draws: Any = None
    ) -> np.ndarray:
        unit_count = max(int(block_sizes.sum()), 1)
        tiling = Tiling(
            Grouping(None, block_sizes.cumsum() - block_sizes, block_sizes),
            int(np.clip(block_sizes.mean(), 1, 256)),
        )
        tiles_per_chunk = max(1, min(len(tiling), _MAX_VALUES // (feature_count * tiling.height)))
        starts = range(-(-len(tiling) // tiles_per_chunk))

        def load_chunk(chunk_index: int) -> tuple[np.ndarray, ...]:
            packer: Any = tiling.make_chunk_packer(
                ChunkShape(tiles_per_chunk, tiling.height), chunk_index
            )
            positions, used = packer.positions, slice(packer.used_count)
            low, high = positions[0, 0], positions[-1, -1] + 1
            packer = TilePacker(
                None, packer.starts - low, packer.row_counts, tiling.height, packer.segment_ids
            )
            values = packer.pack(load_features(slice(first_unit + low, first_unit + high)).T)[used]
            values *= packer.valid_mask[..., None]
            return positions, values, *np.unique(packer.segment_ids[used], return_index=True)

        cached_chunks = list(map(load_chunk, starts)) if len(starts) == 1 else None

        def sum_batch(batch: tuple[int, tuple[np.random.Generator, int]]) -> np.ndarray:
            index, (rng, count) = batch
            batch_draws = None if draws is None else draws[index * batch_size :][:count]
            multipliers, total = (
                draw_multipliers(rng, block_sizes, count, batch_draws),
                np.zeros((len(block_sizes), count, feature_count)),
            )
            for unit_positions, values, segment_ids, first_tiles in cached_chunks or map(
                load_chunk, starts
            ):
                total[segment_ids] += np.add.reduceat(
                    multipliers.take(unit_positions, 1).swapaxes(0, 1) @ values, first_tiles
                )
            progress.advance(
                count
                * len(block_sizes)
                * (1 if draws is None else unit_count / sizes[group_slice.start])
            )
            return total

        batch_size = get_batch_size(unit_count)
        batches = enumerate(
            make_seeded_batches(reps, batch_size, seed, group_slice.start, first_unit)
        )
        return np.concatenate(list(map_in_threads(sum_batch, batches)), axis=1)

    def sum_groups(group_slice: slice) -> Float[np.ndarray, "g reps m"]:
        first_unit, n = int(group_starts[group_slice.start]), int(sizes[group_slice.start])
        if n <= max_block_units:
            return sum_block(group_slice, sizes[group_slice], first_unit)
        # Process a large group in slices, allocating its draws to them with a multinomial.
        starts = np.arange(0, n, max_block_units)
        lengths = np.diff(starts, append=n)
        rng = np.random.default_rng([seed, group_slice.start, first_unit, reps])
        draws = rng.multinomial(n, lengths / n, reps).T
        parts = zip(lengths[:, None], (first_unit + starts).tolist(), draws, strict=True)
        return reduce(np.add, map_in_threads(lambda part: sum_block(group_slice, *part), parts))

    max_group_count = max(1, _MAX_VALUES // (feature_count * reps))
    return (
        (group_slice, sum_groups(group_slice))
        for group_slice in split_runs(
            np.minimum(sizes + 1, max_block_units), max_block_units, max_group_count
        )
    )
