"""Numerical tolerances. They are relative, so decisions do not depend on the data's units."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike


class Tolerances(NamedTuple):
    """Tolerances for one dtype. The comments give their float64 values."""

    collinear: float  # 9e-14: a column's residual norm, relative to the terms that cancel in it
    perfect_fit: (
        float  # 7e-16: the same for the outcome, which often varies only in its last digits
    )
    max_inflation: float  # 2e5: the largest variance inflation accepted from the normal equations
    negligible: float  # 2e-12: a pivot, variance or 1 - leverage that is only rounding error
    min_sum_of_squares: float  # 1e-292: a sum of squares below this has lost terms to underflow
    cluster_shift: float  # 9e-8: exceeds the rounding error of a cluster's leverages
    exclusive_share: float  # 4e-10: the least share of a variance that rests on one cluster
    newton_step: float  # 3e-5: a GLM's step in the index, whose square is the error that remains
    min_information: float  # 9e-8: a GLM's working weight, relative to the row's score
    # Nonlinear fits. Each is the norm of a change in fitted values, relative to the residual norm.
    converged: float  # 1e-9: the Gauss-Newton step at which the iteration stops
    optimal: float  # 1e-6: the Gauss-Newton step at which a stalled iterate counts as an optimum
    flat: float  # 1e-6: the least effect of a 100% change in a parameter that identifies it


@cache
def get_tolerances(dtype: DTypeLike) -> Tolerances:
    info = np.finfo(np.dtype(dtype))
    eps = float(info.eps)
    return Tolerances(
        collinear=eps ** (5 / 6),
        perfect_fit=3 * eps,
        max_inflation=eps ** (-1 / 3),
        negligible=eps ** (3 / 4),
        min_sum_of_squares=float(info.tiny) / eps,
        cluster_shift=eps**0.45,
        exclusive_share=eps**0.6,
        newton_step=eps**0.29,
        min_information=eps**0.45,
        converged=eps**0.575,
        optimal=eps**0.385,
        flat=eps**0.385,
    )


def get_weak_instrument_threshold(overidentified_count: Any) -> Any:
    """Return the first-stage F from which a 5% t test rejects under about 8% of the time.

    It starts at the value of Montiel Olea and Pflueger (2013) for one instrument, and rises with
    further instruments as the size thresholds of Stock and Yogo (2005) do.
    """
    return 23.1 + 2.4 * overidentified_count
