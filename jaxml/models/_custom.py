"""Models that the user writes as functions of one row."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml import losses
from jaxml._checks import one_of
from jaxml._output import Kind
from jaxml._runtime.inputs import Data, Inputs
from jaxml._runtime.params import Parts, Skeleton, split
from jaxml._runtime.precision import to_device
from jaxml._runtime.staging import Staged, abstract, stage
from jaxml._runtime.trees import frozen, is_float, static
from jaxml.model import Bound, Model, Predictor, Problem, Solver, checked_solver
from jaxml.models import _classes
from jaxml.solvers import default_solver

_KINDS: dict[Any, Kind] = {
    losses.cross_entropy: "logits",
    losses.kl_divergence: "logits",
    losses.binary_cross_entropy: "logit",
    losses.hinge: "logit",
}


@frozen
class Custom(Model):
    """A model made of the user's functions."""

    solver: Solver | None
    init: Callable[..., Any] = static()
    predict: Callable[..., Any] = static()
    loss: Callable[..., Any] = static()
    log_prior: Callable[..., Any] | None = static()
    kind: Kind = static()
    classes: _classes.Classes | None = static()

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        dtype = inputs.precision.dtype
        start, skeleton = _stage_init(self.init if init is None else lambda _: init, dtype)
        parts = start.shape
        row, offset = abstract((inputs.x, inputs.offset), 1)
        predict = _stage_predict(self.predict, skeleton, parts, row, offset)
        shape = getattr(predict.shape, "shape", None)
        kind: Kind = "logit" if self.kind == "logits" and shape in ((), (1,)) else self.kind
        y, classes = self._targets(inputs, kind, shape)
        data = Data(inputs.x, y, inputs.weight, inputs.offset)

        def loss(output: Any, y: Any) -> jax.Array:
            if shape == (1,) and classes is not None:
                output = output[0]
            return _scalar("loss", self.loss(output, y), dtype)

        def penalty(parts: Parts) -> jax.Array:
            prior = 0.0 if self.log_prior is None else self.log_prior(skeleton.join(parts))
            return -_scalar("log_prior", prior, dtype)

        functions = _Functions(
            predict, stage(loss, predict.shape, abstract(y, 1)), stage(penalty, parts)
        )
        solver = self.solver or default_solver(sum(leaf.size for leaf in parts.free))
        bound = BoundCustom(start, functions, None, kind)
        bound = dataclasses.replace(bound, solver=solver.bind(bound, data, skeleton.trainable))
        return bound, data, CustomPredictor(skeleton, self.predict, kind, classes, _shapes(row))

    def _targets(
        self, inputs: Inputs, kind: Kind, shape: tuple[int, ...] | None
    ) -> tuple[Any, _classes.Classes | None]:
        """The targets in the shape that the output calls for, and the classes if there are any."""
        if inputs.raw_y is None:
            return None, None
        one_column = getattr(inputs.raw_y, "shape", (0, 0))[1:] in ((), (1,))
        if kind == "logit" and shape in ((), (1,)) and one_column:
            return self._labels(inputs, 2, scalar=True)
        if kind == "logits" and shape is not None and len(shape) == 1:
            if one_column:
                return self._labels(inputs, shape[0])
            y = inputs.floats(inputs.y)
            inputs.require_of_y(y >= 0, y, "hold probabilities")
            total = y.sum(axis=1)
            inputs.require_of_y(abs(total - 1) < 1e-3, total, "have rows that sum to 1")
            return y, self.classes or tuple(range(shape[0]))
        y = inputs.y
        return (y.reshape(-1, *shape) if one_column and shape in ((), (1,)) else y), None

    def _labels(
        self, inputs: Inputs, size: int, scalar: bool = False
    ) -> tuple[Any, _classes.Classes]:
        positions = tuple(range(size))
        labels, found = inputs.labels, inputs.classes
        if self.classes is None and is_float(labels) and scalar:
            soft = found is None or (found[0] >= 0 and found[-1] <= 1)
            if soft:
                inputs.require_of_y((labels >= 0) & (labels <= 1), labels, "lie in [0, 1]")
                return inputs.floats(labels), positions
        classes = self.classes
        if classes is None:
            numbered = found is None or (len(found) != size and labels.dtype.kind in "biuf")
            classes = positions if numbered else _classes.resolve(None, inputs)
        if len(classes) != size:
            raise ValueError(f"predict scores {size} classes, but there are {len(classes)}.")
        return inputs.codes(classes), classes


def _scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    if np.shape(value) not in ((), (1,)) or value is None:
        raise ValueError(
            f"{name} must return a scalar, but it returned shape {np.shape(value)}. "
            "Sum it, and remember that predict and loss each see one row."
        )
    return jnp.asarray(value, dtype).reshape(())


def _stage_init(init: Callable[..., Any], dtype: Any) -> tuple[Staged, Skeleton]:
    skeletons = []

    def arrays(key: jax.Array) -> Parts:
        parts, skeleton = split(init(key), dtype)
        skeletons.append(skeleton)
        return parts

    key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    return stage(arrays, key), skeletons[0]


def _stage_predict(
    predict: Callable[..., Any], skeleton: Skeleton, parts: Parts, row: Any, offset: Any
) -> Staged:
    def output(parts: Parts, row: Any, offset: Any) -> Any:
        raw = jax.tree.map(jnp.asarray, predict(skeleton.join(parts), row))
        if offset is None:
            return raw
        shape = getattr(raw, "shape", None)
        if shape != offset.shape and {shape, offset.shape} != {(), (1,)}:
            raise ValueError(f"offset has rows of shape {offset.shape} but the output is {shape}.")
        return raw + offset.reshape(shape)

    return stage(output, parts, row, offset)


@jax.jit
def _outputs(predict: Staged, parts: Parts, x: Any, offset: Any) -> Any:
    return jax.vmap(predict, (None, 0, 0))(parts, x, offset)


@frozen
class _Functions:
    predict: Staged
    loss: Staged
    penalty: Staged


@frozen
class BoundCustom(Bound):
    start: Staged
    functions: _Functions
    solver: Any
    kind: Kind = static()

    @property
    def loss_identity(self) -> Any:
        return self.functions.loss

    @property
    def random(self) -> bool:
        return self.start.reads(0) or self.solver.random

    def outputs(self, params: Parts, data: Data) -> jax.Array:
        return _outputs(self.functions.predict, params, data.x, data.offset)

    def losses(self, outputs: jax.Array, data: Data) -> jax.Array:
        return jax.vmap(self.functions.loss)(outputs, data.y)

    def initial(self, key: jax.Array) -> Parts:
        return self.start(key)

    def penalty(self, params: Parts, data: Data) -> jax.Array:
        return self.functions.penalty(params)

    def problem(self, data: Data, key: jax.Array) -> "_CustomProblem":
        parts = self.start(key)
        return _CustomProblem(parts.free, parts.fixed, self.functions)


@frozen
class _CustomProblem(Problem):
    start: list[jax.Array]
    fixed: list[jax.Array]
    functions: _Functions

    def losses(self, theta: list[jax.Array], data: Data, key: jax.Array | None) -> jax.Array:
        outputs = _outputs(self.functions.predict, self.params(theta), data.x, data.offset)
        return jax.vmap(self.functions.loss)(outputs, data.y)

    def penalty(self, theta: list[jax.Array]) -> jax.Array:
        return self.functions.penalty(self.params(theta))

    def params(self, theta: list[jax.Array]) -> Parts:
        return Parts(theta, self.fixed)


@frozen
class CustomPredictor(Predictor):
    skeleton: Skeleton
    function: Callable[..., Any] = static()
    kind: Kind = static()
    classes: _classes.Classes | None = static()
    row: Any = static()

    def predict(self, params: Parts, inputs: Inputs) -> jax.Array:
        row, offset = abstract((inputs.x, inputs.offset), 1)
        if (found := _shapes(row)) != self.row:
            raise ValueError(f"x has rows of shape {found}, but the fit was given {self.row}.")
        predict = _stage_predict(self.function, self.skeleton, params, row, offset)
        return _outputs(*to_device((predict, params, inputs.x, inputs.offset)))

    def present(self, raw: jax.Array) -> jax.Array:
        return raw

    def unpack(self, params: Parts) -> Any:
        return self.skeleton.join(params)


def _shapes(row: Any) -> str:
    return str(jax.tree.map(lambda leaf: leaf.shape, row))


def custom(
    init: Callable[[jax.Array], Any],
    predict: Callable[[Any, Any], Any],
    loss: Callable[[Any, Any], Any],
    *,
    log_prior: Callable[[Any], Any] | None = None,
    solver: Solver | None = None,
    output: str | None = None,
    classes: Any = None,
) -> Model:
    """Any differentiable model, written as functions of one row.

    Args:
        init: `init(key)` gives the first parameters: any pytree, an Equinox module included. Its
            float arrays and Python floats are fitted, and its other leaves are kept.
        predict: `predict(params, x_row)` gives the output, which `jm.predict` returns.
        loss: `loss(output, y_row)` gives a scalar. Class labels arrive as positions, from 0.
        log_prior: `log_prior(params)` is taken from the weighted sum of the losses.
        solver: By default Newton's method for up to 100 parameters, and L-BFGS for more.
        output: What the output means to metrics and `jm.classify`: `"mean"`, `"log_mean"` or
            `"logits"`. By default, logits for a built-in classification loss and else a mean.
        classes: A classifier's labels, if `y` does not show them all.

    Examples:
        >>> import jaxml as jm
        >>> decay = custom(
        ...     lambda key: {"rate": 1.0},
        ...     lambda params, t: jnp.exp(-params["rate"] * t),
        ...     losses.squared_error,
        ... )
        >>> fit = jm.fit(decay, [0.0, 1.0, 2.0], np.exp([0.0, -0.5, -1.0]))
        >>> float(fit.params["rate"].round(6))
        0.5
    """
    for name, function in {"init": init, "predict": predict, "loss": loss}.items():
        if not callable(function):
            raise ValueError(f"{name} must be a function, but it is {type(function).__name__}.")
    one_of("output", output, (None, "mean", "log_mean", "logits"))
    named = loss
    while isinstance(named, functools.partial):
        named = named.func
    inferred = next((kind for known, kind in _KINDS.items() if known is named), "mean")
    kind: Any = output or inferred
    solver = checked_solver(solver)
    return Custom(solver, init, predict, loss, log_prior, kind, _classes.declared(classes))
