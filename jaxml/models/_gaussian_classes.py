"""Bayes classifiers with a Gaussian for each class."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._runtime.data import Data
from jaxml._runtime.inputs import Inputs
from jaxml._runtime.trees import frozen, stack, static
from jaxml.model import Bound, Predictor, Solution
from jaxml.models import _classes
from jaxml.models._estimated import LogitsPredictor, cast, matrix_of
from jaxml.models._generative import Generative, ending
from jaxml.solvers._em import Sample, em
from jaxml.solvers._gaussians import Estimator, Moments
from jaxml.status import Status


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
