"""Result tables in the data frame library of the input."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from jaxreg.data.sample import Sample

# A pandas, Polars or Arrow table. The input data selects the library at run time.
type Table = Any
# A scalar for one fit, and an array with `by=`.
type GroupValues = Any


class TextColumn(NamedTuple):
    """A dictionary-encoded string column: row i is `labels[codes[i]]`."""

    labels: Sequence[str]
    codes: np.ndarray

    @staticmethod
    def cycle(labels: Sequence[str], times: int, each: int = 1) -> "TextColumn":
        """Repeat each label `each` times and the sequence `times` times, as R's `rep` does."""
        return TextColumn(labels, np.tile(np.arange(len(labels)).repeat(each), times))


def drop_single_group_axis(sample: Sample, array: np.ndarray) -> Any:
    """Drop the leading group axis of `array` if the fit has no `by=`."""
    if sample.groups is not None:
        return array
    return array[0] if array.ndim > 1 else array[0].item()


def make_group_table(sample: Sample, columns: Mapping[str, Any], rows_per_group: int = 1) -> Table:
    """Return a table of the `by` columns and then `columns`, each an array or `TextColumn`."""
    keys = sample.groups.make_key_columns(rows_per_group) if sample.groups else {}
    return make_keyed_table(sample.backend, keys, columns)


def make_keyed_table(backend: str, keys: dict[Any, Any], columns: Mapping[str, Any]) -> Table:
    """Return a `backend` table of `keys` and then the flattened `columns`."""
    for name in keys.keys() & columns.keys():
        raise ValueError(
            f"The key column {name!r} clashes with the result column {name!r}; "
            "rename it in the data."
        )

    def to_native(column: np.ndarray | TextColumn) -> Any:
        if isinstance(column, np.ndarray):
            return column.flatten()
        text = pa.array(column.labels, pa.string()).take(column.codes)
        return text.to_pandas() if backend == "pandas" else text

    content = keys | {name: to_native(column) for name, column in columns.items()}
    if backend == "pandas":
        return pd.DataFrame(content, copy=False)
    if backend == "pyarrow":
        return pa.table(content)
    return nw.Implementation.POLARS.to_native_namespace().DataFrame(content)


def stack_tables(name: str, labels: Sequence[Any], tables: Sequence[Any]) -> Table:
    """Concatenate tables of one schema, prepending a column `name` with each table's label."""
    frames = [nw.from_native(table, eager_only=True) for table in tables]
    if name in frames[0].columns:
        raise ValueError(
            f"The key column {name!r} clashes with a result column; rename it in the data."
        )
    labeled = (
        frame.with_columns(nw.lit(label).alias(name)).select(name, *frame.columns)
        for frame, label in zip(frames, labels, strict=True)
    )
    return nw.maybe_reset_index(nw.concat(labeled)).to_native()
