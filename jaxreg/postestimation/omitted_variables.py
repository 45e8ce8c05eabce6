"""Omitted-variable bias, split by omitted variable as in Gelbach (2016)."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles
from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.estimators.least_squares import fit_problem, read_model, warn_about_fit
from jaxreg.formula.design import Design
from jaxreg.formula.parse import parse_formula
from jaxreg.kernels.status import JaxregWarning
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.postestimation.delta_method import DeltaMethod
from jaxreg.postestimation.influence import RowInfluence, sum_by_group
from jaxreg.postestimation.terms import find_columns, get_columns_by_term
from jaxreg.results.estimates import compute_t_tests, divide_or_nan, freeze_array
from jaxreg.results.fit import Fit
from jaxreg.results.report import Report
from jaxreg.results.tables import Table, TextColumn, drop_single_group_axis, make_group_table
from jaxreg.runtime.threads import run_in_worker


@dataclass(frozen=True, eq=False, repr=False)
class OmittedVariableBias(Report):
    """The decomposition `short = long + bias` that `omitted_variable_bias` returns.

    Arrays are indexed by the short model's terms, with a leading group axis under `by=`.

    Attributes:
        fit: The long model.
        terms: The names of the short model's terms.
        omitted: The names of the blocks of omitted terms.
        short: The coefficients in the short model.
        long: The coefficients of the same terms in the long model.
        bias: `short - long`, which is the sum of `contributions` over the blocks.
        se: The standard errors of `bias`.
        contributions: The bias due to each block, with the blocks on the last axis.
        contributions_se: The standard errors of `contributions`.
        df: The degrees of freedom of the contributions and, last, of the bias.

    Example:
        >>> data = {"x": [0, 1, 2, 3, 4], "z": [0, 1, 0, 2, 2], "y": [1, 3, 4, 8, 9]}
        >>> result = omitted_variable_bias("y ~ x", "y ~ x + z", data)
        >>> result.omitted, result.short.round(2)
        (['z'], array([0.8, 2.1]))
    """

    fit: Fit
    terms: list[str]
    omitted: list[str]
    short: Float[np.ndarray, "*g k"]
    long: Float[np.ndarray, "*g k"]
    bias: Float[np.ndarray, "*g k"]
    se: Float[np.ndarray, "*g k"]
    contributions: Float[np.ndarray, "*g k blocks"]
    contributions_se: Float[np.ndarray, "*g k blocks"]
    df: Float[np.ndarray, "*g k blocks+1"]

    def tidy(self, level: float = 0.95) -> Table:
        """Return a row per group, term and block, with intervals at `level`.

        The block `Total` is the bias.
        """
        group_count, names = self.fit.sample.group_count, [*self.omitted, "Total"]
        pairs = (self.contributions, self.bias), (self.contributions_se, self.se)
        estimate, se = (
            np.append(contributions, total[..., None], -1).reshape(group_count, -1)
            for contributions, total in pairs
        )
        columns = {
            "term": TextColumn.cycle(self.terms, group_count, each=len(names)),
            "omitted": TextColumn.cycle(names, group_count * len(self.terms)),
            **compute_t_tests(
                estimate, se, self.df.reshape(se.shape), level, exact=self.fit.estimates.rss == 0
            ),
        }
        return make_group_table(self.fit.sample, columns, estimate.shape[1])


def omitted_variable_bias(
    short_formula: str,
    long_formula: str,
    data: Any,
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    vcov: str | None = None,
    cluster: str | Sequence[str] | None = None,
    *,
    lags: int | None = None,
    order: str | None = None,
    df: str = "effective",
    blocks: Mapping[str, str | Sequence[str]] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> OmittedVariableBias:
    """Decompose the difference between the coefficients of a short and a long regression.

    Both are fitted on the long model's rows. An omitted term contributes its coefficients on the
    included terms times its coefficient in the long model. The standard errors account for the
    sampling error in both factors.

    Args:
        short_formula: The model without the omitted terms.
        long_formula: The same outcome, terms and fixed effects, plus the omitted terms.
        data: A pandas, Polars or Arrow table, or a dict of columns.
        by: The columns whose combinations are fitted separately.
        weights: A column of precision weights.
        vcov: "iid", "HC0" to "HC3", or "NW" for Newey-West errors. The default is as in `ols`.
        cluster: One or two columns, for clustered errors, as in `ols`.
        lags: The maximum lag for `vcov="NW"`. The default is that of `ols`.
        order: The time column for `vcov="NW"`. The default is the row order.
        df: "effective" for each estimate's own degrees of freedom under robust errors, or
            "conventional" for rows minus terms, or clusters minus one.
        blocks: Maps a name to omitted terms that are reported together. Every other omitted term is
            a separate block.
        functions: Additional elementwise functions that a formula may call, by name.

    Returns:
        The bias of each coefficient, and each block's contribution to it.

    Raises:
        ValueError: If `short_formula` is not nested in `long_formula`, or `blocks` names an
            included term or repeats a term.

    Example:
        >>> data = {"x": [0, 1, 2, 3, 4], "z": [0, 1, 0, 2, 2], "y": [1, 3, 4, 8, 9]}
        >>> omitted_variable_bias("y ~ x", "y ~ x + z", data).bias[1].round(2).item()
        0.5
    """
    roles = ColumnRoles.from_arguments(by, weights, cluster, order)
    sample, covariance = read_model(long_formula, data, roles, functions, vcov, lags, df)
    if covariance.kind == "CR3":
        raise ValueError("omitted_variable_bias has no vcov='CR3'; use vcov='CR1'.")
    included_columns = _find_included_columns(short_formula, sample, Frame(data).names)
    k = len(sample.design.names)
    omitted = [j for j in range(k) if j not in included_columns]
    columns_by_block = _resolve_blocks(sample.design, omitted, blocks or {})
    problem = LinearProblem.from_sample(sample)
    problem = problem.add_leverage() if covariance.needs_row_leverage else problem
    fit = fit_problem(problem, covariance)
    warn_about_fit(fit)

    # The auxiliary regression's last outcome is y, which gives the short model.
    auxiliary = RowInfluence.from_problem(problem.select_columns(included_columns, [*omitted, k]))
    slopes, coef = auxiliary.solution.coef, fit.estimates.coef
    long_influence = None if covariance.is_classical else RowInfluence.from_problem(problem)
    estimates, errors, gradients = [], [], []
    for columns in [*columns_by_block.values(), omitted]:
        omitted_indices = [omitted.index(j) for j in columns]
        estimates.append(np.einsum("gmk,gm->gk", slopes[:, omitted_indices], coef[:, columns]))
        gradients.append(slopes[:, omitted_indices].mT @ np.eye(k)[columns])
        errors.append(
            _compute_contribution_errors(
                fit, problem, auxiliary, long_influence, omitted_indices, columns
            )
        )
    estimate, se = np.stack(estimates, axis=2), np.stack(errors, axis=2)
    se[np.isnan(estimate) | np.isnan(fit.estimates.se[:, included_columns, None])] = np.nan
    if count := np.count_nonzero(np.isnan(se).any((1, 2)) & (fit.estimates.status == 0)):
        message = (
            f"In {count:,} fit(s), a bias contribution has no positive variance estimate, "
            "so its standard error is NaN."
        )
        warnings.warn(message, JaxregWarning, 2)
    short = slopes[:, -1]
    arrays = (
        short,
        coef[:, included_columns],
        short - coef[:, included_columns],
        se[..., -1],
        estimate[..., :-1],
        se[..., :-1],
        run_in_worker(lambda: _compute_df(fit, auxiliary, np.stack(gradients, axis=2))),
    )
    terms = [fit.terms[j] for j in included_columns]
    return OmittedVariableBias(
        fit,
        terms,
        list(columns_by_block),
        *(drop_single_group_axis(sample, freeze_array(a)) for a in arrays),
    )


def _find_included_columns(short_formula: str, sample: Sample, columns: list[Any]) -> list[int]:
    """Return the indices of the short model's columns in the long model's design."""
    short, design = parse_formula(short_formula, columns, columns), sample.design
    effects = {frozenset(effect.name.split("^")) for effect in sample.effects}
    if short.outcome != sample.outcome or set(map(frozenset, short.effects)) != effects:
        raise ValueError(
            "short_formula and long_formula must have the same outcome and the same fixed effects."
        )
    terms_by_factors = {frozenset(term): term for term in design.terms}
    for term in short.terms:
        if frozenset(term) not in terms_by_factors:
            name = ":".join(factor.text for factor in term) or "an intercept"
            raise ValueError(
                f"long_formula lacks {name}; it must contain every term of short_formula."
            )
    names = replace(
        design, terms=tuple(terms_by_factors[frozenset(term)] for term in short.terms)
    ).names
    if not set(names) < set(design.names):
        raise ValueError(
            "long_formula must add terms to short_formula without recoding its dummies."
        )
    if not names:
        raise ValueError(f"short_formula={short_formula!r} has no term; it needs at least one.")
    return [design.names.index(name) for name in names]


def _resolve_blocks(
    design: Design, omitted: list[int], requested_blocks: Mapping[str, Any]
) -> dict[str, list[int]]:
    """Return each block's column indices: `requested_blocks`, then one per other omitted term."""
    blocks = {name: find_columns(design, terms) for name, terms in requested_blocks.items()}
    assigned_columns = [j for columns in blocks.values() for j in columns]
    if len(set(assigned_columns)) < len(assigned_columns) or not set(assigned_columns) <= set(
        omitted
    ):
        raise ValueError("blocks= may name only omitted terms, and each at most once.")
    for name, columns in get_columns_by_term(design).items():
        if unassigned_columns := [j for j in columns if j in omitted and j not in assigned_columns]:
            if name in blocks:
                raise ValueError(
                    f"The block {name!r} has the name of a term outside it; rename it."
                )
            blocks[name] = unassigned_columns
    if "Total" in blocks:
        raise ValueError(
            "The block name 'Total' clashes with the table's total row; rename it in blocks=."
        )
    return blocks


def _compute_df(
    fit: Fit, auxiliary: RowInfluence, gradients: Float[np.ndarray, "g k blocks+1 terms"]
) -> Float[np.ndarray, "g k blocks+1"]:
    """Return the smaller of the degrees of freedom of a contribution's two factors."""
    sample, spec, shape = fit.sample, fit.estimator.covariance, gradients.shape[:-1]
    groups, units = np.arange(shape[0]).repeat(shape[1] * shape[2]), sample.get_units(spec)
    long_df = DeltaMethod(fit).compute_df(gradients.reshape(len(groups), -1), groups)
    shares = units.compute_shares(auxiliary.influence_values[:, sample.keep], sample.kept_weights)
    short_df, _ = fit.compute_reference(
        units.compute_concentration(shares), np.arange(shape[0])[:, None]
    )
    return np.minimum(long_df.reshape(shape), short_df[..., None])


def _compute_contribution_errors(
    fit: Fit,
    problem: LinearProblem,
    auxiliary: RowInfluence,
    long_influence: RowInfluence | None,
    omitted_indices: list[int],
    columns: list[int],
) -> Float[np.ndarray, "g k"]:
    """Compute the standard errors of one block's contributions from both factors' influence.

    `columns` indexes the block in the design, and `omitted_indices` in the auxiliary outcomes.
    `long_influence` is None for classical errors.
    """
    sample, estimates, spec = fit.sample, fit.estimates, fit.estimator.covariance
    group, weights = sample.row_groups, sample.row_weights
    power = spec.leverage_power / 2
    slopes = auxiliary.solution.coef[:, omitted_indices]
    # The residual of the block's fitted component, regressed on the included terms.
    block_residuals = (
        auxiliary.get_corrected_residuals(power)[omitted_indices]
        * estimates.coef[:, columns][group].T
    ).sum(0)
    coef_variance = np.einsum(
        "gak,gab,gbk->gk", slopes, estimates.vcov[:, columns][:, :, columns], slopes
    )
    if long_influence is None:
        df = estimates.nobs - auxiliary.solution.rank[:, 0] - estimates.absorbed_rank
        variance = divide_or_nan(
            sum_by_group(sample, (weights * block_residuals**2)[None]), df[:, None]
        )
        return np.sqrt(
            variance * sum_by_group(sample, auxiliary.influence_values**2 / weights) + coef_variance
        )

    row_scores = auxiliary.influence_values * block_residuals
    long_scores = long_influence.influence_values[columns] * long_influence.get_corrected_residuals(
        power
    )
    for index, term_scores in enumerate(long_scores):
        row_scores += slopes[:, index][group].T * term_scores
    nested_rank = problem.within.rank - problem.within.unnested_rank if problem.within else 0
    with np.errstate(all="ignore"):
        matrix, _ = sample.get_units(spec).estimate_covariance(
            row_scores[:, sample.keep], estimates.df_resid, nested_rank=nested_rank
        )
    variance, scale = matrix.diagonal(axis1=1, axis2=2), sum_by_group(sample, row_scores**2)
    is_defined = ~np.isnan(coef_variance) & (variance >= get_tolerances(float).negligible * scale)
    return np.sqrt(np.where(is_defined, variance, np.nan))
