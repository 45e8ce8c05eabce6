"""`fit[key]` equals the fit of that group's rows, and maketables reads it."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose

import jaxreg

MODELS = {
    "ols": partial(jaxreg.ols, "y ~ x + c", weights="w"),
    "effects": partial(jaxreg.ols, "y ~ x | firm[z] + c", cluster="year"),
    "iv": partial(jaxreg.iv, "y ~ z | c | x ~ u"),
    "glm": partial(jaxreg.glm, "I(y > 2) ~ x | firm", family="poisson"),
    "nls": partial(jaxreg.nls, "y ~ a + b*exp(r*x)", start={"a": -9, "b": 9, "r": 0.2}),
    "quantreg": partial(jaxreg.quantreg, "y ~ x"),
    "ridge": partial(jaxreg.ridge, "y ~ x + z"),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_group_equals_the_fit_of_its_rows(data, rng, model):
    data = data.assign(u=data.x + rng.normal(0, 0.3, len(data)), y=data.y + np.exp(data.x / 2))
    data.loc[::19, "x"] = np.nan
    part = data[data.d == "v"]
    actual, expected = MODELS[model](data=data, by="d")["v"], MODELS[model](data=part)
    assert actual.groups is None
    assert str(actual) == str(expected)
    for make_table in (
        lambda fit: fit.tidy(),
        lambda fit: fit.glance(),
        lambda fit: jaxreg.avg_slopes(fit, "x"),
        lambda fit: jaxreg.predictions(fit, data.drop(columns="d")),
        lambda fit: pd.DataFrame(fit.residuals),
    ):
        assert make_table(expected).notna().any(axis=None)
        pd.testing.assert_frame_equal(make_table(actual), make_table(expected), rtol=1e-6)


def test_keys_are_tuples_prefixes_or_dates(data):
    data["day"] = pd.to_datetime(data.g, unit="D")
    fit = jaxreg.ols("y ~ x", data, by=["d", "day"])
    assert_allclose([fit[key].coef for key in fit.groups], fit.coef)
    assert_allclose(fit["v"][pd.Timestamp("1970-01-02")].coef, fit.coef[5])
    with pytest.raises(KeyError, match="No group has the key 'w'"):
        fit["w"]
    with pytest.raises(TypeError, match="no by="):
        fit[fit.groups[0]]["v"]


def test_maketables_reads_groups_quantiles_and_resamples(data):
    make_table = pytest.importorskip("maketables").ETable
    fit, quantiles = (
        jaxreg.ols("y ~ x | c", data, by="d", cluster="firm"),
        jaxreg.quantreg("y ~ x", data, [0.2, 0.5]),
    )
    resampled = jaxreg.bootstrap(fit["u"], 99)
    text = make_table([fit["v"], quantiles, resampled]).df.to_string()
    for expected in (fit.se[1, 0], *quantiles.se[:, 1], resampled.se[0]):
        assert f"({expected:.3f})" in text
    assert "q = 0.2" in text
    with pytest.raises(ValueError, match=r"fit\[key\] for key in fit.groups"):
        make_table([fit])
