"""The pinball loss, whose optimum is a quantile."""

from jaxml._math.arrays import Array, namespace
from jaxml._math.quantiles import weighted_quantile
from jaxml._runtime.trees import frozen
from jaxml.families._family import ZeroAtBest


@frozen
class Pinball(ZeroAtBest):
    """`max(quantile * r, (quantile - 1) * r)` for `r = y - z`."""

    name, loss_name, noise = "quantile", "pinball loss", "none"
    portable = kinked = True
    quantile: Array

    def slopes(self) -> tuple[Array, Array]:
        return -self.quantile, 1 - self.quantile

    def loss(self, z: Array, y: Array) -> Array:
        return self.slope(z, y) * (z - y)

    def slope(self, z: Array, y: Array) -> Array:
        return ((z > y) - self.quantile).astype(z.dtype)

    def curvature(self, z: Array, y: Array) -> Array:
        return namespace(z).zeros_like(z)

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return weighted_quantile((y - offset)[0], weight, self.quantile)[None]
