"""The arrays of a fit, with t tests, p-value adjustment and the delta method."""

__lazy_modules__ = ["scipy.special"]

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import scipy.special
from jaxtyping import Bool, Float, Int

from jaxreg.kernels.linalg import dot, mask_covariance
from jaxreg.kernels.status import Status
from jaxreg.runtime.chunking import map_elementwise

# A variance or eigenvalue below this fraction of its summands' magnitude is mostly rounding error.
CANCELLATION_TOLERANCE = 1e-11
_MIN_INTERPOLATED_COUNT = 10_000
_MIN_INTERPOLATED_DF = 20


def freeze_array(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


class GoodnessOfFit:
    """Statistics derived from the sums of squares and counts that a subclass supplies."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def df_resid(self) -> Int[np.ndarray, " g"]:
        return self.nobs - self.rank - self.absorbed_rank

    @cached_property
    def r2(self) -> Float[np.ndarray, " g"]:
        return freeze_array(1 - divide_or_nan(self.rss, self.tss))

    @cached_property
    def within_r2(self) -> Float[np.ndarray, " g"]:
        return freeze_array(1 - divide_or_nan(self.rss, self.within_tss))

    @cached_property
    def adj_r2(self) -> Float[np.ndarray, " g"]:
        return freeze_array(
            1 - (1 - self.r2) * divide_or_nan(self.nobs - self.is_centered, self.df_resid)
        )

    @cached_property
    def sigma(self) -> Float[np.ndarray, " g"]:
        return freeze_array(np.sqrt(divide_or_nan(self.rss, self.df_resid)))


@dataclass(frozen=True, eq=False)
class Estimates(GoodnessOfFit):
    """Read-only arrays with a leading group axis, of length one without `by=`."""

    coef: Float[np.ndarray, "g k"]
    se: Float[np.ndarray, "g k"]
    vcov: Float[np.ndarray, "g k k"]
    nobs: Int[np.ndarray, " g"]
    rank: Int[np.ndarray, " g"]
    absorbed_rank: Int[np.ndarray, " g"]  # the rank of the fixed effects
    df: Int[np.ndarray, " g"]  # the conventional degrees of freedom of t tests
    rss: Float[np.ndarray, " g"]
    tss: Float[np.ndarray, " g"]
    within_tss: Float[np.ndarray, " g"]  # tss after projecting out the fixed effects
    is_centered: Bool[np.ndarray, " g"]  # whether tss is about the mean
    status: Int[np.ndarray, " g"]
    concentration: Float[np.ndarray, "g k"]  # see `covariance/reference.py`; zero if classical
    cluster_counts: Int[np.ndarray, "g clusterings"]

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                freeze_array(value)

    def replace_covariance(self, vcov: Float[np.ndarray, "g k k"], **changes: Any) -> Self:
        """Return a copy with `vcov`, for the terms that have a standard error already."""
        vcov = np.where(self.se[..., None] == 0, 0, vcov)
        vcov = np.where(np.isnan(self.vcov), np.nan, vcov)
        with np.errstate(invalid="ignore"):
            return replace(self, vcov=vcov, se=np.sqrt(vcov.diagonal(axis1=1, axis2=2)), **changes)

    def remove_dispersion(self) -> Self:
        """Return a copy whose classical covariance takes the residual variance as 1."""
        return self.replace_covariance(self.vcov / self.sigma[:, None, None] ** 2)

    def flag_indefinite(self, matrix: Float[np.ndarray, "g k k"]) -> Self:
        """Return a copy with a status where `matrix`, `vcov` in any basis, is indefinite."""
        eigenvalues = np.linalg.eigvalsh(np.nan_to_num(matrix))
        is_indefinite = eigenvalues[:, 0] < -CANCELLATION_TOLERANCE * eigenvalues[:, -1]
        is_flagged = is_indefinite & (self.status == Status.OK)
        return replace(
            self, status=np.where(is_flagged, np.int8(Status.INDEFINITE_COVARIANCE), self.status)
        )

    def mask_errors(self, mask: Bool[np.ndarray, "g k"], status: Status) -> Self:
        """Return a copy in which the terms in `mask` have no standard error, with `status`."""
        takes_precedence = mask.any(1) & ((self.status == Status.OK) | (self.status > status))
        return replace(
            self,
            se=np.where(mask, np.nan, self.se),
            vcov=mask_covariance(self.vcov, mask),
            status=np.where(takes_precedence, np.int8(status), self.status),
        )


def get_critical_value(df: np.ndarray, level: float) -> np.ndarray:
    """Return two-sided t critical values, with the shape of `df`."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    df = np.asarray(df, np.float64)
    if df.size < _MIN_INTERPOLATED_COUNT or level > 0.9999:
        return scipy.special.stdtrit(df, (1 + level) / 2)
    # The quantile is so smooth in 1 / df that a short series gives every digit, ten times faster.
    series = np.polynomial.Chebyshev.interpolate(
        lambda x: scipy.special.stdtrit(1 / x, (1 + level) / 2), 10, (0, 1 / _MIN_INTERPOLATED_DF)
    )
    is_small = df < _MIN_INTERPOLATED_DF
    values = map_elementwise(series, 1 / np.where(is_small, np.inf, df).ravel()).reshape(df.shape)
    values[is_small] = scipy.special.stdtrit(df[is_small], (1 + level) / 2)
    return values


def compute_f_p_value(count: Any, df: np.ndarray, statistic: np.ndarray) -> np.ndarray:
    """Return the upper tail of F(`count`, `df`), where `df` may be infinite."""
    limit = scipy.special.chdtrc(count, count * statistic)
    return np.where(df == np.inf, limit, scipy.special.fdtrc(count, df, statistic))


def compute_t_tests(
    estimate: np.ndarray,
    se: np.ndarray,
    df: np.ndarray,
    level: float,
    null: Any = 0,
    *,
    exact: Any = False,
) -> dict[str, np.ndarray]:
    """Return the inference columns of `tidy()` for `(g, k)` estimates; `df` broadcasts.

    Where `exact` marks a perfect fit, the statistic is NaN: it could be a ratio of rounding errors.
    """
    margin = get_critical_value(df, level) * se
    statistic = divide_or_nan(estimate - null, np.where(np.reshape(exact, (-1, 1)), 0, se))
    df = np.broadcast_to(np.asarray(df, np.float64), margin.shape)
    tails = map_elementwise(scipy.special.stdtr, df.ravel(), -abs(statistic).ravel())
    return {
        "estimate": estimate,
        "std_error": se,
        "statistic": statistic,
        "p_value": 2 * tails.reshape(statistic.shape),
        "conf_low": estimate - margin,
        "conf_high": estimate + margin,
        "df": df,
    }


def adjust_p_values(p_values: Float[np.ndarray, " m"], method: str) -> Float[np.ndarray, " m"]:
    """Apply the Holm or Benjamini-Hochberg correction. NaN values stay NaN and are not counted."""
    order = np.flatnonzero(~np.isnan(p_values))
    order = order[p_values[order].argsort()]
    ranks, result = np.arange(1, len(order) + 1), np.full(len(p_values), np.nan)
    if str(method).lower() == "holm":
        result[order] = np.maximum.accumulate(p_values[order] * ranks[::-1])
    elif str(method).lower() in ("bh", "fdr_bh"):
        result[order] = np.minimum.accumulate((p_values[order] * len(order) / ranks)[::-1])[::-1]
    else:
        raise ValueError(f'adjust must be "holm" or "bh", not {method!r}.')
    return np.minimum(result, 1)


def adjust_families(
    p_values: Float[np.ndarray, "g k"], method: str, *, is_grouped: bool
) -> Float[np.ndarray, "g k"]:
    """Adjust each column across the groups or, unless `is_grouped`, the single row."""
    return np.apply_along_axis(adjust_p_values, int(not is_grouped), p_values, method)


def compute_delta_errors(
    gradients: Float[np.ndarray, "*c k"], vcov: Float[np.ndarray, "*#c k k"]
) -> Float[np.ndarray, " *c"]:
    """Return the delta-method standard errors `sqrt(g' vcov g)` for each gradient `g`.

    The result is NaN where a nonzero entry of `g` has a NaN variance, or where cancellation leaves
    only rounding error.
    """

    def compute_quadratic_form(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        if matrix.shape[:-2] == (1,):
            return dot(vectors @ matrix[0], vectors)
        return ((vectors[..., None, :] @ matrix)[..., 0, :] * vectors).sum(-1)

    is_undefined = ((gradients != 0) & np.isnan(vcov.diagonal(axis1=-2, axis2=-1))).any(-1)
    vcov = np.nan_to_num(vcov)
    variance, magnitude = (
        compute_quadratic_form(gradients, vcov),
        compute_quadratic_form(abs(gradients), abs(vcov)),
    )
    return np.sqrt(
        np.where(~is_undefined & (variance >= CANCELLATION_TOLERANCE * magnitude), variance, np.nan)
    )


def divide_or_nan(numerator: Any, denominator: np.ndarray) -> np.ndarray:
    """Divide, returning NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)
