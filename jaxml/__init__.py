"""Fit and cross-validate models over every fold and hyperparameter at once."""

from jaxml import (
    information,
    likelihoods,
    losses,
    metrics,
    models,
    preprocessing,
    priors,
    probability,
    reinforcement,
    solvers,
)
from jaxml.fitting import classify, fit, minimize, objective, predict
from jaxml.model import Model
from jaxml.results import Fit
from jaxml.selection import CrossValidation, Folds, cross_validate, kfold
from jaxml.status import FitWarning, Status

__all__ = [
    "CrossValidation",
    "Fit",
    "FitWarning",
    "Folds",
    "Model",
    "Status",
    "classify",
    "cross_validate",
    "fit",
    "information",
    "kfold",
    "likelihoods",
    "losses",
    "metrics",
    "minimize",
    "models",
    "objective",
    "predict",
    "preprocessing",
    "priors",
    "probability",
    "reinforcement",
    "solvers",
]
