"""A model that the user wrote, in the forms that solvers and predictions take."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxml._core.contracts import (
    LOG_LOSS,
    Model,
    Predictor,
    Problem,
    RowWise,
    custom_loss_name,
)
from jaxml._data.designs import Dense
from jaxml._data.inputs import Inputs
from jaxml._data.integers import check_integers
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, vmap
from jaxml._math.output import Kind
from jaxml._programs import jit
from jaxml._programs.staging import Staged, abstract, map_rows
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.params import Parts, Skeleton, unchanging
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.snapshots import Snapshot, recall
from jaxml._runtime.trees import frozen, static
from jaxml.models._custom.space import Space
from jaxml.models._custom.tables import Reader
from jaxml.preprocessing._features import Features


class Forecast(NamedTuple):
    """An output of which predictions and metrics get the `mean` alone, and the loss all."""

    mean: Any
    rest: Any


def _shown(outputs: Any) -> Any:
    return outputs.mean if isinstance(outputs, Forecast) else outputs


@frozen
class Forward:
    """One row's way to its output: preprocessing, the user's `predict`, then the offset."""

    skeleton: Skeleton
    predict: Callable[..., Any] = static()
    preprocess: Any = static()
    stochastic: bool = static()

    def __call__(self, parts: Parts, row: Any, offset: Any, key: jax.Array | None = None) -> Any:
        params, row = self.skeleton.join(parts), self.features(parts, row)
        with unchanging(params):
            raw = self.predict(params, row, *[key] * self.stochastic)
        return shifted(raw, offset)

    def features(self, parts: Parts, row: Any) -> Any:
        """A row as `predict` takes it."""
        return row if self.preprocess is None else exact_matmul(self.preprocess)(parts.state, row)


def _widened(leaf: Any) -> jax.Array:
    """A network may compute in 16 bits, but its losses and scores are sums of many rows."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(jnp.float32) if leaf.dtype in (jnp.bfloat16, jnp.float16) else leaf


def shifted(raw: Any, offset: Any) -> Any:
    """One row's output as arrays, with its offset if it has one."""
    raw = jax.tree.map(_widened, raw)
    if offset is None:
        return raw
    shape = getattr(raw, "shape", None)
    if shape != offset.shape and {shape, offset.shape} != {(), (1,)}:
        raise ValueError(f"offset has rows of shape {offset.shape} but the output is {shape}.")
    return raw + offset.reshape(shape)


@jit(static="at_once")
def _outputs(predict: Staged, parts: Parts, rows: tuple[Any, ...], at_once: int | None) -> Any:
    """`rows` holds the features, the offsets and the keys."""
    return vmap(lambda row: predict(parts, *row), rows, at_once)


@frozen
class Functions:
    """The user's functions but for the loss, traced.

    Attributes:
        start: From a key to the first parameters.
        learn: From the training rows and their weights to the state of preprocessing.
        predict: `Forward`, without a key.
        penalty: The negative log-prior.
        guess: From the training rows and their weights to better fitted arrays than `start`'s.
        at_once: The most rows to predict together, if all of them might not fit in memory.
    """

    start: Staged
    learn: Staged | None
    predict: Staged
    penalty: Staged
    guess: Staged | None = None
    at_once: int | None = static(default=None)

    def initial(self, data: Data, key: jax.Array) -> Parts:
        """The first parameters, with what preprocessing learns from the rows that have weight."""
        learn, guess, parts = self.learn, self.guess, self.start(key)
        state = None if learn is None else learn(data.masked().x, data.weight)
        free = parts.free if guess is None else guess(data.masked().x, data.weight)
        return Parts(free, parts.fixed, state)

    def outputs(self, params: Parts, data: Data) -> Any:
        """The raw output of each row."""
        return _outputs(self.predict, params, (data.x, data.offset, None), self.at_once)

    def first_outputs(self, data: Data) -> Any:
        """The outputs at the first parameters."""
        return self.outputs(_first_params(self, data), data)

    def check_integers(self, inputs: Inputs) -> None:
        """Checks the indices and the integer arithmetic of each, at the first parameters."""
        data = Data(inputs.x, None, inputs.all_weight, inputs.offset)
        params, rows = Partial(_first_params, self, data), (data.x, data.offset)
        if self.learn is not None:
            check_integers(inputs, "x", self.learn, (Partial(_masked_x, data), data.weight))
        check_integers(inputs, "x", self.predict, (params,), rows, data.weight, self.at_once)
        check_integers(inputs, "params", self.penalty, (params,))


def _first_params(functions: Functions, data: Data) -> Parts:
    return functions.initial(data, fixed_key())


def _masked_x(data: Data) -> Any:
    return data.masked().x


@frozen
class BoundFunctions(RowWise):
    """Its parameters are the user's own. Only its `problem` works on unconstrained ones.

    Attributes:
        identity: What sets the loss's scale, or None for the loss of the built-in classifiers.
    """

    functions: Functions
    space: Space
    identity: Staged | None
    solver: Any
    kind: Kind = static()
    stochastic: bool = static()

    @abc.abstractmethod
    def training_losses(self, params: Parts, data: Data, key: jax.Array | None) -> jax.Array:
        """As `Problem.losses`."""

    @property
    def loss_name(self) -> str:
        return LOG_LOSS if self.identity is None else custom_loss_name(self.identity)

    @property
    def loss_identity(self) -> Any:
        return self.identity

    @property
    def random(self) -> bool:
        return self.stochastic or self.functions.start.reads(0) or self.solver.random

    def outputs(self, params: Parts, data: Data) -> Any:
        return self.functions.outputs(params, data)

    def initial(self, data: Data, key: jax.Array) -> Parts:
        return self.functions.initial(data, key)

    def penalty(self, params: Parts, data: Data) -> jax.Array:
        return self.functions.penalty(params)

    def problem(self, data: Data, key: jax.Array) -> Problem:
        parts, model = self.initial(data, key), dataclasses.replace(self, solver=None)
        rest = dataclasses.replace(parts, free=[])
        return FunctionProblem(self.space.unconstrain(parts.free), rest, model)


@frozen
class FunctionProblem(Problem):
    """`rest` holds what is not fitted."""

    start: list[jax.Array]
    rest: Parts
    model: BoundFunctions

    @property
    def constrained(self) -> list[bool]:
        return self.model.space.constrained

    def constrain(self, theta: list[jax.Array]) -> list[jax.Array]:
        return self.model.space.constrain(theta)

    def unconstrain(self, values: list[jax.Array]) -> list[jax.Array]:
        return self.model.space.unconstrain(values)

    def losses(self, theta: list[jax.Array], data: Data, key: jax.Array | None) -> jax.Array:
        return self.model.training_losses(self.params(theta), data, key)

    def smoothed(self, width: jax.Array) -> Problem:
        return dataclasses.replace(self, model=dataclasses.replace(self.model, width=width))  # type: ignore[call-arg]

    def penalty(self, theta: list[jax.Array]) -> jax.Array:
        return self.model.functions.penalty(self.params(theta))

    def params(self, theta: list[jax.Array]) -> Parts:
        return dataclasses.replace(self.rest, free=self.constrain(theta))


@frozen
class BoundCustom(BoundFunctions):
    """A model whose loss sees one row.

    Attributes:
        noisy: `Forward` with a key, for a stochastic model.
        meaning: What the loss is, as far as is known, from `meaning_of`.
        rounded: If the loss has a known kink, its `smoothed` form.
        width: If that is to be used, its width.
    """

    loss: Staged
    noisy: Staged | None
    meaning: str = static()
    rounded: Staged | None = dataclasses.field(default=None, kw_only=True)
    width: jax.Array | None = dataclasses.field(default=None, kw_only=True)

    def evaluate(self, params: Parts, data: Data) -> tuple[Any, Array]:
        outputs, losses = RowWise.evaluate(self, params, data)
        return _shown(outputs), losses

    def losses(self, outputs: jax.Array, data: Data) -> jax.Array:
        if self.rounded is not None and self.width is not None:
            widths = jnp.broadcast_to(self.width, data.weight.shape)
            return map_rows(self.rounded, outputs, data.y, widths).astype(data.weight.dtype)
        return map_rows(self.loss, outputs, data.y, data.labelled).astype(data.weight.dtype)

    def training_losses(self, params: Parts, data: Data, key: jax.Array | None) -> jax.Array:
        if key is None or self.noisy is None:
            return jnp.asarray(self.evaluate(params, data)[1])
        keys = jax.random.split(key, len(data.weight))
        return self.losses(_outputs(self.noisy, params, (data.x, data.offset, keys), None), data)


@frozen
class CustomPredictor(Predictor):
    """Predicts for a model that the user wrote.

    Attributes:
        traces: `forward` as it was at the fit.
        model: Without its solver. It lets `jm.laplace` rebuild the objective.
        at_once: As in `Functions`.
        reader: Makes numbers of `x`, unless it was numbers already.
    """

    forward: Forward
    traces: Snapshot
    kind: Kind = static()
    classes: tuple[Any, ...] | None = static()
    row: str = static()
    model: Model | None
    at_once: int | None = static(default=None)
    reader: Reader | None = None

    def reading(self, reader: Reader | None) -> "CustomPredictor":
        """With a reader, which the model that it keeps then has in place of its steps."""
        if reader is None:
            return self
        model = self.model and dataclasses.replace(self.model, steps=(), reader=reader)  # type: ignore[type-var]
        return dataclasses.replace(self, model=model, reader=reader)

    @property
    def features(self) -> Features | None:
        """What a table's steps and its encoding learnt."""
        return self.reader.features if self.reader else None

    @property
    def terms(self) -> list[str]:
        return self.features.encoding.terms() if self.features else []

    def unused(self, columns: tuple[Any, ...]) -> set[Any]:
        return self.features.unused(columns) if self.features else set()

    def seen(self, data: Data) -> Any:
        if not (self.features and self.features.encoding.levels):
            return None
        return self.features.seen(dataclasses.replace(data, x=Dense(data.x)))

    def having_seen(self, seen: Any) -> "CustomPredictor":
        assert self.features is not None
        return self.reading(Reader(self.features.having_seen(seen)))

    @exact_matmul
    def predict(self, params: Parts, inputs: Inputs) -> jax.Array:
        reader = self.reader or Reader(None)
        inputs = reader.read(inputs)
        if (found := describe_row(inputs)) != self.row:
            raise ValueError(f"x has rows of shape {found}, but the fit was given {self.row}.")
        row = abstract((inputs.x, inputs.offset), 1)
        predict = recall(self.traces, self.forward, params, *row)
        rows = inputs.x, inputs.offset
        check_integers(inputs, "x", predict, (params,), rows, inputs.weight, self.at_once)
        return _shown(_outputs(*to_device((predict, params, (*rows, None))), self.at_once))

    def has_float32_params(self, params: Parts) -> bool:
        return params.free[0].dtype == jnp.float32

    def present(self, raw: Array) -> Array:
        return raw

    def unpack(self, params: Parts) -> Any:
        return self.forward.skeleton.join(params)

    def preprocessing(self, params: Parts) -> Any:
        if not (self.features and self.features.steps):
            return params.state
        states = [*(step.state for step in self.features.steps), *(params.state or ())]
        return states[0] if len(states) == 1 else states


def describe_row(inputs: Inputs) -> str:
    """The structure and the shapes of one row of features."""
    return str(jax.tree.map(lambda leaf: leaf.shape[1:], inputs.x))
