"""The terms of a Cox model that its baseline hazards take up."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from jaxml._data.rows import Data
from jaxml._math.arrays import Mode, running
from jaxml._objective.hessians import Curvature
from jaxml._objective.model import PenalizedLoss
from jaxml._objective.rows import Rows
from jaxml._runtime.trees import host, is_float
from jaxml.solvers._glm.single import is_factorable

# The share of its variance, or of the information that this should give, that counts as none.
_NONE = 1e-10


@running(Mode.NUMPY)
def require_informed(
    model: PenalizedLoss, data: Data, unpenalised: np.ndarray, sources: Sequence[Hashable]
) -> None:
    """Raises if some mix of unpenalised terms varies, but not among rows at risk together."""
    if not (terms := np.flatnonzero(unpenalised)).size or _at_risk_together(data):
        return
    data = host(data).drop_zero_weight()
    data = dataclasses.replace(data, x=data.x.columns(terms))
    if not is_factorable(data.x):
        return
    data = jax.tree.map(lambda a: a.astype(float, copy=False) if is_float(a) else a, data)
    rows = Rows.standardized(data, dataclasses.replace(model, intercept=True).scaling(data))
    family = model.family_on(rows.y, rows.weight)
    information = Curvature.of(family, 0 * rows.offset, rows.y).hessian(rows).matrices[0, 1:, 1:]
    variances, axes = np.linalg.eigh(rows.gram()[1:, 1:] / rows.total())
    white = axes[:, variances > _NONE] / np.sqrt(variances[variances > _NONE])[None]
    shares, mixes = np.linalg.eigh(white.T @ information @ white / (rows.y[1] @ rows.weight))
    sizes = np.linalg.norm(white @ mixes[:, shares < _NONE], axis=1)
    if lost := dict.fromkeys(repr(sources[j]) for j in terms[sizes > 1e-3 * sizes.max()]):
        what = "The term" if len(lost) == 1 else "A mix of the terms"
        slopes = " For the strata's own slopes, write a formula such as 'age + age:site'."
        raise ValueError(
            f"{what} {', '.join(lost):.200} is constant within each risk set, so the baseline "
            "hazard takes up its effect. Drop a term, or give it a penalty."
            + slopes
            * (getattr(model.family, "strata", None) is not None)
        )


def _at_risk_together(data: Data) -> bool:
    """Whether the first event's risk set holds every row, with no strata or entry times."""
    y = host(data.y)[host(data.weight) > 0]
    return y.shape[1] == 2 and y[y[:, 1] > 0, 0].min(initial=np.inf) <= y[:, 0].min()
