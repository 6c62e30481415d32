"""Log-likelihoods of `(observation, parameters)`, one value per observation, constants included.

A parameter may be a scalar or have the shape of the observations. Broadcasting may repeat an
argument, but `(n, 1)` against `(n,)` is an error.

A bad concrete value raises; a bad traced value makes its result and gradient NaN. An observation
outside the support of a density on the real line has log-likelihood `-inf`, so that families of
different support can be mixed. Counts need not be whole: factorials are gamma functions.
"""

from jaxml.likelihoods._discrete import bernoulli, binomial, categorical, negative_binomial, poisson
from jaxml.likelihoods._mixture import mixture
from jaxml.likelihoods._positive import (
    beta,
    dirichlet,
    exponential,
    gamma,
    half_cauchy,
    half_normal,
    log_normal,
    weibull,
)
from jaxml.likelihoods._real import laplace, multivariate_normal, normal, student_t
from jaxml.likelihoods._survival import log_survival

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "dirichlet",
    "exponential",
    "gamma",
    "half_cauchy",
    "half_normal",
    "laplace",
    "log_normal",
    "log_survival",
    "mixture",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "poisson",
    "student_t",
    "weibull",
]
