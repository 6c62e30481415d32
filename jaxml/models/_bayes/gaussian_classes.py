"""Bayes classifiers with a Gaussian for each class."""

import dataclasses
from typing import Any, NamedTuple

from jaxml._core.contracts import Bound, Predictor, Solution
from jaxml._core.status import Status
from jaxml._data import classes as _classes
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._math.arrays import (
    Array,
    namespace,
    segment_sum,
)
from jaxml._runtime.trees import frozen, stack, static
from jaxml.models._bayes.generative import Generative, ending
from jaxml.models._estimated import LogitsPredictor, cast, matrix_of
from jaxml.solvers._clustering.em import Sample, em, follow
from jaxml.solvers._clustering.gaussians import Densities, Estimator, Moments


class _Start(NamedTuple):
    """The rows, and what the labelled ones say: each class's `mass`, mean and `moments`."""

    sample: Sample
    labels: Array
    mass: Array
    means: Array
    moments: Moments
    estimator: Estimator


def _widened(moments: Moments) -> Moments:
    """The same means with the variances of all the rows, which are 1 in working units.

    A few labels give variances that are too small, and EM may never recover from that start.
    """
    mass, first, shift = moments.mass[:, None], moments.first, moments.shift
    if moments.second.ndim == 2:
        return moments._replace(second=mass + first * shift)
    unit = namespace(moments).eye(first.shape[1], dtype=first.dtype)[None]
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

    def estimate(self, data: Data, key: Array) -> Solution:
        xp = namespace(self, data)
        sample, labels, mass, about, moments, estimator = self._by_labels(data)
        if self.iterates(data):
            starts = stack([(about, moments), (about, _widened(moments))])
            solution = em(sample, estimator, starts, self.tol, self.max_steps, labels)
        else:
            densities = estimator(about, moments)
            cost = densities.cost(moments.moved(moments.shift)) - densities.log_jacobian
            status = xp.where(densities.floored, Status.RANK_DEFICIENT, Status.CONVERGED)
            solution = Solution(densities, status, xp.int32(1), cost * sample.total)
        return dataclasses.replace(
            solution, status=ending(solution.status, solution.objective, mass)
        )

    def iterates(self, data: Data) -> bool:
        return data.labelled is not None

    def follow(self, params: Densities, data: Data) -> tuple[Densities, Array]:
        start = self._by_labels(data)
        return follow(start.sample, start.estimator, params, start.labels)

    def _by_labels(self, data: Data) -> _Start:
        xp = namespace(self, data)
        assert self.classes is not None
        k, known = len(self.classes), data.labelled
        if known is not None:
            counted = (data.weight > 0) | (False if data.revealed is None else data.revealed)
            data = data.weighted(data.weight * xp.where(known, 1, self.unlabelled_weight))
            # Rows that `unlabelled_weight` alone sets to 0 have an influence as it rises.
            data = dataclasses.replace(data, revealed=counted)
        data = data.masked()
        sample = Sample.of(data, k, self.form, labelled=known is None)
        labels = sample.laid_out(data.y if known is None else xp.where(data.labelled, data.y, -1))
        mass, about = segment_sum(data.scored.weight, data.y, k)[:, None], sample.means(labels)
        moments = sample.moments(about, labels)
        floor = sample.floor(moments, self.floor)
        estimator = Estimator(self.form, sample.factor, floor, self.shrinkage, self.priors)
        return _Start(sample, labels, mass, about, moments, estimator)
