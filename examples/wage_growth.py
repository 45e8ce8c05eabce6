"""One wage regression for each of 1,881 men, in a single call."""

from pathlib import Path

import pandas as pd

import jaxreg

keane = pd.read_csv(Path(__file__).with_name("keane.csv"))
fit = jaxreg.ols("lwage ~ exper", keane, by="id")  # warns that some men have too few wages
print(fit, end="\n\n")
print(fit.tidy().dropna().head(6).to_string(index=False))
