"""The studies. Each maps a generator, a replication count and `df=` to p-values under a true null.

A study of intervals returns 0 where the interval misses and 1 where it covers.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

import jaxreg
from benchmarks.inference import designs
from benchmarks.inference.designs import make_panel, make_rows, make_series


def get_rows(table, term="x"):
    return table[table.term == term]


def check_coverage(rows, truth):
    misses = (rows.conf_low > truth) | (rows.conf_high < truth)
    return np.where(rows.conf_low.isna(), np.nan, ~misses)


def study_fit(make_data, formula="y ~ x", estimator=jaxreg.ols, term="x", **options):
    def run(rng, reps, df):
        data, arguments = make_data(rng, reps), dict(options)
        if df == "conventional" and options.get("vcov") == "NW":
            period_count = len(np.unique(data[options["order"]]))
            arguments["lags"] = int(4 * (period_count / 100) ** (2 / 9))
        fit = estimator(formula, data, by="g", df=df, **arguments)
        if isinstance(term, list):
            return jaxreg.wald(fit, term).p_value
        return get_rows(fit.tidy(), term).p_value

    return run


def study_joint_test(make_data, count, **options):
    terms = ["x", *(f"x{i}" for i in range(count - 1))]
    formula = f"y ~ {' + '.join(terms)}"
    return study_fit(partial(make_data, extra_count=count - 1), formula, term=terms, **options)


def simulate_anova(rng, reps, df):
    options = {"vcov": "iid"} if df == "conventional" else {"cluster": "unit"}
    fit = jaxreg.ols("y ~ x", make_panel(rng, reps, 20), by="g", **options)
    return get_rows(jaxreg.anova(fit)).p_value


def simulate_contrast(rng, reps, df):
    data = make_rows(rng, reps, 60)
    data["c"] = np.tile(np.minimum(np.arange(60) // 6, 2), reps)
    data["y"] = data["y"] * np.where(data["c"] < 2, 3, 1)
    fit = jaxreg.ols("y ~ C(c, contr.treatment(2))", data, by="g", df=df)
    return jaxreg.wald(fit, f"{fit.terms[1]} = {fit.terms[2]}").p_value


def simulate_curve(rng, reps, df):
    dose = 2.0 ** (np.arange(32) % 8)
    rate = 10 * dose / (8 + dose) * (1 + 0.1 * rng.normal(size=(reps, 32)))
    data = designs.flatten(rate.shape, dose=dose, rate=rate)
    start = {"top": 10, "half": 8}
    fit = jaxreg.nls("rate ~ top * dose / (half + dose)", data, start=start, by="g", df=df)
    return check_coverage(get_rows(fit.tidy(), "half"), 8)


def simulate_screen(rng, reps, df, term, **options):
    """Decay curves, with a tenth of gross errors if the loss is robust."""
    x, loss = np.linspace(0, 6, 32), options.get("loss")
    mean, noise = 5 + 30 * np.exp(-0.7 * x), rng.normal(size=(reps, 32))
    if loss in ("huber", "cauchy"):
        noise *= np.where(rng.random(noise.shape) < 0.1, 10, 1)
    y = rng.poisson(mean, noise.shape) if loss == "poisson" else mean + noise
    data, truth = designs.flatten(y.shape, x=x, y=y), {"a": 5, "b": 30, "c": 0.7}
    fit = jaxreg.nls("y ~ a + b*exp(-c*x)", data, start=truth, by="g", df=df, **options)
    return check_coverage(get_rows(fit.tidy(), term), truth[term])


def simulate_counts(rng, reps, df):
    data = make_rows(rng, reps, 1000, 500)
    data["y"] = rng.poisson(3.7, len(data["y"]))
    return get_rows(jaxreg.quantreg("y ~ x", data, by="g", df=df).tidy()).p_value


def simulate_rolling(rng, reps, df):
    data, vcov = make_rows(rng, reps, 60, "lognormal"), "iid" if df == "conventional" else None
    table = get_rows(jaxreg.rolling_ols("y ~ x", data, 60, by="g", vcov=vcov).tidy())
    return table.p_value[table.row % 60 == 59]


def simulate_half_life(rng, reps, df):
    fit = jaxreg.rolling_ols("y ~ x", make_rows(rng, reps, 60), by="g", half_life=10, df=df)
    return get_rows(fit.tidy()).query("row % 60 == 59").p_value


def simulate_prediction(rng, reps, df, interval):
    """The first row is predicted, where the mean is zero and the noise standard normal."""
    data = make_panel(rng, reps, 10, regressor="row")
    data["y"] = rng.normal(size=len(data["y"]))
    fit = jaxreg.ols(TWO_WAY_EFFECTS, data, by="g", df=df)
    table = jaxreg.predictions(fit, {name: a[::100] for name, a in data.items()}, interval)
    return check_coverage(table, rng.normal(size=reps) * (interval == "prediction"))


def simulate_average_slope(rng, reps, df, cluster=None):
    data = make_panel(rng, reps, 50, regressor="unit" if cluster else "row")
    data["y"] = data["x"] ** 2 + 0.5 * (data["y"] if cluster else rng.normal(size=len(data["y"])))
    fit = jaxreg.ols("y ~ x + I(x**2)", data, by="g", cluster=cluster, df=df)
    return jaxreg.avg_slopes(fit, unconditional=None if df == "effective" else False).p_value


def simulate_wild_bootstrap(rng, reps, df):
    data = make_panel(rng, reps, 20, regressor="row")
    data["pair"] = data["period"] * 100 + data["unit"] // 2
    fit = jaxreg.ols("y ~ x | pair", data, by="g", cluster="unit", df=df)
    return (fit if df == "conventional" else jaxreg.bootstrap(fit, 199)).tidy().p_value


def simulate_decay(rng, reps, df, delta, term):
    fit = jaxreg.distance_decay("y ~ x", designs.make_decay(rng, reps, 200, delta), by="g", df=df)
    index, truth = fit.terms.index(term), {"delta": delta, "lam": 0.1}[term]
    if df == "conventional":
        return 2 * stats.t.sf(abs(fit.coef[:, index] - truth) / fit.se[:, index], fit.df_resid)
    rows = get_rows(fit.tidy(), term)
    return check_coverage(rows, truth) if truth else rows.p_value


def simulate_fama_macbeth(rng, reps, df):
    def test_once():
        data = make_rows(rng, 100, 5)
        data["y"] = data["y"] + data["x"] * designs.draw_ar1(rng, 100, 0.5)[data["g"]]
        fit = jaxreg.ols("y ~ x", data, by="g", df=df)
        return get_rows(jaxreg.mean_group(fit, lags=12).tidy()).p_value.item()

    return [test_once() for _ in range(reps // 4)]


def simulate_homogeneity(rng, reps, df, make_data, **options):
    """A refused test counts as NaN."""

    def test_once():
        fit = jaxreg.ols("y ~ x", make_data(rng, 5), by="g", df=df, **options)
        try:
            return jaxreg.homogeneity(fit, "x").p_value[0]
        except ValueError:
            return np.nan

    return [test_once() for _ in range(reps // 4)]


def simulate_cef(rng, reps, df, method):
    """The mean is `x + z`, with correlation 0.8, plus `x * z` for splines."""

    def estimate_once():
        x = rng.normal(size=1000)
        z = 0.8 * x + 0.6 * rng.normal(size=1000)
        y = x + z + x * z * (method == "spline") + rng.normal(size=1000)
        fit = jaxreg.cef("y ~ x + z", {"x": x, "z": z, "y": y}, method, df=df)
        return jaxreg.avg_slopes(fit, "x", unconditional=None if df == "effective" else False)

    return check_coverage(pd.concat([estimate_once() for _ in range(reps // 8)]), 1)


def simulate_clustered_cef(rng, reps, df):
    def estimate_once():
        data = make_panel(rng, 1, 50)
        data["y"] = data["y"] + data["x"]
        fit = jaxreg.cef("y ~ x", data, cluster="unit", df=df)
        return jaxreg.avg_slopes(fit, unconditional=None if df == "effective" else False)

    return check_coverage(pd.concat([estimate_once() for _ in range(reps // 8)]), 1)


def simulate_iv(rng, reps, df, n, f_statistic, count=1, cluster_size=1, is_robust=False):
    data = designs.make_instrumented(rng, reps, n, f_statistic, count, cluster_size)
    formula = f"y ~ 1 | x ~ {' + '.join(f'z{i}' for i in range(count))}"
    fit = jaxreg.iv(formula, data, by="g", cluster="unit" if cluster_size > 1 else None, df=df)
    if is_robust:
        return jaxreg.anderson_rubin(fit).tidy().p_value
    if df == "conventional":
        return 2 * stats.t.sf(abs(fit.coef[:, 1]) / fit.se[:, 1], n // cluster_size - 2)
    return get_rows(fit.tidy()).p_value


def study_glm(family, make_data, formula="y ~ x", intercept=0, **options):
    draw = bind(designs.draw_outcomes, make_data, family, intercept)
    return study_fit(draw, formula, jaxreg.glm, family=family, **options)


def simulate_logit_slope(rng, reps, df):
    """With a standard normal `x` and a coefficient of one, the average slope is 0.206621."""
    x = rng.normal(size=(reps, 200))
    data = designs.flatten(x.shape, x=x, y=1.0 * (x + rng.logistic(size=x.shape) > 0))
    fit = jaxreg.glm("y ~ x", data, "logit", by="g", df=df)
    table = jaxreg.avg_slopes(fit, unconditional=None if df == "effective" else False)
    return check_coverage(table, 0.206621)


def bind(function, *args, **options):
    """Fix the arguments that follow `rng` and `reps`."""
    return lambda rng, reps, **others: function(rng, reps, *args, **options, **others)


BY_UNIT, NEWEY_WEST = {"cluster": "unit"}, {"vcov": "NW", "order": "t"}
TWO_WAY_EFFECTS, QUANTILE = "y ~ x | unit + period", {"estimator": jaxreg.quantreg}

# fmt: off
# section -> design -> study
STUDIES = {
    "`ols`, HC3": {
        **{f"Normal x, {n} rows": study_fit(bind(make_rows, n)) for n in (5, 15, 30, 200)},
        "5 cases against 55": study_fit(bind(make_rows, 60, 5)),
        "2 cases against 28": study_fit(bind(make_rows, 30, 2)),
        "Lognormal x, errors proportional to x, 50 rows": study_fit(bind(make_rows, 50, "lognormal")),
    },
    "`ols`, other types": {
        **{f"{kind}, 5 cases against 55": study_fit(bind(make_rows, 60, 5), vcov=kind) for kind in ("HC0", "HC1", "HC2")},
        "HC1, two sets of effects, 30 × 10": study_fit(bind(make_panel, 30, regressor="row"), TWO_WAY_EFFECTS),
        "HC1, two sets, 3 treated units, 30 × 2": study_fit(bind(make_panel, 30, 2, 3), TWO_WAY_EFFECTS),
        "HC1, two sets, 1 treated unit, 30 × 2": study_fit(bind(make_panel, 30, 2, 1), TWO_WAY_EFFECTS),
    },
    "`ols`, CR1": {
        **{f"x by cluster, {count} clusters": study_fit(bind(make_panel, count), **BY_UNIT) for count in (5, 10, 20, 50)},
        "3 treated clusters of 30": study_fit(bind(make_panel, 30), "y ~ treated", term="treated", **BY_UNIT),
        **{f"Two sets of effects, {count} treated of 30": study_fit(bind(make_panel, 30, 10, count), TWO_WAY_EFFECTS, **BY_UNIT) for count in (1, 2, 5)},
        **{f"Two-way, {count} × {count}": study_fit(bind(make_panel, count, count, "both"), cluster=["unit", "period"]) for count in (10, 30)},
    },
    "`ols`, CR3": {
        "x by cluster, 20 clusters": study_fit(bind(make_panel, 20), vcov="CR3", **BY_UNIT),
        "3 treated clusters of 30": study_fit(bind(make_panel, 30), "y ~ treated", term="treated", vcov="CR3", **BY_UNIT),
    },
    "`ols`, Newey-West": {
        **{f"AR({rho}), {n} periods": study_fit(bind(make_series, n, rho), **NEWEY_WEST) for rho in (0, 0.5, 0.9) for n in (100, 500)},
        "Driscoll-Kraay, 10 × 50": study_fit(bind(make_panel, 10, 50, "both"), "y ~ x | unit", vcov="NW", order="period"),
    },
    "`wald`": {
        "A contrast of two groups of 6 in 60 rows": simulate_contrast,
        **{f"{count} restrictions, {n} rows": study_joint_test(bind(make_rows, n), count) for count, n in ((2, 30), (5, 30), (10, 200))},
        **{f"5 restrictions, {count} clusters": study_joint_test(bind(make_panel, count, regressor="row"), 5, **BY_UNIT) for count in (10, 30)},
        **{f"5 restrictions, regressors correlated within {count} clusters": study_joint_test(bind(make_panel, count, regressor="mixed"), 5, **BY_UNIT) for count in (10, 20)},
        "3 restrictions, AR(0.5), 200 periods": study_joint_test(bind(make_series, 200, 0.5), 3, **NEWEY_WEST),
    },
    "`anova`": {"x by cluster, 20 clusters": simulate_anova},
    "`nls`": {
        "Michaelis-Menten, 32 rows": simulate_curve,
        **{f"Decay, {loss} loss, 32 rows": partial(simulate_screen, term="c", loss=loss) for loss in ("huber", "cauchy", "poisson")},
        "Decay, a local term beside a shared one": partial(simulate_screen, term="b", shared="c"),
    },
    "`iv`": {
        **{f"One instrument, F = {f}, 200 rows": partial(simulate_iv, n=200, f_statistic=f) for f in (1, 5, 12, 25, 100)},
        **{f"5 instruments, F = {f}, 200 rows": partial(simulate_iv, n=200, f_statistic=f, count=5) for f in (2, 10, 35, 50)},
        **{f"20 instruments, F = {f}, 500 rows": partial(simulate_iv, n=500, f_statistic=f, count=20) for f in (10, 90)},
        **{f"30 clusters, F = {f}": partial(simulate_iv, n=300, f_statistic=f, cluster_size=10) for f in (3, 25, 50)},
    },
    "`anderson_rubin`": {
        "One instrument, F = 1, 30 rows": partial(simulate_iv, n=30, f_statistic=1, is_robust=True),
        "5 instruments, F = 1, 20 clusters": partial(simulate_iv, n=200, f_statistic=1, count=5, cluster_size=10, is_robust=True),
    },
    "`glm`": {
        **{f"Logit, {n} rows": study_glm("logit", bind(make_rows, n)) for n in (30, 200)},
        "Logit, 7% ones, 200 rows": study_glm("logit", bind(make_rows, 200), intercept=-1.5),
        "Logit, x by cluster, 20 clusters": study_glm("logit", bind(make_panel, 20), **BY_UNIT),
        "Probit, 100 rows": study_glm("probit", bind(make_rows, 100)),
        **{f"Poisson, overdispersed, {n} rows": study_glm("poisson", bind(make_rows, n), intercept=1) for n in (30, 200)},
        "Poisson, 5 cases against 55": study_glm("poisson", bind(make_rows, 60, 5), intercept=1),
        "Poisson, two sets of effects, 30 clusters": study_glm("poisson", bind(make_panel, 30, regressor="row"), TWO_WAY_EFFECTS, 1, **BY_UNIT),
        "Gamma, lognormal outcome, 100 rows": study_glm("gamma", bind(make_rows, 100)),
    },
    "`quantreg`": {
        **{f"Median, {n} rows": study_fit(bind(make_rows, n), **QUANTILE) for n in (30, 200)},
        "Median, 10 cases against 190": study_fit(bind(make_rows, 200, 10), **QUANTILE),
        "q = 0.9, 500 rows": study_fit(bind(make_rows, 500), q=0.9, **QUANTILE),
        "Median, x by cluster, 30 clusters": study_fit(bind(make_panel, 30), **BY_UNIT, **QUANTILE),
        "Median of counts, 1,000 rows": simulate_counts,
    },
    "`rolling_ols`": {"Lognormal x, errors proportional to x, 60 rows": simulate_rolling, "A half-life of 10 rows": simulate_half_life},
    "`predictions`": {f"Two sets of effects, 10 × 10, {interval} interval": partial(simulate_prediction, interval=interval) for interval in ("confidence", "prediction")},
    "`avg_slopes`": {
        "A parabola, 500 rows": simulate_average_slope,
        "A logit, 200 rows": simulate_logit_slope,
        "A parabola, x by cluster, 50 clusters": partial(simulate_average_slope, cluster="unit"),
    },
    "`cef`": {
        "Splines, an interaction, 1,000 rows": partial(simulate_cef, method="spline"),
        "Splines, x by cluster, 50 clusters": simulate_clustered_cef,
        "Bins, a correlated control, 1,000 rows": partial(simulate_cef, method="bins"),
    },
    "`bootstrap`": {"Wild, effects that span 2 of 20 clusters": simulate_wild_bootstrap},
    "`distance_decay`": {
        "delta, when it is 0": partial(simulate_decay, delta=0, term="delta"),
        **{f"lam, when delta is {delta}": partial(simulate_decay, delta=delta, term="lam") for delta in (0.3, 0.6, 1, 3)},
    },
    "`mean_group`": {"12 lags, AR(0.5), 100 periods": simulate_fama_macbeth},
    "`homogeneity`": {
        "200 groups of 8 rows": partial(simulate_homogeneity, make_data=lambda rng, _: make_rows(rng, 200, 8)),
        "5 groups, x by cluster, 100 clusters": partial(simulate_homogeneity, make_data=bind(make_panel, 100, 4), **BY_UNIT),
        **{f"5 series, AR(0.5), {n} periods": partial(simulate_homogeneity, make_data=bind(make_series, n, 0.5), **NEWEY_WEST) for n in (100, 1000)},
    },
}
# fmt: on
