"""The validated options of a nonlinear fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from jaxtyping import Float

from jaxreg.arrays.parameters import Parameters
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.nonlinear.loss import TUNING_CONSTANTS, has_known_variance


@dataclass(frozen=True)
class NonlinearOptions:
    """Validated options of a nonlinear fit. `lower` and `upper` follow the parameter order."""

    start: Mapping[str, np.ndarray]
    lower: Float[np.ndarray, " k"]
    upper: Float[np.ndarray, " k"]
    optimizer: Any
    max_steps: int | None
    covariance: CovarianceSpec
    loss: str = "squared"
    loss_scale: float | None = None
    has_sigma: bool = False
    shared: tuple[int, ...] = ()  # parameter indices

    @property
    def estimates_scale(self) -> bool:
        return self.loss in TUNING_CONSTANTS and self.loss_scale is None

    @property
    def has_known_variance(self) -> bool:
        """Whether the standard errors are independent of the residuals."""
        is_known = has_known_variance(self.loss, has_sigma=self.has_sigma)
        return is_known and self.covariance.is_classical

    def __reduce__(self) -> Any:
        """Serialize with cloudpickle, because an optax optimizer consists of closures."""
        return _load_options, (cloudpickle.dumps(vars(self)),)

    @staticmethod
    def from_arguments(
        names: list[str], start: Any, bounds: Any, *other_fields: Any
    ) -> "NonlinearOptions":
        mappings = {}
        for argument, value in (("start", start), ("bounds", bounds)):
            if value is not None and not hasattr(value, "keys"):
                raise TypeError(
                    f"{argument}= takes a dict by parameter name; got {type(value).__name__}."
                )
            mappings[argument] = {} if value is None else dict(value)
            for name in mappings[argument].keys() - set(names):
                raise ValueError(f"{argument}= names {name!r}, but the parameters are {names}.")
        parsed_bounds = Parameters.from_start(dict.fromkeys(names, 0.0), ()).parse_bounds(
            mappings["bounds"]
        )
        # JAX flattens a dict in sorted key order; restore the order of `names`.
        lower, upper = np.array(parsed_bounds, np.float64)[:, np.argsort(np.argsort(names))]
        starts = {name: _parse_start(name, value) for name, value in mappings["start"].items()}
        return NonlinearOptions(starts, lower, upper, *other_fields)

    def broadcast_starts(self, names: list[str], group_count: int) -> Float[np.ndarray, "g k"]:
        """Return each group's starting values; NaN requests an automatic start."""
        for name, value in self.start.items():
            if value.shape not in ((), (group_count,)):
                raise ValueError(
                    f"The start of {name!r} has shape {value.shape}; give one number, or one for "
                    f"each of the {group_count:,} group(s)."
                )
        return np.stack(
            [np.broadcast_to(self.start.get(n, np.nan), group_count) for n in names], axis=1
        )


def _parse_start(name: str, value: Any) -> np.ndarray:
    if np.asarray(value).dtype.kind not in "iuf" or np.isinf(value).any():
        raise TypeError(f"The start of {name!r} must be a number that is finite, not {value!r}.")
    return np.array(value, np.float64)


def _load_options(pickled: bytes) -> NonlinearOptions:
    return NonlinearOptions(**cloudpickle.loads(pickled))
