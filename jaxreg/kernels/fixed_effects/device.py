"""Fixed effects in JAX alone, for an accelerator: conjugate gradients by gathers and scatters."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.fixed_effects import schur
from jaxreg.kernels.fixed_effects.projector import CG_TOLERANCE, FixedEffectsProjector
from jaxreg.runtime.compilation import jit

_FRAME_STEPS = 200  # after that many, the host's factorization is faster

Effects = tuple[Float[Array, "levels p"], ...]


class Levels(NamedTuple):
    """The sets of fixed effects of a batch of groups. A level may have no rows."""

    codes: tuple[Int[Array, " n"], ...]
    groups: tuple[Int[Array, " levels"], ...]

    def expand(self, effects: Effects) -> Float[Array, "n p"]:
        parts = [effect[codes] for effect, codes in zip(effects, self.codes, strict=True)]
        return sum(parts[1:], parts[0])

    def sum_rows(self, values: Float[Array, "n *p"]) -> Effects:
        pairs = zip(self.codes, self.groups, strict=True)
        return tuple(jax.ops.segment_sum(values, codes, len(group)) for codes, group in pairs)


def solve_on_device(
    levels: Levels,
    weights: Float[Array, " n"],
    group_count: int,
    sums: Effects,
    max_steps: Any,
    squares: Any = 0,
) -> tuple[Effects, Bool[Array, " g"]]:
    """Solve the normal equations for the right sides `sums`; also return who converged.

    The tolerance is relative to `sums`, and to the `(g, p)` `squares` of their columns if given.
    """
    inverses = [
        1 / jnp.where(total > 0, total, np.inf)[:, None] for total in levels.sum_rows(weights)
    ]
    largest = int(np.argmax([len(group) for group in levels.groups]))
    tolerance = max(CG_TOLERANCE, 4 * float(np.finfo(weights.dtype).eps)) ** 2

    def dot(a: Effects, b: Effects) -> Float[Array, "g p"]:
        parts = zip(a, b, levels.groups, strict=True)
        return sum(jax.ops.segment_sum(x * y, group, group_count) for x, y, group in parts)  # type: ignore[return-value]

    def precondition(residual: Effects) -> Effects:
        return tuple(r * inverse for r, inverse in zip(residual, inverses, strict=True))

    def add_scaled(a: Effects, factor: Array, b: Effects) -> Effects:
        return tuple(x + factor[g] * y for x, y, g in zip(a, b, levels.groups, strict=True))

    def replace_largest(effects: Effects, values: Array) -> Effects:
        return (*effects[:largest], values, *effects[largest + 1 :])

    def complete(effects: Effects, target: Any) -> tuple[Effects, Effects]:
        """Solve for the largest set given the others; return all effects and their level sums."""
        effects = replace_largest(effects, jnp.zeros_like(effects[largest]))
        rows, codes = levels.expand(effects), levels.codes[largest]
        explained = jax.ops.segment_sum(weights[:, None] * rows, codes, len(effects[largest]))
        solved = (target - explained) * inverses[largest]
        products = levels.sum_rows(weights[:, None] * (rows + solved[codes]))
        return replace_largest(effects, solved), replace_largest(products, jnp.zeros_like(solved))

    def take_step(carry: Any) -> Any:
        step, effects, residual, direction, norm, is_active = carry
        direction, change = complete(direction, 0)
        curvature = dot(direction, change)
        is_active &= curvature > 0
        length = jnp.where(is_active, norm / curvature, 0)
        effects, residual = (
            add_scaled(effects, length, direction),
            add_scaled(residual, -length, change),
        )
        scaled = precondition(residual)
        next_norm = dot(residual, scaled)
        is_active &= next_norm > threshold
        direction = add_scaled(scaled, jnp.where(is_active, next_norm / norm, 0), direction)
        return step + 1, effects, residual, direction, next_norm, is_active

    threshold = tolerance * jnp.maximum(dot(sums, precondition(sums)), squares)
    effects, products = complete(jax.tree.map(jnp.zeros_like, sums), sums[largest])
    if len(sums) == 1:
        return effects, jnp.ones(group_count, bool)
    residual = jax.tree.map(jnp.subtract, replace_largest(sums, products[largest]), products)
    norm = dot(residual, precondition(residual))
    carry = 0, effects, residual, precondition(residual), norm, norm > threshold
    _, effects, *_, is_active = lax.while_loop(
        lambda carry: (carry[0] < max_steps) & carry[-1].any(), take_step, carry
    )
    return effects, ~is_active.any(1)


def demean_on_device(
    levels: Levels, weights: Float[Array, " n"], group_count: int, columns: Float[Array, "n p"]
) -> tuple[Float[Array, "n p"], Bool[Array, " g"]]:
    """Return the residuals of `columns`, after one round of refinement, and who converged."""

    def refine(_: Any, carry: Any) -> Any:
        columns, converged = carry
        weighted = jnp.where(weights[:, None] != 0, weights[:, None] * columns, 0)
        squares = jnp.where(weights[:, None] != 0, weighted * columns, 0)
        squares = jax.ops.segment_sum(squares, levels.groups[0][levels.codes[0]], group_count)
        sums = levels.sum_rows(weighted)
        effects, is_solved = solve_on_device(
            levels, weights, group_count, sums, schur.MAX_STEPS, squares
        )
        return columns - levels.expand(effects), converged & is_solved

    return lax.fori_loop(0, 2, refine, (columns, jnp.ones(group_count, bool)))


def count_components(
    levels: Levels, i: int, j: int, is_used: Bool[Array, " n"], group_count: int
) -> Int[Array, " g"]:
    """Count the connected components of sets `i` and `j`, by hooking and pointer jumping."""
    size, codes = len(levels.groups[j]), levels.codes[j]
    indices = jnp.arange(size, dtype=np.int32)

    def hook(carry: Any) -> Any:
        labels = carry[0]
        row_labels = jnp.where(is_used, labels[codes], size)
        lowest = jax.ops.segment_min(row_labels, levels.codes[i], len(levels.groups[i]))
        hooked = labels.at[row_labels].min(lowest[levels.codes[i]], mode="drop")
        hooked = lax.while_loop(lambda a: (a[a] != a).any(), lambda a: a[a], hooked)
        return hooked, (hooked != labels).any()

    labels, _ = lax.while_loop(lambda carry: carry[1], hook, (indices, True))
    is_root = (labels == indices) & jnp.zeros(size, bool).at[codes].max(is_used)
    return jax.ops.segment_sum(is_root.astype(np.int32), levels.groups[j], group_count)


def find_effects_on_device(
    projector: FixedEffectsProjector, columns: Float[np.ndarray, "p n"]
) -> Sequence[Float[np.ndarray, "levels p"]]:
    """Return approximate effects of host `columns`, as a warm start for `projector`."""
    levels = Levels(*zip(*(map(np.int32, levels[:2]) for levels in projector.sets), strict=True))
    weights = np.ones(columns.shape[1]) if projector.weights is None else projector.weights
    effects = _find_effects(*jax.device_put((levels, weights, columns)), projector.group_count)
    return [np.nan_to_num(effect, posinf=0, neginf=0) for effect in jax.device_get(effects)]


@partial(jit, static_argnums=3)
def _find_effects(levels: Levels, weights: Array, columns: Array, group_count: int) -> Effects:
    sums = levels.sum_rows(weights[:, None] * columns.T)
    return solve_on_device(levels, weights, group_count, sums, _FRAME_STEPS)[0]
