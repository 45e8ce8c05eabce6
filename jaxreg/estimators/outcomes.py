"""Least squares of many outcomes on one design, which is factored once per set of rows."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxreg.arrays.linear import solve_ols
from jaxreg.data.frames import Frame
from jaxreg.data.model_spec import ColumnRoles
from jaxreg.data.outcomes import OUTCOME_KEY, LazySample, OutcomeTable, parse_shared_formula
from jaxreg.data.problem import check_size
from jaxreg.data.sample import read_new_rows
from jaxreg.data.subsets import find_key, select_groups
from jaxreg.estimators.least_squares import fit_sample
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.results.collection import FitCollection
from jaxreg.results.estimates import Estimates, freeze_array
from jaxreg.results.fit import Fit
from jaxreg.results.predictor import GroupOrder, LinearPredictor
from jaxreg.results.tables import Table, stack_tables
from jaxreg.runtime.threads import map_in_threads, run_in_worker

_MIN_SHARED_VALUES = 1 << 14  # with fewer outcomes times rows, a pattern is not worth a call
_BLOCK_VALUES = 1 << 19


@dataclass(frozen=True, eq=False, repr=False)
class OutcomeFits(Fit, FitCollection):
    """A `Fit` whose first key is the outcome, in the order of `outcomes=`.

    `fitted`, `residuals` and `predict` have a column per outcome. `fit["y1"]` selects one.

    Example:
        >>> from jaxreg import ols
        >>> data = {"x": [0, 1, 2, 3], "a": [1, 3, 4, 8], "b": [2, 1, 1, 0]}
        >>> ols("~ x", data, outcomes=["a", "b"])["b"].coef.round(2)
        array([ 1.9, -0.6])
    """

    table: OutcomeTable
    patterns: Int[np.ndarray, " m"] | None  # of missing values, if they determine the design

    def __getitem__(self, key: Any) -> Fit:
        assert self.sample.groups is not None
        names, indices = find_key(self.sample.groups, key)
        index, count = indices[0] // self.table.base.group_count, self.table.base.group_count

        def select() -> Fit:
            if self.patterns is None:
                subset = select_groups(self.sample, names, indices)
            else:  # without stacking the other outcomes
                subset = select_groups(self.table.select([index]).stack(), names, indices % count)
            name, sample = str(self.table.names[index]), subset.sample
            outcome, formula = (
                replace(sample.outcome, text=name),
                f"{name} {sample.formula.strip()}",
            )
            sample = replace(sample, outcome=outcome, formula=formula)
            return Fit(**_get_fit_fields(self))._select(
                subset._replace(sample=sample, groups=indices)
            )

        return run_in_worker(select)

    @cached_property
    def _representatives(self) -> Fit:
        first = np.unique(self.patterns, return_index=True)[1]  # type: ignore[call-overload]
        return fit_sample(self.table.select(first).stack(), self.estimator.covariance)

    def get_shared_designs(self) -> tuple[Fit, np.ndarray] | None:
        if self.patterns is None or 2 * self.patterns.max() >= len(self.patterns):
            return None
        return self._representatives, self.patterns

    def concatenate_tables(self, function: Callable[[Fit], Any]) -> Table:
        assert self.sample.groups is not None
        names = self.table.stack_keys(None).get_keys().tolist()
        return stack_tables(OUTCOME_KEY, names, [function(self[name]) for name in names])

    @cached_property
    def fitted(self) -> Float[np.ndarray, "n m"]:
        """The fitted values; NaN for dropped rows."""
        values = self.predictor.predict(self.sample.rows)
        return freeze_array(values.reshape(len(self.table.names), -1).T)

    @cached_property
    def residuals(self) -> Float[np.ndarray, "n m"]:
        """The outcomes minus `fitted`, not weighted."""
        return freeze_array(self.table.values.T - self.fitted)

    def _predict_rows(self, newdata: Any) -> tuple[np.ndarray, np.ndarray, list[str]]:
        rows, reasons = read_new_rows(self.table.base, Frame(newdata))
        rows, levels = self.table.stack_rows(rows), []
        for effect, whole, codes in zip(
            self.sample.effects, self.table.base.effects, rows.levels, strict=True
        ):
            # An outcome lacks the levels in which it is missing.
            used = effect.levels.find_groups(self.table.stack_keys(whole.levels))
            levels.append(np.append(used, -1)[codes])
        valid = rows.valid & np.all([codes >= 0 for codes in levels], axis=0)
        values = self.predictor.predict(replace(rows, valid=valid, levels=tuple(levels)))
        m = len(self.table.names)
        return values.reshape(m, -1).T, rows.valid.reshape(m, -1).T, reasons


def _get_fit_fields(fit: Fit) -> dict[str, Any]:
    return {field.name: getattr(fit, field.name) for field in fields(Fit)}


def fit_outcomes(
    formula: str,
    data: Any,
    roles: ColumnRoles,
    outcomes: Any,
    covariance_arguments: Any,
    functions: Any,
) -> OutcomeFits:
    """Fit each of the columns `outcomes`."""
    frame, outcomes = Frame(data), outcomes.tolist() if hasattr(outcomes, "tolist") else outcomes
    parsed = parse_shared_formula(formula, frame, roles, outcomes)
    vcov, lags, df = covariance_arguments
    covariance = roles.parse_covariance(vcov, lags, df, parsed)
    table = OutcomeTable.from_frame(parsed, frame, roles, functions, list(outcomes))
    if table.base.groups or table.base.effects or covariance.has_dependent_rows:
        return OutcomeFits(
            **_get_fit_fields(fit_sample(table.stack(), covariance)), table=table, patterns=None
        )
    sample, patterns = LazySample.from_table(table), table.find_patterns()
    check_size(sample)
    parts, is_left = [], np.ones(len(patterns), bool)
    counts = np.bincount(patterns)
    for pattern in np.flatnonzero(
        (counts > 1) & (counts * table.values.shape[1] >= _MIN_SHARED_VALUES)
    ):
        index = np.flatnonzero(patterns == pattern)
        if fit := _fit_pattern(table, index, covariance):
            parts.append((index, fit))
            is_left[index] = False
    if len(index := np.flatnonzero(is_left)):
        parts.append((index, fit_sample(table.select(index).stack(), covariance)))
    indices, fits = zip(*parts, strict=True)
    order, names = GroupOrder(sample, np.concatenate(indices).argsort(), []), fields(Estimates)
    arrays = order.join_fields([fit.estimates for fit in fits], *(field.name for field in names))
    joined: dict[str, Any] = {
        "sample": sample,
        "estimates": Estimates(**arrays),
        "predictor": LinearPredictor.concatenate([fit.predictor for fit in fits], order),
    }
    return OutcomeFits(**_get_fit_fields(fits[0]) | joined, table=table, patterns=patterns)


def _fit_pattern(table: OutcomeTable, index: np.ndarray, covariance: CovarianceSpec) -> Fit | None:
    """Fit outcomes that have the same rows; return None if their design is singular.

    An ordinary fit of the first gives all that depends on the design alone.
    """
    first = fit_sample(table.select(index[:1]).stack(), covariance)
    sample, shared, m = first.sample, first.estimates, len(index)
    if shared.rank[0] < len(first.terms) or not np.isfinite(shared.rss[0]):
        return None
    columns = np.empty((len(first.terms) + 1, len(sample.keep)))
    sample.write(slice(None), columns)
    X, Y = (
        columns[:-1, sample.kept_rows].T,
        table.values if m == len(table.names) else table.values[index],
    )
    Y, weights = Y[:, sample.kept_rows], None if sample.weights is None else sample.kept_weights
    solution: Any = solve_ols(X, Y, weights, covariance.kind, None)
    row_weights = np.ones(len(X)) * sample.kept_weights
    # Only a design that spans a constant passes through the means.
    shares = row_weights / row_weights.sum() * shared.is_centered[0]

    def sum_squares(block: np.ndarray) -> np.ndarray:
        return np.einsum("mn,mn->m", block if weights is None else block * weights, block)

    def summarize(block: np.ndarray) -> np.ndarray:
        means = np.einsum("mn,n", block, shares)
        squares = sum_squares(block)
        tss = squares - means**2 * row_weights.sum()
        rows = np.flatnonzero(tss < 1e-3 * squares)  # where the subtraction loses digits
        tss[rows] = sum_squares(block[rows] - means[rows, None])
        return np.stack([means, tss])

    means, tss = np.hstack(
        [*map_in_threads(summarize, np.array_split(Y, Y.size // _BLOCK_VALUES + 1))]
    )
    # A constant outcome leaves the rounding error of its mean.
    tss[
        tss <= (10 * get_tolerances(float).perfect_fit * means) ** 2 * row_weights.sum() * len(X)
    ] = 0
    tss[np.isnan(solution.rss)] = np.nan
    arrays = {field.name: getattr(shared, field.name).repeat(m, 0) for field in fields(shared)}
    arrays |= {name: getattr(solution, name) for name in ("coef", "se", "vcov", "rss", "status")}
    reference = np.broadcast_to(shares @ X, solution.coef.shape)
    no_null_space = np.full(m, -1), np.zeros((0, *solution.vcov.shape[1:]))
    predictor = LinearPredictor(sample, arrays["coef"], reference, means, *no_null_space, None)
    estimates = Estimates(**arrays | {"tss": tss, "within_tss": tss})
    return replace(first, estimates=estimates, predictor=predictor)
