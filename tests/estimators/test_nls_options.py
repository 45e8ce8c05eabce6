"""Losses, known errors, fixed and shared parameters, likelihoods and nested curves."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from assertions import assert_allclose
from curves import DECAY, compute_decay_jacobian, decay, make_decay_data, minimize_residuals
from oracles import load_dataset
from scipy import optimize, stats

import jaxreg
from jaxreg import JaxregWarning

ABC = ["a", "b", "c"]
START = {"a": 1.0, "b": 3.0, "c": 0.7}
MICHAELIS = "rate ~ Vm*conc/(K + conc)"


def evaluate_decay(x, a, b, c):
    return a + b * np.exp(-c * x)


def add_outliers(rng, data, size=3):
    return data.assign(y=data.y + size * (rng.random(len(data)) < 0.1))


def stack_parameters(tree):
    return np.stack([tree[name] for name in ABC], axis=-1)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
def test_robust_fits_equal_scipy_and_have_sandwich_errors(rng, loss):
    data = add_outliers(rng, make_decay_data(rng, [80]))
    x, y, w = data.x.values, data.y.values, data.w.values
    options = {"loss": loss, "loss_scale": 0.1, "vcov": "HC0"}
    fit = jaxreg.nls(DECAY, data, ABC, weights="w", **options)
    expected = minimize_residuals(
        lambda p: np.sqrt(w) * (evaluate_decay(x, *p) - y), [1, 3, 0.7], loss=loss, f_scale=0.1
    )
    assert_allclose(fit.coef, expected.x, rtol=1e-6)
    assert_allclose(fit.rss, expected.fun @ expected.fun, rtol=1e-6)
    z, J = (expected.fun / 0.1) ** 2, compute_decay_jacobian(fit.coef, x) * np.sqrt(w)[:, None]
    weight, curvature = {
        "huber": (np.minimum(1, z**-0.5), z <= 1),
        "soft_l1": ((1 + z) ** -0.5, (1 + z) ** -1.5),
        "cauchy": (1 / (1 + z), (1 - z) / (1 + z) ** 2),
    }[loss]
    influence = np.linalg.solve(J.T * curvature @ J, J.T * weight * expected.fun)
    assert_allclose(
        fit.se, np.linalg.norm(influence, axis=1), rtol=0.15 if loss == "cauchy" else 1e-3
    )
    arrays = jaxreg.arrays.nls(decay, START, x, y, weights=w, **options)
    assert_allclose(arrays.vcov, fit.vcov, rtol=1e-6)


def test_classical_huber_errors_equal_statsmodels(rng):
    data = add_outliers(rng, make_decay_data(rng, [80]))
    expected = sm.RLM(data.y, sm.add_constant(data.x)).fit(tol=1e-14, conv="coefs")
    options = {"loss": "huber", "loss_scale": 1.345 * expected.scale, "vcov": "iid"}
    fit = jaxreg.nls("y ~ a + b*x", data, ["a", "b"], **options)
    assert_allclose([fit.coef, fit.se], [expected.params, expected.bse], rtol=1e-6)


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
def test_default_loss_scale_is_per_group_and_resists_gross_errors(rng, loss):
    data = add_outliers(rng, make_decay_data(rng, [60, 60]), 1e4)
    data["y"] *= 1000.0**data.g
    fit = jaxreg.nls(DECAY, data, ABC, by="g", loss=loss)
    assert_allclose(fit.coef / [[1, 1, 1], [1000, 1000, 1]], [[1, 3, 0.7]] * 2, rtol=0.15)
    constant = {"huber": 1.345, "cauchy": 2.385}[loss]
    assert_allclose(fit.glance().loss_scale / constant, [0.11, 110], rtol=0.4)
    part = data[data.g == 1]
    arrays = jaxreg.arrays.nls(decay, dict.fromkeys(ABC, np.nan), part.x, part.y, loss=loss)
    assert_allclose(stack_parameters(arrays.params), fit.coef[1], rtol=1e-6)


@pytest.mark.usefixtures("each_execution")
def test_poisson_loss_equals_a_glm(rng):
    x = rng.uniform(0, 6, 120)
    data = {"x": x, "y": rng.poisson(20 * np.exp(-0.9 * x))}
    fit = jaxreg.nls("y ~ b*exp(-c*x)", data, ["b", "c"], loss="poisson", vcov="iid")
    expected = sm.GLM(data["y"], sm.add_constant(-x), sm.families.Poisson()).fit(tol=1e-13)
    size = np.exp(expected.params[0])
    assert_allclose(fit.coef, [size, expected.params[1]])
    assert_allclose(fit.se, expected.bse * [size, 1], rtol=1e-6)
    statistics = fit.glance()[["deviance", "log_likelihood", "aic"]].iloc[0]
    assert_allclose(statistics, [expected.deviance, expected.llf, expected.aic])


def test_poisson_background_is_never_negative(rng):
    x = np.linspace(0, 12, 40)
    data = stack_counts(x, rng.poisson(evaluate_decay(x, 0.02, 30, 0.7), (30, 40)))
    with pytest.warns(JaxregWarning, match="at_bound"):
        fit = jaxreg.nls(DECAY, data, ABC, bounds={"a": (0, None)}, by="g", loss="poisson")
    assert set(fit.status) == {"ok", "at_bound"}
    with pytest.warns(JaxregWarning, match="not_converged"):
        free = jaxreg.nls(DECAY, data, ABC, by="g", loss="poisson")
    is_ok = fit.status == "ok"
    assert_allclose(free.coef[is_ok], fit.coef[is_ok], rtol=1e-5)
    assert (free.fitted[(free.status == "ok")[data.g]] > 1e-6).all()


def stack_counts(x, y):
    groups = np.arange(len(y)).repeat(len(x))
    return pd.DataFrame({"x": np.tile(x, len(y)), "y": y.ravel(), "g": groups})


@pytest.mark.parametrize("row_count", [3, 30])
def test_sigma_equals_curve_fit_with_absolute_sigma(rng, row_count):
    x, sigma = np.linspace(0, 5, row_count), rng.uniform(0.02, 0.1, row_count)
    y = evaluate_decay(x, 1, 3, 0.7) + 2 * sigma * rng.normal(size=row_count)
    coef, vcov = optimize.curve_fit(
        evaluate_decay, x, y, [1, 3, 0.7], sigma, absolute_sigma=True, xtol=1e-14, ftol=1e-14
    )
    fit = jaxreg.nls(DECAY, {"x": x, "y": y, "s": sigma}, ABC, sigma="s")
    assert fit.status == "ok"
    assert_allclose(fit.coef, coef, rtol=1e-6)
    assert_allclose(fit.vcov, vcov, rtol=1e-5)
    assert_allclose(jaxreg.arrays.nls(decay, START, x, y, sigma=sigma).vcov, vcov, rtol=1e-5)
    assert_allclose(fit.tidy().conf_high, coef + stats.norm.ppf(0.975) * fit.se, rtol=1e-6)
    if row_count > 3:
        statistics, mean = fit.glance().iloc[0], evaluate_decay(x, *coef)
        chi_squared = (((y - mean) / sigma) ** 2).sum()
        assert_allclose(statistics.chi_squared, chi_squared)
        assert_allclose(statistics.chi_squared_p_value, stats.chi2.sf(chi_squared, 27), rtol=1e-6)
        assert_allclose(statistics.log_likelihood, stats.norm.logpdf(y, mean, sigma).sum())
        z = (coef[2] - 0.7) / fit.se[2]
        assert_allclose(jaxreg.wald(fit, "c = 0.7").p_value, 2 * stats.norm.sf(abs(z)), rtol=1e-4)
        assert_allclose(
            [*jaxreg.profile_interval(fit, "b")], fit.tidy().iloc[1, 5:7].astype(float), rtol=1e-3
        )


def test_fixed_parameter_equals_a_constant(rng):
    data = make_decay_data(rng)
    expected = jaxreg.nls("y ~ 1 + b*exp(-c*x)", data, ["b", "c"])
    fit = jaxreg.nls(DECAY, data, ABC, bounds={"a": (0, 2)}, fixed={"a": 1})
    assert fit.terms == ["b", "c"]
    assert_allclose(fit.vcov, expected.vcov)
    arrays = jaxreg.arrays.nls(decay, START, data.x, data.y, fixed={"a": 1}, vcov="HC3")
    assert_allclose(stack_parameters(arrays.params), [1, *expected.coef])
    assert_allclose(arrays.vcov, expected.vcov, rtol=1e-6)


def test_puromycin_with_a_shared_constant_matches_r():
    data = load_dataset("datasets", "Puromycin")
    options = {"params": ["Vm", "K"], "by": "state", "vcov": "iid"}
    shared, separate = (
        jaxreg.nls(MICHAELIS, data, shared="K", **options),
        jaxreg.nls(MICHAELIS, data, **options),
    )
    assert_allclose(shared.coef, [[208.630, 0.0579716], [166.604, 0.0579716]], rtol=1e-5)
    assert_allclose(shared.se, [[5.804, 0.005910], [5.807, 0.005910]], rtol=2e-4)
    assert_allclose(separate.glance().aic[0], 2 * 44.63548 + 6, rtol=1e-6)
    test = jaxreg.anova(shared, separate).iloc[0]
    assert_allclose(test[["df", "df_resid", "statistic", "p_value"]], [1, 19, 1.718, 0.2056], 3e-4)


@pytest.mark.parametrize(
    "options", [{"vcov": "iid"}, {"vcov": "HC1"}, {}, {"cluster": "firm"}, {"sigma": "w"}]
)
def test_shared_fit_equals_one_model_with_dummies(rng, options):
    data = make_decay_data(rng, [20, 45, 30])
    options = options if "sigma" in options else options | {"weights": "w"}
    fit = jaxreg.nls(DECAY, data, ABC, by="g", shared=["a", "c"], **options)
    amplitude = " + ".join(f"b{g}*(g == {g})" for g in range(3))
    expected = jaxreg.nls(
        f"y ~ a + ({amplitude})*exp(-c*x)", data, ["a", "b0", "b1", "b2", "c"], **options
    )
    for g in range(3):
        indices = np.array([0, 1 + g, 4])
        assert_allclose(fit.coef[g], expected.coef[indices])
        assert_allclose(fit.vcov[g], expected.vcov[indices[:, None], indices], rtol=1e-6)
        assert_allclose(fit.df[g], expected.df[indices], rtol=0.25)
    assert_allclose(fit.predict(data), expected.fitted)
    columns = ["rss", "log_likelihood", "aic", "bic"]
    assert_allclose(fit.glance()[columns].sum(), expected.glance()[columns].iloc[0])
    assert np.isfinite(jaxreg.avg_slopes(fit).std_error).all()


def test_shared_parameter_identifies_tiny_groups_and_skips_empty_ones(rng):
    data = make_decay_data(rng, [40, 2, 1, 5])
    data.loc[data.g == 3, "y"] = np.nan
    with pytest.warns(JaxregWarning, match="2 of 4 groups"):
        fit = jaxreg.nls(DECAY, data, ABC, by="g", shared="c", vcov="iid")
    assert fit.status.tolist() == ["ok", "ok", "rank_deficient", "no_data"]
    alone = jaxreg.nls(DECAY, data[data.g == 0], ABC, vcov="iid")
    assert_allclose([fit.coef[0], fit.se[0]], [alone.coef, alone.se], rtol=1e-6)
    assert np.isfinite(fit.se[1]).all()
    assert np.isnan(fit.coef[2]).tolist() == [True, True, False]


def test_shared_parameter_that_a_local_one_replaces_is_not_identified(rng):
    data = make_decay_data(rng, [20, 20])
    with pytest.warns(JaxregWarning, match="rank_deficient"):
        fit = jaxreg.nls("y ~ a + b*s*x", data, ["a", "b", "s"], by="g", shared="s")
    assert np.isnan(fit.coef).tolist() == [[False, True, True]] * 2


@pytest.mark.parametrize(
    "options", [{"loss": "cauchy"}, {"loss": "poisson", "shared": "c"}], ids=["robust", "shared"]
)
def test_gradients_match_finite_differences(rng, x64, options):
    x = np.linspace(0, 5, 30)
    y, direction = (
        evaluate_decay(x, 1, 3, 0.7) + rng.normal(0, 0.1, (3, 30)),
        rng.normal(size=(3, 30)),
    )

    def summarize(y):
        fit = jaxreg.arrays.nls(decay, START, x, y, vcov="HC1", **options)
        return (fit.params["b"] + 2 * fit.params["c"] + fit.se["a"]).sum()

    value, gradient = jax.value_and_grad(summarize)(jnp.asarray(y))
    assert_allclose(value, summarize(y))
    difference = (summarize(y + 1e-5 * direction) - summarize(y - 1e-5 * direction)) / 2e-5
    assert_allclose((gradient * direction).sum(), difference, rtol=1e-3)


def test_anova_of_curves_is_the_extra_sum_of_squares_per_group(rng):
    data = make_decay_data(rng, [30, 50])
    small = jaxreg.nls(DECAY, data, ABC, fixed={"c": 0.72}, by="g")
    large = jaxreg.nls(DECAY, data, ABC, by="g", vcov="iid")
    statistic = (small.rss - large.rss) / large.rss * [27, 47]
    assert_allclose(jaxreg.anova(small, large).p_value, stats.f.sf(statistic, 1, [27, 47]))
    robust = jaxreg.nls(DECAY, data, ABC, by="g")
    assert_allclose(
        jaxreg.anova(small, robust).p_value, jaxreg.wald(robust, "c = 0.72").p_value, rtol=0.1
    )
    with pytest.raises(ValueError, match="more parameters"):
        jaxreg.anova(large, small)
    with pytest.raises(ValueError, match="same rows"):
        jaxreg.anova(small, jaxreg.nls(DECAY, data[1:], ABC, by="g"))


def test_robust_anova_of_linear_fits_equals_wald(data):
    small, large = (jaxreg.ols(f, data, cluster="firm") for f in ("y ~ x", "y ~ x + z + w"))
    assert_allclose(jaxreg.anova(small, large).p_value, jaxreg.wald(large, "z = w = 0").p_value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "l2"}, "loss must be one of"),
        ({"loss_scale": 1}, "loss_scale= requires"),
        ({"loss": "huber", "loss_scale": 0}, "must be positive"),
        ({"sigma": "w", "weights": "w"}, "pass only one"),
        ({"sigma": "g"}, "sigma= must be positive"),
        ({"fixed": {"d": 1}}, "not in the formula"),
        ({"shared": "c"}, "needs by="),
        ({"shared": "d", "by": "g"}, "shared= names 'd'"),
        ({"shared": "c", "by": "g", "vcov": "NW"}, "cannot be combined with vcov='NW'"),
    ],
)
def test_invalid_options_name_the_cause(rng, options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.nls(DECAY, make_decay_data(rng), ABC, **options)


def test_pooling_refuses_groups_that_share_parameters(rng):
    fit = jaxreg.nls(DECAY, make_decay_data(rng, [20, 20]), ABC, by="g", shared="c")
    with pytest.raises(TypeError, match="shared parameters"):
        jaxreg.mean_group(fit)
