"""Dimensional analysis of a program: the magnitudes of its parameters, given those of the data.

Added terms have equal magnitudes, the argument of `exp` or `sin` is near one, and the output has
the magnitude of the outcome. In logarithms these are linear equations. The unknowns are the
parameters' magnitudes, and the constants are those of *probes*: the data factors of products such
as `lam * D`, obtained by evaluating the products with every parameter equal to one. A parameter
that is added inside `exp`, as in `exp(a + b * x)`, is a log magnitude itself: its *location* is a
further unknown.
"""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.tracing.linearity import LINEAR_PRIMITIVES, find_interactions
from jaxreg.tracing.program import (
    Instruction,
    Operand,
    ParameterRef,
    Program,
    ValueRef,
    remove_dead_steps,
)

_SAME_UNIT_PRIMITIVES = {"add", "add_any", "sub", "max", "min", "lt", "le", "gt", "ge"}
_PERIODIC = {"sin", "cos", "tan"}
_DIMENSIONLESS = _PERIODIC | {
    "exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "sinh", "cosh", "asin", "acos",
    "atan", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma", "custom_jvp_call",
}  # fmt: skip
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3, "square": 2, "abs": 1}
_VALUE_PRESERVING = {
    "neg",
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "convert_element_type",
    "copy",
}

# A log magnitude, as a linear form. The keys are `_Probe`s, parameter indices `j`, and `~j` for the
# location of parameter `j`.
_LogSize = dict[Any, float]


class _Probe(NamedTuple):
    operand: Operand | None  # None is the outcome
    is_range: bool = False  # use the range instead of the magnitude, since an offset shifts it


class _Value(NamedTuple):
    size: _LogSize | None  # None if unknown
    is_monomial: bool  # whether it is exactly data times powers of parameters
    has_data: bool  # whether it depends on an input array


class Offset(NamedTuple):
    """A parameter whose location follows from the data. `multiplier` probes its constant factor.

    With `c = coefficient`, a "shift", as in `x - m` or `a - b * x`, cancels the other term where
    it equals `c * probe / multiplier * prod(theta ** powers)`. A "gain", as in `b * exp(-r * x)`,
    cancels the exponential where its logarithm equals `c * probe * prod(theta ** powers)`.
    A "base", as in `(1 + r)**x`, is near `c / multiplier`.
    """

    kind: str
    parameter: int
    coefficient: int
    probe: Any  # an operand during the analysis, then its index in `probes`
    multiplier: Any
    powers: _LogSize


class Frequency(NamedTuple):
    """A parameter whose `power`, 1 or -1, multiplies the data in a periodic `argument`."""

    parameter: int
    argument: Operand
    power: int


class Phase(NamedTuple):
    """A parameter that shifts a periodic `argument`; as in `w * (t - t0)` if `frequency` is set."""

    parameter: int
    argument: Operand
    frequency: Frequency | None


class DimensionalAnalysis(NamedTuple):
    """The least-squares solution of the magnitude equations.

    `log|theta| = magnitudes @ log|probes| + ranges @ log(probe ranges)
    + null_projector @ log|start|`
    """

    probes: list[Operand]  # the outcome is an implicit last probe
    magnitudes: Float[np.ndarray, "k probes+1"]
    ranges: Float[np.ndarray, "k probes+1"]
    null_projector: Float[np.ndarray, "k k"]  # onto the null space of the equations
    locations: Float[np.ndarray, "k probes+1"]  # multiplies `log|probes|`
    is_logarithm: Bool[np.ndarray, " k"]  # whether a parameter has a location
    offsets: list[Offset]
    frequency_signs: Float[np.ndarray, " k"]  # 1 for a frequency, -1 for a period, and otherwise 0
    unit_exponents: Float[np.ndarray, "k arrays"]  # equal rows may share a unit
    frequencies: list[Frequency]
    phases: list[Phase]

    def get_offset_mask(self, *kinds: str) -> Bool[np.ndarray, " k"]:
        indices = [offset.parameter for offset in self.offsets if offset.kind in kinds]
        return np.isin(np.arange(len(self.null_projector)), indices)


def _combine_linearly(*terms: tuple[float, _LogSize]) -> _LogSize:
    total: Any = Counter()
    for factor, size in terms:
        total.update({key: factor * value for key, value in size.items()})
    return {key: value for key, value in total.items() if value}


class _Analysis:
    """An abstract interpreter that collects magnitude equations and offsets."""

    def __init__(self) -> None:
        self.values: dict[Operand, _Value] = {}
        self.equations: list[_LogSize] = []
        self.offsets: dict[int, Offset] = {}
        self.producers: dict[Operand, Instruction] = {}
        self.frequency_signs: _LogSize = {}
        self.origins: dict[Any, Any] = {}  # the input arrays behind each result
        self.addends: dict[Operand, _LogSize] = {}  # parameters added with a constant coefficient
        self.periodic_arguments: dict[Operand, _LogSize] = {}

    def _get_addends(self, operand: Operand) -> _LogSize:
        if isinstance(operand, ParameterRef) and len(operand.indices) == 1:
            return {~operand.indices[0]: 1}
        return self.addends.get(operand, {})

    def _track_addends(self, name: str, step: Instruction) -> None:
        first, last = step.operands[0], step.operands[-1]
        factors: Any = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(name, ())
        if name in ("mul", "div") and isinstance(last, np.floating) and last:
            factors = (float(last if name == "mul" else 1 / last),)
        elif name == "mul" and isinstance(first, np.floating):
            factors = (0, float(first))
        elif name in _VALUE_PRESERVING:
            factors = factors or (1,)
        self.addends[step.results[0]] = _combine_linearly(
            *zip(factors, map(self._get_addends, step.operands), strict=False)
        )

    def get_value(self, operand: Operand) -> _Value:
        if not isinstance(operand, ParameterRef):
            return self.values.get(operand, _Value({}, True, isinstance(operand, ValueRef)))
        indices = operand.indices
        return _Value(dict.fromkeys(indices, 1 / max(len(indices), 1)), len(indices) == 1, False)

    def get_size(self, operand: Operand, *, is_range: bool = False) -> _LogSize | None:
        size, is_monomial, _ = self.get_value(operand)
        return (size or {}) | {_Probe(operand, is_range): 1} if is_monomial else size

    def add_equation(self, a: _LogSize | None, b: _LogSize | None) -> None:
        if a is not None and b is not None:
            self.equations.append(_combine_linearly((1, a), (-1, b)))

    def _get_scaled_parameter(self, operand: Operand) -> int | None:
        """Return the index of the parameter that `operand` is a constant multiple of, or None."""
        size, is_monomial, has_data = self.get_value(operand)
        return (
            next(iter(size))
            if is_monomial and not has_data and size and [*size.values()] == [1]
            else None
        )

    def _record_offset(
        self, kind: str, parameter_term: Operand, coefficient: int, other: Operand
    ) -> bool:
        j, value = self._get_scaled_parameter(parameter_term), self.get_value(other)
        if j is None or not value.has_data or not (value.is_monomial or kind == "base"):
            return False
        self.offsets.setdefault(
            j, Offset(kind, j, coefficient, other, parameter_term, value.size or {})
        )
        return True

    def _find_offsets(self, name: str, operands: tuple[Operand, ...]) -> None:
        for parameter_term, other in (operands, operands[::-1]) if name == "mul" else ():
            if (producer := self.producers.get(other)) and producer.primitive.name == "exp":
                self._record_offset("gain", parameter_term, -1, producer.operands[0])
        if name == "pow" and not self._record_offset("base", operands[0], 1, operands[1]):
            producer = self.producers.get(operands[0])
            if producer and producer.primitive.name in ("add", "sub"):
                for constant, parameter_term in (producer.operands, producer.operands[::-1]):
                    if isinstance(constant, np.generic) and constant == 1:
                        self._record_offset("base", parameter_term, 0, operands[1])

    def visit(self, step: Instruction) -> _Value:
        name, operands = step.primitive.name, step.operands
        values = [self.get_value(operand) for operand in operands]
        has_data = any(value.has_data for value in values)
        if all(value.is_monomial and not value.size for value in values):
            return _Value({}, True, has_data)
        source = self.producers.get(operands[0]) if name in _VALUE_PRESERVING else None
        self.producers[step.results[0]] = source or step
        self._find_offsets(name, operands)
        self._track_addends(name, step)
        if name in _VALUE_PRESERVING:
            return values[0]
        if name in _SAME_UNIT_PRIMITIVES:
            return _Value(self._equate_terms(name, *operands), False, has_data)

        power = step.params["y"] if name == "integer_pow" else _POWERS.get(name)
        if name == "pow" and isinstance(operands[1], np.generic):
            power = float(operands[1])
        factors: Any = {"mul": (1, 1), "dot_general": (1, 1), "div": (1, -1)}.get(name, (power,))
        if name != "dot_general" and None not in factors and all(v.is_monomial for v in values):
            sizes: Any = [value.size for value in values]
            return _Value(_combine_linearly(*zip(factors, sizes, strict=False)), True, has_data)

        sizes, size = [self.get_size(operand) for operand in operands], None
        if None not in factors and None not in sizes:
            size = _combine_linearly(*zip(factors, sizes, strict=False))
        elif name in _DIMENSIONLESS:
            for operand_size in sizes:
                self.add_equation(operand_size, {})
            if name in _PERIODIC:
                self.periodic_arguments[operands[0]] = sizes[0] or {}
                self.frequency_signs |= sizes[0] or {}
            size = self._get_addends(operands[0]) if name == "exp" else {}
        elif name == "pow":  # an unknown exponent is taken to be near one
            self.add_equation(sizes[1], {})
            size = sizes[0]
        elif name in LINEAR_PRIMITIVES:
            nonconstant_sizes = (
                s for s, v in zip(sizes, values, strict=True) if v.size != {} or not v.is_monomial
            )
            size = list(nonconstant_sizes)[-1]
        return _Value(size, False, has_data)

    def _equate_terms(self, name: str, *operands: Operand) -> _LogSize | None:
        operands = tuple(o for o in operands if not (isinstance(o, np.generic) and o == 0))
        if len(operands) == 1:
            return self.get_size(operands[0])
        for parameter_term, other in (operands, operands[::-1]):
            if self._record_offset(
                "shift", parameter_term, -1 if name.startswith("add") else 1, other
            ):
                self.add_equation(
                    self.get_size(parameter_term), self.get_size(other, is_range=True)
                )
                return self.get_size(other, is_range=True)
        sizes = [self.get_size(operand) for operand in operands]
        self.add_equation(*sizes)
        known = (size for size in sizes if size is not None)
        return min(known, key=lambda s: sum(isinstance(key, int) for key in s), default=None)


def analyze_dimensions(program: Program) -> DimensionalAnalysis:
    """Collect the magnitude equations of `program` and solve them by the pseudoinverse."""
    analysis, k = _Analysis(), program.parameter_count
    for step in program.steps:
        analysis.values.update(dict.fromkeys(step.results, analysis.visit(step)))
        references = (operand for operand in step.operands if isinstance(operand, ValueRef))
        origin = frozenset().union(
            *(analysis.origins.get(reference, {reference}) for reference in references)
        )
        analysis.origins.update(dict.fromkeys(step.results, origin))
    analysis.add_equation(analysis.get_size(program.output), {_Probe(None): 1})

    equations = analysis.equations
    probed_operands = [key.operand for item in equations for key in item if isinstance(key, _Probe)]
    probed_operands += [
        operand for item in analysis.offsets.values() for operand in (item.probe, item.multiplier)
    ]
    probes = [operand for operand in dict.fromkeys(probed_operands) if operand is not None]

    def build_matrix(keys: Any) -> np.ndarray:
        rows = [[item.get(key, 0) for key in keys] for item in equations]
        return np.array(rows, float).reshape(len(equations), len(keys))

    system = build_matrix([*range(k), *(~j for j in range(k))])
    pseudoinverse = np.linalg.pinv(system, rtol=1e-9)
    magnitudes, ranges = (
        -pseudoinverse @ build_matrix([_Probe(operand, is_range) for operand in (*probes, None)])
        for is_range in (False, True)
    )
    offsets = [
        item._replace(probe=probes.index(item.probe), multiplier=probes.index(item.multiplier))
        for item in analysis.offsets.values()
    ]
    frequency_signs = np.sign([analysis.frequency_signs.get(j, 0.0) for j in range(k)])
    origins = [
        analysis.origins.get(operand, frozenset([operand]))
        if operand is None or analysis.get_value(operand).has_data
        else None
        for operand in (*probes, None)
    ]
    origin_indicators = np.array([[a == b for b in dict.fromkeys(origins) if b] for a in origins])
    exponents = (magnitudes + ranges) @ origin_indicators
    return DimensionalAnalysis(
        probes,
        magnitudes[:k],
        ranges[:k],
        np.eye(k) - (pseudoinverse @ system)[:k, :k],
        magnitudes[k:],
        system[:, k:].any(0),
        offsets,
        frequency_signs,
        np.hstack(np.split(exponents, 2)),
        *_find_oscillations(program, analysis),
    )


def _find_oscillations(
    program: Program, analysis: _Analysis
) -> tuple[list[Frequency], list[Phase]]:
    """Return each frequency and phase, with the first periodic argument that contains it."""
    frequencies: dict[int, Frequency] = {}
    phases: dict[int, Phase] = {}
    for argument, size in analysis.periodic_arguments.items():
        steps = remove_dead_steps(program.steps, [argument])
        interactions = find_interactions(replace(program, steps=steps, output=argument))
        powers = [(j, power) for j, power in size.items() if isinstance(j, int)]
        frequency = None
        if len(powers) == 1 and powers[0][0] >= 0 and abs(powers[0][1]) == 1:
            frequency = Frequency(powers[0][0], argument, int(powers[0][1]))
            frequencies.setdefault(frequency.parameter, frequency)
        for j, offset in analysis.offsets.items():
            is_used = any(offset.multiplier in step.operands for step in steps)
            if offset.kind == "shift" and is_used:
                is_scaled = frequency and interactions[j, frequency.parameter]
                phases.setdefault(j, Phase(j, argument, frequency if is_scaled else None))
    return list(frequencies.values()), list(phases.values())
