"""The held-out loss of a model that scores only whole sets of rows, as Cox's does.

It is what the held-out rows add to the loss of the training rows (Verweij and van Houwelingen).
That has a meaning even for a single row. It grows with the risk sets, so a learning curve scores
every subset beside all the training rows of its fold.
"""

from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Work
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, loop_map, namespace, on_host, portable, weighted_sum
from jaxml._math.rows import by_rows
from jaxml._runtime.failures import differentiable_where
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import host


def added_losses(scored: Work, params: Any, alone: bool) -> Array:
    """The losses per unit of the weight that `scored` holds out, shape `(models, folds, seeds)`.

    If `alone`, the rows are scored as a set of their own, with no others.
    """
    arrays = scored, params
    return host(_added(*(arrays if on_host(arrays) else to_device(arrays)), alone))


@portable(static="alone")
def _added(scored: Work, params: Any, alone: bool) -> Array:
    xp, models, (count, folds, seeds) = namespace(scored, params), scored.models, scored.shape
    which, data = models.indices.repeat(seeds), scored.data
    available = scored.folds.available
    if is_traced(data.weight):
        data = data.weighted(differentiable_where(data.weight > 0, data.weight))

    def of_fold(fold: Array) -> Array:
        fits = jax.tree.map(lambda a: a[:, fold].reshape(1, len(which), *a.shape[3:]), params)
        tests = scored.folds.tests(fold)

        def losses(rows: Array) -> Array:
            weight = xp.where(rows, data.weight, 0)
            own = data.weighted(weight).masked() if is_traced(data) else data.weighted(weight)
            found = models[0].evaluate_blocks(models, which, fits, by_rows(lambda a: a[None], own))
            return xp.where(weight[None] > 0, found[1][0], 0)

        weight = data.weight @ tests.astype(data.weight.dtype)
        trains = scored.folds.trains(fold) if available is None else available[fold]
        changes = losses(tests) if alone else losses(tests | trains) - losses(trains & ~tests)
        added = weighted_sum(changes, data.weight[None])
        return added.reshape(count, seeds) / xp.where(weight > 0, weight, 1)

    found = loop_map(of_fold, np.arange(folds, dtype=np.int32), heavy=scored.folds.n > 5000)
    return found.swapaxes(0, 1)
