"""Descent with fixed effects: the host demeans the Jacobian and residuals in every pass."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxreg.kernels.fixed_effects.projector import FixedEffectsProjector
from jaxreg.kernels.fixed_effects.structure import EffectLevels, FixedEffectsStructure
from jaxreg.kernels.grouping import Grouping, factorize
from jaxreg.kernels.layouts.packer import Tiling
from jaxreg.kernels.layouts.planner import split_runs
from jaxreg.kernels.nonlinear import host
from jaxreg.kernels.nonlinear.convergence import DescentJob, OptimizeResult
from jaxreg.kernels.nonlinear.descent import SolverConfig, advance_states, initialize_states
from jaxreg.kernels.nonlinear.normal_equations import linearize_tiles, map_tiles
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.buffers import allocate_aligned
from jaxreg.runtime.chunking import pad_items, trim_items
from jaxreg.runtime.pytrees import concatenate_trees, select_items
from jaxreg.runtime.threads import map_in_threads


class _JobTiles:
    """A copy of the tiles per job, because jobs of one group have different demeaned columns."""

    def __init__(
        self, data: Tile, levels: Sequence[np.ndarray], first_tiles: Any, tile_counts: Any
    ) -> None:
        tiling = Tiling(Grouping(None, np.array(first_tiles), np.array(tile_counts)), 1)
        packer: Any = tiling.make_packer(len(data.Y))
        self.first_tiles = tiling.first_tiles
        self.segment_ids = np.minimum(packer.segment_ids, len(first_tiles) - 1)
        stacked = map_tiles(lambda array: packer.pack(array)[:, 0], data)
        assert stacked.weights is not None
        self.valid_mask = stacked.weights > 0
        job_ids = np.broadcast_to(self.segment_ids[:, None], self.valid_mask.shape)[self.valid_mask]
        effects = []
        for codes in (packer.pack(level_codes)[:, 0][self.valid_mask] for level_codes in levels):
            job_levels = factorize(job_ids).split_by([codes])
            effects.append(EffectLevels(job_levels.codes, job_ids[job_levels.representative_rows]))
        self.projector = FixedEffectsProjector(
            FixedEffectsStructure(effects, len(first_tiles)), stacked.weights[self.valid_mask]
        )
        self.data = jax.device_put(stacked)
        self._column_cache: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def demean(self, columns: Float[np.ndarray, "t k+1 r"]) -> Float[np.ndarray, "t k+1 r"]:
        result = allocate_aligned(columns.shape, columns.dtype)

        def demean_column(j: int) -> None:
            # The column of an additive linear parameter is constant, so it is demeaned once.
            if j not in self._column_cache or not np.array_equal(
                self._column_cache[j][0], columns[:, j]
            ):
                column, demeaned = columns[:, j][self.valid_mask], np.zeros(self.valid_mask.shape)
                self.projector.demean(column)
                demeaned[self.valid_mask] = column
                self._column_cache[j] = columns[:, j].copy(), demeaned
            result[:, j] = self._column_cache[j][1]

        list(map_in_threads(demean_column, range(columns.shape[1])))
        return result


def make_absorbing_descent(
    config: SolverConfig, data: Tile, levels: Sequence[Int[np.ndarray, "t r"]], width: int
) -> host.DescentFunction:
    """Return a descent function that projects out the fixed effects in `levels`."""
    get_job_tiles = lru_cache(maxsize=1)(
        lambda first_tiles, tile_counts: _JobTiles(data, levels, first_tiles, tile_counts)
    )

    def run_batch(jobs: Any) -> OptimizeResult:
        count = len(jobs.start)
        job_tiles = get_job_tiles(tuple(jobs.first_tile), tuple(jobs.tile_count))
        jobs = host.disable_padding(
            pad_items(jobs._replace(first_tile=np.int32(job_tiles.first_tiles)), width), count
        )
        solver_states, optimizer_states = initialize_states(config, jax.device_put(jobs))
        while not np.asarray(solver_states.done).all():
            u, origin, basis = map(np.asarray, solver_states[:3])
            theta = origin + (basis @ u[..., None])[..., 0]
            columns = np.asarray(
                linearize_tiles(config.model, theta[job_tiles.segment_ids], job_tiles.data)
            )
            demeaned = job_tiles.data._replace(
                X=job_tiles.data.X._replace(demeaned=job_tiles.demean(columns))
            )
            solver_states, optimizer_states = advance_states(
                config, demeaned, jobs, solver_states, optimizer_states
            )
        return trim_items(solver_states.best, count)

    def run_jobs(jobs: DescentJob) -> OptimizeResult:
        batches = split_runs(np.asarray(jobs.tile_count), len(data.Y), width)
        return concatenate_trees([run_batch(select_items(jobs, batch)) for batch in batches])

    return run_jobs
