"""Log-probabilities from logits, accurate in value and derivatives for confident predictions."""

from jaxml._math.arrays import Array, namespace, portable, special_functions


def times(weight: Array, value: Array) -> Array:
    """`weight * value`, with `0 * inf = 0` in the value and its derivatives."""
    xp = namespace(weight, value)
    return weight * xp.where((weight == 0) & xp.isinf(value), 0, value)


def safe_log(x: Array) -> Array:
    """`log(x)`, with derivative 0 instead of infinity at 0."""
    xp = namespace(x)
    return xp.where(x == 0, -xp.inf, xp.log(xp.where(x == 0, 1, x)))


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`. Unlike JAX's, its second derivative survives at large `x`."""
    xp = namespace(x)
    return xp.where(x > 0, x, 0) + xp.log1p(xp.exp(xp.where(x > 0, -x, x)))


def one_hot(labels: Array, classes: int) -> Array:
    """Marks each label's place along a new last axis."""
    index = namespace(labels).arange(classes, dtype="int32")
    return labels[..., None].astype("int32") == index.reshape(*[1] * labels.ndim, -1)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`."""
    return special_functions(x).expit(x)


def below_top(logits: Array) -> tuple[Array, Array]:
    """Marks one largest logit in each row, and subtracts it from the row."""
    xp = namespace(logits)
    top = one_hot(xp.argmax(logits, axis=-1), logits.shape[-1])
    largest = xp.sum(xp.where(top, logits, 0), axis=-1, keepdims=True)
    return top, xp.where(top, 0, logits - largest)


@portable
def log_softmax(logits: Array) -> Array:
    """Log-probabilities along the last axis.

    The largest class contributes exactly 1 to the normaliser. Leaving it out of the sum and using
    `log1p` keeps the others, which `jax.nn.log_softmax` rounds away past a margin of 17.
    """
    xp = namespace(logits)
    top, shifted = below_top(logits)
    others = xp.sum(xp.where(top, 0, xp.exp(shifted)), axis=-1, keepdims=True)
    return shifted - xp.log1p(others)


@portable
def binary_loss(logits: Array, ones: Array, zeros: Array) -> Array:
    """`-ones * log(p) - zeros * log(1 - p)`, where `p = sigmoid(logits)`."""
    xp = namespace(logits, ones, zeros)
    margin = xp.where(logits > 0, logits, -logits)
    wrong = xp.where(logits > 0, zeros, ones)
    return (ones + zeros) * xp.log1p(xp.exp(-margin)) + times(wrong, margin)
