"""Predictions, and the errors that fixed effects add to them and to slopes."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from assertions import assert_allclose

import jaxreg
from jaxreg import JaxregWarning, predictions

DUMMIES = {
    "": "",
    "| firm": "+ C(firm)",
    "| firm + c + d": "+ C(firm) + C(c) + C(d)",
    "| firm[w] + c": "+ C(firm) + C(firm):w + C(c)",
}
CLUSTERS = {"year": ["year"], "two-way": ["year", "state"]}


@pytest.fixture
def data(data, rng):
    return data.assign(
        state=rng.integers(25, size=len(data)), count=rng.poisson(np.exp(1 + data.x / 3))
    )


def get_options(vcov, data):
    """Return the covariance options of jaxreg and of statsmodels."""
    if vcov in CLUSTERS:
        groups = np.squeeze(data[CLUSTERS[vcov]].to_numpy())
        return {"cluster": CLUSTERS[vcov]}, {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    return {"vcov": vcov}, {"cov_type": "nonrobust" if vcov == "iid" else vcov}


@pytest.mark.parametrize("effects", DUMMIES)
@pytest.mark.parametrize("vcov", ["iid", "HC1", "HC3", *CLUSTERS])
@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning", "ignore:invalid value")
def test_means_equal_statsmodels_with_dummies(data, effects, vcov):
    options, peer_options = get_options(vcov, data)
    fit = jaxreg.ols(f"y ~ x + z {effects}", data, weights="w", **options)
    peer = smf.wls(f"y ~ x + z {DUMMIES[effects]}", data, weights=data.w).fit(**peer_options)
    for newdata in (data, data.head(3).assign(x=4.0)):  # a basis, and adjoint solves
        table, expected = predictions(fit, newdata), peer.get_prediction(newdata)
        assert_allclose(table.estimate, expected.predicted_mean)
        assert table.std_error.notna().mean() > 0.6
        np.testing.assert_allclose(table.std_error, expected.se_mean, 1e-7)
    gradient = np.average(peer.model.exog, 0, data.w)
    average = predictions(fit, average=True, unconditional=False)
    assert_allclose(average.std_error**2, gradient @ peer.cov_params() @ gradient)


@pytest.mark.parametrize("effects", ["", "| firm"])
def test_new_observations_equal_statsmodels(data, effects):
    fit = jaxreg.ols(f"y ~ x {effects}", data, weights="w", vcov="iid")
    peer = smf.wls(f"y ~ x {DUMMIES[effects]}", data, weights=data.w).fit()
    expected = peer.get_prediction().summary_frame(0.1)
    for interval, prefix in (("confidence", "mean"), ("prediction", "obs")):
        table = predictions(fit, None, interval, level=0.9)
        assert_allclose(table.conf_low, expected[f"{prefix}_ci_lower"])
        assert_allclose(table.conf_high, expected[f"{prefix}_ci_upper"])
    with pytest.raises(ValueError, match="no column 'w'"):
        predictions(fit, data.drop(columns="w"), "prediction")


@pytest.mark.parametrize("effects", ["", "| firm + c + d"])
@pytest.mark.parametrize("vcov", ["iid", "HC0"])
def test_poisson_means_and_slopes_equal_statsmodels(data, effects, vcov):
    fit = jaxreg.glm(f"count ~ x {effects}", data, vcov=vcov)
    formula, options = f"count ~ x {DUMMIES[effects]}", get_options(vcov, data)[1]
    peer = smf.glm(formula, data, family=sm.families.Poisson()).fit(tol=1e-13, **options)
    table, expected = predictions(fit), peer.get_prediction().summary_frame()
    assert_allclose(table.std_error, expected.mean_se)
    if vcov == "iid":
        assert_allclose(table.conf_low, expected.mean_ci_lower)
    margins = smf.poisson(formula, data).fit(disp=False, **options).get_margeff()
    assert_allclose(jaxreg.avg_slopes(fit, unconditional=False).std_error, margins.margeff_se[-1])


@pytest.mark.parametrize(
    ("estimator", "formula", "options"),
    [
        (jaxreg.ols, "y + 20 ~ x + z {}", {}),
        (jaxreg.ols, "y + 20 ~ x {}", {"by": "d"}),
        (jaxreg.ols, "y + 20 ~ x {}", {"vcov": "NW", "order": "year"}),
        (jaxreg.iv, "y + 20 ~ z {} | x ~ u", {"vcov": "HC1"}),
    ],
)
def test_elasticities_and_means_equal_those_with_dummies(data, rng, estimator, formula, options):
    data = data.assign(y=data.y + 20, u=data.x + rng.normal(0, 0.5, len(data)))
    absorbed, explicit = (
        estimator(formula.replace(" + 20", "").format(text), data, **options)
        for text in ("| c", "+ C(c)")
    )
    for function in (
        lambda fit: jaxreg.slopes(fit, "x", "eyex"),
        lambda fit: jaxreg.avg_slopes(fit, "x", by="c", scale="eydx"),
        predictions,
    ):
        assert_allclose(function(absorbed).std_error, function(explicit).std_error)


def test_curve_with_effects_equals_dummies(data):
    data = data.assign(y=data.y - 2 * data.x + 9 * np.exp(-data.w), v=1.0 * (data.d == "v"))
    absorbed = jaxreg.nls("y ~ a*exp(-b*w) | d", data, start={"a": 9, "b": 1})
    explicit = jaxreg.nls("y ~ a*exp(-b*w) + c0 + c1*v", data, params=["a", "b", "c0", "c1"])
    assert_allclose(predictions(absorbed).std_error, predictions(explicit).std_error, rtol=1e-6)


def test_level_means_have_the_error_of_a_mean(data):
    table = predictions(jaxreg.ols("y ~ 1 | c", data, vcov="HC2"))
    assert_allclose(table.std_error, data.groupby("c").y.transform("sem"))
    assert_allclose(table.df, data.groupby("c").y.transform("size") - 1)


def test_effect_nested_in_a_cluster_has_no_error_but_the_average_has(data):
    fit = jaxreg.ols("y ~ x | firm", data, cluster="firm")
    with pytest.warns(JaxregWarning, match="lies in one row, cluster"):
        table = predictions(fit, data.head(5))
    assert table.std_error.isna().all()
    assert_allclose(table.estimate, fit.fitted[:5])
    expected = jaxreg.ols("y ~ 1", data, cluster="firm").se
    assert_allclose(predictions(fit, average=True).std_error, expected, rtol=0.05)


@pytest.mark.parametrize(
    ("estimator", "family"),
    [(jaxreg.ols, None), (jaxreg.ridge, None), (jaxreg.glm, "poisson"), (jaxreg.glm, "gamma")],
)
def test_new_observations_are_covered(rng, estimator, family):
    x, g = rng.normal(size=(2, 8000)), np.arange(8000) // 80
    mean = np.exp(4 + x / 2) * rng.gamma(5, 0.2, x.shape) ** (family == "gamma")
    y = {None: x + rng.normal(size=x.shape), "poisson": rng.poisson(mean), "gamma": mean}[family]
    fit = estimator(
        "y ~ x", {"x": x[0], "y": y[0], "g": g}, by="g", **{"family": family} if family else {}
    )
    table = predictions(fit, {"x": x[1], "g": g}, "prediction")
    assert 0.935 < np.mean((table.conf_low <= y[1]) & (y[1] <= table.conf_high)) < 0.97


def test_quantiles_have_intervals_for_the_fit_only(data):
    fits = jaxreg.quantreg("y ~ x", data, q=[0.3, 0.6])
    assert_allclose(predictions(fits, {"x": [0]}).std_error, fits.se[:, 0])
    with pytest.raises(ValueError, match=r"q=\[0.025, 0.975\]"):
        predictions(fits, None, "prediction")


def test_unseen_level_and_missing_value_give_nan_in_their_rows(data):
    fit, newdata = jaxreg.ols("y ~ x | firm", data), {"x": [1, np.nan, 1], "firm": [0, 0, 99]}
    with pytest.warns(JaxregWarning, match="new level of firm"):
        table = predictions(fit, newdata, "prediction")
    assert table.conf_low.isna().tolist() == [False, True, True]


def test_average_over_one_cluster_has_no_error(data):
    with pytest.warns(JaxregWarning, match="lies in one row, cluster"):
        table = predictions(jaxreg.ols("y ~ x | firm + c", data, cluster="firm"), by="firm")
    assert table.std_error.isna().all()


def test_average_warns_of_missing_weights(data):
    with pytest.warns(JaxregWarning, match="no column 'w'"):
        predictions(jaxreg.ols("y ~ x", data, weights="w"), data[["x"]], average=True)


def test_new_observations_of_special_cases_equal_those_of_simpler_fits(data):
    def get_ends(fit):
        newdata = data.assign(x=3 * data.x)
        return predictions(fit, newdata, "prediction")[["conf_low", "conf_high"]]

    expected = get_ends(jaxreg.ols("y ~ x + z", data, by="d", weights="w", vcov="iid"))
    assert_allclose(get_ends(jaxreg.ridge("y ~ x + z", data, 0, by="d", weights="w")), expected)
    shared = jaxreg.nls("y ~ a + b*x", data, ["a", "b"], by="d", shared="b", vcov="iid")
    assert_allclose(get_ends(shared), get_ends(jaxreg.ols("y ~ d + x", data, vcov="iid")))
    assert_allclose(shared["v"].glance().aic, shared.glance().aic[1])
    data["rate"], options = data["count"] / data.w, {"weights": "w", "vcov": "HC0"}
    curve = jaxreg.nls("rate ~ exp(a + b*x)", data, ["a", "b"], loss="poisson", **options)
    assert_allclose(get_ends(curve), get_ends(jaxreg.glm("rate ~ x", data, **options)), 1e-3)


def test_outlier_does_not_widen_the_interval_of_a_robust_fit(data, rng):
    data["y"] = data.x + rng.normal(size=len(data)) + 1e4 * (data.index == 0)
    fit = jaxreg.nls("y ~ a + b*x", data, ["a", "b"], loss="huber")
    assert_allclose(predictions(fit, {"x": [0]}, "prediction").std_error, 1, 0.15)
