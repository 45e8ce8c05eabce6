"""Rolling windows and the bootstrap."""

import numpy as np

import jaxreg
from benchmarks.frames import Data, move_intercept_first
from benchmarks.harness import Case, Peer

WINDOW = 60


def make_rolling_case(scale):
    data = Data([max(1000, int(2_000_000 * scale))], 4)
    frame = data.to_frame("polars")

    def prepare_polars_ds():
        import polars_ds

        fit = polars_ds.rolling_lin_reg(*data.names, target="y", window_size=WINDOW, add_bias=True)
        return lambda: frame.select(fit.struct.field("coeffs"))

    def prepare_polars_ols():
        import polars as pl
        import polars_ols  # noqa: F401

        options = {"window_size": WINDOW, "add_intercept": True, "mode": "coefficients"}
        fit = pl.col("y").least_squares.rolling_ols(*data.names, **options)
        return lambda: frame.select(fit.alias("fit")).unnest("fit")

    def extract_estimates(coef):
        return {
            "coef": move_intercept_first(coef[WINDOW:].explode("coeffs").to_numpy().reshape(-1, 5))
        }

    def run():
        fit = jaxreg.rolling_ols(data.formula, frame, WINDOW)
        return {"coef": fit.coef[WINDOW:]}

    peers = [
        Peer("polars-ds", prepare_polars_ds, extract_estimates, "polars_ds"),
        Peer(
            "polars-ols",
            prepare_polars_ols,
            lambda c: {"coef": move_intercept_first(c[WINDOW:])},
            "polars_ols",
        ),
    ]
    # The peers downdate as the window advances, so their rounding errors accumulate.
    return Case(run, peers, list(data.columns.values()), 5, tolerance=1e-5)


def make_bootstrap_case(scale):
    data = Data([max(500, int(10_000 * scale))], 4)
    fit, y = jaxreg.ols(data.formula, data.to_frame("pandas")), data.columns["y"]
    X = np.column_stack([np.ones(len(y)), *(data.columns[name] for name in data.names)])

    def make_loop_peer(solve):
        def run():
            rng = np.random.default_rng(0)
            resamples = (rng.integers(len(y), size=len(y)) for _ in range(999))
            return {"se": np.std([solve(X[rows], y[rows]) for rows in resamples], axis=0)}

        return lambda: run

    peers = [
        Peer("NumPy lstsq loop", make_loop_peer(lambda X, y: np.linalg.lstsq(X, y)[0])),
        Peer(
            "NumPy normal equations loop",
            make_loop_peer(lambda X, y: np.linalg.solve(X.T @ X, X.T @ y)),
        ),
    ]
    # The random draws differ, so the standard errors agree only to Monte Carlo error.
    return Case(lambda: {"se": jaxreg.bootstrap(fit).se}, peers, [X, y], 5, tolerance=0.15)


WORKLOADS = {"rolling": make_rolling_case, "bootstrap": make_bootstrap_case}
