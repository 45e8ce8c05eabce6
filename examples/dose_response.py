"""From a plate reader's raw table to IC50s with intervals, and a picture, on a simulated screen."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jaxreg

rng = np.random.default_rng(0)
compounds, doses = [f"C{i:02d}" for i in range(40)], [0, *(30 / 3.0 ** np.arange(9))]
wells = pd.MultiIndex.from_product([compounds, doses, range(3)], names=["compound", "dose", "copy"])
wells = wells.to_frame(index=False)
true_ic50, true_hill = np.exp(rng.normal([[-1], [0.1]], [[1.2], [0.2]], (2, 40))).repeat(30, axis=1)
inhibition = 1 / (1 + (wells.dose / true_ic50) ** true_hill)
wells["signal"] = 2000 + 38_000 * inhibition + rng.normal(0, 1500, len(wells))
wells.loc[rng.random(len(wells)) < 0.02, "signal"] = 300  # wells that the dispenser missed

# Viability in percent of the untreated wells, whose dose of zero stays in the fit.
wells["viability"] = 100 * wells.signal / wells.signal[wells.dose == 0].median()
with warnings.catch_warnings(action="ignore"):  # the table below has each status
    fit = jaxreg.nls(
        "viability ~ bottom + (top - bottom) / (1 + exp(hill * (log(dose) - log(ic50))))",
        wells,
        params=["bottom", "hill", "ic50"],
        fixed={"top": 100},
        loss="soft_l1",
        by="compound",
    )
    table = jaxreg.profile_interval(fit, "ic50").tidy()
table = table.assign(status=fit.status, truth=true_ic50[::30]).sort_values("estimate")
print(table.head(8).round(3).to_string(index=False))

figure, path = Figure(layout="constrained"), Path(tempfile.mkdtemp(), "dose_response.png")
jaxreg.plot.curves(fit, "dose", table.compound[2::14], log_x=True, ax=figure.subplots())
figure.savefig(path)
print(f"Wrote {path}")
