"""Fit and cross-validate models over every fold and hyperparameter at once."""

import importlib
from typing import Any

from jaxml import (
    conjugate,
    constraints,
    extend,
    families,
    information,
    likelihoods,
    losses,
    metrics,
    models,
    penalties,
    preprocessing,
    priors,
    probability,
    reinforcement,
    solvers,
)
from jaxml._core.contracts import Model
from jaxml._core.fit import Fit
from jaxml._core.status import FitWarning, Status
from jaxml.fitting import classify, fit, minimize, objective, predict
from jaxml.inference import (
    BayesianLinear,
    Derived,
    Laplace,
    Posterior,
    Prediction,
    Scaled,
    Test,
    bayesian_linear,
    fit_distribution,
    laplace,
    likelihood_ratio,
    log_posterior,
)
from jaxml.saving import load, save
from jaxml.selection import (
    BiasVariance,
    CoefficientPath,
    Comparison,
    CrossValidation,
    Folds,
    bias_variance,
    bootstrap,
    coefficient_path,
    compare,
    cross_validate,
    kfold,
    l1_grid,
    learning_curve,
    leave_one_out,
    split,
    time_series_folds,
    tune,
    validation_curve,
)

# `plot` and `sklearn` are left out, since `help` and `import *` would load their optional packages.
__all__ = [
    "BayesianLinear",
    "BiasVariance",
    "CoefficientPath",
    "Comparison",
    "CrossValidation",
    "Derived",
    "Fit",
    "FitWarning",
    "Folds",
    "Laplace",
    "Model",
    "Posterior",
    "Prediction",
    "Scaled",
    "Status",
    "Test",
    "bayesian_linear",
    "bias_variance",
    "bootstrap",
    "classify",
    "coefficient_path",
    "compare",
    "conjugate",
    "constraints",
    "cross_validate",
    "extend",
    "families",
    "fit",
    "fit_distribution",
    "information",
    "kfold",
    "l1_grid",
    "laplace",
    "learning_curve",
    "leave_one_out",
    "likelihood_ratio",
    "likelihoods",
    "load",
    "log_posterior",
    "losses",
    "metrics",
    "minimize",
    "models",
    "objective",
    "penalties",
    "predict",
    "preprocessing",
    "priors",
    "probability",
    "reinforcement",
    "save",
    "solvers",
    "split",
    "time_series_folds",
    "tune",
    "validation_curve",
]


def __getattr__(name: str) -> Any:
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"jaxml.{name}")
    raise AttributeError(f"module 'jaxml' has no attribute {name!r}")
