"""The multi-start driver for concrete data: Python loops that restart only failed problems."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxreg.kernels.nonlinear import eager, multistart, screening
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult, SolverState
from jaxreg.kernels.nonlinear.descent import SolverConfig, run_descents
from jaxreg.kernels.nonlinear.normal_equations import list_tiles
from jaxreg.kernels.nonlinear.spectrum import (
    Spectrum,
    compute_spectrum,
    compute_times,
    get_grid_size,
)
from jaxreg.kernels.nonlinear.starts import ParameterScales, Probes, compute_probes
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import tuning
from jaxreg.runtime.chunking import collect_items, map_in_chunks, trim_items
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.pytrees import select_items

_MAX_SPECTRUM_VALUES = 1 << 19
_MAX_SEARCH_JOBS = 1 << 16  # per batch of restarts, to bound memory

DescentFunction = Callable[[DescentJob], OptimizeResult]


def disable_padding(jobs: DescentJob, count: int) -> DescentJob:
    """Give the jobs after the first `count` a NaN start and no steps, so they end immediately."""
    is_padding = np.arange(len(jobs.start)) >= count
    return jobs._replace(
        start=np.where(is_padding[:, None], np.nan, jobs.start),
        max_steps=jobs.max_steps * ~is_padding,
    )


def make_descent(
    config: SolverConfig, data: Tile, width: int, problem_count: int
) -> DescentFunction:
    """Return a function that runs any number of jobs. NumPy `data` is interpreted.

    `problem_count` is that of the whole call, of which `data` may hold a block.
    """
    if isinstance(data.Y, np.ndarray):
        return partial(
            eager.run_descents_eagerly, config, eager.make_interpreted_pass(config.model, data)
        )
    if eager.has_eager_solver(config, problem_count):
        return partial(
            eager.run_descents_eagerly, config, eager.make_compiled_pass(config.model, data, width)
        )

    def run_chunk(chunk: tuple[DescentJob, np.ndarray]) -> OptimizeResult:
        jobs, indices = chunk
        count = indices[-1] - indices[0] + 1  # padding repeats the last index
        return run_descents(config, width, data, disable_padding(jobs, count), np.int32(count))

    def run_jobs(jobs: DescentJob) -> OptimizeResult:
        indexed = jobs, np.arange(len(jobs.start))
        return map_in_chunks(
            run_chunk,
            partial(select_items, indexed),
            len(jobs.start),
            tuning.get_descent_queue_size(width),
        )

    return run_jobs


def solve_on_host(
    config: SolverConfig,
    data: Tile,
    jobs: DescentJob,
    run_jobs: DescentFunction,
    progress: Progress,
    *,
    is_large: bool,
) -> OptimizeResult:
    """Return each problem's best point. `jobs` has one entry per problem, in tile order.

    `is_large` says that the whole call has enough work to repay compiling a screening kernel.
    """
    driver = _HostDriver(config, data, len(jobs.start), run_jobs, progress, is_large)
    results = multistart.solve_with_multistart(config, int(jobs.max_steps[0]), jobs, driver)
    progress.advance(len(jobs.start) - driver.reported_count)
    return results


@dataclass
class _HostDriver:
    """A `multistart.Driver` that uses Python control flow."""

    config: SolverConfig
    data: Tile
    problem_count: int
    run_jobs: DescentFunction
    progress: Progress
    is_large: bool
    reported_count: int = 0

    def descend(self, jobs: DescentJob, count: Any) -> OptimizeResult:
        # A job without a start for a nonlinear parameter would end after one wasted pass.
        has_start = ~np.isnan(jobs.start[:, ~self.config.model.linear]).any(1)
        if has_start.all():
            return self.run_jobs(jobs)
        parts: list[Any] = [
            (slice(None), SolverState.from_job(jobs, self.config.model.linear).best)
        ]
        if len(indices := np.flatnonzero(has_start)):
            parts.append((indices, self.run_jobs(select_items(jobs, indices))))
        return collect_items(parts, has_start.shape)

    def begin(self, scales: ParameterScales, jobs: DescentJob) -> OptimizeResult:
        model, results = self.config.model, self.descend(jobs, len(jobs.start))
        indices = np.flatnonzero(screening.find_screenable(model, jobs))
        if not (self.is_large and screening.can_screen(self.config) and len(indices)):
            return results
        batch = scales, jobs = select_items((scales, jobs), indices)
        starts, *statistics = map_in_chunks(
            partial(screening.choose_starts, model, self.data),
            partial(select_items, batch),
            len(indices),
            tuning.get_screening_width(self.data.Y.shape[1]),
        )
        pairs = select_items(jobs, np.tile(np.arange(len(indices)), 2))
        pairs = pairs._replace(
            start=np.concatenate(starts.swapaxes(0, 1)),
            max_steps=np.int32([screening.MAX_STEPS, screening.MAX_RIVAL_STEPS]).repeat(
                len(indices)
            ),
        )
        both = self.run_jobs(pairs)
        best, rival = (select_items(both, s) for s in np.s_[: len(indices), len(indices) :])
        is_settled = screening.find_settled(model, scales, jobs, best, rival, *statistics)
        settled = indices[is_settled], select_items(best, is_settled)
        return collect_items([(slice(None), results), settled], results.rss.shape)

    def compute_probes(self) -> Probes:
        return trim_items(compute_probes(self.config.model, self.data), self.problem_count)

    @cached_property
    def _time_tiles(self) -> Tile:
        data = self.data
        return jax.device_get(Tile(compute_times(self.config.model, data), data.Y, data.weights))

    def compute_spectrum(self, index: int, jobs: DescentJob, low: Any, high: Any) -> Spectrum:
        tiles = self._time_tiles._replace(X=self._time_tiles.X[index])
        counts = np.ones_like(jobs.first_tile) if jobs.tile_count is None else jobs.tile_count
        is_used = np.ones(tiles.Y.shape, bool) if tiles.weights is None else tiles.weights > 0
        row_ends = np.append(0, is_used.sum(1).cumsum())
        sizes = get_grid_size(row_ends[jobs.first_tile + counts] - row_ends[jobs.first_tile])

        def analyze_batch(batch: np.ndarray) -> tuple[np.ndarray, Spectrum]:
            indices, problems = list_tiles(jobs.first_tile[batch], counts[batch])
            return batch, compute_spectrum(
                select_items(tiles, indices), problems, low[batch], high[batch], sizes[batch[0]]
            )

        batches = (
            np.array(batch)
            for size in np.unique(sizes)
            for batch in itertools.batched(
                np.flatnonzero(sizes == size), max(1, _MAX_SPECTRUM_VALUES // size)
            )
        )
        return collect_items(map(analyze_batch, batches), sizes.shape)

    def update_where(
        self, mask: Any, results: OptimizeResult, restart: Any, start_count: int
    ) -> OptimizeResult:
        pending, batch_size = np.flatnonzero(mask), max(1, _MAX_SEARCH_JOBS // start_count)
        for indices in (pending[i : i + batch_size] for i in range(0, len(pending), batch_size)):
            # Writes the restarted results into `results`, in place.
            collect_items(
                [(indices, restart(indices, select_items(results, indices)))], (), results
            )
            self.progress.advance(len(indices))
            self.reported_count += len(indices)
        return results

    def run_stages(
        self, run_stage: Any, candidates: multistart.Candidates, stages: list[multistart.Stage]
    ) -> OptimizeResult:
        for stage in stages:
            candidates, best = run_stage(select_items(candidates, slice(stage.start_count)), stage)
        return best
