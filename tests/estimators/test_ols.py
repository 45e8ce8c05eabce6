"""`ols` on frames: inference against statsmodels, and the cases that other tools get wrong."""

import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose, assert_array_equal
from oracles import COVARIANCE_KINDS, add_intercept, assert_same_fit, fit_statsmodels, solve_exactly

import jaxreg
from jaxreg import JaxregWarning, ols

pytestmark = pytest.mark.usefixtures("each_execution")

quiet = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
ERRORS = [
    *({"vcov": kind} for kind in COVARIANCE_KINDS),
    {"cluster": "firm"},
    {"cluster": ["firm", "year"]},
]


def fit_reference(rows, vcov="HC3", weights=None, cluster=None):
    ids = None if cluster is None else rows[cluster]
    return fit_statsmodels(add_intercept(rows.x, rows.z), rows.y, vcov, rows.get(weights), ids)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("errors", ERRORS, ids=str)
@pytest.mark.parametrize("by", [None, "d"])
def test_all_statistics_equal_statsmodels(data, by, errors, weights):
    fit = ols("y ~ x + z", data, by=by, weights=weights, df="conventional", **errors)
    tidy, glance = fit.tidy(), fit.glance()
    for g, rows in enumerate([rows for _, rows in data.groupby(by)] if by else [data]):
        expected, index = fit_reference(rows, weights=weights, **errors), g if by else ()
        assert_allclose(fit.vcov[index], expected.cov_params(), rtol=1e-9)
        inference = [expected.params, expected.bse, expected.tvalues, expected.pvalues]
        assert_allclose(
            tidy.iloc[3 * g : 3 * g + 3, -7:-1].T, [*inference, *expected.conf_int().T], 1e-8
        )
        statistics = [len(rows), 3, expected.rsquared, expected.rsquared_adj, expected.scale**0.5]
        assert_allclose(glance.iloc[g, -6:-1].astype(float), statistics, rtol=1e-10)
        squares = [np.asarray(item)[index] for item in (fit.rss, fit.ess, fit.tss)]
        assert_allclose(squares, [expected.ssr, expected.ess, expected.centered_tss], rtol=1e-10)
        assert_allclose(fit.fitted[rows.index], expected.fittedvalues, atol=1e-11)
        assert_allclose(fit.residuals[rows.index], expected.resid, atol=1e-11)


@pytest.mark.parametrize("errors", ERRORS[-3:], ids=str)
@quiet
def test_very_unequal_group_sizes_are_accurate(rng, errors):
    g = rng.permutation(np.r_[np.full(700_000, 5000), np.repeat(np.arange(20_000), 12)])
    data = pd.DataFrame(rng.normal(size=(len(g), 3)), columns=["x", "z", "y"])
    data = data.assign(g=g, firm=rng.integers(500, size=len(g)), year=rng.integers(99, size=len(g)))
    fit = ols("y ~ x + z", data, by="g", **errors)
    for key in (0, 4999, 5000, 5001, 19_999):
        assert_allclose(fit.se[key], fit_reference(data[g == key], **errors).bse, rtol=1e-8)


@quiet
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("errors", [ERRORS[4], ERRORS[5]], ids=str)
def test_batch_equals_the_loop_in_any_row_order(data, seed, errors):
    rng = np.random.default_rng(seed)
    data["g"] = rng.geometric(0.08, len(data))
    data["x"] = data.x.round().mask(rng.random(len(data)) < 0.05)  # ties make collinear groups
    fit = ols("y ~ x + z", data, by="g", weights="w", **errors)
    order = rng.permutation(len(data))
    shuffled = ols("y ~ x + z", data.iloc[order], by="g", weights="w", **errors)
    assert_same_fit(fit, shuffled, 1e-7)
    assert_allclose(shuffled.fitted, fit.fitted[order], atol=1e-9, equal_nan=True)
    assert len(set(fit.status)) > 2
    for g, (_, rows) in enumerate(data.groupby("g")):
        if fit.nobs[g]:
            group_fit = ols("y ~ x + z", rows, weights="w", **errors)
            assert group_fit.status == fit.status[g]
            assert_allclose(
                [group_fit.coef, group_fit.se], [fit.coef[g], fit.se[g]], rtol=1e-9, equal_nan=True
            )


@pytest.mark.parametrize("errors", [ERRORS[0], ERRORS[4], ERRORS[5]], ids=str)
@pytest.mark.parametrize(
    ("x", "z", "y", "w"), [(1e-9, 1e12, 1, 1), (1e12, 1, 1e-9, 1e-20), (1e-60, 1e60, 1e40, 1e9)]
)
def test_units_do_not_matter(data, errors, x, z, y, w):
    baseline = ols("y ~ x + z", data, weights="w", **errors)
    scaled = data.assign(x=data.x * x, z=data.z * z, y=data.y * y, w=data.w * w)
    fit = ols("y ~ x + z", scaled, weights="w", **errors)
    units = np.array([1, x, z]) / y
    assert_allclose([fit.coef * units, fit.se * units], [baseline.coef, baseline.se], rtol=1e-11)
    assert fit.r2 == pytest.approx(baseline.r2, rel=1e-12)


@pytest.mark.parametrize("formula", ["y ~ t + x", "y ~ 0 + one + t + x", "y ~ 0 + t + x + one"])
@pytest.mark.parametrize("offset", [1.7e9, 1.7e12])
def test_timestamp_regressor_is_accurate(data, formula, offset):
    data = data[:60].assign(t=np.arange(60.0), one=1)
    baseline, fit = ols(formula, data), ols(formula, data.assign(t=data.t + offset))
    slopes = [fit.terms.index("t"), fit.terms.index("x")]
    assert_allclose(
        [fit.coef[slopes], fit.se[slopes]], [baseline.coef[slopes], baseline.se[slopes]], 1e-10
    )
    assert fit.r2 == pytest.approx(baseline.r2, rel=1e-10)
    assert_allclose(fit.residuals, baseline.residuals, atol=1e-10)


def test_cubic_in_calendar_years_is_accurate(data):
    fit = ols("y ~ year + I(year**2) + I(year**3)", data)
    year = data.year.to_numpy(float)
    assert_allclose(
        fit.coef, solve_exactly(add_intercept(year, year**2, year**3), data.y), rtol=1e-9
    )
    baseline = ols("y ~ year + I(year**2) + I(year**3)", data.assign(year=year - 2004))
    assert fit.se[3] == pytest.approx(baseline.se[3], rel=1e-9)


def test_huge_outcome_that_varies_little_is_no_perfect_fit(data):
    data["y"] = data.y.round(1) / 8 + 1e12
    fit, baseline = ols("y ~ x + z", data), ols("y ~ x + z", data.assign(y=data.y - 1e12))
    assert_allclose([*fit.se, fit.r2], [*baseline.se, baseline.r2], rtol=1e-10)


def test_outliers_of_tiny_weight_cost_no_accuracy(data):
    data.loc[:2, ["y", "w"]] = 1e9, 1e-18
    assert ols("y ~ x + z", data, weights="w").r2 == pytest.approx(
        fit_reference(data, weights="w").rsquared, rel=1e-10
    )


@pytest.mark.parametrize("errors", ERRORS, ids=str)
def test_collinear_terms_are_reported_and_others_estimated(data, errors):
    with pytest.warns(JaxregWarning, match="Not identified: x, x2"):
        fit = ols("y ~ x + x2 + z", data.assign(x2=2 * data.x), df="conventional", **errors)
    expected = fit_reference(data, **errors)
    assert (fit.status, fit.rank) == ("rank_deficient", 3)
    assert np.isnan([fit.coef[1:3], fit.se[1:3]]).all()
    assert_allclose(fit.tidy().p_value[[0, 3]], expected.pvalues[[0, 2]], rtol=1e-8)
    assert_allclose(fit.fitted, expected.fittedvalues, atol=1e-11)
    assert fit.adj_r2 == pytest.approx(expected.rsquared_adj)


@quiet
def test_full_dummy_set_with_intercept_is_collinear(data):
    fit = ols("y ~ u + v + x", data.assign(u=data.d == "u", v=data.d == "v"))
    expected = fit_statsmodels(add_intercept(data.d == "v", data.x), data.y)
    assert_allclose(fit.coef, [np.nan, np.nan, np.nan, expected.params[2]], equal_nan=True)
    assert fit.se[3] == pytest.approx(expected.bse[2])


@quiet
def test_column_constant_up_to_rounding_is_collinear(data):
    fit = ols("y ~ x + z", data.assign(z=(data.z + 0.3) - data.z))
    assert_allclose(fit.coef, [np.nan, np.polyfit(data.x, data.y, 1)[0], np.nan], equal_nan=True)


@quiet
def test_group_without_the_baseline_level_is_fitted(data):
    data = data[(data.g != 2) | (data.c != "a")]
    fit, rows = ols("y ~ c + x", data, by="g"), data[data.g == 2]
    expected = fit_statsmodels(add_intercept(rows.c == "c", rows.x), rows.y)
    assert_allclose(fit.coef[2], [np.nan, np.nan, np.nan, expected.params[2]], equal_nan=True)
    assert fit.se[2, 3] == pytest.approx(expected.bse[2])
    assert list(fit.status) == ["ok", "ok", "rank_deficient", "ok"]
    assert_allclose(fit.fitted[data.g == 2], expected.fittedvalues)
    assert_array_equal(np.isnan(fit.predict({"c": ["a", "b"], "x": [1, 1], "g": [2, 2]})), [1, 0])


def test_small_groups_keep_their_index(data):
    data["g"] = np.r_[0, 1, 1, 2, 2, 2, 3, 3, np.full(392, 4)]
    data.loc[data.g == 3, "y"] = np.nan
    with pytest.warns(JaxregWarning, match="4 of 5 groups") as caught:
        fit = ols("y ~ x + z", data, by="g")
    assert len(caught) == 1
    assert list(fit.glance().status) == ["too_few_rows"] * 2 + ["no_residual_df", "no_data", "ok"]
    assert_array_equal(fit.nobs, [1, 2, 3, 0, 392])
    rows = data[data.g == 2]
    assert_allclose(fit.coef[2], solve_exactly(add_intercept(rows.x, rows.z), rows.y))
    assert np.isnan(fit.coef[[0, 1, 3]]).all()
    assert np.isnan(fit.tidy().p_value[:12]).all()
    assert_allclose(fit.fitted[:8], data.y[:8], equal_nan=True)


@pytest.mark.parametrize("errors", [ERRORS[0], ERRORS[4], ERRORS[5]], ids=str)
@pytest.mark.parametrize("coef", [[0.1, 0.7, -0.3], [0.1, 0, 0], [0, 0, 0]], ids=str)
def test_perfect_fit_has_no_p_values(data, errors, coef):
    with pytest.warns(JaxregWarning, match="perfect_fit"):
        fit = ols("y ~ x + z", data.assign(y=add_intercept(data.x, data.z) @ coef), **errors)
    assert_allclose(fit.coef, coef, atol=1e-15)
    assert_array_equal([*fit.se, fit.rss], 0)
    assert fit.tidy().p_value.isna().all()


@pytest.mark.parametrize("errors", ERRORS, ids=str)
@pytest.mark.filterwarnings("ignore:The fit has status indefinite_covariance")
def test_zero_weights_are_absent_rows(data, errors):
    data = data[:60].assign(w=data.w * (data.firm < 5))
    data.loc[data.w == 0, "d"] = "only here"
    fit, absent = (
        ols("y ~ scale(x) + d", d, weights="w", **errors) for d in (data, data[data.w > 0])
    )
    assert_same_fit(fit, absent)
    pd.testing.assert_frame_equal(fit.tidy(), absent.tidy())


@pytest.mark.parametrize("vcov", ["HC2", "HC3"])
def test_single_row_dummy_affects_only_its_own_error(data, vcov):
    with pytest.warns(JaxregWarning, match="No standard error: lone"):
        fit = ols("y ~ x + lone + z", data.assign(lone=data.index == 7), vcov=vcov)
    expected = fit_reference(data.drop(7), vcov)
    assert fit.status == "leverage_one"
    assert np.isfinite(fit.coef).all()
    assert_allclose(fit.se, np.insert(expected.bse, 2, np.nan), rtol=1e-10, equal_nan=True)


@pytest.mark.parametrize("change", [{"w": 1e16}, {"x": 1e8}], ids=str)
def test_leverage_that_only_rounds_to_one_gives_no_wrong_errors(data, change):
    data.loc[0, list(change)] = list(change.values())
    with pytest.warns(JaxregWarning, match="leverage_one"):
        assert np.isnan(ols("y ~ x + z", data, weights="w").se).all()


@quiet
def test_too_few_clusters_give_a_status(data):
    one = ols("y ~ x + z", data.assign(firm=1), cluster="firm")
    assert one.status == "too_few_clusters"
    two = ols("y ~ d", data, cluster="d")
    assert two.status == "leverage_one"
    assert np.isnan([*one.se, *two.se]).all()
    assert np.isfinite([*one.coef, *two.coef]).all()


@quiet
def test_cell_without_variation_gets_no_p_value(data):
    fit = ols("y ~ 0 + c", data.assign(y=data.y.where(data.c != "a", 0.3)))
    assert fit.status == "degenerate_variance"
    assert_array_equal(np.isnan(fit.se), [True, False, False])


@pytest.mark.parametrize("terms", ["d + x", "share + I(1 - share) + x"])
def test_r2_is_centered_whenever_a_constant_is_spanned(data, terms):
    data["share"] = (data.d == "u") * 0.3 + 0.1
    fit, intercept_fit = ols(f"y ~ 0 + {terms}", data), ols("y ~ d + x", data)
    assert (fit.r2, fit.adj_r2) == pytest.approx((intercept_fit.r2, intercept_fit.adj_r2))
    assert "ncentred" not in str(fit)


def test_r2_is_uncentered_and_labeled_otherwise(data):
    fit, expected = ols("y ~ 0 + x + z", data), fit_statsmodels(data[["x", "z"]], data.y)
    assert (fit.r2, fit.adj_r2) == pytest.approx((expected.rsquared, expected.rsquared_adj))
    assert "Uncentred R²" in str(fit)


def test_every_status_is_explained():
    assert len({status.explanation for status in jaxreg.Status}) == len(jaxreg.Status)
