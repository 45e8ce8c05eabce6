"""The CEF as levels within bins, with additive controls and fixed effects.

The controls are estimated together with the bins, as in Cattaneo et al. (2024). A control that is
correlated with a binned variable would pick up that variable's effect within a bin, so the
regression also has its deviation from the bin's mean. Predictions set that deviation to zero.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.data.sample import RowValues, Sample
from jaxreg.estimators.cef.auxiliary import wrap_regression
from jaxreg.estimators.cef.cells import fit_cells
from jaxreg.estimators.cef.grid import CELL_FACTOR, CellGrid
from jaxreg.estimators.cef.splines import add_splines
from jaxreg.estimators.least_squares import fit_sample
from jaxreg.formula.categories import Categories, Coding
from jaxreg.formula.design import Values
from jaxreg.formula.expression import Name
from jaxreg.formula.parse import Factor
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.layouts.packer import RowIndex
from jaxreg.results.fit import Fit
from jaxreg.results.predictor import INESTIMABLE_KEY, LinearPredictor, Predictor

_NAME = "CEF by bins"


@dataclass(frozen=True, eq=False)
class BinscatterPredictor(Predictor):
    """The level of a row's bin, plus the controls and the fixed effects of `regression`."""

    sample: Sample
    grid: CellGrid
    deviations: list[Factor]
    regression: Predictor
    theta: Float[np.ndarray, "1 k"]

    has_gaps = True

    def prepare_values(self, values: Values) -> dict[Any, Any]:
        cells = self.grid.locate_rows(values)
        zeros = np.zeros(len(cells[CELL_FACTOR]))
        return {**values, **cells, **{factor.node: zeros for factor in self.deviations}}

    def predict(self, rows: RowValues) -> Float[np.ndarray, " n"]:
        values = self.prepare_values(rows.values)
        return self.regression.predict(replace(rows, values=values)) + values[INESTIMABLE_KEY]

    def compute_mean(self, theta: Float[Array, "k #rows"], values: Values, changed: Any) -> Array:
        def gather_levels(cells: Any) -> Array:
            """Return each cell's level minus the first cell's; they follow any intercept."""
            indices = cells - bool(self.sample.effects), np.arange(len(cells)) % theta.shape[1]
            return jnp.where(cells > 0, theta[indices], 0)

        slopes = self.grid.attach_slopes(gather_levels, values, changed)
        return self.regression.compute_mean(theta, values, changed) + slopes

    def get_absorbed_shifts(
        self, rows: RowValues, row_index: RowIndex
    ) -> Float[np.ndarray, "#k rows"]:
        return self.regression.get_absorbed_shifts(rows, row_index)

    def get_effects_predictor(self) -> LinearPredictor | None:
        return self.regression.get_effects_predictor()


def fit_bins(
    sample: Sample,
    factors: list[Factor],
    spec: CovarianceSpec,
    bins: Any,
    *,
    interactions: bool | None,
) -> Fit:
    """Bin the variables named in `bins`, or else the first, and those that interact with them."""
    design = sample.design
    numeric = {factor.text: factor for factor in factors if factor not in design.categories}
    names = list(bins) if isinstance(bins, Mapping) and bins else list(numeric)[:1]
    for name in set(names) - numeric.keys():
        raise ValueError(f"bins= names {name!r}, but the numeric variables are {list(numeric)}.")
    binned = {numeric[name] for name in names} if numeric and not interactions else set(factors)
    for _ in factors:
        binned.update(*(term for term in design.terms if not binned.isdisjoint(term)))
    for factor in binned:
        if design.get_expansion(factor.node):
            raise ValueError(
                f"method='bins' cannot bin {factor.text}; poly and bs are for controls."
            )
    grid, cells = CellGrid.from_sample(
        sample, [f for f in factors if f in binned], bins, binned=True
    )
    controls = [term for term in design.terms if term and binned.isdisjoint(term)]
    if not controls and not sample.effects:
        return fit_cells(grid, cells, spec, _NAME)

    values, deviations = {**sample.rows.values, **grid.locate_rows(sample.rows.values)}, []
    for axis, means in zip(grid.numeric_axes, grid.positions, strict=True):
        deviation = axis.evaluate_factor(sample, values) - means[values[CELL_FACTOR]]
        if deviation[sample.keep].any():
            text = f"within_bin({axis.factor.text})"
            deviations.append(Factor(text, Name(f"\0{text}")))
            values[deviations[-1].node] = deviation
    categories = Categories(Coding.from_node(CELL_FACTOR.node), np.array(grid.names, object))
    plain_factors = CELL_FACTOR, *deviations
    design = replace(
        design,
        terms=(*((factor,) for factor in plain_factors), *controls),
        categories={**design.categories, CELL_FACTOR: categories},
    )
    extended = replace(sample, design=design, rows=replace(sample.rows, values=values))
    fit = fit_sample(
        add_splines(extended, spec, interactions=interactions, plain_factors=plain_factors), spec
    )
    predictor = BinscatterPredictor(sample, grid, deviations, fit.predictor, fit.predictor.theta)
    return wrap_regression(fit, predictor, _NAME)
