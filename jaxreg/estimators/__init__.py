"""Estimators on data frames: each reads a formula, calls the kernels and builds a fit."""
