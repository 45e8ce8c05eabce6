"""`arrays.project` and `arrays.residualize`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose
from oracles import make_problems

from jaxreg.arrays import project, residualize


@pytest.mark.parametrize("k", [4, 14])
@pytest.mark.parametrize("deficient", [False, True])
def test_projections_are_symmetric_idempotent_and_orthogonal(rng, k, deficient):
    X, _ = make_problems(rng, 30, k)
    if deficient:
        X[:, 3] = X[:, 1] - 0.3 * X[:, 2]
    w = rng.uniform(0.2, 2, 30)
    units = 10.0 ** rng.uniform(-9, 9, k)
    P, M = (f(X * units, np.eye(30), weights=w).T for f in (project, residualize))
    root = np.sqrt(w)[:, None]
    for actual, expected in [
        (P, X @ np.linalg.pinv(X * root, 1e-10) * root.T),
        (P + M, np.eye(30)),
        (w[:, None] * P, P.T * w),
        (P @ P, P),
        (M @ M, M),
        (P @ M, 0),
        (X.T * w @ M, 0),
        (np.trace(P), k - deficient),
    ]:
        assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("call", ["numpy", "jax", "jit", "vmap"])
def test_invalid_problem_does_not_affect_batch(x64, rng, call):
    X, v = make_problems(rng, 5, 21, 3)
    X[1, :, 2], v[2] = X[1, :, 1], X[2, :, 1]
    expected = v - (X @ np.linalg.pinv(X, 1e-10) @ v[..., None])[..., 0]
    X[3, :, 1] = (np.round(X[3, :, 1] * 1024) / 1024).astype(float)
    expected[3] = v[3] - X[3] @ np.linalg.lstsq(X[3], v[3])[0]
    X[3, :, 1] += 1.7e9
    v[4, 0], expected[4] = np.nan, np.nan
    function = {"jit": jax.jit, "vmap": jax.vmap}.get(call, lambda f: f)(residualize)
    result = function(*((X, v) if call == "numpy" else map(jnp.asarray, (X, v))))
    assert isinstance(result, np.ndarray) == (call == "numpy")
    assert_allclose(result, expected, atol=1e-12, equal_nan=True)
    if call == "numpy":  # a single problem uses the streaming path
        assert_allclose(list(map(residualize, X, v)), expected, atol=1e-12, equal_nan=True)


def test_rows_of_zero_weight_are_predicted_where_possible(rng):
    X, v = make_problems(rng, 20, 3)
    X[:, 2] = np.arange(20) == 0  # nonzero only in a zero-weight row
    X[1, 1], w = np.nan, (np.arange(20) > 2) * 1.0
    expected = X[:, :2] @ np.linalg.lstsq(X[3:, :2], v[3:])[0]
    expected[0] = np.nan
    assert_allclose(project(X, v, weights=w), expected, equal_nan=True)


def test_memory_is_linear_in_rows(rng):
    X, v = make_problems(rng, 1_000_000, 2)
    assert_allclose(project(X, v), X @ np.linalg.lstsq(X, v)[0], atol=1e-10)


def test_hessian_with_a_duplicate_column_matches_reference(x64, rng):
    args = *map(jnp.asarray, make_problems(rng, 9, 2)), jnp.linspace(0, 2, 9)

    def run_jaxreg(X, v, w):
        return (residualize(X[:, [0, 1, 1]], v, weights=w) ** 3).sum()

    def run_reference(X, v, w):
        return ((v - X @ jnp.linalg.solve(X.T * w[None] @ X, X.T @ (w * v))) ** 3).sum()

    results = (jax.jit(jax.hessian(f, (0, 1, 2)))(*args) for f in (run_jaxreg, run_reference))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), *results)
