"""The fit that every estimator on a data frame returns."""

import warnings
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.sample import Sample
from jaxreg.data.subsets import Subset, find_key, select_groups
from jaxreg.kernels.covariance.reference import compute_f_reference
from jaxreg.kernels.status import JaxregWarning
from jaxreg.results.base import FitBase
from jaxreg.results.display import Page
from jaxreg.results.estimates import Estimates, adjust_families, compute_t_tests, freeze_array
from jaxreg.results.estimator import Estimator
from jaxreg.results.maketables import MaketablesMixin
from jaxreg.results.predictor import GroupOrder, Predictor
from jaxreg.results.summary import summarize_fit
from jaxreg.results.tables import (
    Table,
    TextColumn,
    drop_single_group_axis,
    make_group_table,
)
from jaxreg.runtime.threads import run_in_worker


@dataclass(frozen=True, eq=False, repr=False)
class Fit(FitBase, MaketablesMixin):
    """An immutable fit. With `by=`, every estimate and statistic has a leading group axis.

    A fit copies the columns that it uses, so later changes to the data do not affect it. It can be
    pickled to pass it between processes that run the same version of jaxreg.

    Attributes:
        terms: The names of the k coefficients.
        groups: The sorted group keys, or None without `by=`.
        coef: The coefficients, NaN where not identified.
        se: The standard errors of `coef`.
        vcov: The covariance matrix of `coef`.
        df: The degrees of freedom of each coefficient's t test.
        vcov_type: The name of the covariance estimator, such as "HC3".
        nobs: The number of fitted rows.
        rank: The number of linearly independent terms, excluding fixed effects.
        df_resid: The residual degrees of freedom.
        rss: The weighted residual sum of squares.
        tss: The total sum of squares.
        ess: The explained sum of squares.
        r2: R-squared.
        adj_r2: R-squared adjusted for degrees of freedom.
        within_r2: R-squared after projecting out the fixed effects.
        status: "ok", or the `Status` label that explains a NaN.
        fitted: The fitted value of each input row.
        residuals: The unweighted residual of each input row.

    Example:
        >>> import jaxreg
        >>> fit = jaxreg.ols("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 4, 8]})
        >>> fit.terms, fit.coef.round(2), fit.status
        (['Intercept', 'x'], array([0.7, 2.2]), 'ok')
        >>> fit.predict({"x": [4]}).round(2)
        array([9.5])
    """

    estimator: Estimator
    vcov_type: str
    names: tuple[str, ...]
    sample: Sample
    estimates: Estimates
    predictor: Predictor
    notes: tuple[str, ...]

    def _to_public(self, array: np.ndarray) -> Any:
        return drop_single_group_axis(self.sample, array)

    def __getitem__(self, key: Any) -> "Fit":
        """Return the fit of one group, as in `fit["Ohio"]`; its rows are that group's alone.

        With several `by` columns, pass a tuple, or the values of the first columns for all the
        groups that have them. An unknown `key` raises `KeyError`.
        """
        if (groups := self.sample.groups) is None:
            raise TypeError("fit[key] selects a group, but this fit has no by=.")
        return run_in_worker(
            lambda: self._select(select_groups(self.sample, *find_key(groups, key)))
        )

    __iter__ = None  # or Python would iterate by integer keys

    def _select(self, subset: Subset) -> Self:
        order, estimates = GroupOrder(*subset[:3]), self.estimates
        arrays = order.join_fields([estimates], *(field.name for field in fields(estimates)))
        return replace(
            self,
            sample=subset.sample,
            estimates=replace(estimates, **arrays),
            predictor=self.predictor.concatenate([self.predictor], order),
        )

    @cached_property
    def term_df(self) -> Float[np.ndarray, "g k"]:
        """`df`, with a group axis even without `by=`."""
        concentration = self.estimates.concentration
        df, _ = self.compute_reference(concentration, np.arange(len(concentration))[:, None])
        return freeze_array(df)

    def compute_reference(
        self, concentration: Float[np.ndarray, "*c"], groups: Any, restriction_count: Any = 1
    ) -> tuple[Float[np.ndarray, "*c"], Float[np.ndarray, "*c"]]:
        """Return the df and scale of F tests in `groups`; with one restriction, of t tests."""
        spec, estimates = self.estimator.covariance, self.estimates
        if spec.is_rowwise_sandwich and not spec.is_jackknife:
            # Fixed effects tie residuals together: a level's two rows have one residual in all.
            free_count = np.maximum(estimates.nobs - estimates.absorbed_rank, 1)
            concentration = concentration * (estimates.nobs / free_count)[groups]
        return compute_f_reference(spec, concentration, estimates.df[groups], restriction_count)

    @property
    def df(self) -> Float[np.ndarray, "*g k"]:
        """The degrees of freedom of each coefficient's t test."""
        return self._to_public(self.term_df)

    @cached_property
    def fitted(self) -> Float[np.ndarray, " n"]:
        """The fitted value of each input row, in input order; NaN for dropped rows."""
        return freeze_array(self.predictor.predict(self.sample.rows))

    def predict(self, newdata: Any = None) -> Float[np.ndarray, " n"]:
        """Predict the formula's left side, including any transform, for each row of `newdata`.

        Args:
            newdata: A table with the columns of the right side. The default is the fitted data.

        Returns:
            One value per row, NaN if the row has a missing value. A prediction that is not
            estimable, as for a new level or group, is NaN and causes a `JaxregWarning`.
        """
        if newdata is None:
            return self.fitted.copy()
        values, is_valid, reasons = run_in_worker(lambda: self._predict_rows(newdata))
        if inestimable_count := np.count_nonzero(np.isnan(values) & is_valid):
            reasons.append(
                f"{inestimable_count:,} outside a transform's range, or that need a coefficient "
                "or a link between fixed effects that was not estimated"
            )
        if reasons:
            warnings.warn(f"Some predictions are NaN: {'; '.join(reasons)}.", JaxregWarning, 2)
        return values

    def _predict_rows(self, newdata: Any) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Return the predictions, a mask of the usable rows, and why others are not."""
        rows, reasons = self.predictor.read_rows(newdata)
        return self.predictor.predict(rows), rows.valid, reasons

    def tidy(self, level: float = 0.95, adjust: str | None = None) -> Table:
        """Tabulate the coefficients with t tests and confidence intervals.

        Args:
            level: The confidence level, between 0 and 1.
            adjust: "holm" or "bh" (Benjamini-Hochberg) adds the column `p_adjusted`. A family
                of tests is one term across the groups or, without `by=`, all the terms.

        Returns:
            A table with one row per group and term.

        Raises:
            ValueError: If `level` or `adjust` is invalid.
        """
        names, tests = self._compute_tests(level)
        terms = TextColumn.cycle(names, self.sample.group_count)
        if adjust is not None:
            self.estimator.require_covariance("adjust=")
            is_grouped = self.sample.groups is not None
            tests["p_adjusted"] = adjust_families(tests["p_value"], adjust, is_grouped=is_grouped)
        return make_group_table(self.sample, {"term": terms, **tests}, len(names))

    def _compute_tests(self, level: float) -> tuple[list[str], dict[str, np.ndarray]]:
        estimates = self.estimates
        return self.terms, compute_t_tests(estimates.coef, estimates.se, self.term_df, level)

    def _make_table(self, columns: dict[str, Any], rows_per_fit: int) -> Any:
        return make_group_table(self.sample, columns, rows_per_fit)

    def get_shared_designs(self) -> "tuple[Fit, np.ndarray] | None":
        """Return a fit with one group for each distinct design, and each group's index in it.

        None means that groups are not known to share designs.
        """
        return None

    def count_separated_rows(self) -> int:
        """Return the number of rows that were left out as perfectly predicted."""
        return 0

    def get_advice(self) -> str:
        """Return this estimator's addition to the explanations of the statuses."""
        return ""

    def _get_notes(self) -> list[str]:
        return list(self.notes)

    def _make_page(self) -> Page:
        return summarize_fit(
            self.estimator.name,
            self.terms,
            self.sample,
            self.estimates,
            self.vcov_type,
            self._get_notes(),
            self._compute_tests,
        )
