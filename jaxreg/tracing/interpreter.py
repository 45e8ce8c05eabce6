"""Run a JAX function on NumPy, so that a small job gets JAX's derivatives without compilation."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.runtime.compilation import jit
from jaxreg.tracing.numpy_rules import Implementation, get_implementation
from jaxreg.tracing.program import (
    Flattener,
    Instruction,
    Operand,
    ValueRef,
    remove_dead_steps,
    serialize_params,
)
from jaxreg.tracing.scalarize import UnsupportedError


class _Step(NamedTuple):
    function: Implementation
    operands: list[int]  # indices into the list of values
    results: int | list[int]
    released: list[int]  # the values that no later step reads


def interpret[T](function: Callable[..., T], static_args: tuple[Hashable, ...], *args: Any) -> T:
    """Compute `vmap(partial(function, *static_args))(*args)` on NumPy arrays.

    The leading axes broadcast, and only a change in the other axes causes a new trace. Results may
    be read-only. Raises `UnsupportedError` if `function` uses a primitive that has no NumPy rule.
    """
    arrays, structure = jax.tree.flatten(args)
    specs = tuple((array.shape[1:], array.dtype) for array in arrays)
    run = _translate(function, static_args, structure, specs)
    if isinstance(run, str):
        raise UnsupportedError(run)
    return run(arrays)


def interpret_or_compile[T](
    function: Callable[..., T], static_args: tuple[Hashable, ...], *args: Any
) -> T:
    """Compute `interpret`, or compile if it is unsupported. The leading axes must be equal."""
    try:
        return interpret(function, static_args, *args)
    except UnsupportedError:
        return jax.tree.map(np.asarray, _map_compiled(function, static_args, *args))


@partial(jit, static_argnums=(0, 1))
def _map_compiled(function: Callable[..., Any], static_args: Any, *args: Any) -> Any:
    return jax.vmap(partial(function, *static_args))(*args)


@lru_cache(maxsize=128)
def _translate(
    function: Callable[..., Any], static_args: Any, structure: Any, specs: Any
) -> Callable[[list[np.ndarray]], Any] | str:
    """Return the NumPy version of `function`, or the name of an unsupported primitive."""
    examples = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*spec) for spec in specs])
    traced, shapes = jax.make_jaxpr(partial(function, *static_args), return_shape=True)(*examples)
    flattener = Flattener(len(specs), keep_derivative_rules=False)
    outputs = flattener.inline(traced, list(map(ValueRef, range(len(specs)))))
    builder = _Builder([None] * len(specs) + [np.asarray(a)[None] for a in flattener.constants])
    try:
        for instruction in remove_dead_steps(flattener.steps, outputs):
            builder.add_instruction(instruction)
    except UnsupportedError as error:
        return str(error)
    output_indices, output_structure = (
        list(map(builder.get_index, outputs)),
        jax.tree.structure(shapes),
    )
    steps, initial_values = builder.finish(output_indices), builder.values[len(specs) :]

    def run(arrays: list[np.ndarray]) -> Any:
        values, size = arrays + initial_values, max(map(len, arrays))
        for implementation, operands, results, released in steps:
            result = implementation(*[values[index] for index in operands])
            if isinstance(results, int):
                values[results] = result
            else:
                for index, part in zip(results, result, strict=True):
                    values[index] = part
            for index in released:
                values[index] = None
        leaves = [values[index] for index in output_indices]
        leaves = [a if len(a) == size else np.broadcast_to(a, (size, *a.shape[1:])) for a in leaves]
        return jax.tree.unflatten(output_structure, leaves)

    return run


class _Builder:
    """Numbers a program's values, with constant folding and common-subexpression elimination."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values  # None unless constant
        self.indices: dict[Any, int] = {ValueRef(index): index for index in range(len(values))}
        self.steps: list[_Step] = []
        self.results_by_key: dict[Any, list[int]] = {}

    def get_index(self, operand: Operand) -> int:
        key = operand if isinstance(operand, ValueRef) else repr(operand)
        if key not in self.indices:
            self.indices[key] = len(self.values)
            self.values.append(np.array([operand]))
        return self.indices[key]

    def add_instruction(self, instruction: Instruction) -> None:
        primitive, params, operand_refs, result_refs = instruction
        function, operands = (
            get_implementation(primitive.name, params),
            list(map(self.get_index, operand_refs)),
        )
        key = primitive.name, repr(serialize_params(params)), *operands
        if key not in self.results_by_key:
            results = self.results_by_key[key] = list(
                range(len(self.values), len(self.values) + len(result_refs))
            )
            if all(self.values[index] is not None for index in operands):
                constant = function(*(self.values[index] for index in operands))
                self.values += constant if primitive.multiple_results else [constant]
            else:
                self.values += [None] * len(results)
                self.steps.append(
                    _Step(
                        function,
                        operands,
                        results if primitive.multiple_results else results[0],
                        [],
                    )
                )
        self.indices.update(zip(result_refs, self.results_by_key[key], strict=True))

    def finish(self, outputs: list[int]) -> list[_Step]:
        """Return the steps, each releasing the operands that it is the last to read."""
        is_read_later = set(outputs)
        for step in reversed(self.steps):
            step.released.extend(set(step.operands) - is_read_later)
            is_read_later.update(step.operands)
        return self.steps
