"""Generalized linear models on a data frame."""
