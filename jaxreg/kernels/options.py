"""Options for the kernels, and their validation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.kernels.shards import UNSHARDED, Shards


class SolveOptions(NamedTuple):
    """Static options of a least-squares solve. Each distinct value is compiled separately."""

    vcov: str | None  # a `CovarianceSpec.kind` other than "NW", or None for no standard errors
    include_description: bool = False  # add the statistics for R-squared and prediction
    include_support: bool = False  # with a sandwich, add what the degrees of freedom need
    row_function: Callable[..., Any] | None = None  # one of the functions in `rowwise`
    include_root: bool = False  # with a second pass, add the matrix that whitens X
    skip_first_stage: bool = False  # for dense problems that mostly fail it; less to compile
    include_linearization: bool = False  # add what derivatives reuse of the factorization
    shards: Shards = UNSHARDED

    @property
    def for_finalization(self) -> "SolveOptions":
        """Only the options that the per-group algebra reads, so that its kernel is shared."""
        return SolveOptions(self.vcov, include_linearization=self.include_linearization)


def parse_quantile_levels(q: Any) -> tuple[float, ...]:
    """Validate `q`, a float or a sequence of floats in (0, 1), and return it as a tuple."""
    levels = np.asarray(q)
    if (
        levels.dtype.kind != "f"
        or levels.ndim > 1
        or not levels.size
        or not ((levels > 0) & (levels < 1)).all()
    ):
        raise ValueError(
            f"q must lie strictly between 0 and 1, or be a list of such values; got q={q!r}."
        )
    return tuple(levels.ravel().tolist())


def parse_slope_scale(scale: Any) -> tuple[bool, bool]:
    """Return whether `scale` makes a slope relative to y, and whether relative to x."""
    if scale not in ("dydx", "eyex", "eydx", "dyex"):
        raise ValueError(f'scale must be "dydx", "eyex", "eydx" or "dyex", not {scale!r}.')
    return scale[0] == "e", scale[2] == "e"
