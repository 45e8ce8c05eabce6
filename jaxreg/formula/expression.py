"""Parse and evaluate numeric expressions. An allowlist prevents arbitrary code execution."""

import ast
import keyword
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from jaxreg.formula.limits import MAX_DEPTH, make_depth_error


@dataclass(frozen=True)
class Name:
    """A reference to a column or parameter."""

    name: str


@dataclass(frozen=True)
class Matches:
    """The comparison `name == label` on a text or categorical column."""

    name: str
    label: str


@dataclass(frozen=True)
class Constant:
    value: Any  # a number; in an option also a string, None or a tuple


@dataclass(frozen=True)
class Call:
    function: str
    args: tuple["Node", ...]
    options: tuple[tuple[str, "Node"], ...] = ()
    is_builtin: bool = False  # an operator or `np.name`, which `functions=` cannot replace


Node = Name | Matches | Constant | Call

_UNARY_FUNCTIONS = (
    "abs absolute fabs sign negative positive reciprocal square sqrt cbrt exp exp2 expm1 log log2 "
    "log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh sinc "
    "floor ceil trunc rint round deg2rad rad2deg radians degrees"
)
_BINARY_FUNCTIONS = (
    "add subtract multiply divide floor_divide mod remainder fmod minimum maximum arctan2 hypot "
    "logaddexp heaviside copysign"
)
_COMPARISONS = {
    ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal",
    ast.Eq: "equal", ast.NotEq: "not_equal",
}  # fmt: skip
_OPERATORS = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide",
    ast.FloorDiv: "floor_divide", ast.Mod: "mod", ast.Pow: "power", ast.USub: "negative",
    ast.UAdd: "positive", ast.BitAnd: "logical_and", ast.And: "logical_and",
    ast.BitOr: "logical_or", ast.Or: "logical_or", ast.Invert: "logical_not",
    ast.Not: "logical_not",
}  # fmt: skip
_SYMBOLS = {
    "add": " + ", "subtract": " - ", "multiply": " * ", "divide": " / ", "power": "**",
    "negative": "-", "less": " < ", "less_equal": " <= ", "greater": " > ", "greater_equal": " >= ",
    "equal": " == ", "not_equal": " != ", "logical_and": " & ", "logical_or": " | ",
}  # fmt: skip
CONDITIONS = dict.fromkeys([*_COMPARISONS.values(), "logical_and", "logical_or"], 2) | {
    "logical_not": 1
}
ARITY = (
    dict.fromkeys(_UNARY_FUNCTIONS.split(), 1)
    | dict.fromkeys(_BINARY_FUNCTIONS.split(), 2)
    | CONDITIONS
    | {"I": 1, "power": 2, "where": 3, "clip": 3}
)
STEP_FUNCTIONS = {"floor", "ceil", "trunc", "rint", "round", "sign", "floor_divide", "heaviside"}
REMAINDER_FUNCTIONS = {"mod", "remainder", "fmod"}
_REMEDIES = {
    "mean": "write center(x)",
    "std": "write scale(x)",
    "max": "write maximum(a, b)",
    "min": "write minimum(a, b)",
    "ln": "write log(x)",
}
QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")


def parse_expression(text: str, *, pi_is_column: bool = False) -> Node:
    """Parse `text` with Python's parser, and convert the allowed syntax to a `Node` tree."""
    source = QUOTED.sub(lambda match: match[1] or f"Q({match[2]!r})", text).strip()
    try:
        tree = ast.parse(source, mode="eval").body
        _resolve_names(tree, source, pi_is_column)
        node = _convert_ast(tree)
    except (RecursionError, MemoryError):  # the parser raises MemoryError on stack overflow
        raise make_depth_error() from None
    except (SyntaxError, ValueError, OverflowError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise ValueError(f"Cannot evaluate {truncate_text(text)}: {reason}.") from None
    frontier = [node]
    for _ in range(MAX_DEPTH):
        frontier = [arg for parent in frontier if isinstance(parent, Call) for arg in parent.args]
    if frontier:
        raise make_depth_error()
    return node


def _resolve_names(tree: ast.expr, source: str, pi_is_column: bool) -> None:
    """Undo Python's NFKC normalization of identifiers, which maps `Nº` to `No`, and bind `pi`."""
    lines = source.encode().splitlines()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            start = node.col_offset if node.lineno == node.end_lineno else 0
            name = lines[(node.end_lineno or 1) - 1][start : node.end_col_offset].decode()
            if isinstance(node, ast.Attribute):
                node.attr = name.rpartition(".")[2].strip()
            else:
                node.id = "np.pi" if name == "pi" and not pi_is_column else name


def quote_name(name: Hashable) -> str:
    """Return `name` in formula syntax: backticked unless it is a non-keyword identifier."""
    text = str(name)
    return text if text.isidentifier() and not keyword.iskeyword(text) else f"`{text}`"


def truncate_text(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:300]}..."


def _get_dotted_name(node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute) and (prefix := _get_dotted_name(node.value)):
        return f"{prefix}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _strip_numpy_prefix(name: str) -> str:
    return re.sub(r"^(np|numpy|jnp)\.", "", name)


def _convert_ast(node: ast.expr) -> Node:
    match node:
        case ast.Constant(value=value) if isinstance(value, bool | int | float | str | None):
            return Constant(value)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return Constant(-value)
        case ast.List() | ast.Tuple():
            return Constant(tuple(map(get_literal, map(_convert_ast, node.elts))))
        case ast.Name() | ast.Attribute() if name := _get_dotted_name(node):
            return Constant(np.pi) if name != "pi" == _strip_numpy_prefix(name) else Name(name)
        case ast.BinOp(op=ast.BitXor()):
            left, right = ast.unparse(node.left), ast.unparse(node.right)
            raise ValueError(f"^ is not a power here; write I({left}**{right})")
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return call_builtin(
                _OPERATORS[type(node.op)], _convert_ast(node.left), _convert_ast(node.right)
            )
        case ast.UnaryOp():
            return call_builtin(_OPERATORS[type(node.op)], _convert_ast(node.operand))
        case ast.BoolOp():
            return _fold_left(_OPERATORS[type(node.op)], list(map(_convert_ast, node.values)))
        case ast.Compare() if all(type(op) in _COMPARISONS for op in node.ops):
            operands = [_convert_ast(operand) for operand in (node.left, *node.comparators)]
            for operand in operands:
                if isinstance(operand, Call) and operand.function in ("logical_and", "logical_or"):
                    raise ValueError("& and | bind before a comparison; write (a > 1) & (b == 2)")
            # A middle operand is duplicated, so nested chains would grow exponentially.
            if any(is_condition(child) for operand in operands[1:-1] for child in walk(operand)):
                raise ValueError("write a chain of comparisons as (a < b) & (b < c)")
            names = [_COMPARISONS[type(op)] for op in node.ops]
            return _fold_left(
                "logical_and", list(map(_make_comparison, names, operands, operands[1:]))
            )
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str() as name)]):
            return Name(name)
        case ast.Call() if (name := _get_dotted_name(node.func)) and all(
            k.arg for k in node.keywords
        ):
            options = tuple((str(k.arg), _convert_ast(k.value)) for k in node.keywords)
            function = _strip_numpy_prefix(name)
            return Call(function, tuple(map(_convert_ast, node.args)), options, function != name)
    raise ValueError(f"{ast.unparse(node)} is not arithmetic on columns")


def call_builtin(function: str, *args: Node) -> Call:
    return Call(function, args, is_builtin=True)


def _fold_left(function: str, nodes: list[Node]) -> Node:
    return reduce(partial(call_builtin, function), nodes)


def _make_comparison(function: str, left: Node, right: Node) -> Node:
    match function, left, right:
        case ("equal" | "not_equal", Name(name), Constant(str() as label)) | (
            "equal" | "not_equal",
            Constant(str() as label),
            Name(name),
        ):
            matches = Matches(name, label)
            return matches if function == "equal" else call_builtin("logical_not", matches)
    return call_builtin(function, left, right)


def get_literal(node: Node) -> Any:
    """Return the value of a constant option, such as a degree or a list of knots."""
    if not isinstance(node, Constant):
        raise ValueError("options must be literals: numbers, text or lists")
    return node.value


def walk(node: Node) -> Iterator[Node]:
    """Yield the nodes in post-order, excluding keyword options."""
    if isinstance(node, Call):
        for arg in node.args:
            yield from walk(arg)
    yield node


def format_expression(node: Node) -> str:
    """Format `node` for error messages."""
    match node:
        case Name(name):
            return name
        case Matches(name, label):
            return f"{name} == {label!r}"
        case Constant(value):
            return repr(value)
    args = list(map(format_expression, node.args))
    if node.function not in _SYMBOLS:
        return f"{node.function}({', '.join(args)})"
    nested_flags = (isinstance(arg, Call) and arg.function in _SYMBOLS for arg in node.args)
    args = [
        f"({text})" if is_nested else text
        for text, is_nested in zip(args, nested_flags, strict=True)
    ]
    return _SYMBOLS[node.function].join([""] * (len(args) == 1) + args)


def is_condition(node: Node) -> bool:
    if isinstance(node, Call) and node.function == "I":
        return any(map(is_condition, node.args))
    return isinstance(node, Matches) or (isinstance(node, Call) and node.function in CONDITIONS)


def check_call(call: Call, *, in_formula: bool = True) -> None:
    """Raise unless `call` is an allowed elementwise function with valid arguments."""
    name = call.function
    if name not in ARITY and not in_formula:
        raise ValueError(f"{name}() is not one of NumPy's elementwise functions")
    if name not in ARITY:
        remedy = _REMEDIES.get(name.rpartition(".")[2])
        raise ValueError(
            f"{name}() is not a function that formulas know; "
            f"{remedy or 'pass an elementwise function in functions=, or compute the column first'}"
        )
    if len(call.args) != ARITY[name] or call.options:
        raise ValueError(f"{name}() takes {ARITY[name]} argument(s) and no options")
    if any(
        isinstance(arg, Constant) and not isinstance(arg.value, int | float) for arg in call.args
    ):
        raise ValueError(f"the arguments of {name}() must be numbers or columns")


def get_comparison_dtype(node: Node, values: Mapping[Node, Any]) -> np.dtype | None:
    """Return float16 or float32 for a condition or step function on such columns, else None.

    As in NumPy, it is evaluated in that dtype. In float64, `float32(0.1) > 0.1` is true.
    """
    if not isinstance(node, Call) or not (
        node.function in CONDITIONS or node.function in STEP_FUNCTIONS
    ):
        return None
    dtypes = [np.result_type(values.get(leaf)) for leaf in walk(node) if isinstance(leaf, Name)]
    dtype = np.result_type(bool, *dtypes)
    return dtype if dtype in (np.float16, np.float32) else None


def evaluate(
    node: Node,
    values: Mapping[Node, Any],
    bound: Mapping[Call, Callable[..., Any]],
    xp: Any = np,
    dtype: Any = np.float64,
) -> Any:
    """Evaluate `node` with `xp`, NumPy or `jax.numpy`. Conditions give 0 or 1 and propagate NaN.

    `values` has the columns, and any calls whose results are overridden. `bound` has the
    fitted transforms and user functions, called as `function(xp, *arguments)`.
    """
    if isinstance(node, Constant):
        return np.dtype(dtype).type(node.value)
    if not isinstance(node, Call) or node in values:
        return xp.asarray(values[node], dtype=dtype)
    if node in bound:
        columns = (arg for arg in node.args if not isinstance(arg, Constant))
        return bound[node](xp, *(evaluate(arg, values, bound, xp) for arg in columns))
    argument_dtype = get_comparison_dtype(node, values)
    argument_dtype = dtype if argument_dtype is None else argument_dtype
    args = [evaluate(arg, values, bound, xp, argument_dtype) for arg in node.args]
    match node.function, node.args:
        case "I", _:
            return args[0]
        case "power", (_, Constant(2 | 3 | 4 as exponent)):
            return reduce(xp.multiply, args[:1] * int(exponent))  # ten times faster than pow
        case "where", _:
            return xp.where(xp.isnan(args[0]), xp.nan, xp.where(args[0] != 0, *args[1:]))
    result = getattr(xp, node.function)(*args)
    if node.function in CONDITIONS:
        result = xp.where(reduce(xp.logical_or, map(xp.isnan, args)), xp.nan, result)
    return xp.asarray(result, dtype=dtype)
