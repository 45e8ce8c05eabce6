"""`arrays.ols` under `vmap`, `grad`, `jvp` and `export`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose
from oracles import make_problems

from jaxreg import arrays

pytestmark = pytest.mark.usefixtures("x64")


def compute_textbook_fit(X, y, w, cluster=None):
    """Coefficients, RSS and HC3 or CR1 errors, by formulas that JAX differentiates unaided."""
    bread = jnp.linalg.inv(X.T @ (X * w[:, None]))
    coef = bread @ X.T @ (w * y)
    e = y - X @ coef
    scores = X * (w * e)[:, None]
    if cluster is None:
        scores /= 1 - (w * ((X @ bread) * X).sum(1))[:, None]
    else:
        (n, k), g = X.shape, cluster.max() + 1
        scores = jax.ops.segment_sum(scores, cluster, g) * np.sqrt(g / (g - 1) * (n - 1) / (n - k))
    return coef, w @ e**2, jnp.sqrt(jnp.diag(bread @ scores.T @ scores @ bread))


def compute_score(coef, rss, se):
    return jnp.sin(coef).sum() + rss.sum() + (se**2).sum() + se.sum()


def assert_trees_close(actual, expected, rtol=1e-8):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(a).all()
        assert_allclose(a, b, rtol=rtol, atol=1e-10)


@pytest.mark.parametrize("layout", ["dense", "shared", "ragged", "clustered"])
def test_first_and_second_derivatives_match_reference(rng, layout):
    X, y = make_problems(rng, 2, 12, 3)
    w = rng.uniform(0.5, 2, (2, 12))
    cluster = np.arange(12) % 4 if layout == "clustered" else None
    if layout != "clustered":
        w[:, 3] = 0  # the derivative with respect to a zero weight is not zero

    def run_jaxreg(args):
        X, y, w = args
        if layout == "ragged":
            flat = X.swapaxes(0, 1).reshape(-1, 3), y.T.ravel()
            fit = arrays.ols(*flat, weights=w.T.ravel(), groups=np.arange(24) % 2, vcov="HC3")
        elif layout == "shared":
            fit = arrays.ols(X[0], y, weights=w[0], vcov="HC3")
        else:
            fit = arrays.ols(X, y, weights=w, vcov="HC3", cluster=cluster)
        return compute_score(fit.coef, fit.rss, fit.se)

    def run_reference(args):
        X, y, w = args
        subset = [0, 0] if layout == "shared" else [0, 1]
        return sum(
            compute_score(*compute_textbook_fit(X[d], y[b], w[d], cluster))
            for b, d in enumerate(subset)
        )

    args = jax.tree.map(jnp.asarray, (X, y, w))
    direction = jax.tree.map(lambda a: jnp.asarray(rng.normal(size=a.shape)), args)

    def compute_derivatives(f):
        def compute_directional_derivative(args):
            return jax.jvp(f, (args,), (direction,))[1]

        return jax.jit(
            lambda a: (jax.jvp(jax.grad(f), (a,), (direction,)), compute_directional_derivative(a))
        )(args)

    assert_trees_close(compute_derivatives(run_jaxreg), compute_derivatives(run_reference))


def test_nested_differentiation_modes_match_reference(rng):
    X, y = map(jnp.asarray, make_problems(rng, 8, 2))
    for differentiate_twice in (
        lambda f: jax.jacrev(jax.jacrev(f)),
        lambda f: jax.jacfwd(jax.jacfwd(f)),
    ):
        actual = differentiate_twice(lambda X: arrays.ols(X, y).coef)(X)
        assert_trees_close(
            actual,
            jax.jit(differentiate_twice(lambda X: compute_textbook_fit(X, y, jnp.ones(8))[0]))(X),
        )


def test_gradient_with_many_terms_matches_reference(rng):
    X, y = map(jnp.asarray, make_problems(rng, 120, 60))
    actual = jax.grad(lambda X: arrays.ols(X, y).coef.sum())(X)
    assert_trees_close(actual, jax.grad(lambda X: jnp.linalg.solve(X.T @ X, X.T @ y).sum())(X))


@pytest.mark.parametrize("ragged", [False, True])
def test_invalid_group_does_not_affect_gradients(rng, ragged):
    X, y = make_problems(rng, 6, 10, 3)
    X[1, :, 2], X[2, 4, 1], y[3], X[4] = 2 * X[1, :, 1], np.nan, 7, 0
    y[5, 0] = np.inf

    def run_jaxreg(X, y, w):  # the weights are shared, so a NaN from any group would reach them
        if ragged:
            ids = np.arange(60) // 10
            fit = arrays.ols(
                X.reshape(60, 3), y.ravel(), weights=jnp.tile(w, 6), groups=ids, vcov="HC3"
            )
        else:
            fit = arrays.ols(X, y, weights=w, vcov="HC3")
        return compute_score(fit.coef[0], fit.rss[0], fit.se[0]) + fit.coef[1, 0]

    def run_reference(X, y, w):
        return (
            compute_score(*compute_textbook_fit(X[0], y[0], w))
            + compute_textbook_fit(X[1, :, :2], y[1], w)[0][0]
        )

    args = *map(jnp.asarray, (X, y)), jnp.linspace(0, 2, 10)
    assert_trees_close(
        *(jax.jit(jax.grad(f, (0, 1, 2)))(*args) for f in (run_jaxreg, run_reference))
    )


def test_weight_of_nan_padding_has_no_derivative(rng):
    X, y = make_problems(rng, 10, 3)
    y[0], w = np.nan, jnp.arange(10.0)
    actual = jax.grad(lambda w: arrays.ols(X, y, weights=w).coef[1])(w)
    assert_trees_close(
        actual, jax.grad(lambda w: compute_textbook_fit(X[1:], y[1:], w[1:])[0][1])(w)
    )


def test_gradient_is_accurate_at_extreme_scales(rng):
    t, y = jnp.arange(60.0), jnp.asarray(rng.normal(size=60))

    def slope(t):
        return arrays.ols(jnp.stack([t, jnp.ones(60)], 1), y).coef[0]

    expected = jax.grad(lambda t: jnp.cov(t, y)[0, 1] / jnp.var(t, ddof=1))(t)
    assert_allclose(jax.grad(slope)(t + 1.7e9), expected, rtol=1e-8)


@pytest.mark.parametrize("ragged", [False, True])
def test_vmap_equals_the_batch(rng, ragged):
    X, y = make_problems(rng, 5, 24, 3)
    X[2, :, 2] = X[2, :, 1]
    options = {"groups": np.arange(24) % 2} if ragged else {}
    X, y = jnp.asarray(X), jnp.asarray(y)
    mapped = jax.vmap(lambda X, y: arrays.ols(X, y, vcov="HC3", **options))(X, y)
    batch = arrays.ols(X, y, vcov="HC3", **options)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-9, equal_nan=True), mapped, batch)
    assert np.isnan(mapped.coef[2, ..., 1:]).all()


@pytest.mark.parametrize("k", [3, 60])
@pytest.mark.parametrize("options", [{}, {"groups", "cluster"}], ids=["dense", "ragged"])
@pytest.mark.usefixtures("accelerator")
def test_kernels_lower_for_cuda_without_callbacks(k, options):
    def loss(X, y, w, ids):
        extra = dict.fromkeys(options, ids) | ({"num_groups": 5} if options else {})
        return arrays.ols(X, y, weights=w, vcov="HC3", **extra).se.sum()

    def compute_loss_and_gradient(*args):
        return loss(*args), jax.grad(loss)(*args)

    shapes = [(4, 200, k), (4, 200), (4, 200)]
    specs = [
        *(jax.ShapeDtypeStruct(s, np.float32) for s in shapes),
        jax.ShapeDtypeStruct((200,), np.int32),
    ]
    exported = jax.export.export(jax.jit(compute_loss_and_gradient), platforms=["cuda"])(*specs)
    module = exported.mlir_module()
    assert exported.platforms == ("cuda",)
    assert "custom_call" not in module
    products = re.findall(r"stablehlo\.dot_general.*", module)
    assert products
    assert all("HIGHEST" in product for product in products)  # never TF32


@pytest.mark.parametrize("ragged", [False, True])
def test_vmap_of_a_projection_gradient_matches_reference(rng, ragged):
    X, y = map(jnp.asarray, make_problems(rng, 3, 12, 3))
    ids = np.arange(12) % 2 if ragged else np.zeros(12, int)

    def run_jaxreg(X, y):
        return jnp.sin(arrays.project(X, y, groups=ids if ragged else None)).sum()

    def run_reference(X, y):
        blocks = jnp.hstack([X * (ids == group)[:, None] for group in np.unique(ids)])
        return jnp.sin(blocks @ jnp.linalg.solve(blocks.T @ blocks, blocks.T @ y)).sum()

    assert_trees_close(
        *(jax.jit(jax.vmap(jax.grad(f, (0, 1))))(X, y) for f in (run_jaxreg, run_reference))
    )


def test_float32_gradient_is_accurate_on_correlated_columns(rng):
    X, y = make_problems(rng, 40, 3)
    X[:, 2] = X[:, 1] + 0.003 * X[:, 2]
    X, y = jnp.float32(X), jnp.float32(y)
    actual = jax.grad(lambda X: arrays.ols(X, y).coef[2])(X)
    expected = jax.grad(lambda X: compute_textbook_fit(X, jnp.float64(y), jnp.ones(40))[0][2])(
        jnp.float64(X)
    )
    assert actual.dtype == jnp.float32
    assert_allclose(actual, expected, atol=2e-4 * abs(expected).max())


@pytest.mark.parametrize("estimator", ["nls", "quantreg"])
def test_failed_iterative_fit_adds_nothing_to_a_shared_gradient(rng, estimator):
    x = np.linspace(0, 3, 21)
    y = 2 * np.exp(-x) + 0.05 * rng.normal(size=(3, 21))
    y[1, 3], y[2, 2] = np.nan, np.inf

    def compute_loss(power, y):
        t = (x + 1) ** power
        if estimator == "quantreg":
            return jnp.nansum(arrays.quantreg(jnp.stack([jnp.ones(21), t], 1), y + power, 0.4).coef)
        fit = arrays.nls(
            lambda p, t: p["a"] * jnp.exp(-p["b"] * t), {"a": 1.0, "b": 0.5}, t, y + power
        )
        return jnp.where(fit.status == 0, fit.params["b"], 0).sum()

    compute = jax.jit(jax.value_and_grad(compute_loss))
    difference = (compute(1 + 1e-4, y)[0] - compute(1 - 1e-4, y)[0]) / 2e-4
    assert_allclose(compute(1.0, y)[1], difference, rtol=1e-4)


def test_flat_curve_adds_nothing_to_a_shared_gradient(rng):
    x = np.linspace(-9, -5, 10, dtype=np.float32).repeat(2)
    y = np.stack([100 / (1 + np.exp(-3 * (x + 7))), np.full(20, 100.0)]) + 5 * rng.normal(
        size=(2, 20)
    )
    y[1, :2] = 110

    def fit_middles(scale):
        def model(p, x):
            return p[0] + (p[1] - p[0]) / (1 + jnp.exp(p[3] * (p[2] - x * scale)))

        fit = arrays.nls(model, np.array([0, 100, -7, 1.0]), jnp.asarray(x), jnp.float32(y))
        return fit.params[0, 2], fit.status

    (middle, status), gradient = jax.value_and_grad(fit_middles, has_aux=True)(jnp.float32(1))
    assert status[0] == 0 != status[1]
    assert_allclose(gradient, middle, 1e-3)  # the middle is proportional to the scale
