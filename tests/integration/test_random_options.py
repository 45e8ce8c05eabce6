"""`iv` and `glm` equal linearmodels and statsmodels under random combinations of options."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from assertions import assert_allclose

import jaxreg

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning", "ignore:cov_type not fully")
FAMILIES = {
    "poisson": sm.families.Poisson(),
    "logit": sm.families.Binomial(),
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


def draw_options(rng, data):
    """Return the effects' text, the options, and the last group's rows, weights and controls."""
    data.loc[rng.random(len(data)) < 0.03, "x"] = np.nan
    effects = list(rng.choice(["c", "state"], rng.integers(3), replace=False))
    data["state"], data["time"] = data.firm % 4, rng.permutation(len(data))
    options = {"by": rng.choice([None, "d"]), "weights": rng.choice([None, "w"])}
    options |= rng.choice(
        [{"vcov": "HC0"}, {"cluster": "year"}, {"vcov": "NW", "lags": 3, "order": "time"}]
    )
    rows = data[data.x.notna() & ((data.d == "v") | (options["by"] is None))].sort_values("time")
    controls = pd.get_dummies(rows[["x", *effects]], columns=effects, drop_first=True, dtype=float)
    weights = rows.w if options["weights"] else rows.w**0
    return (
        f"| {' + '.join(effects)}" * bool(effects),
        options,
        rows,
        weights,
        sm.add_constant(controls),
    )


def get_last_estimates(fit, term):
    return [np.atleast_2d(values)[-1, fit.terms.index(term)] for values in (fit.coef, fit.se)]


@pytest.mark.parametrize("seed", range(24))
def test_iv_equals_linearmodels(data, seed):
    rng = np.random.default_rng(seed)
    data["u"], data["v"] = data.z.to_numpy() + rng.normal(0, 0.5, (2, len(data)))
    effects, options, rows, weights, controls = draw_options(rng, data)
    instruments = ["u", "v"][: rng.integers(1, 3)]
    fit = jaxreg.iv(f"y ~ x {effects} | z ~ {' + '.join(instruments)}", data, **options)
    peer_options = {
        "HC0": {"cov_type": "robust"},
        "NW": {"cov_type": "kernel", "bandwidth": 3},
        None: {"cov_type": "clustered", "clusters": rows.year, "debiased": True},
    }[options.get("vcov")]
    model = pytest.importorskip("linearmodels.iv").IV2SLS
    peer = model(rows.y, controls, rows.z, rows[instruments], weights=weights).fit(**peer_options)
    assert_allclose(get_last_estimates(fit, "z"), [peer.params.z, peer.std_errors.z], 1e-8)


@pytest.mark.parametrize("seed", range(32))
def test_glm_equals_statsmodels(data, seed):
    rng, family = np.random.default_rng(seed), list(FAMILIES)[seed % 4]
    mean = np.exp(data.x / 2)
    outcomes = {"poisson": rng.poisson(mean), "gamma": rng.gamma(3, mean)}
    data["y"] = outcomes.get(family, 1.0 * (rng.random(len(data)) < mean / (1 + mean)))
    effects, options, rows, weights, controls = draw_options(rng, data)
    offset = rng.choice([None, "z"])
    fit = jaxreg.glm(f"y ~ x {effects}", data, family, offset=offset, **options)
    peer_options = {
        "HC0": {"cov_type": "HC0"},
        "NW": {"cov_type": "HAC", "cov_kwds": {"maxlags": 3}},
        None: {"cov_type": "cluster", "cov_kwds": {"groups": rows.year}},
    }[options.get("vcov")]
    model = sm.GLM(
        rows.y, controls, FAMILIES[family], offset=offset and rows.z, var_weights=weights
    )
    peer = model.fit(tol=1e-14, tol_criterion="params", maxiter=300, **peer_options)
    assert_allclose(get_last_estimates(fit, "x"), [peer.params.x, peer.bse.x], 1e-8)
