"""The estimation sample: one row mask for all columns, and a design fitted to the kept rows."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxreg.data.effects import Effect
from jaxreg.data.frames import Frame
from jaxreg.data.groups import Groups
from jaxreg.data.panel import DerivedColumns
from jaxreg.data.selection import DroppedRows
from jaxreg.data.variables import Mask, Variables, make_row_slices, split_factors, take_rows
from jaxreg.formula.categories import find_indices
from jaxreg.formula.design import Design, Values
from jaxreg.formula.expression import Name, evaluate, walk
from jaxreg.formula.parse import Factor
from jaxreg.kernels.covariance.scores import RowDependence, Units
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import Codes, recode
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.runtime.threads import map_in_threads


@dataclass(frozen=True, eq=False)
class RowValues:
    """The per-row inputs of a design, with each row's group and fixed-effect levels."""

    values: Values
    valid: Mask
    group: Int[np.ndarray, " n"] | None
    levels: tuple[Int[np.ndarray, " n"], ...]  # level codes, per set of fixed effects
    slopes: Mapping[int, Float[np.ndarray, " n"]] = field(default_factory=dict)  # by set index

    def select(self, index: Int[np.ndarray, " m"]) -> "RowValues":
        return RowValues(
            take_rows(self.values, index),
            self.valid[index],
            None if self.group is None else self.group[index],
            tuple(codes[index] for codes in self.levels),
            take_rows(self.slopes, index),
        )

    def expand_effects(self, set_index: int, effects: np.ndarray, index: RowIndex) -> np.ndarray:
        """Return the `(..., levels)` `effects` of one set in the rows `index`."""
        values = effects.take(self.levels[set_index][index], axis=-1)
        return values * self.slopes[set_index][index] if set_index in self.slopes else values


@dataclass(frozen=True, eq=False)
class SampleMetadata:
    """The attributes of a sample that do not require its rows."""

    formula: str
    outcome: Factor
    design: Design
    inputs: tuple[Factor, ...]  # the additional inputs of a nonlinear model
    groups: Groups | None
    effects: tuple[Effect, ...]
    weights_name: Hashable | None
    clusters: dict[Hashable, Any]  # by column; in a `Sample`, each row's code
    dropped: DroppedRows
    backend: str
    key_warnings: dict[Hashable, str]  # by column
    derived: DerivedColumns = field(default=DerivedColumns(), kw_only=True)
    sigma_name: Hashable | None = field(default=None, kw_only=True)  # the source of the weights

    has_rows = False

    @property
    def group_count(self) -> int:
        return 1 if self.groups is None else len(self.groups)

    def get_group_indices(self, keys: Groups) -> Int[np.ndarray, " keys"]:
        """Return the group index of each of `keys`, which include the `by` columns, or -1."""
        return (
            np.zeros(len(keys), np.intp) if self.groups is None else self.groups.find_groups(keys)
        )


@dataclass(frozen=True, eq=False)
class Sample(SampleMetadata):
    """A sample with its rows in memory. Per-row arrays cover all input rows."""

    rows: RowValues  # valid rows get fitted values, even at zero weight
    keep: Mask  # the rows that are fitted
    weights: Float[np.ndarray, " n"] | None
    periods: Groups | None  # the values of `order=`
    times: Int[np.ndarray, " n"] | None  # each row's index into `periods`

    has_rows = True

    @property
    def row_groups(self) -> Int[np.ndarray, " n"]:
        return np.zeros(len(self.keep), np.int8) if self.rows.group is None else self.rows.group

    @property
    def kept_rows(self) -> Any:
        """An index of the fitted rows: a slice, which avoids copies, if no row is dropped."""
        return slice(None) if self.keep.all() else self.keep

    @property
    def kept_weights(self) -> Float[np.ndarray, " kept"] | float:
        return 1.0 if self.weights is None else self.weights[self.kept_rows]

    @property
    def row_weights(self) -> Float[np.ndarray, " n"] | float:
        """The weights, with NaN for excluded rows to avoid division by zero."""
        return 1.0 if self.weights is None else np.where(self.keep, self.weights, np.nan)

    def get_dependence(self, spec: CovarianceSpec) -> RowDependence:
        """Return cluster and time codes for all input rows. Time defaults to the row index."""
        times = np.arange(len(self.keep)) if spec.is_hac and self.times is None else self.times
        return RowDependence(spec, list(self.clusters.values()), times)

    def get_units(self, spec: CovarianceSpec) -> Units:
        """Return the independent units of the fitted rows."""
        kept = self.kept_rows
        dependence = self.get_dependence(spec).select_rows(kept)
        return Units(dependence, self.row_groups[kept], self.group_count)

    def reweight(self, factors: Float[np.ndarray, " n"]) -> "Sample":
        """Multiply the weights by `factors`, and drop the rows and levels left without weight."""
        keep, effects, levels = self.keep & (factors > 0), [], []
        for effect, codes in zip(self.effects, self.rows.levels, strict=True):
            encoding = Codes(codes, np.arange(len(effect.levels)))
            is_used = encoding.find_used(keep)
            effects.append(replace(effect, levels=effect.levels.select(is_used)))
            levels.append(recode(encoding, np.where(is_used, is_used.cumsum() - 1, -1)))
        return replace(
            self,
            keep=keep,
            weights=factors * (1.0 if self.weights is None else self.weights),
            effects=tuple(effects),
            rows=replace(self.rows, levels=tuple(levels)),
        )

    def drop_rows(self, mask: Mask, dropped: DroppedRows) -> "Sample":
        """Return the sample without the rows in `mask`, whose counts `dropped` has."""
        reduced = self.reweight(1.0 * ~mask)
        valid = reduced.rows.valid & ~mask
        for codes in reduced.rows.levels:
            valid &= codes >= 0
        rows = replace(reduced.rows, valid=valid)
        return replace(reduced, weights=self.weights, dropped=self.dropped + dropped, rows=rows)

    def write(self, rows: RowIndex, out: Float[np.ndarray, "k+1 rows"]) -> None:
        """Write the regressors of `rows` into `out[:-1]`, and the outcome into `out[-1]`."""
        values = take_rows(self.rows.values, rows)
        self.design.write(values, out[:-1])
        out[-1] = self.evaluate_outcome(values)

    def evaluate_outcome(self, values: Values) -> np.ndarray:
        return evaluate(self.outcome.node, values, self.design.bound_calls)

    def compute_outcomes(self) -> Float[np.ndarray, " n"]:
        inputs = {
            leaf: self.rows.values[leaf]
            for leaf in walk(self.outcome.node)
            if leaf in self.rows.values
        }
        chunks = map_in_threads(
            lambda rows: self.evaluate_outcome(take_rows(inputs, rows)),
            make_row_slices(len(self.keep)),
        )
        return np.concatenate(list(chunks))


@dataclass(frozen=True, eq=False)
class RowlessSample(SampleMetadata):
    """The sample of a fit on a dataset or a Dask frame. Accessing its rows raises."""

    @staticmethod
    def from_sample(sample: SampleMetadata, **changes: Any) -> Any:
        metadata = {field.name: getattr(sample, field.name) for field in fields(SampleMetadata)}
        metadata["clusters"] = dict.fromkeys(sample.clusters)
        return RowlessSample(**metadata | changes)

    def with_rows(self, rows: RowValues) -> Sample:
        """Return an unweighted `Sample` with this metadata and `rows`."""
        return Sample(
            **vars(self), rows=rows, keep=rows.valid, weights=None, periods=None, times=None
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ValueError(
            "This needs the rows, which a fit on a dataset or a Dask frame does not keep. Fit "
            "a table that is in memory. predict and the slope functions also take new rows."
        )


def with_columns(sample: Sample, names: Sequence[str], columns: Sequence[np.ndarray]) -> Sample:
    """Return `sample` as a regression of `columns[-1]` on the other columns, named `names`."""
    values = make_placeholder_columns(columns)
    factors = list(map(Factor, [*names, ""], values))
    design = Design(tuple((factor,) for factor in factors[:-1]), {}, {}, bool(sample.effects))
    rows = replace(sample.rows, values=values)
    return replace(sample, outcome=factors[-1], design=design, inputs=(), rows=rows)


def make_placeholder_columns(columns: Sequence[np.ndarray]) -> dict[Name, np.ndarray]:
    """Key `columns` by NUL-prefixed names, which avoid collisions with frame columns."""
    return {Name(f"\0{j}"): column for j, column in enumerate(columns)}


def read_new_rows(sample: Sample, frame: Frame) -> tuple[RowValues, list[str]]:
    """Encode `frame` with the design of `sample`, and describe its unseen levels and groups."""
    design, groups = sample.design, sample.groups
    regressors = dict.fromkeys(factor for term in design.terms for factor in term)
    expressions, keys = split_factors(
        regressors, {factor: categories.coding for factor, categories in design.categories.items()}
    )
    expressions |= {factor: factor.node for factor in sample.inputs}
    slopes = {i: Name(effect.slope) for i, effect in enumerate(sample.effects) if effect.slope}
    frame = sample.derived.extend_frame(frame)
    key_tables = filter(None, (groups, *(effect.levels for effect in sample.effects)))
    variables = Variables(
        frame,
        [*expressions.values(), *slopes.values()],
        [*keys, *(name for table in key_tables for name in table.names)],
    )
    valid, values, unseen_descriptions = ~variables.missing, dict(variables.values), []
    for name, infinite in variables.infinite.items():  # a curve may be finite at log(0)
        valid &= values[Name(name)] != np.inf if sample.inputs else ~infinite

    def mask_unseen(description: str, codes: np.ndarray) -> np.ndarray:
        if (is_unseen := valid & (codes < 0)).any():
            unseen_descriptions.append(f"{np.count_nonzero(is_unseen):,} with a new {description}")
            valid[is_unseen] = False
        return codes

    for factor, categories in design.categories.items():
        encoding, labels = variables.get_labels(categories.coding, dict(design.bound_calls))
        values[factor] = mask_unseen(
            f"level of {factor.text}", recode(encoding, find_indices(categories.levels, labels))
        )
    group = mask_unseen("group", groups.locate_rows(variables.labels)) if groups else None
    levels = [
        mask_unseen(f"level of {effect.name}", effect.levels.locate_rows(variables.labels))
        for effect in sample.effects
    ]
    return RowValues(
        values, valid, group, tuple(levels), {i: values[leaf] for i, leaf in slopes.items()}
    ), unseen_descriptions
