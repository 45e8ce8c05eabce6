"""NIST's reference problems, read from the directory JAXREG_NIST_DIR."""

import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from oracles import differentiate_exactly

import jaxreg

pytestmark = pytest.mark.filterwarnings("ignore:.*perfect_fit")


def make_powers(degree):
    return "y ~ x" + "".join(f" + I(x**{p})" for p in range(2, degree + 1))


FORMULAS = {
    "Norris": make_powers(1),
    "Pontius": make_powers(2),
    "NoInt1": "y ~ 0 + x",
    "NoInt2": "y ~ 0 + x",
    "Filip": make_powers(10),
    "Longley": "y ~ x1 + x2 + x3 + x4 + x5 + x6",
    **{f"Wampler{i}": make_powers(5) for i in range(1, 6)},
}


def read_text(name):
    directory = os.environ.get("JAXREG_NIST_DIR")
    if not directory:
        pytest.skip("set JAXREG_NIST_DIR to a folder with NIST's StRD .dat files")
    return next(Path(directory).rglob(f"{name}.dat")).read_text()


def read_problem(name):
    text = read_text(name)
    certified = np.array(re.findall(r"^\s*B\d+\s+(\S+)\s+(\S+)", text, re.MULTILINE), float)
    header, *lines = text.rsplit("Data:", 1)[1].strip().splitlines()
    data = dict(zip(header.split(), np.loadtxt(lines).T, strict=True))
    return data, *certified.T, float(re.search(r"R-Squared\s+(\S+)", text)[1])


def count_correct_digits(values, certified):
    error = abs(values - certified) / np.where(certified == 0, 1, abs(certified))
    return -np.log10(error.max() + 1e-17)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.usefixtures("each_execution")
def test_linear_fits_match_certified_values(name):
    data, coef, se, r2 = read_problem(name)
    fit = jaxreg.ols(FORMULAS[name], data, vcov="iid")
    required_digits = (
        7 if name == "Filip" else 8
    )  # exact arithmetic on float64 inputs gives Filip 7.6
    assert count_correct_digits(fit.coef, coef) >= required_digits
    assert count_correct_digits(fit.se, se) >= required_digits
    assert count_correct_digits(np.array(fit.r2), np.array(r2)) >= 9
    assert count_correct_digits(jaxreg.ols(FORMULAS[name], data).coef, coef) >= required_digits


@pytest.mark.parametrize("name", ["Filip", "Wampler5"])
@pytest.mark.usefixtures("each_execution")
def test_array_fits_match_certified_values_in_any_column_order(name):
    data, coef, se, _ = read_problem(name)
    X = np.stack([data["x"] ** p for p in range(len(coef))], axis=1)
    fit = jaxreg.arrays.ols(np.stack([X, X[:, ::-1]]), data["y"], vcov="iid")
    for order, row in ((1, 0), (-1, 1)):
        assert count_correct_digits(fit.coef[row, ::order], coef) >= 7
        assert count_correct_digits(fit.se[row, ::order], se) >= 7


@pytest.mark.parametrize("name", ["SiRstv", "AtmWtAg", *(f"SmLs0{i}" for i in range(1, 10))])
def test_f_statistics_match_certified_values(name):
    text = read_text(name)
    certified = float(re.search(r"^Between.*\s(\S+)\s*$", text, re.MULTILINE)[1])
    level, y = np.loadtxt(text.rsplit("Data:", 1)[1].strip().splitlines()[1:]).T
    table = jaxreg.anova(jaxreg.ols("y ~ C(level)", {"y": y, "level": level}, vcov="iid"))
    required_digits = 3.5 if name >= "SmLs07" else 9  # float64 inputs allow those three about 4.2
    assert count_correct_digits(table.statistic[0], np.array(certified)) >= required_digits


NONLINEAR = (
    "Bennett5 BoxBOD Chwirut1 Chwirut2 DanWood ENSO Eckerle4 Gauss1 Gauss2 Gauss3 Hahn1 Kirby2 "
    "Lanczos1 Lanczos2 Lanczos3 MGH09 MGH10 MGH17 Misra1a Misra1b Misra1c Misra1d Nelson Rat42 "
    "Rat43 Roszman1 Thurber"
)


# Each model compiles for seconds, so by default only the hardest also take the compiled path.
HARDEST = ("Bennett5", "BoxBOD", "MGH09", "MGH10", "MGH17")


@pytest.mark.parametrize(
    ("each_execution", "name"),
    [
        pytest.param(
            execution,
            name,
            marks=[pytest.mark.slow] * (execution == "compiled" and name not in HARDEST),
        )
        for execution in ("eager", "compiled")
        for name in NONLINEAR.split()
    ],
    indirect=["each_execution"],
)
def test_nonlinear_fits_match_certified_values_from_any_start(each_execution, name):
    text = read_text(name)
    sides = re.search(r"^\s*(y|log\[y\])\s*=(.*?)\+\s*e\s*$", text, re.MULTILINE | re.DOTALL)
    formula = " ".join(" ~ ".join(sides.groups()).replace("[", "(").replace("]", ")").split())
    rows = np.array(re.findall(r"^\s*(b\d+)\s*=" + r"\s+(\S+)" * 4, text, re.MULTILINE))
    names, (*starts, coef, se) = rows[:, 0].tolist(), rows[:, 1:].astype(float).T
    header, *lines = text.rsplit("Data:", 1)[1].strip().splitlines()
    data = dict(zip(header.split(), np.loadtxt(lines).T, strict=True))
    for start in starts:
        fit = jaxreg.nls(formula, data, start=dict(zip(names, start, strict=True)), vcov="iid")
        assert count_correct_digits(fit.coef, coef) >= 7
        assert count_correct_digits(fit.se, se) >= (
            2 if name == "Lanczos1" else 7
        )  # its RSS is 1e-25
    rss = np.array(float(re.search(r"Residual Sum of Squares:\s+(\S+)", text)[1]))
    without_start = jaxreg.nls(formula, data, params=names, vcov="iid")
    assert count_correct_digits(without_start.rss, rss) >= (2 if name == "Lanczos1" else 9)


@pytest.mark.parametrize(("name", "digits"), [("Longley", 13), ("Filip", 12.5)])
def test_derivatives_match_exact_arithmetic(name, digits, x64):
    data = read_problem(name)[0]
    y, *columns = data.values()
    X = np.vander(data["x"], 11, True) if name == "Filip" else np.column_stack([y**0, *columns])
    jacobians = jax.jit(
        jax.jacrev(lambda X, y, w: jaxreg.arrays.ols(X, y, weights=w).coef, (0, 1, 2))
    )(X, y, y**0)
    for index in (0, 1, X.shape[1] - 1):
        for jacobian, expected in zip(jacobians, differentiate_exactly(X, y, index), strict=True):
            error = abs(jacobian[index] - expected).max(0) / abs(expected).max(0)
            assert error.max() < 10.0**-digits
