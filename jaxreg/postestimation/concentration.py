"""The concentration of functions of the coefficients, which sets their degrees of freedom.

In whitened coordinates, an estimate with unit direction u gives a row q the share `(q @ u)**2` of
its variance. `kernels/covariance/reference.py` defines the concentration of these shares.
"""

import threading
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxreg.kernels.covariance.scores import Units
from jaxreg.kernels.grouping import as_slice, multiply_by_group, rank_within_groups
from jaxreg.kernels.linalg import dot
from jaxreg.results.estimator import Whitening
from jaxreg.results.fit import Fit
from jaxreg.runtime.buffers import allocate_aligned

_MAX_DIRECT_COUNT = 64  # estimates per group, each of which takes a pass over the rows
_MAX_MOMENT_VALUES = 10**8
_MAX_MOMENT_PRODUCTS = 10**10


class RowShares:
    """The whitened regressors of the fitted rows, times the square roots of the weights."""

    def __init__(self, fit: Fit, whitening: Whitening) -> None:
        sample, (regressors, self.root, self.is_whitened) = fit.sample, whitening
        self.units: Units = sample.get_units(fit.estimator.covariance)
        self.regressors = regressors if sample.keep.all() else regressors[:, sample.keep]
        if sample.weights is not None:
            self.regressors = self.regressors * np.sqrt(sample.kept_weights)

    def project(self, directions: Float[np.ndarray, "g k"]) -> Float[np.ndarray, " n"]:
        """Return each row's coordinate along its group's direction."""
        if not self.is_whitened:
            directions = (self.root @ directions[..., None])[..., 0]
        if scipy.sparse.issparse(self.regressors):
            return directions[0] @ self.regressors
        if len(directions) == 1:  # not BLAS, whose threads would busy-wait beside XLA's
            return np.einsum("k,kn->n", directions[0], self.regressors)
        return np.einsum("nk,kn->n", directions.take(self.units.group, 0), self.regressors)

    def compute_joint_concentration(
        self, basis: Float[np.ndarray, "g k q"]
    ) -> Float[np.ndarray, " g"]:
        """Return the concentration of a joint test on the nonzero, orthonormal columns of `basis`.

        Its reciprocal is the degrees of freedom of the Wishart distribution that has the total
        variance of the estimated covariance (Pustejovsky and Tipton 2018).
        """
        columns = [self.project(column) for column in basis.transpose(2, 0, 1)]
        return self.units.compute_joint_concentration(columns, basis.any(1).sum(1))


class Concentration:
    """Concentrations of linear combinations of a fit's coefficients. Use it on worker threads.

    Row i of `gradients` defines a combination of the coefficients of group `groups[i]`.
    """

    def __init__(self, fit: Fit) -> None:
        self.fit, self._lock = fit, threading.RLock()
        self._moments: dict[bytes, Any] = {}

    @cached_property
    def _whitened(self) -> tuple[RowShares, Float[np.ndarray, "g k k"]] | None:
        fit = self.fit
        whitened = fit.estimator.whiten_regressors(fit) if fit.sample.has_rows else None
        return whitened and (RowShares(fit, whitened), whitened.root)

    def _get_whitened(self) -> tuple[RowShares, Float[np.ndarray, "g k k"]] | None:
        with self._lock:
            return self._whitened

    def compute(
        self,
        gradients: Float[np.ndarray, "c k"],
        groups: Int[np.ndarray, " c"],
        *,
        is_rowwise: bool,
    ) -> Float[np.ndarray, " c"]:
        """Return each combination's concentration. `is_rowwise` announces many more of them."""
        if not self.fit.estimator.covariance.has_effective_df:
            return np.zeros(len(groups))
        if shared := self.fit.get_shared_designs():
            keys = np.column_stack([shared[1][groups], np.nan_to_num(gradients)])
            keys, inverse = np.unique(keys, return_inverse=True, axis=0)
            designs = keys[:, 0].astype(int)
            return Concentration(shared[0]).compute(keys[:, 1:], designs, is_rowwise=is_rowwise)[
                inverse
            ]
        is_used = (gradients != 0) & np.isfinite(gradients)
        used = np.flatnonzero(is_used.any(0))
        gradients = gradients[:, used]
        is_mixed = (is_used.sum(1) > 1) & np.isfinite(gradients).all(1)
        if not is_mixed.any() or (whitened := self._get_whitened()) is None:
            return self._approximate(gradients, used, groups)
        result, mixed = np.empty(len(groups)), np.flatnonzero(is_mixed)
        result[~is_mixed] = self._approximate(gradients[~is_mixed], used, groups[~is_mixed])
        (rows, root), gradients, groups = whitened, gradients[as_slice(mixed)], groups[mixed]
        if not is_rowwise and (ranks := rank_within_groups(groups)).max() < _MAX_DIRECT_COUNT:
            directions = _normalize(multiply_by_group(gradients, root[:, used], groups))
            for rank in range(ranks.max() + 1):
                selected, group_directions = ranks == rank, np.zeros(root.shape[:2])
                group_directions[groups[selected]] = directions[selected]
                shares = np.square(rows.project(group_directions))[None]
                result[mixed[selected]] = rows.units.compute_concentration(shares)[
                    groups[selected], 0
                ]
        elif (moments := self._get_moments(used)) is not None:
            # The concentration is a quartic form in the direction.
            to_subspace, meats = moments
            directions = _normalize(multiply_by_group(gradients, to_subspace, groups))
            i, j = np.triu_indices(len(used))
            factors = np.where(i == j, 1, 2)
            pairs = _multiply_pairs(directions.T).T
            squares = [
                dot(multiply_by_group(pairs, meat * np.outer(factors, factors), groups), pairs)
                for meat in meats
            ]
            result[mixed] = rows.units.combine_squares([a[:, None] for a in squares], groups)[:, 0]
        else:
            result[mixed] = self._approximate(gradients, used, groups)
        return result

    def compute_joint(self, jacobian: Float[np.ndarray, "g q k"]) -> Float[np.ndarray, " g"]:
        """Return the concentration of each group's joint test."""
        (group_count, q, k), groups = jacobian.shape, np.arange(len(jacobian))
        if (shared := self.fit.get_shared_designs()) and (jacobian == jacobian[:1]).all():
            repeated = jacobian[: shared[0].sample.group_count]
            return Concentration(shared[0]).compute_joint(repeated)[shared[1]]
        has_effective_df = self.fit.estimator.covariance.has_effective_df
        if has_effective_df and 1 < q <= k and (whitened := self._get_whitened()) is not None:
            rows, root = whitened
            directions = _normalize(np.nan_to_num(jacobian) @ root)
            return rows.compute_joint_concentration(np.linalg.qr(np.nan_to_num(directions).mT)[0])
        single = self.compute(jacobian.reshape(-1, k), groups.repeat(q), is_rowwise=False)
        return single.reshape(group_count, q).max(1)

    def _approximate(
        self, gradients: Float[np.ndarray, "c used"], used: np.ndarray, groups: np.ndarray
    ) -> Float[np.ndarray, " c"]:
        """Average the coefficients' concentrations, weighted by their parts of the variance."""
        estimates = self.fit.estimates
        se, concentration = (a[:, used][groups] for a in (estimates.se, estimates.concentration))
        weights = np.square(gradients * np.where(se > 0, se, 1))
        weights /= weights.sum(1, keepdims=True)
        return np.where(weights > 0, weights * concentration, 0).sum(1)

    def _get_moments(self, used: Int[np.ndarray, " used"]) -> Any:
        """Return the map to the `used` coefficients' whitened subspace, and its fourth moments.

        Return None if they would take too much time or memory.
        """
        with self._lock:
            if used.tobytes() not in self._moments:
                self._moments[used.tobytes()] = self._compute_moments(used)
            return self._moments[used.tobytes()]

    def _compute_moments(self, used: Int[np.ndarray, " used"]) -> Any:
        assert self._whitened is not None
        (rows, root), pair_count = self._whitened, len(used) * (len(used) + 1) // 2
        value_count = max(len(rows.units.group), len(root) * pair_count) * pair_count
        if value_count > _MAX_MOMENT_VALUES or value_count * pair_count > _MAX_MOMENT_PRODUCTS:
            return None
        basis, r_factor = np.linalg.qr(root[:, used].mT)
        columns = np.stack([rows.project(column) for column in basis.transpose(2, 0, 1)])
        return r_factor.mT, rows.units.compute_meats(_multiply_pairs(columns))


def _multiply_pairs(columns: Float[np.ndarray, "k n"]) -> Float[np.ndarray, "pairs n"]:
    """Return the products of the pairs of `columns`, in the order of `np.triu_indices`."""
    columns, indices = np.ascontiguousarray(columns), np.transpose(np.triu_indices(len(columns)))
    products = allocate_aligned((len(indices), columns.shape[1]), np.float64)
    for product, (i, j) in zip(products, indices, strict=True):
        np.multiply(columns[i], columns[j], out=product)
    return products


def _normalize(vectors: Float[np.ndarray, "*c k"]) -> Float[np.ndarray, "*c k"]:
    return vectors / np.sqrt(dot(vectors, vectors))[..., None]
