"""Checks of sharded arrays. They need JAX to start with several devices, so a test runs them.

`python sharded_checks.py` runs a few as one of two processes, given its number and a port.
"""

import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreg import arrays

PROBLEMS, ROWS = 8, 1200
PARTITION_SPECS = {"problems": P(("a", "b")), "rows": P(None, ("a", "b")), "both": P("a", "b")}

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (getattr(AxisType, kind),) * 2)


def shard_arrays(mesh, spec, *values):
    return [
        jax.make_array_from_callback(a.shape, NamedSharding(mesh, spec), a.__getitem__)
        for a in values
    ]


def make_linear_data():
    """With a calendar year, a collinear problem, and a first shard that has no weight."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(PROBLEMS, ROWS, 3))
    X[..., 0], X[1, :, 2], X[2, :, 2] = 1, 2000 + X[1, :, 2], 2 * X[2, :, 1]
    y = X.sum(2) + rng.normal(size=X.shape[:2])
    weights = rng.uniform(0.5, 2, y.shape)
    weights[3, : ROWS // 2], X[3, 0] = 0, np.nan
    return X, y, weights


def make_curve_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 5000, (PROBLEMS, ROWS))
    return x, 2 * np.exp(-x / 900) + rng.normal(0, 0.1, x.shape), rng.uniform(0.5, 2, x.shape)


def assert_same(result, expected, tolerance=1e-9):
    for a, b in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        for shard in a.addressable_shards:
            assert_allclose(
                shard.data, np.asarray(b)[shard.index], tolerance, tolerance / 100, equal_nan=True
            )


def assert_not_gathered(compiled, smallest):
    """No collective makes an array as large as the smallest input."""
    moves = re.findall(r"= (.*?) (?:all-|collective-)[a-z-]+\(", compiled.as_text())
    sizes = re.findall(r"\[([\d,]+)\]", "".join(moves))
    assert max((np.prod(list(map(int, s.split(",")))) for s in sizes), default=0) < smallest


def assert_sharded_equals_local(function, data, spec, kind, *, largest=ROWS // 4, tolerance=1e-9):
    expected, inputs = function(*data), shard_arrays(make_mesh(kind), spec, *data)
    compiled = jax.jit(function).lower(*inputs).compile()
    assert_same(compiled(*inputs), expected, tolerance)
    assert_not_gathered(compiled, largest)


def ols(X, y, weights):
    return arrays.ols(X, y, weights=weights, vcov="HC3")


def nls(x, y, weights):
    def centered(p, x):  # each value depends on all the rows
        return p["size"] * jnp.exp(-p["rate"] * (x - x.mean()))

    fit = arrays.nls(centered, {"size": 1, "rate": np.nan}, x, y, weights=weights, vcov="HC1")
    return fit.params, fit.se, fit.rss, fit.status


@pytest.mark.parametrize("over", PARTITION_SPECS)
def test_sharded_ols_equals_local(over):
    assert_sharded_equals_local(ols, make_linear_data(), PARTITION_SPECS[over], "Explicit")


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("over", ["problems", "rows"])
def test_results_stay_sharded_without_jit(kind, over):
    X, y, weights = make_linear_data()
    inputs = shard_arrays(make_mesh(kind), PARTITION_SPECS[over], X, y)
    with jax.set_mesh(make_mesh(kind)):
        residuals = arrays.residualize(*inputs, weights=weights)
        expected = arrays.residualize(X, y, weights=weights)
    assert_same(residuals, expected, 1e-8)
    assert residuals.sharding.is_equivalent_to(inputs[1].sharding, 2)


def test_vmap_over_a_sharded_axis_equals_local():
    inputs = shard_arrays(make_mesh("Auto"), PARTITION_SPECS["problems"], *make_linear_data())
    assert_same(jax.vmap(ols)(*inputs), ols(*make_linear_data()))


def test_automatic_sharding_works_under_jit():
    X, y, weights = make_linear_data()
    assert_sharded_equals_local(ols, (X, y, weights), PARTITION_SPECS["problems"], "Auto")
    assert_sharded_equals_local(ols, (X[1], y[1], weights[1]), P(("a", "b")), "Auto")


def test_shared_design_works_with_sharded_outcomes():
    X, y, _ = make_linear_data()
    assert_sharded_equals_local(
        partial(arrays.project, X[0]), [y], PARTITION_SPECS["problems"], "Explicit"
    )


def test_groups_and_clusters_can_span_devices():
    X, y, weights = (array[1] for array in make_linear_data())
    rng = np.random.default_rng(1)
    ids, firm, year = (rng.integers(n, size=ROWS) for n in (3, 40, 9))
    ids[-50:], firm[:300] = 4, 7  # group 3 is empty, and group 4 is on the last device alone
    weights[firm == 5], weights[:400:2] = 0, 0

    def fit(X, y, weights, ids, *cluster):
        return arrays.ols(X, y, weights=weights, groups=ids, num_groups=5, cluster=cluster)

    # Cluster sums, 2k + 2 for each of a quarter of the rows, move from one device at a time.
    data = X, y, weights, ids, firm + 2**40, year
    assert_sharded_equals_local(fit, data, P(("a", "b")), "Explicit", largest=2 * ROWS + 1)


def test_jackknife_clusters_can_span_devices():
    X, y, weights = (array[1] for array in make_linear_data())
    firm = np.random.default_rng(1).integers(12, size=ROWS)

    def fit(X, y, weights, firm):
        return arrays.ols(X, y, weights=weights, cluster=firm, vcov="CR3")

    assert_sharded_equals_local(
        fit, (X, y, weights, firm), P(("a", "b")), "Explicit", largest=4 * ROWS
    )


@pytest.mark.parametrize("over", [pytest.param("problems", marks=pytest.mark.slow), "rows"])
def test_sharded_quantreg_equals_local(over):
    def fit(X, y, weights):
        return arrays.quantreg(X, y, [0.3, 0.5], weights=weights)

    assert_sharded_equals_local(
        fit, make_linear_data(), PARTITION_SPECS[over], "Explicit", tolerance=1e-8
    )


@pytest.mark.parametrize(
    ("over", "kind"),
    [pytest.param("problems", "Auto", marks=pytest.mark.slow), ("both", "Explicit")],
)
def test_sharded_nls_equals_local(over, kind):
    assert_sharded_equals_local(
        nls, make_curve_data(), PARTITION_SPECS[over], kind, largest=ROWS // 2
    )


@pytest.mark.slow
def test_row_sharded_nls_works_without_jit():
    data = [array[0] for array in make_curve_data()]
    assert_same(nls(*shard_arrays(make_mesh("Auto"), P(("a", "b")), *data)), nls(*data))


@pytest.mark.parametrize(
    "estimator", [arrays.ols, pytest.param(arrays.quantreg, marks=pytest.mark.slow)]
)
def test_sharded_gradients_equal_local(estimator):
    def gradient(X, y, weights):
        return jax.grad(lambda *a: estimator(*a[:2], weights=a[2]).coef[1], (0, 1, 2))(
            X, y, weights
        )

    data = [array[0] for array in make_linear_data()]
    assert_sharded_equals_local(gradient, data, P(("a", "b")), "Explicit", tolerance=1e-7)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_slopes_equal_local(kind):
    def average(X, weights):
        return arrays.avg_slopes(lambda x: x[1] * jnp.sin(x[2]), X, weights=weights)

    X, _, weights = make_linear_data()
    assert_sharded_equals_local(average, (X[0], weights[0]), P(("a", "b")), kind)


def test_fit_works_inside_shard_map():
    spec = PARTITION_SPECS["problems"]
    mapped = jax.shard_map(
        ols, mesh=make_mesh("Auto"), in_specs=spec, out_specs=spec, check_vma=False
    )
    assert_same(jax.jit(mapped)(*make_linear_data()), ols(*make_linear_data()))


def test_invalid_sharding_raises():
    X, y, weights = make_linear_data()
    mesh = make_mesh("Auto")
    with pytest.raises(ValueError, match="sharded over its columns"):
        arrays.ols(*shard_arrays(mesh, P(None, "a"), X[0, :, :2]), y[0])
    with pytest.raises(ValueError, match="must not be negative"):
        ols(*shard_arrays(mesh, PARTITION_SPECS["rows"], X, y, -weights))


if __name__ == "__main__":
    jax.distributed.initialize(
        f"127.0.0.1:{sys.argv[2]}",
        num_processes=2,
        process_id=int(sys.argv[1]),
        coordinator_bind_address=f"127.0.0.1:{sys.argv[2]}",
        cluster_detection_method="deactivate",
    )
    for spec in PARTITION_SPECS.values():
        inputs = shard_arrays(make_mesh("Auto"), spec, *make_linear_data())
        assert not inputs[0].is_fully_addressable
        assert_same(ols(*inputs), ols(*make_linear_data()))
    X, y, _ = (array[1] for array in make_linear_data())
    ids = np.arange(ROWS) % 7
    *inputs, groups = shard_arrays(make_mesh("Explicit"), P(("a", "b")), X, y, ids)
    assert_same(arrays.ols(*inputs, groups=groups), arrays.ols(X, y, groups=ids))
    assert_same(
        nls(*shard_arrays(make_mesh("Auto"), PARTITION_SPECS["rows"], *make_curve_data())),
        nls(*make_curve_data()),
    )
