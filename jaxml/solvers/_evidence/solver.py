"""The solver of a model with random effects or smooths, and the estimate of their strengths."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxml._core.contracts import Solution, Work
from jaxml._core.status import Status
from jaxml._data.designs import Design
from jaxml._data.folds import Blocks, Folds
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math import threads
from jaxml._math.arrays import Array, Mode, namespace, running, stop_gradient
from jaxml._objective.model import PenalizedLoss
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import Batch, frozen, host, stack, take
from jaxml.penalties._effects import Effect, Effects, Span
from jaxml.solvers._evidence import derivative
from jaxml.solvers._evidence.criterion import DISPERSED, Criterion, Point, degrees_of_freedom
from jaxml.solvers._evidence.search import Search
from jaxml.solvers._glm.exact import Exact
from jaxml.solvers._glm.problem import FitResults, Problems

# With more terms, factorising them repays BLAS's own threads.
_MOST_ON_ONE_THREAD = 2000


@frozen
class Eliminating(Exact):
    """Newton's method on the host, with the largest random effect eliminated.

    Attributes:
        known: The fit that came with the strengths, and `weight` that of its training rows.
    """

    known: FitResults | None = None
    weight: Array | None = None

    def solve(self, work: Work) -> Solution:
        models = (work.models[index] for index in range(work.models.size))
        each = [
            Exact.solve(m.solver, dataclasses.replace(work, models=Batch.of([m]))) for m in models
        ]
        return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves), *host(each))

    def held_out(self, work: Work, blocks: Blocks) -> None:
        return None

    def require_factorable(self, x: Design) -> None:
        return None  # `Columns` has its own limit.

    def optima(self, problems: Problems, folds: Folds) -> FitResults:
        _require_concrete(problems)
        (model, data, known), fits = host((problems.models[0], problems.data, self.known)), []
        effects = effects_of(model)
        for fold in range(len(folds)):
            weight = data.weight * host(folds.trains(fold))
            if known is not None and np.array_equal(weight, self.weight):  # type: ignore[arg-type]
                fits.append(known)
                continue
            spans, factors = zip(*((each.span, each.factor) for each in effects.each), strict=True)
            with _criterion(model, data.weighted(weight), spans) as criterion:
                fits.append(_results(model, criterion, criterion.at(factors, criterion.first), 0))
        return take(stack(fits), None)


def effects_of(model: PenalizedLoss) -> Effects:
    """Those among a mixed model's penalties."""
    return next(part for part in model.penalty.parts if isinstance(part, Effects))


def estimated(
    model: PenalizedLoss, data: Data, spans: Sequence[Span]
) -> tuple[Effects, Eliminating]:
    """The priors that maximise the evidence of the rows with weight, beside the model's own."""
    given = model, data
    model, data = host(stop_gradient(given))
    _require_concrete(model, data)
    if differentiated := is_traced(given):
        _require_differentiable(model, data)
    _require_evidence(model, spans, int(np.count_nonzero(data.weight)))
    with _criterion(model, data, spans) as criterion:
        if criterion.noise in DISPERSED and criterion.freedom < 1:
            raise ValueError(
                f"The weights sum to {criterion.n:.3g} observations, too few to estimate the noise "
                "beside the fixed terms. Weights count as repeats, so give precisions a mean of 1."
            )
        point, steps = (search := Search(criterion)).run()
        squares = criterion.squares()
        each = tuple(_effect(search, point, j, span, squares) for j, span in enumerate(spans))
        known = _results(model, criterion, point, steps)
    dispersion = (
        np.array(point.dispersion * criterion.gain) if criterion.noise in DISPERSED else None
    )
    effects = Effects(each, dispersion, data.x.shape[1])
    if differentiated:
        effects = derivative.attach(
            *to_device((effects, known, np.array(criterion.freedom), *given))
        )
    return effects, Eliminating(known, data.weight)


@contextlib.contextmanager
def _criterion(model: PenalizedLoss, data: Data, spans: Sequence[Span]) -> Iterator[Criterion]:
    small = data.x.shape[1] - max(len(span.terms) for span in spans) <= _MOST_ON_ONE_THREAD
    with (
        np.errstate(all="ignore"),
        running(Mode.NUMPY) if model.family.portable else contextlib.nullcontext(),
        threads.one_blas_thread() if small else contextlib.nullcontext(),
    ):
        yield Criterion(model, host(data.drop_zero_weight()), spans)


def _effect(search: Search, point: Point, number: int, span: Span, squares: Array) -> Effect:
    factor, columns = point.factors[number], search.criterion.columns
    covariance, rank = search.covariance(number, factor)
    index, inverse = columns.indices[number], point.hessian.inverse
    draws = index.size - inverse.diagonal_blocks(index).trace(0, 1, 2).sum()
    shrinkage = inverse.rest[index, index.T] if span.smooth else np.zeros((0, 0))
    edf, reference = degrees_of_freedom(span, search.criterion.family, draws, shrinkage)
    numbers = (
        covariance * point.dispersion,
        rank,
        squares[span.index],
        squares[span.whole.start],
        edf,
        reference,
    )
    return Effect(span, factor, *map(np.asarray, numbers))


def _results(model: PenalizedLoss, criterion: Criterion, point: Point, steps: int) -> FitResults:
    columns, params = criterion.columns, criterion.columns.to_user(point.expansion.coef)
    if model.family.shift_invariant:
        params = jax.tree.map(lambda a: a - a.mean(axis=-1, keepdims=True), params)
    status = point.status or Status.RANK_DEFICIENT * bool(criterion.nullity)
    rank = model.intercept + len(columns.terms) + columns.grouped.size - criterion.nullity
    return FitResults(params, *(np.array(a, np.int32) for a in (status, steps, rank)))  # type: ignore[call-arg]


def _require_concrete(*arguments: object) -> None:
    if is_traced(arguments):
        raise ValueError(
            "Random effects and smooths are fitted on the host, which needs the values of the "
            "penalties and the offset. Call it outside jit and vmap, where grad works too."
        )


def _require_differentiable(model: PenalizedLoss, data: Data) -> None:
    if data.weight.dtype != np.float64:
        raise ValueError(
            "A derivative through random effects or smooths needs float64. Turn on jax_enable_x64."
        )
    if (size := model.family.outputs * data.x.shape[1]) > derivative.MOST_COEFFICIENTS:
        raise ValueError(
            f"The model has {size:,} coefficients, and the limit for a derivative through its "
            f"strengths is {derivative.MOST_COEFFICIENTS:,}. Merge some levels, or drop a term."
        )


def _require_evidence(model: PenalizedLoss, spans: Sequence[Span], n: int) -> None:
    family = model.family
    if family.noise == "none" or family.kinked or not model.penalty.smooth:
        raise ValueError(
            "Random effects and smooths need a smooth likelihood and a smooth penalty, for their "
            "evidence: no quantile, class_weight, l1, groups or bounds."
        )
    if family.least_squares and family.outputs > 1:
        raise ValueError("Random effects and smooths take one target. Fit each alone.")
    for span in spans:
        if family.noise == "normal" and not span.smooth and (size := span.index[:-1].size) >= n:
            raise ValueError(
                f"{span.name} has {size} random effects for {n} rows, so they cannot be told from "
                "the noise. Drop that term."
            )
