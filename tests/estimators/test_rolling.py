"""Rolling fits, against refitting each window."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose, assert_array_equal
from oracles import fit_statsmodels
from statsmodels.regression.rolling import RollingOLS

import jaxreg
from jaxreg import JaxregWarning, rolling_ols
from jaxreg.estimators import rolling, windows

pytestmark = pytest.mark.usefixtures("each_execution")


def stack_windows(data, window):
    """Each full window as a group, keyed by the index of its last row."""
    parts = [
        series.iloc[max(stop - window, 0) : stop].assign(end=series.index[stop - 1])
        for _, series in data.sort_values("t").groupby("g")
        for stop in range(window, len(series) + 1)
    ]
    return pd.concat(parts)


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ 0 + x + z", "y ~ 0 + d + x"])
@pytest.mark.parametrize("vcov", ["iid", "HC1"])
def test_windows_equal_refits(data, rng, formula, vcov):
    data["t"] = pd.to_datetime("2020-01-01") + pd.to_timedelta(rng.permutation(400), "D")
    data.loc[::17, "y"], data.loc[::23, "w"] = np.nan, 0
    fit = rolling_ols(formula, data, 25, "t", by="g", weights="w", vcov=vcov)
    refits = jaxreg.ols(formula, stack_windows(data, 25), by="end", weights="w", vcov=vcov)
    for name in ("coef", "se", "vcov", "rss", "r2", "adj_r2", "nobs"):
        assert_allclose(getattr(fit, name)[refits.groups], getattr(refits, name), rtol=1e-9)
    assert (fit.status == "no_window").sum() == 4 * 24 == np.isnan(fit.coef[:, 0]).sum()
    subset = data.loc[refits.groups].assign(end=refits.groups).query("w > 0").dropna()
    assert_allclose(fit.fitted[subset.index], refits.predict(subset))
    last = (
        subset.sort_values("t")
        .groupby("g")
        .tail(1)
        .query("end in @data.sort_values('t').groupby('g').tail(1).index")
    )
    assert_allclose(fit.predict(last), fit.fitted[last.index])
    assert list(fit.tidy().columns[:4]) == ["g", "t", "row", "term"]
    assert len(fit.glance()) == 400
    assert "304 ok" in str(pickle.loads(pickle.dumps(fit)))


@pytest.mark.parametrize("window", [4, 7, 400])
def test_one_series_equals_statsmodels(data, window):
    expected = RollingOLS.from_formula("y ~ x + z", data, window=window).fit()
    fit = rolling_ols("y ~ x + z", data, window, vcov="iid")
    assert_allclose([fit.coef, fit.se], [expected.params, expected.bse], rtol=1e-6, equal_nan=True)


def test_expanding_and_partial_windows_equal_refits(data):
    fit = rolling_ols("y ~ x + z", data, None, by="g")
    for _, part in data.groupby("g"):
        assert np.isnan(fit.coef[part.index[:3]]).all()
        for stop in (4, 20, len(part)):
            assert_allclose(
                fit.coef[part.index[stop - 1]], smf.ols("y ~ x + z", part[:stop]).fit().params
            )
    early = rolling_ols("y ~ x + z", data, 1000, by="g", min_rows=4)
    assert_allclose(early.coef, fit.coef, equal_nan=True)


def test_long_window_on_a_long_series_equals_refits(rng):
    data = pd.DataFrame({"x": rng.normal(size=60_000), "y": rng.normal(size=60_000)})
    for window in (60, 25_000):
        fit = rolling_ols("y ~ x", data, window)
        for stop in (window, 25_001, 50_000, 50_001, 60_000):
            part = data[stop - window : stop]
            assert_allclose(fit.coef[stop - 1], np.polyfit(part.x, part.y, 1)[::-1])


@pytest.mark.parametrize("row", [40, 49, 55])
def test_outlier_does_not_affect_later_windows(data, row):
    clean = rolling_ols("y ~ x + z", data, 20)
    data.loc[row, ["x", "y"]] = 1e13, -1e15
    with warnings.catch_warnings(action="ignore"):
        fit = rolling_ols("y ~ x + z", data, 20)
        se = fit.se
    outside = (data.index < row) | (data.index >= row + 20)
    assert_array_equal(fit.coef[outside], clean.coef[outside], equal_nan=True)
    assert_array_equal(se[outside], clean.se[outside], equal_nan=True)


def test_timestamp_offsets_and_rank_deficient_windows_are_handled(data):
    data["t"] = np.arange(400)
    data.loc[100:160, "x"] = 0.3
    with pytest.warns(JaxregWarning, match="32 of 371 windows"):
        baseline = rolling_ols("y ~ x + t", data, 30)
    with pytest.warns(JaxregWarning, match="32 rank_deficient"):
        shifted = rolling_ols("y ~ x + t", data.assign(t=data.t + 1.7e9), 30)
    assert_allclose(shifted.coef[:, 1:], baseline.coef[:, 1:], rtol=1e-9, equal_nan=True)
    assert_allclose(
        baseline.coef[140],
        [np.nan, np.nan, np.polyfit(data.t[111:141], data.y[111:141], 1)[0]],
        equal_nan=True,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": "year"}, "repeats a value"),
        ({"order": "text"}, "order of time"),
        ({"window": 1}, "shorter than"),
        ({"window": 2.5}, "number of rows"),
        ({"formula": "y ~ x | firm"}, "fixed effects"),
    ],
)
def test_invalid_arguments_raise(data, options, message):
    data["text"] = pd.date_range("2020-01-01", periods=400).strftime("%d/%m/%Y")
    with pytest.raises(ValueError, match=message):
        rolling_ols(**({"formula": "y ~ x", "data": data} | options))


def test_default_errors_are_those_of_ols_and_are_computed_on_first_use(data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(windows, "fit_groups", None)  # the coefficients need no refit
        fit = jaxreg.rolling_ols("y ~ x + z", data, 50)
    expected = jaxreg.ols("y ~ x + z", data[100:150]).tidy()
    table = fit.tidy().query("row == 149")
    assert_allclose(table[expected.columns[1:]], expected[expected.columns[1:]], 1e-8)


def test_errors_past_the_limit_are_refused_but_the_summary_prints(data, monkeypatch):
    monkeypatch.setattr(windows, "MAX_REFIT_VALUES", 1000)
    monkeypatch.setattr(rolling, "_MAX_SUMMARY_VALUES", 1000)
    fit = jaxreg.rolling_ols("y ~ x + z", data, None)
    assert "not computed" in str(fit) and fit.status[-1] == "ok"
    with pytest.raises(ValueError, match='vcov="iid"'):
        fit.tidy()


def test_mostly_missing_window_is_not_ok(data):
    data.loc[100:129, "y"] = np.nan
    with pytest.warns(jaxreg.JaxregWarning, match="mostly_missing"):
        fit = jaxreg.rolling_ols("y ~ x + z", data, 50)
    assert list(fit.status[49:]) == list(np.where(fit.nobs[49:] < 25, "mostly_missing", "ok"))
    assert set(jaxreg.rolling_ols("y ~ x + z", data, 50, min_rows=10).status[49:]) == {"ok"}


@pytest.fixture
def dated(rng):
    """Two shuffled series with gaps, repeated dates and missing values."""
    days = np.sort(rng.integers(300, size=(2, 130))) + np.arange(130) // 90 * 400
    frame = pd.DataFrame({"x": rng.normal(size=260), "w": rng.uniform(1, 3, 260)})
    frame["g"], frame["date"] = (
        np.arange(260) // 130,
        pd.to_datetime(18_262 + days.ravel(), unit="D"),
    )
    frame["y"] = (frame.x + rng.normal(size=260)).mask(rng.random(260) < 0.05)
    return frame.sample(frac=1, random_state=0, ignore_index=True)


def assert_equals_weighted_fits(fit, frame, get_factors):
    """`get_factors(row)` gives every row's factor on its weight in the window of `row`."""
    for row in frame.itertuples():
        weights = frame.w * get_factors(row) * (frame.g == row.g) * frame.y.notna()
        if np.count_nonzero(weights) < 3:
            assert fit.status[row.Index] == "no_window"
        elif np.count_nonzero(weights > 1e-3) > 4 and fit.status[row.Index] != "no_window":
            part = frame[weights > 0]
            X = np.column_stack([np.ones(len(part)), part.x])
            expected = fit_statsmodels(X, part.y, "HC3", weights[weights > 0])
            assert_allclose(
                [fit.coef[row.Index], fit.se[row.Index]], [expected.params, expected.bse]
            )
            assert_allclose(
                [fit.rss[row.Index], fit.r2[row.Index]], [expected.ssr, expected.rsquared]
            )
    assert np.mean(fit.status == "ok") > 0.7


@pytest.mark.parametrize(
    ("window", "offset", "half_life"),
    [
        ("40d", {"days": 40}, None),
        ("2mo", {"months": 2}, None),
        ("40d", {"days": 40}, 9),
        (None, {"years": 9}, 4),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_calendar_windows_equal_statsmodels(dated, window, offset, half_life):
    options = {
        "order": "date",
        "by": "g",
        "weights": "w",
        "half_life": half_life and f"{half_life}d",
    }
    fit = jaxreg.rolling_ols("y ~ x", dated, window, **options)

    def get_factors(row):
        is_inside = (dated.date <= row.date) & (dated.date > row.date - pd.DateOffset(**offset))
        ages = (row.date - dated.date).dt.days / (half_life or np.inf)
        return is_inside * (ages < 54) * 0.5 ** ages.clip(0)

    assert_equals_weighted_fits(fit, dated, get_factors)
    last = dated[dated.g == 1].date.idxmax()
    assert_allclose(fit.predict({"x": [0], "g": [1]}), fit.coef[last, 0])


@pytest.mark.parametrize(("window", "half_life"), [(None, 2.2), (25, 10)])
@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_half_life_in_rows_equals_statsmodels(dated, window, half_life):
    fit = jaxreg.rolling_ols("y ~ x", dated, window, by="g", weights="w", half_life=half_life)
    positions = dated.groupby("g").cumcount()

    def get_factors(row):
        ages = positions[row.Index] - positions
        return ages.between(0, (window or 999) - 1) * 0.5 ** (ages.clip(0) / half_life)

    assert_equals_weighted_fits(fit, dated, get_factors)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
@pytest.mark.parametrize("kind", ["date", "zone"])
def test_days_follow_the_local_clock(rng, library, kind):
    dates = pd.date_range("2021-03-01", periods=300, tz="Europe/Paris")
    table = pa.table({"date": dates.date if kind == "date" else dates, "y": rng.normal(size=300)})
    module = pytest.importorskip(library)
    frame = (
        table.to_pandas() if library == "pandas" else getattr(module, "from_arrow", pa.table)(table)
    )
    assert (jaxreg.rolling_ols("y ~ 1", frame, "10d", "date").nobs[9:] == 10).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "3m", "order": "date"}, "the units are"),
        ({"window": "9d"}, "requires order="),
        ({"window": "9d", "order": "x"}, "requires dates"),
        ({"half_life": "9d", "order": "date"}, "both count rows"),
        ({"half_life": 0}, "positive number"),
        ({"half_life": 5, "vcov": "iid"}, "requires robust errors"),
    ],
)
def test_invalid_duration_or_half_life_names_the_cause(dated, options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.rolling_ols("y ~ x", dated, **options)


def test_month_ends_give_whole_months(rng):
    data = {"date": pd.date_range("2020-01-01", periods=60, freq="ME"), "y": rng.normal(size=60)}
    assert (rolling_ols("y ~ 1", data, "6mo", "date").nobs[5:] == 6).all()
