"""Which rows with an infinite input, such as `log(0)`, a nonlinear model can use."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.data.sample import Sample
from jaxreg.data.selection import DroppedRows
from jaxreg.formula.curve import Expression
from jaxreg.results.nonlinear_predictor import CurveRows


def drop_undefined_rows(
    rows: CurveRows, estimate: Callable[[Sample], Float[np.ndarray, "g k"]]
) -> Sample:
    """Return the sample without the rows where the model is not finite.

    If that depends on the sign of a parameter, as in `exp(b * log(0))`, the parameters that
    `estimate` finds for the other rows decide.
    """
    sample, curve = rows.sample, rows.curve
    if not isinstance(curve, Expression):
        return sample
    is_infinite = [np.isinf(column) & sample.keep for column in rows.x.per_tile]
    if not len(suspects := np.flatnonzero(np.any(is_infinite, axis=0))):
        return sample
    columns, k = [column[suspects] for column in rows.x.per_tile], len(curve.names)
    probes = np.linspace(0.6, 0.9, k) * (1 - 2 * np.eye(k + 1, k))
    values = np.array(
        [
            [curve.evaluate_rows(size * theta, columns) for theta in probes]
            for size in (1e-3, 1, 1e3)
        ]
    )

    def drop_rows(mask: Bool[np.ndarray, " suspects"]) -> Sample:
        is_dropped = np.zeros(len(sample.keep), bool)
        is_dropped[suspects[mask]] = True
        pairs = zip(curve.inputs, is_infinite, strict=False)
        terms = [factor.text for factor, infinite in pairs if infinite[suspects[mask]].any()]
        count = int(mask.sum())
        return sample.drop_rows(is_dropped, DroppedRows(0, 0, count, tuple(terms), -count))

    is_undefined = ~np.isfinite(values).any((0, 1))
    is_unsure = np.isinf(values[0]).any(0) | ~np.isfinite(values[0]).any(0)
    if (is_unsure & ~is_undefined).any() and is_unsure.sum() < sample.dropped.kept:
        theta = estimate(drop_rows(is_unsure))[sample.row_groups[suspects]]
        is_undefined |= is_unsure & ~np.isfinite(curve.evaluate_rows(theta.T, columns))
    return drop_rows(is_undefined) if is_undefined.any() else sample
