"""Estimates of the absorbed fixed effects."""

from typing import Any

import numpy as np

from jaxreg.data.within import make_projector
from jaxreg.results.fit import Fit
from jaxreg.results.tables import Table, make_keyed_table


def fixed_effects(fit: Fit) -> dict[str, Table]:
    """Recover the absorbed fixed effects of a fit.

    The first set includes the intercept. In each later set, the first level of each connected
    component (of the graph in which rows link its levels to the first set's) is zero. An effect is
    NaN if it is not estimable, as when it absorbs a regressor.

    Args:
        fit: A fit whose formula has fixed effects after `|`.

    Returns:
        A table for each set, by name, with the `by` columns, the set's columns and `estimate`.

    Raises:
        ValueError: If `fit` has no fixed effects.

    Example:
        >>> from jaxreg import ols
        >>> data = {"x": [0, 1, 2] * 2, "y": [1, 3, 5, 4, 7, 7], "firm": list("aaabbb")}
        >>> fixed_effects(ols("y ~ x | firm", data))["firm"].round(2)
          firm  estimate
        0    a      1.25
        1    b      4.25
    """
    sample, predictor = fit.sample, fit.predictor.get_effects_predictor()
    if predictor is None or predictor.absorption is None:
        raise ValueError("This fit has no fixed effects; name them after | in the formula.")
    groups = [sample.get_group_indices(effect.levels) for effect in sample.effects]
    projector: Any = make_projector(sample) if groups[1:] else None
    first_effects, *other_effects = (effects.copy() for effects in predictor.absorption.effects)
    first_effects += predictor.absorption.means[groups[0]].T
    for j, effects in enumerate(other_effects, 1):
        if sample.effects[j].slope:
            continue
        first_components, components = projector.structure.find_components(0, j)
        baselines = effects[:, np.unique(components, return_index=True)[1]]
        effects -= baselines[:, components]
        first_effects += baselines[:, first_components]

    tables = {}
    for index, columns in enumerate((first_effects, *other_effects)):
        effect, group = sample.effects[index], groups[index]
        X = columns[:-1]
        estimate = columns[-1] - (X * predictor.theta[group].T).sum(0)
        is_estimable = predictor.find_estimable_rows(X, group) & np.isfinite(
            predictor.reference_value[group]
        )
        if effect.slope:  # a slope whose variable is constant in its level
            is_estimable &= projector.totals[index] > 0
        estimates = {"estimate": np.where(is_estimable, estimate, np.nan)}
        tables[effect.name] = make_keyed_table(
            sample.backend, effect.levels.make_key_columns(), estimates
        )
    return tables
