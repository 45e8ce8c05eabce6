"""Read what a formula's factors need from a frame, and find the rows that can be used."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Bool

from jaxreg.data import text_checks
from jaxreg.data.columns import Column, Kind, Labels
from jaxreg.data.conversion import as_numpy
from jaxreg.data.frames import Frame
from jaxreg.formula.categories import Coding
from jaxreg.formula.expression import (
    REMAINDER_FUNCTIONS,
    Call,
    Matches,
    Name,
    Node,
    evaluate,
    format_expression,
    is_condition,
    walk,
)
from jaxreg.formula.functions import BoundCalls, annotate_errors
from jaxreg.formula.parse import Factor
from jaxreg.kernels.grouping import Codes
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.runtime.threads import map_in_threads

Mask = Bool[np.ndarray, " n"]

_SLICE_ROWS = 1 << 16
_MAX_RELATIVE_ROUNDING = 1e-7  # error from integers above 2**53, over the term's range


def take_rows(values: Mapping[Any, np.ndarray], rows: RowIndex | Mask) -> dict[Any, np.ndarray]:
    if isinstance(rows, slice) or rows.dtype == bool:
        return {key: array[rows] for key, array in values.items()}
    return {key: array.take(rows, mode="clip") for key, array in values.items()}


def make_row_slices(n: int, column_count: int = 1) -> list[slice]:
    """Split `n` rows into slices for which `column_count` columns fit in the CPU cache."""
    slice_size = max(256, _SLICE_ROWS * 8 // max(column_count, 8))
    return [slice(start, min(start + slice_size, n)) for start in range(0, n, slice_size)]


def get_coding(factor: Factor, frame: Frame) -> Coding | None:
    """Return the coding of `factor` if it is categorical, else None."""
    if isinstance(factor.node, Name):
        column = frame[factor.node.name]
        column.check_regressor()
        return None if column.kind is Kind.NUMBER else Coding.from_node(factor.node)
    if isinstance(factor.node, Call) and factor.node.function in ("C", "i"):
        with annotate_errors(factor):
            return Coding.from_node(factor.node)
    return None


class Variables:
    """Copies of the columns that `expressions` read, and codes for the `keys` columns."""

    def __init__(self, frame: Frame, expressions: Iterable[Node], keys: Iterable[Hashable]) -> None:
        leaves = [
            leaf for node in expressions for leaf in walk(node) if isinstance(leaf, Name | Matches)
        ]
        leaves = list(dict.fromkeys(leaves))
        numeric_names = [leaf.name for leaf in leaves if isinstance(leaf, Name)]
        comparisons = [leaf for leaf in leaves if isinstance(leaf, Matches)]
        keys = list(dict.fromkeys([*keys, *(leaf.name for leaf in comparisons)]))
        columns = {name: frame[name] for name in (*keys, *numeric_names)}
        self.n, self.backend = frame.count_rows(columns), frame.backend
        self._computed_labels: dict[Node, Labels] = {}

        jobs = [(Labels.from_column, name) for name in keys] + [
            (_read_numbers, name) for name in numeric_names
        ]
        is_cheap = self.n < _SLICE_ROWS // 2
        results: list[Any] = list(
            map_in_threads(lambda job: job[0](columns[job[1]]), jobs, is_cheap=is_cheap)
        )
        self.labels: dict[Hashable, Labels] = dict(zip(keys, results, strict=False))
        self.values: dict[Any, np.ndarray] = {}
        self.missing = np.zeros(self.n, bool)
        self.infinite: dict[str, Mask] = {}
        self._rounded_rows: dict[Node, np.ndarray] = {}
        for name, (array, is_finite, rounded_rows) in zip(
            numeric_names, results[len(keys) :], strict=True
        ):
            self.values[Name(name)] = array
            if len(rounded_rows):
                self._rounded_rows[Name(name)] = rounded_rows
            if not is_finite:
                self.missing |= np.isnan(array)
                self.infinite[name] = np.isinf(array)
        for labels in self.labels.values():
            self.missing |= labels.encoding.codes < 0
        for leaf in comparisons:
            labels = self.labels[leaf.name]
            if labels.encoding.distinct_count and columns[leaf.name].kind not in (
                Kind.TEXT,
                Kind.CATEGORY,
            ):
                raise TypeError(
                    f"Column {leaf.name!r} holds no text to compare with {leaf.label!r}."
                )
            _check_label(leaf, labels)
            self.values[leaf] = np.append(as_numpy(labels.native) == leaf.label, False)[
                labels.encoding.codes
            ]

    def compute(
        self, node: Node, bound: BoundCalls, rows: RowIndex | Mask = slice(None)
    ) -> np.ndarray:
        inputs = {leaf: self.values[leaf] for leaf in walk(node) if leaf in self.values}
        return evaluate(node, take_rows(inputs, rows), bound)

    def check_rounding(self, node: Node, bound: BoundCalls) -> None:
        """Raise if rounding integers above 2**53 to float64 could change the values of `node`."""
        for leaf in self._rounded_rows.keys() & walk(node):
            values = {key: self.values[key] for key in walk(node) if key in self.values}
            column, rows = values[leaf].astype(np.float64), self._rounded_rows[leaf]
            result = np.atleast_2d(evaluate(node, values, bound))
            finite = result[np.isfinite(result)]
            tolerance = _MAX_RELATIVE_ROUNDING * np.ptp(finite) if len(finite) else 0
            neighbors = (
                evaluate(
                    node,
                    take_rows(values, rows) | {leaf: np.nextafter(column[rows], direction)},
                    bound,
                )
                for direction in (-np.inf, np.inf)
            )
            # A remainder discards the leading digits, so neighboring floats can all agree on it.
            calls = (call for call in walk(node) if isinstance(call, Call) and leaf in walk(call))
            is_constant = np.nanmin(values[leaf]) == np.nanmax(values[leaf]) and node == leaf
            if any(call.function in REMAINDER_FUNCTIONS for call in calls) or (
                not is_constant
                and any(
                    (abs(neighbor - result[:, rows]) > tolerance).any() for neighbor in neighbors
                )
            ):
                example = float(column[rows[0]])
                raise ValueError(
                    f"Column {format_expression(leaf)!r} holds integers near "
                    f"{example:.3g}, which float64 rounds by up to "
                    f"{math.ulp(example) / 2:g}, and {format_expression(node)} "
                    "depends on those digits. Compute it as a column first, or "
                    "subtract an offset from the integers."
                )

    def find_nonfinite(
        self, node: Node, bound: BoundCalls, *, allows_infinite: bool = False
    ) -> Mask:
        def find_nonfinite_in_slice(rows: slice) -> Mask:
            values = np.atleast_2d(self.compute(node, bound, rows))
            finite = (~np.isnan(values) if allows_infinite else np.isfinite(values)).all(0)
            return np.broadcast_to(~finite, rows.stop - rows.start)

        return np.concatenate(
            [np.zeros(0, bool), *map_in_threads(find_nonfinite_in_slice, make_row_slices(self.n))]
        )

    def get_labels(self, coding: Coding, bound: BoundCalls) -> tuple[Codes, np.ndarray]:
        """Return each row's code for a categorical factor, and the label of each code."""
        node = coding.variable
        if isinstance(node, Name):
            return self.labels[node.name].encoding, as_numpy(self.labels[node.name].native)
        if node not in self._computed_labels:
            values = np.broadcast_to(self.compute(node, bound), self.n)
            self._computed_labels[node] = Labels.from_column(Frame({"": values})[""])
        labels = self._computed_labels[node]
        return labels.encoding, as_numpy(labels.native).astype(
            bool if is_condition(node) else float
        )


def _read_numbers(column: Column) -> tuple[np.ndarray, bool, np.ndarray]:
    """Return the values, whether all are finite, and the rows that float64 would round."""
    array = column.to_numbers()
    is_finite = array.dtype.kind != "f" or bool(np.isfinite(array).all())
    return array, is_finite, column.find_rounded_rows(array)


def _check_label(comparison: Matches, labels: Labels) -> None:
    """Raise if the label is blank, or matches a value only after normalization."""
    label = pa.array([comparison.label], pa.large_string())
    if text_checks.find_blank_labels(label)[0]:
        raise ValueError(
            f"Blank text is a missing value, so {format_expression(comparison)} is never true. "
            f"Replace the blanks in column {comparison.name!r} with a label."
        )
    if (text := labels.get_text()) is not None:
        text_checks.check_distinct(comparison.name, pa.concat_arrays([text, label]).unique())


def split_factors(
    factors: Iterable[Factor], codings: Mapping[Factor, Coding]
) -> tuple[dict[Factor, Node], list[str]]:
    """Split `factors` into numeric expressions and the names of categorical columns."""
    nodes = {
        factor: codings[factor].variable if factor in codings else factor.node for factor in factors
    }
    keys = {f: node.name for f, node in nodes.items() if f in codings and isinstance(node, Name)}
    return {f: node for f, node in nodes.items() if f not in keys}, list(keys.values())
