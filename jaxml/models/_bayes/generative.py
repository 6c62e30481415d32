"""What the Bayes classifiers share."""

from typing import Any

import numpy as np

from jaxml._core.contracts import LOG_LOSS, Model
from jaxml._core.status import Status
from jaxml._data import classes as _classes
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input import tables
from jaxml._input.domains import POSITIVE
from jaxml._math.arrays import Array, namespace
from jaxml._math.softmax_losses import label_loss
from jaxml._runtime.trees import host
from jaxml.models._estimated import Estimated


class Generative(Model, Estimated):
    """A classifier whose output is the joint log-density of a row and each class.

    It maximises the joint likelihood. Held-out rows are scored by cross-entropy, like those of any
    classifier, so that different models can be compared.
    """

    kind = "logits"
    loss_name = LOG_LOSS
    priors: Any
    classes: _classes.Classes | None

    def losses(self, outputs: Array, data: Data) -> Array:
        # A row that is impossible in every class has no conditional probabilities.
        return namespace(self, outputs).where(
            outputs.max(axis=-1) == -np.inf, np.inf, label_loss(outputs, data.y)
        )

    def read_classes(self, inputs: Inputs) -> tuple[_classes.Classes, Any]:
        """The classes, and their checked prior probabilities if the user gave any."""
        classes, priors = _classes.resolve(self.classes, inputs), self.priors
        if priors is None:
            return classes, None
        if isinstance(priors, dict):
            if set(priors) != set(classes):
                raise ValueError(f"priors names {tuple(priors)}, but the classes are {classes}.")
            priors = [priors[label] for label in classes]
        priors = inputs.floats(host(tables.numbers("priors", priors)))
        if priors.shape != (len(classes),):
            raise ValueError(f"priors has shape {priors.shape}, but the classes are {classes}.")
        inputs.require(POSITIVE.contains(priors), "priors", priors, POSITIVE.rule)
        return classes, priors


def ending(status: Any, objective: Array, weights: Array) -> Array:
    """A status that also accounts for absent classes and for overflow."""
    xp = namespace(status, objective)
    status = xp.maximum(status, xp.where((weights == 0).any(), Status.CLASS_ABSENT, 0))
    return xp.where(xp.isfinite(objective), status, Status.DIVERGED).astype(xp.int32)
