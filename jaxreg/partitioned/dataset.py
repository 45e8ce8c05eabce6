"""Partitions of a PyArrow dataset, streamed in order, a few million rows at a time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.dataset as ds

from jaxreg.data.conversion import decode_dictionary, normalize_arrow
from jaxreg.data.frames import Frame
from jaxreg.partitioned.base import PartitionedData, merge_incrementally
from jaxreg.partitioned.files import Files
from jaxreg.runtime import tuning
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.threads import run_in_worker

_BATCHES_PER_PARTITION = 32  # approximately Arrow's readahead, in batches


@dataclass(frozen=True)
class DatasetPartitions:
    dataset: ds.Dataset
    columns: Sequence[Hashable] = ()

    def get_schema_frame(self, names: Sequence[Hashable] = ()) -> Frame:
        return Frame(self._normalize_table(self.dataset.schema.empty_table()))

    def select_columns(self, columns: Sequence[Hashable]) -> PartitionedData:
        return replace(self, columns=columns)

    def map_reduce[T](
        self, map_partition: Callable[[Frame], T], merge: Callable[[Sequence[T]], T]
    ) -> T:
        with Progress(max(len(self._files.paths), 1), "Reading") as progress:
            frames = map(Frame, self._read_tables(progress))
            return merge_incrementally(
                map(lambda frame: run_in_worker(lambda: map_partition(frame)), frames), merge
            )

    @property
    def _files(self) -> Files:
        return Files(self.dataset, self.columns)

    def _read_tables(self, progress: Progress) -> Iterator[pa.Table]:
        full_schema, partition_row_count = (
            self.dataset.schema,
            tuning.get_partition_row_count(len(self.columns)),
        )
        schema = pa.schema(map(full_schema.field, self.columns), full_schema.metadata)
        batches: list[pa.RecordBatch] = []
        buffered_row_count = 0
        for batch in self._read_batches(
            -(-partition_row_count // _BATCHES_PER_PARTITION), progress
        ):
            if buffered_row_count >= partition_row_count:
                yield self._normalize_table(pa.Table.from_batches(batches, schema))
                batches, buffered_row_count = [], 0
            batches.append(batch)
            buffered_row_count += len(batch)
        yield self._normalize_table(pa.Table.from_batches(batches, schema))

    def _read_batches(self, batch_size: int, progress: Progress) -> Iterator[pa.RecordBatch]:
        # Arrow's defaults would read many gigabytes ahead.
        scanner = self.dataset.scanner(
            columns=list(self.columns),
            batch_size=batch_size,
            batch_readahead=2,
            fragment_readahead=1,
            fragment_scan_options=self._files.scan_options,
        )
        path, unread_fraction = None, 0.0  # the unread fraction of the current file
        try:
            for batch, fragment in scanner.scan_batches():
                if isinstance(fragment, ds.FileFragment) and fragment.path != path:
                    self._files.check_schema(fragment)
                    progress.advance(unread_fraction)
                    path, unread_fraction = fragment.path, 1.0
                if isinstance(fragment, ds.ParquetFileFragment) and len(batch):
                    unread_fraction -= (fraction := len(batch) / fragment.metadata.num_rows)
                    progress.advance(fraction)
                yield batch
        except (pa.ArrowException, OSError):
            self._files.raise_for_corrupt_file(path)
            raise

    def _normalize_table(self, table: pa.Table) -> pa.Table:
        """Normalize the column types, and decode dictionary-encoded partition columns."""
        partitioning = getattr(self.dataset, "partitioning", None)
        is_partitioned = partitioning and any(
            dictionary is not None for dictionary in partitioning.dictionaries
        )
        partition_names = partitioning.schema.names if is_partitioned else ()  # type: ignore[union-attr]
        columns = [
            decode_dictionary(column) if name in partition_names else normalize_arrow(column)
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        return pa.table(columns, table.column_names, metadata=table.schema.metadata)
