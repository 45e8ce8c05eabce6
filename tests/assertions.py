"""NumPy's array assertions, except that NaN equals NaN only on request.

NaN is jaxreg's value for a failure, so two failures must not pass for agreement.
"""

import numpy as np
import pandas as pd
from numpy import testing


def assert_allclose(actual, expected, rtol=1e-7, atol=0, *, equal_nan=False, err_msg=""):
    __tracebackhide__ = True
    testing.assert_allclose(actual, expected, rtol, atol, equal_nan=equal_nan, err_msg=err_msg)


def assert_array_equal(actual, expected, err_msg="", *, equal_nan=False):
    __tracebackhide__ = True
    testing.assert_array_equal(actual, expected, err_msg)
    assert equal_nan or not np.any(pd.isna(np.asarray(expected))), f"NaN on both sides {err_msg}"
