"""Partitions of a Dask DataFrame. Dask schedules the tasks, and reruns those of a lost worker."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

import dask
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from fsspec.core import get_fs_token_paths

from jaxreg.data.frames import Frame
from jaxreg.partitioned.base import PartitionedData
from jaxreg.partitioned.files import Files
from jaxreg.runtime.threads import map_in_threads, run_in_worker

_MERGE_FAN_IN = 8


@dataclass(frozen=True)
class DaskPartitions:
    frame: Any
    files: Sequence[Files] = ()

    @staticmethod
    def from_frame(frame: Any) -> "DaskPartitions":
        """Cast hive partition columns from categorical to the dtype that PyArrow gives them."""
        categorical = {n: t for n, t in frame.dtypes.items() if isinstance(t, pd.CategoricalDtype)}
        for step, files in _find_parquet_reads(frame) if categorical else ():
            stored_names = files.schema.names
            for name, dtype in step._meta.dtypes.items():
                if name not in stored_names and categorical.get(name) == dtype:
                    is_integer = pd.api.types.is_integer_dtype(dtype.categories)
                    frame = frame.astype({name: "Int32" if is_integer else "str"})
        return DaskPartitions(frame)

    def get_schema_frame(self, names: Sequence[Hashable] = ()) -> Frame:
        columns = {name: pd.Series(dtype=dtype) for name, dtype in self.frame.dtypes.items()}
        for name in names:
            if columns[name].dtype == object:  # strings or numbers; sample a value to tell
                first_value = self.frame[name].dropna().head(1, npartitions=-1)
                columns[name] = first_value.reset_index(drop=True)
        return Frame(pd.DataFrame(columns).rename_axis(self.frame.index.name))

    def select_columns(self, columns: Sequence[Hashable]) -> PartitionedData:
        frame = self.frame[list(columns)]
        reads = _find_parquet_reads(frame)
        sources = [Files(files, step.columns, promotes_types=True) for step, files in reads]
        for files in sources:
            list(map_in_threads(partial(files.check, read_rows=False), files.paths))
        return DaskPartitions(frame, sources)

    def shuffle_by(self, by: Sequence[Hashable]) -> PartitionedData:
        """Repartition so that all rows with equal `by` keys are in one partition."""
        # The distributed shuffle cannot serialize interval or period categories; send their codes.
        frame, dtypes = self.frame, {}
        for name, dtype in frame.dtypes.items():
            if isinstance(dtype, pd.CategoricalDtype) and _has_extension_labels(dtype):
                frame = frame.copy()
                column = frame[name].cat.as_known()
                frame[name], dtypes[name] = column.cat.codes, column.dtype
        frame = frame.shuffle(on=list(by), ignore_index=True)
        if dtypes:
            frame = frame.map_partitions(_restore_categories, dtypes)
        return DaskPartitions(frame, self.files)

    def map_reduce[T](
        self, map_partition: Callable[[Frame], T], merge: Callable[[Sequence[T]], T]
    ) -> T:
        # As a separate graph node, the closure is serialized to each worker only once.
        boxed_function = dask.delayed([map_partition], traverse=False)
        results = [
            dask.delayed(_run_map_task)(boxed_function, partition)
            for partition in self.frame.to_delayed()
        ]
        while len(results) > _MERGE_FAN_IN:
            offsets = range(0, len(results), _MERGE_FAN_IN)
            results = [
                dask.delayed(_run_merge_task)(merge, results[i : i + _MERGE_FAN_IN])
                for i in offsets
            ]
        try:
            return _run_merge_task(merge, dask.compute(*results))
        except (pa.ArrowException, OSError):
            for files in self.files:
                files.raise_for_corrupt_file()
            raise


def _has_extension_labels(dtype: pd.CategoricalDtype) -> bool:
    return isinstance(dtype.categories, pd.IntervalIndex | pd.PeriodIndex)


def _restore_categories(partition: pd.DataFrame, dtypes: dict[Hashable, Any]) -> pd.DataFrame:
    partition = partition.copy(deep=False)
    for name, dtype in dtypes.items():
        partition[name] = pd.Categorical.from_codes(partition[name], dtype=dtype)
    return partition


def _find_parquet_reads(frame: Any) -> Iterator[tuple[Any, ds.Dataset]]:
    """Yield each `read_parquet` step and its files. Dask may null-fill a missing column."""
    for step in frame.simplify().expr.walk():
        if type(step).__name__.startswith("ReadParquet"):
            filesystem, paths = step.filesystem, step.path
            if isinstance(filesystem, str):
                filesystem, _, paths = get_fs_token_paths(
                    paths, storage_options=step.storage_options
                )
            paths = [paths] if isinstance(paths, str | PathLike) else paths
            paths = [
                file_path
                for path in paths
                for file_path in ds.dataset(path, pa.schema([]), filesystem=filesystem).files
            ]
            if step.filters:
                paths = _prune_partitions(paths, step.filters, filesystem)
            # Dask skips files without a Parquet extension.
            if paths := [path for path in paths if path.endswith((".parquet", ".parq", ".pq"))]:
                yield step, ds.dataset(paths, filesystem=filesystem)


def _prune_partitions(paths: list[str], filters: Any, filesystem: Any) -> list[str]:
    """Drop the files whose hive directories fail `filters`, since Dask never opens them."""
    alternatives = [filters] if isinstance(filters[0][0], str) else filters
    alternatives = [
        [
            condition
            for condition in conditions
            if any(f"/{condition[0]}=" in path for path in paths)
        ]
        for conditions in alternatives
    ]
    if not all(alternatives):
        return paths
    schema = pa.schema({
        name: pa.array(list(value) if "in" in operator else [value]).type
        for conditions in alternatives
        for name, operator, value in conditions
    })  # fmt: skip
    files = ds.dataset(
        paths, schema, filesystem=filesystem, partitioning=ds.HivePartitioning(schema)
    )
    return [
        fragment.path for fragment in files.get_fragments(pq.filters_to_expression(alternatives))
    ]


def _run_map_task[T](boxed_function: list[Callable[[Frame], T]], partition: pd.DataFrame) -> T:
    return run_in_worker(partial(boxed_function[0], Frame(partition)))


def _run_merge_task[T](merge: Callable[[Sequence[T]], T], results: Sequence[T]) -> T:
    return run_in_worker(partial(merge, results))
