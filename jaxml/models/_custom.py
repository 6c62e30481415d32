"""Models that the user writes as functions of one row."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml import likelihoods, losses, priors
from jaxml._checks import one_of
from jaxml._output import Kind
from jaxml._runtime.inputs import Data, Inputs
from jaxml._runtime.params import Parts, Skeleton, split
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.staging import Staged, abstract, abstract_key, stage
from jaxml._runtime.trees import frozen, host, is_float, static
from jaxml.model import Bound, Model, Predictor, Solver, checked_solver
from jaxml.models import _classes, _space
from jaxml.models._staged import BoundCustom, CustomPredictor, Forward, Functions, describe_row
from jaxml.preprocessing import Preprocessor, as_preprocessor
from jaxml.solvers import default_solver
from jaxml.solvers._coordinate import Coordinate
from jaxml.solvers._descent import Descent

_KINDS: dict[Any, Kind] = {
    losses.cross_entropy: "logits",
    losses.kl_divergence: "logits",
    losses.binary_cross_entropy: "logit",
    losses.hinge: "logit",
}
_MEANINGS: dict[Any, str] = {
    losses.squared_error: "squares",
    losses.mse: "squares",
    losses.absolute_error: "other",
    losses.hinge: "other",
    losses.huber: "other",
    losses.pinball: "other",
}


@frozen
class Custom(Model):
    """A model made of the user's functions.

    `guess(x, weight)`, if there is one, gives first parameters that are shaped like `init`'s.
    """

    solver: Solver | None
    init: Callable[..., Any] | None = static()
    predict: Callable[..., Any] = static()
    loss: Callable[..., Any] = static()
    log_prior: Callable[..., Any] | None = static()
    kind: Kind = static()
    classes: _classes.Classes | None = static()
    preprocess: Preprocessor | None = static()
    stochastic: bool = static()
    unlabelled_loss: Callable[..., Any] | None = static()
    constraints: _space.Named
    guess: Callable[..., Any] | None = static(default=None)

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        # A solver that runs until rounding stops it must not meet TF32 or bfloat16.
        return (self._bind if isinstance(self.solver, Descent) else exact_matmul(self._bind))(
            inputs, init
        )

    def _bind(self, inputs: Inputs, init: Any) -> tuple[Bound, Data, Predictor]:
        dtype = inputs.precision.dtype
        start, skeleton = stage_init(self.init if init is None else lambda _: init, dtype)
        parts, learn, guess = start.shape, None, None
        space = inputs.precision.cast(_space.Space.of(self.constraints, skeleton))
        if init is None and self.guess is not None:
            first = self.guess
            guess = stage(lambda *rows: split(first(*rows), dtype)[0].free, inputs.x, inputs.weight)
        elif self.constraints:
            values = to_device(start)(jax.random.key(0, impl="threefry2x32")).free
            space.check(host(values), skeleton)
        if self.preprocess is not None:
            learn = stage(self.preprocess.fit, inputs.x, inputs.weight)
            parts = dataclasses.replace(parts, state=learn.shape)
        row, offset = abstract((inputs.x, inputs.offset), 1)
        apply = self.preprocess and self.preprocess.apply
        forward = Forward(skeleton, self.predict, apply, self.stochastic)
        predict = stage(forward, parts, row, offset)
        noisy = stage(forward, parts, row, offset, abstract_key()) if self.stochastic else None
        shape = getattr(predict.shape, "shape", None)
        kind: Kind = "logit" if self.kind == "logits" and shape in ((), (1,)) else self.kind
        y, classes = self._targets(inputs, kind, shape)
        data = Data(inputs.x, y, inputs.weight, inputs.offset)
        if self.unlabelled_loss is not None and inputs.labelled is not None:
            data = Data(inputs.x, y, inputs.all_weight, inputs.offset, inputs.labelled)

        def loss(output: Any, y: Any, labelled: Any) -> jax.Array:
            if shape == (1,) and classes is not None:
                output = output[0]
            value = scalar("loss", self.loss(output, y), dtype)
            if labelled is None or self.unlabelled_loss is None:
                return value
            return jnp.where(
                labelled, value, scalar("unlabelled_loss", self.unlabelled_loss(output), dtype)
            )

        def penalty(parts: Parts) -> jax.Array:
            prior = 0.0 if self.log_prior is None else self.log_prior(skeleton.join(parts))
            return -scalar("log_prior", prior, dtype)

        rows = stage(loss, predict.shape, *abstract((y, data.labelled), 1))
        identity = (
            rows if data.labelled is None else stage(loss, predict.shape, abstract(y, 1), None)
        )
        functions = Functions(predict, noisy, rows, stage(penalty, parts))
        solver = self.solver or self._default_solver(sum(leaf.size for leaf in parts.free))
        meaning = meaning_of(self.loss)
        plain = self.loss is losses.cross_entropy or self.loss is losses.binary_cross_entropy
        bound = BoundCustom(
            start, learn, functions, identity, None, kind, space, guess, meaning, plain
        )
        bound = dataclasses.replace(bound, solver=solver.bind(bound, data, skeleton.trainable))
        kept = dataclasses.replace(self, solver=None, init=None)
        return bound, data, CustomPredictor(forward, kind, classes, describe_row(row), kept)

    def _default_solver(self, size: int) -> Solver:
        found = jax.tree.leaves(self.log_prior, is_leaf=lambda p: isinstance(p, priors.Prior))
        kinked = any(getattr(prior, "family", None) is likelihoods.laplace for prior in found)
        return Coordinate() if kinked else default_solver(size)

    def _targets(
        self, inputs: Inputs, kind: Kind, shape: tuple[int, ...] | None
    ) -> tuple[Any, _classes.Classes | None]:
        """The targets in the shape that the output calls for, and the classes if there are any."""
        if inputs.raw_y is None:
            return None, None
        one_column = getattr(inputs.raw_y, "shape", (0, 0))[1:] in ((), (1,))
        if kind == "logit" and shape in ((), (1,)) and one_column:
            return self._labels(inputs, 2, binary=True)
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
        self, inputs: Inputs, size: int, binary: bool = False
    ) -> tuple[Any, _classes.Classes]:
        positions = tuple(range(size))
        labels, found = inputs.labels, inputs.classes
        if self.classes is None and is_float(labels) and binary:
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


def _known(table: dict[Any, Any], loss: Any, default: str) -> Any:
    """The entry of a built-in loss, or of a `functools.partial` of one."""
    while isinstance(loss, functools.partial):
        loss = loss.func
    return next((entry for known, entry in table.items() if known is loss), default)


def meaning_of(loss: Any) -> str:
    """What a loss is to inference; see `BoundCustom.meaning`."""
    return _known(_MEANINGS, loss, "likelihood")


def scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    """What the user's function `name` returned, which must be one number."""
    if np.shape(value) not in ((), (1,)) or value is None:
        raise ValueError(
            f"{name} must return a scalar, but it returned shape {np.shape(value)}. "
            "Sum it, and remember that predict and loss each see one row."
        )
    return jnp.asarray(value, dtype).reshape(())


def stage_init(init: Any, dtype: Any) -> tuple[Staged, Skeleton]:
    skeletons = []

    def arrays(key: jax.Array) -> Parts:
        parts, skeleton = split(init(key), dtype)
        skeletons.append(skeleton)
        return parts

    return stage(arrays, abstract_key()), skeletons[0]


def check_functions(**functions: Any) -> None:
    """Raises unless each argument can be called."""
    for name, function in functions.items():
        if not callable(function):
            raise ValueError(f"{name} must be a function, but it is {type(function).__name__}.")


def custom(
    init: Callable[[jax.Array], Any],
    predict: Callable[..., Any],
    loss: Callable[[Any, Any], Any],
    *,
    log_prior: Callable[[Any], Any] | None = None,
    constraints: Any = None,
    preprocess: Any = None,
    solver: Solver | None = None,
    output: str | None = None,
    classes: Any = None,
    stochastic: bool = False,
    unlabelled_loss: Callable[[Any], Any] | None = None,
) -> Model:
    """Any differentiable model, written as functions of one row.

    Args:
        init: `init(key)` gives the first parameters: any pytree, an Equinox module included. Its
            float arrays and Python floats are fitted, and its other leaves are kept.
        predict: `predict(params, x_row)` gives the output, which `jm.predict` returns.
        loss: `loss(output, y_row)` gives a scalar. Class labels arrive as positions, from 0.
        log_prior: `log_prior(params)` is taken from the weighted sum of the losses.
        constraints: From `jaxml.constraints`: a dict by name, as in `priors.parts`; a tuple shaped
            like the parameters; or one for them all. `init` must lie strictly inside them. The
            fit is the mode in these parameters, with no Jacobian.
        preprocess: From `jaxml.preprocessing`, or a list of such steps. It learns from each
            fold's training rows, and is applied to every row before `predict`.
        solver: By default Newton's method for up to 100 parameters, and L-BFGS for more.
            With `priors.laplace`, whose kinks defeat both, it is coordinate descent.
        output: What the output means to metrics and `jm.classify`: `"mean"`, `"log_mean"` or
            `"logits"`. By default, logits for a built-in classification loss and else a mean.
        classes: A classifier's labels, if `y` does not show them all.
        stochastic: Calls `predict(params, x_row, key)`, with a fresh key for each row and step of
            `solvers.descent`, and with None everywhere else.
        unlabelled_loss: `unlabelled_loss(output)` is the loss of a row that `labelled=` marks as
            having no target. Without it, such rows are left out.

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
    check_functions(init=init, predict=predict, loss=loss)
    one_of("output", output, (None, "mean", "log_mean", "logits"))
    kind: Any = output or _known(_KINDS, loss, "mean")
    solver = checked_solver(solver)
    if stochastic and not isinstance(solver, Descent):
        raise ValueError("A stochastic model needs solver=solvers.descent(...).")
    options = _classes.declared(classes), as_preprocessor(preprocess), stochastic, unlabelled_loss
    return Custom(solver, init, predict, loss, log_prior, kind, *options, _space.named(constraints))
