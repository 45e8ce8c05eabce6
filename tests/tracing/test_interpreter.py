"""The NumPy interpreter against JAX's own evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose
from jax import lax

from jaxreg.formula.expression import ARITY
from jaxreg.tracing.interpreter import interpret, interpret_or_compile
from jaxreg.tracing.scalarize import UnsupportedError

pytestmark = pytest.mark.usefixtures("x64")

FUNCTIONS = {
    "indexing": lambda a, b: a[1:, ::2].T.reshape(-1)[::3] * a[0, 0] + b[2],
    "lookup": lambda a, b: jnp.take(a, (3 * b).astype(int), axis=1, fill_value=7),
    "dynamic slice": lambda a, b: lax.dynamic_slice(a, tuple((3 * b[:2]).astype(int)), (2, 2)),
    "joining": lambda a, b: jnp.pad(jnp.vstack([a, jnp.stack([b, jnp.arange(4.0)])]), 1),
    "splitting": lambda a, b: [*jnp.split(a, [1], axis=1), *b],
    "products": lambda a, b: (a @ b, a.T @ a, jnp.einsum("ij,ij->j", a, a), jnp.outer(b, b)),
    "reductions": lambda a, b: (
        a.sum(0),
        a.max(1),
        a.min(),
        b.prod(),
        (a > 0).any(0),
        (a > 0).sum(),
    ),
    "variadic": lambda a, b: lax.reduce(
        (a, a * b[None]), (0.0, 0.5), lambda x, y: (x[0] + y[0], lax.max(x[1], y[1])), (1,)
    ),
    "saturation": lambda a, b: ((300 * a).astype(jnp.int8), (1e30 * jnp.log(a)).astype(int)),
    "division by zero": lambda a, b: [
        f((9 * a).astype(int), a.astype(int)) for f in (lax.div, lax.rem)
    ],
    "empty": lambda a, b: (jnp.max(b[4:], initial=0.0), b[4:].sum()),
    "integers": lambda a, b: lax.div((9 * a).astype(int), 4) + (9 * a).astype(int) % 4,
    "special": lambda a, b: (
        jax.nn.sigmoid(a),
        jax.nn.softplus(a),
        jax.scipy.special.erf(a),
        jax.nn.relu(b),
    ),
    "gradient": jax.grad(lambda a, b: jnp.log1p((a[1:] @ b) ** 2).sum()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shared_count", [1, 5])
def test_interpreter_equals_vmap(rng, name, shared_count):
    a, b = rng.normal(size=(5, 3, 4)), rng.normal(size=(shared_count, 4))
    expected = jax.jit(jax.vmap(FUNCTIONS[name]))(a, np.broadcast_to(b, (5, 4)))
    with np.errstate(all="ignore"):
        actual = interpret(FUNCTIONS[name], (), a, b)
    for values, expected_values in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (values.shape, values.dtype) == (expected_values.shape, expected_values.dtype)
        assert_allclose(1.0 * values, 1.0 * expected_values, 1e-12, 1e-15)


def evaluate_with_derivative(name, *args):
    def evaluate(*args):
        return getattr(jnp, name)(*args).astype(float)

    return jax.jvp(evaluate, args, tuple(map(jnp.ones_like, args)))


@pytest.mark.parametrize("name", sorted(ARITY.keys() - {"I"}))
def test_formula_functions_and_derivatives_equal_jax(rng, name):
    args = rng.permuted(np.tile([-2.5, -0.7, 0, 0.3, 0.5, 1.5, 4], (ARITY[name], 4)), axis=1)
    with np.errstate(all="ignore"):
        actual = interpret_or_compile(evaluate_with_derivative, (name,), *args)
    expected = jax.jit(evaluate_with_derivative, static_argnums=0)(name, *args)
    assert np.isfinite(actual).any(1).all()
    assert_allclose(actual, expected, 1e-12, 1e-15, equal_nan=True)


def test_unsupported_primitive_is_compiled(rng):
    x = rng.normal(size=(3, 5))
    with pytest.raises(UnsupportedError, match="sort"):
        interpret(jnp.sort, (), x)
    assert np.array_equal(interpret_or_compile(jnp.sort, (), x), np.sort(x))
