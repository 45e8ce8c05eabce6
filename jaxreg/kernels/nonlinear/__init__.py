"""Nonlinear least squares: model derivatives, local descent, and multi-start search."""
