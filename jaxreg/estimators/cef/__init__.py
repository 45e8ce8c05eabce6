"""Estimators of the conditional expectation function."""
