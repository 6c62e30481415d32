"""Standard errors and conformal predictors, each with its fits."""

from typing import Any

from jaxml._core.fit import Fit
from jaxml._runtime.trees import host
from jaxml.inference import Laplace
from jaxml.inference._curvature import Estimates
from jaxml.inference._inverse import NullSpace
from jaxml.models._custom.space import Space
from jaxml.models._custom.staged import CustomPredictor
from jaxml.saving._fits import read_fit, write_fit
from jaxml.saving._formulas import Node
from jaxml.saving._values import Reader, Writer
from jaxml.selection import Conformal

_ESTIMATES = tuple(name for name in Estimates._fields if name != "null_space")
_LAPLACE = "valid", "events", "sandwich", "noise", "weight_kind"
_CONFORMAL = "scores", "masses", "level"


def write_laplace(errors: Laplace, out: Writer) -> Node:
    """All but its span, which has numbers for each training row."""
    estimates = (errors := host(errors)).estimates
    return {
        "fit": write_fit(errors.fit, out),
        "estimates": out.fields(estimates, _ESTIMATES),
        "null_space": out.fields(estimates.null_space, NullSpace._fields),
        **out.fields(errors, _LAPLACE),
    }


def read_laplace(node: Node, source: Reader, like: Any) -> Laplace:
    """Undoes `write_laplace`."""
    fit = read_fit(node["fit"], source, like)
    null_space = NullSpace(**source.fields(node["null_space"], NullSpace._fields))
    estimates = Estimates(null_space=null_space, **source.fields(node["estimates"], _ESTIMATES))
    return Laplace(fit, estimates, space=_space(fit), span=None, **source.fields(node, _LAPLACE))


def _space(fit: Fit) -> Space | None:
    if not isinstance(predictor := fit.predictor, CustomPredictor):
        return None
    return Space.of(predictor.model.constraints, predictor.forward.skeleton)  # type: ignore[union-attr]


def write_conformal(sets: Conformal, out: Writer) -> Node:
    """Its description."""
    return {
        "fits": [write_fit(fit, out) for fit in sets.fits],
        **out.fields(host(sets), _CONFORMAL),
    }


def read_conformal(node: Node, source: Reader, like: Any) -> Conformal:
    """Undoes `write_conformal`."""
    fits = tuple(read_fit(each, source, like) for each in node["fits"])
    return Conformal(fits, **source.fields(node, _CONFORMAL))
