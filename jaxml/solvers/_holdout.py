"""Sets rows aside for early stopping, class by class. Only rows that have weight are read."""

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Bound, Problem
from jaxml._data.rows import Data
from jaxml._runtime.trees import is_float
from jaxml.solvers._sampling import shuffled


def hold_out(
    model: Bound,
    problem: Problem,
    data: Data,
    groups: jax.Array | None,
    fraction: float,
    key: jax.Array,
) -> tuple[Data, Data]:
    """The training rows and the validation rows: a fraction of the labelled rows, or of groups.

    A classifier's are stratified, and every class keeps a row in training. So there may be fewer
    validation rows than the fraction asks for, or none.
    """
    n, labelled = len(data.weight), data.scored.weight
    units = jnp.arange(n) if groups is None else groups
    present = jnp.zeros(n, bool).at[units].max(labelled > 0)
    count = present.sum(dtype=jnp.int32)
    seed = jax.random.bits(key, dtype=jnp.uint32)
    places = shuffled(seed, jnp.int32(0), jnp.cumsum(present) - 1, count)
    # In float32 at either width, so that both round alike.
    wanted = jnp.clip(jnp.round(fraction * count.astype(jnp.float32)), 1, count - 1)
    classes, exclusive = _classes(model, problem, data)
    if classes is None:
        chosen = places < wanted
    else:
        place = jnp.where(labelled > 0, places[units], n)
        counts = jnp.zeros(classes.shape, jnp.float32).at[place].add(classes, mode="drop")
        chosen = _stratified(counts, count, wanted, exclusive)[places]
    aside = (present & chosen)[units]
    validation_rows = data.weighted(jnp.where(aside, labelled, 0)).masked()
    return data.weighted(jnp.where(aside, 0, data.weight)), validation_rows


def _classes(model: Bound, problem: Problem, data: Data) -> tuple[jax.Array | None, bool]:
    """Which classes each row has, shape `(n, classes)`, and whether a row has one label only."""
    y, classifier = data.y, model.kind in ("logit", "logits")
    unknown = model.kind == "mean" and getattr(model, "meaning", None) in ("likelihood", "unknown")
    if not (classifier or unknown) or not isinstance(y, jax.Array) or y.ndim > 2:
        return None, False
    output = jax.eval_shape(lambda: model.outputs(problem.params(problem.start), data))
    shape, columns = getattr(output, "shape", y.shape), y.reshape(len(y), -1)
    if columns.shape[1] == 1 and not is_float(y) and len(shape) == 2 and shape[1] > 1:
        return columns == jnp.arange(shape[1])[None], True
    if model.kind == "logits":
        if y.shape != shape:
            return None, False
        return jax.nn.one_hot(jnp.argmax(y, axis=1), shape[1], dtype=bool), True
    if classifier and columns.shape[1] == 2 and len(shape) == 1:
        return columns > 0, True  # Counts of successes and failures.
    # A loss of the user's own does not say that it classifies, but 0 and 1, or -1 and 1, do.
    columns = columns.astype(data.weight.dtype)
    binary = jnp.all((columns == 0) | (abs(columns) == 1), where=data.scored.weight[:, None] > 0)
    return jnp.hstack([columns > 0, columns < 1]) & (classifier | binary), columns.shape[1] == 1


def _stratified(
    counts: jax.Array, count: jax.Array, wanted: jax.Array, exclusive: bool
) -> jax.Array:
    """Chooses `wanted` of the first `count` units, which are rows or groups in a random order.

    A unit's stratum is the class of which it holds the largest share. The strata divide `wanted` by
    the method of largest remainders, and each gives up its first units.

    `counts` holds each unit's rows of each class. Unless a row's one label is `exclusive`, each row
    may be the last of some label, and then none is protected.
    """
    order = jnp.arange(len(counts))
    present, totals = order < count, counts.sum(axis=0)

    def protect(kept: jax.Array, holds: jax.Array) -> tuple[jax.Array, None]:
        last = jnp.max(jnp.where(holds, order, -1))
        return kept | ((order == last) & ~jnp.any(kept & holds)), None

    # Rarest first, since a group that is kept for one class may serve for others.
    kept = jax.lax.scan(protect, jnp.zeros_like(present), (counts > 0).T[jnp.argsort(totals)])[0]
    spare = present & ~kept
    if not exclusive:
        spare = jnp.where(spare.any(), spare, present)
    stratum = jnp.argmax(counts / jnp.maximum(totals, 1)[None], axis=1)
    members = jax.nn.one_hot(stratum, len(totals), dtype=bool) & present[:, None]
    ranks = jnp.cumsum(members & spare[:, None], axis=0, dtype=jnp.int32)
    ideal = members.sum(axis=0).astype(jnp.float32) * wanted / count.astype(jnp.float32)
    quota = jnp.minimum(jnp.floor(ideal), ranks[-1].astype(jnp.float32))
    remainder = jnp.where(quota < ranks[-1], ideal - quota, -1)
    # Ties go to the stratum whose unit comes first, which is a fair draw.
    turn = jnp.argsort(jnp.lexsort((jnp.argmax(members, axis=0), -remainder)))
    return spare & (ranks[order, stratum] <= (quota + (turn < wanted - quota.sum()))[stratum])
