"""Inference across the groups of a fit."""
