"""Squared residuals in batches of groups, and a variance function of the regressors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.data.problem import LinearProblem
from jaxreg.kernels.covariance.scores import compute_gram_matrices
from jaxreg.kernels.grouping import as_slice, make_group_sum
from jaxreg.kernels.layouts.planner import split_runs
from jaxreg.postestimation.influence import RowInfluence
from jaxreg.results.estimates import divide_or_nan
from jaxreg.results.fit import Fit
from jaxreg.runtime.threads import map_in_threads

_BATCH_ROW_COUNT = 1 << 16
_MIN_ROWS_PER_TERM = 200  # the minimum for fitting a variance function
_SCORING_ITERATIONS = 8
_SCORING_TOLERANCE = 0.01  # the root mean square change in the log variances


class ResidualBatch:
    """The residuals of consecutive groups, with few enough rows to stay in the CPU cache."""

    def __init__(
        self, fit: Fit, problem: LinearProblem, row_influence: RowInfluence, groups: slice
    ) -> None:
        order, starts, sizes = problem.grouping
        self.groups, self.sizes, weights = groups, sizes[groups], fit.sample.weights
        sorted_indices = starts[groups.start] + np.arange(self.sizes.sum())
        self.rows = rows = as_slice(sorted_indices if order is None else order[sorted_indices])
        self.group = np.arange(len(self.sizes)).repeat(self.sizes)
        self._sum_by_group = make_group_sum(self.group, len(self.sizes))
        self.sqrt_weights = 1 if weights is None else np.sqrt(weights[rows], dtype=np.float64)
        self.influence_values = row_influence.influence_values[:, rows] / self.sqrt_weights
        complement = 1 - row_influence.leverage[rows]
        # Rescale to the residual df, since the leverages omit fixed effects if there are several
        # sets.
        df = np.maximum(fit.estimates.df_resid[groups], 0)
        self.leverage_complement = (
            complement * divide_or_nan(df, self._sum_by_group(complement))[self.group]
        )
        self.squared_residuals = (row_influence.residuals[0, rows] * self.sqrt_weights) ** 2
        self.has_residuals = fit.estimates.rss[groups] > 0
        self.used = (self.leverage_complement > 0.2) & self.has_residuals[self.group]
        self.set_relative_variance(np.ones(len(sorted_indices)))

    @staticmethod
    def partition_groups(fit: Fit, problem: LinearProblem) -> list["ResidualBatch"]:
        """Partition the groups of `fit` into batches of about `_BATCH_ROW_COUNT` rows."""
        row_influence, sizes = RowInfluence.from_problem(problem), problem.grouping.sizes
        # With capped costs, an empty group always joins a neighbor.
        runs = split_runs(np.minimum(sizes, _BATCH_ROW_COUNT), _BATCH_ROW_COUNT)
        return list(
            map_in_threads(lambda run: ResidualBatch(fit, problem, row_influence, run), runs)
        )

    def set_relative_variance(self, relative_variance: Float[np.ndarray, " n"]) -> None:
        """Set each row's variance relative to its group's, and update the group variances."""
        # A residual contains its row's error and, through the leverage, the other rows' errors.
        other_rows_variance = divide_or_nan(
            self._sum_by_group(relative_variance)[self.group] - relative_variance,
            self.sizes[self.group] - 1,
        )
        self.relative_variance = relative_variance
        self.expected_squares = self.leverage_complement * (
            self.leverage_complement * relative_variance
            + (1 - self.leverage_complement) * other_rows_variance
        )
        self.variance = (
            divide_or_nan(
                self._sum_by_group(self.squared_residuals),
                self._sum_by_group(self.expected_squares),
            )
            * self.has_residuals
        )

    def compute_unit_covariance(self) -> Float[np.ndarray, "g k k"]:
        """Compute the model-based covariance of the coefficients at a group variance of one."""
        return compute_gram_matrices(
            self.influence_values * np.sqrt(self.relative_variance), self.sizes
        )

    def compute_robust_covariance(self) -> Float[np.ndarray, "g k k"]:
        """Compute an HC2-type covariance; the other HC types are biased in small groups."""
        squares = np.nan_to_num(
            divide_or_nan(self.squared_residuals * self.relative_variance, self.expected_squares)
        )
        return compute_gram_matrices(self.influence_values * np.sqrt(squares), self.sizes)


def fit_variance_function(
    batches: list[ResidualBatch],
    problem: LinearProblem,
    moderate_variances: Callable[[np.ndarray], np.ndarray],
) -> None:
    """Fit the batches' relative variances in place, by gamma regression with Fisher scoring."""
    if sum(batch.used.sum() for batch in batches) < _MIN_ROWS_PER_TERM * problem.source.term_count:
        return
    features = _make_variance_features(batches, problem)
    gram: Any = sum(map_in_threads(lambda b: (features[b] * b.used) @ features[b].T, batches))
    inverse = np.linalg.pinv(gram, rtol=1e-12, hermitian=True)

    def take_scoring_step() -> float:
        variance = moderate_variances(np.concatenate([batch.variance for batch in batches]))

        def compute_score(batch: ResidualBatch) -> np.ndarray:
            expected = batch.expected_squares * variance[batch.groups][batch.group]
            errors = np.where(batch.used, batch.squared_residuals / expected - 1, 0)
            return np.einsum("kn,n", features[batch], errors)

        total_score: Any = sum(map_in_threads(compute_score, batches))
        # Center the errors, so that the step leaves the overall scale to the group variances.
        step = inverse @ (total_score - gram[0] * total_score[0] / gram[0, 0])

        def update_batch(batch: ResidualBatch) -> None:
            change = np.clip(np.einsum("k,kn", step, features[batch]), -1, 1)
            batch.set_relative_variance(batch.relative_variance * np.exp(change))

        list(map_in_threads(update_batch, batches))
        return np.sqrt(step @ gram @ step / gram[0, 0])

    for _ in range(_SCORING_ITERATIONS):
        if take_scoring_step() < _SCORING_TOLERANCE:
            break


def _make_variance_features(
    batches: list[ResidualBatch], problem: LinearProblem
) -> dict[ResidualBatch, Float[np.ndarray, "3k+1 n"]]:
    """Return a constant, X, `abs(X)` and its square root; X is winsorized and median-centered."""

    def read_regressors(batch: ResidualBatch) -> Float[np.ndarray, "k n"]:
        columns = np.empty((problem.source.term_count + 1, len(batch.group)))
        problem.source.write(batch.rows, columns)
        return columns[:-1] * batch.sqrt_weights

    def compute_quantiles(j: int) -> np.ndarray:
        column = np.concatenate([X[j, batch.used] for batch, X in features.items()])
        return np.quantile(column, [0.002, 0.5, 0.998], overwrite_input=True)

    def expand_features(batch: ResidualBatch) -> None:
        X = np.nan_to_num(divide_or_nan(features[batch].clip(low, high) - median, high - low))
        features[batch] = np.vstack([np.ones(X.shape[1]), X, abs(X), np.sqrt(abs(X))])

    features = dict(zip(batches, map_in_threads(read_regressors, batches), strict=True))
    low, median, high = np.array(
        [*map_in_threads(compute_quantiles, range(problem.source.term_count))]
    ).T[..., None]
    list(map_in_threads(expand_features, batches))
    return features
