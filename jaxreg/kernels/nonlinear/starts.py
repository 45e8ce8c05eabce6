"""Starting values: parameter scales inferred from the data, and Latin hypercube draws at them.

Everything accepts NumPy or JAX arrays.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.nonlinear.normal_equations import vmap_tiles
from jaxreg.kernels.nonlinear.spectrum import Spectrum
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.namespace import (
    get_namespace,
    jit_portable,
)
from jaxreg.tracing.dimensional_analysis import DimensionalAnalysis

_NEGATIVE_FRACTION = 0.3  # fraction of draws with a negative sign
_IN_RANGE_FRACTION = 0.6  # fraction of an offset's draws within the range of the data
_KEPT_START_FRACTION = 0.25  # fraction of draws that keep the caller's start
_LOGISTIC_SCALE = 1.3  # of the distribution of log magnitudes
_TYPICAL_PHASE = 16  # magnitude of a periodic function's argument; other arguments are near 1
_MAX_SCALE_RATIO = 30  # a larger ratio to the inferred scale is implausible
_MAX_PHASE_CHANGE = 4 * np.pi  # over the data's range; a longer descent has jumped between minima


class Probes(NamedTuple):
    """Statistics over rows of each operand in `DimensionalAnalysis.probes`, then the outcome.

    The factors of `Model.compute_rates` follow.
    """

    nonzero_count: Float[Array, "*g p"]
    log_sum: Float[Array, "*g p"]  # sum of log|value| over the nonzero values
    low: Float[Array, "*g p"]
    high: Float[Array, "*g p"]


@partial(jit_portable, static_argnums=0)
def compute_probes(model: Model, data: Tile) -> Probes:
    """Evaluate the probes at parameters of one, and reduce them over each problem's rows."""
    probes, segments = vmap_tiles(_summarize_probes, model, data), data.segments
    return Probes(*segments.sum(probes[:2]), -segments.max(-probes.low), segments.max(probes.high))


def _summarize_probes(model: Model, tile: Tile) -> Probes:
    assert model.units is not None

    def summarize_values(values: Array) -> tuple[Array, ...]:
        values = values.astype(tile.Y.dtype)
        valid_mask = jnp.isfinite(values)
        if tile.weights is not None and values.shape[:1] == tile.Y.shape:
            valid_mask &= jnp.expand_dims(tile.weights > 0, range(1, values.ndim))
        nonzero_mask = valid_mask & (values != 0)
        terms = (
            nonzero_mask.astype(values.dtype),
            jnp.log(jnp.where(nonzero_mask, abs(values), 1)),
            jnp.where(valid_mask, values, jnp.inf),
            jnp.where(valid_mask, values, -jnp.inf),
        )
        return lax.reduce(
            terms,
            tuple(np.array([0, 0, np.inf, -np.inf], values.dtype)),
            lambda a, b: (a[0] + b[0], a[1] + b[1], lax.min(a[2], b[2]), lax.max(a[3], b[3])),
            range(values.ndim),
        )

    ones = [jnp.ones((), tile.Y.dtype)] * model.k
    columns = *model.run(ones, tile.X, model.units.probes), tile.Y
    summaries = map(summarize_values, (*columns, *model.compute_rates(tile.X, tile.Y)))
    return Probes(*map(jnp.stack, zip(*summaries, strict=True)))


class ParameterScales(NamedTuple):
    """Per problem, a plausible interval `center +/- half_width` for each `log|theta|`."""

    center: Float[Array, "g k"]
    half_width: Float[Array, "g k"]
    location: Float[Array, "g k"]  # added to a parameter that is a logarithm
    low: Float[Array, "g p"]  # minimum and maximum of each probe
    high: Float[Array, "g p"]

    @staticmethod
    def from_probes(
        units: DimensionalAnalysis, probes: Probes, start: Float[Array, "g k"]
    ) -> "ParameterScales":
        xp, extremes = start.__array_namespace__(), (probes.low, probes.high)
        probes = Probes(*(array[:, : len(units.probes) + 1] for array in probes))
        log_magnitudes = probes.log_sum / xp.maximum(probes.nonzero_count, 1)
        is_varying = probes.high > probes.low
        log_ranges = xp.where(
            is_varying,
            xp.log(xp.where(is_varying, probes.high - probes.low, 1) / 4),
            log_magnitudes,
        )
        log_starts = xp.log(xp.where(abs(start) > 0, abs(start), 1))
        common_term = log_ranges @ units.ranges.T + log_starts @ units.null_projector
        # Data far from zero, such as years, can set the scale by its magnitude or by its range.
        from_magnitudes, from_ranges = (
            log_scales @ units.magnitudes.T + common_term
            for log_scales in (log_magnitudes, log_ranges)
        )
        center = (from_magnitudes + from_ranges) / 2
        half_width = (
            abs(from_magnitudes - from_ranges) / 2 + 4 * units.null_projector.diagonal()[None]
        )
        arrays = center, half_width, log_magnitudes @ units.locations.T, *extremes
        return ParameterScales(*(array.astype(start.dtype) for array in arrays))

    def get_rate_range(self, units: DimensionalAnalysis, index: int) -> tuple[Any, Any]:
        """Return the minimum and maximum of column `index` of `Model.compute_rates`."""
        column = len(units.probes) + 1 + index
        return self.low[:, column], self.high[:, column]

    def get_typical_sizes(self, units: DimensionalAnalysis) -> Float[Array, "g k"]:
        """Return `size`, with a phase as large as the term that it offsets before it is wrapped."""
        xp, size = get_namespace(self.center), self.size
        for offset in units.offsets:
            if any(phase.parameter == offset.parameter for phase in units.phases):
                low, high = self.low[:, offset.probe, None], self.high[:, offset.probe, None]
                is_phase = (np.arange(size.shape[1]) == offset.parameter)[None] & (high > low)
                size = xp.where(is_phase, size * (1 + 2 * abs(low + high) / (high - low)), size)
        return size

    @property
    def size(self) -> Float[Array, "g k"]:
        return self.center.__array_namespace__().exp(self.center)


@cache
def _get_latin_hypercubes(count: int, k: int) -> Float[np.ndarray, "2 count 1 k"]:
    """Return two deterministic Latin hypercube samples in (0, 1)."""
    ranks = np.random.default_rng(0).random((2, count, 1, k)).argsort(1)
    return (ranks + 0.5) / count


def _iterate_offset_ranges(units: DimensionalAnalysis, scales: ParameterScales, theta: Any) -> Any:
    """Yield each offset with the midpoint and half-width of the range that the data implies."""
    xp = theta.__array_namespace__()
    for offset in units.offsets:
        low, high, multiplier = (
            a[None, :, i, None]
            for a, i in (
                (scales.low, offset.probe),
                (scales.high, offset.probe),
                (scales.low, offset.multiplier),
            )
        )
        half_range = xp.where(high > low, high - low, abs(high)) / 2
        if offset.kind == "base":
            yield offset, offset.coefficient / multiplier, abs(1 / (half_range * multiplier))
            continue
        factor = offset.coefficient / (multiplier if offset.kind == "shift" else 1)
        for i, power in offset.powers.items():
            factor = factor * theta[..., i, None] ** power
        yield offset, factor * (low + high) / 2, abs(factor * half_range)


def get_parameter_quantiles(
    units: DimensionalAnalysis, scales: ParameterScales, u: Float[np.ndarray, "m 1 k"]
) -> Any:
    """Map uniforms `u` to parameters: a sign and a magnitude, or a position in the data range."""
    xp, k = scales.center.__array_namespace__(), u.shape[-1]
    is_negative = u < _NEGATIVE_FRACTION
    v = np.where(
        is_negative, 1 - u / _NEGATIVE_FRACTION, (u - _NEGATIVE_FRACTION) / (1 - _NEGATIVE_FRACTION)
    )
    v = v.clip(1e-4, 1 - 1e-4)
    log_magnitudes = (
        scales.center[None]
        + scales.half_width[None] * (2 * v - 1)
        + _LOGISTIC_SCALE * np.log(v / (1 - v))
    )
    theta = xp.exp(
        log_magnitudes + units.frequency_signs[None, None] * np.log(_TYPICAL_PHASE)
    ) * np.where(is_negative, -1, 1)

    position = (2 * u - 1) / _IN_RANGE_FRACTION
    excess = (abs(position) - 1) / (1 / _IN_RANGE_FRACTION - 1)  # maps to 0.01 to 10 ranges outside
    position = np.where(excess > 0, np.sign(position) * (1 + 0.02 * 1000.0**excess), position)
    for offset, midpoint, half_range in _iterate_offset_ranges(units, scales, theta):
        offset_values = (
            theta * xp.exp(midpoint) if offset.kind == "gain" else midpoint + half_range * position
        )
        theta = xp.where(np.arange(k)[None, None] == offset.parameter, offset_values, theta)
    return (theta + scales.location[None]).astype(scales.center.dtype)


def draw_starts(
    model: Model,
    scales: ParameterScales,
    spectra: list[Spectrum],
    start_count: int,
    jobs: Any,
    *,
    is_central: bool = False,
) -> Any:
    """`(count, g, k)` starts within the bounds, with NaN for the linear parameters.

    With `is_central`, they are positive and offsets lie within the data.
    """
    assert model.units is not None
    start, lower, upper = jobs.start, jobs.lower[None], jobs.upper[None]
    xp, (u, keep_uniforms) = (
        start.__array_namespace__(),
        _get_latin_hypercubes(start_count, model.k),
    )
    is_offset = model.units.get_offset_mask("shift", "base")
    low, high = np.where(
        is_offset, 0.5 + _IN_RANGE_FRACTION * np.array([[-0.5], [0.5]]), [[0.45], [0.97]]
    )
    theta = get_parameter_quantiles(
        model.units, scales, low + (high - low) * u if is_central else u
    )
    for (j, _, power), spectrum in zip(model.units.frequencies, spectra, strict=True):
        draws = spectrum.draw_frequencies(u[..., j])[..., None] ** power
        theta = xp.where((np.arange(model.k) == j)[None, None] & xp.isfinite(draws), draws, theta)

    def is_within_bounds(theta: Any) -> Any:
        return (theta > lower) & (theta < upper)

    shifted = xp.where(lower > -np.inf, lower + abs(theta), upper - abs(theta))
    uniform_draws = lower + (upper - lower) * u
    theta = xp.where(
        is_within_bounds(theta), theta, xp.where(is_within_bounds(shifted), shifted, uniform_draws)
    )
    if model.k - model.linear_count > 1:
        theta = xp.where(
            (keep_uniforms < _KEPT_START_FRACTION) & ~xp.isnan(start)[None], start[None], theta
        )
    return xp.where(model.linear[None, None], np.nan, theta).astype(start.dtype)


def is_out_of_scale(
    model: Model, scales: ParameterScales, start: Any, theta: Any
) -> Bool[Array, " g"]:
    """Return whether `theta` is far from the inferred scales, or too far from `start` to trust."""
    assert model.units is not None
    xp, size = start.__array_namespace__(), scales.size
    start, theta = start - scales.location, theta - scales.location
    max_ratio = (
        _MAX_SCALE_RATIO
        * xp.exp(scales.half_width)
        * _TYPICAL_PHASE ** abs(model.units.frequency_signs)[None]
    )
    is_tiny = (abs(theta) < size / max_ratio) & (theta != 0) & ~model.units.is_logarithm[None]
    is_outlier = (abs(theta) > size * max_ratio) | is_tiny
    smaller_magnitude = xp.where(start * theta == 0, size, xp.minimum(abs(start), abs(theta)))
    is_outlier |= abs(theta - start) > 10 * smaller_magnitude
    for offset, midpoint, half_range in _iterate_offset_ranges(model.units, scales, theta[None]):
        if offset.kind != "gain":
            is_offset_outlier = (abs(theta - midpoint[0]) > _MAX_SCALE_RATIO * half_range[0]) | (
                abs(theta - start) > half_range[0]
            )
            is_outlier = xp.where(
                np.arange(model.k)[None] == offset.parameter, is_offset_outlier, is_outlier
            )
    is_implausible = (is_outlier & ~model.linear[None]).any(1)
    for index, (j, _, power) in enumerate(model.units.frequencies):
        low, high = scales.get_rate_range(model.units, index)
        phase_change = abs(abs(theta[:, j]) ** power - abs(start[:, j]) ** power) * (high - low)
        is_implausible |= phase_change > _MAX_PHASE_CHANGE
    return is_implausible
