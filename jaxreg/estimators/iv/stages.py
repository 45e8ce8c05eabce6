"""The two stages of 2SLS, and the statistics of the first, on one absorption of all columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample, with_columns
from jaxreg.data.variables import make_row_slices, take_rows
from jaxreg.formula.design import Design
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import make_group_sum
from jaxreg.kernels.options import SolveOptions
from jaxreg.results.estimates import divide_or_nan
from jaxreg.runtime.buffers import allocate_aligned
from jaxreg.runtime.threads import map_in_threads


class Instruments(NamedTuple):
    """The first stage's design: the exogenous columns, then the excluded instruments."""

    design: Design
    exogenous_count: int

    @property
    def excluded_count(self) -> int:
        return len(self.design.names) - self.exogenous_count


@dataclass(frozen=True, eq=False)
class Stages:
    """The first stage of a sample whose design has the endogenous columns last.

    The columns of `whole` are the first stage's design, the endogenous terms and the outcome.
    """

    sample: Sample
    instruments: Instruments
    raw: Float[np.ndarray, "columns n"]
    whole: LinearProblem

    @staticmethod
    def from_sample(sample: Sample, instruments: Instruments) -> "Stages":
        count, n = len(instruments.design.names), len(sample.keep)
        raw = allocate_aligned(
            (instruments.excluded_count + len(sample.design.names) + 1, n), float
        )

        def write_rows(rows: slice) -> None:
            sample.write(rows, raw[instruments.excluded_count :, rows])
            instruments.design.write(take_rows(sample.rows.values, rows), raw[:count, rows])

        list(map_in_threads(write_rows, make_row_slices(n, len(raw))))
        names = list(map(str, range(len(raw) - 1)))
        return Stages(
            sample,
            instruments,
            raw,
            LinearProblem.from_sample(with_columns(sample, names, list(raw))),
        )

    @property
    def demeaned(self) -> Float[np.ndarray, "columns n"]:
        return self.whole.within.columns if self.whole.within else self.raw

    @property
    def endogenous_indices(self) -> range:
        return range(len(self.instruments.design.names), len(self.raw) - 1)

    @cached_property
    def whitened(self) -> tuple[Float[np.ndarray, "instruments n"], Float[np.ndarray, "p n"], Any]:
        """The orthonormal instruments, the first-stage residuals, and who is not aliased."""
        indices = range(len(self.instruments.design.names))
        results = [
            self.whole.select_columns(indices, [j]).whiten() for j in self.endogenous_indices
        ]
        (values, root), errors = results[0], np.stack([values[-1] for values, _ in results])
        return values[:-1], errors, root.diagonal(axis1=1, axis2=2) != 0

    @property
    def excluded(self) -> tuple[Float[np.ndarray, "m n"], Any]:
        """The excluded instruments, orthonormal given the exogenous terms, and their mask."""
        values, _, is_used = self.whitened
        return values[self.instruments.exogenous_count :], is_used[
            :, self.instruments.exogenous_count :
        ]

    def sum_products(self, left: Any, right: Any) -> Float[np.ndarray, "g a b"]:
        sample, kept = self.sample, self.sample.kept_rows
        sum_groups = make_group_sum(sample.row_groups[kept], sample.group_count)
        weighted = [
            a[kept] if sample.weights is None else a[kept] * sample.kept_weights for a in left
        ]
        sums = [[sum_groups(a * b[kept]) for b in right] for a in weighted]
        return np.moveaxis(np.array(sums), 2, 0)

    def combine_errors(self, factors: Float[np.ndarray, "g p"]) -> Float[np.ndarray, " n"]:
        """Return a linear combination, for each group, of the first stage's residuals."""
        errors, groups = self.whitened[1], self.sample.rows.group
        if groups is None:
            return np.einsum("pn,p", errors, factors[0])
        return np.einsum("pn,np->n", errors, factors[groups])

    def make_second_stage(self, coef: Float[np.ndarray, "g k"] | None = None) -> LinearProblem:
        """Return the regression on the first stage's fitted values.

        Given the estimate `coef`, the outcome is adjusted so that the residuals are the structural
        ones. The regression then has the coefficients and every covariance of 2SLS.
        """
        sample, errors, first = self.sample, self.whitened[1], self.instruments.exogenous_count
        indices = [*range(first), *self.endogenous_indices, len(self.raw) - 1]
        shift = 0 if coef is None else self.combine_errors(np.nan_to_num(coef[:, first:]))

        def adjust(columns: np.ndarray) -> list[np.ndarray]:
            endogenous = columns[len(self.instruments.design.names) : -1] - errors
            return [
                *columns[:first],
                *endogenous,
                columns[-1] if coef is None else columns[-1] - shift,
            ]

        adjusted = with_columns(sample, sample.design.names, adjust(self.raw))
        within = self.whole.within and self.whole.within.select_columns(
            indices, np.stack(adjust(self.demeaned))
        )
        return LinearProblem.from_parts(adjusted, self.whole.grouping, within)

    def solve(self) -> Any:
        return self.make_second_stage().solve(SolveOptions(None, include_description=True))


class FirstStage(NamedTuple):
    """Per group and endogenous term."""

    f_statistic: Float[np.ndarray, "g p"]
    effective_f: Float[np.ndarray, "g p"]
    partial_r2: Float[np.ndarray, "g p"]
    instrument_count: Float[np.ndarray, " g"]
    first_stage_df: Float[np.ndarray, " g"]
    overid_statistic: Float[np.ndarray, " g"]


def assess_instruments(
    stages: Stages, coef: Float[np.ndarray, "g k"], covariance: CovarianceSpec, estimates: Any
) -> FirstStage:
    """Return the strength of the instruments, and the overidentification statistic."""
    sample, (instruments, errors, is_used), (excluded, is_excluded) = (
        stages.sample,
        stages.whitened,
        stages.excluded,
    )
    kept, count = sample.kept_rows, is_excluded.sum(1)
    df = estimates.nobs - is_used.sum(1) - estimates.absorbed_rank
    p = len(errors)
    slopes = stages.sum_products(excluded, stages.demeaned[stages.endogenous_indices])
    error_gram, explained = stages.sum_products(errors, errors), (slopes**2).sum(1)
    unexplained = error_gram.diagonal(axis1=1, axis2=2)
    units = None if covariance.is_classical else sample.get_units(covariance)

    def estimate_covariance(residuals: np.ndarray, **corrections: Any) -> np.ndarray:
        assert units is not None
        scores = excluded[:, kept] * (residuals[kept] * sample.kept_weights)
        return units.estimate_covariance(scores, **corrections)[0]

    leverage = None
    if covariance.needs_row_leverage:
        absorbed = stages.whole.source.leverage
        leverage = (instruments**2).sum(0)[kept] * sample.kept_weights + (
            0 if absorbed is None else absorbed[kept]
        )
        leverage = np.minimum(leverage, 1 - 1e-6)
    # With several endogenous terms, each one's strength is that of its part that the others lack
    # (Sanderson and Windmeijer 2016).
    scale = np.sqrt(np.where(explained > 0, explained, 1))
    scaled = np.nan_to_num(slopes / scale[:, None])
    directions = np.linalg.inv(scaled.mT @ scaled + 1e-14 * np.eye(p)) / scale[..., None]
    effective_f = np.empty(explained.shape)
    for j, direction in enumerate(directions.transpose(2, 0, 1)):
        if units is None:
            noise = count * np.einsum("gi,gij,gj->g", direction, error_gram, direction) / df
        else:
            combined = stages.combine_errors(direction)
            noise = np.trace(
                estimate_covariance(combined, residual_df=df, leverage=leverage), axis1=1, axis2=2
            )
        signal = ((slopes @ direction[..., None]) ** 2).sum((1, 2))
        effective_f[:, j] = np.where(
            (df > 0) & (count >= p), signal / noise * count / (count - p + 1), np.nan
        )

    def test_overidentification() -> np.ndarray:
        residuals = stages.make_second_stage(coef).whiten()[0][-1]
        moments = stages.sum_products(excluded, [residuals])
        if units is None:  # Sargan's statistic
            row_count = estimates.nobs - estimates.absorbed_rank
            return divide_or_nan((moments**2).sum((1, 2)) * row_count, estimates.rss)
        # Hansen's J, the minimum of the efficient GMM objective
        eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(estimate_covariance(residuals)))
        is_positive = eigenvalues > 1e-11 * eigenvalues[:, -1:]
        whitening = vectors.mT / np.sqrt(np.where(is_positive, eigenvalues, np.inf))[..., None]
        basis, moments = np.linalg.qr(whitening @ scaled)[0], whitening @ np.nan_to_num(moments)
        overid = ((moments - basis @ (basis.mT @ moments)) ** 2).sum((1, 2))
        return np.where(is_positive.sum(1) == count, overid, np.nan)

    overid = test_overidentification() if (count > p).any() else np.nan
    return FirstStage(
        np.where((df > 0)[:, None], explained / count[:, None] / unexplained * df[:, None], np.nan),
        effective_f,
        divide_or_nan(explained, explained + unexplained),
        count,
        df,
        np.where((count > p) & np.isfinite(estimates.rss), overid, np.nan),
    )
