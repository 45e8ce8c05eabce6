"""Nonlinear fits of equally sized problems, under a JAX transformation or from the host."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as Spec
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.layouts.ragged import RaggedData
from jaxreg.kernels.least_squares.compiled import (
    fit_dense,
    fit_ragged,
    solve_dense_normal_equations,
)
from jaxreg.kernels.least_squares.host import fit_eagerly
from jaxreg.kernels.linalg import get_diagonal
from jaxreg.kernels.nonlinear import eager, host
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult
from jaxreg.kernels.nonlinear.descent import SolverConfig
from jaxreg.kernels.nonlinear.implicit import attach_implicit_derivative, isolate_failed_problems
from jaxreg.kernels.nonlinear.loss import compute_working_factors, estimate_scale
from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.nonlinear.normal_equations import linearize_tiles, map_tiles
from jaxreg.kernels.nonlinear.optimality import (
    Inference,
    check_optimum,
    compute_bread,
    get_column_rounding_scales,
    use_known_variance,
)
from jaxreg.kernels.nonlinear.shared_covariance import infer_jointly
from jaxreg.kernels.nonlinear.strategy import find_optimum, iterate_loss_scale
from jaxreg.kernels.nonlinear.traced import solve_on_device
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.segments import Segments
from jaxreg.kernels.shards import UNSHARDED, Shards
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import devices, tuning
from jaxreg.runtime.buffers import ensure_aligned
from jaxreg.runtime.chunking import map_in_chunks, pad_items
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.namespace import (
    get_namespace,
    jit_portable,
    matmul,
    select_backend,
    stop_gradient,
)
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.pytrees import select_items
from jaxreg.runtime.threads import run_in_worker


class NonlinearSolution(NamedTuple):
    """Results, with the parameters in the caller's order."""

    theta: Float[Array, "g k"]
    rss: Float[Array, " g"]
    steps: Int[Array, " g"]
    status: Int[Array, " g"]
    se: Float[Array, "g k"] | None
    vcov: Float[Array, "g k k"] | None


class FitOptions(NamedTuple):
    """The static options of a fit, beyond those of its solver."""

    vcov: str | None
    max_steps: int
    shared: tuple[int, ...] = ()  # in solver order
    estimates_scale: bool = False  # of a robust loss
    has_known_variance: bool = False


@partial(jit_portable, static_argnums=(0, 1, 2))
def _finalize_solution(
    model: Model,
    options: FitOptions,
    regress: Callable[..., Any],
    data: Tile,
    optimum: OptimizeResult,
) -> tuple[NonlinearSolution, Array]:
    """Run the Gauss-Newton regression. Return the solution and whether the solve was accurate."""
    xp, segments, vcov = get_namespace(data.Y), data.segments, options.vcov
    columns = linearize_tiles(model, optimum.theta, data)
    J, r = columns[:, :-1], columns[:, -1]

    def sum_squares(r: Array) -> Array:
        if data.weights is not None:
            r = xp.where(xp.isfinite(r) | (data.weights > 0), r, 0)
        return segments.sum((data.apply_weights(r) * r).sum(1))

    rss = sum_squares(r)
    if model.loss != "squared":
        arguments = data.Y, r, data.weights, optimum.loss_precision, segments, model.k
        factors = compute_working_factors(model.loss, *arguments, is_classical=vcov == "iid")
        J, r = J * factors[0][:, None], r * factors[1]
    is_held = optimum.active_bounds | np.isin(np.arange(model.k), options.shared)[None]
    free_columns = xp.where(segments.gather(is_held)[..., None], 0, J)
    absorbed = get_column_rounding_scales(optimum)
    tile = Tile(free_columns.mT, r[:, None], data.weights, absorbed=absorbed, segments=segments)
    solution = regress(tile, SolveOptions(None if options.shared else vcov))
    regression = Inference(*(getattr(solution, name) for name in Inference._fields))
    regression, shared_rank = select_items(regression, np.s_[:, 0]), 0
    if options.shared:
        kind = None if options.has_known_variance else vcov or "iid"
        tile = Tile(J, r, data.weights, segments=segments)
        regression, shared_rank, *_ = infer_jointly(kind, options.shared, optimum, regression, tile)
    elif options.has_known_variance:
        # Unlike `optimum.gram`, these sums are differentiable.
        Z = matmul(segments.gather(optimum.basis).mT, xp.where(xp.isfinite(J), J, 0))
        gram = segments.sum(matmul(data.apply_weights(Z), Z.mT))
        bread = compute_bread(optimum._replace(gram=gram), optimum.active_bounds)
        regression = use_known_variance(regression, bread)
    inference = check_optimum(optimum, regression, sum_squares(r), shared_rank)
    se = covariance = None
    if vcov is not None:
        covariance = model.to_caller_order(model.to_caller_order(inference.vcov), 1)
        variances = get_diagonal(covariance)  # the guard keeps NaN out of derivatives
        se = xp.where(
            variances > 0, xp.sqrt(xp.where(variances > 0, variances, 1)), stop_gradient(variances)
        )
    has_failed = xp.isnan(regression.rss)
    theta = model.to_caller_order(xp.where(has_failed[:, None], np.nan, optimum.theta))
    rss = xp.where(has_failed, np.nan, rss)
    return NonlinearSolution(
        theta, rss, optimum.steps, inference.status, se, covariance
    ), solution.is_accurate.all()


@partial(jit_portable, static_argnums=0)
def _compute_residuals(model: Model, data: Tile, theta: Array) -> Float[Array, "t r"]:
    return linearize_tiles(model, theta, data)[:, -1]


def fit_from_host(
    config: SolverConfig, options: FitOptions, data: Tile, jobs: DescentJob
) -> NonlinearSolution:
    """Fit concrete arrays in blocks of problems on threads, and return NumPy arrays."""

    def fit() -> NonlinearSolution:
        with devices.prefer_accelerator(tuning.is_worth_transfer(data.Y.size)):
            return _fit_blocks(config, options, data, jobs)

    return run_in_worker(fit)


def _fit_blocks(
    config: SolverConfig, options: FitOptions, data: Tile, jobs: DescentJob
) -> NonlinearSolution:
    problem_count, n = data.Y.shape
    width = tuning.get_descent_width(problem_count, n, config.model.k)
    shared = jax.tree.map(ensure_aligned, data.X.shared)
    value_count = problem_count * max(
        [n, *(array[0].size for array in data.X.per_tile), *(array.size for array in shared)]
    )
    example = map_tiles(lambda array: array[:1], data)
    is_eager = eager.is_interpreted(config, problem_count, value_count, example)
    block_size = (
        problem_count
        if is_eager or options.shared
        else min(problem_count, tuning.get_descent_queue_size(width))
    )
    per_problem = data._replace(X=data.X._replace(shared=())), jobs

    def fit_block(block: tuple[Tile, DescentJob]) -> NonlinearSolution:
        block_data, block_jobs = block
        count = (
            block_jobs.first_tile[-1] - block_jobs.first_tile[0] + 1
        )  # padding repeats the last problem
        block_data = block_data._replace(X=block_data.X._replace(shared=shared))
        block_jobs = block_jobs._replace(first_tile=np.arange(block_size, dtype=np.int32))
        if devices.is_accelerated():
            inputs = jax.device_put((block_data, block_jobs))
            return fit_compiled(config, options, *inputs)
        block_data = select_backend(block_data, is_eager=is_eager)
        run_jobs = host.make_descent(config, block_data, width, problem_count)
        solve = partial(
            host.solve_on_host,
            config,
            block_data,
            run_jobs=run_jobs,
            progress=progress,
            is_large=not is_eager and tuning.is_worth_screening(problem_count, problem_count * n),
        )
        solve = partial(find_optimum, config.model, options.shared, solve)

        def estimate_block_scale(optimum: OptimizeResult) -> np.ndarray:
            r = _compute_residuals(config.model, block_data, pad_items(optimum.theta, block_size))
            return estimate_scale(np.asarray(r), block[0].weights, Segments(), config.model.k)[
                :count
            ]

        if options.estimates_scale:
            solve = partial(iterate_loss_scale, config.model, solve, estimate_block_scale)
        optimum = pad_items(solve(select_items(block_jobs, slice(count))), block_size)
        # `fit_dense` is compiled only if the normal equations are inaccurate, which is rare.
        for regress in (fit_eagerly,) if is_eager else (solve_dense_normal_equations, fit_dense):
            solution, is_accurate = _finalize_solution(
                config.model, options, regress, block_data, optimum
            )
            if is_accurate:
                break
        return solution

    with Progress(problem_count, "Fitting") as progress:
        return map_in_chunks(
            fit_block, partial(select_items, per_problem), problem_count, block_size
        )


@partial(jit, static_argnums=(0, 1, 4))
def fit_compiled(
    config: SolverConfig,
    options: FitOptions,
    data: Tile,
    jobs: DescentJob,
    shards: Shards = UNSHARDED,
) -> NonlinearSolution:
    """Fit in one compiled program that JAX can transform. `shards` are automatic mesh axes."""
    model = config.model
    width = tuning.get_descent_width(len(jobs.start), data.Y.shape[1], model.k)

    def find_solved(optimum: OptimizeResult) -> Bool[Array, " g"]:
        # A flat optimum lies at a limit of the model, where its derivatives overflow. In a joint
        # fit, it still informs the shared parameters.
        return optimum.is_strict | optimum.is_optimal & (~optimum.is_flat | bool(options.shared))

    def solve(jobs: DescentJob) -> OptimizeResult:
        run_jobs = partial(
            solve_on_device, config, options.max_steps, width, lax.stop_gradient(data)
        )
        optimum = find_optimum(model, options.shared, run_jobs, lax.stop_gradient(jobs))
        theta, is_solved = optimum.theta, find_solved(optimum)
        is_free = is_solved[:, None] & ~optimum.active_bounds
        bound = jnp.where(theta <= jobs.lower, jobs.lower, jobs.upper)
        precision = jobs.loss_precision
        if precision is not None:
            precision = jnp.where(is_solved, precision, optimum.loss_precision)
        theta = attach_implicit_derivative(
            model,
            options.shared,
            jnp.where(is_solved[:, None] & optimum.active_bounds, bound, theta),
            isolate_failed_problems(data, is_solved),
            precision,
            optimum.basis,
            jnp.where(is_free, optimum.pivot_floor, jnp.inf),
        )
        theta = jnp.where(is_solved[:, None], theta, optimum.theta)
        return optimum._replace(theta=theta, loss_precision=precision)

    def estimate_loss_scale(optimum: OptimizeResult) -> Array:
        tiles = isolate_failed_problems(data, find_solved(optimum))
        r = _compute_residuals(model, tiles, optimum.theta)
        return estimate_scale(r, tiles.weights, tiles.segments, model.k)

    if options.estimates_scale:
        optimum = iterate_loss_scale(model, solve, estimate_loss_scale, jobs)
    else:
        optimum = solve(jobs)
    regress = _get_dense_regression(shards) if data.segments.ids is None else _regress_segments
    tiles = isolate_failed_problems(data, find_solved(optimum))
    return _finalize_solution(model, options, regress, tiles, optimum)[0]


@cache
def _get_dense_regression(shards: Shards) -> Callable[[Tile, SolveOptions], Any]:
    def regress_sharded(tile: Tile, options: SolveOptions) -> Any:
        specs: Any = Spec(None, shards.axes), Spec(None, None, shards.axes), Spec(None, shards.axes)
        return jax.shard_map(
            lambda shard: fit_dense(shard, options._replace(shards=shards)),
            in_specs=(Tile(*specs)._replace(absorbed=Spec()),),  # type: ignore[arg-type]
            out_specs=Spec(),
            axis_names=set(shards.axes),
            check_vma=False,
        )(tile)

    return regress_sharded if shards else fit_dense


def _regress_segments(tile: Tile, options: SolveOptions) -> Any:
    segments, (_, height, k) = cast(Any, tile.segments), tile.X.shape
    weights = cast(Any, tile.weights).ravel()
    data = RaggedData(tile.X.reshape(-1, k), tile.Y.reshape(1, -1), weights, tile.absorbed)
    return fit_ragged(data, segments.ids.repeat(height), (), segments.count, options)
