"""An accelerator's code path, on any device: its results, its transfers and its launches."""

from collections import Counter
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose

import jaxreg
from jaxreg.kernels.least_squares import resident
from jaxreg.kernels.nonlinear import grouped
from jaxreg.runtime import compilation, devices, tuning
from jaxreg.runtime.threads import run_in_worker

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")

JOBS = {
    "groups": lambda d: jaxreg.ols("y ~ x + z", d, by="g", weights="w"),
    "two-way": lambda d: jaxreg.ols("y ~ x + z", d, by="g", cluster=["firm", "year"]),
    "jackknife": lambda d: jaxreg.ols("y ~ x", d, cluster="firm", vcov="CR3"),
    "effects": lambda d: jaxreg.ols("y ~ x + z | year", d),
    "quantile": lambda d: jaxreg.quantreg("y ~ x", d, by="g"),
    "curves": lambda d: jaxreg.nls("curve ~ a*exp(-r*w)", d, params=["a", "r"], by="g"),
}
# A quantile fit first whitens the rows, and a nonlinear fit ends with a Jacobian and a regression.
LAUNCH_COUNTS = dict.fromkeys(JOBS, 1) | {"quantile": 2, "curves": 3}


@pytest.fixture
def frame(data, rng):
    return data.assign(curve=2 * np.exp(-0.6 * data.w) + 0.02 * rng.normal(size=len(data)))


@pytest.fixture
def record_launches(monkeypatch):
    """Return a function that starts recording the programs that run, and the explicit uploads."""
    log = SimpleNamespace(launches=[], counts=Counter())

    class RecordingCache(dict):
        def get(self, key):
            def launch(*args, **kwargs):
                leaves = jax.tree.leaves(args)
                if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                    log.launches.append((key, args))
                    log.counts["uploads"] += any(isinstance(a, np.ndarray) for a in leaves)
                return self[key](*args, **kwargs)

            return launch if key in self else None

    def device_put(tree, put=jax.device_put):
        log.counts["uploads"] += 1
        return put(tree)

    def start_recording():
        monkeypatch.setattr(
            compilation, "_compiled_kernels", RecordingCache(compilation._compiled_kernels)
        )
        monkeypatch.setattr(jax, "device_put", device_put)
        return log

    return start_recording


def assert_same_fit(fit, expected):
    assert np.array_equal(fit.status, expected.status)
    assert np.isfinite(fit.se).mean() > 0.5
    for name in ("coef", "se", "df", "rss"):
        assert_allclose(getattr(fit, name), getattr(expected, name), 1e-6, equal_nan=True)


@pytest.mark.parametrize("name", JOBS)
def test_block_is_uploaded_once_per_program_and_equals_the_cpu(
    name, frame, request, record_launches
):
    expected = JOBS[name](frame)
    request.getfixturevalue("accelerator")
    assert_same_fit(JOBS[name](frame), expected)
    log = record_launches()
    JOBS[name](frame)
    assert len(log.launches) == log.counts["uploads"] == LAUNCH_COUNTS[name]

    for kernel, args in log.launches:
        if kernel in (resident._solve_block, grouped.solve_on_device):
            is_static = [
                not any(isinstance(a, jax.Array) for a in jax.tree.leaves(arg)) for arg in args
            ]
            with jax.enable_x64(True):
                program = jax.jit(kernel, static_argnums=tuple(np.flatnonzero(is_static).tolist()))
                module = program.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
            assert "callback" not in module
            assert "stablehlo.reduce" in module


def test_groups_of_every_size_and_condition_equal_the_cpu(rng, request, monkeypatch):
    """Blocks of many groups, a group with its own block, and one that is streamed."""
    group = rng.permutation(np.arange(44).repeat([1, 2, 900, 3000, *rng.integers(9, 60, 40)]))
    x, z, y = rng.normal(size=(3, len(group)))
    z, y = np.where(group % 9 == 4, x, z), np.where(group == 7, np.nan, y)
    data = pd.DataFrame({"g": group, "x": x, "z": z, "y": y})
    expected = jaxreg.ols("y ~ x + z", data, by="g")
    expected_leverage = jaxreg.influence(expected).leverage
    request.getfixturevalue("accelerator")
    monkeypatch.setattr(
        tuning, "get_chunk_capacity", lambda resident=False: 8192 if resident else 2048
    )
    fit = jaxreg.ols("y ~ x + z", data, by="g")
    assert_same_fit(fit, expected)
    assert_allclose(jaxreg.influence(fit).leverage, expected_leverage, 1e-8, equal_nan=True)


def test_batches_of_numpy_arrays_equal_the_cpu(frame, request):
    x, y = (frame[name].to_numpy().reshape(20, 20) for name in ("w", "curve"))

    def fit_batches():
        curve = jaxreg.arrays.nls(lambda p, x: p[0] * jax.numpy.exp(-p[1] * x), np.ones(2), x, y)
        return curve.params, jaxreg.arrays.ols(np.stack([x**0, x], axis=-1), y, vcov="HC3").se

    expected = fit_batches()
    request.getfixturevalue("accelerator")
    assert_allclose(fit_batches(), expected, 1e-7)


def test_only_large_iterative_fits_move_to_an_accelerator(frame, monkeypatch):
    stand_in, placements = jax.devices("cpu")[0], []
    monkeypatch.setattr(devices, "find_accelerator", lambda: stand_in)
    monkeypatch.setattr(tuning, "_MIN_TRANSFER_ROWS", 300)
    solve = grouped.GroupedRows._solve_blocks

    def record_placement(*args):
        placements.append(devices.get_default_device())
        return solve(*args)

    monkeypatch.setattr(grouped.GroupedRows, "_solve_blocks", record_placement)
    JOBS["curves"](frame)
    JOBS["curves"](frame[:200])
    with jax.default_device("cpu"):
        JOBS["curves"](frame)
    assert placements == [stand_in, "cpu", "cpu"]
    assert run_in_worker(devices.get_default_device) == "cpu"
    with jax.default_device(stand_in):
        assert run_in_worker(devices.get_default_device) == stand_in


def test_form_follows_the_platform_of_the_lowering(monkeypatch):
    monkeypatch.setattr(devices, "find_accelerator", lambda: object())
    traced = jax.jit(
        lambda x: devices.select_by_platform(lambda: jax.lax.sin(x), lambda: jax.lax.cos(x))
    ).trace(1.0)
    cpu, cuda = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda"))
    assert ("cosine" in cpu, "cosine" in cuda) == (False, True)
