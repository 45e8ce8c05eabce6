"""Thread safety, KeyboardInterrupt handling and resource use in long-running processes."""

import gc
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose

import jaxreg
from jaxreg.kernels.layouts import chunked
from jaxreg.postestimation.marginal_effects import sensitivity
from jaxreg.runtime import compilation, devices, progress, threads, tuning


def make_curve_frame(rng, n, groups):
    frame = pd.DataFrame({"x": rng.uniform(0, 5, n), "g": rng.integers(groups, size=n)})
    return frame.assign(y=2 * np.exp(-frame.x / 2) + rng.normal(0, 0.1, n))


CALLS = [
    lambda frame: jaxreg.ols("y ~ x", frame, by="g").se,
    lambda frame: jaxreg.ols("y ~ x | g", frame, cluster="g").se,
    lambda frame: jaxreg.nls("y ~ a*exp(-b*x)", frame, params=["a", "b"], by="g").se,
    lambda frame: jaxreg.quantreg("y ~ x", frame, by="g").coef,
    lambda frame: jaxreg.rolling_ols("y ~ x", frame, window=20).coef,
    lambda frame: jaxreg.wald(jaxreg.ols("y ~ x", frame, by="g"), "x = 0").p_value,
    lambda frame: jaxreg.avg_slopes(jaxreg.ols("y ~ poly(x, 2)", frame)).std_error,
    lambda frame: jaxreg.bootstrap(jaxreg.ols("y ~ x", frame), 20).se,
    lambda frame: jaxreg.arrays.residualize(frame[["x", "g"]].to_numpy(), frame.y.to_numpy()),
]


def test_calls_from_several_threads_equal_the_loop(rng):
    jobs = [(call, make_curve_frame(rng, 1000, 5)) for call in CALLS for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda job: job[0](job[1]), jobs))
    for (call, frame), result in zip(jobs, results, strict=True):
        assert_allclose(result, call(frame), 1e-12, equal_nan=True)
    assert not jax.config.jax_enable_x64


@pytest.mark.usefixtures("reset_mapping_baseline")
def test_repeated_fits_neither_recompile_nor_leak(rng, caplog):
    """Recompilation would grow the memory of a long-running process."""

    def fit_all(n, groups):
        with warnings.catch_warnings(action="ignore"):
            for call in CALLS:
                call(make_curve_frame(rng, n, groups))
        sensitivity._get_trace_cache.cache_clear()  # bounded, but this test would not fill it
        return len(jax.live_arrays())

    arrays = fit_all(1600, 9)
    jax.config.update("jax_log_compiles", True)
    try:
        for n, groups in ((1650, 10), (1777, 11), (1900, 10), (2000, 12)):
            assert fit_all(n, groups) <= arrays + 10
    finally:
        jax.config.update("jax_log_compiles", False)
    assert "Compiling" not in caplog.text


@pytest.mark.skipif(
    not compilation.count_memory_mappings() or devices.is_accelerated(),
    reason="the limit is Linux's, on a CPU",
)
@pytest.mark.usefixtures("reset_mapping_baseline", "compiled")
def test_distinct_models_do_not_exhaust_memory_mappings(monkeypatch):
    def fit(n):
        x = jnp.asarray(np.linspace(0, 4, n))
        result = jaxreg.arrays.nls(lambda b, x: jnp.exp(-b * x), 1.0, x, jnp.exp(-x * n / 20))
        assert_allclose(result.params, n / 20, 1e-4)
        return compilation.count_memory_mappings()

    monkeypatch.setattr(compilation, "_compiled_kernels", {})
    fit(20)
    gc.collect()
    baseline_count = compilation.count_memory_mappings()
    mappings_per_model = fit(21) - baseline_count
    assert mappings_per_model > 30
    monkeypatch.setattr(compilation, "_MAX_NEW_MAPPINGS", mappings_per_model)
    monkeypatch.setattr(compilation, "_baseline_mapping_count", baseline_count)
    with ThreadPoolExecutor(2) as pool:  # one thread runs while the other evicts kernels
        counts = list(pool.map(fit, range(22, 30)))
    assert min(counts[-4:]) < baseline_count + 4 * mappings_per_model  # 6x or more without eviction


@pytest.fixture
def default_sigint_handler():
    """Restore the SIGINT handler, which xdist workers and background jobs disable."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize(
    ("owner", "step", "call"),
    [
        (chunked.ChunkedLayout, "_read_chunk", lambda frame: jaxreg.ols("y ~ x", frame, by="row")),
        (progress.Progress, "advance", lambda frame: jaxreg.quantreg("y ~ x", frame, by="g")),
        (progress.Progress, "advance", lambda f: jaxreg.bootstrap(jaxreg.ols("y ~ x", f), 9999)),
        (progress.Progress, "advance", CALLS[2]),
    ],
    ids=["ols", "quantreg", "bootstrap", "nls"],
)
def test_keyboard_interrupt_propagates_and_cancels_workers(rng, monkeypatch, owner, step, call):
    frame = make_curve_frame(rng, 2_000_000, 20_000).assign(row=np.arange(2_000_000) // 5)
    steps, caught, original = [], threading.Event(), getattr(owner, step)

    def interrupt_first_step(*args):
        steps.append(threading.get_ident())
        if len(steps) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert caught.wait(60), "the caller was not interrupted"
        return original(*args)

    monkeypatch.setattr(owner, step, interrupt_first_step)
    with pytest.raises(KeyboardInterrupt):
        call(frame)
    caught.set()
    barrier = threading.Barrier(tuning.THREAD_COUNT)  # opens once the canceled tasks have finished
    list(threads.map_in_threads(lambda _: barrier.wait(120), range(tuning.THREAD_COUNT)))
    assert len(steps) == len(set(steps)), "a thread started a second step after cancellation"
    monkeypatch.undo()
    assert jaxreg.ols("y ~ x", frame.head(100)).status == "ok"
