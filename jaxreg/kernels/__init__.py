"""Numerical kernels on arrays, independent of data frames, column names and formatting."""
