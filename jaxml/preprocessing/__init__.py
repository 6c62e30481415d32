"""Transformations of the features that learn from training rows only.

A linear or custom model or a network takes any as `preprocess=`, or a list of them. It also takes
a function of one row, and any scikit-learn transformer.
"""

from jaxml.preprocessing._formula.mixed import formula
from jaxml.preprocessing._impute import impute
from jaxml.preprocessing._polynomial import Polynomial, polynomial
from jaxml.preprocessing._traced import Preprocessor, standardize

__all__ = ["Polynomial", "Preprocessor", "formula", "impute", "polynomial", "standardize"]
