"""Inference that deletes a row or a cluster and absorbs the fixed effects again.

The kernels know a unit's leverage on the terms, on one set of effects if the unit is a row, and on
effects that are nested in it. For other effects, only a refit shows what the unit alone identifies.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.data.problem import LinearProblem
from jaxreg.estimators.hac import compute_row_influence
from jaxreg.kernels.covariance.sandwich import ScoreSum, compute_covariance
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import rank_within_groups
from jaxreg.kernels.status import Status
from jaxreg.results.estimates import Estimates
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.threads import map_in_threads

MAX_JACKKNIFE_ROWS = 2 * 10**9  # rows times clusters in a group
# A unit that alone identifies a term has about half of the term's variance, or more.
_MIN_SHARE = 1 / 4
_MAX_STREAMED_CONCENTRATION = 2 / 3


def mask_single_unit_terms(
    problem: LinearProblem, estimates: Estimates, spec: CovarianceSpec
) -> Estimates:
    """Remove the standard errors of the terms that are not identified without some unit."""
    sample, has_error = problem.sample, estimates.se > 0
    if not sample.has_rows:  # no refit is possible, so any unit with 80% of a variance counts
        is_dominated = estimates.concentration > _MAX_STREAMED_CONCENTRATION
        return estimates.mask_errors(has_error & is_dominated, Status.LEVERAGE_ONE)
    is_suspect = has_error & (estimates.concentration >= _MIN_SHARE**2)
    if not is_suspect.any():
        return estimates
    units, mask = sample.get_units(spec), np.zeros_like(is_suspect)
    shares = units.compute_shares(compute_row_influence(problem)[0], sample.kept_weights)
    for cells, sums in zip(units.partitions, units.sum_scores(shares), strict=True):
        is_deleted = ((sums.values >= _MIN_SHARE) & is_suspect[sums.group].T).any(0)
        codes = np.arange(len(is_deleted)) if cells is None else cells.codes
        for is_refitted, coef in _delete_units(problem, codes, sums.group, is_deleted):
            mask |= is_refitted[:, None] & np.isnan(coef)
    return estimates.mask_errors(mask & has_error, Status.LEVERAGE_ONE)


def apply_jackknife(
    problem: LinearProblem, estimates: Estimates, spec: CovarianceSpec
) -> Estimates:
    """Return `estimates` with the CR3 covariance, from a refit without each cluster."""
    if not problem.sample.has_rows:
        raise ValueError(
            "vcov='CR3' on a dataset or Dask needs fixed effects that are nested in the clusters. "
            "Write the others as C(...) dummies."
        )
    units = problem.sample.get_units(spec)
    (cells,), counts = units.partitions, units.counts[:, 0]
    assert cells is not None
    if (row_count := int(counts.max()) * len(units.group)) > MAX_JACKKNIFE_ROWS:
        raise ValueError(
            "vcov='CR3' refits once per cluster if fixed effects span the clusters: "
            f"{row_count:,} rows in all, and the limit is {MAX_JACKKNIFE_ROWS:,}. Write those "
            "effects as C(...) dummies, or use vcov='CR1'."
        )
    groups, meat = units.group[cells.representative_rows], np.zeros(estimates.vcov.shape)
    for is_refitted, coef in _delete_units(problem, cells.codes, groups, groups >= 0):
        change = np.where(is_refitted[:, None], coef - estimates.coef, 0)
        meat += change[:, None] * change[..., None]
    vcov, _ = compute_covariance(
        "CR3", None, [ScoreSum(meat, counts)], estimates.nobs, estimates.df_resid
    )
    mask = np.isnan(vcov.diagonal(axis1=1, axis2=2)) & (estimates.se > 0)
    return estimates.replace_covariance(vcov).mask_errors(mask, Status.LEVERAGE_ONE)


def _delete_units(
    problem: LinearProblem,
    codes: Int[np.ndarray, " kept"],
    groups: Int[np.ndarray, " units"],
    is_deleted: Bool[np.ndarray, " units"],
) -> Any:
    """Refit without each unit in `is_deleted`, one unit per group at a time.

    Yield a mask of the refitted groups and the coefficients. `codes` gives each row's unit.
    """
    sample, deleted = problem.sample, np.flatnonzero(is_deleted)
    rounds = np.full(len(groups), -1)
    rounds[deleted] = rank_within_groups(groups[deleted])
    counts = np.bincount(groups[deleted], minlength=sample.group_count)

    def refit(index: int) -> tuple[Bool[np.ndarray, " g"], Float[np.ndarray, "g k"]]:
        factors, is_refitted = np.zeros(len(sample.keep)), counts > index
        factors[sample.kept_rows] = ((rounds != index) & is_refitted[groups])[codes]
        progress.advance(1)
        if not factors.any():
            return is_refitted, np.full((len(counts), problem.source.term_count), np.nan)
        return is_refitted, problem.refit_reweighted(factors)

    with Progress(int(counts.max()), "Refitting") as progress:
        yield from map_in_threads(refit, range(counts.max()))
