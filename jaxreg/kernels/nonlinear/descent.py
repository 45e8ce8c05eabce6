"""The descent loop: alternates passes over the rows with steps of any optax optimizer."""

__lazy_modules__ = ["optax"]

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxreg.kernels.linalg import get_diagonal, map_over_groups, select_groups
from jaxreg.kernels.nonlinear import damping, normal_equations
from jaxreg.kernels.nonlinear.convergence import (
    DescentJob,
    OptimizeResult,
    OptimizerSchedule,
    QuadraticModel,
    SolverState,
    check_convergence,
    is_bounded,
)
from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.nonlinear.normal_equations import NormalEquations
from jaxreg.kernels.nonlinear.parameters import ParameterLayout
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import tuning
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.namespace import clip, get_namespace, jit_portable
from jaxreg.runtime.pytrees import select_items
from jaxreg.tracing.linearity import find_nondifferentiable_parameters


@dataclass(frozen=True)
class SolverConfig:
    """The static (compile-time) arguments of the solver."""

    model: Model
    layout: ParameterLayout
    optimizer: Any  # None is Levenberg-Marquardt without optax, which is portable

    @staticmethod
    def from_model(model: Model, layout: ParameterLayout, optimizer: Any) -> "SolverConfig":
        nondifferentiable = layout.unravel(
            model.to_caller_order(find_nondifferentiable_parameters(model.program))
        )
        for path, leaf in jax.tree.leaves_with_path(nondifferentiable):
            if leaf.any():
                raise ValueError(
                    f"The parameter{jax.tree_util.keystr(path)} enters only through a comparison "
                    "or rounding, so it has no derivative. Smooth the step, as in "
                    "1 / (1 + exp((b - x) / width)), or call ols for each fixed value of it."
                )
        if optimizer is not None and not all(hasattr(optimizer, m) for m in ("init", "update")):
            raise TypeError(
                "optimizer must be an optax optimizer, such as optax.lbfgs() or "
                f"optax.adam(0.01), not {optimizer!r}."
            )
        return _intern_config(SolverConfig(model, layout, optimizer))

    def check_optimizer(self) -> None:
        """Raise, naming the optimizer, if it cannot take a step with what the solver passes."""

        def take_step(flat: Array) -> Any:
            is_flat = self.schedule.uses_variable_projection
            tree = flat if is_flat else self.layout.unravel(flat)
            optimizer = optax.with_extra_args_support(self.optimizer)
            state = optimizer.init(tree)
            nodes = jax.tree.flatten(state, lambda node: hasattr(node, "_fields"))[0]
            names.extend(type(node).__name__.removesuffix("State") for node in nodes)
            options = {"value": flat[0], "grad": tree, "value_fn": lambda t: ravel_pytree(t)[0][0]}
            options |= {"curvature": jnp.diag(flat)} if is_flat else {}
            return optax.apply_updates(tree, optimizer.update(tree, state, tree, **options)[0])

        names: list[str] = []
        try:
            if self.optimizer is not None:
                jax.eval_shape(take_step, jax.ShapeDtypeStruct((self.model.k,), jnp.float32))
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise TypeError(
                f"optimizer= cannot run the optax chain of {', '.join(names) or 'this optimizer'}: "
                f"{str(error).splitlines()[0]} An optimizer gets plain parameters and the keywords "
                "value, grad and value_fn, which excludes lookahead and sophia. Use fixed= instead "
                "of freeze."
            ) from error

    @cached_property
    def schedule(self) -> OptimizerSchedule:
        def is_marquardt(optimizer_state: Any) -> bool:
            return isinstance(optimizer_state, damping.MarquardtState)

        flat = jax.ShapeDtypeStruct((self.model.k,), jnp.float32)
        optimizer_state = self.optimizer and jax.eval_shape(
            lambda flat: self.optimizer.init(self.layout.unravel(flat)), flat
        )
        if self.optimizer is None or any(
            map(is_marquardt, jax.tree.leaves(optimizer_state, is_marquardt))
        ):
            return OptimizerSchedule(
                uses_variable_projection=True, steps_per_check=1, max_stalled_checks=16
            )
        # A convergence check costs about as much as one gradient per parameter.
        return OptimizerSchedule(
            uses_variable_projection=False,
            steps_per_check=max(10, min(self.model.k, 100)),
            max_stalled_checks=100,
        )

    def get_max_steps(self, max_steps: object) -> int:
        if max_steps is None:
            return 1000 if self.schedule.uses_variable_projection else 20_000
        if not isinstance(max_steps, int | np.integer) or not 0 <= max_steps < 2**30:
            raise ValueError(f"max_steps must be an integer in [0, 2**30); got {max_steps!r}.")
        return int(max_steps)


# Equal configs map to one object, and so share its cached properties.
@lru_cache(maxsize=64)
def _intern_config(config: SolverConfig) -> SolverConfig:
    config.check_optimizer()
    return config


class _ScaledState(NamedTuple):
    """The state of an optimizer that is not scale invariant, and the scaling of its problem."""

    optimizer_state: Any
    scale: Float[Array, " k"]  # a unit step changes the fit by the initial residual norm
    initial_rss: Float[Array, ""]  # normalizes the loss; zero until the first step


def _initialize_optimizer(config: SolverConfig, u: Float[Array, " k"]) -> Any:
    if config.optimizer is None:
        return damping.initialize_state(u)
    if config.schedule.uses_variable_projection:
        return config.optimizer.init(u)
    return _ScaledState(
        config.optimizer.init(_unravel_parameters(config, u)), u, jnp.zeros_like(u[0])
    )


def _unravel_parameters(config: SolverConfig, flat: Array) -> Any:
    return config.layout.unravel(config.model.to_caller_order(flat))


def _ravel_parameters(config: SolverConfig, tree: Any) -> Array:
    return config.model.to_solver_order(ravel_pytree(tree)[0])


def _take_marquardt_step(
    config: SolverConfig,
    state: SolverState,
    job: DescentJob,
    quadratic: QuadraticModel,
    optimizer_state: Any,
) -> Any:
    # In `b * exp(c * year)`, b spans many orders of magnitude along a valley that is linear in
    # log(b), so such parameters take relative steps.
    xp, units, theta = get_namespace(state.u), config.model.units, state.best.theta
    relative: Any = units is not None and units.get_offset_mask("gain") & ~config.model.linear
    if np.any(relative):
        relative = relative & (
            (abs(xp.log(abs(theta) / job.typical_size)) > 3)
            & (theta != 0)
            & (state.rebase_count[..., None] == 0)
        )
    should_step, should_reset, value, gradient, curvature = quadratic
    options = {
        "slack": state.best.rss_rounding / 2,
        "damped": ~config.model.linear | is_bounded(job) | (config.model.loss != "squared"),
        "relative": relative,
    }
    if config.optimizer is None:
        trial = damping.Point(state.u, value, gradient, curvature)
        update, next_state = damping.take_step(optimizer_state, trial, **options)
    else:
        update, next_state = config.optimizer.update(
            gradient, optimizer_state, state.u, value=value, curvature=curvature, **options
        )
    u = select_groups(should_step, clip(state.u + update, job.lower, job.upper), state.u)
    kept_state = select_groups(should_reset, _initialize_optimizer(config, u), optimizer_state)
    return u, select_groups(should_step, next_state, kept_state)


def _take_generic_steps(
    config: SolverConfig,
    sum_over_rows: Any,
    state: SolverState,
    job: DescentJob,
    quadratic: QuadraticModel,
    scaled_state: _ScaledState,
) -> Any:
    """Take `steps_per_check` steps on the loss, or on `quadratic` if `sum_over_rows` is None."""
    optimizer = optax.with_extra_args_support(config.optimizer)
    squared_norms = get_diagonal(quadratic.curvature) / (2 * quadratic.value)
    scale = jnp.where((squared_norms > 0) & (squared_norms < jnp.inf), jnp.sqrt(squared_norms), 1)
    initial_state = _ScaledState(
        optimizer.init(_unravel_parameters(config, state.u * scale)),
        scale,
        2 * quadratic.value,
    )
    optimizer_state, scale, initial_rss = select_groups(
        scaled_state.initial_rss > 0, scaled_state, initial_state
    )

    def compute_loss(u: Array) -> tuple[Array, Array]:
        if sum_over_rows is None:
            change = quadratic.curvature @ (u - state.u)
            loss_change = (u - state.u) @ (quadratic.gradient + change / 2)
            return quadratic.value + loss_change, quadratic.gradient + change
        point = state.get_parameters(u), job.loss_precision
        sums = sum_over_rows(partial(normal_equations.compute_gradient_sums, config.model, *point))
        return sums[-1] / 2, -sums[:-1] @ state.basis

    def clip_coordinates(tree: Any) -> Array:
        return jnp.clip(_ravel_parameters(config, tree) / scale, job.lower, job.upper)

    def value_fn(tree: Any) -> Array:
        u = lax.stop_gradient(clip_coordinates(tree))
        value, gradient = compute_loss(u)
        active_bounds = (u <= job.lower) & (gradient > 0) | (u >= job.upper) & (gradient < 0)
        flat = _ravel_parameters(config, tree)
        change = (flat - lax.stop_gradient(flat)) / scale  # zero, with a nonzero gradient
        return (value + jnp.where(active_bounds, 0, gradient) @ change) / initial_rss

    def take_step(_: Any, carry: Any) -> Any:
        u, optimizer_state = carry
        tree = _unravel_parameters(config, u * scale)
        value, grad = jax.value_and_grad(value_fn)(tree)
        update, optimizer_state = optimizer.update(
            grad, optimizer_state, tree, value=value, grad=grad, value_fn=value_fn
        )
        u = jnp.clip(u + _ravel_parameters(config, update) / scale, job.lower, job.upper)
        return u, optimizer_state

    u, optimizer_state = lax.fori_loop(
        0, config.schedule.steps_per_check, take_step, (state.u, optimizer_state)
    )
    scaled_state = scaled_state._replace(
        initial_rss=jnp.where(quadratic.should_reset, 0, scaled_state.initial_rss)
    )
    return select_groups(
        quadratic.should_step,
        (u, _ScaledState(optimizer_state, scale, initial_rss)),
        (state.u, scaled_state),
    )


@partial(jit_portable, static_argnums=0)
def initialize_states(config: SolverConfig, jobs: DescentJob) -> tuple[SolverState, Any]:
    def initialize_state(job: DescentJob) -> tuple[SolverState, Any]:
        state = SolverState.from_job(job, config.model.linear)
        return state, _initialize_optimizer(config, state.u)

    return map_over_groups(initialize_state, jobs, scalar=False)


def advance_state(
    config: SolverConfig,
    sum_over_rows: Any,
    job: DescentJob,
    state: SolverState,
    optimizer_state: Any,
    equations: NormalEquations,
) -> tuple[SolverState, Any]:
    """Check convergence and take the optimizer's steps; portable with the default optimizer."""
    state, quadratic = check_convergence(config.model, config.schedule, state, job, equations)
    if config.schedule.uses_variable_projection:
        u, optimizer_state = _take_marquardt_step(config, state, job, quadratic, optimizer_state)
    else:
        u, optimizer_state = _take_generic_steps(
            config, sum_over_rows, state, job, quadratic, optimizer_state
        )
    return state._replace(u=u), optimizer_state


@partial(jit, static_argnums=0)
def advance_states(
    config: SolverConfig,
    data: Tile,
    jobs: DescentJob,
    states: SolverState,
    optimizer_states: Any,
) -> tuple[SolverState, Any]:
    """Run one iteration per job: normal equations, convergence check, optimizer steps."""
    max_tile_count = (
        None if jobs.tile_count is None else jnp.where(states.done, 0, jobs.tile_count).max()
    )

    def make_row_reducer(job: DescentJob) -> Any:
        return partial(
            normal_equations.sum_over_tiles, data, job.first_tile, job.tile_count, max_tile_count
        )

    def sum_job(job: DescentJob, state: SolverState) -> NormalEquations:
        theta = state.get_parameters(state.u)
        return normal_equations.compute_normal_equations(
            config.model, theta, state.basis, state.get_loss_precision(job), make_row_reducer(job)
        )

    def advance_job(job: DescentJob, *state_and_sums: Any) -> tuple[SolverState, Any]:
        # Fixed effects are projected out only at convergence checks.
        sum_over_rows = make_row_reducer(job) if data.X.demeaned is None else None
        return advance_state(config, sum_over_rows, job, *state_and_sums)

    equations = map_over_groups(sum_job, jobs, states, scalar=False)
    is_scalar = config.optimizer is None and tuning.should_scalarize_iteration(config.model.k)
    return map_over_groups(advance_job, jobs, states, optimizer_states, equations, scalar=is_scalar)


@partial(jit, static_argnums=(0, 1))
def run_descents(
    config: SolverConfig, width: int, data: Tile, jobs: DescentJob, count: Int[Array, ""]
) -> OptimizeResult:
    """Run the first `count` jobs in `width` lanes.

    Finished lanes take new jobs once they are half of all, so a slow job delays no other.
    """
    queue_size = len(jobs.start)

    def run_lanes(carry: Any) -> Any:
        next_index, indices, lanes, results = carry
        is_free = lanes[0].done
        indices = jnp.where(is_free, next_index + is_free.cumsum(dtype=np.int32) - 1, indices)
        next_index += is_free.sum(dtype=np.int32)
        batch = select_items(jobs, jnp.minimum(indices, queue_size - 1))
        lanes = select_groups(is_free & (indices < count), initialize_states(config, batch), lanes)
        max_active_count = jnp.where(next_index < count, width // 2, 0)
        lanes = lax.while_loop(
            lambda lanes: (~lanes[0].done).sum() > max_active_count,
            lambda lanes: advance_states(config, data, batch, *lanes),
            lanes,
        )
        targets = jnp.where(indices < count, indices, queue_size)
        results = jax.tree.map(
            lambda a, b: a.at[targets].set(b, mode="drop"), results, lanes[0].best
        )
        return next_index, indices, lanes, results

    states, optimizer_states = initialize_states(config, select_items(jobs, slice(width)))
    lanes = states._replace(done=jnp.ones(width, bool)), optimizer_states
    results = SolverState.from_job(jobs, config.model.linear).best
    initial = jnp.zeros_like(count), jnp.zeros(width, np.int32), lanes, results
    return lax.while_loop(lambda carry: carry[0] < count, run_lanes, initial)[-1]
