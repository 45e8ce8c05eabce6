"""The CEF as a neural network, debiased so that its average derivative has a valid error.

Residuals are cross-fitted: each comes from a network trained without that row's fold. They are
regressed on splines of the variables, and the CEF is the network plus that regression. The
regression's average slope is the debiasing term, with the Riesz representer projected on the
splines, so the remaining bias is the product of two estimation errors. The regression's
covariance gives the standard error.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.data.sample import RowValues, Sample
from jaxreg.data.variables import take_rows
from jaxreg.estimators.cef.auxiliary import wrap_regression
from jaxreg.estimators.cef.splines import add_splines
from jaxreg.estimators.least_squares import fit_sample
from jaxreg.formula.design import Design, Values
from jaxreg.formula.expression import Name
from jaxreg.formula.parse import Factor
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.kernels.grouping import factorize
from jaxreg.kernels.network import TrainingConfig, train_networks
from jaxreg.results.fit import Fit
from jaxreg.results.predictor import Predictor
from jaxreg.runtime.chunking import map_in_chunks
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.threads import run_in_worker

_FOLD_KEY = "fold"  # key of the fold index in the values of the fitted rows
_RESIDUAL_FACTOR = Factor("", Name("\0rest"))
_MIN_ROWS = 100
# The Riesz representer has high curvature at the boundary of a bounded variable, even if the
# residuals are small.
_MIN_PIECES = 6
_ROWS_PER_CHUNK = 2048


@partial(jit, compiler=eqx.filter_jit)
def _evaluate_networks(networks: eqx.nn.MLP, X: Float[Any, "n d"]) -> Float[Array, "folds n"]:
    return eqx.filter_vmap(lambda network: jax.vmap(network)(X))(networks)


@dataclass(frozen=True, eq=False)
class Networks:
    """The cross-fitted networks, stacked by fold, with their input and output scaling."""

    design: Design
    input_mean: Float[np.ndarray, " d"]
    input_scale: Float[np.ndarray, " d"]
    output_scale: float
    models: eqx.nn.MLP

    def standardize_inputs(self, values: Values, xp: Any) -> Any:
        columns = xp.concatenate(list(self.design.compute_blocks(values, xp)))
        return ((columns - self.input_mean[:, None]) / self.input_scale[:, None]).T

    def combine_folds(self, outputs: Any, fold: Any) -> Any:
        """Select each row's out-of-fold output, or the mean over folds if it has no fold."""
        xp, fold = outputs.__array_namespace__(), -1 if fold is None else fold[None]
        fold_weights = xp.where(
            fold < 0, 1 / len(outputs), fold == np.arange(len(outputs))[:, None]
        )
        return self.output_scale * (fold_weights * outputs).sum(0)

    def predict(self, values: Values, n: int, fold: Any = None) -> Float[np.ndarray, " n"]:
        outputs = map_in_chunks(
            lambda X: np.asarray(_evaluate_networks(self.models, X)).T,
            lambda rows: self.standardize_inputs(take_rows(values, rows), np),
            n,
            _ROWS_PER_CHUNK,
        )
        return self.combine_folds(outputs.T, fold)


@dataclass(frozen=True, eq=False)
class NeuralPredictor(Predictor):
    """The sum of the networks and their spline correction."""

    sample: Sample
    networks: Networks
    correction: Predictor
    theta: Float[np.ndarray, "1 k"]

    is_debiased = True

    def predict(self, rows: RowValues) -> Float[np.ndarray, " n"]:
        if not (n := len(rows.valid)):
            return np.zeros(0)
        return run_in_worker(
            lambda: self.networks.predict(rows.values, n) + self.correction.predict(rows)
        )

    def compute_mean(self, theta: Float[Array, "k rows"], values: Values, changed: Any) -> Array:
        outputs = _evaluate_networks(
            self.networks.models, self.networks.standardize_inputs(values, jnp)
        )
        return self.networks.combine_folds(
            outputs, values.get(_FOLD_KEY)
        ) + self.correction.compute_mean(theta, values, changed)


def fit_neural(
    sample: Sample,
    factors: list[Factor],
    covariance: CovarianceSpec,
    config: TrainingConfig,
    *,
    interactions: bool | None,
) -> Fit:
    keep, n = sample.keep, len(sample.keep)
    input_design = replace(
        sample.design, terms=tuple((factor,) for factor in factors), has_fixed_effects=True
    )
    X = np.concatenate(list(input_design.compute_blocks(take_rows(sample.rows.values, keep)))).T
    y = sample.compute_outcomes()
    weights = np.ones(len(X)) if sample.weights is None else sample.weights[keep].astype(np.float64)
    # Sort the rows canonically, so that the result is independent of the input order.
    order = np.lexsort([*X.T[::-1], y[keep]])
    units = (
        factorize(next(iter(sample.clusters.values()))[keep]).codes
        if sample.clusters
        else order.argsort()
    )
    if len(X) < _MIN_ROWS or units.max() < 2 * config.folds:
        raise ValueError(
            f"A network needs {_MIN_ROWS} rows, and two clusters or rows per fold; got "
            f'{len(X):,} rows and folds={config.folds}. Use method="spline".'
        )
    fold = np.full(n, -1, np.int32)
    fold[keep] = (
        np.random.default_rng(config.seed).permutation(units.max() + 1)[units] % config.folds
    )

    input_mean, input_scale = X.mean(0), np.where(X.std(0) > 0, X.std(0), 1)
    X, target, weights = ((X - input_mean) / input_scale)[order], y[keep][order], weights[order]
    # The correction fits the linear part, so the networks are trained on the linear residuals.
    target = target - target.mean()
    target -= X @ np.linalg.lstsq(X, target)[0]
    output_scale = float(target.std())
    models = train_networks(
        X, target / (output_scale or 1), weights / weights.mean(), fold[keep][order], config
    )
    networks = Networks(input_design, input_mean, input_scale, output_scale, models)

    values = {**sample.rows.values, _FOLD_KEY: fold}
    residual_values = {**values, _RESIDUAL_FACTOR.node: y - networks.predict(values, n, fold)}
    residual_sample = replace(
        sample, outcome=_RESIDUAL_FACTOR, rows=replace(sample.rows, values=residual_values)
    )
    fit = fit_sample(
        add_splines(residual_sample, covariance, interactions=interactions, min_pieces=_MIN_PIECES),
        covariance,
    )
    sample = replace(sample, rows=replace(sample.rows, values=values))
    predictor = NeuralPredictor(sample, networks, fit.predictor, fit.predictor.theta)
    note = "The coefficients are those of the correction to the network; see avg_slopes."
    return replace(wrap_regression(fit, predictor, "CEF by a network"), notes=(note,))
