"""Whole scripts on the Keane data, each in a fresh process, as a first-time user runs them."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import is_installed

ROUNDS = 5
FORMULAS = [
    "lwage ~ educ",
    "lwage ~ educ + exper",
    "lwage ~ educ + exper + I(exper**2)",
    "lwage ~ educ*exper + I(exper**2)",
    "lwage ~ educ + exper + C(year)",
]
TEMPLATE = """
import time, warnings
import pandas as pd
{imports}
warnings.simplefilter("ignore")
keane = pd.read_csv("examples/keane.csv").dropna()
start = time.perf_counter()
{job}
print(time.perf_counter() - start)
"""
STATSMODELS = "import statsmodels.formula.api as smf"
CURVE = """
jax.config.update("jax_enable_x64", True)
x, y = keane[["educ", "exper"]].to_numpy(float), keane.lwage.to_numpy()
initial = jax.numpy.array([9.0, 0.1, 1.0, 0.1])
def model(p, x):
    return p[0] + p[1] * x[:, 0] - p[2] * jax.numpy.exp(-p[3] * x[:, 1])
"""

# name -> description, and the imports and job of jaxreg and then of its peer
SCRIPTS = {
    "script-import": ("Import alone", {"jaxreg": ("import jaxreg", ""), "jax": ("import jax", "")}),
    "script-five": (
        "Five regressions with HC3 errors, printed",
        {
            "jaxreg": ("import jaxreg", f"for f in {FORMULAS}: print(jaxreg.ols(f, keane))"),
            "statsmodels": (
                STATSMODELS,
                f"for f in {FORMULAS}: print(smf.ols(f, keane).fit(cov_type='HC3').summary())",
            ),
        },
    ),
    "script-ols": (
        "One regression with year dummies, clustered",
        {
            "jaxreg": ("import jaxreg", f"jaxreg.ols({FORMULAS[-1]!r}, keane, cluster='id')"),
            "statsmodels": (
                STATSMODELS,
                f"smf.ols({FORMULAS[-1]!r}, keane).fit(cov_type='cluster', "
                "cov_kwds=dict(groups=keane.id))",
            ),
        },
    ),
    "script-groups": (
        "A regression for each man",
        {
            "jaxreg": ("import jaxreg", "jaxreg.ols('lwage ~ exper', keane, by='id')"),
            "statsmodels": (
                STATSMODELS,
                "for _, rows in keane.groupby('id'): smf.ols('lwage ~ exper', rows).fit().params",
            ),
        },
    ),
    "script-quantreg": (
        "A median regression",
        {
            "jaxreg": ("import jaxreg", f"jaxreg.quantreg({FORMULAS[2]!r}, keane)"),
            "statsmodels": (STATSMODELS, f"smf.quantreg({FORMULAS[2]!r}, keane).fit()"),
        },
    ),
    "script-nls": (
        "The README's `nls` and `avg_slopes`; the peer gets a start, and gives no slopes",
        {
            "jaxreg": (
                "import jaxreg",
                "formula = 'lwage ~ a + b*educ - c*exp(-r*exper)'\n"
                "jaxreg.avg_slopes(jaxreg.nls(formula, keane, params=list('abcr')))",
            ),
            "scipy": (
                "import numpy as np; from scipy.optimize import curve_fit",
                "curve_fit(lambda d, a, b, c, r: a + b*d.educ - c*np.exp(-r*d.exper), "
                "keane, keane.lwage, [9, 0.1, 1, 0.1])",
            ),
        },
    ),
    "script-jit": (
        "That model under `jit`, from a start",
        {
            "jaxreg": (
                "import jax; from jaxreg.arrays import nls",
                CURVE + "print(jax.jit(lambda y: nls(model, initial, x, y).params)(y))",
            ),
            "optimistix": (
                "import jax, optimistix as ox",
                CURVE + "solver = ox.LevenbergMarquardt(1e-8, 1e-8)\n"
                "fit = lambda y: ox.least_squares(lambda p, _: model(p, x) - y, solver, initial)\n"
                "print(jax.jit(lambda y: fit(y).value)(y))",
            ),
        },
    ),
}


def time_script(imports, job):
    """Return the seconds of the whole process, and of the job after the imports."""
    command = [sys.executable, "-c", TEMPLATE.format(imports=imports, job=job)]
    start = time.perf_counter()
    output = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
    return time.perf_counter() - start, float(output.split()[-1])


def measure_script(name):
    description, sources = SCRIPTS[name]
    times = {contender: [] for contender in sources if is_installed(contender)}
    for _ in range(ROUNDS):
        for contender, samples in times.items():
            samples.append(time_script(*sources[contender]))
    contenders = {
        contender: dict(
            zip(
                ("process_seconds", "job_seconds"),
                map(statistics.median, zip(*samples, strict=True)),
                strict=True,
            )
        )
        for contender, samples in times.items()
    }
    return {"description": description, "contenders": contenders}
