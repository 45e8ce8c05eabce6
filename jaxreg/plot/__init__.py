"""Plots of fitted models. Each function draws on `ax`, or on new axes, and returns the axes.

They require Matplotlib, which the `plot` extra installs.
"""

from jaxreg.plot.groups import coefficients, funnel
from jaxreg.plot.periods import event_study
from jaxreg.plot.variables import added_variable, cef, curves, decay, slopes, yitzhaki

__all__ = [
    "added_variable",
    "cef",
    "coefficients",
    "curves",
    "decay",
    "event_study",
    "funnel",
    "slopes",
    "yitzhaki",
]
