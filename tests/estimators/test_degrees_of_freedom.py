"""Effective degrees of freedom equal their definition, and their tests hold their level."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose
from oracles import add_intercept, count_effective_units
from scipy import stats

import jaxreg


@pytest.mark.parametrize(
    ("options", "lost_count"),
    [
        ({}, 0),
        ({"vcov": "HC1"}, 1),
        ({"cluster": "firm"}, 1),
        ({"cluster": "firm", "vcov": "CR3"}, 0),
        ({"cluster": ["firm", "year"]}, 2),
    ],
)
def test_df_of_coefficients_and_of_their_functions_equal_the_definition(data, options, lost_count):
    fit = jaxreg.ols("y ~ x + I(x**2)", data, weights="w", **options)
    X, clusters = add_intercept(data.x, data.x**2), [data[a] for a in fit.sample.clusters] or [None]

    def compute_expected(gradients):
        counts = [count_effective_units(X, gradients, data.w, keys) for keys in clusters]
        return np.minimum(
            np.min(counts, axis=0) - lost_count, 14 if options.get("cluster") else 397
        )

    table = fit.tidy()
    assert_allclose(table.df, compute_expected(np.eye(3)), 1e-9)
    assert_allclose(table.p_value, 2 * stats.t.sf(abs(table.statistic), table.df))
    assert_allclose(table.conf_high, fit.coef + stats.t.ppf(0.975, fit.df) * fit.se)
    assert_allclose(jaxreg.wald(fit, "x - 3 * I(x**2)").df, compute_expected([[0, 1, -3]]))
    gradients = np.column_stack([0 * data.x, data.x**0, 2 * data.x])
    assert_allclose(jaxreg.slopes(fit).df, compute_expected(gradients))
    average = jaxreg.avg_slopes(fit, unconditional=False)
    assert_allclose(average.df, compute_expected([np.average(gradients, 0, data.w)]))


@pytest.mark.parametrize("cluster", [None, "firm"])
def test_conventional_df_gives_the_p_values_of_statsmodels(data, cluster):
    options = (
        {"cov_type": "cluster", "cov_kwds": {"groups": data.firm}}
        if cluster
        else {"cov_type": "HC3"}
    )
    expected = smf.ols("y ~ x + z", data).fit(use_t=True, **options)
    fit = jaxreg.ols("y ~ x + z", data, cluster=cluster, df="conventional")
    assert_allclose(fit.tidy().p_value, expected.pvalues)
    assert_allclose(
        jaxreg.wald(fit, "x = 2, z = -1").p_value, expected.f_test("x = 2, z = -1").pvalue
    )
    assert_allclose(jaxreg.ols("y ~ x + z", data, cluster=cluster).se, fit.se, 0)


def test_df_of_a_batch_equal_the_loop_in_any_units_and_order(data):
    moved = data.assign(x=data.x * 1e-9, z=data.z + 1e6).sample(frac=1, random_state=0)
    for cluster in (None, "firm"):
        batch = jaxreg.ols("y ~ x + z", moved, by="g", cluster=cluster)
        for key, rows in data.groupby("g"):
            single = jaxreg.ols("y ~ x + z", rows, cluster=cluster)
            assert_allclose(batch.df[key, 1:], single.df[1:], 1e-7)
            assert_allclose(
                jaxreg.wald(batch, "x = z = 0").p_value[key],
                jaxreg.wald(single, "x = z = 0").p_value,
                1e-6,
            )


def test_df_of_a_wide_design_equal_the_definition(data):
    X = pd.get_dummies(data.year, dtype=float).assign(x=data.x).to_numpy()
    for cluster in (None, "firm"):
        fit = jaxreg.ols("y ~ 0 + C(year) + x", data, cluster=cluster)
        expected = count_effective_units(X, np.eye(21), 1, data[cluster] if cluster else None)
        assert_allclose(fit.df, expected - bool(cluster))


def test_df_of_cell_means_equal_those_of_their_regression(data):
    cells = jaxreg.cef("y ~ c + d", data, "cells", weights="w", cluster="firm", vcov="CR3")
    regression = jaxreg.ols("y ~ 0 + d:c", data, weights="w", cluster="firm", vcov="CR3")
    assert_allclose([cells.se, cells.df], [regression.se, regression.df], 1e-7)
    assert_allclose(*(jaxreg.avg_slopes(fit, "d").df for fit in (cells, regression)))


def test_unbalanced_null_screen_has_no_discoveries(rng):
    gene, row = np.indices((20_000, 60)).reshape(2, -1)
    data = {"y": rng.normal(size=len(row)), "case": (row < 5) * 1.0, "gene": gene}
    table = jaxreg.ols("y ~ case", data, by="gene").tidy(adjust="bh").query("term == 'case'")
    assert table.p_value.notna().all() and (table.p_adjusted < 0.05).sum() <= 2


def test_few_treated_units_keep_the_level(rng):
    group, unit, period = np.indices((2000, 30, 2)).reshape(3, -1)
    data = {"g": group, "unit": unit, "period": period, "y": rng.normal(size=len(unit))}
    data |= {"treated": (unit < 3) * 1.0, "x": (unit < 3) * period * 1.0}
    for formula, cluster in (("y ~ treated", "unit"), ("y ~ x | unit + period", None)):
        table = jaxreg.ols(formula, data, by="g", cluster=cluster).tidy()
        assert 0.03 < (table.query("term != 'Intercept'").p_value < 0.05).mean() < 0.07


def test_summary_counts_the_clusters(data):
    assert "firm (15 clusters) and year (20 clusters)" in str(
        jaxreg.ols("y ~ x", data, cluster=["firm", "year"])
    )
    data = data[:100]
    counts = data.groupby("g").year.nunique()
    assert f"({counts.min()} to {counts.max()} clusters)" in str(
        jaxreg.ols("y ~ x", data, by="g", cluster="year")
    )


def test_invalid_df_is_refused(data):
    with pytest.raises(ValueError, match='df must be "effective" or "conventional", not 30'):
        jaxreg.ols("y ~ x", data, df=30)
