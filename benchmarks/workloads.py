"""All workloads by name. Each is a function from a scale to a `Case`."""

import warnings

import jax

from benchmarks import (
    curves,
    dense,
    derivatives,
    frames,
    gradients,
    laboratory,
    likelihoods,
    panels,
    repeated,
)
from benchmarks.harness import measure_case

MODULES = dense, frames, panels, likelihoods, curves, laboratory, derivatives, gradients, repeated
WORKLOADS = {name: make_case for module in MODULES for name, make_case in module.WORKLOADS.items()}


def run_workload(name, device, scale):
    if device:
        jax.config.update("jax_platforms", {"gpu": "cuda"}.get(device, device))
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    return {"device": jax.devices()[0].device_kind, **measure_case(WORKLOADS[name](scale))}
