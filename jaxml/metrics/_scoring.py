"""Gives each built-in metric the form of a model's output that it needs."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxml import metrics
from jaxml._input.domains import nan_unless
from jaxml._math.logits import below_top, log_softmax
from jaxml._math.output import Output
from jaxml.metrics._probabilistic import log_loss_of_logits
from jaxml.metrics._regression import poisson_deviance_of_logs
from jaxml.metrics._rows import masked

Needs = Literal["labels", "scores", "logits", "probabilities", "mean", "clusters"]


def _log_odds(output: Output) -> jax.Array:
    """Each class's log-odds against the rest, which unlike its probability never saturates."""
    if output.kind == "logit":
        return output.raw
    if output.raw.shape[-1] == 2:
        return output.raw[:, 1] - output.raw[:, 0]
    top, shifted = below_top(output.raw)
    lead = -jax.nn.logsumexp(jnp.where(top, -jnp.inf, shifted), axis=-1, keepdims=True)
    log_p = log_softmax(output.raw)
    return jnp.where(top, lead, log_p - jnp.log1p(-jnp.exp(log_p)))


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A built-in metric with its options, as a hashable function of a model's output.

    Attributes:
        metric: The public function.
        needs: What it takes as its prediction.
        higher_is_better: The direction in which to select.
        options: Its keywords, as sorted pairs.
    """

    metric: Callable[..., Any]
    needs: Needs
    higher_is_better: bool
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def takes_x(self) -> bool:
        """Whether its target is the rows of `x`, in place of `y`."""
        return self.metric is metrics.silhouette

    def with_family(self, family: str | None) -> "Scoring":
        """Tells a deviance the model's family, unless the user has named one."""
        if self.metric is not metrics.deviance or "family" in dict(self.options):
            return self
        if family is None:
            raise ValueError(
                "metrics.deviance cannot tell this model's family. "
                "Name it with functools.partial(metrics.deviance, family=...)."
            )
        return dataclasses.replace(self, options=(("family", family),))

    def __call__(self, output: Output, y: jax.Array, weight: jax.Array | None) -> jax.Array:
        """Scores `output` against class indices or targets, ignoring rows of zero weight."""
        raw = jnp.asarray(output.raw)
        output = Output(output.kind, raw if weight is None else masked(raw, jnp.asarray(weight)))
        if output.kind == "clusters" and self.needs != "clusters":
            raise ValueError(
                f"metrics.{self.metric.__name__} cannot score clusters, whose numbering is "
                "arbitrary. Use adjusted_rand, normalized_mutual_information or silhouette."
            )
        scorers = {"mean": self._regression, "clusters": self._clustering}
        score = scorers.get(self.needs, self._classification)
        return score(output, y, weight).astype(jnp.result_type(raw, float))

    def _clustering(self, output: Output, y: jax.Array, weight: jax.Array | None) -> jax.Array:
        logits, options = output.logits, dict(self.options)
        if self.takes_x:
            options["classes"] = max(logits.shape[-1], 2)
        value = self.metric(output.labels, y, weight=weight, **options)
        return nan_unless(value, ~jnp.isnan(logits).any())

    def _regression(self, output: Output, y: jax.Array, weight: jax.Array | None) -> jax.Array:
        name, options = self.metric.__name__, dict(self.options)
        if output.kind == "logit" and options.get("family") == "bernoulli":
            return 2 * log_loss_of_logits(output.logits, y, weight=weight, classes=2)
        if output.kind in ("logit", "logits"):
            raise ValueError(
                f"metrics.{name} scores a regression, but the model is a classifier. "
                "Use metrics.brier or metrics.log_loss to score its probabilities."
            )
        if output.kind == "log_mean" and options.get("family") == "poisson":
            return poisson_deviance_of_logs(output.raw, y, weight=weight)
        return self.metric(output.mean, y, weight=weight, **options)

    def _classification(self, output: Output, y: jax.Array, weight: jax.Array | None) -> jax.Array:
        name, options = self.metric.__name__, dict(self.options)
        if output.kind not in ("logit", "logits"):
            raise ValueError(
                f"metrics.{name} scores a classifier, but the model predicts a mean. If a custom "
                "model's predict returns logits, say so with models.custom(..., output='logits')."
            )
        logits = output.logits
        if logits.ndim != 2:
            raise ValueError(
                f"metrics.{name} scores one label per row, but the model's {output.kind!r} output "
                f"has shape {output.raw.shape}."
            )
        classes = logits.shape[1]
        parameters = inspect.signature(self.metric).parameters
        default = parameters["average"].default if "average" in parameters else None
        if classes != 2 and options.get("average", default) == "binary":
            raise ValueError(
                f"metrics.{name} scores two classes, but the model has {classes}. Choose an "
                f"average, as in functools.partial(metrics.{name}, average='macro')."
            )
        if "classes" in parameters:
            options["classes"] = classes
        if self.needs == "logits":
            return log_loss_of_logits(logits, y, weight=weight, classes=classes)
        if self.needs == "scores":
            return self.metric(_log_odds(output), y, weight=weight, **options)
        if self.needs == "probabilities":
            mean = output.mean if output.kind == "logit" else jnp.exp(log_softmax(logits))
            return self.metric(mean, y, weight=weight, **options)
        # argmax names a class even for a row of NaN, and accuracy does not know the classes.
        sound = (logits.max(axis=1) > -jnp.inf) & ~jnp.isnan(logits).any(axis=1)
        value = self.metric(output.labels, y, weight=weight, **options)
        sound = sound & (y >= 0) & (y < classes)
        return nan_unless(value, jnp.all(sound if weight is None else sound | (weight == 0)))


_BUILT_IN = (
    Scoring(metrics.accuracy, "labels", True),
    Scoring(metrics.balanced_accuracy, "labels", True),
    Scoring(metrics.precision, "labels", True),
    Scoring(metrics.recall, "labels", True),
    Scoring(metrics.specificity, "labels", True),
    Scoring(metrics.false_positive_rate, "labels", False),
    Scoring(metrics.f1, "labels", True),
    Scoring(metrics.fbeta, "labels", True),
    Scoring(metrics.matthews, "labels", True),
    Scoring(metrics.roc_auc, "scores", True),
    Scoring(metrics.average_precision, "scores", True),
    Scoring(metrics.log_loss, "logits", False),
    Scoring(metrics.brier, "probabilities", False),
    Scoring(metrics.mse, "mean", False),
    Scoring(metrics.rmse, "mean", False),
    Scoring(metrics.mae, "mean", False),
    Scoring(metrics.r2, "mean", True),
    Scoring(metrics.deviance, "mean", False),
    Scoring(metrics.adjusted_rand, "clusters", True),
    Scoring(metrics.normalized_mutual_information, "clusters", True),
    Scoring(metrics.silhouette, "clusters", True),
)
_NOT_SCALAR = (metrics.confusion_matrix, metrics.roc_curve, metrics.precision_recall_curve)


def scoring_of(function: Any) -> Scoring | None:
    """The `Scoring` of a built-in metric or of a keyword `functools.partial` of one, else None.

    Raises:
        ValueError: If it is built in, but gives no single score or has an option that cannot apply.
    """
    options: dict[str, Any] = {}
    while isinstance(function, functools.partial) and not function.args:
        options, function = function.keywords | options, function.func
    found = next((each for each in _BUILT_IN if each.metric is function), None)
    by_class = found and options.get("average", "") is None
    if by_class or any(function is each for each in _NOT_SCALAR):
        raise ValueError(
            f"metrics.{function.__name__} gives an array here, not one score. "
            "Keep the predictions and call it on those."
        )
    if found is None:
        return None
    allowed = set(list(inspect.signature(function).parameters)[2:]) - {"weight", "classes"}
    for name, value in options.items():
        if name not in allowed or np.ndim(value):
            raise ValueError(
                f"metrics.{function.__name__} cannot take {name}={value!r} when it scores a model; "
                f"its options there are the scalars {sorted(allowed)}."
            )
    plain = {name: np.asarray(value).item() for name, value in options.items()}
    # NaN is the default of `undefined`, and would make equal options compare unequal.
    pairs = [(k, v) for k, v in sorted(plain.items()) if k != "undefined" or v == v]
    return dataclasses.replace(found, options=tuple(pairs))
