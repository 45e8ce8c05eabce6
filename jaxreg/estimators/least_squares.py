"""Least squares on a sample: its fit, its `Estimator`, and the warnings about a fit."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, override

import numpy as np
from jaxtyping import Float

from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles, read_sample
from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.data.variables import make_row_slices
from jaxreg.estimators.deletion import apply_jackknife, mask_single_unit_terms
from jaxreg.estimators.hac import apply_newey_west
from jaxreg.kernels.covariance.scores import Units
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.least_squares.solution import Support
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.status import JaxregWarning, warn_about_statuses
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.results.estimates import Estimates
from jaxreg.results.estimator import Estimator, Objective, Whitening
from jaxreg.results.fit import Fit
from jaxreg.results.predictor import LinearPredictor
from jaxreg.results.summary import describe_missing_terms
from jaxreg.runtime.buffers import allocate_aligned
from jaxreg.runtime.threads import map_in_threads, run_in_worker

_NEGLIGIBLE_WITHIN_SHARE = 1e-20  # of the total sum of squares: the square of demeaning's tolerance


@dataclass(frozen=True, eq=False)
class LeastSquares(Estimator):
    """The `Estimator` of a linear least squares fit."""

    # The bread root, kept for a single group without fixed effects, where it saves a refit.
    root: Float[np.ndarray, "1 k k"] | None = field(default=None, kw_only=True)

    can_linearize = is_least_squares = is_linear_least_squares = True

    @override
    def linearize(self, fit: Fit) -> LinearProblem:
        return LinearProblem.from_sample(fit.sample)

    @override
    def whiten_regressors(self, fit: Fit) -> Whitening | None:
        if self.root is None:
            return super().whiten_regressors(fit)
        sample, k = fit.sample, len(fit.terms)
        columns = allocate_aligned((k + 1, len(sample.keep)), np.float64)
        slices = make_row_slices(len(sample.keep), k)
        list(map_in_threads(lambda rows: sample.write(rows, columns[:, rows]), slices))
        return Whitening(columns[:-1], self.root, is_applied=False)

    @override
    def linearize_at(self, fit: Fit, index: int, value: float) -> tuple[LinearProblem, None]:
        return self.linearize(fit), None  # the caller shifts the outcome by a multiple of the term

    @override
    def get_objective(self, fit: Fit) -> Objective:
        return Objective(fit.estimates.rss, fit.estimates.rank + fit.estimates.absorbed_rank)

    @override
    def regress(self, sample: Sample) -> Fit:
        return fit_sample(sample, self.covariance)


def fit_sample(sample: Sample, covariance: CovarianceSpec) -> Fit:
    """Fit the rows of an in-memory sample."""
    return fit_problem(LinearProblem.from_sample(sample), covariance)


def read_model(
    formula: str,
    data: Any,
    roles: ColumnRoles,
    functions: Any,
    vcov: Any = None,
    lags: Any = None,
    df: Any = "effective",
) -> tuple[Sample, CovarianceSpec]:
    """Return the sample and covariance spec. Options are validated before any row is read."""
    frame = Frame(data)
    parsed = roles.parse(formula, frame)
    covariance = roles.parse_covariance(vcov, lags, df, parsed)
    return run_in_worker(lambda: read_sample(parsed, frame, roles, functions or {})), covariance


def fit_problem(
    problem: LinearProblem, covariance: CovarianceSpec, *, is_centered: Any = None
) -> Fit:
    """Solve `problem` and build its `Fit`.

    Passing `is_centered` skips the pass that tests whether the terms span a constant.
    """
    sample, within = problem.sample, problem.within
    if covariance.needs_row_leverage:
        problem = problem.add_leverage()
    solution, periods = _solve(problem, covariance)
    details, rss = solution.description, solution.rss[:, 0]
    is_centered = problem.spans_constant() if is_centered is None else is_centered
    within_tss = np.where(is_centered, details.centered_tss[:, 0], details.uncentered_tss[:, 0])
    tss = within_tss
    if within:  # a constant or fully absorbed outcome leaves only rounding error
        within_tss[(rss == 0) & (within_tss <= _NEGLIGIBLE_WITHIN_SHARE * within.tss)] = 0
        has_variance = (
            within.tss > get_tolerances(float).perfect_fit ** 2 * within.raw_squares[:, -1]
        )
        tss, within_tss = within.tss * has_variance, within_tss * has_variance
    estimates = Estimates(
        coef=solution.coef[:, 0],
        se=solution.se[:, 0],
        vcov=solution.vcov[:, 0],
        nobs=solution.nobs[:, 0].astype(np.int64),
        rank=solution.rank[:, 0].astype(np.int64),
        absorbed_rank=problem.absorbed_rank,
        df=solution.df[:, 0],
        rss=rss,
        tss=np.where(np.isnan(rss), np.nan, tss),
        within_tss=within_tss,
        is_centered=is_centered,
        status=solution.status[:, 0],
        concentration=solution.support.concentration,
        cluster_counts=solution.support.cluster_counts[:, : len(sample.clusters)],
    )
    if sample.design.names and _needs_refits(problem, covariance, periods):
        refine = apply_jackknife if covariance.kind == "CR3" else mask_single_unit_terms
        estimates = refine(problem, estimates, covariance)
    if sample.design.names and periods:
        estimates = apply_newey_west(problem, estimates, periods)
    notes = []
    if covariance.kind == "HC1" and covariance.is_default:
        notes.append("HC1 is the default with several sets of fixed effects.")
    if within and not within.absorption.is_rank_exact:
        notes.append("The effects' rank is counted in pairs, which can only overstate it.")
    predictor = LinearPredictor.from_solution(
        sample, details, estimates.rank, within.absorption if within else None
    )
    estimator, names = (
        LeastSquares("OLS", covariance, root=solution.root),
        tuple(sample.design.names),
    )
    label = periods.label if periods else covariance.kind
    return Fit(estimator, label, names, sample, estimates, predictor, tuple(notes))


def _solve(problem: LinearProblem, covariance: CovarianceSpec) -> tuple[Any, Units | None]:
    """Return the solution with the errors that the kernels compute, and any periods for HAC."""
    sample, kind = problem.sample, covariance.kind
    periods = sample.get_units(covariance) if covariance.is_hac else None
    if periods:  # zero lags show which terms have a variance
        kind = "CR1" if periods.is_panel else "HC0"
        clusters: Any = [sample.times] * periods.is_panel
        problem = replace(problem, source=replace(problem.source, clusters=clusters))
    elif kind == "CR3" and problem.has_unnested_effects:
        kind = "CR1"
    is_robust, is_single = kind != "iid", sample.groups is None and not sample.effects
    options = SolveOptions(
        kind,
        include_description=True,
        include_support=is_robust,
        include_root=is_robust and is_single,
    )
    solution = problem.solve(options)
    if solution.support is None:
        zeros = np.zeros(solution.coef[:, 0].shape)
        solution = solution._replace(support=Support(zeros, zeros[:, :0].astype(np.int32)))
    return solution, periods


def _needs_refits(
    problem: LinearProblem, covariance: CovarianceSpec, periods: Units | None
) -> bool:
    """Return whether the kernels lack a unit's leverage on the fixed effects."""
    if problem.sample.clusters or (periods and periods.is_panel):
        return problem.has_unnested_effects
    is_exact = covariance.is_classical or covariance.needs_row_leverage
    return len(problem.sample.effects) > 1 and not is_exact


def warn_about_fit(fit: Fit) -> None:
    """Warn about dropped rows and statuses. `stacklevel` assumes a public function calls this."""
    warn_about_sample(fit.sample, stacklevel=4)
    if fit.estimates.status.any():
        detail = f"{describe_missing_terms(fit.terms, fit.estimates)} {fit.get_advice()}".strip()
        warn_about_statuses(fit.estimates.status, "groups", detail, stacklevel=4)


def warn_about_sample(sample: Sample, stacklevel: int) -> None:
    """Warn about keys that look alike and rows dropped as not finite."""
    for message in sample.key_warnings.values():
        warnings.warn(message, JaxregWarning, stacklevel)
    if count := sample.dropped.not_finite:
        terms = ", ".join(sample.dropped.not_finite_terms)
        message = f"Dropped {count:,} row(s) where {terms} is not finite."
        warnings.warn(message, JaxregWarning, stacklevel)
