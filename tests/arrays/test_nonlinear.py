"""`arrays.nls`, its optimizers and its derivatives."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from assertions import assert_allclose
from curves import compute_decay_jacobian, decay, fit_scipy_decay, minimize_residuals

import jaxreg
from jaxreg import JaxregWarning, Status, arrays

START = {"a": 0, "b": 1, "c": 1}


@pytest.fixture
def batch(rng):
    x = rng.uniform(0, 6, (5, 40))
    return x, 1 + 3 * np.exp(-0.7 * x) + rng.normal(0, 0.05, x.shape)


def stack_parameters(params):
    return np.stack(list(params.values()), axis=-1)


def fit_scipy_batch(x, y):
    return np.array([fit_scipy_decay(*problem).x for problem in zip(x, y, strict=True)])


def test_batch_equals_scipy_and_statsmodels(batch, rng):
    x, y = batch
    weights = rng.uniform(0.2, 2, y.shape)
    fit = arrays.nls(decay, START, x, y, weights=weights, vcov="HC3")
    assert isinstance(fit.rss, np.ndarray)
    assert (fit.status == 0).all()
    assert (fit.steps < 12).all()
    for i in range(len(y)):
        result = fit_scipy_decay(x[i], y[i], weights[i])
        assert_allclose(stack_parameters(fit.params)[i], result.x, rtol=1e-7)
        assert_allclose(fit.rss[i], 2 * result.cost, rtol=1e-12)
        residuals = result.fun / np.sqrt(weights[i])
        linear = sm.WLS(residuals, compute_decay_jacobian(result.x, x[i]), weights[i]).fit(
            cov_type="HC3"
        )
        assert_allclose(fit.vcov[i], linear.cov_params(), rtol=1e-5)
        assert_allclose(stack_parameters(fit.se)[i], linear.bse, rtol=1e-6)


@pytest.mark.parametrize("start", [START, {"a": 0, "b": 1, "c": 1e4}, dict.fromkeys("abc", np.nan)])
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1), (1e3, 1e-9), (1e-6, 1e12)])
def test_optimum_is_independent_of_start_and_units(batch, start, x_unit, y_unit):
    x, y = batch
    fit = arrays.nls(decay, start, x * x_unit, y * y_unit)
    assert_allclose(
        stack_parameters(fit.params) / [y_unit, y_unit, 1 / x_unit],
        fit_scipy_batch(x, y),
        rtol=1e-7,
    )


def test_nan_problem_does_not_affect_batch(batch):
    x, y = batch
    y[1, 3], x[2] = np.nan, 2.0
    with pytest.warns(JaxregWarning, match="2 of 5 problems"):
        fit = arrays.nls(decay, START, x, y)
    assert fit.status.tolist() == [0, Status.INVALID_DATA, Status.RANK_DEFICIENT, 0, 0]
    assert np.isnan(fit.params["c"][1])
    assert_allclose(fit.rss[2], 40 * y[2].var())
    valid_indices = [0, 3, 4]
    assert_allclose(
        stack_parameters(fit.params)[valid_indices],
        fit_scipy_batch(x[valid_indices], y[valid_indices]),
        rtol=1e-7,
    )


def test_zero_weight_rows_are_ignored(batch):
    x, y = batch
    clean = fit_scipy_batch(x[:, :30], y[:, :30])
    x[:, 30:], y[:, 35:] = np.nan, np.inf
    weights = np.broadcast_to(np.arange(40) < 30, y.shape)
    fit = arrays.nls(decay, {"a": 0, "b": 1, "c": 1e4}, x, y, weights=weights, vcov="HC3")
    assert_allclose(stack_parameters(fit.params), clean, rtol=1e-7)


def test_shared_x_broadcasts_over_batch_axes_and_starts(rng):
    x = np.arange(40)  # integers
    y = 1 + 3 * np.exp(-0.1 * x) + rng.normal(0, 0.05, (2, 3, 40))
    start = {name: np.full((2, 3), value) for name, value in START.items()}
    fit = arrays.nls(decay, start, x, y, batched_start=True)
    assert_allclose(fit.params["c"][1, 2] * 7, fit_scipy_decay(x / 7, y[1, 2]).x[2], rtol=1e-7)


def test_batch_larger_than_a_block_is_solved(rng):
    x = rng.uniform(0, 6, (1100, 12))
    y = 1 + 3 * np.exp(-0.7 * x) + rng.normal(0, 0.001, x.shape)
    fit, indices = arrays.nls(decay, START, x, y), [0, 600, 1023, 1024, 1099]
    assert_allclose(
        stack_parameters(fit.params)[indices], fit_scipy_batch(x[indices], y[indices]), rtol=1e-7
    )


@pytest.mark.parametrize("bounds", [{"c": (None, 0.5)}, (None, {"a": None, "b": None, "c": 0.5})])
def test_optimum_on_a_bound_is_flagged(batch, bounds):
    x, y = batch
    with pytest.warns(JaxregWarning, match="at_bound"):
        fit = arrays.nls(decay, START, x, y, bounds=bounds, weights=np.ones(40), vcov="HC3")
    assert (fit.params["c"] == 0.5).all()
    assert np.isnan(fit.se["c"]).all()
    linear = sm.OLS(y[0], sm.add_constant(np.exp(-0.5 * x[0]))).fit(cov_type="HC3")
    assert_allclose(stack_parameters(fit.params)[0, :2], linear.params)
    assert np.isnan(fit.se["a"][0])  # it depends strongly on c
    assert_allclose(fit.se["b"][0], linear.bse[1])


def test_bound_on_a_linear_parameter_is_enforced(batch):
    x, y = batch
    with pytest.warns(JaxregWarning, match="at_bound"):
        fit = arrays.nls(decay, START, x, y, bounds={"b": (0, 2.5), "a": (0, 9)})
    constrained = minimize_residuals(lambda p: p[0] + 2.5 * np.exp(-p[1] * x[0]) - y[0], [1, 1])
    assert_allclose(
        stack_parameters(fit.params)[0], [constrained.x[0], 2.5, constrained.x[1]], rtol=1e-7
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.chain(
            optax.clip_by_global_norm(1), optax.adam(optax.cosine_decay_schedule(0.1, 4000))
        ),
        optax.chain(jaxreg.levenberg_marquardt(1.0), optax.scale(0.9)),
    ],
    ids=["lbfgs", "adam", "chained"],
)
def test_optax_optimizers_converge_in_any_units(batch, optimizer):
    x, y = batch
    for start in ({"a": 0, "b": 1e-9, "c": 1e-3}, dict.fromkeys("abc", np.nan)):
        fit = arrays.nls(decay, start, x * 1e3, y * 1e-9, optimizer=optimizer)
        assert_allclose(
            stack_parameters(fit.params) * [1e9, 1e9, 1e3], fit_scipy_batch(x, y), rtol=1e-5
        )


def test_early_stop_is_not_reported_as_converged(batch):
    with pytest.warns(JaxregWarning, match="5 not_converged"):
        fit = arrays.nls(decay, START, *batch, optimizer=optax.sgd(1e-9), vcov="iid", max_steps=200)
    assert np.isnan(stack_parameters(fit.se)).all()


def test_saddle_is_not_an_optimum():
    def arc(p, x):  # the squared distance from (-0.5, 0) is greatest at an angle of zero
        return jnp.cos(p) * x + jnp.sin(p) * (1 - x)

    x, y = np.array([1.0, 0]), np.array([-0.5, 0])
    fit = arrays.nls(arc, 0.0, x, y)
    assert_allclose([np.cos(fit.params), fit.rss], [-1, 0.25])


class Hill(eqx.Module):
    logs: jax.Array
    floor: float
    power: int = 1

    def __call__(self, x):
        top, half, slope = jnp.exp(self.logs)
        return self.floor + top / (1 + (half / x) ** slope) ** self.power


def test_equinox_module_nondifferentiable_at_zero_is_fitted(rng):
    x = np.repeat([0, 0.1, 0.3, 1, 3, 10, 30, 100], 4)

    def mean(p):
        return p[3] + np.exp(p[0]) * np.where(
            x > 0, 1 / (1 + (np.exp(p[1]) / (x + 1e-300)) ** np.exp(p[2])), 0
        )

    y = mean([1, 0.5, -0.3, 2]) + rng.normal(0, 0.05, len(x))
    fit = arrays.nls(lambda model, x: model(x), Hill(jnp.zeros(3), 0.0), x, y, vcov="iid")
    assert isinstance(fit.params, Hill)
    assert fit.params.power == 1
    result = minimize_residuals(lambda p: mean(p) - y, [1, 0.5, -0.3, 2], jac="3-point")
    assert_allclose([*fit.params.logs, fit.params.floor], result.x, rtol=1e-6)
    assert fit.se.logs.shape == (3,)


@pytest.mark.slow
def test_network_with_many_parameters_is_fitted(rng):
    x = np.linspace(-2, 2, 100)[:, None]
    y = np.sin(2 * x[:, 0]) + rng.normal(0, 0.05, 100)
    network = eqx.nn.MLP(1, "scalar", 5, 1, activation=jnp.tanh, key=jax.random.key(0))
    with pytest.warns(JaxregWarning):
        fit = arrays.nls(lambda f, x: jax.vmap(f)(x), network, x, y, max_steps=30)
    assert fit.rss < 100 * 0.06**2


def test_changed_closure_is_used(batch):
    x, y = batch
    scale = np.ones(40)

    def model(p, x):
        return decay(p, x * scale)

    before = arrays.nls(model, START, x, y).params["c"]
    scale = np.full(40, 2.0)
    assert_allclose(arrays.nls(model, START, x, y).params["c"], before / 2, rtol=1e-7)


def test_float32_fit_is_accurate(batch):
    x, y = batch
    fit = arrays.nls(decay, START, jnp.float32(x), jnp.float32(y))
    assert fit.rss.dtype == jnp.float32
    assert not fit.status.any()
    assert_allclose(stack_parameters(fit.params), fit_scipy_batch(x, y), rtol=1e-3)


def test_vmap_and_jit_equal_the_batch(batch, x64):
    x, y = batch
    start = {"a": 0, "b": 1, "c": 1e4}
    fit = jax.jit(jax.vmap(lambda x, y: arrays.nls(decay, start, x, y)))(x, y)
    assert not fit.status.any()
    assert_allclose(stack_parameters(fit.params), fit_scipy_batch(x, y), rtol=1e-7)


def test_gradients_of_all_inputs_equal_finite_differences(batch, rng, x64):
    x, y = batch
    weights, y[4, 0] = rng.uniform(0.5, 2, y.shape), np.nan
    weights[0, :3] = 0

    def compute_outputs(x, y, weights, power, upper_bound):
        bounds = {"c": (0, upper_bound)}
        fit = arrays.nls(
            lambda p, x: decay(p, x**power), START, x, y, weights=weights, bounds=bounds, vcov="HC1"
        )
        return jnp.nansum(fit.params["c"] + fit.params["a"] + fit.rss + fit.se["b"]), fit.status

    function = jax.jit(jax.value_and_grad(compute_outputs, range(5), has_aux=True))
    upper_bound = np.sort(fit_scipy_batch(x[:4] ** 1.1, y[:4])[:, 2])[1:3].mean()
    point = x, y, weights, 1.1, upper_bound
    (_, status), gradients = function(*point)
    assert {0, Status.AT_BOUND, Status.INVALID_DATA} == set(status.tolist())
    for i, gradient in enumerate(gradients):
        assert np.isfinite(gradient).all()
        direction = rng.uniform(0.5, 1, np.shape(gradient)) * (weights > 0 if i == 2 else 1)
        up, down = (
            function(*point[:i], point[i] + h * direction, *point[i + 1 :])[0][0]
            for h in (1e-5, -1e-5)
        )
        assert_allclose((gradient * direction).sum(), (up - down) / 2e-5, rtol=1e-4, atol=1e-6)


def test_second_and_zero_weight_derivatives_equal_finite_differences(batch, x64):
    x, y = batch[0][0], batch[1][0]

    def rate(w):
        return arrays.nls(decay, START, x, y, weights=jnp.ones(40).at[0].set(w)).params["c"]

    def slope(w):
        return jax.jvp(rate, (w,), (1.0,))[1]

    compute_slope_and_curvature = jax.jit(lambda w: jax.jvp(slope, (w,), (1.0,)))
    refits = [fit_scipy_decay(x, y, np.append(w, np.ones(39))).x[2] for w in (0, 0.05, 0.1)]
    assert_allclose(
        compute_slope_and_curvature(0.0)[0], np.dot([-3, 4, -1], refits) / 0.1, rtol=1e-3
    )
    assert_allclose(
        compute_slope_and_curvature(1.0)[1],
        (compute_slope_and_curvature(1.001)[0] - compute_slope_and_curvature(0.999)[0]) / 0.002,
        rtol=1e-4,
    )


def test_levenberg_marquardt_works_in_a_custom_loop(batch, x64):
    x, y = batch[0][0], batch[1][0]
    optimizer, params = jaxreg.levenberg_marquardt(), {"a": 0.0, "b": 1e-9, "c": 3e-3}
    assert isinstance(optimizer, optax.GradientTransformationExtraArgs)

    def residuals(p):
        return decay(p, x * 1e3) - y * 1e-9

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(None, state, params, residual_fn=residuals)
        return optax.apply_updates(params, updates), state

    state, losses = optimizer.init(params), []
    for _ in range(40):
        params, state = step(params, state)
        losses.append((residuals(params) ** 2).sum())
    assert (np.diff(losses) <= 1e-12 * losses[-1]).all()
    assert_allclose(stack_parameters(params) * [1e9, 1e9, 1e3], fit_scipy_decay(x, y).x, rtol=1e-6)


def test_levenberg_marquardt_requires_residual_fn(x64):
    optimizer, params = jaxreg.levenberg_marquardt(), {"a": 0.0, "b": 1e-9, "c": 3e-3}
    state = optimizer.init(params)
    with pytest.raises(ValueError, match="residual_fn"):
        optimizer.update(params, state, params)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"y": np.ones((40, 1))}, ValueError, r"y\[:, 0\]"),
        ({"x": np.ones((40, 1))}, ValueError, "returns shape"),
        ({"y": np.ones((40, 40))}, ValueError, "either's"),
        ({"weights": np.ones(3)}, ValueError, "weights has shape"),
        ({"weights": -np.ones(40)}, ValueError, "negative"),
        ({"bounds": {"d": (0, 1)}}, ValueError, "'d'"),
        ({"bounds": {"c": (1, 0)}}, ValueError, "lower bound"),
        ({"bounds": (np.zeros(7), None)}, ValueError, "shaped like start"),
        ({"optimizer": "adam"}, TypeError, "optax"),
        ({"start": np.ones(2), "model": lambda p, x: p[2] * x}, ValueError, "element 2 of 2"),
        ({"start": [1, 1], "bounds": [(0, 1), (0, 9)]}, ValueError, "pair per parameter"),
        ({"start": {}}, ValueError, "no parameters"),
        ({"max_steps": 2.5}, ValueError, "max_steps"),
        ({"model": lambda p, x: np.exp(p["c"] * x)}, TypeError, "jax.numpy"),
    ],
)
def test_invalid_arguments_raise(change, error, message):
    call = {"model": decay, "start": START, "x": np.ones(40), "y": np.ones(40)}
    with pytest.raises(error, match=message):
        arrays.nls(**(call | change))
