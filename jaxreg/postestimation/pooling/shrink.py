"""Empirical-Bayes estimates of each group's coefficients."""

__lazy_modules__ = ["scipy.optimize"]

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize

from jaxreg.postestimation.pooling.base import Pooled, find_usable_estimates
from jaxreg.postestimation.pooling.noise import estimate_moderated_covariance
from jaxreg.results.estimates import compute_t_tests, freeze_array
from jaxreg.results.fit import Fit
from jaxreg.results.tables import Table, TextColumn, make_group_table

_MAX_CONDITION_NUMBER = 1e14


@dataclass(frozen=True, eq=False, repr=False)
class Shrunk(Pooled):
    """The empirical-Bayes estimates that `shrink` returns.

    Attributes:
        fit: The grouped fit.
        terms: The names of the coefficients.
        used: A mask, `(groups, terms)`, of the pooled estimates. `left_out` lists the others.
        coef: The posterior means; NaN where `used` is false.
        se: The posterior standard deviations.
        mean: The mean of the true coefficients across the groups.
        cov: The covariance of the true coefficients, which excludes sampling error.

    Example:
        >>> from jaxreg import ols
        >>> g, x = np.arange(60) // 10, np.arange(60) % 10
        >>> fit = ols("y ~ x", {"g": g, "x": x, "y": g * x + np.sin(np.arange(60))}, by="g")
        >>> shrink(fit).mean[1].round(1).item()
        2.5
    """

    coef: Float[np.ndarray, "g k"]
    se: Float[np.ndarray, "g k"]
    mean: Float[np.ndarray, " k"]
    cov: Float[np.ndarray, "k k"]

    @property
    def groups(self) -> Any:
        """The group keys, in the order of the rows of `coef`."""
        return self.fit.groups

    def tidy(self, level: float = 0.95) -> Table:
        """Return a row per group and term, with posterior intervals at `level`.

        The column `raw` is the fit's estimate.
        """
        df = np.full(len(self.coef), self.used.any(1).sum() - 1)
        tests = compute_t_tests(self.coef, self.se, df[:, None], level)
        del tests["statistic"], tests["p_value"], tests["df"]
        columns = {
            "term": TextColumn.cycle(self.terms, len(df)),
            **tests,
            "raw": self.fit.estimates.coef,
        }
        return make_group_table(self.fit.sample, columns, len(self.terms))


def shrink(fit: Fit) -> Shrunk:
    """Shrink each group's coefficients toward the mean, according to their sampling variance.

    The true coefficient vectors are modeled as multivariate normal across groups, with an estimated
    mean and covariance. All terms are shrunk jointly, so predictions stay coherent.

    Args:
        fit: A fit with `by=`. With k terms, a term needs k + 3 groups that identify it.

    Returns:
        The posterior of each group's coefficients, and the estimated prior.

    Raises:
        TypeError: If `fit` is not a single regression fit.
        ValueError: If there are too few groups, the estimates are nearly collinear, or the estimate
            of the prior covariance does not converge.

    Example:
        >>> from jaxreg import ols
        >>> g, x = np.arange(60) // 10, np.arange(60) % 10
        >>> fit = ols("y ~ x", {"g": g, "x": x, "y": g * x + np.sin(np.arange(60))}, by="g")
        >>> shrink(fit).coef[1:, 1].round()
        array([1., 2., 3., 4., 5.])
    """
    used = find_usable_estimates(fit, "shrink") & ~fit.estimator.get_active_bounds(fit)
    terms = np.flatnonzero(used.any(0))
    used[:, used.sum(0) < len(terms) + 3] = False
    terms, k = np.flatnonzero(used.any(0)), used.shape[1]
    if not len(terms):
        raise ValueError(f"shrink needs at least {k + 3} groups that identify a term.")
    sampling_cov = estimate_moderated_covariance(fit).covariance[:, terms][:, :, terms]
    means, variances, mean, cov = _compute_posterior(
        fit.estimates.coef[:, terms], sampling_cov, used[:, terms]
    )

    coef = np.full(used.shape, np.nan)
    se = np.full(used.shape, np.nan)
    prior = np.full((k + 1, k), np.nan)
    coef[:, terms], se[:, terms] = means, np.sqrt(variances)
    prior[-1, terms], prior[np.ix_(terms, terms)] = mean, cov
    coef[~used] = se[~used] = np.nan
    return Shrunk(fit, fit.terms, used, *map(freeze_array, (coef, se, prior[-1], prior[:-1])))


def _compute_whitening(
    coef: Float[np.ndarray, "g k"],
    sampling_cov: Float[np.ndarray, "g k k"],
    used: Bool[np.ndarray, "g k"],
) -> tuple[Float[np.ndarray, "k k"], Float[np.ndarray, "g k k"]]:
    """Return the inverse whitening transform, and each group's transform of its `used` terms.

    Whitening the centered estimates removes origins and units, and keeps the likelihood well
    conditioned even if only some terms differ between groups.
    """
    is_complete = used.all(1) if used.all(1).any() else used.any(1)
    sampling_variances = np.einsum("gii->gi", sampling_cov[is_complete])
    weights = 1 / (
        sampling_variances
        / np.nanmedian(np.where(sampling_variances > 0, sampling_variances, np.nan), axis=0)
    ).mean(1)
    weights = np.minimum(weights, 1) / len(weights)
    mean_sampling_cov = np.einsum("g,gij->ij", weights, sampling_cov[is_complete])
    std = np.sqrt(mean_sampling_cov.diagonal())
    if not np.linalg.cond(mean_sampling_cov / std / std[:, None]) < _MAX_CONDITION_NUMBER:
        raise ValueError("The estimates are too highly correlated to pool; center the regressors.")
    # Use QR, since forming the scatter matrix would square the condition number.
    rows = np.vstack(
        [np.linalg.cholesky(mean_sampling_cov).T, coef[is_complete] * np.sqrt(weights)[:, None]]
    )
    root, unused_identity = np.linalg.qr(rows / std, "r"), np.eye(len(std)) * ~used[:, None]
    stacked: Any = np.hstack([root * used[:, None], unused_identity])
    group_root: Any = np.linalg.qr(stacked, "r")
    group_root[used.all(1)] = root  # QR may have changed signs
    return (root * std).T, np.linalg.inv(group_root).mT / std * used[:, None]


def _multiply_right(matrices: Float[np.ndarray, "g k k"], matrix: np.ndarray) -> np.ndarray:
    """Compute `matrices @ matrix` in one product."""
    return (matrices.reshape(-1, len(matrix)) @ matrix).reshape(matrices.shape)


def _transform(loading: Float[np.ndarray, "g k k"], matrices: Any, mask: Any) -> np.ndarray:
    """Compute `loading @ matrices @ loading.mT`, where `loading` is the identity outside `mask`."""
    result = np.broadcast_to(matrices, loading.shape).copy()
    result[mask] = loading[mask] @ result[mask] @ loading[mask].mT
    return result


def _compute_posterior(
    coef: Float[np.ndarray, "g k"],
    sampling_cov: Float[np.ndarray, "g k k"],
    used: Bool[np.ndarray, "g k"],
) -> tuple[np.ndarray, ...]:
    """Return the posterior means and variances, and the prior's mean and covariance.

    The prior maximizes the restricted likelihood (REML) times `det(cov) ** 0.5`, a penalty that
    keeps `cov` positive definite.
    """
    pair_mask, identity = used[:, None] & used[..., None], np.eye(used.shape[1])
    center = np.where(used, coef, 0).sum(0) / used.sum(0)
    coef, sampling_cov = np.where(used, coef - center, 0), np.where(pair_mask, sampling_cov, 0)
    unwhitening, whitening = _compute_whitening(coef, sampling_cov, used)
    # `loading` maps a true coefficient vector to the mean of a group's whitened estimates.
    loading, coef = whitening @ unwhitening, np.einsum("gij,gj->gi", whitening, coef)
    sampling_cov = whitening @ sampling_cov @ whitening.mT + identity * ~pair_mask

    is_partial = ~used.all(1)  # the other groups' loading is the identity
    lower, diagonal = np.tril_indices(len(identity)), identity > 0

    def evaluate_likelihood(packed: np.ndarray) -> tuple[Any, ...]:
        """Evaluate at `packed`, the Cholesky factor of `cov` with a log-transformed diagonal."""
        root = np.zeros_like(identity)
        root[lower] = packed
        root[diagonal] = np.exp(root[diagonal])
        marginal = _transform(loading, root @ root.T, is_partial) + sampling_cov
        inverse = np.linalg.inv(marginal)
        precision = _transform(loading.mT, inverse, is_partial)
        mean_cov = np.linalg.inv(precision.sum(0))
        mean = mean_cov @ np.einsum("gji,gj->i", loading, np.einsum("gij,gj->gi", inverse, coef))
        deviations = coef - loading @ mean
        weighted = np.einsum("gij,gj->gi", inverse, deviations)
        log_determinant = np.linalg.slogdet(marginal)[1].sum() - np.linalg.slogdet(mean_cov)[1]
        loss = (log_determinant + np.sum(deviations * weighted)) / 2 - np.log(root[diagonal]).sum()
        scores = np.einsum("gji,gj->gi", loading, weighted)
        return loss, root, precision, mean_cov, mean, scores

    @lru_cache(maxsize=1)  # SciPy requests the loss, gradient and Hessian separately
    def compute_derivatives(*packed: float) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the loss, gradient and Hessian, using the expected information in `cov`."""
        loss, root, precision, mean_cov, _, scores = evaluate_likelihood(np.array(packed))
        cov_gradient = precision.sum(0) - scores.T @ scores
        cov_gradient -= np.tensordot(
            _multiply_right(precision, mean_cov), precision, ((0, 2), (0, 1))
        )
        precision_root = _multiply_right(precision, root)
        hessian = (
            np.einsum("gim,gjn->ijmn", precision, root.T @ precision_root, optimize=True)
            + np.einsum("gin,gmj->ijmn", precision_root, precision_root, optimize=True)
            + np.einsum("im,jn->ijmn", cov_gradient, identity)
        )[lower][:, *lower]
        log_jacobian, is_log_scale = np.where(diagonal, root, 1)[lower], diagonal[lower]
        gradient = (cov_gradient @ root)[lower] * log_jacobian
        hessian = hessian * log_jacobian * log_jacobian[:, None] + np.diag(gradient * is_log_scale)
        return loss, gradient - is_log_scale, hessian

    initial_variances = 0.25 + np.median(coef**2, axis=0)
    initial_log_scales = np.log(initial_variances) / 2
    optimum = minimize(
        lambda packed: compute_derivatives(*packed)[:2],
        np.diag(initial_log_scales)[lower],
        method="trust-exact",
        jac=True,
        hess=lambda packed: compute_derivatives(*packed)[2],
    )
    # The squared Newton decrement: twice the remaining gain in log-likelihood.
    if not abs(optimum.jac @ np.linalg.solve(optimum.hess, optimum.jac)) < 0.01:
        raise ValueError(
            "The spread of the true coefficients (cov) did not converge; fit fewer terms."
        )
    _, root, _, mean_cov, mean, _ = evaluate_likelihood(optimum.x)
    cov = root @ root.T
    gain = np.linalg.solve(loading @ cov @ loading.mT + sampling_cov, loading @ cov).mT
    prior_weight = identity - gain @ loading  # the weight of the prior mean
    # The Joseph form sums semidefinite terms, so no cancellation occurs where `cov` is much larger
    # than `sampling_cov`.
    posterior = prior_weight @ (cov + mean_cov) @ prior_weight.mT + gain @ sampling_cov @ gain.mT
    variances = ((unwhitening @ posterior) * unwhitening).sum(2)
    return (
        center + (mean + np.einsum("gij,gj->gi", gain, coef - loading @ mean)) @ unwhitening.T,
        variances,
        center + unwhitening @ mean,
        unwhitening @ cov @ unwhitening.T,
    )
