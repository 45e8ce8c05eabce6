import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from assertions import assert_allclose
from locations import KEANE_CSV
from oracles import add_intercept
from scipy import stats

import jaxreg
from jaxreg import JaxregWarning, ols, wald

KEANE = pd.read_csv(KEANE_CSV)


MINCER = "lwage ~ educ + exper + I(exper**2)"


@pytest.mark.parametrize(
    ("text", "matrix", "null"),
    [
        ("x + log(z) = 1", [[0, 1, 1, 0, 0]], [1]),
        ("x = 2*log( z ), d[T.v] == 0.1", [[0, 1, -2, 0, 0], [0, 0, 0, 1, 0]], [0, 0.1]),
        (["x:d[T.v] = `d[T.v]` = 0"], [[0, 0, 0, 0, 1], [0, 0, 0, 1, 0]], [0, 0]),
        ("Intercept", [[1, 0, 0, 0, 0]], [0]),
    ],
)
def test_linear_restrictions_equal_statsmodels(data, text, matrix, null):
    result = wald(ols("y ~ x + log(z) + d + x:d", data, by="g", df="conventional"), text)
    rows = data[data.g == 2]
    v = rows.d == "v"
    X = add_intercept(rows.x, np.log(rows.z), v, rows.x * v)
    fit = sm.OLS(rows.y.to_numpy(), X).fit(cov_type="HC3", use_t=True)
    joint, item = fit.f_test((matrix, null)), fit.t_test((matrix, null))
    assert_allclose(
        result.glance().loc[2, ["statistic", "p_value"]], [joint.fvalue, joint.pvalue], 1e-8
    )
    table = result.tidy().query("g == 2")
    assert_allclose(table.p_value, item.pvalue, rtol=1e-8)
    assert_allclose(table[["conf_low", "conf_high"]], item.conf_int(), rtol=1e-8)


def test_parabola_vertex_error_matches_the_delta_method():
    fit = ols(MINCER, KEANE, df="conventional")
    result = wald(fit, "-exper / (2 * I(exper**2)) = 10")
    b, c = fit.coef[2:]
    gradient = np.array([-1 / (2 * c), b / (2 * c**2)])
    peak, se = -b / (2 * c), np.sqrt(gradient @ fit.vcov[2:, 2:] @ gradient)
    assert_allclose(
        [*result.estimate, *result.se, result.statistic], [peak, se, ((peak - 10) / se) ** 2]
    )
    assert "F(1, 6029)" in repr(result)


def test_untestable_restrictions_give_nan(data):
    with pytest.warns(JaxregWarning):
        fit = ols("y ~ x + I(2*x) + z", data)
    assert wald(fit, "z = 0").p_value == pytest.approx(fit.tidy().p_value[3])
    for text in ("x = 0, z = 0", "z = 0, 2 * z = 0", "z - z"):
        with pytest.warns(JaxregWarning, match="test is NaN"):
            assert np.isnan(wald(fit, text).p_value)


@pytest.mark.parametrize(
    "text",
    [
        "w = 0",
        "x > 0",
        "x >= 0",
        "1 = 2",
        "x = ",
        "x.real",
        "open(x)",
        "x = 'a'",
        "x^2 = 1",
        "_1 = 0",
        "x = _7",
    ],
)
def test_malformed_restrictions_raise(data, text):
    with pytest.raises(ValueError, match=r"restriction|no coefficient"):
        wald(ols("y ~ x + z", data), text)


def test_estimable_contrast_does_not_depend_on_the_baseline(data):
    """Group 1 lacks the baseline level, and group 2 has one row of it."""
    data = data[
        (data.c != "a")
        | data.g.isin([0, 3])
        | (data.index == data.query("g == 2 and c == 'a'").index[0])
    ]
    with pytest.warns(jaxreg.JaxregWarning):
        fit = jaxreg.ols("y ~ c + x", data, by="g")
        other = jaxreg.ols("y ~ C(c, contr.treatment('c')) + x", data, by="g")
    test = jaxreg.wald(fit, "c[T.b] - c[T.c]")
    assert_allclose(
        [test.estimate[:, 0], test.se[:, 0], test.df[:, 0]],
        [other.coef[:, 2], other.se[:, 2], other.df[:, 2]],
    )
    for text in ("c[T.b] + c[T.c]", "c[T.b] - c[T.c] + c[T.c]**2", "x + c[T.b] * c[T.c]"):
        with pytest.warns(jaxreg.JaxregWarning, match="not estimable"):
            assert np.isnan(jaxreg.wald(fit, text).estimate[:, 0]).tolist() == [
                False,
                True,
                False,
                False,
            ]


def test_joint_test_with_equal_clusters_is_hotellings(rng):
    """If all clusters have one design, each gives an independent estimate of the coefficients."""
    X, y = rng.normal(size=(6, 2)), rng.normal(size=(9, 6))
    data = {
        "x": np.tile(X[:, 0], 9),
        "z": np.tile(X[:, 1], 9),
        "y": y.ravel(),
        "unit": np.arange(54) // 6,
    }
    test = jaxreg.wald(jaxreg.ols("y ~ x + z", data, cluster="unit"), "x = z = 0")
    estimates = np.linalg.lstsq(np.column_stack([X, np.ones(6)]), y.T)[0][:2]
    t_squared = 9 * estimates.mean(1) @ np.linalg.solve(np.cov(estimates), estimates.mean(1))
    assert_allclose([test.df_resid, test.scale], [7, 7 / 8])
    assert_allclose(
        test.p_value, stats.f.sf(t_squared * 7 / 16 * 51 / 53, 2, 7)
    )  # CR1 has (n - 1) / (n - k)


def test_five_restrictions_on_ten_clusters_keep_the_level(rng):
    data = dict(zip("abcdey", rng.normal(size=(6, 200_000)), strict=True))
    data |= {"g": np.arange(200_000) // 100, "unit": np.arange(200_000) // 10}
    fit = jaxreg.ols("y ~ a + b + c + d + e", data, by="g", cluster="unit")
    assert 0.03 < (jaxreg.wald(fit, list("abcde")).p_value < 0.05).mean() < 0.07
