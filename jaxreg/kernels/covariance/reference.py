"""The reference distributions of t and F tests, with effective degrees of freedom.

An estimate `sum(a * y)` gives each independent unit (a row or a cluster) a share of
`sum(a**2 / w)`. Its concentration is the sum of the squared shares, and the reciprocal of that is
its effective sample size. Under Newey-West, the concentration is the bandwidth ratio b of Kiefer
and Vogelsang (2005). `docs/inference.md` has the simulations that selected these rules.
"""

__lazy_modules__ = ["scipy.special"]

from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np
import scipy.special
from jaxtyping import Float

from jaxreg.kernels.covariance.spec import CovarianceSpec

# The two-sided 5% critical value of the Bartlett kernel, as a polynomial in b.
_FIXED_B_CRITICAL_VALUE = (-0.5324, 0.4160, 2.9694, NormalDist().inv_cdf(0.975))


def compute_t_df(
    spec: CovarianceSpec, concentration: Float[np.ndarray, "*c"], conventional_df: Any
) -> Float[np.ndarray, "*c"]:
    """Return the degrees of freedom of t tests; at most `conventional_df`, which broadcasts."""
    limit = np.broadcast_to(np.maximum(conventional_df, 0), np.shape(concentration))
    if not spec.has_effective_df:
        return limit.astype(np.float64)
    with np.errstate(divide="ignore"):
        if spec.is_hac:
            inverse_df = np.interp(
                np.polyval(_FIXED_B_CRITICAL_VALUE, concentration), *_tabulate_t_quantiles()
            )
            return np.fmin(1 / inverse_df, limit)
        # A jackknife corrects for leverage. Otherwise, the fit costs a unit in each clustering.
        lost_count = 0 if spec.is_jackknife else 1 + spec.is_two_way
        return np.fmin(np.maximum(1 / concentration - lost_count, 1), limit)


def compute_f_reference(
    spec: CovarianceSpec,
    concentration: Float[np.ndarray, "*c"],
    conventional_df: Any,
    restriction_count: Any,
) -> tuple[Float[np.ndarray, "*c"], Float[np.ndarray, "*c"]]:
    """Return `df` and `scale` such that `scale * F` is distributed as F(restriction_count, df).

    Inverting a noisy covariance inflates F. Hotelling's T-squared distribution allows for that, as
    in Pustejovsky and Tipton (2018), and under Newey-West the approximation of Sun (2014).
    """
    df = compute_t_df(spec, concentration, conventional_df)
    if not spec.has_effective_df or np.all(restriction_count == 1):
        return df, np.ones(df.shape)
    excess_count = np.maximum(restriction_count - 1, 0)
    if spec.is_hac:
        bias = concentration * (1 + 2 / 3 * excess_count)
        with np.errstate(divide="ignore"):
            joint_df = np.maximum(np.fmin(1.5 / concentration, conventional_df) - excess_count, 1)
        scale = 2 / (np.exp(bias) + 1 + bias)
        return np.where(excess_count > 0, joint_df, df), np.where(excess_count > 0, scale, 1)
    if spec.kind == "CR1":
        # Nearly equal clusters have little leverage, so part of the lost cluster is returned.
        with np.errstate(divide="ignore"):
            shortfall = conventional_df + 1 - 1 / concentration
        df = np.fmin(
            df + (excess_count > 0) * np.clip(1 - shortfall / 2, 0, 1),
            np.maximum(conventional_df, 0),
        )
    # HC3's upward bias already offsets half of the inflation.
    lost_count = excess_count / 2 if spec.kind == "HC3" else excess_count
    df = np.maximum(df - lost_count, np.minimum(df, 1))
    return df, np.maximum(df, 1) / (np.maximum(df, 1) + lost_count)


def compute_bandwidth_ratio(
    kernel_concentration: Any, lags: Any, period_count: Any
) -> Float[np.ndarray, "*c"]:
    """Return b, given the sum of the products of the periods' shares under the Bartlett kernel.

    That sum is about `(lags + 1) / period_count` if the shares are spread over time. If it is over
    twice that, the estimate comes from a short span, and b rises toward the span's own ratio.
    """
    ratio = (lags + 1) / np.maximum(period_count, 1)
    return np.minimum(np.maximum(ratio, 2 * kernel_concentration - 3 * ratio), 1)


@cache
def _tabulate_t_quantiles() -> tuple[np.ndarray, np.ndarray]:
    """Return the two-sided 5% critical values of t, and the reciprocals of their df."""
    inverse_df = np.linspace(0, 1, 4097)
    return np.append(
        scipy.special.ndtri(0.975), scipy.special.stdtrit(1 / inverse_df[1:], 0.975)
    ), inverse_df
