import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose

from jaxreg.kernels.linalg import factor_ldl

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(("k", "unroll"), [(4, True), (4, False), (70, False)])
def test_ldl_equals_cholesky(rng, k, unroll):
    X = rng.normal(size=(200, k))
    upper, inverse_pivots = factor_ldl(jnp.asarray(X.T @ X), jnp.zeros(k), unroll=unroll)
    cholesky = np.linalg.cholesky(X.T @ X)
    assert_allclose(1 / inverse_pivots, np.diag(cholesky) ** 2, 1e-12)
    assert_allclose(upper, np.linalg.inv(cholesky / np.diag(cholesky)).T, atol=1e-12)


@pytest.mark.parametrize("k", [4, 70])
def test_ldl_skips_an_aliased_column(rng, k):
    X = rng.normal(size=(200, k))
    X[:, 2] = X[:, 0] - X[:, 1]
    _, inverse_pivots = factor_ldl(jnp.asarray(X.T @ X), jnp.full(k, 1e-9), unroll=False)
    independent = np.delete(X, 2, axis=1)
    expected = np.diag(np.linalg.cholesky(independent.T @ independent)) ** -2
    assert_allclose(inverse_pivots, np.insert(expected, 2, 0), 1e-11)
