"""Windows by calendar time, and weights that decay with a row's age."""

import datetime
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float, Int

from jaxreg.data.sample import Sample
from jaxreg.kernels.grouping import Grouping
from jaxreg.kernels.least_squares.rolling import WindowBlocks

MAX_HALF_LIVES = 54  # an older row's weight is below the rounding error of the newest one's
_SECONDS = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_MONTHS = {"mo": 1, "q": 3, "y": 12}


class Duration(NamedTuple):
    """A number of calendar months, or else of seconds."""

    months: int = 0
    seconds: float = 0

    @staticmethod
    def from_argument(name: str, value: Any) -> "Duration | None":
        """Parse `value`, or return None if it is not text or a time difference."""
        if isinstance(value, datetime.timedelta | np.timedelta64):
            duration = Duration(seconds=pd.Timedelta(value).total_seconds())
        elif isinstance(value, str):
            match = re.fullmatch(r"\s*(\d{1,9})\s*([a-z]+)\s*", value.lower())
            count, unit = (int(match[1]), match[2]) if match else (0, "")
            duration = Duration(count * _MONTHS.get(unit, 0), count * _SECONDS.get(unit, 0))
        else:
            return None
        if not max(duration) > 0:
            raise ValueError(
                f'{name}={value!r} is not a positive duration, such as "90d"; the units are '
                f"{', '.join([*_SECONDS, *_MONTHS])}."
            )
        return duration


@dataclass(frozen=True, eq=False)
class Timeline:
    """The distinct dates of a sample, and the series and date of each position in a grouping."""

    dates: pd.DatetimeIndex
    series: Int[np.ndarray, " n"]
    times: Int[np.ndarray, " n"]

    @staticmethod
    def from_sample(sample: Sample, grouping: Grouping) -> "Timeline":
        if sample.periods is None or sample.times is None or len(sample.periods.names) > 1:
            raise ValueError(
                "A duration in window= or half_life= requires order=, one date column."
            )
        ((name, column),) = sample.periods.make_key_columns().items()
        values = (
            pa.chunked_array([column])
            if isinstance(column, pd.Series)
            else pa.chunked_array(column)
        )
        if not (pa.types.is_timestamp(values.type) or pa.types.is_date(values.type)):
            raise ValueError(
                f"A duration requires dates in order={name!r}, which has the type {values.type}. "
                "Convert it to dates, or give a number of rows."
            )
        series = np.arange(len(grouping.sizes)).repeat(grouping.sizes)
        times = sample.times if grouping.order is None else sample.times[grouping.order]
        return Timeline(pd.DatetimeIndex(values.to_pandas()).as_unit("us"), series, times)

    @property
    def seconds(self) -> Float[np.ndarray, " dates"]:
        return (self.dates - self.dates[0]).total_seconds().to_numpy()

    def find_bounds(self, durations: list[Duration]) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop of each window `(t - duration, t]`, for the shortest one."""
        first_dates = np.max([self._find_first_dates(duration) for duration in durations], axis=0)
        offsets = self.series * len(self.dates)
        keys = offsets + self.times
        return keys.searchsorted(offsets + first_dates[self.times]), keys.searchsorted(
            keys, "right"
        )

    def _find_first_dates(self, duration: Duration) -> Int[np.ndarray, " dates"]:
        # Whole days follow the local clock, which repeats an hour when daylight saving time ends.
        dates = self.dates if duration.seconds % _SECONDS["d"] else self.dates.tz_localize(None)
        limits = (
            dates - pd.DateOffset(months=min(duration.months, 12_000)) if duration.months else dates
        )
        if duration.months:  # one month before 30 April is 31 March
            limits = limits.where(~dates.is_month_end, limits + pd.offsets.MonthEnd(0))
        clock, limit_clock = (np.maximum.accumulate(a.asi8) for a in (dates, limits))
        return clock.searchsorted(limit_clock - round(min(duration.seconds, 1e12) * 1e6), "right")


@dataclass(frozen=True, eq=False)
class Decay:
    """Weights that halve with each unit of `clock`, which has a value per position.

    A fit does not depend on its weights' scale. So the windows that end in one block share weights,
    relative to its start, and so do all the blocks of one parity, since they share no row.
    """

    clock: Float[np.ndarray, " n"]
    blocks: WindowBlocks

    @property
    def block_indices(self) -> Int[np.ndarray, " n"]:
        return np.arange(len(self.blocks.starts)).repeat(self.blocks.row_counts)

    def compute_weights(self, parity: int) -> Float[np.ndarray, " n"]:
        """Return each position's weight in the windows that end in blocks of `parity`."""
        indices = self.block_indices
        indices = np.minimum(indices + (indices % 2 != parity), len(self.blocks.starts) - 1)
        return self.compute_ratios(self.clock[self.blocks.starts[indices]])

    def compute_ratios(self, reference: Any) -> Float[np.ndarray, " n"]:
        return np.exp2(np.clip(self.clock - reference, -2 * MAX_HALF_LIVES, 2 * MAX_HALF_LIVES))
