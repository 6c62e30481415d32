"""Fit and cross-validate models over every fold and hyperparameter at once."""
