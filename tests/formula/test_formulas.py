"""Formulas, with formulaic's own matrices as the oracle."""

import formulaic
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose
from oracles import add_intercept, assert_same_fit, fit_statsmodels

from jaxreg import JaxregWarning, ols
from jaxreg.data.model_spec import ColumnRoles
from jaxreg.estimators.least_squares import read_model


def read_design(formula, data):
    return read_model(formula, data, ColumnRoles.from_arguments(), None)[0]


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "x + np.log(z) + I(x**2) + I(z**-1.5) + {x / z} + exp(-x)",
        "c * x + d",
        "0 + c + d",
        "c:d",
        "0 + c:d:x + c",
        "x:c:d + c:d:C(g)",
        "(x + c + d)**3",
        "c / x - 1",
        "C(year) + C(x > 0)",
        "C(c, contr.treatment('b')):d + C(g, Treatment(reference=2))",
        "C(c, contr.sum) * C(g, contr.helmert) + C(year, contr.poly)",
        "C(c, levels=['c', 'a', 'b'])",
        "center(x) * scale(z) + I(center(log(z))**2) + scale(x, ddof=0)",
        "poly(x, 4) + poly(z, degree=2):c",
        "poly(z, 3, raw=True)",
        "bs(x, df=6) + bs(z, knots=[1.5, 2], degree=1):d",
        "0 + bs(z, df=5, include_intercept=True)",
        "bs(z, df=5, include_intercept=True) + bs(x, df=4, degree=0)",
        "bs(z, df=6, lower_bound=1.2, upper_bound=2.9, extrapolation='extend')",
        "bs(z, df=4, lower_bound=1.5, upper_bound=2.5, extrapolation='extend')",
        "np.where(x > 0, z, -1) + I((x > 0) & (c == 'a')) + I(d != 'u') + np.sin(2 * np.pi * x)",
    ],
)
def test_names_and_columns_equal_formulaic(x64, data, terms):
    sample, expected = read_design(f"y ~ {terms}", data), formulaic.model_matrix(terms, data)
    assert sample.design.names == list(expected.columns)
    for xp in (np, jnp):
        blocks = sample.design.compute_blocks(sample.rows.values, xp)
        matrix = np.vstack([np.broadcast_to(block, (len(block), len(data))) for block in blocks])
        assert_allclose(matrix.T, expected.to_numpy(float), atol=1e-12)


def test_dot_leaves_out_columns_with_other_roles(data):
    fit = ols("y ~ .", data[["x", "y", "z", "w", "g"]], by="g", weights="w")
    assert fit.terms == ["Intercept", "x", "z"]


def test_non_string_column_names_are_handled(data):
    fit = ols("y ~ .", data[["y", "x", "z"]].rename(columns={"z": 2020}))
    assert fit.terms == ["Intercept", "x", "2020"]


def test_spline_accepts_a_single_knot(data):
    assert_same_fit(
        ols("y ~ bs(x, knots=0, degree=1)", data), ols("y ~ bs(x, knots=[0], degree=1)", data)
    )


def test_small_integers_do_not_overflow(data, rng):
    data["k"], data["m"] = rng.integers(90_000, size=(2, len(data)), dtype=np.int32)
    formula = "y ~ I(k**2) + k:m"
    assert_same_fit(ols(formula, data), ols(formula, data.astype({"k": float, "m": float})), 0)


def test_user_functions_are_evaluated(data):
    fit = ols(
        "y ~ hinge(x, at=0.5) + z", data, functions={"hinge": lambda x, at: jnp.maximum(x - at, 0)}
    )
    expected = fit_statsmodels(add_intercept(np.maximum(data.x - 0.5, 0), data.z), data.y)
    assert_allclose(fit.coef, expected.params, rtol=1e-11)
    assert_allclose(fit.predict(data), expected.fittedvalues, rtol=1e-10)


@pytest.mark.parametrize("function", [lambda x: x - x.mean(), np.cumsum, np.sort, np.mean])
def test_functions_of_other_rows_are_refused(data, function):
    with pytest.raises(ValueError, match=r"other rows|one value per row"):
        ols("y ~ f(x)", data, functions={"f": function})


def test_condition_does_not_hide_nan(data):
    with pytest.warns(JaxregWarning, match="not finite"):
        assert ols("y ~ z + I(log(x) > 0)", data).nobs == (data.x > 0).sum()
    assert ols("y ~ z + where(x > 0, log(x), center(z))", data).nobs == len(data)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ x + x^2", r"I\(x\*\*2\)"),
        ("y ~ x + x*x", r"I\(x\*\*2\)"),
        ("y ~ x + (x)**2", r"I\(x\*\*2\)"),
        ("y ~ log(z)**2", r"I\(log\(z\)\*\*2\)"),
        ("y ~ x + z:x**2", r"I\(x\*\*2\)"),
        ("y ~ I(x^2)", r"I\(x\*\*2\)"),
        ("y ~ I(x > 0 & g == 1)", r"write \(a > 1\) &"),
        ("y ~ 1/x", r"I\(1/x\)"),
        ("y ~ 2*x", r"I\(2\*x\)"),
        ("y ~ I(x - x.mean())", r"center\(x\)"),
        ("y ~ I(x - np.mean(x))", r"center\(x\)"),
        ("y - z ~ x", "one outcome"),
        ("y/z ~ x", "one outcome"),
        ("x + z", "needs an outcome"),
        ("", "needs an outcome"),
        ("y ~ x +", "Cannot read"),
        ("y ~ 0", "no regressors"),
        ("y ~ yaer", "no column 'yaer'. Did you mean 'year'"),
        ("y ~ log(z, 2)", "takes 1 argument"),
        ("y ~ log(c)", "'c' holds text"),
        ("c ~ x", "'c' holds text"),
        ("y ~ log(poly(x, 2))", "cannot be nested"),
        ("poly(y, 2) ~ x", "one column"),
        ("y ~ poly(g, 4)", "number of distinct values"),
        ("y ~ bs(x, df=1)", "df must be"),
        ("y ~ scale(x, bad=1)", "bad"),
        ("y ~ C(c, contr.treatment('q'))", "'q'"),
        ("y ~ C(c, levels=['a'])", "lacks 'b'"),
        ("y ~ __import__('os').getcwd()", "Cannot read"),
        ("y ~ I(__import__('os').getcwd())", "not arithmetic"),
        ("y ~ np.load('file')", "not a function"),
        ("y ~ I(x[0])", "not arithmetic"),
        ("y ~ I(lambda: 1)", "not arithmetic"),
    ],
)
def test_formula_errors_name_the_remedy(data, formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ols(formula, data)


def test_design_too_large_is_refused(rng):
    data = {"y": rng.normal(size=1_000_000), "id": np.arange(1_000_000)}
    with pytest.raises(ValueError, match=r"1,000,000 columns.*\| id"):
        ols("y ~ C(id)", data)
    with pytest.raises(ValueError, match="GB"):
        ols("y ~ C(id % 100)", data, by="id")
