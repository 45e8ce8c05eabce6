"""The design matrix of a formula, computed in row chunks and never fully materialized."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.formula.categories import Categories
from jaxreg.formula.expression import Call, Node, evaluate, walk
from jaxreg.formula.limits import MAX_CATEGORICAL, MAX_COLUMNS
from jaxreg.formula.parse import Factor, Term
from jaxreg.formula.transforms import Expansion

# (factor, reduced): reduced-rank coding omits one column that other terms already span.
CodedFactor = tuple[Factor, bool]
# Per-row arrays: the values of each Name and Matches, and the codes of each categorical Factor.
Values = Mapping[Any, Any]


@dataclass(frozen=True, eq=False)
class Design:
    """A formula's terms, with the levels and transforms fitted to the sample."""

    terms: tuple[Term, ...]
    categories: Mapping[Factor, Categories]
    bound_calls: Mapping[Call, Callable[..., Any]]
    has_fixed_effects: bool  # whether fixed effects span the intercept
    can_absorb: bool = True  # as in `ColumnRoles`
    can_group: bool = True

    def get_expansion(self, node: Node) -> Expansion | None:
        transform = self.bound_calls.get(node) if isinstance(node, Call) else None
        return transform if isinstance(transform, Expansion) else None

    def _spans_intercept(self, factor: Factor) -> bool:
        expansion = self.get_expansion(factor.node)
        if factor in self.categories:
            return self.categories[factor].retained is None
        return bool(expansion and expansion.spans_intercept)

    @cached_property
    def term_blocks(self) -> list[tuple[Term, tuple[CodedFactor, ...]]]:
        """The column blocks, each with its term, coded to be structurally full rank.

        A factor that spans the intercept is its reduced-rank coding plus a constant, so a term
        expands into a sum of products. As in patsy and formulaic, each term keeps the products
        that no earlier term spans, merged where possible.
        """
        blocks = []
        spanned: set[frozenset[CodedFactor]] = {frozenset()} if self.has_fixed_effects else set()
        for term in self.terms:
            choices = [
                [(factor, True), None] if self._spans_intercept(factor) else [(factor, False)]
                for factor in term
            ]
            products = [tuple(filter(None, choice)) for choice in itertools.product(*choices)]
            new_products = [product for product in products if frozenset(product) not in spanned]
            spanned.update(map(frozenset, new_products))
            blocks += [(term, product) for product in _merge_products(new_products)]
        return blocks

    @property
    def spans_intercept(self) -> bool:
        """Whether the terms span a constant structurally, independent of the data."""
        return any(all(map(self._spans_intercept, term)) for term in self.terms)

    def get_width(self, part: CodedFactor) -> int:
        factor, reduced = part
        if factor in self.categories:
            return self.categories[factor].get_width(reduced=reduced)
        expansion = self.get_expansion(factor.node)
        return len(expansion.labels) - reduced if expansion else 1

    def _get_part_names(self, part: CodedFactor) -> list[str]:
        factor, reduced = part
        if factor in self.categories:
            return self.categories[factor].get_column_names(factor.text, reduced=reduced)
        if expansion := self.get_expansion(factor.node):
            return [f"{factor.text}[{label}]" for label in expansion.labels[reduced:]]
        return [factor.text]

    @cached_property
    def widths(self) -> list[int]:
        return [math.prod(map(self.get_width, parts)) for _, parts in self.term_blocks]

    def check_size(self) -> None:
        categorical_count = max(
            (sum(map(self._spans_intercept, term)) for term in self.terms), default=0
        )
        if categorical_count > MAX_CATEGORICAL:
            remedy = " Absorb their cells with `| a^b^c`." * self.can_absorb
            raise ValueError(
                f"A term has {categorical_count} categorical factors; "
                f"the limit is {MAX_CATEGORICAL}.{remedy}"
            )
        column_count = sum(self.widths)
        if column_count > MAX_COLUMNS:
            term, _ = self.term_blocks[self.widths.index(max(self.widths))]
            name = ":".join(factor.text for factor in term)
            variable = name.removeprefix("C(").removesuffix(")") if len(term) == 1 else "id"
            raise ValueError(
                f"The design would have {column_count:,} columns, {max(self.widths):,} of them "
                f"from {name}; the limit is {MAX_COLUMNS:,}. Use fewer levels"
                + f", or absorb fixed effects with `| {variable}`" * self.can_absorb
                + ", or fit each group with by=" * self.can_group
                + "."
            )

    @cached_property
    def names(self) -> list[str]:
        names = []
        for _, parts in self.term_blocks:
            # The first factor varies fastest.
            combinations = itertools.product(*map(self._get_part_names, reversed(parts)))
            names += [
                ":".join(reversed(part_names)) if parts else "Intercept"
                for part_names in combinations
            ]
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"Two terms are both named {name!r}; rename the column.")
        return names

    def _compute_part(self, xp: Any, part: CodedFactor, values: Values) -> Any:
        factor, reduced = part
        if factor in self.categories:
            return self.categories[factor].encode(xp, values[factor], reduced=reduced)
        return xp.atleast_2d(evaluate(factor.node, values, self.bound_calls, xp))[reduced:]

    def compute_blocks(
        self, values: Values, xp: Any = np, required_keys: Any = None
    ) -> Iterator[Any]:
        """Yield each block, of shape `(columns, rows)`, or `(1, 1)` for the intercept.

        If `required_keys`, a set of keys of `values`, is given, yield None for each block that
        depends on none of them.
        """
        cache: dict[CodedFactor, Any] = {}
        for (_, parts), width in zip(self.term_blocks, self.widths, strict=True):
            input_keys = (key for factor, _ in parts for key in (factor, *walk(factor.node)))
            if required_keys is not None and required_keys.isdisjoint(input_keys):
                yield None
                continue
            block: Any = np.ones((min(width, 1), 1))
            for index, part in enumerate(parts if width else ()):
                if part not in cache:
                    cache[part] = self._compute_part(xp, part, values)
                block = cache[part][:, None] * block[None] if index else cache[part]
                block = block.reshape(-1, block.shape[-1])
            yield block

    def write(self, values: Values, out: Float[np.ndarray, "k rows"]) -> None:
        """Write the transposed design matrix for `values` into `out`."""
        start = 0
        for block in self.compute_blocks(values):
            out[start : start + len(block)] = block
            start += len(block)


def _merge_products(products: list[tuple[CodedFactor, ...]]) -> list[tuple[CodedFactor, ...]]:
    """Merge pairs that differ by one reduced-rank factor, giving that factor full-rank coding."""
    products = sorted(products, key=len)
    for index, larger in enumerate(products):
        for smaller in products[:index]:
            extra = set(larger) - set(smaller)
            if len(larger) == len(smaller) + 1 and len(extra) == 1 and extra.pop()[1]:
                merged = tuple(
                    (factor, reduced and (factor, reduced) in smaller) for factor, reduced in larger
                )
                remaining = [product for product in products[:index] if product is not smaller]
                return _merge_products(
                    [*_merge_products([*remaining, merged]), *products[index + 1 :]]
                )
    return products
