"""Nonparametric estimates of the conditional expectation function (CEF)."""

import pickle
import re
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose
from monte_carlo import assert_rate, parametrize_reps

import jaxreg
from jaxreg import JaxregWarning, avg_slopes, cef, slopes


@pytest.mark.parametrize("vcov", ["iid", "HC1", "HC3", "cluster"])
def test_cells_are_a_regression_on_their_dummies(data, vcov):
    options = {"cluster": "firm"} if vcov == "cluster" else {"vcov": vcov}
    fit = cef("y ~ c + g", data, "cells", weights="w", **options)
    model = smf.wls("y ~ 0 + C(g):c", data, weights=data.w).fit(
        cov_type={"iid": "nonrobust"}.get(vcov, vcov),
        cov_kwds={"groups": data.firm} if vcov == "cluster" else None,
    )
    assert fit.terms[1] == "c=a, g=1"
    assert_allclose(fit.coef, model.params)
    assert_allclose(fit.vcov, model.cov_params(), atol=1e-12)
    assert_allclose(fit.predict(data), model.fittedvalues)
    with pytest.warns(JaxregWarning):
        assert np.isnan(fit.predict({"c": ["a"], "g": [0.5]})).all()


def test_cell_slopes_are_secants_between_neighbors():
    x, side = np.array([0, 1, 3, 0, 2, 5]).repeat(2), np.array([*"aaabbc"]).repeat(2)
    fit = cef("y ~ x + side", {"x": x, "side": side, "y": x**2 + np.tile([-1, 1], 6)}, "cells")
    with pytest.warns(JaxregWarning, match="2 of 12 slopes"):
        table = slopes(fit, "x")
    assert_allclose(table.estimate[::2], [1, 3, 4, 2, 2, np.nan], equal_nan=True)
    assert_allclose(table.std_error[2], np.sqrt(2 + 2) / 3)
    with pytest.warns(JaxregWarning, match="2 rows have no cell"):
        assert_allclose(avg_slopes(fit, "x").estimate, 12 / 5)


def test_bin_count_gives_means_of_quantile_bins(data):
    fit = cef("y ~ x", data, "bins", bins=4)
    assert_allclose(fit.coef, data.groupby(pd.qcut(data.x, 4), observed=True).y.mean())


def test_explicit_bin_edges_give_labels_and_slopes(data):
    fit = cef(
        "y ~ z * d",
        data.assign(y=3 * data.z + (data.d == "v")),
        "bins",
        bins={"z": [1, 1.5, 2.5, 3]},
    )
    assert fit.terms[0] == "z=[1, 1.5), d=u"
    assert_allclose(avg_slopes(fit, "z").estimate, 3)


def test_value_outside_bin_edges_raises(data):
    with pytest.raises(ValueError, match="beyond its edges"):
        cef("y ~ z", data, "bins", bins=[1, 2])


def simulate_frame(rng, n, extra=0):
    x, z = rng.normal(size=n), rng.uniform(-2, 2, n)
    data = pd.DataFrame(
        {"x": x + 0.3 * z, "z": z, **{f"v{j}": rng.normal(size=n) for j in range(extra)}}
    )
    data["mean"] = np.sin(2 * data.x) + 0.3 * data.x**2 + np.exp(z / 2)
    data["slope"] = 2 * np.cos(2 * data.x) + 0.6 * data.x
    return data.assign(y=data["mean"] + rng.normal(size=n) * (0.8 + 0.2 * z))


def test_splines_follow_the_curve_in_any_units(rng):
    data = simulate_frame(rng, 5000)
    fit = cef("y ~ x + z", data)
    assert np.std(fit.fitted - data["mean"]) < 0.07
    assert np.median(abs(slopes(fit, "x").estimate - data.slope)) < 0.2
    other = cef("y ~ x + z", data.assign(x=data.x * 1e-9, z=data.z + 1e6, y=data.y * 1e9)[::-1])
    assert_allclose(other.fitted[::-1] / 1e9, fit.fitted, atol=1e-7)
    assert len(cef("y ~ x + z", data.assign(y=data.y - data["mean"] + data.x)).terms) < len(
        fit.terms
    )
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(data), fit.fitted)


def test_spline_resists_outlier_and_mass_point_gets_a_bin(data):
    data.loc[0, "z"] = 99
    data["y"] = 2 * data.z + data.x
    table = avg_slopes(cef("y ~ z", data))
    assert abs(table.estimate[0] - 2) < 2 * table.std_error[0] < 0.4
    fit = cef("y ~ w", data.assign(w=data.w * (data.index < 15)), "bins", bins=5)
    assert_allclose(fit.coef, [data.y[15:].mean(), data.y[:15].mean()])


def test_splines_support_interactions_categories_and_fixed_effects(rng):
    data = simulate_frame(rng, 5000).assign(
        c=rng.choice(["a", "b"], 5000), firm=rng.integers(50, size=5000)
    )
    extra = data.x * data.z + (data.c == "b") * data.x + data.firm
    data["y"], data["mean"] = data.y + extra, data["mean"] + extra
    for fit in (
        cef("y ~ x*z + x*c | firm", data),
        cef("y ~ x + z + c | firm", data, interactions=True),
    ):
        assert np.std(fit.fitted - data["mean"]) < 0.16
        table = avg_slopes(fit, "x")
        assert (
            abs(table.estimate[0] - np.mean(data.slope + data.z + (data.c == "b")))
            < 3 * table.std_error[0]
        )


def measure_coverage(rng, reps, n, extra, **options):
    covered = 0
    for _ in range(reps):
        data = simulate_frame(rng, n, extra)
        table = avg_slopes(
            cef(f"y ~ {' + '.join(data.columns[: 2 + extra])}", data, **options),
            "x",
            unconditional=True,
        )
        truth = 2 * np.exp(-2) * np.sin(1.2) / 1.2  # E cos(2x), over the normal and the uniform
        covered += table.conf_low[0] < truth < table.conf_high[0]
    return covered / reps


@parametrize_reps(quick=12, full=300)
def test_spline_interval_has_nominal_coverage(rng, reps):
    assert_rate(measure_coverage(rng, reps, 1000, 0), reps, 0.95, (0.92, 0.98), 300)


@parametrize_reps(quick=8, full=200)
def test_network_interval_has_nominal_coverage(rng, reps):
    assert_rate(measure_coverage(rng, reps, 500, 2, method="neural"), reps, 0.95, (0.92, 0.98), 200)


def test_network_learns_an_interaction(rng):
    data = simulate_frame(rng, 4000, 3)
    data["y"], data["mean"] = data.y + data.x * data.v0, data["mean"] + data.x * data.v0
    formula = "y ~ x + z + v0 + v1 + v2"
    fit = cef(formula, data, "neural")
    assert np.std(fit.fitted - data["mean"]) < 0.3
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(data), fit.fitted)
    assert_allclose(cef(formula, data[::-1], "neural").fitted[::-1], fit.fitted, atol=1e-3)
    rows = slopes(fit, "x")
    assert np.corrcoef(rows.estimate, data.slope + data.v0)[0, 1] > 0.9
    assert rows.std_error.isna().all()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"method": "kernel"}, "method must be"),
        ("y ~ 1", {}, "no variable"),
        ("y ~ x | firm", {"method": "cells"}, "no fixed effects"),
        ("y ~ x", {"bins": 3}, "goes with"),
        ("y ~ x", {"method": "bins", "bins": {"q": 3}}, "names 'q'"),
        ("y ~ x", {"method": "neural", "folds": 1}, "folds"),
    ],
)
def test_invalid_arguments_raise(data, formula, options, message):
    with pytest.raises(ValueError, match=message):
        cef(formula, data, **options)


def test_smoothness_is_chosen_by_cluster():
    rng = np.random.default_rng(1)
    x, effect, state = rng.normal(size=50), rng.normal(size=50), np.arange(50).repeat(11)
    data = {"state": state, "x": x[state], "y": (x + effect)[state] + rng.normal(size=550)}
    row = jaxreg.avg_slopes(jaxreg.cef("y ~ x", data, cluster="state")).iloc[0]
    assert row.conf_low < 1 < row.conf_high and row.std_error < 0.4


def test_interactions_are_chosen_from_the_data(rng):
    x, v, noise, error = rng.normal(size=(4, 5000))
    data = {"x": x + 1, "z": (x + 1) ** 2 + noise, "v": v, "c": rng.choice(list("abc"), 5000)}
    data["y"] = data["x"] * data["z"] + v * (data["c"] == "b") + error / 2
    fit = jaxreg.cef("y ~ x + z + v + c", data)
    pairs = {tuple(re.findall(r"(\w)\)?\[", term)) for term in fit.terms if ":" in term}
    assert pairs == {("x", "z"), ("v", "c")}
    assert_allclose(jaxreg.avg_slopes(fit, ["x", "v"]).estimate, [2, 1 / 3], atol=0.1)
    assert ":" not in "".join(jaxreg.cef("y ~ x + z", data, interactions=False).terms)


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x + z + c | firm", "y ~ x * z"])
def test_slopes_of_bins_are_not_biased_by_a_correlated_variable(rng, formula):
    x, noise, error = rng.normal(size=(3, 20_000))
    firm, z = rng.integers(50, size=20_000), 0.9 * x + 0.44 * noise
    data = {"x": x, "z": z, "firm": firm, "c": rng.choice(["a", "b"], 20_000)}
    data["y"] = x - 2 * z + firm * ("|" in formula) + 0.1 * error
    with warnings.catch_warnings(action="ignore", category=jaxreg.JaxregWarning):  # corner cells
        fit = jaxreg.cef(formula, data, "bins", bins=6)
        assert_allclose(jaxreg.avg_slopes(fit, ["x", "z"]).estimate, [1, -2], atol=0.03)
    assert_allclose(fit.rss, fit.residuals @ fit.residuals)
    within_bin = fit.predict({"x": [0.1, 0.2], "z": [0.1] * 2, "c": ["a"] * 2, "firm": [1] * 2})
    assert within_bin[0] == within_bin[1]


def test_bins_with_controls_equal_their_regression(data):
    edges = [-5, -1, 0, 1, 5]
    fit = jaxreg.cef("y ~ x + c | firm", data, "bins", bins=edges, cluster="year")
    data["bin"] = np.digitize(data.x, edges)
    data["deviation"] = data.x - data.groupby("bin").x.transform("mean")
    expected = jaxreg.ols("y ~ C(bin) + deviation + c | firm", data, cluster="year")
    assert_allclose([fit.coef, fit.se], [expected.coef, expected.se])
    assert_allclose(fit.fitted, expected.predict(data.assign(deviation=0.0)))
    assert_allclose(jaxreg.avg_slopes(fit, "c").estimate, expected.coef[-2:])
