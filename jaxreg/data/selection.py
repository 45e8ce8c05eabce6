"""Select the rows to fit, and fit the formula's stateful transforms to them."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from operator import add
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.data.variables import Mask, Variables
from jaxreg.formula.expression import Call, Constant, Name, Node, get_literal, walk
from jaxreg.formula.functions import BoundCalls, UserFunction, annotate_errors
from jaxreg.formula.parse import Factor
from jaxreg.formula.transforms import TRANSFORMS, ColumnSummary

MAX_PROBE_ROWS = 1000


@dataclass(frozen=True)
class DroppedRows:
    """Row counts by drop reason. Each row counts toward the first reason that applies."""

    missing: int
    zero_weight: int
    not_finite: int
    not_finite_terms: tuple[str, ...]
    kept: int

    def __add__(self, other: "DroppedRows") -> "DroppedRows":
        total = DroppedRows(*map(add, astuple(self), astuple(other)))
        return replace(total, not_finite_terms=tuple(dict.fromkeys(total.not_finite_terms)))

    def require_rows(self, empty_columns: Iterable[Hashable] = ()) -> None:
        """Raise if no row is kept, naming the all-missing `empty_columns`."""
        if self.kept:
            return
        if not self.missing + self.zero_weight + self.not_finite:
            raise ValueError("The data has no rows.")
        raise ValueError(
            f"No rows are left to fit: {self.missing:,} have missing values, "
            f"{self.zero_weight:,} zero weight, and {self.not_finite:,} values that are not finite."
            + "".join(f" Column {name!r} has no values." for name in empty_columns)
            + "".join(f" {term} is not finite." for term in self.not_finite_terms)
        )


class RowSelection:
    """The mutable row mask of a sample, with the reasons for dropped rows."""

    def __init__(
        self,
        variables: Variables,
        weights: np.ndarray | None,
        expressions: Mapping[Factor, Node],
        bound: BoundCalls,
        limit_inputs: Collection[Factor] = (),
    ) -> None:
        """Rows are kept where `limit_inputs` are infinite; a column may then hold `log(0)`."""
        self._limit_inputs = limit_inputs
        self.variables, self.weights = variables, weights
        self.expressions, self.bound_calls = expressions, bound
        self.valid = ~variables.missing
        self._has_weight = self.valid.copy() if weights is None else self.valid & (weights != 0)
        self._not_finite_terms: list[str] = []
        self._checked_nodes: set[Node] = set()
        for name, infinite in variables.infinite.items():
            readers = {factor for factor, node in expressions.items() if Name(name) in walk(node)}
            if readers and readers.issubset(limit_inputs):
                infinite = variables.values[Name(name)] == np.inf
            self._drop_rows(name, infinite)
        self._drop_nonfinite_rows()

    @property
    def keep(self) -> Mask:
        return self.valid & self._has_weight

    def _drop_rows(self, term: str, not_finite: Mask) -> None:
        if (not_finite & self.keep).any():
            self._not_finite_terms.append(term)
        self.valid &= ~not_finite

    def count_dropped(self) -> DroppedRows:
        missing_count, nonzero_weight_count, kept_count = (
            int(np.count_nonzero(mask))
            for mask in (self.variables.missing, self._has_weight, self.keep)
        )
        return DroppedRows(
            missing=missing_count,
            zero_weight=self.variables.n - missing_count - nonzero_weight_count,
            not_finite=nonzero_weight_count - kept_count,
            not_finite_terms=tuple(dict.fromkeys(self._not_finite_terms)),
            kept=kept_count,
        )

    def _require_rows(self) -> None:
        values, labels = self.variables.values, self.variables.labels
        empty_numeric_columns = (key.name for key, array in values.items() if np.isnan(array).all())
        empty_key_columns = (
            name for name, key_labels in labels.items() if not key_labels.encoding.distinct_count
        )
        self.count_dropped().require_rows(itertools.chain(empty_numeric_columns, empty_key_columns))

    def get_transform_argument(self, call: Call, bound: BoundCalls) -> Float[np.ndarray, " kept"]:
        """Return the finite values of the first argument of `call` in the kept rows."""
        x = self.variables.compute(call.args[0], bound, self.keep)
        return x[np.isfinite(x)]

    def fit_transforms(self) -> None:
        """Fit the transforms to the kept rows, then drop rows where a result is not finite."""
        self._require_rows()
        if pending := find_unfitted_transforms(self.expressions, self.bound_calls):
            for call, factor in pending.items():
                summary = ColumnSummary.from_values(
                    self.get_transform_argument(call, self.bound_calls)
                )
                self.bound_calls[call] = fit_transform(factor, call, summary)
            self._drop_nonfinite_rows()
            self._require_rows()

    def _drop_nonfinite_rows(self) -> None:
        """Drop the rows in which a term, or the argument of a transform, is not finite."""
        for factor, root in self.expressions.items():
            for node in (
                *(
                    call.args[0]
                    for call in find_unfitted_transforms({factor: root}, self._user_functions)
                ),
                root,
            ):
                if node not in self._checked_nodes and not find_unfitted_transforms(
                    {factor: node}, self.bound_calls
                ):
                    self._checked_nodes.add(node)
                    self._check_expression(factor, node)

    @property
    def _user_functions(self) -> BoundCalls:
        """The bound user functions, which may shadow the name of a transform."""
        return {
            call: function
            for call, function in self.bound_calls.items()
            if isinstance(function, UserFunction)
        }

    def _check_expression(self, factor: Factor, node: Node) -> None:
        self.variables.check_rounding(node, self.bound_calls)
        if not isinstance(node, Call):
            return  # `Variables` already checked the raw columns
        for call in walk(node):
            if isinstance(call, Call) and isinstance(
                function := self.bound_calls.get(call), UserFunction
            ):
                rows = np.flatnonzero(self.keep)
                rows = rows[:: len(rows) // MAX_PROBE_ROWS + 1]
                args = (arg for arg in call.args if not isinstance(arg, Constant))
                columns = [self.variables.compute(arg, self.bound_calls, rows) for arg in args]
                if len(rows):
                    with annotate_errors(factor):
                        function.check_elementwise(columns)
        allows_infinite = factor in self._limit_inputs and node == factor.node
        self._drop_rows(
            factor.text,
            self.variables.find_nonfinite(node, self.bound_calls, allows_infinite=allows_infinite),
        )


def find_unfitted_transforms(
    expressions: Mapping[Factor, Node], bound: BoundCalls
) -> dict[Call, Factor]:
    """Map each transform call not in `bound` to a factor that contains it, innermost first."""
    return {
        call: factor
        for factor, node in expressions.items()
        for call in walk(node)
        if isinstance(call, Call) and call.function in TRANSFORMS and call not in bound
    }


def fit_transform(factor: Factor, call: Call, summary: ColumnSummary) -> Callable[..., Any]:
    with annotate_errors(factor):
        if not summary.row_count:
            raise ValueError("the variable has no finite values")
        options = {key: get_literal(value) for key, value in call.options}
        return TRANSFORMS[call.function](summary, *map(get_literal, call.args[1:]), **options)
