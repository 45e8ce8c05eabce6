"""`ridge` on frames equals its definition, and selects the best leave-one-out penalty."""

import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose
from scipy import optimize

import jaxreg
from jaxreg import JaxregWarning


def fit_by_refits(X, y, weights, penalty):
    """The coefficients and leave-one-out error, by least squares on rows added for the penalty."""
    X, y, weights = map(np.asarray, (X, y, weights))
    mean = np.average(X, 0, weights)
    scale = np.sqrt(np.average((X - mean) ** 2, 0, weights))
    Z = np.column_stack([np.ones(len(X)), (X - mean) / scale])

    def solve(weights):
        design = np.vstack(
            [Z * np.sqrt(weights)[:, None], np.sqrt(penalty) * np.eye(Z.shape[1])[1:]]
        )
        return np.linalg.lstsq(design, np.pad(y * np.sqrt(weights), (0, X.shape[1])))[0]

    errors = [y[i] - Z[i] @ solve(weights * (np.arange(len(y)) != i)) for i in range(len(y))]
    intercept, *slopes = solve(weights)
    return [intercept - slopes / scale @ mean, *(slopes / scale)], np.average(
        np.square(errors), weights=weights
    )


def test_fixed_penalty_equals_the_definition_in_each_group(data):
    fit = jaxreg.ridge("y ~ x + z", data, 7.5, by="g", weights="w")
    for key, rows in data.groupby("g"):
        coef, loo_mse = fit_by_refits(rows[["x", "z"]], rows.y, rows.w, 7.5)
        assert_allclose([*fit.coef[key], fit.loo_mse[key]], [*coef, loo_mse], 1e-10)
        assert_allclose(fit.predict(rows), coef[0] + rows[["x", "z"]] @ coef[1:], 1e-9)
        assert_allclose(fit.rss[key], rows.w @ fit.residuals[rows.index] ** 2)


@pytest.mark.parametrize("term_count", [4, 40])
def test_selected_penalty_minimizes_the_leave_one_out_error(rng, term_count):
    X = rng.normal(size=(25, term_count)) + rng.normal(size=(25, 1))
    y = X[:, :4].sum(1) + 2 * rng.normal(size=25)
    fit = jaxreg.ridge("y ~ .", pd.DataFrame(X).add_prefix("x").assign(y=y))
    best = optimize.minimize_scalar(
        lambda a: fit_by_refits(X, y, np.ones(25), np.exp(a))[1], (0, 3)
    )
    assert_allclose(fit.penalty, np.exp(best.x), 1e-4)
    assert_allclose(fit.coef, fit_by_refits(X, y, np.ones(25), fit.penalty)[0], 1e-8)


def test_units_and_row_order_do_not_matter(data):
    fit = jaxreg.ridge("y ~ x + z + c", data, by="g")
    moved = data.assign(x=data.x * 1e-9, z=data.z + 1e6).sample(frac=1, random_state=0)
    other = jaxreg.ridge("y ~ x + z + c", moved, by="g")
    assert_allclose(other.penalty, fit.penalty, 1e-4)
    assert_allclose(other.fitted, fit.fitted[moved.index], 1e-5, 1e-6)


def test_zero_penalty_is_least_squares_and_shares_a_collinear_effect(data):
    fit, expected = (
        jaxreg.ridge("y ~ x + copy", data.assign(copy=2 * data.x), 0),
        jaxreg.ols("y ~ x", data),
    )
    assert_allclose(fit.coef, expected.coef[[0, 1, 1]] / [1, 2, 4])


def test_degenerate_groups_get_a_status_or_their_mean(data):
    data.loc[0, "g"], data.loc[[1, 2], ["g", "y"]], data.loc[3:6, ["g", "x"]] = (
        4,
        (5, np.nan),
        (6, 0.1),
    )
    with pytest.warns(JaxregWarning):
        fit = jaxreg.ridge("y ~ x", data, by="g")
    assert list(fit.status[3:]) == ["ok", "too_few_rows", "no_data", "ok"]
    assert np.isnan(fit.coef[4:6]).all()
    assert_allclose(fit.coef[6], [data.y[3:7].mean(), 0])


def test_there_are_estimates_and_slopes_but_no_tests(data):
    fit = jaxreg.ridge("y ~ x + z", data)
    assert list(fit.tidy()) == ["term", "estimate"] and "penalty" in str(fit)
    assert_allclose(fit.glance().penalty, fit.penalty)
    slopes = jaxreg.avg_slopes(fit)
    assert_allclose(slopes.estimate, fit.coef[1:])
    assert slopes.p_value.isna().all()
    for call in (
        lambda: jaxreg.wald(fit, "x"),
        lambda: fit.tidy(adjust="bh"),
        lambda: jaxreg.bootstrap(fit),
    ):
        with pytest.raises(TypeError, match="Ridge"):
            call()


@pytest.mark.parametrize(
    ("formula", "penalty", "message"),
    [("y ~ x", -1, "0 or more"), ("y ~ x", "cv", '"loo"'), ("y ~ x | firm", 1, "fixed effects")],
)
def test_invalid_call_is_refused(data, formula, penalty, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.ridge(formula, data, penalty)
