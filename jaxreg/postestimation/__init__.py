"""Postestimation functions, which use only a fit's `Estimator` and `Predictor` protocols."""
