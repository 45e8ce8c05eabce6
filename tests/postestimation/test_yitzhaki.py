"""Yitzhaki's decomposition of the OLS slope into weighted CEF slopes."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose
from locations import KEANE_CSV
from oracles import load_dataset

import jaxreg
from jaxreg import avg_slopes, cef, yitzhaki


@pytest.fixture(scope="module")
def keane():
    return pd.read_csv(KEANE_CSV).query("year == 87")


def test_steps_average_to_ols_on_keane(keane):
    result = yitzhaki("lwage ~ educ", keane)
    table = result.tidy().set_index("value")
    assert result.estimate == pytest.approx(0.06399, abs=5e-6)
    assert_allclose(
        result.estimate, smf.ols("lwage ~ educ", keane).fit().params["educ"], rtol=1e-12
    )
    assert (table.weight.idxmax(), table.weight.max()) == (13, pytest.approx(0.172, abs=5e-4))


def test_steps_within_cells_average_to_ols_with_cell_dummies(keane):
    within = yitzhaki("lwage ~ educ", keane, cells=["black", "exper"])
    expected = smf.ols("lwage ~ educ + C(black):C(exper)", keane).fit().params["educ"]
    assert_allclose(within.estimate, expected, rtol=1e-11)
    assert list(within.tidy()) == ["black", "exper", "value", "slope", "weight"]


def test_estimate_matches_reference_on_cps1988():
    data = load_dataset("AER", "CPS1988")
    assert yitzhaki("log(wage) ~ education", data).estimate == pytest.approx(0.0759363, abs=5e-8)


def test_weights_match_formula_for_unevenly_spaced_values(data):
    s = data.g**2
    values = np.unique(s)
    weights = [
        (s[s >= v].mean() - s[s < v].mean()) * (s >= v).mean() * (s < v).mean() for v in values[1:]
    ]
    weights = weights * np.diff(values)
    assert_allclose(yitzhaki("y ~ I(g**2)", data).weight, weights / weights.sum())


def test_continuous_regressor_with_large_offset_equals_wls(data):
    result = yitzhaki("y ~ x", data.assign(x=data.x + 1.7e9), cells="c", weights="w")
    expected = (
        smf.wls("y ~ x + c", data.assign(x=data.x + 1.7e9 - 1.7e9), weights=data.w)
        .fit()
        .params["x"]
    )
    assert_allclose(result.estimate, expected, rtol=1e-10)


def test_regressor_constant_within_cells_raises(data):
    with pytest.raises(ValueError, match="does not vary within"):
        yitzhaki("y ~ g", data, cells="g")


def test_weighted_derivative_of_fitted_cef_equals_ols(keane):
    result = yitzhaki("lwage ~ educ", keane)
    cubic = jaxreg.ols("lwage ~ poly(educ, 3)", keane)
    cells = cef("lwage ~ educ", keane, "cells", vcov="iid")
    for fit in (cubic, cells):
        table = result.compare(fit)
        assert_allclose(table.estimate[:2], result.estimate, rtol=1e-10)
        assert_allclose(table.iloc[2, 1:].astype(float), avg_slopes(fit).iloc[0, 2:].astype(float))


def test_comparison_with_fit_on_different_rows_raises(keane):
    result = yitzhaki("lwage ~ educ", keane)
    with pytest.raises(ValueError, match="same rows"):
        result.compare(jaxreg.ols("lwage ~ poly(educ, 3)", keane[5:]))
