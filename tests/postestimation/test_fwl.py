import numpy as np
import pytest
import statsmodels.formula.api as smf
from assertions import assert_allclose

from jaxreg import fwl, ols

ignore_warnings = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")


@pytest.mark.parametrize(("controls", "dummies"), [("+ z + c", "z + c"), ("| firm", "C(firm)")])
def test_fwl_equals_the_full_regression(data, controls, dummies):
    data.loc[0, "y"] = np.nan
    result = fwl(f"y ~ x {controls}", data, "x", by="d", weights="w", vcov="HC1")
    assert np.isnan(result.focus_residuals[0])
    for g, (_, rows) in enumerate(data[1:].groupby("d")):
        y, s = (smf.wls(f"{name} ~ {dummies}", rows, weights=rows.w).fit().resid for name in "yx")
        full = smf.wls(f"y ~ x + {dummies}", rows, weights=rows.w).fit(cov_type="HC1")
        assert_allclose(result.outcome_residuals[rows.index], y, atol=1e-10)
        assert_allclose(result.focus_residuals[rows.index, 0], s, atol=1e-10)
        correlation = s @ (rows.w * y) / np.sqrt(s**2 @ rows.w * (y**2 @ rows.w))
        row = result.tidy().loc[g, ["estimate", "std_error", "partial_corr"]]
        assert_allclose(row.astype(float), [full.params.x, full.bse.x, correlation], rtol=1e-9)


def test_fwl_finds_terms_by_any_spelling(data):
    result = fwl("y ~ I(x**2) + c + z", data, ["c", "I(x**2)"])
    assert result.terms == ["c[T.b]", "c[T.c]", "I(x ** 2)"]


def test_unknown_term_raises(data):
    with pytest.raises(ValueError, match="no term 'x'"):
        fwl("y ~ I(x**2) + c + z", data, "x")


@ignore_warnings
def test_partial_correlation_is_nan_for_redundant_term_in_perfect_fit(data):
    exact = data.assign(y=0.3 * data.x + 0.1 * data.firm)
    assert np.isnan(fwl("y ~ x + z | firm", exact, "z").partial_corr)
    assert fwl("y ~ x + z | firm", exact, "x").partial_corr == 1
    assert np.isnan(
        ols("y ~ x + z | firm + year", data.eval("y = 0.1 * firm + sin(year)")).within_r2
    )
