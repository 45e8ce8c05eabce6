"""Dependency analysis of a program: its linear and its nondifferentiable parameters."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxreg.tracing.program import Operand, ParameterRef, Program

# Primitives that are jointly linear in their floating-point operands.
LINEAR_PRIMITIVES = {
    "add", "add_any", "sub", "neg", "select_n", "broadcast_in_dim", "reshape", "squeeze", "slice",
    "transpose", "rev", "concatenate", "stack", "unstack", "split", "pad", "copy", "reduce_sum",
    "cumsum", "gather", "scatter-add", "dynamic_slice", "dynamic_update_slice",
    "convert_element_type",
}  # fmt: skip
_PIECEWISE_CONSTANT = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "sign"}


def find_interactions(program: Program) -> Bool[np.ndarray, "k k"]:
    """Return the Hessian's sparsity pattern: False where an entry is structurally zero."""
    k = program.parameter_count
    interactions, empty_mask = np.zeros((k, k), bool), np.zeros(k, bool)
    dependencies: dict[Any, Any] = {}

    def get_dependencies(operand: Operand) -> np.ndarray:
        if isinstance(operand, ParameterRef):
            return np.isin(np.arange(k), operand.indices)
        return dependencies.get(operand, empty_mask)

    for primitive, params, operands, results in program.steps:
        name, operand_masks = primitive.name, [get_dependencies(operand) for operand in operands]
        result_mask = np.any([empty_mask, *operand_masks], axis=0)
        to_integer = not np.issubdtype(params.get("new_dtype", float), np.floating)
        if name in ("mul", "dot_general"):
            interactions[np.ix_(operand_masks[0], operand_masks[1])] = True
        elif name == "div":
            interactions[np.ix_(operand_masks[1], result_mask)] = True
        elif name not in LINEAR_PRIMITIVES or to_integer:
            interactions[np.ix_(result_mask, result_mask)] = True
        dependencies.update(dict.fromkeys(results, result_mask))
    return interactions | interactions.T


def find_linear_parameters(interactions: Bool[np.ndarray, "k k"]) -> Bool[np.ndarray, " k"]:
    """Greedily select jointly linear parameters: `b` and `c` in `a * (b + c * x)`."""
    is_linear = np.zeros(len(interactions), bool)
    for j in interactions.sum(1).argsort(kind="stable"):
        is_linear[j] = not (interactions[j, j] or (interactions[j] & is_linear).any())
    return is_linear


def find_nondifferentiable_parameters(program: Program) -> Bool[np.ndarray, " k"]:
    """Return the mask of parameters that enter only through comparisons or rounding."""

    def find_reachable(is_traversable: Callable[[str], bool]) -> np.ndarray:
        needed = {program.output}
        for step in reversed(program.steps):
            if is_traversable(step.primitive.name) and needed.intersection(step.results):
                needed.update(step.operands)
        indices = [
            i for operand in needed if isinstance(operand, ParameterRef) for i in operand.indices
        ]
        return np.isin(np.arange(program.parameter_count), indices)

    return find_reachable(lambda _: True) & ~find_reachable(
        lambda name: name not in _PIECEWISE_CONSTANT
    )
