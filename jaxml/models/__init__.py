"""Models. Each pairs a predictor, a loss, a prior and a default solver."""

from jaxml.models._custom import custom
from jaxml.models._distribution import distribution
from jaxml.models._glm import glm, linear, logistic, poisson, softmax
from jaxml.models._mlp import mlp
from jaxml.solvers._glm.design import Coefficients

__all__ = [
    "Coefficients",
    "custom",
    "distribution",
    "glm",
    "linear",
    "logistic",
    "mlp",
    "poisson",
    "softmax",
]
