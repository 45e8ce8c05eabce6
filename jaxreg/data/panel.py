"""Columns derived from several rows or keys: lags, leads and differences, and `a^b` clusters."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxreg.data.columns import Labels
from jaxreg.data.conversion import as_numpy
from jaxreg.data.frames import Frame
from jaxreg.data.variables import Variables
from jaxreg.formula.expression import Call, Constant, Name, Node, format_expression, walk
from jaxreg.formula.functions import bind_user_functions
from jaxreg.formula.parse import Factor, Formula
from jaxreg.formula.transforms import TRANSFORMS
from jaxreg.kernels.grouping import combine_codes

PANEL_FUNCTIONS = ("lag", "lead", "diff")
_MAX_HOLIDAY_DAYS = 5


@dataclass(frozen=True, eq=False)
class DerivedColumns:
    """The columns to add to a frame before its rows are read, also for a prediction."""

    units: tuple[Hashable, ...] = ()  # the `by` columns and the panel's unit
    time: Hashable = None
    calls: tuple[Call, ...] = ()  # innermost first; each column has the call's text as its name
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    is_monthly: bool = False
    step: int = 1  # of the time, in months or in its own units

    @staticmethod
    def from_formula(
        parsed: Formula,
        frame: Frame,
        by: Sequence[Hashable],
        panel: Sequence[Hashable],
        functions: Mapping[str, Callable[..., Any]],
    ) -> tuple[Formula, "DerivedColumns"]:
        """Return `parsed` with a column name in place of each panel function, and those columns."""
        calls: dict[Call, None] = {}

        def rewrite(node: Node) -> Node:
            if not isinstance(node, Call):
                return node
            node = replace(node, args=tuple(map(rewrite, node.args)))
            if (
                node.function not in PANEL_FUNCTIONS
                or node.function in functions
                or node.is_builtin
            ):
                return node
            _check_call(node, has_panel=bool(panel))
            calls[node] = None
            return Name(format_expression(node))

        def rewrite_factor(factor: Factor) -> Factor:
            return replace(factor, node=rewrite(factor.node))

        outcome = rewrite_factor(parsed.outcome)
        terms = tuple(tuple(map(rewrite_factor, term)) for term in parsed.terms)
        if not calls:
            return parsed, DerivedColumns()
        unit, time = panel
        values = as_numpy(Labels.from_column(frame[time]).native)
        _reject_calendar_codes(time, values)
        is_monthly = values.dtype.kind == "M" and _is_monthly(values)
        step = math.gcd(*np.diff(_count_time(time, values, is_monthly=is_monthly)).tolist()) or 1
        derived = DerivedColumns((*by, unit), time, tuple(calls), functions, is_monthly, step)
        return replace(parsed, outcome=outcome, terms=terms), derived

    def check_slopes(
        self, names: Sequence[str], log_scale_names: Sequence[str], regressors: Sequence[str]
    ) -> None:
        """Raise if a slope would take a panel function's column for a raw variable."""
        for call in self.calls:
            text, sources = (
                format_expression(call),
                {node.name for node in walk(call.args[0]) if isinstance(node, Name)},
            )
            is_difference, is_transformed = (
                call.function == "diff",
                not isinstance(call.args[0], Name),
            )
            if (is_difference and text in regressors and sources.intersection(names)) or (
                (is_difference or is_transformed) and text in log_scale_names
            ):
                raise ValueError(
                    f"This slope cannot see through {text}. Apply lag or lead to the raw column, "
                    "as in log(lag(x)) or I(x - lag(x))."
                )

    def extend_frame(self, frame: Frame) -> Frame:
        if not self.calls:
            return frame
        keys = Variables(frame, [], [*self.units, self.time]).labels
        find_rows = self._index_rows(keys)
        for call in self.calls:
            argument, count = call.args[0], getattr(call.args[-1], "value", 1)
            bound = bind_user_functions(
                Factor(format_expression(call), call), argument, self.functions
            )
            variables = Variables(frame, [argument], [])
            values = np.append(
                np.where(variables.missing, np.nan, variables.compute(argument, bound)), np.nan
            )
            shifted = values[find_rows(count if call.function == "lead" else -count)]
            result = values[:-1] - shifted if call.function == "diff" else shifted
            frame = frame.with_column(format_expression(call), result)
        return frame

    def _index_rows(
        self, keys: Mapping[Hashable, Labels]
    ) -> Callable[[int], Int[np.ndarray, " n"]]:
        """Return a function that finds each row's row some periods later, or gives -1."""
        units, time = (
            combine_codes(*(keys[name].encoding for name in self.units)).codes,
            keys[self.time],
        )
        times = _count_time(self.time, as_numpy(time.native), is_monthly=self.is_monthly)
        (rows,) = np.nonzero((units >= 0) & (time.encoding.codes >= 0))
        periods, offsets = time.encoding.codes[rows], units[rows].astype(np.int64) * len(times)
        index = pd.Index(offsets + periods)
        if not index.is_unique:
            repeated = as_numpy(time.native)[periods[index.duplicated().argmax()]]
            raise ValueError(
                f"panel=({self.units[-1]!r}, {self.time!r}) must identify the rows, but a unit has "
                f"several at {self.time} = {repeated}."
            )

        def find_rows(shift: int) -> np.ndarray:
            targets, result = (
                pd.Index(times).get_indexer(times + shift * self.step)[periods],
                np.full(len(units), -1),
            )
            matches = index.get_indexer(np.where(targets < 0, -1, offsets + targets))
            result[rows] = np.where(matches < 0, -1, rows[matches])
            return result

        return find_rows


def _check_call(call: Call, *, has_panel: bool) -> None:
    text = format_expression(call)
    if not has_panel:
        raise ValueError(f'{text} needs panel=("firm", "year"), in ols, iv, glm or quantreg.')
    match call.args:
        case (first,) | (first, Constant(int())) if (
            not isinstance(first, Constant) and not call.options
        ):
            if any(isinstance(node, Call) and node.function in TRANSFORMS for node in walk(first)):
                raise ValueError(f"In {text}, apply the transform after {call.function}().")
        case _:
            raise ValueError(
                f"{call.function}() takes a column and a whole number of periods, as in "
                f"{call.function}(x, 1); got {text}."
            )


def _reject_calendar_codes(name: Hashable, values: np.ndarray) -> None:
    """Raise for numbers such as 202312 and 202401, between which the arithmetic shows a gap."""
    if values.dtype.kind not in "iuf" or len(values) < 5:
        return
    for layout, base, last in (("yyyyq", 10, 4), ("yyyymm", 100, 12), ("yyyymmdd", 10_000, 1231)):
        years, parts = np.divmod(values, base)
        is_code = (years >= 1800) & (years <= 2200) & (parts >= 1) & (parts <= last)
        if is_code.all() and (layout == "yyyymmdd" or (np.ptp(years) and np.ptp(parts))):
            raise ValueError(
                f"The time {name!r} of panel= looks like {layout}, which does not count periods; "
                "convert it to dates, or to a count such as 12 * year + month."
            )


def _is_monthly(dates: np.ndarray) -> bool:
    """Return whether the dates fall on one day of the month, or all near its start or its end."""
    index = pd.DatetimeIndex(dates)
    is_near_end = (index.days_in_month - index.day < _MAX_HOLIDAY_DAYS).all()
    is_aligned = index.day.nunique() == 1 or is_near_end or (index.day <= _MAX_HOLIDAY_DAYS).all()
    return bool(is_aligned and index.to_period("M").is_unique)


def _count_time(name: Hashable, values: np.ndarray, *, is_monthly: bool) -> Int[np.ndarray, " t"]:
    """Return distinct times as integers, on which a period is a constant step."""
    if values.dtype.kind == "M":
        return values.astype("datetime64[M]" if is_monthly else "datetime64[us]").astype(np.int64)
    if values.dtype.kind not in "iuf" or (values % 1).any() or not np.isfinite(values).all():
        raise ValueError(
            f"The time {name!r} of panel= must hold whole numbers or dates; convert it to a count "
            "of periods, such as 4 * year + quarter."
        )
    return values.astype(np.int64)


def add_interactions(frame: Frame, names: Sequence[Hashable]) -> Frame:
    """Return `frame` with a key column for each of `names`, such as "a^b", that it lacks."""
    for name in names:
        if isinstance(name, str) and "^" in name and name not in frame.names:
            parts = [part.strip() for part in name.split("^")]
            codes = combine_codes(
                *(labels.encoding for labels in Variables(frame, [], parts).labels.values())
            ).codes
            frame = frame.with_column(name, np.where(codes < 0, np.nan, codes))
    return frame
