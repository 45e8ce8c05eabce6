"""Instrumental variables on a data frame."""
