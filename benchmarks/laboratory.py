"""Many small curves: a dose-response screen, and the spots of localization microscopy."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxreg
from benchmarks.harness import Case, Peer

LOGISTIC = "y ~ bottom + (top - bottom) / (1 + 10**(hill * (log_dose - middle)))"
LOGISTIC_START = {"bottom": 0.0, "top": 100.0, "middle": -7.0, "hill": 1.0}
LOG_DOSE = np.repeat(np.log10(1e-5 / 3.0 ** np.arange(10)), 2)
SPOT_START = {"amplitude": 400.0, "background": 20.0, "column": 2.0, "row": 2.0, "width": 1.0}
PIXELS = np.indices((5, 5), float).reshape(2, 25)


def evaluate_logistic(log_dose, bottom, top, middle, hill):
    return bottom + (top - bottom) / (1 + 10 ** (hill * (log_dose - middle)))


def evaluate_spot(xp, pixels, amplitude, background, column, row, width):
    squared_distance = (pixels[0] - row) ** 2 + (pixels[1] - column) ** 2
    return background + amplitude * xp.exp(-squared_distance / (2 * width**2))


def make_curve_fit_peer(model, x, y, start, **options):
    def prepare():
        from scipy.optimize import curve_fit

        initial = list(start.values())
        return lambda: {"coef": np.array([curve_fit(model, x, row, initial)[0] for row in y])}

    return Peer("SciPy curve_fit", prepare, required_module="scipy.optimize", **options)


def make_screen_case(shared, scale):
    rng, count = np.random.default_rng(0), max(4, int(10_000 * scale))
    truth = rng.normal([0, 100, -7, 1], [4, 4, 0.4, 0 if shared else 0.12], (count, 4))
    y = evaluate_logistic(LOG_DOSE, *truth.T[..., None]) + rng.normal(0, 3, (count, 20))
    columns = {"log_dose": np.tile(LOG_DOSE, count), "y": y.ravel()}
    frame = pd.DataFrame(columns | {"curve": np.arange(count).repeat(20)})

    def run():
        fit = jaxreg.nls(LOGISTIC, frame, list(LOGISTIC_START), by="curve", shared=shared)
        return {"coef": fit.coef, "se": fit.se}

    # SciPy has no joint fit of this size, so a shared fit is timed beside the separate ones.
    options = {"extract_estimates": lambda _: {}} if shared else {}
    peer = make_curve_fit_peer(evaluate_logistic, LOG_DOSE, y, LOGISTIC_START, **options)
    return Case(run, [peer], [y], None if shared else 20, tolerance=1e-2)


def make_spot_case(loss, scale):
    rng, count = np.random.default_rng(0), max(4, int(20_000 * scale))
    truth = rng.normal(list(SPOT_START.values()), [50, 2, 0.3, 0.3, 0.08], (count, 5))
    y = 1.0 * rng.poisson(evaluate_spot(np, PIXELS, *truth.T[..., None]))

    def run():
        fit = jaxreg.arrays.nls(
            lambda p, pixels: evaluate_spot(jnp, pixels, **p), SPOT_START, PIXELS, y, loss=loss
        )
        return {"coef": np.stack(list(fit.params.values()), axis=1)}

    options = {} if loss == "squared" else {"extract_estimates": lambda _: {}}
    peer = make_curve_fit_peer(partial(evaluate_spot, np), PIXELS, y, SPOT_START, **options)
    return Case(run, [peer], [y], tolerance=1e-2)


WORKLOADS = {
    "logistic-no-start": partial(make_screen_case, []),
    "logistic-shared": partial(make_screen_case, ["hill"]),
    "spots": partial(make_spot_case, "squared"),
    "spots-poisson": partial(make_spot_case, "poisson"),
}
