"""Small jobs compile nothing, and their results equal those of the compiled kernels."""

import jax
import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose

import jaxreg
from jaxreg import arrays
from jaxreg.runtime import tuning

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")


def make_groups(seed):
    """Groups of 1 to 300 rows; some collinear, exactly fitted, ill conditioned or incomplete."""
    rng = np.random.default_rng(seed)
    group = rng.permutation(np.arange(12).repeat([1, 3, 300, *rng.integers(20, 90, 9)]))
    x, z, noise = rng.normal(size=(3, len(group)))
    z = np.select([group == 3, group == 4, group == 5], [2 * x, x + 1e-4 * z, z + 1e8], z)
    y = 1 + x - z + noise * (group != 6)
    y[rng.random(len(y)) < 0.03] = np.nan
    keys = {name: rng.integers(count, size=len(y)) for name, count in (("firm", 9), ("year", 6))}
    frame = pd.DataFrame(
        {"g": group, "x": x, "z": z, "y": y, "w": rng.uniform(0.2, 3, len(y))} | keys
    )
    return frame.assign(decay=2 * np.exp(-0.6 * frame.w) + 0.02 * noise)


def fit_dense(data, **options):
    data = data.sort_values("g").fillna(0)[:600]
    X = np.column_stack([np.ones(600), data.x, data.z]).reshape(20, 30, 3)
    y = data[["y", "w"]].to_numpy().T.reshape(2, 20, 30)
    return arrays.ols(X, y, weights=data.w.to_numpy().reshape(20, 30), **options)


def fit_curves(data):
    x, y = (data[name].to_numpy()[:600].reshape(20, 30) for name in ("w", "decay"))
    fit = arrays.nls(lambda p, x: p[0] * jax.numpy.exp(-p[1] * x), np.ones(2), x, y, vcov="HC3")
    return {"coef": fit.params, "se": fit.se, "status": fit.status}


def tabulate(table):
    return {name: table[name].to_numpy() for name in ("estimate", "std_error", "df")}


JOBS = {
    "iid": lambda d: jaxreg.ols("y ~ x + z", d, by="g", vcov="iid"),
    "HC3": lambda d: jaxreg.ols("y ~ x + z", d, by="g", weights="w"),
    "two-way": lambda d: jaxreg.ols("y ~ x + z", d, by="g", cluster=["firm", "year"]),
    "CR3": lambda d: jaxreg.ols("y ~ x + z", d, by="g", cluster="firm", vcov="CR3"),
    "effects": lambda d: jaxreg.ols("y ~ x + z + w | year", d, by="g"),
    "dense": lambda d: fit_dense(d, vcov="HC3"),
    "rolling": lambda d: jaxreg.rolling_ols("y ~ x + w", d, 15, by="g"),
    "quantile": lambda d: jaxreg.quantreg("decay ~ x + w", d, q=0.3, by="g"),
    "curves": lambda d: jaxreg.nls("decay ~ a*exp(-r*w)", d[d.g > 1], params=["a", "r"], by="g"),
    "array curves": fit_curves,
    "slopes": lambda d: tabulate(jaxreg.avg_slopes(jaxreg.ols("decay ~ bs(w, 5) + x*C(year)", d))),
    "bootstrap": lambda d: {"se": jaxreg.bootstrap(jaxreg.ols("decay ~ x + w", d), reps=99).se},
}


def get_results(fit):
    names = "coef", "se", "df", "rss", "status"
    return fit if isinstance(fit, dict) else {n: getattr(fit, n) for n in names if hasattr(fit, n)}


@pytest.fixture
def compilations():
    events = []

    def record_event(name, duration, **_):
        if name.endswith("jaxpr_to_mlir_module_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.parametrize("name", JOBS)
def test_eager_results_equal_compiled_ones(name, compilations, request):
    datasets = list(map(make_groups, range(3)))
    eager_results = [get_results(JOBS[name](data)) for data in datasets]
    assert not compilations
    request.getfixturevalue("compiled")
    for data, expected in zip(datasets, eager_results, strict=True):
        for field, values in get_results(JOBS[name](data)).items():
            if field == "status":
                assert np.array_equal(values, expected[field])
            else:
                assert np.isfinite(values).mean() > 0.6
                assert_allclose(values, expected[field], 1e-6, 1e-10, equal_nan=True)


def test_compilations_are_counted(compilations):
    jax.jit(lambda x: x + 1)(1)
    assert compilations


def test_eager_solver_with_a_compiled_model_equals_the_interpreted_one(monkeypatch):
    expected = JOBS["curves"](data := make_groups(0))
    monkeypatch.setattr(tuning, "is_small_descent", lambda iterations, values, terms: values == 0)
    assert_allclose(JOBS["curves"](data).coef, expected.coef, 1e-8)


def test_results_repeat_to_the_last_bit_after_other_jobs():
    first = JOBS["HC3"](data := make_groups(0))
    JOBS["HC3"](data.sample(5000, replace=True, random_state=0))
    assert JOBS["HC3"](data).vcov.tobytes() == first.vcov.tobytes()
