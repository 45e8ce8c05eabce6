"""Cross-validation of spline designs, from Gram matrices alone.

One pass computes the Gram matrix of the largest design. Every candidate is a subspace of it, so
all are compared without reading the rows again.
"""

import itertools
from collections.abc import Collection
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

from jaxreg.data.problem import LinearProblem
from jaxreg.data.sample import Sample
from jaxreg.data.variables import make_row_slices
from jaxreg.formula.parse import Factor, Term
from jaxreg.formula.transforms import Splines
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.runtime.threads import map_in_threads

Candidates = dict[Factor, list[Splines]]

_FOLD_COUNT = 20


class Score(NamedTuple):
    deficiency: int  # columns minus rank
    criterion: float
    rank: int


class SplineSelector:
    """Scores the designs that select one of each factor's `candidates`, which `sample` spans."""

    def __init__(self, sample: Sample, spec: CovarianceSpec, candidates: Candidates) -> None:
        problem, self.design, self.candidates = (
            LinearProblem.from_sample(sample),
            sample.design,
            candidates,
        )
        self.row_count = np.count_nonzero(sample.keep) - problem.absorbed_rank[0]
        shift = 0 if sample.effects else sample.compute_outcomes()[sample.keep].mean()
        folds = _split_into_folds(sample, spec)
        self.grams = np.stack([_compute_gram_matrix(problem, rows, shift) for rows in folds])
        self.maps = {
            factor: [_compute_basis_map(make_full_basis(splines), spline) for spline in splines]
            for factor, splines in candidates.items()
        }

    def score(
        self, selection: dict[Factor, int], cost: float, terms: Collection[Term] | None = None
    ) -> Score:
        """Score the design of `terms`, or of all. `cost` multiplies the penalty on complexity.

        The criterion is generalized cross-validation (GCV), which counts rows. With dependent
        rows, it is the error on held-out clusters or spans of time, if that is larger.
        """
        blocks = []
        for term, parts in self.design.term_blocks:
            part_maps = [
                self.maps[part[0]][selection[part[0]]]
                if part[0] in self.maps
                else np.eye(self.design.get_width(part))
                for part in parts
            ]
            block = reduce(np.kron, [np.eye(1), *reversed(part_maps)])  # the first varies fastest
            blocks.append(block if terms is None or term in terms else block[:, :0])
        basis_map = scipy.linalg.block_diag(*blocks, 1)
        is_used = basis_map.any(1)
        basis_map = basis_map[is_used]
        grams = basis_map.T @ self.grams[:, is_used][:, :, is_used] @ basis_map
        total = grams.sum(0)
        vector, rank = _solve_least_squares(total)
        rss = max(vector @ total @ vector, 1e-13 * total[-1, -1])
        criterion = rss * (self.row_count / max(self.row_count - cost * rank, 0.5)) ** 2
        if len(grams) > 1:
            vectors = np.stack([_solve_least_squares(total - gram)[0] for gram in grams])
            held_out_rss = np.einsum("fi,fij,fj->", vectors, grams, vectors)
            criterion = max(criterion, rss + cost * (held_out_rss - rss))
        return Score(len(total) - 1 - rank, criterion, rank)


def make_full_basis(candidates: list[Splines]) -> Splines:
    """Return a spline basis whose span contains every one of `candidates`."""
    breaks = tuple(sorted({value for spline in candidates for value in spline.breaks}))
    degree = candidates[-1].degree
    return Splines(range(1, len(breaks) + degree - 1), breaks, degree, "straight")


def _compute_basis_map(full: Splines, candidate: Splines) -> Float[np.ndarray, "full candidate"]:
    """Return the matrix that expresses the columns of `candidate` in the basis `full`."""
    pieces = itertools.pairwise(full.breaks)
    x = np.concatenate([np.linspace(low, high, full.degree + 2) for low, high in pieces])
    return np.linalg.lstsq(full(np, x).T, candidate(np, x).T)[0]


def _split_into_folds(sample: Sample, spec: CovarianceSpec) -> list[Int[np.ndarray, " rows"]]:
    """Return the fitted rows, split by the coarsest clustering or by time if they are dependent."""
    kept = np.flatnonzero(sample.keep)
    if not spec.has_dependent_rows:
        return [kept]
    units = sample.get_units(spec)
    cells = units.partitions[int(units.counts[0].argmin())]
    assert cells is not None
    folds = (
        cells.codes * np.int64(_FOLD_COUNT) // cells.distinct_count
        if spec.is_hac
        else cells.codes % _FOLD_COUNT
    )
    return [kept[folds == fold] for fold in np.unique(folds)]


def _solve_least_squares(
    gram: Float[np.ndarray, "k+1 k+1"],
) -> tuple[Float[np.ndarray, " k+1"], int]:
    """Return `[-coef, 1]` and the rank, by pivoted Cholesky. The outcome is the last column."""
    scale = np.where(gram.diagonal() > 0, gram.diagonal(), np.inf)[:-1] ** -0.5
    cholesky, pivots, rank, _ = scipy.linalg.lapack.dpstrf(
        gram[:-1, :-1] * scale * scale[:, None], tol=1e-10
    )
    vector, used = np.eye(len(gram))[-1], pivots[:rank] - 1
    coef = scipy.linalg.cho_solve(
        (cholesky[:rank, :rank], False), gram[-1, used] * scale[used], check_finite=False
    )
    vector[used] = -scale[used] * coef
    return vector, rank


def _compute_gram_matrix(
    problem: LinearProblem, rows: Int[np.ndarray, " rows"], shift: float
) -> Float[np.ndarray, "k+1 k+1"]:
    """Return the weighted Gram matrix of the regressors and the outcome minus `shift`."""
    weights, width = problem.sample.weights, problem.source.term_count + 1

    def compute_chunk(chunk: slice) -> np.ndarray:
        columns = np.empty((width, chunk.stop - chunk.start))
        problem.source.write(rows[chunk], columns)
        columns[-1] -= shift
        if weights is not None:
            selected: Any = weights[rows[chunk]].astype(np.float64)
            columns *= selected**0.5
        return columns @ columns.T

    grams: Any = map_in_threads(compute_chunk, make_row_slices(len(rows), width))
    return reduce(add, grams)
