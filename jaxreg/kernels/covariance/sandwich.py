"""The sandwich covariance and its small-sample corrections, for every estimator and layout."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from jaxtyping import Float, Int

from jaxreg.kernels.covariance.spec import CLUSTER_KINDS
from jaxreg.kernels.linalg import symmetrize


class ScoreSum(NamedTuple):
    """The meat of a sandwich: the sum of the outer products of independent units' scores."""

    matrix: Float[Any, "*g k k"]
    unit_count: Int[Any, "*g"]  # rows, clusters or periods


def list_cluster_combinations[T](keys: Sequence[T]) -> list[tuple[T, ...]]:
    """Return each key as a 1-tuple and, for two-way clustering, the pair for their intersection."""
    return [(key,) for key in keys] + [tuple(keys)] * (len(keys) == 2)


def compute_covariance(
    kind: str,
    bread_root: Float[Any, "*#g k k"] | None,
    meats: Sequence[ScoreSum],
    row_count: Int[Any, "*g"],
    residual_df: Int[Any, "*g"] | None,
    nested_rank: Any = 0,
) -> tuple[Float[Any, "*g k k"], Int[Any, "*g"] | None]:
    """Return the sandwich covariance, and its conventional degrees of freedom.

    Args:
        kind: A `CovarianceSpec.kind`, which selects the small-sample correction.
        bread_root: The linear map from the scores' basis to the estimates; None for the identity.
        meats: One meat, or one per entry of `list_cluster_combinations`. NumPy or JAX arrays.
        row_count: The number of rows in each group.
        residual_df: The residual degrees of freedom. If None, no correction is applied and the
            returned degrees of freedom are None.
        nested_rank: The rank of the fixed effects nested in clusters, which CR1 does not count.
    """
    xp, dtype, df = meats[0].matrix.__array_namespace__(), meats[0].matrix.dtype, residual_df

    def divide(numerator: Any, denominator: Any) -> Any:
        return numerator.astype(dtype) / xp.maximum(denominator, 1).astype(dtype)

    terms: list[Any] = []
    # Two-way clustering is inclusion-exclusion: add both meats and subtract their intersection's.
    for sign, (matrix, unit_count) in zip((1, 1, -1), meats, strict=False):
        factor = None
        if residual_df is not None and kind in CLUSTER_KINDS:
            factor = (
                divide(unit_count - 1, unit_count)
                if kind == "CR3"
                else divide(unit_count, unit_count - 1)
                * divide(row_count - 1, residual_df + nested_rank)
            )
            df = xp.minimum(df, unit_count - 1) if terms else unit_count - 1
        elif residual_df is not None and kind == "HC1":
            factor = divide(row_count, residual_df)
        elif residual_df is not None and kind == "NW":
            df = xp.where(unit_count < row_count, unit_count - 1, df)  # panel: periods - 1
        if factor is not None:
            matrix = matrix * factor.reshape(factor.shape + (1,) * (matrix.ndim - factor.ndim))
        terms.append(matrix if sign > 0 else -matrix)
    covariance = reduce(add, terms)
    if bread_root is not None:
        covariance = symmetrize((symmetrize(covariance) @ bread_root.mT).mT @ bread_root.mT)
    return covariance, df
