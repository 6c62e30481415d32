"""The forms in which a metric may take a model's output, which may have leading axes."""

from collections.abc import Callable

from jaxml._math.arrays import Array, namespace, special_functions
from jaxml._math.logits import below_top, log_softmax
from jaxml._math.output import Output


def class_count(output: Output) -> int:
    """The number of a classifier's classes."""
    return 2 if output.kind == "logit" else output.logits.shape[-1]


def labels(output: Output) -> Array:
    """The index of the most probable class."""
    return (output.raw > 0 if output.kind == "logit" else output.labels).astype("int32")


def log_odds(output: Output) -> Array:
    """Each class's log-odds against the rest, or of two the last one's. They never saturate."""
    raw = output.raw
    if class_count(output) == 2:
        return raw if output.kind == "logit" else raw[..., 1] - raw[..., 0]
    xp, (top, shifted) = namespace(raw), below_top(raw)
    others = xp.where(top, -xp.inf, shifted)
    rest = special_functions(raw).logsumexp(others, axis=-1, keepdims=True)
    log_p = others - xp.log1p(xp.exp(rest))
    return xp.where(top, -rest, log_p - xp.log1p(-xp.exp(log_p)))


def probabilities(output: Output) -> Array:
    """Each class's probability, or of two the last one's."""
    if output.kind == "logit":
        return output.mean
    each = namespace(output.raw).exp(log_softmax(output.raw))
    return each[..., 1] if class_count(output) == 2 else each


FORMS: dict[str, Callable[[Output], Array]] = {
    "labels": labels,
    "scores": log_odds,
    "probabilities": probabilities,
    "logits": lambda output: output.logits,
    "mean": lambda output: output.mean,
}
