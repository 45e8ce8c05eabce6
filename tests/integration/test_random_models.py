"""Random models on random data, against statsmodels."""

import os
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose

import jaxreg

# Each has two columns, so that the models share their compiled kernels.
PIECES = [
    "x + z",
    "np.log(u) + I(v**2)",
    "C(c)",
    "b + b:x",
    "x:v + np.sqrt(u):z",
    "I(x * z) + np.sin(v)",
]


def draw_model(rng):
    n = int(rng.integers(150, 900))
    frame = pd.DataFrame(rng.standard_t(4, (n, 3)), columns=["x", "z", "v"])
    frame = frame.assign(
        u=rng.lognormal(size=n),
        b=rng.integers(2, size=n),
        c=rng.choice(["low", "mid", "top"], n),
        g=rng.choice(["east", "west"], n, p=[0.4, 0.6]),
        w=rng.lognormal(size=n) * (rng.random(n) > 0.1),
        firm=rng.integers(12, size=n) * 2**33,
        year=rng.integers(2000, 2004, n),
    )
    frame["y"] = frame.x - frame.year / 2 + rng.normal(size=n) * (1 + abs(frame.z))
    for name in rng.choice(["x", "z", "c", "w", "y"], 2):
        frame[name] = frame[name].where(rng.random(n) > 0.05)
    return frame


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXREG_RANDOM_MODELS", 40))))
def test_random_least_squares_models_match_reference(seed):
    rng = np.random.default_rng(seed)
    frame, terms = draw_model(rng), " + ".join(rng.choice(PIECES, 2, replace=False))
    by, weights, effect = (rng.choice([None, name]) for name in ("g", "w", "year"))
    errors = str(rng.choice(["iid", "HC0", "HC1", "HC2", "HC3", "cluster"]))
    convert = rng.choice([pd.DataFrame, None, pa.Table.from_pandas])
    convert = convert or pytest.importorskip("polars").from_pandas
    unit = 10.0 ** rng.integers(-9, 10)
    fit = jaxreg.ols(
        f"y ~ {terms}" + (f" | {effect}" if effect else ""),
        convert(frame.assign(y=frame.y * unit).sample(frac=1, random_state=seed)),
        by=by,
        weights=weights,
        **({"cluster": "firm"} if errors == "cluster" else {"vcov": errors}),
    )

    formula = f"y ~ {terms}" + (f" + C({effect})" if effect else "")
    frame = frame[frame.w > 0] if weights else frame.assign(w=1.0)
    for index, (_, rows) in enumerate(frame.groupby(by or np.zeros(len(frame)))):
        model = smf.wls(formula, rows, weights=rows.w)
        used = rows.loc[model.data.row_labels]
        options = {"cov_kwds": {"groups": used.firm // 2**33}} if errors == "cluster" else {}
        with warnings.catch_warnings(action="ignore"):
            expected = model.fit(cov_type={"iid": "nonrobust"}.get(errors, errors), **options)
        result = {name: getattr(fit, name) for name in ("coef", "se", "nobs", "r2", "adj_r2")}
        result = {name: value[index] for name, value in result.items()} if by else result
        names = {frozenset(name.split(":")): name for name in expected.params.index}
        shared = [names[frozenset(term.split(":"))] for term in fit.terms]
        assert result["nobs"] == expected.nobs
        assert_allclose(result["coef"] / unit, expected.params[shared], 1e-7, 1e-10)
        assert_allclose(result["se"] / unit, expected.bse[shared], 1e-7)
        assert_allclose(
            [result["r2"], result["adj_r2"]], [expected.rsquared, expected.rsquared_adj], 1e-7
        )


@pytest.mark.parametrize("seed", range(6))
def test_random_quantile_models_match_reference(seed):
    rng = np.random.default_rng(seed)
    frame, q = draw_model(rng), rng.uniform(0.1, 0.9)
    formula = f"y ~ {' + '.join(rng.choice(PIECES, 2, replace=False))}"
    with warnings.catch_warnings(action="ignore"):
        residuals = smf.quantreg(formula, frame).fit(q, max_iter=5000).resid
    loss = (residuals * (q - (residuals < 0))).sum()
    assert loss * (1 - 1e-5) < jaxreg.quantreg(formula, frame, q).objective <= loss * (1 + 1e-12)
