"""Applies metrics to the held-out outputs, of shape `(blocks, rows, models, seeds, ...)`."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._data.folds import Blocks
from jaxml._input.checks import is_traced
from jaxml._math import threads
from jaxml._math.arrays import Array, namespace, portable
from jaxml._math.output import Kind, Output
from jaxml.metrics._kernels import valid_if
from jaxml.metrics._scoring import Scoring
from jaxml.selection import _influence

# The host scores about this many outputs at once: enough to repay a call, and few enough for cache.
_CHUNK = 2**17


def flattened(outputs: Any, y: Any, kind: Kind, takes_x: bool = False) -> tuple[Array, Array]:
    """The outputs with the blocks end to end, and the targets with one label per row."""
    if not all(isinstance(each, np.ndarray | Array) for each in (outputs, y)):
        raise ValueError(
            "Built-in and declared metrics need one array of outputs and one of targets."
        )
    outputs = outputs.reshape(-1, *outputs.shape[2:])
    if kind == "logit" and outputs.shape[3:] == (1,):
        outputs = outputs[..., 0]
    if kind == "logit" and y.ndim == 2 and outputs.ndim == 3:
        raise ValueError(
            "Built-in and declared metrics score one label per row, not counts of successes."
        )
    if kind == "logits" and y.ndim == 2 and not takes_x:
        y = y.argmax(axis=1)
    return outputs, y


@portable(static=("kind", "scorings", "width", "every_row", "by_target"))
def built_in_scores(
    outputs: Array,
    y: Any,
    weight: Array,
    blocks: Blocks,
    kind: Kind,
    scorings: tuple[Scoring, ...],
    width: int,
    every_row: bool,
    by_target: bool = False,
) -> list[Array]:
    """Each metric's scores, of shape `(models, folds, seeds)` and the dtype of the outputs.

    Args:
        outputs: The fits' raw outputs.
        y: The targets of all rows, or `x` if the metrics take that.
        weight: The weights of all rows.
        blocks: Which rows the outputs are of.
        kind: What the outputs mean.
        scorings: The metrics.
        width: A bound on the folds' sizes, to which compiled code pads them.
        every_row: Whether the scores may be differentiated in a weight of 0.
        by_target: Whether to score each column of `y` apart, along a further axis.
    """
    outputs, y = flattened(outputs, y, kind, scorings[0].takes_x)
    if is_traced(outputs):

        def padded(outputs: Array, y: Array) -> list[Array]:
            return _padded_folds(outputs, y, weight, blocks, kind, scorings, width, every_row)

        scores = (jax.vmap(padded, -1, -1) if by_target else padded)(outputs, y)
    else:
        scores = _folds_by_size(outputs, y, weight, blocks, kind, scorings, by_target)
    return [score.swapaxes(0, 1) for score in scores]


def _padded_folds(
    outputs: Array,
    y: Array,
    weight: Array,
    blocks: Blocks,
    kind: Kind,
    scorings: tuple[Scoring, ...],
    width: int,
    every_row: bool,
) -> list[Array]:
    """Gives every fold one shape, so that one program scores them all."""

    def of_fold(fold: tuple[Array, Array]) -> list[Array]:
        first, size = fold
        within = jnp.minimum(jnp.arange(width), size - 1)
        places, rows = first * blocks.width + within, blocks.order[blocks.starts[first] + within]
        real = jnp.arange(width) < size
        held = jnp.where(real, weight[rows], 0)
        targets = y[rows[_influence.first_for_others(held > 0)]]

        def one(scoring: Scoring, raw: Array) -> Array:
            value = scoring(Output(kind, raw), targets, held)
            if not every_row:
                return value
            twin = functools.partial(_influence.metric_twin, scoring, kind)
            return _influence.with_slopes(twin, value, (raw, y[rows], held, real))

        def score(raw: Array) -> list[Array]:
            return [one(scoring, raw) for scoring in scorings]

        return jax.vmap(jax.vmap(score, 1), 1)(outputs[places])

    at_once = 256 // width if width < 16 else None
    return jax.lax.map(of_fold, (blocks.first, blocks.sizes), batch_size=at_once)


def _folds_by_size(
    outputs: Array,
    y: Array,
    weight: Array,
    blocks: Blocks,
    kind: Kind,
    scorings: tuple[Scoring, ...],
    by_target: bool,
) -> list[Array]:
    """Leaves out the rows of weight 0, and scores folds of one size together, with no padding."""
    rows, shape = blocks.rows().ravel(), outputs.shape[1 : 3 + by_target]
    places = np.flatnonzero((rows >= 0) & (weight[rows] != 0))
    sizes = np.bincount(blocks.owner[places // blocks.width], minlength=len(blocks.sizes))
    starts = np.cumsum(sizes) - sizes
    outputs = outputs.reshape(len(outputs), -1, *outputs.shape[3 + by_target :])
    dtype = outputs.dtype if jnp.issubdtype(outputs.dtype, jnp.floating) else float
    scores = np.full((len(scorings), len(sizes), outputs.shape[1]), np.nan, dtype)

    def score(chunk: tuple[np.ndarray, slice]) -> None:
        folds, fits = chunk
        held = places[starts[folds, None] + np.arange(sizes[folds[0]])]
        # With the rows adjacent in memory, NumPy reduces quickly over them and over the classes.
        raw = np.moveaxis(np.asarray(outputs[held, fits]), 1, -1).astype(np.float64, order="C")
        output, index = Output(kind, np.moveaxis(raw, -1, 2)), rows[held][:, None]
        weights = weight[index]
        if by_target:  # Each target's column then counts as a fit.
            targets = y[index, (np.arange(outputs.shape[1])[fits] % y.shape[1])[None, :, None]]
        else:
            targets = y[index]
        for table, scoring in zip(scores, scorings, strict=True):
            table[folds, fits] = scoring(output, targets, weights)

    chunks = list(_chunks(sizes, outputs.shape[1], math.prod(outputs.shape[2:])))
    if outputs.size > 2 * _CHUNK:
        threads.parallel(score, chunks)
    else:
        for chunk in chunks:
            score(chunk)
    return list(scores.reshape(len(scorings), len(sizes), *shape))


def _chunks(sizes: np.ndarray, fits: int, columns: int) -> Iterator[tuple[np.ndarray, slice]]:
    """Some folds of one size, and some of the fits. Empty folds are in no chunk."""
    for size in np.unique(sizes[sizes > 0]):
        # Each fit may also need a confusion matrix.
        folds, room = np.flatnonzero(sizes == size), max(1, _CHUNK // (columns * (size + columns)))
        for some in np.array_split(folds, -(-len(folds) // max(1, room // fits))):
            for first in range(0, fits, room):
                yield some, slice(first, first + room)


def fold_outputs(outputs: Array, blocks: Blocks, fold: int, tests: Array, rows: Array) -> Array:
    """The `flattened` outputs of some rows that a fold `tests`, as `(models, seeds, rows, ...)`."""
    xp = namespace(outputs, blocks, tests, rows)
    places = blocks.first[fold] * blocks.width + xp.maximum(xp.cumsum(tests)[rows] - 1, 0)
    return xp.moveaxis(xp.asarray(outputs)[places], 0, 2)


def call_declared(
    scoring: Scoring, kind: Kind, function: Callable[..., Array], raw: Array, y: Array, dtype: Any
) -> Array:
    """Calls a user's metric on the form that it declared. An output that has none scores NaN."""
    output = Output(kind, raw)
    with np.errstate(all="ignore"):
        target, ok = scoring.checked(output, y, np.ones(len(y), bool))
        if not is_traced(ok) and not ok:
            return np.full((), np.nan, dtype)
        prediction = getattr(output, scoring.needs)
    value = function(prediction, target)
    return valid_if(ok, value) if is_traced(ok) else value
