"""Panel syntax, varying slopes, leverage with several sets, and poorly connected effects."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose
from matplotlib.figure import Figure
from oracles import load_dataset

import jaxreg
from jaxreg import JaxregWarning
from jaxreg.kernels.fixed_effects import schur

RECORDED = pd.read_csv(Path(__file__).parent / "fixest/panels.csv").groupby("model")
EVENT_TERM = "i(event, treated, ref=-1)"


@pytest.fixture
def castle():
    data = load_dataset("causaldata", "castle")
    first_year = data.year.where(data.post > 0).groupby(data.sid).transform("min")
    return data.assign(
        treated=first_year.notna(), event=(data.year - first_year).fillna(-1000).astype(int)
    )


def assert_matches_fixest(fit, model):
    expected = RECORDED.get_group(model)
    assert fit.nobs == expected.nobs.iloc[0]
    assert_allclose(fit.coef, expected.estimate, rtol=1e-7)
    assert_allclose(fit.se, expected.std_error)


@pytest.mark.filterwarnings("ignore:.*leverage_one")
def test_event_study_matches_fixest_and_is_plotted(castle):
    fit = jaxreg.ols(f"l_homicide ~ {EVENT_TERM} | sid + year", castle, cluster="sid")
    expected = RECORDED.get_group("event")
    assert fit.terms == expected.term.tolist()
    assert_allclose(fit.coef, expected.estimate)
    has_error = np.isfinite(fit.se)  # the outermost periods rest on one state
    assert has_error[1:-1].all()
    assert_allclose(fit.se[has_error], expected.std_error[has_error])
    points, reference = jaxreg.plot.event_study(fit, ax=Figure().subplots()).lines[1:]
    assert_allclose(points.get_ydata(), fit.coef)
    assert reference.get_xdata().tolist() == [-1]


def test_wald_tests_a_term_by_its_name(data):
    fit = jaxreg.ols("y ~ x + i(g, z, ref=[0, 2]) + c | firm", data)
    for name, restrictions in {
        "i(g, z, ref=[0, 2])": ["g::1:z", "g::3:z"],
        "c = 0": ["c[T.b]", "c[T.c]"],
    }.items():
        assert_allclose(jaxreg.wald(fit, name).p_value, jaxreg.wald(fit, restrictions).p_value)
    assert_allclose(fit.predict(data), fit.fitted)


def test_unit_trends_match_fixest(castle):
    fit = jaxreg.ols("l_homicide ~ post | sid[year] + year", castle, cluster="sid")
    assert_matches_fixest(fit, "trends")


@pytest.mark.parametrize("time", ["year", "date", "fifth_year"])
def test_lags_with_gaps_match_fixest(rng, time):
    firms = load_dataset("plm", "EmplUK")
    firms = firms[np.arange(1, len(firms) + 1) % 11 != 0].sample(frac=1, random_state=rng)
    firms = firms.assign(date=pd.to_datetime(firms.year, format="%Y"), fifth_year=5.0 * firms.year)
    formula = "diff(emp) ~ lag(wage, 1) + lead(output, 2) + diff(capital) | firm + year"
    fit = jaxreg.ols(formula, firms, cluster="sector^year", panel=("firm", time))
    assert_matches_fixest(fit, "lags")
    assert_allclose(fit.predict(firms)[fit.sample.keep], fit.fitted[fit.sample.keep])


def test_panel_functions_nest_and_stay_within_groups():
    data = {"g": [0, 0, 0, 1, 1, 1], "id": [7] * 6, "t": [1, 2, 3] * 2, "x": [1.0, 2, 8, 1, 3, 27]}
    with pytest.warns(JaxregWarning, match="no_residual_df"):
        fit = jaxreg.ols("diff(log(x)) ~ 0 + lag(diff(log(x)))", data, by="g", panel=("id", "t"))
    assert_allclose(fit.coef, [[2], [2]])


@pytest.mark.parametrize(
    ("formula", "panel", "message"),
    [
        ("y ~ lag(x)", None, "needs panel="),
        ("y ~ lag(x)", ("firm", "year"), "must identify the rows"),
        ("y ~ lag(x)", ("firm", "z"), "whole numbers or dates"),
        ("y ~ lag(x, 0.5)", ("firm", "year"), "whole number of periods"),
        ("y ~ i(g, x, ref=9)", None, "ref=9 is not among the levels"),
        ("y ~ x | firm[[z]]", None, "varying slope"),
    ],
)
def test_invalid_panel_syntax_names_the_cause(data, formula, panel, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.ols(formula, data, panel=panel)


@pytest.mark.parametrize("vcov", ["iid", "HC2", "HC3"])
@pytest.mark.parametrize(
    ("effects", "dummies"),
    [
        ("firm + year + c", "C(firm) + C(year) + c"),
        ("firm[z, trend]", "C(firm)*(z + trend)"),
        ("year + c[stamp] + firm[z]", "C(year) + c*trend + C(firm)*z"),
    ],
)
def test_slopes_and_leverages_equal_the_regression_with_dummies(data, effects, dummies, vcov):
    data = data.assign(trend=data.year - 2000, stamp=1.7e9 + data.year)
    fit = jaxreg.ols(f"y ~ x | {effects}", data, weights="w", vcov=vcov)
    with warnings.catch_warnings(action="ignore", category=JaxregWarning):  # redundant dummies
        expected = jaxreg.ols(f"y ~ x + {dummies}", data, weights="w", vcov=vcov)
    index = expected.terms.index("x")
    assert fit.df_resid == expected.df_resid
    assert_allclose([fit.coef[0], fit.se[0]], [expected.coef[index], expected.se[index]])
    assert_allclose(fit.predict(data), expected.fitted, atol=1e-5)
    assert_allclose(jaxreg.influence(fit).leverage, jaxreg.influence(expected).leverage)


def test_grouped_leverages_equal_statsmodels(data):
    fit = jaxreg.ols("y ~ x | firm + c", data[data.g > 1], by="g", vcov="HC3")
    for se, (_, part) in zip(fit.se, data[data.g > 1].groupby("g"), strict=True):
        assert_allclose(se, smf.ols("y ~ x + C(firm) + c", part).fit(cov_type="HC3").bse["x"])


def test_slope_of_a_level_without_variation_is_not_estimated(data):
    data = data.assign(z=data.z.where(data.firm != 3, 2.0))
    fit = jaxreg.ols("y ~ x | firm[z]", data)
    slopes = jaxreg.fixed_effects(fit)["firm[z]"].estimate
    expected = smf.ols("y ~ x + 0 + C(firm) + C(firm):z", data[data.firm != 3]).fit()
    assert np.isnan(slopes).tolist() == [firm == 3 for firm in range(15)]
    assert_allclose(slopes.dropna(), expected.params.filter(like=":z"), atol=0.1)
    assert fit.df_resid == 400 - 1 - 15 - 14
    with pytest.warns(JaxregWarning, match="Some predictions are NaN"):
        values = fit.predict({"x": [0, 0], "z": [2, 3], "firm": [3, 3]})
    assert np.isnan(values).tolist() == [False, True]


@pytest.mark.parametrize("max_flops", [2000, 0], ids=["factorization", "tree"])
def test_long_chain_equals_its_exact_solution(rng, monkeypatch, max_flops):
    """A chain has no cycle, so its effects fit the mean of every link."""
    monkeypatch.setattr(schur, "_MAX_FACTOR_FLOPS", max_flops)
    monkeypatch.setattr(schur, "MAX_STEPS", 100)
    links = np.arange(20_000).repeat(3)
    x, y = rng.normal(size=(2, len(links))) + rng.normal(size=(2, 20_000)).cumsum(1)[:, links]
    data = {"x": x, "y": y + x, "link": links, "worker": links // 2, "firm": (links + 1) // 2}
    fit, expected = (
        jaxreg.ols(f"y ~ x | {e}", data, vcov="HC1") for e in ("worker + firm", "link")
    )
    assert_allclose([fit.coef, fit.se], [expected.coef, expected.se], rtol=1e-9)


@pytest.mark.parametrize(
    ("formula", "scale"),
    [("y ~ lag(log(z))", "dyex"), ("diff(y) ~ x", "eydx"), ("y ~ x + diff(x)", "dydx")],
)
def test_slope_through_a_panel_function_is_refused(data, formula, scale):
    data["unit"], data["t"] = np.divmod(np.arange(len(data)), 20)
    with pytest.raises(ValueError, match="cannot see through"):
        jaxreg.avg_slopes(jaxreg.ols(formula, data, panel=("unit", "t")), scale=scale)


def test_business_month_ends_are_months_and_codes_are_refused(data):
    dates = pd.date_range("1990-01-01", periods=len(data), freq="BME")
    fit = partial(jaxreg.ols, "y ~ lag(x)", panel=("unit", "t"))
    assert fit(data.assign(unit=0, t=dates)).nobs == len(data) - 1
    with pytest.raises(ValueError, match="looks like yyyymm"):
        fit(data.assign(unit=0, t=100 * dates.year + dates.month))
