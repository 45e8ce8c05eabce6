"""Moderated sampling covariances, for groups that are too small to estimate them alone."""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from jaxreg.postestimation.pooling.residuals import ResidualBatch, fit_variance_function
from jaxreg.results.estimates import divide_or_nan
from jaxreg.results.fit import Fit
from jaxreg.runtime.threads import map_in_threads, run_in_worker

# The degrees of freedom at which a group's robust covariance gets half the weight.
_HALF_WEIGHT_DF = 100


class ModeratedCovariance(NamedTuple):
    covariance: Float[np.ndarray, "g k k"]
    relative_variance: Float[np.ndarray, " n"]  # per input row, relative to its group


def estimate_moderated_covariance(fit: Fit) -> ModeratedCovariance:
    """Estimate each group's sampling covariance, shrunk toward a model shared by all groups.

    Standard errors from a few rows are often far too small, which would give those groups the most
    weight. So a row's variance is modeled as its group's moderated variance times a shared function
    of its regressors. The weight of a group's robust covariance increases with the group's size.
    """
    if fit.estimator.has_known_variance:
        return ModeratedCovariance(np.nan_to_num(fit.estimates.vcov), np.ones(len(fit.sample.keep)))
    return run_in_worker(lambda: _estimate_moderated_covariance(fit))


def _estimate_moderated_covariance(fit: Fit) -> ModeratedCovariance:
    estimates, problem = fit.estimates, fit.estimator.linearize(fit)
    batches, df = ResidualBatch.partition_groups(fit, problem), np.maximum(estimates.df_resid, 0)

    get_dispersion = partial(fit.estimator.get_dispersion, fit)
    robust_cov = estimates.vcov
    if fit.estimator.covariance.is_rowwise_sandwich:
        fit_variance_function(
            batches, problem, lambda values: _moderate_variances(get_dispersion(values), df, 0)
        )
        robust_cov = np.concatenate(
            [*map_in_threads(ResidualBatch.compute_robust_covariance, batches)]
        )
    unit_cov = np.concatenate([*map_in_threads(ResidualBatch.compute_unit_covariance, batches)])
    variance = get_dispersion(np.concatenate([batch.variance for batch in batches]))

    # The residual variance that the robust covariance implies, in any parameterization.
    is_valid = np.isfinite(estimates.coef) & (np.einsum("gii->gi", unit_cov) > 0)
    pair_mask = is_valid[:, None] & is_valid[..., None]
    scale = np.sqrt(np.where(is_valid, np.einsum("gii->gi", unit_cov), 1))
    scaled_unit_cov, scaled_robust_cov = (
        np.where(pair_mask, values / scale[:, None] / scale[..., None], 0)
        for values in (unit_cov, robust_cov)
    )
    implied_variance = divide_or_nan(
        np.einsum("gij,gji->g", np.linalg.pinv(scaled_unit_cov, hermitian=True), scaled_robust_cov),
        is_valid.sum(1),
    )
    weights = np.maximum(estimates.df, 0) * ((implied_variance > 0) & (variance > 0))
    moderated_variance = _moderate_variances(variance, df, 2)
    scaled_weights = weights / np.fmax(
        moderated_variance, np.median(moderated_variance)
    )  # no group's scale may dominate
    pooled_ratio = (
        np.nansum(implied_variance * scaled_weights) / np.nansum(variance * scaled_weights)
        if weights.any()
        else 1
    )
    robust_weight = (weights / (weights + _HALF_WEIGHT_DF))[:, None, None]
    robust_unit_cov = np.nan_to_num(divide_or_nan(robust_cov, variance[:, None, None]))
    blended_cov = robust_weight * robust_unit_cov + (
        1 - robust_weight
    ) * pooled_ratio * np.nan_to_num(unit_cov)
    relative_variance = np.ones(len(fit.sample.keep))
    for batch in batches:
        relative_variance[batch.rows] = batch.relative_variance
    return ModeratedCovariance(blended_cov * moderated_variance[:, None, None], relative_variance)


def _moderate_variances(
    variance: Float[np.ndarray, " g"], df: np.ndarray, df_offset: int
) -> Float[np.ndarray, " g"]:
    """Shrink `variance` under an inverse chi-square prior fitted to its logarithm (Smyth 2004).

    `df_offset=2` gives the posterior mean, and `df_offset=0` the inverse of the mean precision.
    """
    is_valid = (variance > 0) & (df > 0)
    if is_valid.sum() < 2:
        raise ValueError(
            "Fewer than two groups have a residual variance; pooling needs at least two."
        )
    half_df = df[is_valid] / 2
    log_variances = np.log(variance[is_valid]) - special.digamma(half_df) + np.log(half_df)
    sampling_variance = special.polygamma(1, half_df)
    weights = 1 / (sampling_variance + 0.2)
    mean = np.average(log_variances, weights=weights)
    excess_variance = (log_variances - mean) ** 2 * len(log_variances) / (
        len(log_variances) - 1
    ) - sampling_variance
    grid = np.geomspace(1e4, 0.05, 400)
    half_prior_df = np.interp(
        np.average(excess_variance, weights=weights**2), special.polygamma(1, grid), grid
    )
    prior_variance = np.exp(mean + special.digamma(half_prior_df) - np.log(half_prior_df))
    # A variance of exactly zero comes from ties, and is uninformative about the error variance.
    df = np.where(is_valid, df, 0)
    return (2 * half_prior_df * prior_variance + df * np.where(is_valid, variance, 0)) / np.maximum(
        2 * half_prior_df + df - df_offset, (2 * half_prior_df + df) / 3
    )
