"""Bayes classifiers with a Gaussian for each class."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._runtime import tables
from jaxml._runtime.inputs import Data, Inputs
from jaxml._runtime.trees import frozen, host, stack, static
from jaxml._softmax_losses import label_loss
from jaxml.model import Bound, Model, Predictor, Solution
from jaxml.models import _classes
from jaxml.models._estimated import Estimated, LogitsPredictor, cast, matrix_of
from jaxml.solvers._em import Sample, em
from jaxml.solvers._gaussians import Estimator, Moments
from jaxml.status import Status


class Generative(Model, Estimated):
    """A classifier whose output is the joint log-density of a row and each class.

    It maximises the joint likelihood. Held-out rows are scored by cross-entropy, like those of any
    classifier, so that different models can be compared.
    """

    kind = "logits"
    priors: Any
    classes: _classes.Classes | None

    @property
    def loss_name(self) -> str:
        return "log loss"

    def losses(self, outputs: jax.Array, data: Data) -> jax.Array:
        # A row that is impossible in every class has no conditional probabilities.
        return jnp.where(outputs.max(axis=-1) == -jnp.inf, jnp.inf, label_loss(outputs, data.y))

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
        inputs.require((priors > 0) & (priors < np.inf), "priors", priors, "be positive and finite")
        return classes, priors


def ending(status: Any, objective: jax.Array, weights: jax.Array) -> jax.Array:
    """A status that also accounts for absent classes and for overflow."""
    status = jnp.maximum(status, jnp.where((weights == 0).any(), Status.CLASS_ABSENT, 0))
    return jnp.where(jnp.isfinite(objective), status, Status.DIVERGED).astype(jnp.int32)


def _widened(moments: Moments) -> Moments:
    """The same means with the variances of all the rows, which are 1 in working units.

    A few labels give variances that are too small, and EM may never recover from that start.
    """
    mass, first, shift = moments.mass[:, None], moments.first, moments.shift
    if moments.second.ndim == 2:
        return moments._replace(second=mass + first * shift)
    unit = jnp.eye(first.shape[1], dtype=first.dtype)[None]
    return moments._replace(second=mass[..., None] * unit + first[..., None] * shift[:, None])


@frozen
class GaussianClasses(Generative):
    """Gaussian naive Bayes, or discriminant analysis."""

    shrinkage: Any
    unlabelled_weight: Any
    floor: Any
    tol: Any
    priors: Any
    form: str = static()
    max_steps: int = static()
    classes: _classes.Classes | None = static()

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        if init is not None:
            raise ValueError("A Bayes classifier starts from its labels, so it takes no init.")
        x, (classes, priors) = matrix_of(inputs), self.read_classes(inputs)
        numbers = cast(inputs, self, "shrinkage", "unlabelled_weight", "floor", "tol")
        bound = dataclasses.replace(self, priors=priors, classes=classes, **numbers)
        data = Data(x, inputs.codes(classes), inputs.all_weight, None, inputs.labelled)
        return bound, data, LogitsPredictor("logits", classes, x.shape[1])

    def estimate(self, data: Data, key: jax.Array) -> Solution:
        assert self.classes is not None
        k, known = len(self.classes), data.labelled
        if known is not None:
            data = data.weighted(data.weight * jnp.where(known, 1, self.unlabelled_weight))
        data = data.masked()
        sample = Sample.of(data, k, self.form)
        labels = sample.laid_out(data.y if known is None else jnp.where(data.labelled, data.y, -1))
        weight = data.scored.weight
        mass = jax.ops.segment_sum(weight, data.y, k)[:, None]
        sums = jax.ops.segment_sum(weight[:, None] * (data.x - sample.center[None]), data.y, k)
        about = sample.center[None] + sums / jnp.where(mass > 0, mass, 1)
        moments = sample.moments(about, labels)
        floor = sample.floor(moments, self.floor)
        estimator = Estimator(self.form, sample.factor, floor, self.shrinkage, self.priors)
        if known is None:
            densities = estimator(about, moments)
            cost = sample.expect(densities, labels)[1] - densities.log_jacobian
            status = jnp.where(densities.floored, Status.RANK_DEFICIENT, Status.CONVERGED)
            found = Solution(densities, status, jnp.int32(1), cost * sample.total)
        else:
            starts = stack([(about, moments), (about, _widened(moments))])
            found = em(sample, estimator, starts, self.tol, self.max_steps, labels)
        return dataclasses.replace(found, status=ending(found.status, found.objective, mass))
