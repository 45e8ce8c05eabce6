"""The F test of a fit against a larger one that nests it."""

import warnings
from typing import Any

import numpy as np

from jaxreg.kernels.grouping import sum_by
from jaxreg.kernels.status import JaxregWarning, Status
from jaxreg.postestimation.delta_method import DeltaMethod
from jaxreg.results.estimates import compute_f_p_value, divide_or_nan
from jaxreg.results.estimator import Objective
from jaxreg.results.fit import Fit
from jaxreg.results.tables import Table, make_group_table, make_keyed_table
from jaxreg.runtime.threads import run_in_worker

_ROUNDING_TOLERANCE = 1e-9  # relative; a larger model may seem to fit worse by this much


def compare_nested_fits(small: Fit, large: Fit) -> Table:
    """Return a test per group or, if the fits do not separate the same groups, a joint one."""
    objectives = _get_comparable_objectives(small, large)
    is_joint = any(o.is_joint for o in objectives) or not _has_same_groups(small, large)
    is_plain = large.estimator.covariance.is_classical and (
        objectives[1].loss == "squared" or large.estimator.has_known_variance
    )
    if is_joint and not is_plain:
        raise ValueError(
            "A joint test across groups needs the classical covariance and no robust loss; got "
            f"{large.vcov_type} errors. Refit with vcov='iid', or use homogeneity."
        )
    columns = []
    for fit, objective in zip((small, large), objectives, strict=True):
        status = fit.estimates.status
        value = np.where(status == Status.NOT_CONVERGED, np.nan, objective.value)
        values = np.stack([value, fit.estimates.nobs - objective.parameter_count])
        columns.append(
            values[:, status != Status.NO_DATA].sum(1, keepdims=True) if is_joint else values
        )
    (small_value, small_df), (large_value, large_df) = columns
    count, df = np.rint(small_df - large_df), np.rint(large_df)
    if not (count > 0).any():
        raise ValueError(
            "The second fit must have more parameters than the first; they have "
            f"{small.terms[:30]} and {large.terms[:30]}."
        )
    reduction = small_value - large_value
    is_nested = reduction >= -_ROUNDING_TOLERANCE * small_value
    statistic = divide_or_nan(np.where(is_nested, np.maximum(reduction, 0), np.nan), count)
    scale = np.ones(len(df))
    if large.estimator.has_known_variance:
        df = np.full(len(df), np.inf)
    elif is_plain:
        statistic = divide_or_nan(statistic, divide_or_nan(large_value, df))
    else:
        precision, df, scale = run_in_worker(lambda: _weigh_restrictions(small, large, count))
        statistic = statistic * precision
    if nan_count := np.count_nonzero(np.isnan(statistic)):
        warnings.warn(
            f"{nan_count:,} of {len(df):,} tests are NaN: a fit did not converge, the larger model "
            "fits worse and so is not nested, or it lacks the standard errors for a robust test.",
            JaxregWarning,
            3,
        )
    result = {
        "rss_small": small_value,
        "rss_large": large_value,
        "df": count,
        "df_resid": df,
        "statistic": statistic,
        "p_value": compute_f_p_value(count, df, scale * statistic),
    }
    if is_joint:
        return make_keyed_table(large.sample.backend, {}, result)
    return make_group_table(large.sample, result)


def _get_comparable_objectives(small: Fit, large: Fit) -> list[Objective]:
    for fit in (small, large):
        if not isinstance(fit, Fit):
            raise TypeError(f"anova compares two fits by ols or nls; got {type(fit).__name__}.")
    objectives = [fit.estimator.get_objective(fit) for fit in (small, large)]
    if objectives[0].loss != objectives[1].loss or objectives[0].loss is None:
        raise ValueError(
            "Both fits need the same loss and, if it is robust, the same explicit loss_scale=; "
            f"got {small.estimator.name!r} and {large.estimator.name!r}."
        )
    first, second = (
        np.where(sample.keep, [sample.compute_outcomes(), sample.keep * sample.row_weights], 0)
        for sample in (small.sample, large.sample)
    )
    if not np.array_equal(first, second):
        raise ValueError(
            "Both fits need the same rows in the same order, outcome and weights; they have "
            f"{small.estimates.nobs.sum():,} and {large.estimates.nobs.sum():,} rows of "
            f"{small.sample.outcome.text} and {large.sample.outcome.text}."
        )
    return objectives


def _has_same_groups(small: Fit, large: Fit) -> bool:
    return np.array_equal(small.sample.row_groups, large.sample.row_groups)


def _weigh_restrictions(small: Fit, large: Fit, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the reciprocal of the error variance along the restrictions, and their F reference.

    The restrictions are the directions of the larger Jacobian that the smaller one lacks.
    """
    sample, k, count = large.sample, len(large.terms), len(large.terms) - len(small.terms)
    if count < 1 or not np.array_equal(
        small.estimates.absorbed_rank, large.estimates.absorbed_rank
    ):
        raise ValueError(
            f"A test under {large.vcov_type} errors needs the same fixed effects in both fits, "
            "and more terms in the second. Refit with vcov='iid'."
        )
    (small_columns, _), (columns, root) = (
        f.estimator.linearize(f).whiten() for f in (small, large)
    )
    kept, group_count = sample.kept_rows, sample.group_count
    weighted, groups = columns[:-1, kept] * sample.kept_weights, sample.row_groups[kept]
    products = np.array(
        [[sum_by(groups, a * b, group_count) for b in small_columns[:, kept]] for a in weighted]
    ).transpose(2, 0, 1)
    finite_products: Any = np.nan_to_num(products[..., :-1])
    directions = np.linalg.svd(finite_products)[0][..., -count:].mT
    distances = (directions @ products[..., -1:])[..., 0]
    is_valid = root.any(1).all(1) & (counts == count)
    invertible: Any = np.where(is_valid[:, None, None], root, np.eye(k))
    jacobian = directions @ np.linalg.inv(invertible)
    delta = DeltaMethod(large)
    wald = delta.compute_f_statistic(distances, jacobian) * count
    precision = np.where(is_valid, wald / (distances**2).sum(1), np.nan)
    return precision, *delta.compute_f_reference(jacobian)
