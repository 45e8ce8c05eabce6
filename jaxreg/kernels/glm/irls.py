"""Newton's method as iteratively reweighted least squares, on the linear index. It is portable.

The caller supplies the weighted regression, so the terms and fixed effects never appear here.

Under separation the likelihood rises forever as some rows' means tend to a boundary. Such a row is
removed once it is nearly there, and the others then converge. It was separated if the others do not
determine its index; the caller restores any that they do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.kernels.glm.families import Family
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.chunking import map_elementwise
from jaxreg.runtime.namespace import get_namespace, while_loop

MAX_STEPS = 100
_MAX_HALVINGS = 30


class GlmRows(NamedTuple):
    """The rows of a batch. `total` maps values per row to their group's sum, for each row."""

    y: Float[Any, "*n"]
    weights: Any
    offset: Any
    total: Callable[[Any], Any]


class IrlsState(NamedTuple):
    """Per row; a group's values are repeated, or broadcast against its rows."""

    index: Float[Any, "*n"]
    is_removed: Bool[Any, "*n"]
    is_done: Any
    has_started: Any  # False while `index` is not yet a combination of the terms


def compute_working_values(
    family: Family, rows: GlmRows, index: Any, *, is_expected: bool = False
) -> tuple[Any, Any]:
    """Return the outcome and the weights of the regression that is one Newton step."""

    def compute(index: Any, y: Any, weights: Any, offset: Any) -> tuple[Any, Any]:
        score, information = family.compute_derivatives(y, index, is_expected=is_expected)
        # A huge working outcome would cost the regression its digits; the score stays the same.
        floor = get_tolerances(index.dtype).min_information * abs(score)
        information = get_namespace(index).maximum(information, floor)
        return index - offset + score / information, weights * information

    return map_elementwise(compute, index, *rows[:3])


def _compute_average(rows: GlmRows) -> Any:
    weights = rows.weights * get_namespace(rows.y).ones_like(rows.y)
    return rows.total(weights * rows.y) / rows.total(weights)


def initialize_state(family: Family, rows: GlmRows) -> IrlsState:
    xp, index = get_namespace(rows.y), family.compute_start(rows.y, _compute_average(rows))
    return IrlsState(index, xp.zeros(index.shape, bool), xp.zeros(index.shape, bool), np.False_)


def is_small_step(step: Any, index: Any) -> Any:
    """Return whether each row's Newton `step` is negligible. The index has no units."""
    tolerances = get_tolerances(index.dtype)
    return abs(step) <= tolerances.newton_step + tolerances.optimal * abs(index)


def iterate(
    family: Family,
    rows: GlmRows,
    regress: Callable[[Any, Any], Any],
    state: IrlsState,
    max_steps: int,
    *,
    can_remove: bool = True,
) -> IrlsState:
    """Take up to `max_steps` steps. `regress(outcome, weights)` returns the fitted values."""
    xp, average = get_namespace(rows.y), _compute_average(rows)
    tolerances = get_tolerances(rows.y.dtype)

    def take_step(carry: tuple[Any, IrlsState]) -> tuple[Any, IrlsState]:
        count, (index, is_removed, is_done, has_started) = carry
        active = rows._replace(weights=xp.where(is_removed, 0, rows.weights))
        fitted = regress(*compute_working_values(family, active, index))
        step, is_moving = map_elementwise(_get_step, index, fitted, *active[1:3], is_done)
        is_done = xp.broadcast_to(rows.total(is_moving) == 0, index.shape)
        index = index + _shorten_step(family, active, index, step, has_started)
        if can_remove:
            tolerance = tolerances.exclusive_share
            is_at_boundary = family.find_boundary_rows(rows.y, index, average, tolerance)
            is_removed = is_removed | is_at_boundary & ~is_done
        return count + 1, IrlsState(index, is_removed, is_done, np.True_)

    def should_continue(carry: tuple[Any, IrlsState]) -> Any:
        return (carry[0] < max_steps) & ~carry[1].is_done.all()

    return while_loop(xp, should_continue, take_step, (0, state))[1]


def _get_step(index: Any, fitted: Any, weights: Any, offset: Any, is_done: Any) -> tuple[Any, Any]:
    """Return each row's step, and whether it is more than negligible."""
    xp, step = get_namespace(index), fitted + offset - index
    # A failed regression gives NaN, which ends its group. The final one gives the status.
    step = xp.where(xp.isfinite(step) & ~is_done, step, 0)
    # A row of weight zero moves too, since a derivative by that weight needs its index.
    return step, ~is_small_step(step, index) & (weights > 0)


def _shorten_step(family: Family, rows: GlmRows, index: Any, step: Any, has_started: Any) -> Any:
    """Halve each group's `step` until its loss does not rise."""
    xp = get_namespace(index)
    # The information changes by under a factor of two over such a step, so it lowers the loss.
    if xp is np and (not has_started or max(step.max(), -step.min()) < 0.1):
        return step

    def compute_rise(index: Any, step: Any, y: Any, weights: Any) -> Any:
        loss = family.compute_loss(y, index)
        rounding = get_tolerances(index.dtype).negligible * abs(loss)
        return weights * (family.compute_loss(y, index + step) - loss - rounding)

    def find_worse(step: Any) -> Any:
        rises = map_elementwise(compute_rise, index, step, rows.y, rows.weights)
        return (rows.total(rises) > 0) & has_started

    def halve(carry: Any) -> Any:
        step = xp.where(carry[2], carry[1] / 2, carry[1])
        return carry[0] + 1, step, find_worse(step)

    carry = 0, step, find_worse(step)
    return while_loop(xp, lambda carry: (carry[0] < _MAX_HALVINGS) & carry[2].any(), halve, carry)[
        1
    ]
