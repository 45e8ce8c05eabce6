import numpy as np
import pytest
from assertions import assert_allclose, assert_array_equal

from jaxreg.kernels.grouping import group_rows
from jaxreg.kernels.layouts.packer import Tiling
from jaxreg.kernels.layouts.planner import plan_blocks
from jaxreg.runtime.tuning import ChunkShape

SIZES = np.array([5, 0, 1, 8, 13])


@pytest.fixture(params=["sorted", "shuffled"])
def group_ids(request, rng):
    ids = np.arange(len(SIZES)).repeat(SIZES)
    return ids if request.param == "sorted" else rng.permutation(ids)


def make_tiling(group_ids):
    return Tiling(group_rows(len(group_ids), group_ids, len(SIZES), None), 4)


def test_weighted_tile_sums_equal_group_sums(rng, group_ids):
    values, weights = rng.uniform(1, 2, (2, len(group_ids)))
    packer = make_tiling(group_ids).make_packer(16)
    tile_sums = (packer.pack(values) * packer.pack_weights(weights, float)).sum(1)
    sums = np.bincount(packer.segment_ids, tile_sums)
    assert_allclose(sums[: len(SIZES)], np.bincount(group_ids, values * weights))
    assert not sums[len(SIZES) :].any()


def test_unpacking_all_chunks_restores_the_rows(rng, group_ids):
    values, tiling = rng.normal(size=(len(group_ids), 2)), make_tiling(group_ids)
    restored = np.zeros_like(values.T)
    for chunk_index in range(3):  # nine tiles
        packer = tiling.make_chunk_packer(ChunkShape(4, tiling.height), chunk_index)
        packer.unpack_columns(packer.pack(values).swapaxes(1, 2), restored)
    assert_array_equal(restored, values.T)


def test_blocks_cover_each_group_once_within_capacity(rng):
    sizes = rng.integers(0, 40, 300)
    blocks = plan_blocks(sizes, ChunkShape(tile_count=32, height=8))
    assert_array_equal(np.concatenate([indices for indices, _ in blocks]), np.arange(300))
    assert max(np.ceil(sizes[indices] / 8).sum() for indices, _ in blocks) <= 32


def test_large_group_gets_its_own_shape_and_runs_first():
    small, large = ChunkShape(32, 8), ChunkShape(4, 1024)
    blocks = plan_blocks(
        np.array([3, 4000, 5]), small, max_rows=99, get_large_shape=lambda _: large
    )
    assert [(list(indices), shape) for indices, shape in blocks] == [([1], large), ([0, 2], small)]
