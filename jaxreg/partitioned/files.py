"""Per-file checks for corruption and schema mismatches; Arrow and Dask seldom name the file."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds


@dataclass(frozen=True)
class Files:
    dataset: ds.Dataset
    columns: Sequence[Hashable]
    promotes_types: bool = False  # whether the reader promotes the schema's types to a file's

    @property
    def paths(self) -> list[str]:
        return self.dataset.files if isinstance(self.dataset, ds.FileSystemDataset) else []

    @property
    def scan_options(self) -> ds.FragmentScanOptions | None:
        """Parquet options that verify page checksums and limit buffering; otherwise None."""
        if not isinstance(getattr(self.dataset, "format", None), ds.ParquetFileFormat):
            return None
        return ds.ParquetFragmentScanOptions(
            pre_buffer=False,
            use_buffered_stream=True,
            buffer_size=1 << 20,
            page_checksum_verification=True,
        )

    def check_schema(self, fragment: Any) -> None:
        """Raise for a missing or mistyped column, which Arrow would null-fill or cast."""
        file_schema, schema = fragment.physical_schema, self.dataset.schema
        for name in self.columns:
            if name not in file_schema.names:
                if name not in ds.get_partition_keys(fragment.partition_expression):
                    raise ValueError(f"The file {fragment.path} has no column {name!r}.")
                continue
            if isinstance(fragment.format, ds.CsvFileFormat | ds.JsonFileFormat):
                continue  # text has no stored types; a cell that the schema cannot parse raises
            actual, expected = file_schema.field(name).type, schema.field(name).type
            if not (
                _can_represent(expected, actual)
                or (self.promotes_types and _can_represent(actual, expected))
            ):
                raise ValueError(
                    f"The file {fragment.path} holds {name!r} as {actual}, but the schema says "
                    f"{expected}. Rewrite the file, or give a schema that can hold both."
                )

    def check(self, path: str, *, read_rows: bool) -> None:
        """Check the schema of the file at `path` and, if `read_rows`, decode all its rows."""
        fragment = self.dataset.format.make_fragment(path, self.dataset.filesystem)
        try:
            replace(self, columns=self._stored_columns).check_schema(fragment)
            if read_rows:
                options = {"batch_readahead": 2, "fragment_scan_options": self.scan_options}
                deque(
                    fragment.to_batches(self.dataset.schema, self._stored_columns, **options),
                    maxlen=0,
                )
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"Cannot read the file {path}: {error}") from error

    @cached_property
    def _stored_columns(self) -> list[Hashable]:
        """The columns stored in the files, as opposed to those encoded in directory names."""
        first_schema = self.dataset.format.inspect(self.paths[0], self.dataset.filesystem)
        return [name for name in self.columns if name in first_schema.names]

    def raise_for_corrupt_file(self, start_path: str | None = None) -> None:
        """After a failed pass, raise for the first unreadable file from `start_path` on."""
        for path in self.paths[self.paths.index(start_path) if start_path in self.paths else 0 :]:
            self.check(path, read_rows=True)


def _can_represent(wide: pa.DataType, narrow: pa.DataType) -> bool:
    """Return whether `narrow` promotes to `wide` without changing any value's meaning."""

    def normalize_type(dtype: pa.DataType) -> pa.DataType:
        dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
        return pa.large_string() if dtype in (pa.string(), pa.string_view()) else dtype

    schemas = [pa.schema({"": normalize_type(dtype)}) for dtype in (wide, narrow)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive") == schemas[0]
    except pa.ArrowException:
        return False
