"""Standard errors and intervals by resampling."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.kernels.status import JaxregWarning, Status
from jaxreg.postestimation.bootstrap.pairs import draw_by_refitting, draw_by_reweighting
from jaxreg.postestimation.bootstrap.units import ResamplingUnits
from jaxreg.postestimation.bootstrap.wild import WildBootstrap
from jaxreg.postestimation.linearization import require_regression
from jaxreg.results.estimates import divide_or_nan, freeze_array, get_critical_value
from jaxreg.results.fit import Fit
from jaxreg.results.maketables import make_coefficient_table
from jaxreg.results.report import Report
from jaxreg.results.tables import Table, TextColumn, drop_single_group_axis, make_group_table
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.threads import run_in_worker

MAX_DRAWN_VALUES = 5 * 10**8
_METHODS = ("pairs", "cluster", "wild")
_MIN_PERCENTILE_CLUSTERS = 15
# The fraction of resamples that must give an estimate. A term identified by one row gets 63%.
_MIN_FINITE_FRACTION = 0.75


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Report):
    """The resampled coefficients that `bootstrap` returns.

    Attributes:
        fit: The resampled fit.
        method: "pairs", "cluster" or "wild".
        samples: The draws as `(groups, reps, terms)`, with a group axis even without `by=`.
        wild: The sums for inverting the wild bootstrap test, or None for another method.

    Example:
        >>> from jaxreg import ols
        >>> fit = ols("y ~ x", {"x": np.arange(20), "y": np.sin(np.arange(20))})
        >>> bootstrap(fit, reps=99).se.shape
        (2,)
    """

    fit: Fit
    method: str
    samples: Float[np.ndarray, "g reps k"]
    wild: WildBootstrap | None

    @property
    def draws(self) -> Float[np.ndarray, "reps *g k"]:
        """The coefficients of each resample; NaN where it does not identify one."""
        return self.samples[0] if self.fit.groups is None else self.samples.swapaxes(0, 1)

    @property
    def coef(self) -> Float[np.ndarray, "*g k"]:
        """The coefficients of `fit`."""
        return self.fit.coef

    @property
    def se(self) -> Float[np.ndarray, "*g k"]:
        """The standard deviation of the draws; NaN if `fit.se` or over 25% of the draws are."""
        return drop_single_group_axis(self.fit.sample, self._se)

    @cached_property
    def _finite_counts(self) -> np.ndarray:
        return np.isfinite(self.samples).sum(1)

    @cached_property
    def _se(self) -> Float[np.ndarray, "g k"]:
        estimates = self.fit.estimates
        has_enough_draws = self._finite_counts >= _MIN_FINITE_FRACTION * self.samples.shape[1]
        counts = np.where(has_enough_draws & ~np.isnan(estimates.se), self._finite_counts, 0)
        # Subtract the estimate first, so that equal draws give exactly zero.
        deviations = self.samples - estimates.coef[:, None]
        deviations -= divide_or_nan(np.nansum(deviations, 1), counts)[:, None]
        return freeze_array(np.sqrt(divide_or_nan(np.nansum(deviations**2, 1), counts - 1)))

    def tidy(self, level: float = 0.95) -> Table:
        """Return a row per group and term, with bootstrap inference at `level`.

        The columns are those of `Fit.tidy`, with `draws`, the number of finite draws, for `df`.
        """
        terms = TextColumn.cycle(self.fit.terms, len(self.samples))
        columns = {"term": terms, **self._compute_tests(level), "draws": self._finite_counts}
        return make_group_table(self.fit.sample, columns, len(self.fit.terms))

    @property
    def __maketables_coef_table__(self) -> Any:
        if self.fit.sample.groups:
            return None
        return make_coefficient_table(self.fit.terms, self._compute_tests(0.95))

    def __maketables_stat__(self, key: str) -> Any:
        return f"{self.method} bootstrap" if key == "se_type" else self.fit.__maketables_stat__(key)

    @property
    def __maketables_depvar__(self) -> str:
        return self.fit.__maketables_depvar__

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return self.fit.__maketables_fixef_string__

    def _compute_tests(self, level: float) -> dict[str, np.ndarray]:
        coef, se = self.fit.estimates.coef, self._se
        get_critical_value(np.ones(1), level)
        with np.errstate(all="ignore"):
            if self.wild:
                low, high = (
                    coef + side * self.wild.find_endpoint_distance(side, level) for side in (-1, 1)
                )
                p_value = self.wild.compute_p_value(coef)
            else:
                low, high = (
                    self._compute_percentile(probability)
                    for probability in ((1 - level) / 2, (1 + level) / 2)
                )
                tail_count = np.minimum((self.samples <= 0).sum(1), (self.samples >= 0).sum(1))
                p_value = np.minimum(2 * (1 + tail_count) / (1 + self._finite_counts), 1)
        has_test = se > 0
        if self.wild:  # it also tests a term that rests on one cluster, which has no `se`
            has_test |= np.isnan(self.fit.estimates.se) & (self._finite_counts > 0)
        tests = {"p_value": p_value, "conf_low": low, "conf_high": high}
        columns = {
            "estimate": coef,
            "std_error": se,
            "statistic": divide_or_nan(coef, se),
        }
        return columns | {name: np.where(has_test, value, np.nan) for name, value in tests.items()}

    def _compute_percentile(self, probability: float) -> Float[np.ndarray, "g k"]:
        """Interpolate the order statistic of rank `probability * (count + 1)`."""
        index = np.clip(
            probability * (self._finite_counts + 1) - 1, 0, np.maximum(self._finite_counts - 1, 0)
        )[:, None]
        sorted_draws = np.sort(self.samples, axis=1)
        below, above = (
            np.take_along_axis(sorted_draws, round_index(index).astype(int), 1)
            for round_index in (np.floor, np.ceil)
        )
        return (below + (above - below) * (index % 1))[:, 0]


def bootstrap(fit: Fit, reps: int = 999, seed: int = 0, method: str | None = None) -> Bootstrap:
    """Compute bootstrap standard errors and intervals, resampling within each group.

    Args:
        fit: A fit by `ols`, `iv`, `glm`, `nls` or `quantreg`.
        reps: The number of resamples, at least 2.
        seed: A non-negative integer. The same seed and data give the same draws.
        method: "pairs" resamples rows and "cluster" the fit's clusters, for percentile intervals.
            "wild" flips the signs of each cluster's or row's residuals and inverts a t test, which
            is reliable with few clusters. The default is "pairs" or, for a fit with `cluster=`,
            "wild"; for a clustered quantile fit, "cluster".

    Returns:
        The draws, with their standard errors, p-values and intervals.

    Raises:
        TypeError: If `fit` is not a single regression fit.
        ValueError: If `reps` or `seed` is out of range, `method` does not apply to `fit`, or `fit`
            has Newey-West errors, two-way clusters, or fixed effects without clusters.

    Example:
        >>> from jaxreg import ols
        >>> fit = ols("y ~ x", {"x": np.arange(20), "y": np.sin(np.arange(20))})
        >>> bootstrap(fit, reps=99).draws.shape
        (99, 2)
    """
    require_regression(fit, "bootstrap")
    sample, estimates = fit.sample, fit.estimates
    cluster_method = "wild" if fit.estimator.is_least_squares else "cluster"
    method = method or (cluster_method if sample.clusters else "pairs")
    _check_arguments(fit, reps, seed, method)
    units = ResamplingUnits.from_sample(sample, clustered=bool(sample.clusters))
    # With one unit or no residual df, every resample equals the sample or is rank deficient.
    can_resample = (
        (units.sizes > 1)
        & (estimates.df_resid > 0)
        & ~np.isin(estimates.status, (Status.NOT_CONVERGED, Status.WEAK_INSTRUMENTS))
    )

    if method == "cluster" and (units.sizes[can_resample] < _MIN_PERCENTILE_CLUSTERS).any():
        warnings.warn(
            f"With under {_MIN_PERCENTILE_CLUSTERS} clusters, percentile intervals are too "
            "narrow" + '; use method="wild"' * fit.estimator.is_least_squares + ".",
            JaxregWarning,
            2,
        )

    def draw_samples() -> tuple[np.ndarray, WildBootstrap | None]:
        with Progress(reps * len(can_resample), "Resampling") as progress:
            if method != "wild":
                can_reweight = fit.estimator.is_linear_least_squares
                return (draw_by_reweighting if can_reweight else draw_by_refitting)(
                    fit, units, reps, seed, progress
                ), None
            wild = WildBootstrap.from_fit(fit, units, reps, seed, progress)
        # With the null imposed, the test is conservative for a term that rests on one cluster.
        min_variance = 1e-10 * wild.unit_variance * estimates.sigma[:, None] ** 2
        has_test = ~np.isnan(estimates.se) | (wild.variance > min_variance) & bool(sample.clusters)
        shifts = np.where(has_test[:, None], wild.numerator[0].mT, np.nan)
        return estimates.coef[:, None] + shifts, wild

    samples, wild = run_in_worker(draw_samples)
    samples = np.where(
        (estimates.rss == 0)[:, None, None] & np.isfinite(samples), estimates.coef[:, None], samples
    )
    samples[~can_resample] = np.nan
    result = Bootstrap(fit, method, freeze_array(samples), wild)
    if (is_weak := estimates.status == Status.WEAK_INSTRUMENTS).any():
        message = "With the status weak_instruments, the bootstrap is invalid; use anderson_rubin."
        warnings.warn(message, JaxregWarning, 2)
    has_missing_draws = (
        np.isfinite(estimates.coef) & (result._finite_counts < reps) & ~is_weak[:, None]
    )
    if has_missing_draws.any():
        warnings.warn(
            f"For {has_missing_draws.sum():,} of {has_missing_draws.size:,} coefficients, some "
            "resamples gave no estimate, as when they omit a rare level or have too few rows; "
            "tidy() counts those that did.",
            JaxregWarning,
            2,
        )
    return result


def _check_arguments(fit: Fit, reps: Any, seed: Any, method: str) -> None:
    sample = fit.sample
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, not {method!r}.")
    if (
        not all(isinstance(value, int | np.integer) for value in (reps, seed))
        or reps < 2
        or seed < 0
    ):
        raise ValueError(
            "reps must be an integer, 2 or more, and seed a non-negative integer; "
            f"got reps={reps!r}, seed={seed!r}."
        )
    if (
        fit.estimates.coef.size * reps * (6 if method == "wild" else 1) > MAX_DRAWN_VALUES
        or not fit.terms
    ):
        raise ValueError(
            f"reps={reps:,} draws of {fit.estimates.coef.size:,} coefficients are too many: the "
            f"limit is {MAX_DRAWN_VALUES:,} values, and method='wild' stores 6 per draw. "
            "Reduce reps."
            if fit.terms
            else "bootstrap needs a fit with at least one term besides fixed effects."
        )
    if fit.estimator.covariance.is_hac or len(sample.clusters) > 1:
        raise ValueError(
            "bootstrap needs independent rows or one-way clusters; refit without vcov='NW' and "
            "with at most one cluster= column."
        )
    if method == "wild" and not fit.estimator.is_least_squares:
        raise ValueError(
            f'A fit that is not by least squares takes method="pairs" or "cluster"; got {method!r}.'
        )
    if method == "cluster" and not sample.clusters:
        raise ValueError('method="cluster" needs a fit with cluster=.')
    if method == "pairs" and sample.clusters:
        raise ValueError('method="pairs" would ignore the clusters; omit method=.')
    if sample.effects and not sample.clusters:
        raise ValueError(
            "With fixed effects, resample clusters: refit with cluster=, such as the column of a "
            "fixed effect."
        )
