"""Models. Each pairs a predictor, a loss, a prior and a default solver."""

from jaxml.models._bayes import discriminant, naive_bayes
from jaxml.models._counted_classes import Frequencies
from jaxml.models._coupled import coupled
from jaxml.models._custom import custom
from jaxml.models._distribution import distribution
from jaxml.models._gaussian_mixture import gaussian_mixture
from jaxml.models._glm import glm, linear, logistic, poisson, softmax
from jaxml.models._kmeans import Centres, kmeans
from jaxml.models._mlp import mlp
from jaxml.models._policy import policy_gradient
from jaxml.models._self_supervised import contrastive, masked_autoencoder
from jaxml.solvers._gaussians import Gaussians
from jaxml.solvers._glm.design import Coefficients

__all__ = [
    "Centres",
    "Coefficients",
    "Frequencies",
    "Gaussians",
    "contrastive",
    "coupled",
    "custom",
    "discriminant",
    "distribution",
    "gaussian_mixture",
    "glm",
    "kmeans",
    "linear",
    "logistic",
    "masked_autoencoder",
    "mlp",
    "naive_bayes",
    "poisson",
    "policy_gradient",
    "softmax",
]
