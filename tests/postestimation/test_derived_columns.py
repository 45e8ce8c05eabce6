"""A column computed from others is detected, and the advised spelling gives the same model."""

import re

import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose

import jaxreg


@pytest.fixture
def workers(rng):
    integers = {"educ": (8, 21), "exper": (0, 41), "union": (0, 2)}
    columns = {name: rng.integers(*limits, 500) for name, limits in integers.items()}
    return pd.DataFrame(columns | {"age": rng.uniform(20, 65, 500), "y": rng.normal(size=500)})


@pytest.mark.parametrize(
    ("compute", "spelling"),
    [
        (lambda a: (a.educ - 12) * a.union, "I(educ - 12):union"),
        (lambda a: (a.exper - 20) * (a.age - 40.5) / 100, "I(exper - 20):I(age - 40.5)"),
        (lambda a: (a.exper - 20) ** 2, "I((exper - 20)**2)"),
        (lambda a: (a.age - 42.25) ** 3, "I((age - 42.25)**3)"),
        (lambda a: a.age**3 - 9 * a.age**2 + 4000 * a.age, "poly(age, 3)"),
        (lambda a: np.maximum(a.educ - 12, 0), "maximum(educ - 12, 0)"),
        (lambda a: np.minimum(a.age, 50), "minimum(age - 50, 0)"),
        (lambda a: np.maximum(a.age - 45, 0) ** 2, "I(maximum(age - 45, 0)**2)"),
        (lambda a: np.round(a.exper**2 / 100), "I(exper**2)"),
        (lambda a: a.exper**2 // 100, "I(exper**2)"),
        (lambda a: np.log(a.age).round(2), "log(age)"),
        (lambda a: np.round(a.age * a.exper / 100), None),
    ],
)
def test_derived_column_is_refused_with_its_spelling(workers, compute, spelling):
    formula = "y ~ educ + exper + union + age + "
    fit = jaxreg.ols(formula + "derived", workers.assign(derived=compute(workers)))
    with pytest.raises(ValueError, match="'derived' is made from") as caught:
        jaxreg.avg_slopes(fit)
    advice = re.search("with (.*) in the formula", str(caught.value))[1]
    assert spelling in (advice, None)
    if not advice.startswith("poly"):  # which replaces the linear term too
        assert_allclose(jaxreg.ols(formula + advice, workers).rss, fit.rss, 3e-3)


def test_related_columns_are_not_refused(workers, rng):
    workers["noisy"] = np.round(workers.exper**2 / 100 + rng.normal(size=500))
    workers["censored"] = np.maximum(workers.age - 40 + 3 * rng.normal(size=500), 0)
    workers["years"] = np.round(workers.age)
    fit = jaxreg.ols("y ~ noisy + exper + censored + age + years", workers)
    assert_allclose(jaxreg.avg_slopes(fit).estimate, fit.coef[1:])
