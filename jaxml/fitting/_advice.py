"""What to do about a failed fit, in terms of its own solver and model."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxml._core.contracts import Bound, Work
from jaxml._core.status import Status, usable
from jaxml._data.factors import levels
from jaxml._data.folds import Folds
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._objective.rows import Rows
from jaxml._runtime import devices
from jaxml._runtime.trees import Batch, host
from jaxml.models._estimated import Estimated
from jaxml.models._groups import CandidateBatch
from jaxml.models._linear.bound import BoundLinear
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.penalties._norms import L2
from jaxml.solvers._descent import Descent
from jaxml.solvers._evidence.solver import Eliminating
from jaxml.solvers._generic import Converging
from jaxml.solvers._glm.exact import Exact
from jaxml.solvers._glm.rescaled import Rescaled

_MOST_NAMED = 8
# Two ridges for a unit of weight, so weak that only a separating column tells them apart.
_WEAK_RIDGES = 1e-3, 1e-5
# A column is named if it grows by this share of the most that any does.
_NAMED_GROWTH = 0.3

_UNBOUNDED = (
    "Some parameter improves the objective without limit, as a scale that shrinks to 0 or a weight "
    "that separates the classes does. A constraint or the log_prior must hold it back."
)
_DESCENT = {Status.DIVERGED: "Check the first parameters, or lower the learning rate."}
_CONVERGING = {
    Status.STEP_LIMIT: "Put the parameters on similar scales, or give a solver more max_steps.",
    Status.STALLED: "If the objective is not smooth, use solvers.descent.",
    Status.NO_OPTIMUM: _UNBOUNDED,
    Status.DIVERGED: "Check that the objective and its derivatives are finite at the first "
    "parameters, and that it has a lower bound.",
}
_ESTIMATED = {
    Status.STEP_LIMIT: "Raise the model's max_steps.",
    Status.DIVERGED: "Check x for extreme values, and for columns that are constant or collinear "
    "within a class or a cluster.",
}
_POSTERIOR = {
    Status.NOT_MIXED: "Write a hierarchical model in its non-centred form, give each parameter a "
    "proper prior and a scale near 1, or ask for more draws.",
    Status.NOT_NORMAL: "The mode is on the edge of a constraint, or its Hessian is singular. Use "
    "posterior='mcmc'.",
}


def advice(
    status: Status, batch: CandidateBatch, member: int, folds: Folds, fold: int
) -> Iterator[str]:
    """Sentences on the failure of one of a batch's models, on one fold."""
    model, predictor = batch.models[member], batch.predictors[member]
    if status == Status.NO_OPTIMUM and isinstance(predictor, LinearPredictor):
        if not is_traced(batch.data, model, folds):
            assert isinstance(model, BoundLinear)
            data, trains = host((batch.data, folds.trains(fold)))
            data = data.weighted(data.weight * trains)
            yield _on_separation(host(model), data, predictor)
            yield from _pure_levels(data, predictor)
    elif text := (_by_solver(model) | _POSTERIOR).get(status):
        yield text


def _by_solver(model: Bound) -> dict[Status, str]:
    if isinstance(model, Estimated):
        return _ESTIMATED
    if isinstance(model.solver, Descent):
        return _DESCENT
    if isinstance(model.solver, Converging):
        return _CONVERGING
    if not (isinstance(model, BoundLinear) and isinstance(model.solver, Exact)):
        return {}
    if isinstance(model.solver, Eliminating):
        text = "The strengths were not found. Simplify the random effects, or lower a smooth's k."
        return dict.fromkeys((Status.STEP_LIMIT, Status.STALLED), text)
    text = "Check x, y and offset for extreme values, and x for nearly collinear columns."
    if model.linear.penalty.blocks() and not model.linear.penalty.smooth:
        text = "The quadratic penalty may be too stiff beside l1, groups or bounds. Weaken it."
    elif isinstance(model.solver, Rescaled):
        text = "Check that the family's loss is finite and smooth, and convex if it has l1."
    if np.result_type(model.linear.penalty.ridge()) == np.float32:
        text += " An x in float64 may also help."
    return dict.fromkeys((Status.STEP_LIMIT, Status.STALLED, Status.DIVERGED), text)


def _on_separation(model: BoundLinear, data: Data, predictor: LinearPredictor) -> str:
    family, rows = model.family, Rows.of(data.x, data).masked()
    if predictor.model.effects and family.noise != "fixed":
        return "The terms fit the rows exactly, which leaves no noise."
    if family.portable and model.linear.intercept and not family.kind.startswith("logit"):
        with np.errstate(all="ignore"):
            level = family.start(rows.y, data.weight / data.weight.sum(), rows.offset)
        if np.isinf(level).any():
            return "The training rows have no event, or no y above 0."
    names = _separating_columns(model, data, predictor)
    subject = f"column{'s' * (len(names) > 1)} {listed(names)}" if names else "some columns"
    start = f"Larger coefficients for {subject} always fit better"
    penalty, them = model.linear.penalty, "it" if len(names) == 1 else "them"
    if penalty.vanishes() and not penalty.blocks() and not np.any(penalty.ridge()):
        return f"{start}. Drop {them}, or add a penalty such as l2."
    return f"{start}, and the penalty allows that. Drop {them}, or give {them} an l2 above 0."


def _separating_columns(model: BoundLinear, data: Data, predictor: LinearPredictor) -> list[str]:
    """The columns whose coefficients keep growing as a weak ridge weakens. It compiles nothing."""
    mixed, model = predictor.model.effects, dataclasses.replace(model, solver=Exact(), init=None)
    if mixed or not model.portable or devices.current() is not None:
        return []
    scaling = model.linear.scaling(data)
    size = np.where(scaling.levels, 1, scaling.scale)
    ridge = data.weight.max() * (size / scaling.unit(model.linear.standardize)) ** 2
    # Groups are slow to solve so near separation, and a firm ridge holds their columns as well.
    quick = [part for part in model.linear.penalty.parts if part.smooth or part.piecewise_linear]
    ridges = (np.where(model.linear.penalty.confines(), 1, weak) * ridge for weak in _WEAK_RIDGES)
    penalties = (sum(quick, L2(each.astype(ridge.dtype))) for each in ridges)
    models = [model.having(penalty=penalty) for penalty in penalties]
    folds, keys = Folds.everything(len(data.weight)), np.zeros((1, 2), np.uint32)
    fits = model.solver.solve(Work(Batch.of(models), data, folds, keys))
    if not usable(fits.status).all():
        return []
    growth = abs(np.diff(fits.params.coef, axis=0)).reshape(len(size), -1).max(axis=1) * size
    sources, order = predictor.features.sources(), np.argsort(-growth)
    growing = order[growth[order] > _NAMED_GROWTH * growth.max()]
    return list(dict.fromkeys(repr(sources[term]) for term in growing))


def _pure_levels(data: Data, predictor: LinearPredictor) -> Iterator[str]:
    """Names the unpenalised levels that lack a class, each of which separates it."""
    factors = tuple(factor for factor in data.x.factors if factor.unpenalised)
    if not (factors and predictor.classes):
        return
    present = (data.y[:, None] == np.arange(len(predictor.classes))[None]) * data.weight[:, None]
    counts = data.x.transpose_times(present[:, present.any(axis=0)])
    pure = levels(factors, len(counts)) & counts.any(axis=1) & ~counts.all(axis=1)
    if pure.any():
        yield f"Some class has no row in {listed(np.array(predictor.terms)[pure])}."


def listed(items: Sequence[object] | np.ndarray, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return separator.join(map(str, items[:_MOST_NAMED])) + more
