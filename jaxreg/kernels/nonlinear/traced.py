"""The multi-start driver for one compiled program: all starts and steps run without the host."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.kernels.nonlinear import multistart
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult
from jaxreg.kernels.nonlinear.descent import SolverConfig, run_descents
from jaxreg.kernels.nonlinear.spectrum import (
    Spectrum,
    compute_spectrum,
    compute_times,
    get_grid_size,
)
from jaxreg.kernels.nonlinear.starts import ParameterScales, Probes, compute_probes
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime import tuning
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.pytrees import select_items


@partial(jit, static_argnums=(0, 1, 2))
def solve_on_device(
    config: SolverConfig,
    max_steps: int,
    width: int,
    data: Tile,
    jobs: DescentJob,
    count: Any = None,
) -> OptimizeResult:
    """Return each problem's best point. The jobs after the first `count` are padding."""
    is_problem = True if count is None else jnp.arange(len(jobs.start)) < count
    driver = _TracedDriver(config, data, width, len(jobs.start), is_problem)
    return multistart.solve_with_multistart(config, max_steps, jobs, driver)


@dataclass(frozen=True)
class _TracedDriver:
    """A `multistart.Driver` that uses `lax` control flow."""

    config: SolverConfig
    data: Tile
    width: int
    problem_count: int
    is_problem: Any

    def descend(self, jobs: DescentJob, count: Any) -> OptimizeResult:
        return run_descents(
            self.config, min(self.width, len(jobs.start)), self.data, jobs, jnp.int32(count)
        )

    def begin(self, scales: ParameterScales, jobs: DescentJob) -> OptimizeResult:
        return self.descend(jobs, len(jobs.start))

    def compute_probes(self) -> Probes:
        return compute_probes(self.config.model, self.data)

    def compute_spectrum(self, index: int, jobs: DescentJob, low: Any, high: Any) -> Spectrum:
        data = self.data
        tiles = Tile(compute_times(self.config.model, data)[index], data.Y, data.weights)
        if jobs.tile_count is None:
            tiles, problems = select_items(tiles, jobs.first_tile), jnp.arange(len(low))
        else:
            offsets = jnp.arange(len(data.Y))[:, None] - jobs.first_tile[None]
            is_member = (offsets >= 0) & (offsets < jobs.tile_count[None])
            problems = jnp.where(is_member.any(1), is_member.argmax(1), -1)
        size = int(get_grid_size(data.Y.size // self.problem_count))
        return compute_spectrum(tiles, problems, low, high, size)

    def update_where(
        self, mask: Any, results: OptimizeResult, restart: Any, start_count: int
    ) -> OptimizeResult:
        count, mask = self.problem_count, mask & self.is_problem
        batch_size = min(count, tuning.get_restart_batch_size(self.width, start_count))
        (pending,) = jnp.nonzero(mask, size=count + batch_size, fill_value=count)

        def restart_batch(carry: tuple[Any, OptimizeResult]) -> tuple[Any, OptimizeResult]:
            done_count, results = carry
            indices = lax.dynamic_slice_in_dim(pending, done_count, batch_size)
            valid_indices = jnp.where(indices < count, indices, indices[0])
            best = restart(valid_indices, select_items(results, valid_indices))
            return done_count + batch_size, jax.tree.map(
                lambda a, b: a.at[indices].set(b, mode="drop"), results, best
            )

        return lax.while_loop(lambda carry: carry[0] < mask.sum(), restart_batch, (0, results))[1]

    def run_stages(
        self, run_stage: Any, candidates: multistart.Candidates, stages: list[multistart.Stage]
    ) -> OptimizeResult:
        _, stage_results = lax.scan(
            run_stage, candidates, jax.tree.map(lambda *values: np.array(values), *stages)
        )
        return select_items(stage_results, -1)
