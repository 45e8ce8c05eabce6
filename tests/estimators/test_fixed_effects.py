"""Absorbed fixed effects equal the regression with dummies."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose, assert_array_equal
from oracles import COVARIANCE_KINDS, assert_same_fit, fit_statsmodels

from jaxreg import JaxregWarning, fixed_effects, ols
from jaxreg.kernels.fixed_effects import leverage, schur

quiet = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")


def fit_with_dummies(data, sets, vcov="HC1", weights=None, cluster=None, regressors=("x", "z")):
    """statsmodels on the regressors and a basis of the dummies' span."""
    dummies = np.hstack([pd.get_dummies(data.groupby(item.split("^")).ngroup()) for item in sets])
    basis = np.linalg.svd(dummies * 1.0, full_matrices=False)[0][
        :, : np.linalg.matrix_rank(dummies * 1.0)
    ]
    X = np.hstack([data[list(regressors)], basis])
    return fit_statsmodels(
        X, data.y, vcov, data.get(weights), None if cluster is None else data[cluster]
    )


def assert_matches(fit, expected, index=()):
    assert_allclose(fit.coef[index], expected.params[:2], rtol=1e-9)
    assert_allclose(fit.vcov[index], expected.cov_params()[:2, :2], rtol=1e-8)
    actual = [np.asarray(item)[index] for item in (fit.df_resid, fit.rss, fit.r2, fit.adj_r2)]
    assert_allclose(
        actual, [expected.df_resid, expected.ssr, expected.rsquared, expected.rsquared_adj], 1e-9
    )


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("sets", "errors"),
    [
        *((["firm"], {"vcov": kind}) for kind in COVARIANCE_KINDS),
        (["firm"], {"cluster": "year"}),
        (["firm", "year"], {"vcov": "iid"}),
        (["firm", "year"], {"vcov": "HC1"}),
        (["firm", "c"], {"cluster": "year"}),
        (["c", "firm^d", "year"], {"vcov": "HC1"}),
    ],
    ids=str,
)
def test_equals_the_dummy_regression(data, sets, errors, weights):
    fit = ols(f"y ~ x + z | {' + '.join(sets)}", data, weights=weights, **errors)
    expected = fit_with_dummies(data, sets, weights=weights, **errors)
    assert fit.terms == ["x", "z"]
    assert_matches(fit, expected)
    assert_allclose(fit.residuals, expected.resid, atol=1e-9)
    assert_array_equal(fit.predict(data), fit.fitted)
    only_effects = fit_with_dummies(data, sets, weights=weights, regressors=())
    assert fit.glance().within_r2[0] == pytest.approx(1 - expected.ssr / only_effects.ssr)


@pytest.mark.parametrize("sets", ["firm", "firm + year"])
@pytest.mark.parametrize("errors", ["iid", "HC1", "firm", "block"])
def test_equals_fixest(sets, errors):
    directory = Path(__file__).with_name("fixest")
    panel, recorded = (pd.read_csv(directory / f"{name}.csv") for name in ("panel", "expected"))
    expected = recorded[(recorded.sets == sets) & (recorded.errors == errors)].set_index("term")
    options = {"cluster" if errors in panel else "vcov": errors}
    fit = ols(f"y ~ x + z + c | {sets}", panel, weights="w", df="conventional", **options)
    table = fit.tidy().set_index("term").drop(columns="df")
    assert_allclose(table, expected.loc[table.index, table.columns], rtol=1e-7)


@quiet
@pytest.mark.parametrize("sets", [["firm"], ["firm", "year"], ["firm", "year", "c"]], ids=str)
def test_batch_equals_the_loop_in_any_units(data, sets):
    data.loc[data.g == 1, ["x", "y"]] *= 1e-9
    data.loc[data.g == 0, "y"] = np.nan
    data.loc[::7, "w"], data.loc[3::11, "firm"] = 0, None
    formula = f"y ~ x + z | {' + '.join(sets)}"
    fit = ols(formula, data, by="g", weights="w", vcov="HC1")
    assert list(fit.status) == ["no_data", "ok", "ok", "ok"]
    for g in (1, 2, 3):
        rows = data[(data.g == g) & (data.w > 0)].dropna()
        group_fit = ols(formula, rows, weights="w", vcov="HC1")
        assert_allclose([fit.coef[g], fit.se[g]], [group_fit.coef, group_fit.se], rtol=1e-9)
        assert_allclose(fit.fitted[rows.index], group_fit.fitted, rtol=1e-7)
    assert_matches(fit, fit_with_dummies(rows, sets, weights="w"), 3)
    assert_same_fit(
        fit, ols(formula, data.sample(frac=1, random_state=0), by="g", weights="w", vcov="HC1")
    )


def test_nesting_is_detected_per_group(data):
    data["cluster"] = data.firm.where(data.d == "u", data.year)
    fit = ols("y ~ x + z | firm + c", data, by="d", cluster="cluster")
    for g, (_, rows) in enumerate(data.groupby("d")):
        assert_allclose(fit.se[g], ols("y ~ x + z | firm + c", rows, cluster="cluster").se)


def test_singletons_stay_and_change_no_slope_or_hc3_error(data):
    data.loc[:4, "firm"] = range(100, 105)
    fit, fit_without_singletons = (
        ols("y ~ x + z | firm", d, weights="w") for d in (data, data[5:])
    )
    assert (fit.nobs, fit.df_resid) == (400, fit_without_singletons.df_resid)
    assert_allclose(
        [fit.coef, fit.se], [fit_without_singletons.coef, fit_without_singletons.se], rtol=1e-10
    )


@pytest.mark.parametrize("sets", ["firm", "firm + year"])
@pytest.mark.parametrize("absorbed", ["1e6 + sqrt(firm)", "x + 1e6 * log(firm + 2)"])
def test_absorbed_regressor_is_collinear(data, sets, absorbed):
    data["big"] = data.eval(absorbed + " + sin(year)" * ("year" in sets))
    with pytest.warns(JaxregWarning, match="Not identified:.*big"):
        fit = ols(f"y ~ x + big + z | {sets}", data, weights="w")
    expected = ols(f"y ~ x + z | {sets}", data, weights="w")
    keep = [np.nan if "x" in absorbed else 1, np.nan, 1]
    assert_allclose(
        [fit.coef, fit.se],
        np.array([expected.coef, expected.se])[:, [0, 0, 1]] * keep,
        1e-7,
        equal_nan=True,
    )
    assert_allclose(fit.fitted, expected.fitted, atol=1e-7)
    assert fixed_effects(fit)["firm"].estimate.isna().all()


@pytest.mark.parametrize("sets", ["firm", "firm + year"])
def test_timestamp_offsets_and_perfect_fits_are_handled(data, sets):
    data["z"] = np.arange(400.0)
    fit, baseline = (ols(f"y ~ x + z | {sets}", d) for d in (data.assign(z=data.z + 1.7e9), data))
    assert_same_fit(fit, baseline)
    assert_allclose(fit.residuals, baseline.residuals, atol=1e-9)
    with pytest.warns(JaxregWarning, match="perfect_fit"):
        ols(
            f"y ~ x + z | {sets}",
            data.eval("y = 0.3 * x + sin(firm)" + " + log(year)" * ("year" in sets)),
        )


@pytest.fixture
def chain(rng):
    """Each worker shares a firm with the next, and with nobody else."""
    worker = np.repeat(np.arange(300), 4)
    data = pd.DataFrame({"worker": worker, "firm": worker + np.arange(1200) % 2})
    data[["x", "z", "y"]] = 1e-4 * (
        rng.normal(size=(1200, 3)) + 0.1 * data.firm.to_numpy()[:, None]
    )
    return data


def test_poorly_connected_effects_converge_in_small_units(chain):
    assert_matches(
        ols("y ~ x + z | worker + firm", chain), fit_with_dummies(chain, ["worker", "firm"])
    )


def test_failure_to_converge_is_a_status(chain, data, monkeypatch):
    monkeypatch.setattr(schur, "MAX_STEPS", 12)
    both = pd.concat([chain.assign(g=0), data.assign(worker=data.year, g=1)])
    with pytest.warns(JaxregWarning, match="not_converged"):
        fit = ols("y ~ x + z | worker + firm", both, by="g")
    assert list(fit.status) == ["not_converged", "ok"]
    assert np.isnan([*fit.coef[0], *fit.se[0], fit.r2[0], *fit.fitted[:1200]]).all()
    assert_matches(fit, fit_with_dummies(data, ["firm", "year"]), 1)


def test_redundancy_among_three_effects_is_detected(data, monkeypatch):
    data["age"] = data.year - data.firm  # all three sets span a linear trend
    expected = fit_with_dummies(data, ["firm", "year", "age"])
    assert_matches(ols("y ~ x + z | firm + year + age", data), expected)
    monkeypatch.setattr(leverage, "_MAX_RANK_WORK", 0)
    fit = ols("y ~ x + z | firm + year + age", data)
    assert fit.df_resid == expected.df_resid - 1
    assert "counted in pairs" in str(fit)


def test_recovered_effects_equal_dummy_coefficients(data):
    effects = fixed_effects(ols("y ~ x + z | firm + year", data, weights="w"))
    expected = smf.wls("y ~ 0 + C(firm) + C(year) + x + z", data, weights=data.w).fit().params
    assert list(effects["year"]) == ["year", "estimate"]
    assert_allclose(effects["firm"].estimate, expected.filter(like="firm"), atol=1e-9)
    assert_allclose(effects["year"].estimate, [0, *expected.filter(like="year")], atol=1e-9)


def test_model_without_regressors_is_fitted(data):
    fit = ols("y ~ 1 | firm + year", data)
    expected = smf.ols("y ~ 0 + C(firm) + C(year)", data).fit()
    assert (fit.terms, fit.status, len(fit.tidy())) == ([], "ok", 0)
    assert fit.adj_r2 == pytest.approx(expected.rsquared_adj)
    assert_allclose(fit.predict(data), expected.fittedvalues, atol=1e-9)
    assert_allclose(fixed_effects(fit)["firm"].estimate, expected.params[:15], atol=1e-9)
    assert "Fixed effects: firm" in str(fit)


def test_predict_needs_known_and_linked_levels(data):
    data = data[(data.firm < 7) == (data.year < 2004)]
    fit = ols("y ~ x + z | firm + year", data)
    assert_matches(fit, fit_with_dummies(data, ["firm", "year"]))
    new = pd.DataFrame({"x": 1, "z": 2, "firm": [99, 1, 12], "year": [2000, 2010, 2010]})
    with pytest.warns(JaxregWarning, match="new level of firm.*link between fixed effects"):
        values = fit.predict(new)
    firm, year = (table.set_index(name).estimate for name, table in fixed_effects(fit).items())
    assert_allclose(
        values, [np.nan, np.nan, fit.coef @ [1, 2] + firm[12] + year[2010]], equal_nan=True
    )


def test_several_effects_default_to_hc1_with_a_note(data):
    text = str(ols("y ~ x + z | firm + year", data))
    assert "Standard errors: HC1" in text
    assert "Fixed effects: firm (15), year (20)" in text


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x | firm | year", {}, r"one \|"),
        ("y ~ x | ", {}, "Name the fixed effects"),
        ("y ~ x | log(z)", {}, "are columns"),
        ("y ~ x | frim", {}, "no column 'frim'"),
    ],
)
def test_invalid_arguments_raise(data, formula, options, message):
    with pytest.raises(ValueError, match=message):
        ols(formula, data, **options)
