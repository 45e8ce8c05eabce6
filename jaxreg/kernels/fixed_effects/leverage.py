"""The rank of the fixed effects' dummies, and each row's leverage on them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxreg.kernels.fixed_effects.projector import FixedEffectsProjector
from jaxreg.kernels.fixed_effects.schur import SchurSystem
from jaxreg.kernels.fixed_effects.structure import FixedEffectsStructure
from jaxreg.kernels.grouping import sum_by
from jaxreg.kernels.tolerances import get_tolerances
from jaxreg.runtime.threads import map_in_threads

# Limits on an eigendecomposition of the Schur complement, as group count * levels^3.
_MAX_RANK_WORK = 2000**3
_MAX_LEVERAGE_WORK = 5000**3
_MAX_LEVERAGE_PRODUCTS = 2 * 10**10  # rows * levels
_MIN_EIGENVALUE = 1e-11
_CHUNK_VALUES = 1 << 20


def count_other_levels(structure: FixedEffectsStructure) -> int:
    """Return the most levels that any group has outside the eliminated family."""
    groups = [structure.sets[i].group for i in structure.others]
    return int(np.bincount(np.concatenate([np.zeros(0, int), *groups])).max(initial=0))


def compute_rank(
    projector: FixedEffectsProjector, set_indices: Sequence[int]
) -> tuple[Int[np.ndarray, " g"], bool]:
    """Return the per-group rank of some sets, and True if exact or False if an upper bound."""
    structure = projector.structure.select_sets(set_indices)
    sets, group_count = structure.sets, structure.group_count
    counts = [
        sum_by(projector.sets[i].group, projector.totals[i] > 0, group_count).astype(np.int64)
        for i in set_indices
    ]
    is_graph = not structure.others or (len(sets) == 2 and sets[1].values is None)
    if not is_graph and group_count * count_other_levels(structure) ** 3 <= _MAX_RANK_WORK:
        system = FixedEffectsProjector(structure, None).system
        assert system is not None
        rank = (np.linalg.eigvalsh(system.make_scaled_blocks()) > _MIN_EIGENVALUE).sum(1)
        return rank + np.sum([counts[i] for i in structure.eliminated], axis=0), True
    rank = np.sum(counts, axis=0)
    dummies = sorted(
        (i for i, s in enumerate(sets) if s.values is None), key=lambda i: -sets[i].size
    )
    for position, j in enumerate(dummies[1:], 1):
        # Each connected component shared with an earlier set makes one level redundant.
        representatives = [
            np.unique(structure.find_components(i, j)[1], return_index=True)[1]
            for i in dummies[:position]
        ]
        rank -= np.max(
            [
                np.bincount(sets[j].group[levels], minlength=group_count)
                for levels in representatives
            ],
            axis=0,
        )
    return rank, is_graph


def compute_leverage(projector: FixedEffectsProjector) -> Float[np.ndarray, " n"]:
    """Return each row's leverage on the dummies, or zero where it is one.

    Such a row has a zero residual and zero demeaned regressors, so it affects no coefficient.
    """
    structure, leverage = projector.structure, np.zeros(len(projector.sets[0].codes))
    for i in structure.eliminated:
        part = projector.expand_levels(i, projector.inverse_totals[i])
        leverage += part if projector.values[i] is None else part * projector.values[i]
    if structure.others:
        leverage += _compute_schur_leverage(projector)
    leverage *= 1 if projector.weights is None else projector.weights
    if len(projector.sets) == 1:  # a dominant weight also gives a leverage near one
        codes = projector.sets[0].codes
        return np.where((np.bincount(codes) == 1).take(codes), 0, leverage)
    return np.where(leverage > 1 - get_tolerances(np.float64).exclusive_share, 0, leverage)


def whiten_complement(system: SchurSystem) -> tuple[Float[np.ndarray, "levels size"], Any]:
    """Return the whitened vector of each level, and their mean weights in each eliminated level."""
    eigenvalues, vectors = np.linalg.eigh(system.make_scaled_blocks())
    vectors /= np.sqrt(np.where(eigenvalues > _MIN_EIGENVALUE, eigenvalues, np.inf))[:, None]
    root = vectors[system.level_group, system.local_indices] * np.sqrt(system.inverse_diagonal)
    return root, scipy.sparse.diags_array(system.inverse_totals[:, 0]) @ system.cross


def _compute_schur_leverage(projector: FixedEffectsProjector) -> Float[np.ndarray, " n"]:
    """Return each row's squared norm in the other sets, after the eliminated ones, whitened."""
    structure, system, n = projector.structure, projector.system, len(projector.sets[0].codes)
    assert system is not None
    size = count_other_levels(structure)
    if structure.group_count * size**3 > _MAX_LEVERAGE_WORK or n * size > _MAX_LEVERAGE_PRODUCTS:
        raise ValueError(
            f"Leverages, which HC2, HC3 and influence need, are too costly for {n:,} rows and "
            f"{size:,} levels outside the largest set of fixed effects; the limits are 5,000 "
            f'levels and {_MAX_LEVERAGE_PRODUCTS:,} rows times levels. Use vcov="HC1" or cluster=.'
        )
    root, means = whiten_complement(system)
    first = structure.sets[structure.eliminated[0]]
    order, result = np.arange(n)[structure.cross_pattern.order], np.empty(n)

    def scale_rows(i: int, rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return vectors if projector.values[i] is None else vectors * projector.values[i][rows, None]

    def compute_chunk(rows: np.ndarray) -> None:
        levels, indices = np.unique(first.codes[rows], return_inverse=True)
        vectors = np.zeros((len(rows), size))
        for i, offset in zip(structure.others, structure.offsets, strict=False):
            vectors += scale_rows(i, rows, root[offset + structure.sets[i].codes[rows]])
        for position, i in enumerate(structure.eliminated):
            vectors -= scale_rows(i, rows, (means[position * first.size + levels] @ root)[indices])
        result[rows] = np.vecdot(vectors, vectors)

    list(map_in_threads(compute_chunk, np.array_split(order, -(-n * size // _CHUNK_VALUES))))
    return result
