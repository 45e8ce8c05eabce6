"""Post-estimation functions depend on the `Estimator` protocol alone."""

import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import optax
import pytest
from assertions import assert_allclose

import jaxreg
from jaxreg.results.estimator import Estimator

CURVE, START = "y ~ a * exp(b * x)", {"a": 1, "b": 0.1}


@pytest.fixture
def curve_data(rng):
    x = rng.uniform(0, 2, 60)
    return {"x": x, "y": 2 * np.exp(0.5 * x) + rng.normal(0, 0.1, 60)}


@pytest.fixture
def minimal_fit(data):
    """The fit of an estimator that implements none of the optional methods."""
    fit = jaxreg.ols("y ~ x + z", data)
    return replace(fit, estimator=Estimator("Minimal", fit.estimator.covariance))


def test_wald_accepts_an_unknown_estimator(minimal_fit):
    expected = (minimal_fit.coef[1] / minimal_fit.se[1]) ** 2
    assert_allclose(jaxreg.wald(minimal_fit, "x = 0").statistic, expected)


def test_slopes_accept_an_unknown_estimator(minimal_fit):
    assert_allclose(jaxreg.avg_slopes(minimal_fit, "x").std_error, minimal_fit.se[1])


def test_missing_capability_is_refused_by_name(minimal_fit):
    with pytest.raises((TypeError, ValueError), match="Minimal"):
        jaxreg.bootstrap(minimal_fit, 99)


def test_refits_use_the_callers_optimizer_and_check_convergence(curve_data):
    """An optimizer that never moves has converged only on the original rows."""
    optimum = dict(zip("ab", jaxreg.nls(CURVE, curve_data, start=START).coef, strict=True))
    fit = jaxreg.nls(CURVE, curve_data, start=optimum, optimizer=optax.sgd(0.0), max_steps=5)
    assert fit.status == "ok"
    with pytest.warns(jaxreg.JaxregWarning):
        result = jaxreg.bootstrap(fit, 20)
    assert np.isnan(result.se).all()


def test_fit_with_an_optimizer_can_be_pickled(curve_data):
    fit = jaxreg.nls(CURVE, curve_data, start=START, optimizer=jaxreg.levenberg_marquardt())
    assert_allclose(pickle.loads(pickle.dumps(fit)).coef, fit.coef)


@pytest.fixture(params=["iv", "glm"])
def fit_model(request, data, rng):
    """Fit a model whose coefficient of `x` is 0.5, with any options."""
    data["g"], data["u"] = np.arange(len(data)) % 8, data.x + rng.normal(0, 0.3, len(data))
    if request.param == "iv":
        data["y"] = data.x / 2 + rng.normal(size=len(data))
        return partial(jaxreg.iv, "y ~ 1 | x ~ u", data)
    data["y"] = rng.poisson(np.exp(1 + data.x / 2))
    return partial(jaxreg.glm, "y ~ x", data)


@pytest.mark.parametrize("cluster", [None, "year"])
def test_bootstrap_of_iv_and_glm_is_near_the_sandwich(fit_model, cluster):
    fit = fit_model(cluster=cluster)
    result = jaxreg.bootstrap(fit, 199).tidy()
    assert_allclose(result.conf_high - result.conf_low, 4 * fit.se, rtol=0.3)


def test_pooling_accepts_iv_and_glm(fit_model):
    fit = fit_model(by="g")
    shrunk = jaxreg.shrink(fit).coef[:, 1]
    assert abs(shrunk - 0.5).mean() < abs(fit.coef[:, 1] - 0.5).mean()
    assert_allclose(jaxreg.mean_group(fit).coef, fit.coef.mean(0))
    assert jaxreg.homogeneity(fit_model(by="d"), "x").p_value[0] > 0.01


def test_wald_and_maketables_accept_iv_and_glm(fit_model):
    fit = fit_model()
    assert_allclose(jaxreg.wald(fit, "x = 0").p_value, fit.tidy().p_value[1])
    assert f"{fit.se[1]:.3f}" in pytest.importorskip("maketables").ETable([fit]).df.to_string()
