"""The loss of the best linear model with no columns, from which a null deviance counts."""

import numpy as np

from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace, stop_gradient, while_loop
from jaxml._objective.model import PenalizedLoss
from jaxml._objective.rows import Rows
from jaxml._runtime.failures import undefined_unless
from jaxml.families import Family

_MAX_STEPS = 200


def null_losses(model: PenalizedLoss, data: Data) -> Array:
    """Each row's loss, `(outputs or 1, n)`, at the best intercept and extra parameters alone.

    A built-in family's start is that intercept, except with an offset. Newton's steps lead there.
    """
    xp, rows, share = namespace(model, data), Rows.of(data.x, data), data.weight / data.weight.sum()
    family, level = model.family_on(rows.y, data.weight), rows.start(model, data.weight)
    offset = xp.broadcast_to(rows.offset, (len(level), len(share)))
    exact = data.offset is None and type(model.family).start is not Family.start
    if exact or not model.intercept or family.least_squares or family.kinked:
        return family.loss(level[:, None] + offset, rows.y)
    fixed, y, base, share = stop_gradient((family, rows.y, offset, share))

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        z = state[0][:, None] + base
        slope, curvature = fixed.slope(z, y) @ share, abs(fixed.curvature(z, y)) @ share
        # Outputs that interact may all move against each other, so each takes half a step.
        step = xp.clip(slope / xp.where(curvature > 0, curvature, 1), -1, 1) / min(2, len(z))
        return state[0] - step, abs(step).max(), state[2] + 1

    tolerance = float(np.finfo(share.dtype).eps) ** 0.5
    first = stop_gradient(level), xp.ones((), share.dtype), xp.int32(0)
    level = while_loop(lambda s: (s[1] > tolerance) & (s[2] < _MAX_STEPS), advance, first)[0]
    z = level[:, None] + offset
    return family.loss(undefined_unless(np.False_, z) if is_traced(z) else z, rows.y)
