"""Contrasts of a fit's variables: derivatives, finite steps and changes of category."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxreg.data.sample import Sample
from jaxreg.data.sources import SOURCE_INDEX
from jaxreg.data.variables import take_rows
from jaxreg.formula.categories import find_indices
from jaxreg.formula.design import Values
from jaxreg.formula.expression import (
    STEP_FUNCTIONS,
    Call,
    Constant,
    Matches,
    Name,
    Node,
    evaluate,
    format_expression,
    is_condition,
    walk,
)
from jaxreg.formula.functions import UserFunction
from jaxreg.formula.parse import Factor, Offset
from jaxreg.formula.transforms import Splines
from jaxreg.kernels.grouping import combine_codes, factorize
from jaxreg.postestimation.marginal_effects.derived_columns import Dummy
from jaxreg.results.predictor import INESTIMABLE_KEY

_MAX_DUMMIES = 8
_MAX_PROBE_ROWS = 1000


# Maps the values of a set of rows to their counterfactual replacements.
Setting = Callable[[Values], dict[Any, Any]]


@dataclass(frozen=True)
class Contrast:
    """A derivative by `variable`, a difference between `settings`, or else the fitted mean."""

    term: str
    contrast: str = ""
    variable: Name | None = None  # for a derivative or a step
    settings: tuple[Setting, Setting] | None = None  # from, to
    step: float = 1
    constant: bool = False  # whether a linear fit gives it the same effect in all rows of a group


@dataclass(frozen=True, eq=False)
class Regressors:
    """The data columns that a sample's regressors are computed from."""

    sample: Sample

    @cached_property
    def factors(self) -> list[Factor]:
        terms = (factor for term in self.sample.design.terms for factor in term)
        inputs = (f for f in self.sample.inputs if f != SOURCE_INDEX and not isinstance(f, Offset))
        return list(dict.fromkeys([*terms, *inputs]))

    def _get_source_node(self, factor: Factor) -> Node:
        categories = self.sample.design.categories.get(factor)
        return categories.coding.variable if categories else factor.node

    def _find_factors_using(self, name: str) -> list[Factor]:
        """Return the factors that reference column `name`."""
        return [
            factor
            for factor in self.factors
            if name in _get_column_names(self._get_source_node(factor))
        ]

    @cached_property
    def names(self) -> list[str]:
        names = (
            name
            for factor in self.factors
            for name in _get_column_names(self._get_source_node(factor))
        )
        return list(dict.fromkeys(names))

    def find_categorical_factor(self, name: str) -> Factor | None:
        """Return the categorical factor of the untransformed column `name`, if there is one."""
        categories = self.sample.design.categories
        return next((f for f in categories if self._get_source_node(f) == Name(name)), None)

    def assign_column(self, name: str, value: Any, values: Values) -> dict[Any, Any]:
        """Return the entries of `values` that change when column `name` is set to `value`."""
        n, design = len(next(iter(values.values()))), self.sample.design
        changed: dict[Any, Any] = {
            key: np.broadcast_to(value if key == Name(name) else key.label == value, n)  # type: ignore[union-attr]
            for key in values
            if isinstance(key, Name | Matches) and key.name == name
        }
        for factor in filter(design.categories.__contains__, self._find_factors_using(name)):
            node, levels = self._get_source_node(factor), design.categories[factor].levels
            labels = (
                value
                if node == Name(name)
                else evaluate(node, {**values, **changed}, design.bound_calls)
            )
            changed[factor] = np.broadcast_to(find_indices(levels, np.atleast_1d(labels)), n)
            changed[INESTIMABLE_KEY] = changed.get(INESTIMABLE_KEY, 0) + np.where(
                changed[factor] < 0, np.nan, 0
            )
        return changed

    def generate_contrasts(self, name: str, step: float | None) -> Iterator[Contrast]:
        """Yield the contrasts to report for column `name`; `step` replaces a derivative."""
        design, variable = self.sample.design, Name(name)
        column = self.sample.rows.values.get(variable)
        if categorical_factor := self.find_categorical_factor(name):
            terms = (
                term for term in design.terms if set(term) & set(self._find_factors_using(name))
            )
            has_no_interaction = all(
                set(_get_column_names(self._get_source_node(f))) == {name}
                for term in terms
                for f in term
            )
            for contrast in self._generate_level_contrasts(
                name, categorical_factor, partial(self.assign_column, name)
            ):
                yield replace(contrast, constant=has_no_interaction)
            return
        if column is not None and _is_binary(column[self.sample.keep]):
            yield Contrast(
                name,
                "1 - 0",
                settings=(
                    partial(self.assign_column, name, 0.0),
                    partial(self.assign_column, name, 1.0),
                ),
            )
            return

        numeric_nodes = [
            f.node for f in self._find_factors_using(name) if f not in design.categories
        ]
        is_smooth = any(self._is_smooth(node, variable) for node in numeric_nodes)
        conditions = list(
            dict.fromkeys(c for node in numeric_nodes for c in _find_conditions(node, name))
        )
        discontinuities = [
            c
            for c in conditions
            if any(self._is_discontinuous(node, c, variable) for node in numeric_nodes)
        ]
        derived_factors = [
            factor for factor in self._find_factors_using(name) if factor in design.categories
        ]
        if column is not None and (
            step is not None or not (is_smooth or discontinuities or derived_factors)
        ):
            size = 1 if step is None else step
            settings = partial(self._shift_column, name, 0), partial(self._shift_column, name, size)
            yield Contrast(name, f"{size:+g}", variable, settings, size)
            return
        if is_smooth:
            yield Contrast(name, "", variable)
        for condition in discontinuities:
            yield Contrast(
                name,
                format_expression(condition),
                settings=self._make_condition_settings(condition, conditions),
            )
        for factor in derived_factors:
            yield from self._generate_level_contrasts(
                factor.text, factor, partial(self._set_level, factor)
            )

    def _take_probe_rows(self) -> dict[Any, Any]:
        rows = np.flatnonzero(self.sample.keep)
        return take_rows(self.sample.rows.values, rows[:: len(rows) // _MAX_PROBE_ROWS + 1])

    def _is_discontinuous(self, node: Node, condition: Node, variable: Name) -> bool:
        """Return whether `node` is discontinuous where `condition` changes; a hinge is not."""
        if condition not in walk(node) or not self._is_smooth(node, variable):
            return condition in walk(node)
        match condition:
            case Call(_, (Name(), Constant(threshold)) | (Constant(threshold), Name())):
                values = self._take_probe_rows()
                values |= _broadcast_settings({variable: threshold}, values)
                sides = (
                    values | _broadcast_settings({condition: side}, values) for side in (0.0, 1.0)
                )
                when_false, when_true = (
                    evaluate(node, side_values, self.sample.design.bound_calls)
                    for side_values in sides
                )
                return not np.allclose(
                    when_false, when_true, rtol=1e-9, atol=1e-12 * abs(threshold), equal_nan=True
                )
        return False

    def _make_condition_settings(
        self, condition: Node, conditions: list[Node]
    ) -> tuple[Setting, Setting]:
        """Return the settings that make `condition` false and true.

        Conditions on one variable are dependent, so `conditions` take the two closest observed
        states.
        """
        sample = self.sample
        states: Any = [
            evaluate(c, sample.rows.values, sample.design.bound_calls)[sample.keep]
            for c in conditions
        ]
        states = np.array(states)[
            :, combine_codes(*(factorize(s.astype(np.intp)) for s in states)).representative_rows
        ].T
        condition_states = states[:, conditions.index(condition)]
        pairs = list(
            itertools.product(states[condition_states == 0], states[condition_states == 1])
        )
        fallback_pair = (
            states[0] * (np.array(conditions) != condition),
            np.fmax(states[0], np.array(conditions) == condition),
        )
        when_false, when_true = min(
            pairs, key=lambda pair: abs(pair[0] - pair[1]).sum(), default=fallback_pair
        )
        return partial(
            _broadcast_settings, dict(zip(conditions, when_false, strict=True))
        ), partial(_broadcast_settings, dict(zip(conditions, when_true, strict=True)))

    def has_steps(self, name: str) -> bool:
        """Return whether any part of the mean is a step function of column `name`."""
        nodes = (
            descendant
            for factor in self._find_factors_using(name)
            for descendant in walk(self._get_source_node(factor))
        )
        return any(
            factor in self.sample.design.categories for factor in self._find_factors_using(name)
        ) or any(
            name in _get_column_names(node) and not self._is_smooth(node, Name(name))
            for node in nodes
        )

    def _shift_column(self, name: str, size: float, values: Values) -> dict[Any, Any]:
        column = values[Name(name)]  # at size zero, keep the dtype for comparisons
        return self.assign_column(name, column + np.float64(size) if size else column, values)

    def _set_level(self, factor: Factor, label: Any, values: Values) -> dict[Any, Any]:
        return _broadcast_settings(
            {factor: self.sample.design.categories[factor].labels.index(label)}, values
        )

    def _generate_level_contrasts(
        self, term: str, factor: Factor, setting: Callable[..., Any]
    ) -> Iterator[Contrast]:
        """Yield the contrast of each level of `factor` with its reference level."""
        reference_level, *other_levels = self.sample.design.categories[factor].labels
        for level in other_levels:
            settings = partial(setting, reference_level), partial(setting, level)
            yield Contrast(term, f"{level} - {reference_level}", settings=settings)

    def _is_smooth(self, node: Node, variable: Name) -> bool:
        """Return whether `node` depends on `variable` other than through a step function."""
        if not isinstance(node, Call):
            return node == variable
        transform = self.sample.design.bound_calls.get(node)
        if isinstance(transform, UserFunction) and variable in walk(node):
            values = self._take_probe_rows()
            column = values[variable].astype(np.float64)
            perturbed = values | {variable: column + 1e-7 * np.ptp(column)}
            before, after = (
                evaluate(node, row_values, self.sample.design.bound_calls)
                for row_values in (values, perturbed)
            )
            return bool(np.mean(before != after) > 0.02)
        if (
            is_condition(node)
            or node.function in STEP_FUNCTIONS
            or (isinstance(transform, Splines) and not transform.degree)
        ):
            return False
        return any(self._is_smooth(arg, variable) for arg in node.args[node.function == "where" :])

    def get_numeric_columns(self) -> dict[Any, Any]:
        """Return the numeric columns, and dummies for factors of up to `_MAX_DUMMIES` levels."""
        sample, values = self.sample, self.sample.rows.values
        columns: dict[Any, Any] = {
            name: values[Name(name)] for name in self.names if Name(name) in values
        }
        categorical_codes = [
            (name, values[factor])
            for name in self.names
            if (factor := self.find_categorical_factor(name))
        ]
        categorical_codes += [
            (effect.name, levels)
            for effect, levels in zip(sample.effects, sample.rows.levels, strict=True)
        ]
        for name, codes in categorical_codes:
            if (level_count := codes.max() + 1) <= _MAX_DUMMIES:
                columns |= {Dummy(name, level): codes == level for level in range(level_count)}
        return columns

    def select_variables(
        self, requested: Any, step: float | Mapping[str, float] | None
    ) -> list[str]:
        """Validate and return `requested`; None selects all variables that are not keys."""
        sample = self.sample
        key_sets = filter(None, (sample.groups, *(effect.levels for effect in sample.effects)))
        keys = {name for key_set in key_sets for name in key_set.names}
        keys |= {effect.slope for effect in sample.effects if effect.slope}
        names = [name for name in self.names if name not in keys]
        requested = (
            names
            if requested is None
            else [requested]
            if isinstance(requested, str)
            else list(requested)
        )
        for name in [*requested, *(step if isinstance(step, Mapping) else ())]:
            if name in keys:
                raise ValueError(
                    f"{name!r} is part of the groups or fixed effects, so it has no slope."
                )
            if name not in names:
                raise ValueError(f"The model has no variable {name!r}. It has {names[:30]}.")
        if not requested:
            raise ValueError("The model has no variable to differentiate with respect to.")
        return requested


def _get_column_names(node: Node) -> list[str]:
    return [leaf.name for leaf in walk(node) if isinstance(leaf, Name | Matches)]


def _find_conditions(node: Node, name: str) -> list[Node]:
    """Return the outermost conditions in `node` that reference column `name`."""
    if is_condition(node) and not (isinstance(node, Call) and node.function == "I"):
        return [node] * (name in _get_column_names(node))
    return (
        [c for arg in node.args for c in _find_conditions(arg, name)]
        if isinstance(node, Call)
        else []
    )


def _broadcast_settings(settings: Mapping[Any, Any], values: Values) -> dict[Any, Any]:
    n = len(next(iter(values.values())))
    return {key: np.broadcast_to(value, n) for key, value in settings.items()}


def _is_binary(values: np.ndarray) -> bool:
    return all(((part == 0) | (part == 1)).all() for part in (values[:64], values))
