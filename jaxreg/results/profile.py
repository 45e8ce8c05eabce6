"""The endpoints of an interval from the profile of the sum of squares."""

__lazy_modules__ = ["scipy.optimize.elementwise"]

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize.elementwise import find_root

from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.status import Status
from jaxreg.results.estimates import divide_or_nan
from jaxreg.results.estimator import Profiler
from jaxreg.results.fit import Fit

# Trial distances from the estimate, in Wald half-widths. Beyond the last, the profile counts as
# flat.
_TRIAL_DISTANCES = (0.5, 1.1, 1.6, 2.5, 4, 8, 20, 60, 250, 1e3, 1e4, 1e6)
_TRIAL_FRACTIONS_OF_ESTIMATE = (1 / 2, 1 / 6, 1 / 30, 1e-3, 0)
_ROOT_TOLERANCE = 1e-7
_NONFINITE_EXCESS = 1e6  # the profile excess where the model is not finite
_MAX_BRANCH_CHANGES = 8
_BRANCH_TOLERANCE = 1e-3  # of the excess; also the largest relative rounding error of a refit
_MAX_GROWTH = 1e60  # of another parameter; beyond it, the range of floats ends the profile


def find_profile_endpoints(fit: Fit, j: int, t: np.ndarray) -> Float[np.ndarray, "2 g"]:
    """Return both endpoints for parameter `j` in every group, at the critical values `t`."""
    estimates, theta = fit.estimates, fit.predictor.theta
    profiler, se = fit.estimator.make_profiler(fit, j), estimates.se[:, j]
    classical = fit.estimator.linearize(fit).solve(SolveOptions("iid", include_description=True))
    bread = divide_or_nan(classical.se[:, 0, j] ** 2 * classical.df[:, 0], classical.rss[:, 0])
    # A parameter that is on a bound, or has no effect at the optimum, still has a profile.
    dispersion = np.where(se * bread >= 0, se**2 / bread, profiler.dispersion)
    threshold = np.where(estimates.status != Status.NOT_CONVERGED, t**2 * dispersion, np.nan)
    fallback_width = np.where(theta[:, j] != 0, abs(theta[:, j]), profiler.typical_size) / 100
    half_width = np.where(se > 0, t * se, np.where(fallback_width > 0, fallback_width, 1))

    search = _EndpointSearch(profiler, theta, j, threshold, half_width)
    pending = np.flatnonzero(search.threshold > 0)
    for _ in range(_MAX_BRANCH_CHANGES):
        if len(pending):
            pending = search.find_better_branches(search.find_roots(pending))
    search.endpoints[pending] = np.nan
    return np.where((threshold == 0) & (se == 0), theta[:, j], search.endpoints.reshape(2, -1))


class _EndpointSearch:
    """The state of the search for each group's lower endpoint, and then for each upper one.

    Refits follow one branch of the profile from a warm start, which can only overstate the RSS.
    So a multi-start search checks each endpoint, and a lower branch continues from there.
    """

    def __init__(
        self,
        profiler: Profiler,
        theta: np.ndarray,
        j: int,
        threshold: np.ndarray,
        half_width: np.ndarray,
    ) -> None:
        self.profiler, self.group = profiler, np.tile(np.arange(len(theta)), 2)
        side = np.repeat([-1, 1], len(theta))
        self.center, self.unit = theta[self.group, j], side * half_width[self.group]
        self.bound = np.where(side < 0, profiler.lower, profiler.upper)
        self.threshold, self.estimate = threshold[self.group], theta[self.group]
        self.endpoints, self.inside = np.full(len(side), np.nan), np.zeros(len(side))
        self.warm_start = self.estimate.copy()  # the last point inside the interval
        # Whether the nearest refit outside did not converge, or the last inside is unreliable.
        self.is_unconverged, self.is_at_limit = np.zeros((2, len(side)), bool)

    def compute_excess(
        self, distance: np.ndarray, indices: np.ndarray, *, is_search: bool = False
    ) -> np.ndarray:
        """Return a value that is negative inside the interval and nearly linear in `distance`."""
        indices = indices.astype(int)
        start = self.warm_start[indices] * (np.nan if is_search else 1)
        values, threshold = (
            self.center[indices] + self.unit[indices] * distance,
            self.threshold[indices],
        )
        refit = self.profiler.refit(self.group[indices], values, start)
        result = np.sqrt(np.maximum(refit.increase, 0) / threshold) - 1
        is_inside = result < (-_BRANCH_TOLERANCE if is_search else 0)
        # Any low RSS proves that a value is inside, but only a converged minimum proves that it is
        # outside.
        is_outside = (result >= 0) & (result < np.inf) & (not is_search)
        self.is_unconverged[indices[is_outside]] = ~refit.is_converged[is_outside]
        growth = abs(np.log(abs(refit.theta / self.estimate[indices])))
        is_at_limit = ((growth > np.log(_MAX_GROWTH)) & (growth < np.inf)).any(1)
        is_at_limit |= refit.rounding > _BRANCH_TOLERANCE * threshold
        self.is_at_limit[indices[is_inside]] = is_at_limit[is_inside]
        is_warm_start = is_inside & (~refit.is_flat | is_search)
        self.warm_start[indices[is_warm_start]] = refit.theta[is_warm_start]
        return np.where(
            result < np.inf, np.minimum(result, _NONFINITE_EXCESS / 2), _NONFINITE_EXCESS
        )

    def _find_outside_distances(self, indices: Int[np.ndarray, " m"]) -> Float[np.ndarray, " m"]:
        """Step outward, updating `inside`. Return the first distance outside, or NaN."""
        center, unit = self.center[indices], self.unit[indices]
        bound_distance, outside = (
            (self.bound[indices] - center) / unit,
            np.full(len(indices), np.nan),
        )
        # Models often have a pole or a regime change at zero, which a trial step must not cross.
        toward_zero = (-center / unit)[:, None] * (1 - np.array([_TRIAL_FRACTIONS_OF_ESTIMATE]))
        trials = np.hstack(
            [
                np.tile(_TRIAL_DISTANCES, (len(indices), 1)),
                np.where(toward_zero > 0, toward_zero, _TRIAL_DISTANCES[-1]),
            ]
        )
        for trial in np.minimum(np.sort(trials).T, bound_distance):
            if len(pending := np.flatnonzero(np.isnan(outside) & (self.inside[indices] < trial))):
                is_outside = self.compute_excess(trial[pending], indices[pending]) >= 0
                outside[pending[is_outside]] = trial[pending[is_outside]]
                self.inside[indices[pending[~is_outside]]] = trial[pending[~is_outside]]
        return outside

    def find_roots(self, indices: Int[np.ndarray, " m"]) -> Int[np.ndarray, " roots"]:
        """Set the endpoints of `indices` on their current branch; return those that are roots."""
        outside = self._find_outside_distances(indices)
        self.endpoints[indices] = self.bound[indices]
        if not len(indices := indices[outside > 0]):
            return indices
        root = find_root(
            self.compute_excess,
            (self.inside[indices], outside[outside > 0]),
            args=(indices,),
            tolerances=dict.fromkeys(("xatol", "xrtol", "fatol"), _ROOT_TOLERANCE),
        )
        # If the model becomes non-finite, or its arithmetic fails, before the RSS reaches the
        # threshold, no value is rejected.
        has_root = (root.f_bracket[1] < _NONFINITE_EXCESS) & ~self.is_at_limit[indices]
        # At a jump, the search must look at the outer side.
        distance = np.where(abs(root.f_x) < _BRANCH_TOLERANCE, root.x, root.bracket[1])[has_root]
        indices = indices[has_root]
        self.inside[indices] = distance
        values = self.center[indices] + self.unit[indices] * distance
        self.endpoints[indices] = np.where(self.is_unconverged[indices], np.nan, values)
        return indices

    def find_better_branches(self, indices: Int[np.ndarray, " m"]) -> Int[np.ndarray, " better"]:
        """Return those of `indices` whose endpoint is inside the interval on another branch."""
        if not len(indices):
            return indices
        excess = self.compute_excess(self.inside[indices], indices, is_search=True)
        return indices[excess < -_BRANCH_TOLERANCE]
