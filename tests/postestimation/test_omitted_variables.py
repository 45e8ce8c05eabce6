import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose
from locations import KEANE_CSV
from oracles import add_intercept

from jaxreg import fwl, omitted_variable_bias

ignore_warnings = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")


KEANE = pd.read_csv(KEANE_CSV)


MINCER = "lwage ~ educ + exper + I(exper**2)"


def test_matches_published_keane_results():
    data = KEANE[KEANE.year == 87]
    partial = fwl(MINCER, data, focus="educ")
    (s,), y = partial.focus_residuals.T, partial.outcome_residuals
    assert_allclose([*partial.coef, np.nansum(s * y) / np.nansum(s * s)], 0.10468, atol=5e-6)
    bias = omitted_variable_bias("lwage ~ educ", MINCER, data)
    assert_allclose([bias.short[1], bias.long[1]], [0.06399, 0.10468], atol=5e-6)
    assert_allclose(bias.contributions.sum(1), bias.short - bias.long, rtol=1e-12)
    assert bias.tidy().omitted.tolist()[3:] == ["exper", "I(exper ** 2)", "Total"]


@ignore_warnings
def test_bias_error_is_nan_at_unit_leverage(data):
    result = omitted_variable_bias("y ~ x", "y ~ x + z", data.assign(x=data.index == 0))
    assert np.isnan(result.se).tolist() == [False, True]


def compute_bias_contributions(data, w):
    """The bias of x from omitting z, and from omitting c, straight from the definition."""
    root = np.sqrt(w)[:, None]
    X = add_intercept(data.x, data.z, data.c == "b", data.c == "c") * root
    coef = np.linalg.lstsq(X, data.y.to_numpy() * root[:, 0])[0]
    parts = np.linalg.lstsq(X[:, :2], X[:, 2:])[0][1] * coef[2:]
    return np.array([parts[0], parts[1:].sum(), parts.sum()])


@pytest.mark.parametrize("errors", [{"vcov": "HC0"}, {"vcov": "HC1"}, {"cluster": "firm"}], ids=str)
def test_bias_errors_equal_the_infinitesimal_jackknife(data, errors):
    data["z"] += 0.5 * data.x
    data.loc[0, "z"] = np.nan  # the short regression must also drop this row
    result = omitted_variable_bias("y ~ x", "y ~ x + z + c", data, by="d", weights="w", **errors)
    rows = data[data.d == "v"].dropna()
    w, n = rows.w.to_numpy(), len(rows)
    effects = (
        np.array(
            [
                compute_bias_contributions(rows, w * (1 + 1e-5 * e))
                - compute_bias_contributions(rows, w * (1 - 1e-5 * e))
                for e in np.eye(n)
            ]
        )
        / 2e-5
    )
    factor = {"HC0": 1, "HC1": n / (n - 5)}.get(errors.get("vcov"), 15 / 14 * (n - 1) / (n - 5))
    if "cluster" in errors:
        effects = pd.DataFrame(effects).groupby(rows.firm.to_numpy()).sum().to_numpy()
    table = result.tidy().query("d == 'v' and term == 'x'")
    assert_allclose(table.estimate, compute_bias_contributions(rows, w), rtol=1e-10)
    assert_allclose(table.std_error, np.sqrt(factor * (effects**2).sum(0)), rtol=1e-6)


def test_classical_bias_error_matches_formula(data):
    data["z"] += 0.5 * data.x
    auxiliary, long = (smf.wls(f, data, weights=data.w).fit() for f in ("z ~ x", "y ~ x + z"))
    expected = np.hypot(auxiliary.bse.x * long.params.z, auxiliary.params.x * long.bse.z)
    result = omitted_variable_bias("y ~ x", "y ~ x + z", data, weights="w", vcov="iid")
    assert result.se[1] == pytest.approx(expected, rel=1e-9)


def test_hc3_bias_error_approximates_the_jackknife(data):
    data["z"] += 0.5 * data.x
    blocks = {"all": ["z", "c"]}
    result = omitted_variable_bias("y ~ x", "y ~ x + z + c", data, blocks=blocks)
    left_out = np.array([compute_bias_contributions(data, 1 - e)[2] for e in np.eye(len(data))])
    assert result.omitted == ["all"]
    assert result.se[1] == pytest.approx(np.linalg.norm(left_out - result.bias[1]), rel=2e-3)


@pytest.mark.parametrize("errors", [{"vcov": "iid"}, {"vcov": "HC3"}, {"cluster": "year"}], ids=str)
def test_bias_with_fixed_effects_equals_that_with_dummies(data, errors):
    absorbed = omitted_variable_bias("y ~ x | c", "y ~ x + z | c", data, weights="w", **errors)
    dummies = omitted_variable_bias("y ~ x + c", "y ~ x + c + z", data, weights="w", **errors)
    assert_allclose([*absorbed.bias, *absorbed.se], [dummies.bias[1], dummies.se[1]], rtol=1e-9)


@pytest.mark.parametrize(
    ("short", "blocks", "message"),
    [
        ("w ~ x", None, "same outcome"),
        ("y ~ x | c", None, "same fixed effects"),
        ("y ~ w", None, "lacks w"),
        ("y ~ z + x", None, "must add terms"),
        ("y ~ x", {"b": "x"}, "only omitted"),
        ("y ~ x", {"Total": "z"}, "clashes"),
    ],
)
def test_invalid_arguments_raise(data, short, blocks, message):
    with pytest.raises(ValueError, match=message):
        omitted_variable_bias(short, "y ~ x + z", data, blocks=blocks)
