"""A custom model in the forms that solvers and predictions take."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._output import Kind
from jaxml._runtime.inputs import Data, Inputs
from jaxml._runtime.params import Parts, Skeleton
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.staging import Staged, abstract, stage
from jaxml._runtime.trees import frozen, static
from jaxml.model import Bound, Model, Predictor, Problem
from jaxml.models._space import Space


@frozen
class Forward:
    """One row's way to its output: preprocessing, the user's `predict`, then the offset."""

    skeleton: Skeleton
    predict: Callable[..., Any] = static()
    preprocess: Any = static()
    stochastic: bool = static()

    def __call__(self, parts: Parts, row: Any, offset: Any, key: jax.Array | None = None) -> Any:
        row = row if self.preprocess is None else self.preprocess(parts.state, row)
        raw = self.predict(self.skeleton.join(parts), row, *[key] * self.stochastic)
        raw = jax.tree.map(jnp.asarray, raw)
        if offset is None:
            return raw
        shape = getattr(raw, "shape", None)
        if shape != offset.shape and {shape, offset.shape} != {(), (1,)}:
            raise ValueError(f"offset has rows of shape {offset.shape} but the output is {shape}.")
        return raw + offset.reshape(shape)


@jax.jit
def _outputs(predict: Staged, parts: Parts, x: Any, offset: Any, keys: Any = None) -> Any:
    return jax.vmap(predict, (None, 0, 0, 0))(parts, x, offset, keys)


@jax.jit
def _losses(loss: Staged, outputs: Any, y: Any, labelled: Any) -> jax.Array:
    return jax.vmap(loss)(outputs, y, labelled)


@frozen
class Functions:
    """The user's functions, traced. `noisy` is `predict` with a key, for a stochastic model."""

    predict: Staged
    noisy: Staged | None
    loss: Staged
    penalty: Staged

    def losses(self, outputs: Any, data: Data) -> jax.Array:
        return _losses(self.loss, outputs, data.y, data.labelled)


@frozen
class BoundCustom(Bound):
    """Its parameters are the user's own. Only its `problem` works on unconstrained ones.

    Attributes:
        guess: Replaces the fitted arrays of `start`, given the training rows and their weights.
        meaning: What the loss is, as far as is known: a negative log-`"likelihood"`, the mean of
            some `"squares"`, or `"other"`.
        log_loss: Whether it is the loss of the built-in classifiers.
    """

    start: Staged
    learn: Staged | None
    functions: Functions
    scored_loss: Staged
    solver: Any
    kind: Kind = static()
    space: Space
    guess: Staged | None
    meaning: str = static()
    log_loss: bool = static()

    @property
    def loss_name(self) -> str | None:
        return "log loss" if self.log_loss else super().loss_name

    @property
    def loss_identity(self) -> Any:
        return self.scored_loss

    @property
    def random(self) -> bool:
        return self.start.reads(0) or self.functions.noisy is not None or self.solver.random

    def outputs(self, params: Parts, data: Data) -> jax.Array:
        return _outputs(self.functions.predict, params, data.x, data.offset)

    def losses(self, outputs: jax.Array, data: Data) -> jax.Array:
        return self.functions.losses(outputs, data)

    def initial(self, data: Data, key: jax.Array) -> Parts:
        # Masking first means that even a step that ignores the weights sees no held-out row.
        state = None if self.learn is None else self.learn(data.masked().x, data.weight)
        parts = self.start(key)
        free = parts.free if self.guess is None else self.guess(data.masked().x, data.weight)
        return Parts(free, parts.fixed, state)

    def penalty(self, params: Parts, data: Data) -> jax.Array:
        return self.functions.penalty(params)

    def problem(self, data: Data, key: jax.Array) -> "_CustomProblem":
        parts = self.initial(data, key)
        rest = dataclasses.replace(parts, free=[])
        return _CustomProblem(self.space.unconstrain(parts.free), rest, self.functions, self.space)


@frozen
class _CustomProblem(Problem):
    start: list[jax.Array]
    rest: Parts
    functions: Functions
    space: Space

    @property
    def constrained(self) -> list[bool]:
        return self.space.constrained

    def constrain(self, theta: list[jax.Array]) -> list[jax.Array]:
        return self.space.constrain(theta)

    def losses(self, theta: list[jax.Array], data: Data, key: jax.Array | None) -> jax.Array:
        predict, keys = self.functions.predict, None
        if key is not None and self.functions.noisy is not None:
            predict, keys = self.functions.noisy, jax.random.split(key, len(data.weight))
        outputs = _outputs(predict, self.params(theta), data.x, data.offset, keys)
        return self.functions.losses(outputs, data)

    def penalty(self, theta: list[jax.Array]) -> jax.Array:
        return self.functions.penalty(self.params(theta))

    def params(self, theta: list[jax.Array]) -> Parts:
        return dataclasses.replace(self.rest, free=self.constrain(theta))


@frozen
class CustomPredictor(Predictor):
    """`model`, which has no solver, lets `jm.laplace` rebuild the objective."""

    forward: Forward
    kind: Kind = static()
    classes: tuple[Any, ...] | None = static()
    row: str = static()
    model: Model | None

    @exact_matmul
    def predict(self, params: Parts, inputs: Inputs) -> jax.Array:
        row, offset = abstract((inputs.x, inputs.offset), 1)
        if (found := describe_row(row)) != self.row:
            raise ValueError(f"x has rows of shape {found}, but the fit was given {self.row}.")
        predict = stage(self.forward, params, row, offset)
        return _outputs(*to_device((predict, params, inputs.x, inputs.offset)))

    def present(self, raw: jax.Array) -> jax.Array:
        return raw

    def unpack(self, params: Parts) -> Any:
        return self.forward.skeleton.join(params)

    def preprocessing(self, params: Parts) -> Any:
        return params.state


def describe_row(row: Any) -> str:
    """The structure and the shapes of one row of features."""
    return str(jax.tree.map(lambda leaf: leaf.shape, row))
