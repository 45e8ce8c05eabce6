"""Regressions on data frames, through `jaxreg.ols`."""

import importlib.util
from functools import partial

import numpy as np
import pandas as pd

import jaxreg
from benchmarks.harness import Case, Peer


class Data:
    """An outcome `y`, regressors `x0, x1, ...`, and with group sizes an id `g`."""

    def __init__(self, sizes, regressors, shuffled=False):
        rng = np.random.default_rng(0)
        ids = np.repeat(np.arange(len(sizes)), sizes)
        self.names = [f"x{j}" for j in range(regressors)]
        self.formula = f"y ~ {' + '.join(self.names)}"
        self.columns = {name: rng.normal(size=len(ids)) for name in self.names}
        self.columns["y"] = sum(self.columns.values()) / 2 + rng.normal(size=len(ids))
        if len(sizes) > 1:
            self.columns["g"] = rng.permutation(ids) if shuffled else ids

    def to_frame(self, library):
        return importlib.import_module(library).DataFrame(self.columns)

    def make_case(self, peers, target=None, library="polars", **options):
        frame = self.to_frame(library if importlib.util.find_spec(library) else "pandas")

        def run():
            fit = jaxreg.ols(self.formula, frame, **options)
            return {"coef": fit.coef, "se": fit.se}

        return Case(run, peers, list(self.columns.values()), target, tolerance=1e-6)


def move_intercept_first(values):
    return np.roll(np.asarray(values), 1, axis=-1)


def prepare_grouped_polars_ds(data):
    import polars_ds

    frame = data.to_frame("polars")
    # The polars-ds singularity test rejects full-rank designs with many columns.
    options = {"singular_x_tol": 0.0} if len(data.names) > 10 else {}
    fit = polars_ds.lin_reg(*data.names, target="y", add_bias=True, **options)
    return lambda: frame.group_by("g").agg(fit.alias("coef"))


def get_polars_ds_estimates(table):
    return {"coef": move_intercept_first(table.sort("g")["coef"].to_list()).reshape(len(table), -1)}


def prepare_polars_ds_report(data):
    import polars_ds

    frame = data.to_frame("polars")
    report = polars_ds.lin_reg_report(*data.names, target="y", add_bias=True, std_err="hc1")
    return lambda: frame.select(report.alias("report")).unnest("report")


def prepare_grouped_polars_ols(data):
    import polars as pl
    import polars_ols

    frame = data.to_frame("polars")
    fit = polars_ols.compute_least_squares(
        pl.col("y"), *data.names, add_intercept=True, mode="coefficients"
    )
    return lambda: frame.group_by("g").agg(fit.alias("coef"))


def get_polars_ols_estimates(table):
    return {"coef": move_intercept_first(table.sort("g")["coef"].struct.unnest().to_numpy())}


def fit_with_bincount(data):
    ids, columns = data.columns["g"], [1.0, *(data.columns[name] for name in (*data.names, "y"))]
    size = len(columns)
    gram = np.empty((ids.max() + 1, size, size))
    for i in range(size - 1):
        for j in range(i, size):
            gram[:, i, j] = gram[:, j, i] = np.bincount(ids, columns[i] * columns[j] if j else None)
    return {"coef": np.linalg.solve(gram[:, :-1, :-1], gram[:, :-1, -1:])[..., 0]}


def prepare_statsmodels(data, vcov):
    import statsmodels.formula.api as smf

    frame = pd.DataFrame(data.columns)

    def run():
        fit = smf.ols(data.formula, frame).fit(cov_type=vcov)
        return {"coef": fit.params, "se": fit.bse}

    return run


def prepare_pyfixest(data, vcov):
    import pyfixest

    frame = pd.DataFrame(data.columns)

    def run():
        fit = pyfixest.feols(data.formula, frame, vcov=vcov, lean=True)
        return {"coef": fit.coef(), "se": fit.se()}

    return run


def make_grouped_case(
    sizes, regressors, *, shuffled=False, target=None, library="polars", vcov=None
):
    """jaxreg gives standard errors too; the peers give coefficients alone."""
    data = Data(sizes, regressors, shuffled)
    peers = [
        Peer(
            "polars-ds, coefficients",
            partial(prepare_grouped_polars_ds, data),
            get_polars_ds_estimates,
            "polars_ds",
        )
    ]
    if regressors < 10:
        peers.append(
            Peer(
                "np.bincount, coefficients",
                lambda: partial(fit_with_bincount, data),
                is_baseline=False,
            )
        )
    if len(sizes) <= 20_000:
        peers.append(
            Peer(
                "polars-ols, coefficients",
                partial(prepare_grouped_polars_ols, data),
                get_polars_ols_estimates,
                "polars_ols",
            )
        )
    return data.make_case(peers, target, library, by="g", vcov=vcov)


def make_ragged_case(scale, **options):
    rng, groups = np.random.default_rng(1), max(2, int(20_000 * scale))
    shares = rng.lognormal(size=groups)
    return make_grouped_case(10 + rng.multinomial(90 * groups, shares / shares.sum()), 4, **options)


def make_single_case(n, regressors, target, scale):
    data = Data([max(1000, int(n * scale))], regressors)

    def extract_estimates(table):
        return {
            "coef": move_intercept_first(table["beta"]),
            "se": move_intercept_first(table["hc1_se"]),
        }

    peers = [
        Peer("polars-ds", partial(prepare_polars_ds_report, data), extract_estimates, "polars_ds"),
        Peer("pyfixest", partial(prepare_pyfixest, data, "HC1"), required_module="pyfixest"),
        Peer(
            "statsmodels",
            partial(prepare_statsmodels, data, "HC1"),
            required_module="statsmodels.formula.api",
        ),
    ]
    return data.make_case(peers, target, vcov="HC1")


def make_small_case(scale):
    data = Data([1000], 4)
    peers = [
        Peer(
            "statsmodels",
            partial(prepare_statsmodels, data, "HC3"),
            required_module="statsmodels.formula.api",
        )
    ]
    return data.make_case(peers, 2, "pandas")


def make_outcomes_case(scale):
    data, count = Data([500], 5), max(2, int(20_000 * scale))
    X = np.column_stack([np.ones(500), *(data.columns[name] for name in data.names)])
    Y, names = np.random.default_rng(1).normal(size=(count, 500)), [f"y{j}" for j in range(count)]
    frame = pd.concat([data.to_frame("pandas"), pd.DataFrame(Y.T, columns=names)], axis=1)

    def get_estimates(fit):
        return {"coef": fit.coef, "se": fit.se}

    def run():
        return get_estimates(jaxreg.ols(data.formula.removeprefix("y"), frame, outcomes=names))

    fit_arrays = partial(jaxreg.arrays.ols, X, Y, vcov="HC3")
    return Case(run, [Peer("arrays.ols", lambda: fit_arrays, get_estimates, "jaxreg")], [X, Y], 0.5)


WORKLOADS = {
    "ragged-sorted": partial(make_ragged_case, target=4),
    "ragged-shuffled": partial(make_ragged_case, shuffled=True, target=3),
    "ragged-pandas": partial(make_ragged_case, target=4, library="pandas"),
    "ragged-tiny": lambda scale: make_grouped_case(np.full(int(1e6 * scale), 5), 2),
    "ragged-giant": lambda scale: make_grouped_case(
        [int(1.5e6 * scale), *[10] * int(5e4 * scale)], 4
    ),
    "ragged-wide": lambda scale: make_grouped_case(
        np.arange(max(2, int(100 * scale))) * 30 + 500, 200, target=1, vcov="iid"
    ),
    "single-large": partial(make_single_case, 2e6, 4, 3),
    "single-medium": partial(make_single_case, 1e5, 4, 1),
    "single-tiny": partial(make_single_case, 1e3, 4, 0.5),
    "single-wide": partial(make_single_case, 1e5, 200, None),
    "single-small": make_small_case,
    "outcomes": make_outcomes_case,
}
