"""Batches of equally sized problems, through `jaxreg.arrays`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Case, Peer
from jaxreg import arrays


def solve_normal_equations(xp, X, y, errors):
    if not errors:
        return {"coef": xp.linalg.solve(X.mT @ X, X.mT @ y[..., None])[..., 0]}
    solver = X @ xp.linalg.inv(X.mT @ X)
    coef = (y[:, None] @ solver)[:, 0]
    leverage = xp.einsum("bnk,bnk->bn", solver, X)
    adjusted = (y - (X @ coef[..., None])[..., 0]) / (1 - leverage)
    return {"coef": coef, "se": xp.sqrt(((adjusted**2)[:, None] @ solver**2)[:, 0])}


def make_batch_case(problems, n, k, vcov, inputs, target, scale):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(max(2, int(problems * scale)), n, k))
    X[..., 0] = 1
    y = X @ rng.normal(size=k) + rng.normal(size=X.shape[:2])
    device_arrays = jnp.asarray(X), jnp.asarray(y)

    def run_jaxreg(X, y):
        fit = arrays.ols(X, y, vcov=vcov)
        return {"coef": fit.coef, "se": fit.se, "status": fit.status}

    run = {
        "numpy": partial(run_jaxreg, X, y),
        "jax": partial(run_jaxreg, *device_arrays),
        "jit": partial(jax.jit(run_jaxreg), *device_arrays),
    }[inputs]
    run_jax = jax.jit(partial(solve_normal_equations, jnp, errors=vcov))
    peers = [
        Peer("NumPy normal equations", lambda: partial(solve_normal_equations, np, X, y, vcov)),
        Peer(
            "JAX normal equations",
            lambda: partial(run_jax, *device_arrays),
            required_module="jax",
            is_baseline=inputs != "numpy" and jax.default_backend() != "cpu",
        ),
    ]
    return Case(run, peers, [X, y], target)


def make_residualize_case(inputs, target, scale):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(max(2, int(10_000 * scale)), 100, 5))
    X[..., 0] = 1
    v = rng.normal(size=X.shape[:2])
    args = (X, v) if inputs == "numpy" else (jnp.asarray(X), jnp.asarray(v))

    def run_numpy():
        coef = solve_normal_equations(np, X, v, errors=False)["coef"]
        return {"residuals": v - (X @ coef[..., None])[..., 0]}

    peers = [Peer("NumPy normal equations", lambda: run_numpy)]
    return Case(lambda: {"residuals": arrays.residualize(*args)}, peers, [X, v], target)


def make_shared_design_case(vcov, target, scale):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(500, 6)), rng.normal(size=(int(20_000 * scale), 500))

    def run_numpy():
        solver = np.linalg.pinv(X)
        coef = Y @ solver.T
        residuals = Y - coef @ X.T
        if not vcov:
            return {"coef": coef, "rss": np.einsum("mn,mn->m", residuals, residuals)}
        factors = solver / (1 - np.einsum("nk,kn->n", X, solver))
        return {"coef": coef, "se": np.sqrt(np.square(residuals, out=residuals) @ factors.T**2)}

    peers = [Peer("NumPy pseudo-inverse", lambda: run_numpy)]
    return Case(lambda: vars(arrays.ols(X, Y, vcov=vcov)), peers, [X, Y], target)


WORKLOADS = {
    "dense-jax": partial(make_batch_case, 10_000, 100, 5, None, "jax", 4),
    "dense-jit": partial(make_batch_case, 10_000, 100, 5, None, "jit", 4),
    "dense-numpy": partial(make_batch_case, 10_000, 100, 5, None, "numpy", 2),
    "dense-hc3-jax": partial(make_batch_case, 10_000, 100, 5, "HC3", "jax", 6),
    "dense-hc3-numpy": partial(make_batch_case, 10_000, 100, 5, "HC3", "numpy", 2.5),
    "dense-short-jax": partial(make_batch_case, 100_000, 20, 3, None, "jax", 5),
    "dense-wide-jax": partial(make_batch_case, 2_000, 500, 20, None, "jax", 1.5),
    "dense-shared-numpy": partial(make_shared_design_case, None, None),
    "dense-shared-hc3-numpy": partial(make_shared_design_case, "HC3", 2),
    "residualize-jax": partial(make_residualize_case, "jax", 3),
    "residualize-numpy": partial(make_residualize_case, "numpy", 3),
}
