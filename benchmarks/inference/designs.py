"""Simulated data. Each of `reps` replications is a group `g`, and `x` has no effect on `y`."""

import numpy as np
from scipy import signal

# The scales of a regressor's components by row, by unit and by period.
SCALES = {"row": (1, 0, 0), "unit": (0, 1, 0), "mixed": (1, 1, 0), "both": (1, 1, 1)}


def flatten(shape, **columns):
    """Broadcast the columns to `(reps, ...)`, and add the replication as column `g`."""
    columns["g"] = np.indices(shape, sparse=True)[0]
    return {name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()}


def make_rows(rng, reps, n, regressor="normal", extra_count=0):
    """`regressor` is "normal", "lognormal" (also the errors' scale), or a number of cases."""
    x, y = rng.normal(size=(2, reps, n))
    if regressor == "lognormal":
        x = np.exp(x)
        y *= x
    elif regressor != "normal":
        x = 1.0 * (np.arange(n) < regressor)
    extras = {f"x{i}": rng.normal(size=(reps, n)) for i in range(extra_count)}
    return flatten((reps, n), x=x, y=y, **extras)


def make_panel(rng, reps, unit_count, period_count=10, regressor="unit", extra_count=0):
    """Errors have a unit effect. `regressor` says what `x` varies by, or is a number of units.

    A number treats those units in the later half of the periods, and makes the errors AR(0.5).
    With "both", `x` and the errors have a unit and a period effect.
    """
    shape = reps, unit_count, period_count
    _, unit, period = np.indices(shape, sparse=True)

    def draw(by_row, by_unit, by_period):
        shapes = shape, (reps, unit_count, 1), (reps, 1, period_count)
        scales = by_row, by_unit, by_period
        return sum(a * rng.normal(size=size) for a, size in zip(scales, shapes, strict=True))

    y = draw(1, 1, regressor == "both")
    if isinstance(regressor, int):
        x, y = 1.0 * (unit < regressor) * (2 * period >= period_count), draw_ar1(rng, shape, 0.5)
    else:
        x = draw(*SCALES[regressor])
    extras = {f"x{i}": draw(*SCALES[regressor]) for i in range(extra_count)}
    return flatten(shape, x=x, y=y, unit=unit, period=period, treated=1.0 * (unit < 3), **extras)


def draw_ar1(rng, shape, rho):
    """Stationary AR(1) series along the last axis."""
    shocks = rng.normal(size=shape)
    shocks[..., 0] /= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], shocks)


def make_series(rng, reps, n, rho, extra_count=0):
    names = ["x", "y", *(f"x{i}" for i in range(extra_count))]
    return flatten((reps, n), t=np.arange(n), **{a: draw_ar1(rng, (reps, n), rho) for a in names})


def make_decay(rng, reps, n, delta):
    """The decay rate is 0.1."""
    distance, size = rng.uniform(0, 60, (reps, n)), rng.lognormal(0, 0.5, (reps, n))
    x, noise = rng.normal(size=(2, reps, n))
    y = x + delta * np.exp(-0.1 * distance) * size + noise
    return flatten((reps, n), x=x, D=distance, U=size, y=y)


def make_instrumented(rng, reps, n, f_statistic, count=1, cluster_size=1):
    """The errors' correlation is 0.9. `f_statistic` is the first stage's, in expectation."""

    def draw():
        shared = rng.normal(size=(reps, n // cluster_size)).repeat(cluster_size, 1)
        return shared if cluster_size == 1 else (shared + rng.normal(size=(reps, n))) / 2**0.5

    instruments, (noise, other) = {f"z{i}": draw() for i in range(count)}, (draw(), draw())
    design_effect = 1 + (cluster_size - 1) / 4
    x = noise + sum(instruments.values()) * np.sqrt((f_statistic - 1) * design_effect / n)
    y = 0.9 * noise + 0.19**0.5 * other
    return flatten((reps, n), x=x, y=y, unit=np.arange(n) // cluster_size, **instruments)


def draw_outcomes(rng, reps, make_data, family, intercept=0):
    """Turn `y` into an outcome of `family`. Counts are overdispersed."""
    data = make_data(rng, reps)
    latent = data["y"] / data["y"].std()
    if family in ("logit", "probit"):
        return data | {"y": 1.0 * (latent + intercept > 0)}
    mean = np.exp(intercept + 0.7 * latent)
    return data | {"y": mean if family == "gamma" else rng.poisson(mean)}
