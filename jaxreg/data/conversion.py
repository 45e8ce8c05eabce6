"""Convert a series of any frame library to NumPy or Arrow, without changing a value."""

import datetime
from collections.abc import Hashable
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MAX_EXACT_INTEGER = 2**53  # in float64

# Arrow's `take` and most of its string kernels lack the view types.
_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def convert_series(name: Hashable, native: Any) -> np.ndarray | pa.ChunkedArray:
    """Convert to NumPy if numeric without nulls or unrepresentable in Arrow, else to Arrow."""
    if isinstance(native, pd.Series):
        if isinstance(native.dtype, np.dtype) and native.dtype.kind in "biuf":
            return native.to_numpy().astype(native.dtype.newbyteorder("="), copy=False)
        if isinstance(values := _convert_pandas(name, native), np.ndarray):
            return values
    else:
        values = native if isinstance(native, pa.ChunkedArray) else _convert_polars(name, native)
    values = normalize_arrow(values)
    is_plain = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    return values.to_numpy() if is_plain and not values.null_count else values


def normalize_arrow(values: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert `values` to a layout that Arrow can index and concatenate."""
    values = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
    if pa.types.is_run_end_encoded(values.type):
        values = pc.run_end_decode(values)
    if values.type in _VIEW_REPLACEMENTS:
        return values.cast(_VIEW_REPLACEMENTS[values.type])
    if not pa.types.is_dictionary(values.type):
        return values
    label_type = _VIEW_REPLACEMENTS.get(values.type.value_type, values.type.value_type)
    dtype = pa.dictionary(pa.int32(), label_type, values.type.ordered)

    def normalize_chunk(chunk: Any) -> Any:
        """Widen the codes and drop null labels, as dictionary unification requires."""
        codes, labels = chunk.indices.cast(pa.int32()), chunk.dictionary.cast(label_type)
        if labels.null_count:
            codes, labels = pc.index_in(labels, labels.drop_null()).take(codes), labels.drop_null()
        return pa.DictionaryArray.from_arrays(codes, labels, ordered=dtype.ordered, safe=False)

    return pa.chunked_array(map(normalize_chunk, values.chunks), dtype)


def decode_dictionary(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_dictionary(values.type):
        return values
    return pa.chunked_array([c.dictionary_decode() for c in values.chunks], values.type.value_type)


def take(series: Any, rows: np.ndarray) -> Any:
    """Return `series[rows]` by position, as a series of the same library."""
    if isinstance(series, pa.ChunkedArray):
        return normalize_arrow(series).take(rows)
    if not isinstance(series, pd.Series):
        return nw.from_native(series, series_only=True)[rows].to_native()
    if isinstance(series.dtype, pd.ArrowDtype):
        return pd.Series(
            pd.arrays.ArrowExtensionArray(normalize_arrow(pa.array(series)).take(rows))
        )
    if isinstance(series.dtype, np.dtype) and not series.dtype.isnative:
        return pd.Series(convert_series(None, series)[rows])
    return series.take(rows).reset_index(drop=True)


def as_numpy(series: Any) -> np.ndarray:
    """Convert keys to an array whose values compare equal across frame libraries."""
    values = convert_series(None, series)
    if isinstance(values, np.ndarray):
        return values.astype(np.float32) if values.dtype == np.float16 else values
    if pa.types.is_dictionary(values.type) and isinstance(series, pd.Series):
        return np.asarray(series)
    values = decode_dictionary(values)
    if getattr(values.type, "tz", None) or isinstance(values.type, pa.BaseExtensionType):
        return np.fromiter(values.to_pandas(), object)  # tz-aware times, periods, intervals
    return values.to_numpy()


def as_series(name: Hashable, values: Any) -> pd.Series:
    """Convert one value of a dict of columns to a pandas Series, without rounding integers."""
    if nw.dependencies.is_polars_series(values):
        values = _convert_polars(name, values)
    elif isinstance(values, np.ma.MaskedArray) and values.ndim == 1 and values.dtype.kind in "iu":
        values = pa.array(values)  # pandas would convert the integers to floats
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return pd.Series(pd.arrays.ArrowExtensionArray(normalize_arrow(values)))
    if np.ndim(values) != 1:
        raise ValueError(
            f"Column {name!r} must be one-dimensional, not of shape {np.shape(values)}."
        )
    if not isinstance(values, list | tuple):
        is_array = isinstance(values, np.ndarray) or hasattr(values, "isna")
        return pd.Series(values if is_array else np.asarray(values), copy=False)
    series = pd.Series(values)
    # pandas casts integers to float64 if the list also contains None or a float.
    is_rounded = series.dtype == np.float64 and series.abs().max() >= MAX_EXACT_INTEGER
    if is_rounded or any(value is None for value in values):
        return pd.Series(values, dtype=object)
    return series


def _convert_polars(name: Hashable, series: Any) -> Any:
    try:
        return series.to_arrow()
    except pa.ArrowException:
        raise TypeError(f"Column {name!r} has the type {series.dtype}; cast it first.") from None


def _convert_pandas(name: Hashable, series: pd.Series) -> Any:
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    try:
        values = pa.array(series)
    except (pa.ArrowException, OverflowError, TypeError):
        if isinstance(series.dtype, pd.CategoricalDtype):
            return pa.array(series.cat.rename_categories(range(len(series.cat.categories))))
        if series.dtype != object:
            raise _make_mixed_types_error(name, series) from None
        return _convert_objects(name, series)
    # Arrow infers these from the first cell, and truncates or reinterprets the others to match.
    is_inferred = pa.types.is_temporal(values.type) or pa.types.is_binary(values.type)
    if series.dtype == object and is_inferred:
        types = set(map(type, series.dropna()))
        if types not in ({datetime.date}, {datetime.time}, {bytes}):
            return _convert_objects(name, series)
    return values


def _convert_objects(name: Hashable, series: pd.Series) -> Any:
    """Convert an object column of numbers, durations or dates; raise on mixed types."""
    cells = series.dropna().tolist()
    if all(pd.api.types.is_number(cell) and not np.iscomplexobj(cell) for cell in cells):
        return series.to_numpy(object, na_value=np.nan)
    if all(isinstance(cell, datetime.timedelta | np.timedelta64) for cell in cells):
        return pa.array(pd.to_timedelta(series))
    if all(isinstance(cell, datetime.date | np.datetime64) for cell in cells):
        is_zoned = {getattr(cell, "tzinfo", None) is not None for cell in cells}
        if len(is_zoned) > 1:
            raise TypeError(
                f"Column {name!r} mixes times with and without a time zone; give all of them one."
            )
        return pa.array(pd.to_datetime(series, utc=is_zoned.pop()))
    raise _make_mixed_types_error(name, series)


def _make_mixed_types_error(name: Hashable, series: pd.Series) -> TypeError:
    examples = {type(cell): cell for cell in reversed(series.dropna().tolist())}
    return TypeError(
        f"Column {name!r} holds values that are not all real numbers or all text, such as "
        f"{' and '.join(map(repr, examples.values()))}. Convert it to one type; "
        "pd.to_numeric(column, errors='coerce') converts non-numeric text to NaN."
    )
