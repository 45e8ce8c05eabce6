"""`absorb=` in the array functions, against the model with dummies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose

import jaxreg
from jaxreg import JaxregWarning, Status, arrays

ROW_COUNT, LEVEL_COUNTS = 90, (9, 4)


@pytest.fixture
def problem(rng):
    X, y = rng.normal(size=(ROW_COUNT, 2)), rng.normal(size=ROW_COUNT)
    ids = tuple(rng.permutation(ROW_COUNT) % count for count in LEVEL_COUNTS)
    return X, y, rng.uniform(0.5, 2, ROW_COUNT), ids


def add_dummies(X, ids):
    dummies = [np.eye(codes.max() + 1)[codes][:, bool(i) :] for i, codes in enumerate(ids)]
    return X.__array_namespace__().concatenate([X, *dummies], axis=1)


@pytest.mark.parametrize(("set_count", "vcov"), [(1, "HC3"), (2, "iid"), (2, "HC1")])
def test_numpy_batch_equals_dummies(problem, set_count, vcov):
    X, y, w, ids = problem
    y, w = np.stack([y, 1e6 + y**2]), np.where(np.arange(ROW_COUNT) < 5, 0, w)
    fit = arrays.ols(X, y, weights=w, absorb=ids[:set_count], vcov=vcov)
    dummies = add_dummies(X, ids[:set_count])
    expected = arrays.ols(dummies, y, weights=w, vcov=vcov)
    assert_allclose([fit.coef, fit.se], [expected.coef[:, :2], expected.se[:, :2]])


@pytest.mark.parametrize("form", ["cpu", "accelerator"])
def test_gradients_equal_those_of_the_model_with_dummies(problem, x64, request, form):
    if form == "accelerator":
        request.getfixturevalue(form)
    *inputs, ids = problem

    def summarize_absorbed(X, y, w, ids):
        fit = arrays.ols(X, y, weights=w, absorb=ids, num_levels=LEVEL_COUNTS, vcov="iid")
        return fit.coef[0] * fit.coef[1] + fit.se[0]

    def summarize_dummies(X, y, w):
        X = add_dummies(X, ids)
        bread = jnp.linalg.inv(X.T * w[None] @ X)
        coef = bread @ (X.T @ (w * y))
        variance = w @ (y - X @ coef) ** 2 / (ROW_COUNT - X.shape[1])
        return coef[0] * coef[1] + jnp.sqrt(variance * bread[0, 0])

    actual = jax.jit(jax.value_and_grad(summarize_absorbed, (0, 1, 2)))(*inputs, ids)
    expected = jax.jit(jax.value_and_grad(summarize_dummies, (0, 1, 2)))(*inputs)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_allclose(a, b, atol=1e-11)


def test_projection_under_vmap_in_float32_marks_undetermined_rows(problem):
    X, y, w, ids = problem
    w, ys = np.where((ids[0] == 0) | (np.arange(ROW_COUNT) < 3), 0, w), np.stack([y, y**2])
    project = jax.vmap(lambda y: arrays.project(X, y, weights=w, absorb=ids))
    fitted, is_known = project(jnp.asarray(ys, np.float32)), ids[0] != 0
    assert (np.isnan(fitted) == ~is_known[None]).all()
    design, root = add_dummies(X, ids), np.sqrt(w)[:, None]
    expected = (design @ np.linalg.lstsq(design * root, ys.T * root)[0]).T
    assert_allclose(np.asarray(fitted)[:, is_known], expected[:, is_known], atol=1e-4)


def test_groups_with_clusters_equal_frames_and_isolate_bad_rows(data):
    X, y, ids = (
        data[["x", "z"]].to_numpy(),
        data.y.to_numpy().copy(),
        (data.firm * 10**12, data.year),
    )
    y[np.argmax(data.g == 0)] = np.nan
    with pytest.warns(JaxregWarning, match="1 invalid_data"):
        fit = arrays.ols(X, y, groups=data.g, absorb=ids, cluster=data.firm)
    expected = jaxreg.ols("y ~ x + z | firm + year", data[data.g > 0], by="g", cluster="firm")
    assert fit.status[0] == Status.INVALID_DATA
    assert_allclose([fit.coef[1:], fit.se[1:]], [expected.coef, expected.se])


def test_frames_iterate_on_an_accelerator(data, request):
    expected = jaxreg.ols("y ~ x | firm + year", data, weights="w", by="d")
    request.getfixturevalue("accelerator")
    fit = jaxreg.ols("y ~ x | firm + year", data, weights="w", by="d")
    assert_allclose([fit.coef, fit.se], [expected.coef, expected.se])
    assert_allclose(fit.fitted, expected.fitted)


def test_invalid_absorb_names_the_cause(problem):
    X, y, _, ids = problem
    with pytest.raises(ValueError, match="num_levels=3"):
        arrays.ols(X, y, absorb=ids[0], num_levels=3)
    with pytest.raises(ValueError, match="pass num_levels="):
        jax.jit(lambda ids: arrays.ols(X, y, absorb=ids))(ids)
    with pytest.raises(ValueError, match="only on frames"):
        arrays.ols(X, y, absorb=ids, vcov="HC3")


def test_batched_ids_equal_the_loop(rng):
    X, ids, y = rng.normal(size=(3, 40, 2)), rng.integers(5, size=(3, 40)), rng.poisson(3, (3, 40))
    for function in (
        lambda X, y, ids: arrays.project(X, y, absorb=ids),
        lambda X, y, ids: arrays.glm(X, y, "poisson", absorb=ids).coef,
        lambda X, y, ids: arrays.iv(X, X + np.sin(X), y, absorb=[ids, ids[..., ::-1]]).coef,
    ):
        assert_allclose(function(X, y, ids), list(map(function, X, y, ids)))
