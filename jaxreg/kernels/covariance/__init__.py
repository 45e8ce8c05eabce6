"""Covariance estimators, independent of the estimator that computed the scores."""
