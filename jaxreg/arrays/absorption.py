"""Validation of `absorb=` and `num_levels=`."""

from typing import Any

import jax
import numpy as np

from jaxreg.arrays.batch import as_array, is_traced
from jaxreg.kernels.grouping import factorize


def as_effect_ids(absorb: Any, num_levels: Any) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Return each set's ids, which run from zero, and its level count."""
    if absorb is None:
        if num_levels is not None:
            raise ValueError(f"num_levels={num_levels!r} requires absorb=; got absorb=None.")
        return (), ()
    is_several = isinstance(absorb, tuple | list) and (not absorb or np.ndim(absorb[0]) > 0)
    arrays = [as_array("absorb", ids, integer=True) for ids in (absorb if is_several else [absorb])]
    counts = [None] * len(arrays) if num_levels is None else np.atleast_1d(num_levels).tolist()
    if len(counts) != len(arrays) or not all(
        c is None or (type(c) is int and c > 0) for c in counts
    ):
        raise ValueError(
            f"num_levels must have a positive integer for each of the {len(arrays)} arrays in "
            f"absorb; got {num_levels!r}."
        )
    pairs = list(map(_validate_ids, arrays, counts))
    return tuple(ids for ids, _ in pairs), tuple(count for _, count in pairs)


def _validate_ids(ids: Any, count: int | None) -> tuple[Any, int]:
    if is_traced(ids):
        if count is None:
            raise ValueError("absorb is traced, so pass num_levels= to fix the number of effects.")
        return ids, count
    with jax.ensure_compile_time_eval():
        low, high = int(ids.min(initial=0)), int(ids.max(initial=0))
    if count is not None and (low < 0 or high >= count):
        raise ValueError(
            f"absorb contains the id {low if low < 0 else high}, but with num_levels={count} ids "
            f"must run from 0 to {count - 1}."
        )
    if low >= 0 and high < 2 * ids.size:
        return ids, count or high + 1
    codes = factorize(np.asarray(ids).ravel())
    return codes.codes.reshape(ids.shape), codes.distinct_count


def name_effect_ids(effects: tuple[Any, ...]) -> dict[str, Any]:
    """Return the arrays by the names that shape errors give them."""
    return {f"absorb[{index}]": ids for index, ids in enumerate(effects)}
