"""Multi-start search for descents that failed or had no start: draw many, refine the best."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.linalg import select_groups
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult
from jaxreg.kernels.nonlinear.descent import SolverConfig
from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.nonlinear.spectrum import Spectrum
from jaxreg.kernels.nonlinear.starts import (
    ParameterScales,
    Probes,
    draw_starts,
    is_out_of_scale,
)
from jaxreg.kernels.nonlinear.symmetry import (
    count_relabelings,
    find_moved,
    get_reference_parameters,
    pin_relabeling,
    propose_relabelings,
)
from jaxreg.runtime.namespace import get_namespace
from jaxreg.runtime.pytrees import select_items

# Number of starts in each of the first three stages, keyed by the search dimension.
_START_COUNTS = {
    1: (32, 3, 2),
    2: (128, 12, 3),
    3: (512, 32, 4),
    4: (2048, 128, 8),
    5: (8192, 256, 8),
}
_TRIAL_STEPS = 8
_RELABELING_STEPS = 60
_MAX_INITIAL_STEPS = 100
# With this many nonlinear parameters, no draw is likely to be right in all of them. So the search
# goes on to redraw a few at a time in its best point.
_MIN_MUTATED_DIMENSIONS = 4
_MAX_MUTATION_ROUNDS = 4
_MAX_TERM_SIZE = 3
_TIE_TOLERANCE = 1e-12  # optima within this relative RSS are treated as relabelings


class Stage(NamedTuple):
    """One round of the search."""

    start_count: Any  # number of top-ranked candidates to descend from
    max_steps: Any
    keeps_initial_start: Any  # whether the caller's start advances regardless of its RSS
    relabeling: Any = -1  # the index of a relabeling of the first candidate, to try as the second
    mutation: Any = -1  # the round in which the others are the first with a few parameters redrawn


class Candidates(NamedTuple):
    """The remaining starts of each problem, best first."""

    theta: Float[Array, "m g k"]
    steps: Int[Array, "m g"]


class Driver(Protocol):
    """The control flow of a search: Python loops on the host, or `lax` loops under `jit`."""

    def descend(self, jobs: DescentJob, count: Any) -> OptimizeResult:
        """Run the first `count` jobs."""
        ...

    def compute_probes(self) -> Probes: ...

    def begin(self, scales: ParameterScales, jobs: DescentJob) -> OptimizeResult:
        """Descend from the jobs' own starts. Without one, the RSS may be infinite."""
        ...

    def compute_spectrum(self, index: int, jobs: DescentJob, low: Any, high: Any) -> Spectrum:
        """Analyze the problems of `jobs` for frequency `index`, whose times have that range."""
        ...

    def update_where(
        self,
        mask: Bool[Any, " g"],
        results: OptimizeResult,
        restart: Callable[[Any, OptimizeResult], OptimizeResult],
        start_count: int,
    ) -> OptimizeResult:
        """Replace the results under `mask` by `restart(indices, their results)`, in batches."""
        ...

    def run_stages(
        self,
        run_stage: Callable[[Candidates, Stage], tuple[Candidates, OptimizeResult]],
        candidates: Candidates,
        stages: list[Stage],
    ) -> OptimizeResult:
        """Run `stages` in order and return the best result of the last one."""
        ...


def solve_with_multistart(
    config: SolverConfig, max_steps: int, jobs: DescentJob, driver: Driver
) -> OptimizeResult:
    """Return each problem's best point: from its start or, if that fails, by multi-start."""
    model, xp = config.model, jobs.start.__array_namespace__()
    if (units := model.units) is None:
        return driver.descend(jobs, len(jobs.start))
    scales = ParameterScales.from_probes(units, driver.compute_probes(), jobs.start)
    jobs, stages = (
        jobs._replace(typical_size=scales.get_typical_sizes(units)),
        plan_stages(config, max_steps),
    )
    step_limits = xp.full_like(jobs.max_steps, get_initial_max_steps(config, max_steps))
    results = driver.begin(scales, jobs._replace(max_steps=step_limits))

    def restart(indices: Any, initial: OptimizeResult) -> OptimizeResult:
        batch_scales, batch_jobs = select_items((scales, jobs), indices)
        spectra = [
            driver.compute_spectrum(index, batch_jobs, *batch_scales.get_rate_range(units, index))
            for index in range(len(units.frequencies))
        ]
        search = _Search(model, driver, batch_scales, spectra, batch_jobs)
        candidates = search.make_candidates(initial, stages[0].start_count)
        return select_best_result(initial, driver.run_stages(search.run_stage, candidates, stages))

    return driver.update_where(
        needs_restart(model, scales, jobs, results), results, restart, stages[0].start_count
    )


def plan_stages(config: SolverConfig, max_steps: int) -> list[Stage]:
    """Return the stages: rank all draws, trial steps, full descents, relabelings, a final check."""
    model = config.model
    assert model.units is not None
    # A frequency has a local optimum for every number of cycles, so it needs more starts, and yet
    # more if it has no spectrum.
    extra_count = len(model.units.frequencies) or 3 * bool(model.units.frequency_signs.any())
    dimensions = model.k - model.linear_count + extra_count
    draw_count, trial_count, final_count = _START_COUNTS[min(dimensions, max(_START_COUNTS))]
    trial_steps, relabeling_steps, final_steps = (
        min(max_steps, count * config.schedule.steps_per_check)
        for count in (_TRIAL_STEPS, _RELABELING_STEPS, _MAX_INITIAL_STEPS)
    )
    mutation_steps = min(max_steps, 2 * trial_steps)
    mutations = [
        stage
        for index in range(_count_mutation_rounds(model))
        for stage in (
            Stage(trial_count, mutation_steps, True, mutation=index),
            Stage(final_count, max_steps, False),
        )
    ]
    return [
        Stage(draw_count, 0, True),
        Stage(trial_count, trial_steps, True),
        Stage(final_count, max_steps, False),
        *mutations,
        *(Stage(2, relabeling_steps, False, index) for index in range(count_relabelings(model))),
        Stage(1, final_steps, False),
    ]


def _count_mutation_rounds(model: Model) -> int:
    dimensions = model.k - model.linear_count
    return min(dimensions - 2, _MAX_MUTATION_ROUNDS) * (dimensions >= _MIN_MUTATED_DIMENSIONS)


def estimate_pass_count(config: SolverConfig) -> int:
    """Return the passes over its rows that a problem typically takes with a search."""
    if config.model.units is None:
        return 2 * _TRIAL_STEPS
    draws, trials, finals, *_ = (stage.start_count for stage in plan_stages(config, 0))
    return draws + _TRIAL_STEPS * (trials + finals + 2)


def get_initial_max_steps(config: SolverConfig, max_steps: int) -> int:
    """Return the step limit of the first descent. A slower one resumes within the search."""
    is_searched = config.model.units is not None and config.schedule.uses_variable_projection
    return min(max_steps, _MAX_INITIAL_STEPS) if is_searched else max_steps


def needs_restart(
    model: Model, scales: ParameterScales, jobs: DescentJob, results: OptimizeResult
) -> Bool[Array, " g"]:
    """Return the mask of results that are not optimal, unidentified, implausible or relabeled."""
    proposals = propose_relabelings(model, scales, jobs, results.theta)
    is_relabeled = find_moved(proposals, results.theta[None], jobs).any((0, 2))
    is_suspect = is_out_of_scale(model, scales, jobs.start, results.theta) | is_relabeled
    return ~results.is_optimal | results.is_flat | is_suspect


class _Search(NamedTuple):
    """The search of a batch of `g` problems, each with `m` candidates."""

    model: Model
    driver: Driver
    scales: ParameterScales
    spectra: list[Spectrum]  # one per frequency
    jobs: DescentJob

    def make_candidates(self, initial: OptimizeResult, start_count: int) -> Candidates:
        """Return the result from the caller's start, followed by `start_count - 1` drawn starts."""
        xp = get_namespace(initial.theta)
        starts = draw_starts(self.model, self.scales, self.spectra, start_count - 1, self.jobs)
        steps = xp.where(np.arange(start_count)[:, None] == 0, initial.steps[None], 0)
        return Candidates(xp.concatenate([initial.theta[None], starts]), steps)

    def run_stage(self, candidates: Candidates, stage: Stage) -> tuple[Candidates, OptimizeResult]:
        """Descend from the top candidates. Return them reranked, and the best result."""
        xp = get_namespace(candidates.theta)
        if _count_mutation_rounds(self.model) and (xp is not np or stage.mutation >= 0):
            candidates = self._mutate_best(candidates, stage)
        m, g, _ = candidates.theta.shape
        rank = np.arange(m)[:, None]
        is_relabeled = (rank == 1) & (stage.relabeling >= 0)
        queue = jax.tree.map(
            lambda a: a.reshape(m * g, *a.shape[2:]), self._make_jobs(candidates.theta, stage)
        )
        results = jax.tree.map(
            lambda a: a.reshape(m, g, *a.shape[1:]),
            self.driver.descend(queue, stage.start_count * g),
        )
        results = results._replace(
            rss=xp.where(rank < stage.start_count, results.rss, np.inf),
            steps=xp.where(
                stage.relabeling >= 0, candidates.steps[:1], results.steps + candidates.steps
            ),
        )
        merit = self._compute_merit(results, stage, is_relabeled)
        is_kept = (rank == 0) & stage.keeps_initial_start & (results.rss < np.inf)
        keys = [merit, ~is_kept]
        if self.model.k - self.model.linear_count == 1:
            is_minimum = find_local_minima(results.theta[..., -1], results.rss)
            keys.insert(1, ~is_minimum & (stage.max_steps == 0))
        order = xp.lexsort(tuple(keys), axis=0)

        def take_in_order(array: Any, order: Any) -> Any:
            return xp.take_along_axis(array, xp.expand_dims(order, tuple(range(2, array.ndim))), 0)

        best = jax.tree.map(lambda array: take_in_order(array, order[:1])[0], results)
        reranked = (take_in_order(array, order) for array in (results.theta, results.steps))
        return Candidates(*reranked), best

    def _mutate_best(self, candidates: Candidates, stage: Stage) -> Candidates:
        """In a mutation stage, return the best candidate, then copies with some new draws."""
        model, xp = self.model, get_namespace(candidates.theta)
        count = stage.start_count if xp is np else len(candidates.theta)
        pool_size = _START_COUNTS[max(_START_COUNTS)][1] * _MAX_MUTATION_ROUNDS
        draws = draw_starts(model, self.scales, self.spectra, pool_size, self.jobs, is_central=True)
        is_redrawn = _choose_mutations(model, pool_size)[:, None]
        pool = xp.where(is_redrawn, draws, candidates.theta[:1])
        indices = (np.arange(count - 1) * _MAX_MUTATION_ROUNDS + stage.mutation) % pool_size
        steps = xp.where(np.arange(count)[:, None] == 0, candidates.steps[:1], 0)
        mutants = Candidates(xp.concatenate([candidates.theta[:1], pool[indices]]), steps)
        return select_groups(xp.asarray(stage.mutation >= 0), mutants, candidates)

    def _make_jobs(self, starts: Float[Array, "m g k"], stage: Stage) -> DescentJob:
        xp, m = get_namespace(starts), len(starts)

        def repeat_jobs(jobs: DescentJob) -> DescentJob:
            return jax.tree.map(lambda a: xp.broadcast_to(a, (m, *a.shape)), jobs)

        jobs = self.jobs._replace(max_steps=xp.full_like(self.jobs.max_steps, stage.max_steps))
        queue = repeat_jobs(jobs)._replace(start=starts)
        if xp is np and stage.relabeling < 0:
            return queue
        proposals = propose_relabelings(self.model, self.scales, self.jobs, starts[0])
        relabeled = pin_relabeling(self.model, jobs, proposals[stage.relabeling], starts[0])
        # The first candidate is only evaluated, for the comparison.
        queue = queue._replace(max_steps=queue.max_steps * (stage.relabeling < 0))
        is_relabeled = xp.broadcast_to(np.arange(m)[:, None] == 1, starts.shape[:2])
        return select_groups(is_relabeled & (stage.relabeling >= 0), repeat_jobs(relabeled), queue)

    def _compute_merit(
        self, results: OptimizeResult, stage: Stage, is_relabeled: Any
    ) -> Float[Array, "m g"]:
        """Return the RSS plus its rounding error, with a penalty for an alias.

        A tie goes to a relabeling, an identified optimum, and the nearest to the reference.
        """
        model, scales = self.model, self.scales
        assert model.units is not None
        xp, size = get_namespace(results.rss), scales.size[None] / 10
        reference = get_reference_parameters(model, scales, self.jobs)
        differences = xp.arcsinh(results.theta / size) - xp.arcsinh(reference[None] / size)
        distance = xp.where(xp.isnan(differences), 0, differences**2).sum(2)
        penalty = xp.where(
            stage.relabeling >= 0,
            100 * ~is_relabeled,
            16 * xp.log1p(distance) + 100 * (~results.is_optimal | results.is_flat),
        )
        rounding = xp.where(results.rss < np.inf, results.rss_rounding, np.inf)
        tolerance = _TIE_TOLERANCE * results.rss + rounding.min(0, keepdims=True)
        merit = results.rss + rounding + tolerance * (1 + penalty)
        for (j, _, power), spectrum in zip(model.units.frequencies, self.spectra, strict=True):
            frequencies = results.theta[..., j] ** power, self.jobs.start[:, j] ** power
            merit = merit * spectrum.compute_penalty(*frequencies, model.k)
        return merit


def _choose_mutations(model: Model, count: int) -> Bool[np.ndarray, "count k"]:
    """Return masks of two random parameters or, in a sum of small terms, of their whole terms."""
    uniforms = np.random.default_rng(0).random((count, model.k)) + model.linear
    chosen, links = uniforms.argsort().argsort() < 2, np.eye(model.k, dtype=bool)
    for i, j in model.hessian_pairs:
        links[i, j] = links[j, i] = not model.linear[j]
    links = np.where(
        links.sum(1, keepdims=True) <= _MAX_TERM_SIZE, links, np.eye(model.k, dtype=bool)
    )
    return chosen @ links | model.linear


def find_local_minima(theta: Float[Array, "m g"], rss: Float[Array, "m g"]) -> Bool[Array, "m g"]:
    """Return whether each draw has a lower RSS than both its neighbors along `theta`."""
    xp = get_namespace(theta)
    order = xp.argsort(theta, axis=0)
    ordered = xp.pad(xp.take_along_axis(rss, order, 0), ((1, 1), (0, 0)), constant_values=np.inf)
    middle, factor = ordered[1:-1], 1 + _TIE_TOLERANCE  # a plateau counts once
    is_minimum = (middle * factor < ordered[:-2]) & (middle <= ordered[2:] * factor)
    return xp.take_along_axis(is_minimum, xp.argsort(order, axis=0), 0)


def select_best_result(initial: OptimizeResult, restarted: OptimizeResult) -> OptimizeResult:
    """Return `restarted`, unless only `initial` is an identified optimum."""
    keeps_initial = (
        initial.is_optimal & ~initial.is_flat & (~restarted.is_optimal | restarted.is_flat)
    )
    return select_groups(keeps_initial, initial, restarted)
