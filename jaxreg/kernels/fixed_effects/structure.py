"""The weight-independent structure of fixed effects: levels, sparsity and connectivity."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import connected_components

from jaxreg.kernels.grouping import group_rows, sum_by

_SAMPLED_LINKS_PER_LEVEL = 16  # usually enough to show that random links connect all levels


class EffectLevels(NamedTuple):
    """One set of fixed effects. Every level has at least one row and belongs to one group.

    With `values`, the set is a slope per level, and has the codes of the earlier set `parent`.
    """

    codes: Int[np.ndarray, " n"]
    group: Int[np.ndarray, " levels"]
    values: Float[np.ndarray, " n"] | None = None
    parent: int | None = None

    @property
    def size(self) -> int:
        return len(self.group)


class CrossPattern(NamedTuple):
    """The CSR pattern of the largest set's levels by all others', with an entry per row and set."""

    order: Int[np.ndarray, " n"] | slice
    indices: Int[np.ndarray, " entries"]
    pointers: Int[np.ndarray, " levels+1"]


class FixedEffectsStructure:
    """The sets of fixed effects and their sparsity pattern, shared by all their projectors.

    A *family* is a set with its slopes. The largest is `eliminated` exactly.
    """

    def __init__(self, sets: Sequence[EffectLevels], group_count: int) -> None:
        self.sets = [levels._replace(codes=np.asarray(levels.codes, np.intp)) for levels in sets]
        self.group_count = group_count
        self.row_group = (
            sets[0].group.take(self.sets[0].codes) if group_count > 1 else np.zeros(1, int)
        )
        self.families = [
            i if levels.parent is None else levels.parent for i, levels in enumerate(sets)
        ]
        largest = np.bincount(self.families, [levels.size for levels in sets]).argmax()
        self.eliminated = [i for i, family in enumerate(self.families) if family == largest]
        self.others = [i for i, family in enumerate(self.families) if family != largest]
        self.offsets = np.cumsum([0, *(sets[i].size for i in self.others)])

    def select_sets(self, indices: Sequence[int]) -> "FixedEffectsStructure":
        """Return the structure of some sets, among which are the parents of all their slopes."""
        sets = [self.sets[i] for i in indices]
        sets = [s if s.parent is None else s._replace(parent=indices.index(s.parent)) for s in sets]
        return FixedEffectsStructure(sets, self.group_count)

    @cached_property
    def cross_pattern(self) -> CrossPattern:
        first, count = self.sets[self.eliminated[0]], len(self.others)
        n = len(first.codes)
        order, starts, _ = group_rows(n, first.codes, first.size, None)
        rows, dtype = (
            slice(None) if order is None else order,
            np.int32 if n * count < 2**31 else np.int64,
        )
        indices = np.empty((n, count), dtype)
        for column, i, offset in zip(indices.T, self.others, self.offsets, strict=False):
            np.add(self.sets[i].codes[rows], offset, out=column, casting="unsafe")
        return CrossPattern(rows, indices.ravel(), (np.append(starts, n) * count).astype(dtype))

    def find_components(
        self, i: int, j: int
    ) -> tuple[Int[np.ndarray, " levels"], Int[np.ndarray, " levels"]]:
        """Label the connected components of the bipartite graph of sets `i` and `j`."""
        first, second = self.sets[i], self.sets[j]
        if first.size < second.size:
            return self.find_components(j, i)[::-1]
        # The levels of `second` that share a level of `first` are linked through one of them.
        anchors = np.empty(first.size, np.intp)
        anchors[first.codes] = second.codes
        labels, count = np.arange(second.size), second.size
        stride = len(first.codes) // (_SAMPLED_LINKS_PER_LEVEL * second.size) | 1
        for rows in (slice(None, None, stride), slice(None))[: 1 + (stride > 1)]:
            if count > len(np.unique(second.group)):
                a, b = labels[anchors].take(first.codes[rows]), labels.take(second.codes[rows])
                is_link = a != b
                links = np.ones(np.count_nonzero(is_link), bool), (a[is_link], b[is_link])
                count, merged = connected_components(scipy.sparse.csr_array(links, (count, count)))
                labels = merged[labels]
        return labels[anchors], labels

    def is_nested(self, i: int, clusters: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " g"]:
        """Return whether, in each group, every level of set `i` lies within one cluster."""
        levels = self.sets[i]
        level_cluster = np.empty(levels.size, clusters.dtype)
        level_cluster[levels.codes] = clusters
        return (
            sum_by(self.row_group, level_cluster.take(levels.codes) != clusters, self.group_count)
            == 0
        )
