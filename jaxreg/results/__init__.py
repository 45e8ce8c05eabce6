"""The fit, its estimator and predictor protocols, its tables and its display."""
