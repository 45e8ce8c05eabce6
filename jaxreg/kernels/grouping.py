"""Host-side factorization of keys into integer codes, and grouping of rows by code."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse
from jaxtyping import Bool, Float, Int


class Codes(NamedTuple):
    """One integer code per row, numbering the distinct values in sorted order."""

    codes: Int[np.ndarray, " n"]  # -1 where the value is missing
    representative_rows: Int[np.ndarray, " distinct"]  # one row index per distinct value

    @property
    def distinct_count(self) -> int:
        return len(self.representative_rows)

    def find_used(self, keep: Bool[np.ndarray, " n"]) -> Bool[np.ndarray, " distinct"]:
        """Return a mask of the distinct values that occur in the rows selected by `keep`."""
        if keep.all():
            return np.ones(self.distinct_count, bool)
        used = np.zeros(self.distinct_count, bool)
        used[self.codes[keep]] = True
        return used

    def split_by(self, keys: Iterable[Int[np.ndarray, " n"]]) -> "Codes":
        """Return the codes of the distinct combinations of these codes and non-negative `keys`."""
        cells = self
        for key in keys:
            cells = factorize(cells.codes * (np.int64(key.max(initial=0)) + 1) + key)
        return cells


def factorize(keys: Int[np.ndarray, " n"], valid: Bool[np.ndarray, " n"] | None = None) -> Codes:
    """Encode integer `keys` in sorted order. Rows where `valid` is False get the code -1."""
    n = len(keys)
    index_dtype = np.int32 if n < 2**31 else np.int64
    if valid is not None and not valid.all():
        rows = np.flatnonzero(valid)
        valid_codes, codes = factorize(keys[rows]), np.full(n, -1, index_dtype)
        codes[rows] = valid_codes.codes
        return Codes(codes, rows[valid_codes.representative_rows])
    if _is_sorted(keys):
        starts = np.flatnonzero(np.append(n > 0, keys[1:] != keys[:-1]))
        return Codes(
            np.arange(len(starts), dtype=index_dtype).repeat(np.diff(starts, append=n)), starts
        )
    low, high = keys.min(), keys.max()
    if int(high) - int(low) > 4 * n:
        encoded = pa.array(keys).dictionary_encode()  # too sparse for a lookup table, so hash
        ranks = encoded.dictionary.to_numpy().argsort().argsort().astype(index_dtype)
        return factorize(ranks.take(encoded.indices.to_numpy()))
    offsets = (
        keys
        if low == 0 and keys.dtype == np.intp
        else np.subtract(keys, low, dtype=np.intp, casting="unsafe")
    )
    representative_rows: np.ndarray = np.full(int(high) - int(low) + 1, -1, index_dtype)
    representative_rows[offsets] = np.arange(n, dtype=index_dtype)
    is_present = representative_rows >= 0
    codes = (
        offsets.astype(index_dtype)
        if is_present.all()
        else (is_present.cumsum(dtype=index_dtype) - 1).take(offsets)
    )
    return Codes(codes, representative_rows[is_present])


def combine_codes(first: Codes, *others: Codes) -> Codes:
    """Encode the distinct combinations of several `Codes`, in lexicographic order."""
    for other in others:
        pairs = first.codes.astype(np.int64) * other.distinct_count + other.codes
        first = factorize(pairs, (first.codes >= 0) & (other.codes >= 0))
    return first


class Grouping(NamedTuple):
    """Group `g` has the rows `order[starts[g]:][: sizes[g]]`. `order=None` is the identity."""

    order: Int[np.ndarray, " kept"] | None
    starts: Int[np.ndarray, " g"]
    sizes: Int[np.ndarray, " g"]


def group_rows(
    n: int,
    codes: Int[np.ndarray, " n"] | None,
    group_count: int,
    keep: Bool[np.ndarray, " n"] | None,
) -> Grouping:
    """Group the rows selected by `keep` by `codes`. If `codes` is None, they form one group."""
    order = None
    if keep is not None and not keep.all():
        order = np.flatnonzero(keep)
        n, codes = len(order), None if codes is None else codes.take(order)
    if codes is None:
        bounds = np.array([0, n])
    elif _is_sorted(codes):
        bounds = np.append(codes.searchsorted(np.arange(group_count, dtype=codes.dtype)), n)
    else:
        # Converting CSC to CSR is a counting sort: stable, and O(n).
        column_pointers = np.arange(n + 1, dtype=np.int32 if n < 2**31 else np.int64)
        membership = scipy.sparse.csc_array(
            (np.ones(n, bool), codes, column_pointers), (group_count, n)
        ).tocsr()
        bounds = membership.indptr.astype(np.intp)
        order = membership.indices if order is None else order.take(membership.indices)
    return Grouping(order, bounds[:-1], np.diff(bounds))


def rank_within_groups(groups: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Number the items of each group from zero, in their order."""
    order, ranks = groups.argsort(kind="stable"), np.empty(len(groups), np.intp)
    ranks[order] = np.arange(len(groups)) - groups[order].searchsorted(groups[order])
    return ranks


def as_slice(rows: Int[np.ndarray, " n"]) -> Any:
    """Return `rows` as a slice if they are consecutive, which indexes much faster."""
    is_consecutive = (
        len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all()
    )
    return slice(rows[0], rows[-1] + 1) if is_consecutive else rows


def _is_sorted(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def recode(old_codes: Codes, mapping: Int[np.ndarray, " distinct"]) -> Int[np.ndarray, " n"]:
    """Map each code `c` of `old_codes` to `mapping[c]`. The missing code stays -1."""
    if np.array_equal(mapping, np.arange(old_codes.distinct_count)):
        return old_codes.codes
    return np.append(mapping, -1).astype(old_codes.codes.dtype).take(old_codes.codes)


def make_indicator(codes: Int[np.ndarray, " n"], count: int) -> scipy.sparse.csc_array:
    """Return the `(count, n)` matrix that sums the rows of an array by `codes`."""
    n = len(codes)
    return scipy.sparse.csc_array((np.ones(n, np.int8), codes, np.arange(n + 1)), (count, n))


def sum_by(codes: np.ndarray, values: np.ndarray, count: int) -> Float[np.ndarray, " count"]:
    """Sum `values` by `codes`, which range from 0 to `count - 1`."""
    return values.sum(keepdims=True) if count == 1 else np.bincount(codes, values, count)


def make_group_sum(codes: np.ndarray, count: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return `sum_by` for repeated use with `codes`. It is faster if they are sorted."""
    if count > 1 and _is_sorted(codes):
        _, starts, sizes = group_rows(len(codes), codes, count, None)
        if sizes.all():
            return lambda values: np.add.reduceat(values, starts, dtype=np.float64)
    return partial(sum_by, codes.astype(np.intp, copy=False) if count > 1 else codes, count=count)


def multiply_by_group(
    vectors: Float[np.ndarray, "c a"], matrices: Float[np.ndarray, "g a b"], groups: np.ndarray
) -> Float[np.ndarray, "c b"]:
    """Return `vectors[i] @ matrices[groups[i]]`, without gathering whole matrices."""
    if len(matrices) == 1:
        return vectors @ matrices[0]
    result = np.zeros((len(vectors), matrices.shape[2]))
    for column, rows in zip(vectors.T, matrices.swapaxes(0, 1), strict=True):
        result += column[:, None] * rows[groups]
    return result
