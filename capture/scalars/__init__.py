"""Symbolic Python numbers: results of `.item()`, hyperparameters and named sizes."""
