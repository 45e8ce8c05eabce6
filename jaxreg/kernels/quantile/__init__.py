"""Quantile regression by an interior-point method, finished by simplex pivots."""
