"""Summaries of weighted values that outliers do not move."""

from jaxml._math.arrays import Array, namespace


def weighted_quantile(values: Array, share: Array, level: Array | float) -> Array:
    """The least value at which the running share of the weight reaches a level."""
    xp = namespace(values, share, level)
    order = xp.argsort(values)
    reached = xp.cumsum(xp.asarray(share)[order])
    return values[order[xp.argmax(reached >= (level - 1e-12) * reached[-1])]]


def typical_size(values: Array, share: Array) -> Array:
    """The median of the sizes that are not 0, or 1 if there are none."""
    xp, share = namespace(values, share), share * (values != 0)
    return xp.where(share.any(), weighted_quantile(xp.abs(values), share, 0.5), 1)
