"""Walks the models from the strongest penalty down, starting each from the last two."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml._math.arrays import Array, Flag, namespace, scan
from jaxml._objective.model import PenalizedLoss
from jaxml._objective.penalty import ScaledPenalty
from jaxml.solvers._glm.problem import Problems


def along_path(
    problems: Problems,
    scaled: Callable[[PenalizedLoss], ScaledPenalty],
    solve: Callable[[Array, ScaledPenalty, Array, Any], tuple[Array, Any, Any]],
    first: Array,
    memory: Any,
    wanted: Flag = True,
) -> Any:
    """Solves every model, and returns their results in the models' own order.

    Args:
        solve: Takes a model's index and `scaled` penalty, a start and the memory, beginning
            with `first` and `memory`. Gives the next start, the new memory and a result.
        wanted: The models that `solve` does not skip. The others come last.
    """
    xp, models, smooth = namespace(first), problems.models, problems.models.stacked.penalty.smooth
    strengths = problems.strengths()
    order = xp.argsort(xp.where(wanted, -strengths, np.inf), stable=True)
    # Least squares with an L1 penalty is piecewise linear in it. A ridge acts on a log scale.
    gaps = xp.diff(xp.log(strengths[order]) if smooth else strengths[order])
    ratios = xp.concatenate([xp.zeros(2, first.dtype), gaps[1:] / gaps[:-1]])[: len(order)]
    ratios = xp.where((ratios > 0) & (ratios < 2), ratios, 0)

    def advance(carry: tuple[Array, Array, Any], item: tuple[Array, Array]) -> Any:
        (last, before, memory), (index, ratio) = carry, item
        penalty, start = scaled(models[index]), last + ratio * (last - before)
        if penalty.unscaled.piecewise_linear:
            face = penalty.face(last, xp.zeros_like(last))
            start = xp.minimum(xp.maximum(start, face.low), face.high)
        elif penalty.unscaled.restricts:
            start = penalty.prox(start, xp.zeros_like(start))
        theta, memory, result = solve(index, penalty, start, memory)
        return (theta, last, memory), result

    results = scan(advance, (first, first, memory), (order, ratios))[1]
    return jax.tree.map(lambda leaf: leaf[xp.argsort(order)], results)
