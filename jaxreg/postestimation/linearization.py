"""The check that a fit can be linearized at its estimates."""

from typing import Any

from jaxreg.results.collection import FitCollection
from jaxreg.results.fit import Fit


def require_regression(fit: Any, function_name: str) -> None:
    """Raise `TypeError`, naming `function_name`, unless `fit` is a single linearizable fit."""
    if not isinstance(fit, Fit) or not fit.estimator.can_linearize:
        actual_kind = fit.estimator.name if isinstance(fit, Fit) else type(fit).__name__
        raise TypeError(
            f"{function_name} takes one fit, such as by ols, nls or quantreg, not {actual_kind}."
            + " Pick one, as fit[0.5]." * isinstance(fit, FitCollection)
        )
