"""Estimators on arrays. They compose with `jit`, `vmap`, `grad` and `jvp`.

NumPy arrays in: computed in float64, NumPy arrays out, whatever JAX's x64 flag says.
Any JAX array or tracer in: computed in the JAX arrays' dtype, JAX arrays out.
"""

__lazy_modules__ = [
    "jaxreg.arrays.generalized",
    "jaxreg.arrays.instrumental",
    "jaxreg.arrays.nonlinear",
    "jaxreg.arrays.penalized",
    "jaxreg.arrays.quantile",
    "jaxreg.arrays.slope_functions",
    "jaxreg.arrays.linear",
    "jaxreg.arrays.projection",
]

from jaxreg.arrays.generalized import GLMResult, glm
from jaxreg.arrays.instrumental import IVResult, iv
from jaxreg.arrays.linear import OLSResult, ols
from jaxreg.arrays.nonlinear import NLSResult, nls
from jaxreg.arrays.penalized import RidgeResult, ridge
from jaxreg.arrays.projection import project, residualize
from jaxreg.arrays.quantile import QuantileResult, quantreg
from jaxreg.arrays.slope_functions import avg_slopes, slopes
from jaxreg.kernels.status import Status

__all__ = [
    "GLMResult",
    "IVResult",
    "NLSResult",
    "OLSResult",
    "QuantileResult",
    "RidgeResult",
    "Status",
    "avg_slopes",
    "glm",
    "iv",
    "nls",
    "ols",
    "project",
    "quantreg",
    "residualize",
    "ridge",
    "slopes",
]
