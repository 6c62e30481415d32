"""Multilayer perceptrons."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxml._core.contracts import Bound, Model, Predictor, Problem, RowWise, Solver, checked_solver
from jaxml._data import classes as _classes
from jaxml._data.designs import Dense
from jaxml._data.inputs import Inputs
from jaxml._data.reading import shaped_offset
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._input.checks import count, one_of
from jaxml._input.domains import BELOW_ONE, NONNEGATIVE, as_array
from jaxml._math.arrays import Array
from jaxml._math.output import Kind
from jaxml._programs import jit
from jaxml._programs.staging import Staged
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.snapshots import Snapshot, recall
from jaxml._runtime.trees import frozen, is_float, static
from jaxml.families._categorical import Categorical
from jaxml.families._continuous import Gaussian
from jaxml.families._family import Family, Targets, measurements
from jaxml.models._custom.tables import fixed_steps
from jaxml.preprocessing._features import Features, Steps
from jaxml.preprocessing._kept import kept_steps
from jaxml.solvers import descent
from jaxml.solvers._descent import Descent

_BATCH = 64


class Layer(NamedTuple):
    """`inputs @ weight + bias`."""

    weight: Any
    bias: Any


def _layers(theta: list[jax.Array]) -> list[Layer]:
    return list(map(Layer, theta[::2], theta[1::2]))


@frozen
class _Network:
    """`activations` holds each hidden layer's, as a function of one row.

    `narrow` says that the products of a training step are in bfloat16.
    """

    activations: list[Staged]
    shape: tuple[int, ...] = static()
    narrow: bool = static(default=False)

    @jit
    def __call__(
        self,
        layers: list[Layer],
        data: Data,
        scaling: Scaling | None = None,
        dropout: Any = None,
        key: Any = None,
    ) -> jax.Array:
        """Given a `scaling`, the first layer takes its working columns."""
        first, narrow = layers[0].weight, self.narrow and key is not None

        def times(x: Array, weight: Array) -> Array:
            if not narrow:
                return x @ weight
            return (x.astype(jnp.bfloat16) @ weight.astype(jnp.bfloat16)).astype(weight.dtype)

        if scaling is not None and isinstance(data.x, Dense):
            z = times(scaling.columns(data.x.x), first)
        else:  # These columns are not centred, so their terms may cancel.
            with jax.default_matmul_precision("highest"):
                z = data.x.times(first) if scaling is None else data.x.working_times(scaling, first)
        z = z + layers[0].bias[None]
        for depth, (weight, bias) in enumerate(layers[1:]):
            x = jax.vmap(self.activations[depth])(z)
            if dropout is not None and key is not None:
                draws = jax.random.uniform(jax.random.fold_in(key, depth), x.shape, jnp.float32)
                x = jnp.where(draws >= dropout, x / (1 - dropout), 0)
            z = times(x, weight) + bias[None]
        z = z.reshape(len(z), *self.shape)
        return z if data.offset is None else z + data.offset


@frozen
class NetworkPredictor(Predictor):
    """`traces` holds the activation as it was at the fit, for each hidden layer."""

    traces: list[Snapshot]
    features: Features
    activation: Callable[[jax.Array], jax.Array] = static()
    hidden: tuple[int, ...] = static()
    shape: tuple[int, ...] = static()
    kind: Kind = static()
    classes: tuple[Any, ...] | None = static()

    def network(self, dtype: Any) -> _Network:
        """The network at a float width."""
        layers = zip(self.traces, _units(self.hidden, dtype), strict=True)
        return _Network([recall(traces, self.activation, h) for traces, h in layers], self.shape)

    def predict(self, params: list[Layer], inputs: Inputs) -> jax.Array:
        rows = self.features.read(inputs)
        rows.warn()
        data = Data(rows.design, None, None, shaped_offset(inputs, self.shape))
        network, *arrays = to_device((self.network(inputs.precision.dtype), params, data))
        return network(*arrays)

    def preprocessing(self, params: list[Layer]) -> Any:
        return self.features.state

    @property
    def terms(self) -> list[str]:
        return self.features.encoding.terms()

    def unused(self, columns: tuple[Any, ...]) -> set[Any]:
        return self.features.unused(columns)

    def seen(self, data: Data) -> Any:
        return self.features.seen(data)

    def having_seen(self, seen: Any) -> "NetworkPredictor":
        return dataclasses.replace(self, features=self.features.having_seen(seen))


def _first_weights(key: jax.Array, varies: Array, like: jax.Array) -> jax.Array:
    """Glorot's, drawn by rank among the terms that vary, so that no held-out level shifts them."""
    width = like.shape[1]

    def draw(rank: Array) -> jax.Array:
        return jax.random.uniform(jax.random.fold_in(key, rank), (width,), jnp.float32, -1, 1)

    limit = jnp.sqrt(6 / (varies.sum(dtype=jnp.float32) + width))
    return (jax.vmap(draw)(varies.cumsum()) * limit * varies[:, None]).astype(like.dtype)


def _units(hidden: tuple[int, ...], dtype: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((width,), dtype) for width in hidden]


@frozen
class _BoundMLP(RowWise):
    family: Family
    network: _Network
    l2: Any
    dropout: Any
    init: list[Layer] | None
    solver: Any
    hidden: tuple[int, ...] = static()
    kind: Kind = static()

    @property
    def loss_name(self) -> str:
        return self.family.loss_name

    @property
    def deviance(self) -> str | None:
        return self.family.deviance

    @property
    def random(self) -> bool:
        return self.init is None or self.dropout is not None or self.solver.random

    def outputs(self, params: list[Layer], data: Data) -> jax.Array:
        return self.network(params, data)

    def losses(self, outputs: jax.Array, data: Data) -> Array:
        return self.family.row_losses(outputs, data.y)

    def initial(self, data: Data, key: jax.Array) -> list[Layer]:
        problem = self.problem(data, key)
        return self.init or problem.params(problem.start)

    def penalty(self, params: list[Layer], data: Data) -> jax.Array:
        problem = self._unstarted(data)
        return problem.penalty(problem.working(params))

    def problem(self, data: Data, key: jax.Array) -> "_MLPProblem":
        problem, dtype = self._unstarted(data), data.weight.dtype
        if self.init is not None:
            return dataclasses.replace(problem, start=problem.working(self.init))
        shapes = list(itertools.pairwise([data.x.shape[1], *self.hidden, self.family.outputs]))
        draw, start = jax.nn.initializers.glorot_uniform(), []
        for layer_key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True):
            start += [draw(layer_key, shape, jnp.float32).astype(dtype), jnp.zeros(shape[1], dtype)]
        if data.x.factors:
            start[0] = _first_weights(jax.random.fold_in(key, 1), problem.scaling.varies, start[0])
        return dataclasses.replace(problem, start=start)

    @exact_matmul
    def _unstarted(self, data: Data) -> "_MLPProblem":
        if self.kind == "mean":
            y = data.y if data.offset is None else data.y - data.offset
            target = Scaling.of(y.reshape(len(y), -1), data.weight, True)
            gain, level = jnp.where(target.varies, target.scale, 0), target.center
        else:
            mass = jax.ops.segment_sum(data.weight, data.y, self.family.outputs)
            gain, level = jnp.ones_like(mass), jnp.where(mass > 0, 0, -jnp.inf).astype(mass.dtype)
        model = dataclasses.replace(self, solver=None)
        scaling = data.x.moments(data.weight, True)
        center = jnp.where(scaling.levels, 0, scaling.center)
        scaling = Scaling(center, scaling.unit(standardize=True), scaling.varies)
        return _MLPProblem([], model, scaling, gain, level)


@frozen
class _MLPProblem(Problem):
    """Works on standardised features, and for a regression on standardised targets too."""

    start: list[jax.Array]
    model: _BoundMLP
    scaling: Scaling
    gain: jax.Array
    level: Array

    def losses(self, theta: list[jax.Array], data: Data, key: jax.Array | None) -> jax.Array:
        model = self.model
        outputs = model.network(self._to_targets(theta), data, self.scaling, model.dropout, key)
        return jnp.asarray(model.losses(outputs, data))

    def penalty(self, theta: list[jax.Array]) -> jax.Array:
        return self.unit * self.model.l2 * sum(jnp.sum(weight**2) for weight in theta[::2]) / 2

    @exact_matmul
    def params(self, theta: list[jax.Array]) -> list[Layer]:
        (weight, bias), *rest = self._to_targets(theta)
        weight = jnp.where(self.scaling.varies[:, None], weight / self.scaling.scale[:, None], 0)
        return [Layer(weight, bias - self.scaling.center @ weight), *rest]

    @property
    def unit(self) -> jax.Array:
        variance = jnp.mean(self.gain**2)
        return jnp.where(variance > 0, variance, 1)

    @exact_matmul
    def working(self, layers: list[Layer]) -> list[jax.Array]:
        """The inverse of `params`."""
        (weight, bias), *rest = layers
        first = Layer(weight * self.scaling.scale[:, None], bias + self.scaling.center @ weight)
        *rest, (weight, bias) = first, *rest
        gain = jnp.where(self.gain > 0, self.gain, 1)
        bias = jnp.where(jnp.isfinite(self.level), (bias - self.level) / gain, 0)
        return jax.tree.leaves([*rest, Layer(weight / gain[None], bias)])

    def _to_targets(self, theta: list[jax.Array]) -> list[Layer]:
        *rest, (weight, bias) = _layers(theta)
        return [*rest, Layer(weight * self.gain[None], bias * self.gain + self.level)]


@frozen
class MLP(Model):
    """See `mlp`."""

    l2: Any
    dropout: Any
    learning_rate: Any
    solver: Solver | None
    hidden: tuple[int, ...] = static()
    activation: Callable[[jax.Array], jax.Array] = static()
    task: str | None = static()
    classes: _classes.Classes | None = static()
    steps: Steps = static()
    narrow: bool = static()

    def learns(self, inputs: Inputs) -> bool:
        return any(step.learns for step in self.steps)

    def going_on(self, earlier: Predictor, params: Any) -> Model:
        return dataclasses.replace(self, steps=kept_steps(self.steps, earlier))

    def class_codes(self, inputs: Inputs) -> Any:
        _, y, classes = self._targets(inputs)
        return None if classes is None else y

    def _targets(self, inputs: Inputs) -> Targets:
        if (self.task or _guess_task(inputs)) == "classification":
            classes = _classes.resolve(self.classes, inputs)
            return Targets(Categorical((len(classes),)), inputs.codes(classes), classes)
        y = measurements(inputs)
        return Targets(Gaussian(y.shape[1:]), y)

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        (features, x), dtype = Features.learn(self.steps, inputs), inputs.precision.dtype
        family, y, classes = self._targets(inputs)
        data = Data(x, y, inputs.weight, shaped_offset(inputs, family.shape))
        traces = [inputs.snapshot(self.activation, h) for h in _units(self.hidden, dtype)]
        predictor = NetworkPredictor(
            traces, features, self.activation, self.hidden, family.shape, family.kind, classes
        )
        network = dataclasses.replace(predictor.network(dtype), narrow=self.narrow)
        if init is not None and not all(isinstance(layer, tuple | list) for layer in init):
            raise ValueError("The parameters must be a list of (weight, bias) layers.")
        layers = None if init is None else [Layer(*map(as_array, layer)) for layer in init]
        sizes = list(itertools.pairwise([x.shape[1], *self.hidden, family.outputs]))
        if layers is not None and (found := [layer.weight.shape for layer in layers]) != sizes:
            hint = " The rows must have the same levels and classes as those that gave it."
            raise ValueError(
                f"init has weights of shapes {found}, but the network has {sizes}.{hint}"
            )
        numbers = self.l2, self.dropout, self.learning_rate, layers
        l2, dropout, rate, start = inputs.floats(numbers)
        bound = _BoundMLP(family, network, l2, dropout, start, None, self.hidden, family.kind)
        solver = (self.solver or _fading_adam(rate, inputs.n)).bind(bound, data, _layers)
        return dataclasses.replace(bound, solver=solver), data, predictor


def _fading_adam(rate: Any, n: int) -> Solver:
    steps = max(2000, 20 * n // _BATCH)
    fading = optax.cosine_decay_schedule(1.0, steps)
    solver: Any = descent(optax.adam(rate), steps=steps, batch_size=_BATCH, schedule=fading)
    return dataclasses.replace(solver, restarts=True)


def _guess_task(inputs: Inputs) -> str:
    y = inputs.raw_y
    if y is None or np.shape(y)[1:] not in ((), (1,)):
        return "regression"
    if (classes := inputs.classes) is not None:
        if y.dtype.kind in "UOb" or (not is_float(y) and len(classes) <= min(20, inputs.n / 2)):
            return "classification"
        if is_float(y) and (len(classes) > 20 or any(label % 1 for label in classes)):
            return "regression"
    raise ValueError(
        "y could hold labels or measurements. Pass task='classification' or 'regression'."
    )


def mlp(
    hidden: int | Sequence[int] = 64,
    *,
    task: str | None = None,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.relu,
    l2: jax.typing.ArrayLike = 0.0,
    dropout: jax.typing.ArrayLike | None = None,
    learning_rate: jax.typing.ArrayLike | None = None,
    solver: Solver | None = None,
    classes: Any = None,
    preprocess: Any = None,
    compute_dtype: Any = None,
) -> Model:
    """A fully connected network, with the loss of `linear` or of `softmax`.

    Features, and a regression's targets, are standardised on the training rows, and the
    solver and `l2` work on that scale. The parameters are a list of `(weight, bias)` layers in
    the user's units. A categorical column has an input for each level, which is not standardised.

    Args:
        hidden: The width of the hidden layer, or of each.
        task: `"regression"` or `"classification"`. By default, text, booleans and up to 20 distinct
            integers are classes, and floats are measurements.
        activation: Applied after each hidden layer.
        l2: Adds `l2 / 2` times the sum of the squared weights, on the standardised scale.
        dropout: The fraction of hidden units dropped in each training step.
        learning_rate: The first rate of the default solver, 0.01 by default.
        solver: By default Adam on batches of 64, with a rate that fades to 0 over 2,000 steps or
            about 20 epochs, whichever is more. Going on from a fit fades it anew.
        classes: A classifier's labels or their number, required when `y` is traced.
        preprocess: As for `models.linear`.
        compute_dtype: `"bfloat16"` takes the matrix products of each training step in that type.
            The parameters, the optimiser's state, the losses and predictions keep the data's width.
    """
    narrow = compute_dtype is not None
    if narrow and compute_dtype not in ("bfloat16", jnp.bfloat16):
        raise ValueError(
            f"compute_dtype must be 'bfloat16' or None, but it is {compute_dtype!r:.60}."
        )
    if (narrow or dropout is not None) and not isinstance(solver, Descent | None):
        option = "compute_dtype" if narrow else "dropout"
        raise ValueError(f"{option} needs solver=solvers.descent(...).")
    one_of("task", task, (None, "regression", "classification"))
    widths = tuple(count("hidden", width) for width in np.atleast_1d(hidden).tolist())
    if solver is not None and learning_rate is not None:
        raise ValueError("learning_rate sets the default solver's rate. Give it to your optimiser.")
    rate = 0.01 if learning_rate is None else learning_rate
    return MLP(
        hyperparameter("l2", l2, NONNEGATIVE),
        None if dropout is None else hyperparameter("dropout", dropout, BELOW_ONE),
        hyperparameter("learning_rate", rate, NONNEGATIVE),
        checked_solver(solver),
        widths,
        activation,
        task if classes is None else "classification",
        _classes.declared(classes),
        fixed_steps(preprocess),
        narrow,
    )
