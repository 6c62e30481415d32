"""The solvers of generalised linear models.

`exact` is the entry. It takes its solutions from `optima`, which tries the method that `sizes`
picks and then solves `alone` every fit for which that method did not vouch. `rescaled` puts a
user's own family in the units that all of these assume.
"""
