"""The mean function of a generalized linear model, on the scale of the outcome."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.data.sample import RowlessSample, RowValues, Sample
from jaxreg.formula.design import Values
from jaxreg.formula.expression import evaluate
from jaxreg.kernels.glm.families import Family
from jaxreg.results.predictor import EFFECT_KEY, GroupOrder, LinearPredictor, Predictor


def compute_offset(sample: Sample, values: Values, xp: Any = np) -> Any:
    """Return the offset of the rows in `values`, or zero if the model has none."""
    return sum(
        evaluate(factor.node, values, sample.design.bound_calls, xp) for factor in sample.inputs
    )


@dataclass(frozen=True, eq=False)
class GlmPredictor(Predictor):
    """The inverse link of a linear index, which `linear` gives without the offset."""

    sample: Sample
    theta: Float[np.ndarray, "g k"]
    family: Family
    linear: LinearPredictor

    is_linear = False

    def predict_index(self, rows: RowValues) -> Float[np.ndarray, " n"]:
        with np.errstate(all="ignore"):
            return self.linear.predict(rows) + compute_offset(self.sample, rows.values)

    def predict(self, rows: RowValues) -> Float[np.ndarray, " n"]:
        with np.errstate(over="ignore"):
            return self.family.compute_mean(self.predict_index(rows))

    def add_effect_values(self, rows: RowValues) -> RowValues:
        """Return `rows` with their fixed effects as values, on which a slope depends.

        A row's effect is the projection of the working outcome, less that of each term times its
        coefficient. So it responds to the coefficients in the delta method.
        """
        if not self.linear.absorption:
            return rows
        projections = self.linear.get_projections(rows, slice(None))
        values = {f"projection {j}": column for j, column in enumerate(projections[:-1])}
        values[EFFECT_KEY] = projections[-1]
        return replace(rows, values={**rows.values, **values})

    def read_rows(self, data: Any) -> tuple[RowValues, list[str]]:
        rows, reasons = super().read_rows(data)
        rows = self.add_effect_values(rows)
        if self.linear.absorption:  # the sample may not link a row's levels
            rows.values[EFFECT_KEY][np.isnan(self.linear.predict(rows))] = np.nan
        return rows, [text.replace("new level", "new or separated level") for text in reasons]

    def make_interval(self, mean: Any, margin: Any) -> tuple[Any, Any]:
        """Transform the interval of the index, which keeps the ends within the outcome's range."""
        index = self.family.compute_index(mean)
        slope = self.family.compute_mean_slope(index)
        margin = np.where(margin == 0, 0, margin / slope)
        return self.family.compute_mean(index - margin), self.family.compute_mean(index + margin)

    def compute_mean(self, theta: Float[Array, "k #rows"], values: Values, changed: Any) -> Array:
        index = self.linear.compute_mean(theta, values, None) + compute_offset(
            self.sample, values, jnp
        )
        if self.linear.absorption:
            index += values[EFFECT_KEY]
            index -= sum(
                coefficient * values[f"projection {j}"] for j, coefficient in enumerate(theta)
            )
        return self.family.compute_mean(index)

    def find_estimable(self, gradients: Any, groups: Any) -> Any:
        return self.linear.find_estimable(gradients, groups)

    def get_effects_predictor(self) -> LinearPredictor | None:
        return self.linear.get_effects_predictor()

    def drop_rows(self) -> Self:
        return replace(
            self, sample=RowlessSample.from_sample(self.sample), linear=self.linear.drop_rows()
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self], order: GroupOrder) -> Self:
        linear = LinearPredictor.concatenate([part.linear for part in parts], order)
        return replace(parts[0], sample=order.sample, theta=linear.theta, linear=linear)
