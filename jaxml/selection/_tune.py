"""Selection and refitting, as a model."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxml._core.contracts import Bound, Model, Predictor
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced, one_of
from jaxml._math.arrays import Array, namespace
from jaxml._math.output import Kind
from jaxml._runtime.copies import copied, own_copy
from jaxml._runtime.trees import Opaque, frozen, host, identical, static
from jaxml.inference._weights import read_kind
from jaxml.models import _groups
from jaxml.selection._by_evidence import likeliest_from, likeliest_in
from jaxml.selection._cross_validate import candidates
from jaxml.selection._densities import Predicting
from jaxml.selection._evaluation import loss_name
from jaxml.selection._grid import Grid
from jaxml.selection._hypergradient import Start, descended
from jaxml.selection._penalty_grids import resolved
from jaxml.selection._per_target import chosen_by_target
from jaxml.selection._read_folds import depends_on_rows, folds_for, is_splitter
from jaxml.selection._read_metrics import by_name
from jaxml.selection._selecting import BoundTuned, Choice, Places, Rule, Selecting, picked


@frozen
class Tuned(Model):
    """See `tune`. With a `start`, that is the grid's one candidate until the model is bound."""

    grid: Grid
    start: Start | None
    folds: Any
    rule: Rule
    make: Callable[..., Model] = static()
    per_target: bool = static(default=False)
    by_evidence: bool = static(default=False)
    weight_kind: str | None = static(default=None)

    def has_float32_params(self, init: Any = None) -> bool:
        return _groups.all_in_float32(candidates(self.make, self.grid), init)

    def needs_float64(self) -> bool:
        return self.by_evidence or _groups.any_needs_float64(candidates(self.make, self.grid))

    def learns(self, inputs: Inputs) -> bool:
        if self.by_evidence:
            return True
        drawn = bool(self.grid.auto) or self.start is not None or depends_on_rows(self._folds)
        drawn |= self.per_target
        # A fit that is kept must know which levels its own training rows had.
        kept = inputs.context.keep_fits and inputs.has_labels
        return drawn or kept or _groups.any_learns(candidates(self.make, self.grid), inputs)

    def class_codes(self, inputs: Inputs) -> Any:
        return _groups.made(candidates(self.make, self.grid)[0]).class_codes(inputs)

    @property
    def _folds(self) -> Any:
        return self.folds.items[0] if isinstance(self.folds, Opaque) else self.folds

    def _narrowed(self, inputs: Inputs, init: Any) -> tuple[Folds, Grid, Any]:
        """The folds, the candidates that are left, and any scores that chose them."""
        if self.by_evidence:
            kind, folds = read_kind(self.weight_kind, inputs)[0], Folds.everything(inputs.n)
            if self.start is not None:
                return folds, likeliest_from(self.start, self.make, inputs, kind), None
            grid = resolved(self.grid, self.make, inputs, None)  # type: ignore[arg-type]
            return folds, likeliest_in(grid, self.make, inputs, kind), None
        inputs.require_in_order(inner_folds=self._folds)
        folds = inputs.padded(folds_for(self._folds, candidates(self.make, self.grid)[0], inputs))
        grid = resolved(self.grid, self.make, inputs, folds)
        if self.start is not None:
            return folds, *descended(self.start, self.make, folds, inputs, init)
        if self.per_target:
            return folds, *chosen_by_target(self.make, grid, self.rule, folds, inputs)
        return folds, grid, None

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        folds, grid, record = self._narrowed(inputs, init)
        models = candidates(self.make, grid)
        batches = _groups.bind(models, inputs, init)

        def rebind(rows: Any) -> list[_groups.CandidateBatch]:
            outer = inputs.context.training
            return _groups.bind(
                models, inputs.within(rows if outer is None else rows & outer), init
            )

        places = _groups.places(batches)
        predictors = tuple(batches[batch].predictors[position] for batch, position in places)
        first = max(predictors, key=lambda predictor: len(predictor.classes or ()))
        alike = (
            len({(p.kind, None if p.kind == "clusters" else p.classes) for p in predictors}) == 1
        )
        if (how := self.rule.posterior) is None and not alike:
            raise ValueError(
                "tune's candidates must all predict the same kind of output, unless posterior= "
                "compares their likelihoods."
            )
        distinct = {id(batch.data): batch.data for batch in batches}
        sources = tuple(list(distinct).index(id(batch.data)) for batch in batches)
        forms = tuple(each.weighted(_share(each, inputs)) for each in distinct.values())
        data = Data(forms, batches[0].data.y, inputs.all_weight, None, inputs.labelled)
        targets = tuple(
            next(i for i, form in enumerate(forms) if identical(form.y, batch.data.y))
            for batch in batches
        )
        solver = Selecting(
            folds,
            grid,
            dataclasses.replace(self.rule, posterior=how and how.checked(inputs)),
            tuple(g.predictors[0] for g in batches),
            rebind if _groups.any_learns(models, inputs) else None,
            inputs.context.keep_fits,
            record if inputs.context.keep_fits else None,
            self.per_target or self.by_evidence,
        )
        stacked, name = tuple(batch.models for batch in batches), loss_name(batches)
        bound = BoundTuned(stacked, solver, places, sources, targets, first.kind, name, alike)
        return (
            bound,
            data,
            _TunedPredictor(predictors, grid, places, first.kind, first.classes),
        )


def _share(data: Data, inputs: Inputs) -> Any:
    """The share of each row's weight that a candidate's data give it. None stands for all of it."""
    if data.weight is inputs.all_weight:
        return None
    if data.weight is inputs.weight and inputs.labelled is not None:
        return inputs.labelled
    weight, whole = host((data.weight, inputs.all_weight))
    return weight / namespace(whole).where(whole > 0, whole, 1)


@frozen
class _TunedPredictor(Predictor):
    predictors: tuple[Predictor, ...]
    grid: Grid
    places: Places = static()
    kind: Kind = static()
    classes: tuple[Any, ...] | None = static()

    def predict(self, params: Choice, inputs: Inputs) -> Array:
        pairs = zip(self.predictors, self.places, strict=True)
        return picked(
            [p.predict(params.params[place[0]], inputs) for p, place in pairs], params.index
        )

    def has_float32_params(self, params: Choice) -> bool:
        pairs = zip(self.predictors, self.places, strict=True)
        return all(p.has_float32_params(params.params[place[0]]) for p, place in pairs)

    def present(self, raw: Array) -> Array:
        return self.predictors[0].present(raw)

    def unpack(self, params: Choice) -> Any:
        predictor, refit = self._refit(params)
        return predictor.unpack(refit)

    def state(self, params: Choice) -> Any:
        if self.predictors[0].state(params.params[0]) is None:
            return None
        predictor, refit = self._refit(params)
        return predictor.state(refit)

    def _refit(self, params: Choice) -> tuple[Predictor, Any]:
        """The winner's parameters, and a predictor that can unpack them."""
        if len(params.params) == 1:
            return self.predictors[0], params.params[0]
        if is_traced(params.index) or np.ndim(params.index):
            raise ValueError(
                "These tuned fits are traced or a batch, and may differ in shape. Take a concrete "
                "one: index cv.fits, or use jax.tree.map(lambda a: a[0], fit) after vmap."
            )
        return self.chosen(params)

    def chosen(self, params: Choice) -> tuple[Predictor, Any]:
        index = int(params.index)
        return self.predictors[index].chosen(params.params[self.places[index][0]])

    def hyper(self, params: Choice) -> dict[str, Any]:
        return self.grid.at(host(params.index))


def tune(
    make_model: Callable[..., Model],
    folds: Any = None,
    *,
    grid: Any = None,
    start: Mapping[str, Any] | None = None,
    steps: int = 50,
    metric: Any = "loss",
    higher_is_better: bool | None = None,
    one_se: str | None = None,
    per_target: bool = False,
    posterior: str | None = None,
    weight_kind: str | None = None,
    by: str = "folds",
) -> Model:
    """A model that cross-validates a grid on its training rows, then refits the winner to them.

    `Fit.hyper` holds the winner's keywords, and `Fit.cv` the scores. Cross-validating this model is
    nested cross-validation.

    Args:
        make_model: A function of the grid's keywords that returns a model.
        folds: Their number, to draw them from the training rows by the `key` of `fit` or
            `cross_validate`. Or a scikit-learn splitter, which is given the training rows. Or
            splits of all the rows: each is cut down to the training rows at hand, and dropped if
            that empties it.
        grid: As for `cross_validate`. An `"auto"` range suits the training rows.
        start: In place of a grid, positive numbers or arrays by keyword, from which to descend the
            held-out loss. It stops at the step that did best on folds that the descent did not
            see, and `Fit.cv` holds their scores by step.
        steps: The most steps of that descent.
        metric: `"loss"`, or a metric or its name in `jm.metrics`.
        higher_is_better: Needed for a metric that declares no direction.
        one_se: Chooses the simplest candidate within one standard error of the best. It names the
            axis on which larger is simpler, as `"l2"`, or smaller, as `"-degree"`.
        per_target: Whether each target of a ridge gets its own `l2`. `make_model` is then given the
            winners as an array of shape `(1, targets)`, as `Fit.hyper` holds them.
        posterior: As for `cross_validate`, as is `weight_kind`. The candidates may then have
            different likelihoods. The refit is the winner's mode.
        by: `"evidence"` takes no folds, and maximises `Laplace.log_evidence` of the training rows,
            within the grid or from the start.

    Examples:
        >>> import jaxml as jm
        >>> tuned = tune(jm.models.linear, [0, 1, 2] * 2, grid={"l2": [0.01, 10.0]})
        >>> jm.fit(tuned, [0, 1, 2, 3, 4, 5], [0.1, 0.9, 2.2, 2.8, 4.1, 5.0]).hyper
        {'l2': 0.01}
    """
    one_of("by", by, ("folds", "evidence"))
    if by == "folds" and folds is None:
        raise ValueError("folds is missing. Give them, or by='evidence'.")
    if by == "evidence" and (
        folds is not None or metric != "loss" or one_se or per_target or posterior
    ):
        raise ValueError("by='evidence' takes no folds, metric, one_se, per_target or posterior.")
    first = None if start is None else Start.of(start, steps)
    if first is not None and not (grid is None and metric == "loss" and one_se is None):
        raise ValueError("start descends the loss, so it takes no grid, metric or one_se.")
    one_of("per_target", per_target, (False, True))
    if per_target and not (first is None and one_se is None):
        raise ValueError("per_target takes each target's best in a grid, with no start or one_se.")
    axes = Grid.of(grid if first is None else [first.values])
    if not axes.names:
        raise ValueError("grid is empty, so there is nothing to tune. Give a grid or a start.")
    if one_se is not None:
        axes.simplicity(one_se)
    metric = metric if metric == "loss" else by_name(metric)
    if isinstance(metric, functools.partial):
        metric = functools.partial(metric.func, *own_copy(metric.args), **own_copy(metric.keywords))
    once = hasattr(folds, "__iter__") and not hasattr(folds, "shape")
    if isinstance(folds, Folds):
        folds = copied(folds)
    elif is_splitter(folds):
        folds = Opaque((copy.deepcopy(folds),))
    else:
        folds = Opaque((own_copy(list(folds) if once else folds),))
    if by == "evidence":
        return Tuned(
            axes, first, None, Rule(metric, None, None), make_model, False, True, weight_kind
        )
    rule = Rule(metric, higher_is_better, one_se, Predicting.of(posterior, weight_kind))
    if rule.posterior and (per_target or first is not None):
        raise ValueError("posterior chooses within a grid, so it takes no start or per_target.")
    return Tuned(axes, first, folds, rule, make_model, bool(per_target))
