"""Published results on real data."""

import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose
from locations import KEANE_CSV
from oracles import add_intercept, load_dataset, solve_exactly

import jaxreg

KEANE = pd.read_csv(KEANE_CSV)


@pytest.mark.parametrize(
    ("formula", "expected", "r2"),
    [
        ("lwage ~ educ", {"educ": 0.06399}, 0.0756),
        ("lwage ~ educ + exper + I(exper**2)", {"educ": 0.10468}, 0.1752),
        ("lwage ~ educ + black", {"educ": 0.05432, "black": -0.28357}, None),
        ("lwage ~ educ * black", {"educ": 0.04677, "black": -0.60865, "educ:black": 0.02634}, None),
    ],
)
def test_matches_published_keane_results(formula, expected, r2):
    fit = jaxreg.ols(formula, KEANE[KEANE.year == 87])
    assert fit.nobs == 1241
    assert_allclose(
        [fit.coef[fit.terms.index(t)] for t in expected], [*expected.values()], atol=5e-6
    )
    assert r2 is None or fit.r2 == pytest.approx(r2, abs=5e-5)


def test_matches_reference_on_consumption():
    fit = jaxreg.ols("rcons ~ rdisp", load_dataset("wooldridge", "consump"))
    assert_allclose([fit.coef[1], fit.r2], [0.7943, 0.9987], atol=5e-5)


def test_matches_reference_on_keane_by_person():
    with pytest.warns(jaxreg.JaxregWarning, match="of 1,881 groups") as caught:
        fit = jaxreg.ols("lwage ~ exper", KEANE, by="id")
    assert len(caught) == 1
    assert caught[0].filename == __file__
    for coef, (_, person) in zip(fit.coef, KEANE.groupby("id"), strict=True):
        person = person[person.lwage.notna()]
        if person.exper.nunique() > 1:
            assert_allclose(coef, np.polyfit(person.exper, person.lwage, 1)[::-1], atol=1e-10)
        else:
            assert np.isnan(coef[1])


@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_matches_reference_on_chem97():
    table = jaxreg.ols("score ~ gcsescore", load_dataset("mlmRev", "Chem97"), by="school").glance()
    assert len(table) == 2410
    assert (table["rank"] < 2).sum() == 169
    assert ((table["rank"] == 2) & (table.nobs > 2)).sum() == 2067


@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_matches_reference_on_math_achieve():
    fit = jaxreg.ols("MathAch ~ SES + Sex", load_dataset("nlme", "MathAchieve"), by="School")
    male = fit.coef[:, fit.terms.index("Sex[T.Male]")]
    assert np.isnan(male).sum() == 37
    assert np.nanmean(male) == pytest.approx(1.0545, abs=5e-5)
    assert np.isfinite(fit.coef[:, fit.terms.index("SES")]).all()


def test_matches_reference_on_gapminder():
    data = load_dataset("gapminder", "gapminder")
    fit = jaxreg.ols("lifeExp ~ year + I(year**2)", data, by="country")
    coef, rows = fit.coef[fit.groups == "Zimbabwe"][0], data[data.country == "Zimbabwe"]
    assert coef[2] == pytest.approx(-0.0207793, abs=5e-8)
    assert_allclose(
        coef, solve_exactly(add_intercept(rows.year, rows.year**2), rows.lifeExp), 1e-11
    )
