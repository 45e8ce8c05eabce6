"""Text as keys, as levels, as numbers and as times."""

import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose
from oracles import assert_same_fit

import jaxreg
from jaxreg import JaxregWarning, ols

KEY_ROLES = {
    "by": lambda frame: ols("y ~ x", frame, by="key"),
    "cluster": lambda frame: ols("y ~ x", frame, cluster="key"),
    "effect": lambda frame: ols("y ~ x | key", frame),
    "level": lambda frame: ols("y ~ key", frame),
}


@pytest.fixture(params=KEY_ROLES.values(), ids=KEY_ROLES)
def fit_with_keys(request, data):
    return lambda keys, dtype=None: request.param(
        data.assign(key=pd.Series([keys[g] for g in data.g], dtype=dtype))
    )


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize("variant", ["é ", "\té", "é\xa0", "\ufeffé", "e\u0301"])
def test_invisible_difference_is_refused(fit_with_keys, variant, dtype):
    with pytest.raises(ValueError, match="'key'") as caught:
        fit_with_keys(["a", "b", "é", variant], dtype)
    assert ascii(variant) in str(caught.value) and ascii("é") in str(caught.value)


def test_case_variants_stay_distinct_with_a_warning(fit_with_keys):
    with pytest.warns(JaxregWarning, match="letter case.*'AA' and 'Aa'") as caught:
        fit = fit_with_keys(["AA", "Aa", "aa", "b"])
    assert [item.filename for item in caught] == [__file__]
    assert_same_fit(fit, fit_with_keys(list("abcd")))


@pytest.mark.parametrize("blank", ["", "  "])
def test_blank_text_is_missing(fit_with_keys, blank):
    assert_same_fit(fit_with_keys([blank, "a", "b", "c"]), fit_with_keys([None, "a", "b", "c"]))


def test_comparison_refuses_a_padded_label(data):
    fit = ols("y ~ I(c == 'a')", data)
    with pytest.raises(ValueError, match="whitespace"):
        fit.predict({"c": ["a ", "b"]})


@pytest.mark.parametrize(
    "pattern",
    [
        "{}.5 kg",
        "{}kg",
        "EUR {}",
        "{} €",
        "{:02} Jan 2020",
        "March {}, 2020",
        "{} rooms",
        "9:{:02}",
    ],
)
def test_quantities_as_text_are_refused(data, pattern):
    text = [pattern.format(firm + 1) for firm in data.firm]
    with pytest.raises(ValueError, match=r"Column 'z'.*is not a number.*C\(z\)"):
        ols("y ~ z", data.assign(z=text))


@pytest.mark.parametrize("formula", ["y ~ z", "z ~ x", "y ~ log(z)"])
def test_error_quotes_the_cell_that_is_not_a_number(data, formula):
    with pytest.raises((TypeError, ValueError), match="'n/a' is not a number"):
        ols(formula, data.assign(z=data.z.astype(str).where(data.index != 399, "n/a")))


@pytest.mark.parametrize(
    "labels",
    [
        ["F1", "F2", "F3", "F4"],
        ["firm 1", "firm 2", "firm 3", "firm 4"],
        ["1 Low", "2 Medium", "3 High", "4 Top"],
        ["18-24", "25-34", "35-44", "45+"],
        ["1st", "2nd", "3rd", "4th"],
        ["April", "June", "March", "May"],
    ],
)
def test_labels_with_digits_are_categories(data, labels):
    assert_same_fit(ols("y ~ key", data.assign(key=np.take(labels, data.g))), ols("y ~ C(g)", data))


DAYS = pd.date_range("2020-01-01", periods=400)
SCRAMBLED = pd.Categorical(range(400), sorted(range(400), key=str))


@pytest.mark.parametrize(
    "periods",
    [
        SCRAMBLED,
        pd.Categorical(DAYS.strftime("%Y-%m-%d"), DAYS[::-1].strftime("%Y-%m-%d")),
        pd.Categorical([f"t{i}" for i in range(400)], [f"t{i}" for i in range(400)], ordered=True),
        DAYS.strftime("%Y%m%d"),
        DAYS.strftime("%Y-%m-%dT%H:%M:%S+01:00"),
        pd.period_range("1920Q1", periods=400, freq="Q").astype(str),
        [f"{i:05}" for i in range(400)],
    ],
)
def test_order_follows_time(data, periods):
    shuffled = data.assign(period=periods).sample(frac=1, random_state=0)
    fit = ols("y ~ x", shuffled, vcov="NW", lags=5, order="period")
    assert_allclose(fit.se, ols("y ~ x", data, vcov="NW", lags=5).se)


@pytest.mark.parametrize("pattern", ["%d%m%Y", "%m%d%Y", "%d%m%y", "%Y-%d-%m", "%Y-%b-%d", "%m%y"])
def test_text_that_does_not_sort_in_time_is_refused(data, pattern):
    with pytest.raises(ValueError, match=r"'day'.*order of time"):
        jaxreg.rolling_ols("y ~ x", data.assign(day=DAYS.strftime(pattern)), order="day")


def test_mixed_utc_offsets_are_refused_as_order(data):
    times = DAYS.tz_localize("Europe/Paris").astype(str)
    with pytest.raises(ValueError, match="order of time"):
        ols("y ~ x", data.assign(time=times), vcov="NW", order="time")


def test_mean_group_lags_follow_time(data):
    data["period"] = np.arange(400) // 20
    scrambled = data.assign(period=pd.Categorical(data.period, sorted(range(20), key=str)))
    actual, expected = (
        jaxreg.mean_group(ols("y ~ x", frame, by="period"), lags=3) for frame in (scrambled, data)
    )
    assert_allclose(actual.se, expected.se)
