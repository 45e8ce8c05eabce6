"""Slopes, tests and resamples where rounding, one row or one cluster could fake significance."""

import warnings

import numpy as np
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose

import jaxreg
from jaxreg import JaxregWarning

ESTIMATORS = {
    "HC3": jaxreg.ols,
    "weights": lambda formula, data: jaxreg.ols(formula, data, by="d", weights="w"),
    "effects": lambda formula, data: jaxreg.ols(f"{formula} | g", data, cluster="firm"),
    "Newey-West": lambda formula, data: jaxreg.ols(formula, data, vcov="NW", lags=3),
    "quantile": lambda formula, data: jaxreg.quantreg(formula, data, 0.3),
}
COLUMNS = ["estimate", "std_error"]


@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
@pytest.mark.parametrize(
    ("formula", "origin", "restrictions"),
    [
        ("y ~ t*x", 1.7e9, "x = t:x = 0"),
        ("y ~ t + I(t**2) + I(t**3)", 2000, "t = I(t**2) = I(t**3) = 0"),
    ],
)
def test_origin_changes_no_slope_or_test(data, estimator, formula, origin, restrictions):
    baseline, shifted = (
        estimator(formula, data.assign(t=data.year - 2000 + at)) for at in (0, origin)
    )
    for function in (jaxreg.avg_slopes, jaxreg.slopes):
        assert_allclose(function(shifted)[COLUMNS], function(baseline)[COLUMNS], 2e-4, 1e-6)
    statistics = (jaxreg.wald(fit, restrictions).statistic for fit in (shifted, baseline))
    assert_allclose(*statistics, 2e-4, equal_nan=False)
    with pytest.warns(JaxregWarning, match="follows from the others"):
        assert np.isnan(jaxreg.wald(shifted, "t = 0, 2*t = 0").statistic).all()


@pytest.mark.parametrize("unit", [1, 1e-20, 1e20])
def test_slope_is_identified_without_the_baseline_level(data, unit):
    data = data[(data.d == "v") | (data.c != "a")]
    with pytest.warns(JaxregWarning, match="rank_deficient"):
        fit = jaxreg.ols("y ~ x*c", data.assign(x=data.x * unit), by="d")
    subset = data[data.d == "u"]
    group_result = (
        smf.ols("y ~ x*c", subset).fit(cov_type="HC3").t_test([0, 0, 1, (subset.c == "c").mean()])
    )
    result = jaxreg.avg_slopes(fit, "x", unconditional=False).loc[0, COLUMNS].astype(float) * unit
    assert_allclose(result, [group_result.effect.item(), group_result.sd.item()], 1e-9)
    with pytest.warns(JaxregWarning, match="are NaN"):
        assert jaxreg.avg_slopes(fit, "c").estimate[:2].isna().all()


def test_quantile_inference_ignores_the_origin(data, rng):
    data = data.sample(8000, replace=True, random_state=0).assign(s=np.arange(8000) % 40)
    data = data.assign(x=rng.normal(size=8000), y=0.3 * rng.normal(size=8000))
    baseline = jaxreg.quantreg("y ~ x + z", data, 0.3, by="s")
    for name in "xy":
        shifted = jaxreg.quantreg(
            "y ~ x + z", data.assign(**{name: data[name] + 1.7e9}), 0.3, by="s"
        )
        assert_allclose(shifted.se[:, 1:], baseline.se[:, 1:], 1e-3)
        tests = (jaxreg.homogeneity(fit, ["x", "z"]).statistic for fit in (shifted, baseline))
        assert_allclose(*tests, 1e-2)


@pytest.mark.parametrize("method", ["cells", "bins"])
def test_cell_within_one_cluster_has_no_error(data, method):
    with pytest.warns(JaxregWarning, match="degenerate_variance"):
        fit = jaxreg.cef("y ~ g", data, method=method, cluster="g")
    with pytest.warns(JaxregWarning, match="no standard error"):
        assert jaxreg.avg_slopes(fit).std_error.isna().all()
    with pytest.warns(JaxregWarning, match="too_few_clusters"):
        jaxreg.cef("y ~ g", data.assign(one=1), method=method, cluster="one")


def test_bootstrap_error_is_nan_at_unit_leverage(data):
    fit = jaxreg.ols("y ~ x + lone", data.assign(lone=data.index == 3), vcov="iid")
    with pytest.warns(JaxregWarning, match="some resamples"):
        assert np.isnan(jaxreg.bootstrap(fit).se).tolist() == [False, False, True]


def test_perfect_fit_gives_no_p_value(data):
    data = data.assign(y=0.1 + 0.3 * data.x)
    with warnings.catch_warnings(action="ignore"):
        tables = [
            jaxreg.avg_slopes(jaxreg.ols("y ~ x*z", data), unconditional=True),
            jaxreg.avg_slopes(jaxreg.cef("y ~ x", data, method="neural", max_steps=200)),
            jaxreg.bootstrap(jaxreg.ols("y ~ x + z", data), 99).tidy(),
            jaxreg.bootstrap(jaxreg.quantreg("y ~ x + z", data), 99).tidy(),
            jaxreg.mean_group(jaxreg.ols("y ~ x + z", data, by="g")).tidy(),
            jaxreg.omitted_variable_bias("y ~ x", "y ~ x + z", data).tidy(),
        ]
    assert [table.p_value.count() for table in tables] == [0] * len(tables)


def test_constant_outcome_has_no_r2_under_fixed_effects(data):
    with pytest.warns(JaxregWarning, match="perfect_fit"):
        fit = jaxreg.ols("y ~ x | year", data.assign(y=0.1), by="g", weights="w")
    assert np.isnan([fit.r2, fit.within_r2]).all()


def test_wald_rejects_unsupported_fits(data):
    with pytest.raises(TypeError, match="not RollingFit"):
        jaxreg.wald(jaxreg.rolling_ols("y ~ x", data, window=20), "x = 0")
