"""The delta method for functions of the coefficients, robust to catastrophic cancellation.

With a timestamp in an interaction, or the cube of a year, a slope's variance is a tiny difference
of huge entries of the covariance matrix. Such a variance is recomputed in orthonormal coordinates,
where no cancellation occurs. So is that of an estimable combination of aliased coefficients.
"""

from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.sample import with_columns
from jaxreg.data.variables import make_row_slices
from jaxreg.kernels.grouping import rank_within_groups
from jaxreg.postestimation.concentration import Concentration
from jaxreg.postestimation.effect_errors import EffectErrors
from jaxreg.results.estimates import CANCELLATION_TOLERANCE, compute_delta_errors
from jaxreg.results.fit import Fit

_MAX_ISOLATED_COUNT = 16  # estimates per group, each of which takes a refit


class DeltaMethod:
    """Delta-method inference for a fit. Call its methods on a worker thread.

    Row i of `gradients` defines a linear combination of the coefficients of group `groups[i]`.
    """

    def __init__(self, fit: Fit) -> None:
        self.fit, self._concentration = fit, Concentration(fit)
        self.effect_errors = EffectErrors(fit)

    def is_identified(
        self, gradients: Float[np.ndarray, "c k"], groups: Int[np.ndarray, " c"]
    ) -> Bool[np.ndarray, " c"]:
        estimates, predictor = self.fit.estimates, self.fit.predictor
        is_fitted, is_missing = ~np.isnan(estimates.rss)[groups], np.isnan(estimates.coef)
        if not is_missing.any():
            return is_fitted
        is_estimable = ~((gradients != 0) & is_missing[groups]).any(1)
        unresolved = np.flatnonzero(~is_estimable)
        is_estimable[unresolved] = predictor.find_estimable(
            gradients[unresolved], groups[unresolved]
        )
        return is_estimable & is_fitted

    def compute_errors(
        self, gradients: Float[np.ndarray, "c k"], groups: Int[np.ndarray, " c"]
    ) -> Float[np.ndarray, " c"]:
        used_gradients, vcov = self._drop_unused_columns(gradients)
        se = compute_delta_errors(used_gradients, vcov if len(vcov) == 1 else vcov[groups])
        failed = np.flatnonzero(np.isnan(se))
        if not len(failed := failed[self._is_recoverable(gradients[failed], groups[failed])]):
            return se
        whitened, _, vcov = self._whiten_gradients(gradients[failed, None], groups[failed])
        se[failed] = compute_delta_errors(whitened[:, 0], vcov)
        norms = np.linalg.norm(whitened[:, 0], axis=1)
        pending = np.flatnonzero(np.isnan(se[failed]) & (norms > 0))
        ranks = rank_within_groups(groups[failed[pending]])
        if ranks.max(initial=0) < _MAX_ISOLATED_COUNT:
            for batch in (pending[ranks == rank] for rank in np.unique(ranks)):
                basis = (whitened[batch] / norms[batch, None, None]).mT
                variance = self._isolate_subspace(basis, groups[failed[batch]])[:, 0, 0]
                se[failed[batch]] = norms[batch] * np.sqrt(variance)
        return se

    def compute_df(
        self,
        gradients: Float[np.ndarray, "c k"],
        groups: Int[np.ndarray, " c"],
        *,
        is_rowwise: bool = False,
    ) -> Float[np.ndarray, " c"]:
        """Return the degrees of freedom of t tests. `is_rowwise` announces many more of them."""
        concentration = self._concentration.compute(gradients, groups, is_rowwise=is_rowwise)
        return self.fit.compute_reference(concentration, groups)[0]

    def compute_f_reference(
        self, jacobian: Float[np.ndarray, "g q k"]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the denominator's degrees of freedom and the scale of each group's F statistic."""
        concentration = self._concentration.compute_joint(jacobian)
        return self.fit.compute_reference(concentration, slice(None), jacobian.shape[1])

    def compute_f_statistic(
        self, distances: Float[np.ndarray, "g q"], jacobian: Float[np.ndarray, "g q k"]
    ) -> Float[np.ndarray, " g"]:
        """Compute each group's F statistic; `distances` are the estimates minus their nulls."""
        q, k = jacobian.shape[1:]
        statistic = compute_quadratic_form(distances, *self._drop_unused_columns(jacobian))
        failed = np.flatnonzero(np.isnan(statistic) & np.isfinite(distances).all(1) & (q <= k))
        is_recoverable = self._is_recoverable(jacobian[failed].reshape(-1, k), failed.repeat(q))
        if len(failed := failed[is_recoverable.reshape(-1, q).all(1)]):
            whitened, rounding_bound, _ = self._whiten_gradients(jacobian[failed], failed)
            basis, r_factor = np.linalg.qr(np.nan_to_num(whitened).mT)
            has_full_rank = (abs(r_factor.diagonal(axis1=1, axis2=2)) > rounding_bound).all(1)
            failed, basis, r_factor = (a[has_full_rank] for a in (failed, basis, r_factor))
            whitened_distances = np.linalg.solve(r_factor.mT, distances[failed, :, None])[..., 0]
            statistic[failed] = compute_quadratic_form(
                whitened_distances, np.eye(q)[None], self._isolate_subspace(basis, failed)
            )
        return statistic

    @cached_property
    def _vcov(self) -> Float[np.ndarray, "g k k"]:
        return self.fit.predictor.adjust_covariance(self.fit.estimates.vcov)

    def _drop_unused_columns(
        self, gradients: Float[np.ndarray, "*c k"]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradients and covariances without the columns where all gradients are 0."""
        used_columns = np.flatnonzero(gradients.any(tuple(range(gradients.ndim - 1))))
        return gradients[..., used_columns], self._vcov[:, used_columns[:, None], used_columns]

    def _is_recoverable(self, gradients: np.ndarray, groups: np.ndarray) -> Bool[np.ndarray, " c"]:
        """Return whether orthonormal coordinates can give each combination a standard error."""
        fit, estimates = self.fit, self.fit.estimates
        if not fit.estimator.can_linearize or not fit.sample.has_rows:
            return np.zeros(len(groups), bool)
        lacks_se = np.isfinite(estimates.coef[groups]) & np.isnan(estimates.se[groups])
        # In a linear model, what lacks a variance can cancel, as a baseline of one row does.
        can_cancel = fit.predictor.is_linear & (np.count_nonzero(gradients, axis=1) > 1)
        is_valid = np.isfinite(gradients).all(1) & (
            can_cancel | ~((gradients != 0) & lacks_se).any(1)
        )
        is_valid &= (estimates.df[groups] > 0) & (estimates.rss[groups] > 0)
        return is_valid & self.is_identified(gradients, groups)

    def _whiten_gradients(self, gradients: Float[np.ndarray, "c q k"], groups: np.ndarray) -> tuple:
        """Return the gradients, rounding bounds and covariances in orthonormal coordinates."""
        root, vcov = (
            matrices if len(matrices) == 1 else matrices[groups]
            for matrices in self._whitened_model
        )
        whitened = gradients @ root
        rounding_bound = CANCELLATION_TOLERANCE * np.linalg.norm(abs(gradients) @ abs(root), axis=2)
        whitened[np.linalg.norm(whitened, axis=2) <= rounding_bound] = np.nan
        return whitened, rounding_bound, vcov

    @cached_property
    def _whitened_rows(self) -> tuple[Float[np.ndarray, "k+1 n"], Float[np.ndarray, "g k k"]]:
        return self.fit.estimator.linearize(self.fit).whiten()

    @cached_property
    def _whitened_model(self) -> tuple[Float[np.ndarray, "g k k"], Float[np.ndarray, "g k k"]]:
        """The map from orthonormal coordinates to coefficients, and the covariance in them."""
        columns, root = self._whitened_rows
        return root, self._regress(list(columns))

    def _regress(self, columns: list[np.ndarray]) -> Float[np.ndarray, "g k k"]:
        fit = self.fit
        return fit.estimator.regress(with_columns(fit.sample, fit.terms, columns)).estimates.vcov

    def _isolate_subspace(
        self, basis: Float[np.ndarray, "c k q"], groups: Int[np.ndarray, " c"]
    ) -> Float[np.ndarray, "c q q"]:
        """Return the covariance along the orthonormal, whitened `basis` of distinct `groups`.

        A refit has that subspace as its last `q` terms, so their variances are defined whatever
        those of the other terms are.
        """
        (columns, root), (_, k, q) = self._whitened_rows, basis.shape
        # The eigenvalues are 0 for an aliased column, 2 in the subspace, and otherwise 1.
        matrices = np.eye(k) * root.any(1)[:, None]
        matrices[groups] += basis @ basis.mT
        eigenvalues, rotation = np.linalg.eigh(matrices)
        rotation *= eigenvalues[:, None] > 0.5
        rotated, row_groups = np.empty_like(columns[:-1]), self.fit.sample.row_groups
        for rows in make_row_slices(len(row_groups), k * k):
            operands: Any = columns[:-1, rows], rotation[row_groups[rows]]
            rotated[:, rows] = np.einsum("in,nij->jn", *operands)
        vcov = self._regress([*rotated, columns[-1]])[groups, -q:, -q:]
        coordinates = basis.mT @ rotation[groups, :, -q:]
        return coordinates @ vcov @ coordinates.mT


def compute_quadratic_form(
    distances: Float[np.ndarray, "g q"],
    jacobian: Float[np.ndarray, "g q k"],
    vcov: Float[np.ndarray, "#g k k"],
) -> Float[np.ndarray, " g"]:
    """Compute `d' (J V J')^-1 d / q`; NaN where `J V J'` is numerically singular."""
    se = compute_delta_errors(jacobian, vcov[:, None])
    se = np.where(se > 0, se, np.nan)
    correlation = jacobian @ np.nan_to_num(vcov) @ jacobian.mT / se[:, None] / se[..., None]
    eigenvalues, eigenvectors = np.linalg.eigh(np.where(np.isfinite(correlation), correlation, 0))
    statistic = (((distances / se)[:, None] @ eigenvectors)[:, 0] ** 2 / eigenvalues).mean(1)
    return np.where(eigenvalues[:, 0] > CANCELLATION_TOLERANCE, statistic, np.nan)
