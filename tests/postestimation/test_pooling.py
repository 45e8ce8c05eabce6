"""Means, shrinkage and tests across groups, and Newey-West errors."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from assertions import assert_allclose
from curves import DECAY, make_decay_data
from monte_carlo import assert_rate, parametrize_reps
from oracles import load_dataset
from scipy import stats
from statsmodels.stats.multitest import multipletests

import jaxreg
from jaxreg import homogeneity, mean_group, shrink
from jaxreg.postestimation.pooling import residuals

pytestmark = pytest.mark.filterwarnings("ignore:.*groups are not ok")


@pytest.fixture(scope="module")
def schools():
    chem = load_dataset("mlmRev", "Chem97")
    return pd.DataFrame({"g": chem.school - 1, "x": chem.gcsescore})


def simulate_slopes(rng, design, slope_sd, errors):
    """Return group slopes with mean 2.5 and standard deviation `slope_sd`, and the frame."""
    count, g, x = design.g.max() + 1, design.g.values, design.x.values
    slopes = 2.5 + slope_sd * rng.normal(size=count)
    sigma = {
        "equal": 2.2,
        "by group": 2 * rng.lognormal(0, 0.5, count)[g],
        "by row": 0.8 + 2 * abs(x - 6.3),
    }[errors]
    y = rng.normal(6, 1, count)[g] + slopes[g] * (x - 6.3) + sigma * rng.normal(size=len(g))
    return slopes, design.assign(y=y)


def test_mean_group_matches_reference_on_produc():
    formula = "log(gsp) ~ log(pcap) + log(pc) + log(emp) + unemp"
    result = mean_group(jaxreg.ols(formula, load_dataset("plm", "Produc"), by="state"))
    assert_allclose([result.coef[1], result.se[1]], [-0.10485, 0.07991], atol=5e-6)
    assert len(result.left_out) == 0


def test_mean_group_reports_excluded_groups():
    fit = jaxreg.ols("MathAch ~ SES + Sex", load_dataset("nlme", "MathAchieve"), by="School")
    result = mean_group(fit)
    assert result.coef[2] == pytest.approx(1.0545, abs=5e-5)
    assert result.tidy().groups.tolist()[1:] == [160, 123]
    assert result.left_out.query("term == 'Sex[T.Male]'").reason.tolist() == ["rank_deficient"] * 37
    assert "37 rank_deficient" in str(result)


def test_fama_macbeth_equals_statsmodels(data):
    fit = jaxreg.ols("y ~ x", data, by="year", df="conventional")
    options = {"maxlags": 3, "use_correction": True}
    expected = sm.OLS(fit.coef[:, 1], np.ones(20)).fit(cov_type="HAC", cov_kwds=options, use_t=True)
    table = mean_group(fit, lags=3).tidy()
    assert_allclose(
        [table.std_error[1], table.conf_low[1]], [expected.bse[0], expected.conf_int()[0, 0]]
    )


def test_grouped_newey_west_equals_statsmodels(data):
    data["t"] = pd.date_range("2020-01-01", periods=400)
    fit = jaxreg.ols(
        "y ~ x + z",
        data.sample(frac=1, random_state=0),
        by="d",
        weights="w",
        vcov="nw",
        lags=4,
        order="t",
    )
    for i, (_, part) in enumerate(data.groupby("d")):
        expected = smf.wls("y ~ x + z", part, weights=part.w).fit(
            cov_type="HAC", cov_kwds={"maxlags": 4}
        )
        assert_allclose(fit.vcov[i], expected.cov_params())


def test_newey_west_default_lags_equal_statsmodels(data):
    fit = jaxreg.ols("y ~ x + z", data, vcov="HAC")
    assert fit.vcov_type == "Newey-West, 26 lags"
    assert_allclose(
        fit.se, smf.ols("y ~ x + z", data).fit(cov_type="HAC", cov_kwds={"maxlags": 26}).bse
    )


def test_newey_west_with_repeated_periods_equals_driscoll_kraay(data):
    options = {"time": data.year.values - 1994, "maxlags": 2, "use_correction": False}
    expected = smf.ols("y ~ x + z", data).fit(cov_type="hac-groupsum", cov_kwds=options)
    assert_allclose(jaxreg.ols("y ~ x + z", data, vcov="NW", lags=2, order="year").se, expected.bse)


def test_lags_without_newey_west_raise(data):
    with pytest.raises(ValueError, match="requires vcov='NW'"):
        jaxreg.ols("y ~ x", data, lags=2)


@pytest.mark.parametrize(("adjust", "method"), [("holm", "holm"), ("BH", "fdr_bh")])
def test_adjusted_p_values_match_reference(data, adjust, method):
    fit = jaxreg.ols("y ~ x + z", pd.concat([data, data[:1].assign(year=0)]), by="year")
    table = fit.tidy(adjust=adjust).query("term == 'z'")
    assert np.isnan(table.p_adjusted.iloc[0])
    assert_allclose(table.p_adjusted[1:], multipletests(table.p_value[1:], method=method)[1])


@pytest.mark.parametrize("errors", ["equal", "by group", "by row"])
@parametrize_reps(quick=15, full=400)
def test_homogeneity_has_nominal_size_and_power_on_chem97(rng, schools, errors, reps):
    def rejects(slope_sd):
        fit = jaxreg.ols("y ~ x", simulate_slopes(rng, schools, slope_sd, errors)[1], by="g")
        return homogeneity(fit, "x").p_value[0] <= 0.05

    assert_rate(np.mean([rejects(0) for _ in range(reps)]), reps, 0.05, (0.03, 0.08), 400)
    assert np.mean([rejects(0.5) for _ in range(max(reps // 20, 2))]) >= 0.9


def test_homogeneity_with_few_large_groups_is_a_wald_test(rng):
    design = pd.DataFrame({"g": np.arange(4).repeat(3000), "x": rng.normal(6, 1, 12_000)})
    data = simulate_slopes(rng, design, 0.05, "by row")[1].assign(firm=lambda d: d.index // 3)
    for options in ({}, {"cluster": "firm"}):
        fit = jaxreg.ols("y ~ x", data, by="g", **options)
        precision = fit.se[:, 1] ** -2
        wald = precision @ (fit.coef[:, 1] - np.average(fit.coef[:, 1], weights=precision)) ** 2
        assert_allclose(homogeneity(fit).p_value[1], stats.chi2.sf(wald, 3), rtol=0.15)


def test_homogeneity_with_too_few_clusters_raises(rng):
    design = pd.DataFrame({"g": np.arange(4).repeat(3000), "x": rng.normal(6, 1, 12_000)})
    data = simulate_slopes(rng, design, 0.05, "by row")[1].assign(firm=lambda d: d.index // 3)
    with pytest.raises(ValueError, match="too few rows, clusters or periods"):
        homogeneity(jaxreg.ols("y ~ x", data.assign(g=data.index // 30), by="g", cluster="firm"))


@pytest.mark.parametrize("errors", ["equal", "by group", "by row"])
def test_shrunken_slopes_beat_raw_and_common_ones_on_chem97(rng, schools, errors):
    truth, data = simulate_slopes(rng, schools, 0.4, errors)
    fit = jaxreg.ols("y ~ x", data, by="g")
    result = shrink(fit)
    known, common = np.isfinite(fit.coef[:, 1]), jaxreg.ols("y ~ x | g", data).coef[0]
    shrunken, raw, pooled = (
        np.mean((b - truth)[known] ** 2) for b in (result.coef[:, 1], fit.coef[:, 1], common)
    )
    assert shrunken < 0.95 * min(raw, pooled)
    covered = abs(result.coef[:, 1] - truth) < 1.96 * result.se[:, 1]
    assert 0.91 < covered[known].mean() < 0.99
    assert len(result.left_out) == 2 * 169


def test_shrinkage_equals_a_mixed_model_in_any_parameterization(rng):
    design = pd.DataFrame({"g": np.arange(300).repeat(12), "x": rng.normal(6, 1, 3600)})
    data = simulate_slopes(rng, design, 0.8, "equal")[1]
    result = shrink(jaxreg.ols("y ~ x", data, by="g", vcov="iid"))
    mixed = smf.mixedlm("y ~ I(x - 6)", data, groups="g", re_formula="~I(x - 6)").fit()
    expected = mixed.fe_params.values[1] + np.array(
        [item.values[1] for item in mixed.random_effects.values()]
    )
    assert np.std(result.coef[:, 1] - expected) < 0.05 * np.std(expected)
    moved = shrink(jaxreg.ols("y ~ x", data.assign(x=data.x * 1e3 + 1e6), by="g", vcov="iid"))
    assert_allclose(
        [moved.coef[:, 1] * 1e3, moved.se[:, 1] * 1e3],
        [result.coef[:, 1], result.se[:, 1]],
        rtol=1e-4,
    )


@pytest.mark.parametrize("kind", ["quantile", "nonlinear"])
@parametrize_reps(quick=12, full=100)
def test_pooling_accepts_nonlinear_and_quantile_fits(rng, kind, reps):
    def simulate_and_fit(slope_sd):
        data = make_decay_data(rng, [25] * 150)
        truth = 0.7 + slope_sd * rng.normal(size=150)
        noise = rng.normal(0, 0.2, len(data)) * rng.lognormal(0, 0.3, 150)[data.g]
        if kind == "quantile":
            return truth, jaxreg.quantreg(
                "y ~ w + x", data.assign(y=truth[data.g] * data.x + 4 * noise), 0.3, by="g"
            )
        data["y"] = 1 + 3 * np.exp(-truth[data.g] * data.x) + noise
        return truth, jaxreg.nls(DECAY, data, ["a", "b"], {"c": 0.7}, by="g")

    p_values = [
        homogeneity(fit, fit.terms[2]).p_value[0]
        for fit in (simulate_and_fit(0)[1] for _ in range(reps))
    ]
    assert stats.kstest(p_values, "uniform").pvalue > 0.005
    truth, fit = simulate_and_fit(0.12)
    assert homogeneity(fit).p_value[2] < 0.01
    errors = [np.mean((b - truth) ** 2) for b in (shrink(fit).coef[:, 2], fit.coef[:, 2], 0.7)]
    assert errors[0] < min(errors[1:])
    assert abs(mean_group(fit).coef[2] - truth.mean()) < 0.04


def test_fit_without_groups_is_refused(data):
    for function in (mean_group, shrink, homogeneity):
        with pytest.raises(ValueError, match="needs a fit with by="):
            function(jaxreg.ols("y ~ x", data))


def test_maketables_reads_a_fit(data):
    maketables = pytest.importorskip("maketables")
    fit = jaxreg.ols("y ~ x | year", data, cluster="firm")
    text = maketables.ETable([fit, jaxreg.quantreg("y ~ x", data)]).df.to_string()
    assert all(part in text for part in (f"{fit.coef[0]:.3f}", f"{fit.se[0]:.3f}", "year", "400"))
    average = mean_group(jaxreg.ols("y ~ x", data, by="year"))
    assert f"{average.se[1]:.3f}" in maketables.ETable([average]).df.to_string()


def add_month_labels(data):
    """Add `month`, as text whose alphabetical order is not chronological."""
    data["month"] = pd.to_datetime(data.year * 31, unit="D").dt.strftime("%b %Y")


def test_unsortable_periods_raise_in_mean_group(data):
    add_month_labels(data)
    with pytest.raises(ValueError, match="order of time"):
        mean_group(jaxreg.ols("y ~ x", data, by="month"), lags=2)


def test_unordered_categorical_periods_raise(data):
    add_month_labels(data)
    with pytest.raises(ValueError, match="order of time"):
        jaxreg.ols("y ~ x", data.astype({"month": "category"}), vcov="NW", order="month")


def test_ordered_categorical_periods_equal_numeric_periods(data):
    add_month_labels(data)
    ordered = pd.Categorical(data.month, data.sort_values("year").month.unique(), ordered=True)
    fits = (
        jaxreg.ols("y ~ x", data.assign(t=t), vcov="NW", order="t") for t in (ordered, data.year)
    )
    assert_allclose(*(fit.se for fit in fits))


def test_as_many_lags_as_periods_raise(data):
    with pytest.raises(ValueError, match="fewer than the 20 periods"):
        mean_group(jaxreg.ols("y ~ x", data, by="year"), lags=20)


def test_shrinkage_handles_calendar_years_and_missing_terms(rng):
    t, g = np.tile(np.arange(25), 40), np.arange(40).repeat(25)
    data = pd.DataFrame({"g": g, "t": t, "b": rng.integers(2, size=1000) * (g > 5)})
    data["y"] = rng.normal(size=40)[g] * (t / 25) ** 2 + data.b + rng.normal(size=1000)
    baseline, shifted = (
        shrink(jaxreg.ols("y ~ t + I(t**2) + b", data.assign(t=t + year), by="g"))
        for year in (0, 2000)
    )
    assert np.nanmax(abs(shifted.coef - baseline.coef)[:, 2:] / baseline.se[:, 2:]) < 0.05
    assert_allclose(shifted.se[:, 2:], baseline.se[:, 2:], rtol=0.02, equal_nan=True)
    assert baseline.left_out.term.tolist() == ["b"] * 6


@pytest.mark.parametrize("slope_sd", [1e3, 1e6])
def test_well_separated_groups_keep_their_estimates_and_errors(rng, slope_sd):
    """A near-constant term is pooled almost exactly, and the other terms are not shrunk."""
    x, d = rng.normal(size=(2, 30))
    g, errors = np.arange(200).repeat(30), rng.normal(size=6000)
    data = pd.DataFrame({"g": g, "x": np.tile(x, 200), "d": np.tile(d, 200)})
    differences = rng.normal(size=200)[g] + rng.normal(size=200)[g] * data.x
    fit, moderate_fit = (
        jaxreg.ols("y ~ x + d", data.assign(y=size * differences + errors), by="g", vcov="iid")
        for size in (slope_sd, 30)
    )
    result = shrink(fit)
    known = np.linalg.inv([[30, x.sum()], [x.sum(), x @ x]]).diagonal() ** 0.5
    assert_allclose(np.median(result.se[:, :2], axis=0), known, rtol=0.03)
    assert_allclose(result.se, shrink(moderate_fit).se, rtol=2e-3)
    assert (abs(result.coef - fit.coef)[:, :2] < 2 * known).all()


@pytest.mark.parametrize("power", [1, 2])
def test_one_dominant_difference_shrinks_alike_in_calendar_years(rng, power):
    g, t = np.arange(200).repeat(20), np.tile(np.arange(-10.0, 10), 200)
    y = 100 * rng.normal(size=200)[g] * t**power + rng.normal(size=4000)
    baseline, shifted = (
        shrink(jaxreg.ols("y ~ t + I(t**2)", {"g": g, "t": t + origin, "y": y}, by="g", vcov="iid"))
        for origin in (0, 2000)
    )
    assert abs((shifted.coef - baseline.coef) / baseline.se)[:, 2].max() < 0.01
    assert_allclose(shifted.se[:, 2], baseline.se[:, 2], rtol=0.01)


def test_batches_of_groups_change_nothing(rng, monkeypatch):
    sizes = [5, 5, 300, 5, *rng.integers(4, 40, 60), 300, 5]
    g = np.arange(len(sizes)).repeat(sizes)
    data = pd.DataFrame({"g": g, "x": rng.normal(size=len(g)), "w": rng.uniform(1, 2, len(g))})
    data["y"] = (rng.normal(size=len(g)) * (1 + abs(data.x))).mask(data.g.isin([0, 1, 3, 65]))
    with pytest.warns(jaxreg.JaxregWarning):
        fit = jaxreg.ols("y ~ x", data.sample(frac=1, random_state=0), by="g", weights="w")
    se, statistic = shrink(fit).se, homogeneity(fit).statistic
    monkeypatch.setattr(residuals, "_BATCH_ROW_COUNT", 16)
    assert_allclose(shrink(fit).se, se, rtol=1e-6, equal_nan=True)
    assert_allclose(homogeneity(fit).statistic, statistic, rtol=1e-9)
