import numpy as np
import pytest
import statsmodels.api as sm
from assertions import assert_allclose
from oracles import add_intercept

from jaxreg import influence, ols

ignore_warnings = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")


@ignore_warnings
@pytest.mark.parametrize("effects", ["", "| c"])
def test_influence_equals_refitting(data, effects):
    data = data[:60].assign(lone=np.arange(60) == 5)
    data.loc[0, "x"], data.loc[1, "c"] = np.nan, "alone"
    formula = f"y ~ x + lone {effects}"
    result = influence(ols(formula, data, by="d", weights="w"))
    assert np.isnan([*result.coef[0], result.leverage[0]]).all()
    assert result.leverage[5] == 1
    for i in range(1, 12):
        refit = ols(formula, data[data.d == data.d[i]].drop(i), weights="w")
        assert_allclose(result.coef[i], refit.coef, rtol=1e-9, equal_nan=True)


@pytest.mark.parametrize("formula", ["y ~ x + z + c", "y ~ x + z | c"])
def test_leverage_and_cooks_distance_equal_statsmodels(data, formula):
    root = np.sqrt(data.w.to_numpy())
    X = add_intercept(data.x, data.z, data.c == "b", data.c == "c") * root[:, None]
    expected = sm.OLS(data.y * root, X).fit().get_influence()
    table = influence(ols(formula, data, weights="w")).tidy()
    assert_allclose(table.T, [expected.hat_matrix_diag, expected.cooks_distance[0]], rtol=1e-9)
