"""Generalized linear models and instrumental variables."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxreg
from benchmarks.frames import Data, get_polars_ds_estimates
from benchmarks.harness import Case, Peer
from benchmarks.panels import prepare_fixest


def make_case(fit, peers, columns, target):
    def run():
        result = fit()
        return {"coef": result.coef, "se": result.se}

    return Case(run, peers, list(columns.values()), target, 1e-4)


def make_logit_data(sizes):
    data = Data(sizes, 4)
    probability = expit(sum(data.columns[name] for name in data.names) / 2)
    data.columns["y"] = 1.0 * (np.random.default_rng(1).random(len(probability)) < probability)
    return data


def prepare_polars_ds_logit(data):
    import polars_ds

    frame = data.to_frame("polars")
    fit = polars_ds.logistic_reg(*data.names, target="y", add_bias=True).alias("coef")
    return lambda: frame.group_by("g").agg(fit)


def make_logit_case(scale):
    data = make_logit_data(np.full(max(2, int(10_000 * scale)), 100))
    prepare = partial(prepare_polars_ds_logit, data)
    peers = [Peer("polars-ds, coefficients", prepare, get_polars_ds_estimates, "polars_ds")]
    fit = partial(jaxreg.glm, data.formula, data.to_frame("polars"), "logit", by="g")
    case = make_case(fit, peers, data.columns, 5)
    case.tolerance = 1e-2  # the peer stops early
    return case


def draw_panel(scale):
    """Return a generator, two sets of keys, their effects, and regressors that they shift."""
    rng, n = np.random.default_rng(0), int(1e6 * scale)
    keys = {"worker": rng.integers(n // 20, size=n), "firm": rng.integers(n // 1000 + 2, size=n)}
    effects = sum(rng.normal(0, 0.5, codes.max() + 1)[codes] for codes in keys.values())
    return rng, keys, effects, {name: rng.normal(size=n) + effects / 2 for name in ("x0", "x1")}


def make_poisson_case(scale):
    rng, keys, effects, columns = draw_panel(scale)
    columns |= {"y": rng.poisson(np.exp(effects + sum(columns.values()) / 4))} | keys
    frame, formula = pd.DataFrame(columns), "y ~ x0 + x1 | worker + firm"
    fixest = partial(prepare_fixest, frame, formula, "worker", "fepois")
    fit = partial(jaxreg.glm, formula, frame, cluster="worker")
    return make_case(fit, [Peer("fixest", fixest, required_program="Rscript")], columns, 2)


def make_instrumented_case(scale):
    rng, keys, effects, columns = draw_panel(scale)
    z, confounder, noise = rng.normal(size=(3, len(effects)))
    columns["e"] = z + confounder + effects
    columns |= {"y": sum(columns.values()) / 2 + effects + confounder + noise, "z": z} | keys
    frame, formula = pd.DataFrame(columns), "y ~ x0 + x1 | worker + firm | e ~ z"

    def move_endogenous_last(estimates):
        return {"coef": np.roll(estimates["coef"], -1)}

    fixest = partial(prepare_fixest, frame, formula, "worker")
    peers = [Peer("fixest", fixest, move_endogenous_last, required_program="Rscript")]
    return make_case(partial(jaxreg.iv, formula, frame, cluster="worker"), peers, columns, 2)


WORKLOADS = {
    "glm-logit": make_logit_case,
    "glm-poisson": make_poisson_case,
    "iv-panel": make_instrumented_case,
}
