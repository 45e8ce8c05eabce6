"""The trailing window of each row, fitted by running sums or by a refit from its rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxreg.data.problem import MAX_COVARIANCE_VALUES, LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.estimators.window_times import Decay
from jaxreg.kernels.grouping import Grouping, group_rows
from jaxreg.kernels.layouts.chunked import RowSource
from jaxreg.kernels.least_squares.host import fit_groups
from jaxreg.kernels.least_squares.rolling import Series, WindowBlocks, fit_windows
from jaxreg.kernels.least_squares.solution import Solution
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.status import Status
from jaxreg.results.estimates import divide_or_nan, freeze_array
from jaxreg.runtime.progress import Progress

MAX_RUNNING_SUM_VALUES = 4 * 10**8  # window length times terms squared
MAX_REFIT_VALUES = 2 * 10**10  # rows of all the refitted windows, times terms
_MAX_REFIT_BATCH = 1 << 18  # windows between updates of the progress bar


def select_estimates(solution: Solution) -> dict[str, Any]:
    """Select the fields that `rolling_ols` stores eagerly."""
    return {
        name: getattr(solution, name)[:, 0] for name in ("coef", "rss", "nobs", "rank", "status")
    }


def select_classical_estimates(solution: Any) -> dict[str, Any]:
    return select_estimates(solution) | {"se": solution.se[:, 0]}


def select_details(solution: Any) -> dict[str, Any]:
    """Select the fields that `WindowEstimates.details` computes lazily."""
    details = solution.description
    names = "centered_tss", "uncentered_tss", "solution", "reference_value"
    return {"vcov": solution.vcov[:, 0], "reference_row": details.reference_row} | {
        name: getattr(details, name)[:, 0] for name in names
    }


def select_robust_errors(solution: Any) -> dict[str, Any]:
    errors = {name: getattr(solution, name)[:, 0] for name in ("se", "vcov", "status")}
    return errors | {"concentration": solution.support.concentration}


@dataclass(frozen=True, eq=False)
class Windows:
    """The window that ends at each row."""

    sample: Sample
    grouping: Grouping  # of the rows with a group key and a time, in time order
    length: int  # the most rows in a window
    blocks: WindowBlocks
    full_length: int  # the rows of a series that the first window needs, unless `min_rows` is set
    min_rows: int | None  # the minimum number of kept rows
    decay: Decay | None

    @cached_property
    def bounds(self) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """The start and stop offsets in `grouping` of each row's window; zeros if it has none."""
        _, starts, sizes = self.grouping
        stops = np.arange(1, sizes.sum() + 1)
        first, stops = self.blocks.bounds or (
            np.maximum(stops - self.length, starts.repeat(sizes)),
            stops,
        )
        return self._order_by_row(first), self._order_by_row(stops)

    def _order_by_row(self, values: np.ndarray) -> np.ndarray:
        """Map a value per position in `grouping` to one per input row, or else zero."""
        if self.grouping.order is None:
            return values
        result = np.zeros(len(self.sample.keep), values.dtype)
        result[self.grouping.order] = values
        return result

    def _make_source(self, factors: np.ndarray | None) -> RowSource:
        """Return the rows, with their weights times `factors`, which has a value per position."""
        source = LinearProblem.make_source(self.sample)
        if factors is None:
            return source
        weights = self._order_by_row(factors) * (1 if source.weights is None else source.weights)
        return replace(source, weights=weights)

    def make_last_problem(self) -> LinearProblem:
        """Return the regression of each series' last window."""
        order, starts, sizes = self.grouping
        positions = np.maximum(starts + sizes - 1, 0)
        last = positions if order is None else order[positions]
        grouping = self.get_kept_rows(last)
        grouping = grouping._replace(sizes=grouping.sizes * (self.is_ready[last] & (sizes > 0)))
        factors: Any = self.decay and self.decay.compute_ratios(
            self.decay.clock[positions].repeat(sizes)
        )
        return LinearProblem(self.sample, self._make_source(factors), grouping, None)

    def get_kept_rows(self, rows: Any) -> Grouping:
        """Return the kept rows of the windows that end at `rows`, one group per window."""
        order = (
            np.arange(len(self.sample.keep)) if self.grouping.order is None else self.grouping.order
        )
        kept = self.sample.keep[order]
        kept_offsets = np.append(0, kept.cumsum())
        first, stop = (kept_offsets[offsets[rows]] for offsets in self.bounds)
        return Grouping(order[kept], first, stop - first)

    @cached_property
    def is_ready(self) -> Any:
        """Whether each row's window has enough rows to be fitted."""
        if self.min_rows is None:
            return self.bounds[1] - self.grouping.starts[self.sample.row_groups] >= self.full_length
        return self.get_kept_rows(slice(None)).sizes >= self.min_rows

    @cached_property
    def refit_cost(self) -> int:
        """The number of values that robust errors read, since they refit each window."""
        return int(self.get_kept_rows(self.is_ready).sizes.sum()) * len(self.sample.design.names)

    @property
    def can_refit_all(self) -> bool:
        return self.refit_cost <= MAX_REFIT_VALUES

    def fit(
        self, select_fields: Callable[[Any], dict[str, Any]], vcov: str = "iid"
    ) -> dict[str, np.ndarray]:
        """Fit all windows and return the fields chosen by `select_fields`, indexed by input row."""
        self._check_size()
        with Progress(int(self.is_ready.sum()), "Fitting") as progress:
            return self._fit(select_fields, vcov, progress)

    def _check_size(self) -> None:
        k = len(self.sample.design.names)
        limits = {
            "rows": (int(self.grouping.sizes.sum()), MAX_COVARIANCE_VALUES),
            "rows in a window": (self.length, MAX_RUNNING_SUM_VALUES),
        }
        for unit, (count, limit) in limits.items():
            if count * k * k > limit:
                raise ValueError(
                    f"With {k:,} terms, rolling_ols takes at most {limit // k**2:,} {unit}; got "
                    f"{count:,}. Use fewer terms or rows."
                )

    def check_refit_size(self, rows: Int[np.ndarray, " windows"], vcov: str) -> None:
        """Raise `ValueError` if refitting the windows that end at `rows` would take too long."""
        source, grouping = LinearProblem.make_source(self.sample), self.get_kept_rows(rows)
        if (row_count := int(grouping.sizes.sum())) * source.term_count > MAX_REFIT_VALUES:
            cause = "collinear or perfectly fitted" if vcov == "iid" else f"under vcov={vcov!r}"
            raise ValueError(
                f"{len(rows):,} windows are {cause}, so they must be refitted from {row_count:,} "
                f"rows in all; with {source.term_count} terms the limit is "
                f"{MAX_REFIT_VALUES // source.term_count:,}. Use a shorter window, or "
                + ("drop collinear terms." if vcov == "iid" else 'vcov="iid".')
            )

    def _fit(
        self, select_fields: Callable[[Any], dict[str, Any]], vcov: str, progress: Progress
    ) -> dict[str, Any]:
        sample = self.sample
        results: dict[str, np.ndarray] = {}
        is_pending = self.is_ready.copy()

        def store_results(rows: Any, values: dict[str, Any], is_accurate: Any = True) -> None:
            for name, part in values.items():
                if name not in results:  # setdefault, because threads can race here
                    results.setdefault(
                        name, np.empty((len(is_pending), *part.shape[1:]), part.dtype)
                    )
                results[name][rows] = part
            progress.advance(int(np.sum(is_pending[rows] & is_accurate)))
            is_pending[rows] &= np.logical_not(is_accurate)

        decay = self.decay
        parts: list[Any] = [(self._make_source(None), self.blocks, np.True_)]
        if decay:
            parities = self._order_by_row(decay.block_indices % 2)
            factors = [decay.compute_weights(parity) for parity in (0, 1)]
            parts = [
                (
                    self._make_source(factors[i]),
                    self.blocks.select(slice(i, None, 2)),
                    parities == i,
                )
                for i in (0, 1)
            ]
        for source, blocks, _ in parts if vcov == "iid" else ():
            series = Series(source, self.grouping, sample.keep, () in sample.design.terms[:1])
            describe = select_fields is select_details
            fit_windows(series, blocks, select_fields, store_results, describe=describe)
        # Windows that running sums cannot solve accurately are refitted from their rows.
        if is_pending.any():
            self.check_refit_size(np.flatnonzero(is_pending), vcov)
        options = SolveOptions(vcov, include_description=True, include_support=vcov != "iid")
        for source, _, is_member in parts:
            if len(rows := np.flatnonzero(is_pending & is_member)) or not results:
                rows = rows if len(rows) else np.zeros(1, int)
                for batch in np.array_split(rows, len(rows) // _MAX_REFIT_BATCH + 1):
                    solution = fit_groups(source, self.get_kept_rows(batch), options)
                    store_results(batch, select_fields(solution))
        if decay:  # the last row of each window has a weight of one
            own_factors = np.where(parities, *map(self._order_by_row, factors[::-1]))
            for name in results.keys() & {"rss", "centered_tss", "uncentered_tss"}:
                results[name] *= divide_or_nan(1, own_factors)
        incomplete_rows = np.flatnonzero(~self.is_ready)
        for name, array in results.items():
            array[incomplete_rows] = (
                Status.NO_WINDOW if name == "status" else np.nan if array.dtype.kind == "f" else 0
            )
        return jax.tree.map(freeze_array, results)


def group_rows_by_time(sample: Sample, name: str | None, *, allows_ties: bool) -> Grouping:
    """Group the rows by series in time order. Unless `allows_ties`, a repeated time is an error."""
    n, group, times = len(sample.keep), sample.rows.group, sample.times
    has_keys = (sample.row_groups >= 0) & (True if times is None else times >= 0)
    grouping = group_rows(n, group, sample.group_count, has_keys)
    if times is None:
        return grouping

    def compute_time_differences(grouping: Grouping) -> np.ndarray:
        """Return the differences between consecutive times within each series."""
        differences = np.diff(times if grouping.order is None else times[grouping.order])
        return np.delete(
            differences,
            grouping.starts[(grouping.starts > 0) & (grouping.starts <= len(differences))] - 1,
        )

    if (differences := compute_time_differences(grouping)).min(initial=1) < 0:
        by_time = group_rows(n, times, int(times.max()) + 1, has_keys).order
        assert by_time is not None
        grouping = group_rows(
            len(by_time), None if group is None else group[by_time], sample.group_count, None
        )
        grouping = grouping._replace(
            order=by_time if grouping.order is None else by_time[grouping.order]
        )
        differences = compute_time_differences(grouping)
    if not (allows_ties or differences.all()):
        raise ValueError(
            f"Column {name!r} repeats a value within a series, so the windows are ambiguous. Name "
            "the series in by=, combine those rows, or give window= as a duration."
        )
    return grouping
