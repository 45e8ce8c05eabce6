import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose
from oracles import make_problems

import jaxreg
from jaxreg.runtime import tuning


def make_ragged_frame(rng, groups):
    ids = np.repeat(np.arange(groups), rng.integers(20, 120, groups))
    return pd.DataFrame(rng.normal(size=(len(ids), 3)), columns=["x", "z", "y"]).assign(g=ids)


@pytest.mark.usefixtures("reset_mapping_baseline", "compiled")
def test_new_data_of_similar_size_compiles_nothing(rng, caplog):
    jaxreg.arrays.ols(*make_problems(rng, 500, 17, 3))
    jaxreg.ols("y ~ x + z", make_ragged_frame(rng, 500), by="g")
    jax.config.update("jax_log_compiles", True)  # not the context manager, which is per thread
    try:
        for groups in (430, 610, 3000):
            frame = make_ragged_frame(rng, groups).sample(frac=1, random_state=0)
            jaxreg.ols("y ~ z + I(x**2)", frame, by="g").predict(frame)
        for count in (430, 610):
            jaxreg.arrays.ols(*make_problems(rng, count, 17, 3))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
        assert "Compiling" in caplog.text
    finally:
        jax.config.update("jax_log_compiles", False)


def test_design_matrix_is_never_materialized(rng, monkeypatch):
    monkeypatch.setattr(tuning, "MAX_CACHED_CHUNKS", 1)
    monkeypatch.setattr("pyarrow.allocate_buffer", bytearray)  # which tracemalloc can see
    n = 400_000
    frame = pd.DataFrame({"y": rng.normal(size=n), "c": rng.integers(100, size=n)})
    tracemalloc.start()
    fit = jaxreg.ols("y ~ 0 + C(c)", frame, vcov="HC1")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < n * 100 * 8 / 3
    assert_allclose(fit.coef, frame.groupby("c").y.mean(), rtol=1e-9)


def test_wide_fits_from_several_threads_at_once(rng):
    X, y = make_problems(rng, 4, 200, 100, 20)
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(jaxreg.arrays.ols, X, y))
    assert_allclose([fit.coef for fit in fits], (np.linalg.pinv(X) @ y[..., None])[..., 0], 1e-8)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_import_defers_optional_modules():
    modules = {"equinox", "optax", "matplotlib", "dask", "tqdm", "jaxreg.postestimation"}
    code = f"import sys, jaxreg; print(*{modules} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()


def test_lazy_imports_do_not_invalidate_the_jit_cache():
    code = """
import jax, jaxreg

@jax.jit
def identity(x):
    print("traced")
    return x

identity(1.0)
for module in (jaxreg, jaxreg.arrays):
    for name in module.__all__:
        getattr(module, name)
identity(1.0)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["traced"]


@pytest.mark.usefixtures("accelerator")
def test_nonlinear_and_quantile_fits_lower_for_cuda_without_the_host():
    def fits(x, y):
        curve = jaxreg.arrays.nls(
            lambda p, x: p[0] * jnp.exp(p[1] * x), jnp.ones(2), x, y, vcov="HC3"
        )
        return curve.se, jaxreg.arrays.quantreg(x[..., None], y, 0.5).coef

    rows = jax.ShapeDtypeStruct((6, 30), jnp.float32)
    module = jax.export.export(jax.jit(fits), platforms=["cuda"])(rows, rows).mlir_module()
    assert "callback" not in module
