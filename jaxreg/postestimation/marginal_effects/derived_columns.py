"""Detect a column computed from others, such as `expersq`, which a slope would hold fixed."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.formula.expression import quote_name

_MAX_PROBE_ROWS = 300  # the size of the subsample that screens for relations
_MIN_APPROXIMATE_ROWS = 30  # with fewer, a loose relation can hold by chance
_EXACT_TOLERANCE = 1e-5  # relative to a column's variation; files often keep 7 digits
_ROUNDED_TOLERANCE = 3e-3  # for columns stored with fewer digits
# Rounding moves a value by half a step at most; the rest allows for the fitted curve's error.
_MAX_ROUNDING_STEPS = 0.7

# Each entry: a formula template, the minimum excess of distinct values over basis columns, and the
# function.
_TRANSFORMS: list[tuple[str, int, Callable[[np.ndarray], Any]]] = [
    ("I({}**2)", 1, np.square),
    ("log({})", 2, np.log),
    ("log1p({})", 2, np.log1p),
    ("sqrt({})", 2, np.sqrt),
    ("I(1/{})", 2, np.reciprocal),
]

# A derived column, its source columns, and a formula template with a field for each source.
Relation = tuple[Any, tuple[Any, ...], str]


class Dummy(NamedTuple):
    """The indicator of a categorical level, which can be a factor of a derived product."""

    name: str
    level: int


def check_derived_columns(
    columns: Mapping[Any, np.ndarray], rows: np.ndarray, requested: Sequence[str]
) -> None:
    """Raise `ValueError` if a variable in `requested` cannot change with the others fixed."""
    probe_rows = rows[:: len(rows) // _MAX_PROBE_ROWS + 1]
    for derived, sources, _ in _find_relations(
        {key: a[probe_rows].astype(float) for key, a in columns.items()}
    ):
        names = [key.name if isinstance(key, Dummy) else key for key in sources]
        if isinstance(derived, Dummy) or {derived, *names}.isdisjoint(requested):
            continue
        full_columns = {
            key: columns[key][rows].astype(float) for key in columns if key in (derived, *sources)
        }
        for relation in _find_relations(full_columns):
            if relation[:2] != (derived, sources):
                continue
            raise ValueError(
                f"Column {derived!r} is made from {' and '.join(map(repr, names))}, so none of "
                "them can change alone. Replace it with "
                f"{relation[2].format(*map(quote_name, names))} in the formula."
            )


def _find_relations(columns: Mapping[Any, np.ndarray]) -> Iterator[Relation]:
    varying = {name: column for name, column in columns.items() if column.min() < column.max()}
    if len(varying) > 1:
        search = _RelationSearch(varying)
        # A cubic also approximates a logarithm, so yield the closest fit first.
        matches = itertools.chain(search.find_curves(), search.find_hinges())
        yield from (relation for _, relation in sorted(matches, key=lambda match: match[0]))
        yield from search.find_products()


class _RelationSearch:
    """Regresses each column on functions of the others, and accepts fits within rounding error."""

    def __init__(self, columns: Mapping[Any, np.ndarray]) -> None:
        self.names, self.raw = list(columns), np.stack(list(columns.values()))
        self.means, self.scales = self.raw.mean(1), self.raw.std(1)
        self.standardized = (self.raw - self.means[:, None]) / self.scales[:, None]
        self.is_long = self.raw.shape[1] >= _MIN_APPROXIMATE_ROWS
        distinct = [np.unique(column[:5000]) for column in self.standardized]
        self.distinct_counts = np.array([len(values) for values in distinct])
        # The spacing of the values that a column may have been rounded to.
        self.steps = np.array(
            [
                np.diff(values).min() if len(values) > 4 and self.is_long else 0
                for values in distinct
            ]
        )

    def _compute_residuals(self, basis: Sequence[np.ndarray]) -> Float[np.ndarray, "columns n"]:
        matrix = np.stack([np.ones(self.raw.shape[1]), *basis], axis=1)
        orthonormal = np.linalg.qr(matrix / abs(matrix).max(0))[0]
        return self.standardized - self.standardized @ orthonormal @ orthonormal.T

    def _match(
        self, basis: Sequence[np.ndarray], linear: Float[np.ndarray, "columns n"], *, is_loose: bool
    ) -> Iterator[tuple[int, float]]:
        """Yield each column that `basis` fits and the error, given the `linear` fit's residuals.

        An exactly linear relation is left to the solver's rank detection.
        """
        residuals = self._compute_residuals(basis)
        error, linear_error = (
            np.sqrt(np.einsum("cn,cn->c", a, a) / a.shape[1]) for a in (residuals, linear)
        )
        tolerance = np.minimum(
            linear_error / 30, _ROUNDED_TOLERANCE if is_loose else _EXACT_TOLERANCE
        )
        is_match = (error < tolerance) & (linear_error > 1e-7)
        for j in np.flatnonzero(is_match | (error < self.steps / 2)):
            if is_match[j] or (
                abs(residuals[j]).max() < _MAX_ROUNDING_STEPS * self.steps[j]
                and abs(linear[j]).max() > 2 * _MAX_ROUNDING_STEPS * self.steps[j]
            ):
                floor = _EXACT_TOLERANCE if error[j] < _EXACT_TOLERANCE else self.steps[j] / 2
                yield int(j), max(error[j], floor)

    def _format_shift(self, index: int, standardized_value: float, error: float) -> str:
        """Return the template of a column minus a value, with the digits that `error` supports."""
        scale = self.scales[index]
        value = self.means[index] + scale * standardized_value
        value = round(value, -int(np.floor(np.log10(scale * error))) - 1)
        return "{}" if value == 0 else f"{{}} {'-+'[int(value < 0)]} {abs(value):.15g}"

    def find_curves(self) -> Iterator[tuple[float, Relation]]:
        for i in np.flatnonzero(self.distinct_counts > 2).tolist():
            x, count = self.standardized[i], int(self.distinct_counts[i])
            linear, source = self._compute_residuals([x]), (self.names[i],)
            for template, min_excess, function in _TRANSFORMS:
                if count >= 2 + min_excess and np.isfinite(column := function(self.raw[i])).all():
                    # With few distinct values, an approximate fit can occur by chance.
                    for j, error in self._match([column], linear, is_loose=count > 8):
                        yield error, (self.names[j], source, template)
            for degree in range(2, min(5, count - 3)):
                powers = np.vander(x, degree + 1).T[:-1]
                for j, error in self._match(
                    list(powers), linear, is_loose=count > 4 * (degree + 1)
                ):
                    coef = np.polyfit(x, self.standardized[j], degree)
                    center = -coef[1] / (degree * coef[0])
                    template = f"I(({self._format_shift(i, center, error)})**{degree})".replace(
                        "({})", "{}"
                    )
                    if j not in dict(self._match([(x - center) ** degree], linear, is_loose=True)):
                        template = f"poly({{}}, {degree})"
                    yield error, (self.names[j], source, template)

    def find_hinges(self) -> Iterator[tuple[float, Relation]]:
        """Find columns that are constant on one side of a knot, and a power on the other."""
        for j, column in enumerate(self.standardized):
            for flat, power in itertools.product((column.min(), column.max()), (1, 2, 3)):
                is_active = column != flat
                if self.distinct_counts[j] < 4 or np.count_nonzero(~is_active) < 2:
                    continue
                distance, sources = (
                    abs(column[is_active] - flat) ** (1 / power),
                    self.standardized[:, is_active],
                )
                distance_deviation = distance - distance.mean()
                slopes = sources @ distance_deviation / (distance_deviation @ distance_deviation)
                for i in np.flatnonzero(np.square(slopes) * distance.var() > 0.9 * sources.var(1)):
                    x, knot = self.standardized[i], sources[i].mean() - slopes[i] * distance.mean()
                    function = np.maximum if slopes[i] > 0 else np.minimum
                    hinge, linear = function(x - knot, 0) ** power, self._compute_residuals([x])
                    if (
                        i != j
                        and hinge.any()
                        and (
                            error := dict(self._match([hinge], linear, is_loose=self.is_long)).get(
                                j
                            )
                        )
                    ):
                        template = (
                            f"{function.__name__}({self._format_shift(int(i), knot, error)}, 0)"
                        )
                        template = template if power == 1 else f"I({template}**{power})"
                        yield error, (self.names[j], (self.names[i],), template)

    def find_products(self) -> Iterator[Relation]:
        """Find the products of two columns, each of which may be centered first."""
        for pair in itertools.combinations(range(len(self.names)), 2):
            a, b = self.standardized[list(pair)]
            basis = np.stack([a**0, a, b, a * b])
            gram, products = basis @ basis.T / len(a), basis @ self.standardized.T / len(a)
            if np.linalg.det(gram) < 1e-10:  # as for two levels of one factor
                continue
            coef = np.linalg.solve(gram, products)
            is_close = (1 - (coef * products).sum(0) < self.steps**2 + 1e-4) & (abs(coef[3]) > 1e-9)
            if not is_close.any():
                continue
            for j, error in self._match(
                [a, b, a * b], self._compute_residuals([a, b]), is_loose=self.is_long
            ):
                shifts = [
                    "{}"
                    if isinstance(self.names[i], Dummy)
                    else self._format_shift(i, -value / coef[3, j], error / abs(coef[3, j]))
                    for i, value in zip(pair, coef[2:0:-1, j], strict=True)
                ]
                if self.is_long or shifts == ["{}", "{}"]:
                    template = ":".join(text if text == "{}" else f"I({text})" for text in shifts)
                    yield self.names[j], tuple(self.names[i] for i in pair), template
