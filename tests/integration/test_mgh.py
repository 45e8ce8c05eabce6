"""The data-fitting problems of Moré, Garbow and Hillstrom (1981), with their starts and minima.

NIST's set has three more: Meyer, Kowalik-Osborne and Osborne 1.
"""

import numpy as np
import pytest
from assertions import assert_allclose

import jaxreg

BARD = [0.14, 0.18, 0.22, 0.25, 0.29, 0.32, 0.35, 0.39, 0.37, 0.58, 0.73, 0.96, 1.34, 2.10, 4.39]
GAUSSIAN = [0.0009, 0.0044, 0.0175, 0.0540, 0.1295, 0.2420, 0.3521, 0.3989]
OSBORNE = [
    1366, 1191, 1112, 1013, 991, 885, 831, 847, 786, 725, 746, 679, 608, 655, 616, 606, 602, 626,
    651, 724, 649, 649, 694, 644, 624, 661, 612, 558, 533, 495, 500, 423, 395, 375, 372, 391, 396,
    405, 428, 429, 523, 562, 607, 653, 672, 708, 633, 668, 645, 632, 591, 559, 597, 625, 739, 710,
    729, 720, 636, 581, 428, 292, 162, 98, 54,
]  # fmt: skip


def count_to(stop):
    return np.arange(1.0, stop + 1)


def make_problems():
    i, t = count_to(10), count_to(13) / 10
    gulf = count_to(99) / 100
    peaks = " + ".join(f"x{j}*exp(-(t - x{j + 7})**2*x{j + 4})" for j in (2, 3, 4))
    return {
        "Beale": ("x1*(1 - x2**t)", count_to(3), [1.5, 2.25, 2.625], [1, 1], 0),
        "Jennrich-Sampson": ("exp(t*x1) + exp(t*x2)", i, 2 + 2 * i, [0.3, 0.4], 124.362),
        "Bard": (
            "x1 + t/((16 - t)*x2 + minimum(t, 16 - t)*x3)",
            count_to(15), BARD, [1, 1, 1], 8.21487e-3,
        ),
        "Gaussian": (
            "x1*exp(-x2*(t - x3)**2/2)",
            4 - count_to(15) / 2, GAUSSIAN + GAUSSIAN[-2::-1], [0.4, 1, 0], 1.12793e-8,
        ),
        "Gulf": (
            "exp(-abs(t - x2)**x3/x1)",
            25 + (-50 * np.log(gulf)) ** (2 / 3), gulf, [5, 2.5, 0.15], 0,
        ),
        "Box": (
            "exp(-t*x1) - exp(-t*x2) - x3*(exp(-t) - exp(-10*t))",
            i / 10, 0 * i, [0, 10, 20], 0,
        ),
        "Brown-Dennis": (
            "(x1 + t*x2 - exp(t))**2 + (x3 + x4*sin(t) - cos(t))**2",
            count_to(20) / 5, np.zeros(20), [25, 5, -5, -1], 85822.2,
        ),
        "Biggs": (
            "x3*exp(-t*x1) - x4*exp(-t*x2) + x6*exp(-t*x5)",
            t, np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t), [1, 2, 1, 1, 1, 1], 0,
        ),
        "Osborne 2": (
            f"x1*exp(-t*x5) + {peaks}",
            np.arange(65) / 10, np.array(OSBORNE) / 1000,
            [1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2,
        ),
    }  # fmt: skip


@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
@pytest.mark.parametrize("has_start", [True, False])
@pytest.mark.parametrize("name", make_problems())
def test_published_minimum_is_reached(name, has_start):
    formula, t, y, start, minimum = make_problems()[name]
    start = {f"x{j}": value for j, value in enumerate(start, 1)}
    options = {"start": start} if has_start else {"params": list(start)}
    fit = jaxreg.nls(f"y ~ {formula}", {"t": t, "y": y}, vcov="iid", **options)
    assert_allclose(fit.rss, minimum, rtol=1e-5, atol=1e-20)
    assert fit.status != "not_converged"
