"""Split a nonlinear formula into precomputed data-only inputs and a traced mean function."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.formula.design import Design, Values
from jaxreg.formula.expression import (
    CONDITIONS,
    QUOTED,
    Call,
    Constant,
    Matches,
    Name,
    Node,
    call_builtin,
    evaluate,
    format_expression,
    parse_expression,
    quote_name,
    walk,
)
from jaxreg.formula.functions import BoundCalls, UserFunction, annotate_errors, bind_user_functions
from jaxreg.formula.parse import Factor, Formula, split_sides
from jaxreg.formula.transforms import TRANSFORMS


@dataclass(frozen=True, eq=False)
class Curve:
    """A mean function of named parameters and the `inputs` of one row."""

    names: list[str]
    inputs: tuple[Factor, ...]

    def compute_inputs(self, design: Design, values: Values, xp: Any = np) -> list[Any]:
        """Evaluate the inputs of `compute_mean`: constants, or arrays with rows on axis 0."""
        return [evaluate(factor.node, values, design.bound_calls, xp) for factor in self.inputs]

    def compute_mean(self, theta: Sequence[Any], row: Sequence[Any]) -> Any:
        raise NotImplementedError

    def extend_frame[F](self, frame: F) -> tuple[F, list[str]]:
        """Return `frame` with any derived columns, and descriptions of its unseen keys."""
        return frame, []


@dataclass(frozen=True, eq=False)
class Expression(Curve):
    """A curve defined by the right side of a nonlinear formula."""

    node: Node  # its leaves are parameters, constants and `_make_input_name(i)`
    bound_calls: BoundCalls

    def compute_mean(self, theta: Sequence[Any], row: Sequence[Any]) -> Any:
        return jnp.asarray(
            evaluate(self.node, self._bind_values(theta, row), self.bound_calls, jnp)
        )

    def evaluate_rows(self, theta: Any, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Compute the mean on NumPy. Each of `theta` is a number or has a value per row."""
        return evaluate(self.node, self._bind_values(theta, columns), self.bound_calls)

    def _bind_values(self, theta: Any, row: Sequence[Any]) -> dict[Node, Any]:
        values: dict[Node, Any] = dict(zip(map(Name, self.names), theta, strict=True))
        return values | {_make_input_name(i): column for i, column in enumerate(row)}

    def check_elementwise(self, columns: Sequence[np.ndarray]) -> None:
        """Check user functions at several parameter magnitudes, as they may be flat at some."""
        for call, function in self.bound_calls.items():
            assert isinstance(function, UserFunction)
            for magnitude in (1e-4, 1.0, 1e4):
                values = self._bind_values(
                    magnitude * np.linspace(0.6, 0.9, len(self.names)), columns
                )
                args = (arg for arg in call.args if not isinstance(arg, Constant))
                with annotate_errors(Factor(f"{call.function}(...)", call)):
                    function.check_elementwise(
                        [evaluate(argument, values, self.bound_calls) for argument in args]
                    )


def _make_input_name(index: int) -> Name:
    """Return the placeholder for input `index`. The NUL prefix avoids parameter names."""
    return Name(f"\0{index}")


def parse_curve(
    text: str,
    names: Sequence[str],
    functions: Mapping[str, Callable[..., Any]],
    columns: Sequence[Hashable],
    fixed: Mapping[str, float],
) -> tuple[Formula, Expression]:
    """Parse a nonlinear formula in the parameters `names` and the constants `fixed`.

    Maximal subexpressions without parameters become inputs, so they are evaluated only once.
    """
    left, right, effects = split_sides(text)
    if "^" in QUOTED.sub("", left + right):
        raise ValueError(f"In {text!r}, ^ is not a power; write **.")
    parse = partial(parse_expression, pi_is_column="pi" in (*names, *columns) or "`pi`" in text)
    sides = [Factor(side.strip(), parse(side)) for side in (left, right)]
    for name in fixed:
        if not any(Name(name) in walk(side.node) for side in sides):
            raise ValueError(f"fixed= names {name!r}, which is not in the formula.")

    def substitute_fixed(node: Node) -> Node:
        if isinstance(node, Call):
            return replace(node, args=tuple(map(substitute_fixed, node.args)))
        return Constant(fixed[node.name]) if isinstance(node, Name) and node.name in fixed else node

    outcome, node = (replace(side, node=substitute_fixed(side.node)) for side in sides)
    parameters = set(map(Name, names))
    inputs: dict[Factor, int] = {}
    if outcome_parameters := parameters.intersection(walk(outcome.node)):
        raise ValueError(
            f"The outcome holds the parameter {outcome_parameters.pop().name!r}; "
            "move it to the right side of ~."
        )

    def is_data_only(node: Node) -> bool:
        leaves = {leaf for leaf in walk(node) if isinstance(leaf, Name | Matches)}
        return bool(leaves) and parameters.isdisjoint(leaves)

    def is_stateful(node: Call) -> bool:
        return node.function in (*TRANSFORMS, "C") and node.function not in functions

    def is_finite(node: Node) -> bool:
        """Whether `node` is finite for all finite data."""
        if not isinstance(node, Call) or is_stateful(node):
            return True
        return node.function in CONDITIONS and all(map(is_finite, node.args))

    def extract_inputs(node: Node, is_in_branch: bool) -> Node:
        # A where() branch may be non-finite in rows that do not select it. As an input it would
        # cause those rows to be dropped, so it stays in the traced expression.
        if is_data_only(node) and (not is_in_branch or is_finite(node)):
            factor = Factor(
                format_expression(node), call_builtin("I", node) if isinstance(node, Call) else node
            )
            return _make_input_name(inputs.setdefault(factor, len(inputs)))
        if not isinstance(node, Call):
            return node
        if is_stateful(node):
            raise ValueError(f"{node.function}() is fitted to the data, so it takes no parameters.")
        if any(parameters.intersection(walk(value)) for _, value in node.options):
            raise ValueError(f"Pass parameters to {node.function}() by position, not by keyword.")
        branch_flags = [
            is_in_branch or (node.function == "where" and i > 0) for i in range(len(node.args))
        ]
        return replace(node, args=tuple(map(extract_inputs, node.args, branch_flags)))

    traced = extract_inputs(node.node, is_in_branch=False)
    bound = bind_user_functions(node, traced, functions)
    formula = Formula(text, outcome, (), effects, inputs=tuple(inputs), has_infinite_limits=True)
    return formula, Expression(list(names), tuple(inputs), traced, bound)


def make_call_formula(
    function: Callable[..., Any], outcome: str, names: Sequence[str]
) -> tuple[str, dict[str, Callable[..., Any]]]:
    """Return a formula that calls `function` on its argument names, and its `functions=` entry."""
    name = getattr(function, "__name__", "")
    name = name if quote_name(name) == name else "model"
    signature = inspect.signature(function)
    arguments = [
        parameter.name
        for parameter in signature.parameters.values()
        if parameter.default is parameter.empty or parameter.name in names
    ]
    formula = f"{outcome} ~ {name}({', '.join(map(quote_name, arguments))})"
    return formula, {name: partial(_call_by_name, function, signature, arguments)}


def _call_by_name(
    function: Callable[..., Any], signature: inspect.Signature, names: list[str], *values: Any
) -> Any:
    """Bind by name, since the formula omits the arguments that keep their defaults."""
    arguments = signature.bind_partial()
    arguments.arguments.update(zip(names, values, strict=True))
    arguments.apply_defaults()
    return function(*arguments.args, **arguments.kwargs)
