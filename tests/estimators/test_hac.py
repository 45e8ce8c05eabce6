"""`vcov="NW"` means the same in every estimator. Expected values are statsmodels'."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from assertions import assert_allclose
from oracles import add_intercept
from scipy.signal import lfilter

import jaxreg

OPTIONS = {"vcov": "NW", "lags": 4, "order": "time"}


@pytest.fixture
def series(rng):
    x, z, noise = lfilter([1], [1, -0.6], rng.normal(size=(3, 200)))
    y = 2 * np.exp(0.3 * x) + 0.1 * z + 0.2 * noise
    cell = np.digitize(x, [-0.5, 0.5])
    return pd.DataFrame({"time": np.arange(200), "x": x, "z": z, "cell": cell, "y": y})


@pytest.fixture
def shuffled(series):
    return series.sample(frac=1, random_state=0)


def compute_hac_errors(X, y):
    options = {"maxlags": 4, "use_correction": False}
    return sm.OLS(np.asarray(y), X).fit(cov_type="HAC", cov_kwds=options).bse


def test_nls_equals_hac_regression_on_the_jacobian(series, shuffled):
    fit = jaxreg.nls("y ~ a * exp(b * x)", shuffled, start={"a": 1, "b": 0.1}, **OPTIONS)
    (a, b), x = fit.coef, series.x
    jacobian = np.column_stack([np.exp(b * x), a * x * np.exp(b * x)])
    assert_allclose(fit.se, compute_hac_errors(jacobian, series.y - a * np.exp(b * x)), 1e-6)


def test_cell_means_equal_hac_regression_on_dummies(series, shuffled):
    fit = jaxreg.cef("y ~ cell", shuffled, method="cells", **OPTIONS)
    assert_allclose(fit.se, compute_hac_errors(np.eye(3)[series.cell], series.y))


def test_fwl_equals_the_full_hac_regression(series, shuffled):
    result = jaxreg.fwl("y ~ x + z", shuffled, "x", **OPTIONS)
    expected = compute_hac_errors(add_intercept(series.x, series.z), series.y)
    assert_allclose(result.se, expected[1])


def test_average_slope_of_a_line_has_the_hac_error(series, shuffled):
    fit = jaxreg.ols("y ~ x + z", shuffled, **OPTIONS)
    expected = compute_hac_errors(add_intercept(series.x, series.z), series.y)
    assert_allclose(jaxreg.avg_slopes(fit, "x", unconditional=True).std_error, expected[1])


@pytest.mark.parametrize(("n", "lags"), [(100, 13), (400, 26)])
def test_default_lags_and_fixed_b_critical_value(data, n, lags):
    fit, b = jaxreg.ols("y ~ x", data[:n], vcov="NW"), (lags + 1) / n
    table = fit.tidy()
    assert fit.vcov_type == f"Newey-West, {lags} lags"
    expected = 1.96 + 2.9694 * b + 0.4160 * b**2 - 0.5324 * b**3  # Kiefer and Vogelsang (2005)
    assert_allclose((table.conf_high - table.estimate) / table.std_error, expected, 1e-4)


def test_term_of_a_short_span_has_fewer_df(data):
    data["span"] = 1.0 * (data.index < 15)
    df = jaxreg.ols("y ~ x + span", data, vcov="NW").df
    assert df[2] < 2.5 < 10 < df[1]


def test_fixed_effects_require_an_order_and_a_panel_is_labeled(data):
    with pytest.raises(ValueError, match="requires order="):
        jaxreg.ols("y ~ x | firm", data, vcov="NW", lags=3)
    fit = jaxreg.ols("y ~ x | firm", data, vcov="NW", lags=3, order="year")
    assert fit.vcov_type == "Driscoll-Kraay, 3 lags"
