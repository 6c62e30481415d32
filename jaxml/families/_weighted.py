"""A classifier's family with a factor on the loss of each class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxml._data.classes import Classes
from jaxml._data.inputs import Inputs
from jaxml._input.domains import NONNEGATIVE
from jaxml._input.unboxing import comparable
from jaxml._math.arrays import Array, namespace, segment_sum
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.trees import frozen, host, static
from jaxml.families._family import Family, inherited


@frozen
class ClassWeighted(Family):
    """Unlike rows' weights, these leave the columns' scales alone. The loss is no likelihood."""

    noise = "none"
    family: Family
    weights: Array

    name, kind, shape, portable = map(inherited, ("name", "kind", "shape", "portable"))
    convex, shift_invariant, deviance = map(inherited, ("convex", "shift_invariant", "deviance"))
    loss_name, loss_identity = map(inherited, ("loss_name", "loss_identity"))
    loss_factor, output = map(inherited, ("loss_factor", "output"))

    def loss(self, z: Array, y: Array) -> Array:
        return self._of(y) * self.family.loss(z, y)

    def slope(self, z: Array, y: Array) -> Array:
        return self._of(y) * self.family.slope(z, y)

    def curvature(self, z: Array, y: Array) -> Array:
        return self._of(y) * self.family.curvature(z, y)

    def coupling(self, z: Array, y: Array) -> Array | None:
        coupling = self.family.coupling(z, y)
        return None if coupling is None else self._of(y) ** 0.5 * coupling

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        weight = weight * self._of(y)[0]
        return self.family.start(y, weight / weight.sum(), offset)

    def _of(self, y: Array) -> Array:
        return namespace(self, y).asarray(self.weights)[y.astype("int32")]


@frozen
class ClassWeight:
    """The option of that name: the `weights` of some `labels`, or None to balance them."""

    weights: Array | None
    labels: tuple[Any, ...] = static(default=())

    @staticmethod
    def of(option: Any) -> "ClassWeight | None":
        if option is None:
            return None
        if isinstance(option, str) and option == "balanced":
            return ClassWeight(None)
        if not isinstance(option, Mapping) or not option:
            raise ValueError(
                "class_weight must be 'balanced' or a dict from labels to weights, but it is "
                f"{option!r:.60}."
            )
        weights = hyperparameter("class_weight", list(option.values()), NONNEGATIVE, rank=1)
        return ClassWeight(weights, tuple(comparable(list(option)).tolist()))

    def resolved(self, y: Array, classes: Classes | None, inputs: Inputs) -> "ClassWeight":
        """With a weight for each class, in order. `y` holds the rows' places among them."""
        if classes is None:
            raise ValueError("class_weight needs a classifier, with one label in y for each row.")
        if self.weights is None:
            y, weight = host((y, inputs.training_weight))
            mass = segment_sum(weight, y.astype("int32"), len(classes))
            xp, even = namespace(mass), mass.sum() / (mass > 0).sum(dtype=mass.dtype)
            return ClassWeight(even / xp.where(mass > 0, mass, even), classes)
        if unknown := [label for label in self.labels if label not in classes]:
            raise ValueError(f"class_weight names {unknown[0]!r}, but the classes are {classes}.")
        weights = inputs.floats(self.weights)
        places = [self.labels.index(c) if c in self.labels else -1 for c in classes]
        xp = namespace(weights)
        return ClassWeight(xp.append(weights, xp.ones(1, weights.dtype))[np.array(places)], classes)
