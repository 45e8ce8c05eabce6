"""Generalized linear models on frames and arrays."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from assertions import assert_allclose
from oracles import load_dataset
from scipy import optimize, special

import jaxreg
from jaxreg import JaxregWarning, Status
from jaxreg.kernels.glm.families import Family

FAMILIES = {
    "poisson": sm.families.Poisson(),
    "logit": sm.families.Binomial(),
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


def draw_outcome(rng, data, family):
    index = 0.5 * data.x - 0.3 * data.z + data.firm / 15 + data.w / 5
    if family in ("logit", "probit"):
        return data.assign(y=1.0 * (rng.random(len(data)) < special.expit(index)))
    return data.assign(
        y=rng.poisson(np.exp(index)) if family == "poisson" else rng.gamma(2, np.exp(index))
    )


def fit_statsmodels(formula, data, family, **options):
    model = smf.glm(formula, data, family=FAMILIES[family], offset=np.log(data.w))
    return model.fit(tol=1e-14, tol_criterion="params", maxiter=200, **options)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("effects", ["", "| firm + c"])
@pytest.mark.parametrize("vcov", ["iid", "HC0", "CR1"])
def test_fit_equals_statsmodels(rng, data, family, effects, vcov):
    data = draw_outcome(rng, data, family)
    cluster = "year" if vcov == "CR1" else None
    fit = jaxreg.glm(
        f"y ~ x + z {effects}", data, family, offset="log(w)", vcov=vcov, cluster=cluster
    )
    options = (
        {"cov_type": "cluster", "cov_kwds": {"groups": data.year}}
        if cluster
        else {"cov_type": vcov.replace("iid", "nonrobust")}
    )
    expected = fit_statsmodels(
        f"y ~ x + z {'+ C(firm) + c' * bool(effects)}", data, family, **options
    )
    assert_allclose(
        [fit.coef, fit.se], [expected.params[fit.terms], expected.bse[fit.terms]], rtol=1e-8
    )
    assert_allclose(fit.predict(data), expected.fittedvalues, rtol=1e-8)
    statistics = fit.glance()[["deviance", "null_deviance", "log_likelihood", "aic"]].iloc[0]
    assert_allclose(
        statistics,
        [expected.deviance, expected.null_deviance, expected.llf, expected.aic],
        rtol=1e-6,
    )
    X, ids = (
        data.assign(Intercept=1)[fit.terms],
        (data.firm, data.c.factorize()[0]) if effects else None,
    )
    arrays = jaxreg.arrays.glm(
        X,
        data.y,
        family,
        offset=np.log(data.w),
        vcov=vcov,
        cluster=cluster and data.year,
        absorb=ids,
    )
    assert_allclose([*arrays.coef, *arrays.se, arrays.deviance], [*fit.coef, *fit.se, fit.deviance])


def test_fatalities_match_published_result():
    fit = jaxreg.glm("fatal ~ beertax | state + year", load_dataset("AER", "Fatalities"))
    assert_allclose(fit.coef, -0.3472736, rtol=1e-6)


def test_groups_equal_the_loop_in_any_units(rng, data):
    data = draw_outcome(rng, data, "poisson")
    fit = jaxreg.glm("I(y * 1e9) ~ I(1.7e9 + x * 1e3) + z", data, by="g", weights="w")
    for coef, (_, part) in zip(fit.coef, data.groupby("g"), strict=True):
        expected = smf.glm("y ~ x + z", part, family=FAMILIES["poisson"], var_weights=part.w).fit(
            tol=1e-12
        )
        assert_allclose(coef[1:] * [1e3, 1], expected.params[1:], rtol=1e-6)
    assert np.isfinite(jaxreg.shrink(jaxreg.glm("y ~ x", data, by="year")).coef).all()


@pytest.mark.parametrize("family", ["logit", "probit"])
def test_average_slopes_equal_statsmodels(rng, data, family):
    data = draw_outcome(rng, data, family)
    fit = jaxreg.glm("y ~ x + z", data, family, vcov="HC0")
    expected = (
        getattr(smf, family)("y ~ x + z", data).fit(cov_type="HC0", disp=0, tol=1e-12).get_margeff()
    )
    table = jaxreg.avg_slopes(fit, unconditional=False)
    assert_allclose(
        [table.estimate, table.std_error], [expected.margeff, expected.margeff_se], rtol=1e-6
    )
    assert_allclose(jaxreg.bootstrap(fit, reps=60).draws.std(0), fit.se, rtol=0.3)


def test_poisson_slopes_include_the_fixed_effects(rng, data):
    data = draw_outcome(rng, data, "poisson")
    fit = jaxreg.glm("y ~ x + z | firm", data, offset="log(w)", cluster="firm")
    for newdata in (None, data):
        assert_allclose(jaxreg.avg_slopes(fit, newdata=newdata).estimate, fit.coef * data.y.mean())
    assert_allclose(jaxreg.avg_slopes(fit, "x", scale="eydx").estimate, fit.coef[0])


def find_separated_rows(X, y, is_binary):
    """The most rows that one direction moves toward their boundary, by linear programming."""
    signs, n = np.where(y == 0, -1.0, 1.0 * is_binary), len(y)
    is_boundary, k = signs != 0, X.shape[1]
    result = optimize.linprog(
        np.r_[np.zeros(k), -1.0 * is_boundary],
        A_ub=np.c_[-signs[:, None] * X, np.eye(n)],
        b_ub=np.zeros(n),
        A_eq=np.c_[X * ~is_boundary[:, None], np.zeros((n, n))],
        b_eq=np.zeros(n),
        bounds=[(None, None)] * k + [(0, 1)] * n,
    )
    return result.x[k:] > 0.5


@pytest.mark.parametrize("family", ["poisson", "logit", "probit"])
def test_separated_rows_equal_those_of_a_linear_program(rng, family):
    X = np.concatenate([np.ones((150, 9, 1)), rng.integers(-1, 3, (150, 9, 3))], axis=2)
    y = rng.poisson(0.5, (150, 9)).clip(max=9 if family == "poisson" else 1)
    data = pd.DataFrame(X[..., 1:].reshape(-1, 3), columns=list("abc")).assign(
        y=y.ravel(), g=np.arange(150).repeat(9)
    )
    with pytest.warns(JaxregWarning, match="separated"):
        fit = jaxreg.glm("y ~ a + b + c", data, family, by="g", vcov="iid")
    expected = [
        find_separated_rows(*problem, family != "poisson") for problem in zip(X, y, strict=True)
    ]
    assert (fit.separated.reshape(y.shape) == expected).all()
    assert ((fit.status == "separated") == np.any(expected, axis=1)).all()


def test_separation_leaves_the_other_terms_right(rng, data):
    data = draw_outcome(rng, data, "poisson").assign(y=lambda d: d.y * (d.c != "c") * (d.firm != 2))
    with pytest.warns(JaxregWarning, match="separated"):
        fit = jaxreg.glm("y ~ x + c | firm", data)
    rest = data[(data.c != "c") & (data.firm != 2)]
    expected = jaxreg.glm("y ~ x + c | firm", rest)
    assert (fit.nobs, fit.status, np.isnan(fit.coef[2])) == (len(rest), "separated", True)
    assert_allclose([fit.coef[:2], fit.se[:2]], [expected.coef, expected.se])


def test_extreme_row_is_not_separated(rng, data):
    data = draw_outcome(rng, data, "logit")
    data.loc[0, ["x", "y"]] = 1e4, 1
    fit = jaxreg.glm("y ~ x", data, "logit")
    assert (fit.nobs, fit.status) == (400, "ok")
    assert_allclose(fit.coef, jaxreg.glm("y ~ x", data[1:], "logit").coef)


@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
@pytest.mark.parametrize(
    "path",
    sorted((Path(__file__).parents[3] / "shared/data/separation").glob("*.csv")),
    ids=lambda path: path.stem,
)
def test_separation_problems_of_ppmlhdfe(path):
    data = pd.read_csv(path)
    terms, effects = (" + ".join(data.filter(regex=pattern)) for pattern in ("^x", "^id"))
    fit = jaxreg.glm(f"y ~ {terms or 1}" + f" | {effects}" * bool(effects), data)
    assert fit.separated.tolist() == data.separated.astype(bool).tolist()


def test_gradient_equals_finite_differences_beside_a_separated_problem(rng, x64):
    X = np.stack([np.ones((2, 40)), rng.normal(size=(2, 40))], axis=2)
    y = 1.0 * np.stack([rng.random(40) < 0.5, X[1, :, 1] > 0])

    def summarize(scale):
        fit = jaxreg.arrays.glm(
            X + scale * X**2, y, "probit", offset=scale * X[0, :, 1] ** 3, vcov="HC1"
        )
        return fit.coef[0, 1] + fit.se[0, 1], fit.status

    gradient, status = jax.grad(summarize, has_aux=True)(0.0)
    assert status.tolist() == [Status.OK, Status.SEPARATED]
    with pytest.warns(JaxregWarning, match="separated"):
        difference = summarize(1e-5)[0] - summarize(-1e-5)[0]
    assert_allclose(gradient, difference / 2e-5, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "message"),
    [("normal", "family must be"), ("logit", "between 0 and 1"), ("gamma", "positive")],
)
def test_invalid_outcome_or_family_names_the_cause(data, family, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.glm("y ~ x", data, family)


@pytest.mark.parametrize("family", FAMILIES)
def test_hard_groups_beside_regular_ones_equal_separate_fits(rng, data, family, each_execution):
    """Plain Newton steps solve group 3, and leave a timestamp and a duplicate to the IRLS."""
    data = draw_outcome(rng, data[data.g > 0], family)
    expected = [fit_statsmodels("y ~ x + z", part, family).params for _, part in data.groupby("g")]
    data["copy"] = data.z * (data.g == 1)
    data["z"] += 1.7e9 * (data.g == 2)
    with pytest.warns(JaxregWarning, match="rank_deficient"):
        fit = jaxreg.glm("y ~ x + z + copy", data, family, by="g", offset="log(w)")
    assert_allclose(fit.coef[:, 1], [params["x"] for params in expected], rtol=1e-6)
    assert np.isnan(fit.coef[:, 2]).tolist() == [True, False, False]


def test_poisson_on_a_chain_of_effects_equals_dummies(rng):
    links = np.arange(120).repeat(4)
    data = pd.DataFrame({"a": links // 2, "b": (links + 1) // 2, "x": rng.normal(size=480), "w": 1})
    data["y"] = 1 + rng.poisson(np.exp(data.x / 2 + np.sin(links)))
    dummies = pd.get_dummies(data[["x", "a", "b"]], columns=["a", "b"]).iloc[:, :-1].astype(float)
    expected = sm.Poisson(data.y, dummies).fit(disp=False, tol=1e-12)
    fit = jaxreg.glm("y ~ x | a + b", data, vcov="iid")
    assert_allclose([fit.coef[0], fit.se[0]], [expected.params["x"], expected.bse["x"]])
    assert_allclose(fit.fitted, expected.predict())


def test_binomial_likelihood_equals_statsmodels(rng, data):
    data["trials"] = rng.integers(1, 30, len(data))
    data["hits"] = rng.binomial(data.trials, special.expit(data.x))
    fit = jaxreg.glm("I(hits / trials) ~ x", data, "logit", weights="trials")
    expected = smf.glm("hits + I(trials - hits) ~ x", data, family=sm.families.Binomial()).fit()
    assert_allclose(fit.glance().aic, expected.aic)


@pytest.mark.parametrize(
    ("dtype", "shape", "tolerance"), [("float32", 0.5, 1e-3), ("float64", 0.1, 1e-6)]
)
def test_gamma_converges_with_outcomes_near_zero(rng, dtype, shape, tolerance):
    X = sm.add_constant(rng.normal(size=1000))
    y = rng.gamma(shape, np.exp(X[:, 1] / 2) / shape)
    expected = sm.GLM(y, X, FAMILIES["gamma"]).fit(start_params=[0, 0.5], tol=1e-14)
    inputs = (X, y) if dtype == "float64" else map(jax.numpy.asarray, (X, y))
    assert_allclose(jaxreg.arrays.glm(*inputs, "gamma").coef, expected.params, 0, tolerance)


def test_half_deviance_of_large_counts_keeps_its_digits_in_float32(rng):
    y = rng.poisson(1e7, 1000).astype(np.float32)
    actual = Family().compute_half_deviance(y, np.log(np.full_like(y, 1e7))).sum()
    assert_allclose(actual, special.kl_div(y.astype(float), 1e7).sum(), 0.01)


@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_numpy_batch_with_failed_problems_equals_statsmodels(rng):
    """Problem 0 is separated, 1 has a NaN regressor, 2 no rows, and 3 a NaN in an excluded row."""
    X, y = rng.normal(size=(5, 40, 2)), 1.0 * (rng.random((5, 40)) < 0.5)
    weights = np.ones((5, 40))
    y[0], X[1, 0], weights[2], X[3, 0], weights[3, 0] = X[0, :, 0] > 0, np.nan, 0, np.nan, 0
    groups = np.arange(200) // 40
    for fit in (
        jaxreg.arrays.glm(X, y, "logit", weights=weights),
        jaxreg.arrays.glm(
            X.reshape(200, 2), y.ravel(), "logit", weights=weights.ravel(), groups=groups
        ),
    ):
        assert fit.status.tolist() == [Status.SEPARATED, Status.INVALID_DATA, Status.NO_DATA, 0, 0]
        assert_allclose(fit.coef[3], sm.Logit(y[3, 1:], X[3, 1:]).fit(disp=False).params)
    shared = jaxreg.arrays.glm(X[4], y[3:], "logit")
    assert_allclose(shared.coef[1], fit.coef[4])


def test_accelerator_kernels_equal_statsmodels(rng, data, accelerator):
    data = draw_outcome(rng, data, "logit")
    fit = jaxreg.glm("y ~ x", data, "logit", by="d", offset="log(w)")
    assert_allclose(fit.coef[1], fit_statsmodels("y ~ x", data[data.d == "v"], "logit").params)
