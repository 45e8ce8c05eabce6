"""The least-squares algorithm in two stages, written against the `Layout` protocol.

The first stage shifts the columns and solves the normal equations. Groups that fail its accuracy
check go to the second stage, which reorthogonalizes their columns over several passes.
"""

from collections.abc import Callable
from typing import Any, Protocol, cast

import numpy as np
from jaxtyping import Array, Bool

from jaxreg.kernels.covariance.spec import CLUSTER_KINDS, LEVERAGE_POWER
from jaxreg.kernels.least_squares.basis import Basis, OrthogonalBasis, ShiftedBasis
from jaxreg.kernels.least_squares.clusters import ClusteredLayout, sum_cluster_meats
from jaxreg.kernels.least_squares.factorization import Factorization, factor_moments, refine_basis
from jaxreg.kernels.least_squares.meat import (
    WhiteningTransform,
    compute_directions,
    get_meat_function,
)
from jaxreg.kernels.least_squares.moments import (
    Moments,
    compute_moments,
    compute_moments_with_totals,
)
from jaxreg.kernels.least_squares.solution import (
    Solution,
    Support,
    factor_and_finalize,
    finalize_solution,
)
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.tiles import Tile
from jaxreg.runtime.namespace import (
    get_namespace,
)

MAX_ROUNDS = 12


class Reducible(Protocol):
    """Grouped rows that support sums. Per-group inputs and outputs have the group axis first."""

    def sum[P, T](self, per_tile: Callable[[Tile, P], T], params: P) -> T:
        """Sum `per_tile(tile, group_params)` over the tiles of each group."""
        ...


class Layout(Reducible, Protocol):
    """A `Reducible` that also provides the initial basis and the refinement loop."""

    def get_shift(self) -> ShiftedBasis: ...

    def iterate[P, T](
        self, step: Callable[[P], tuple[P, T, Bool[Array, ""]]], state: P
    ) -> tuple[P, T]:
        """Run `state, result, done = step(state)` until done, at most `MAX_ROUNDS` times."""
        ...


class AddressableLayout(Protocol):
    """A layout that can output values per row."""

    def map_rows[P](self, per_row: Callable[[Tile, P], Array], params: P) -> Array | None:
        """Evaluate `per_row`. A compiled layout returns the values; a host layout stores them."""
        ...


def solve_normal_equations(layout: Layout, options: SolveOptions) -> Solution:
    return solve_in_basis(layout, layout.get_shift(), options)


def solve_with_reorthogonalization(layout: Layout, options: SolveOptions) -> Solution:
    return _compute_inference(layout, *orthogonalize(layout, options), options)


def solve_in_basis(layout: Layout, basis: Basis, options: SolveOptions) -> Solution:
    """Fit in a fixed `basis`. With an `OrthogonalBasis`, this is differentiable to any order."""
    sums = _sum_moments(layout, basis, options)
    if options.vcov in (None, "iid") and options.row_function is None:
        return factor_and_finalize(sums, basis, options.for_finalization)
    fit = factor_moments(sums, basis, recomputes_rss=options.vcov in LEVERAGE_POWER)
    return _compute_inference(layout, basis, fit, options)


def orthogonalize(layout: Layout, options: SolveOptions) -> tuple[OrthogonalBasis, Factorization]:
    """Apply `refine_basis`, starting from the identity, until every group is accurate."""

    def step(basis: OrthogonalBasis) -> tuple[OrthogonalBasis, Factorization, Any]:
        refined, fit = refine_basis(_sum_moments(layout, basis, options), basis)
        return refined, fit, fit.is_accurate

    return layout.iterate(step, OrthogonalBasis.identity(layout.get_shift().reference))


def _sum_moments(layout: Reducible, basis: Basis, options: SolveOptions) -> Moments:
    return layout.sum(
        compute_moments_with_totals if options.include_description else compute_moments, basis
    )


def _compute_inference(
    layout: Layout, basis: Basis, fit: Factorization, options: SolveOptions
) -> Solution:
    """Finalize `fit`, with the extra passes for robust covariance and per-row values."""
    transform = WhiteningTransform(basis, fit.whitening, fit.step)
    meat: Any = None
    if options.vcov in CLUSTER_KINDS or options.include_support or options.include_root:
        root, directions = compute_directions(basis, fit.whitening)
        transform = transform._replace(directions=directions)
    if options.vcov in LEVERAGE_POWER:
        meat = layout.sum(get_meat_function(LEVERAGE_POWER[options.vcov]), transform)
    elif options.vcov in CLUSTER_KINDS:
        is_jackknife = options.vcov == "CR3"
        meat = sum_cluster_meats(
            cast(ClusteredLayout, layout), transform, is_jackknife=is_jackknife
        )
    solution = finalize_solution(fit, basis, meat, options.for_finalization)
    if options.include_support:
        solution = solution._replace(support=Support.from_meat(meat))
    if options.include_root:
        solution = solution._replace(root=root)
    if options.row_function is None:
        return solution
    values = cast(AddressableLayout, layout).map_rows(
        options.row_function, transform._replace(estimability_tolerance=fit.estimability_tolerance)
    )
    if values is not None:
        values = get_namespace(values).where(
            cast(Any, layout).expand_to_rows(get_namespace(values).isnan(solution.rss)),
            np.nan,
            values,
        )
    return solution._replace(per_row=values)
