"""Average slopes and quantile regression."""

import warnings
from functools import partial

import numpy as np
import pandas as pd

import jaxreg
from benchmarks.frames import Data
from benchmarks.harness import Case, Peer


def make_average_slopes_case(scale):
    rng, n = np.random.default_rng(0), max(500, int(200_000 * scale))
    data = pd.DataFrame({"educ": rng.integers(8, 19, n) * 1.0, "exper": rng.uniform(0, 40, n)})
    data["female"] = rng.integers(2, size=n)
    data["y"] = data.eval(
        "0.08 * educ + 0.04 * exper - exper**2 / 1500 - 0.3 * female"
    ) + rng.normal(size=n)
    formula = "y ~ educ*female + exper + I(exper**2) + educ:exper"
    fit = jaxreg.ols(formula, data)

    def extract_estimates(table):
        # Standard errors are not compared: its finite differences can be off by 1%.
        return {"estimate": np.asarray(table["estimate"])[np.argsort(np.asarray(table["term"]))]}

    def prepare_analytic_slopes():
        import statsmodels.formula.api as smf

        reference_fit, mean = smf.ols(formula, data).fit(cov_type="HC3"), data.mean()
        gradients = [
            {"educ": 1, "educ:female": mean.female, "educ:exper": mean.exper},
            {"exper": 1, "I(exper ** 2)": 2 * mean.exper, "educ:exper": mean.educ},
            {"female": 1, "educ:female": mean.educ},
        ]
        test = reference_fit.t_test(
            pd.DataFrame(gradients, columns=reference_fit.params.index).fillna(0).values
        )
        coef = reference_fit.params
        interaction = coef["educ:female"], coef["educ:exper"]
        row_slopes = [
            interaction[0] * data.female + interaction[1] * data.exper,
            2 * coef["I(exper ** 2)"] * data.exper + interaction[1] * data.educ,
            interaction[0] * data.educ,
        ]
        se = np.sqrt(test.sd**2 + np.var(row_slopes, axis=1) / n)  # with the rows' variation
        return lambda: {"estimate": test.effect, "std_error": se}

    def prepare_marginaleffects():
        import marginaleffects
        import statsmodels.formula.api as smf

        return partial(marginaleffects.avg_slopes, smf.ols(formula, data).fit(cov_type="HC3"))

    def run():
        table = jaxreg.avg_slopes(fit)
        return {
            name: table[name].to_numpy()[table.term.argsort()] for name in ("estimate", "std_error")
        }

    peers = [
        Peer("marginaleffects", prepare_marginaleffects, extract_estimates, "marginaleffects"),
        Peer(
            "exact answers, not a timing",
            prepare_analytic_slopes,
            required_module="statsmodels",
            is_baseline=False,
        ),
    ]
    return Case(run, peers, [data[name].to_numpy() for name in data], 35)


def make_quantile_case(groups, rows, target, scale):
    sizes = [max(500, int(rows * scale))] if groups == 1 else [rows] * max(2, int(groups * scale))
    data = Data(sizes, 4)
    frame, by = data.to_frame("pandas"), "g" if groups > 1 else None
    X = np.column_stack([np.ones(len(frame)), frame[data.names]]).reshape(len(sizes), -1, 5)
    y = frame.y.to_numpy().reshape(len(sizes), -1)

    def compute_objective(coef):
        return {"objective": abs(y - (X @ np.reshape(coef, (-1, 5, 1)))[..., 0]).sum(1) / 2}

    def prepare_statsmodels():
        from statsmodels.api import QuantReg

        warnings.simplefilter("ignore")  # importing statsmodels re-enables its warnings
        return lambda: [QuantReg(*problem).fit(0.5).params for problem in zip(y, X, strict=True)]

    def prepare_pyfixest(method):
        import pyfixest

        return lambda: (
            pyfixest.quantreg(data.formula, frame, quantile=0.5, method=method).coef().to_numpy()
        )

    def run():
        fit = jaxreg.quantreg(data.formula, frame, 0.5, by=by)
        return {"objective": np.atleast_1d(fit.objective), "se": fit.se}

    peers = [Peer("statsmodels", prepare_statsmodels, compute_objective, "statsmodels.api")]
    if groups == 1:
        peers += [
            Peer(f"pyfixest {m}", partial(prepare_pyfixest, m), compute_objective, "pyfixest")
            for m in ("fn", "pfn")
        ]
    # statsmodels terminates early, with a relative error of up to 1e-3 in small groups.
    return Case(
        run, peers, list(data.columns.values()), target, tolerance=1e-6 if groups == 1 else 1e-3
    )


WORKLOADS = {
    "avg-slopes": make_average_slopes_case,
    "quantile-large": partial(make_quantile_case, 1, 200_000, 7),
    "quantile-groups": partial(make_quantile_case, 2000, 100, 20),
}
