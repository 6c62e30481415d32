"""From a model to its posterior: densities for MCMC, standard errors and exact updates."""

from jaxml.inference._approximation import Laplace
from jaxml.inference._bayesian_linear import BayesianLinear, bayesian_linear
from jaxml.inference._laplace import laplace
from jaxml.inference._posterior import Posterior, Scaled, log_posterior
from jaxml.inference._prediction import Prediction
from jaxml.inference._sample import fit_distribution

__all__ = [
    "BayesianLinear",
    "Laplace",
    "Posterior",
    "Prediction",
    "Scaled",
    "bayesian_linear",
    "fit_distribution",
    "laplace",
    "log_posterior",
]
