"""Any jaxml model as a scikit-learn estimator."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError("jaxml.sklearn needs scikit-learn. Install it, or jaxml's sklearn extra.")

from jaxml.sklearn._classifier import Classifier
from jaxml.sklearn._regressor import Regressor

__all__ = ["Classifier", "Regressor"]
