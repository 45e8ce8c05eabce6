"""Models and oracles that the nonlinear tests share, so that few models are compiled."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import optimize

DECAY = "y ~ a + b*exp(-c*x)"
LOGISTIC = "y ~ bottom + (top - bottom)/(1 + 10**(hill*(log_dose - middle)))"
LOG_DOSE = np.repeat(np.log10(1e-5 / 3.0 ** np.arange(10)), 2)


def decay(p, x):
    return p["a"] + p["b"] * jnp.exp(-p["c"] * x)


def compute_decay_jacobian(p, x):
    return np.column_stack([np.ones_like(x), np.exp(-p[2] * x), -p[1] * x * np.exp(-p[2] * x)])


def minimize_residuals(residuals, start, **options):
    """SciPy's optimum near `start`, to about eight digits."""
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "jac": "cs", "x_scale": "jac"}
    return optimize.least_squares(residuals, start, **(tight | options))


def fit_scipy_decay(x, y, weights=1, **options):
    def residuals(p):
        return np.sqrt(weights) * (p[0] + p[1] * np.exp(-p[2] * x) - y)

    return minimize_residuals(residuals, [1, 3, 0.7], **options)


def make_decay_data(rng, sizes=(60,)):
    g = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x, w = rng.uniform(0, 6, len(g)), rng.uniform(0.3, 3, len(g))
    y = 1 + 3 * np.exp(-0.7 * x) + rng.normal(0, 0.05, len(g)) * (1 + x / 3)
    firm, year = rng.integers(8, size=len(g)), rng.integers(5, size=len(g))
    return pd.DataFrame({"x": x, "y": y, "w": w, "g": g, "firm": firm, "year": year})
