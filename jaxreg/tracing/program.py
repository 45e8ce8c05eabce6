"""A traced function of parameters and arrays, as a flat instruction list that compares by value.

A function that is redefined for every call, or closes over new values, therefore reuses compiled
kernels. The closed-over values become inputs that can be differentiated.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array

# These propagate infinities, so a non-finite tangent can be zeroed at a later step.
_INFINITY_PRESERVING = {
    "add",
    "add_any",
    "sub",
    "neg",
    "mul",
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "slice",
}
_DERIVATIVE_RULES = {"custom_jvp_call", "custom_vjp_call"}


@dataclass(frozen=True)
class ValueRef:
    """An input array, or the result of a step."""

    index: int


@dataclass(frozen=True)
class ParameterRef:
    """Elements of the flat parameter vector, independent of the caller's pytree structure."""

    indices: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def from_indices(indices: np.ndarray) -> "ParameterRef":
        return ParameterRef(tuple(np.ravel(indices).tolist()), np.shape(indices))


Operand = ValueRef | ParameterRef | np.generic


class Instruction(NamedTuple):
    primitive: Any
    params: dict[str, Any]
    operands: tuple[Operand, ...]
    results: tuple[ValueRef, ...]


@dataclass(frozen=True)
class Program:
    steps: list[Instruction] = field(compare=False)
    output: Operand = field(compare=False)
    parameter_count: int
    fingerprint: str

    @property
    def inputs(self) -> set[int]:
        """The indices of the input arrays that the program reads. Others may be None."""
        operands = [self.output, *(operand for step in self.steps for operand in step.operands)]
        return {
            operand.index
            for operand in operands
            if isinstance(operand, ValueRef) and operand.index >= 0
        }

    def permute_parameters(self, order: Sequence[int]) -> "Program":
        """Return the equivalent program that takes `theta[order]`."""
        inverse_order = np.argsort(order).tolist()

        def permute_operand(operand: Operand) -> Operand:
            if not isinstance(operand, ParameterRef):
                return operand
            return ParameterRef(
                tuple(inverse_order[index] for index in operand.indices), operand.shape
            )

        steps = [
            step._replace(operands=tuple(map(permute_operand, step.operands)))
            for step in self.steps
        ]
        return replace(self, steps=steps, output=permute_operand(self.output))

    def run(
        self,
        theta: Any,
        inputs: Sequence[Array],
        outputs: Sequence[Operand],
        *,
        differentiated: Sequence[int] = (),
    ) -> list[Array]:
        """Evaluate `outputs`. Passing `theta` as a list of scalars keeps derivatives sparse.

        `differentiated` holds the indices of the parameters under forward-mode differentiation.
        A non-finite tangent is zeroed at the step that produces it. Zero is the correct limit for
        `(x / K)**h` at `x = 0` or `1 / (1 + exp(800))`, and other terms are unaffected.
        """
        values = {ValueRef(index): value for index, value in enumerate(inputs)}
        perturbed: set[Operand] = set()

        def read_operand(operand: Operand) -> Any:
            if not isinstance(operand, ParameterRef):
                return values[operand] if isinstance(operand, ValueRef) else operand
            if not isinstance(theta, list):
                return theta[np.array(operand.indices, int).reshape(operand.shape)]
            scalars = [theta[index] for index in operand.indices]
            return jnp.array(scalars).reshape(operand.shape) if operand.shape else scalars[0]

        for primitive, params, operands, result_refs in self.steps:
            results = primitive.bind(
                *map(read_operand, operands), **primitive.get_bind_params(params)
            )
            results = results if primitive.multiple_results else [results]
            parameter_indices = (
                i for ref in operands if isinstance(ref, ParameterRef) for i in ref.indices
            )
            if any(i in differentiated for i in parameter_indices) or any(
                ref in perturbed for ref in operands
            ):
                perturbed.update(result_refs)
            if perturbed.intersection(result_refs) and primitive.name not in _INFINITY_PRESERVING:
                results = [
                    _zero_nonfinite_tangents(r) if jnp.issubdtype(r.dtype, np.floating) else r
                    for r in results
                ]
            values.update(zip(result_refs, results, strict=True))
        return [jnp.asarray(read_operand(operand)) for operand in outputs]


@jax.custom_jvp
def _zero_nonfinite_tangents(value: Array) -> Array:
    return value


@_zero_nonfinite_tangents.defjvp
def _zero_nonfinite_tangents_jvp(primals: Any, tangents: Any) -> Any:
    return primals[0], jnp.where(jnp.isfinite(tangents[0]), tangents[0], 0)


def trace_program(
    function: Callable[[list[Any], list[Any]], Any],
    parameters: list[Any],
    arrays: list[Any],
    shape: tuple[int, ...],
    *,
    lift_literals: bool = False,
) -> tuple[Program, list[Any]]:
    """Return the program of `function(parameters, arrays)` and the values that it closes over.

    The result of `function` must have shape `shape`. The program's inputs are `arrays`, then the
    closed-over values. With `lift_literals=True`, non-integer literals become inputs too, so
    that values such as a transform's fitted constants do not cause recompilation.
    """
    # JAX caches traces by function, which would miss a change in what this one closes over.
    traced = jax.make_jaxpr(lambda p, a: _call_and_validate(function, p, a, shape))(
        parameters, arrays
    )
    offsets = np.cumsum([0, *(math.prod(leaf.shape) for leaf in parameters)])
    parameter_refs = [
        ParameterRef.from_indices(np.arange(start, stop).reshape(leaf.shape))
        for start, stop, leaf in zip(offsets, offsets[1:], parameters, strict=False)
    ]
    flattener = Flattener(len(arrays), lift_literals=lift_literals)
    (output,) = flattener.inline(traced, [*parameter_refs, *map(ValueRef, range(len(arrays)))])
    steps = remove_dead_steps(flattener.steps, [output])
    serialized = [
        (s.primitive.name, serialize_params(s.params), s.operands, s.results) for s in steps
    ]
    fingerprint = repr((serialized, output, flattener.derivative_rules))
    return Program(steps, output, int(offsets[-1]), fingerprint), flattener.constants


def remove_dead_steps(steps: list[Instruction], outputs: Sequence[Operand]) -> list[Instruction]:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if needed.intersection(step.results):
            needed.update(step.operands)
            kept.append(step)
    return kept[::-1]


def _call_and_validate(
    function: Callable[..., Any], parameters: Any, arrays: Any, shape: Any
) -> Any:
    try:
        result = function(parameters, arrays)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "JAX cannot differentiate the model. Write it with jax.numpy instead of numpy or "
            "math, and with jnp.where instead of if."
        ) from error
    if not isinstance(result, jax.Array | np.ndarray) or jnp.iscomplexobj(result):
        raise TypeError(f"The model must return an array of real numbers, not {result!r}.")
    if result.shape != shape:
        raise ValueError(
            f"The model returns shape {result.shape}, but a problem's outcome has shape {shape}."
        )
    return result


class Flattener:
    """Inlines `jit` and tracks parameters through indexing. Results get negative indices."""

    def __init__(
        self, array_count: int, *, lift_literals: bool = False, keep_derivative_rules: bool = True
    ) -> None:
        self.keep_derivative_rules = keep_derivative_rules
        self.array_count, self.lift_literals, self.last_result_index = array_count, lift_literals, 0
        self.constants: list[Any] = []
        self.steps: list[Instruction] = []
        self.derivative_rules: list[Any] = []  # serialized; a jaxpr has only their names

    def _add_constant(self, value: Any, aval: Any) -> ValueRef:
        self.constants.append(
            value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype)
        )
        return ValueRef(self.array_count + len(self.constants) - 1)

    def _check_index(self, parameter_ref: ParameterRef, indices: Sequence[Operand]) -> None:
        """Reject a constant index that is out of bounds, which JAX would silently clamp."""
        producers = {step.results[0]: step.operands for step in self.steps if step.results}
        for size, index in zip(parameter_ref.shape, indices, strict=True):
            literal_index: Any = producers.get(index, ())[1:2]  # type: ignore[arg-type]
            if (
                literal_index
                and isinstance(literal_index[0], np.integer)
                and not -size <= literal_index[0] < size
            ):
                raise ValueError(
                    f"The model reads element {literal_index[0]} of {size} parameters. "
                    "Correct the index, or add values to start."
                )

    def inline(self, traced: Any, operands: Sequence[Operand]) -> list[Operand]:
        jaxpr = traced.jaxpr
        environment = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, traced.consts, strict=True):
            environment[var] = self._add_constant(value, var.aval)

        def read_operand(var: Any) -> Operand:
            if not isinstance(var, Literal):
                return environment[var]
            aval: Any = var.aval
            if aval.shape or (self.lift_literals and np.isfinite(var.val) and var.val % 1):
                return self._add_constant(var.val, aval)
            return aval.dtype.type(var.val)

        for equation in jaxpr.eqns:
            primitive, params, inputs = equation.primitive, equation.params, equation.invars
            args = tuple(map(read_operand, inputs))
            if primitive.name == "dynamic_slice" and isinstance(args[0], ParameterRef):
                self._check_index(args[0], args[1:])
            if primitive.name == "jit":
                results: Any = self.inline(params["jaxpr"], args)
            elif primitive.name in _DERIVATIVE_RULES and not self.keep_derivative_rules:
                results = self.inline(params["call_jaxpr"], args)
            elif primitive.name == "pow" and (power := _trace_constant_power(equation, args)):
                results = self.inline(power, args[1:])
            elif (results := _fold_parameter_indexing(equation, args)) is None:
                if self.keep_derivative_rules and _has_custom_jvp(equation):
                    self.derivative_rules.append(serialize_params(_trace_jvp(equation)))
                results = tuple(
                    ValueRef(self.last_result_index - i - 1) for i in range(len(equation.outvars))
                )
                self.last_result_index -= len(results)
                self.steps.append(Instruction(primitive, params, args, results))
            environment.update(zip(equation.outvars, results, strict=True))
        return [read_operand(var) for var in jaxpr.outvars]


def _trace_constant_power(equation: Any, operands: tuple[Operand, ...]) -> Any:
    """Return `base**x` as `exp(x * log(base))`, which XLA vectorizes, or None for other bases."""
    base, exponent = operands[0], equation.invars[1].aval
    if not (isinstance(base, np.floating) and 0 < base < np.inf and base.dtype == exponent.dtype):
        return None
    return jax.make_jaxpr(lambda x: jnp.exp(x * np.log(base)))(exponent)


def _has_custom_jvp(equation: Any) -> bool:
    return equation.primitive.name == "custom_jvp_call" or any(
        _has_custom_jvp(inner)
        for jaxpr in jax.tree.leaves(equation.params)
        for inner in getattr(jaxpr, "eqns", ())
    )


def _trace_jvp(equation: Any) -> Any:
    """Trace the derivative of `equation` with respect to its floating-point operands."""
    primitive = equation.primitive

    def differentiate(operands: list[Array]) -> Any:
        floats = {i: a for i, a in enumerate(operands) if jnp.issubdtype(a.dtype, np.floating)}

        def bind(floats: dict[int, Array]) -> Any:
            args = (floats.get(i, operand) for i, operand in enumerate(operands))
            return primitive.bind(*args, **primitive.get_bind_params(equation.params))

        return jax.jvp(bind, (floats,), (floats,))

    return jax.make_jaxpr(differentiate)([var.aval for var in equation.invars])


def _fold_parameter_indexing(
    equation: Any, operands: tuple[Operand, ...]
) -> list[ParameterRef] | None:
    """Return the results of an equation that only indexes or reshapes parameters, else None."""
    if len(operands) != 1 or not isinstance(operands[0], ParameterRef):
        return None
    indices, params = np.reshape(operands[0].indices, operands[0].shape), equation.params
    match equation.primitive.name:
        case "squeeze" | "copy":
            parts = [indices]
        case "reshape" if params["dimensions"] is None:
            parts = [indices]
        case "slice":
            strides = params["strides"] or [1] * indices.ndim
            bounds = map(slice, params["start_indices"], params["limit_indices"], strides)
            parts = [indices[tuple(bounds)]]
        case "unstack":
            parts = list(np.moveaxis(indices, params["axis"], 0))
        case "split":
            parts = np.split(indices, np.cumsum(params["sizes"][:-1]), params["axis"])
        case _:
            return None
    shapes = (var.aval.shape for var in equation.outvars)
    return [
        ParameterRef.from_indices(part.reshape(shape))
        for part, shape in zip(parts, shapes, strict=True)
    ]


def serialize_params(value: Any) -> Any:
    """Serialize a primitive's params, adding the constants that a nested jaxpr's text omits."""
    if isinstance(value, dict):
        return {
            k: serialize_params(v) for k, v in value.items() if not k.endswith(("_fun", "_thunk"))
        }
    if isinstance(value, tuple | list):
        return list(map(serialize_params, value))
    if not hasattr(value, "eqns"):
        return value
    constants = [np.asarray(constant).tobytes() for constant in getattr(value, "consts", ())]
    operands = [*value.outvars, *(var for equation in value.eqns for var in equation.invars)]
    constants += [np.asarray(var.val).tobytes() for var in operands if isinstance(var, Literal)]
    return str(value), constants, [serialize_params(equation.params) for equation in value.eqns]
