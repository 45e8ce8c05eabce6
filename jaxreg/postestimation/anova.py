"""The analysis of variance of a linear fit, or of two nested fits."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import with_columns
from jaxreg.kernels.options import SolveOptions
from jaxreg.postestimation.concentration import RowShares
from jaxreg.postestimation.delta_method import compute_quadratic_form
from jaxreg.postestimation.nested_fits import compare_nested_fits
from jaxreg.postestimation.terms import get_columns_by_term, require_ols
from jaxreg.results.estimates import divide_or_nan
from jaxreg.results.estimator import Whitening
from jaxreg.results.fit import Fit
from jaxreg.results.tables import Table, TextColumn, make_group_table
from jaxreg.runtime.threads import run_in_worker


def anova(fit: Fit, larger_fit: Fit | None = None) -> Table:
    """Compute sequential (type I) sums of squares, with F tests under the fit's covariance.

    Each term is tested after the terms before it. With `vcov="iid"` the statistic is the ratio of
    mean squares. Otherwise it is the Wald statistic of the same hypothesis, as `wald` computes it,
    and absorbed fixed effects have none.

    With `larger_fit`, test `fit` against it instead: the extra sum of squares per group, over the
    error variance that the covariance of `larger_fit` gives the added parameters. If one fit has
    `shared=` parameters or other groups, there is one joint test.

    Args:
        fit: A fit by `ols`; with `larger_fit`, also by `nls`.
        larger_fit: A fit to the same rows, of a model that has `fit` as a special case.

    Returns:
        A table with the `by` columns, `term`, `df`, `sum_sq`, `mean_sq`, `statistic` and `p_value`.
        Fixed effects come first and `Residual` last. With `larger_fit`, the `by` columns,
        `rss_small`, `rss_large`, `df`, `df_resid`, `statistic` and `p_value`.

    Raises:
        TypeError: If `fit` is not a linear least-squares fit, and has no `larger_fit`.
        ValueError: If the two fits differ in their rows, outcome, weights or loss.

    Example:
        >>> from jaxreg import ols
        >>> fit = ols("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 4, 8]}, vcov="iid")
        >>> anova(fit)[["term", "df", "sum_sq"]].round(2)
               term  df  sum_sq
        0         x   1    24.2
        1  Residual   2     1.8
    """
    if larger_fit is not None:
        return compare_nested_fits(fit, larger_fit)
    require_ols(fit, "anova of one fit")
    sample, full = fit.sample, fit.estimates
    terms, k = get_columns_by_term(sample.design), len(fit.terms)
    problem = LinearProblem.from_sample(sample)
    has_intercept = terms.pop("Intercept", None) is not None
    # The name, RSS and rank of each nested model. The first is the baseline and has no table row.
    intercept_rank = np.minimum(full.nobs, 1)
    models = [("", full.tss, intercept_rank)]
    if sample.effects:
        models.append(
            (
                " + ".join(effect.name for effect in sample.effects),
                full.within_tss,
                full.absorbed_rank,
            )
        )
    elif not has_intercept:
        empty_model = problem.select_columns([None] * k, [k]).solve(
            SolveOptions(None, include_description=True)
        )
        models = [("", empty_model.rss[:, 0], 0 * intercept_rank)]
    column_count = int(has_intercept)
    for name, columns in terms.items():
        rss, rank, column_count = full.rss, full.rank, column_count + len(columns)
        if column_count < k:
            nested = problem.select_columns(
                [*range(column_count), *[None] * (k - column_count)], [k]
            )
            solution = nested.solve(SolveOptions(None, include_description=True))
            rss, rank = solution.rss[:, 0], solution.rank[:, 0]
        models.append((name, rss, rank + full.absorbed_rank))
    models.append(("Residual", np.zeros(len(full.rss)), full.nobs))

    names, *model_statistics = zip(*models, strict=True)
    rss, rank = (np.stack(values, axis=1) for values in model_statistics)
    df = np.diff(rank)
    sums_of_squares = np.maximum(-np.diff(rss), 0) * (df > 0)
    mean_squares = divide_or_nan(sums_of_squares, df)
    statistic = divide_or_nan(mean_squares, mean_squares[:, -1:])
    statistic[:, -1] = np.nan
    p_value = special.fdtrc(df, df[:, -1:], statistic)
    if not fit.estimator.covariance.is_classical:
        statistic[:], p_value[:], first = np.nan, np.nan, int(bool(sample.effects))
        tests = run_in_worker(lambda: list(_test_terms(fit, problem, list(terms.values()))))
        for index, test in enumerate(tests, first):
            statistic[:, index], p_value[:, index] = test
    result = {
        "term": TextColumn.cycle(names[1:], len(df)),
        "df": df,
        "sum_sq": sums_of_squares,
        "mean_sq": mean_squares,
        "statistic": statistic,
        "p_value": p_value,
    }
    return make_group_table(sample, result, df.shape[1])


def _test_terms(fit: Fit, problem: LinearProblem, terms: list[list[int]]) -> Iterator[Any]:
    """Yield the robust F statistic and p-value of each term, which is a list of columns.

    Whitening is Gram-Schmidt in column order, so a sequential hypothesis sets the whitened
    coefficients of a term to zero.
    """
    if not terms:
        return
    sample, (values, root) = fit.sample, problem.whiten()
    whitened_sample = with_columns(sample, fit.terms, [*values[:-1], sample.compute_outcomes()])
    estimates, rows = (
        fit.estimator.regress(whitened_sample).estimates,
        RowShares(fit, Whitening(values[:-1], root)),
    )
    for columns in terms:
        is_tested, identity = root.any(1)[:, columns], np.eye(len(columns))
        counts = is_tested.sum(1)
        # Aliased columns get a zero estimate and a unit variance, so they add nothing.
        vcov = np.where(
            is_tested[:, None] & is_tested[..., None],
            estimates.vcov[:, columns][..., columns],
            identity,
        )
        coef = np.where(is_tested, estimates.coef[:, columns], 0)
        total = compute_quadratic_form(coef, identity[None], vcov) * len(columns)
        statistic = np.where(fit.estimates.rss > 0, divide_or_nan(total, counts), np.nan)
        basis = np.eye(len(fit.terms))[:, columns] * is_tested[:, None]
        df, scale = fit.compute_reference(
            rows.compute_joint_concentration(basis), slice(None), counts
        )
        yield statistic, special.fdtrc(counts, df, scale * statistic)
