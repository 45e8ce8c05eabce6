"""The search of `nls`: ties, aliases, global minima and identification."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from assertions import assert_allclose
from curves import DECAY, LOG_DOSE, LOGISTIC, fit_scipy_decay, make_decay_data, minimize_residuals
from oracles import load_dataset

import jaxreg
from jaxreg import JaxregWarning
from jaxreg.runtime import tuning

SINUSOID = "y ~ a*sin(w*t + p) + c"
MATURITIES = np.array([1, 2, 3, 5, 6, 11, 12, 36, 60, 120.0])


def stack_groups(y, **columns):
    data = {name: np.tile(column, len(y)) for name, column in columns.items()}
    return pd.DataFrame(data | {"y": np.ravel(y), "g": np.arange(len(y)).repeat(len(y[0]))})


@pytest.mark.parametrize("design", ["even", "rounded", "gaps", "irregular", "timestamps"])
def test_sinusoids_avoid_aliases_and_take_one_branch(rng, design):
    t = {
        "even": np.arange(48.0),
        "rounded": 12 * np.round(np.arange(48) / 12, 2),
        "gaps": 1.0 * rng.choice(120, 48, replace=False),
        "irregular": rng.uniform(0, 48, 48),
        "timestamps": 1.7e9 + np.arange(48),
    }[design]
    w, p = np.linspace(0.3, 3, 6), rng.uniform(-3, 3, 6)
    y = np.sin(w[:, None] * t + p[:, None]) + rng.normal(0, 0.1, (6, 48))
    fit = jaxreg.nls(SINUSOID, stack_groups(y, t=t), list("awpc"), by="g")
    assert_allclose(fit.coef[:, 1], w, atol=0.01)
    assert_allclose(fit.coef[:, 0], np.ones(6), atol=0.1)
    if design != "timestamps":
        assert_allclose(fit.coef[:, 2], p, atol=0.2)


def test_ovary_frequencies_are_below_nyquist():
    data = load_dataset("nlme", "Ovary")
    formula = "follicles ~ A + B*sin(2*pi*w*Time) + C*cos(2*pi*w*Time)"
    frequencies = jaxreg.nls(formula, data, list("ABCw"), by="Mare").coef[:, 3]
    assert ((frequencies > 0.5) & (frequencies < 3)).all()


def test_high_frequency_and_period_are_found(rng):
    t = rng.uniform(0, 1000, 3000)
    data = {"t": t, "y": 2 * np.sin(0.4 * np.pi * t) + rng.normal(0, 0.3, 3000)}
    assert_allclose(jaxreg.nls("y ~ a*sin(2*pi*t/P)", data, ["a", "P"]).coef, [2, 5], atol=0.03)


def test_start_above_nyquist_is_respected(rng):
    t = np.arange(48.0)
    data = {"t": t, "y": np.sin(0.5 * t + 1) + rng.normal(0, 0.05, 48)}
    fit = jaxreg.nls(SINUSOID, data, ["a", "c", "p"], {"w": 0.5 + 2 * np.pi})
    assert_allclose(fit.coef[-1], 0.5 + 2 * np.pi, atol=0.01)


def test_traced_search_finds_frequencies_of_ragged_groups(rng, x64):
    t, groups = np.append(np.arange(40.0), np.arange(25.0)), np.repeat([0, 1], [40, 25])
    y = np.sin(np.array([0.7, 2.6])[groups] * t) + rng.normal(0, 0.05, 65)
    fit = jaxreg.arrays.nls(lambda w, t: jnp.sin(w * t), np.nan, t, y, groups=groups)
    assert_allclose(fit.params, [0.7, 2.6], atol=0.01)


def test_exchangeable_rates_take_one_branch_and_are_reported():
    formula = "conc ~ Dose*ka/(V*(ka - ke))*(exp(-ke*Time) - exp(-ka*Time))"
    data = load_dataset("datasets", "Theoph")
    fit = jaxreg.nls(formula, data, ["ka", "ke", "V"], by="Subject")
    assert (fit.coef[:, 0] < fit.coef[:, 1]).all()
    assert "ka and ke exchanged" in " ".join(str(fit).split())
    started = jaxreg.nls(formula, data, ["V"], {"ka": 1, "ke": 0.1}, by="Subject")
    assert_allclose(started.coef[:, [2, 1]], fit.coef[:, :2], rtol=1e-6)


def test_model_without_symmetry_reports_none(rng):
    assert "Other optima" not in str(jaxreg.nls(DECAY, make_decay_data(rng), ["a", "b", "c"]))


def test_nelson_siegel_reaches_global_minima_and_keeps_singular_ones():
    yields, t = load_dataset("Ecdat", "Irates").iloc[::6, -10:].to_numpy(), MATURITIES
    loading = "(1 - exp(-t/tau))/(t/tau)"
    formula = f"y ~ b0 + b1*{loading} + b2*({loading} - exp(-t/tau))"
    with pytest.warns(JaxregWarning, match="singular_jacobian"):
        fit = jaxreg.nls(
            formula,
            stack_groups(yields, t=t),
            ["b0", "b1", "b2", "tau"],
            bounds={"tau": (0, None)},
            by="g",
            vcov="iid",
        )
    designs = (
        np.column_stack([t**0, -np.expm1(-t / tau) * tau / t, np.exp(-t / tau)])
        for tau in np.geomspace(0.2, 3000, 1000)
    )
    scanned = np.min([np.linalg.lstsq(X, yields.T)[1] for X in designs], axis=0)
    assert (fit.rss <= scanned * (1 + 1e-6)).all()
    is_singular = fit.status == "singular_jacobian"
    assert is_singular.sum() > 30
    assert_allclose(fit.coef[0], [2.2826049, -1.9125605, 0, 30.45621], rtol=1e-3, atol=1e-3)
    assert np.isnan(fit.se[is_singular, 2:]).all()
    assert np.isfinite(fit.se[0, :2]).all()
    assert np.isfinite(fit.predict({"t": [240.0], "g": [0]})).all()


@pytest.mark.parametrize("effects", ["", "| origin + destination"])
def test_logarithmic_parameter_is_free_of_units(rng, effects):
    distance, (origin, destination) = rng.lognormal(6, 1, 300), rng.integers(8, size=(2, 300))
    y = np.exp(1 - 0.225 * np.log(distance)) + rng.normal(0, 0.02, 300)
    data = {"D": distance, "origin": origin, "destination": destination}
    fits = [
        jaxreg.nls(f"Y ~ exp(a + b*log(D)) {effects}", data | {"Y": y * unit}, ["a", "b"])
        for unit in (1, 1e9)
    ]
    assert_allclose(fits[0].coef, [1, -0.225], atol=0.05)
    assert_allclose(fits[1].coef, fits[0].coef + np.array([np.log(1e9), 0]), rtol=1e-7)


def test_rounding_error_is_not_a_lower_rss():
    """SciPy reaches 652.7. Cancellation gives 631.0 at bottom = -1e16."""
    y = [60, 72, 85, 83, 86, 100, 95, 94, 105, 98, 102, 102, 104, 116, 101, 109, 102, 91, 106, 96.0]

    def logistic(p, x):
        return p[0] + (p[1] - p[0]) / (1 + 10 ** (p[3] * (x - p[2])))

    fit = jaxreg.arrays.nls(logistic, np.array([0, 100, -7, 1.0]), LOG_DOSE, np.array(y))
    assert_allclose(fit.rss, 652.7, atol=0.1)


def test_bound_does_not_identify_a_product(rng):
    x = np.arange(1.0, 11)
    data, bounds = {"x": x, "y": 6 * x + rng.normal(0, 0.1, 10)}, {"a": (1, 2), "b": (1, 10)}
    with pytest.warns(JaxregWarning, match="Not identified: a, b"):
        fit = jaxreg.nls("y ~ a*b*x", data, ["a", "b"], bounds=bounds)
    assert_allclose(fit.fitted, x * (x @ data["y"]) / (x @ x))


def test_bound_removes_only_the_errors_that_it_invalidates(rng):
    x, z = rng.uniform(5, 6, 200), rng.normal(size=200)
    data = {"x": x, "z": z - z.mean(), "y": 1 - x + z + rng.normal(0, 0.1, 200)}
    with pytest.warns(JaxregWarning, match="No standard error: a, b"):
        fit = jaxreg.nls("y ~ a + b*x + c*z", data, ["a", "b", "c"], bounds={"b": (0, None)})
    assert_allclose(fit.se[2], jaxreg.ols("y ~ z", data).se[1])
    assert np.isfinite([*jaxreg.profile_interval(fit, "a")]).all()


def test_steep_curve_points_to_a_profile_interval_between_doses(rng):
    y = 100 * (LOG_DOSE < -7) + np.tile([-2, 2], 10)
    with pytest.warns(JaxregWarning, match="too steep.*profile_interval"):
        fit = fit_logistic(y)
    low, high = jaxreg.profile_interval(fit, "middle")
    assert_allclose([low, high], np.unique(LOG_DOSE)[[4, 5]], atol=0.03)


def fit_logistic(y):
    data = {"log_dose": LOG_DOSE, "y": y}
    return jaxreg.nls(LOGISTIC, data, ["bottom", "top", "middle", "hill"], vcov="iid")


def test_profile_is_infinite_on_a_plateau_and_follows_the_lowest_branch():
    """The expected ends are those of a profile by a grid search."""
    y = [72, 63, 82, 85, 91, 101, 104, 94, 95, 90, 105, 103, 97, 90, 95, 81, 98, 101, 103, 99]
    assert jaxreg.profile_interval(fit_logistic(y), "middle").conf_high == np.inf
    y = [17, 10, 30, 18, 33, 27, 62, -20, 81, 74, 83, 103, 100, 97, 108, 104, 104, 99, 117, 113]
    assert_allclose(
        [*jaxreg.profile_interval(fit_logistic(y), "middle")], [-7.13, -6.44], atol=0.02
    )


@pytest.mark.parametrize("logarithm", ["log(dose)", "log_dose"])
def test_zero_doses_are_kept_where_the_model_is_finite(rng, logarithm):
    dose = np.repeat([0, 1, 2, 4, 8, 16, 32.0], 3)
    y = 1 + 7 / (1 + (dose / 4) ** 2) + rng.normal(0, 0.2, 21)
    with np.errstate(divide="ignore"):
        data = {"dose": dose, "log_dose": np.log(dose), "y": y}
    fit = jaxreg.nls(f"y ~ c + (d - c)/(1 + exp(b*({logarithm} - log(e))))", data, list("bcde"))
    expected = minimize_residuals(
        lambda p: p[1] + (p[2] - p[1]) / (1 + ((dose + 1e-100) / p[3]) ** p[0]) - y, [2, 1, 8, 4]
    )
    assert fit.nobs == 21
    assert_allclose(fit.coef, expected.x, rtol=1e-6)
    assert_allclose(fit.predict(data), y + expected.fun, rtol=1e-6)


def test_zero_rows_are_dropped_only_in_groups_whose_estimate_excludes_them(rng):
    x = np.arange(12.0)
    y = 1 + 2 * np.maximum(x, 1e-9) ** [[0.5], [-0.5]] + rng.normal(0, 0.01, (2, 12))
    with pytest.warns(JaxregWarning, match=r"Dropped 1 row\(s\) where log\(x\)"):
        fit = jaxreg.nls("y ~ c + a*exp(b*log(x))", stack_groups(y, x=x), list("abc"), by="g")
    assert fit.nobs.tolist() == [12, 11]
    assert_allclose(fit.coef, [[2, 0.5, 1], [2, -0.5, 1]], atol=0.1)


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.lookahead(optax.adam(0.1), 5, 0.5), "lookahead"),
        (optax.contrib.sophia(0.1), "sophia"),
    ],
)
def test_optimizers_with_another_protocol_are_refused_by_name(rng, optimizer, name):
    with pytest.raises(TypeError, match=name):
        jaxreg.nls(DECAY, make_decay_data(rng), ["a", "b", "c"], optimizer=optimizer)


def test_changed_derivative_rule_is_not_served_from_a_cache(rng):
    data = make_decay_data(rng)

    def fit_with_rule(factor):
        @jax.custom_jvp
        def exp(x):
            return jnp.exp(x)

        exp.defjvp(lambda x, dx: (jnp.exp(x[0]), factor * jnp.exp(x[0]) * dx[0]))
        return jaxreg.nls(DECAY, data, ["a", "b", "c"], functions={"exp": exp}, vcov="iid")

    first, second = fit_with_rule(1.001), fit_with_rule(1.0)
    assert_allclose(second.coef, fit_scipy_decay(data.x.values, data.y.values).x, rtol=1e-6)
    assert_allclose(second.se[2] / first.se[2], 1.001, rtol=1e-6)


@pytest.mark.usefixtures("compiled")
def test_screened_batch_equals_the_full_search(rng, monkeypatch):
    x, (center, other, size) = np.linspace(0, 10, 20), rng.uniform(0, 10, (3, 40, 1))
    y = np.exp(-((x - center) ** 2) / 4) + (size / 8 - 0.6) * np.exp(-((x - other) ** 2))
    data = stack_groups(y + rng.normal(0, 0.02, y.shape), x=x)
    fit = partial(jaxreg.nls, "y ~ a*exp(-(x - m)**2/(2*s**2)) + c", data, list("amsc"), by="g")
    with warnings.catch_warnings(action="ignore", category=JaxregWarning):
        expected = fit()
        monkeypatch.setattr(tuning, "is_worth_screening", lambda *_: True)
        assert_allclose(fit().rss, expected.rss, rtol=1e-6)
