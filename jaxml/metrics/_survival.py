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


def _compared(ranks: Array, values: Array, masses: Array, stop: Array) -> Array:
    """For each rank, the weight of lower `values` in a run from the first, and of the whole run.

    The values are sorted by one bit at a time, as in a wavelet matrix, which narrows each run to
    those that equal its rank. They count half.
    """
    xp, n = namespace(ranks, values, masses, stop), len(ranks)
    bits, places = max(1, (n - 1).bit_length()), xp.arange(n, dtype=stop.dtype)

    def narrow(level: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        values, masses, ends, below = state
        ones, rank_bit = (((each >> (bits - 1 - level)) & 1) == 1 for each in (values, ranks))
        zeros = xp.cumsum(xp.append(False, ~ones), dtype=places.dtype)
        sums = running_sums(masses * ~ones)[ends]
        moved = xp.where(ones, zeros[-1] + places - zeros[:-1], zeros[:-1])
        ends = xp.where(rank_bit[None], zeros[-1] + ends - zeros[ends], zeros[ends])
        values, masses = put(values, moved, values), put(masses, moved, masses)
        return values, masses, ends, below + rank_bit * (sums[1] - sums[0])

    first: tuple[Array, ...] = values, masses, xp.stack([0 * stop, stop]), 0 * masses
    _, sorted_masses, ends, below = fori_loop(0, bits, narrow, first)
    tied = running_sums(sorted_masses)[ends]
    return xp.stack([below + (tied[1] - tied[0]) / 2, running_sums(masses)[stop]])


def _of_one(arrays: tuple[Array, ...]) -> Array:
    """The weight of the concordant pairs, and of all the comparable ones."""
    risk, weight, *y = arrays
    xp, (order, event, stop, _, entries) = namespace(arrays), Ranking.of(*y)
    ranks, weight = xp.searchsorted(xp.sort(risk), risk[order]), weight[order]
    counts = _compared(ranks, ranks, weight, stop)
    if entries is not None:
        counts -= _compared(ranks, ranks[entries.waiting], weight[entries.waiting], entries.late)
    return counts @ (weight * event)


@portable
def _concordance(risk: Array, y: list[Array], weight: Array, undefined: float) -> Array:
    """`y` holds times and events, and then any strata and times of entry."""
    xp, weight = namespace(risk, y, weight), as_float(weight).astype(risk.dtype)
    arrays = xp.broadcast_arrays(risk, weight / weight.max(axis=-1, keepdims=True), *y)
    flat = tuple(array.reshape(-1, array.shape[-1]) for array in arrays)
    concordant, comparable = loop_map(_of_one, flat).T
    return ratio(concordant, comparable, undefined).reshape(arrays[0].shape[:-1])


def _scorer(output: Output, y: Array, weight: Array, undefined: float) -> Array:
    risk, *columns = working(output.raw, *(y[..., j] for j in range(y.shape[-1])))
    ok = within(NONNEGATIVE, columns[0], weight) & within(FLAG, columns[1], weight)
    return valid_if(ok, _concordance(risk, columns, weight, undefined))


@built_in("mean", _scorer, higher_is_better=True, target_columns=(2, 3, 4))
@matched
def concordance(
    prediction: Any, target: Any, *, weight: Any = None, undefined: float = math.nan
) -> jax.Array:
    """Harrell's C: the share of comparable pairs in which the earlier event had the higher risk.

    An event is comparable with any later time, and with a censored one that equals it. Equal risks
    count half. In cross-validation, pairs lie within a stratum. It takes O(n log n) time.

    Args:
        prediction: Risks, shape `(n,)`. Only their order matters.
        target: `(time, event)` or `(start, stop, event)`, as a tuple or as columns.
        weight: Row weights, shape `(n,)`. A pair has the product of its two.
        undefined: The value if no pair is comparable.

    Examples:
        >>> round(float(concordance([3, 1, 2, 0], ([1, 2, 3, 4], [1, 1, 0, 1]))), 4)
        0.8
    """
    risk, (*entry, time, event) = (
        numbers("prediction", prediction),
        times_and_events("target", target),
    )
    risk = risk[:, 0] if np.shape(risk)[1:] == (1,) else risk
    same_shape(prediction=risk, target=time)
    rows = weigh(weight, len(risk))
    ok = rows.check(NUMBER, "prediction", risk) & rows.check(NONNEGATIVE, "target's time", time)
    ok = ok & rows.check(FLAG, "target's event", event) & rows.ok
    values, *y = working(risk, time, event, *(0 * each for each in entry), *entry)
    return evaluate(_concordance, float_dtype(risk), ok, values, y, rows.weight, undefined)
