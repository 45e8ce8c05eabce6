"""The likelihoods of generalized linear models, as portable functions of the linear index."""

__lazy_modules__ = ["jax.scipy.special", "scipy.special"]

from dataclasses import dataclass
from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special

from jaxreg.runtime.namespace import clip, get_namespace


def _get_special(array: Any) -> Any:
    return scipy.special if get_namespace(array) is np else jax.scipy.special


def _limit_exponent(index: Any) -> Any:
    """Clip `index` so that its exponential, and the square of that, are normal numbers."""
    limit = float(np.log(np.finfo(index.dtype).max)) * 0.45
    return clip(index, -limit, limit)


@dataclass(frozen=True)
class Family:
    """The Poisson likelihood with a log link, which the other families override."""

    name: str = "poisson"
    domain: str = "not negative"
    has_dispersion: bool = False  # whether the classical covariance estimates a scale

    def is_valid(self, y: Any) -> Any:
        return y >= 0

    def compute_mean(self, index: Any) -> Any:
        return get_namespace(index).exp(index)

    def compute_mean_slope(self, index: Any) -> Any:
        return self.compute_mean(index)

    def compute_index(self, mean: Any) -> Any:
        return get_namespace(mean).log(mean)

    def compute_start(self, y: Any, average: Any) -> Any:
        return self.compute_index((y + get_namespace(y).where(average > 0, average, 1)) / 2)

    def compute_loss(self, y: Any, index: Any) -> Any:
        """Return minus the log likelihood, without its terms in `y` alone."""
        return self.compute_mean(_limit_exponent(index)) - y * index

    def compute_saturated_loss(self, y: Any) -> Any:
        return y - y * get_namespace(y).log(get_namespace(y).where(y > 0, y, 1))

    def compute_normalizer(self, y: Any, weights: Any, dispersion: Any) -> Any:
        """Return the log likelihood's terms that `-weights * loss / dispersion` leaves out."""
        return -weights * scipy.special.gammaln(y + 1)

    def compute_half_deviance(self, y: Any, index: Any) -> Any:
        """Return the loss less the saturated loss, without their cancellation."""
        xp = get_namespace(y)
        log_ratio = _limit_exponent(index - xp.log(xp.where(y > 0, y, 1)))
        return xp.where(y > 0, y * (xp.expm1(log_ratio) - log_ratio), xp.exp(log_ratio))

    def compute_derivatives(
        self, y: Any, index: Any, *, is_expected: bool = False
    ) -> tuple[Any, Any]:
        """Return the score and the observed or expected information, per unit of weight."""
        mean = self.compute_mean(_limit_exponent(index))
        return y - mean, mean

    def find_boundary_rows(self, y: Any, index: Any, average: Any, tolerance: float) -> Any:
        """Return the rows whose mean has nearly reached an outcome at the end of its range."""
        xp = get_namespace(y)
        return (y == 0) & (index < xp.log(tolerance * xp.where(average > 0, average, 1)))

    def list_boundaries(self) -> tuple[int, ...]:
        return (0,)


@dataclass(frozen=True)
class Gamma(Family):
    def is_valid(self, y: Any) -> Any:
        return y > 0

    def compute_loss(self, y: Any, index: Any) -> Any:
        return y * self.compute_mean(-_limit_exponent(index)) + index

    def compute_saturated_loss(self, y: Any) -> Any:
        return 1 + self.compute_index(y)

    def compute_half_deviance(self, y: Any, index: Any) -> Any:
        log_ratio = self.compute_index(y) - index
        return get_namespace(y).expm1(log_ratio) - log_ratio

    def compute_normalizer(self, y: Any, weights: Any, dispersion: Any) -> Any:
        shape = weights / dispersion
        return shape * np.log(shape * y) - np.log(y) - scipy.special.gammaln(shape)

    def compute_derivatives(
        self, y: Any, index: Any, *, is_expected: bool = False
    ) -> tuple[Any, Any]:
        ratio = y * self.compute_mean(-_limit_exponent(index))
        return ratio - 1, get_namespace(y).ones_like(ratio) if is_expected else ratio

    def list_boundaries(self) -> tuple[int, ...]:
        return ()


@dataclass(frozen=True)
class Logit(Family):
    def is_valid(self, y: Any) -> Any:
        return (y >= 0) & (y <= 1)

    def compute_mean(self, index: Any) -> Any:
        return _get_special(index).expit(index)

    def compute_mean_slope(self, index: Any) -> Any:
        return self.compute_mean(index) * self.compute_mean(-index)

    def compute_index(self, mean: Any) -> Any:
        return _get_special(mean).logit(mean)

    def compute_start(self, y: Any, average: Any) -> Any:
        return self.compute_index((y + 0.5) / 2)

    def compute_loss(self, y: Any, index: Any) -> Any:
        xp = get_namespace(index)
        if xp is not np:  # this form has the right derivative at zero
            return xp.logaddexp(0, index) - y * index
        return np.log1p(np.exp(-abs(index))) + (np.maximum(index, 0) - y * index)

    def compute_saturated_loss(self, y: Any) -> Any:
        xp = get_namespace(y)
        if xp is np and not (y * (1 - y)).any():
            return np.zeros_like(y)
        return -sum(p * xp.log(xp.where(p > 0, p, 1)) for p in (y, 1 - y))

    def compute_normalizer(self, y: Any, weights: Any, dispersion: Any) -> Any:
        """Return the log of the binomial coefficient, where the weights count trials."""
        if not (y * (1 - y)).any():
            return np.zeros_like(y)
        return -np.log1p(weights) - scipy.special.betaln(weights * y + 1, weights * (1 - y) + 1)

    def compute_half_deviance(self, y: Any, index: Any) -> Any:
        return self.compute_loss(y, index) - self.compute_saturated_loss(y)

    def compute_derivatives(
        self, y: Any, index: Any, *, is_expected: bool = False
    ) -> tuple[Any, Any]:
        odds = get_namespace(index).exp(_limit_exponent(index))
        complement = 1 / (1 + odds)
        mean = odds * complement
        return y * complement - (1 - y) * mean, mean * complement

    def find_boundary_rows(self, y: Any, index: Any, average: Any, tolerance: float) -> Any:
        limit = float(self.compute_index(np.float64(tolerance)))
        return (y == 0) & (index < limit) | (y == 1) & (index > -limit)

    def list_boundaries(self) -> tuple[int, ...]:
        return 0, 1


@dataclass(frozen=True)
class Probit(Logit):
    def compute_mean(self, index: Any) -> Any:
        return _get_special(index).ndtr(index)

    def compute_mean_slope(self, index: Any) -> Any:
        return get_namespace(index).exp(-index * index / 2) / (2 * np.pi) ** 0.5

    def compute_index(self, mean: Any) -> Any:
        return _get_special(mean).ndtri(mean)

    def compute_loss(self, y: Any, index: Any) -> Any:
        log_ndtr = _get_special(index).log_ndtr
        return -y * log_ndtr(index) - (1 - y) * log_ndtr(-index)

    def compute_derivatives(
        self, y: Any, index: Any, *, is_expected: bool = False
    ) -> tuple[Any, Any]:
        xp, log_ndtr = get_namespace(index), _get_special(index).log_ndtr
        log_density = -index * index / 2 - float(np.log(2 * np.pi)) / 2
        # The inverse Mills ratios.
        up, down = (xp.exp(_limit_exponent(log_density - log_ndtr(x))) for x in (index, -index))
        observed = y * up * (up + index) + (1 - y) * down * (down - index)
        return y * up - (1 - y) * down, up * down if is_expected else observed


FAMILIES = {
    family.name: family
    for family in (
        Family(),
        Logit("logit", "between 0 and 1"),
        Probit("probit", "between 0 and 1"),
        Gamma("gamma", "positive", has_dispersion=True),
    )
}


def parse_family(family: object) -> Family:
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(FAMILIES)}; got {family!r}.")
    return FAMILIES[family]
