"""Models that the user writes as functions of one row."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxml import losses
from jaxml._core.contracts import Bound, Model, Solver
from jaxml._core.user_losses import kind_of, meaning_of, returned_scalar, smoothed
from jaxml._data import classes as _classes
from jaxml._data.inputs import Inputs
from jaxml._data.integers import check_integers
from jaxml._data.rows import Data
from jaxml._input.checks import callables, one_of
from jaxml._math.output import Kind
from jaxml._programs.staging import abstract, stage
from jaxml._runtime.keys import abstract_key, fixed_key
from jaxml._runtime.params import CHANGES_STATE, Parts, split
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import frozen, host, is_float, static
from jaxml.models._custom import space as _space
from jaxml.models._custom.functions import FunctionModel, Traced
from jaxml.models._custom.integrated import BoundIntegrated
from jaxml.models._custom.staged import BoundCustom, CustomPredictor, Functions, describe_row
from jaxml.solvers import default_solver
from jaxml.solvers._generic import Converging


@frozen
class Custom(FunctionModel):
    """See `custom`.

    Attributes:
        guess: `guess(x, weight)` gives first parameters that are shaped like `init`'s.
        integrate: The names of the parameters that are integrated out.
    """

    classes: _classes.Classes | None = static()
    unlabelled_loss: Callable[..., Any] | None = static()
    constraints: _space.Named
    guess: Callable[..., Any] | None = static(default=None)
    integrate: tuple[str, ...] = static(default=())

    _STATISTICS_UNUSED = CHANGES_STATE

    def _bind(
        self, inputs: Inputs, init: Any, traced: Traced
    ) -> tuple[BoundCustom, Data, CustomPredictor]:
        functions, forward, parts, staging = traced
        dtype, output = inputs.precision.dtype, functions.predict.shape
        statistics = forward.skeleton.running_statistics()
        if statistics and not any(map(functions.predict.reads, statistics)):
            raise ValueError(self._STATISTICS_UNUSED)  # It would be using those of one row.
        space = inputs.precision.cast(_space.Space.of(self.constraints, forward.skeleton))
        if init is None and (first := self.guess) is not None:
            guess = stage(lambda *rows: split(first(*rows), dtype)[0].free, inputs.x, inputs.weight)
            functions = dataclasses.replace(functions, guess=guess)
        elif self.constraints:
            values = to_device(functions.start)(fixed_key()).free
            space.check(host(values), forward.skeleton)
        row = abstract((inputs.x, inputs.offset), 1)
        noisy = stage(forward, parts, *row, abstract_key()) if self.stochastic else None
        shape = getattr(output, "shape", None)
        kind: Kind = "logit" if self.kind == "logits" and shape in ((), (1,)) else self.kind
        y, classes = self._targets(inputs, kind, shape)
        data = Data(inputs.x, y, inputs.weight, inputs.offset)
        if self.unlabelled_loss is not None and inputs.labelled is not None:
            data = Data(inputs.x, y, inputs.all_weight, inputs.offset, inputs.labelled)

        def of_row(output: Any, y: Any, labelled: Any) -> jax.Array:
            if shape == (1,) and classes is not None:
                output = output[0]
            dtype = jnp.result_type(jnp.float32, *filter(is_float, jax.tree.leaves((output, y))))
            value = returned_scalar("loss", self.loss(output, y), dtype)
            if labelled is None or self.unlabelled_loss is None:
                return value
            other = returned_scalar("unlabelled_loss", self.unlabelled_loss(output), dtype)
            return jnp.where(labelled, value, other)

        loss, identity = staging("loss", of_row, output, *abstract((y, data.labelled), 1)), None
        if meaning_of(self.loss) == "unknown" or data.labelled is not None:
            rows = Partial(Functions.first_outputs, functions, data), y, data.labelled
            check_integers(inputs, "y", loss, (), rows, data.weight)
        if self.loss is not losses.cross_entropy and self.loss is not losses.binary_cross_entropy:
            scored = abstract(y, 1), None
            identity = loss if data.labelled is None else stage(of_row, output, *scored)
        shared = functions, space, identity, None, kind, self.stochastic
        rounded, smooth = None, smoothed(self.loss)
        if smooth is not None and self.solver is None and data.labelled is None:

            def of_width(output: Any, y: Any, width: jax.Array) -> jax.Array:
                return returned_scalar(
                    "loss", smooth(jnp.ravel(output), jnp.ravel(y), width), dtype
                )

            rounded = stage(of_width, output, *abstract((y, inputs.weight), 1))
        bound = BoundCustom(*shared, loss, noisy, meaning_of(self.loss), rounded=rounded)
        if self.integrate and not inputs.context.new_rows:
            bound = BoundIntegrated.of(bound, data, self.integrate, forward.skeleton)
        return bound, data, self._predictor(inputs, traced, kind, classes)

    def needs_float64(self) -> bool:
        return bool(self.integrate)

    def _default_solver(self, parts: Parts, bound: Bound) -> Solver:
        if not isinstance(bound, BoundIntegrated):
            return FunctionModel._default_solver(self, parts, bound)
        kept = (a.size for place, a in enumerate(parts.free) if place not in bound.integrated)
        return default_solver(sum(kept))

    def _predictor(
        self, inputs: Inputs, traced: Traced, kind: Kind, classes: Any
    ) -> CustomPredictor:
        (functions, forward, _, staging), traces = traced, self._predictions(inputs, traced)
        snapshots = staging.snapshots | {"predict": traces}
        kept = dataclasses.replace(
            self, solver=None, init=None, snapshots=snapshots, skeleton=forward.skeleton
        )
        known = kind, classes, describe_row(inputs)
        return CustomPredictor(forward, traces, *known, kept, functions.at_once)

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
        soft = is_float(labels) and (found is None or (min(found) >= 0 and max(found) <= 1))
        if binary and soft and self.classes is None:
            inputs.require_of_y((labels >= 0) & (labels <= 1), labels, "lie in [0, 1]")
            return inputs.floats(labels), positions
        classes = self.classes
        if classes is None:
            numbered = found is None or (len(found) != size and labels.dtype.kind in "biuf")
            classes = positions if numbered else _classes.resolve(None, inputs)
        if len(classes) != size:
            hint = " If y lacks some, list them all in classes=." * (len(classes) < size)
            raise ValueError(f"predict scores {size} classes, but there are {len(classes)}.{hint}")
        return inputs.codes(classes), classes


def custom(
    init: Callable[..., Any],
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
    integrate: str | Sequence[str] = (),
) -> Model:
    """Any differentiable model, written as functions of one row.

    Args:
        init: `init(key)` gives the first parameters: any pytree, an Equinox module included. Its
            float arrays and Python floats are fitted, except for a network's running statistics,
            and its other leaves are kept. A Python integer outside a module is an error. With two
            required parameters, `init(key, row)` also gets a row of zeros, as `predict` will.
        predict: `predict(params, x_row)` gives the output, which `jm.predict` returns.
        loss: `loss(output, y_row)` gives a scalar. Class labels arrive as positions, from 0.
        log_prior: `log_prior(params)` is taken from the weighted sum of the losses.
        constraints: From `jaxml.constraints`: a dict by name, as in `priors.parts`; a tuple shaped
            like the parameters; or one for them all. `init` must lie strictly inside them. The
            fit is the mode in these parameters, with no Jacobian.
        preprocess: As for `models.linear`. It learns from each fold's training rows, and is applied
            to every row before `predict`. A table's row has a 0 or a 1 for each level.
        solver: By default Newton's method for up to 100 parameters, and L-BFGS for more.
            With `priors.laplace`, whose kinks defeat both, it is coordinate descent. The kink of
            `losses.pinball`, `absolute_error` or `hinge` is smoothed less and less.
        output: What the output means to metrics and `jm.classify`: `"mean"`, `"log_mean"` or
            `"logits"`. By default, logits for a built-in classification loss and else a mean.
        classes: A classifier's labels, if `y` does not show them all.
        stochastic: Calls `predict(params, x_row, key)`, with a fresh key for each row and step of
            `solvers.descent`, and with None everywhere else.
        unlabelled_loss: `unlabelled_loss(output)` is the loss of a row that `labelled=` marks as
            having no target. Without it, such rows are left out.
        integrate: The parameters to integrate out by Laplace's approximation, such as random
            effects, named as in `constraints`. The others maximise what remains, and these are
            given at their mode.

    Examples:
        >>> import jaxml as jm, numpy as np
        >>> decay = custom(
        ...     lambda key: {"rate": 1.0},
        ...     lambda params, t: jnp.exp(-params["rate"] * t),
        ...     losses.squared_error,
        ... )
        >>> fit = jm.fit(decay, [0.0, 1.0, 2.0], np.exp([0.0, -0.5, -1.0]))
        >>> float(fit.params["rate"].round(6))
        0.5
    """
    one_of("output", output, (None, "mean", "log_mean", "logits"))
    if unlabelled_loss is not None:
        callables(unlabelled_loss=unlabelled_loss)
    kind: Any = output or kind_of(loss)
    shared = init, predict, loss, log_prior, preprocess, solver, stochastic, kind
    own = _classes.declared(classes), unlabelled_loss, _space.named(constraints)
    names = (integrate,) if isinstance(integrate, str) else tuple(integrate)
    if names and not isinstance(solver, Converging | None):
        raise ValueError("integrate needs solvers.lbfgs or solvers.newton. Leave solver out.")
    return Custom(*shared, *own, integrate=names).checked()
