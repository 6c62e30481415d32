"""Models. Each pairs a predictor, a loss, a prior and a default solver."""

from jaxml._core.coefficients import Coefficients, CountCoefficients, OrdinalCoefficients
from jaxml.models._bayes.constructors import discriminant, naive_bayes
from jaxml.models._bayes.counted_classes import Frequencies
from jaxml.models._clustering.gaussian_mixture import gaussian_mixture
from jaxml.models._clustering.kmeans import Centres, kmeans
from jaxml.models._custom.constructor import custom
from jaxml.models._custom.coupled import coupled
from jaxml.models._custom.distribution import distribution
from jaxml.models._custom.from_numpyro import from_numpyro
from jaxml.models._custom.mlp import mlp
from jaxml.models._custom.stateful import stateful
from jaxml.models._few_labels.policy import policy_gradient
from jaxml.models._few_labels.self_supervised import contrastive, masked_autoencoder
from jaxml.models._linear.constructors import glm, linear, logistic, poisson, softmax
from jaxml.models._linear.semiparametric import cox, ordinal, quantile
from jaxml.solvers._clustering.gaussians import Gaussians

__all__ = [
    "Centres",
    "Coefficients",
    "CountCoefficients",
    "Frequencies",
    "Gaussians",
    "OrdinalCoefficients",
    "contrastive",
    "coupled",
    "cox",
    "custom",
    "discriminant",
    "distribution",
    "from_numpyro",
    "gaussian_mixture",
    "glm",
    "kmeans",
    "linear",
    "logistic",
    "masked_autoencoder",
    "mlp",
    "naive_bayes",
    "ordinal",
    "poisson",
    "policy_gradient",
    "quantile",
    "softmax",
    "stateful",
]
