"""Fit and cross-validate models over every fold and hyperparameter at once."""

from jaxml import (
    conjugate,
    constraints,
    families,
    information,
    likelihoods,
    losses,
    metrics,
    models,
    preprocessing,
    priors,
    solvers,
)
from jaxml.fitting import classify, fit, minimize, objective, predict
from jaxml.inference import (
    BayesianLinear,
    Laplace,
    Posterior,
    Prediction,
    Scaled,
    bayesian_linear,
    fit_distribution,
    laplace,
    log_posterior,
)
from jaxml.model import Model
from jaxml.results import Fit
from jaxml.selection import CrossValidation, Folds, cross_validate, kfold
from jaxml.status import FitWarning, Status

__all__ = [
    "BayesianLinear",
    "CrossValidation",
    "Fit",
    "FitWarning",
    "Folds",
    "Laplace",
    "Model",
    "Posterior",
    "Prediction",
    "Scaled",
    "Status",
    "bayesian_linear",
    "classify",
    "conjugate",
    "constraints",
    "cross_validate",
    "families",
    "fit",
    "fit_distribution",
    "information",
    "kfold",
    "laplace",
    "likelihoods",
    "log_posterior",
    "losses",
    "metrics",
    "minimize",
    "models",
    "objective",
    "predict",
    "preprocessing",
    "priors",
    "solvers",
]
