"""The CEF as a regression on splines, with knots and interactions chosen from the data.

There is no penalty: shrinkage would bias the average derivative and its confidence interval.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.data.sample import Sample
from jaxreg.estimators.cef.selection import Candidates, SplineSelector, make_full_basis
from jaxreg.formula.expression import Call, Constant, evaluate
from jaxreg.formula.parse import Factor, Term
from jaxreg.formula.transforms import Splines
from jaxreg.kernels.covariance.spec import CovarianceSpec

# Candidate (degree, pieces), simplest first. Each entry's knots are a subset of the last entry's.
_UNIVARIATE_SIZES = [(1, 1), (2, 1), *((3, pieces) for pieces in (1, 2, 3, 4, 6, 8, 12, 24))]
_TENSOR_PRODUCT_SIZES = [(1, 1), (2, 1), (3, 1), (3, 2), (3, 4)]
_GCV_COST = 1.4  # per column; a cost of 1 often selects far too many
_INTERACTION_COST = 3  # per column, plus the logarithm of the number of pairs
_MAX_UNDERSMOOTHED_PIECES = 8  # limit on the pieces that the undersmoothing step may reach
_ROWS_PER_COLUMN = 12
_MAX_COLUMNS = 400
_MAX_SCREENED_COLUMNS = 200  # of interactions, per pass over the rows


def add_splines(
    sample: Sample,
    spec: CovarianceSpec,
    *,
    interactions: bool | None,
    min_pieces: int = 0,
    plain_factors: Collection[Factor] = (),
) -> Sample:
    """Replace numeric factors by splines, of at least `min_pieces` pieces if the rows allow.

    `interactions` adds all pairs of factors or none; None selects them. `plain_factors` stay.
    """
    design = sample.design
    factors = list(dict.fromkeys(factor for term in design.terms for factor in term))
    space = _SplineSpace(sample, [factor for factor in factors if factor not in plain_factors])
    terms = [*([] if sample.effects else [()]), *((factor,) for factor in factors), *design.terms]
    terms = list({frozenset(term): term for term in terms}.values())
    pairs = [
        pair
        for pair in itertools.combinations(factors, 2)
        if set(pair) not in map(set, terms) and set(pair).isdisjoint(plain_factors)
    ]
    if interactions is None:
        terms += _screen_interactions(space, spec, terms, pairs)
    elif interactions:
        terms += pairs
    spline_terms = [space.make_term(term) for term in terms]
    candidates = space.limit_candidates(spline_terms)
    for factor, splines in candidates.items():
        if factor.text.startswith("s"):
            candidates[factor] = [s for s in splines if len(s.breaks) > min_pieces] or splines[-1:]
    full_sample = space.make_sample(spline_terms, candidates)
    full_sample.design.check_size()
    selection = _select_splines(SplineSelector(full_sample, spec, candidates))
    return space.make_sample(spline_terms, {f: [candidates[f][i]] for f, i in selection.items()})


class _SplineSpace:
    """The candidate splines of a sample's numeric factors."""

    def __init__(self, sample: Sample, factors: Sequence[Factor]) -> None:
        design, self.sample = sample.design, sample
        self.max_width = min(np.count_nonzero(sample.keep) / _ROWS_PER_COLUMN, _MAX_COLUMNS)
        columns = {
            factor: np.sort(
                evaluate(factor.node, sample.rows.values, design.bound_calls)[sample.keep]
            )
            for factor in factors
            if factor not in design.categories and not design.get_expansion(factor.node)
        }
        self.columns = {
            factor: x for factor, x in columns.items() if np.count_nonzero(np.diff(x)) > 1
        }
        self.candidates: Candidates = {}

    def make_term(self, term: Term, *, is_tensor: bool = False) -> Term:
        """Replace the numeric factors of `term` by `s(...)` or, if there are several, `t(...)`."""
        is_tensor |= sum(factor in self.columns for factor in term) > 1
        prefix, sizes = ("t", _TENSOR_PRODUCT_SIZES) if is_tensor else ("s", _UNIVARIATE_SIZES)

        def make_factor(factor: Factor) -> Factor:
            spline = Factor(f"{prefix}({factor.text})", Call("bs", (factor.node, Constant(prefix))))
            if spline not in self.candidates:
                self.candidates[spline] = _make_candidates(self.columns[factor], sizes)
            return spline

        return tuple(make_factor(factor) if factor in self.columns else factor for factor in term)

    def make_sample(self, terms: Sequence[Term], candidates: Candidates) -> Sample:
        """Return the sample with `terms`, in bases that span all of `candidates`."""
        design = self.sample.design
        bases = {factor.node: make_full_basis(splines) for factor, splines in candidates.items()}
        bound: Any = {**design.bound_calls, **bases}
        return replace(self.sample, design=replace(design, terms=tuple(terms), bound_calls=bound))

    def limit_candidates(
        self, terms: Sequence[Term], max_count: int = len(_UNIVARIATE_SIZES)
    ) -> Candidates:
        """Return the candidates of `terms`, without the largest if the design would be too wide."""
        factors = [factor for term in terms for factor in term if factor in self.candidates]
        for count in range(max_count, 0, -1):
            candidates = {factor: self.candidates[factor][:count] for factor in factors}
            if sum(self.make_sample(terms, candidates).design.widths) <= self.max_width:
                break
        return candidates


def _screen_interactions(
    space: _SplineSpace, spec: CovarianceSpec, terms: list[Term], pairs: Sequence[Term]
) -> list[Term]:
    """Return the `pairs` whose linear or quadratic product improves a flexible fit of `terms`."""
    design = space.sample.design
    widths = {
        pair: math.prod(design.get_width((factor, factor in design.categories)) for factor in pair)
        for pair in pairs
        if not any(design.get_expansion(factor.node) for factor in pair)
    }
    base_terms = [space.make_term(term) for term in terms]
    spare_width = space.max_width - sum(
        space.make_sample(base_terms, space.limit_candidates(base_terms, 1)).design.widths
    )
    pending = [
        pair
        for pair, width in widths.items()
        if 0 < width <= min(spare_width, _MAX_SCREENED_COLUMNS / 4)
    ]
    cost, base_candidates = (
        _INTERACTION_COST + math.log(len(pending) or 1),
        space.limit_candidates(base_terms, 4),
    )
    accepted: list[Term] = []
    batch_indices = np.cumsum([4 * widths[pair] for pair in pending]) // _MAX_SCREENED_COLUMNS

    def screen_batch(batch: list[Term]) -> None:
        products = {pair: space.make_term(pair, is_tensor=True) for pair in (*accepted, *batch)}
        factors = (f for term in products.values() for f in term if f in space.candidates)
        candidates = {f: space.candidates[f][:2] for f in factors} | base_candidates
        selector = SplineSelector(
            space.make_sample([*base_terms, *products.values()], candidates), spec, candidates
        )
        quadratic = {factor: len(splines) - 1 for factor, splines in candidates.items()}
        linear = quadratic | dict.fromkeys(candidates.keys() - base_candidates.keys(), 0)

        def compute_ratio(pair: Term) -> float:
            """Return the factor by which `pair` lowers the criterion, or 1 if it does not."""
            included, ratios = [*base_terms, *(products[other] for other in accepted)], [1.0]
            for selection in (linear, quadratic):
                old, new = (
                    selector.score(selection, cost, t)
                    for t in (included, [*included, products[pair]])
                )
                if new.rank >= old.rank + widths[pair] and old.criterion > 0:  # it is identified
                    ratios.append(new.criterion / old.criterion)
            return min(ratios)

        ratios = {pair: compute_ratio(pair) for pair in batch}
        for pair in sorted(batch, key=ratios.__getitem__):
            has_room = sum(widths[other] for other in (*accepted, pair)) <= spare_width
            if ratios[pair] < 1 and has_room and compute_ratio(pair) < 1:
                accepted.append(pair)

    for batch_index in np.unique(batch_indices):
        screen_batch(list(itertools.compress(pending, batch_indices == batch_index)))
    return accepted


def _make_candidates(x: Float[np.ndarray, " n"], sizes: list[tuple[int, int]]) -> list[Splines]:
    """Return the candidate splines that the distinct values of the sorted `x` can support.

    Knot placement is a compromise between quantiles, which underfit the tails, and equal spacing,
    which leaves pieces without rows.
    """
    # Extreme outliers fall in the linear extrapolation; a cubic would oscillate to fit each one.
    low, high = x[len(x) // 50], x[-1 - len(x) // 50]
    inliers = x[(x >= low - (high - low) / 2) & (x <= high + (high - low) / 2)]
    x = inliers if np.count_nonzero(np.diff(inliers)) > 1 else x
    candidates, distinct_count = [], int(np.count_nonzero(np.diff(x))) + 1
    interval_count = int(np.clip(len(x) // _ROWS_PER_COLUMN, 1, _MAX_COLUMNS))
    grid_indices = np.arange(interval_count + 1) * (len(x) - 1) // interval_count
    grid = np.unique(x[grid_indices])
    lengths = np.diff(grid) ** 0.6
    max_length = lengths.sum() / sizes[-1][1]
    lengths = np.minimum(lengths, max_length)
    cumulative_lengths = np.append(0, lengths.cumsum())
    for degree, pieces in sizes:
        inner_knots = grid[
            (cumulative_lengths / cumulative_lengths[-1]).searchsorted(
                np.arange(1, pieces) / pieces + 1e-6
            )
        ]
        breaks = tuple(np.unique([x[0], *inner_knots, x[-1]]).tolist())
        # A spline that nearly interpolates a discrete variable oscillates between its values.
        if len(breaks) + degree - 1 <= max(min(distinct_count, 4), distinct_count // 2):
            candidates.append(
                Splines(range(1, len(breaks) + degree - 1), breaks, degree, "straight")
            )
    return list(dict.fromkeys(candidates))


def _select_splines(selector: SplineSelector) -> dict[Factor, int]:
    """Return the index of each factor's spline, chosen by cross-validation, a factor at a time.

    Each factor then moves to its next larger candidate. This undersmoothing trades a little
    variance for the lower bias that confidence intervals require.
    """
    candidates, score = selector.candidates, partial(selector.score, cost=_GCV_COST)
    selection = dict.fromkeys(candidates, 0)
    for factor in [*candidates] * min(len(candidates), 2):
        scores = [score(selection | {factor: i})[:2] for i in range(len(candidates[factor]))]
        selection[factor] = scores.index(min(scores))
    for factor, splines in candidates.items():
        larger = selection | {factor: min(selection[factor] + 1, len(splines) - 1)}
        is_within_limit = len(splines[larger[factor]].breaks) <= _MAX_UNDERSMOOTHED_PIECES + 1
        if is_within_limit and score(larger).deficiency <= score(selection).deficiency:
            selection = larger
    return selection
