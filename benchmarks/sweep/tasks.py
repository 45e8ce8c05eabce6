"""The tasks. Each prepares, untimed, jaxreg's call for a kind of input, or a peer's call."""

import importlib.util
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import polars as pl
import polars_ds
import polars_ols
import statsmodels.formula.api as smf
from scipy.optimize import curve_fit
from statsmodels.stats.anova import anova_lm

import jaxreg
from benchmarks.dense import solve_normal_equations
from benchmarks.sweep.data import ARRAYS, FRAMES
from jaxreg import arrays

BASE_FORMULA = "y ~ x0 + x1 + x2 + x3"
WIDE_FORMULA = "y ~ " + " + ".join(f"x{j}" for j in range(50))
COUNT_FORMULA = "level ~ x0 + x1 + x2 + x3"
IV_FORMULA = "curve ~ x2 + x3 | y ~ x0 + x1"
CURVE_FORMULA = "curve ~ a + b*exp(-rate*D)"
START = {"a": 0.5, "b": 1.0, "rate": 0.1}


class Task(NamedTuple):
    prepare_jaxreg: Callable  # (data, input kind) -> call to time
    peers: dict  # name -> function from the data to the call to time
    kinds: tuple = ("pandas",)


def find_column_names(formula, **options):
    words = re.findall(r"[a-zA-Z]\w*", f"{formula} {list(options.values())}")
    return list(dict.fromkeys(w for w in words if w not in (*START, "exp", "C")))


def make_preparer(function, formula, *, reads="", **options):
    def prepare(data, kind="pandas"):
        roles = {key: options.get(key, []) for key in ("by", "cluster")}
        frame = data.frame(find_column_names(f"{formula} {reads}", **roles), kind)
        return partial(function, formula, frame, **options)

    return prepare


def make_postestimation_preparer(prepare_fit, function):
    """Prepare `function(fit, frame)`, with the fit computed before timing."""

    def prepare(data, *kind):
        run_fit = prepare_fit(data, *kind)
        return partial(function, run_fit(), run_fit.args[1])

    return prepare


def fit_statsmodels(formula, frame):
    return smf.ols(formula, frame).fit(cov_type="HC3")


def fit_poisson(formula, frame):
    return smf.poisson(formula, frame).fit(cov_type="HC0", disp=False)


def make_polars_preparer(expression, formula, by=None):
    def prepare(data):
        names = find_column_names(formula)
        frame, fit = data.frame(names + (by or []), "Polars"), expression(*names)
        if "holes" in names:
            return lambda: frame.drop_nans().select(fit)
        return lambda: frame.group_by(by).agg(fit) if by else frame.select(fit)

    return prepare


def build_report_expression(y, *x):
    return polars_ds.lin_reg_report(*x, target=y, add_bias=True, std_err="hc1")


def build_coefficient_expression(y, *x):
    return polars_ds.lin_reg(*x, target=y, add_bias=True, singular_x_tol=0.0)


def build_rolling_expression(y, *x):
    options = polars_ols.RollingKwargs(window_size=60)
    return polars_ols.compute_rolling_least_squares(
        pl.col(y), *x, add_intercept=True, mode="coefficients", rolling_kwargs=options
    )


def make_pyfixest_peer(formula, **options):
    if importlib.util.find_spec("pyfixest") is None:
        return {}
    import pyfixest

    return {"pyfixest": make_preparer(pyfixest.feols, formula, lean=True, **options)}


def make_single_task(formula, *, numeric=True):
    peers = {"statsmodels": make_preparer(fit_statsmodels, formula)}
    peers |= make_pyfixest_peer(formula, vcov="HC1")
    peers |= (
        {"polars-ds, HC1": make_polars_preparer(build_report_expression, formula)}
        if numeric
        else {}
    )
    return Task(make_preparer(jaxreg.ols, formula), peers, tuple(FRAMES))


def make_grouped_task(*by):
    peers = {
        "polars-ds, coefficients": make_polars_preparer(
            build_coefficient_expression, BASE_FORMULA, list(by)
        )
    }
    return Task(make_preparer(jaxreg.ols, BASE_FORMULA, by=list(by)), peers, tuple(FRAMES))


def make_pyfixest_task(formula, cluster):
    peers = make_pyfixest_peer(formula, reads=cluster, vcov={"CRV1": cluster})
    return Task(make_preparer(jaxreg.ols, formula, cluster=cluster), peers)


def make_postestimation_task(run_jaxreg, run_peer=None, **options):
    peers = (
        {
            "statsmodels": make_postestimation_preparer(
                make_preparer(fit_statsmodels, BASE_FORMULA), run_peer
            )
        }
        if run_peer
        else {}
    )
    return Task(
        make_postestimation_preparer(make_preparer(jaxreg.ols, BASE_FORMULA), run_jaxreg),
        peers,
        **options,
    )


def make_grouped_postestimation_task(run_jaxreg, **options):
    return Task(
        make_postestimation_preparer(
            make_preparer(jaxreg.ols, BASE_FORMULA, by="text"), run_jaxreg
        ),
        {},
        **options,
    )


def evaluate_decay(xp, D, a, b, rate):
    return a + b * xp.exp(-rate * D)


def make_scipy_curve_preparer(*shape):
    def prepare(data):
        rows = (data.column(name).reshape(shape) for name in ("D", "curve"))
        pairs = list(zip(*rows, strict=True))
        return lambda: [
            curve_fit(partial(evaluate_decay, np), *p, list(START.values())) for p in pairs
        ]

    return prepare


def make_array_task(run_jaxreg, run_peer, *shape):
    def prepare(function, data, kind="NumPy"):
        return partial(function, *map(ARRAYS[kind], data.design(*shape)))

    return Task(
        partial(prepare, run_jaxreg),
        {"NumPy": partial(prepare, run_peer)} if run_peer else {},
        KINDS,
    )


def prepare_array_nls(data, kind):
    x, y = (ARRAYS[kind](data.column(name).reshape(-1, 100)) for name in ("D", "curve"))
    return partial(arrays.nls, evaluate_curve, START, x, y)


def evaluate_curve(p, D):
    return evaluate_decay(jnp, D, **p)


def project_with_numpy(X, y):
    return (X @ solve_normal_equations(np, X, y, False)["coef"][..., None])[..., 0]


def evaluate_interaction(row):
    return row[1] * jnp.tanh(row[2])


KINDS, ALL_FRAME_KINDS = tuple(ARRAYS), {"kinds": tuple(FRAMES)}
TASKS = {
    "ols": make_single_task(BASE_FORMULA),
    "ols, 5% missing": make_single_task("y ~ x0 + x1 + x2 + holes"),
    "ols, 50 levels": make_single_task("y ~ x0 + x1 + category", numeric=False),
    "ols, 50 regressors": make_single_task(WIDE_FORMULA),
    "ols by integer": make_grouped_task("g"),
    "ols by text": make_grouped_task("text"),
    "ols by two keys": make_grouped_task("state", "sector"),
    "ols by tiny groups": make_grouped_task("tiny"),
    "ols, clustered": make_pyfixest_task(BASE_FORMULA, "g"),
    "ols, two effects": make_pyfixest_task(f"{BASE_FORMULA} | g + year", "g"),
    "tidy": make_postestimation_task(
        lambda fit, _: fit.tidy(), lambda fit, _: fit.summary2().tables[1]
    ),
    "print": make_postestimation_task(lambda fit, _: str(fit), lambda fit, _: str(fit.summary())),
    "predict": make_postestimation_task(
        *[lambda fit, frame: fit.predict(frame)] * 2, **ALL_FRAME_KINDS
    ),
    "residuals": make_postestimation_task(lambda fit, _: replace(fit).residuals),
    "tidy by text": make_grouped_postestimation_task(lambda fit, _: fit.tidy(), **ALL_FRAME_KINDS),
    "glance by text": make_grouped_postestimation_task(
        lambda fit, _: fit.glance(), **ALL_FRAME_KINDS
    ),
    "print by text": make_grouped_postestimation_task(lambda fit, _: str(fit)),
    "predict by text": make_grouped_postestimation_task(
        lambda fit, frame: fit.predict(frame), **ALL_FRAME_KINDS
    ),
    "residuals by text": make_grouped_postestimation_task(lambda fit, _: replace(fit).residuals),
    "mean_group": make_grouped_postestimation_task(lambda fit, _: jaxreg.mean_group(fit)),
    "homogeneity": make_grouped_postestimation_task(lambda fit, _: jaxreg.homogeneity(fit)),
    "shrink": make_grouped_postestimation_task(lambda fit, _: jaxreg.shrink(fit)),
    "wald": make_postestimation_task(
        lambda fit, _: jaxreg.wald(fit, "x0 + x1 = 0"), lambda fit, _: fit.f_test("x0 + x1 = 0")
    ),
    "anova": make_postestimation_task(
        lambda fit, _: jaxreg.anova(fit), lambda fit, _: anova_lm(fit)
    ),
    "influence": make_postestimation_task(
        lambda fit, _: jaxreg.influence(fit), lambda fit, _: fit.get_influence().cooks_distance
    ),
    "bootstrap, 99": make_postestimation_task(lambda fit, _: jaxreg.bootstrap(fit, reps=99)),
    "predictions": make_postestimation_task(
        lambda fit, _: jaxreg.predictions(fit), lambda fit, _: fit.get_prediction().summary_frame()
    ),
    "one group": make_grouped_postestimation_task(lambda fit, _: fit[fit.groups[0]]),
    "slopes": make_postestimation_task(lambda fit, _: jaxreg.slopes(fit, "x0")),
    "avg_slopes": make_postestimation_task(lambda fit, _: jaxreg.avg_slopes(fit)),
    "fixed_effects": Task(
        make_postestimation_preparer(
            make_preparer(jaxreg.ols, f"{BASE_FORMULA} | g + year"),
            lambda fit, _: jaxreg.fixed_effects(fit),
        ),
        {},
    ),
    "fwl": Task(make_preparer(jaxreg.fwl, BASE_FORMULA, focus="x0"), {}),
    "omitted_variable_bias": Task(
        make_preparer(partial(jaxreg.omitted_variable_bias, "y ~ x0"), BASE_FORMULA), {}
    ),
    "yitzhaki": Task(make_preparer(jaxreg.yitzhaki, "y ~ x0"), {}),
    "cef, spline": Task(make_preparer(jaxreg.cef, "curve ~ D + x0"), {}),
    "cef, bins": Task(make_preparer(jaxreg.cef, "curve ~ D", method="bins"), {}),
    "cef, cells": Task(make_preparer(jaxreg.cef, "y ~ level + year", method="cells"), {}),
    "cef, neural": Task(make_preparer(jaxreg.cef, "curve ~ D + x0", method="neural"), {}),
    "best_linear_predictor": Task(
        lambda data, _: partial(jaxreg.best_linear_predictor, np.tanh, data.column("x0")),
        {},
        ("NumPy",),
    ),
    "rolling_ols": Task(
        make_preparer(jaxreg.rolling_ols, BASE_FORMULA, window=60),
        {"polars-ols": make_polars_preparer(build_rolling_expression, BASE_FORMULA)},
    ),
    "rolling_ols, half-life": Task(
        make_preparer(jaxreg.rolling_ols, BASE_FORMULA, window=None, half_life=30), {}
    ),
    "ridge by integer": Task(make_preparer(jaxreg.ridge, BASE_FORMULA, by="g"), {}),
    "quantreg": Task(
        make_preparer(jaxreg.quantreg, BASE_FORMULA),
        {
            "statsmodels": make_preparer(
                lambda formula, frame: smf.quantreg(formula, frame).fit(), BASE_FORMULA
            )
        },
    ),
    "quantreg by integer": Task(make_preparer(jaxreg.quantreg, BASE_FORMULA, by="g"), {}),
    "glm": Task(
        make_preparer(jaxreg.glm, COUNT_FORMULA),
        {"statsmodels": make_preparer(fit_poisson, COUNT_FORMULA)},
        **ALL_FRAME_KINDS,
    ),
    "glm by integer": Task(make_preparer(jaxreg.glm, COUNT_FORMULA, by="g"), {}),
    "glm, two effects": Task(make_preparer(jaxreg.glm, f"{COUNT_FORMULA} | g + year"), {}),
    "iv": Task(
        make_preparer(jaxreg.iv, IV_FORMULA), make_pyfixest_peer(IV_FORMULA), **ALL_FRAME_KINDS
    ),
    "iv by integer": Task(make_preparer(jaxreg.iv, IV_FORMULA, by="g"), {}),
    "nls": Task(
        make_preparer(jaxreg.nls, CURVE_FORMULA, start=START),
        {"curve_fit": make_scipy_curve_preparer(1, -1)},
    ),
    "nls by integer": Task(
        make_preparer(jaxreg.nls, CURVE_FORMULA, start=START, by="g"),
        {"curve_fit": make_scipy_curve_preparer(-1, 100)},
    ),
    "distance_decay": Task(
        make_preparer(jaxreg.distance_decay, "curve ~ x0", reads="D U", distance="D", size="U"), {}
    ),
    "profile_interval": Task(
        make_postestimation_preparer(
            make_preparer(jaxreg.nls, CURVE_FORMULA, start=START),
            lambda fit, _: jaxreg.profile_interval(fit, "rate"),
        ),
        {},
    ),
    "arrays.ols, one": make_array_task(arrays.ols, partial(np.linalg.lstsq, rcond=None), -1),
    "arrays.ols, many": make_array_task(
        arrays.ols, partial(solve_normal_equations, np, errors=False), -1, 50
    ),
    "arrays.project": make_array_task(arrays.project, project_with_numpy, -1),
    "arrays.residualize": make_array_task(arrays.residualize, project_with_numpy, -1, 50),
    "arrays.quantreg": make_array_task(arrays.quantreg, None, -1, 100),
    "arrays.glm": make_array_task(lambda X, y: arrays.glm(X, y > 0, "logit"), None, -1, 100),
    "arrays.iv": make_array_task(lambda X, y: arrays.iv(X[..., :3], X, y), None, -1, 100),
    "arrays.slopes": make_array_task(lambda X, _: arrays.slopes(evaluate_interaction, X), None, -1),
    "arrays.avg_slopes": make_array_task(
        lambda X, _: arrays.avg_slopes(evaluate_interaction, X), None, -1
    ),
    "arrays.nls": Task(prepare_array_nls, {"curve_fit": make_scipy_curve_preparer(-1, 100)}, KINDS),
}
