"""Intervals for new observations, given estimated means and a model of the noise."""

__lazy_modules__ = ["scipy.stats"]

from typing import Any, NamedTuple

import numpy as np
import scipy.stats
from jaxtyping import Float, Int

from jaxreg.data.sample import RowValues, Sample
from jaxreg.kernels.grouping import sum_by
from jaxreg.results.estimates import divide_or_nan, get_critical_value


class Means(NamedTuple):
    """The estimated means of some rows. Each method returns the inference columns of a table."""

    estimate: Float[np.ndarray, " n"]
    se: Float[np.ndarray, " n"]
    df: Float[np.ndarray, " n"]
    groups: Int[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"]
    rows: RowValues

    def add_normal_noise(self, variance: Any, residual_df: Any, level: float) -> dict[str, Any]:
        """Return t intervals, with Satterthwaite's degrees of freedom."""
        total, limit = (
            self.se**2 + variance + 0 * self.estimate,
            np.where(self.df == np.inf, np.inf, residual_df),
        )
        share = np.where(total > 0, variance / total, 1)
        df = np.minimum(1 / ((1 - share) ** 2 / self.df + share**2 / limit), limit)
        margin = get_critical_value(df, level) * np.sqrt(total)
        return _make_columns(total, self.estimate - margin, self.estimate + margin, df)

    def add_positive_noise(
        self, sample: Sample, fitted: Any, residual_df: Any, power: int, level: float
    ) -> dict[str, Any]:
        """Return negative binomial or gamma quantiles.

        The variance is the mean to `power`, times the Pearson dispersion of the `fitted` values.
        """
        kept, mean = sample.kept_rows, self.estimate
        y, fitted = sample.compute_outcomes()[kept], fitted[kept]
        squares = sample.kept_weights * divide_or_nan((y - fitted) ** 2, fitted**power)
        pearson = sum_by(sample.row_groups[kept], squares, sample.group_count)
        dispersion = divide_or_nan(pearson, residual_df)[self.groups]
        total = self.se**2 + dispersion * mean**power / self.weights
        if power == 1 and not (y % 1).any():
            total = np.maximum(total, mean * (1 + 1e-9))
            distribution = scipy.stats.nbinom(mean**2 / (total - mean), mean / total)
        else:
            distribution = scipy.stats.gamma(mean**2 / total, scale=total / mean)
        low, high = distribution.interval(level)
        return _make_columns(total, low, high, np.full(len(mean), np.nan))

    def add_binary_noise(self, level: float) -> dict[str, Any]:
        """Return the quantiles of outcomes that are zero or one."""
        mean = self.estimate + 0 * self.se
        low, high = scipy.stats.bernoulli(mean).interval(level)
        return _make_columns(mean * (1 - mean), low, high, np.full(len(mean), np.nan))


def _make_columns(variance: Any, low: Any, high: Any, df: Any) -> dict[str, Any]:
    return {"std_error": np.sqrt(variance), "conf_low": low, "conf_high": high, "df": df}
