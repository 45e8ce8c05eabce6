"""The jobs. Their data is drawn on the device, and their first problems also go to the CPU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

from benchmarks import curves
from benchmarks.gpu import peers
from jaxreg import arrays

CPU_CHECK_COUNT = 64  # problems that are also fitted on the CPU


class Job(NamedTuple):
    data: tuple
    run_jaxreg: Callable  # (*data) -> coefficients
    run_peer: Callable  # (library, *data) -> coefficients
    select_cpu_subset: Callable  # (*NumPy data) -> data of the first CPU_CHECK_COUNT problems
    run_optimistix: Callable | None = None  # (*data) -> coefficients
    needs_grad: bool = False  # the calls then return the gradients by y and by X


def _select_first_problems(*data):
    return [array[:CPU_CHECK_COUNT] if array.ndim > 1 else array for array in data]


@partial(jax.jit, static_argnums=(0, 1))
def _make_linear_data(shape, dtype):
    X = jr.normal(jr.key(0), (*shape, 5), dtype).at[..., 0].set(1)
    return X, X.sum(-1) + jr.normal(jr.key(1), shape, dtype)


def make_dense_job(problems, dtype):
    data = _make_linear_data((problems, 100), dtype)
    return Job(data, lambda X, y: arrays.ols(X, y).coef, peers.fit_dense, _select_first_problems)


def make_gradient_job(problems, dtype):
    gradient = jax.jit(jax.grad(lambda y, X: (arrays.ols(X, y).coef ** 2).sum(), (0, 1)))
    data = _make_linear_data((problems, 100), dtype)
    return Job(
        data,
        lambda X, y: gradient(y, X),
        peers.differentiate_dense,
        _select_first_problems,
        needs_grad=True,
    )


def make_ragged_job(groups, dtype, *, shuffled=False):
    rng = np.random.default_rng(0)
    shares = rng.lognormal(size=groups)
    sizes = 10 + rng.multinomial(90 * groups, shares / shares.sum())
    ids = np.arange(groups, dtype=np.int32).repeat(sizes)
    ids = rng.permutation(ids) if shuffled else ids

    def run_jaxreg(X, y, local_ids):
        count = groups if len(local_ids) == len(ids) else CPU_CHECK_COUNT
        return arrays.ols(X, y, groups=local_ids, num_groups=count).coef

    data = *_make_linear_data(ids.shape, dtype), jnp.asarray(ids)
    rows = ids < CPU_CHECK_COUNT
    return Job(
        data, run_jaxreg, partial(peers.fit_ragged, groups), lambda *data: [a[rows] for a in data]
    )


def make_nonlinear_job(linearize, start, y, x, dtype):
    def model(theta, x):
        return linearize(jnp, list(theta), *x)[0]

    def run_jaxreg(_, y, *x):
        return arrays.nls(model, np.array(start), x, y).params

    data = tuple(jnp.asarray(array, dtype) for array in (np.tile(start, (len(y), 1)), y, *x))
    tolerance = float(np.finfo(dtype).eps) ** 0.5
    return Job(
        data,
        run_jaxreg,
        partial(peers.fit_gauss_newton, linearize, tolerance),
        _select_first_problems,
        jax.jit(partial(peers.fit_with_optimistix, model, tolerance)),
    )


def make_decay_job(problems, dtype):
    x, y = curves.make_firms(problems, 200)
    return make_nonlinear_job(peers.linearize_decay, [1, 0.5, 0.5, 0.4, 0.04], y, x.values(), dtype)


def make_spot_job(problems, dtype):
    """Gaussian spots of 5 x 5 pixels."""
    rng, x, start = np.random.default_rng(0), np.divmod(np.arange(25.0), 5), [500, 2, 2, 1, 50.0]
    truth = np.reshape(start, (5, 1, 1)) * rng.uniform(0.9, 1.1, (5, problems, 1))
    y = peers.linearize_spot(np, truth, *x)[0] + rng.normal(0, 5, (problems, 25))
    return make_nonlinear_job(peers.linearize_spot, start, y, x, dtype)


# name -> (job factory, problem count)
JOBS = {
    "dense": (make_dense_job, 1_000_000),
    "sorted": (make_ragged_job, 200_000),
    "shuffled": (partial(make_ragged_job, shuffled=True), 200_000),
    "gradient": (make_gradient_job, 1_000_000),
    "decay": (make_decay_job, 32_768),
    "spots": (make_spot_job, 1_000_000),
}
