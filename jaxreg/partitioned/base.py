"""The map-reduce interface to partitioned data."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax

from jaxreg.data.frames import Frame
from jaxreg.runtime.threads import run_in_worker

# Merge once the pending results reach this multiple of the size of the last merged result.
_MERGE_SIZE_RATIO = 2


class PartitionedData(Protocol):
    def get_schema_frame(self, names: Sequence[Hashable] = ()) -> Frame:
        """Return a nearly empty frame with all columns; those in `names` have exact dtypes."""
        ...

    def select_columns(self, columns: Sequence[Hashable]) -> "PartitionedData": ...

    def map_reduce[T](
        self, map_partition: Callable[[Frame], T], merge: Callable[[Sequence[T]], T]
    ) -> T:
        """Run one pass: apply `map_partition` to each partition, and `merge` the results.

        `merge` must be associative: it receives adjacent results in order, including its own.
        """
        ...


def merge_incrementally[T](results: Iterable[T], merge: Callable[[Sequence[T]], T]) -> T:
    """Merge `results` as they arrive, in time and memory linear in their size."""
    pending: list[T] = []
    sizes: list[int] = []
    for result in results:
        pending.append(result)
        sizes.append(_count_elements(result))
        if sum(sizes[1:]) >= _MERGE_SIZE_RATIO * sizes[0]:
            pending = [run_in_worker(lambda pending=pending: merge(pending))]  # type: ignore[misc]
            sizes = [_count_elements(pending[0])]
    return run_in_worker(lambda: merge(pending))


def _count_elements(result: Any) -> int:
    return 1 + sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(result))


@dataclass(frozen=True)
class InMemoryPartition:
    """A single in-memory partition."""

    data: Any

    def get_schema_frame(self, names: Sequence[Hashable] = ()) -> Frame:
        return Frame(self.data)

    def select_columns(self, columns: Sequence[Hashable]) -> PartitionedData:
        return self

    def map_reduce[T](
        self, map_partition: Callable[[Frame], T], merge: Callable[[Sequence[T]], T]
    ) -> T:
        return run_in_worker(lambda: merge([map_partition(Frame(self.data))]))


def make_data_changed_error() -> ValueError:
    return ValueError(
        "The data changed between two passes over it. Do not modify the files during a fit, "
        "and call persist() on a Dask frame whose computation is nondeterministic."
    )
