"""Per-fit status codes, and the warning that reports them."""

import warnings
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike


class Status(IntEnum):
    """The outcome of one fit, as an integer code.

    If several apply, the lowest nonzero code is reported, except that `NOT_CONVERGED` takes
    precedence over codes 5 to 10, and `AT_BOUND` and `SINGULAR_JACOBIAN` over codes 6 to 10.

    Attributes:
        OK: Everything was estimated.
        NO_DATA: There are no usable rows.
        INVALID_DATA: A value is not finite, its square overflows or underflows, or a weight is
            negative.
        ILL_CONDITIONED: The terms are too close to collinear for the floating-point precision.
        TOO_FEW_ROWS: There are fewer rows than terms.
        RANK_DEFICIENT: Some terms are collinear.
        NO_RESIDUAL_DF: There are as many rows as terms.
        PERFECT_FIT: The residuals are zero up to rounding error.
        TOO_FEW_CLUSTERS: There is a single cluster.
        LEVERAGE_ONE: With robust errors, some terms rest on a single row or cluster.
        DEGENERATE_VARIANCE: The estimated variance of some coefficient is not positive.
        NOT_CONVERGED: An iterative solver stopped before convergence.
        AT_BOUND: A parameter's estimate lies on its bound.
        NO_WINDOW: A rolling window has too few preceding rows.
        INDEFINITE_COVARIANCE: A two-way clustered covariance matrix has a negative eigenvalue.
        MOSTLY_MISSING: Over half of a rolling window's rows are not usable.
        TIED_OUTCOME: A quantile fit's outcome is too discrete for its standard errors.
        SINGULAR_JACOBIAN: A nonlinear fit has a strict minimum, but some errors do not exist.
        SEPARATED: The likelihood of a GLM has no maximum in some terms.
        WEAK_INSTRUMENTS: The first stage is too weak for t tests and intervals.

    Example:
        >>> from jaxreg import Status
        >>> Status(5).label
        'rank_deficient'
        >>> Status.NO_DATA.explanation
        'no usable rows, so every estimate is NaN'
    """

    OK = 0
    NO_DATA = 1
    INVALID_DATA = 2
    ILL_CONDITIONED = 3
    TOO_FEW_ROWS = 4
    RANK_DEFICIENT = 5
    NO_RESIDUAL_DF = 6
    PERFECT_FIT = 7
    TOO_FEW_CLUSTERS = 8
    LEVERAGE_ONE = 9
    DEGENERATE_VARIANCE = 10
    NOT_CONVERGED = 11
    AT_BOUND = 12
    NO_WINDOW = 13
    INDEFINITE_COVARIANCE = 14
    MOSTLY_MISSING = 15
    TIED_OUTCOME = 16
    SINGULAR_JACOBIAN = 17
    SEPARATED = 18
    WEAK_INSTRUMENTS = 19

    @property
    def label(self) -> str:
        """The lowercase name, as shown in result tables."""
        return self.name.lower()

    @property
    def explanation(self) -> str:
        """The cause, its effect on the result and, where there is one, the remedy."""
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Status.OK: "everything was estimated",
    Status.NO_DATA: "no usable rows, so every estimate is NaN",
    Status.INVALID_DATA: (
        "a value in the data or the model is not finite or is too large or small to square, or a "
        "weight is negative, so every estimate is NaN; clean or rescale the data"
    ),
    Status.ILL_CONDITIONED: (
        "the terms are too close to collinear for this precision, so every estimate is NaN; "
        "center the regressors or drop one"
    ),
    Status.TOO_FEW_ROWS: "fewer rows than terms; coefficients that are not identified are NaN",
    Status.RANK_DEFICIENT: (
        "some terms are collinear; coefficients that are not identified are NaN"
    ),
    Status.NO_RESIDUAL_DF: "as many rows as terms; the fit is exact and has no standard errors",
    Status.PERFECT_FIT: "the residuals are zero, so standard errors are zero and p-values NaN",
    Status.TOO_FEW_CLUSTERS: "a single cluster, so standard errors are NaN",
    Status.LEVERAGE_ONE: (
        "some terms rest on a single row or cluster, so their robust standard errors are NaN"
    ),
    Status.DEGENERATE_VARIANCE: (
        "the residuals or clusters give some terms no positive variance, "
        "so their standard errors are NaN"
    ),
    Status.NOT_CONVERGED: (
        "the iteration stopped before convergence, so there are no standard errors; in a "
        "nonlinear model, center variables such as years, or try other starts, bounds or "
        "max_steps; if fixed effects are weakly connected, write the smaller set as "
        "C(...) dummies"
    ),
    Status.NO_WINDOW: "too few preceding rows to fill the window, so every estimate is NaN",
    Status.INDEFINITE_COVARIANCE: (
        "the two-way clustered covariance matrix has a negative eigenvalue, so some variances are "
        "too small; cluster by one variable, or use fewer terms"
    ),
    Status.MOSTLY_MISSING: (
        "over half of the window's rows are missing or have zero weight, so the estimates are of "
        "the few others; min_rows= accepts such windows"
    ),
    Status.TIED_OUTCOME: (
        "the outcome has too many ties near the fitted quantile to have a density there, so "
        "standard errors are NaN; fit the mean, or add uniform noise of one step to the outcome"
    ),
    Status.AT_BOUND: (
        "the optimum lies on a bound; those parameters, and any that depend strongly on them, "
        "have no standard error; use profile_interval"
    ),
    Status.SEPARATED: (
        "some terms predict some rows perfectly, so those rows are left out and the coefficients "
        "that would be infinite are NaN"
    ),
    Status.WEAK_INSTRUMENTS: (
        "the instruments are too weak for t tests; with one endogenous term, tidy() widens its "
        "test and interval to those of anderson_rubin, and all others are NaN"
    ),
    Status.SINGULAR_JACOBIAN: (
        "the minimum is strict, but the model's derivatives are collinear there, so some "
        "parameters have no standard error; use profile_interval"
    ),
}


class JaxregWarning(UserWarning):
    """The category of jaxreg's warnings, as when rows are dropped or some results are NaN.

    Example:
        >>> import warnings
        >>> from jaxreg import JaxregWarning
        >>> with warnings.catch_warnings(action="ignore", category=JaxregWarning):
        ...     pass  # fits in this block emit no JaxregWarning
    """


def count_statuses(codes: ArrayLike) -> dict[Status, int]:
    """Return the number of occurrences of each status in `codes`."""
    return {Status(code): int(n) for code, n in enumerate(np.bincount(np.ravel(codes))) if n}


def warn_about_statuses(codes: ArrayLike, noun: str, detail: str = "", *, stacklevel: int) -> None:
    """Emit one `JaxregWarning` that summarizes all `codes` other than `Status.OK`."""
    if not np.any(codes):
        return
    counts = count_statuses(codes)
    ok_count = counts.pop(Status.OK, 0)
    if np.size(codes) == 1:
        (status,) = counts
        message = f"The fit has status {status.label}: {status.explanation}."
    else:
        reasons = (f"{n:,} {status.label} ({status.explanation})" for status, n in counts.items())
        total = np.size(codes)
        message = f"{total - ok_count:,} of {total:,} {noun} are not ok: {', '.join(reasons)}."
    warnings.warn(f"{message} {detail}".strip(), JaxregWarning, stacklevel)
