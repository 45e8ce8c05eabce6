"""Several fits of one model, such as one per quantile."""

from collections.abc import Callable
from typing import Any

from jaxreg.results.fit import Fit
from jaxreg.results.tables import Table


class FitCollection:
    """Several fits, accepted in place of one by the functions that return a table."""

    def concatenate_tables(self, function: Callable[[Fit], Any]) -> Table:
        """Apply `function` to each fit and concatenate the resulting tables."""
        raise NotImplementedError
