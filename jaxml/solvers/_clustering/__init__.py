"""The solvers of k-means and Gaussian mixtures."""
