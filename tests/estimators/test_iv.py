"""Two-stage least squares on frames and arrays, and the Anderson-Rubin test."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose
from oracles import fit_statsmodels, load_dataset

import jaxreg
from jaxreg import JaxregWarning, Status

IV2SLS = pytest.importorskip("linearmodels.iv").IV2SLS
MROZ = "lwage ~ exper + expersq | educ ~ motheduc + fatheduc"
FORMULA = "y ~ x | e1 + e2 ~ z1 + z2 + z3"


@pytest.fixture
def data(data, rng):
    z1, z2, z3, u = rng.normal(size=(4, len(data)))
    e1, e2 = 3 * z1 + z3 + u + data.x, 3 * z2 - z3 + u + rng.normal(size=len(data))
    return data.assign(z1=z1, z2=z2, z3=z3, e1=e1, e2=e2, y=data.y + e1 - e2 + 2 * u)


def test_mroz_matches_published_results():
    mroz = load_dataset("wooldridge", "mroz")
    fit, classical = (jaxreg.iv(MROZ, mroz, vcov=vcov) for vcov in ("HC1", "iid"))
    assert (fit.terms[-1], fit.status) == ("educ", "ok")
    assert_allclose([fit.coef[-1], fit.se[-1]], [0.0613966, 0.0333386], rtol=1e-5)
    assert_allclose(fit.first_stage.f_statistic, 55.400, rtol=1e-5)
    assert_allclose(classical.glance().overid_statistic, 0.37807, rtol=1e-5)


def test_card_is_weak_and_gets_the_anderson_rubin_interval():
    card = load_dataset("wooldridge", "card")
    controls = [
        "exper",
        "expersq",
        "black",
        "smsa",
        "south",
        "smsa66",
        *(f"reg66{j}" for j in range(2, 10)),
    ]
    with pytest.warns(JaxregWarning, match="weak_instruments"):
        fit = jaxreg.iv(f"lwage ~ {' + '.join(controls)} | educ ~ nearc4", card, vcov="iid")
    assert_allclose([fit.coef[-1], fit.se[-1]], [0.1315, 0.0550], atol=1e-4)
    table = fit.tidy()
    region = jaxreg.anderson_rubin(fit).tidy()[["conf_low", "conf_high"]]
    assert_allclose(region.iloc[0], [0.0248, 0.2848], atol=1e-4)
    assert_allclose(table[["conf_low", "conf_high"]].iloc[-1], [0.0237, 0.2848], atol=1e-4)
    assert table.p_value[:-1].isna().all()
    assert np.isnan(jaxreg.wald(fit, "educ = 0").p_value)


@pytest.mark.parametrize("effects", ["", "| firm + c"])
@pytest.mark.parametrize(
    ("options", "peer_options"),
    [
        ({"vcov": "iid"}, {"cov_type": "unadjusted", "debiased": True}),
        ({"vcov": "HC1", "weights": "w"}, {"cov_type": "robust", "debiased": True}),
        ({"cluster": "year"}, {"cov_type": "clustered", "debiased": True}),
        ({"vcov": "NW", "lags": 3, "order": "t"}, {"cov_type": "kernel", "bandwidth": 3}),
    ],
)
def test_fit_equals_linearmodels(data, effects, options, peer_options):
    data = data.assign(t=np.arange(len(data)))
    fit = jaxreg.iv(FORMULA.replace("|", f"{effects} |"), data, **options)
    formula = f"y ~ 1 + x {'+ C(firm) + C(c)' * bool(effects)} + [e1 + e2 ~ z1 + z2 + z3]"
    model = IV2SLS.from_formula(formula, data, weights=data.w if "weights" in options else None)
    expected = model.fit(**peer_options | ({"clusters": data.year} if "cluster" in options else {}))
    assert_allclose(fit.coef, expected.params[fit.terms], rtol=1e-8)
    assert_allclose(fit.se, expected.std_errors[fit.terms], rtol=1e-8)
    assert_allclose(
        [fit.predict(data), fit.residuals],
        [expected.fitted_values.squeeze(), expected.resids],
        atol=1e-8,
    )
    assert_allclose(fit.r2, expected.rsquared)


def test_hansen_statistic_equals_linearmodels(data):
    expected = (
        IV2SLS.from_formula("y ~ 1 + x + [e1 + e2 ~ z1 + z2 + z3]", data).fit().wooldridge_overid
    )
    assert_allclose(jaxreg.iv(FORMULA, data).glance().overid_p_value, expected.pval)


def test_groups_equal_the_loop_and_arrays(data):
    data = data[data.g > 0].assign(z3=lambda d: d.z3.where(d.g != 2, 1.0))
    fit = jaxreg.iv(FORMULA, data, by="g")
    for se, (_, part) in zip(fit.se, data.groupby("g"), strict=True):
        assert_allclose(se, jaxreg.iv(FORMULA, part).se)
    X, Z = (
        data.assign(one=1)[["one", "x", *names]] for names in (["e1", "e2"], ["z1", "z2", "z3"])
    )
    arrays = jaxreg.arrays.iv(X, Z, data.y, groups=data.g - 1, vcov="HC3")
    assert_allclose([arrays.coef, arrays.se], [fit.coef, fit.se])
    assert_allclose(jaxreg.mean_group(fit).coef, fit.coef.mean(0))


def test_functions_of_a_fit_use_the_structural_model(data):
    fit = jaxreg.iv(FORMULA, data, cluster="year")
    assert_allclose(
        jaxreg.avg_slopes(fit, "e1")[["estimate", "std_error"]].iloc[0], [fit.coef[2], fit.se[2]]
    )
    plain = jaxreg.iv(FORMULA, data)
    assert_allclose(jaxreg.bootstrap(plain, reps=100).draws.std(0), plain.se, rtol=0.25)
    assert_allclose(jaxreg.bootstrap(fit, reps=200).draws.std(0), fit.se, rtol=0.25)


def test_gradient_equals_that_of_the_closed_form(data, x64):
    X, Z, y = (data[names].to_numpy() for names in (["x", "e1"], ["x", "z1", "z3"], "y"))

    def solve_directly(X, Z):
        fitted = Z @ jnp.linalg.solve(Z.T @ Z, Z.T @ X)
        return jnp.linalg.solve(fitted.T @ X, fitted.T @ y)[1]

    actual = jax.jit(jax.grad(lambda X, Z: jaxreg.arrays.iv(X, Z, y).coef[1], (0, 1)))(X, Z)
    for a, b in zip(actual, jax.jit(jax.grad(solve_directly, (0, 1)))(X, Z), strict=True):
        assert_allclose(a, b, atol=1e-12)


@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
@pytest.mark.parametrize("vcov", ["iid", "HC3"])
@pytest.mark.parametrize("instruments", ["z1", "z1 + z2 + z3"])
def test_confidence_set_ends_where_the_test_has_its_level(rng, vcov, instruments):
    z1, z2, z3, u, v = rng.normal(size=(5, 1200))
    g = np.arange(1200) // 60
    data = pd.DataFrame({"z1": z1, "z2": z2, "z3": z3, "g": g, "x": z1 * g / 20 + u + v}).assign(
        y=lambda d: d.x + u
    )
    fit = jaxreg.iv(f"y ~ 1 | x ~ {instruments}", data, by="g", vcov=vcov)
    table = jaxreg.anderson_rubin(fit).tidy()
    assert {"interval", "real_line"} <= set(table["shape"])
    for name in ("conf_low", "conf_high", "gap_low", "gap_high"):
        is_finite, ends = np.isfinite(table[name]), np.nan_to_num(table[name], posinf=0, neginf=0)
        shifted = data.assign(y=data.y - data.x * ends[g])
        test = jaxreg.wald(
            jaxreg.ols(f"y ~ {instruments}", shifted, by="g", vcov=vcov), instruments.split(" + ")
        )
        assert_allclose(test.p_value[is_finite], 0.05, rtol=1e-6)
    arrays = jaxreg.arrays.iv(np.c_[g**0, data.x], np.c_[g**0, z1], data.y, groups=g)
    assert arrays.status[0] == Status.WEAK_INSTRUMENTS
    if instruments == "z1":
        assert_allclose(arrays.f_statistic, fit.first_stage.f_statistic)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | e1 + e2 ~ z1", "Too few instruments"),
        ("y ~ x | c ~ z1", "Too few instruments"),
        ("y ~ x + z1 | e1 ~ z1", "z1 has two roles"),
        ("y ~ x + e1 | e1 ~ z1", "e1 has two roles"),
        ("y ~ x | firm", "iv takes a formula"),
    ],
)
def test_invalid_formulas_name_the_cause(data, formula, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.iv(formula, data)


@pytest.mark.parametrize("unit", [1, 1e90, 1e-90])
@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_array_f_is_classical_in_any_units_and_with_duplicates(rng, unit):
    Z, (x, y) = rng.normal(size=(30, 12)), rng.normal(size=(2, 30))
    fit = jaxreg.arrays.iv(x[:, None], np.hstack([Z, Z[:, :3]]), y * unit)
    assert_allclose(fit.f_statistic, fit_statsmodels(Z, x, "iid").fvalue)
    assert (
        jaxreg.arrays.iv(x[:, None], rng.normal(size=(30, 40)), y).status == Status.WEAK_INSTRUMENTS
    )


def test_collinear_endogenous_columns_leave_no_error_on_arrays(data):
    X, Z = data[["x", "e1", "e1"]].to_numpy(), data[["x", "z1", "z2"]].to_numpy()
    with pytest.warns(JaxregWarning, match="rank_deficient"):
        fit = jaxreg.arrays.iv(X, Z, data.y, vcov="iid")
    assert_allclose(fit.coef[0], jaxreg.arrays.iv(X[:, :2], Z, data.y).coef[0])
    assert np.isnan(fit.se).all()
