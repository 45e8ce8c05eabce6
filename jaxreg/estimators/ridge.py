"""Ridge regression on a data frame."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles, read_sample
from jaxreg.data.problem import check_size
from jaxreg.data.sample import RowValues, Sample
from jaxreg.data.subsets import Subset
from jaxreg.estimators.least_squares import warn_about_fit
from jaxreg.kernels.covariance.scores import Scores
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import group_rows, multiply_by_group, sum_by
from jaxreg.kernels.layouts.packer import TilePacker
from jaxreg.kernels.linalg import get_diagonal
from jaxreg.kernels.ridge_path import RidgeEstimates, RidgePath
from jaxreg.kernels.status import Status
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.results.estimates import Estimates, divide_or_nan, freeze_array
from jaxreg.results.estimator import Estimator
from jaxreg.results.fit import Fit
from jaxreg.results.observations import Means
from jaxreg.results.predictor import LinearPredictor
from jaxreg.results.summary import format_quantiles
from jaxreg.results.tables import GroupValues
from jaxreg.runtime.chunking import collect_items
from jaxreg.runtime.pytrees import select_items
from jaxreg.runtime.threads import map_in_threads, raise_if_cancelled, run_in_worker

MAX_GROUP_VALUES = 5 * 10**8  # rows times terms
_BATCH_VALUES = 1 << 17


@dataclass(frozen=True, eq=False, repr=False)
class RidgeFit(Fit):
    """A penalized `Fit`. Its estimates are biased, so `se` is NaN and `tidy()` has no tests.

    Attributes:
        penalty: The penalty on the standardized coefficients.
        loo_mse: The weighted mean squared error of predicting each row from a fit without it.
        effective_rank: The trace of the hat matrix, which falls as the penalty rises.

    Example:
        >>> fit = ridge("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 4, 8]}, penalty=4)
        >>> fit.penalty, round(fit.effective_rank, 2), list(fit.tidy().columns)
        (4.0, 1.5, ['term', 'estimate'])
    """

    ridge_estimates: RidgeEstimates

    @property
    def penalty(self) -> GroupValues:
        """The penalty on the standardized coefficients."""
        return self._to_public(self.ridge_estimates.penalty)

    @property
    def loo_mse(self) -> GroupValues:
        """The exact leave-one-out error, with the standardization held fixed."""
        return self._to_public(self.ridge_estimates.loo_mse)

    @property
    def effective_rank(self) -> GroupValues:
        """The trace of the hat matrix."""
        return self._to_public(self.ridge_estimates.effective_rank)

    def _select(self, subset: Subset) -> Self:
        selected = select_items(self.ridge_estimates, subset.groups)
        return replace(super()._select(subset), ridge_estimates=selected)

    def _get_notes(self) -> list[str]:
        names, prefix = (
            ("penalty", "effective_rank", "loo_mse"),
            "Median " * bool(self.sample.groups),
        )
        medians = (format_quantiles(getattr(self.ridge_estimates, a), [0.5])[0] for a in names)
        return ["   ".join(f"{prefix}{a}: {text}" for a, text in zip(names, medians, strict=True))]

    def _compute_tests(self, level: float) -> tuple[list[str], dict[str, np.ndarray]]:
        return self.terms, {"estimate": self.estimates.coef}

    def _get_statistics(self) -> dict[str, np.ndarray]:
        names = "penalty", "effective_rank", "loo_mse"
        statistics = {"nobs": self.estimates.nobs, "r2": self.estimates.r2}
        return statistics | {name: getattr(self.ridge_estimates, name) for name in names}


@dataclass(frozen=True, eq=False)
class PenalizedEstimator(Estimator):
    """The `Estimator` of a ridge fit."""

    has_covariance = False

    def predict_observations(self, fit: Any, means: Means, level: float) -> dict[str, Any]:
        """Return the posterior predictive interval under the normal prior that is the penalty."""
        sample, k, result = fit.sample, len(fit.terms), fit.ridge_estimates
        check_size(sample)
        has_intercept, reference = () in sample.design.terms[:1], fit.predictor.reference_row

        def read_centered(rows: RowValues, groups: np.ndarray) -> np.ndarray:
            X = np.empty((k, len(groups)))
            sample.design.write(rows.values, X)
            X[has_intercept:] -= reference[groups, has_intercept:].T
            return X

        kept, count = sample.kept_rows, sample.group_count
        weights = np.ones(len(sample.keep))[kept] * sample.kept_weights
        scores = read_centered(sample.rows, sample.row_groups)[:, kept] * np.sqrt(weights)
        gram = np.nan_to_num(Scores(scores, sample.row_groups[kept], count).sum_outer_products())
        total_weight = sum_by(sample.row_groups[kept], weights, count)[:, None]
        inverse_scales = np.nan_to_num(divide_or_nan(1, np.sqrt(get_diagonal(gram) / total_weight)))
        penalties = np.nan_to_num(result.penalty)[:, None, None] * np.diag(
            np.arange(k) >= has_intercept
        )
        standardized = gram * inverse_scales[:, None] * inverse_scales[..., None]
        inverse = np.linalg.pinv(standardized + penalties, hermitian=True)
        X = read_centered(means.rows, means.groups).T * inverse_scales[means.groups]
        df = fit.estimates.nobs - result.effective_rank
        variance, df = divide_or_nan(result.rss, df)[means.groups], df[means.groups]
        se = np.sqrt(variance * np.vecdot(multiply_by_group(X, inverse, means.groups), X))
        return means._replace(se=se, df=df).add_normal_noise(variance / means.weights, df, level)


def ridge(
    formula: str,
    data: Any,
    penalty: float | str = "loo",
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    *,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> RidgeFit:
    """Fit a ridge regression, or one for each group.

    It minimizes the weighted RSS plus `penalty * sum((coef * scale) ** 2)`, where `scale` is each
    term's standard deviation in its group. The intercept is not penalized.

    Args:
        formula: As for `ols`, without fixed effects. It may have more terms than rows.
        data: A pandas, Polars or Arrow table, or a dict of columns.
        penalty: A non-negative number, or "loo" for each group's best by leave-one-out error.
        by: The columns whose combinations are fitted separately.
        weights: A column of precision weights.
        functions: Additional elementwise functions that the formula may call, by name.

    Returns:
        A `RidgeFit`, with coefficients in the units of the data.

    Raises:
        ValueError: If `penalty` or a column is invalid, or `formula` has fixed effects.

    Example:
        >>> ridge("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 4, 8]}, penalty=4).coef.round(2)
        array([2.35, 1.1 ])
    """
    is_number = isinstance(penalty, Real) and not isinstance(penalty, bool)
    if not (
        0 <= float(penalty) < np.inf if is_number else isinstance(penalty, str) and penalty == "loo"
    ):
        raise ValueError(f'penalty must be "loo" or a finite number, 0 or more; got {penalty!r}.')
    roles, frame = ColumnRoles.from_arguments(by, weights, can_absorb=False), Frame(data)
    if (parsed := roles.parse(formula, frame)).effects:
        raise ValueError("ridge cannot absorb fixed effects; use by=, or C(...) dummies.")
    fit = run_in_worker(
        lambda: _fit_sample(
            read_sample(parsed, frame, roles, functions or {}),
            float(penalty) if is_number else None,
        )
    )
    warn_about_fit(fit)
    return fit


def _fit_groups(
    sample: Sample, penalty: float | None, *, has_intercept: bool
) -> tuple[RidgeEstimates, np.ndarray, np.ndarray]:
    """Return the estimates, row count and status of each group, in batches of similar size."""
    k = len(sample.design.names)
    order, starts, sizes = group_rows(
        len(sample.keep), sample.rows.group, sample.group_count, sample.keep
    )
    if sizes.max() * k > MAX_GROUP_VALUES:
        raise ValueError(
            f"ridge takes at most {MAX_GROUP_VALUES:,} values in a group; got {sizes.max():,} rows "
            f"of {k:,} terms."
        )
    status = np.where(sizes > 0, np.int8(Status.OK), np.int8(Status.NO_DATA))
    status[(sizes == 1) & (penalty is None)] = Status.TOO_FEW_ROWS  # no row is left to validate on

    def fit_batch(groups: np.ndarray) -> tuple[np.ndarray, RidgeEstimates]:
        raise_if_cancelled()
        counts = sizes[groups]
        packer = TilePacker(order, starts[groups] * (counts > 0), counts, max(counts.max(), 1))
        values = packer.pack_columns(sample.write, k + 1, np.float64)[has_intercept:].swapaxes(0, 1)
        weights, magnitudes = packer.pack_weights(sample.weights, np.float64), abs(values).max(2)
        limit = get_tolerances(np.float64).min_sum_of_squares ** 0.5
        is_in_range = (magnitudes == 0) | (magnitudes > limit) & (magnitudes < 1 / limit)
        status[groups[~is_in_range.all(1) & (counts > 0)]] = Status.INVALID_DATA
        values[status[groups] != Status.OK], weights[counts == 0] = 0, 1
        path = RidgePath(values, weights, is_centered=has_intercept)
        return groups, path.fit(
            path.select_penalty() if penalty is None else np.full(len(groups), penalty)
        )

    size_classes = np.ceil(4 * np.log2(sizes + 1))  # the sizes in a class differ by under 20%
    batches = [
        batch
        for groups in (np.flatnonzero(size_classes == value) for value in np.unique(size_classes))
        for batch in np.array_split(
            groups, min(len(groups), sizes[groups].sum() * k // _BATCH_VALUES + 1)
        )
    ]
    estimates: RidgeEstimates = collect_items(map_in_threads(fit_batch, batches), sizes.shape)
    for array in estimates:
        array[status != Status.OK] = np.nan if array.dtype.kind == "f" else 0
    return RidgeEstimates(*map(freeze_array, estimates)), sizes, status


def _fit_sample(sample: Sample, penalty: float | None) -> RidgeFit:
    has_intercept, k = () in sample.design.terms[:1], len(sample.design.names)
    result, sizes, status = _fit_groups(sample, penalty, has_intercept=has_intercept)
    coef: Float[np.ndarray, "g k"] = result.coef
    reference_row = result.x_mean
    if has_intercept:
        coef = np.column_stack([result.y_mean - (coef * reference_row).sum(1), coef])
        reference_row = np.column_stack([np.ones(len(coef)), reference_row])
    zeros, coef_zeros = np.zeros_like(sizes), np.zeros(coef.shape)
    estimates = Estimates(
        coef=coef,
        se=np.broadcast_to(np.nan, coef.shape),
        vcov=np.broadcast_to(np.nan, (len(coef), k, k)),
        nobs=sizes,
        rank=result.rank,
        absorbed_rank=zeros,
        df=zeros,
        rss=result.rss,
        tss=result.tss,
        within_tss=result.tss,
        is_centered=np.full(len(coef), has_intercept),
        status=status,
        concentration=coef_zeros,
        cluster_counts=coef_zeros[:, :0].astype(int),
    )
    no_null_space = np.full(len(coef), -1), np.zeros((0, k, k))
    predictor = LinearPredictor(sample, coef, reference_row, result.y_mean, *no_null_space, None)
    estimator = PenalizedEstimator("Ridge", CovarianceSpec("none", is_conventional=True))
    return RidgeFit(
        estimator,
        "none",
        tuple(sample.design.names),
        sample,
        estimates,
        predictor,
        (),
        result,
    )
