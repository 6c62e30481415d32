"""From a model to its posterior: densities for MCMC, standard errors and exact updates."""

from jaxml.inference._approximation import Laplace
from jaxml.inference._bayesian_linear import BayesianLinear, bayesian_linear
from jaxml.inference._derived import Derived
from jaxml.inference._diagnostics import Influence
from jaxml.inference._draws import Draws
from jaxml.inference._laplace import laplace
from jaxml.inference._likelihood_ratio import likelihood_ratio
from jaxml.inference._log_predictive import log_predictive
from jaxml.inference._mcmc import sample
from jaxml.inference._posterior import Posterior, Scaled, log_posterior
from jaxml.inference._prediction import Prediction
from jaxml.inference._sample import fit_distribution
from jaxml.inference._survival import survival
from jaxml.inference._tests import Test, Tests

__all__ = [
    "BayesianLinear",
    "Derived",
    "Draws",
    "Influence",
    "Laplace",
    "Posterior",
    "Prediction",
    "Scaled",
    "Test",
    "Tests",
    "bayesian_linear",
    "fit_distribution",
    "laplace",
    "likelihood_ratio",
    "log_posterior",
    "log_predictive",
    "sample",
    "survival",
]
