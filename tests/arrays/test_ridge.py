"""`arrays.ridge` equals exact arithmetic and explicit refits, as do its derivatives."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose
from oracles import solve_rationally

from jaxreg import JaxregWarning, Status, arrays

pytestmark = pytest.mark.usefixtures("x64")
TALL, WIDE = (12, 4), (5, 14)


@jax.jit
def fit_ridge(X, y, penalty, weights):
    return arrays.ridge(X, y, penalty, weights=weights)


def solve_ridge_exactly(X, y, penalty, weights):
    """In rational numbers. A penalty of 1e-60 in place of zero selects the minimum norm."""
    X, y, penalty, weights = (
        np.vectorize(Fraction, [object])(np.asarray(a, float)) for a in (X, y, penalty, weights)
    )
    gram = X.T * weights @ X + np.eye(X.shape[1], dtype=int) * (penalty + Fraction(1, 10**60))
    return solve_rationally(gram, X.T @ (weights * y)).astype(float)


def compute_exact_fit(X, y, penalty, weights):
    coef = solve_ridge_exactly(X, y, penalty, weights)
    errors = [
        y[i] - X[i] @ solve_ridge_exactly(X, y, penalty, weights * (np.arange(len(y)) != i))
        for i in range(len(y))
    ]
    return coef, weights @ (y - X @ coef) ** 2, np.average(np.square(errors), weights=weights)


def make_problem(rng, shape):
    X, y = rng.integers(-8, 9, shape) / 4, rng.integers(-20, 21, shape[0]) / 4
    return X, y, rng.integers(1, 5, shape[0]) / 2


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("kind", ["uniform", "tiny", "zero", "by column", "free intercept"])
@pytest.mark.parametrize("is_deficient", [False, True])
def test_ridge_equals_exact_arithmetic(rng, shape, kind, is_deficient):
    X, y, weights = make_problem(rng, shape)
    X[:, 0] = 1
    if is_deficient:  # a collinear column, a column of one row, a repeated row and an excluded one
        X[:, 2], X[:, 3], weights[4] = 3 * X[:, 1], np.arange(len(X)) == 0, 0
        X[2] = X[1]
    by_column = rng.integers(1, 9, shape[1]) / 4
    penalty = {
        "uniform": np.array([0.5]),
        "tiny": np.array([2.0**-20]),
        "zero": np.zeros(1),
        "by column": by_column,
        "free intercept": by_column * (np.arange(shape[1]) > 2 * is_deficient),
    }[kind]
    fit = fit_ridge(X, y, penalty, weights)
    coef, rss, loo_mse = compute_exact_fit(X, y, penalty, weights)
    assert fit.status == Status.OK
    assert_allclose(fit.coef, coef, 1e-8, 1e-9)
    assert_allclose([fit.rss, fit.loo_mse], [rss, loo_mse], 1e-7, 1e-25)


def compute_textbook_score(X, y, penalty, weights):
    inverse = jnp.linalg.inv(
        X.T @ (weights[:, None] * X) + jnp.diag(penalty * jnp.ones(X.shape[1]))
    )
    coef = inverse @ X.T @ (weights * y)
    residuals = y - X @ coef
    errors = residuals / (1 - weights * ((X @ inverse) * X).sum(1))
    return jnp.sin(coef).sum() + weights @ residuals**2 + weights @ errors**2 / weights.sum()


def compute_score(*args):
    fit = fit_ridge(*args)
    return jnp.sin(fit.coef).sum() + fit.rss + fit.loo_mse


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_first_and_second_derivatives_match_the_formulas(rng, shape):
    X, y, weights = make_problem(rng, shape)
    penalty = rng.uniform(0.2, 2, shape[1])
    weights[1] = penalty[0] = 0  # both still have derivatives
    args = X, y, penalty, weights
    direction = tuple(rng.normal(size=a.shape) for a in args)
    actual, expected = (
        jax.jit(lambda args, f=f: jax.jvp(jax.grad(f, range(4)), args, direction))(args)
        for f in (compute_score, compute_textbook_score)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-7, 1e-9), actual, expected)


def test_minimum_norm_solution_has_the_derivative_of_the_pseudoinverse(rng):
    """The rank stays 2, because the factors of X vary."""
    factors, y = (rng.normal(size=(12, 2)), rng.normal(size=(2, 4))), rng.normal(size=12)
    actual, expected = (
        jax.jit(
            jax.grad(lambda factors, solve=solve: jnp.sin(solve(factors[0] @ factors[1])).sum())
        )(factors)
        for solve in (
            lambda X: arrays.ridge(X, y, 0.0).coef,
            lambda X: jnp.linalg.pinv(X, rtol=1e-10) @ y,
        )
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-7), actual, expected)


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_float32_is_accurate_near_interpolation(rng, shape):
    X, y, weights = make_problem(rng, shape)
    fit = fit_ridge(*(jnp.float32(a) for a in (X, y, 1e-4, weights)))
    coef, _, loo_mse = compute_exact_fit(X, y, 1e-4, weights)
    assert fit.coef.dtype == np.float32
    assert_allclose([*fit.coef, fit.loo_mse], [*coef, loo_mse], 1e-3, 1e-5)


def test_failed_problem_leaves_a_shared_gradient_finite(rng):
    X, y = rng.normal(size=(5, *TALL)), rng.normal(size=(5, 12))
    X[1, 0, 0], y[2, 3], X[4, 0] = np.nan, np.inf, np.nan
    weights = np.ones(y.shape) * (np.arange(5) != 3)[:, None]
    weights[4, 0] = 0

    def compute_loss(penalty):
        fit = fit_ridge(X, y, penalty, weights)
        return jnp.nansum(fit.loo_mse**2), fit.status

    def compute_expected(penalty):
        problems = (X[0], y[0]), (X[4, 1:], y[4, 1:])
        return sum(compute_exact_fit(*a, penalty, np.ones(len(a[1])))[2] ** 2 for a in problems)

    gradient, status = jax.grad(compute_loss, has_aux=True)(0.5)
    assert status.tolist() == [0, Status.INVALID_DATA, Status.INVALID_DATA, Status.NO_DATA, 0]
    assert_allclose(gradient, (compute_expected(0.5001) - compute_expected(0.4999)) / 2e-4, 1e-6)


def test_batch_of_penalties_and_outcomes_equals_the_loop(rng):
    X, Y, penalties = rng.normal(size=TALL), rng.normal(size=(2, 12)), np.array([0.1, 1, 10])
    Y[1, 0] = np.nan
    with pytest.warns(JaxregWarning, match="invalid_data"):
        fit = arrays.ridge(X, Y, penalties[:, None, None])
    assert isinstance(fit.coef, np.ndarray) and np.isnan(fit.coef[:, 1]).all()
    assert_allclose(
        fit.coef[:, 0], [solve_ridge_exactly(X, Y[0], a, np.ones(12)) for a in penalties]
    )


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (-1.0, "0 or more; got -1"),
        (np.nan, "must be finite"),
        (np.ones(3), r"penalty\[..., None\]"),
    ],
)
def test_invalid_penalty_is_refused(penalty, message):
    with pytest.raises(ValueError, match=message):
        arrays.ridge(np.ones(TALL), np.ones(12), penalty)
