import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose, assert_array_equal

from jaxreg.tracing import linearity
from jaxreg.tracing.program import trace_program

X = jnp.linspace(0.0, 2.0, 5)


def trace_model(model):
    """A model of three scalar parameters and one input."""
    parameters = [jnp.zeros(()) for _ in range(3)]
    return trace_program(lambda theta, arrays: model(*theta, *arrays), parameters, [X], X.shape)


def test_program_evaluates_the_model():
    program, constants = trace_model(lambda a, b, c, x: a + b * jnp.exp(-c * x))
    (actual,) = program.run(jnp.array([1.0, 2.0, 3.0]), [X, *constants], [program.output])
    assert_allclose(actual, 1 + 2 * np.exp(-3 * np.asarray(X)), 1e-6)


def test_closures_over_different_arrays_give_equal_programs():
    def make_model(offset):
        return lambda a, b, c, x: a + b * x + c * offset

    first, first_constants = trace_model(make_model(X + 1))
    second, second_constants = trace_model(make_model(X + 2))
    assert first == second
    assert_allclose(second_constants[0] - first_constants[0], np.ones(5))


def test_different_models_give_different_programs():
    sine, _ = trace_model(lambda a, b, c, x: a + b * jnp.sin(c * x))
    cosine, _ = trace_model(lambda a, b, c, x: a + b * jnp.cos(c * x))
    assert sine != cosine


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda a, b, c, x: a + b * jnp.exp(-c * x), [True, True, False]),
        (lambda a, b, c, x: a * (b + c * x), [False, True, True]),
    ],
)
def test_linear_parameters_are_found(model, expected):
    interactions = linearity.find_interactions(trace_model(model)[0])
    assert_array_equal(linearity.find_linear_parameters(interactions), expected)


def test_threshold_parameter_is_not_differentiable():
    program, _ = trace_model(lambda a, b, c, x: jnp.where(x > c, a, b))
    assert_array_equal(linearity.find_nondifferentiable_parameters(program), [False, False, True])
