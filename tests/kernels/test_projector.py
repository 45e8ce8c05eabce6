import numpy as np
import pytest
from assertions import assert_allclose

from jaxreg.kernels.fixed_effects.projector import FixedEffectsProjector
from jaxreg.kernels.fixed_effects.structure import EffectLevels, FixedEffectsStructure

ROW_COUNT, LEVEL_COUNTS = 300, (12, 7)


@pytest.fixture
def codes(rng):
    return [rng.integers(count, size=ROW_COUNT) for count in LEVEL_COUNTS]


@pytest.fixture
def structure(codes):
    return FixedEffectsStructure([EffectLevels(c, np.zeros(c.max() + 1, int)) for c in codes], 1)


def residualize_on_dummies(codes, column, weights):
    dummies, root = np.hstack([np.eye(c.max() + 1)[c] for c in codes]), np.sqrt(weights)
    return column - dummies @ np.linalg.lstsq(dummies * root[:, None], column * root)[0]


def test_one_structure_serves_several_weights(rng, codes, structure):
    column = rng.normal(size=ROW_COUNT)
    for weights in rng.uniform(0.1, 5, (2, ROW_COUNT)):
        residuals = column.copy()
        FixedEffectsProjector(structure, weights).demean(residuals)
        assert_allclose(residuals, residualize_on_dummies(codes, column, weights), atol=1e-10)


def test_warm_start_changes_neither_residuals_nor_total_effects(rng, codes, structure):
    column, weights = rng.normal(size=ROW_COUNT), rng.uniform(0.1, 5, ROW_COUNT)
    start = FixedEffectsProjector(structure, None).demean(column.copy()).effects
    residuals = column.copy()
    effects = FixedEffectsProjector(structure, weights).demean(residuals, start).effects
    assert_allclose(residuals, residualize_on_dummies(codes, column, weights), atol=1e-10)
    assert_allclose(effects[0][codes[0]] + effects[1][codes[1]], column - residuals, atol=1e-10)
