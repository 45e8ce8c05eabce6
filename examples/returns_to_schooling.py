"""What the OLS return to schooling averages, in the 1987 wages of the Keane and Wolpin data.

Give a file name to save the pictures, which need Matplotlib.
"""

import sys
from pathlib import Path

import pandas as pd
from matplotlib import pyplot

import jaxreg

keane = pd.read_csv(Path(__file__).with_name("keane.csv")).query("year == 87")

# The slope of 6.4% a year is an average of year-to-year steps, most of all the one into college.
steps = jaxreg.yitzhaki("lwage ~ educ", keane)
print(steps, "\n")

# The same weights turn the derivative of a flexible CEF into OLS. Equal weights need not.
curve = jaxreg.cef("lwage ~ educ", keane)
print(steps.compare(curve).round(4).to_string(index=False), "\n")

# Men with more schooling have less experience. Holding that fixed raises the return.
print(jaxreg.avg_slopes(jaxreg.cef("lwage ~ educ + exper + black", keane)).round(4).to_string())
partialled = jaxreg.fwl("lwage ~ educ + exper + I(exper**2)", keane, focus="educ")

figure, axes = pyplot.subplots(2, 2, figsize=(11, 8), layout="constrained")
jaxreg.plot.cef(curve, ax=axes[0, 0])
jaxreg.plot.slopes(curve, ax=axes[0, 1])
jaxreg.plot.yitzhaki(steps, ax=axes[1, 0])
jaxreg.plot.added_variable(partialled, ax=axes[1, 1])
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1])
