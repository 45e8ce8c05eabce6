"""Robust losses and the Poisson deviance, as functions of a residual. All are portable.

Each loss is scaled to approach the squared residual near zero, and then takes the place of the RSS
in the solver. Its `precision` is `1 / loss_scale**2` for a robust loss and 1 for the Poisson
deviance. A precision of zero gives the squared residual.
"""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.kernels.segments import Segments
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.namespace import get_namespace

# The default `loss_scale` in standard deviations, for 95% efficiency under normal errors.
TUNING_CONSTANTS = {"huber": 1.345, "soft_l1": 1.287, "cauchy": 2.385}
LOSSES = ("squared", *TUNING_CONSTANTS, "poisson")

_MIN_CURVATURE = 1e-4  # keeps a working residual finite


class LossTerms(NamedTuple):
    """A row's loss and half its derivatives, per unit of the row's weight."""

    value: Any
    weight: Any  # the IRLS weight: the first derivative divided by the residual
    curvature: Any


def parse_loss(loss: object, loss_scale: object, *, has_sigma: bool, has_weights: bool) -> str:
    """Validate `loss` and its combination with the other options."""
    if not isinstance(loss, str) or loss not in LOSSES:
        raise ValueError(f"loss must be one of {', '.join(LOSSES)}; got {loss!r}.")
    if loss_scale is not None and loss not in TUNING_CONSTANTS:
        raise ValueError(
            f"loss_scale= requires one of the losses {', '.join(TUNING_CONSTANTS)}; "
            f"got loss={loss!r}."
        )
    if has_sigma and (has_weights or loss == "poisson"):
        other = "weights=" if has_weights else "loss='poisson'"
        raise ValueError(f"sigma= and {other} both set the variance of a row; pass only one.")
    return loss


def check_loss_scale(scale: np.ndarray) -> None:
    if scale.dtype.kind not in "iuf" or not ((scale > 0) & (scale < np.inf)).all():
        raise ValueError(f"loss_scale must be positive and finite; got {scale}.")


def get_default_scale(loss: str, *, has_sigma: bool) -> float | None:
    """Return the scale of `loss`, or None if it needs none or the residuals determine it."""
    return 1.0 if loss == "poisson" else TUNING_CONSTANTS.get(loss) if has_sigma else None


def has_known_variance(loss: str, *, has_sigma: bool) -> bool:
    """Return whether the classical covariance is the bread alone."""
    return loss == "poisson" or (has_sigma and loss == "squared")


def evaluate_loss(loss: str, y: Any, r: Any, weights: Any, precision: Any) -> LossTerms:
    """Evaluate `loss` at the residuals `r`. A robust loss sees them times `sqrt(weights)`."""
    xp = get_namespace(r)
    if loss == "poisson":
        terms = zip(_evaluate_poisson_deviance(y, r), (r * r, 1, 1), strict=True)
        return LossTerms(*(xp.where(precision > 0, a, b) for a, b in terms))
    z = r * r * (precision if weights is None else precision * weights)
    if loss == "cauchy":
        positive, weight = xp.where(z > 0, z, 1), 1 / (1 + z)
        ratio = xp.where(z > 0, xp.log1p(positive) / positive, 1)
        return LossTerms(r * r * ratio, weight, (1 - z) * weight * weight)
    if loss == "soft_l1":
        weight = 1 / xp.sqrt(1 + z)
        return LossTerms(2 * r * r * weight / (1 + weight), weight, weight * weight * weight)
    weight = 1 / xp.sqrt(xp.where(z > 1, z, 1))
    return LossTerms(r * r * weight * (2 - weight), weight, (z <= 1).astype(r.dtype))


def _evaluate_poisson_deviance(y: Any, r: Any) -> LossTerms:
    """Continue the deviance linearly below a tiny mean, so that a descent can start anywhere."""
    xp, mean = get_namespace(r), y - r
    min_ratio = get_tolerances(r.dtype).negligible
    is_feasible, is_positive = (
        mean > xp.maximum(min_ratio * y, np.finfo(r.dtype).tiny ** 0.5),
        y > 0,
    )
    relative = xp.where(is_positive, r / xp.where(is_positive, y, 1), 0)
    log_ratio = xp.log1p(-xp.minimum(relative, 1 - min_ratio))
    shortfall = xp.where(is_feasible, 0, min_ratio * y - mean)
    value = 2 * (xp.maximum(shortfall, 0) / min_ratio - y * log_ratio - r)
    divisor = xp.where(is_feasible, mean, min_ratio * r)
    weight = xp.where(is_feasible | (r > 0), 1 / xp.where(is_feasible | (r > 0), divisor, 1), 0)
    return LossTerms(value, weight, xp.where(is_feasible, y * weight * weight, weight))


def compute_working_factors(
    loss: str,
    y: Float[Any, "t r"],
    r: Float[Any, "t r"],
    weights: Any,
    precision: Float[Any, " g"],
    segments: Segments,
    parameter_count: int,
    *,
    is_classical: bool,
) -> tuple[Float[Any, "t r"], Float[Any, "t r"]]:
    """Return factors of the Jacobian and of `r`, whose regression has the covariance of `loss`.

    The bread of that regression holds the curvature of a robust loss, or the Poisson information.
    A classical covariance takes each group's mean curvature, with the correction of Huber (1981).
    """
    xp = get_namespace(r)
    _, weight, curvature = evaluate_loss(loss, y, r, weights, segments.gather(precision)[:, None])
    if loss == "poisson":
        root = xp.where(weight > 0, xp.sqrt(xp.where(weight > 0, weight, 1)), 0)
        root = xp.where(y < 0, np.nan, root)
        return root, root
    is_used = xp.ones(r.shape, bool) if weights is None else weights > 0

    def sum_rows(values: Any) -> Any:
        return segments.gather(segments.sum(xp.where(is_used, values, 0).sum(1)))[:, None]

    total = sum_rows(curvature)
    if is_classical:
        count = sum_rows(xp.ones_like(r))
        relative_variance = count * sum_rows(curvature * curvature) / (total * total) - 1
        curvature = total / (count + parameter_count * relative_variance) + 0 * r
    else:  # the negative curvatures of the Cauchy loss are spread over the other rows
        curvature = xp.maximum(curvature, 0) * total / sum_rows(xp.maximum(curvature, 0))
    root = xp.sqrt(xp.fmax(curvature, _MIN_CURVATURE))
    return root, weight / root


def estimate_scale(
    r: Float[Any, "t r"], weights: Any, segments: Segments, parameter_count: int
) -> Float[Any, " g"]:
    """Return each group's standard deviation, from the median of its absolute residuals.

    The `parameter_count - 1` smallest are left out, since a robust fit makes them nearly zero.
    """
    xp = get_namespace(r)
    is_used = xp.isfinite(r) if weights is None else xp.isfinite(r) & (weights > 0)
    squares = xp.where(is_used, r, 0) ** 2 * (1 if weights is None else weights)
    squares, counts = xp.where(is_used, squares, np.inf), segments.sum(is_used.sum(1))
    if segments.ids is None:
        ordered, starts = xp.sort(squares).ravel(), np.arange(len(r)) * r.shape[1]
    else:
        ids = xp.where(is_used, segments.ids[:, None], segments.count).ravel()
        ordered = squares.ravel()[xp.lexsort((squares.ravel(), ids))]
        starts = counts.cumsum() - counts
    rank_sum = counts - 1 + xp.minimum(parameter_count - 1, counts - 1)
    middle = xp.take(
        ordered, starts[None] + xp.stack([rank_sum // 2, -(-rank_sum // 2)]), mode="clip"
    )
    is_valid = (counts > 0)[None] & (middle > 0) & (middle < np.inf)
    sizes = xp.where(is_valid, xp.sqrt(xp.where(is_valid, middle, 1)), 0)
    return sizes.mean(0) / NormalDist().inv_cdf(0.75)
