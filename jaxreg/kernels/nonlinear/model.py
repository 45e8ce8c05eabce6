"""A traced model, its structure (linearity, units), and its parameter derivatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.runtime.tuning import FUSED_COLUMNS
from jaxreg.tracing.cancellation import bound_magnitude, find_arithmetic_steps
from jaxreg.tracing.dimensional_analysis import DimensionalAnalysis, analyze_dimensions
from jaxreg.tracing.linearity import find_interactions, find_linear_parameters
from jaxreg.tracing.program import Operand, Program

# Random multi-start is ineffective with more nonlinear parameters than this.
_MAX_SEARCH_DIMENSIONS = 12


class Inputs(NamedTuple):
    """The program's inputs for one tile of rows."""

    per_tile: tuple[Any, ...]
    shared: tuple[Any, ...]  # common to all problems
    demeaned: Any = None  # the Jacobian and residuals with fixed effects projected out


@dataclass(frozen=True)
class Model:
    """A program with its parameters in solver order: the linear parameters come first."""

    program: Program
    order: tuple[int, ...]  # each parameter's index in the caller's order
    linear_count: int
    is_rowwise: bool  # whether the program computes one row or a whole problem
    shard_count: int = 1  # how many devices share a problem's rows
    loss: str = "squared"  # one of `loss.LOSSES`

    @staticmethod
    @lru_cache(maxsize=64)
    def from_program(program: Program, *, rowwise: bool, loss: str = "squared") -> "Model":
        linear = find_linear_parameters(find_interactions(program))
        order = tuple(np.argsort(~linear, kind="stable").tolist())
        return Model(
            program.permute_parameters(order), order, int(linear.sum()), rowwise, loss=loss
        )

    def to_solver_order(self, array: Any, axis: int = -1) -> Any:
        return array.take(np.array(self.order), axis)

    def to_caller_order(self, array: Any, axis: int = -1) -> Any:
        return array.take(np.argsort(self.order), axis)

    @property
    def k(self) -> int:
        return self.program.parameter_count

    @property
    def uses_fused_loop(self) -> bool:
        """Whether derivatives are taken per parameter in a fused loop, not by `jacfwd`."""
        return self.k < FUSED_COLUMNS

    @property
    def linear(self) -> Bool[np.ndarray, " k"]:
        return np.arange(self.k) < self.linear_count

    @cached_property
    def hessian_pairs(self) -> list[tuple[int, int]]:
        """The structurally nonzero second derivatives, as lower-triangle indices."""
        return [(i, j) for i, j in np.argwhere(np.tril(find_interactions(self.program))).tolist()]

    @cached_property
    def units(self) -> DimensionalAnalysis | None:
        """The dimensional analysis, or None if multi-start does not apply to this model."""
        return (
            analyze_dimensions(self.program)
            if 0 < (~self.linear).sum() <= _MAX_SEARCH_DIMENSIONS
            else None
        )

    def run(
        self,
        theta: Any,
        x: Inputs,
        outputs: Sequence[Operand],
        *,
        differentiated: Sequence[int] = (),
    ) -> Any:
        def run_program(per_tile: tuple[Array, ...]) -> list[Array]:
            return self.program.run(
                theta, (*per_tile, *x.shared), outputs, differentiated=differentiated
            )

        return (jax.vmap(run_program) if self.is_rowwise else run_program)(x.per_tile)

    def evaluate(
        self, theta: Any, x: Inputs, *, differentiated: Sequence[int] = ()
    ) -> Float[Array, " r"]:
        return self.run(theta, x, [self.program.output], differentiated=differentiated)[0].astype(
            theta[0].dtype
        )

    def evaluate_with_magnitude(self, theta: Any, x: Inputs) -> tuple[Array, Array]:
        """Return the values, and the magnitude of the terms that cancel in each."""
        steps = find_arithmetic_steps(self.program)
        operands = list(dict.fromkeys(operand for step in steps for operand in step.operands))
        values, *operand_values = self.run(theta, x, [self.program.output, *operands])
        magnitude = bound_magnitude(steps, dict(zip(operands, operand_values, strict=True)))
        dtype = theta[0].dtype
        return values.astype(dtype), jnp.broadcast_to(magnitude, values.shape).astype(dtype)

    def compute_rates(self, x: Inputs, like: Array) -> list[Array]:
        """Return the factor of each frequency, then of each phase, in its periodic argument.

        The factor is zero unless it has one value per row, as `like` does.
        """
        assert self.units is not None

        def compute_rate(j: int, argument: Operand) -> Array:
            differentiate = _differentiate(lambda theta: self.run(theta, x, [argument])[0], j)
            rate = differentiate([jnp.ones((), like.dtype)] * self.k)
            return rate.astype(like.dtype) if rate.shape == like.shape else jnp.zeros_like(like)

        return [compute_rate(*item[:2]) for item in (*self.units.frequencies, *self.units.phases)]

    def compute_jacobian(self, theta: Float[Array, " k"], x: Inputs) -> Any:
        """Return the Jacobian's columns: a list for a fused loop, otherwise a `(k, rows)` array."""
        if self.uses_fused_loop:
            return [self._make_derivative(x, j)(list(theta)) for j in range(self.k)]
        return jax.jacfwd(partial(self.evaluate, x=x, differentiated=range(self.k)))(theta).T

    def _make_derivative(self, x: Inputs, j: int) -> Callable[[list[Array]], Array]:
        return _differentiate(partial(self.evaluate, x=x, differentiated=[j]), j)

    def compute_second_derivatives(
        self, theta: Float[Array, " k"], x: Inputs
    ) -> list[Float[Array, " r"]]:
        """Return the second derivatives in `hessian_pairs`, with non-finite values set to zero."""
        columns = [
            _differentiate(self._make_derivative(x, j), i)(list(theta))
            for i, j in self.hessian_pairs
        ]
        return [jnp.where(jnp.isfinite(column), column, 0) for column in columns]


def _differentiate(
    function: Callable[[list[Array]], Array], j: int
) -> Callable[[list[Array]], Array]:
    """Return the forward-mode partial derivative of `function` with respect to `theta[j]`."""

    def derivative(theta: list[Array]) -> Array:
        def evaluate_at(value: Array) -> Array:
            return function([*theta[:j], value, *theta[j + 1 :]])

        return jax.jvp(evaluate_at, (theta[j],), (jnp.ones_like(theta[j]),))[1]

    return derivative
