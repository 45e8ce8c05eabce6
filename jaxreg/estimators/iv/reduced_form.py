"""The Anderson-Rubin test and its confidence set, which are valid however weak the instruments."""

__lazy_modules__ = ["scipy.special"]

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float

from jaxreg.data.sample import with_columns
from jaxreg.estimators.iv.stages import Stages
from jaxreg.estimators.least_squares import fit_sample
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.results.estimates import compute_f_p_value
from jaxreg.results.fit import Fit

SHAPES = ("interval", "union", "real_line", "empty", "unknown")


class ConfidenceSet(NamedTuple):
    """The hull of each group's set, the widest gap in it, and an index into `SHAPES`."""

    conf_low: Float[np.ndarray, " g"]
    conf_high: Float[np.ndarray, " g"]
    gap_low: Float[np.ndarray, " g"]
    gap_high: Float[np.ndarray, " g"]
    shape: np.ndarray


@dataclass(frozen=True, eq=False)
class ReducedForm:
    """Regressions on the instruments, where the excluded ones explain nothing under the null."""

    stages: Stages
    covariance: CovarianceSpec

    def _regress(self, outcome: np.ndarray) -> tuple[Fit, np.ndarray, np.ndarray]:
        """Return the fit, and the excluded instruments' coefficients and covariance."""
        sample, instruments = self.stages.sample, self.stages.whitened[0]
        names, is_used = list(map(str, range(len(instruments)))), self.stages.excluded[1]
        fit, m = (
            fit_sample(with_columns(sample, names, [*instruments, outcome]), self.covariance),
            is_used.shape[1],
        )
        vcov = np.where(is_used[:, None] & is_used[..., None], fit.estimates.vcov[:, -m:, -m:], 0)
        return fit, np.where(is_used, fit.estimates.coef[:, -m:], 0), vcov

    def _subtract(self, coef: Float[np.ndarray, "g p"]) -> np.ndarray:
        stages = self.stages
        return stages.raw[-1] - (
            stages.raw[stages.endogenous_indices] * coef[stages.sample.row_groups].T
        ).sum(0)

    def _get_reference(self, fit: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the number of restrictions, and the df and scale of their F statistic."""
        (excluded, is_used), sample = self.stages.excluded, self.stages.sample
        count, concentration = is_used.sum(1), np.zeros(len(is_used))
        if self.covariance.has_effective_df:
            columns = excluded[:, sample.kept_rows] * np.sqrt(sample.kept_weights)
            concentration = sample.get_units(self.covariance).compute_joint_concentration(
                list(columns), count
            )
        return count, *fit.compute_reference(concentration, slice(None), count)

    def test(self, null: Float[np.ndarray, "g p"]) -> dict[str, np.ndarray]:
        """Test that the endogenous coefficients equal `null`."""
        fit, coef, vcov = self._regress(self._subtract(null))
        count, df, scale = self._get_reference(fit)
        statistic = _compute_quadratic_form(coef, vcov, count) / count
        return {
            "statistic": statistic,
            "df": count,
            "df_resid": df,
            "p_value": compute_f_p_value(count, df, scale * statistic),
        }

    def find_confidence_set(self, estimate: Float[np.ndarray, " g"], level: float) -> ConfidenceSet:
        """Invert the test for one endogenous term.

        With `b = estimate + unit * t`, the coefficients are `d = a - t * c` and their covariance
        `V` is quadratic in t. The set ends where `critical * V - d d'` is singular, which is a
        quadratic eigenvalue problem.
        """
        stages, estimate = self.stages, np.nan_to_num(estimate)
        residuals, term = (
            self._subtract(estimate[:, None]),
            stages.raw[stages.endogenous_indices[0]],
        )
        (fit, a, constant), (term_fit, c, quadratic) = self._regress(residuals), self._regress(term)
        unit = np.sqrt(fit.estimates.rss / term_fit.estimates.rss)
        c, quadratic = c * unit[:, None], quadratic * unit[:, None, None] ** 2
        linear = (
            self._regress(residuals - term * unit[stages.sample.row_groups])[2]
            - constant
            - quadratic
        )
        count, df, scale = self._get_reference(fit)
        critical = (count * scipy.special.fdtri(count, df, level) / scale)[:, None, None]
        is_valid = np.isfinite(
            _compute_quadratic_form(a, constant, count) + (critical * linear).sum((1, 2))
        )
        is_valid &= np.isfinite(_compute_quadratic_form(c, quadratic, count))

        def outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return left[..., None] * right[:, None]

        identity = np.eye(a.shape[1])
        padding = identity * ~stages.excluded[1][:, None] * fit.estimates.rss[:, None, None]
        zeroth, first, second = (
            np.where(is_valid[:, None, None], matrix, identity)
            for matrix in (
                critical * constant - outer(a, a) + padding,
                critical * linear + outer(a, c) + outer(c, a),
                critical * quadratic - outer(c, c) + padding,
            )
        )
        shift = np.broadcast_to(
            np.hstack([0 * identity, identity]), (len(a), len(identity), 2 * len(identity))
        )
        roots = np.linalg.eigvals(
            np.concatenate([shift, -np.linalg.solve(second, np.concatenate([zeroth, first], 2))], 1)
        )
        roots = np.sort(np.where(roots.imag == 0, roots.real, np.inf), axis=1)
        # The determinant changes its sign at each root, starting from that of the leading matrix.
        is_unbounded = np.linalg.slogdet(second)[0] > 0
        return _describe_set(estimate[:, None] + unit[:, None] * roots, is_unbounded, is_valid)


def _compute_quadratic_form(coef: np.ndarray, vcov: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Return `coef' vcov^+ coef`, or NaN unless `vcov` has `count` positive eigenvalues."""
    eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(vcov))
    is_positive = eigenvalues > 1e-11 * eigenvalues[:, -1:]
    total = ((coef[:, None] @ vectors)[:, 0] ** 2 / np.where(is_positive, eigenvalues, np.inf)).sum(
        1
    )
    return np.where(
        (is_positive.sum(1) == count) & (count > 0) & np.isfinite(vcov).all((1, 2)), total, np.nan
    )


def _describe_set(
    roots: Float[np.ndarray, "g roots"], is_unbounded: Any, is_valid: Any
) -> ConfidenceSet:
    """Summarize the sets that alternate at the sorted `roots`, which are padded with infinity."""
    count, rows = np.isfinite(roots).sum(1), np.arange(len(roots))
    is_gap = (np.arange(roots.shape[1] - 1) % 2 == 0) == is_unbounded[:, None]
    widths = np.where(is_gap & np.isfinite(roots[:, 1:]), np.diff(roots), -1)
    gap, has_gap = widths.argmax(1), widths.max(1) >= 0
    shape = np.select([~is_valid, has_gap, is_unbounded, count == 0], [4, 1, 2, 3], 0)
    hull = np.where(is_unbounded, [[-np.inf], [np.inf]], [roots[:, 0], roots[rows, count - 1]])
    gaps = np.where(shape == 1, [roots[rows, gap], roots[rows, gap + 1]], np.nan)
    low, high = np.where(shape < 3, hull, np.nan)
    return ConfidenceSet(low, high, gaps[0], gaps[1], shape)
