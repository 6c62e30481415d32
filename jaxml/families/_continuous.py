"""Families of measurements."""

from jaxml._data.classes import Classes
from jaxml._data.inputs import Inputs
from jaxml._data.stager import Stager
from jaxml._input.domains import Domain
from jaxml._math.arrays import Array, namespace, special_functions
from jaxml._runtime.trees import frozen, static
from jaxml.families._family import Targets, ZeroAtBest, log_mean_exp, measurements


@frozen
class Gaussian(ZeroAtBest):
    """Half the squared error, of one target or several."""

    name, loss_name, deviance, noise = "gaussian", "half squared error", "normal", "normal"
    portable = comparable = least_squares = True
    shape: tuple[int, ...] = static(default=())

    def loss(self, z: Array, y: Array) -> Array:
        return namespace(z, y).square(z - y) * 0.5

    def slope(self, z: Array, y: Array) -> Array:
        return z - y

    def curvature(self, z: Array, y: Array) -> Array:
        return namespace(z).ones_like(z)

    information = curvature  # The link is canonical.

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return (y - offset) @ weight

    def bind(self, inputs: Inputs, classes: Classes | None, stage: Stager) -> Targets:
        y = measurements(inputs)
        return Targets(Gaussian(y.shape[1:]), y)


@frozen
class Gamma(ZeroAtBest):
    """Half the gamma deviance, with a log link."""

    name, kind, loss_name = "gamma", "log_mean", "half gamma deviance"
    deviance = noise = "gamma"
    support, portable = Domain("be positive", lambda y: y > 0), True
    comparable = True
    outcome = "amount"

    def loss(self, z: Array, y: Array) -> Array:
        xp = namespace(z, y)
        excess = xp.log(y) - z
        return xp.expm1(excess) - excess

    def slope(self, z: Array, y: Array) -> Array:
        return 1 - self.curvature(z, y)

    def curvature(self, z: Array, y: Array) -> Array:
        return y * namespace(z).exp(-z)

    def information(self, z: Array, y: Array) -> Array:
        return namespace(z).ones_like(z)

    def cdf(self, y: Array, z: Array, size: Array, dispersion: Array) -> Array:
        shape = size / dispersion
        return special_functions(y, z, shape).gammainc(shape, shape * y * namespace(z).exp(-z))

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return log_mean_exp(namespace(y).log(y) - offset, weight)
