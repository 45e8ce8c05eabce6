"""The predictor protocol and its implementation for linear fits."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.data.frames import Frame
from jaxreg.data.sample import RowlessSample, RowValues, Sample, read_new_rows
from jaxreg.data.variables import make_row_slices, take_rows
from jaxreg.data.within import make_projector
from jaxreg.formula.design import Values
from jaxreg.formula.functions import UserFunction
from jaxreg.kernels.fixed_effects.within import Absorption
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.kernels.least_squares.solution import FitDetails
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.threads import map_in_threads, run_in_worker

# Key of an additive per-row value: 0, or NaN if the row's prediction is not estimable.
INESTIMABLE_KEY = "unknown"
# Key of a per-row value that holds the fixed effects, if they do not simply add to the mean.
EFFECT_KEY = "effect"


class Predictor:
    """The fitted mean function: predictions on the host, and a version differentiable in JAX."""

    sample: Sample
    theta: Float[np.ndarray, "g k"]  # the coefficients; a particular solution if rank deficient

    is_linear = True  # in the coefficients
    has_gaps = False  # whether counterfactual rows are expected to lack predictions
    has_constant_contrasts = False  # whether a categorical main effect shifts all rows equally
    is_debiased = False  # whether standard errors are valid only for plain average slopes

    @property
    def cache_key(self) -> Hashable:
        """A key shared by fits with the same `compute_mean`; None if that is unknown."""
        return None

    def read_rows(self, data: Any) -> tuple[RowValues, list[str]]:
        """Return the rows of `data`, and descriptions of levels or groups absent from the fit."""
        return read_new_rows(self.sample, Frame(data))

    def predict(self, rows: RowValues) -> Float[np.ndarray, " n"]:
        """Predict each row; NaN where it is invalid or not estimable from the sample."""
        raise NotImplementedError

    def prepare_values(self, values: Values) -> dict[Any, Any]:
        """Return `values` plus any host-side lookups that `compute_mean` requires."""
        return dict(values)

    def compute_mean(self, theta: Float[Array, "k #rows"], values: Values, changed: Any) -> Array:
        """Compute the mean without fixed effects. Terms independent of `changed` may be omitted."""
        raise NotImplementedError

    def get_absorbed_shifts(
        self, rows: RowValues, row_index: RowIndex
    ) -> Float[np.ndarray, "#k rows"]:
        """Return minus the derivative of each row's fixed effects in each coefficient."""
        return np.zeros((1, len(rows.valid[row_index])))

    def make_interval(
        self, mean: Float[np.ndarray, " n"], margin: Float[np.ndarray, " n"]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of the confidence intervals whose delta-method half-width is `margin`."""
        return mean - margin, mean + margin

    def adjust_covariance(self, vcov: Float[np.ndarray, "g k k"]) -> Float[np.ndarray, "g k k"]:
        """Return the covariance matrix to use in the delta method."""
        return vcov

    def find_estimable(
        self, gradients: Float[np.ndarray, "c k"], groups: Int[np.ndarray, " c"]
    ) -> Bool[np.ndarray, " c"]:
        """Mask the linear combinations that are estimable in a rank-deficient group."""
        return np.zeros(len(groups), bool)

    def get_effects_predictor(self) -> "LinearPredictor | None":
        """Return the predictor that stores the absorbed fixed effects, or None."""
        return None

    def drop_rows(self) -> Self:
        """Return a copy without row data, for transfer from the worker that has the rows."""
        raise NotImplementedError

    @classmethod
    def concatenate(cls, parts: Sequence[Self], order: "GroupOrder") -> Self:
        """Concatenate predictors of disjoint groups."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class GroupOrder:
    """The permutations that sort the concatenated groups and effect levels of several fits."""

    sample: Sample  # of all the groups, without rows
    groups: Int[np.ndarray, " g"]
    levels: list[Int[np.ndarray, " levels"]]

    def join_fields(self, parts: Sequence[Any], *names: str) -> dict[str, Any]:
        """Concatenate and sort fields, each a pytree of per-group arrays or a lazy array getter."""

        def join(*arrays: Any) -> Any:
            if callable(arrays[0]):
                return partial(np.copy, join(*(compute() for compute in arrays)))
            return (np.concatenate(arrays) if arrays[1:] else arrays[0])[self.groups]

        values = {name: [getattr(part, name) for part in parts] for name in names}
        return {
            name: join(*arrays) if callable(arrays[0]) else jax.tree.map(join, *arrays)
            for name, arrays in values.items()
        }

    def join_levels(self, parts: Sequence[Any]) -> list[np.ndarray]:
        """Concatenate and sort the per-level arrays of each set of fixed effects."""
        sets = zip(zip(*parts, strict=True), self.levels, strict=True)
        return [np.concatenate(arrays, axis=-1)[..., order] for arrays, order in sets]


@dataclass(frozen=True, eq=False)
class LinearPredictor(Predictor):
    """A linear mean function. `FitDetails` documents the fields; `theta` is its `solution`."""

    sample: Sample
    theta: Float[np.ndarray, "g k"]
    reference_row: Float[np.ndarray, "g k"]
    reference_value: Float[np.ndarray, " g"]
    null_space_indices: Int[np.ndarray, " g"]  # each group's index in null_spaces, or -1
    null_spaces: Float[np.ndarray, "deficient k k"]
    absorption: Absorption | None

    has_constant_contrasts = True

    @staticmethod
    def from_solution(
        sample: Sample,
        details: FitDetails,
        rank: Int[np.ndarray, " g"],
        absorption: Absorption | None,
    ) -> "LinearPredictor":
        solution, reference_row, reference_value, null_spaces = map(np.asarray, details[2:])
        is_deficient = rank < reference_row.shape[1]
        null_space_indices = np.where(is_deficient, is_deficient.cumsum() - 1, -1)
        return LinearPredictor(
            sample,
            solution[:, 0],
            reference_row,
            reference_value[:, 0],
            null_space_indices,
            null_spaces,
            absorption,
        )

    @property
    def cache_key(self) -> Hashable:
        design = self.sample.design
        if any(isinstance(value, UserFunction) for value in design.bound_calls.values()):
            return None
        levels = tuple(tuple(value.labels) for value in design.categories.values())
        return design.terms, design.has_fixed_effects, tuple(design.bound_calls.items()), levels

    def compute_mean(self, theta: Float[Array, "k #rows"], values: Values, changed: Any) -> Array:
        design, total = self.sample.design, jnp.zeros(1)
        offsets = np.cumsum([0, *design.widths]).tolist()
        for start, block in zip(offsets, design.compute_blocks(values, jnp, changed), strict=False):
            if block is not None:
                block_theta = lax.slice_in_dim(theta, start, start + len(block))
                total += (
                    block_theta[0] * block[0] if len(block) == 1 else (block_theta * block).sum(0)
                )
        return total

    def get_absorbed_shifts(
        self, rows: RowValues, row_index: RowIndex
    ) -> Float[np.ndarray, "#k rows"]:
        return (
            self.get_projections(rows, row_index)[:-1]
            if self.absorption
            else super().get_absorbed_shifts(rows, row_index)
        )

    def get_projections(
        self, rows: RowValues, row_index: RowIndex
    ) -> Float[np.ndarray, "k+1 rows"]:
        """Return the fixed-effects projection of each regressor and of the outcome."""
        assert self.absorption is not None
        total = self.absorption.means.take(
            [0] if rows.group is None else rows.group[row_index], 0
        ).T
        for index, effects in enumerate(self.absorption.effects):
            total = total + rows.expand_effects(index, effects, row_index)
        return total

    def predict(self, rows: RowValues) -> Float[np.ndarray, " n"]:
        k = self.reference_row.shape[1]
        result, valid = np.empty(len(rows.valid)), rows.valid
        is_fitted_sample = (
            isinstance(self.sample, Sample) and rows.levels is self.sample.rows.levels
        )
        if len(rows.levels) > 1 and not (is_fitted_sample and self.sample.keep[valid].all()):
            valid = valid & self._find_connected_rows(rows)

        def predict_chunk(row_index: slice) -> None:
            columns = np.zeros((k + 1, row_index.stop - row_index.start))
            self.sample.design.write(take_rows(rows.values, row_index), columns[:-1])
            group = (
                np.zeros(1, np.intp)
                if rows.group is None
                else rows.group[row_index].astype(np.intp)
            )
            if self.absorption:
                columns -= self.get_projections(rows, row_index)
            X = columns[:-1]
            is_estimable = valid[row_index] & self.find_estimable_rows(
                X, np.broadcast_to(group, X.shape[1])
            )
            X -= self.reference_row.take(group, axis=0).T
            X *= self.theta.take(group, axis=0).T
            values = self.reference_value[group] + X.sum(0) - columns[-1]
            result[row_index] = np.where(is_estimable & np.isfinite(values), values, np.nan)

        list(map_in_threads(predict_chunk, make_row_slices(len(result), k)))
        return result

    def find_estimable_rows(
        self, X: Float[np.ndarray, "k n"], group: Int[np.ndarray, " n"], tolerance: float = 1
    ) -> Bool[np.ndarray, " n"]:
        """Mask the rows of `X` that lie in the row space of their group's design matrix.

        `tolerance=1` allows for the rounding error of the fitted rows. Vectors in other units, such
        as gradients, use `tolerance=0`.
        """
        estimable = np.ones(len(group), bool)
        if not len(self.null_spaces):
            return estimable
        rows = np.flatnonzero(self.null_space_indices[group] >= 0)
        indices, X = self.null_space_indices[group[rows]], X[:, rows].T
        rounding = 100 * get_tolerances(X.dtype).collinear
        for column in self._aliased_columns:
            products = X * self.null_spaces[indices, :, column]
            estimable[rows] &= abs(products.sum(1)) <= tolerance + rounding * abs(products).sum(1)
        return estimable

    def find_estimable(
        self, gradients: Float[np.ndarray, "c k"], groups: Int[np.ndarray, " c"]
    ) -> Bool[np.ndarray, " c"]:
        return (self.null_space_indices[groups] >= 0) & self.find_estimable_rows(
            gradients.T, groups, tolerance=0
        )

    def get_effects_predictor(self) -> "LinearPredictor | None":
        return self if self.absorption else None

    def drop_rows(self) -> Self:
        absorption = self.absorption
        if absorption and len(self.sample.effects) > 1:
            absorption = replace(absorption, null_effects=self.free_effects)
        return replace(self, sample=RowlessSample.from_sample(self.sample), absorption=absorption)

    @classmethod
    def concatenate(cls, parts: Sequence[Self], order: GroupOrder) -> Self:
        is_deficient = np.concatenate([part.null_space_indices for part in parts]) >= 0
        null_spaces = np.concatenate([part.null_spaces for part in parts])
        # null_spaces stays in group order, so that the result can be concatenated again.
        indices, is_deficient = (
            (is_deficient.cumsum() - 1)[order.groups],
            is_deficient[order.groups],
        )
        absorption = None
        if absorptions := [part.absorption for part in parts if part.absorption]:
            absorption = Absorption(
                order.join_fields(absorptions, "means")["means"],
                order.join_levels([item.effects for item in absorptions]),
                all(item.is_rank_exact for item in absorptions),
                absorptions[0].null_effects
                and order.join_levels([item.null_effects for item in absorptions]),
            )
        return cls(
            order.sample,
            **order.join_fields(parts, "theta", "reference_row", "reference_value"),
            null_space_indices=np.where(is_deficient, is_deficient.cumsum() - 1, -1),
            null_spaces=null_spaces[indices[is_deficient]],
            absorption=absorption,
        )

    @cached_property
    def _aliased_columns(self) -> np.ndarray:
        return np.flatnonzero(self.null_spaces.diagonal(axis1=1, axis2=2).any(0))

    def _find_connected_rows(self, rows: RowValues) -> Bool[np.ndarray, " n"]:
        """Mask the rows whose sum of fixed effects is identified by the sample."""
        parts = [rows.expand_effects(*item, slice(None)) for item in enumerate(self.free_effects)]
        return abs(np.sum(parts, axis=0)) < 1e-6 + 1e-13 * np.abs(parts).sum(0)

    @cached_property
    def free_effects(self) -> list[Float[np.ndarray, " levels"]]:
        """A random null vector of the fixed-effects design: effects that sum to 0 in each row."""
        if self.absorption and self.absorption.null_effects:
            return self.absorption.null_effects
        return run_in_worker(lambda: make_projector(self.sample).draw_null_effects())
