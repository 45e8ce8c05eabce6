"""Resolve a formula against a frame's columns, and build the estimation sample."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxreg.data.effects import Effect
from jaxreg.data.frames import Frame
from jaxreg.data.groups import Groups
from jaxreg.data.panel import DerivedColumns, add_interactions
from jaxreg.data.sample import RowValues, Sample
from jaxreg.data.selection import RowSelection
from jaxreg.data.variables import Variables, get_coding, split_factors
from jaxreg.formula.categories import Categories, Coding, find_indices
from jaxreg.formula.design import Design
from jaxreg.formula.expression import Call, Matches, Name, Node, call_builtin, walk
from jaxreg.formula.functions import BoundCalls, annotate_errors, bind_user_functions
from jaxreg.formula.parse import Factor, Formula, parse_formula
from jaxreg.kernels.covariance.spec import CovarianceSpec, parse_covariance
from jaxreg.kernels.grouping import recode

_MAX_KEY_COLUMNS = 32


def parse_column_names(argument: str, value: Any) -> list[Hashable]:
    """Validate `value`, the value of an `argument` such as `by`, as a list of column names."""
    names = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if len(names) > _MAX_KEY_COLUMNS or not all(isinstance(name, str | int) for name in names):
        raise TypeError(
            f"{argument}= takes column names, at most {_MAX_KEY_COLUMNS}; got a "
            f"{type(value).__name__}. Add the values to the data as a column."
        )
    if len(set(names)) < len(names):
        raise ValueError(f"{argument}= names a column twice: {names}.")
    return names


@dataclass(frozen=True)
class ColumnRoles:
    """The columns named by the `by`, `weights`, `cluster` and `order` arguments."""

    by: list[Hashable]
    weights: str | None
    clusters: list[Hashable]
    order: list[Hashable]
    panel: list[Hashable]
    # Whether the estimator supports `|` and `by=`, so errors suggest only valid remedies.
    can_absorb: bool = True
    can_group: bool = True
    can_absorb_slopes: bool = False
    weights_are_sigma: bool = False  # whether the `weights` column holds standard deviations

    @staticmethod
    def from_arguments(
        by: Any = None,
        weights: Any = None,
        cluster: Any = None,
        order: Any = None,
        panel: Any = None,
        **capabilities: bool,
    ) -> "ColumnRoles":
        if isinstance(weights, list | tuple):
            raise TypeError(
                f"weights= takes the name of one column; got a {type(weights).__name__}."
            )
        parse_column_names("weights", weights)
        if panel is not None and len(parse_column_names("panel", panel)) != 2:
            raise ValueError(f'panel= takes two columns, as in ("firm", "year"); got {panel!r}.')
        return ColumnRoles(
            parse_column_names("by", by),
            weights,
            parse_column_names("cluster", cluster),
            parse_column_names("order", order),
            parse_column_names("panel", panel),
            **capabilities,
        )

    def parse_covariance(
        self, vcov: object, lags: object, df: object, parsed: Formula
    ) -> CovarianceSpec:
        counts = {"cluster_count": len(self.clusters), "effect_count": len(parsed.effects)}
        return parse_covariance(vcov, lags, df, has_order=bool(self.order), **counts)

    def parse(self, text: str, frame: Frame, reserved: Sequence[Hashable] = ()) -> Formula:
        """Parse `text`, excluding the role columns and `reserved` from the expansion of `.`."""
        reserved = *self.by, self.weights, *self.clusters, *self.order, *self.panel, *reserved
        return parse_formula(text, frame.names, reserved)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """The columns and expressions to read. It holds no data, so all partitions can share it."""

    formula: Formula
    roles: ColumnRoles
    codings: dict[Factor, Coding]
    expressions: dict[Factor, Node]
    keys: list[Hashable]
    functions: BoundCalls  # user functions only, without fitted transforms

    @staticmethod
    def from_formula(
        parsed: Formula,
        frame: Frame,
        roles: ColumnRoles,
        functions: Mapping[str, Callable[..., Any]],
    ) -> "ModelSpec":
        if parsed.slopes and not roles.can_absorb_slopes:
            raise ValueError(
                "Only ols, iv, glm and fwl absorb varying slopes, such as state[year]."
            )
        regressors = list(dict.fromkeys(factor for term in parsed.terms for factor in term))
        codings = {factor: coding for factor in regressors if (coding := get_coding(factor, frame))}
        if parsed.outcome in codings:
            raise ValueError(
                f"The outcome {parsed.outcome.text} is categorical; it must be numeric."
            )
        expressions, label_columns = split_factors([parsed.outcome, *regressors], codings)
        expressions |= {factor: factor.node for factor in parsed.inputs}
        expressions |= {Factor(name, Name(name)): Name(name) for _, name in parsed.slopes}
        bound: BoundCalls = {}
        for factor, node in expressions.items():
            bound |= bind_user_functions(factor, node, functions)
        effect_columns = (name for columns in parsed.effects for name in columns)
        keys = [*label_columns, *effect_columns, *roles.by, *roles.clusters, *roles.order]
        return ModelSpec(parsed, roles, codings, expressions, keys, bound)

    @property
    def _weight_nodes(self) -> list[Name]:
        return [] if self.roles.weights is None else [Name(self.roles.weights)]

    def list_columns(self, frame: Frame) -> list[Hashable]:
        """List the columns of `frame` that the model reads."""
        nodes = (
            node
            for root in (*self.expressions.values(), *self._weight_nodes)
            for node in walk(root)
        )
        names = [node.name for node in nodes if isinstance(node, Name | Matches)]
        return list(dict.fromkeys(frame[name].name for name in (*self.keys, *names)))

    def select_rows(self, frame: Frame, bound: Mapping[Call, Callable[..., Any]]) -> RowSelection:
        """Select the usable rows, checking only expressions whose transforms are in `bound`."""
        variables = Variables(frame, [*self.expressions.values(), *self._weight_nodes], self.keys)
        # Cast to float64: sums of float32 weights would round, and integer sums overflow.
        weights = (
            np.asarray(variables.values[self._weight_nodes[0]], np.float64)
            if self._weight_nodes
            else None
        )
        if weights is not None and self.roles.weights_are_sigma:
            if (weights <= 0).any():
                raise ValueError(
                    f"sigma= must be positive; the minimum of column {self.roles.weights!r} is "
                    f"{np.nanmin(weights):g}."
                )
            weights = weights**-2
        if weights is not None and (weights < 0).any():
            raise ValueError(
                f"Column {self.roles.weights!r} has negative weights; use zero to exclude a row."
            )
        inputs = self.formula.inputs if self.formula.has_infinite_limits else ()
        return RowSelection(variables, weights, self.expressions, dict(bound), inputs)

    def make_design(self, categories: Mapping[Factor, Categories], bound: BoundCalls) -> Design:
        capabilities = self.roles.can_absorb, self.roles.can_group
        design = Design(
            self.formula.terms, categories, bound, bool(self.formula.effects), *capabilities
        )
        design.check_size()
        _check_design_columns(design, self.formula.outcome)
        return design

    def make_sample(self, selection: RowSelection, design: Design) -> Sample:
        variables, roles, parsed = selection.variables, self.roles, self.formula
        used_nodes = {leaf for node in self.expressions.values() for leaf in walk(node)}
        values = {leaf: array for leaf, array in variables.values.items() if leaf in used_nodes}
        valid, keep, labels = selection.valid, selection.keep, variables.labels
        for factor, categories in design.categories.items():
            encoding, levels = variables.get_labels(categories.coding, selection.bound_calls)
            values[factor] = recode(encoding, find_indices(categories.levels, levels))
            valid = valid & (values[factor] >= 0)
        effects = dict(
            Effect.from_labels(columns, roles.by, labels, keep) for columns in parsed.effects
        )
        slopes = {}
        for parent, name in parsed.slopes:
            effect, codes = list(effects.items())[parent]
            slopes[len(effects)] = variables.values[Name(name)]
            effects[Effect(f"{effect.name}[{name}]", effect.levels, name, parent)] = codes
        for codes in effects.values():
            valid = valid & (codes >= 0)
        time_labels = {name: labels[name].sort_by_time(name) for name in roles.order}
        (groups, group), (periods, times) = (
            Groups.from_labels(keys) if keys else (None, None)
            for keys in ({name: labels[name] for name in roles.by}, time_labels)
        )
        return Sample(
            formula=parsed.text,
            outcome=parsed.outcome,
            design=design,
            inputs=parsed.inputs,
            rows=RowValues(values, valid, group, tuple(effects.values()), slopes),
            keep=keep,
            groups=groups,
            effects=tuple(effects),
            weights_name=None if roles.weights_are_sigma else roles.weights,
            sigma_name=roles.weights if roles.weights_are_sigma else None,
            weights=selection.weights,
            clusters={name: labels[name].encoding.codes for name in roles.clusters},
            periods=periods,
            times=times,
            dropped=selection.count_dropped(),
            backend=variables.backend,
            key_warnings={
                name: key_labels.case_warning
                for name, key_labels in labels.items()
                if key_labels.case_warning
            },
        )


def read_sample(
    parsed: Formula, frame: Frame, roles: ColumnRoles, functions: Mapping[str, Callable[..., Any]]
) -> Sample:
    """Build the sample of an in-memory `frame`: select rows, then fit transforms and levels."""
    parsed, derived = DerivedColumns.from_formula(parsed, frame, roles.by, roles.panel, functions)
    frame = add_interactions(derived.extend_frame(frame), roles.clusters)
    spec = ModelSpec.from_formula(parsed, frame, roles, functions)
    selection = spec.select_rows(frame, spec.functions)
    selection.fit_transforms()
    categories, keep = {}, selection.keep
    for factor, coding in spec.codings.items():
        encoding, labels = selection.variables.get_labels(coding, selection.bound_calls)
        with annotate_errors(factor):
            categories[factor] = Categories.from_labels(coding, labels[encoding.find_used(keep)])
        if coding.multiplier is not None and _is_numeric(coding.multiplier, selection):
            is_nonzero = keep & (
                selection.variables.compute(coding.multiplier, selection.bound_calls) != 0
            )
            categories[factor] = categories[factor].omit_others(
                labels[encoding.find_used(is_nonzero)]
            )
    sample = spec.make_sample(selection, spec.make_design(categories, selection.bound_calls))
    return replace(sample, derived=derived)


def _is_numeric(node: Node, selection: RowSelection) -> bool:
    return (
        node in selection.expressions.values()
        or call_builtin("I", node) in selection.expressions.values()
    )


def _check_design_columns(design: Design, outcome: Factor) -> None:
    if isinstance(outcome.node, Call) and outcome.node.function in ("poly", "bs"):
        raise ValueError(f"The outcome must be one column, but {outcome.text} gives several.")
    for factor, categories in design.categories.items():
        with annotate_errors(factor):
            categories.get_column_names(factor.text, reduced=True)
    if design.terms and not design.names and not design.has_fixed_effects:
        raise ValueError("The design has no columns.")
