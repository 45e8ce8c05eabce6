"""The estimator protocol: the operations that post-estimation code may request of a fit.

An estimator stores the options of its call, so every refit uses them. `Predictor` is the other
half of the protocol: the fitted mean function.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import Grouping
from jaxreg.results.observations import Means

if TYPE_CHECKING:
    from jaxreg.results.fit import Fit

# Maps a grouping of resampled rows, and the original group index of each resample, to coefficients.
Resampler = Callable[[Grouping, Int[np.ndarray, " resamples"]], Float[np.ndarray, "resamples k"]]


class ProfilePoint(NamedTuple):
    """Refits with one parameter held fixed."""

    theta: Float[np.ndarray, "m k"]
    increase: Float[np.ndarray, " m"]  # of the objective, over its minimum
    rounding: Float[np.ndarray, " m"]  # a bound on the rounding error of `increase`
    is_converged: Bool[np.ndarray, " m"]
    is_flat: Bool[np.ndarray, " m"]  # whether the objective is flat in some other parameter


class Profiler(NamedTuple):
    """A constrained refit for one parameter, with that parameter's bounds and scale."""

    # Arguments: group indices, the parameter's fixed value per group, and starts for all
    # parameters. A start of NaN requests a search.
    refit: Callable[[np.ndarray, np.ndarray, np.ndarray], ProfilePoint]
    lower: float
    upper: float
    typical_size: Float[np.ndarray, " g"]
    dispersion: Float[np.ndarray, " g"]  # the increase at one classical standard error


class Objective(NamedTuple):
    """What a fit minimized, for comparing nested models."""

    value: Float[np.ndarray, " g"]  # on the scale of an RSS
    parameter_count: Float[np.ndarray, " g"]
    loss: Any = "squared"  # equal for comparable fits; None if the loss depends on the residuals
    is_joint: bool = False  # whether only the sums over groups have a meaning


class Whitening(NamedTuple):
    """Orthonormal regressors of all input rows, and the map `root` to the fit's coefficients."""

    columns: Any  # (k, n); may be a SciPy sparse array if there is one group
    root: Float[np.ndarray, "g k k"]
    is_applied: bool = True  # if False, the orthonormal regressors are `root.T @ columns`

    @staticmethod
    def from_problem(problem: LinearProblem) -> "Whitening":
        values, root = problem.whiten()
        return Whitening(values[:-1], root)


@dataclass(frozen=True, eq=False)
class Estimator:
    """The base estimator, which supports a mean function and a covariance but no refit.

    Methods that take a fit must be called on a worker thread.
    """

    name: str  # for display only
    covariance: CovarianceSpec

    has_covariance: ClassVar[bool] = True
    can_linearize: ClassVar[bool] = False  # with `regress` and `make_resampler`
    can_restrict: ClassVar[bool] = True  # if it can linearize, whether it has `linearize_at`
    is_least_squares: ClassVar[bool] = False  # whether scores are residuals times regressors
    is_linear_least_squares: ClassVar[bool] = False  # whether `linearize` is the fit itself

    @property
    def has_known_variance(self) -> bool:
        """Whether the covariance is exact, not estimated from residuals."""
        return False

    def linearize(self, fit: "Fit") -> LinearProblem:
        """Return the regression whose regressors give the bread at the estimate."""
        raise self._make_error("a linearization")

    def linearize_with_effects(self, fit: "Fit") -> LinearProblem:
        """Return `linearize` in a form that absorbs the fit's fixed effects itself."""
        return self.linearize(fit)

    def predict_observations(
        self, fit: "Fit", means: Means, level: float
    ) -> dict[str, Float[np.ndarray, " n"]]:
        """Return `std_error`, `conf_low`, `conf_high` and `df` for new outcomes at `means`."""
        estimates = fit.estimates
        noise = (
            1 if self.has_known_variance else estimates.sigma[means.groups] ** 2
        ) / means.weights
        return means.add_normal_noise(noise, estimates.df_resid[means.groups], level)

    def whiten_regressors(self, fit: "Fit") -> Whitening | None:
        """Return what gives a function of the coefficients its effective degrees of freedom.

        With None, those are approximated from the coefficients'.
        """
        return Whitening.from_problem(self.linearize(fit)) if self.can_linearize else None

    def linearize_at(self, fit: "Fit", index: int, value: float) -> tuple[LinearProblem, Any]:
        """Linearize with coefficient `index` fixed at `value`; also return a mask of usable groups.

        The residuals of the outcome on the other regressors give the restricted scores. A mask of
        None selects every group that has an estimate.
        """
        raise self._make_error("a restricted refit")

    def regress(self, sample: Sample) -> "Fit":
        """Fit a linear model to `sample` with this estimator's loss and covariance."""
        raise self._make_error("a refit")

    def make_resampler(self, fit: "Fit") -> Resampler:
        """Return a refit function, which gives NaN for non-convergence or loss of rank."""
        raise self._make_error("resampling")

    def make_profiler(self, fit: "Fit", index: int) -> Profiler:
        """Return a `Profiler` for parameter `index`."""
        raise TypeError(
            f"profile_interval requires a nonlinear fit; got {self.name}. Use tidy() for intervals."
        )

    def get_objective(self, fit: "Fit") -> Objective:
        raise self._make_error("a comparison of nested fits")

    def get_dispersion(
        self, fit: "Fit", residual_variance: Float[np.ndarray, " g"]
    ) -> Float[np.ndarray, " g"]:
        """Return each group's squared error scale, to which its covariance is proportional."""
        return residual_variance

    def get_active_bounds(self, fit: "Fit") -> Bool[np.ndarray, "g k"]:
        """Return a mask of the coefficients that lie on a bound."""
        return np.zeros(fit.estimates.coef.shape, bool)

    def require_covariance(self, feature: str) -> None:
        """Raise `TypeError`, naming `feature`, if the estimates have no standard errors."""
        if not self.has_covariance:
            raise self._make_error(f"{feature}, since it has no standard errors")

    def _make_error(self, capability: str) -> TypeError:
        return TypeError(f"{self.name} does not support {capability}.")


@dataclass(frozen=True, eq=False)
class AuxiliaryRegression(Estimator):
    """An estimator whose coefficients and covariance come from a linear fit to `sample`."""

    sample: Sample

    def linearize_with_effects(self, fit: "Fit") -> LinearProblem:
        return LinearProblem.from_sample(self.sample)

    def whiten_regressors(self, fit: "Fit") -> Whitening:
        return Whitening.from_problem(self.linearize_with_effects(fit))
