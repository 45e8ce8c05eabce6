"""The sums of the wild bootstrap when fixed effects span the clusters.

Flipping a cluster's residuals leaves them orthogonal only to the effects nested in it. The others
are solved again for each draw, from sums by level and cluster, without a pass over the rows.
"""

from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float

from jaxreg.data.sample import Sample
from jaxreg.data.within import make_projector
from jaxreg.kernels import resampling
from jaxreg.kernels.grouping import make_indicator
from jaxreg.postestimation.bootstrap.units import WhitenedUnits
from jaxreg.runtime.progress import Progress
from jaxreg.runtime.threads import map_in_threads


def draw_with_effects(
    sample: Sample, whitened: WhitenedUnits, reps: int, seed: int, progress: Progress
) -> Float[np.ndarray, "5 g k reps"]:
    """Return the `numerator` and then the `denominator` of a `WildBootstrap`."""
    units, projector, (*regressors, residuals) = (
        whitened.units,
        make_projector(sample),
        whitened.values,
    )
    unit_count, group_count = len(units.bounds) - 1, len(units.sizes)
    row_units = np.arange(unit_count).repeat(np.diff(units.bounds))
    unit_groups = np.arange(group_count).repeat(units.sizes)
    group_sums = make_indicator(unit_groups, group_count)
    sqrt_weights = np.sqrt(np.broadcast_to(sample.row_weights, len(sample.keep))[units.rows])

    kept_indices = (sample.keep.cumsum() - 1)[units.rows]

    def tabulate(column: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        """Return the products of `column` with the regressors and with the dummies, by unit."""
        tables = [
            scipy.sparse.csr_array(
                (
                    column * sqrt_weights * (1 if values is None else values[kept_indices]),
                    (levels.codes[kept_indices], row_units),
                ),
                (levels.size, unit_count),
            )
            for levels, values in zip(projector.sets, projector.values, strict=True)
        ]
        return np.stack([np.bincount(row_units, column * q) for q in regressors]), tables

    def project(
        products: tuple[np.ndarray, list[Any]], signs: np.ndarray
    ) -> tuple[list[Any], list[Any]]:
        """Regress a column with flipped `signs` on the regressors and on the dummies."""
        coef = [group_sums @ (row[:, None] * signs) for row in products[0]]
        return coef, projector.solve_effects([table @ signs for table in products[1]])

    residual_products, term_products = tabulate(residuals), []
    for direction in whitened.root.swapaxes(0, 1):
        loadings = np.einsum("nk,kn->n", direction[unit_groups[row_units]], whitened.values[:-1])
        term_scores = [
            np.bincount(row_units, loadings * column) for column in (residuals, loadings)
        ]
        term_products.append((tabulate(loadings), term_scores))

    def draw_batch(batch: tuple[np.random.Generator, int]) -> np.ndarray:
        signs = np.ascontiguousarray(resampling.draw_signs(batch[0], units.sizes, batch[1]).T)
        residual_fit, sums = project(residual_products, signs), []
        for products, term_scores in term_products:
            # The restricted residuals are the residuals plus `shift` times the term's loadings.
            numerators, scores = [], []
            for unit_scores, (coef, effects) in zip(
                term_scores, (residual_fit, project(products, signs)), strict=True
            ):
                score = unit_scores[:, None] * signs
                numerators.append(group_sums @ score)
                for row, values in zip(products[0], coef, strict=True):
                    score -= row[:, None] * values[unit_groups]
                for table, values in zip(products[1], effects, strict=True):
                    score -= table.T @ values
                scores.append(score)
            a, b = scores
            sums.append([*numerators, *(group_sums @ part for part in (a * a, 2 * a * b, b * b))])
        progress.advance(batch[1] * group_count)
        return np.array(sums).transpose(1, 2, 0, 3)

    batches = resampling.make_seeded_batches(
        reps, resampling.get_batch_size(unit_count), seed, 0, 0
    )
    return np.concatenate(list(map_in_threads(draw_batch, batches)), axis=3)
