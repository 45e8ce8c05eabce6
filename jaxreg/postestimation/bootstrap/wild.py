"""The wild cluster bootstrap of t statistics, with the null imposed, and its inversion.

Let the null value be `estimate - shift * unit_variance`. A resample's t statistic then has a
numerator that is linear in `shift` and a squared denominator that is quadratic, so one set of sums
serves every null value.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.kernels import resampling
from jaxreg.postestimation.bootstrap.units import ResamplingUnits, WhitenedUnits
from jaxreg.postestimation.bootstrap.wild_effects import draw_with_effects
from jaxreg.results.fit import Fit
from jaxreg.runtime.progress import Progress

_MAX_ENDPOINT_DISTANCE = 1e6  # in standard errors; a wider interval counts as unbounded
_BISECTION_STEPS = 30


@dataclass(frozen=True, eq=False)
class WildBootstrap:
    numerator: Float[np.ndarray, "2 g k reps"]  # coefficients of 1 and `shift`
    denominator: Float[np.ndarray, "3 g k reps"]  # of 1, `shift` and its square
    variance: Float[np.ndarray, "g k"]  # clustered, without any correction
    unit_variance: Float[np.ndarray, "g k"]
    min_p_value: Float[np.ndarray, "g 1"]  # the probability that all signs are equal

    @staticmethod
    def from_fit(
        fit: Fit, units: ResamplingUnits, reps: int, seed: int, progress: Progress
    ) -> "WildBootstrap":
        problem = fit.estimator.linearize(fit)
        whitened = WhitenedUnits.from_problem(problem, units)
        k = len(fit.terms)
        group_count = len(units.sizes)

        def compute_unit_scores(unit_slice: slice) -> tuple[np.ndarray, np.ndarray]:
            """Return each unit's score at `shift=0` and its derivative, `(2, k, k, units)`.

            Also return their projections on the tested term, `(2, k, units)`.
            """
            products = whitened.compute_cross_products(unit_slice)
            root = whitened.root[whitened.get_group_indices(unit_slice)]
            score_derivative = np.einsum("uji,ilu->jlu", root, products[:, :k])
            scores = np.stack(
                [np.broadcast_to(products[:, k], score_derivative.shape), score_derivative]
            )
            return scores, np.einsum("ujl,ajlu->aju", root, scores)

        def compute_features(unit_slice: slice) -> np.ndarray:
            scores, term_scores = compute_unit_scores(unit_slice)
            return np.concatenate([scores, term_scores[:, :, None] * scores[1]]).reshape(
                4 * k * k, -1
            )

        gram, unit_count = np.zeros((group_count, k, k + 2, k + 2)), int(units.sizes.sum())
        for start in range(0, unit_count, chunk_size := max(1, (1 << 20) // k**3)):
            unit_slice = slice(start, min(start + chunk_size, unit_count))
            scores, term_scores = compute_unit_scores(unit_slice)
            stacked_scores = np.concatenate([scores[1], term_scores.swapaxes(0, 1)], axis=1)
            unit_groups = whitened.get_group_indices(unit_slice)
            group_indices, group_starts = np.unique(unit_groups, return_index=True)
            gram[group_indices] += np.add.reduceat(
                np.einsum("jau,jbu->ujab", stacked_scores, stacked_scores), group_starts
            )

        observed = gram[..., k, k], (whitened.root**2).sum(2), 0.5 ** (units.sizes[:, None] - 1.0)
        if problem.has_unnested_effects:
            sums = draw_with_effects(fit.sample, whitened, reps, seed, progress)
            return WildBootstrap(sums[:2], sums[2:], *observed)
        numerator = np.empty((2, group_count, k, reps))
        denominator = np.empty((3, group_count, k, reps))
        for group_slice, sums in resampling.compute_weighted_sums(
            compute_features, units.sizes, resampling.draw_signs, reps, seed, progress
        ):
            signed_sums, cross_sums = np.split(
                sums.reshape(len(sums), reps, 4, k, k).transpose(2, 0, 3, 1, 4), 2
            )
            numerator[:, group_slice] = np.einsum(
                "agjrl,gjl->agjr", signed_sums, whitened.root[group_slice]
            )
            # A unit's resampled score is its signed score minus the part that the refit explains.
            group_gram = gram[group_slice]
            cross = np.einsum(
                "agjrl,bgjrl->abgjr",
                signed_sums @ group_gram[..., :k, :k] - 2 * cross_sums,
                signed_sums,
            )
            cross += group_gram[..., k:, k:].transpose(2, 3, 0, 1)[..., None]
            denominator[:, group_slice] = cross[0, 0], cross[0, 1] + cross[1, 0], cross[1, 1]
        return WildBootstrap(numerator, denominator, *observed)

    def compute_p_value(self, distance: Float[np.ndarray, "g k"]) -> Float[np.ndarray, "g k"]:
        """Compute the p-value of the null value `estimate - distance`."""
        shift = (distance / self.unit_variance)[..., None]
        a, b = self.numerator
        c, d, e = self.denominator
        observed = (distance**2 / self.variance)[..., None]
        # Equal signs reproduce the sample, which must count as a tie despite rounding.
        is_as_extreme = (a + shift * b) ** 2 >= observed * (c + shift * (d + shift * e)) * (
            1 - 1e-9
        )
        return np.maximum(
            (1 + is_as_extreme.sum(2)) / (1 + is_as_extreme.shape[2]), self.min_p_value
        )

    def find_endpoint_distance(self, side: int, level: float) -> Any:
        """Find by bisection the distance from the estimate to the endpoint on `side` (-1 or 1)."""
        se = np.sqrt(self.variance)
        inside_distance, outside_distance = np.zeros(se.shape), np.ones(se.shape)

        def is_in_confidence_set(distance: np.ndarray) -> np.ndarray:
            return self.compute_p_value(-side * distance * se) > (1 - level) * (1 + 1e-12)

        while (
            is_expanding := is_in_confidence_set(outside_distance)
            & (outside_distance < _MAX_ENDPOINT_DISTANCE)
        ).any():
            inside_distance = np.where(is_expanding, outside_distance, inside_distance)
            outside_distance = np.where(is_expanding, 2 * outside_distance, outside_distance)
        for _ in range(_BISECTION_STEPS):
            midpoint = (inside_distance + outside_distance) / 2
            is_accepted = is_in_confidence_set(midpoint)
            inside_distance = np.where(is_accepted, midpoint, inside_distance)
            outside_distance = np.where(is_accepted, outside_distance, midpoint)
        return np.where(outside_distance < _MAX_ENDPOINT_DISTANCE, outside_distance * se, np.inf)
