"""`distance_decay`."""

import warnings

import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose
from curves import minimize_residuals
from monte_carlo import assert_rate, parametrize_reps

import jaxreg
from jaxreg import JaxregWarning

FORMULA = "log(Y) ~ log(K) + log(L)"


def make_firms(rng, regions, n, delta=0.5, noise=0.2):
    size = regions * n
    data = pd.DataFrame({name: rng.lognormal(0, 0.6, size) for name in "KLU"})
    data["D"], data["region"] = rng.uniform(0, 100, size), np.arange(regions).repeat(n)
    errors = rng.normal(0, noise, size) * np.sqrt(data.U)
    spillover = delta * np.exp(-0.05 * data.D) * data.U
    return data.assign(Y=np.e * data.K**0.3 * data.L**0.6 * np.exp(spillover + errors))


def fit_scipy(data, exposure):
    linear = np.column_stack([np.ones(len(data)), np.log(data.K), np.log(data.L)])
    y = np.log(data.Y.values)
    return minimize_residuals(
        lambda p: y - linear @ p[:3] - p[3] * exposure(p[4]), [1, 0.3, 0.6, 0.5, 0.05]
    )


@pytest.mark.parametrize("unit", [1, 1e3, 1e-7])
def test_converges_without_start_in_any_units(rng, unit):
    data = make_firms(rng, 1, 500)
    result = fit_scipy(data, lambda lam: np.exp(-lam * data.D.values) * data.U.values)
    fit = jaxreg.distance_decay(
        FORMULA, data.assign(D=data.D * unit), distance="D", size="U", vcov="iid"
    )
    assert fit.terms == ["Intercept", "log(K)", "log(L)", "delta", "lam"]
    assert_allclose(fit.coef * [1, 1, 1, 1, unit], result.x, rtol=1e-7)
    se = np.sqrt(np.diag(np.linalg.inv(result.jac.T @ result.jac)) * 2 * result.cost / 495)
    assert_allclose(fit.se * [1, 1, 1, 1, unit], se, rtol=1e-6)
    half_distance = jaxreg.wald(fit, "log(2) / lam")
    assert_allclose(
        [fit.half_distance, fit.half_distance_se], [*half_distance.estimate, *half_distance.se]
    )
    assert "half_distance" in str(fit)
    assert fit.glance().sup_p_value[0] < 0.001


def test_upper_bound_keeps_the_rate_from_going_negative(rng):
    data = make_firms(rng, 1, 500).assign(
        D=lambda data: 100 - data.D
    )  # the effect increases with distance
    fit = jaxreg.distance_decay(FORMULA, data, bounds={"lam": (-np.inf, None)})
    result = fit_scipy(data, lambda lam: np.exp(lam * (data.D.values - 100)) * data.U.values)
    assert_allclose(fit.coef[-1], -result.x[-1], rtol=1e-6)
    with warnings.catch_warnings(action="ignore", category=JaxregWarning):
        default = jaxreg.distance_decay(FORMULA, data)
        capped = jaxreg.distance_decay(FORMULA, data, bounds={"lam": (None, 2)})
    assert default.coef[-1] >= 0
    assert_allclose(capped.coef, default.coef, rtol=1e-6)


def test_converges_from_start_in_wrong_units(rng):
    data = make_firms(rng, 20, 150)
    expected = jaxreg.distance_decay(FORMULA, data, by="region").coef
    fit = jaxreg.nls(
        "log(Y) ~ a + bK*log(K) + bL*log(L) + delta*exp(-lam*D)*U",
        data.assign(D=data.D * 1000),
        params=["a", "bK", "bL", "delta"],
        start={"lam": 0.1},
        by="region",
    )
    assert_allclose(fit.coef * [1, 1, 1, 1, 1000], expected, rtol=1e-6)


def make_source_tables(rng):
    """Return firms, their sources, the SciPy exposure function and each source's firm index."""
    data = (
        make_firms(rng, 1, 300, delta=0)
        .drop(columns=["D", "U"])
        .assign(firm=np.arange(300).astype(str))
    )
    firm_indices = rng.integers(295, size=1200)
    pairs = pd.DataFrame(
        {
            "firm": firm_indices.astype(str),
            "km": rng.uniform(0, 100, 1200),
            "staff": rng.lognormal(size=1200),
        }
    )
    D, U = pairs.km.values.copy(), pairs.staff.values

    def exposure(lam):
        return (firm_indices == np.arange(300)[:, None]) @ (np.exp(-lam * D) * U)

    data["Y"] *= np.exp(0.5 * exposure(0.05))
    pairs.loc[0, "km"] = np.nan  # makes that firm's exposure missing
    return data, pairs, exposure, firm_indices


def test_source_table_fit_equals_scipy(rng):
    data, pairs, exposure, firm_indices = make_source_tables(rng)
    valid_mask = np.arange(300) != firm_indices[0]
    fit = jaxreg.distance_decay(FORMULA, data, "km", "staff", sources=pairs, on="firm")
    assert fit.nobs == 299
    assert_allclose(
        fit.coef, fit_scipy(data[valid_mask], lambda lam: exposure(lam)[valid_mask]).x, rtol=1e-7
    )
    assert_allclose(fit.predict(data), fit.fitted, equal_nan=True)
    assert fit.test().p_value < 0.001


def test_prediction_for_new_firm_uses_given_sources(rng):
    data, pairs, _, _ = make_source_tables(rng)
    fit = jaxreg.distance_decay(FORMULA, data, "km", "staff", sources=pairs, on="firm")
    new_firm = {"K": [1.0], "L": [1.0], "firm": ["new"]}
    with pytest.warns(JaxregWarning, match="new key"):
        assert np.isnan(fit.predict(new_firm)).all()
    new_sources = {"firm": ["new"], "km": [10.0], "staff": [2.0]}
    assert_allclose(
        fit.predict(new_firm, new_sources),
        fit.coef[0] + 2 * fit.coef[3] * np.exp(-10 * fit.coef[4]),
    )
    assert_allclose(fit.predict(new_firm, pairs[:0]), fit.coef[0])


def test_source_table_with_missing_key_raises(rng):
    data, pairs, _, _ = make_source_tables(rng)
    with pytest.raises(ValueError, match="missing key"):
        jaxreg.distance_decay(FORMULA, data, "km", "staff", pairs.shift(), "firm")


def test_source_key_of_different_type_raises(rng):
    data, pairs, _, firm_indices = make_source_tables(rng)
    with pytest.raises(ValueError, match="same type"):
        jaxreg.distance_decay(FORMULA, data, "km", "staff", pairs.assign(firm=firm_indices), "firm")


def test_sizes_that_are_zero_or_absorbed_are_not_identified(rng):
    data = make_firms(rng, 1, 300).assign(town=np.arange(300) % 20)
    linear = jaxreg.ols(FORMULA, data)
    with pytest.warns(JaxregWarning, match="Not identified: delta, lam"):
        fit = jaxreg.distance_decay(FORMULA, data.assign(U=0))
    assert_allclose([fit.coef[:3], fit.se[:3]], [linear.coef, linear.se])
    assert np.isnan(fit.test().p_value)

    data = data.assign(D=data.town * 3.1, U=np.sqrt(data.town))
    linear = jaxreg.ols(FORMULA + " | town", data)
    with pytest.warns(JaxregWarning, match="Not identified: delta, lam"):
        fit = jaxreg.distance_decay(FORMULA + " | town", data)
    assert_allclose([fit.coef[:2], fit.se[:2]], [linear.coef, linear.se])


def test_profile_past_overflow_is_unbounded():
    rng = np.random.default_rng(1)
    D, U = rng.uniform(0, 100, 150), rng.lognormal(size=150)
    y = 1 + 0.2 * np.exp(-0.08 * D) * U + 0.6 * rng.normal(size=150)
    fit = jaxreg.distance_decay("y ~ 1", {"y": y, "D": D, "U": U}, vcov="iid")
    assert tuple(jaxreg.profile_interval(fit, "lam")) == (0, np.inf)


def test_converges_with_many_controls(rng):
    data = make_firms(rng, 1, 600).assign(industry=rng.integers(12, size=600))
    dummies = jaxreg.distance_decay(FORMULA + " + C(industry)", data)
    absorbed = jaxreg.distance_decay(FORMULA + " | industry", data)
    assert_allclose(dummies.coef[-2:], absorbed.coef[-2:], rtol=1e-7)
    assert_allclose(dummies.se[-2:], absorbed.se[-2:], rtol=1e-6)
    assert_allclose(dummies.test().statistic, absorbed.test().statistic)


@parametrize_reps(quick=200, full=2000)
def test_intervals_have_nominal_coverage(rng, reps):
    fit = jaxreg.distance_decay(FORMULA, make_firms(rng, reps, 400), by="region")
    table = fit.tidy().set_index("term")
    for term, truth in (("delta", 0.5), ("lam", 0.05)):
        covered = (table.conf_low[term] < truth) & (truth < table.conf_high[term])
        assert_rate(covered.mean(), reps, 0.95, (0.93, 0.97), 2000)
    assert np.mean(fit.test().p_value <= 0.05) > 0.98


@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
@pytest.mark.parametrize("cluster", [None, "town"])
@parametrize_reps(quick=200, full=2000)
def test_sup_test_has_nominal_size(rng, cluster, reps):
    data = make_firms(rng, reps, 400, delta=0).assign(town=lambda d: d.index // 4)
    if cluster:
        data["D"] = data.groupby("town").D.transform("first")
        data["Y"] *= np.exp(rng.normal(0, 0.3, len(data) // 4)).repeat(4)
    fit = jaxreg.distance_decay(FORMULA, data, by="region", cluster=cluster)
    assert_rate(np.mean(fit.test().p_value <= 0.05), reps, 0.05, (0.03, 0.07), 2000)


def test_negative_distance_raises(rng):
    data = make_firms(rng, 1, 50)
    with pytest.raises(ValueError, match="negative distances"):
        jaxreg.distance_decay(FORMULA, data.assign(D=data.D - 50))


def test_sources_without_key_raise(rng):
    data = make_firms(rng, 1, 50)
    with pytest.raises(ValueError, match="go together"):
        jaxreg.distance_decay(FORMULA, data, sources=data)


def test_column_named_like_a_parameter_raises(rng):
    data = make_firms(rng, 1, 50)
    with pytest.raises(ValueError, match="clashes"):
        jaxreg.distance_decay("log(Y) ~ lam", data.assign(lam=data.K))


def test_unmatched_source_warns(rng):
    data = make_firms(rng, 1, 200).assign(firm=np.arange(200))
    sources = pd.concat([data, data[:2].assign(firm=999)])
    with pytest.warns(jaxreg.JaxregWarning, match=r"2 row.*match no row.*999"):
        fit = jaxreg.distance_decay(FORMULA, data, sources=sources, on="firm")
    assert_allclose(fit.coef, jaxreg.distance_decay(FORMULA, data).coef, 1e-6)


def test_table_has_the_sup_test_and_intervals_that_cover_when_delta_is_weak(rng):
    distance, size = rng.uniform(0, 60, 60_000), rng.lognormal(0, 0.5, 60_000)
    data = {"g": np.arange(60_000) // 200, "D": distance, "U": size}
    data["y"] = 0.6 * np.exp(-0.1 * distance) * size + rng.normal(size=60_000)
    with warnings.catch_warnings(action="ignore", category=jaxreg.JaxregWarning):
        fit = jaxreg.distance_decay("y ~ 1", data, by="g")
    table = dict(list(fit.tidy().groupby("term")))
    assert_allclose(table["delta"].p_value, fit.test().p_value)
    for term, truth in (("lam", 0.1), ("half_distance", np.log(2) / 0.1)):
        rows = table[term]
        assert ((rows.conf_low <= truth) & (truth <= rows.conf_high)).mean() > 0.93
        is_weak = fit.test().p_value > 0.05
        assert 0 < is_weak.mean() < 1 and (rows.conf_low[is_weak] == 0).all()
        assert np.isinf(rows.conf_high[is_weak]).all() and np.isfinite(rows.conf_high).mean() > 0.2
