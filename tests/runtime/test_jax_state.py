"""jaxreg neither depends on nor changes the state of the process that calls it."""

import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose
from oracles import make_problems

import jaxreg
from jaxreg import arrays
from jaxreg.runtime import compilation


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_slopes_see_a_changed_closure(convert):
    def square(x):
        return factor * x**2

    for factor in (1.0, 2.0, 0.3, np.array(0.7)):
        assert_allclose(
            arrays.slopes(square, convert([0.0, 1, 2])), factor * np.arange(0, 6, 2), 1e-6
        )


@pytest.fixture(autouse=True)
def freeze_heap():
    """`jax.checking_leaks` collects garbage after each trace, so exclude earlier tests' objects."""
    gc.freeze()
    yield
    gc.unfreeze()


def test_slopes_of_numpy_rows_are_differentiable_by_a_closure():
    gradient = jax.grad(lambda b: arrays.avg_slopes(lambda x: b * x**2, np.arange(3.0)))(1.0)
    assert_allclose(gradient, 2)


@pytest.mark.parametrize("options", [{}, {"groups": np.arange(30) % 2}], ids=["dense", "ragged"])
def test_traced_fit_leaks_no_tracer(rng, monkeypatch, options):
    monkeypatch.setattr(compilation, "_compiled_kernels", {})
    with jax.checking_leaks():
        jax.eval_shape(lambda X, y: arrays.ols(X, y, **options).coef, *make_problems(rng, 4, 30, 3))
    assert not [item for item in compilation._compiled_kernels if "<locals>" in item.__qualname__]


def test_one_device_mesh_works_under_jit(rng):
    X, y = make_problems(rng, 4, 30, 2)
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("devices",)), jax.P("devices"))
    coef = jax.jit(lambda X, y: arrays.ols(X, y).coef)(*jax.device_put((X, y), sharding))
    assert_allclose(coef, (np.linalg.pinv(X) @ y[..., None])[..., 0], 1e-4)


STRICT_SETTINGS = {
    "jax_numpy_dtype_promotion": "strict",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_transfer_guard": "disallow",
    "jax_disable_jit": True,
}
FRAME_CALLS = {
    "ols": lambda d: jaxreg.ols("y ~ x + z | year", d, by="g", cluster="firm").tidy().std_error,
    "nls": lambda d: jaxreg.nls("y ~ a * z**b", d, params=["a", "b"]).se,
    "quantreg": lambda d: jaxreg.quantreg("y ~ x", d).se,
    "rolling": lambda d: jaxreg.rolling_ols("y ~ x", d).tidy().p_value[-9:],
    "slopes": lambda d: jaxreg.avg_slopes(jaxreg.ols("y ~ x * z", d)).std_error,
    "wald": lambda d: jaxreg.wald(jaxreg.ols("y ~ x + z", d), "x / z = 1").p_value,
    "bootstrap": lambda d: jaxreg.bootstrap(jaxreg.ols("y ~ x", d), 20).se,
    "fwl": lambda d: jaxreg.fwl("y ~ x + z", d, "x").se,
    "arrays": lambda d: arrays.quantreg(d[["x", "z"]].to_numpy(), d.y.to_numpy()).se,
    "array slopes": lambda d: arrays.slopes(jnp.sin, d.x.to_numpy()),
}


@pytest.mark.parametrize("call", FRAME_CALLS.values(), ids=FRAME_CALLS)
def test_strict_settings_change_no_result(data, monkeypatch, call):
    expected, previous = call(data), jax.config.values
    monkeypatch.setattr(compilation, "_compiled_kernels", {})
    try:
        for name, value in STRICT_SETTINGS.items():
            jax.config.update(name, value)
        with np.errstate(all="raise"):
            actual = call(data)
    finally:
        for name in STRICT_SETTINGS:
            jax.config.update(name, previous[name])
    assert_allclose(actual, expected, 1e-12)


@pytest.mark.parametrize(
    "fit",
    [
        lambda X, y: arrays.ols(X, y, vcov="HC3").se,
        lambda X, y: arrays.quantreg(X, y).coef,
        lambda X, y: arrays.nls(lambda b, X: jnp.exp(b * X[:, 1]), 0.1, X, y).params,
    ],
    ids=["ols", "quantreg", "nls"],
)
def test_gradient_traces_under_strict_promotion(rng, fit):
    X, y = make_problems(rng, 30, 2)
    with jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        gradient = jax.eval_shape(jax.grad(jax.jit(lambda y: fit(X, y).sum())), jnp.asarray(y))
    assert gradient.shape == y.shape


def test_import_and_progress_bar_leave_process_settings_open():
    source = (
        "import jax, multiprocessing, jaxreg\n"
        "jax.config.update('jax_num_cpu_devices', 1)\n"
        "jaxreg.runtime.progress.Progress(1, 'Fitting').advance(1)\n"
        "multiprocessing.set_start_method('spawn')\n"
    )
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
