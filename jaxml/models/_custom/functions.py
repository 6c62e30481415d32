"""What `custom` and `coupled` share: checking the user's functions, and tracing most of them."""

import abc
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxml import likelihoods, priors
from jaxml._core.contracts import Bound, Model, Predictor, Solver, checked_solver
from jaxml._core.user_losses import returned_scalar
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._data.stager import Stager
from jaxml._input.checks import callables
from jaxml._math.output import Kind
from jaxml._programs.staging import Staged, abstract, stage
from jaxml._runtime.keys import abstract_key
from jaxml._runtime.params import Parts, Skeleton, all_float32, split
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.snapshots import Snapshot, Snapshots, recall, retraced
from jaxml._runtime.trees import frozen, host, is_float, static
from jaxml.models._custom.padding import require_weights_used
from jaxml.models._custom.staged import BoundFunctions, CustomPredictor, Forward, Functions
from jaxml.models._custom.tables import Reader, split_steps
from jaxml.preprocessing._features import Steps
from jaxml.preprocessing._kept import OTHER_STEPS, kept_steps
from jaxml.preprocessing._traced import Preprocessor, is_built_in
from jaxml.solvers import default_solver
from jaxml.solvers._continuation import Continuation
from jaxml.solvers._coordinate import Coordinate
from jaxml.solvers._descent import Descent
from jaxml.solvers._lockstep import Lockstep

# A model that trains on minibatches may be too large to take all the rows together.
_ROWS_AT_ONCE = 2048


class Traced(NamedTuple):
    """The functions, with what is needed to trace more: `parts` holds the parameters' shapes."""

    functions: Functions
    forward: Forward
    parts: Parts
    stage: Stager


def _giving(learnt: list[Any], learn: Staged) -> Staged:
    """A function like `learn` whose result has these leaves, whatever the rows."""
    shapes, structure = jax.tree.flatten(learn.shape)
    if [leaf.shape for leaf in shapes] != list(map(jnp.shape, learnt)):
        raise ValueError(OTHER_STEPS)
    leaves = [leaf.astype(like.dtype) for leaf, like in zip(host(learnt), shapes, strict=True)]
    state = jax.tree.unflatten(structure, leaves)
    return stage(lambda x, weight: state, *learn.program.arguments)


def _takes_a_row(init: Any) -> bool:
    """Whether it has two required parameters."""
    parameters = inspect.signature(init).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


@frozen
class FunctionModel(Model):
    """A model made of the user's functions. Most fields are the arguments of `custom`.

    Attributes:
        snapshots: In the model that a fit keeps, the functions as they were then, by name.
        skeleton: That of the parameters for which they were traced.
        learnt: If it goes on from a fit, the leaves of what that fit's preprocessing learnt.
        steps: Those that need a table, and come before `preprocess`.
        reader: In the model that a fit keeps, how it made numbers of `x`.
    """

    init: Any = static()
    predict: Callable[..., Any] = static()
    loss: Callable[..., Any] = static()
    log_prior: Callable[..., Any] | None = static()
    preprocess: Preprocessor | None = static()
    solver: Solver | None
    stochastic: bool = static()
    kind: Kind = static()
    snapshots: Snapshots = dataclasses.field(default_factory=dict, kw_only=True)
    skeleton: Skeleton | None = dataclasses.field(default=None, kw_only=True)
    learnt: list[Any] | None = dataclasses.field(default=None, kw_only=True)
    steps: Steps = static(default=(), kw_only=True)
    reader: Reader | None = dataclasses.field(default=None, kw_only=True)

    def checked(self) -> Self:
        """The model with its options read, unless one of them is wrong."""
        callables(init=self.init, predict=self.predict, loss=self.loss)
        if self.log_prior is not None:
            callables(log_prior=self.log_prior)
        solver, stochastic = checked_solver(self.solver), bool(self.stochastic)
        if stochastic and not isinstance(solver, Descent):
            raise ValueError("A stochastic model needs solver=solvers.descent(...).")
        steps, traced = split_steps(self.preprocess)
        return dataclasses.replace(self, steps=steps, preprocess=traced, stochastic=stochastic)

    def learns(self, inputs: Inputs) -> bool:
        return any(step.learns for step in self.steps)

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        if self.skeleton is not None and not self.skeleton.fits(init):
            return self._for_other_params(self.skeleton).bind(inputs, init)

        def bind() -> tuple[Bound, Data, Predictor]:
            reader, rows = self._read(inputs)
            traced = self._trace(rows, init)
            traced.functions.check_integers(rows)
            bound, data, predictor = self._bind(rows, init, traced)
            solver = self.solver or self._default_solver(traced.parts, bound)
            solver = solver.bind(bound, data, self._trainable(traced.forward.skeleton))
            return dataclasses.replace(bound, solver=solver), data, predictor.reading(reader)

        # A solver that runs until rounding stops it must not meet TF32 or bfloat16.
        return bind() if isinstance(self.solver, Descent) else exact_matmul(bind)()

    def restored(self, inputs: Inputs, kind: Kind, classes: Any) -> tuple[CustomPredictor, Parts]:
        """The predictor of a fit to rows like these, and the shapes of its parameters."""
        traced = exact_matmul(self._trace)(inputs, None)
        return self._predictor(inputs, traced, kind, classes), traced.parts

    def going_on(self, earlier: Predictor, params: Any) -> Model:
        if not isinstance(earlier, CustomPredictor):
            return self
        learnt = jax.tree.leaves(params.state)
        if learnt and self.preprocess is None:
            raise ValueError(OTHER_STEPS)
        if earlier.reader is not None and earlier.reader.features is None:
            return dataclasses.replace(self, learnt=learnt, reader=earlier.reader)
        return dataclasses.replace(self, learnt=learnt, steps=kept_steps(self.steps, earlier))

    def has_float32_params(self, init: Any = None) -> bool:
        if init is None and _takes_a_row(self.init):
            return False
        return all_float32(self.init if init is None else lambda key: init)

    @abc.abstractmethod
    def _bind(
        self, inputs: Inputs, init: Any, traced: Traced
    ) -> tuple[BoundFunctions, Data, CustomPredictor]:
        """Adds the targets and the loss, and leaves out the solver."""

    @abc.abstractmethod
    def _predictor(
        self, inputs: Inputs, traced: Traced, kind: Kind, classes: Any
    ) -> CustomPredictor:
        """What a fit keeps."""

    def _read(self, inputs: Inputs) -> tuple[Reader | None, Inputs]:
        if self.reader is None:
            return Reader.learn(self.steps, inputs)
        return self.reader, self.reader.read(inputs, fitted=not inputs.context.new_rows)

    def _trainable(self, skeleton: Skeleton) -> Callable[[list[Any]], Any]:
        """From the fitted arrays to the pytree that an optimiser should see."""
        return skeleton.trainable

    def _of_parts(self, skeleton: Skeleton) -> tuple[Forward, Callable[[Parts], jax.Array]]:
        """The functions that see the parameters: to the output, and to the negative log-prior."""

        def penalty(parts: Parts) -> jax.Array:
            prior = 0.0 if self.log_prior is None else self.log_prior(skeleton.join(parts))
            return -returned_scalar("log_prior", prior, parts.free[0].dtype)

        steps = self.preprocess
        return Forward(skeleton, self.predict, steps and steps.apply, self.stochastic), penalty

    def _for_other_params(self, skeleton: Skeleton) -> Self:
        """The model without the snapshots of those functions, which must not have changed."""
        snapshots = dict(self.snapshots)
        functions: tuple[Any, ...] = self._of_parts(skeleton)
        for name, function in zip(("predict", "penalty"), functions, strict=True):
            for trace in snapshots.pop(name)[:1]:
                retraced(trace, function)
        return dataclasses.replace(self, snapshots=snapshots, skeleton=None)

    def _trace(self, inputs: Inputs, init: Any) -> Traced:
        dtype, steps = inputs.precision.dtype, self.preprocess
        skeletons: list[Skeleton] = []

        def zero_row() -> Any:
            row = abstract(inputs.x, 1)
            if steps is not None and learn is not None:
                row = jax.eval_shape(lambda *both: steps.apply(*both), learn.shape, row)
            return jax.tree.map(jnp.zeros_like, row)

        def first_arrays(key: jax.Array) -> Parts:
            rows = [zero_row()] if init is None and _takes_a_row(self.init) else []
            parts, skeleton = split(self.init(key, *rows) if init is None else init, dtype)
            skeletons.append(skeleton)
            return parts

        learn, staging = None, Stager(inputs, self.snapshots)
        if steps is not None:
            learn = exact_matmul(staging)("learn", steps.fit, inputs.x, inputs.weight)
            if self.learnt is not None:
                learn = _giving(self.learnt, learn)
            elif not (self.snapshots or is_built_in(steps)):
                require_weights_used(learn, inputs)
        start = stage(first_arrays, abstract_key())
        parts = dataclasses.replace(start.shape, state=None if learn is None else learn.shape)
        forward, penalty = self._of_parts(skeletons[0])
        row = abstract((inputs.x, inputs.offset), 1)
        predict = recall(self.snapshots.get("predict", ()), forward, parts, *row)
        batch_size = getattr(self.solver, "batch_size", None)
        at_once = batch_size and max(batch_size, _ROWS_AT_ONCE)
        functions = Functions(
            start, learn, predict, staging("penalty", penalty, parts), None, at_once
        )
        return Traced(functions, forward, parts, staging)

    @exact_matmul
    def _predictions(self, inputs: Inputs, traced: Traced) -> Snapshot:
        """`Forward`, for any rows that the fit may be asked to predict."""
        if "predict" in self.snapshots:
            return self.snapshots["predict"]
        row, offset = abstract((inputs.x, inputs.offset), 1)
        traces = inputs.snapshot(traced.forward, traced.parts, row, offset)
        if not all(map(is_float, jax.tree.leaves(row))):
            floats = jax.tree.map(lambda leaf: leaf.update(dtype=inputs.precision.dtype), row)
            traces += inputs.snapshot(traced.forward, traced.parts, floats, offset)
        return traces

    def _default_solver(self, parts: Parts, bound: Bound) -> Solver:
        found = jax.tree.leaves(self.log_prior, is_leaf=lambda p: isinstance(p, priors.Prior))
        kinked = any(getattr(prior, "family", None) is likelihoods.laplace for prior in found)
        size, rounded = sum(leaf.size for leaf in parts.free), getattr(bound, "rounded", None)
        # L-BFGS copes so badly with a sharp bend that Hessians pay for longer.
        solver: Any = Coordinate() if kinked else default_solver(size // 5 if rounded else size)
        if rounded:
            return Continuation(solver)
        return solver if kinked or bound.couples_rows else Lockstep(solver)
