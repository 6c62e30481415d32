"""Generalised linear models with an L1 penalty."""
