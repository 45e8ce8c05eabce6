"""The cluster jackknife, and estimates that rest on one row or one cluster."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose
from oracles import add_intercept, compute_jackknife_covariance

import jaxreg
from jaxreg import JaxregWarning, Status, arrays
from jaxreg.estimators import deletion


@pytest.mark.parametrize("effects", [[], ["firm"], ["year"], ["firm", "year"]], ids=str)
def test_jackknife_equals_refits_without_each_cluster(data, effects):
    formula = "y ~ x + z" + f" | {' + '.join(effects)}" * bool(effects)
    fit = jaxreg.ols(formula, data, by="d", weights="w", cluster="firm", vcov="CR3")
    for index, (_, rows) in enumerate(data.groupby("d")):
        dummies = [pd.get_dummies(rows[name], dtype=float) for name in effects]
        X = np.column_stack([rows.x, rows.z, np.ones(len(rows)), *dummies])
        expected = compute_jackknife_covariance(X, rows.y, rows.w, rows.firm)
        assert_allclose(fit.vcov[index, -2:, -2:], expected[:2, :2], 1e-7)


def test_arrays_have_the_jackknife_and_no_error_for_one_cluster(data, x64):
    X, y, w, firm = add_intercept(data.x, data.z), *(data[a].to_numpy() for a in ("y", "w", "firm"))
    expected = compute_jackknife_covariance(X, y, w, firm)

    def fit(X):
        return arrays.ols(X, y, weights=w, cluster=firm, vcov="CR3")

    for function in (fit, jax.jit(fit)):
        assert_allclose(function(X).vcov, expected, 1e-9)
    X[:, 2] = firm == 3
    result = jax.jit(lambda X: arrays.ols(X, y, cluster=firm))(X)
    assert np.isnan(result.se).tolist() == [False, False, True]
    assert result.status == Status.LEVERAGE_ONE


@pytest.mark.parametrize(
    "options",
    [{"vcov": kind} for kind in ("HC0", "HC1", "HC2", "HC3", "NW")]
    + [{"cluster": "firm"}, {"cluster": "firm", "vcov": "CR3"}, {"cluster": ["firm", "year"]}],
    ids=str,
)
def test_term_of_one_row_has_no_robust_error(data, options):
    data["one"] = 1.0 * (data.index == 7)
    with pytest.warns(JaxregWarning, match="single row or cluster"):
        fit = jaxreg.ols("y ~ x + one", data, **options)
    assert np.isnan(fit.se).tolist() == [False, False, True] and np.isfinite(fit.coef).all()


def test_only_the_terms_that_need_one_cluster_lose_their_errors(data):
    """The baseline level lies in one cluster, so no regressor is zero outside of that cluster."""
    data["c"] = np.where(data.firm == 3, "a", np.where(data.c == "a", "b", data.c))
    with pytest.warns(JaxregWarning):
        fit = jaxreg.ols("y ~ c + x", data, cluster="firm")
    expected = smf.ols("y ~ c + x", data).fit(cov_type="cluster", cov_kwds={"groups": data.firm})
    assert_allclose(fit.se, [np.nan] * 3 + [expected.bse["x"]], equal_nan=True)
    contrast = "c[T.b] - c[T.c]"
    assert_allclose(jaxreg.wald(fit, contrast).se, expected.t_test(contrast).sd[0])
    joint = f"{contrast} = 0, x = 2"
    assert_allclose(jaxreg.wald(fit, joint).statistic, expected.f_test(joint).fvalue)


@pytest.mark.parametrize(
    ("effects", "period_count", "options"),
    [
        ("unit + period", 2, {}),
        ("unit + period", 6, {"cluster": "unit"}),
        ("unit + period", 6, {"cluster": "unit", "vcov": "CR3"}),
        ("period", 6, {"cluster": "unit"}),
        ("unit", 6, {"cluster": "unit"}),
        ("unit + period + third", 6, {"cluster": "unit"}),
    ],
)
def test_one_treated_unit_has_no_error_with_any_effects(rng, effects, period_count, options):
    """Group 0 has one treated unit, group 1 has two, and group 2 has one that is not treated."""
    group, unit, period = np.indices((3, 12, period_count)).reshape(3, -1)
    is_treated = np.choose(group, [unit < 1, unit < 2, unit > 0])
    data = {"g": group, "unit": unit, "period": period, "third": rng.integers(3, size=len(unit))}
    data |= {
        "x": 1.0 * is_treated * (period > 0),
        "z": rng.normal(size=len(unit)),
        "y": rng.normal(size=len(unit)),
    }
    with pytest.warns(JaxregWarning):
        fit = jaxreg.ols(f"y ~ x + z | {effects}", data, by="g", **options)
    has_no_control = "period" in effects
    assert np.isnan(fit.se[:, 0]).tolist() == [True, False, has_no_control]
    assert np.isfinite(fit.se[:, 1]).all() and fit.status[0] == "leverage_one"


def test_term_of_one_period_has_no_driscoll_kraay_error(data):
    data["event"] = 1.0 * (data.year == 2000)
    for formula in ("y ~ x + event", "y ~ x + event | firm"):
        with pytest.warns(JaxregWarning):
            fit = jaxreg.ols(formula, data, vcov="NW", order="year")
        assert np.isnan(fit.se[-2:]).tolist() == [False, True]


@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_two_way_status_is_ok_only_if_the_covariance_is_positive_definite(rng):
    data = dict(zip("xzy", rng.normal(size=(3, 8000)), strict=True))
    data |= {
        "a": rng.integers(6, size=8000),
        "b": rng.integers(7, size=8000),
        "g": np.arange(8000) // 80,
    }
    for estimator in (jaxreg.ols, jaxreg.quantreg):
        fit = estimator("y ~ x + z", data, by="g", cluster=["a", "b"])
        is_complete = np.isfinite(fit.se).all(1)
        is_definite = np.linalg.eigvalsh(fit.vcov[is_complete])[:, 0] > 0
        assert 0 < is_definite.mean() < 1 and "ok" not in fit.status[~is_complete]
        assert list(fit.status[is_complete]) == list(
            np.where(is_definite, "ok", "indefinite_covariance")
        )


def test_invalid_uses_of_the_jackknife_are_refused(data, monkeypatch):
    with pytest.raises(ValueError, match="requires cluster="):
        jaxreg.ols("y ~ x", data, vcov="CR3")
    with pytest.raises(ValueError, match="takes one cluster variable"):
        jaxreg.ols("y ~ x", data, vcov="CR3", cluster=["firm", "year"])
    with pytest.raises(ValueError, match="has no vcov='CR3'"):
        jaxreg.omitted_variable_bias("y ~ x", "y ~ x + z", data, vcov="CR3", cluster="firm")
    monkeypatch.setattr(deletion, "MAX_JACKKNIFE_ROWS", 1000)
    with pytest.raises(ValueError, match="6,000 rows in all"):
        jaxreg.ols("y ~ x | year", data, vcov="CR3", cluster="firm")
