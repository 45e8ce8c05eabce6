"""A name in a formula means the column or function that the caller meant."""

import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose

import jaxreg
from jaxreg import ols


def fit_line(x, y):
    return np.polyfit(x, y, 1)[::-1]


def test_column_named_pi_is_required_in_predict(data):
    fit = ols("y ~ I(pi * x)", data.rename(columns={"z": "pi"}))
    assert_allclose(fit.coef, fit_line(data.z * data.x, data.y))
    with pytest.raises(ValueError, match="no column 'pi'"):
        fit.predict({"x": [1.0, 2.0]})


def test_constant_pi_ignores_a_column_of_new_data(data):
    fit = ols("y ~ sin(pi * x)", data)
    assert_allclose(fit.coef, fit_line(np.sin(np.pi * data.x), data.y))
    assert_allclose(fit.predict(data.assign(pi=0)), fit.fitted)


@pytest.mark.parametrize("term", ["pi", "x:pi", "I(`pi` * x)"])
def test_missing_column_named_pi_is_not_the_constant(data, term):
    with pytest.raises(ValueError, match="no column 'pi'"):
        ols(f"y ~ {term}", data)


@pytest.mark.parametrize("name", ["Q", "C", "I", "log", "a b", "\u00b5g"])
def test_dot_excludes_transformed_outcome(data, name):
    frame = data[["x", "y", "z"]].rename(columns={"z": name})
    assert ols(f"log(`{name}`) ~ .", frame).terms == ["Intercept", "x", "y"]


@pytest.mark.parametrize("name", [1, "1", 0, "a.b", "x + y"])
def test_dot_includes_any_column_name(data, name):
    fit = ols("y ~ .", data[["x", "z", "y"]].rename(columns={"z": name}))
    assert fit.terms == ["Intercept", "x", str(name)]
    assert_allclose(fit.coef, ols("y ~ x + z", data).coef)


def test_dot_refuses_names_with_one_spelling(data):
    with pytest.raises(ValueError, match="several columns named '1'"):
        ols("y ~ .", data[["x", "z", "y"]].rename(columns={"z": 1, "x": "1"}))


@pytest.mark.parametrize("term", ["I(`N\u00ba`)", "I(N\u00ba)", "N\u00ba", "{N\u00ba + 0}"])
def test_name_is_not_normalized_to_another_column(data, term):
    fit = ols(f"y ~ {term}", data.rename(columns={"x": "N\u00ba", "z": "No"}))
    assert_allclose(fit.coef, fit_line(data.x, data.y))
    assert "N\u00ba" in fit.terms[1]


def test_nonlinear_formula_keeps_unicode_names(data):
    frame = pd.DataFrame({"y": 3 * data.z**2, "\u00b5g": data.z, "\u03bcg": data.w})
    fit = jaxreg.nls("y ~ \u212a * \u00b5g**2", frame.assign(y=frame.y + data.x), params=["\u212a"])
    assert_allclose(fit.coef, [3 + (data.x * data.z**2).sum() / (data.z**4).sum()])


@pytest.mark.parametrize("term", ["I(z**2)", "np.power(z, 2)"])
def test_user_function_does_not_replace_a_builtin(data, term):
    fit = ols(f"y ~ {term}", data, functions={"power": lambda x, p: x * p})
    assert_allclose(fit.coef, fit_line(data.z**2, data.y))


def test_changed_closure_of_user_function_is_detected(data):
    knot = 0.0
    fit = ols("y ~ hinge(x)", data, functions={"hinge": lambda x: np.maximum(x - knot, 0)})
    knot = 1.0
    with pytest.raises(ValueError, match=r"hinge\(\) gives other values"):
        fit.predict(data)


@pytest.mark.parametrize("option", ["by", "cluster"])
def test_key_in_the_index_gets_a_hint(data, option):
    with pytest.raises(ValueError, match=r"'firm'.*reset_index"):
        ols("y ~ x", data.set_index(["firm", "year"]), **{option: "firm"})


@pytest.mark.parametrize(
    ("call", "refused_option"),
    [
        (lambda d: jaxreg.rolling_ols("y ~ x", d, vcov="CR1"), "cluster="),
        (lambda d: jaxreg.arrays.nls(lambda p, x: p * x, 1.0, d.x, d.y, vcov="CR1"), "cluster="),
        (lambda d: jaxreg.quantreg("y ~ C(x):C(firm)", d), "|"),
        (lambda d: jaxreg.rolling_ols("y ~ C(x):C(firm)", d), "|"),
        (lambda d: jaxreg.cef("y ~ C(x):C(firm)", d), "by="),
        (lambda d: jaxreg.wald(ols("y ~ x", d), "f(x) = 0"), "functions="),
        (
            lambda d: jaxreg.bootstrap(jaxreg.quantreg("y ~ x", d, cluster="d"), method="pairs"),
            "wild",
        ),
    ],
)
def test_message_advises_no_refused_option(data, call, refused_option):
    with pytest.raises(ValueError) as caught:
        call(data)
    assert refused_option not in str(caught.value)
