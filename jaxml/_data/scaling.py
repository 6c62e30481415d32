"""The centre and the spread of the columns of some weighted rows."""

import numpy as np

from jaxml._math.arrays import Array, namespace, stop_gradient
from jaxml._runtime.trees import frozen


def differ(a: Array, b: Array) -> Array:
    """Whether values differ by more than a few float64 roundings, as `0.1 + 0.2` and 0.3 do not."""
    return abs(a - b) > 4 * float(np.finfo(float).eps) * abs(b)


@frozen
class Scaling:
    """Maps the user's columns to working ones, `(x - center) / scale`.

    Attributes:
        varies: False for a column that the training rows cannot tell from the intercept.
    """

    center: Array
    scale: Array
    varies: Array

    @staticmethod
    def of(x: Array, weight: Array, intercept: bool) -> "Scaling":
        """The weighted mean and standard deviation, or 0 and the root mean square."""
        xp = namespace(x, weight)
        counts, share = (weight > 0)[:, None], weight / weight.sum()
        fixed = stop_gradient(x)
        low = xp.min(fixed, axis=0, where=counts, initial=np.inf)
        high = xp.max(fixed, axis=0, where=counts, initial=-np.inf)
        if intercept:
            varies, center = differ(low, high), xp.clip(share @ x, low, high)
        else:
            varies, center = (low != 0) | (high != 0), xp.zeros_like(low)
        reach = stop_gradient(xp.where(varies, xp.maximum(high - center, center - low), 1))
        # A row of weight 0 stays, for the derivative in its weight, unless it would overflow.
        apart = x - center[None]
        unit = xp.where(xp.isfinite((apart / reach[None]) ** 2), apart, 0) / reach[None]
        variance = share @ unit**2 - intercept * (share @ unit) ** 2
        return Scaling(center, reach * xp.sqrt(xp.where(varies, variance, 1)), varies)

    @property
    def factor(self) -> Array:
        """What a column less its centre is multiplied by: 0 if it does not vary."""
        return self.varies / self.scale

    def columns(self, x: Array) -> Array:
        """The working columns."""
        xp = namespace(self, x)
        return xp.where(self.varies[None], (x - self.center[None]) / self.scale[None], 0)

    def metric(self, standardize: bool) -> Array:
        """What each squared working coefficient adds to the squared norm that is penalised."""
        xp = namespace(self)
        return xp.where(self.varies, 1 if standardize else self.scale**-2, xp.ones_like(self.scale))
