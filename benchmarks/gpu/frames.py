"""Calls on frames, which are timed where jaxreg places them, and on the CPU."""

from functools import partial

import numpy as np

import jaxreg
from benchmarks import curves, frames, likelihoods, panels


def make_bootstrap_call(scale):
    data = frames.Data([max(500, int(100_000 * scale))], 4)
    bootstrap = partial(jaxreg.bootstrap, jaxreg.ols(data.formula, data.to_frame("pandas")))
    return lambda: {"coef": bootstrap().se}


def make_grouped_call(estimator, group_count, scale):
    data = frames.Data(np.full(max(2, int(group_count * scale)), 200), 4)
    fit = partial(estimator, data.formula, data.to_frame("pandas"), by="g")
    return lambda: {"coef": fit().coef}


def make_logit_call(scale):
    data = likelihoods.make_logit_data(np.full(max(2, int(50_000 * scale)), 100))
    fit = partial(jaxreg.glm, data.formula, data.to_frame("pandas"), "logit", by="g")
    return lambda: {"coef": fit().coef}


# name -> function from a scale to the call
FRAME_JOBS = {
    "frame-ols": partial(make_grouped_call, jaxreg.ols, 50_000),
    "frame-quantreg": partial(make_grouped_call, jaxreg.quantreg, 10_000),
    "frame-logit": make_logit_call,
    "frame-decay": lambda scale: curves.make_decay_case(10_000, 200, "no-start", scale).run,
    "frame-bootstrap": make_bootstrap_call,
    "frame-effects": lambda scale: panels.make_two_way_case(5 * scale).run,
    "frame-iv": lambda scale: likelihoods.make_instrumented_case(2 * scale).run,
}
