"""The base class of grouped fits and rolling-window fits."""

from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.data.sample import Sample
from jaxreg.kernels.status import Status
from jaxreg.results.display import Page
from jaxreg.results.estimates import freeze_array
from jaxreg.results.tables import GroupValues, Table, TextColumn


class FitBase:
    """Estimates and statistics, with a leading axis of groups or windows if there are several."""

    names: tuple[str, ...]
    sample: Sample
    estimates: Any
    fitted: Any

    def _to_public(self, array: np.ndarray) -> Any:
        """Convert an array with a leading group axis to its public shape."""
        return array

    def _make_table(self, columns: dict[str, Any], rows_per_fit: int) -> Any:
        """Prepend the key columns, each key repeated `rows_per_fit` times, to `columns`."""
        raise NotImplementedError

    def _make_page(self) -> Page:
        raise NotImplementedError

    @property
    def terms(self) -> list[str]:
        """The names of the coefficients."""
        return list(self.names)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """The sorted group keys: tuples if `by=` has several columns, and None without it."""
        return None if self.sample.groups is None else freeze_array(self.sample.groups.get_keys())

    @property
    def coef(self) -> Float[np.ndarray, "*g k"]:
        """The coefficients; NaN where one is not identified."""
        return self._to_public(self.estimates.coef)

    @property
    def se(self) -> Float[np.ndarray, "*g k"]:
        """The standard errors of `coef`."""
        return self._to_public(self.estimates.se)

    @property
    def vcov(self) -> Float[np.ndarray, "*g k k"]:
        """The covariance matrix of `coef`."""
        return self._to_public(self.estimates.vcov)

    @property
    def nobs(self) -> GroupValues:
        """The number of rows fitted."""
        return self._to_public(self.estimates.nobs)

    @property
    def rank(self) -> GroupValues:
        """The number of linearly independent terms, not counting fixed effects."""
        return self._to_public(self.estimates.rank)

    @property
    def df_resid(self) -> GroupValues:
        """`nobs` minus the joint rank of the terms and fixed effects."""
        return self._to_public(self.estimates.df_resid)

    @property
    def rss(self) -> GroupValues:
        """The weighted sum of squared residuals."""
        return self._to_public(self.estimates.rss)

    @property
    def tss(self) -> GroupValues:
        """The total sum of squares: about the mean if the terms span a constant, else about 0."""
        return self._to_public(self.estimates.tss)

    @property
    def ess(self) -> GroupValues:
        """The explained sum of squares, `tss - rss`."""
        return self.tss - self.rss

    @property
    def r2(self) -> GroupValues:
        """`1 - rss / tss`."""
        return self._to_public(self.estimates.r2)

    @property
    def adj_r2(self) -> GroupValues:
        """R-squared adjusted for degrees of freedom."""
        return self._to_public(self.estimates.adj_r2)

    @property
    def within_r2(self) -> GroupValues:
        """R-squared after projecting the fixed effects out of the outcome."""
        return self._to_public(self.estimates.within_r2)

    @property
    def status(self) -> GroupValues:
        """`"ok"`, or the `Status` label that explains a NaN."""
        return self._to_public(np.array([status.label for status in Status])[self.estimates.status])

    @cached_property
    def residuals(self) -> Float[np.ndarray, " n"]:
        """The outcome minus `fitted`, not weighted."""
        with np.errstate(invalid="ignore"):
            return freeze_array(self.sample.compute_outcomes() - self.fitted)

    def glance(self) -> Table:
        """Return a table with one row per group: its size, goodness of fit and status."""
        status = TextColumn([status.label for status in Status], self.estimates.status)
        return self._make_table(self._get_statistics() | {"status": status}, 1)

    def _get_statistics(self) -> dict[str, np.ndarray]:
        names = ["nobs", "rank", "r2", "adj_r2", "sigma"]
        if self.sample.effects:
            names.append("within_r2")
        return {name: getattr(self.estimates, name) for name in names}

    def __repr__(self) -> str:
        return self._make_page().render_text()

    def _repr_html_(self) -> str:
        return self._make_page().render_html()
