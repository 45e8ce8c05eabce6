"""A CEF with a regression's coefficients, whose predictions add to it or omit a part."""

from dataclasses import replace

import numpy as np

from jaxreg.results.estimator import AuxiliaryRegression
from jaxreg.results.fit import Fit
from jaxreg.results.predictor import Predictor


def wrap_regression(regression: Fit, predictor: Predictor, name: str) -> Fit:
    """Return the fit of `predictor`, with the covariance of `regression` and its own residuals."""
    sample, estimates = predictor.sample, regression.estimates
    y = sample.compute_outcomes()[sample.keep]
    weights = np.broadcast_to(sample.kept_weights, len(y))
    rss, tss = (
        np.array([weights @ np.square(y - fitted)])
        for fitted in (predictor.predict(sample.rows)[sample.keep], np.average(y, weights=weights))
    )
    estimates = replace(
        estimates, rss=rss, tss=tss, within_tss=estimates.within_tss if sample.effects else tss
    )
    estimator = AuxiliaryRegression(name, regression.estimator.covariance, regression.sample)
    return replace(
        regression, estimator=estimator, sample=sample, estimates=estimates, predictor=predictor
    )
