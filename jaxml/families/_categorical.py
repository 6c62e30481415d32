"""The family of softmax regression."""

from jaxml._core.contracts import LOG_LOSS
from jaxml._data.classes import Classes, resolve
from jaxml._data.inputs import Inputs
from jaxml._data.stager import Stager
from jaxml._math.arrays import Array, namespace, segment_sum
from jaxml._math.softmax_losses import label_loss
from jaxml._runtime.trees import frozen, static
from jaxml.families._family import Targets, ZeroAtBest


@frozen
class Categorical(ZeroAtBest):
    """One logit for each class. `y` holds the classes' positions.

    Each derivative takes the likeliest class's `1 - p` from the other classes, since it would
    round to 0 on the rows that are classified best.
    """

    name, kind, loss_name = "categorical", "logits", LOG_LOSS
    deviance = "categorical"
    portable = comparable = shift_invariant = True
    noise = "fixed"
    shape: tuple[int, ...] = static(default=())

    def loss(self, z: Array, y: Array) -> Array:
        labels = namespace(z, y).broadcast_to(y[..., 0, :], z[..., 0, :].shape)
        return label_loss(z.swapaxes(-1, -2), labels)[..., None, :]

    def slope(self, z: Array, y: Array) -> Array:
        observed, mass = self._one_hot(y, z), _masses(z)
        others = mass * (1 - observed)
        return (others - observed * _total(others)) / _total(mass)

    def curvature(self, z: Array, y: Array) -> Array:
        mass = _masses(z)
        lead = namespace(z).floor(mass)
        rest = _total(mass - lead) + (_total(lead) - 1)
        return mass * (rest + (1 - mass)) / (1 + rest) ** 2

    information = curvature  # The link is canonical.

    def coupling(self, z: Array, y: Array) -> Array:
        mass = _masses(z)
        return mass / _total(mass)

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        xp = namespace(y, weight, offset)
        logs = xp.log(segment_sum(weight, y[0], self.outputs)) - offset @ weight
        present = xp.isfinite(logs)
        return logs - xp.where(present, logs, 0).sum() / present.sum(dtype=logs.dtype)

    def bind(self, inputs: Inputs, classes: Classes | None, stage: Stager) -> Targets:
        classes = resolve(classes, inputs)
        return Targets(Categorical((len(classes),)), inputs.codes(classes), classes)

    def _one_hot(self, y: Array, like: Array) -> Array:
        index = namespace(y).arange(self.outputs, dtype=y.dtype)
        return (y == index.reshape(*[1] * (y.ndim - 2), -1, 1)).astype(like.dtype)


def _masses(z: Array) -> Array:
    return namespace(z).exp(z - z.max(axis=-2, keepdims=True))


def _total(values: Array) -> Array:
    return values.sum(axis=-2, keepdims=True)
