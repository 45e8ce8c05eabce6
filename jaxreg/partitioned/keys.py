"""Merging of per-partition group keys and of the tables that they index."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Int

from jaxreg.data.columns import Column, Labels
from jaxreg.data.frames import Frame
from jaxreg.data.groups import Groups
from jaxreg.kernels.least_squares.merging import sum_by_index
from jaxreg.runtime.pytrees import concatenate_trees


class KeyedTable(NamedTuple):
    keys: Groups | None  # None stands for the one group of a fit without `by=`
    values: Any  # a pytree of arrays, with an entry for each key


class KeyMerger:
    """Merges keys in the order that they would have in the unpartitioned data."""

    def __init__(self, schema_frame: Frame, columns: Sequence[Hashable]) -> None:
        self.declared_order_columns = {
            str(name) for name in columns if schema_frame[name].declared_order
        }
        self.warnings: dict[Hashable, str] = {}  # by column, from the merges so far

    def merge_labels(self, name: Hashable, series: Sequence[Any]) -> Labels:
        """Return the labels of the concatenation of `series`."""
        # The inferred dtype of an empty partition may be wrong.
        series = [piece for piece in series if len(piece)] or series[:1]
        if isinstance(series[0], pd.Series):
            native = pd.concat(series, ignore_index=True)
        else:
            native = pa.chunked_array(
                [chunk for piece in series for chunk in piece.chunks], series[0].type
            )
        labels = Labels.from_column(
            Column(name, native, declared_order=str(name) in self.declared_order_columns)
        )
        if labels.case_warning:
            self.warnings[name] = labels.case_warning
        return labels

    def union(self, keys: Sequence[Any]) -> tuple[Any, Int[np.ndarray, " keys"]]:
        """Return the distinct keys, and the index into them of each concatenated input key."""
        if keys[0] is None:
            return None, np.zeros(len(keys), np.intp)
        columns = [partition_keys.make_key_columns() for partition_keys in keys]
        return Groups.from_labels({
            name: self.merge_labels(name, [table[name] for table in columns]) for name in columns[0]
        })  # fmt: skip

    def merge_tables(self, tables: Sequence[KeyedTable], combine: Any = sum_by_index) -> KeyedTable:
        """Merge `tables`; `combine(values, indices, key_count)` reduces equal-key entries."""
        keys, indices = self.union([table.keys for table in tables])
        values = concatenate_trees([table.values for table in tables])
        return KeyedTable(keys, combine(values, indices, 1 if keys is None else len(keys)))


def take_table_rows(data: Any, rows: Int[np.ndarray, " selected"]) -> Any:
    return nw.from_native(data, eager_only=True)[rows].to_native()


def concatenate_tables(tables: Sequence[Any]) -> Any:
    tables = [table for table in tables if len(table)] or tables[:1]
    return (pd.concat if isinstance(tables[0], pd.DataFrame) else pa.concat_tables)(tables)
