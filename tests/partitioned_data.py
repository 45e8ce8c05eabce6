"""Irregular test data, and comparison of partitioned fits with in-memory fits."""

import warnings

import numpy as np
import pandas as pd
from assertions import assert_allclose, assert_array_equal


def make_irregular_frame(n=1500):
    """Groups span partitions; one level and one group first appear in the last rows."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=n) + np.linspace(0, 3, n),
            "z": rng.uniform(1, 3, n),
            "t": 1.7e9 + np.arange(n),
            "k": rng.integers(5, size=n),
            "w": rng.uniform(0.2, 3, n) * (rng.random(n) > 0.05),
            "c": rng.choice(["b", "c", "d"], n),
            "g": rng.choice(["north", "south", "west"], n),
            "firm": rng.integers(40, size=n) + 2**33,
            "year": rng.integers(1994, 2004, n),
            "unused": "text",
        }
    )
    frame["state"] = frame.firm % 7
    frame.loc[n - 60 :: 2, "c"] = "a"
    frame.loc[n - 120 :: 3, "g"] = "east"
    frame["y"] = 2 * frame.x - frame.z + frame.firm % 3 + rng.normal(size=n) * frame.z
    frame.loc[::50, "x"] = np.nan
    frame.loc[3::200, "g"] = None
    frame.loc[100, "c"] = "only where x is missing"
    return frame


def add_ill_conditioned_groups(frame):
    frame = frame.copy()
    frame.loc[[7], "g"] = "one row"
    frame.loc[[50, 1450], "g"] = "no rows"
    frame.loc[11::97, ["g", "z"]] = "collinear", 2.0
    exact = frame.index[13::101]
    frame.loc[exact, "g"], frame.loc[exact, "y"] = "exact", 3 * frame.z[exact]
    return frame


def assert_same_fit(estimator, formula, parted, frame, tolerance=1e-9, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = estimator(formula, frame, **options)
        predicted = expected.predict(frame)
        count = len(caught)
        fit = estimator(formula, parted, **options)
        assert_allclose(fit.predict(frame), predicted, tolerance, tolerance, equal_nan=True)
    messages = [str(item.message) for item in caught if "Jaxreg" in item.category.__name__]
    assert messages[: len(messages) // 2] == messages[len(messages) // 2 :], count
    assert fit.terms == expected.terms and np.isfinite(fit.coef if fit.terms else fit.rss).any()
    for name in ("groups", "nobs", "rank", "df_resid", "status"):
        assert_array_equal(
            getattr(fit, name), getattr(expected, name), name, equal_nan=name == "groups"
        )
    for name in ("coef", "se", "df", "rss", "r2", "adj_r2", "within_r2"):
        assert_allclose(
            getattr(fit, name),
            getattr(expected, name),
            tolerance,
            1e-11,
            err_msg=name,
            equal_nan=True,
        )
    assert str(fit).splitlines()[:3] == str(expected).splitlines()[:3]
    return fit
