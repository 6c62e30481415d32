"""Models that the user writes as functions of a batch, with state that training carries."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._core.contracts import Bound, Model, Predictor, Problem, Solver
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import callables
from jaxml._math.output import Kind
from jaxml._programs.staging import Staged, abstract, stage
from jaxml._runtime.keys import abstract_key, fixed_key
from jaxml._runtime.params import Carried, Parts, Skeleton, carried, split, unchanging
from jaxml._runtime.trees import frozen, is_float, recast, static, take
from jaxml.models._custom.constructor import Custom, custom
from jaxml.models._custom.functions import Traced
from jaxml.models._custom.staged import BoundCustom, CustomPredictor, FunctionProblem, shifted


class _Variables(NamedTuple):
    """What `Custom` takes for the parameters."""

    params: Any
    state: Carried


def _pair(what: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{what}, but it is {type(value).__name__} {value!r:.60}.")
    return value[0], value[1]


def _variables(what: str, pair: Any) -> _Variables:
    params, state = _pair(f"{what} must be a pair, (params, state)", pair)
    return _Variables(params, carried(state))


def _first(init: Callable[..., Any], key: jax.Array) -> _Variables:
    return _variables("What init returns", init(key))


def _applied(apply: Any, variables: _Variables, x: Any, key: jax.Array, train: bool) -> Any:
    found = apply(variables.params, variables.state.value, x, key, train)
    outputs, state = _pair("What apply returns must be a pair, (outputs, state)", found)
    rows = len(jax.tree.leaves(x)[0])
    if any(np.shape(leaf)[:1] != (rows,) for leaf in jax.tree.leaves(outputs)):
        raise ValueError(
            f"apply must return outputs that lead with the rows, but for a batch of {rows} they "
            f"have shape {jax.tree.map(np.shape, outputs)}. Squeeze only the axes that you name."
        )
    return outputs, state


def _of_row(apply: Any, variables: _Variables, row: Any) -> Any:
    """Outside training each row is a batch of its own, so that no other can affect it."""
    return take(_applied(apply, variables, take(row, None), fixed_key(), False)[0], 0)


def _of_params(log_prior: Callable[[Any], Any], variables: _Variables) -> Any:
    return log_prior(variables.params)


def _layout(state: Any) -> dict[str, str]:
    def form(leaf: Any) -> str:
        fractional = is_float(leaf) or isinstance(leaf, float)
        return f"{'floats' if fractional else 'integers'} of shape {np.shape(leaf)}"

    leaves = jax.tree.leaves_with_path(state)
    return {f"state{jax.tree_util.keystr(path)}": form(leaf) for path, leaf in leaves}


@frozen
class _BoundStateful(BoundCustom):
    """`train` takes the parts, a batch's features and offsets, and a key, to outputs and state."""

    train: Staged

    @property
    def couples_rows(self) -> bool:
        return True

    @property
    def full_batches(self) -> bool:
        return True

    def problem(self, data: Data, key: jax.Array) -> Problem:
        return recast(super().problem(data, key), _StatefulProblem)


@frozen
class _StatefulProblem(FunctionProblem):
    model: _BoundStateful

    @property
    def state(self) -> list[jax.Array]:
        return self.rest.fixed

    def with_state(self, state: list[jax.Array]) -> Problem:
        return dataclasses.replace(self, rest=dataclasses.replace(self.rest, fixed=state))

    def step(
        self, theta: list[jax.Array], data: Data, key: jax.Array
    ) -> tuple[jax.Array, list[jax.Array]]:
        outputs, state = self.model.train(self.params(theta), data.x, data.offset, key)
        return self.model.losses(outputs, data), state


@frozen
class _StatefulPredictor(CustomPredictor):
    def unpack(self, params: Parts) -> Any:
        return super().unpack(params).params

    def state(self, params: Parts) -> Any:
        # NNX counts in place, which a NumPy scalar does not allow.
        fixed = [np.array(a) if isinstance(a, np.integer) else a for a in params.fixed]
        return super().unpack(dataclasses.replace(params, fixed=fixed)).state.value

    def as_init(self, params: Parts) -> Any:
        return self.unpack(params), self.state(params)


@frozen
class Stateful(Custom):
    """See `stateful`. Its other functions are those of a custom model of `_Variables`."""

    apply: Any = static(default=None)

    _STATISTICS_UNUSED = (
        "apply ignores the running statistics when train is False. Give BatchNorm "
        "use_running_average=not train."
    )

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        return super().bind(inputs, None if init is None else _variables("init", init))

    def _trainable(self, skeleton: Skeleton) -> Callable[[list[Any]], Any]:
        return lambda free: skeleton.trainable(free).params

    def _bind(
        self, inputs: Inputs, init: Any, traced: Traced
    ) -> tuple[BoundCustom, Data, CustomPredictor]:
        bound, data, predictor = super()._bind(inputs, init, traced)
        forward, dtype = traced.forward, inputs.precision.dtype

        def train(parts: Parts, x: Any, offset: Any, key: jax.Array) -> Any:
            old, x = forward.skeleton.join(parts), jax.vmap(forward.features, (None, 0))(parts, x)
            before = _layout(old.state.value)
            with unchanging(old):
                outputs, state = _applied(self.apply, old, x, key, True)
            if (after := _layout(state)) != before:
                name = next(k for k in before | after if before.get(k) != after.get(k))
                raise ValueError(
                    f"apply must return the state in the form that it was given, but {name} went "
                    f"from {before.get(name, 'absent')} to {after.get(name, 'absent')}."
                )
            fixed = split(_Variables(old.params, carried(state)), dtype)[0].fixed
            fixed = [new.astype(was.dtype) for new, was in zip(fixed, parts.fixed, strict=True)]
            return jax.vmap(shifted)(outputs, offset), fixed

        size = min(getattr(self.solver, "batch_size", inputs.n), inputs.n)
        batch = jax.tree.map(
            lambda a: a.update(shape=(size, *a.shape)), abstract((data.x, data.offset), 1)
        )
        step = stage(train, traced.parts, *batch, abstract_key())
        training = jax.tree.map(np.shape, abstract(step.shape[0], 1))
        if training != (outside := jax.tree.map(np.shape, traced.functions.predict.shape)):
            raise ValueError(
                f"apply gives each row an output of shape {training} in training, but {outside} "
                "outside it."
            )
        return recast(bound, _BoundStateful, train=step), data, predictor

    def _predictor(
        self, inputs: Inputs, traced: Traced, kind: Kind, classes: Any
    ) -> CustomPredictor:
        predictor = super()._predictor(inputs, traced, kind, classes)
        return recast(predictor, _StatefulPredictor, model=None)


def stateful(
    init: Callable[[jax.Array], tuple[Any, Any]],
    apply: Callable[..., tuple[Any, Any]],
    loss: Callable[[Any, Any], Any],
    *,
    solver: Solver,
    log_prior: Callable[[Any], Any] | None = None,
    preprocess: Any = None,
    output: str | None = None,
    classes: Any = None,
) -> Model:
    """A model of your own with state that is carried and not fitted, such as BatchNorm's.

    A training batch holds training rows only, and no padding, so each epoch's short last batch is
    left out. The fit has the last `state`, or with early stopping that of its best parameters.

    Args:
        init: `init(key)` gives `(params, state)`, each any pytree.
        apply: `apply(params, state, x_batch, key, train)` gives `(outputs, state)`. In training,
            `train` is True and each step has a fresh key. Elsewhere it is False, the key is fixed,
            each row is a batch of one, and the state that comes back is dropped.
        loss: `loss(output_row, y_row)` gives a scalar.
        solver: `solvers.descent`, with a `batch_size`.
        log_prior: `log_prior(params)` is taken from the weighted sum of the losses.
        preprocess: As for `custom`.
        output: As for `custom`.
        classes: As for `custom`.

    Examples:
        >>> import jaxml as jm, optax
        >>> def centred(slope, mean, x, key, train):
        ...     return slope * (x - mean), 0.9 * mean + 0.1 * x.mean()
        >>> solver = jm.solvers.descent(optax.sgd(0.1), epochs=200, batch_size=3)
        >>> model = stateful(lambda key: (0.0, 0.0), centred, jm.losses.mse, solver=solver)
        >>> fit = jm.fit(model, [4.0, 5.0, 6.0], [-2.0, 0.0, 2.0], key=jax.random.key(0))
        >>> float(fit.params.round(3)), float(fit.state.round(3))
        (2.0, 5.0)
    """
    callables(init=init, apply=apply)
    if not getattr(solver, "batch_size", None):
        raise ValueError("A model with state needs solver=solvers.descent(..., batch_size=...).")
    model = custom(
        functools.partial(_first, init),
        functools.partial(_of_row, apply),
        loss,
        log_prior=None if log_prior is None else functools.partial(_of_params, log_prior),
        preprocess=preprocess,
        solver=solver,
        output=output,
        classes=classes,
    )
    return recast(model, Stateful, apply=apply)
