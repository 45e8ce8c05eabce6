"""The bootstrap, against refitting the same resamples."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose, assert_array_equal
from curves import DECAY, fit_scipy_decay, make_decay_data
from oracles import load_dataset, solve_quantile_lp

import jaxreg
from jaxreg import JaxregWarning, bootstrap
from jaxreg.kernels import resampling


@pytest.fixture
def recorded_multipliers(monkeypatch):
    """Record the multipliers that the bootstrap draws."""
    record = []

    def spy(draw, *args):
        record.append(draw(*args))
        return record[-1]

    for name in ("draw_counts", "draw_signs"):
        monkeypatch.setattr(resampling, name, partial(spy, getattr(resampling, name)))
    return record


def test_pairs_equal_refits_within_groups(data, recorded_multipliers):
    data = data.sort_values("d", kind="stable")
    result = bootstrap(jaxreg.ols("y ~ x + z", data, by="d", weights="w"), 5)
    assert result.draws.shape == (5, 2, 3)
    for counts, coef in zip(recorded_multipliers[0], result.draws, strict=True):
        resample = data.loc[data.index.repeat(counts.astype(int))]
        assert resample.d.value_counts().equals(data.d.value_counts())
        for subset, (_, part) in zip(coef, resample.groupby("d"), strict=True):
            assert_allclose(subset, smf.wls("y ~ x + z", part, weights=part.w).fit().params)


def test_clusters_equal_refits_with_their_fixed_effects(data, recorded_multipliers):
    result = bootstrap(jaxreg.ols("y ~ x + z | firm", data, cluster="firm"), 4, method="cluster")
    for counts, coef in zip(recorded_multipliers[0], result.draws, strict=True):
        resample = data.loc[data.index.repeat(counts.astype(int)[data.firm])]
        assert_allclose(coef, smf.ols("y ~ C(firm) + x + z", resample).fit().params[-2:])


def test_wild_test_and_interval_equal_refits_under_the_null(data, recorded_multipliers):
    data["y"] -= 1.8 * data.x
    table = bootstrap(jaxreg.ols("y ~ x + z", data, cluster="firm"), 59).tidy(0.8)

    def p_value(null):
        def t(y):
            fit = smf.ols("y ~ x + z", data.assign(y=y)).fit(
                cov_type="cluster", cov_kwds={"groups": data.firm}
            )
            return abs(fit.tvalues["x"])

        y = data.y - null * data.x
        restricted = smf.ols("y ~ z", data.assign(y=y)).fit()
        bootstrap_statistics = [
            t(restricted.fittedvalues + signs[data.firm] * restricted.resid)
            for signs in recorded_multipliers[0]
        ]
        return (1 + np.sum(np.array(bootstrap_statistics) >= t(y))) / 60

    assert table.p_value[1] == pytest.approx(p_value(0))
    for end, outward in ((table.conf_low[1], -1e-6), (table.conf_high[1], 1e-6)):
        assert p_value(end + outward) <= 0.2 < p_value(end - outward)


def test_five_clusters_cannot_reject_at_five_percent(data):
    fit = jaxreg.ols("y ~ x", data.assign(firm=data.firm % 5), cluster="firm")
    for seed in range(20):
        table = bootstrap(fit, seed=seed).tidy()
        assert table.p_value[1] >= 1 / 16
        assert table.conf_high[1] == np.inf


def test_nonlinear_and_quantile_fits_are_refitted(rng, recorded_multipliers):
    data = make_decay_data(rng, [61])
    curves = bootstrap(jaxreg.nls(DECAY, data, ["a", "b", "c"]), 6).draws
    medians = bootstrap(jaxreg.quantreg("y ~ x", data, 0.4), 6).draws
    for counts, coef in zip(recorded_multipliers[0], curves, strict=True):
        assert_allclose(coef, fit_scipy_decay(data.x.values, data.y.values, counts).x, rtol=1e-6)
    for counts, coef in zip(recorded_multipliers[1], medians, strict=True):
        assert_allclose(
            coef,
            solve_quantile_lp(np.column_stack([np.ones(61), data.x]), data.y.values, 0.4, counts),
        )


@pytest.fixture
def large_fit(rng):
    """An HC0 fit of 20,000 heteroskedastic rows with a timestamp regressor."""
    data = pd.DataFrame({"x": rng.normal(size=20_000), "t": 1.7e9 + np.arange(20_000) % 60})
    data["y"] = data.x * rng.normal(size=20_000)
    return jaxreg.ols("y ~ x + t", data, vcov="HC0")


def test_pairs_errors_and_intervals_approximate_the_sandwich(large_fit):
    result = bootstrap(large_fit)
    assert_allclose(result.se, large_fit.se, rtol=0.08)
    table = result.tidy()
    assert_allclose(table.conf_high - table.conf_low, 3.92 * large_fit.se, rtol=0.1)


def test_wild_errors_approximate_the_sandwich(large_fit):
    assert_allclose(bootstrap(large_fit, method="wild").se, large_fit.se, rtol=0.08)


def test_seed_determines_the_draws(large_fit):
    draws = bootstrap(large_fit).draws
    assert_array_equal(bootstrap(large_fit).draws, draws)
    assert not np.allclose(bootstrap(large_fit, seed=1).draws, draws)


def test_chunked_errors_approximate_the_sandwich(large_fit, monkeypatch):
    monkeypatch.setattr(resampling, "_MAX_VALUES", 1 << 15)  # forces chunked features
    assert_allclose(bootstrap(large_fit, 400).se, large_fit.se, rtol=0.12)


def test_resample_that_misses_a_level_gives_nan_for_it_alone(data, recorded_multipliers):
    data["rare"] = data.index < 2
    with pytest.warns(JaxregWarning, match="For 1 of 3 coefficients"):
        result = bootstrap(jaxreg.ols("y ~ rare + x", data), 99)
    assert_array_equal(
        np.isnan(result.draws), np.outer(recorded_multipliers[0][:, :2].sum(1) == 0, [0, 1, 0])
    )


def test_invalid_group_does_not_affect_batch(data):
    data = pd.concat([data, data[:2].assign(g=5), data[:3].assign(g=6, y=np.nan)])
    with pytest.warns(JaxregWarning):
        fit = jaxreg.ols("y ~ x", data, by="g")
    for method in ("pairs", "wild"):
        with pytest.warns(JaxregWarning, match="2 of 12"):
            result = bootstrap(fit, method=method)
        assert_allclose(result.se[:4], fit.se[:4], rtol=0.2)
        assert result.tidy().conf_low.isna().tolist() == [False] * 8 + [True] * 4


@pytest.mark.parametrize(
    ("formula", "fitting", "options", "message"),
    [
        ("y ~ x", {}, {"method": "cluster"}, "needs a fit with cluster="),
        ("y ~ x", {"cluster": "firm"}, {"method": "pairs"}, "ignore the clusters"),
        ("y ~ x | firm", {}, {}, "resample clusters"),
        ("y ~ x", {"vcov": "NW"}, {}, "independent rows"),
        ("y ~ x", {}, {"reps": 1}, "2 or more"),
        ("y ~ x", {}, {"reps": 10**9}, "too many"),
    ],
)
def test_invalid_arguments_raise(data, formula, fitting, options, message):
    with pytest.raises(ValueError, match=message):
        bootstrap(jaxreg.ols(formula, data, **fitting), **options)


@pytest.mark.parametrize("effects", [["year"], ["firm", "year"], ["firm", "year", "c"]], ids=str)
def test_wild_bootstrap_with_effects_that_span_clusters_equals_dummies(data, effects):
    formulas = (
        f"y ~ x + z | {' + '.join(effects)}",
        "y ~ " + "".join(f"C({a}) + " for a in effects) + "x + z",
    )
    with warnings.catch_warnings(action="ignore", category=jaxreg.JaxregWarning):
        absorbed, dummies = (
            jaxreg.bootstrap(
                jaxreg.ols(
                    formula, data.assign(y=data.y - 2 * data.x), weights="w", cluster="firm"
                ),
                99,
            ).tidy()
            for formula in formulas
        )
    columns = ["std_error", "p_value", "conf_low", "conf_high"]
    assert_allclose(absorbed[columns], dummies[columns][-2:], 1e-6)


def test_cluster_bootstrap_absorbs_again(data):
    fit = jaxreg.ols("y ~ x | year", data, cluster="firm")
    draws = jaxreg.bootstrap(fit, 3, method="cluster").draws
    for index, draw in enumerate(draws):
        firms = np.random.default_rng([0, index]).integers(15, size=15)
        resample = pd.concat([data[data.firm == firm] for firm in firms])
        assert_allclose(draw, smf.ols("y ~ C(year) + x", resample).fit().params["x"])


def test_wild_bootstrap_tests_a_term_that_rests_on_one_cluster():
    data = load_dataset("causaldata", "organ_donations")
    data["treated"] = 1 * ((data.State == "California") & (data.Quarter_Num > 3))
    with pytest.warns(jaxreg.JaxregWarning, match="single row or cluster"):
        fit = jaxreg.ols("Rate ~ treated | State + Quarter", data, cluster="State")
    table = jaxreg.bootstrap(fit, reps=9999).tidy()
    assert_allclose(table.p_value, 0.45, atol=0.03)
    assert table.std_error.isna().all()


def test_clustered_quantile_fit_resamples_clusters():
    fit = jaxreg.quantreg("y ~ x", load_dataset("sandwich", "PetersenCL"), cluster="firm")
    assert_allclose(bootstrap(fit, 99).se[1], 0.045, rtol=0.25)
