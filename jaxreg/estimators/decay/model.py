"""The distance-decay production function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles, parse_column_names, read_sample
from jaxreg.data.sources import SOURCE_INDEX, Decay, Sources, check_distances
from jaxreg.estimators.decay.sup_test import SupTest, run_sup_test
from jaxreg.estimators.least_squares import warn_about_fit
from jaxreg.estimators.nonlinear.fitting import fit_curve
from jaxreg.estimators.nonlinear.options import NonlinearOptions
from jaxreg.estimators.nonlinear.result import CurveFit
from jaxreg.formula.expression import Name
from jaxreg.formula.parse import Factor
from jaxreg.results.estimates import freeze_array, get_critical_value
from jaxreg.results.profile import find_profile_endpoints
from jaxreg.results.tables import GroupValues
from jaxreg.runtime.threads import run_in_worker


@dataclass(frozen=True, eq=False, repr=False)
class DecayFit(CurveFit):
    """A `Fit` whose last two terms are `delta` and `lam`.

    In `tidy()`, the p-value of `delta` is that of `test()`. `lam` has a profile interval, and a
    further row, `half_distance`, has its transform.

    Attributes:
        half_distance: `ln 2 / lam`, the distance over which a source's effect halves.
        half_distance_se: The delta-method standard error of `half_distance`.
        columns: The names of the distance and size columns.

    Example:
        >>> D, U = np.arange(12.0), np.tile([1.0, 2.0, 3.0], 4)
        >>> y = 1 + 2 * np.exp(-0.5 * D) * U + 0.01 * np.cos(3 * D)
        >>> round(distance_decay("y ~ 1", {"y": y, "D": D, "U": U}).half_distance, 1)
        1.4
    """

    columns: tuple[str, str]  # the distance and size column names

    @property
    def half_distance(self) -> GroupValues:
        """`ln 2 / lam`: the distance over which a source's effect halves."""
        return self._to_public(self._half_distance_and_se[0])

    @property
    def half_distance_se(self) -> GroupValues:
        """The delta-method error. `tidy()` has an interval that holds if `lam` is imprecise."""
        return self._to_public(self._half_distance_and_se[1])

    @cached_property
    def _half_distance_and_se(self) -> Float[np.ndarray, "2 g"]:
        lam, se = self.estimates.coef[:, -1], self.estimates.se[:, -1]
        with np.errstate(divide="ignore", invalid="ignore"):
            return freeze_array(np.log(2) / lam * np.stack([np.ones_like(se), se / lam]))

    def test(self, reps: int = 1999, seed: int = 0) -> SupTest:
        """Test `delta = 0`. The t test is invalid, since `lam` is unidentified under that null.

        Args:
            reps: The number of multiplier bootstrap draws.
            seed: The seed of those draws.

        Returns:
            A `SupTest`.

        Raises:
            ValueError: If `reps` is not a positive integer.
        """
        if not isinstance(reps, int | np.integer) or reps < 1:
            raise ValueError(f"reps must be a positive integer, not {reps!r}.")
        return run_in_worker(
            lambda: run_sup_test(
                self.sample, self.predictor.curve, self.estimator.covariance, reps, seed
            )
        )

    @cached_property
    def _default_test(self) -> SupTest:
        return self.test()

    def predict(self, newdata: Any = None, sources: Any = None) -> Float[np.ndarray, " n"]:
        """Predict the outcome for each row of `newdata`, as `Fit.predict` does.

        Args:
            newdata: A table with the columns of the right side. The default is the fitted data.
            sources: A table of pairs that replaces the fitted one, for new keys or new sources.

        Returns:
            One value per row, NaN where it is not estimable.

        Raises:
            ValueError: If `sources` is given without `newdata`, or the fit has no `sources`.
        """
        curve: Any = self.predictor.curve
        if sources is None:
            return super().predict(newdata)
        if curve.sources is None or newdata is None:
            raise ValueError("sources= needs newdata, and a fit that was made with sources=.")
        table = Sources.from_table(Frame(newdata), sources, curve.sources.keys.names, *self.columns)
        predictor = replace(self.predictor, curve=replace(curve, sources=table))
        return replace(self, predictor=predictor).predict(newdata)

    def _compute_tests(self, level: float) -> tuple[list[str], dict[str, np.ndarray]]:
        """Replace the t tests that fail when `delta` is weak, and add the half-distance."""
        names, tests = super()._compute_tests(level)
        tests = {name: np.append(column, column[:, -1:], axis=1) for name, column in tests.items()}
        p_value, (low, high) = (
            np.atleast_1d(self._default_test.p_value),
            self._find_rate_interval(level),
        )
        p_values: Any = tests["p_value"]
        p_values[:, -3], p_values[:, -2] = p_value, np.maximum(p_values[:, -2], p_value)
        tests["estimate"][:, -1], tests["std_error"][:, -1] = self._half_distance_and_se
        tests["statistic"][:, -1] = tests["p_value"][:, -1] = np.nan
        with np.errstate(divide="ignore"):
            tests["conf_low"][:, -2:] = np.column_stack([low, np.log(2) / high])
            tests["conf_high"][:, -2:] = np.column_stack([high, np.log(2) / np.maximum(low, 0)])
        return [*names, "half_distance"], tests

    @cached_property
    def _rate_intervals(self) -> dict[float, Float[np.ndarray, "2 g"]]:
        return {}

    def _find_rate_interval(self, level: float) -> Float[np.ndarray, "2 g"]:
        """Return the profile interval of `lam`, or its bounds where `delta = 0` is not rejected."""
        if level not in self._rate_intervals:
            t = get_critical_value(self.term_df[:, -1], level)
            is_weak = np.atleast_1d(self._default_test.p_value) > 1 - level
            endpoints = run_in_worker(
                lambda: find_profile_endpoints(
                    self, len(self.terms) - 1, np.where(is_weak, np.nan, t)
                )
            )
            endpoints[:, is_weak] = [self.predictor.lower[-1:], self.predictor.upper[-1:]]
            self._rate_intervals[level] = endpoints
        return self._rate_intervals[level]

    def _get_statistics(self) -> dict[str, np.ndarray]:
        p_value = np.atleast_1d(self._default_test.p_value)
        return super()._get_statistics() | {
            "half_distance": self._half_distance_and_se[0],
            "sup_p_value": p_value,
        }

    def _get_notes(self) -> list[str]:
        if self.sample.groups is None:
            return [
                "The p-value of delta is the sup-test's; lam has a profile interval.",
                *self.notes,
            ]
        rejected_count = np.count_nonzero(self._default_test.p_value <= 0.05)
        return [f"The sup-test rejects delta = 0 at 5% in {rejected_count:,} groups.", *self.notes]


def distance_decay(
    formula: str,
    data: Any,
    distance: str = "D",
    size: str = "U",
    sources: Any = None,
    on: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    vcov: str | None = None,
    cluster: str | Sequence[str] | None = None,
    *,
    lags: int | None = None,
    order: str | None = None,
    df: str = "effective",
    start: Mapping[str, Any] | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> DecayFit:
    """Fit a linear formula plus `delta * exp(-lam * distance) * size`, with `lam >= 0`.

    Starting values are automatic, in any unit of distance.

    Args:
        formula: The linear part, as for `ols`: `"log(Y) ~ log(K) + log(L) | industry"`.
        data: A table with one row per firm, or per firm and period.
        distance: The column of distances to the source.
        size: The column of source sizes.
        sources: A table with one row per pair of firm and source, which then contains `distance`
            and `size`. Each firm's term is the sum over its sources, and zero if it has none.
        on: The key columns that join `sources` to `data`.
        by: The columns whose combinations are fitted separately.
        weights: A column of precision weights.
        vcov: "iid", "HC0" to "HC3" or "NW", as in `ols`.
        cluster: One or two columns, for clustered errors, as in `ols`.
        lags: With `vcov="NW"`, the maximum lag. The default is that of `ols`.
        order: With `vcov="NW"`, the time column. The default is the row order.
        df: "effective" for each estimate's own degrees of freedom under robust errors, or
            "conventional" for rows minus terms, or clusters minus one.
        start: Optional starting values by term name, as in `nls`.
        bounds: `(lower, upper)` by term name. The lower bound of `lam` defaults to 0.
        optimizer: Any optax optimizer. The default is `levenberg_marquardt()`.
        max_steps: The step limit per descent, as in `nls`.
        functions: Additional elementwise functions that the formula may call, by name.

    Returns:
        A `DecayFit` with the terms of `formula`, then `delta` and `lam`.

    Raises:
        ValueError: If only one of `sources` and `on` is given, `sources` has a missing key or
            matches no row, a distance is negative, or a term is named `delta` or `lam`.
        TypeError: If `distance` or `size` is not a column name.

    Example:
        >>> D, U = np.arange(12.0), np.tile([1.0, 2.0, 3.0], 4)
        >>> y = 1 + 2 * np.exp(-0.5 * D) * U + 0.01 * np.cos(3 * D)
        >>> distance_decay("y ~ 1", {"y": y, "D": D, "U": U}).coef.round(1)
        array([1. , 2. , 0.5])
    """
    roles, frame, keys = (
        ColumnRoles.from_arguments(by, weights, cluster, order),
        Frame(data),
        parse_column_names("on", on),
    )
    if (sources is None) == bool(keys):
        raise ValueError("sources= and on= go together: the table of pairs, and its key columns.")
    if not isinstance(distance, str) or not isinstance(size, str):
        raise TypeError(
            "distance= and size= each take the name of a column; got "
            f"{type(distance).__name__} and {type(size).__name__}."
        )
    parsed = roles.parse(formula, frame, [distance, size, *keys])
    covariance = roles.parse_covariance(vcov, lags, df, parsed)

    def fit_model() -> DecayFit:
        table = (
            None if sources is None else Sources.from_table(frame, sources, keys, distance, size)
        )
        if table and table.sourceless_count == len(table.keys):
            raise ValueError(
                f"No row of sources= matches a row of the data on {keys}; check that these "
                "columns have the same type in both."
            )
        if table and table.missing_key_count:
            raise ValueError(
                f"{table.missing_key_count:,} row(s) of sources= have a missing key, so a "
                "firm's sum would be too small. Fill in the keys, or drop those rows."
            )
        inputs = (
            (SOURCE_INDEX,)
            if table
            else (Factor(distance, Name(distance)), Factor(size, Name(size)))
        )
        extended = table.extend_frame(frame)[0] if table else frame
        sample = read_sample(replace(parsed, inputs=inputs), extended, roles, functions or {})
        if table and table.unmatched_warning:
            sample.key_warnings["sources="] = table.unmatched_warning
        if not table:
            check_distances(distance, sample.rows.values[Name(distance)][sample.keep])
        names = [*sample.design.names, "delta", "lam"]
        for name in set(names[:-2]) & {"delta", "lam", "half_distance"}:
            raise ValueError(
                f"The term {name!r} clashes with a decay parameter; rename the column."
            )
        options = NonlinearOptions.from_arguments(
            names, start, _add_decay_bound(bounds or {}), optimizer, max_steps, covariance
        )
        base = fit_curve(sample, Decay(names, inputs, table), options)
        term = f"exp(-lam * {distance}) * {size}"
        notes = [f"The decay term is delta * {f'sum({term})' if table else term}.", *base.notes]
        if table and table.sourceless_count:
            notes.append(f"{table.sourceless_count:,} of {len(table.keys):,} keys have no source.")
        base = replace(
            base, estimator=replace(base.estimator, name="Distance decay"), notes=tuple(notes)
        )
        return DecayFit(
            **{f.name: getattr(base, f.name) for f in fields(base)}, columns=(distance, size)
        )

    result = run_in_worker(fit_model)
    warn_about_fit(result)
    return result


def _add_decay_bound(bounds: Mapping[str, Any]) -> dict[str, Any]:
    """Return `bounds` with `lam >= 0`, unless it already has a lower bound for `lam`."""
    match limits := dict(bounds).get("lam"):
        case None:
            limits = 0, None
        case (None, upper):
            limits = 0, upper
    return {**bounds, "lam": limits}
