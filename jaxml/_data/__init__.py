"""Rows, folds and design matrices, in the forms that solvers take."""
