"""Rolling and expanding regressions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles, read_sample
from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.estimators.least_squares import fit_problem, warn_about_sample
from jaxreg.estimators.window_times import MAX_HALF_LIVES, Decay, Duration, Timeline
from jaxreg.estimators.windows import (
    Windows,
    group_rows_by_time,
    select_classical_estimates,
    select_details,
    select_estimates,
    select_robust_errors,
)
from jaxreg.kernels.covariance.reference import compute_t_df
from jaxreg.kernels.covariance.spec import CovarianceSpec, parse_covariance_kind, parse_df
from jaxreg.kernels.least_squares.rolling import WindowBlocks
from jaxreg.kernels.status import Status, count_statuses, warn_about_statuses
from jaxreg.results.base import FitBase
from jaxreg.results.display import Page
from jaxreg.results.estimates import GoodnessOfFit, compute_t_tests, freeze_array
from jaxreg.results.summary import summarize_many_fits
from jaxreg.results.tables import Table, TextColumn, make_keyed_table
from jaxreg.runtime.threads import run_in_worker

_MAX_SUMMARY_VALUES = 5 * 10**8


@dataclass(frozen=True, eq=False)
class WindowEstimates(GoodnessOfFit):
    """Per-window `Estimates`. Robust errors and the large `details` come from lazy passes."""

    windows: Windows
    covariance: CovarianceSpec
    coef: Float[np.ndarray, "n k"]
    rss: Float[np.ndarray, " n"]
    nobs: Int[np.ndarray, " n"]
    rank: Int[np.ndarray, " n"]
    coef_status: Int[np.ndarray, " n"]  # without the problems that only robust errors reveal
    classical_se: Float[np.ndarray, "n k"] | None

    absorbed_rank = 0

    @cached_property
    def sigma(self) -> Float[np.ndarray, " n"]:
        """The residual standard deviation; NaN if weights decay, as they then are no precisions."""
        return np.nan * self.rss if self.windows.decay else super().sigma

    @cached_property
    def adj_r2(self) -> Float[np.ndarray, " n"]:
        """The adjusted R-squared; NaN if weights decay."""
        return np.nan * self.rss if self.windows.decay else super().adj_r2

    @cached_property
    def details(self) -> dict[str, np.ndarray]:
        """The per-window values that need a second pass."""
        return self.windows.fit(select_details)

    @cached_property
    def _robust_errors(self) -> dict[str, np.ndarray]:
        errors = self.windows.fit(select_robust_errors, self.covariance.kind)
        warn_about_statuses(
            errors["status"][self.coef_status == Status.OK], "windows", stacklevel=6
        )
        return errors

    @property
    def has_cheap_errors(self) -> bool:
        """Whether `se` takes a few seconds at most, so that a summary may show it."""
        return self.covariance.is_classical or self.windows.refit_cost <= _MAX_SUMMARY_VALUES

    @property
    def se(self) -> Float[np.ndarray, "n k"]:
        """Each window's standard errors."""
        return self._robust_errors["se"] if self.classical_se is None else self.classical_se

    @property
    def vcov(self) -> Float[np.ndarray, "n k k"]:
        """Each window's covariance matrix."""
        return (self.details if self.covariance.is_classical else self._robust_errors)["vcov"]

    @cached_property
    def df(self) -> Float[np.ndarray, "n k"]:
        """The degrees of freedom of the t tests."""
        spec = self.covariance
        concentration = self._robust_errors["concentration"] if spec.has_effective_df else self.coef
        return freeze_array(compute_t_df(spec, concentration, self.df_resid[:, None]))

    @cached_property
    def status(self) -> Int[np.ndarray, " n"]:
        """Each window's status, which covers `se` if that is within the size limit."""
        if self.covariance.is_classical or not self.windows.can_refit_all:
            return self.coef_status
        status = self._robust_errors["status"]
        return freeze_array(np.where(status == Status.OK, self.coef_status, status))

    @cached_property
    def is_centered(self) -> Bool[np.ndarray, " n"]:
        """Whether the terms span a constant in each window's group."""
        sample = self.windows.sample
        return LinearProblem.from_sample(sample).spans_constant()[sample.row_groups]

    @cached_property
    def tss(self) -> Float[np.ndarray, " n"]:
        """Each window's total sum of squares."""
        return freeze_array(
            np.where(self.is_centered, self.details["centered_tss"], self.details["uncentered_tss"])
        )

    @property
    def within_tss(self) -> Float[np.ndarray, " n"]:
        """Equal to `tss`, since no effects are absorbed."""
        return self.tss


@dataclass(frozen=True, eq=False, repr=False)
class RollingFit(FitBase):
    """One fit per input row, in input order: that of the window that ends at the row.

    The statistics of `Fit` are available, with a leading axis of n rows in place of groups.

    Attributes:
        terms: The names of the k coefficients.
        coef: The `(n, k)` coefficients, NaN where a window has too few rows.
        se: The `(n, k)` standard errors; robust ones are computed on first access.
        df: The `(n, k)` degrees of freedom of the t tests.
        vcov: The `(n, k, k)` covariance matrices, computed on first access.
        nobs: The number of fitted rows in each window.
        r2: The R-squared of each window.
        status: "ok", or the `Status` label that explains a NaN.
        fitted: Each row's in-sample fitted value under its own window.
        residuals: The outcome minus `fitted`.

    Example:
        >>> fit = rolling_ols("y ~ x", {"x": [0, 1, 2, 3], "y": [0, 2, 3, 7]}, 3)
        >>> fit.nobs.tolist()
        [0, 0, 3, 3]
    """

    names: tuple[str, ...]
    sample: Sample
    estimates: WindowEstimates

    @property
    def windows(self) -> Windows:
        """The row range of each window."""
        return self.estimates.windows

    @property
    def df(self) -> Float[np.ndarray, "n k"]:
        """The degrees of freedom of each coefficient's t test."""
        return self.estimates.df

    @cached_property
    def fitted(self) -> Float[np.ndarray, " n"]:
        """Each row's fitted value under the window that ends at it; in-sample, not a forecast."""
        sample, details = self.windows.sample, self.estimates.details
        X = np.empty(self.coef.shape[::-1])
        run_in_worker(lambda: sample.design.write(sample.rows.values, X))
        deviations = np.einsum("nk,nk->n", X.T - details["reference_row"], details["solution"])
        return freeze_array(np.where(sample.keep, details["reference_value"] + deviations, np.nan))

    def predict(self, newdata: Any = None) -> Float[np.ndarray, " n"]:
        """Predict each row of `newdata` from the last window of its group.

        Args:
            newdata: A table with the regressor and `by` columns. None returns a copy of `fitted`.

        Returns:
            One value per row, NaN where it is not estimable.
        """
        if newdata is None:
            return self.fitted.copy()
        return fit_problem(self.windows.make_last_problem(), CovarianceSpec("iid")).predict(newdata)

    def _make_table(self, columns: dict[str, Any], rows_per_fit: int) -> Any:
        sample, n = self.windows.sample, len(self.coef)
        # rows with non-missing `by` and `order` keys
        rows = np.flatnonzero(self.windows.bounds[1])
        keys = (
            sample.groups.select(sample.row_groups[rows]).make_key_columns(rows_per_fit)
            if sample.groups
            else {}
        )
        if sample.periods and sample.times is not None:
            keys |= sample.periods.select(sample.times[rows]).make_key_columns(rows_per_fit)
        indices = (rows[:, None] * rows_per_fit + np.arange(rows_per_fit)).ravel()
        columns = {"row": np.arange(n).repeat(rows_per_fit)} | columns
        selected_columns = {
            name: TextColumn(column.labels, column.codes[indices])
            if isinstance(column, TextColumn)
            else column.ravel()[indices]
            for name, column in columns.items()
        }
        return make_keyed_table(sample.backend, keys, selected_columns)

    def tidy(self, level: float = 0.95) -> Table:
        """Tabulate the coefficients with t tests and confidence intervals.

        Args:
            level: The confidence level, between 0 and 1.

        Returns:
            A table with one row per window and term: the `by` and `order` columns, the input
            `row` index, and the columns of `Fit.tidy`.
        """
        tests = compute_t_tests(self.coef, self.se, self.df, level)
        return self._make_table(
            {"term": TextColumn.cycle(self.terms, len(self.coef)), **tests}, len(self.terms)
        )

    def _make_page(self) -> Page:
        windows, estimates = self.windows, self.estimates
        statistics = [
            f"Windows: {np.count_nonzero(windows.is_ready):,} of up to {windows.length:,} rows",
            f"Standard errors: {estimates.covariance.kind}"
            + " (not computed for this summary)" * (not estimates.has_cheap_errors),
        ]
        se, status = (
            (self.se, estimates.status)
            if estimates.has_cheap_errors
            else (np.nan * self.coef, estimates.coef_status)
        )
        header, rows, notes = summarize_many_fits(
            self.terms, self.coef, se, count_statuses(status), "windows"
        )
        return Page(f"Rolling OLS: {windows.sample.formula}", statistics, header, rows, notes)


def rolling_ols(
    formula: str,
    data: Any,
    window: int | str | timedelta | None = 60,
    order: str | None = None,
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    vcov: str | None = None,
    *,
    df: str = "effective",
    min_rows: int | None = None,
    half_life: float | str | timedelta | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> RollingFit:
    """For each row, fit a linear regression to the window of rows that ends at it.

    Args:
        formula: As for `ols`, without fixed effects.
        data: A pandas, Polars or Arrow table, or a dict of columns.
        window: The window's length in rows; a duration such as "90d" or "12mo", which needs dates
            in `order`; or None for an expanding window. A row with a missing value counts toward
            the length but is not fitted.
        order: The time column that sorts each series. Unless `window` is a duration, its values
            must be unique within a series. The default is the row order of `data`.
        by: The columns whose combinations are separate series.
        weights: A column of precision weights.
        vcov: "iid", or "HC0" to "HC3" (the default). Robust errors take time proportional to
            `window`, and are computed when they or the statuses are first used.
        df: "effective" for each estimate's own degrees of freedom under robust errors, or
            "conventional" for rows minus terms, or clusters minus one.
        min_rows: The minimum number of usable rows in a window. By default a window of rows needs
            its full length, half of it usable, and any other window more rows than terms.
        half_life: The age at which a row's weight has halved, in rows or as a duration, like
            `window`. It applies within the window, so pass `window=None` for no cutoff but
            that of 54 half-lives, where weights fall below rounding error.
        functions: Additional elementwise functions that the formula may call, by name.

    Returns:
        A `RollingFit` with one fit per input row.

    Raises:
        ValueError: If `window` or `min_rows` is invalid, `formula` has fixed effects, `order`
            repeats a value within a series, or the problem exceeds a size limit.

    Example:
        >>> rolling_ols("y ~ x", {"x": [0, 1, 2, 3], "y": [0, 2, 3, 7]}, 3).coef[:, 1].round(2)
        array([nan, nan, 1.5, 2.5])
    """
    kind = parse_covariance_kind(vcov, None) or "HC3"
    covariance = CovarianceSpec(kind, is_conventional=parse_df(df) == "conventional")
    span, decay_span = map(Duration.from_argument, ("window", "half_life"), (window, half_life))
    if half_life is not None:
        _check_half_life(decay_span or half_life, span or window, covariance)
    for name, value in (("window", None if span else window), ("min_rows", min_rows)):
        if value is not None and (not isinstance(value, int | np.integer) or value < 1):
            raise ValueError(f"{name} must be a positive number of rows, or None, not {value!r}.")
    roles, frame = (
        ColumnRoles.from_arguments(by, weights, None, order, can_absorb=False),
        Frame(data),
    )
    parsed = roles.parse(formula, frame)
    sample = run_in_worker(lambda: read_sample(parsed, frame, roles, functions or {}))
    if sample.effects:
        raise ValueError("rolling_ols cannot absorb fixed effects; use by=, or C(...) dummies.")
    windows = _make_windows(sample, order, span or window, decay_span or half_life, min_rows)
    if vcov is not None and not covariance.is_classical:  # the caller will use the errors
        windows.check_refit_size(np.flatnonzero(windows.is_ready), kind)
    arrays = dict(
        windows.fit(select_classical_estimates if covariance.is_classical else select_estimates)
    )
    status, se = arrays.pop("status"), arrays.pop("se", None)
    if windows.min_rows is None and not sample.keep.all():
        is_sparse = (status == Status.OK) & (2 * arrays["nobs"] < windows.length)
        status = freeze_array(np.where(is_sparse, np.int8(Status.MOSTLY_MISSING), status))
    warn_about_sample(sample, stacklevel=3)
    warn_about_statuses(
        status[windows.is_ready] if windows.is_ready.any() else status, "windows", stacklevel=3
    )
    estimates = WindowEstimates(windows, covariance, **arrays, coef_status=status, classical_se=se)
    return RollingFit(tuple(sample.design.names), sample, estimates)


def _check_half_life(half_life: Any, window: Any, covariance: CovarianceSpec) -> None:
    is_duration = isinstance(half_life, Duration)
    if (
        half_life.months
        if is_duration
        else not (isinstance(half_life, Real) and 0 < float(half_life) < np.inf)
    ):
        raise ValueError(
            'half_life must be a positive number of rows, or a fixed duration such as "30d".'
        )
    if window is not None and is_duration != isinstance(window, Duration):
        raise ValueError(
            "window= and half_life= must both count rows or both be durations; pass window=None "
            "for no cutoff."
        )
    if covariance.is_classical:
        raise ValueError(
            'half_life= requires robust errors, since vcov="iid" would take old rows to be noisier.'
        )


def _make_windows(
    sample: Sample, order: Any, window: Any, half_life: Any, min_rows: Any
) -> Windows:
    durations, k = [window] * isinstance(window, Duration), len(sample.design.names)
    if isinstance(half_life, Duration):
        durations.append(Duration(seconds=MAX_HALF_LIVES * half_life.seconds))
    grouping, decay = group_rows_by_time(sample, order, allows_ties=bool(durations)), None
    if durations:
        timeline = Timeline.from_sample(sample, grouping)
        first, stop = timeline.find_bounds(durations)
        blocks = WindowBlocks.from_bounds(first, stop)
        if half_life:
            decay = Decay(timeline.seconds[timeline.times] / half_life.seconds, blocks)
        length = int((stop - first).max())
        return Windows(sample, grouping, length, blocks, 0, min_rows or k + 1, decay)
    if window is not None and max(k, min_rows or 0) > window:
        raise ValueError(
            f"window={window} is shorter than min_rows={min_rows} or the {k} terms; "
            f"use window >= {max(k, min_rows or 0)}."
        )
    length = full_length = min(window or len(sample.keep), int(grouping.sizes.max()) + 1)
    length = min(length, int(MAX_HALF_LIVES * half_life) + 1) if half_life else length
    blocks = WindowBlocks.from_length(grouping, length)
    decay = Decay(np.arange(grouping.sizes.sum()) / half_life, blocks) if half_life else None
    min_rows = min_rows or (None if window else k + 1)
    return Windows(sample, grouping, length, blocks, full_length, min_rows, decay)
