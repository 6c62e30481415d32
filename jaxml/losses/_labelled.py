"""Losses of a prediction against its target."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxml._input import domains
from jaxml._input.arguments import matched, matched_positions
from jaxml._input.checks import is_traced, same_shape
from jaxml._input.domains import aligned, as_array, floats, nan_unless, no_nan, shape_of
from jaxml._math.logits import binary_loss
from jaxml._math.softmax_losses import label_loss, target_kl, target_loss
from jaxml.losses._masks import by_class, masked, to_last, zeroed

_SIGN = domains.Domain("be 1, or else 0 or -1", lambda v: (abs(v) == 1) | (v == 0))


def _pair(**arrays: ArrayLike) -> list[jax.Array]:
    """Two float arrays of one shape."""
    converted = floats(*arrays.values())
    same_shape(**dict(zip(arrays, converted, strict=True)))
    no_nan(**arrays)
    return converted


def _error(prediction: ArrayLike, target: ArrayLike, where: Any) -> tuple[Any, jax.Array]:
    """The flags of `where`, and the error, which is 0 where they are false."""
    mask, prediction, target = masked(where, prediction=prediction, target=target)
    prediction, target = _pair(prediction=prediction, target=target)
    return mask, prediction - target


def _classes(logits: ArrayLike, target: ArrayLike) -> int:
    shape = shape_of(logits)
    if not shape or shape[-1] < 2:
        raise ValueError(
            f"logits has shape {shape} for a target of shape {shape_of(target)}, but needs a last "
            "axis of at least two classes. For one logit per example, use binary_cross_entropy."
        )
    return shape[-1]


def _is_target(name: str, values: ArrayLike) -> Any:
    """Checks probabilities, leaving traced signs to the loss, which saves a pass over them."""
    return (domains.sums_to_one if is_traced(values) else domains.on_simplex)(name, values)


@matched
def squared_error(
    prediction: ArrayLike, target: ArrayLike, *, where: ArrayLike | None = None
) -> jax.Array:
    """`(prediction - target)**2`, with no factor of a half.

    Args:
        prediction: Any shape.
        target: The same shape.
        where: False for the entries to leave out, in the shape of the result.

    Returns:
        One value per element.

    Examples:
        >>> squared_error([1.0, 4.0], [2.0, 2.0]).tolist()
        [1.0, 4.0]
    """
    mask, error = _error(prediction, target, where)
    return zeroed(jnp.square(error), mask)


@matched
def mse(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis: int | tuple[int, ...] = -1,
) -> jax.Array:
    """The mean of the squared error over the last axis.

    Like `cross_entropy`, it gives a scalar for one vector and one value per row for a matrix.

    Args:
        prediction: Shape `(..., targets)`, or a scalar.
        target: The same shape.
        where: False for the entries to leave out of the mean, in the shape of `target`. A mean of
            none is 0.
        axis: The axis or axes to average over, in place of the last.

    Examples:
        >>> float(mse([1.0, 4.0], [2.0, 2.0]))
        2.5
    """
    squares = squared_error(prediction, target, where=where)
    if not squares.ndim:
        return squares
    if where is None:
        return squares.mean(axis)
    sizes = jnp.broadcast_to(as_array(where) != 0, squares.shape).sum(axis, dtype=squares.dtype)
    return squares.sum(axis) / jnp.maximum(sizes, 1)


@matched
def absolute_error(
    prediction: ArrayLike, target: ArrayLike, *, where: ArrayLike | None = None
) -> jax.Array:
    """`|prediction - target|`, with derivative 0 where they are equal.

    Args:
        prediction: Any shape.
        target: The same shape.
        where: False for the entries to leave out, in the shape of the result.

    Returns:
        One value per element.

    Examples:
        >>> absolute_error([1.0, 4.0], [2.0, 2.0]).tolist()
        [1.0, 2.0]
    """
    mask, error = _error(prediction, target, where)
    return zeroed(((error > 0).astype(error.dtype) - (error < 0)) * error, mask)


@matched
def huber(
    prediction: ArrayLike,
    target: ArrayLike,
    delta: ArrayLike = 1.0,
    *,
    where: ArrayLike | None = None,
) -> jax.Array:
    """`e**2 / 2` for an error `|e| <= delta`, and `delta * (|e| - delta / 2)` beyond.

    Optax's form has a second derivative of 1/4 at `|e| = delta`, which belongs to neither side.

    Args:
        prediction: Any shape.
        target: The same shape.
        delta: Where the loss turns linear: positive, a scalar or one per element.
        where: False for the entries to leave out, in the shape of the result.

    Returns:
        One value per element.

    Examples:
        >>> huber([0.5, 3.0], [0.0, 0.0]).tolist()
        [0.125, 2.5]
    """
    mask, error = _error(prediction, target, where)
    ok = domains.POSITIVE("delta", delta)
    error, delta = aligned(prediction=error, delta=delta)
    size = jnp.abs(error)
    inner = jnp.where(size > delta, 0, error)
    return zeroed(jnp.where(size > delta, delta * (size - delta / 2), inner * inner / 2), mask, ok)


@matched
def pinball(
    prediction: ArrayLike,
    target: ArrayLike,
    quantile: ArrayLike = 0.5,
    *,
    where: ArrayLike | None = None,
) -> jax.Array:
    """`max(quantile * r, (quantile - 1) * r)` for `r = target - prediction`.

    Its minimiser is that quantile of the target.

    Args:
        prediction: Any shape.
        target: The same shape.
        quantile: Between 0 and 1: a scalar, or one per entry of the last axis.
        where: False for the entries to leave out, in the shape of the result.

    Returns:
        One value per element.

    Examples:
        >>> pinball([0.0, 2.0], [1.0, 1.0], 0.75).tolist()
        [0.75, 0.25]
    """
    mask, error = _error(prediction, target, where)
    ok = domains.PROBABILITY("quantile", quantile)
    error, quantile = aligned(prediction=error, quantile=quantile)
    return zeroed(jnp.where(error >= 0, 1 - quantile, -quantile) * error, mask, ok)


@matched_positions
def hinge(scores: ArrayLike, labels: ArrayLike, *, where: ArrayLike | None = None) -> jax.Array:
    """`max(0, 1 - s * scores)`, where `s` is 1 for the positive class and -1 for the other.

    Optax's form gives a constant for label 0.

    Args:
        scores: Any shape.
        labels: The same shape: 1 for the positive class, and 0 or -1 for the other.
        where: False for the entries to leave out, in the shape of the result.

    Returns:
        One value per element.

    Examples:
        >>> hinge([2.0, 0.5], [1, 0]).tolist()
        [0.0, 1.5]
    """
    mask, scores, labels = masked(where, scores=scores, labels=labels)
    ok = _SIGN("labels", labels)
    scores, labels = _pair(scores=scores, labels=labels)
    gap = 1 - nan_unless(jnp.where(labels == 1, 1, -1).astype(scores.dtype), ok) * scores
    return zeroed(jnp.where(gap <= 0, 0, gap), mask)


@matched_positions
def smooth_labels(probabilities: ArrayLike, smoothing: ArrayLike, *, axis: int = -1) -> jax.Array:
    """`(1 - smoothing) * probabilities + smoothing / classes`.

    Args:
        probabilities: One-hot labels or probabilities, shape `(..., classes)`.
        smoothing: A scalar between 0 and 1.
        axis: That of the classes.

    Returns:
        Probabilities of the same shape.

    Examples:
        >>> smooth_labels([0, 1], 0.5).tolist()
        [0.25, 0.75]
    """
    if not shape_of(probabilities):
        raise ValueError("probabilities must have a last axis of classes, but it is a scalar.")
    probabilities = to_last("probabilities", probabilities, axis)
    rows = domains.on_simplex("probabilities", probabilities)
    target, _ = floats(probabilities, smoothing)
    smoothed = _smoothed(target, smoothing, target.shape[-1])
    return jnp.moveaxis(nan_unless(smoothed, rows if rows is True else rows[..., None]), -1, axis)


def _smoothed(target: jax.Array, smoothing: ArrayLike, classes: int) -> jax.Array:
    ok = domains.PROBABILITY.scalar("smoothing", smoothing)
    share = jnp.asarray(smoothing, target.dtype)
    return nan_unless((1 - share) * target + share / classes, ok)


@matched_positions
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    smoothing: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis: int = -1,
) -> jax.Array:
    """`-sum_c target_c * log(softmax(logits)_c)`.

    In float32 Optax's form returns 0 once the right class leads by 17. This one keeps its relative
    accuracy until the result underflows, and so does its gradient.

    Args:
        logits: Shape `(..., classes)`. `-inf` rules a class out.
        labels: Class indices of shape `(...)`, as integers or whole floats; or probabilities in
            the shape of `logits`.
        smoothing: The share of the target to spread evenly over all classes.
        where: False for the entries to leave out, in the shape of the result.
        axis: That of the classes.

    Returns:
        One value per example, shape `(...)`.

    Examples:
        >>> f"{cross_entropy([16.75, 0.0, -1.0], 0):.4e}"
        '7.2714e-08'
        >>> tokens = jnp.array([1, -100])
        >>> cross_entropy(jnp.zeros((2, 4)), tokens, where=tokens >= 0).round(2)
        Array([1.39, 0.  ], dtype=float32)
    """
    mask, logits, labels = by_class(where, axis, logits, labels)
    classes, shape, given = _classes(logits, labels), shape_of(logits), shape_of(labels)
    no_nan(logits=logits)
    if given == shape:
        check = _is_target if smoothing is None else domains.on_simplex
        ok = check("labels given as probabilities", labels)
        logits, target = floats(logits, labels)
    elif given == shape[:-1]:
        ok = domains.labels_below(classes)("labels", labels)
        (logits,), index = floats(logits), jnp.asarray(as_array(labels).astype("int32"))
        if smoothing is None:
            return zeroed(label_loss(logits, index), mask, ok)
        target = jax.nn.one_hot(index, classes, dtype=logits.dtype)
    else:
        raise ValueError(
            f"logits has shape {shape} but labels has shape {given}; labels must have shape "
            f"{shape[:-1]}, or {shape} for probabilities."
        )
    if smoothing is not None:
        target = _smoothed(target, smoothing, classes)
    return zeroed(target_loss(logits, target), mask, ok)


@matched_positions
def binary_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    smoothing: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> jax.Array:
    """`-y log(p) - (1 - y) log(1 - p)`, where `p = sigmoid(logits)`.

    Optax's form is NaN at an infinite logit.

    Args:
        logits: Log-odds of the positive class, any shape.
        labels: The same shape: 0, 1, or a probability between them.
        smoothing: The share of the target to spread evenly over both classes.
        where: False for the entries to leave out, in the shape of the result.

    Returns:
        One value per element.

    Examples:
        >>> binary_cross_entropy([jnp.inf, -jnp.inf], [1, 0]).tolist()
        [0.0, 0.0]
    """
    mask, logits, labels = masked(where, logits=logits, labels=labels)
    ok = domains.PROBABILITY("labels", labels)
    logits, ones = _pair(logits=logits, labels=labels)
    zeros = 1 - ones
    if smoothing is not None:
        ones, zeros = _smoothed(ones, smoothing, 2), _smoothed(zeros, smoothing, 2)
    return zeroed(binary_loss(logits, ones, zeros), mask, ok)


@matched
def kl_divergence(
    logits: ArrayLike,
    target_probabilities: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis: int = -1,
) -> jax.Array:
    """`sum_c t_c log(t_c / softmax(logits)_c)`: the cross-entropy less the target's entropy.

    Optax's form is often negative for close distributions. This one never is.

    Args:
        logits: Shape `(..., classes)`. `-inf` rules a class out.
        target_probabilities: `t`, the same shape, summing to 1 along the last axis.
        where: False for the entries to leave out, in the shape of the result.
        axis: That of the classes.

    Returns:
        One value per example, shape `(...)`.

    Examples:
        >>> round(float(kl_divergence([0.0, 0.0], [0.25, 0.75])), 5)
        0.13081
    """
    mask, logits, target_probabilities = by_class(where, axis, logits, target_probabilities)
    _classes(logits, target_probabilities)
    z, target = _pair(logits=logits, target_probabilities=target_probabilities)
    ok = _is_target("target_probabilities", target_probabilities)
    return zeroed(target_kl(z, target), mask, ok)
