"""Code shared by the layouts that run under `jit`: `lax` loops over chunks and rounds."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxreg.kernels.least_squares.solver import MAX_ROUNDS
from jaxreg.kernels.reductions import accumulate
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.pytrees import PackedTree, pack_tree


def sum_chunks[P, T](
    load: Callable[[Any], Tile],
    chunk_count: int | Array,
    function: Callable[[Tile, P], T],
    params: P,
) -> T:
    """Sum `function(tile, params)` by group, over `load(i)` for `i < chunk_count`."""
    packed = pack_tree(params)

    @jax.jit  # noqa: TID251 (a closure over tracers, traced once for both uses)
    def sum_chunk(index: Any) -> tuple[PackedTree[T], Segments]:
        tile = load(index)
        return pack_tree(function(tile, tile.segments.gather(packed).unpack())), tile.segments

    def add_chunk(index: Any, totals: PackedTree[T]) -> PackedTree[T]:
        sums, segments = sum_chunk(index)
        return segments.add_to(totals, sums)

    shapes, segments = jax.eval_shape(sum_chunk, 0)
    zeros = jax.tree.map(lambda a: jnp.zeros((segments.count, *a.shape[1:]), a.dtype), shapes)
    return accumulate(chunk_count, add_chunk, zeros).unpack()


class CompiledLayout:
    """Base class of the layouts whose passes over the rows are `lax` loops."""

    def iterate[P, T](self, step: Callable[[P], tuple[P, T, Array]], state: P) -> tuple[P, T]:
        step = jax.jit(step)  # noqa: TID251 (not compiled alone: traced once for both uses)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state))
        initial_carry: Any = (0, state, *zeros[1:])
        _, state, result, _ = lax.while_loop(
            lambda carry: (carry[0] < MAX_ROUNDS) & ~carry[3].all(),
            lambda carry: (carry[0] + 1, *step(carry[1])),
            initial_carry,
        )
        return state, result
