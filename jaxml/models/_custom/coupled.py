"""Models whose loss sees a whole batch of rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxml._core.contracts import Model, Solver
from jaxml._data.inputs import Inputs
from jaxml._data.integers import check_integers
from jaxml._data.rows import Data
from jaxml._math.output import Kind
from jaxml._programs.staging import Staged, abstract, stage
from jaxml._runtime.keys import abstract_key, fixed_key
from jaxml._runtime.params import Parts
from jaxml._runtime.trees import frozen, static, take
from jaxml.models._custom.functions import FunctionModel, Traced
from jaxml.models._custom.space import Space
from jaxml.models._custom.staged import (
    BoundFunctions,
    CustomPredictor,
    Forward,
    Functions,
    describe_row,
)


class _Scored(NamedTuple):
    """Rows' outputs with their losses, which cannot be had from the outputs afterwards."""

    output: Any
    loss: jax.Array


@frozen
class _BatchLoss:
    """The user's functions, traced for batches of `size` rows."""

    outputs: Staged
    loss: Staged
    size: int = static()

    def __call__(self, parts: Parts, data: Data, key: jax.Array | None) -> jax.Array:
        """The loss of each row. Without a key, every call makes the same random draws."""
        n, size = len(data.weight), self.size
        key = fixed_key() if key is None else key
        if n == size:
            return self._of_batch(parts, data, key)
        # Any other number of rows is dealt into batches like those of training.
        order_key, key = jax.random.split(key)
        order = jnp.argsort(jnp.where(data.weight > 0, jax.random.uniform(order_key, (n,)), 2))
        index = jnp.pad(order, (0, -n % size), constant_values=n).reshape(-1, size)

        def of_rows(each: tuple[jax.Array, jax.Array]) -> jax.Array:
            rows = data.rows(each[0], each[0] < n)
            return jax.lax.cond(
                rows.weight.any(),
                lambda: self._of_batch(parts, rows.masked(), each[1]),
                lambda: jnp.zeros_like(rows.weight),
            )

        found = jax.lax.map(of_rows, (index, jax.random.split(key, len(index))))
        return jnp.zeros_like(data.weight).at[order].set(found.ravel()[:n])

    def _of_batch(self, parts: Parts, rows: Data, key: jax.Array) -> jax.Array:
        counts, outputs = rows.weight > 0, self.outputs(parts, rows.x, rows.offset, key)
        return jnp.where(counts, self.loss(outputs, rows.y, counts), 0)


def _in_batches(functions: Functions, loss: _BatchLoss, data: Data) -> tuple[Any, Any, jax.Array]:
    """The arguments of the user's loss at the first parameters, for batches that cover the rows."""
    n = len(data.weight)
    index = (jnp.arange(n + -n % loss.size) % n).reshape(-1, loss.size)
    rows = data.masked()
    return take((functions.first_outputs(rows), rows.y, rows.weight > 0), index)


@frozen
class _BoundCoupled(BoundFunctions):
    batch_loss: _BatchLoss

    @property
    def couples_rows(self) -> bool:
        return True

    def outputs(self, params: Parts, data: Data) -> Any:
        return _Scored(super().outputs(params, data), self.batch_loss(params, data, None))

    def losses(self, outputs: Any, data: Data) -> jax.Array:
        return outputs.loss

    def revealing(self, params: Parts, data: Data, absent: Any) -> Data:
        # Any weight at all would bring a row into the others' losses.
        return data if absent is None else data.revealing(absent, False)

    def training_losses(self, params: Parts, data: Data, key: jax.Array | None) -> jax.Array:
        return self.batch_loss(params, data, key)


@frozen
class _CoupledPredictor(CustomPredictor):
    def present(self, raw: Any) -> Any:
        return raw.output if isinstance(raw, _Scored) else raw


@frozen
class Coupled(FunctionModel):
    """See `coupled`.

    Attributes:
        task: A function of a row and a key. If given, candidates' losses are comparable when it
            and the batch size are the same for them, whatever their loss functions are.
    """

    task: Callable[..., Any] | None = static(default=None)

    def _bind(
        self, inputs: Inputs, init: Any, traced: Traced
    ) -> tuple[_BoundCoupled, Data, CustomPredictor]:
        functions, forward, parts, _ = traced
        y = None if inputs.raw_y is None or self.task is not None else inputs.y
        data = Data(inputs.x, y, inputs.all_weight if y is None else inputs.weight, inputs.offset)
        batch_loss = self._batch_loss(forward, parts, data)
        if y is not None:
            batches = Partial(_in_batches, functions, batch_loss, data)
            check_integers(inputs, "y", batch_loss.loss, (), (batches,))
        identity, row = batch_loss.loss, abstract(data.x, 1)
        if self.task is not None:
            if self.preprocess is not None:
                row = jax.eval_shape(self.preprocess.apply, parts.state, row)
            identity = stage(self.task, row, abstract_key())
        space, kind = Space.of({}, forward.skeleton), self.kind
        bound = _BoundCoupled(functions, space, identity, None, kind, self.stochastic, batch_loss)
        classes = tuple(range(functions.predict.shape.shape[-1])) if kind == "logits" else None
        return bound, data, self._predictor(inputs, traced, kind, classes)

    def _predictor(
        self, inputs: Inputs, traced: Traced, kind: Kind, classes: Any
    ) -> CustomPredictor:
        traces, known = self._predictions(inputs, traced), (kind, classes, describe_row(inputs))
        return _CoupledPredictor(traced.forward, traces, *known, None, traced.functions.at_once)

    def _batch_loss(self, forward: Forward, parts: Parts, data: Data) -> _BatchLoss:
        n = len(data.weight)
        size = min(getattr(self.solver, "batch_size", None) or n, n)

        def outputs(parts: Parts, x: Any, offset: Any, key: jax.Array) -> Any:
            keys = jax.random.split(key, size) if self.stochastic else None
            return jax.vmap(forward, (None, 0, 0, 0))(parts, x, offset, keys)

        def checked(outputs: Any, y: Any, mask: jax.Array) -> jax.Array:
            if np.shape(values := self.loss(outputs, y, mask)) != (size,):
                raise ValueError(
                    f"loss must return one value for each of the {size} rows of a batch, but it "
                    f"returned shape {np.shape(values)}."
                )
            return jnp.asarray(values, data.weight.dtype)

        x, offset, y, mask = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype),
            (data.x, data.offset, data.y, np.zeros(0, bool)),
        )
        first = stage(outputs, parts, x, offset, abstract_key())
        return _BatchLoss(first, stage(checked, first.shape, y, mask), size)


def random_task(
    init: Any, predict: Any, loss: Any, task: Any, *, kind: Kind = "mean", **options: Any
) -> Model:
    """A stochastic `coupled` model that needs no targets. See `Coupled` for `task`."""
    model: Any = coupled(init, predict, loss, stochastic=True, **options)
    return dataclasses.replace(model, kind=kind, task=task)


def coupled(
    init: Callable[[jax.Array], Any],
    predict: Callable[..., Any],
    loss: Callable[[Any, Any, jax.Array], jax.Array],
    *,
    log_prior: Callable[[Any], Any] | None = None,
    preprocess: Any = None,
    solver: Solver | None = None,
    stochastic: bool = False,
) -> Model:
    """A model of your own, in which a row's loss depends on the other rows of its batch.

    A batch has the solver's `batch_size`, or else all the rows. It never mixes training rows with
    held-out ones, which are scored in batches of their own, of at most 512.

    Args:
        init: `init(key)` gives the first parameters, any pytree.
        predict: `predict(params, x_row)` gives one row's output, any pytree of arrays.
        loss: `loss(outputs, y, mask)` gives one value per row, which the library weights. Its
            arguments lead with the batch. A row whose `mask` is false is padding, a copy of another
            row, and must not affect the others.
        log_prior: `log_prior(params)` is taken from the weighted sum of the losses.
        preprocess: From `jaxml.preprocessing`, or a list of such steps.
        solver: By default, that of `custom`.
        stochastic: Calls `predict(params, x_row, key)`. The key is fresh for each row and step of
            `solvers.descent`, fixed when rows are scored, and None in `jm.predict`.

    Examples:
        >>> import jaxml as jm
        >>> def centred(outputs, y, mask):
        ...     error = outputs - y
        ...     return (error - error.mean(where=mask)) ** 2
        >>> slope = coupled(lambda key: 0.0, lambda slope, x: slope * x, centred)
        >>> float(jm.fit(slope, [0.0, 1.0, 2.0], [5.0, 7.0, 9.0]).params.round(6))
        2.0
    """
    return Coupled(init, predict, loss, log_prior, preprocess, solver, stochastic, "mean").checked()
