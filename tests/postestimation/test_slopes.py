"""Slopes, against analytic derivatives and finite differences of statsmodels' predictions."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose
from curves import DECAY, make_decay_data
from oracles import load_dataset

import jaxreg
from jaxreg import JaxregWarning, arrays, avg_slopes, slopes


def make_design(model, data):
    """statsmodels' design matrix for other data, through its predictions."""
    identity = np.eye(len(model.params))
    copy = model.model.fit()
    columns = []
    for unit in identity:
        copy._results.params = unit
        columns.append(np.asarray(copy.predict(data)))
    return np.column_stack(columns)


def compute_finite_differences(model, low, high, step=1):
    gradient = (make_design(model, high) - make_design(model, low)) / step
    mean = gradient.mean(0)
    return gradient @ model.params, mean @ model.params, np.sqrt(mean @ model.cov_params() @ mean)


INTERACTION_FORMULA = "y ~ x*c + I(x**2):b + np.log(z)*x + b"


@pytest.fixture
def interaction_fit(data):
    """Add the binary column `b` to `data`, and fit `INTERACTION_FORMULA`."""
    data["b"] = (data.w > 1).astype(int)
    return jaxreg.ols(INTERACTION_FORMULA, data)


def test_slopes_and_contrasts_equal_finite_differences(data, interaction_fit):
    model = smf.ols(INTERACTION_FORMULA, data).fit(cov_type="HC3")
    table, rows = avg_slopes(interaction_fit, unconditional=False), slopes(interaction_fit)
    assert table.term.tolist() == ["x", "c", "c", "z", "b"]
    assert table.contrast.tolist() == ["dy/dx", "b - a", "c - a", "dy/dx", "1 - 0"]
    cases = [
        (data.assign(x=data.x - 1e-5), data.assign(x=data.x + 1e-5), 2e-5),
        (data.assign(c="a"), data.assign(c="b")),
        (data.assign(c="a"), data.assign(c="c")),
        (data.assign(z=data.z - 1e-5), data.assign(z=data.z + 1e-5), 2e-5),
        (data.assign(b=0), data.assign(b=1)),
    ]
    for i, case in enumerate(cases):
        row_slopes, mean, se = compute_finite_differences(model, *case)
        assert_allclose([table.estimate[i], table.std_error[i]], [mean, se], rtol=1e-7)
        assert_allclose(rows.estimate[400 * i : 400 * (i + 1)], row_slopes, rtol=1e-6, atol=1e-9)
    single = compute_finite_differences(model, data[:1], data[:1].assign(x=data.x + 1e-7), 1e-7)
    assert_allclose(rows.std_error[0], single[2], rtol=1e-5)


def test_step_gives_a_forward_difference(data, interaction_fit):
    model = smf.ols(INTERACTION_FORMULA, data).fit(cov_type="HC3")
    stepped = avg_slopes(interaction_fit, "x", step=2, unconditional=False)
    assert_allclose(
        stepped[["estimate", "std_error"]].values[0],
        compute_finite_differences(model, data, data.assign(x=data.x + 2))[1:],
    )


def test_by_averages_slopes_within_subgroups(data, interaction_fit):
    rows = slopes(interaction_fit)
    subgroup_table = avg_slopes(interaction_fit, "x", by=["c", "b"])
    expected = data.assign(slope=rows.estimate[:400].values).groupby(["c", "b"]).slope.mean()
    assert_allclose(subgroup_table.set_index(["c", "b"]).estimate, expected)


def test_at_equals_counterfactual_newdata(data, interaction_fit):
    table = avg_slopes(interaction_fit, "x", at={"x": [0, 1], "c": "b"})
    expected = avg_slopes(interaction_fit, "x", newdata=data.assign(x=1, c="b"))
    assert_allclose(table.estimate[1], expected.estimate)


def test_unconditional_error_adds_the_variance_of_row_slopes(interaction_fit):
    table, rows = avg_slopes(interaction_fit, unconditional=False), slopes(interaction_fit)
    unconditional = avg_slopes(interaction_fit, "x")
    assert_allclose(
        unconditional.std_error**2, table.std_error[0] ** 2 + rows.estimate[:400].var(ddof=0) / 400
    )


@pytest.mark.parametrize(
    "terms", ["poly(z, 3)", "bs(z, df=3)", "center(z) + I(scale(z)**2) + I(z**3)"]
)
def test_every_spelling_of_a_cubic_has_its_slopes_up_to_the_ends(data, terms):
    expected = np.polynomial.Polynomial.fit(data.z, data.y, 3).deriv()(data.z)
    assert_allclose(slopes(jaxreg.ols(f"y ~ {terms}", data)).estimate, expected, rtol=1e-9)


def test_condition_gives_a_difference_in_means(data):
    high = data.z > 2
    difference = data.y[high].mean() - data.y[~high].mean()
    for terms in ("I(z > 2)", "C(z > 2)", "where(z > 2, 3, 0)"):
        assert_allclose(avg_slopes(jaxreg.ols(f"y ~ {terms}", data)).estimate, difference)


def test_step_terms_give_their_coefficients(data):
    fit = jaxreg.ols("y ~ z + I(z > 2) + I(c == 'b') + floor(x)", data)
    table = avg_slopes(fit)
    assert table.contrast.tolist() == ["dy/dx", "z > 2", "c == 'b'", "+1"]
    assert_allclose(table[["estimate", "std_error"]].T, [fit.coef[1:], fit.se[1:]])


def test_kink_gives_the_average_derivative(data):
    high = data.z > 2
    kinked = jaxreg.ols("y ~ I((z > 2) * (z - 2))", data)
    assert_allclose(avg_slopes(kinked).estimate, [kinked.coef[1] * high.mean()])


def test_elasticities_of_log_outcome_match_formulas(data):
    data["y"] = np.exp(data.y / 10) + 1
    for outcome, factor in (("log(y)", 1), ("np.log10(y)", np.log(10))):
        fit = jaxreg.ols(f"{outcome} ~ log(z) + d", data)
        assert_allclose(avg_slopes(fit, scale="eyex").estimate, fit.coef[1:] * factor)
        assert_allclose(
            avg_slopes(fit, "z", scale="eydx", unconditional=False).std_error,
            fit.se[1] * factor * np.mean(1 / data.z),
        )
        assert_allclose(avg_slopes(fit, "z", scale="dyex").estimate, fit.coef[1])


def test_elasticities_of_untransformed_outcome_match_formulas(data):
    data["y"] = np.exp(data.y / 10) + 1
    fit = jaxreg.ols("y ~ z + d", data)
    table, (a, b, c), v = (
        avg_slopes(fit, scale="eyex", unconditional=False),
        fit.coef,
        (data.d == "v").values,
    )
    assert_allclose(
        table.estimate, [np.mean(b * data.z / fit.fitted), np.mean(np.log1p(c / (a + b * data.z)))]
    )
    X, z = np.column_stack([np.ones(400), data.z, v]), data.z.values
    gradient = np.array([0, np.mean(z / fit.fitted), 0]) - (b * z / fit.fitted**2) @ X / 400
    assert_allclose(table.std_error[0], np.sqrt(gradient @ fit.vcov @ gradient))
    absorbed = jaxreg.ols("y ~ z | d", data)
    assert_allclose(avg_slopes(absorbed, scale="eyex").estimate, table.estimate[0])


def test_elasticity_of_log1p_outcome_raises(data):
    data["y"] = np.exp(data.y / 10) + 1
    with pytest.raises(ValueError, match="ambiguous"):
        avg_slopes(jaxreg.ols("log1p(y) ~ z", data), scale="eyex")


def test_groups_equal_the_loop_and_keep_their_index(data):
    data = pd.concat([data, data[:20].assign(g=7, x=1.5), data[:3].assign(g=8, y=np.nan)])
    formula = "y ~ x + I(x**2) + log(z)"
    with pytest.warns(JaxregWarning):
        fit = jaxreg.ols(formula, pa.table(data), by="g", weights="w")
    with pytest.warns(JaxregWarning, match="3 of 12 averages are NaN"):
        table = avg_slopes(fit).to_pandas().set_index(["g", "term"])
    for g, part in data[data.g < 4].groupby("g"):
        group_fit = jaxreg.ols(formula, part, weights="w")
        assert_allclose(table.loc[g].iloc[:, 1:], avg_slopes(group_fit).iloc[:, 2:])
        analytic_slope = group_fit.coef[1] + 2 * group_fit.coef[2] * np.average(
            part.x, weights=part.w
        )
        assert_allclose(table.estimate[g, "x"], analytic_slope)
    assert table.estimate.isna().tolist()[-4:] == [True, False, True, True]


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
def test_boolean_subgroups_stay_boolean(data, convert):
    fit = jaxreg.ols("y ~ x*flag", convert(data.assign(flag=data.z > 2)))
    table = avg_slopes(fit, "x", by="flag")
    assert np.asarray(table["flag"]).dtype == bool
    assert_allclose(table["estimate"], np.cumsum(fit.coef[[1, 3]]))


def test_slopes_of_many_rows_are_invariant_to_order_and_units(rng):
    year = rng.integers(1990, 2020, 50_000).astype(np.int32)
    data = pd.DataFrame({"year": year, "x": rng.normal(size=50_000), "y": rng.normal(size=50_000)})
    baseline = jaxreg.ols("y ~ x*year + I(year**2)", data.assign(year=year - 2000))
    shifted = jaxreg.ols("y ~ x*year + I(year**2)", data.assign(x=data.x * 1e9)[::-1])
    columns = ["estimate", "std_error"]
    assert_allclose(
        avg_slopes(shifted)[columns].values * [[1e9], [1]], avg_slopes(baseline)[columns], rtol=1e-6
    )


def test_nls_slope_and_error_match_the_delta_method(rng):
    data = make_decay_data(rng)
    fit = jaxreg.nls(DECAY, data, ["a", "b", "c"])
    (_, b, c), x = fit.coef, data.x.values
    gradient = np.array(
        [0, np.mean(-c * np.exp(-c * x)), np.mean(b * (c * x - 1) * np.exp(-c * x))]
    )
    expected = [b * gradient[1], np.sqrt(gradient @ fit.vcov @ gradient)]
    assert_allclose(
        avg_slopes(fit, unconditional=False)[["estimate", "std_error"]].values[0], expected
    )


def test_decay_slope_equals_the_decay_curve(rng):
    data = make_decay_data(rng)
    x = data.x.values
    fit = jaxreg.distance_decay("y ~ 1", data, "x", "w")
    assert_allclose(slopes(fit, "w").estimate, fit.coef[1] * np.exp(-fit.coef[2] * x))


def test_quantile_fits_give_one_slope_per_level(rng):
    data = make_decay_data(rng)
    x = data.x.values
    fits = jaxreg.quantreg("y ~ x + I(x**2)", data, [0.3, 0.7])
    table = avg_slopes(fits)
    assert table.q.tolist() == [0.3, 0.7]
    assert_allclose(table.estimate, fits.coef @ [0, 1, 2 * x.mean()])


@pytest.mark.parametrize(
    ("derived", "spelling"),
    [("(z - 2)**2 / 100", r"I\(\(z - 2\)\*\*2\)"), ("log(z)", r"log\(z\)"), ("z * x", "x:z")],
)
def test_derived_column_is_refused(data, derived, spelling):
    fit = jaxreg.ols("y ~ x + z + made + w", data.assign(made=np.float32(data.eval(derived))))
    with pytest.raises(ValueError, match=f"'made' is made from.*{spelling}"):
        avg_slopes(fit, "z")
    assert_allclose(avg_slopes(fit, "w").estimate, fit.coef[-1])


def test_matches_reference_on_wage1():
    wage1 = load_dataset("wooldridge", "wage1")
    fit = jaxreg.ols("lwage ~ educ*female + exper + I(exper**2) + educ:exper", wage1)
    assert_allclose(avg_slopes(fit).estimate, [0.086436, -0.329596, 0.015540], atol=5e-7)
    with pytest.raises(ValueError, match=r"I\(exper\*\*2\)"):
        avg_slopes(jaxreg.ols("lwage ~ educ + exper + expersq", wage1))


def test_by_column_outside_the_model_requires_newdata(data):
    fit = jaxreg.ols("y ~ x*c", data)
    with pytest.raises(ValueError, match="newdata="):
        avg_slopes(fit, by="d")
    assert avg_slopes(fit, "x", by="d", newdata=data).d.tolist() == ["u", "v"]


def test_new_level_or_nan_in_newdata_gives_nan_slope(data):
    fit = jaxreg.ols("y ~ x*c", data)
    with pytest.warns(JaxregWarning, match="new level of c"):
        table = slopes(fit, "x", newdata={"x": [0, 1, np.nan], "c": ["a", "new", "a"]})
    assert_allclose(table.estimate, [fit.coef[1], np.nan, np.nan], equal_nan=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variables": "q"}, "no variable 'q'"),
        ({"variables": "year"}, "part of the groups or fixed effects"),
        ({"scale": "percent"}, "scale must be"),
        ({"step": 0}, "other than zero"),
        ({"at": {"c": "new"}}, "never saw"),
    ],
)
def test_invalid_arguments_raise(data, options, message):
    with pytest.raises(ValueError, match=message):
        avg_slopes(jaxreg.ols("y ~ c + x:year | year", data), **options)


def test_array_slopes_of_a_function_match_closed_form(rng):
    X = rng.uniform(1, 2, (9, 2))
    expected = np.column_stack([np.cos(X[:, 0]) * X[:, 1], np.sin(X[:, 0])])
    assert_allclose(arrays.slopes(lambda x: jnp.sin(x[0]) * x[1], X), expected, rtol=1e-14)
    assert_allclose(arrays.slopes(lambda x: x**2, X[:, 0], step=1), 2 * X[:, 0] + 1)


def test_array_slopes_accept_an_equinox_model(rng):
    X = rng.uniform(1, 2, (9, 2))
    model = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    average = eqx.filter_jit(arrays.avg_slopes)(model, jnp.float32(X), "dyex")
    assert_allclose(average, model.weight[0] * X.mean(0), rtol=1e-5)


def test_frame_slopes_reject_an_equinox_model():
    model = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    with pytest.raises(TypeError, match=r"arrays\.slopes"):
        avg_slopes(model)


def test_equivalent_threshold_formulas_give_equal_slopes(data):
    expected = avg_slopes(jaxreg.ols("y ~ z * I(z > 2)", data)).estimate
    table = avg_slopes(jaxreg.ols("y ~ I(z > 2):z + I(z <= 2):z + I(z > 2)", data))
    assert_allclose(table.estimate, [*expected, -expected[1]])
    table = avg_slopes(jaxreg.ols("y ~ z + I((z > 2) * z) + I(z > 2)", data))
    assert_allclose(table.estimate, expected)


def test_where_gives_a_slope_and_a_discontinuity(data):
    fit = jaxreg.ols("y ~ where(z > 2, z + 3, z)", data)
    assert_allclose(avg_slopes(fit).estimate, fit.coef[1] * np.array([1, 3]))
    assert_allclose(
        *jaxreg.yitzhaki("I(z + 3 * (z > 2)) ~ z", data).estimate * np.array([fit.coef[1]]),
        jaxreg.yitzhaki("y ~ z", data).compare(fit).estimate[1],
    )


def test_indicator_terms_equal_a_categorical_term(data):
    data["y"] += 20
    dummies = jaxreg.ols("y ~ I(g == 1)*x + I(g == 2)*x + I(g == 3)*x", data)
    tables = (
        avg_slopes(item, "g", scale="eydx") for item in (dummies, jaxreg.ols("y ~ C(g)*x", data))
    )
    assert_allclose(*(item.estimate for item in tables))


def test_user_step_function_does_not_give_zero_slope(data):
    fit = jaxreg.ols("y ~ stairs(x)", data, functions={"stairs": jnp.floor})
    assert_allclose(avg_slopes(fit).estimate, fit.coef[1:])


@pytest.mark.parametrize(
    "terms", ["z + product + d", "z + product | d", "z + rounded", "g + square"]
)
def test_other_derived_columns_are_detected(data, terms):
    data = data.assign(product=data.z * (data.d == "v"), rounded=(data.z**2).round(2), g=data.g % 3)
    with pytest.raises(ValueError, match="is made from"):
        avg_slopes(jaxreg.ols(f"y ~ {terms}", data.assign(square=data.g**2)))


def test_new_rows_keep_their_clusters_and_rows_of_zero_weight_are_absent(data):
    fit = jaxreg.ols("y ~ x*g", data.assign(w=data.w * (data.g > 0)), weights="w", cluster="firm")
    subset = avg_slopes(fit, "x", unconditional=True)
    newdata_table = avg_slopes(fit, "x", unconditional=True, newdata=data[data.g > 0])
    assert_allclose(newdata_table.std_error, subset.std_error)
    assert avg_slopes(fit, "x", by="g").g.tolist() == [1, 2, 3]


def test_default_interval_covers_the_population_average(rng):
    group = np.arange(1000).repeat(200)
    x = rng.normal(size=len(group))
    data = {"g": group, "x": x, "y": x**2 + 0.5 * rng.normal(size=len(x))}
    table = jaxreg.avg_slopes(jaxreg.ols("y ~ x + I(x**2)", data, by="g"))
    assert 0.93 < ((table.conf_low < 0) & (table.conf_high > 0)).mean() < 0.97


def test_new_rows_are_held_fixed_and_a_linear_term_keeps_its_test(data):
    fit = jaxreg.ols("y ~ z + x + I(x**2)", data, by="g", cluster="firm")
    fixed = jaxreg.avg_slopes(fit, unconditional=False)
    assert_allclose(jaxreg.avg_slopes(fit, newdata=data).std_error, fixed.std_error)
    assert_allclose(jaxreg.avg_slopes(fit, "z").p_value, fit.tidy().query("term == 'z'").p_value)
