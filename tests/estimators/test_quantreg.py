"""Quantile regression, against exact linear programs."""

import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose
from oracles import solve_quantile_lp
from scipy import stats

import jaxreg
from jaxreg import JaxregWarning, arrays


def compute_check_loss(X, y, coef, q, weights=1):
    residuals = y - X @ coef
    return np.sum(weights * residuals * (q - (residuals < 0)))


def make_design(rng, *shape):
    X = rng.normal(size=(*shape, 3))
    X[..., 0] = 1
    return X, X @ [1, 2, -1] + rng.standard_t(2, shape) * (1 + abs(X[..., 1]))


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1), (1e12, 1e-9), (1e-9, 1e12)])
def test_objective_equals_linear_program(rng, ties, x_unit, y_unit):
    X, y = make_design(rng, 12, 80)
    X, y = (X.round(), y.round()) if ties else (X, y)
    weights, levels = rng.integers(4, size=y.shape), [0.02, 0.25, 0.5, 0.9]
    units = np.array([1, x_unit, 1])
    fit = (
        arrays.quantreg(X * units, y * y_unit, levels, weights=weights)
        if not ties
        else fit_ignoring_warnings(X * units, y * y_unit, levels, weights)
    )
    assert fit.coef.shape == (12, 4, 3)
    for i, j in np.ndindex(12, 4):
        exact, coef = (
            solve_quantile_lp(X[i], y[i], levels[j], weights[i]),
            fit.coef[i, j] * units / y_unit,
        )
        optimal_loss = compute_check_loss(X[i], y[i], exact, levels[j], weights[i])
        assert_allclose(
            compute_check_loss(X[i], y[i], coef, levels[j], weights[i]), optimal_loss, rtol=1e-11
        )
        assert_allclose(fit.objective[i, j] / y_unit, optimal_loss, rtol=1e-11)
        if not ties:
            assert_allclose(coef, exact, rtol=1e-8)


def fit_ignoring_warnings(X, y, levels, weights):
    with warnings.catch_warnings(action="ignore"):  # ties can make the density estimate degenerate
        return arrays.quantreg(X, y, levels, weights=weights)


def test_outliers_and_timestamps_cost_no_digits(rng):
    X, y = make_design(rng, 101)
    X[:, 2], y[0] = np.arange(101), 1e3
    exact = solve_quantile_lp(X, y, 0.5)
    X[:, 2], y[0] = X[:, 2] + 1.7e9, 1e13
    assert_allclose(arrays.quantreg(X, y, 0.5).coef[1:], exact[1:], rtol=1e-8)


def test_wide_and_long_designs_equal_linear_program(rng):
    X = np.column_stack([np.eye(15)[rng.integers(15, size=400)], rng.normal(size=400)])
    y = rng.normal(size=400)
    assert_allclose(
        arrays.quantreg(X, y, 0.3).objective,
        compute_check_loss(X, y, solve_quantile_lp(X, y, 0.3), 0.3),
        rtol=1e-11,
    )
    X, y = make_design(rng, 30_001)
    assert_allclose(arrays.quantreg(X, y, 0.95).coef, solve_quantile_lp(X, y, 0.95), rtol=1e-8)


@pytest.mark.parametrize("case", ["weights", "ties", "a rare dummy"])
def test_preprocessed_large_fit_is_exact(rng, case):
    X, y = make_design(rng, 30_001)
    weights = rng.lognormal(size=len(y)) if case == "weights" else np.ones(len(y))
    if case == "ties":
        X, y = X.round(), y.round()
    if case == "a rare dummy":
        X[:, 2] = np.arange(len(y)) < 5
    optimal_loss = compute_check_loss(X, y, solve_quantile_lp(X, y, 0.3, weights), 0.3, weights)
    assert_allclose(
        compute_check_loss(X, y, fit_ignoring_warnings(X, y, 0.3, weights).coef, 0.3, weights),
        optimal_loss,
        rtol=1e-11,
    )


@pytest.mark.parametrize("y", [[0, 1, 2, 3, 4, 9.0], [0, 0, 0, 10, 500, 1000.0]])
def test_median_of_even_sample_is_midpoint(y):
    assert_allclose(arrays.quantreg(np.ones((6, 1)), np.array(y), 0.5).coef, np.median(y), 1e-12)


@pytest.mark.parametrize("row_count", [400, 30_000])
def test_dummies_give_the_median_of_each_cell(rng, row_count):
    frame = pd.DataFrame({"c": np.arange(row_count) // 2 % 3, "y": rng.lognormal(size=row_count)})
    expected = frame.groupby("c").y.transform("median")
    assert_allclose(jaxreg.quantreg("y ~ C(c)", frame).fitted, expected, 1e-10)


def test_gradient_of_midpoint_is_shared_by_both_ends(x64):
    y = np.array([0, 0, 0.5, 10, 500, 1000.0])
    gradient = jax.jit(jax.grad(lambda y: arrays.quantreg(np.ones((6, 1)), y).coef[0]))(y)
    assert_allclose(gradient, [0, 0, 0.5, 0.5, 0, 0], atol=1e-12)


def test_float32_derivative_uses_the_optimal_basis(rng):
    """About one of these problems in 1,000 has a nearly flat edge beside its optimum."""
    X, y, dy = (rng.normal(size=(4000, 200, *k)).astype(np.float32) for k in ([4], [], []))
    coef, tangent = jax.jvp(lambda y: arrays.quantreg(X, y).coef, (y,), (dy,))
    exact = arrays.quantreg(X, y).coef
    assert_allclose(coef, exact, atol=1e-5)
    basis = abs(y - np.einsum("gnk,gk->gn", X, exact)).argsort(1)[:, :4]
    problems = np.arange(len(X))[:, None]
    expected = np.linalg.solve(np.float64(X[problems, basis]), dy[problems, basis, None])[..., 0]
    assert_allclose(tangent, expected, 1e-3, 1e-3)


def test_each_quantile_with_a_bad_group_warns(data):
    data = pd.concat([data[:20].assign(g=0), data[20:].assign(g=1), data[:1].assign(g=2)])
    with pytest.warns(JaxregWarning) as caught:
        jaxreg.quantreg("y ~ x + z", data, [0.01, 0.4, 0.5], by="g")
    extreme, central = (str(item.message) for item in caught)
    assert "degenerate_variance" in extreme and extreme.endswith("q = 0.01.")
    assert "too_few_rows" in central and central.endswith("q = 0.4, 0.5.")


def fit_with_degenerate_groups(data):
    """Append groups 4 (two rows), 5 (constant `z`) and 6 (NaN `y`). Return the data and fits."""
    data = pd.concat(
        [data, data[:2].assign(g=4), data[:30].assign(g=5, z=2), data[:3].assign(g=6, y=np.nan)]
    )
    with pytest.warns(JaxregWarning, match="3 of 7 groups"):
        fits = jaxreg.quantreg("y ~ x + z", data, [0.25, 0.6], by="g", weights="w")
    return data, fits


def test_degenerate_groups_get_a_status(data):
    _, fits = fit_with_degenerate_groups(data)
    assert fits.coef.shape == (7, 2, 3)
    assert fits[0.6].status.tolist()[3:] == ["ok", "too_few_rows", "rank_deficient", "no_data"]


def test_each_group_equals_its_linear_program(data):
    data, fits = fit_with_degenerate_groups(data)
    for g in range(4):
        part = data[data.g == g]
        X, y, w = np.column_stack([part.x * 0 + 1, part.x, part.z]), part.y.values, part.w.values
        exact = solve_quantile_lp(X, y, 0.6, w)
        assert_allclose(fits.coef[g, 1], exact, rtol=1e-8)
        assert_allclose(fits.fitted[data.g == g, 1], X @ exact, rtol=1e-8)
        baseline = compute_check_loss(X[:, :1], y, solve_quantile_lp(X[:, :1], y, 0.6, w), 0.6, w)
        assert_allclose(fits[0.6].r2[g], 1 - compute_check_loss(X, y, exact, 0.6, w) / baseline)


def test_rank_deficient_group_keeps_its_identified_coefficient(data):
    data, fits = fit_with_degenerate_groups(data)
    part = data[data.g == 5]
    exact = solve_quantile_lp(np.column_stack([part.z, part.x]), part.y.values, 0.25, part.w.values)
    assert_allclose(fits.coef[5, 0], [np.nan, exact[1], np.nan], equal_nan=True)


def test_grouped_fits_are_labeled_by_quantile(data):
    _, fits = fit_with_degenerate_groups(data)
    assert list(fits.tidy().columns[:3]) == ["q", "g", "term"]
    assert "Quantile 0.25" in str(fits)


def test_grouped_fits_predict_after_pickling(data):
    data, fits = fit_with_degenerate_groups(data)
    assert_allclose(pickle.loads(pickle.dumps(fits)).predict(data[:9]), fits.fitted[:9])


def test_perfect_fit_is_flagged(data):
    with pytest.warns(JaxregWarning, match="perfect_fit"):
        fit = jaxreg.quantreg("y ~ x + z", data.assign(y=1 + data.x), 0.8)
    assert_allclose(fit.coef, [1, 1, 0], atol=1e-13)
    assert fit.tidy().p_value.isna().all()


@pytest.mark.parametrize("q", [0.5, 0.8])
def test_intervals_cover_under_unequal_densities(rng, q):
    X = np.stack(
        [np.ones((1500, 400)), rng.uniform(0, 3, (1500, 400)), rng.normal(size=(1500, 400))], 2
    )
    fit = arrays.quantreg(X, X[..., 2] + (0.5 + X[..., 1]) * rng.normal(size=(1500, 400)), q)
    truth = np.array([0.5, 1, 0]) * stats.norm.ppf(q) + [0, 0, 1]
    assert_allclose((abs(fit.coef - truth) < 1.966 * fit.se).mean(0), 0.95, atol=0.03)


def test_quantreg_is_differentiable_under_jit(rng, x64):
    X, y = make_design(rng, 3, 41)
    y[2, 0] = np.nan

    @jax.jit
    def total(X, y):
        fit = arrays.quantreg(X, y, 0.3)
        return fit.coef[:2, 1].sum() + fit.objective[:2].sum(), fit.coef

    gradients, coef = jax.grad(total, (0, 1), has_aux=True)(X, y)
    assert_allclose(coef[0], solve_quantile_lp(X[0], y[0], 0.3))
    dX, dy = rng.normal(size=X.shape) * 1e-5, rng.normal(size=y.shape) * 1e-5
    change = (total(X + dX, y + dy)[0] - total(X - dX, y - dy)[0]) / 2
    assert_allclose((gradients[0] * dX).sum() + (gradients[1] * dy).sum(), change, rtol=1e-5)


def test_float32_fit_is_accurate(rng):
    X, y = make_design(rng, 20, 81)
    fit = arrays.quantreg(*(jax.numpy.float32(a) for a in (X, y)), 0.5)
    assert fit.coef.dtype == np.float32
    assert_allclose(fit.objective, arrays.quantreg(X, y, 0.5).objective, rtol=1e-5)


@pytest.mark.parametrize("q", [0, 1.0, 50, [], [0.5, np.nan], "median"])
def test_levels_are_checked(data, q):
    with pytest.raises(ValueError, match="between 0 and 1"):
        jaxreg.quantreg("y ~ x", data, q)


def test_fixed_effects_are_refused(data):
    with pytest.raises(ValueError, match="dummies"):
        jaxreg.quantreg("y ~ x | firm", data)


def test_singleton_level_does_not_affect_other_errors(data):
    clean = jaxreg.quantreg("y ~ x", data[1:])
    with pytest.warns(JaxregWarning, match="No standard error: lone"):
        fit = jaxreg.quantreg("y ~ x + lone", data.assign(lone=data.index == 0))
    assert_allclose(fit.se, [*clean.se, np.nan], rtol=0.02, equal_nan=True)


def test_outlier_magnitude_does_not_affect_errors(data):
    moderate, extreme = (
        jaxreg.quantreg("y ~ x", data.assign(y=data.y.where(data.index > 0, y)))
        for y in (1e3, 1e18)
    )
    assert_allclose(extreme.se, moderate.se, rtol=0.01)


def test_extreme_quantile_has_degenerate_variance(data):
    with pytest.warns(JaxregWarning, match="degenerate_variance"):
        assert np.isnan(jaxreg.quantreg("y ~ x", data, 0.001).se).all()


def test_clustered_errors_count_copies_of_a_row_once(data):
    single = jaxreg.quantreg("y ~ x", data)
    copies = (
        data.loc[data.index.repeat(4)]
        .reset_index()
        .assign(y=lambda a: a.y + 1e-4 * np.arange(1600) % 1e-3)
    )
    clustered = jaxreg.quantreg("y ~ x", copies, cluster="index")
    assert_allclose(clustered.se, single.se, 0.15)  # the bandwidth depends on the row count
    assert_allclose(clustered.df, single.df, 1e-9)
    assert (jaxreg.quantreg("y ~ x", copies).se < 0.6 * clustered.se).all()


def test_clustered_errors_keep_the_level(rng):
    group, unit, _ = np.indices((1000, 30, 10)).reshape(3, -1)
    x, effect = rng.normal(size=(2, 1000, 30))[:, group, unit]
    data = {"g": group, "unit": unit, "x": x, "y": effect + rng.normal(size=len(x))}
    table = jaxreg.quantreg("y ~ x", data, by="g", cluster="unit").tidy()
    assert 0.03 < (table.query("term == 'x'").p_value < 0.05).mean() < 0.08


@pytest.mark.parametrize("level_count", [2, 1000])
def test_counts_have_estimates_but_no_errors(rng, level_count):
    group, row = np.indices((100, 1000)).reshape(2, -1)
    data = {"g": group, "x": row % level_count, "y": rng.poisson(3.7, len(row))}
    with pytest.warns(jaxreg.JaxregWarning, match="ties"):
        fit = jaxreg.quantreg("y ~ x", data, by="g")
    assert set(fit.status) == {"tied_outcome"}
    assert np.isnan(fit.se).all() and np.isfinite(fit.coef).all()


def test_finely_rounded_outcome_keeps_its_errors(data):
    rounded = jaxreg.quantreg("y ~ x", data.assign(y=data.y.round(1)))
    assert_allclose(rounded.se, jaxreg.quantreg("y ~ x", data).se, 0.1)


def test_traced_level_equals_the_concrete_one_and_has_a_derivative(data, x64):
    X, y = np.column_stack([data.x**0, data.x]), data.y.to_numpy()

    def fit(q):
        result = jaxreg.arrays.quantreg(X, y, q)
        return result.objective, result

    gradient, result = jax.jit(jax.vmap(jax.grad(fit, has_aux=True)))(np.array([0.3, 0.71, 1.5]))
    expected = jaxreg.arrays.quantreg(X, y, [0.3, 0.71]).coef
    assert_allclose(result.coef[:2], expected)
    assert_allclose(gradient, [*(y - expected @ X.T).sum(1), 0])
    assert (
        result.status.tolist() == [0, 0, jaxreg.Status.INVALID_DATA]
        and np.isnan(result.coef[2]).all()
    )
