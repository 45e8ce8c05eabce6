"""What estimators share if they end in a least-squares regression and refit with new weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np
from jaxtyping import Float

from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles, read_sample
from jaxreg.data.sample import Sample
from jaxreg.estimators.least_squares import fit_sample
from jaxreg.formula.parse import Formula
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import Grouping
from jaxreg.partitioned.dispatch import (
    as_partitioned,
    check_covariance,
    open_partitions,
    require_shuffle,
)
from jaxreg.partitioned.shuffled_fit import fit_shuffled
from jaxreg.results.estimator import Estimator, Resampler
from jaxreg.results.fit import Fit
from jaxreg.runtime.threads import map_in_threads, run_in_worker


@dataclass(frozen=True, eq=False)
class ReweightedEstimator(Estimator):
    """An estimator whose resamples are refits with each row's count as a factor of its weight."""

    can_linearize = is_least_squares = True
    can_restrict = False

    def estimate(self, fit: Fit, sample: Sample) -> Float[np.ndarray, "g k"]:
        """Return the coefficients for `sample`, a reweighting of that of `fit`."""
        raise NotImplementedError

    @override
    def regress(self, sample: Sample) -> Fit:
        return fit_sample(sample, self.covariance)

    @override
    def make_resampler(self, fit: Fit) -> Resampler:
        sample = fit.sample

        def refit_rows(rows: np.ndarray) -> np.ndarray:
            return self.estimate(
                fit, sample.reweight(1.0 * np.bincount(rows, minlength=len(sample.keep)))
            )

        def refit(grouping: Grouping, groups: np.ndarray) -> np.ndarray:
            assert grouping.order is not None
            draws = np.split(
                grouping.order, grouping.starts[sample.group_count :: sample.group_count]
            )
            return np.concatenate(list(map_in_threads(refit_rows, draws)))

        return refit


def remove_effects(sample: Sample) -> Sample:
    """Return `sample` for columns from which its fixed effects are already projected out."""
    return replace(sample, effects=(), rows=replace(sample.rows, levels=(), slopes={}))


class GroupedInput:
    """The data of an estimator that holds each group's rows in memory: a frame, or Dask."""

    def __init__(self, data: Any, roles: ColumnRoles, function_name: str) -> None:
        self.partitions, self.roles = as_partitioned(data), roles
        self.frame = Frame(data) if self.partitions is None else self.partitions.get_schema_frame()
        if self.partitions is not None:
            require_shuffle(self.partitions, roles, function_name)

    def fit[F: Fit](
        self,
        parsed: Formula,
        covariance: CovarianceSpec,
        functions: Any,
        fit: Callable[[Sample], F],
    ) -> F:
        if self.partitions is None:
            return run_in_worker(
                lambda: fit(read_sample(parsed, self.frame, self.roles, functions or {}))
            )
        check_covariance(covariance)
        opened = open_partitions(self.partitions, parsed, self.roles, functions or {})
        return fit_shuffled(*opened, lambda sample: [fit(sample)])[0]
