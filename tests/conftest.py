import os

import jax
import numpy as np
import pandas as pd
import pytest

from jaxreg.runtime import compilation, devices, tuning

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 1)  # makes lowering cheaper

# Compilation is most of the suite's time, and a third of that is LLVM's optimization. These modules
# check accuracy, so they run as users do. They go first, since later modules reuse their kernels.
OPTIMIZED_MODULES = (
    "tests/runtime/test_devices.py",
    "tests/runtime/test_fast_math.py",
    "tests/integration/test_nist.py",
    "tests/integration/test_real_data.py",
)


def is_optimized(item):
    return item.nodeid.startswith(OPTIMIZED_MODULES) or "slow" in item.keywords


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not is_optimized(item))


def pytest_runtest_protocol(item):
    is_quick = jax.default_backend() == "cpu" and not is_optimized(item)
    jax.config.update("jax_disable_most_optimizations", is_quick)


def pytest_configure(config):
    """Share compiled kernels between workers, subprocesses and runs."""
    if hasattr(config, "cache"):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("jax")))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def quick_environment():
    """For subprocesses that check plumbing and not numerics: LLVM's optimizations are off."""
    return os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


@pytest.fixture
def accelerator(monkeypatch, compiled):
    """Select an accelerator's kernels and chunk sizes on any device. Returns its capacity."""
    capacity = 1 << 28
    monkeypatch.setattr(devices, "is_accelerated", lambda: True)
    monkeypatch.setattr(
        devices, "select_by_platform", lambda _, accelerator_form: accelerator_form()
    )
    monkeypatch.setattr(tuning, "get_device_capacity", lambda device: capacity)
    monkeypatch.setattr(compilation, "_compiled_kernels", {})  # traces for a CPU must not be reused
    return capacity


@pytest.fixture
def compiled(monkeypatch):
    """Run the compiled kernels, as large jobs do, whatever the size of the data."""
    monkeypatch.setattr(tuning, "is_small_job", lambda value_count: False)


@pytest.fixture(params=["eager", "compiled"])
def each_execution(request):
    if request.param == "compiled":
        request.getfixturevalue("compiled")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def reset_mapping_baseline(monkeypatch):
    """For tests that count compilations: what earlier tests left must not set off a release."""
    monkeypatch.setattr(compilation, "_baseline_mapping_count", compilation.count_memory_mappings())


@pytest.fixture
def data(rng):
    """Ordinary data: heteroskedastic, with unequal groups in no order."""
    n = 400
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "z": rng.uniform(1, 3, n),
            "w": rng.uniform(0.2, 3, n),
            "c": rng.choice(["a", "b", "c"], n),
            "d": rng.choice(["u", "v"], n),
            "g": rng.choice(4, n, p=[0.1, 0.2, 0.3, 0.4]),
            "firm": rng.integers(15, size=n),
            "year": rng.integers(1994, 2014, n),
        }
    )
    frame["y"] = 1 + 2 * frame.x - frame.z + (frame.c == "b") + rng.normal(size=n) * frame.z
    return frame
