"""The objective of a linear model, for the solvers, scoring, inference and grids of penalties.

The rows are last throughout. Working coefficients, `theta`, have shape `(fits, outputs, p)`, with
the intercept first among the `p`. A linear predictor, `z`, has shape `(fits, outputs, n)`.
"""
