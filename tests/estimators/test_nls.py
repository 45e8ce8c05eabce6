"""`nls` on frames, and `profile_interval`."""

import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from assertions import assert_allclose
from curves import (
    DECAY,
    compute_decay_jacobian,
    fit_scipy_decay,
    make_decay_data,
    minimize_residuals,
)
from oracles import load_dataset
from scipy import optimize, stats

import jaxreg
from jaxreg import JaxregWarning

ABC = ["a", "b", "c"]


@pytest.mark.parametrize("vcov", ["iid", "HC0", "HC1", "HC2", "HC3", "cluster"])
def test_every_covariance_equals_statsmodels_on_the_jacobian(rng, vcov):
    data = make_decay_data(rng)
    options = {"cluster": "firm"} if vcov == "cluster" else {"vcov": vcov}
    fit = jaxreg.nls(DECAY, data, ["a", "b"], {"c": 1}, weights="w", **options)
    result = fit_scipy_decay(data.x.values, data.y.values, data.w.values)
    assert fit.terms == ABC
    assert_allclose(fit.coef, result.x, rtol=1e-7)
    assert_allclose(fit.residuals, -result.fun / np.sqrt(data.w), atol=1e-7)
    linear = sm.WLS(fit.residuals, compute_decay_jacobian(fit.coef, data.x), data.w).fit(
        cov_type={"iid": "nonrobust"}.get(vcov, vcov),
        cov_kwds={"groups": data.firm} if vcov == "cluster" else None,
    )
    assert_allclose(fit.vcov, linear.cov_params(), rtol=1e-7)
    tss = data.w @ (data.y - np.average(data.y, weights=data.w)) ** 2
    assert_allclose([fit.rss, fit.r2], [2 * result.cost, 1 - 2 * result.cost / tss])


def test_ragged_groups_equal_the_loop(rng):
    data = make_decay_data(rng, [15, 40, 700, 20_000, 33, 3, 2, 6])
    data.loc[data.g == 7, "y"] = np.nan
    data.loc[data.g == 5, "y"] = 1 + 3 * np.exp(-0.7 * data.x)
    with pytest.warns(JaxregWarning, match="3 of 8 groups"):
        fit = jaxreg.nls(DECAY, data, ABC, by="g")
    assert fit.status.tolist() == ["ok"] * 5 + ["no_residual_df", "too_few_rows", "no_data"]
    for g, part in list(data.groupby("g"))[:6]:
        assert_allclose(fit.coef[g], fit_scipy_decay(part.x.values, part.y.values).x, rtol=1e-6)
    assert np.isnan(fit.coef[6:]).all()
    assert_allclose(fit.predict(data[data.g < 5]), fit.fitted[data.g < 5])
    with pytest.warns(JaxregWarning, match="new group"):
        assert np.isnan(fit.predict({"x": [1.0], "g": [9]})).all()


def test_order_names_and_pickling_do_not_matter(rng):
    data = make_decay_data(rng)
    fit = jaxreg.nls(DECAY, data, ABC)
    other = jaxreg.nls("y ~ z + `b 1` * np.exp(-c * x)", data[::-1], ["c", "z", "b 1"])
    assert_allclose(other.coef[[1, 2, 0]], fit.coef, rtol=1e-8)
    assert_allclose(other.se[[1, 2, 0]], fit.se, rtol=1e-7)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(data), fit.fitted)
    assert_allclose(jaxreg.wald(fit, "a + b").estimate, fit.coef[:2].sum())


def test_python_model_equals_formula(rng):
    def model(x, a, b, c):
        return a + b * jnp.exp(-c * x)

    data = make_decay_data(rng)
    fit = jaxreg.nls(model, data, ABC, outcome="y")
    assert_allclose(fit.coef, fit_scipy_decay(data.x.values, data.y.values).x, rtol=1e-7)


def test_python_model_that_mixes_rows_raises(rng):
    data = make_decay_data(rng)
    with pytest.raises(ValueError, match="other rows"):
        jaxreg.nls(lambda x, a: a * (x - x.mean()), data, ["a"], outcome="y")


@pytest.mark.parametrize("effects", ["firm", "firm + year"])
def test_fixed_effects_equal_dummies(rng, effects):
    data = make_decay_data(rng, [90, 120])
    data["y"] += data.firm * 10 + data.year**2 * ("year" in effects)
    formula = f"y ~ b*exp(-c*x) | {effects}"
    fit = jaxreg.nls(formula, data, ["b"], {"c": 500}, by="g", weights="w", vcov="HC1")
    for g, part in data.groupby("g"):
        columns = effects.split(" + ")
        dummies = pd.get_dummies(part[columns].astype(str), drop_first=True).assign(one=1)
        dummies, x, root = dummies.to_numpy(float), part.x.values, np.sqrt(part.w.values)

        def residuals(p, dummies=dummies, x=x, root=root, y=part.y.values):
            return root * (y - p[0] * np.exp(-p[1] * x) - dummies @ p[2:])

        result = minimize_residuals(residuals, [3, 0.7, *np.linalg.lstsq(dummies, part.y)[0]])
        assert_allclose(fit.coef[g], result.x[:2], rtol=1e-6)
        assert_allclose(
            fit.se[g], sm.OLS(result.fun, result.jac).fit(cov_type="HC1").bse[:2], rtol=1e-6
        )
        assert_allclose(fit.residuals[data.g == g], result.fun / root, atol=1e-6)
    assert_allclose(fit.predict(data), fit.fitted)
    if effects == "firm":
        other = jaxreg.nls(formula, data, ["b", "c"], by="g", weights="w", optimizer=optax.lbfgs())
        assert_allclose(other.coef, fit.coef, rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "lost"),
    [("y ~ a + b*d*exp(-c*x)", "b, d"), (DECAY, "d"), (DECAY + " + d*zero", "d")],
)
def test_unidentified_parameters_are_reported(rng, formula, lost):
    data = make_decay_data(rng).assign(zero=0)
    clean = jaxreg.nls(DECAY, data, ABC)
    with pytest.warns(JaxregWarning, match=f"Not identified: {lost}"):
        fit = jaxreg.nls(formula, data, [*ABC, "d"])
    assert np.isnan(fit.se).tolist() == [name in lost for name in fit.terms]
    assert_allclose(fit.coef[[0, 2]], clean.coef[[0, 2]], rtol=1e-7)
    assert_allclose(fit.se[[0, 2]], clean.se[[0, 2]], rtol=1e-6)
    assert_allclose(fit.fitted, clean.fitted, rtol=1e-7)


def test_timestamp_offset_costs_no_accuracy(rng):
    data = make_decay_data(rng).assign(s=np.arange(60.0), t=1.7e9 + np.arange(60))
    data["y"] += 0.02 * data.s
    baseline, shifted = (jaxreg.nls(f"{DECAY} + d*{t}", data, [*ABC, "d"]) for t in "st")
    assert_allclose(shifted.coef[1:], baseline.coef[1:], rtol=1e-6)
    assert_allclose(shifted.se[1:], baseline.se[1:], rtol=1e-6)

    data["y"] = 5 / (1 + np.exp(3 - 0.1 * data.s)) + rng.normal(0, 0.1, 60)
    baseline, shifted = (jaxreg.nls(f"y ~ a / (1 + exp(b - c*{t}))", data, ABC) for t in "st")
    assert_allclose(shifted.coef[[0, 2]], baseline.coef[[0, 2]], rtol=1e-6)
    assert_allclose(shifted.se[[0, 2]], baseline.se[[0, 2]], rtol=1e-5)


def test_converges_despite_nan_start_and_powers_of_zero(rng):
    x = np.repeat([0, 0.2, 0.5, 1, 2, 5, 10, 30], 3)
    y = 4 * x**0.8 / (2**0.8 + x**0.8) + rng.normal(0, 0.05, 24)
    fit = jaxreg.nls(
        "y ~ a * x**c / (b**c + x**c)", {"x": x, "y": y}, start={"a": 1, "b": -1, "c": 0.5}
    )
    result = minimize_residuals(lambda p: p[0] / (1 + (p[1] / x[3:]) ** p[2]) - y[3:], [4, 2, 0.8])
    assert_allclose(fit.coef, result.x, rtol=1e-7)


def test_perfect_fit_has_no_p_values(rng):
    data = make_decay_data(rng).eval("y = 1 + 3 * exp(-0.7 * x)")
    with pytest.warns(JaxregWarning, match="perfect_fit"):
        fit = jaxreg.nls(DECAY, data, ABC)
    assert_allclose(fit.coef, [1, 3, 0.7], rtol=1e-12)
    assert fit.tidy().p_value.isna().all()


def test_rows_that_are_not_finite_are_dropped_unless_where_avoids_them(rng):
    data = make_decay_data(rng).eval("e = exp(x)")
    clean = jaxreg.nls(DECAY, data[2:], ABC)
    data.loc[0, "e"], data.loc[1, "y"] = 0, None
    with pytest.warns(JaxregWarning, match=r"1 row\(s\) where log\(e\) is not finite"):
        fit = jaxreg.nls("y ~ a + b*exp(-c*log(e))", data, ABC)
    assert_allclose(fit.coef, clean.coef, rtol=1e-7)
    assert np.isnan(fit.fitted[:2]).all()
    assert jaxreg.nls("y ~ a + where(e > 0, b*log(e), 0)", data, ["a", "b"]).nobs == 59


def test_too_few_steps_is_never_ok(rng):
    with pytest.warns(JaxregWarning, match="not_converged"):
        fit = jaxreg.nls(DECAY, make_decay_data(rng), ABC, max_steps=0)
    assert np.isnan(fit.se).all()


def test_matches_reference_on_soybean_growth_curves():
    soybean = load_dataset("nlme", "Soybean")
    formula = "weight ~ A/(1+exp((m-Time)/s))"
    for options in ({"params": ["A", "m", "s"]}, {"start": {"A": 1, "m": 1, "s": 1}}):
        with pytest.warns(
            JaxregWarning, match=r"1 of 48 .* Not identified: m \(in 1\), s \(in 1\)\."
        ):
            fit = jaxreg.nls(formula, soybean, by="Plot", **options)
        plots = fit.groups.tolist()
        assert np.median(fit.coef[:, 0]) == pytest.approx(19.8, abs=0.05)
        assert fit.coef[plots.index("1988P6"), 0] == pytest.approx(164, abs=0.5)
        assert fit.rss[plots.index("1989P8")] == pytest.approx(26.321, abs=5e-4)


def test_profile_interval_equals_refitting(rng):
    data = make_decay_data(rng, [12, 25])
    fit = jaxreg.nls(DECAY, data, ABC, by="g", vcov="iid")
    low, high = jaxreg.profile_interval(fit, "c", 0.9)
    for g, part in data.groupby("g"):
        target = fit.rss[g] * (1 + stats.t.ppf(0.95, len(part) - 3) ** 2 / (len(part) - 3))

        def excess(c, part=part, target=target):
            return sm.OLS(part.y, sm.add_constant(np.exp(-c * part.x))).fit().ssr - target

        ends = [optimize.brentq(excess, fit.coef[g, 2], end) for end in (0.01, 5)]
        assert_allclose([low[g], high[g]], ends, rtol=1e-6)


def test_profile_of_a_linear_parameter_is_its_robust_interval(rng):
    fit = jaxreg.nls("y ~ a + b*x", make_decay_data(rng), ["a", "b"], cluster="firm")
    table = jaxreg.profile_interval(fit, "b").tidy()
    assert_allclose(table[["conf_low", "conf_high"]], fit.tidy()[["conf_low", "conf_high"]][1:])


def test_flat_profile_ends_at_the_bound_or_at_infinity():
    x = np.arange(12.0)
    data = {"x": x, "y": np.exp(-x) + 0.5 * np.cos(2.4 * x + 4)}
    fit = jaxreg.nls(DECAY, data, ABC, bounds={"c": (1e-3, None)}, vcov="iid")
    assert tuple(jaxreg.profile_interval(fit, "c", 0.99)) == (1e-3, np.inf)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"formula": "y ~ a + b*exp(-c*xx)"}, ValueError, "no column 'xx'.*params="),
        ({"formula": "y ~ a + b*x^c"}, ValueError, "not a power"),
        ({"formula": "y/c ~ a + b*x"}, ValueError, "outcome holds the parameter 'c'"),
        ({"formula": "y ~ a + b*center(c*x)"}, ValueError, "takes no parameters"),
        ({"formula": "y ~ a + b*open(c)"}, ValueError, "not a function"),
        ({"formula": "y ~ a + b*(x > c)"}, ValueError, "'c'.* no derivative"),
        ({"formula": "a + b*x"}, ValueError, "two sides"),
        ({"formula": "y ~ a + b*text"}, TypeError, "holds text"),
        ({"params": None}, ValueError, "Name the parameters"),
        ({"start": {"c": 1}}, ValueError, "named twice"),
        ({"params": ["a", "b"], "start": {"c": "1"}}, TypeError, "must be a number"),
        ({"params": ["a", "b"], "start": {"c": [1, 2]}}, ValueError, "one number"),
        ({"bounds": {"d": (0, 1)}}, ValueError, "names 'd'"),
        ({"bounds": {"c": (1, 0)}}, ValueError, "bounds of 'c'"),
        ({"vcov": "HC9"}, ValueError, "vcov"),
    ],
)
def test_invalid_arguments_raise(rng, change, error, message):
    call = {"formula": DECAY, "data": make_decay_data(rng).assign(text="u"), "params": ABC}
    with pytest.raises(error, match=message):
        jaxreg.nls(**(call | change))


YEARS = np.arange(1960.0, 2020)


@pytest.mark.parametrize(
    ("formula", "truth"),
    [
        ("y ~ a / (1 + b*exp(-c*x))", 100 / (1 + 30 * np.exp(-0.12 * (YEARS - 1960)))),
        ("y ~ a * exp(-b*exp(-c*x))", 100 * np.exp(-5 * np.exp(-0.1 * (YEARS - 1960)))),
    ],
)
def test_growth_curves_converge_in_calendar_years(rng, formula, truth):
    y = truth + rng.normal(size=60)
    baseline, shifted = (jaxreg.nls(formula, {"x": x, "y": y}, ABC) for x in (YEARS - 1960, YEARS))
    assert_allclose(
        [shifted.coef[::2], shifted.se[::2]], [baseline.coef[::2], baseline.se[::2]], rtol=1e-6
    )
    assert_allclose(np.log(shifted.coef[1] / baseline.coef[1]), 1960 * baseline.coef[2], rtol=1e-6)


@pytest.mark.parametrize("span", [3, 1e6])
def test_compound_growth_converges_in_any_time_unit(rng, span):
    x = np.linspace(0, 1, 60)
    y = 3 * np.exp(x) + rng.normal(0, 0.05, 60)
    a, rate = minimize_residuals(lambda p: p[0] * np.exp(p[1] * x) - y, [3, 1]).x
    fit = jaxreg.nls("y ~ a * (1 + r)**x", {"x": x * span, "y": y}, ["a", "r"])
    assert_allclose(fit.coef, [a, np.expm1(rate / span)], rtol=1e-6)


def test_constant_outcome_has_no_rate(rng):
    with pytest.warns(JaxregWarning, match="Not identified: .*c"):
        jaxreg.nls(DECAY, make_decay_data(rng).assign(y=2.0), ABC)


def test_profile_does_not_jump_over_a_pole():
    x, y = np.arange(1.0, 13), np.array([49, 17, 75, 84, 106, 128, 125, 164, 173, 240, 218, 227])
    fit = jaxreg.nls("y ~ V*x/(K + x)", {"x": x, "y": y}, ["V", "K"], vcov="iid")
    target = fit.rss * (1 + stats.t.ppf(0.975, 10) ** 2 / 10)
    low = optimize.brentq(lambda K: sm.OLS(y, x / (K + x)).fit().ssr - target, 1, 100)
    assert_allclose(tuple(jaxreg.profile_interval(fit, "K")), [low, np.inf], rtol=1e-6)


def test_parameter_shadowing_a_column_is_reported(rng):
    with pytest.warns(JaxregWarning, match=r"\['c'\] are ignored"):
        jaxreg.nls(DECAY, make_decay_data(rng).assign(c=1), ABC)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, power=1, b=0.5: a * x**power + b,
        lambda x, a, power=1, b=0.5, /: a * x**power + b,
        lambda x, *, a, power=1, b: a * x**power + b,
    ],
    ids=["default", "positional-only", "keyword-only"],
)
def test_python_model_binds_arguments_by_name(data, model):
    fit = jaxreg.nls(model, data, outcome="y", start={"a": 1.0, "b": 1.0})
    assert_allclose(fit.coef, np.polyfit(data.x, data.y, 1))


def test_search_finds_a_narrow_peak_between_neighboring_draws():
    rng = np.random.default_rng(84)
    x = rng.uniform(0, 20, 30)
    y = 1 + 2 / (1 + (x - rng.uniform(2, 18)) ** 2) + 0.1 * rng.normal(size=30)
    fit = jaxreg.nls("y ~ a + b/(1 + (x - m)**2)", {"x": x, "y": y}, params=["a", "b", "m"])
    grid_rss = [
        np.polyfit(1 / (1 + (x - m) ** 2), y, 1, full=True)[1][0] for m in np.linspace(0, 20, 401)
    ]
    assert fit.rss <= min(grid_rss)
