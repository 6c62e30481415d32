"""Scores fitted models on the rows that their folds held out."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Bound, Predictor, Work
from jaxml._data.folds import Blocks, Folds
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math.arrays import (
    Array,
    loop_map,
    namespace,
    on_cpu,
    on_host,
    padded_range,
    portable,
    segment_sum,
    weighted_sum,
)
from jaxml._math.rows import block_size, map_blocks, take_rows
from jaxml._programs import jit, memory, transforming
from jaxml._programs.staging import Staged, stage
from jaxml._runtime.failures import differentiable_where
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import Batch, host, identical, is_float, room_for, stack, take
from jaxml.metrics._scoring import declared, scoring_of
from jaxml.selection import _influence
from jaxml.selection._influence import first_for_others
from jaxml.selection._metric_scores import built_in_scores, call_declared, flattened, fold_outputs
from jaxml.selection._read_metrics import Metrics

# A linear model's blocks are scored together, up to about this many numbers at once.
_FLOATS_AT_ONCE = 2**20
_HOST_BLOCK = 2048


class Choosing(Bound):
    """A model whose fits each choose among candidates, which may read `y` differently."""

    @abc.abstractmethod
    def targets(self, params: Any, data: Data) -> tuple[list[Any], Any]:
        """The distinct targets, and for each of a batch of fits, the position of its own."""

    @abc.abstractmethod
    def options(self, data: Data) -> list[tuple[Batch[Bound], Data]]:
        """Each batch of candidates, with the data as it takes them."""

    @abc.abstractmethod
    def choice(self, params: Any, data: Data) -> tuple[Bound, Any, Data]:
        """The candidate that one concrete fit chose, with its parameters and its data."""


def blocks_of(work: Work, params: Any = None) -> Blocks:
    """The held-out rows, in blocks that suit the place where they are scored."""
    if not on_host(work.models, work.data, params):
        return work.folds.blocks(on_device=not (on_cpu() or transforming()))
    return filled_blocks(work.folds)


def filled_blocks(folds: Folds) -> Blocks:
    """Those blocks of concrete folds that hold any row."""
    blocks = folds.blocks(_HOST_BLOCK)
    return blocks.head(max(1, int(np.count_nonzero(blocks.lengths))))


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """Every fit's output on its held-out rows. Scores have shape `(models, folds, seeds)`.

    Attributes:
        work: The fits' models and folds, and the data with the weights to score by.
        params: The fits' parameters, if they have any.
        outputs: Shape `(blocks, rows, models, seeds, ...)`, if they were kept.
        every_row: Whether rows of weight 0 need outputs, or derivatives in their weights.
    """

    work: Work
    params: Any
    blocks: Blocks
    loss: Array | None
    outputs: Any
    every_row: bool

    @staticmethod
    def of(work: Work, params: Any, keep_outputs: bool, every_row: bool) -> "HeldOut":
        """Evaluates some fits, and keeps the outputs if metrics or predictions will need them."""
        arrays, blocks = (work.models, work.data, params), blocks_of(work, params)
        if keep_outputs:
            if on_host(arrays):
                size = memory.size_of(_evaluate(*arrays, blocks.head(1), True, False)[1]) * len(
                    blocks
                )
            else:
                placed = to_device((*arrays, blocks))
                size = memory.size_of(_evaluate.compiled.eval_shape(*placed, True, every_row))
            memory.require_room(
                2 * size, memory.on_device(), "Holding the predictions", memory.FEWER_FITS
            )
        elif work.models[0].couples_scores:
            return HeldOut(work, params, blocks, None, None, every_row)
        # The few sizes of a padded batch spare a grid that grows from compiling again.
        pads = on_cpu() and not (work.models[0].portable or transforming())
        evaluate = _evaluate_padded if pads else _evaluate
        loss, outputs = evaluate(*arrays, blocks, keep_outputs, every_row)
        return HeldOut(work, params, blocks, loss, outputs, every_row)

    @staticmethod
    def given(work: Work, blocks: Blocks, outputs: Array) -> tuple["HeldOut", Array]:
        """For one model of least squares, from its outputs. With it comes each target's loss."""
        outputs = _with_axes(outputs)
        losses = host(_target_losses(outputs, work.data.y, work.data.weight, blocks))
        return HeldOut(work, None, blocks, losses.sum(axis=-1), outputs, False), losses

    def by_target(
        self, metrics: Metrics, predictor: Predictor, dtype: Any, losses: Array | None = None
    ) -> dict[str, Any]:
        """For least squares, each target's `losses` and metrics, on a last axis."""
        data = self.work.data
        if losses is None:
            losses = _target_losses(self.outputs, data.y, data.weight, self.blocks)
        if data.y.ndim == 1:
            return take(self._scores(metrics, predictor, dtype), (..., None))
        scores = {"loss": losses} | self._built_in(metrics, by_target=True)

        def of_target(name: str, target: int) -> Array:
            y, outputs = take(host((data.y, self.outputs)), (..., target))
            work = dataclasses.replace(self.work, data=dataclasses.replace(data, y=y))
            view = dataclasses.replace(self, work=work, outputs=outputs)
            return view._user_metric(name, metrics[name], predictor, dtype)

        for name in [name for name in metrics if name not in scores]:
            scores[name] = stack([of_target(name, t) for t in range(data.y.shape[1])], axis=-1)
        return host(scores)

    def scores(self, metrics: Metrics, predictor: Predictor, dtype: Any) -> dict[str, Any]:
        """The loss and each metric. A tuned fit is scored on the targets of its own choice."""
        model, data = self.work.models[0], self.work.data
        if not metrics or not isinstance(model, Choosing):
            return self._scores(metrics, predictor, dtype)
        (targets, which), options = model.targets(self.params, data), []
        for y in targets:
            work = dataclasses.replace(self.work, data=dataclasses.replace(data, y=y))
            options.append(dataclasses.replace(self, work=work)._scores(metrics, predictor, dtype))
        xp = namespace(options, which)
        return jax.tree.map(lambda a: xp.take_along_axis(a, which[None], 0)[0], stack(options))

    def _scores(self, metrics: Metrics, predictor: Predictor, dtype: Any) -> dict[str, Any]:
        scores = {"loss": self.loss} | self._built_in(metrics, by_target=False)
        for name, function in metrics.items():
            if name not in scores:
                scores[name] = self._user_metric(name, function, predictor, dtype)
        return host(scores)

    def _built_in(self, metrics: Metrics, by_target: bool) -> dict[str, Any]:
        work, model = self.work, self.work.models[0]
        known = {name: scoring_of(function) for name, function in metrics.items()}
        families = [
            work.models[index].deviance
            for index in range(work.models.size * hasattr(model.deviance, "loss"))
        ]
        shared = not is_traced(families) and all(identical(each, families[0]) for each in families)
        built_in = {
            name: s.with_family(model.deviance if shared else None)
            for name, s in known.items()
            if s
        }
        scores: dict[str, Any] = {}
        for takes_x in {scoring.takes_x for scoring in built_in.values()}:
            some = {name: s for name, s in built_in.items() if s.takes_x == takes_x}
            y = work.data.x if takes_x else work.data.y
            # A CPU scores them on NumPy in less time than it would take to compile.
            compiles = transforming() or not (on_host(self.outputs) or on_cpu())
            place = to_device if compiles else host
            arrays = place((self.outputs, y, work.data.weight, self.blocks))
            options = model.kind, tuple(some.values()), self._width(), self.every_row, by_target
            scores |= zip(some, built_in_scores(*arrays, *options), strict=True)
        return scores

    def predictions(self, predictor: Predictor) -> Any:
        """What `jm.predict` gives each row, shape `(models, layers, seeds, n, ...)`, or NaN."""
        folds, rows = self.work.folds, host(self.blocks).rows()
        xp = namespace(self.blocks, self.outputs)
        slots = (self.blocks.owner // folds.k)[:, None] * folds.n + rows
        slots, size = xp.where(rows < 0, folds.ids.size, slots).ravel(), folds.ids.size + 1

        def place(leaf: Any) -> Any:
            assert self.loss is not None
            flat = leaf.reshape(-1, *leaf.shape[2:])
            placed = xp.full((size, *flat.shape[1:]), np.nan, self.loss.dtype)
            if xp is jnp:
                placed = placed.at[slots].set(flat.astype(placed.dtype))
            else:
                placed[slots] = flat
            by_layer = placed[:-1].reshape(*folds.ids.shape, *flat.shape[1:])
            return xp.moveaxis(by_layer, (2, 3), (0, 2))

        return jax.tree.map(place, presented(predictor, self.outputs))

    def _width(self) -> int:
        """A bound on the folds' sizes that is the same for any folds that are roughly even."""
        folds, sizes = self.work.folds, self.blocks.sizes
        if is_traced(sizes):
            return folds.n
        width = 2 * -(-folds.n // folds.k)
        while width < sizes.max():
            width *= 2
        return min(width, folds.n)

    def _user_metric(
        self, name: str, function: Callable[..., Any], predictor: Predictor, dtype: Any
    ) -> Any:
        """Calls a user's metric on exactly each fold's rows, so that it may be any function."""
        work, folds = self.work, self.work.folds
        weighted = "weight" in inspect.signature(function).parameters
        y, weight = host((work.data.y, work.data.weight))
        exact = not is_traced(folds, weight)
        if not weighted and not (exact and len(np.unique(weight[weight > 0])) == 1):
            raise ValueError(f"metrics[{name!r}] must take weight=, since the rows have weights.")
        scoring, kind = declared(function), work.models[0].kind
        if scoring:
            outputs, y = flattened(host(self.outputs), y, kind)
        else:
            predictions = self.predictions(predictor)
        if is_traced(weight):
            # The function is never shown a row of weight 0, so the effect of raising it is unknown.
            weight = differentiable_where(weight > 0, weight)

        def of_fold(fold: int) -> Any:
            held = folds.tests(fold) & (weight > 0)
            rows = np.flatnonzero(held) if exact else first_for_others(held)
            size = work.shape[0], work.shape[2]
            if not len(rows):
                return np.full(size, np.nan, dtype)
            options = {"weight": weight[rows] if exact else jnp.where(folds.tests(fold), weight, 0)}
            target = take(y if exact else to_device(y), rows)

            def call(prediction: Any, target: Any) -> Any:
                value = function(prediction, target, **(options if weighted else {}))
                if np.shape(value) != ():
                    raise ValueError(
                        f"metrics[{name!r}] must return a scalar, not {np.shape(value)}."
                    )
                return namespace(value).asarray(value, dtype)

            def score(prediction: Any) -> Any:
                if scoring:
                    return call_declared(scoring, kind, call, prediction, target, dtype)
                return call(take(prediction, rows), target)

            if scoring:
                layer = fold_outputs(outputs, self.blocks, fold, folds.tests(fold), rows)
            else:
                layer = take(predictions, (slice(None), fold // folds.k))
            if is_traced(layer):
                return jax.vmap(jax.vmap(score))(layer)
            return stack([score(take(layer, index)) for index in np.ndindex(size)]).reshape(size)

        return stack([of_fold(fold) for fold in range(len(folds))], axis=1)


def presented(predictor: Predictor, outputs: Any) -> Any:
    """What `jm.predict` returns, given raw outputs, on the host."""
    if on_host(outputs):
        return predictor.present(outputs)
    present = stage(predictor.present, outputs)
    return host(_present(*to_device((present, outputs)), guarded=is_traced(outputs)))


@jit(static="guarded")
def _present(present: Staged, outputs: Any, guarded: bool) -> Any:
    if guarded and isinstance(outputs, jax.Array) and is_float(outputs):
        return _influence.elementwise(present, outputs)
    return present(outputs)


@portable
def _with_axes(outputs: Array) -> Array:
    return outputs[:, :, None, None]


@portable
def _target_losses(outputs: Array, y: Array, weight: Array, blocks: Blocks) -> Array:
    """Each target's mean of half the squared error, shape `(models, folds, seeds, targets)`."""
    xp, (count, width, *fits) = namespace(outputs, y, weight), outputs.shape[:4]
    outputs, y = outputs.reshape(count, width, fits[0] * fits[1], -1), y.reshape(len(y), 1, -1)

    def of_blocks(take: Callable[[Array], Array]) -> tuple[Array, Array]:
        index, real = blocks.padded(take(np.arange(count, dtype=np.int32)))
        shares, errors = take_rows(weight, index) * real, take(outputs) - take_rows(y, index)
        if is_traced(errors, shares) or not shares.all():
            errors = xp.where(shares[..., None, None] > 0, errors, 0)
        return (shares[:, None] @ xp.square(errors).reshape(*shares.shape, -1))[:, 0], shares.sum(1)

    parts = map_blocks(of_blocks, count, _FLOATS_AT_ONCE // outputs[0].size, least=1)
    sums, totals = (segment_sum(a, blocks.owner, len(blocks.sizes)) for a in parts)
    means = sums / (2 * xp.where(totals > 0, totals, 1)[:, None])
    return means.reshape(len(means), *fits, -1).swapaxes(0, 1)


def _evaluate_padded(models: Batch[Any], data: Data, params: Any, *rest: Any) -> tuple[Array, Any]:
    index = padded_range(models.size, room_for(models.size))
    arrays = to_device((models.compact().padded(), data, take(host(params), index)))
    loss, outputs = host(_evaluate(*arrays, *rest))
    return loss[: models.size], to_device(take(outputs, np.s_[:, :, : models.size]))


@portable(static=("keep_outputs", "every_row"))
def _evaluate(
    models: Batch[Any], data: Data, params: Any, blocks: Blocks, keep_outputs: bool, every_row: bool
) -> tuple[Array, Any]:
    """The mean losses, and outputs of shape `(blocks, rows, models, seeds, ...)`."""
    xp, first = namespace(data, params), models[0]
    shape = models.size, jax.tree.leaves(params)[0].shape[2]
    which, count, width = models.indices.repeat(shape[1]), len(blocks), blocks.width
    at_once = 256 // width if width < 16 else 1
    if first.portable:
        per_row = len(which) + sum(leaf.size for leaf in jax.tree.leaves(data)) // len(data.weight)
        per_fold = sum(leaf.size for leaf in jax.tree.leaves(params)) // len(blocks.sizes)
        floats = width * per_row + per_fold
        at_once = block_size(_FLOATS_AT_ONCE, floats * count) // floats
    runs = -(-count // max(1, at_once))
    at_once = -(-count // runs)

    def of_folds(folds: Array) -> Any:
        fits = jax.tree.map(lambda leaf: leaf[:, folds].swapaxes(0, 1), params)
        return jax.tree.map(lambda leaf: leaf.reshape(at_once, len(which), *leaf.shape[3:]), fits)

    def of_blocks(run: Array) -> Any:
        (index, held), folds = blocks.padded(run), take_rows(blocks.owner, run)
        # A block without weight may overflow, so another stands in for it.
        used = xp.any(take_rows(data.weight, index) * held, axis=1)
        source = first_for_others(used)
        rows = data.rows(take_rows(index, source), used[:, None] & held, masked=True)
        safe = _influence.constant_unless(
            used.any(), (models, which, of_folds(take_rows(folds, source)), rows)
        )
        outputs, losses = first.evaluate_blocks(*safe)
        totals = weighted_sum(losses, rows.weight[:, None])
        outputs = outputs if keep_outputs else None
        if every_row:
            own = of_folds(folds)
            real = data.rows(index, held)
            outputs = first.evaluate_blocks(models, which, own, real)[0] if keep_outputs else None
            twin = functools.partial(_influence.loss_twins, keep_outputs)
            totals, outputs = _influence.with_slopes(
                twin, (totals, outputs), (models, which, own, real)
            )
        return totals, rows.weight.sum(axis=1), jax.tree.map(lambda a: a.swapaxes(1, 2), outputs)

    # The last run is filled up with copies of the last block.
    places = padded_range(count, at_once).reshape(runs, at_once)
    found = loop_map(of_blocks, places, heavy=runs > 2)
    sums, weights, outputs = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], found)
    sums, weights = (segment_sum(a, blocks.owner, len(blocks.sizes)) for a in (sums, weights))
    means = sums / xp.where(weights > 0, weights, 1)[:, None]
    outputs = jax.tree.map(lambda a: a.reshape(count, width, *shape, *a.shape[3:]), outputs)
    return means.reshape(-1, *shape).swapaxes(0, 1), outputs
