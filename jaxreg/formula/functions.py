"""Validate the calls in an expression, and bind those to the user's `functions=`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxreg.formula.expression import (
    Call,
    Constant,
    Node,
    check_call,
    get_literal,
    walk,
)
from jaxreg.formula.parse import Factor
from jaxreg.formula.transforms import EXPANSIONS, TRANSFORMS
from jaxreg.runtime.threads import use_float64

BoundCalls = dict[Call, Callable[..., Any]]

_MAX_RECORDED_CALLS = 3


@contextmanager
def annotate_errors(factor: Factor) -> Iterator[None]:
    """Re-raise a `ValueError` or `TypeError` as a `ValueError` that names `factor`."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot evaluate {factor.text}: {str(error).rstrip('.')}.") from None


@dataclass(frozen=True)
class UserFunction:
    """A call of a `functions=` entry. Constant arguments are passed as Python literals."""

    function: Callable[..., Any]
    call: Call
    # (arguments, result) pairs from the fit, replayed to detect an impure function.
    _recorded_calls: list[tuple[Any, np.ndarray]] = field(default_factory=list, compare=False)

    def __call__(self, xp: Any, *columns: Any) -> Any:
        with use_float64(), jax.ensure_compile_time_eval():
            for arguments, expected in self._recorded_calls:
                if not _is_close(self._apply(np, *arguments), expected):
                    raise ValueError(
                        f"{self.call.function}() gives other values than it did during the fit: "
                        "it is random, or a variable that it reads has changed. Bind the variable, "
                        "as in lambda x, knot=knot: ..., and fit again."
                    )
        with use_float64():
            return self._apply(xp, *columns)

    def _apply(self, xp: Any, *columns: Any) -> Any:
        remaining_columns = iter(columns)
        args = [
            arg.value if isinstance(arg, Constant) else next(remaining_columns)
            for arg in self.call.args
        ]
        result = self.function(
            *args, **{key: get_literal(value) for key, value in self.call.options}
        )
        return xp.asarray(result, dtype=xp.float64)

    def check_elementwise(self, columns: list[np.ndarray]) -> None:
        """Raise unless row subsets reproduce the full result, and record the call for replay.

        Rows are evaluated in chunks, so a function such as `x - x.mean()` would be wrong.
        """
        shape = np.broadcast_shapes(*(column.shape for column in columns))
        full_result = self(np, *columns)
        if full_result.shape != shape:
            raise ValueError(
                f"{self.call.function}() must return one value per row: "
                f"expected shape {shape}, got {full_result.shape}"
            )
        rows = np.arange(shape[0] if shape else 0)
        for subset in (rows[::-2], rows[:1], rows[-1:]) if shape else ():
            subset_result = self(
                np, *(column[subset] if column.ndim else column for column in columns)
            )
            if not _is_close(subset_result, full_result[subset]):
                raise ValueError(
                    f"{self.call.function}() depends on other rows than its own; compute that "
                    "column first, or use center() or scale()"
                )
        if len(self._recorded_calls) < _MAX_RECORDED_CALLS:
            self._recorded_calls.append((columns, full_result))


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return np.allclose(actual, expected, rtol=1e-12, atol=0, equal_nan=True)


def bind_user_functions(
    factor: Factor, node: Node, functions: Mapping[str, Callable[..., Any]]
) -> BoundCalls:
    """Validate every call in `node`, and bind those that name an entry of `functions`."""
    bound: BoundCalls = {}
    with annotate_errors(factor):
        if isinstance(node, Constant):
            raise ValueError("a term needs a column")
        for call in (child for child in walk(node) if isinstance(child, Call)):
            if call.function in functions and not call.is_builtin:
                bound[call] = UserFunction(functions[call.function], call)
            elif call.function == "C" or (call.function in EXPANSIONS and call is not factor.node):
                raise ValueError(f"{call.function}() gives several columns, so it cannot be nested")
            elif call.function not in TRANSFORMS:
                check_call(call)
            elif not call.args or isinstance(call.args[0], Constant):
                raise ValueError(f"{call.function}() takes a column as its first argument")
    return bound
