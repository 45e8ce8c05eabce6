"""Minimal reference implementations of each job, shared by JAX, PyTorch and CuPy.

These give coefficients alone, with no check of rank, conditioning or optimality.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_MAX_STEPS = 50


class Library(NamedTuple):
    xp: Any
    from_jax: Callable  # zero-copy conversion of a JAX array
    compile: Callable
    segment_sum: Callable
    while_loop: Callable
    to_numpy: Callable
    synchronize: Callable  # waits for a result
    release_memory: Callable  # frees cached device memory
    grad: Callable | None = None  # of a function of X and y, by both


def _run_python_loop(condition, step, state):
    while condition(state):
        state = step(state)
    return state


def _load_jax(gpu):
    return Library(
        jnp,
        lambda array: array,
        jax.jit,
        jax.ops.segment_sum,
        jax.lax.while_loop,
        jax.device_get,
        jax.block_until_ready,
        lambda: None,
        partial(jax.grad, argnums=(0, 1)),
    )


def _load_torch(gpu):
    import torch

    return Library(
        torch,
        torch.from_dlpack,
        lambda function: function,
        lambda values, ids, count: values.new_zeros(count, *values.shape[1:]).index_add_(
            0, ids, values
        ),
        _run_python_loop,
        lambda array: array.cpu().numpy(),
        lambda _: gpu and torch.cuda.synchronize(),
        torch.cuda.empty_cache,
        partial(torch.func.grad, argnums=(0, 1)),
    )


def _load_cupy(gpu):
    import cupy

    def segment_sum(values, ids, count):
        sums = cupy.zeros((count, *values.shape[1:]), values.dtype)
        cupy.add.at(sums, ids, values)
        return sums

    return Library(
        cupy,
        cupy.from_dlpack,
        lambda function: function,
        segment_sum,
        _run_python_loop,
        cupy.asnumpy,
        lambda _: cupy.cuda.runtime.deviceSynchronize(),
        cupy.get_default_memory_pool().free_all_blocks,
    )


def load_libraries(gpu):
    """Return the installed peer libraries that support this device."""
    loaders = {"plain JAX": ("jax", _load_jax), "PyTorch": ("torch", _load_torch)}
    loaders |= {"CuPy": ("cupy", _load_cupy)} if gpu else {}
    return {
        name: load(gpu)
        for name, (module, load) in loaders.items()
        if importlib.util.find_spec(module)
    }


def _solve(xp, X, y):
    transposed = xp.swapaxes(X, -1, -2)
    return xp.linalg.solve(transposed @ X, transposed @ y[..., None])[..., 0]


def fit_dense(library, X, y):
    return _solve(library.xp, X, y)


def fit_ragged(groups, library, X, y, ids):
    gram = library.segment_sum(X[:, :, None] * X[:, None, :], ids, groups)
    cross_products = library.segment_sum(X * y[:, None], ids, groups)
    return library.xp.linalg.solve(gram, cross_products[..., None])[..., 0]


def differentiate_dense(library, X, y):
    return library.grad(lambda X, y: (_solve(library.xp, X, y) ** 2).sum())(X, y)[::-1]


def linearize_decay(xp, theta, logK, logL, D, U):
    a, bK, bL, delta, lam = theta
    exposure = xp.exp(-lam * D) * U
    return a + bK * logK + bL * logL + delta * exposure, [
        xp.ones_like(D),
        logK,
        logL,
        exposure,
        -delta * D * exposure,
    ]


def linearize_spot(xp, theta, row, column):
    height, row_center, column_center, width, background = theta
    u, v = (row - row_center) / width, (column - column_center) / width
    shape = xp.exp(-(u * u + v * v) / 2)
    slope = height * shape / width
    return background + height * shape, [
        shape,
        slope * u,
        slope * v,
        slope * (u * u + v * v),
        xp.ones_like(shape),
    ]


def fit_gauss_newton(linearize, tolerance, library, start, y, *x):
    """Gauss-Newton with a hand-written Jacobian, from a start that needs no damping."""
    xp = library.xp

    def step(state):
        count, theta, _ = state
        fitted, columns = linearize(xp, [theta[:, j, None] for j in range(theta.shape[1])], *x)
        change = _solve(xp, xp.stack(columns, -1), y - fitted)
        return count + 1, theta + change, abs(change).max()

    def should_continue(state):
        return (state[2] > tolerance) & (state[0] < _MAX_STEPS)

    return library.while_loop(should_continue, step, (0, start, start.max()))[1]


def fit_with_optimistix(model, tolerance, start, y, *x):
    import optimistix

    def fit(start, y, *x):
        solver = optimistix.LevenbergMarquardt(tolerance, tolerance)
        return optimistix.least_squares(
            lambda p, _: model(p, x) - y, solver, start, throw=False
        ).value

    return jax.vmap(fit, (0, 0, *(0 if a.ndim == 2 else None for a in x)))(start, y, *x)
