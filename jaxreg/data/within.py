"""The within transformation of a sample's design and outcome."""

__lazy_modules__ = ["jaxreg.kernels.fixed_effects.device"]

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxreg.data.sample import Sample
from jaxreg.data.variables import make_row_slices
from jaxreg.kernels.fixed_effects.device import find_effects_on_device
from jaxreg.kernels.fixed_effects.projector import FixedEffectsProjector
from jaxreg.kernels.fixed_effects.structure import EffectLevels, FixedEffectsStructure
from jaxreg.kernels.fixed_effects.within import WithinTransform, absorb_columns
from jaxreg.runtime import devices
from jaxreg.runtime.buffers import allocate_aligned
from jaxreg.runtime.threads import map_in_threads


def list_effect_levels(sample: Sample) -> list[EffectLevels]:
    """Return the sets of fixed effects in the kept rows of `sample`."""
    kept, rows, effect_sets = sample.kept_rows, sample.rows, []
    for index, (effect, codes) in enumerate(zip(sample.effects, rows.levels, strict=True)):
        group = np.zeros(len(effect.levels), np.intp)
        if rows.group is not None:
            group[codes[kept]] = rows.group[kept]
        values = None if effect.slope is None else rows.slopes[index][kept]
        effect_sets.append(EffectLevels(codes[kept], group, values, effect.parent))
    return effect_sets


def make_projector(sample: Sample) -> FixedEffectsProjector:
    """Build the fixed-effects projector for the kept rows of `sample`."""
    kept, effect_sets = sample.kept_rows, list_effect_levels(sample)
    weights = None if sample.weights is None else sample.weights[kept].astype(np.float64)
    return FixedEffectsProjector(FixedEffectsStructure(effect_sets, sample.group_count), weights)


def absorb_effects(sample: Sample) -> WithinTransform:
    """Demean the regressors and outcome of `sample`."""
    n, p = len(sample.keep), len(sample.design.names) + 1
    kept: Any = slice(None) if sample.keep.all() else np.flatnonzero(sample.keep)
    columns = allocate_aligned((p, n), np.float64)
    jobs: list[Callable[[], Any]] = [partial(make_projector, sample)]
    jobs += [partial(sample.write, rows, columns[:, rows]) for rows in make_row_slices(n, p)]
    projector, *_ = map_in_threads(lambda job: job(), jobs)
    # An accelerator iterates; the host then only checks the rows, or finishes a slow case.
    uses_device = devices.is_accelerated() and len(sample.effects) > 1 and not sample.rows.slopes
    find_starts = partial(find_effects_on_device, projector) if uses_device else None
    return absorb_columns(projector, columns, kept, list(sample.clusters.values()), find_starts)
