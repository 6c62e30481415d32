"""A tuned model in the form that solvers take: it cross-validates, chooses and refits."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Bound, Predictor, Solution, Solver, Work
from jaxml._core.status import Status, usable, warn
from jaxml._data.folds import Folds
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace
from jaxml._math.output import Kind
from jaxml._runtime import progress
from jaxml._runtime.trees import Batch, frozen, host, signature, stack, static, take
from jaxml.fitting import _training
from jaxml.fitting._advice import listed
from jaxml.metrics._scoring import scoring_of
from jaxml.models._groups import CandidateBatch
from jaxml.selection._densities import Predicting
from jaxml.selection._evaluation import evaluate
from jaxml.selection._grid import Grid
from jaxml.selection._leaks import Counted, grouped, keep_together
from jaxml.selection._read_metrics import named_metrics
from jaxml.selection._rounds import Plan
from jaxml.selection._scores import Choosing

Places = tuple[tuple[int, int], ...]


@frozen
class Choice:
    """The chosen candidate's position in the grid, and a refit for each batch of candidates."""

    index: Any
    params: tuple[Any, ...]


@frozen
class Rule:
    """How to choose."""

    metric: Any = static()
    higher_is_better: bool | None = static()
    one_se: str | None = static()
    posterior: Predicting | None = static(default=None)


def with_fresh_metrics(tree: Any) -> Any:
    """Keeps `jit` from reusing its trace of a user's metric, whose globals may have changed."""

    def renew(rule: Any) -> Any:
        if not isinstance(rule, Rule) or rule.metric == "loss" or scoring_of(rule.metric):
            return rule
        return dataclasses.replace(rule, metric=functools.partial(rule.metric))

    return jax.tree.map(renew, tree, is_leaf=lambda node: isinstance(node, Rule))


def picked(options: list[Any], which: Any) -> Any:
    """One of several results. Logits for fewer clusters than the others' are padded."""

    def pick(*leaves: Any) -> Any:
        xp = namespace(leaves, which)
        if len({leaf.shape for leaf in leaves}) > 1:
            most = max(leaf.shape[-1] for leaf in leaves)
            leaves = tuple(
                xp.pad(a, [(0, 0), (0, most - a.shape[-1])], constant_values=-np.inf)
                for a in leaves
            )
        return xp.stack(leaves)[which]

    return options[0] if len(options) == 1 else jax.tree.map(pick, *options)


@frozen
class BoundTuned(Choosing):
    """Its data's `x` holds the distinct forms of the data, each weighted by its `_share`.

    Attributes:
        sources: Each batch's form.
        target_sources: The first form with each batch's targets.
        alike: Whether the candidates' outputs mean the same. Otherwise they are given as NaN.
    """

    batches: tuple[Batch[Bound], ...]
    solver: "Selecting"
    places: Places = static()
    sources: tuple[int, ...] = static()
    target_sources: tuple[int, ...] = static()
    kind: Kind = static()
    name: str | None = static()
    alike: bool = static(default=True)

    @property
    def random(self) -> bool:
        how = self.solver.rule.posterior
        return bool(how and how.sampling) or any(batch[0].random for batch in self.batches)

    @property
    def portable(self) -> bool:
        return all(batch[0].portable for batch in self.batches)

    @property
    def couples_scores(self) -> bool:
        return any(batch[0].couples_scores for batch in self.batches)

    @property
    def scored_beside_training(self) -> bool:
        return any(batch[0].scored_beside_training for batch in self.batches)

    @property
    def loss_name(self) -> str | None:
        return self.name

    @property
    def deviance(self) -> str | None:
        families = {
            a if isinstance(a := batch[0].deviance, str) else None for batch in self.batches
        }
        return families.pop() if len(families) == 1 else None

    def for_scoring(self) -> "BoundTuned":
        batches = tuple(Batch(each.stacked.for_scoring(), each.size) for each in self.batches)
        return dataclasses.replace(self, batches=batches, solver=None)  # type: ignore[arg-type]

    def data_of(self, number: int, data: Data) -> Data:
        form = data.x[self.sources[number]]
        weight, share = host((data.weight, form.weight))
        return form.weighted(weight if share is None else weight * share)

    def options(self, data: Data) -> list[tuple[Batch[Bound], Data]]:
        return [(batch, self.data_of(number, data)) for number, batch in enumerate(self.batches)]

    def choice(self, params: Choice, data: Data) -> tuple[Bound, Any, Data]:
        number, position = self.places[int(params.index)]
        return self.batches[number][position], params.params[number], self.data_of(number, data)

    def targets(self, params: Choice, data: Data) -> tuple[list[Any], Any]:
        forms, by_batch = np.unique(self.target_sources, return_inverse=True)
        index, by_candidate = host(params.index), by_batch[[number for number, _ in self.places]]
        return [data.x[form].y for form in forms], namespace(index).asarray(by_candidate)[index]

    def evaluate(self, params: Choice, data: Data) -> tuple[Any, Array]:
        xp = namespace(params, data)
        chosen, position = xp.asarray(self.places)[params.index]
        results = [
            batch[xp.minimum(position, batch.size - 1)].evaluate(fit, self.data_of(number, data))
            for number, (batch, fit) in enumerate(zip(self.batches, params.params, strict=True))
        ]
        return picked(results if self.alike else [(np.nan * a, a) for _, a in results], chosen)


@frozen
class Selecting(Solver):
    """Cross-validates within each fold's training rows, then refits the winner to them.

    Attributes:
        rebind: If the candidates learn, it binds them to some of those rows.
        keeps_scores: Whether the solution is to hold the cross-validation, and a checkpoint.
        record: The scores to hold in its place, if others have already chosen the candidate.
        only_refits: Whether that candidate needs no scores of its own.
    """

    folds: Folds
    grid: Grid
    rule: Rule
    predictors: tuple[Predictor, ...]
    rebind: Callable[[Any], list[CandidateBatch]] | None = static()
    keeps_scores: bool = static()
    record: Any = None
    only_refits: bool = static(default=False)

    def solve(self, work: Work) -> Solution:
        if work.checkpoint is not None:
            raise ValueError(
                "A tuned model cannot go on from a fit, which has seen the rows of its folds. Go "
                "on with the model that was chosen, make_model(**fit.hyper)."
            )
        fits = list(itertools.product(*map(range, work.shape)))
        solutions, failed = [], set()
        counted = Counted.of(
            [work.models[0].data_of(g, work.data) for g in range(len(self.predictors))]
        )
        valid = keep_together("folds", work.folds, self.folds.groups, counted)
        for number, (index, fold, seed) in enumerate(fits):
            with progress.part(number, len(fits)):
                model, data = work.models[index], work.data
                trains, weight = host((work.folds.trains(fold), data.weight))
                data = data.weighted(namespace(trains, weight).where(trains, weight, 0))
                solution, failures = model.solver._select(
                    model, data, work.keys[seed][None], work.folds.groups, valid, len(fits) == 1
                )
            solutions.append(solution)
            failed |= failures
        if failed:
            names = listed(sorted(failed), "; ")
            warn(f"tune passed over candidates whose fits failed: {names}.")
        return jax.tree.map(lambda a: a.reshape(*work.shape, *a.shape[1:]), stack(solutions))

    def _select(
        self, model: BoundTuned, data: Data, keys: Any, labels: Any, valid: Any, lone: bool
    ) -> tuple[Solution, set[str]]:
        batches = []
        for number, models in enumerate(model.batches):
            members = [m for m, place in enumerate(model.places) if place[0] == number]
            rows, predictors = model.data_of(number, data), [self.predictors[number]]
            batches.append(CandidateBatch(members, models, rows, predictors))
        counted = Counted.of([batch.data for batch in batches])
        folds, whole = grouped("tune's folds", self.folds, labels, counted)
        valid = valid & whole
        inner, index, worst, won = self.record, np.int32(0), np.zeros(1, np.int32), np.True_
        if not self.only_refits:
            inner, index, worst, won = self._choose(batches, folds, data, keys, valid, counted)
        xp = namespace(index, worst, won)
        chosen, position = xp.asarray(model.places)[index]
        refits = []
        for batch in batches:
            one = Batch.of([batch.models[xp.minimum(position, batch.models.size - 1)]])
            alone = batch._replace(models=one), Folds.everything(folds.n, folds.groups), keys, valid
            trained = _training.train(*alone, keep_fits=self.keeps_scores)
            refits.append(take(host(_training.with_objective(*trained)), (0, 0, 0)))
        params = Choice(xp.asarray(index, "int32"), tuple(refit.params for refit in refits))
        reports = [dataclasses.replace(refit, params=None) for refit in refits]
        if lone and not is_traced(chosen):  # It will be stacked with no other.
            reports = [reports[chosen]]
        if len({signature(report) for report in reports}) > 1:
            reports = [Solution(None, r.status, r.steps, r.objective) for r in reports]
        report = picked(reports, chosen)
        # Without a winner, the refit was of an arbitrary candidate.
        lost = xp.where(usable(worst[index]), int(Status.BAD_INPUT), worst[index])
        status = namespace(won, report).where(won, report.status, lost).astype("int32")
        names = self.grid.labels()
        losers = () if is_traced(worst) else np.flatnonzero(~usable(worst))
        failed = {f"{names[i]} ({Status(worst[i])})" for i in losers}
        # Each outer fold has other targets, and their solutions are stacked.
        scores = self.record or inner if self.keeps_scores else None
        scores = scores and dataclasses.replace(scores, targets=None)
        return dataclasses.replace(report, params=params, status=status, selection=scores), failed

    def _choose(
        self,
        batches: list[CandidateBatch],
        folds: Folds,
        data: Data,
        keys: Array,
        valid: Any,
        counted: Counted,
    ) -> tuple[Any, ...]:
        """The scores, the winner's position, each candidate's worst status, and whether any won."""
        metrics = {} if self.rule.metric == "loss" else named_metrics([self.rule.metric])
        rebind = self.rebind and functools.partial(self._within, folds, data.weight > 0)
        plan = Plan(keys, metrics, (), valid, posterior=self.rule.posterior)
        inner = evaluate(batches, folds, self.grid, plan, rebind)
        xp, name = namespace(inner), next(iter(metrics), "loss")
        worst = inner.status.reshape(len(self.grid), -1).max(axis=1)
        if xp is np and not (inner.weight > 0).any():
            raise ValueError(
                f"None of tune's folds trains and tests within these {counted.trained.sum()} "
                "training rows. Give tune more folds; for a time series, some must test earlier "
                "than the first outer fold does."
            )
        inner, index = _informative(inner, name), np.int32(0)
        if xp is not np or usable(worst).any():
            index = inner.winner(name, self.rule.higher_is_better, self.rule.one_se)
        return inner, index, worst, xp.isfinite(inner.mean[name].ravel()[index])

    def _within(self, folds: Folds, outer: Array, fold: int) -> list[CandidateBatch]:
        """The candidates for one of its folds, among the `outer` training rows."""
        assert self.rebind is not None
        rows, batches = host(folds.trains(fold)), []
        # Such a fold is dropped, but its steps must still have something to learn from.
        xp, outer = namespace(rows, outer), host(outer)
        for batch in self.rebind(xp.where((rows & outer).any(), rows, True)):
            weight = host(batch.data.weight)
            weight = namespace(outer, weight).where(outer, weight, 0)
            batches.append(batch._replace(data=batch.data.weighted(weight)))
        return batches


def _informative(result: Any, name: str) -> Any:
    """Leaves out folds that score no candidate, such as those of one class, unless all are so."""
    xp, scores = namespace(result), result.scores[name].reshape(len(result.axes), -1)
    fitted = usable(result.status.reshape(scores.shape))
    blank = (fitted & ~xp.isfinite(scores)).all(axis=0)
    weight = xp.where(blank.reshape(*[1] * (result.weight.ndim - 1), -1), 0, result.weight)
    left = weight.sum(axis=-1, keepdims=True) > 0
    return dataclasses.replace(result, weight=xp.where(left, weight, result.weight))
