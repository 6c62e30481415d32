"""Harrell's concordance of risks with censored times."""

import math
from typing import Any

import jax
import numpy as np

from jaxml._input.arguments import matched
from jaxml._input.checks import same_shape
from jaxml._input.domains import FLAG, NONNEGATIVE, NUMBER, float_dtype
from jaxml._input.survival import times_and_events
from jaxml._math.arrays import Array, fori_loop, loop_map, namespace, portable, put, running_sums
from jaxml._math.output import Output
from jaxml._math.survival import Ranking
from jaxml.metrics._kernels import as_float, evaluate, ratio, valid_if, within, working
from jaxml.metrics._rows import numbers, weigh
from jaxml.metrics._scoring import built_in


def _of_one(arrays: tuple[Array, ...]) -> tuple[Array, Array]:
    """The weight of the concordant pairs, and of all the comparable ones.

    An event is compared with a run of rows from the first. The risks' ranks are sorted by one bit
    at a time, as in a wavelet matrix, which narrows each run to the risks that equal the event's.
    """
    risk, time, event, weight = arrays
    xp, n, (order, event, stop, _) = namespace(arrays), len(risk), Ranking.of(time, event)
    risk, weight, bits = risk[order], weight[order], max(1, (n - 1).bit_length())
    ranks, places = xp.searchsorted(xp.sort(risk), risk), xp.arange(n, dtype=stop.dtype)

    def narrow(level: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        values, masses, ends, below = state
        ones, rank_bit = (((each >> (bits - 1 - level)) & 1) == 1 for each in (values, ranks))
        zeros = xp.cumsum(xp.append(False, ~ones), dtype=places.dtype)
        sums = running_sums(masses * ~ones)[ends]
        moved = xp.where(ones, zeros[-1] + places - zeros[:-1], zeros[:-1])
        ends = xp.where(rank_bit[None], zeros[-1] + ends - zeros[ends], zeros[ends])
        values, masses = put(values, moved, values), put(masses, moved, masses)
        return values, masses, ends, below + rank_bit * (sums[1] - sums[0])

    first: tuple[Array, ...] = ranks, weight, xp.stack([0 * stop, stop]), 0 * weight
    _, masses, ends, below = fori_loop(0, bits, narrow, first)
    tied, events = running_sums(masses)[ends], weight * event
    return events @ (below + (tied[1] - tied[0]) / 2), events @ running_sums(weight)[stop]


@portable
def _concordance(risk: Array, time: Array, event: Array, weight: Array, undefined: float) -> Array:
    xp, weight = namespace(risk, time, event, weight), as_float(weight).astype(risk.dtype)
    arrays = xp.broadcast_arrays(risk, time, event, weight / weight.max(axis=-1, keepdims=True))
    flat = tuple(array.reshape(-1, array.shape[-1]) for array in arrays)
    return ratio(*loop_map(_of_one, flat), undefined).reshape(arrays[0].shape[:-1])


def _scorer(output: Output, y: Array, weight: Array, undefined: float) -> Array:
    risk, time, event = working(output.raw, y[..., 0], y[..., 1])
    ok = within(NONNEGATIVE, time, weight) & within(FLAG, event, weight)
    return valid_if(ok, _concordance(risk, time, event, weight, undefined))


@built_in("mean", _scorer, higher_is_better=True, target_columns=2)
@matched
def concordance(
    prediction: Any, target: Any, *, weight: Any = None, undefined: float = math.nan
) -> jax.Array:
    """Harrell's C: the share of comparable pairs in which the earlier event had the higher risk.

    An event is comparable with any later time, and with a censored one that equals it. Equal risks
    count half. It takes O(n log n) time.

    Args:
        prediction: Risks, shape `(n,)`. Only their order matters.
        target: `(time, event)`, as a tuple or as two columns.
        weight: Row weights, shape `(n,)`. A pair has the product of its two.
        undefined: The value if no pair is comparable.

    Examples:
        >>> round(float(concordance([3, 1, 2, 0], ([1, 2, 3, 4], [1, 1, 0, 1]))), 4)
        0.8
    """
    risk, (time, event) = numbers("prediction", prediction), times_and_events("target", target)
    risk = risk[:, 0] if np.shape(risk)[1:] == (1,) else risk
    same_shape(prediction=risk, target=time)
    rows = weigh(weight, len(risk))
    ok = rows.check(NUMBER, "prediction", risk) & rows.check(NONNEGATIVE, "target's time", time)
    ok = ok & rows.check(FLAG, "target's event", event) & rows.ok
    arrays = *working(risk, time, event), rows.weight
    return evaluate(_concordance, float_dtype(risk), ok, *arrays, undefined)
