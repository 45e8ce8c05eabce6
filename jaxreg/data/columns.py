"""One column of a frame, read as numbers or as the codes of its distinct values."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxreg.data import text_checks
from jaxreg.data.conversion import MAX_EXACT_INTEGER, convert_series, decode_dictionary, take
from jaxreg.formula.expression import quote_name
from jaxreg.kernels.grouping import Codes, factorize, recode
from jaxreg.runtime.buffers import copy_aligned


class Kind(Enum):
    NUMBER = auto()
    TEXT = auto()
    CATEGORY = auto()
    OTHER = auto()


class Column:
    """One column, held in NumPy if plain numeric and in Arrow otherwise."""

    def __init__(self, name: Hashable, native: Any, *, declared_order: bool) -> None:
        self.name, self.native, self.declared_order = name, native, declared_order

    @cached_property
    def values(self) -> Any:
        return convert_series(self.name, self.native)

    @property
    def kind(self) -> Kind:
        if isinstance(self.values, np.ndarray):
            return Kind.NUMBER
        types, dtype = pa.types, self.values.type
        if types.is_dictionary(dtype):
            return Kind.CATEGORY
        if text_checks.is_text(dtype):
            return Kind.TEXT
        numeric_predicates = (
            types.is_integer,
            types.is_floating,
            types.is_decimal,
            types.is_boolean,
            types.is_null,
        )
        return (
            Kind.NUMBER if any(predicate(dtype) for predicate in numeric_predicates) else Kind.OTHER
        )

    def to_numbers(self) -> np.ndarray:
        """Return a read-only copy, with NaN for missing values. Floats keep their dtype."""
        if self.kind is not Kind.NUMBER:
            raise TypeError(f"Column {self.name!r} {self._describe_conversion()}.")
        values = self.values
        if isinstance(values, np.ndarray):
            is_chunked = isinstance(self.native, pa.ChunkedArray) and self.native.num_chunks > 1
            is_already_copied = is_chunked and max(map(len, self.native.chunks)) < len(self.native)
            values = values.astype(np.float64) if values.dtype == object else values
            array = values if is_already_copied else copy_aligned(values)
        else:
            if pa.types.is_decimal(values.type):  # Arrow's direct cast is not correctly rounded
                values = values.cast(pa.large_string())
            is_mask = pa.types.is_boolean(values.type) and not values.null_count
            if not is_mask and not pa.types.is_floating(values.type):
                values = values.cast(pa.float64(), safe=False)
            array = copy_aligned(values.to_numpy())
        array.flags.writeable = False
        return array

    def find_rounded_rows(self, numbers: np.ndarray) -> np.ndarray:
        """Return the indices of integers that float64 rounds. `numbers` is `to_numbers()`."""
        values, no_rows = self.values, np.zeros(0, np.intp)
        is_numpy = isinstance(values, np.ndarray)
        if (values.dtype.kind in "bf" if is_numpy else pa.types.is_floating(values.type)) or not (
            np.fmax.reduce(numbers, initial=0) >= MAX_EXACT_INTEGER
            or np.fmin.reduce(numbers, initial=0).item() <= -MAX_EXACT_INTEGER
        ):
            return no_rows
        floats = numbers.astype(np.float64)
        rows = np.flatnonzero(np.isfinite(floats) & (abs(floats) >= MAX_EXACT_INTEGER))
        exact = values[rows] if is_numpy else values.take(rows).to_numpy()
        return rows[floats[rows].astype(exact.dtype) != exact]

    def check_regressor(self) -> None:
        """Raise for dates or numeric text, which would silently become one dummy per value."""
        remedy = f", or write C({quote_name(self.name)}) if each value is a category."
        if self.kind is Kind.OTHER:
            raise TypeError(f"Column {self.name!r} {self._describe_conversion()}{remedy}")
        if self.kind is Kind.TEXT and text_checks.is_mostly_numeric_or_temporal(self.values):
            raise ValueError(
                f"Column {self.name!r} holds numbers or dates stored as text: "
                f"{text_checks.quote_invalid_cell(self.values)}. Convert it to numbers, with NaN "
                f"for what is missing{remedy}"
            )

    def _describe_conversion(self) -> str:
        dtype = self.values.type
        if pa.types.is_temporal(dtype):
            return (
                "holds dates or times. Convert it to a number in a suitable unit, such as days "
                "since the start"
            )
        if self.kind is Kind.TEXT:
            cell = text_checks.quote_invalid_cell(self.values)
            return f"holds text where numbers are needed: {cell}. Convert it to numbers first"
        content = "categories" if self.kind is Kind.CATEGORY else f"values of type {dtype}"
        return f"holds {content} where numbers are needed. Convert it to numbers first"

    def to_codes(self) -> Codes:
        """Factorize the values in their declared order, or else in sorted order."""
        values = self.values
        if isinstance(values, np.ndarray):
            if values.dtype == object:  # Python compares integers of any size exactly
                ranks, _ = pd.factorize(values, sort=True)
                return factorize(ranks, ranks >= 0)
            if values.dtype.kind != "f":
                return factorize(values.view(np.uint8) if values.dtype == bool else values)
            values = pa.chunked_array([values])
        try:
            return _encode(values, self.declared_order)
        except pa.ArrowNotImplementedError:
            raise TypeError(
                f"Column {self.name!r}, of type {values.type}, cannot be a key."
            ) from None


@dataclass(frozen=True)
class Labels:
    """A factorized column: row codes, and the distinct values as a native series."""

    encoding: Codes
    native: Any
    case_warning: str | None = None

    @staticmethod
    def from_column(column: Column) -> "Labels":
        """Factorize `column`. Blank text is missing; whitespace or Unicode variants raise."""
        encoding = column.to_codes()
        labels = Labels(encoding, take(column.native, encoding.representative_rows))
        if column.kind not in (Kind.TEXT, Kind.CATEGORY) or (text := labels.get_text()) is None:
            return labels
        if (is_blank := text_checks.find_blank_labels(text)).any():
            labels, text = labels._select(np.flatnonzero(~is_blank)), text.filter(~is_blank)
        text_checks.check_distinct(column.name, text)
        warning = text_checks.describe_case_variants(column.name, text)
        return Labels(labels.encoding, labels.native, warning)

    def get_text(self) -> pa.Array | None:
        """Return the distinct values if they are text, else None."""
        values = convert_series(None, self.native)
        if isinstance(values, np.ndarray):
            return None
        values = decode_dictionary(values).combine_chunks()
        return values.cast(pa.large_string()) if text_checks.is_text(values.type) else None

    def _select(self, indices: np.ndarray) -> "Labels":
        """Keep and renumber the distinct values at `indices`. The others become missing."""
        new_codes = np.full(self.encoding.distinct_count, -1)
        new_codes[indices] = np.arange(len(indices))
        encoding = Codes(
            recode(self.encoding, new_codes), self.encoding.representative_rows[indices]
        )
        return Labels(encoding, take(self.native, indices), self.case_warning)

    def sort_by_time(self, name: Hashable) -> "Labels":
        """Renumber the codes in value order, unless the values are ordered categories."""
        values = convert_series(name, self.native)
        if isinstance(values, np.ndarray):
            return self
        is_category = pa.types.is_dictionary(values.type)
        if is_category and values.type.ordered:
            return self
        values = decode_dictionary(values)
        types = pa.types
        if (
            text_checks.is_text(values.type)
            or types.is_binary(values.type)
            or types.is_large_binary(values.type)
        ):
            text_checks.check_time_text(name, values.combine_chunks().cast(pa.large_string()))
        return (
            self._select(_encode(values, declared_order=False).representative_rows)
            if is_category
            else self
        )


def _encode(values: pa.ChunkedArray, declared_order: bool) -> Codes:
    if not len(values):
        return factorize(np.zeros(0, np.int32))
    if isinstance(values.type, pa.BaseExtensionType):
        values = values.cast(values.type.storage_type)
    if pa.types.is_floating(values.type):
        values = pc.add(values.cast(pa.float64()), 0.0)  # so that -0.0 equals 0.0
        values = pc.if_else(pc.is_nan(values), None, values)
    if pa.types.is_dictionary(values.type):
        declared_order |= values.type.ordered
    else:
        values, declared_order = values.dictionary_encode(), False
    encoded = values.combine_chunks()
    indices = encoded.indices.fill_null(0).to_numpy()
    valid = encoded.is_valid().to_numpy(zero_copy_only=False)
    if declared_order or not valid.any():
        return factorize(indices, valid)
    ranks = pc.rank(encoded.dictionary, tiebreaker="dense").to_numpy().astype(np.intp) - 1
    return factorize(ranks.take(indices), valid)
