"""Reverse-mode gradients of a loss on the coefficients of a batch of fits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import curves
from benchmarks.harness import Case, Peer
from jaxreg import arrays

TOLERANCES = {"float64": 1e-7, "float32": 0.05}  # the peers' normal equations lose digits


def prepare_gradient(fit, data):
    """Return the timed call: the gradient, by all of `data`, of the sum of squared estimates."""
    gradient = jax.jit(jax.grad(lambda data: jnp.sum(fit(*data) ** 2)))
    return lambda: dict(enumerate(gradient(data)))


def make_fit_and_write_peers(fit, data):
    """The costs that a gradient is measured against: one fit, and writing arrays of its size."""
    calls = {"one fit": jax.jit(fit), "writing the result": jax.jit(lambda *a: [2 * b for b in a])}
    return [
        Peer(name, partial(partial, call, *data), lambda _: {}, is_baseline=False)
        for name, call in calls.items()
    ]


def solve_normal_equations(X, y):
    return jnp.linalg.solve(X.mT @ X, X.mT @ y[..., None])[..., 0]


def solve_with_lineax(X, y):
    import lineax

    return lineax.linear_solve(lineax.MatrixLinearOperator(X), y, lineax.QR(), throw=False).value


def make_regressions(shape, dtype):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    X[..., 0] = 1
    y = X @ rng.normal(size=shape[-1]) + rng.normal(size=shape[:-1])
    return jnp.asarray(X, dtype), jnp.asarray(y, dtype)


def make_dense_case(problems, n, k, dtype, target, scale):
    data = make_regressions((max(2, int(problems * scale)), n, k), dtype)

    def fit(X, y):
        return arrays.ols(X, y).coef

    solvers = {
        "autodiff of the normal equations": (solve_normal_equations, "jax"),
        "jnp.linalg.lstsq": (jax.vmap(lambda X, y: jnp.linalg.lstsq(X, y)[0]), "jax"),
        "lineax QR": (jax.vmap(solve_with_lineax), "lineax"),
    }
    peers = [
        Peer(name, partial(prepare_gradient, solver, data), required_module=module)
        for name, (solver, module) in solvers.items()
    ]
    peers += make_fit_and_write_peers(fit, data)
    return Case(prepare_gradient(fit, data), peers, list(data), target, TOLERANCES[dtype])


def make_ragged_case(scale):
    group_count = max(2, int(20_000 * scale))
    data = make_regressions((100 * group_count, 5), "float64")
    ids = jnp.asarray(np.sort(np.random.default_rng(1).integers(group_count, size=len(data[1]))))

    def fit(X, y):
        return arrays.ols(X, y, groups=ids, num_groups=group_count).coef

    def solve_by_segments(X, y):
        gram, products = (
            jax.ops.segment_sum(X[..., None] * a, ids, group_count)
            for a in (X[:, None], y[:, None, None])
        )
        return jnp.linalg.solve(gram, products)[..., 0]

    peers = [
        Peer("autodiff of the normal equations", partial(prepare_gradient, solve_by_segments, data))
    ]
    return Case(
        prepare_gradient(fit, data), peers + make_fit_and_write_peers(fit, data), list(data)
    )


def make_nonlinear_case(dtype, scale):
    jax.config.update("jax_enable_x64", dtype == "float64")  # optimistix needs one dtype
    x, y = jax.tree.map(
        partial(jnp.asarray, dtype=dtype), curves.make_firms(max(2, int(2048 * scale)), 200)
    )
    model = partial(curves.evaluate_decay, jnp)

    def fit(y):
        return arrays.nls(model, curves.START, x, y).params["lam"]

    def fit_with_optimistix(x, y):
        import optimistix

        tolerance = {"float64": 1e-8, "float32": 1e-4}[dtype]
        solver = optimistix.LevenbergMarquardt(rtol=tolerance, atol=tolerance)
        start = jax.tree.map(partial(jnp.asarray, dtype=dtype), curves.START)
        return optimistix.least_squares(
            lambda p, _: model(p, x) - y, solver, start, throw=False
        ).value["lam"]

    prepare = partial(prepare_gradient, partial(jax.vmap(fit_with_optimistix), x), (y,))
    peers = [
        Peer("optimistix", prepare, required_module="optimistix"),
        *make_fit_and_write_peers(fit, (y,)),
    ]
    # optimistix converges to about five digits only.
    return Case(
        prepare_gradient(fit, (y,)), peers, [*x.values(), y], 5, max(1e-2, TOLERANCES[dtype])
    )


WORKLOADS = {"gradient-ragged": make_ragged_case}
for dtype in TOLERANCES:
    WORKLOADS |= {
        f"gradient-dense-{dtype}": partial(make_dense_case, 10_000, 100, 5, dtype, 2),
        f"gradient-wide-{dtype}": partial(make_dense_case, 256, 64, 32, dtype, 1),
        f"gradient-nonlinear-{dtype}": partial(make_nonlinear_case, dtype),
    }
