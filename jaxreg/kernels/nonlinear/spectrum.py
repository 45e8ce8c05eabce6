"""Starts for a frequency, and the limit above which it is an alias. Both come from FFTs.

The RSS has a local minimum for every number of cycles, so random starts alone miss a high
frequency. The peaks of the outcome's periodogram find it at any number of rows. The first strong
peak of the sampling times' own spectrum is the sampling frequency, also if the times are rounded or
have gaps, and half of it is the Nyquist limit.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.nonlinear.normal_equations import vmap_tiles
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.namespace import get_namespace, jit_portable

_BINS_PER_CYCLE = 4  # by zero padding
_CELLS_PER_CYCLE = 4  # at the highest frequency that is read
_MAX_CYCLES_PER_ROW = 4
_MAX_GRID_SIZE = 1 << 24
_MIN_WINDOW_PEAK = 0.8  # below this, an alias loses over a third of the signal's variance
_PEAK_COUNT = 4  # below the limit, and as many anywhere
_UNIFORM_FRACTION = 0.5  # of the draws; the others lie on peaks
# An alias must beat a frequency below the limit by this likelihood ratio statistic.
_ALIAS_STATISTIC = 16


class Spectrum(NamedTuple):
    """Angular frequencies of each problem. They are not finite if its times do not vary."""

    limit: Float[Array, " g"]
    peaks: Float[Array, "g peaks"]
    resolution: Float[Array, " g"]  # one cycle over the range of the times
    row_count: Float[Array, " g"]

    def draw_frequencies(self, u: Float[np.ndarray, "m 1"]) -> Float[Array, "m g"]:
        """Map uniforms to an even grid up to the limit, and to the neighborhoods of the peaks."""
        xp = get_namespace(self.limit)
        # A quarter are halved, for a model whose second harmonic is the strongest.
        cells, jitter = np.divmod(u / (1 - _UNIFORM_FRACTION) % 1 * 8 * _PEAK_COUNT, 1)
        harmonics, indices = np.divmod(cells.astype(int), 2 * _PEAK_COUNT)
        near_peaks = self.peaks.T[indices[:, 0]] + self.resolution[None] * (jitter - 0.5)
        return xp.where(
            u < _UNIFORM_FRACTION,
            self.limit[None] * u / _UNIFORM_FRACTION,
            abs(near_peaks) / np.where(harmonics == 0, 2, 1),
        )

    def compute_penalty(
        self, frequency: Float[Array, "m g"], start: Float[Array, " g"], parameter_count: int
    ) -> Float[Array, "m g"]:
        """Return a factor for the RSS, which is 1 below the limit or if `start` is above it."""
        xp = get_namespace(frequency)
        is_alias = (abs(frequency) > self.limit[None]) & ~(abs(start) > self.limit)[None]
        factor = xp.exp(_ALIAS_STATISTIC / xp.maximum(self.row_count - parameter_count, 1))
        return xp.where(is_alias, factor[None], 1)


def get_grid_size(row_count: Any) -> Any:
    """Return the FFT length for problems of `row_count` rows."""
    size = _BINS_PER_CYCLE * _CELLS_PER_CYCLE * _MAX_CYCLES_PER_ROW * np.maximum(row_count, 4)
    return np.minimum(2 ** np.ceil(np.log2(size)).astype(int), _MAX_GRID_SIZE)


@partial(jit_portable, static_argnums=0)
def compute_times(model: Model, data: Tile) -> list[Float[Array, "t r"]]:
    """Return the data that each frequency multiplies."""
    assert model.units is not None
    return vmap_tiles(_compute_rates, model, data)[: len(model.units.frequencies)]


def _compute_rates(model: Model, tile: Tile) -> list[Array]:
    return model.compute_rates(tile.X, tile.Y)


def compute_spectrum(
    tiles: Tile, problems: Int[Any, " t"], low: Any, high: Any, size: int
) -> Spectrum:
    """Analyze the outcomes against the times in `tiles.X`, whose range is `low` to `high`.

    `problems` has each tile's problem, or -1 for none.
    """
    xp, count = get_namespace(tiles.Y), len(low)
    position = (tiles.X - low[problems, None]) / (high - low)[problems, None]
    is_used = xp.isfinite(position + tiles.Y) & (problems >= 0)[:, None]
    is_used &= True if tiles.weights is None else tiles.weights > 0
    cells = xp.rint(xp.where(is_used, position, 0) * (size // _BINS_PER_CYCLE)).astype(np.int32)
    cells = (cells + xp.maximum(problems, 0)[:, None] * size).ravel()
    length = {"minlength" if xp is np else "length": count * size}
    counts, totals = (
        xp.bincount(cells, xp.where(is_used, values, 0).ravel(), **length).reshape(count, size)
        for values in (xp.ones_like(tiles.Y), tiles.Y)
    )
    row_count, ramp = counts.sum(1, keepdims=True), xp.arange(size, dtype=counts.dtype)[None]
    ramp = ramp - (counts * ramp).sum(1, keepdims=True) / row_count
    for trend in (1, ramp):
        coefficient = (totals * trend).sum(1) / (counts * trend * trend).sum(1)
        totals = totals - counts * trend * coefficient[:, None]
    bins = np.arange(size // _CELLS_PER_CYCLE)[None]
    window, amplitude = (abs(xp.fft.rfft(a)[:, : bins.size]) for a in (counts / row_count, totals))

    # An even grid has at least a cycle per distinct time, which may be a few near replicates.
    distinct_count = (counts > 0).sum(1)
    is_sampling_peak = (window > _MIN_WINDOW_PEAK) & (
        bins >= xp.maximum(distinct_count, 4)[:, None]
    )
    limit = xp.where(
        is_sampling_peak.any(1),
        (is_sampling_peak.argmax(1) + 1) / 2,
        _BINS_PER_CYCLE * distinct_count,  # irregular times resolve more than their mean spacing
    )
    is_peak = (amplitude >= xp.roll(amplitude, 1, 1)) & (amplitude > xp.roll(amplitude, -1, 1))
    heights, peaks = xp.where(is_peak, -amplitude, 0), []
    for candidates in (xp.where(bins <= limit[:, None], heights, 1), heights):
        peaks.append(xp.argpartition(candidates, _PEAK_COUNT, axis=1)[:, :_PEAK_COUNT])
    resolution = 2 * np.pi / (high - low)
    spacing = resolution / _BINS_PER_CYCLE
    fields = limit * spacing, xp.hstack(peaks) * spacing[:, None], resolution, row_count[:, 0]
    return Spectrum(*(field.astype(tiles.Y.dtype) for field in fields))
