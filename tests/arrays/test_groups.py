"""`groups=` gives what a loop over the groups gives, on the host and under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose
from oracles import add_intercept
from scipy.optimize import curve_fit
from statsmodels.regression.quantile_regression import QuantReg

from jaxreg import arrays

GROUP_COUNT = 3


@pytest.fixture
def sample(rng):
    groups = rng.permutation(np.arange(GROUP_COUNT).repeat([15, 41, 27]))
    x = rng.uniform(0, 3, len(groups))
    return x, (2 + groups) * np.exp(-0.7 * x) + rng.normal(0, 0.05, len(x)), groups


@pytest.fixture(params=["numpy", "jit"])
def call(request, x64):
    if request.param == "numpy":
        return lambda function, *args: function(*args)
    return lambda function, *args: jax.jit(function)(*args)


def test_projection_equals_lstsq_per_group(sample, call):
    x, y, groups = sample
    X, expected = add_intercept(x), np.empty(len(y))
    for group in range(GROUP_COUNT):
        rows = groups == group
        expected[rows] = X[rows] @ np.linalg.lstsq(X[rows], y[rows])[0]

    def decompose(X, y, groups):
        options = {"groups": groups, "num_groups": GROUP_COUNT}
        return arrays.project(X, y, **options), arrays.residualize(X, y, **options)

    fitted, residuals = call(decompose, X, y, groups)
    assert_allclose(fitted, expected, atol=1e-12)
    assert_allclose(residuals, y - expected, atol=1e-12)


def test_quantreg_equals_statsmodels_per_group(sample, call):
    x, y, groups = sample
    X = add_intercept(x)
    fit = call(
        lambda X, y, g: arrays.quantreg(X, y, groups=g, num_groups=GROUP_COUNT), X, y, groups
    )
    expected = [QuantReg(y[groups == g], X[groups == g]).fit(p_tol=1e-10).params for g in range(3)]
    assert_allclose(fit.coef, expected, atol=1e-4)


def fit_decay(x, y, groups):
    def model(theta, x):
        return theta[0] * jnp.exp(-theta[1] * x)

    return arrays.nls(model, np.ones(2), x, y, groups=groups, num_groups=GROUP_COUNT, vcov="iid")


def test_nls_equals_curve_fit_per_group(sample, call):
    x, y, groups = sample
    fit = call(fit_decay, x, y, groups)
    for group in range(GROUP_COUNT):
        rows = groups == group
        theta, vcov = curve_fit(lambda x, a, b: a * np.exp(-b * x), x[rows], y[rows], ftol=1e-14)
        assert_allclose(fit.params[group], theta, 1e-6)
        assert_allclose(fit.se[group], np.sqrt(np.diag(vcov)), 1e-4)


def test_nls_gradient_equals_finite_differences(rng, sample, x64):
    x, y, groups = sample
    direction = rng.normal(size=len(y))
    gradient = jax.jit(jax.grad(lambda y: fit_decay(x, y, groups).params.sum()))(y)
    above, below = (fit_decay(x, y + step * direction, groups).params for step in (1e-4, -1e-4))
    assert_allclose(gradient @ direction, (above - below).sum() / 2e-4, 1e-4)


def test_nls_refuses_a_model_that_mixes_rows_of_different_groups(sample):
    x, y, groups = sample
    with pytest.raises(ValueError, match="groups="):
        arrays.nls(lambda theta, x: theta[0] * (x - x.mean()), np.ones(1), x, y, groups=groups)
