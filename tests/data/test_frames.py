"""Unprocessed input gives the result of clean data, or an error that names the cause."""

import datetime
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from assertions import assert_allclose, assert_array_equal
from oracles import assert_same_fit

from jaxreg import JaxregWarning, ols


def to_polars(frame):
    return pytest.importorskip("polars").from_pandas(frame)


def to_chunked_arrow(frame):
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return pa.concat_tables([table[:7], table[7:7], table[7:]])


LIBRARIES = {
    "pandas": lambda frame: frame.set_axis(np.arange(len(frame))[::-1] // 3),
    "nullable": pd.DataFrame.convert_dtypes,
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "dict": lambda frame: {name: column.array for name, column in frame.items()},
    "polars": to_polars,
    "arrow": to_chunked_arrow,
}


@pytest.fixture(params=LIBRARIES.values(), ids=LIBRARIES)
def convert(request):
    return request.param


def test_missing_value_in_any_column_drops_the_row(data, convert):
    for row, name in enumerate(["y", "x", "d", "w", "g", "firm"]):
        data.loc[3 * row, name] = None
    data.loc[0, ["x", "d"]] = 1e6, "unused"  # dropped rows must not affect transform state
    options = {"by": "g", "weights": "w", "cluster": "firm"}
    fit, clean = (ols("y ~ center(x) + d", d, **options) for d in (convert(data), data.dropna()))
    assert fit.terms == clean.terms
    assert_same_fit(fit, clean)
    complete = data.notna().all(axis=1)
    assert_allclose(fit.residuals[complete], clean.residuals)
    assert np.isnan(fit.fitted[~complete]).all()
    assert "dropped 6 with missing values" in str(fit)


@pytest.mark.parametrize("library", ["polars", "arrow"])
def test_nan_is_missing_where_null_also_exists(data, library):
    columns = {name: data[name].to_numpy(float, copy=True) for name in ("y", "x", "z", "g")}
    columns["x"][0] = columns["g"][1] = np.nan
    frame = (
        pa.table(columns)
        if library == "arrow"
        else pytest.importorskip("polars").DataFrame(columns)
    )
    assert_same_fit(ols("y ~ x + z", frame, by="g"), ols("y ~ x + z", data[2:], by="g"))


def test_values_that_are_not_finite_are_dropped_with_a_warning(data):
    data.loc[:1, "z"], data.loc[2, "x"] = [0, -1], np.inf
    formula = "y ~ center(x) + log(z)"
    with pytest.warns(JaxregWarning, match=r"3 row.*x, log\(z\)") as caught:
        fit = ols(formula, data)
    assert len(caught) == 1
    assert_same_fit(fit, ols(formula, data[3:]))
    assert "3 not finite" in str(fit)


@pytest.mark.parametrize(
    "as_held",
    [
        lambda k: k.astype(np.uint8),
        lambda k: k.astype(np.float32),
        lambda k: k.astype("Int64"),
        lambda k: k.astype(object),
        lambda k: k.map(lambda value: Decimal(value) + Decimal("0.00")),
    ],
)
def test_numeric_dtypes_give_equal_fits(data, convert, as_held):
    converted = data.assign(
        firm=as_held(data.firm), flag=(data.x > 0).astype("boolean").mask(data.g == 0)
    )
    clean = data.assign(flag=(data.x > 0) * 1.0)[data.g != 0]
    assert_same_fit(ols("y ~ firm + flag", convert(converted)), ols("y ~ firm + flag", clean))


def test_column_containers_give_equal_fits(data):
    strided = np.asfortranarray(data[["y", "x", "z"]].to_numpy()).T.copy(order="F")
    strided.flags.writeable = False
    expected = ols("y ~ x + z", data)
    for columns in (
        dict(zip("yxz", strided, strict=True)),
        {"y": data.y.tolist(), "x": data.x.set_axis(data.index[::-1]), "z": pa.array(data.z)},
        pa.RecordBatch.from_pandas(data),
    ):
        assert_same_fit(ols("y ~ x + z", columns), expected)
    masked = {
        "y": np.ma.masked_where(data.g == 0, data.y),
        "x": jnp.asarray(data.firm),
        "z": data.z,
    }
    assert_same_fit(ols("y ~ x + z", masked), ols("y ~ firm + z", data[data.g != 0]))


@pytest.mark.parametrize("library", ["dict", "pandas", "polars", "arrow"])
def test_fit_and_the_data_are_independent(data, library):
    columns = {name: data[name].to_numpy(copy=True) for name in ("y", "x", "z", "g", "w")}
    share = {"dict": dict, "pandas": lambda c: pd.DataFrame(c, copy=False), "arrow": pa.table}
    frame = (share.get(library) or pytest.importorskip("polars").DataFrame)(columns)
    fit = ols("y ~ x + z", frame, by="g", weights="w")
    for name, array in columns.items():
        assert_array_equal(array, data[name])
        array[:] = 0
    assert_array_equal(fit.residuals, ols("y ~ x + z", data, by="g", weights="w").residuals)
    assert_array_equal(fit.groups, range(4))


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("library", ["pandas", "arrow"])
def test_declared_level_order_is_kept(data, library, ordered):
    data["c"] = pd.Categorical(data.c, ["unused", "c", "a", "b"], ordered)
    assert ols("y ~ c", LIBRARIES[library](data)).terms == ["Intercept", "c[T.a]", "c[T.b]"]
    assert list(ols("y ~ x + z", LIBRARIES[library](data), by="c").groups) == ["c", "a", "b"]


def test_polars_and_arrow_categoricals_are_supported(data):
    pl = pytest.importorskip("polars")
    frame = pl.from_pandas(data.sort_values("c", ascending=False))
    enum = frame.cast({"c": pl.Enum(["unused", "c", "a", "b"])})
    assert ols("y ~ c", enum).terms == ["Intercept", "c[T.a]", "c[T.b]"]
    table = pa.table({"y": frame["y"], "c": pa.array(frame["c"].to_list()).dictionary_encode()})
    for undeclared in (frame.cast({"c": pl.Categorical}), table):
        assert_same_fit(ols("y ~ c", undeclared), ols("y ~ c", data))


def test_dict_of_polars_series_is_supported(data):
    pl = pytest.importorskip("polars")
    keys = pl.Series([None, *(2**60 + data.g[1:])])
    columns = {"y": data.y, "c": pl.Series(data.c.tolist()).cast(pl.Categorical), "g": keys}
    assert_same_fit(ols("y ~ c", columns, by="g"), ols("y ~ c", data[1:], by="g"))


@pytest.mark.parametrize(
    "keys",
    [
        lambda g: pd.PeriodIndex.from_ordinals(g, freq="M"),
        lambda g: pd.cut(g, 4),
        lambda g: g.astype("f2"),
    ],
)
def test_keys_match_between_pandas_and_arrow(data, keys):
    data["g"] = keys(data.g)
    table = pa.Table.from_pandas(data)
    for fitted, new in ((data, table), (table, data)):
        fit = ols("y ~ x + z", fitted, by="g")
        assert_array_equal(fit.predict(new), fit.fitted)


def test_big_endian_columns_are_supported(data):
    swapped = {name: data[name].to_numpy().astype(">f8") for name in "yxzg"}
    assert_same_fit(ols("y ~ x + z", swapped, by="g"), ols("y ~ x + z", data, by="g"))


def test_intervals_are_accepted_as_levels(data):
    data["band"] = pd.cut(data.z, [0, 1.5, 2.5, 10])
    fit = ols("y ~ band", data)
    assert fit.terms[1:] == ["band[T.(1.5, 2.5]]", "band[T.(2.5, 10.0]]"]
    assert_allclose(fit.predict(data), data.groupby("band", observed=True).y.transform("mean"))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda z: z.round(1).astype(str).str.replace(".", ","),
        lambda z: (z * 10).round().astype(int).astype(str) + "%",
        lambda z: "$" + z.round(2).astype(str),
        lambda z: z.astype(str).where(z.index != 9, "n/a"),
        lambda z: pd.to_datetime(z.index, unit="D"),
        lambda z: pd.to_datetime(z.index, unit="D").date,
        lambda z: pd.to_datetime(z.index, unit="D").strftime("%Y-%m-%d"),
    ],
)
def test_text_numbers_and_dates_are_refused_as_regressors(data, convert, corrupt):
    with pytest.raises((TypeError, ValueError), match=r"Column 'z'.*Convert.*C\(z\)"):
        ols("y ~ x + z", convert(data.assign(z=corrupt(data.z))))


def test_mixed_objects_are_refused(data):
    with pytest.raises(TypeError, match=r"Column 'z'.*'n/a'.*to_numeric"):
        ols("y ~ x + z", data.assign(z=data.z.astype(object).where(data.index != 9, "n/a")))


@pytest.mark.parametrize(
    "name", ["my col", "é", "a.b", "C", "scale", "term", "log", "pi", "x^2", "class"]
)
def test_special_characters_in_column_names_are_supported(data, name):
    fit = ols(f"y ~ `{name}` + log(`{name}`)", data.rename(columns={"z": name}))
    assert fit.terms[1] == name
    assert_same_fit(fit, ols("y ~ z + log(z)", data))


def test_column_named_intercept_raises(data):
    with pytest.raises(ValueError, match="both named 'Intercept'"):
        ols("y ~ Intercept", data.assign(Intercept=data.x))


def test_group_key_named_term_raises_only_in_tidy(data):
    fit = ols("y ~ x + z", data.assign(term=data.g), by="term")
    assert list(fit.glance().term) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="'term' clashes"):
        fit.tidy()


def test_duplicate_column_name_raises(data):
    with pytest.raises(ValueError, match="several columns named 'x'"):
        ols("y ~ x", data.rename(columns={"z": "x"}))


@pytest.mark.parametrize(
    "keys",
    [
        ["1", "10", "9", "é"],
        [-(2**63), 5, 5 + 2**32, 2**63 - 1],
        [2**60 + i for i in range(4)],
        [-0.5, 0.0, 0.1, 1e300],
        [datetime.date(2020, 1, day) for day in range(1, 5)],
        list(pd.date_range("2020-03-28", periods=4, tz="Europe/Paris")),
    ],
    ids=["text", "wide", "large", "float", "date", "zoned"],
)
def test_group_keys_are_sorted_and_keep_their_dtype(data, convert, keys):
    frame = convert(data.assign(g=pd.Series(keys).take(data.g).array))
    fit = ols("y ~ x + z", frame, by="g")
    assert_same_fit(fit, ols("y ~ x + z", data, by="g"))
    assert fit.groups.tolist() == keys
    column, inputs = (
        fit.glance()["g"],
        (pd.DataFrame(frame) if isinstance(frame, dict) else frame)["g"],
    )
    assert (
        column.type == inputs.type if isinstance(frame, pa.Table) else column.dtype == inputs.dtype
    )
    assert_array_equal(fit.predict(frame), fit.fitted)
    assert_array_equal(fit.predict(data.assign(g=pd.Series(keys).take(data.g).array)), fit.fitted)


def test_several_key_columns_define_groups(data, convert):
    data = data[(data.d == "u") | (data.g > 0)]
    fit = ols("y ~ x + z", convert(data), by=["d", "g"])
    assert fit.groups.tolist() == sorted(set(zip(data.d, data.g, strict=True)))
    assert_same_fit(fit, ols("y ~ x + z", data.assign(key=data.d + data.g.astype(str)), by="key"))
    assert_array_equal(fit.predict(data), fit.fitted)


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (lambda d: d[:0], {}, ValueError, "no rows"),
        (lambda d: d.assign(x=None), {}, ValueError, "No rows are left.*'x' has no values"),
        (lambda d: d.assign(w=0), {"weights": "w"}, ValueError, "400 zero weight"),
        (lambda d: d, {"weights": "x"}, ValueError, "negative weights"),
        (lambda d: d, {"weights": np.ones(400)}, TypeError, "column names"),
        (lambda d: d, {"by": "G"}, ValueError, "no column 'G'"),
        (lambda d: d, {"cluster": ["g", "c", "d"]}, ValueError, "one or two"),
        (lambda d: d.to_numpy(), {}, TypeError, "pandas, Polars or Arrow"),
        (lambda d: {"y": d.y, "x": d.x[1:]}, {}, ValueError, "differ in length"),
        (lambda d: {"y": d.y, "x": d[["x", "z"]].to_numpy()}, {}, ValueError, "one-dimensional"),
        (lambda d: d.assign(x=d.x * 1j), {}, TypeError, "real numbers"),
    ],
)
def test_invalid_arguments_raise(data, change, options, error, message):
    with pytest.raises(error, match=message):
        ols("y ~ x", change(data), **options)
