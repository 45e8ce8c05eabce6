"""The mean-group (Fama-MacBeth) estimator: the average of the groups' coefficients."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.kernels.covariance.reference import compute_bandwidth_ratio, compute_t_df
from jaxreg.kernels.covariance.scores import compute_bartlett_sums
from jaxreg.kernels.covariance.spec import CovarianceSpec, check_lags
from jaxreg.postestimation.pooling.base import Pooled, find_usable_estimates, require_separate_rows
from jaxreg.results.estimates import compute_t_tests, divide_or_nan, freeze_array
from jaxreg.results.fit import Fit
from jaxreg.results.maketables import make_coefficient_table
from jaxreg.results.tables import Table, TextColumn, make_keyed_table


@dataclass(frozen=True, eq=False, repr=False)
class MeanGroup(Pooled):
    """The average coefficients that `mean_group` returns.

    Attributes:
        fit: The grouped fit.
        terms: The names of the coefficients.
        used: A mask, `(groups, terms)`, of the averaged estimates. `left_out` lists the others.
        coef: The unweighted mean of each coefficient over the groups.
        se: The standard errors of `coef`.
        vcov: The covariance matrix of `coef`.
        df: The degrees of freedom of the t tests.

    Example:
        >>> from jaxreg import ols
        >>> data = {"x": [0, 1, 2, 3] * 2, "y": [1, 3, 4, 8, 2, 1, 1, 0], "g": list("aaaabbbb")}
        >>> mean_group(ols("y ~ x", data, by="g")).se.round(2)
        array([0.6, 1.4])
    """

    coef: Float[np.ndarray, " k"]
    se: Float[np.ndarray, " k"]
    vcov: Float[np.ndarray, "k k"]
    df: Float[np.ndarray, " k"]

    def tidy(self, level: float = 0.95) -> Table:
        """Return a row per term, with t tests and intervals at `level`."""
        counts, estimates = self.used.sum(0), self.fit.estimates
        is_exact = not estimates.rss[self.used.any(1)].any() and (estimates.df_resid > 0).any()
        tests = compute_t_tests(
            self.coef[:, None], self.se[:, None], self.df[:, None], level, exact=is_exact
        )
        columns = {"term": TextColumn.cycle(self.terms, 1), **tests, "groups": counts}
        return make_keyed_table(self.fit.sample.backend, {}, columns)

    @property
    def __maketables_coef_table__(self) -> Any:
        return make_coefficient_table(
            self.terms, compute_t_tests(self.coef[None], self.se[None], self.df, 0.95)
        )

    def __maketables_stat__(self, key: str) -> Any:
        return int(self.fit.estimates.nobs[self.used.any(1)].sum()) if key == "N" else None

    @property
    def __maketables_depvar__(self) -> str:
        return self.fit.sample.outcome.text


def mean_group(fit: Fit, lags: int = 0) -> MeanGroup:
    """Average each coefficient, unweighted, over the groups that identify it.

    The standard error comes from the variance of the estimates across groups, so it is valid
    whether or not the true coefficients differ. It assumes that the groups are independent, apart
    from `lags`.

    Args:
        fit: A fit with `by=`.
        lags: If the groups are periods (Fama-MacBeth), the maximum lag of Newey-West errors over
            the groups in time order. The default, 0, treats the groups as independent.

    Returns:
        The mean coefficients and their covariance.

    Raises:
        TypeError: If `fit` is not a single regression fit.
        ValueError: If `fit` has fewer than two groups, or `lags` is negative or not less than the
            number of groups.

    Example:
        >>> from jaxreg import ols
        >>> data = {"x": [0, 1, 2, 3] * 2, "y": [1, 3, 4, 8, 2, 1, 1, 0], "g": list("aaaabbbb")}
        >>> mean_group(ols("y ~ x", data, by="g")).coef.round(2)
        array([1.3, 0.8])
    """
    used = find_usable_estimates(fit, "mean_group")
    require_separate_rows(fit, "mean_group")
    counts, periods = used.sum(0), fit.sample.groups
    if check_lags(lags) >= len(used):
        raise ValueError(f"lags must be fewer than the {len(used):,} periods; got {lags}.")
    time_order = periods.argsort_by_time() if lags and periods else slice(None)
    coef = divide_or_nan(np.where(used, fit.estimates.coef, 0).sum(0), counts)
    deviations = np.where(used, fit.estimates.coef - coef, 0)
    scale = np.sqrt(divide_or_nan(1, counts * (counts - 1.0)))
    (sums,) = compute_bartlett_sums(
        deviations[time_order].T, np.array([len(used)]), np.array([lags])
    )
    vcov = sums * scale * scale[:, None]
    spec = CovarianceSpec(
        "NW" if lags else "iid", is_conventional=fit.estimator.covariance.is_conventional
    )
    df = compute_t_df(spec, compute_bandwidth_ratio(0, lags, counts), counts - 1)
    return MeanGroup(
        fit, fit.terms, used, *map(freeze_array, (coef, np.sqrt(vcov.diagonal()), vcov, df))
    )
