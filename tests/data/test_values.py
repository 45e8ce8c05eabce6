"""Numbers, dates and Arrow layouts reach a fit with their values unchanged."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from assertions import assert_allclose
from oracles import assert_same_fit

import jaxreg
from jaxreg import ols


@pytest.mark.parametrize(
    "dtype", [pa.decimal64(10, 2), pa.decimal128(10, 2), pa.decimal256(40, 18)]
)
def test_decimal_is_rounded_to_the_nearest_float(data, dtype):
    prices = [Decimal(30 + 5 * int(g)) / 100 for g in data.g]
    fit = ols("y ~ I(price > 0.35)", pa.table({"y": data.y, "price": pa.array(prices, dtype)}))
    assert_same_fit(fit, ols("y ~ I(g > 1)", data))


@pytest.mark.parametrize(
    "make_keys",
    [
        lambda g: pd.Series([10**20 + item for item in g], dtype=object),
        lambda g: [np.nan, *(2**60 + item for item in g[1:])],
        lambda g: np.ma.array(2**60 + np.array(g), mask=np.arange(len(g)) == 0),
        lambda g: pd.Categorical([10**20 + item for item in g]),
    ],
)
def test_long_integer_keys_stay_distinct(data, make_keys):
    data.loc[0, "y"] = np.nan
    columns = {"y": data.y, "x": data.x, "key": make_keys(data.g.tolist())}
    fit = ols("y ~ x", columns, by="key")
    assert_same_fit(fit, ols("y ~ x", data, by="g"))
    assert [key - fit.groups[0] for key in fit.groups] == [0, 1, 2, 3]
    assert_allclose(fit.predict(columns)[1:], fit.fitted[1:])


@pytest.mark.parametrize("term", ["key", "I(key % 2)", f"I(key == {2**60 + 1})", "center(key)"])
@pytest.mark.parametrize("dtype", ["int64", "Int64", object])
def test_long_integers_are_refused_where_rounding_matters(data, term, dtype):
    with pytest.raises(ValueError, match=r"'key'.*float64 rounds"):
        ols(f"y ~ {term}", data.assign(key=(2**60 + data.g).astype(dtype)))


def test_nanosecond_timestamps_are_accepted(data):
    nanoseconds = data.year * (10**14 + 1)
    fit = ols("y ~ t", data.assign(t=1_700_000_000 * 10**9 + nanoseconds))
    assert_allclose(fit.coef[1], np.polyfit(data.year, data.y, 1)[0] / (10**14 + 1), 1e-9)


@pytest.mark.parametrize("dtype", ["float16", "float32", "Float32", "float[pyarrow]"])
@pytest.mark.parametrize("term", ["I(p > 0.1)", "I(p >= 0.2)", "I(abs(p) - 0.1 > 0)"])
def test_narrow_float_compares_in_its_own_precision(data, dtype, term):
    frame = data.assign(p=(data.g / 10).where(data.index > 0).astype(dtype))
    assert_same_fit(ols(f"y ~ {term}", frame), ols("y ~ I(g > 1)", data[1:]))


def test_slope_uses_the_float32_comparison_of_the_fit(data):
    fit = ols("y ~ x:I(p > 0.1)", data.assign(p=np.float32(data.g / 10)))
    assert_allclose(jaxreg.avg_slopes(fit, "x").estimate, fit.coef[1] * np.mean(data.g > 1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_weights_are_summed_in_float64(data, dtype):
    weights = (data.w * 40).astype(dtype)
    narrow, wide = (
        jaxreg.quantreg("y ~ x", data.assign(w=item), weights="w")
        for item in (weights, weights.astype(float))
    )
    assert_allclose(narrow.r2, wide.r2, 1e-13)


@pytest.mark.parametrize(
    "keys",
    [
        [datetime.date(2020, 1, 1), *(datetime.datetime(2020, 1, 1, hour) for hour in (1, 2, 3))],
        [pd.Timestamp(2020, 1, 1, nanosecond=item) for item in range(4)],
        [pd.Timedelta(item) for item in range(4)],
    ],
    ids=["date and datetime", "timestamp", "timedelta"],
)
def test_time_objects_keep_their_resolution(data, keys):
    data = data.sort_values("g", ignore_index=True)
    frame = data.assign(key=pd.Series([keys[g] for g in data.g], dtype=object))
    assert_same_fit(ols("y ~ x", frame, by="key"), ols("y ~ x", data, by="g"))


def test_naive_and_zoned_times_are_refused(data):
    keys = [pd.Timestamp("2020-01-01", tz=zone) for zone in ("UTC", None)]
    with pytest.raises(TypeError, match=r"'key'.*time zone"):
        ols("y ~ x", data.assign(key=pd.Series(keys * 200, dtype=object)), by="key")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.cast(pa.string_view()),
        lambda text: text.cast(pa.binary_view()),
        lambda text: text.dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string_view())),
        pa.compute.run_end_encode,
    ],
    ids=["string_view", "binary_view", "dictionary of views", "run ends"],
)
@pytest.mark.parametrize("container", [pa.table, dict])
def test_arrow_layouts_are_keys_and_levels(data, encode, container):
    text = {name: encode(pa.array(data[name].tolist())) for name in "cd"}
    table = container({"y": pa.array(data.y), **text})
    fit = ols("y ~ C(d)", table, by="c")
    assert_same_fit(fit, ols("y ~ d", data, by="c"))
    assert_allclose(fit.predict(table), fit.fitted)
    assert len(fit.tidy()) == 6


def test_series_with_different_indexes_are_refused(data):
    with pytest.raises(ValueError, match="'y' and 'x' have different indexes"):
        ols("y ~ x", {"y": data.y, "x": data.x.sort_values()})
