"""Run a function of small matrices over many groups as one loop of scalar arithmetic.

`vmap` turns each matrix operation into a separate kernel. For a 5 x 5 system that is dozens of
kernels, each slow to compile and memory bound. `scalarize` computes the same values: it traces the
function once, unrolls it into scalar operations, folds constant zeros and ones, and emits a single
loop over the groups.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal
from jaxtyping import Array

from jaxreg.runtime import devices

# Sums each array over its last axis, all in one loop.
RowReduction = Callable[[Sequence[Array]], Sequence[Array]]

# Beyond this, XLA may stop fusing, and compile time explodes.
_MAX_STEPS = 1000
_MAX_ACCELERATOR_STEPS = 5000
# Elementwise primitives, with the NumPy function that folds them on constants if one is needed.
_ELEMENTWISE: dict[str, Callable[..., Any] | None] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "square": np.square,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal,
} | dict.fromkeys([
    "div", "max", "min", "sqrt", "rsqrt", "is_finite", "integer_pow", "select_n", "exp", "log",
    "convert_element_type",
])  # fmt: skip
_REDUCERS = {"reduce_sum": lax.add, "reduce_or": lax.bitwise_or, "reduce_and": lax.bitwise_and}


class UnsupportedError(NotImplementedError):
    """The function, as this version of JAX traces it, is too long or uses an unknown operation."""


@dataclass(frozen=True, eq=False)
class _Entry:
    """One scalar per group: an input, or an equation applied to entries and NumPy constants."""

    equation: Any = None
    operands: tuple[Any, ...] = ()


def scalarize[T](function: Callable[..., T], *args: Any, sum_rows: RowReduction) -> T:
    """Compute `jax.vmap(function)(*args)` in one kernel, or raise `UnsupportedError`."""
    item_shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), args)
    traced, result = jax.make_jaxpr(function, return_shape=True)(*item_shapes)
    leaves = jax.tree.leaves(args)
    group_count = len(leaves[0])
    sources: dict[_Entry, Array] = {}
    inputs = []
    for leaf in leaves:
        flat = leaf.reshape(group_count, -1)
        entries = {_Entry(): lax.index_in_dim(flat, i, 1, False) for i in range(flat.shape[1])}
        sources |= entries
        inputs.append(_to_object_array(list(entries)).reshape(leaf.shape[1:]))

    interpreter = _ScalarInterpreter()
    outputs = interpreter.run(traced, inputs)
    computed = (
        entry
        for output in outputs
        for entry in output.flat
        if isinstance(entry, _Entry) and entry.equation
    )
    values = _emit_kernel(
        interpreter.steps.values(), sources, list(dict.fromkeys(computed)), sum_rows
    )

    def assemble_output(output: np.ndarray) -> Array:
        columns = [
            values[entry] if isinstance(entry, _Entry) else jnp.full(group_count, entry)
            for entry in output.flat
        ]
        return jnp.stack(columns, axis=1).reshape(group_count, *output.shape)

    return jax.tree.unflatten(
        jax.tree.structure(result), [assemble_output(matrix) for matrix in outputs]
    )


def _emit_kernel(
    steps: Iterable[_Entry],
    sources: dict[_Entry, Array],
    outputs: list[_Entry],
    sum_rows: RowReduction,
) -> dict[_Entry, Array]:
    """Compute the entries in `outputs` in one kernel.

    A reduction is the only multi-output loop that XLA builds on a CPU. So each group gets a
    second, constant element, which LLVM folds away, and the two are summed. A GPU needs no such
    padding.
    """
    needed, live_steps = set(outputs), []
    for entry in reversed(list(steps)):
        if entry in needed:
            needed.update(entry.operands)
            live_steps.append(entry)
    max_steps = _MAX_ACCELERATOR_STEPS if devices.is_accelerated() else _MAX_STEPS
    if len(live_steps) > max_steps:
        raise UnsupportedError(f"{len(live_steps)} steps exceed the limit of {max_steps}.")

    group_count = len(next(iter(sources.values())))

    def evaluate(shape: tuple[int, ...], load: Callable[[Array], Array]) -> list[Array]:
        make_constant = cache(lambda value, dtype: lax.full(shape, value, dtype))
        values: dict[_Entry, Array] = {}

        def read_operand(operand: Any) -> Array:
            if not isinstance(operand, _Entry):
                return make_constant(operand, operand.dtype)
            if operand not in values:
                values[operand] = load(sources[operand])
            return values[operand]

        for entry in reversed(live_steps):
            operands = map(read_operand, entry.operands)
            values[entry] = entry.equation.primitive.bind(*operands, **entry.equation.params)
        return [values[output] for output in outputs]

    def evaluate_as_reduction() -> list[Array]:
        shape = group_count, 2
        valid_mask = lax.broadcasted_iota(np.int32, shape, 1) == 0
        make_constant = cache(lambda value, dtype: lax.full(shape, value, dtype))

        def pad(array: Array, fill: int) -> Array:
            return lax.select(valid_mask, array, make_constant(fill, array.dtype))

        results = evaluate(shape, lambda column: pad(lax.broadcast_in_dim(column, shape, (0,)), 1))
        return list(sum_rows([pad(result, 0) for result in results]))

    results = devices.select_by_platform(
        evaluate_as_reduction, lambda: evaluate((group_count,), jnp.asarray)
    )
    return sources | dict(zip(outputs, results, strict=True))


def _to_object_array(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _box_constant(value: Any, dtype: Any) -> np.ndarray:
    array = np.asarray(value, dtype)
    return _to_object_array(list(array.flat)).reshape(array.shape)


@cache
def _trace_binary_equation(operation: Callable[..., Array], dtype: np.dtype) -> Any:
    scalar = jax.ShapeDtypeStruct((), dtype)
    return jax.make_jaxpr(operation)(scalar, scalar).eqns[0]


class _ScalarInterpreter:
    """Interprets a jaxpr on object arrays of entries, and records the steps in order."""

    def __init__(self) -> None:
        self.steps: dict[Any, _Entry] = {}

    def run(self, traced: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        jaxpr = traced.jaxpr
        environment = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, traced.consts, strict=True):
            environment[var] = _box_constant(value, var.aval.dtype)

        def read_operand(var: Any) -> np.ndarray:
            aval = var.aval
            return (
                _box_constant(var.val, aval.dtype) if isinstance(var, Literal) else environment[var]
            )

        for equation in jaxpr.eqns:
            operands = [read_operand(var) for var in equation.invars]
            if equation.primitive.name == "jit":
                results = self.run(equation.params["jaxpr"], operands)
            else:
                results = [self._apply_equation(equation, operands)]
            for var, result in zip(equation.outvars, results, strict=True):
                boxed = result if isinstance(result, np.ndarray) else _to_object_array([result])
                environment[var] = boxed.reshape(var.aval.shape)
        return [read_operand(var) for var in jaxpr.outvars]

    def _apply_equation(self, equation: Any, operands: list[np.ndarray]) -> Any:
        name, params, out = equation.primitive.name, equation.params, equation.outvars[0].aval
        if name in _ELEMENTWISE:
            return self._vectorize_equation(equation)(*operands)
        if name in _REDUCERS:
            axes = params["axes"]
            stacked = np.moveaxis(operands[0], axes, range(len(axes))).reshape(-1, out.size)
            return reduce(
                self._vectorize_equation(_trace_binary_equation(_REDUCERS[name], out.dtype)),
                stacked,
            )
        match name, operands:
            case "reshape" | "squeeze" | "stop_gradient" | "copy", [a]:
                return a
            case "transpose", [a]:
                return a.transpose(params["permutation"])
            case "broadcast_in_dim", [a]:
                sizes = dict(zip(params["broadcast_dimensions"], a.shape, strict=True))
                return np.broadcast_to(
                    a.reshape([sizes.get(i, 1) for i in range(out.ndim)]), out.shape
                )
            case "slice", [a]:
                strides = params["strides"] or [1] * a.ndim
                return a[
                    tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
                ]
            case "concatenate", _:
                return np.concatenate(operands, params["dimension"])
            case "dot_general", [a, b] if not params["dimension_numbers"][1][0]:
                left, right = params["dimension_numbers"][0]
                contraction_size = math.prod(a.shape[axis] for axis in left)
                a = np.moveaxis(a, left, range(len(left))).reshape(contraction_size, -1, 1)
                b = np.moveaxis(b, right, range(len(right))).reshape(contraction_size, 1, -1)
                products = self._vectorize_equation(_trace_binary_equation(lax.mul, out.dtype))(
                    a, b
                )
                return reduce(
                    self._vectorize_equation(_trace_binary_equation(lax.add, out.dtype)), products
                )
        raise UnsupportedError(f"Primitive {name!r} has no scalar rule.")

    def _vectorize_equation(self, equation: Any) -> Callable[..., Any]:
        step = partial(self._fold_or_record, equation, str(equation.params))
        return np.frompyfunc(step, len(equation.invars), 1)

    def _fold_or_record(self, equation: Any, params: str, *operands: Any) -> Any:
        """Fold constants and identities, or record the step, reusing a common subexpression."""
        name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
        constants = [None if isinstance(operand, _Entry) else operand for operand in operands]
        match name, *constants:
            case "convert_element_type", value if value is not None:
                return dtype.type(value)
            case "select_n", choice, _, _ if choice is not None:
                return operands[1 + int(choice)]
            case "integer_pow", 0:
                return operands[0]
        if (fold := _ELEMENTWISE[name]) and all(value is not None for value in constants):
            return fold(*constants)
        for constant_index, other_index in ((1, 0), (0, 1)) if len(operands) == 2 else ():
            match name, constants[constant_index]:
                case ("mul" | "and", 0) | ("or", 1):
                    return operands[constant_index]
                case ("mul" | "and", 1) | ("add" | "or", 0):
                    return operands[other_index]
                case "sub", 0 if constant_index == 1:
                    return operands[0]
        return self.steps.setdefault((name, params, operands), _Entry(equation, operands))
