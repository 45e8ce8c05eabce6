import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose

import jaxreg
from jaxreg import arrays


@pytest.mark.parametrize("k", [2, 5, 14])
@pytest.mark.parametrize("kind", ["frame", "numpy", "jax", "closed over"])
@pytest.mark.usefixtures("each_execution")
def test_reassociated_sums_are_accurate_at_a_large_offset(rng, x64, kind, k):
    """Multiples of 1/8 are exact at offset 2**36, so subtracting the shift first is exact."""
    X = rng.integers(-99, 99, (3, 300, k)) / 8
    X[..., 0] = 1
    y = X.sum(2) + rng.integers(-9, 9, (3, 300)) / 8

    def compute_results(X, y):
        if kind == "frame":
            columns = {f"x{j}": X[0, :, j] for j in range(1, k)}
            fit = jaxreg.ols("y ~ .", columns | {"y": y[0]})
            return fit.se[1:], fit.rss, fit.r2
        X, y = (X, y) if kind == "numpy" else (jnp.asarray(X), jnp.asarray(y))

        def fit_and_residualize():
            return arrays.ols(X, y, vcov="HC3").se[:, 1:], arrays.residualize(X, y)

        return jax.jit(fit_and_residualize)() if kind == "closed over" else fit_and_residualize()

    shifted = X + 2.0**30 * (np.arange(k) == 1)
    for result, expected in zip(
        compute_results(shifted, y + 2.0**36), compute_results(X, y), strict=True
    ):
        assert_allclose(result, expected, 1e-10, 1e-10)
