"""The within transformation: the structure of the fixed effects, and a weighted projector."""
