"""Look up the columns of any supported frame by name. Rows are matched by position."""

import copy
import difflib
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float

from jaxreg.data.columns import Column
from jaxreg.data.conversion import as_series


class Frame:
    """A pandas, Polars or Arrow table, or a dict of columns."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, pa.RecordBatch):
            data = pa.Table.from_batches([data])
        self.data, self.backend = data, "pandas"
        self.hint = ""  # appended to the missing-column error
        self._columns: dict[Hashable, Column] = {}
        if isinstance(data, Mapping):
            self.names = list(data)
        elif isinstance(data, pd.DataFrame):
            self.names = data.columns.tolist()
        elif isinstance(data, pa.Table):
            self.names, self.backend = data.column_names, "pyarrow"
        elif nw.dependencies.is_polars_dataframe(data):
            self.names, self.backend = data.columns, "polars"
        else:
            if hasattr(data, "scanner") or hasattr(data, "compute"):
                raise TypeError(
                    "This needs rows in memory. Only ols takes a PyArrow dataset, and only ols, "
                    "iv, glm, nls and quantreg a Dask DataFrame; load "
                    "them with .to_table() or .compute()."
                )
            hint = "; call .collect() on it first" if hasattr(data, "collect") else ""
            raise TypeError(
                "data must be a pandas, Polars or Arrow table or a dict of columns, "
                f"not {type(data).__name__}{hint}."
            )

    def __len__(self) -> int:
        return self.count_rows(self._columns)

    def with_column(self, name: str, values: np.ndarray) -> "Frame":
        frame = copy.copy(self)
        frame._columns = self._columns | {
            name: Column(name, pd.Series(values), declared_order=False)
        }
        return frame

    def __getitem__(self, name: Hashable) -> Column:
        if name not in self._columns:
            self._columns[name] = self._read_column(name)
        return self._columns[name]

    @cached_property
    def _name_counts(self) -> Counter[Hashable]:
        return Counter(self.names)

    def read_matrix(self, names: list[Any]) -> Float[np.ndarray, "columns n"]:
        """Return a float64 copy of numeric columns, with NaN for missing values.

        Thousands of plain floating-point columns are read in one call.
        """
        data = self.data
        if all(self._name_counts[name] == 1 for name in names):
            if isinstance(data, pd.DataFrame):
                positions = dict(zip(self.names, range(len(self.names)), strict=True))
                table = data.take([positions[name] for name in names], axis=1)
                if all(isinstance(t, np.dtype) and t.kind in "fiu" for t in table.dtypes.unique()):
                    # `take` has made a copy, unless it took every column.
                    values = table.to_numpy(np.float64, copy=len(names) == len(self.names))
                    return np.ascontiguousarray(values.T)
            elif isinstance(data, pa.Table):
                table = data.select(names)
                if len(table) and all(map(pa.types.is_float64, table.schema.types)):
                    (batch,) = table.combine_chunks().to_batches()
                    return batch.to_tensor(null_to_nan=True, row_major=False).to_numpy().T
            elif self.backend == "polars":
                table = data[names]
                if all(dtype.is_float() or dtype.is_integer() for dtype in set(table.dtypes)):
                    return table.to_numpy(writable=True).T.astype(np.float64, copy=False)
        columns = {name: self[name] for name in names}
        self.count_rows(self._columns)
        return np.array([column.to_numbers() for column in columns.values()], np.float64)

    def _read_column(self, name: Hashable) -> Column:
        if (
            name not in self._name_counts
        ):  # a formula refers to an integer name, such as 2020, as text
            name = next((candidate for candidate in self.names if str(candidate) == name), name)
        if name not in self._name_counts:
            raise ValueError(f"The data has no column {name!r}. {self._suggest_column(name)}")
        if self._name_counts[name] > 1:
            raise ValueError(
                f"The data has several columns named {name!r}; rename or drop the duplicates."
            )
        native = self.data[name]
        if isinstance(self.data, Mapping):
            native = as_series(name, native)
        return Column(name, native, declared_order=self._declares_order(name, native))

    def _suggest_column(self, name: Hashable) -> str:
        if isinstance(self.data, pd.DataFrame) and name in self.data.index.names:
            return "It is in the index; call .reset_index() first."
        close_matches = difflib.get_close_matches(str(name), map(str, self.names), 1)
        return (
            f"Did you mean {close_matches[0]!r}?" if close_matches else f"It has {self.names[:20]}."
        ) + self.hint

    def count_rows(self, columns: Mapping[Hashable, Column]) -> int:
        """Return the row count. Raise if `columns` differ in length or pandas index."""
        if not isinstance(self.data, Mapping):
            return len(self.data)
        lengths = {name: len(column.native) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns differ in length: {lengths}.")
        series = [(name, self.data.get(name)) for name in lengths]
        indexes = [(name, values.index) for name, values in series if isinstance(values, pd.Series)]
        for name, index in indexes[1:]:
            if not index.equals(indexes[0][1]):
                raise ValueError(
                    f"The Series {indexes[0][0]!r} and {name!r} have different indexes, so their "
                    "rows could be matched by position or by index. Pass pd.DataFrame(data) to "
                    "match by index, or .to_numpy() of each to match by position."
                )
        return next(iter(lengths.values())) if lengths else len(next(iter(self.data.values()), ()))

    def _declares_order(self, name: Hashable, native: Any) -> bool:
        """Whether the column is, or was, a pandas Categorical, which defines its level order."""
        if not isinstance(self.data, pa.Table):
            return isinstance(native.dtype, pd.CategoricalDtype)
        if not pa.types.is_dictionary(native.type):
            return False
        column_metadata = (self.data.schema.pandas_metadata or {}).get("columns", ())
        return any(
            entry["name"] == name and entry["pandas_type"] == "categorical"
            for entry in column_metadata
        )
