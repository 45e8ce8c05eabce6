"""The meat of clustered errors, and what deleting a cluster does to a fit.

In whitened coordinates, with a cluster's Gram matrix H and score s, deleting the cluster changes
the coefficients by `-inv(I - H) @ s`. CR3 sums the outer products of these changes. An eigenvector
of H with eigenvalue 1 is a direction that no other cluster identifies, so a coefficient with a
component along it has no standard error.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.least_squares.meat import (
    WhiteningTransform,
    compute_share_columns,
    whiten_columns,
    whiten_tile,
)
from jaxreg.kernels.least_squares.moments import mask_nonfinite, uses_fused_loop
from jaxreg.kernels.linalg import factor_ldl, map_over_groups
from jaxreg.kernels.reductions import combine_columns, sum_outer_products, sum_terms
from jaxreg.kernels.tiles import Tile
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import (
    einsum,
    get_namespace,
    jit_portable,
    stop_gradient,
)

# The trace of H bounds its eigenvalues, so only a cluster above this can have one near 1.
MIN_CHECKED_LEVERAGE = 0.95


class ClusterMeat(NamedTuple):
    scores: Float[Array, "*g k k"]  # the sum of the outer products of the clusters' scores
    cluster_count: Int[Array, "*g"]
    concentration: Float[Array, "*g k"]  # see `covariance/reference.py`
    exclusive_share: Float[Array, "*g k"]  # of each direction, identified by one cluster alone


class Clusters(Protocol):
    """The `c` clusters of all groups in one clustering, as NumPy or JAX arrays."""

    sums: Float[Any, "values c"]  # of the values per row

    def delete_selected(
        self, is_selected: Bool[Any, " c"], transform: WhiteningTransform, max_per_group: int | None
    ) -> Float[Any, "2k c"]:
        """Return `delete_clusters` of the selected clusters, and zeros for the others."""
        ...

    def sum_by_group(self, values: Float[Any, "3k c"]) -> ClusterMeat:
        """Sum `compute_cluster_meat` by group, with the clusters' `values` as rows."""
        ...


class ClusteredLayout(Protocol):
    """A layout with cluster ids."""

    def sum_by_cluster[P](
        self, per_row: Callable[[Tile, P], Array], params: P
    ) -> Iterable[Clusters]:
        """Sum `per_row`, `(t, values, r)`, for each entry of `list_cluster_combinations`."""
        ...


def sum_cluster_meats(
    layout: ClusteredLayout, transform: WhiteningTransform, *, is_jackknife: bool
) -> list[ClusterMeat]:
    """Return the meat of each clustering. `transform` must have `directions`."""
    k, meats = transform.whitening.shape[1], []
    for index, clusters in enumerate(layout.sum_by_cluster(_compute_row_terms, transform)):
        sums, xp = clusters.sums, clusters.sums.__array_namespace__()
        if index == 2:  # an intersection lies within a cluster that is already checked
            deletions = xp.zeros_like(sums[: 2 * k])
        elif is_jackknife:
            deletions = clusters.delete_selected(sums[-1] > 0, transform, None)
        else:
            max_count = int(k / MIN_CHECKED_LEVERAGE) + 1
            is_selected = sums[-1] > MIN_CHECKED_LEVERAGE
            deletions = clusters.delete_selected(is_selected, transform, max_count)
        scores = deletions[:k] if is_jackknife else sums[:k]
        meats.append(clusters.sum_by_group(xp.concat([scores, sums[k:-1], deletions[k:]])))
    return meats


def _compute_row_terms(tile: Tile, transform: WhiteningTransform) -> Float[Array, "t 2k+1 r"]:
    """Return each row's scores, its shares of the coefficients' variances, and its leverage."""
    tile, _ = mask_nonfinite(tile, transform.basis)
    xp = get_namespace(tile.Y)
    assert transform.directions is not None
    if uses_fused_loop(tile, transform.basis):
        q, residual = whiten_columns(tile, transform)
        scores = [column * tile.apply_weights(residual) for column in q]
        leverage = tile.apply_weights(sum_terms([column * column for column in q]))
        shares = compute_share_columns(tile, q, transform.directions)
        return xp.stack([*scores, *shares, leverage]).swapaxes(0, 1)
    Q, residuals = whiten_tile(tile, transform)
    terms = (
        Q * residuals,
        combine_columns(transform.directions, Q) ** 2,
        einsum("tir,tir->tr", Q, Q)[:, None],
    )
    return tile.apply_weights(xp.concatenate(terms, axis=1))


def compute_whitened_gram(tile: Tile, transform: WhiteningTransform) -> Float[Array, "t k k+1"]:
    """Return `[H, s]` of each tile."""
    tile, _ = mask_nonfinite(tile, transform.basis)
    columns = get_namespace(tile.Y).concatenate(whiten_tile(tile, transform), axis=1)
    return sum_outer_products(columns, tile.weights)[:, :-1]


@jit_portable
def delete_clusters(
    grams: Float[Array, "c k k+1"], directions: Float[Array, "c k k"]
) -> Float[Array, "c 2k"]:
    """Return `pinv(I - H) @ s`, then each direction's squared norm in the null space of `I - H`.

    Tikhonov regularization gives both without a rank decision: powers of `shift * inv(I - H +
    shift * I)` converge to the projector on the null space.
    """
    xp, k, shift = get_namespace(grams), grams.shape[1], get_tolerances(grams.dtype).cluster_shift

    def delete_cluster(gram: Array, directions: Array) -> Array:
        shifted = (1 + shift) * xp.eye(k, dtype=gram.dtype) - gram[..., :k]
        unit_upper, inverse_pivots = factor_ldl(
            shifted, xp.zeros_like(shifted[..., 0]), unroll=False
        )
        projector = (unit_upper * (shift * inverse_pivots)[..., None, :]) @ unit_upper.mT
        change = regularized = projector @ gram[..., k:] / shift
        for _ in range(4):  # a Neumann series, which removes the regularization's bias
            change = regularized + projector @ change
        return xp.concatenate(
            [change[..., 0], ((directions @ projector @ projector) ** 2).sum(-1)], axis=-1
        )

    return map_over_groups(delete_cluster, grams, directions, scalar=False)


def compute_cluster_meat(tile: Tile, _: Any) -> ClusterMeat:
    """Sum over a tile whose rows are clusters: their scores, shares and exclusive shares."""
    xp = get_namespace(tile.Y)
    is_cluster = xp.ones_like(tile.Y[:, 0], bool) if tile.weights is None else tile.weights > 0
    scores, shares, exclusive_shares = xp.split(tile.X.mT, 3, axis=1)
    sums = (
        stop_gradient(tile.apply_weights(a).sum(2)) for a in (shares * shares, exclusive_shares)
    )
    return ClusterMeat(
        sum_outer_products(scores, tile.weights),
        is_cluster.sum(1, np.int32),
        *sums,
    )
