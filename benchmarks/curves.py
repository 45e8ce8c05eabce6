"""Nonlinear fits of the distance-decay production function."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxreg
from benchmarks.harness import Case, Peer

START = {"a": 0.0, "bK": 0.5, "bL": 0.5, "delta": 0.1, "lam": 0.1}
FORMULA = "log(Y) ~ a + bK*log(K) + bL*log(L) + delta*exp(-lam*D)*U"


def make_firms(regions, n):
    rng, shape = np.random.default_rng(0), (regions, n)
    x = {
        "logK": rng.normal(3, 1, shape),
        "logL": rng.normal(2, 1, shape),
        "D": rng.uniform(0, 100, shape),
        "U": rng.lognormal(0, 0.5, shape),
    }
    truth = {
        "a": 1,
        "bK": 0.3,
        "bL": 0.6,
        "delta": 0.5,
        "lam": rng.uniform(0.03, 0.08, (regions, 1)),
    }
    return x, evaluate_decay(np, truth, x) + rng.normal(0, 0.1, shape)


def evaluate_decay(xp, p, x):
    spillover = p["delta"] * xp.exp(-p["lam"] * x["D"]) * x["U"]
    return p["a"] + p["bK"] * x["logK"] + p["bL"] * x["logL"] + spillover


def prepare_leastsq_loop(x, y):
    """MINPACK with the Jacobian written by hand, which is SciPy at its fastest."""
    from scipy.optimize import leastsq

    def fit(x, y):
        def residuals(p):
            return evaluate_decay(np, dict(zip(START, p, strict=True)), x) - y

        def jacobian(p):
            exposure = np.exp(-p[4] * x["D"]) * x["U"]
            return np.array(
                [np.ones_like(y), x["logK"], x["logL"], exposure, -p[3] * x["D"] * exposure]
            )

        return leastsq(residuals, list(START.values()), Dfun=jacobian, col_deriv=True)[0]

    return lambda: {
        "coef": np.array([fit({k: v[i] for k, v in x.items()}, y[i]) for i in range(len(y))])
    }


def prepare_curve_fit_loop(x, y):
    from scipy.optimize import curve_fit

    def model(x, *p):
        return evaluate_decay(np, dict(zip(START, p, strict=True)), x)

    def run():
        start = list(START.values())
        fits = [
            curve_fit(model, {k: v[i] for k, v in x.items()}, y[i], start) for i in range(len(y))
        ]
        return {"coef": np.array([coef for coef, _ in fits])}

    return run


def prepare_optimistix_vmap(x, y):
    import optimistix

    def fit(x, y):
        solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
        start = jax.tree.map(jnp.asarray, START)
        result = optimistix.least_squares(
            lambda p, _: evaluate_decay(jnp, p, x) - y, solver, start, throw=False
        )
        return jnp.stack([result.value[name] for name in START])

    batched, data = jax.jit(jax.vmap(fit)), jax.device_put((x, y))
    return lambda: {"coef": batched(*data)}


def make_decay_case(regions, n, interface, scale):
    regions, n = (max(2, int(regions * scale)), n) if regions > 1 else (1, max(500, int(n * scale)))
    x, y = make_firms(regions, n)
    columns = {
        "Y": np.exp(y),
        "K": np.exp(x["logK"]),
        "L": np.exp(x["logL"]),
        "D": x["D"],
        "U": x["U"],
    }
    frame = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    frame["region"], by = np.arange(regions).repeat(n), "region" if regions > 1 else None

    def fit_arrays(x, y):
        fit = jaxreg.arrays.nls(partial(evaluate_decay, jnp), START, x, y, vcov="HC3")
        xp = fit.rss.__array_namespace__()
        return {"coef": xp.stack(list(fit.params.values()), axis=1), "se": fit.se}

    def fit_frame(estimator, *args, **options):
        fit = estimator(*args, frame, by=by, **options)
        return {"coef": np.atleast_2d(fit.coef), "se": fit.se}

    run = {
        "numpy": lambda: partial(fit_arrays, x, y),
        "jit": lambda: partial(jax.jit(fit_arrays), *jax.device_put((x, y))),
        "frame": lambda: partial(fit_frame, jaxreg.nls, FORMULA, start=START),
        "no-start": lambda: partial(
            fit_frame, jaxreg.distance_decay, "log(Y) ~ log(K) + log(L)", distance="D", size="U"
        ),
    }[interface]()
    peers = [
        Peer(
            "SciPy curve_fit",
            partial(prepare_curve_fit_loop, x, y),
            required_module="scipy.optimize",
        ),
        Peer(
            "SciPy leastsq, Jacobian by hand",
            partial(prepare_leastsq_loop, x, y),
            required_module="scipy.optimize",
        ),
        Peer(
            "optimistix under vmap",
            partial(prepare_optimistix_vmap, x, y),
            required_module="optimistix",
        ),
    ]
    target = {"numpy": 7, "frame": 5, "no-start": 2}.get(interface) if regions > 1 else None
    # The peers converge to about five digits only.
    return Case(run, peers, [*x.values(), y], target, tolerance=1e-3)


WORKLOADS = {
    f"decay-{size}-{interface}": partial(make_decay_case, *shape, interface)
    for size, shape, interfaces in (
        ("batch", (2048, 200), ("numpy", "jit", "frame", "no-start")),
        ("large", (1, 1_000_000), ("numpy", "frame", "no-start")),
    )
    for interface in interfaces
}
