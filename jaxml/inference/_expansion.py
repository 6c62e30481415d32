"""Runs the expansion about a fit on the host, beside a device, or in JAX."""

from typing import Any

import numpy as np

from jaxml._math.arrays import Array, Mode, running
from jaxml._programs import transforming
from jaxml._runtime import placement
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import host
from jaxml.families._family import Family
from jaxml.inference._bindings import Bindings
from jaxml.inference._curvature import Expansion, expand
from jaxml.models._linear.bound import BoundLinear


def expanded(
    bindings: Bindings, scale: Array, rank: Array | None, pearson: bool, leverages: bool = False
) -> Expansion:
    """The expansion about the `start` of concrete bindings, on the host.

    With `leverages`, it has those, and is by Fisher's information.
    """
    mode, unknown = mode_for(bindings, None), np.full((), np.nan, scale.dtype)
    arrays = placed_for(mode, bindings, unknown, scale, rank)
    with running(mode):
        return host(
            expand(
                *arrays, expected=leverages, pearson=pearson, sandwich="HC2" if leverages else None
            )
        )


def mode_for(bindings: Bindings, sandwich: str | None) -> Mode:
    """Where to expand. A coupled family that gives no `scores` needs JAX for a sandwich."""
    model = bindings.model
    if transforming() or not (isinstance(model, BoundLinear) and model.linear.penalty.portable):
        return Mode.JAX
    family = model.family if model.init is None else model.family.given(model.init)
    lacking = sandwich and family.couples_rows and type(family).scores is Family.scores
    # A Hessian costs about as much as a fit for each term.
    suits = bindings.portable and placement.suits_host(bindings.data, bindings.data.x.shape[1])
    return Mode.NUMPY if suits and not lacking else Mode.BESIDE_DEVICE


def placed_for(mode: Mode, bindings: Bindings, *small: Array | None) -> tuple[Any, ...]:
    if mode is not Mode.BESIDE_DEVICE:
        return (host if mode is Mode.NUMPY else to_device)((bindings, *small))
    return host(bindings.on(None)).on(placement.resident(bindings.data)), *host(small)
