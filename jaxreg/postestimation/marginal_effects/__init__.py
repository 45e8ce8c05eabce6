"""Slopes and contrasts of a fitted mean."""
