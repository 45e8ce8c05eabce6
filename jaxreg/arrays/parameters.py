"""Conversion of the `start` and `bounds` pytrees to flat parameter vectors."""

import math
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxreg.arrays.batch import as_array, is_traced
from jaxreg.kernels.nonlinear.parameters import ParameterLayout


@dataclass(frozen=True)
class Parameters:
    """The numeric leaves of `start`. Integers in an Equinox module are static, not fitted."""

    leaves: list[Any]  # each with leading `batch` axes
    batch: tuple[int, ...]
    layout: ParameterLayout
    static_tree: Any

    @staticmethod
    def from_start(start: Any, batch: tuple[int, ...]) -> "Parameters":
        def is_module(node: Any) -> bool:
            return isinstance(node, eqx.Module)

        def make_filter_spec(node: Any) -> Any:
            return jax.tree.map(eqx.is_inexact_array_like, node) if is_module(node) else True

        numeric_tree, static_tree = eqx.partition(
            start, jax.tree.map(make_filter_spec, start, is_leaf=is_module)
        )
        leaves, structure = jax.tree.flatten(numeric_tree)
        leaves = [as_array("start", leaf) for leaf in leaves]
        if not sum(leaf.size for leaf in leaves):
            raise ValueError("start has no parameters; it needs at least one numeric leaf.")
        for leaf in leaves:
            if leaf.shape[: len(batch)] != batch:
                raise ValueError(
                    f"With batched_start=True, every parameter needs the leading axes {batch}; "
                    f"one has shape {leaf.shape}."
                )
        shapes = tuple(leaf.shape[len(batch) :] for leaf in leaves)
        return Parameters(leaves, batch, ParameterLayout(structure, shapes), static_tree)

    def restore(self, numeric_tree: Any) -> Any:
        """Recombine `numeric_tree` with the static part of `start`."""
        return eqx.combine(numeric_tree, self.static_tree)

    def find_shared(self, shared: Any) -> list[int]:
        """Return the flat indices of the parameters under the keys `shared`."""
        keys = [shared] if isinstance(shared, str) else list(shared)
        tree = self.layout.unravel(np.arange(sum(map(math.prod, self.layout.shapes))))
        for key in keys:
            if not isinstance(tree, dict) or key not in tree:
                raise ValueError(f"shared= names {key!r}, which is not a free key of a dict start.")
        leaves = jax.tree.leaves([tree[key] for key in dict.fromkeys(keys)])
        return [index for leaf in leaves for index in leaf.ravel().tolist()]

    def ravel(self, leaves: list[Any], xp: Any, dtype: Any) -> Any:
        """Broadcast `leaves` to the start values' shapes and concatenate to `(*batch, k)`."""
        pairs = zip(leaves, self.leaves, strict=True)
        parts = [xp.broadcast_to(xp.asarray(a, dtype), b.shape) for a, b in pairs]
        return xp.concatenate([part.reshape(*self.batch, -1) for part in parts], axis=-1)

    def parse_bounds(self, bounds: Any) -> tuple[list[Any], list[Any]]:
        """Return the lower and the upper bounds, each as a list with one array per leaf."""
        numeric_tree = jax.tree.unflatten(self.layout.structure, self.leaves)
        if isinstance(bounds, dict) and isinstance(numeric_tree, dict):
            if unknown := [name for name in bounds if name not in numeric_tree]:
                raise ValueError(f"bounds= names {unknown[0]!r}, which is not a parameter.")
            pairs = {
                name: _parse_pair(bounds.get(name), f"bounds[{name!r}]") for name in numeric_tree
            }
            bounds = [{name: pair[side] for name, pair in pairs.items()} for side in (0, 1)]
        elif _is_sequence_of_pairs(bounds) and sum(leaf.size for leaf in self.leaves) == 2:
            raise ValueError(
                f"bounds={bounds} could be a pair per parameter. Write the lower bounds and then "
                "the upper ones, as lists: ([low, low], [high, high])."
            )
        lower, upper = map(self._broadcast_bound, _parse_pair(bounds, "bounds"), (-np.inf, np.inf))
        for (path, _), low, high in zip(
            jax.tree.leaves_with_path(numeric_tree), lower, upper, strict=True
        ):
            if not is_traced(low, high) and not np.less_equal(low, high).all():
                name = jax.tree_util.keystr(path, simple=True, separator=".") or "start"
                raise ValueError(
                    f"The bounds of {name!r} are ({low}, {high}), but a lower bound must be a "
                    "number that does not exceed the upper one."
                )
        return lower, upper

    def _broadcast_bound(self, bound_tree: Any, default: float) -> list[Any]:
        numeric_tree = jax.tree.unflatten(self.layout.structure, self.leaves)
        if isinstance(bound_tree, list | tuple) and eqx.is_array(numeric_tree):
            bound_tree = np.array([default if entry is None else entry for entry in bound_tree])
        elif type(numeric_tree) in (list, tuple) and (
            isinstance(bound_tree, list | tuple) or np.ndim(bound_tree)
        ):
            bound_tree = type(numeric_tree)(bound_tree)

        def broadcast_to_subtree(bound: Any, subtree: Any) -> Any:
            value = np.array(default) if bound is None else as_array("bounds", bound)
            xp: Any = value.__array_namespace__()
            return jax.tree.map(lambda leaf: xp.broadcast_to(value, leaf.shape), subtree)

        try:
            return jax.tree.leaves(
                jax.tree.map(
                    broadcast_to_subtree, bound_tree, numeric_tree, is_leaf=lambda x: x is None
                )
            )
        except ValueError as error:
            raise ValueError(
                "bounds= takes (lower, upper), each None, a number or shaped like start; or for a "
                f"dict of parameters, a pair by name. {error}"
            ) from None


def remove_fixed(start: Any, bounds: Any, fixed: Any) -> tuple[Any, Any, dict[Any, Any]]:
    """Return `start` and `bounds` without the keys of `fixed`, and `fixed` as a dict."""
    if fixed is None:
        return start, bounds, {}
    if not isinstance(start, dict) or not isinstance(fixed, dict):
        raise TypeError(
            f"fixed= requires that it and start are dicts; got {type(fixed).__name__} and "
            f"{type(start).__name__}. Otherwise, write the constant into the model."
        )

    def remove_keys(tree: Any) -> Any:
        if isinstance(tree, dict):
            return {key: value for key, value in tree.items() if key not in fixed}
        return (
            tuple(map(remove_keys, tree))
            if tree is bounds and isinstance(tree, list | tuple)
            else tree
        )

    return remove_keys(start), remove_keys(bounds), fixed


def _is_sequence_of_pairs(bounds: Any) -> bool:
    """Return whether `bounds` could also mean one `(lower, upper)` tuple per parameter."""

    def is_ordered_pair(pair: Any) -> bool:
        return isinstance(pair, tuple) and len(pair) == 2 and (None in pair or pair[0] < pair[1])

    return (
        isinstance(bounds, list | tuple)
        and not is_traced(bounds)
        and all(map(is_ordered_pair, bounds))
    )


def _parse_pair(bound: Any, name: str) -> tuple[Any, Any]:
    if bound is None:
        return None, None
    if not isinstance(bound, tuple | list) or len(bound) != 2:
        raise ValueError(
            f"{name} must be a pair (lower, upper), with None for no bound; got {bound!r}."
        )
    return bound[0], bound[1]
