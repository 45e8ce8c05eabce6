"""The fit: tables, prediction, display and pickling."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose, assert_array_equal
from scipy import stats

from jaxreg import JaxregWarning, ols
from jaxreg.results.estimates import get_critical_value

TIDY = ["term", "estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high", "df"]


@pytest.mark.parametrize("library", ["pandas", "dict", "polars", "arrow"])
def test_tables_match_the_input_library(data, library):
    make = {"pandas": pd.DataFrame, "dict": dict, "arrow": pa.Table.from_pandas}.get(library)
    frame = (make or pytest.importorskip("polars").from_pandas)(data)
    fit = ols("y ~ x + z", frame, by=["d", "g"])
    tables = fit.tidy(), fit.glance()
    assert {type(table) for table in tables} == {pd.DataFrame if library == "dict" else type(frame)}
    tidy, glance = (t if isinstance(t, pd.DataFrame) else t.to_pandas() for t in tables)
    assert list(tidy) == ["d", "g", *TIDY]
    assert list(glance) == ["d", "g", "nobs", "rank", "r2", "adj_r2", "sigma", "status"]
    assert tidy.iloc[16, :4].tolist() == ["v", 1, "x", fit.coef[5, 1]]


def test_attributes_have_expected_shapes_and_types(data):
    fit, grouped = ols("y ~ x + z", data), ols("y ~ x + z", data, by="g")
    assert (fit.coef.shape, fit.vcov.shape, fit.groups) == ((3,), (3, 3), None)
    assert (type(fit.nobs), type(fit.r2), fit.status) == (int, float, "ok")
    assert (grouped.se.shape, grouped.vcov.shape, grouped.r2.shape) == ((4, 3), (4, 3, 3), (4,))


def test_fit_is_immutable(data):
    fit, grouped = ols("y ~ x + z", data), ols("y ~ x + z", data, by="g")
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = 0
    for array in (fit.coef, fit.fitted, grouped.r2, grouped.groups):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_editing_a_table_does_not_modify_the_fit(data):
    fit = ols("y ~ x + z", data)
    table = fit.tidy()
    table.loc[0, "estimate"] = 0
    assert fit.coef[0] != 0


def test_level_sets_interval_width(data):
    expected = smf.ols("y ~ x + z", data).fit(cov_type="HC3", use_t=True).conf_int(0.2)
    assert_allclose(
        ols("y ~ x + z", data, df="conventional").tidy(0.8)[["conf_low", "conf_high"]], expected
    )


def test_level_in_percent_raises(data):
    with pytest.raises(ValueError, match=r"such as 0\.95"):
        ols("y ~ x + z", data).tidy(95)


def test_predict_reuses_what_transforms_learned(data):
    formula = "np.log(z) ~ center(x) * c + bs(w, df=4)"
    new = data[(data.c != "a") & data.w.between(1, 2)][:5]
    expected = smf.ols(formula, data).fit().predict(new)
    assert_allclose(ols(formula, data).predict(new[["x", "c", "w"]]), expected, rtol=1e-10)


def test_predict_gives_nan_for_unseen_levels(data):
    fit = ols("y ~ x + d", data, by="g")
    new = data[:4].assign(d=["new", *data.d[1:4]], g=[0, 9, *data.g[2:4]])
    new.loc[2, "x"] = np.nan
    with pytest.warns(JaxregWarning, match="1 with a new level of d; 1 with a new group"):
        assert_array_equal(
            fit.predict(new), [np.nan, np.nan, np.nan, fit.fitted[3]], equal_nan=True
        )


def test_predict_accepts_empty_data(data):
    fit = ols("y ~ x + d", data, by="g")
    assert fit.predict(data[:0]).shape == (0,)


def test_predict_requires_the_group_column(data):
    fit = ols("y ~ x + d", data, by="g")
    with pytest.raises(ValueError, match="no column 'g'"):
        fit.predict(data[["x", "d"]])


def test_predict_gives_nan_outside_the_spline_range(data):
    with pytest.warns(JaxregWarning, match="transform's range"):
        assert np.isnan(ols("y ~ bs(z, df=3)", data).predict({"z": [9.0]})).all()


def test_predict_off_the_span_of_collinear_terms(data):
    with pytest.warns(JaxregWarning):
        fit = ols("y ~ x + x2", data.assign(x2=0.1 * data.x + 7))
    with pytest.warns(JaxregWarning, match="1 outside"):
        values = fit.predict({"x": [1e4, 1.0], "x2": [1007, 7.1001]})
    assert_allclose(
        values, [np.polyval(np.polyfit(data.x, data.y, 1), 1e4), np.nan], equal_nan=True
    )


def test_fit_survives_pickling(data):
    fit = ols("y ~ scale(x) + C(d, contr.sum)", data, by="g", cluster="firm")
    copy = pickle.loads(pickle.dumps(fit))
    assert str(copy) == str(fit)
    assert_array_equal(copy.predict(data), fit.fitted)


def test_summary_shows_estimates(data):
    fit = ols("y ~ x + z", data, cluster="firm", weights="w")
    text = str(fit)
    assert "Standard errors: CR1, clustered by firm (15 clusters)   Weights: w" in text
    assert "Residual df: 397" in text
    row = next(line for line in text.splitlines() if line.startswith("x ")).split()
    assert_allclose([float(cell) for cell in row[1:3]], [fit.coef[1], fit.se[1]], rtol=1e-4)


@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_summary_of_many_groups_is_short(data):
    text = str(
        ols(
            "y ~ x + z",
            data.assign(g=np.arange(400) % 99 * (data.index > 1) - (data.index < 2)),
            by="g",
        )
    )
    assert len(text.splitlines()) < 20
    assert "Groups: 100 by g" in text
    assert "1 too_few_rows" in text


@pytest.mark.parametrize("by", [None, "<i>g</i>"])
def test_names_stay_text(data, by):
    data = data.assign(
        d=data.d.replace({"u": "\x01", "v": "<b>x</b>\x1b[2J"}), **{"<i>g</i>": data.g}
    )
    fit = ols("y ~ x + d", data, by=by)
    assert "&lt;b&gt;x&lt;/b&gt;" in fit._repr_html_()
    assert "<b>" not in fit._repr_html_()
    assert "<i>" not in fit._repr_html_()
    assert "\x1b" not in str(fit)


@pytest.mark.parametrize("level", [0.5, 0.95, 0.9999])
def test_interpolated_critical_values_equal_scipy(level):
    df = np.append(np.geomspace(1, 1e9, 20_000), np.inf)
    assert_allclose(get_critical_value(df, level), stats.t.ppf((1 + level) / 2, df), rtol=1e-13)
