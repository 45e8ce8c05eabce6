"""Extreme sizes are handled without the general solver's cost, or refused before any fitting."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import JaxregWarning
from jaxreg.kernels.least_squares import host


def test_rolling_refuses_too_many_terms_for_its_rows():
    frame = {"y": np.zeros(200_000), "c": np.arange(200_000) % 100}
    with pytest.raises(ValueError, match="With 100 terms, rolling_ols takes at most 100,000 rows"):
        jaxreg.rolling_ols("y ~ C(c)", frame, window=200)


def test_rolling_refuses_quadratic_refits(rng):
    frame = {name: rng.normal(size=200_000) for name in "xy"}
    with pytest.raises(ValueError, match="must be refitted"):
        jaxreg.rolling_ols("y ~ x", frame, window=None, vcov="HC3")


def test_wide_rolling_fit_equals_the_refit(rng):
    values = rng.normal(size=(80, 11))
    fit = jaxreg.rolling_ols("y ~ 0 + .", pd.DataFrame(values).rename(columns={0: "y"}), window=30)
    assert_allclose(fit.coef[-1], np.linalg.lstsq(values[-30:, 1:], values[-30:, 0])[0])


def test_excessive_lags_allocate_nothing(data):
    jaxreg.ols("y ~ x", data, by="firm", vcov="NW")
    tracemalloc.start()
    with pytest.warns(JaxregWarning, match="degenerate_variance"):
        fit = jaxreg.ols("y ~ x", data, by="firm", vcov="NW", lags=10**6)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.isnan(fit.se).all() and peak < 10**7


@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
@pytest.mark.parametrize("formula", ["y ~ C(c)", "y ~ 0 + C(c)", "y ~ x + poly(z, 3):C(firm)"])
def test_underdetermined_groups_equal_the_general_solver(data, monkeypatch, formula):
    data = data.assign(c=data.index % 30 // 1, g=data.index // 3, firm=data.index % 8)
    data.loc[::12, "c"] += 1  # a duplicate design row requires the general solver
    new_rows = data.assign(c=data.c.shift(1, fill_value=0))

    def summarize():
        fit = jaxreg.ols(formula, data, by="g", weights="w")
        values = fit.coef, fit.se, fit.rank, fit.rss, fit.tss, fit.fitted, fit.predict(new_rows)
        return fit.status, values

    status, actual = summarize()
    monkeypatch.setattr(host, "solve_underdetermined", lambda *args: ())
    expected_status, expected = summarize()
    assert_array_equal(status, expected_status)
    assert np.isfinite(actual[5]).all()
    for pair in zip(actual, expected, strict=True):
        assert_allclose(*pair, 1e-8, 1e-10, equal_nan=True)
