"""Confidence intervals from the profile of the sum of squares."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.kernels.status import JaxregWarning
from jaxreg.postestimation.linearization import require_regression
from jaxreg.results.estimates import freeze_array, get_critical_value
from jaxreg.results.fit import Fit
from jaxreg.results.profile import find_profile_endpoints
from jaxreg.results.report import Report
from jaxreg.results.tables import Table, TextColumn, drop_single_group_axis, make_group_table
from jaxreg.runtime.threads import run_in_worker


@dataclass(frozen=True, eq=False, repr=False)
class ProfileInterval(Report):
    """The interval that `profile_interval` returns. It unpacks as `low, high`.

    Attributes:
        fit: The profiled fit.
        term: The name of the parameter.
        conf_low: The lower endpoint; with `by=`, an array with one entry per group.
        conf_high: The upper endpoint, with the same shape.

    Example:
        >>> from jaxreg import nls
        >>> data = {"dose": [1, 2, 4, 8, 16, 32], "rate": [2.0, 3.4, 4.9, 6.7, 8.0, 8.9]}
        >>> fit = nls("rate ~ top * dose / (half + dose)", data, params=["top", "half"])
        >>> round(profile_interval(fit, "top").conf_high)
        10
    """

    fit: Fit
    term: str
    conf_low: Any
    conf_high: Any

    def __iter__(self) -> Any:
        return iter((self.conf_low, self.conf_high))

    def tidy(self) -> Table:
        """Return a row per group, with `term`, `estimate`, `conf_low` and `conf_high`."""
        low, high = np.atleast_1d(self.conf_low, self.conf_high)
        estimate = self.fit.estimates.coef[:, self.fit.terms.index(self.term)]
        columns = {"estimate": estimate, "conf_low": low, "conf_high": high}
        return make_group_table(
            self.fit.sample, {"term": TextColumn.cycle([self.term], len(low)), **columns}
        )


def profile_interval(fit: Fit, term: str, level: float = 0.95) -> ProfileInterval:
    """Compute a profile confidence interval, refitting the other parameters at each value.

    An endpoint is where the RSS has increased by `(t * sigma) ** 2`, times the ratio of the fit's
    variance of the parameter to the classical one. If the RSS never increases that much, the
    endpoint is the parameter's bound, or infinite.

    Args:
        fit: A nonlinear least-squares fit, such as by `nls`.
        term: The name of a parameter in `fit.terms`.
        level: The confidence level.

    Returns:
        The interval. It is NaN, with a warning, where the fit or a refit failed.

    Raises:
        TypeError: If `fit` is not a single nonlinear fit.
        ValueError: If `term` is not in `fit.terms`, or `level` is not between 0 and 1.

    Example:
        >>> from jaxreg import nls
        >>> data = {"dose": [1, 2, 4, 8, 16, 32], "rate": [2.0, 3.4, 4.9, 6.7, 8.0, 8.9]}
        >>> fit = nls("rate ~ top * dose / (half + dose)", data, params=["top", "half"])
        >>> low, high = profile_interval(fit, "half")
        >>> 3.5 < low < 4 < high < 4.5
        True
    """
    require_regression(fit, "profile_interval")
    if term not in fit.terms:
        raise ValueError(f"The fit has no parameter {term!r}. It has {fit.terms[:30]}.")
    t = get_critical_value(fit.term_df[:, fit.terms.index(term)], level)
    endpoints = run_in_worker(lambda: find_profile_endpoints(fit, fit.terms.index(term), t))
    if nan_count := np.count_nonzero(np.isnan(endpoints).any(0)):
        location = (
            ""
            if fit.sample.groups is None
            else f" in {nan_count:,} of {endpoints.shape[1]:,} groups"
        )
        warnings.warn(
            f"The interval is NaN{location}: the fit did not converge or has no variance, or the "
            "model could not be refitted.",
            JaxregWarning,
            2,
        )
    return ProfileInterval(
        fit,
        term,
        *(drop_single_group_axis(fit.sample, freeze_array(endpoint)) for endpoint in endpoints),
    )
