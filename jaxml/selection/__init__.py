"""Splitting data, and choosing between models."""

from jaxml._runtime.folds import Folds
from jaxml.selection._cross_validate import cross_validate
from jaxml.selection._result import CrossValidation, Fits
from jaxml.selection._splits import kfold

__all__ = ["CrossValidation", "Fits", "Folds", "cross_validate", "kfold"]
