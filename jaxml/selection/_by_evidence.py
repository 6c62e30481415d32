"""Hyperparameters chosen by Laplace's approximation to the evidence of the training rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxml._core.contracts import Model
from jaxml._core.status import usable, warn
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._math.arrays import Array
from jaxml._runtime.trees import host, take
from jaxml.fitting import _training
from jaxml.fitting._advice import listed
from jaxml.inference._bindings import bindings_of, require_concrete, require_density
from jaxml.inference._density import unraveled
from jaxml.inference._expansion import expanded
from jaxml.inference._laplace import NOT_SMOOTH
from jaxml.models._groups import Candidate, bind
from jaxml.models._linear.bound import BoundLinear
from jaxml.selection._grid import Grid
from jaxml.selection._hypergradient import Start
from jaxml.solvers._evidence.criterion import nullity

_MOST_NUMBERS = 200
# The cost of a failure, which a line search needs to be finite.
_HOPELESS = 1e30
# The step in a logarithm over which the evidence is differenced, and the farthest that one moves.
_NUDGE, _REACH = 1e-3, 25


class _Evidence(NamedTuple):
    """Its log, which is -inf for a failure, and a description of where the prior is flat."""

    value: float
    flat: str


def _evidences(
    make: Callable[..., Model], points: list[dict[str, Any]], inputs: Inputs, kind: str
) -> list[_Evidence]:
    batches, found = (
        bind([Candidate(make, point) for point in points], inputs.using(keep_fits=False)),
        {},
    )
    require_concrete("by='evidence'", batches)
    for batch in batches:
        data = host(batch.data.weighted(inputs.training_weight).masked())
        first = bindings_of(batch.models[0], data, kind)
        require_density(first)
        if isinstance(first.model, BoundLinear) and not first.model.linear.penalty.smooth:
            raise ValueError(NOT_SMOOTH.partition(" Use")[0] + " Tune it by cross-validation.")
        keys = _training.seed_keys(inputs.context.key, 1, [batch])
        fits = host(_training.train(batch._replace(data=data), Folds.everything(inputs.n), keys)[1])
        ones = np.ones(first.likelihood.scale_shape, data.weight.dtype)
        for place, member in enumerate(batch.members):
            fit, found[member] = take(fits, (place, 0, 0)), _Evidence(-np.inf, "")
            if usable(fit.status):
                bindings = host(bindings_of(batch.models[place], data, kind)).at(fit.params)
                each = expanded(
                    bindings, ones, fit.rank, first.likelihood.noise in ("normal", "gamma")
                )
                if all(each.soundness) and np.isfinite(value := each.estimates.log_evidence):
                    live = each.estimates.null_space.unit > 0
                    flat = _flat(each.prior[np.ix_(live, live)], bindings) if first.family else ""
                    found[member] = _Evidence(float(value), flat)
    return [found[member] for member in range(len(points))]


def _flat(prior: Array, bindings: Any) -> str:
    """How many directions of a linear model have no prior, and the sizes of the terms with none."""
    x, weight = bindings.data.x, bindings.data.weight
    sizes = x.squares(weight[:, None])[bindings.model.linear.unconfined(x.shape[1]), 0]
    return " ".join(f"{each:.5g}" for each in (nullity(prior), *np.sort(sizes)))


def likeliest_in(grid: Grid, make: Callable[..., Model], inputs: Inputs, kind: str) -> Grid:
    """A grid of the one candidate whose evidence is greatest."""
    values, flat = map(
        np.array, zip(*_evidences(make, grid.candidates(), inputs, kind), strict=True)
    )
    if (failed := values == -np.inf).all():
        raise ValueError(
            "No candidate has an evidence: each fit failed, or has no normal approximation."
        )
    if len(set(flat[~failed])) > 1:
        raise ValueError(
            "The candidates differ in the terms that have no prior, as with an l2 of 0, so their "
            "evidences cannot be compared. Give those terms a penalty, or tune by cross-validation."
        )
    if failed.any():
        names = listed(np.array(grid.labels())[failed], "; ")
        warn(f"tune passed over candidates that have no evidence: {names}.")
    return Grid.of([grid.at(np.argmax(values))])


def likeliest_from(start: Start, make: Callable[..., Model], inputs: Inputs, kind: str) -> Grid:
    """A grid of the one candidate to which L-BFGS climbs, in the keywords' logarithms."""
    require_concrete("by='evidence'", start)
    first = [np.asarray(value, float) for value in start.values.values()]
    logs = np.log(np.concatenate([value.ravel() for value in first]))
    if len(logs) > _MOST_NUMBERS:
        raise ValueError(f"start has {len(logs)} numbers, and the limit is {_MOST_NUMBERS}.")

    def keywords(logs: np.ndarray) -> dict[str, Any]:
        values = (a if a.ndim else float(a) for a in unraveled(np.exp(logs), first))
        return dict(zip(start.values, values, strict=True))

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        moves = _NUDGE * np.vstack([0 * logs, np.eye(len(logs)), -np.eye(len(logs))])
        found = _evidences(make, [keywords(logs + move) for move in moves], inputs, kind)
        if not np.isfinite(values := -np.array([each.value for each in found])).all():
            return _HOPELESS, 0 * logs
        return values[0], np.subtract(*np.split(values[1:], 2)) / (2 * _NUDGE)

    bounds, options = (
        np.add.outer(logs, [-_REACH, _REACH]),
        {"maxiter": 10 * start.steps, "ftol": 1e-13},
    )
    result = scipy.optimize.minimize(
        cost, logs, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    if result.fun >= _HOPELESS:
        raise ValueError(
            "The model at start has no evidence: its fit failed, or has no normal approximation."
        )
    if abs(result.jac).max() > 0.01:
        warn("tune stopped short of the greatest evidence. Give it more steps, or another start.")
    return Grid.of([keywords(result.x)])
