"""Losses that need no labels: of confidence, of pairs of views, of hidden entries."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxml import information
from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import same_shape
from jaxml._input.domains import as_array, floats, nan_unless, no_nan, shape_of
from jaxml._math.softmax_losses import label_loss
from jaxml.losses._masks import by_class, zeroed


def _class_logits(logits: ArrayLike) -> jax.Array:
    no_nan(logits=logits)
    (z,) = floats(logits)
    if z.shape[-1:] not in ((), (1,)):
        return z
    z = z.reshape(z.shape[:-1])
    return jnp.stack([jnp.where(z > 0, -z, 0), jnp.where(z > 0, 0, z)], axis=-1)


@matched
def entropy(logits: ArrayLike, *, where: ArrayLike | None = None, axis: int = -1) -> jax.Array:
    """The entropy of `softmax(logits)`. Minimising it moves a boundary away from unlabelled rows.

    Args:
        logits: Shape `(..., classes)`. A scalar, or a last axis of 1, is the log-odds of two.
        where: False for the entries to leave out, in the shape of the result.
        axis: That of the classes.

    Returns:
        One value per example, shape `(...)`.

    Examples:
        >>> round(float(entropy([0.0, 0.0])), 4)
        0.6931
    """
    mask, logits, _ = by_class(where, axis, logits)
    return zeroed(information.entropy(_class_logits(logits), logits=True), mask)


@matched
def pseudo_label(
    logits: ArrayLike,
    threshold: ArrayLike = 0.95,
    *,
    where: ArrayLike | None = None,
    axis: int = -1,
) -> jax.Array:
    """The cross-entropy against the likeliest class, or 0 if that is below the threshold.

    The loss jumps at the threshold, so minimise it with `solvers.descent`.

    Args:
        logits: Shape `(..., classes)`. A scalar, or a last axis of 1, is the log-odds of two.
        threshold: The probability at which a prediction becomes a label.
        where: False for the entries to leave out, in the shape of the result.
        axis: That of the classes.

    Returns:
        One value per example, shape `(...)`.

    Examples:
        >>> [round(v, 4) for v in pseudo_label([[4.0, 0.0], [1.0, 0.0]]).tolist()]
        [0.0181, 0.0]
    """
    mask, logits, _ = by_class(where, axis, logits)
    ok, z = domains.PROBABILITY.scalar("threshold", threshold), _class_logits(logits)
    loss = label_loss(z, jnp.argmax(z, axis=-1))
    return zeroed(jnp.where(jnp.exp(-loss) < jnp.asarray(threshold, z.dtype), 0, loss), mask, ok)


def _directions(
    first: ArrayLike, second: ArrayLike, temperature: ArrayLike, mask: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array, Any]:
    """Both views with the length that makes their products logits, the mask, and traced checks."""
    first, second = as_array(first), as_array(second)
    same_shape(first=first, second=second)
    if len(shape := shape_of(first)) != 2:
        raise ValueError(
            f"first and second must have shape (pairs, features), but they have shape {shape}. "
            "This loss takes a whole batch, so fit it with models.contrastive or models.coupled."
        )
    ok, kept = domains.POSITIVE.scalar("temperature", temperature), True
    if mask is not None:
        if shape_of(mask) != shape[:1]:
            raise ValueError(f"mask has shape {shape_of(mask)} but there are {shape[0]} pairs.")
        ok, kept = ok & domains.all_along(domains.FLAG("mask", mask)), as_array(mask) != 0
    for name, view in ("first", first), ("second", second):
        ok = ok & domains.all_along(domains.FINITE(name, view, kept), None)
    counts = jnp.broadcast_to(kept, shape[:1])

    def direction(view: jax.Array) -> jax.Array:
        view = jnp.where(counts[:, None], view, 0)
        reach = jax.lax.stop_gradient(jnp.abs(view).max(axis=1, keepdims=True))
        view = view / jnp.where(reach == 0, 1, reach)
        square = jnp.where(reach == 0, 1, jnp.sum(view**2, axis=1, keepdims=True))
        return view / jnp.sqrt(square * jnp.asarray(temperature, view.dtype))

    a, b = map(direction, floats(first, second))
    return a, b, counts, ok


def _pick(logits: jax.Array, allowed: jax.Array, partner: jax.Array) -> jax.Array:
    is_partner = jnp.arange(logits.shape[1])[None] == partner[:, None]
    return label_loss(jnp.where(allowed | is_partner, logits, -jnp.inf), partner)


@matched
def info_nce(
    first: ArrayLike,
    second: ArrayLike,
    temperature: ArrayLike = 0.1,
    *,
    symmetric: bool = True,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The cross-entropy of picking each row's partner from among all the rows of the other view.

    The logits are cosine similarities over the temperature. A row of zeros has similarity 0.

    Args:
        first: Embeddings, shape `(pairs, features)`.
        second: Their partners, the same shape.
        temperature: A positive scalar.
        symmetric: Averages both directions. False picks from `second` only.
        mask: False for a pair that is padding. It has loss 0, and is no other pair's negative.

    Returns:
        One value per pair.

    Examples:
        >>> round(float(info_nce(jnp.eye(2), jnp.eye(2), 1.0)[0]), 4)
        0.3133
    """
    a, b, counts, ok = _directions(first, second, temperature, mask)
    logits, partner = jnp.matmul(a, b.T, precision="highest"), jnp.arange(len(a))
    loss = _pick(logits, counts[None], partner)
    if symmetric:
        loss = (loss + _pick(logits.T, counts[None], partner)) / 2
    return nan_unless(jnp.where(counts, loss, 0), ok)


@matched
def nt_xent(
    first: ArrayLike,
    second: ArrayLike,
    temperature: ArrayLike = 0.1,
    *,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The cross-entropy of picking each row's partner from among the other rows of both views.

    The logits are cosine similarities over the temperature. It gives one value per pair.

    Args:
        first: Embeddings, shape `(pairs, features)`.
        second: Their partners, the same shape.
        temperature: A positive scalar.
        mask: False for a pair that is padding. It has loss 0, and is no other pair's negative.

    Examples:
        >>> round(float(nt_xent(jnp.eye(2), jnp.eye(2), 1.0)[0]), 4)
        0.5514
    """
    a, b, counts, ok = _directions(first, second, temperature, mask)
    views, n = jnp.concatenate([a, b]), len(a)
    allowed = jnp.tile(counts, 2)[None] & ~jnp.eye(2 * n, dtype=bool)
    logits = jnp.matmul(views, views.T, precision="highest")
    loss = _pick(logits, allowed, (jnp.arange(2 * n) + n) % (2 * n)).reshape(2, n).mean(axis=0)
    return nan_unless(jnp.where(counts, loss, 0), ok)


@matched
def masked_reconstruction(prediction: ArrayLike, target: ArrayLike, hidden: ArrayLike) -> jax.Array:
    """The mean squared error over the entries that were hidden from the model, or 0 if none were.

    Args:
        prediction: Shape `(..., features)`.
        target: The same shape.
        hidden: The same shape: true where an entry was hidden. The others may hold anything.

    Returns:
        One value per example, shape `(...)`.

    Examples:
        >>> float(masked_reconstruction([1.0, 9.0, 3.0], [0.0, 0.0, 0.0], [True, False, True]))
        5.0
    """
    prediction, target, flags = map(as_array, (prediction, target, hidden))
    same_shape(prediction=prediction, target=target, hidden=flags)
    if not flags.ndim:
        raise ValueError("prediction must have a last axis of features, but it is a scalar.")
    ok, flags = domains.all_along(domains.FLAG("hidden", flags)), flags != 0
    number = domains.Domain("not be NaN where it is hidden", lambda v: (v == v) | ~flags)
    number("prediction", prediction)
    number("target", target)
    prediction, target = floats(prediction, target)
    error = jnp.where(flags, prediction - target, 0)
    size = jnp.maximum(flags.sum(axis=-1), 1).astype(error.dtype)
    return nan_unless(jnp.sum(error**2, axis=-1) / size, ok)
