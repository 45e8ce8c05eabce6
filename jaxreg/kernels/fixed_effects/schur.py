"""The Schur complement system that remains after the largest set of effects is eliminated.

Conjugate gradients solve it in up to three phases, each entered only if the last is slow:

1. The complement is applied through the cross-tabulation, with a Jacobi preconditioner. Well
   connected levels converge in about ten steps.
2. The complement is formed, which makes a step far cheaper than a pass over the rows.
3. A sparse factorization becomes the preconditioner. Levels that converge slowly lie along chains
   or bands, and so cause little fill.

Groups share the matrices, but each has its own step size and stopping rule.
"""

__lazy_modules__ = ["scipy.sparse.linalg"]

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jaxtyping import Float, Int
from scipy.sparse.csgraph import minimum_spanning_tree, reverse_cuthill_mckee

from jaxreg.kernels.grouping import make_indicator, rank_within_groups
from jaxreg.runtime import tuning
from jaxreg.runtime.threads import map_in_threads, raise_if_cancelled

MAX_STEPS = 20_000
_TRIAL_STEPS = 4
_MAX_FAST_RATE = 0.05  # of the squared residual per step, to stay in the first phase
_MAX_FAST_STEPS = 24
_STEPS_BEFORE_FACTORING = 60
_SAMPLED_COLUMNS = 64
_MAX_FORMED_RATIO = 8  # the complement's entries, per entry of the cross-tabulation
_MIN_ENTRY_LIMIT = 10**7
_MAX_FACTOR_FLOPS = 2000  # per entry of the complement; as much as that many steps
_DIAGONAL_SHIFT = 1e-11  # makes the singular complement definite

Operator = Callable[[np.ndarray], np.ndarray]


class SchurSystem:
    """The matrix `gram - cross.T @ diag(inverse_totals) @ cross`, which threads can share."""

    def __init__(
        self,
        gram: scipy.sparse.csr_array,
        cross: scipy.sparse.csr_array,
        inverse_totals: Float[np.ndarray, " eliminated"],
        level_group: Int[np.ndarray, " levels"],
        group_count: int,
    ) -> None:
        self.gram, self.cross, self.inverse_totals = gram, cross, inverse_totals[:, None]
        self.level_group, self.group_count = level_group, group_count
        self.diagonal = gram.diagonal()
        self.inverse_diagonal = 1 / np.where(self.diagonal > 0, self.diagonal, np.inf)[:, None]
        self._group_sums, self._lock = make_indicator(level_group, group_count), threading.RLock()

    def _apply_implicitly(self, effects: np.ndarray) -> np.ndarray:
        return self.gram @ effects - self.cross.T @ (self.cross @ effects * self.inverse_totals)

    def _form(self) -> scipy.sparse.csr_array:
        def multiply_rows(rows: slice) -> scipy.sparse.csr_array:
            part = self.cross[rows]
            part.sum_duplicates()
            transposed = part.T.tocsr()
            part.data *= self.inverse_totals[rows, 0].repeat(np.diff(part.indptr))
            return transposed @ part

        size = -(-self.cross.shape[0] // tuning.THREAD_COUNT)
        parts = [slice(start, start + size) for start in range(0, self.cross.shape[0], size)]
        matrix = self.gram
        for product in map_in_threads(multiply_rows, parts, is_cheap=self.cross.nnz < 1 << 16):
            matrix = matrix - product
        return matrix

    @cached_property
    def _matrix(self) -> scipy.sparse.csr_array | None:
        """The complement, or None if a sample of its columns shows that it is too large."""
        size, limit = len(self.diagonal), _MAX_FORMED_RATIO * self.cross.nnz + _MIN_ENTRY_LIMIT
        if size**2 > limit and np.square(np.diff(self.cross.indptr), dtype=float).sum() > limit:
            columns = np.random.default_rng(0).choice(size, _SAMPLED_COLUMNS, replace=False)
            rows = self.cross[:, columns].tocoo().coords
            touched = self.cross[np.unique(rows[0])]
            if (touched[:, columns].T @ touched).nnz * size / _SAMPLED_COLUMNS > limit:
                return None
        return self._form()

    @cached_property
    def _factorization(self) -> Operator | None:
        return None if self._matrix is None else _factor(self._matrix, self.diagonal)

    def solve(
        self, residual: Float[np.ndarray, "levels m"], squared_tolerance: Float[np.ndarray, "g m"]
    ) -> Float[np.ndarray, "levels m"]:
        """Solve for `residual`, until its Jacobi-scaled squared norm is within tolerance."""

        def dot(a: np.ndarray, b: np.ndarray) -> Float[np.ndarray, "g m"]:
            if self.group_count == 1:
                return np.einsum("lm,lm->m", a, b)[None]
            return self._group_sums @ (a * b)

        level_group = slice(None) if self.group_count == 1 else self.level_group
        apply: Operator = self._apply_implicitly
        precondition: Operator | None = None
        solution, direction = np.zeros_like(residual), np.zeros_like(residual)
        norm = product = np.full(squared_tolerance.shape, np.inf)
        is_active, is_implicit = np.ones(norm.shape, bool), True
        for step in range(MAX_STEPS):
            scaled, previous_norm = residual * self.inverse_diagonal, norm
            is_active &= (norm := dot(residual, scaled)) > squared_tolerance
            if not is_active.any():
                break
            raise_if_cancelled()
            is_slow = (is_active & (norm > _MAX_FAST_RATE * previous_norm)).any()
            if is_implicit and (step >= (_TRIAL_STEPS if is_slow else _MAX_FAST_STEPS)):
                with self._lock:
                    apply, is_implicit = apply if self._matrix is None else self._matrix.dot, False
            if step == _STEPS_BEFORE_FACTORING:
                with self._lock:
                    precondition = self._factorization
                product = product if precondition is None else np.full(norm.shape, np.inf)
            scaled = scaled if precondition is None else precondition(residual)
            previous_product, product = (
                product,
                norm if precondition is None else dot(residual, scaled),
            )
            direction = (
                scaled + np.where(is_active, product / previous_product, 0)[level_group] * direction
            )
            change = apply(direction)
            curvature = dot(direction, change)
            # The system is singular: zero curvature means rounding error in its null space.
            is_active &= curvature > 1e-15 * dot(direction, direction * self.diagonal[:, None])
            step_length = np.where(is_active, product / curvature, 0)[level_group]
            solution += step_length * direction
            residual = residual - step_length * change
        return solution

    @cached_property
    def local_indices(self) -> Int[np.ndarray, " levels"]:
        """Each level's index within its group."""
        return rank_within_groups(self.level_group)

    def make_scaled_blocks(self) -> Float[np.ndarray, "g levels levels"]:
        """Return each group's dense complement, scaled by `gram`'s diagonal and zero-padded."""
        matrix, local = self._form().tocoo(), self.local_indices
        scale, (i, j) = np.sqrt(self.inverse_diagonal[:, 0]), matrix.coords
        blocks = np.zeros((self.group_count, local.max() + 1, local.max() + 1))
        blocks[self.level_group[i], local[i], local[j]] = matrix.data * scale[i] * scale[j]
        return blocks


def _factor(matrix: scipy.sparse.csr_array, diagonal: np.ndarray) -> Operator:
    """Return a solver for `matrix` or, if its factor would be too dense, for a sparser one.

    In reverse Cuthill-McKee order, the matrix's envelope bounds the fill in advance.
    """
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
    scaling, size = scipy.sparse.diags_array(scale), len(scale)
    matrix = (scaling @ matrix @ scaling + _DIAGONAL_SHIFT * scipy.sparse.eye_array(size)).tocsr()
    # Levels linked to very many others, such as years, would widen every band, so they go last.
    degrees = np.diff(matrix.indptr)
    is_hub = degrees > max(10 * np.median(degrees), 100)
    (regular,), (hubs,) = np.nonzero(~is_hub), np.nonzero(is_hub)
    order = np.append(regular[reverse_cuthill_mckee(matrix[regular][:, regular], True)], hubs)
    ordered = matrix[order][:, order]
    widths = np.arange(size) - np.minimum.reduceat(ordered.indices, ordered.indptr[:-1])
    flops = np.square(widths[: len(regular)] + len(hubs), dtype=float).sum()
    options: dict[str, Any] = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    if flops <= _MAX_FACTOR_FLOPS * matrix.nnz:
        factors = scipy.sparse.linalg.splu(ordered.tocsc(), "NATURAL", **options)
    else:
        # The diagonal and a heaviest spanning tree: exact on chains, and Jacobi elsewhere.
        links = -abs(scipy.sparse.triu(ordered, 1))
        tree = ordered * (minimum_spanning_tree(links) != 0)
        tree = tree + tree.T
        # Diagonal dominance keeps it definite, whatever the signs of the entries.
        dominant = np.maximum(ordered.diagonal(), abs(tree).sum(1) + _DIAGONAL_SHIFT)
        tree = tree + scipy.sparse.diags_array(dominant)
        factors = scipy.sparse.linalg.splu(tree.tocsc(), "MMD_AT_PLUS_A", **options)

    def solve(residual: np.ndarray) -> np.ndarray:
        result = np.empty_like(residual)
        result[order] = factors.solve((residual * scale[:, None])[order])
        return result * scale[:, None]

    return solve
