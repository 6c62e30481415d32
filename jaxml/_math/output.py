"""What a model's raw output means, and the forms in which metrics and users want it."""

from typing import Literal, NamedTuple

from jaxml._math.arrays import Array, namespace, special_functions
from jaxml._math.logits import below_top, log_softmax, sigmoid

Kind = Literal["mean", "log_mean", "logit", "logits", "clusters"]


class Output(NamedTuple):
    """A model's raw output for `n` rows, after any leading axes.

    Attributes:
        kind: `"mean"` and `"log_mean"` are regressions. `"logit"` is the log-odds of the last of
            two classes, shape `(n,)`. `"logits"` has shape `(n, classes)` and may hold `-inf`.
            `"clusters"` is like `"logits"`, for groups that are not the classes of `y`.
        raw: The values.
    """

    kind: Kind
    raw: Array

    @property
    def mean(self) -> Array:
        """The expected target: a mean, or probabilities in the shape of `raw`."""
        if self.kind in ("logits", "clusters"):
            return special_functions(self.raw).softmax(self.raw, axis=-1)
        if self.kind == "logit":
            return sigmoid(self.raw)
        return namespace(self.raw).exp(self.raw) if self.kind == "log_mean" else self.raw

    @property
    def logits(self) -> Array:
        """Logits of shape `(n, classes)`, for either kind of classifier."""
        if self.kind == "logit":
            xp = namespace(self.raw)
            return xp.stack([xp.minimum(-self.raw, 0), xp.minimum(self.raw, 0)], axis=-1)
        if self.kind not in ("logits", "clusters"):
            raise ValueError(
                "The model predicts a mean, not classes. If a custom model's predict returns "
                "logits, say so with models.custom(..., output='logits')."
            )
        return self.raw

    @property
    def class_count(self) -> int:
        """The number of a classifier's classes."""
        return 2 if self.kind == "logit" else self.logits.shape[-1]

    @property
    def labels(self) -> Array:
        """The index of the most probable class."""
        best = self.raw > 0 if self.kind == "logit" else self.logits.argmax(axis=-1)
        return best.astype("int32")

    @property
    def scores(self) -> Array:
        """Each class's log-odds against the rest, or of two the last one's. They never saturate."""
        raw = self.raw
        if self.class_count == 2:
            return raw if self.kind == "logit" else raw[..., 1] - raw[..., 0]
        xp, (top, shifted) = namespace(raw), below_top(raw)
        others = xp.where(top, -xp.inf, shifted)
        rest = special_functions(raw).logsumexp(others, axis=-1, keepdims=True)
        log_p = others - xp.log1p(xp.exp(rest))
        return xp.where(top, -rest, log_p - xp.log1p(-xp.exp(log_p)))

    @property
    def probabilities(self) -> Array:
        """Each class's probability, or of two the last one's."""
        if self.kind == "logit":
            return self.mean
        each = namespace(self.raw).exp(log_softmax(self.raw))
        return each[..., 1] if self.class_count == 2 else each
