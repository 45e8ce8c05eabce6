"""Many outcomes on one design equal separate fits."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose
from statsmodels.stats.multitest import multipletests

import jaxreg
from jaxreg import JaxregWarning

NAMES = [f"y{j}" for j in range(120, 0, -1)]
CHECKED = [0, 7, 60, 118, 119]


@pytest.fixture
def wide(data, rng):
    """Two large patterns of missing values, and two outcomes with their own."""
    values = data.y.to_numpy()[:, None] * rng.random(120) + rng.normal(size=(len(data), 120))
    values[::7, 50:] = values[data.firm == 3, 118] = values[:9, 119] = np.nan
    frame = pd.concat([data, pd.DataFrame(values, columns=NAMES)], axis=1)
    return frame.assign(z=frame.z.mask(frame.index == 11))


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("x + z + c", {}),
        ("0 + x", {"vcov": "iid", "weights": "w"}),
        ("0 + c + I(x + 1.7e9)", {"vcov": "HC1", "weights": "w"}),
        ("x + z + I(2 * z)", {}),
        ("x + z | firm + c", {"cluster": "year"}),
        ("x + z", {"by": "d"}),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_each_outcome_equals_its_own_fit(wide, terms, options):
    fit = pickle.loads(pickle.dumps(jaxreg.ols(f"~ {terms}", wide, outcomes=NAMES, **options)))
    tidy, glance, predicted = fit.tidy(), fit.glance(), fit.predict(wide)
    assert tidy.outcome.unique().tolist() == NAMES
    for index in CHECKED:
        name, compare = NAMES[index], pd.testing.assert_frame_equal
        expected = jaxreg.ols(f"{name} ~ {terms}", wide, **options)
        for table, own in ((tidy, expected.tidy()), (glance, expected.glance())):
            compare(table[table.outcome == name].iloc[:, 1:].reset_index(drop=True), own, rtol=1e-7)
        compare(fit[name].tidy(), expected.tidy(), rtol=1e-7)
        assert np.isfinite(expected.residuals).sum() > 300
        for actual, own in (
            (fit.residuals[:, index], expected.residuals),
            (fit[name].fitted, expected.fitted),
            (predicted[:, index], expected.predict(wide)),
        ):
            np.testing.assert_allclose(actual, own, atol=1e-6)


@pytest.mark.parametrize("restriction", ["x = z", "x = z = 0", "x / z = 1"])
def test_contrasts_are_adjusted_across_outcomes(wide, restriction):
    fit = jaxreg.ols("~ x + z", wide, outcomes=NAMES)
    table = jaxreg.wald(fit, restriction, adjust="bh").glance()
    assert_allclose(table.p_adjusted, multipletests(table.p_value, method="fdr_bh")[1])
    for index in CHECKED:
        own = jaxreg.wald(jaxreg.ols(f"{NAMES[index]} ~ x + z", wide), restriction)
        assert_allclose(table.p_value[index], own.p_value)


@pytest.mark.parametrize("library", ["polars", "pyarrow", "dict", "nullable"])
def test_frame_libraries_give_the_result_of_statsmodels(wide, library):
    frame = {
        "polars": lambda: pytest.importorskip("polars").from_pandas(wide),
        "pyarrow": lambda: pa.table(wide),
        "dict": lambda: dict(wide),
        "nullable": wide.convert_dtypes,
    }[library]()
    fit = jaxreg.ols("~ x", frame, outcomes=wide.columns[-120:])
    assert_allclose(fit.se[60], smf.ols(f"{NAMES[60]} ~ x", wide).fit().HC3_se)
    assert np.asarray(fit.tidy()["outcome"])[::2].tolist() == NAMES


def test_bad_outcome_leaves_the_others_alone(wide):
    wide = wide.assign(y120=np.nan, y119=0.1, y118=wide.y118.mask(wide.index == 0, np.inf))
    with pytest.warns(JaxregWarning) as record:
        fit = jaxreg.ols("~ x", wide, outcomes=NAMES)
    assert "outcome is not finite" in str(record[0].message)
    assert fit.status[:4].tolist() == ["no_data", "perfect_fit", "ok", "ok"]
    assert np.isnan(fit.r2[1])
    wide.loc[:, NAMES[3:]] = 0.0
    assert fit[NAMES[5]].residuals.std() > 0.5


def test_row_functions_give_a_block_per_outcome(wide):
    fit = jaxreg.ols("~ x", wide, outcomes=NAMES[:3])
    assert_allclose(jaxreg.predictions(fit, {"x": [0]}).std_error, fit.se[:, 0])
    assert jaxreg.avg_slopes(fit).outcome.tolist() == NAMES[:3]


@pytest.mark.parametrize(
    ("formula", "outcomes", "message"),
    [
        ("y ~ x", ["z"], "no left side"),
        ("~ x", "y", "a list of column names"),
        ("~ x", ["y", "y"], "'y' twice"),
        ("~ x", ["y", "x"], "'x' is both"),
        ("~ x", ["y", "c"], "Column 'c'"),
        ("~ x", ["y", "yy"], "no column 'yy'"),
    ],
)
def test_invalid_outcomes_name_the_cause(data, formula, outcomes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxreg.ols(formula, data, outcomes=outcomes)


def test_pooling_tests_refuse_outcomes(wide):
    with pytest.raises(TypeError, match="share their rows"):
        jaxreg.mean_group(jaxreg.ols("~ x", wide, outcomes=NAMES))
