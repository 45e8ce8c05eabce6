"""Nonlinear fits of a sample, for `nls` and `distance_decay`."""
