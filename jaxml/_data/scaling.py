"""The centre and the spread of the columns of some weighted rows."""

import numpy as np

from jaxml._math import threads
from jaxml._math.arrays import Array, namespace, stop_gradient
from jaxml._math.rows import Block, sum_blocks, with_weight
from jaxml._runtime import devices
from jaxml._runtime.trees import frozen

_BLOCK = 2**17


def differ(a: Array, b: Array) -> Array:
    """Whether values differ by more than a few float64 roundings, as `0.1 + 0.2` and 0.3 do not."""
    xp = namespace(a, b)
    return xp.abs(a - b) > 4 * float(np.finfo(float).eps) * xp.abs(b)


def _extremes(x: Array) -> list[Array]:
    """Each column's least and greatest. For a large array, two of the host's cores share them."""
    each = threads.parallel if namespace(x) is np and x.size > 8 * _BLOCK else map
    return list(each(lambda extreme: extreme(axis=0), [x.min, x.max]))


@frozen
class Scaling:
    """Maps the user's columns to working ones, `(x - center) / scale`.

    Attributes:
        varies: False for a column that the training rows cannot tell from the intercept, or
            that is `held`.
        levels: Which columns are levels of a factor. A penalty takes those as they are.
        held: Which levels are references, whose coefficients stay 0.
    """

    center: Array
    scale: Array
    varies: Array
    levels: Array | np.bool_ = np.False_
    held: Array | np.bool_ = np.False_

    @staticmethod
    def of(x: Array, weight: Array, intercept: bool) -> "Scaling":
        """The weighted mean and standard deviation, or 0 and the root mean square."""
        xp = namespace(x, weight)
        share, fixed = weight / weight.sum(), with_weight(stop_gradient(x), weight)[0]
        low, high = _extremes(fixed)
        if intercept:
            varies, center = differ(low, high), xp.clip(share @ x, low, high)
        else:
            varies, center = (low != 0) | (high != 0), xp.zeros_like(low)
        reach = stop_gradient(xp.where(varies, xp.maximum(high - center, center - low), 1))
        far = reach * float(np.finfo(x.dtype).max) ** 0.4

        def moments(block: Block) -> tuple[Array, Array]:
            apart, share_of = block.take(x) - center[None], block.weigh(share)
            # A row of weight 0 stays, for the derivative in its weight, unless it would overflow.
            unit = xp.where(abs(apart) < far[None], apart, 0) / reach[None]
            return share_of @ unit, share_of @ unit**2

        mean, square = sum_blocks(
            moments, len(x), max(64, _BLOCK // max(1, x.shape[1])), devices.row_shards()
        )
        variance = square - intercept * mean**2
        return Scaling(center, reach * xp.sqrt(xp.where(varies, variance, 1)), varies)

    @property
    def factor(self) -> Array:
        """What a column less its centre is multiplied by: 0 if it does not vary."""
        return self.varies / self.scale

    def columns(self, x: Array) -> Array:
        """The working columns."""
        xp = namespace(self, x)
        return xp.where(self.varies[None], (x - self.center[None]) / self.scale[None], 0)

    def unit(self, standardize: bool) -> Array:
        """The penalised size of each column's unit coefficient."""
        return namespace(self).where(~self.levels & standardize, self.scale, 1)

    def metric(self, standardize: bool) -> Array:
        """What each squared working coefficient adds to the squared norm that is penalised."""
        return namespace(self).where(self.varies, self.unit(standardize) / self.scale, 1) ** 2
