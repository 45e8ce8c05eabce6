"""Relabelings that may leave a model's values unchanged, and that select one of its equal optima.

A width may be squared, two rates may be exchangeable, and a phase repeats. Each relabeling is only
a proposal: the search fixes the parameters that it moves, refits the others, and compares the RSS.
"""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.kernels.nonlinear.convergence import DescentJob
from jaxreg.kernels.nonlinear.model import Model
from jaxreg.kernels.nonlinear.starts import ParameterScales, get_parameter_quantiles
from jaxreg.runtime.namespace import clip, get_namespace


def _get_signed_parameters(model: Model) -> list[int]:
    assert model.units is not None
    is_located = model.units.get_offset_mask("shift", "base") | model.units.is_logarithm
    return np.flatnonzero(~is_located & ~model.linear).tolist()


def _get_exchangeable_sets(model: Model) -> list[np.ndarray]:
    """Return the sets of nonlinear parameters that share a unit. Sets of locations come last."""
    assert model.units is not None
    units, nonlinear = model.units, np.flatnonzero(~model.linear)
    is_phase = np.isin(np.arange(model.k), [phase.parameter for phase in units.phases])
    is_frequency, is_offset = units.frequency_signs != 0, units.get_offset_mask("shift", "base")
    signatures = np.column_stack([is_offset, is_frequency, units.unit_exponents]).round(6) + 0
    nonlinear = nonlinear[~is_phase[nonlinear]]
    labels = np.unique(signatures[nonlinear], axis=0, return_inverse=True)[1]
    sets = (nonlinear[labels == label] for label in np.unique(labels))
    return [indices for indices in sets if len(indices) > 1]


def count_relabelings(model: Model) -> int:
    assert model.units is not None
    count = len(_get_signed_parameters(model)) + len(_get_exchangeable_sets(model))
    return count + 2 * len(model.units.phases)


def get_reference_parameters(
    model: Model, scales: ParameterScales, jobs: DescentJob
) -> Float[Array, "g k"]:
    """Return the caller's start or, where it is missing, positive ascending parameters."""
    assert model.units is not None
    xp, quantiles = get_namespace(jobs.start), np.linspace(0.4, 0.8, model.k)[None, None]
    defaults = get_parameter_quantiles(model.units, scales, quantiles)[0]
    unscaled = [phase.parameter for phase in model.units.phases if not phase.frequency]
    defaults = xp.where(np.isin(np.arange(model.k), unscaled)[None], 0, defaults)
    return xp.where(xp.isnan(jobs.start) & ~model.linear[None], defaults, jobs.start)


def relabel_signs_and_order(
    model: Model, theta: Float[Any, "g k"], reference: Float[Any, "g k"]
) -> list[Float[Array, "g k"]]:
    """Return `theta` with each sign of `reference`, and then with each set in its order."""
    xp, proposals = get_namespace(theta), []
    for j in _get_signed_parameters(model):
        is_flipped = (np.arange(model.k) == j)[None] & (theta * reference < 0)
        proposals.append(xp.where(is_flipped, -theta, theta))
    for indices in _get_exchangeable_sets(model):
        ranks = xp.argsort(xp.argsort(reference[:, indices], axis=1, stable=True), axis=1)
        ordered = xp.take_along_axis(xp.sort(theta[:, indices], axis=1), ranks, 1)
        has_tie = (xp.diff(xp.sort(reference[:, indices], axis=1)) == 0).any(1, keepdims=True)
        ordered, sources = xp.where(has_tie, theta[:, indices], ordered), np.arange(model.k)
        sources[indices] = model.k + np.arange(len(indices))
        proposals.append(xp.hstack([theta, ordered])[:, sources])
    return proposals


def propose_relabelings(
    model: Model, scales: ParameterScales, jobs: DescentJob, theta: Float[Array, "g k"]
) -> Float[Array, "relabelings g k"]:
    """Return the relabelings of `theta` toward the reference, in the order to try them."""
    assert model.units is not None
    xp, units = get_namespace(theta), model.units
    reference = get_reference_parameters(model, scales, jobs)
    proposals = relabel_signs_and_order(model, theta, reference)
    for index, (j, _, frequency) in enumerate(units.phases, len(units.frequencies)):
        rate, max_rate = scales.get_rate_range(units, index)
        rate = xp.where(rate == max_rate, rate, np.nan)
        if frequency:
            rate = rate * theta[:, frequency.parameter] ** frequency.power
        half_period = np.pi / abs(rate)
        center = clip(
            reference[:, j], jobs.lower[:, j] + half_period, jobs.upper[:, j] - half_period
        )
        # Half a period exchanges the sign of the amplitude.
        amplitudes = [i for row, i in model.hessian_pairs if row == j and model.linear[i]]
        is_negative = ((theta < 0) != (jobs.start < 0))[:, amplitudes[:1]].any(1)
        for phase in (theta[:, j] + half_period * is_negative, theta[:, j]):
            phase = phase - 2 * half_period * xp.rint((phase - center) / (2 * half_period))
            is_moved = (np.arange(model.k) == j)[None] & xp.isfinite(phase)[:, None]
            proposals.append(xp.where(is_moved, phase[:, None], theta))
    return xp.stack(proposals or [theta])


def find_moved(proposal: Any, theta: Any, jobs: DescentJob) -> Bool[Array, "*m g k"]:
    """Return the parameters that `proposal` changes; none if it leaves the bounds."""
    lower, upper = (bound.reshape((1,) * (proposal.ndim - 2) + bound.shape) for bound in jobs[3:5])
    is_feasible = ~((proposal < lower) | (proposal > upper)).any(-1, keepdims=True)
    return (abs(proposal - theta) > 0) & is_feasible


def pin_relabeling(model: Model, jobs: DescentJob, proposal: Any, theta: Any) -> DescentJob:
    """Return jobs that fix the moved parameters. Where none moves, the start is NaN."""
    xp, is_moved = get_namespace(theta), find_moved(proposal, theta, jobs)
    return jobs._replace(
        start=xp.where(is_moved.any(1, keepdims=True) & ~model.linear[None], proposal, np.nan),
        lower=xp.where(is_moved, proposal, jobs.lower),
        upper=xp.where(is_moved, proposal, jobs.upper),
    )
