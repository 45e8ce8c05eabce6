import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from assertions import assert_allclose

import jaxreg
from jaxreg import anova, ols

ignore_warnings = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")


def test_saturated_regression_gives_the_cell_means(data):
    assert_allclose(ols("y ~ c * d", data).fitted, data.groupby(["c", "d"]).y.transform("mean"))


@pytest.mark.parametrize(
    ("terms", "reference_terms"),
    [
        ("c * d", "c * d"),
        ("c + x + z", "c + x + z"),
        ("0 + c + x", "0 + c + x"),
        ("x + z | c", "c + x + z"),
    ],
)
def test_anova_equals_statsmodels(data, terms, reference_terms):
    table = anova(ols(f"y ~ {terms}", data, by="g", vcov="iid"))
    for g, rows in data.groupby("g"):
        expected = sm.stats.anova_lm(smf.ols(f"y ~ {reference_terms}", rows).fit())
        assert table.term[table.g == g].tolist() == expected.index.tolist()
        assert_allclose(table[table.g == g].iloc[:, 2:], expected, rtol=1e-8, equal_nan=True)


def test_weighted_anova_is_a_sequence_of_fits(data):
    rss = [smf.wls(f"y ~ {terms}", data, weights=data.w).fit().ssr for terms in ("1", "x", "x + c")]
    assert_allclose(anova(ols("y ~ x + c", data, weights="w")).sum_sq, -np.diff([*rss, 0]))


@ignore_warnings
def test_anova_counts_only_the_cells_that_exist(data):
    table = anova(ols("y ~ c * d", data[(data.c != "b") | (data.d == "u")]))
    assert table.df.tolist()[:3] == [2, 1, 1]


@pytest.mark.parametrize(
    "options", [{}, {"cluster": "firm"}, {"vcov": "NW", "order": "year"}], ids=str
)
def test_robust_tests_are_wald_tests_of_the_sequential_hypotheses(data, options):
    data = data[(data.c != "c") | (data.g > 0)]  # group 0 lacks a level
    with pytest.warns(jaxreg.JaxregWarning):
        fit = jaxreg.ols("y ~ x + c", data, by="g", **options)
    table = jaxreg.anova(fit)
    for key, rows in data.groupby("g"):
        # With the later columns made orthogonal to it, x has its sequential coefficient.
        dummies = pd.get_dummies(rows.c, drop_first=True, dtype=float)
        X = np.column_stack([rows.x**0, rows.x])
        residuals = dummies - X @ np.linalg.lstsq(X, dummies)[0]
        single = jaxreg.ols(f"y ~ x + {' + '.join(dummies)}", rows.assign(**residuals), **options)
        tests = [jaxreg.wald(single, terms) for terms in ("x", list(dummies))]
        actual = table[table.g == key][["statistic", "p_value"]][:2]
        assert_allclose(actual, [[test.statistic, test.p_value] for test in tests], 1e-6)
