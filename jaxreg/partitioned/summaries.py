"""Mergeable column summaries and exact quantiles, for fitting transforms across partitions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.data.frames import Frame
from jaxreg.formula.expression import Call, Constant
from jaxreg.formula.limits import MAX_BASIS_COLUMNS
from jaxreg.formula.transforms import ColumnSummary, scale
from jaxreg.partitioned.base import PartitionedData, make_data_changed_error

_SKETCH_POINTS = 4096


def summarize_column(x: Float[np.ndarray, " n"], call: Call) -> ColumnSummary:
    """Compress `x` to Gauss quadrature nodes, which preserve the moments that `call` uses."""
    summary = ColumnSummary.from_values(x)._replace(quantiles=None)
    if not summary.low < summary.high:
        return summary._replace(
            points=0 * x[:1], weights=np.full(len(x[:1]), len(x)), origin=summary.low
        )
    standardize = scale(summary)
    means, norms = summary.compute_recurrence(standardize, _get_degree(call) + 1)
    nodes, vectors = np.linalg.eigh(np.diag(means) + np.diag(norms[: len(means) - 1], -1))
    points, masses = nodes * standardize.scale, len(x) * vectors[0] ** 2
    return summary._replace(points=points, weights=masses, origin=standardize.center)


def _get_degree(call: Call) -> int:
    match call.function, dict(call.options).get("degree", (*call.args, None)[1]):
        case "poly", Constant(int() as degree) if 1 <= degree <= MAX_BASIS_COLUMNS:
            return degree
    return 1


def merge_summaries(summaries: Sequence[ColumnSummary]) -> ColumnSummary:
    summaries = [summary for summary in summaries if summary.row_count] or summaries[:1]
    return summaries[0]._replace(
        row_count=sum(summary.row_count for summary in summaries),
        low=min(summary.low for summary in summaries),
        high=max(summary.high for summary in summaries),
        points=np.concatenate(
            [summary.center_points(summaries[0].origin) for summary in summaries]
        ),
        weights=np.concatenate([np.asarray(summary.weights) for summary in summaries]),
    )


class _ValueCounts(NamedTuple):
    """Sorted values, each with the number of rows that it represents."""

    values: Float[np.ndarray, " m"]
    counts: np.ndarray
    rank_error: int  # maximum number of rows below a value that are counted with a larger one


def compute_exact_quantiles(
    partitions: PartitionedData,
    read_values: Callable[[Frame], np.ndarray],
    levels: np.ndarray,
    low: float,
    high: float,
) -> np.ndarray:
    """Compute quantiles in two passes: bracket each with a sketch, then count in the brackets."""

    def read_sorted(frame: Frame) -> np.ndarray:
        x = read_values(frame)
        return np.sort(x[(x >= low) & (x <= high)])

    sketch = partitions.map_reduce(lambda frame: _make_sketch(read_sorted(frame)), _merge_counts)
    if not (n := sketch.counts.sum()):
        return np.nan * levels
    ranks, fractions = np.divmod(levels * (n - 1), 1)
    cumulative_counts, values = sketch.counts.cumsum(), np.append(-np.inf, sketch.values)
    lower = values[
        (cumulative_counts - sketch.counts + sketch.rank_error).searchsorted(ranks, "right")
    ]
    upper = sketch.values[cumulative_counts.searchsorted(np.minimum(ranks + 2, n))]
    count_values = partial(_count_in_brackets, np.append(lower, np.inf), np.append(upper, np.inf))
    exact = partitions.map_reduce(lambda frame: count_values(read_sorted(frame)), _merge_counts)
    if exact.counts.sum() != n:
        raise make_data_changed_error()
    pairs = exact.counts.cumsum().searchsorted(np.minimum([ranks, ranks + 1], n - 1), "right")
    return np.array(list(map(np.quantile, exact.values[pairs].T, fractions)))


def _make_sketch(x: np.ndarray) -> _ValueCounts:
    step = len(x) // _SKETCH_POINTS + 1
    indices = np.arange(len(x))[::-step][::-1]
    return _ValueCounts(x[indices], np.diff(indices, prepend=-1), step - 1)


def _count_in_brackets(lower: np.ndarray, upper: np.ndarray, x: np.ndarray) -> _ValueCounts:
    """Count distinct values of `x`, mapping those outside a bracket to the next one's start."""
    clamped = np.maximum(x, lower[upper.searchsorted(x)])
    is_outside = clamped > x  # mapped just below the start, to stay distinct from it
    return _ValueCounts(
        *np.unique(np.where(is_outside, np.nextafter(clamped, -np.inf), x), return_counts=True), 0
    )


def _merge_counts(tables: Sequence[Any]) -> _ValueCounts:
    values, indices = np.unique(
        np.concatenate([table.values for table in tables]), return_inverse=True
    )
    counts = np.bincount(indices, np.concatenate([table.counts for table in tables]), len(values))
    return _ValueCounts(values, counts.astype(np.int64), sum(table.rank_error for table in tables))
