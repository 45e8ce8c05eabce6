"""Which groups' estimates can be pooled, and why the others cannot."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxreg.kernels.status import Status
from jaxreg.postestimation.linearization import require_regression
from jaxreg.results.collection import FitCollection
from jaxreg.results.fit import Fit
from jaxreg.results.report import Report
from jaxreg.results.tables import Table, TextColumn, make_keyed_table


@dataclass(frozen=True, eq=False, repr=False)
class Pooled(Report):
    """The base of results that combine groups. `used` marks the estimates that are included."""

    fit: Fit
    terms: list[str]
    used: Bool[np.ndarray, "g terms"]

    @property
    def left_out(self) -> Table:
        """A row for each group and term that was not used: the `by` columns, `term`, `reason`."""
        groups, terms = np.nonzero(~self.used)
        sample = self.fit.sample
        assert sample.groups is not None
        columns = {
            "term": TextColumn(self.terms, terms),
            "reason": self._get_exclusion_reasons(groups),
        }
        return make_keyed_table(
            sample.backend, sample.groups.select(groups).make_key_columns(), columns
        )

    def _get_exclusion_reasons(self, groups: np.ndarray) -> TextColumn:
        """Return each group's status label; "too_little_information" if its fit succeeded."""
        labels = ["too_little_information", *(status.label for status in Status if status)]
        return TextColumn(labels, self.fit.estimates.status[groups])

    def __repr__(self) -> str:
        labels, codes = self._get_exclusion_reasons(np.flatnonzero(~self.used.all(1)))
        counts = [f"{n:,} {labels[code]}" for code, n in enumerate(np.bincount(codes)) if n]
        note = f"\nGroups left out for some term: {', '.join(counts)}. See .left_out."
        return super().__repr__() + note * bool(counts)


def require_separate_rows(fit: Fit, function_name: str) -> None:
    """Raise for a fit with `outcomes=`, whose groups are correlated through their common rows."""
    if isinstance(fit, FitCollection):
        raise TypeError(
            f"{function_name} needs independent groups, but outcomes= share their rows. Regress "
            "the mean of the outcomes, or their difference."
        )


def find_usable_estimates(fit: Any, function_name: str) -> Bool[np.ndarray, "g k"]:
    """Return a mask of the estimates that are identified and converged."""
    require_regression(fit, function_name)
    if fit.groups is None or len(fit.groups) < 2:
        raise ValueError(f"{function_name} needs a fit with by=, and at least two groups.")
    return np.isfinite(fit.estimates.coef) & (fit.estimates.status != Status.NOT_CONVERGED)[:, None]
