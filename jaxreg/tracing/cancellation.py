"""A running error bound: the magnitude of the terms that cancel in a program's output.

`A * (1 - exp(-k * t))` with `A = 1e16` has a rounding error near one, whatever its value. An
optimizer would otherwise fit the data with that error.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxreg.tracing.program import Instruction, Operand, ParameterRef, Program

_ARITHMETIC = {"add", "sub", "neg", "mul", "div"}


def find_arithmetic_steps(program: Program) -> list[Instruction]:
    """Return the parameter-dependent arithmetic that leads directly to the output, in order.

    The list is empty for a plain sum of products with distinct parameters, such as
    `a + b * exp(c * x)`, whose Jacobian already shows the size of each term.
    """
    dependent: set[Operand] = set()
    for step in program.steps:
        if any(isinstance(o, ParameterRef) or o in dependent for o in step.operands):
            dependent.update(step.results)
    needed, steps = {program.output} & dependent, []
    for step in reversed(program.steps):
        if step.primitive.name in _ARITHMETIC and needed.intersection(step.results):
            needed |= dependent.intersection(step.operands[: 2 - (step.primitive.name == "div")])
            steps.append(step)
    sums = {step.results[0] for step in steps if step.primitive.name in ("add", "sub")}
    factors = {o for step in steps if step.primitive.name in ("mul", "div") for o in step.operands}
    parameters = [o for step in program.steps for o in step.operands if isinstance(o, ParameterRef)]
    return steps[::-1] if sums & factors or len(set(parameters)) < len(parameters) else []


def bound_magnitude(steps: list[Instruction], values: Mapping[Operand, Array]) -> Any:
    """Evaluate `steps` with every difference as a sum. `values` holds their operands."""
    magnitudes: dict[Operand, Array] = {}
    magnitude: Any = 0
    for step in steps:
        sizes = [abs(values[operand]) for operand in step.operands]
        bounds = [magnitudes.get(o, size) for o, size in zip(step.operands, sizes, strict=True)]
        match step.primitive.name:
            case "mul":
                magnitude = jnp.maximum(bounds[0] * sizes[1], sizes[0] * bounds[1])
            case "div":
                magnitude = bounds[0] / sizes[1]
            case _:
                magnitude = sum(bounds[1:], bounds[0])
        magnitudes[step.results[0]] = magnitude
    return jnp.where(magnitude < np.inf, magnitude, 0)
