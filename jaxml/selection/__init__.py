"""Splitting data, and choosing between models."""

from jaxml._data.folds import Folds
from jaxml.selection._bias_variance import BiasVariance
from jaxml.selection._compare import Comparison, compare
from jaxml.selection._conformal import Conformal, conformal
from jaxml.selection._cross_validate import cross_validate
from jaxml.selection._curves import learning_curve, validation_curve
from jaxml.selection._fits import Fits
from jaxml.selection._loo import LeaveOneOut, loo
from jaxml.selection._paths import CoefficientPath, coefficient_path
from jaxml.selection._penalty_grids import l1_grid
from jaxml.selection._resampling import bias_variance, bootstrap
from jaxml.selection._result import CrossValidation
from jaxml.selection._splits import kfold, leave_one_out, split, time_series_folds
from jaxml.selection._tune import tune

__all__ = [
    "BiasVariance",
    "CoefficientPath",
    "Comparison",
    "Conformal",
    "CrossValidation",
    "Fits",
    "Folds",
    "LeaveOneOut",
    "bias_variance",
    "bootstrap",
    "coefficient_path",
    "compare",
    "conformal",
    "cross_validate",
    "kfold",
    "l1_grid",
    "learning_curve",
    "leave_one_out",
    "loo",
    "split",
    "time_series_folds",
    "tune",
    "validation_curve",
]
