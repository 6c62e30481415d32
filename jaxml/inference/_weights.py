"""What a call's weights mean. A fit does not depend on that, but its uncertainty does."""

from jaxml._data.inputs import Inputs
from jaxml._input.checks import one_of
from jaxml._math.arrays import Array, namespace
from jaxml._runtime.trees import host

_KINDS = ("frequency", "precision", "sampling")
_UNSTATED = (
    "be 0 or 1 unless weight_kind says what it is ('frequency' for repeats of a row, 'precision' "
    "for inverse variances or exposures, 'sampling' for survey weights)"
)


def read_kind(kind: str | None, inputs: Inputs, sandwich: bool = False) -> tuple[str, Inputs]:
    """The kind of the call's weights, and its inputs as inference takes them.

    Weights of 0 and 1 only select rows, and need no kind. Sampling weights need a caller that can
    give `sandwich` errors.
    """
    one_of("weight_kind", kind, (None, *_KINDS))
    if kind == "sampling" and not sandwich:
        raise ValueError(
            "weight_kind is 'sampling', but survey weights give no likelihood, and so no "
            "posterior. Use jm.laplace, which gives them sandwich errors."
        )
    if kind is None:
        weight = host(inputs.weight)
        inputs.require((weight == 0) | (weight == 1), "weight", weight, _UNSTATED)
    # Raising a weight from 0 adds a row, which can change the degrees of freedom by a step.
    return kind or "frequency", inputs.without_influence_at_zero()


def observations(kind: str, weight: Array) -> Array:
    """How many observations each row is."""
    return weight if kind == "frequency" else (weight > 0).astype(weight.dtype)


def precisions(kind: str, weight: Array) -> Array:
    """The factor by which the variance of each of those observations is divided."""
    xp = namespace(weight)
    return xp.where(weight > 0, weight, 1) if kind == "precision" else xp.ones_like(weight)
