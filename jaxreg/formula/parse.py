"""Parse formula text into terms. formulaic expands the operators; nothing is evaluated."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import formulaic
from formulaic.errors import FormulaicError, FormulaSyntaxError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Token

from jaxreg.formula.expression import (
    QUOTED,
    Call,
    Matches,
    Name,
    Node,
    call_builtin,
    format_expression,
    parse_expression,
    quote_name,
    truncate_text,
    walk,
)
from jaxreg.formula.limits import MAX_PRODUCTS, check_length, make_depth_error


@dataclass(frozen=True)
class Factor:
    """One variable of a term, such as `log(x)` or `C(g)`."""

    text: str
    node: Node


Term = tuple[Factor, ...]  # a product of factors; the intercept is the empty product


@dataclass(frozen=True)
class Formula:
    """A parsed formula: `outcome ~ terms | effects`."""

    text: str
    outcome: Factor
    terms: tuple[Term, ...]
    effects: tuple[tuple[str, ...], ...]  # the columns that key each set of fixed effects
    slopes: tuple[tuple[int, str], ...] = ()  # the index of a set, and a column with a slope in it
    inputs: tuple[Factor, ...] = ()  # the per-row inputs of a nonlinear model
    has_infinite_limits: bool = False  # whether the model may be finite at an infinite input


def parse_formula(
    text: str, columns: Sequence[Hashable], reserved: Collection[Hashable] = ()
) -> Formula:
    """Parse `text`. `.` expands to `columns`, except `reserved`, outcome and effect columns."""
    with _translate_parse_errors(text):
        reserved = set(reserved)
        available = tuple(str(name) for name in columns if "." in text and name not in reserved)
        return _parse_cached(text, available, "pi" in columns)


def split_sides(text: str) -> tuple[str, str, tuple[tuple[str, ...], ...]]:
    """Return the text on each side of `~`, and the parsed fixed effects."""
    with _translate_parse_errors(text):
        aliases = _Aliases()
        source, effects_text = _split_effects(aliases.substitute_names(text))
        left, tilde, right = source.partition("~")
        if not (left.strip() and tilde and right.strip()):
            raise ValueError(f'The formula {text!r} needs two sides, as in "y ~ a * exp(b * x)".')
        effect_sets, slopes = _parse_effects(effects_text, aliases)
        if slopes:
            raise ValueError("A nonlinear formula cannot absorb varying slopes, as in state[year].")
        return aliases.restore_names(left), aliases.restore_names(right), effect_sets


@contextmanager
def _translate_parse_errors(text: str) -> Iterator[None]:
    """Check the type and length of `text`, and convert parser exceptions to `ValueError`."""
    if not isinstance(text, str):
        raise TypeError(f'The formula must be text such as "y ~ x", not {type(text).__name__}.')
    check_length(text)
    try:
        yield
    except (RecursionError, MemoryError):
        raise make_depth_error() from None
    except SyntaxError as error:
        raise ValueError(
            f"Cannot read the formula {truncate_text(text)!r}: {error.msg}. A name that has "
            "spaces or symbols, or is a Python keyword, goes in backticks."
        ) from None
    except FormulaicError as error:
        reason = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # strip ANSI color codes
        raise ValueError(
            f"Cannot read the formula {truncate_text(text)!r}: {truncate_text(reason)}"
        ) from None


@lru_cache(maxsize=256)
def _parse_cached(text: str, available: tuple[str, ...], pi_is_column: bool) -> Formula:
    aliases = _Aliases(pi_is_column)
    source, effects_text = _split_effects(aliases.substitute_names(text))
    tree = DefaultFormulaParser().get_ast(source)
    if not isinstance(tree, ASTNode) or tree.operator.symbol != "~" or len(tree.args) != 2:
        raise ValueError(f'The formula {text!r} needs an outcome and regressors, as in "y ~ x".')
    if not isinstance(tree.args[0], Token) or tree.args[0].kind is Token.Kind.VALUE:
        raise ValueError(
            f"The left side of {text!r} must be one outcome. For arithmetic write I(...), as in "
            "I(y / n) ~ x; a name with spaces or symbols goes in backticks."
        )
    for operation in _list_operations(tree.args[1]):
        _reject_arithmetic(operation, aliases)
    _check_expansion(tree.args[1], len(available))
    effect_sets, slopes = _parse_effects(effects_text, aliases)
    (outcome,) = aliases.convert_term(formulaic.Formula(f"0 + {source.partition('~')[0]}")[0])  # type: ignore[index]
    outcome_columns = {leaf.name for leaf in walk(outcome.node) if isinstance(leaf, Name | Matches)}
    dot_columns = [
        name
        for name in available
        if name not in outcome_columns.union(*effect_sets, (column for _, column in slopes))
    ]
    if any(
        operation_node.operator.symbol == "." for operation_node in _list_operations(tree.args[1])
    ):
        for name, count in Counter(dot_columns).items():
            if count > 1:
                raise ValueError(
                    f"The data has several columns named {name!r}; make the names unique."
                )
    context = {"__formulaic_variables_available__": list(map(aliases.get_alias, dot_columns))}
    parsed: Any = formulaic.Formula(source, _context=context)
    terms = tuple(_expand_indicators(aliases.convert_term(term)) for term in parsed.rhs)
    if effect_sets:
        terms = tuple(filter(None, terms))  # the effects span the intercept
    elif not terms:
        raise ValueError(f"The formula {text!r} has no regressors.")
    return Formula(text, outcome, terms, effect_sets, slopes)


class _Aliases:
    """Placeholder identifiers for names that formulaic would alter or parse as numbers."""

    def __init__(self, pi_is_column: bool = False) -> None:
        self.pi_is_column = pi_is_column
        self.alias_by_name: dict[str, str] = {}

    def substitute_names(self, text: str) -> str:
        """Replace backticked names, and identifiers that NFKC changes, with their aliases."""
        if reserved_match := re.search(r"__quoted\d+__", text):
            raise ValueError(f"The name {reserved_match[0]} is reserved; rename the column.")

        def replace_name(match: re.Match[str]) -> str:
            literal, backticked, word = match.groups()
            if backticked is not None:
                self.pi_is_column |= backticked == "pi"
                return f" {self.get_alias(backticked)} "
            return literal or (
                self.get_alias(word, is_column=False) if word.isidentifier() else word
            )

        return re.sub(QUOTED.pattern + r"|((?:\w|[^\x00-\x7f\s])+)", replace_name, text)

    def get_alias(self, name: str, *, is_column: bool = True) -> str:
        is_plain = unicodedata.is_normalized("NFKC", name) and (
            not is_column or quote_name(name) == name
        )
        return (
            name
            if is_plain
            else self.alias_by_name.setdefault(name, f"__quoted{len(self.alias_by_name)}__")
        )

    def restore_names(self, text: str, format_name: Callable[[str], str] = quote_name) -> str:
        if "__quoted" not in text:
            return text
        names = list(self.alias_by_name)
        return re.sub(r"__quoted(\d+)__", lambda match: format_name(names[int(match[1])]), text)

    def convert_term(self, term: Any) -> Term:
        """Convert a formulaic term to a `Term`, restoring names and omitting literal factors."""
        factors = []
        for factor in term.factors:
            if factor.eval_method.value == "lookup":
                name = self.restore_names(factor.expr, str)
                factors.append(Factor(name, Name(name)))
            elif factor.eval_method.value == "python":
                text = self.restore_names(factor.expr)
                factors.append(Factor(text, parse_expression(text, pi_is_column=self.pi_is_column)))
        return tuple(factors)


def _split_effects(source: str) -> tuple[str, str | None]:
    """Split `source` at its top-level `|`. The second item is None if there is none."""
    open_brackets, bar_offsets, has_tilde_after_bar = [], [], False
    for token in re.finditer(QUOTED.pattern + r"|[][(){}|~]", source):
        match token[0]:
            case "(" | "[" | "{":
                open_brackets.append(token[0])
            case ")" | "]" | "}" if not open_brackets or open_brackets.pop() + token[0] not in (
                "()",
                "[]",
                "{}",
            ):
                raise FormulaSyntaxError(f"a {token[0]} has no opening bracket to match.")
            case "|" if not open_brackets:
                bar_offsets.append(token.start())
            case "~" if bar_offsets:
                has_tilde_after_bar = True
    if len(bar_offsets) > 1 or has_tilde_after_bar:
        raise ValueError(
            "A formula takes one |, before the fixed effects: y ~ x | firm + year. "
            "For instruments, use iv."
        )
    return (
        (source[: bar_offsets[0]], source[bar_offsets[0] + 1 :]) if bar_offsets else (source, None)
    )


def _expand_indicators(term: Term) -> Term:
    """Write each `i(period, treated)` as its indicators times the factor `treated`."""
    factors = []
    for factor in term:
        factors.append(factor)
        match factor.node:
            case Call("i", (_, multiplier)):
                node = (
                    call_builtin("I", multiplier)
                    if isinstance(multiplier, Call | Matches)
                    else multiplier
                )
                factors.append(Factor(format_expression(multiplier), node))
    return tuple(factors)


def _parse_effects(
    source: str | None, aliases: _Aliases
) -> tuple[tuple[tuple[str, ...], ...], tuple[tuple[int, str], ...]]:
    """Return `Formula.effects` and `Formula.slopes`, for text such as `a + b^c[x, z]`."""
    if source is None:
        return (), ()
    if "[[" in source:
        raise ValueError("Write a varying slope as state[year]; it includes the effect of state.")
    slope_lists = []
    for part in source.split("+"):
        if match := re.fullmatch(r"([^][]+)\[([^][]+)\]\s*", part):
            (keys,), _ = _parse_effects(match[1], aliases)
            columns, _ = _parse_effects(match[2].replace(",", "+"), aliases)
            if any(len(names) > 1 for names in columns):
                raise ValueError(
                    f"The slopes in {aliases.restore_names(part).strip()} must be columns."
                )
            slope_lists.append((set(keys), [name for (name,) in columns]))
            source = source.replace(part, match[1], 1)

    def get_column_name(factor: Factor) -> str:
        match factor.node:
            case Name(name) | Call("C", (Name(name),), ()):
                return name
        raise ValueError(
            f"Fixed effects are columns, as in | firm + state^year; compute {factor.text} first."
        )

    source = source.replace("^", ":")
    _check_expansion(DefaultFormulaParser().get_ast(source), 0)
    parsed: Any = formulaic.Formula(source, _ordering="none")
    terms = filter(None, map(aliases.convert_term, parsed))
    if not (
        effect_sets := tuple(dict.fromkeys(tuple(map(get_column_name, term)) for term in terms))
    ):
        raise ValueError("Name the fixed effects after |, as in y ~ x | firm + year.")
    key_sets = list(map(set, effect_sets))
    slopes = ((key_sets.index(keys), name) for keys, names in slope_lists for name in names)
    return effect_sets, tuple(dict.fromkeys(slopes))


def _list_operations(tree: Any) -> list[ASTNode]:
    """List operator nodes breadth-first. A long sum would exceed the recursion limit."""
    operations = [tree] if isinstance(tree, ASTNode) else []
    for operation in operations:
        operations += [arg for arg in operation.args if isinstance(arg, ASTNode)]
    return operations


def _check_expansion(tree: Any, dot_column_count: int) -> None:
    """Raise if formulaic would expand `tree` to more than `MAX_PRODUCTS` terms."""
    counts: dict[int, int] = {}
    for operation in reversed(_list_operations(tree)):
        sizes = [counts.get(id(arg), 1) for arg in operation.args]
        match operation.operator.symbol:
            case ".":
                count = dot_column_count
            case "**" | "^" if (
                isinstance(power := operation.args[1], Token) and power.token.isdecimal()
            ):
                count = max(sizes[0], 2) ** min(int(power.token[:9]), 64)
            case "**" | "^":
                raise ValueError(
                    "Outside I(...), ** combines terms, and needs a whole number on its right; "
                    "for a power write I(x**0.5)."
                )
            case ":":
                count = math.prod(sizes)
            case "*":
                count = math.prod(sizes) + sum(sizes)
            case _:
                count = sum(sizes)
        if count > MAX_PRODUCTS:
            raise ValueError(f"The formula expands to more than {MAX_PRODUCTS:,} terms.")
        counts[id(operation)] = count


def _reject_arithmetic(tree: ASTNode, aliases: _Aliases) -> None:
    """Raise on apparent arithmetic: formula algebra silently reduces `x**2` and `x*x` to `x`."""
    symbol = tree.operator.symbol
    tokens = [arg for arg in tree.args if isinstance(arg, Token)]
    operands = [aliases.restore_names(token.token) for token in tokens]
    suggestion = None
    if symbol in ("**", "^") and len(tokens) == 2:
        suggestion = "**".join(operands)
    elif symbol in ("*", ":", "/") and len(tokens) == 2 and operands[0] == operands[1]:
        suggestion = f"{operands[0]}**2"
    elif symbol in ("*", ":", "/") and any(
        operand.kind is Token.Kind.VALUE and operand.token != "1" for operand in tokens
    ):
        suggestion = symbol.replace(":", "*").join(operands) if len(tokens) == 2 else "..."
    elif symbol == "/" and tree.args[0] == "1":
        suggestion = f"1/{operands[-1]}" if len(tokens) == 2 else "1/..."
    if suggestion:
        raise ValueError(
            f"Outside I(...), {symbol} combines terms and does no arithmetic; "
            f"write I({suggestion})."
        )


@dataclass(frozen=True)
class Offset(Factor):
    """An input of a model that has a fixed coefficient, and so no slope to report."""


def split_instruments(text: str) -> tuple[str, str, str, str]:
    """Split `y ~ x | effects | endogenous ~ instruments` into those four parts of its text."""
    with _translate_parse_errors(text):
        masked, depth, bars = QUOTED.sub(lambda match: " " * len(match[0]), text), 0, []
    for offset, character in enumerate(masked):
        depth += (character in "([{") - (character in ")]}")
        bars += [offset] * (character == "|" and depth == 0)
    tilde = masked.find("~", bars[-1]) if bars else -1
    if (
        tilde < 0
        or len(bars) > 2
        or not (text[bars[-1] + 1 : tilde].strip() and text[tilde + 1 :].strip())
    ):
        raise ValueError(
            f'iv takes a formula such as "y ~ x | firm | educ ~ distance", where the fixed effects '
            f"are optional; got {truncate_text(text)!r}."
        )
    return text[: bars[0]], text[bars[0] : bars[-1]], text[bars[-1] + 1 : tilde], text[tilde + 1 :]
