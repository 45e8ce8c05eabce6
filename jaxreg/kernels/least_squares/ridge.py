"""Ridge regression as weighted least squares, with a row of the identity for each penalty.

The least-squares kernels whiten that design, as a constant. In whitened coordinates the Gram matrix
is the identity, so what follows is a few well-conditioned products that JAX differentiates to any
order. The penalties are weights, so a penalty of zero has a derivative too.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.kernels.least_squares import rowwise
from jaxreg.kernels.least_squares.compiled import fit_dense
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.status import Status
from jaxreg.kernels.tiles import Tile
from jaxreg.kernels.tolerances import get_tolerances

_WHITENING_OPTIONS = SolveOptions(None, row_function=rowwise.whiten_rows, include_root=True)
_RESIDUAL_OPTIONS = SolveOptions(
    None, row_function=rowwise.compute_residuals, skip_first_stage=True
)


class RidgeSolution(NamedTuple):
    coef: Float[Any, "g m k"]
    rss: Float[Any, "g m"]
    loo_mse: Float[Any, "g m"]
    status: Int[Any, "g m"]


class _Whitened(NamedTuple):
    columns: Float[Array, "g p r"]  # orthonormal, or zero if aliased; differentiable
    is_independent: Bool[Array, "g p"]
    status: Int[Array, " g"]


def fit_ridge(tile: Tile, penalty: Float[Array, "#g #k"], *, is_positive: bool) -> RidgeSolution:
    """Fit one problem per tile. `is_positive` promises that no penalty is zero."""
    with jax.default_matmul_precision("highest"):
        (X, Y, weights, penalty), status = _mask_invalid(tile, penalty)
        (group_count, n, k), is_uniform = X.shape, penalty.shape[1] == 1
        penalty = jnp.broadcast_to(penalty, (group_count, k))
        # The coefficients are `basis @ gamma`. The dual basis has a column or two for each row.
        if n * (1 if is_uniform or is_positive else 2) < k:
            dual = _find_dual_basis(X, penalty, is_uniform=is_uniform, is_positive=is_positive)
            basis, regressors, is_used = dual.columns.mT, X @ dual.columns.mT, dual.is_independent
            status = jnp.where(status == Status.OK, dual.status[:, None], status)
        else:
            basis = jnp.broadcast_to(jnp.eye(k, dtype=X.dtype), (group_count, k, k))
            regressors, is_used = X, jnp.ones((1, k), bool)
        design = jnp.concatenate([regressors, basis], axis=1)
        all_weights = jnp.concatenate([weights, penalty], axis=1)
        whitened = _whiten(design, all_weights, is_ill_conditioned=n < k or X.dtype == jnp.float32)
        fit = _solve_whitened(whitened, all_weights, Y)

        def compute_null_space() -> Array:
            """Return the coefficients of each aliased column's residual on the other columns."""
            projections = fit.inverse @ (whitened.columns * all_weights[:, None]) @ design
            null_space = basis - whitened.columns[..., n:].mT @ projections
            return jnp.where((is_used & ~whitened.is_independent)[:, None], null_space, 0)

        coef, errors = fit.coef, fit.residuals / fit.complement[:, None]
        if not is_positive:
            is_singular = (is_used & ~whitened.is_independent).any() | fit.has_unit_leverage.any()
            coef, errors = lax.cond(
                is_singular,
                lambda: _minimize_norm(
                    fit, whitened.columns, compute_null_space(), weights, errors
                ),
                lambda: (coef, errors),
            )
    status = jnp.where(status == Status.OK, whitened.status[:, None], status)
    rss, loo_rss = ((weights[:, None] * a**2).sum(2) for a in (fit.residuals, errors))
    total_weight = weights.sum(1, keepdims=True)
    is_ok, loo_mse = status == Status.OK, loo_rss / jnp.where(total_weight > 0, total_weight, 1)
    return RidgeSolution(
        jnp.where(is_ok[..., None], coef, jnp.nan),
        jnp.where(is_ok, rss, jnp.nan),
        jnp.where(is_ok, loo_mse, jnp.nan),
        status,
    )


def _mask_invalid(tile: Tile, penalty: Array) -> tuple[tuple[Array, ...], Int[Array, "g m"]]:
    """Return `X`, `Y`, the weights and `penalty` with zeros for bad values, and the status."""
    (group_count, _, n), dtype = tile.Y.shape, tile.Y.dtype
    weights = jnp.broadcast_to(
        jnp.ones((), dtype) if tile.weights is None else tile.weights, (group_count, n)
    )
    X = jnp.broadcast_to(tile.X, (group_count, *tile.X.shape[1:]))
    max_value = get_tolerances(dtype).min_sum_of_squares ** -0.5  # its square must not overflow
    is_finite_row, is_finite_outcome = (abs(X) < max_value).all(2), abs(tile.Y) < max_value
    is_valid_weight, is_valid_penalty = ((a >= 0) & (a < jnp.inf) for a in (weights, penalty))
    is_valid_design = (is_valid_weight & (is_finite_row | (weights == 0))).all(
        1
    ) & is_valid_penalty.all(1)
    is_valid = is_valid_design[:, None] & (is_finite_outcome | (weights == 0)[:, None]).all(2)
    status = jnp.where(
        (weights > 0).any(1, keepdims=True), np.int8(Status.OK), np.int8(Status.NO_DATA)
    )
    is_used = is_valid_design[:, None] & is_finite_row & is_finite_outcome.any(1)
    return (
        jnp.where(is_used[..., None], X, 0),
        jnp.where(is_finite_outcome, tile.Y, 0),
        jnp.where(is_used, weights, 0),
        jnp.where(is_valid_penalty, penalty, 1),
    ), jnp.where(is_valid, status, np.int8(Status.INVALID_DATA))


def _whiten(
    design: Float[Array, "g r p"], weights: Float[Array, "g r"], *, is_ill_conditioned: bool = True
) -> _Whitened:
    constant = lax.stop_gradient(Tile(design, jnp.zeros_like(weights)[:, None], weights))
    solution: Any = fit_dense(
        constant, _WHITENING_OPTIONS._replace(skip_first_stage=is_ill_conditioned)
    )
    is_solved = ~jnp.isnan(solution.rss)
    columns, root = (
        jnp.where(is_solved[..., None], a, 0) for a in (solution.per_row, solution.root)
    )
    has_failed = (solution.status == Status.INVALID_DATA) | (
        solution.status == Status.ILL_CONDITIONED
    )
    status = jnp.where(has_failed, solution.status, np.int8(Status.OK))[:, 0]
    return _Whitened(_attach_tangent(columns, design, root), (root != 0).any(1), status)


@jax.custom_jvp
def _attach_tangent(columns: Array, design: Array, root: Array) -> Array:
    """Return `columns`, an accurate `(design @ root).T`, with the derivative of that product."""
    return columns


@_attach_tangent.defjvp
def _attach_tangent_jvp(primals: Any, tangents: Any) -> Any:
    tangent = jnp.einsum("grp,gpq->gqr", tangents[1], primals[2], precision=lax.Precision.HIGHEST)
    return _attach_tangent(*primals), tangent


def _find_dual_basis(
    X: Float[Array, "g n k"], penalty: Float[Array, "g k"], *, is_uniform: bool, is_positive: bool
) -> _Whitened:
    """Return a basis of the span of `X.T / penalty`, in which the coefficients lie.

    The columns without a penalty form a second block, since their scale would be infinite.
    """
    if is_uniform:
        return _whiten(X.mT, jnp.ones_like(penalty))
    is_penalized = (penalty > 0)[..., None]
    scale = jnp.where(penalty > 0, penalty, 1)
    blocks = [jnp.where(is_penalized, X.mT / scale[..., None], 0), jnp.where(is_penalized, 0, X.mT)]
    return _whiten(blocks[0] if is_positive else jnp.concatenate(blocks, axis=2), scale)


class _WhitenedFit(NamedTuple):
    inverse: Float[Array, "g p p"]  # of the Gram matrix
    coef: Float[Array, "g m k"]
    residuals: Float[Array, "g m n"]
    complement: Float[Array, "g n"]  # 1 - leverage; 1 where `has_unit_leverage`
    has_unit_leverage: Bool[Array, "g n"]


def _solve_whitened(
    whitened: _Whitened, all_weights: Float[Array, "g n+k"], Y: Float[Array, "g m n"]
) -> _WhitenedFit:
    Q, n, tolerance = whitened.columns, Y.shape[2], get_tolerances(Y.dtype)
    weighted, weights = Q * all_weights[:, None], all_weights[:, :n]
    identity = jnp.eye(Q.shape[1], dtype=Q.dtype)[None]
    inverse = _invert_near_identity(weighted @ Q.mT + identity * ~whitened.is_independent[:, None])
    # The residuals of the penalty rows are minus the coefficients. The second projection removes
    # the first one's rounding error, which would dominate residuals that are nearly zero.
    residuals = jnp.pad(Y, ((0, 0), (0, 0), (0, Q.shape[2] - n)))
    for _ in range(2):
        residuals -= residuals @ weighted.mT @ inverse @ Q
    solved = inverse @ Q[..., :n]
    leverage = weights * (solved * Q[..., :n]).sum(1)
    complement, min_complement = 1 - leverage, tolerance.negligible
    if n <= 2 * (Q.shape[2] - n):
        # Near interpolation, 1 - h cancels. The hat matrix is a projection, so h (1 - h) is also
        # the sum of the squares of a row's other entries.
        others = jnp.where(np.eye(n, Q.shape[2], dtype=bool)[None], 0, solved.mT @ Q)
        squares = weights * (others**2 * all_weights[:, None]).sum(2)
        complement = jnp.where(leverage > 0.5, squares / jnp.maximum(leverage, 0.5), complement)
        min_complement = tolerance.negligible**1.5
    has_unit_leverage = complement < min_complement
    return _WhitenedFit(
        inverse,
        -residuals[..., n:],
        residuals[..., :n],
        jnp.where(has_unit_leverage, 1, complement),
        has_unit_leverage,
    )


def _invert_near_identity(matrix: Float[Array, "g p p"]) -> Float[Array, "g p p"]:
    """Invert a symmetric `matrix` that is the identity up to the rounding error of whitening."""

    @jax.custom_jvp
    def invert(matrix: Array) -> Array:
        return 2 * jnp.eye(matrix.shape[1], dtype=matrix.dtype)[None] - matrix  # one Newton step

    @invert.defjvp
    def invert_jvp(primals: Any, tangents: Any) -> Any:
        inverse = invert(*primals)
        with jax.default_matmul_precision("highest"):
            return inverse, -inverse @ tangents[0] @ inverse

    return invert(matrix)


def _minimize_norm(
    fit: _WhitenedFit,
    Q: Float[Array, "g p n+k"],
    null_space: Float[Array, "g k p"],
    weights: Float[Array, "g n"],
    errors: Float[Array, "g m n"],
) -> tuple[Float[Array, "g m k"], Float[Array, "g m n"]]:
    """Return the minimum-norm coefficients, and the leave-one-out errors of that solution.

    Without a row of leverage 1, the solution loses its component along the row's influence.
    """
    m, n = fit.residuals.shape[1:]
    vectors = jnp.concatenate([fit.coef, Q[..., n:]], axis=1)
    projected: Any = fit_dense(Tile(null_space, vectors, None), _RESIDUAL_OPTIONS).per_row
    coef, root = projected[:, :m], projected[:, m:]
    influence = root.mT @ fit.inverse @ Q[..., :n]
    squares = jnp.where(fit.has_unit_leverage, weights * (influence**2).sum(1), 1)
    return coef, jnp.where(
        fit.has_unit_leverage[:, None], coef @ influence / squares[:, None], errors
    )
