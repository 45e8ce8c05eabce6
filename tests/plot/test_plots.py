"""Each plot draws the estimates of its result."""

import numpy as np
import pytest
from assertions import assert_allclose

import jaxreg
from jaxreg import slopes, yitzhaki

pytestmark = pytest.mark.filterwarnings("ignore:.*groups are not ok")


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def test_cef_plot_shows_prediction_and_ols_line(data, ax):
    data = data.rename(columns={"z": "$z^$"})
    fit = jaxreg.ols("y ~ poly(`$z^$`, 2)", data)
    grid, curve = jaxreg.plot.cef(fit, ax=ax).lines[0].get_data()
    assert_allclose(curve, fit.predict({"$z^$": grid}))
    assert_allclose(ax.lines[1].get_ydata(), jaxreg.ols("y ~ `$z^$`", data).predict({"$z^$": grid}))
    ax.figure.draw_without_rendering()  # raises if the column name is parsed as mathtext


def test_slopes_plot_shows_slopes(data, ax):
    data = data.rename(columns={"z": "$z^$"})
    fit = jaxreg.ols("y ~ poly(`$z^$`, 2)", data)
    grid, curve = jaxreg.plot.slopes(fit, ax=ax).lines[1].get_data()
    assert_allclose(curve, slopes(fit, newdata={"$z^$": grid}).estimate)
    ax.figure.draw_without_rendering()  # raises if the column name is parsed as mathtext


def test_yitzhaki_plot_integrates_to_one(data, ax):
    heights, edges, _ = (
        jaxreg.plot.yitzhaki(yitzhaki("y ~ x", data, "c"), ax=ax).patches[0].get_data()
    )
    assert_allclose(heights @ np.diff(edges), 1)
    ax.figure.draw_without_rendering()


def test_added_variable_plot_has_the_partial_slope(data, ax):
    partialled = jaxreg.fwl("y ~ x + w", data, "x")
    x, y = jaxreg.plot.added_variable(partialled, ax=ax).lines[0].get_data()
    assert_allclose(y / x, partialled.coef[0])
    ax.figure.draw_without_rendering()


def test_decay_plot_shows_the_fitted_curve(data, ax):
    fit = jaxreg.distance_decay(
        "y ~ 1", data.assign(y=data.y / 20 + np.exp(-data.firm / 3) * data.w), "firm", "w"
    )
    grid, curve = jaxreg.plot.decay(fit, ax=ax).lines[1].get_data()
    assert_allclose(curve, fit.coef[1] * np.exp(-fit.coef[2] * grid))
    ax.figure.draw_without_rendering()


def test_coefficient_plot_shows_sorted_group_estimates(data, ax):
    fit = jaxreg.ols("y ~ x", data, by="year")
    plotted = jaxreg.plot.coefficients(fit, ax=ax).lines[0].get_xdata()
    assert_allclose(plotted, np.sort(fit.coef[:, 1]))


def test_coefficient_plot_shows_sorted_shrunken_estimates(data, ax):
    result = jaxreg.shrink(jaxreg.ols("y ~ x", data, by="year"))
    plotted = jaxreg.plot.coefficients(result, ax=ax).lines[0].get_xdata()
    assert_allclose(plotted, np.sort(result.coef[:, 1]))


def test_funnel_plot_shows_group_estimates(data, ax):
    fit = jaxreg.ols("y ~ x", data, by="year")
    points = jaxreg.plot.funnel(fit, "x", ax=ax).collections[0].get_offsets()
    assert_allclose(points[:, 1], fit.coef[:, 1])


@pytest.mark.parametrize("log_x", [False, True])
def test_curve_plot_shows_chosen_groups_with_their_data(rng, ax, log_x):
    x, g = np.tile([0, 1, 2, 4, 8, 16.0], 3), np.repeat(["$a", "_b$", "c"], 6)
    y = np.repeat([1, 2, 3], 6) * x / (2 + x) + rng.normal(0, 0.02, 18)
    fit = jaxreg.nls("y ~ top*x/(half + x)", {"x": x, "y": y, "g": g}, ["top", "half"], by="g")
    jaxreg.plot.curves(fit, "x", ["c", "_b$"], log_x=log_x, ax=ax)
    grid, curve = ax.lines[0].get_data()
    assert_allclose(curve, fit.coef[2, 0] * grid / (fit.coef[2, 1] + grid), atol=1e-12)
    assert_allclose(ax.collections[0].get_offsets()[:, 1], y[12:])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["c", "_b$"]
    with pytest.raises(ValueError, match="no group 'd'"):
        jaxreg.plot.curves(fit, "x", ["d"])


def test_coefficients_of_one_fit_are_its_terms(data, ax):
    fit = jaxreg.ols("y ~ x + c", data)
    jaxreg.plot.coefficients(fit, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == fit.terms[:0:-1]
    assert_allclose(
        ax.collections[0].get_segments()[-1][:, 0],
        fit.tidy().loc[1, ["conf_low", "conf_high"]].tolist(),
    )
    assert len(jaxreg.plot.coefficients(fit, "c", ax=ax).get_yticks()) == 2


@pytest.mark.parametrize("function", ["coefficients", "funnel"])
def test_cropped_estimates_are_counted(rng, function, ax):
    g, x = np.arange(6000) // 10, rng.normal(size=6000)
    data = {"g": g, "x": x, "y": x * (1 + 50 * (g < 3)) + rng.normal(size=6000)}
    getattr(jaxreg.plot, function)(fit := jaxreg.ols("y ~ x", data, by="g"), ax=ax)
    low, high = ax.get_ylim() if function == "funnel" else ax.get_xlim()
    count = np.count_nonzero((fit.coef[:, 1] < low) | (fit.coef[:, 1] > high))
    assert count >= 3
    assert ax.get_title("right").startswith(f"{count} of 600 estimates")
