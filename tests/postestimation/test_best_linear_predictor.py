"""Linear projections from distributions, samples and moments."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose
from scipy import stats

from jaxreg import best_linear_predictor


@pytest.mark.parametrize(
    ("function", "distribution", "expected"),
    [
        (lambda x: x - x**2 / 10, stats.uniform(0, 5), [5 / 12, 1 / 2]),
        (jnp.exp, stats.norm(), [np.exp(0.5), np.exp(0.5)]),
        (lambda x: x > 0.3, stats.norm(), [stats.norm.sf(0.3), stats.norm.pdf(0.3)]),
        (np.square, stats.Normal(mu=1, sigma=2), [3, 2]),
        (np.negative, stats.poisson(1000), [0, -1]),
        (np.log, stats.uniform(), [-2.5, 3]),
        (np.log, stats.lognorm(1), [-1 / (np.e - 1), np.exp(-0.5) / (np.e - 1)]),
        (np.square, stats.poisson(3), [-9, 7]),
        (lambda X: X[:, 0] * X[:, 1], [stats.uniform(), stats.norm(2)], [-1, 2, 0.5]),
        (lambda X: X[:, 0] ** 3, stats.multivariate_normal([0, 0], [[2, 1], [1, 1]]), [0, 6, 0]),
    ],
)
def test_population_projection_matches_closed_form(function, distribution, expected):
    assert_allclose(best_linear_predictor(function, distribution).coef, expected, 1e-9, 1e-10)


def test_weighted_sample_projection_equals_wls(data):
    expected = smf.wls("I(x * z) ~ x + z", data, weights=data.w).fit()
    result = best_linear_predictor(lambda X: X.prod(1), data[["x", "z"]], weights=data.w)
    assert_allclose([*result.coef, result.r2], [*expected.params, expected.rsquared])


def test_projection_from_moments_equals_ols(data):
    expected, columns = smf.ols("y ~ x + z", data).fit(), data[["x", "z", "y"]]
    result = best_linear_predictor(mean=columns.mean(), cov=columns.cov())
    assert_allclose([*result.coef, result.r2], [*expected.params, expected.rsquared])


def test_distribution_without_finite_variance_raises():
    with pytest.raises(ValueError, match="finite variance"):
        best_linear_predictor(np.sin, stats.cauchy())


@pytest.mark.parametrize("loc", [0, 0.1])
def test_discrete_distribution_keeps_its_support(loc):
    support, probability = np.array([0, 0.5, 2, 3.5]), np.array([0.1, 0.4, 0.3, 0.2])
    cases = {
        stats.rv_discrete(values=(support, probability))(loc=loc): (support + loc, probability),
        stats.binom(9, 0.3, loc=loc): (np.arange(10) + loc, stats.binom.pmf(range(10), 9, 0.3)),
    }
    for distribution, (x, masses) in cases.items():
        expected = np.polyfit(x, x**2, 1, w=np.sqrt(masses))[::-1]
        assert_allclose(best_linear_predictor(np.square, distribution).coef, expected)
