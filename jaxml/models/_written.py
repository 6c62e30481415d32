"""What `custom` and `coupled` share: checking the user's functions, and tracing most of them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax

from jaxml import likelihoods, priors
from jaxml._checks import callables
from jaxml._output import Kind
from jaxml._runtime.data import Data
from jaxml._runtime.inputs import Inputs
from jaxml._runtime.overflow import require_no_overflow
from jaxml._runtime.params import Parts, Skeleton, split
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.staging import abstract, abstract_key, stage
from jaxml._runtime.trees import frozen, static
from jaxml.model import Bound, Model, Predictor, Solver, checked_solver
from jaxml.models._staged import BoundWritten, Forward, Functions
from jaxml.models._user_losses import returned_scalar
from jaxml.preprocessing import Preprocessor, as_preprocessor
from jaxml.solvers import default_solver
from jaxml.solvers._coordinate import Coordinate
from jaxml.solvers._descent import Descent


class Traced(NamedTuple):
    """The functions, with what is needed to trace more: `parts` holds the parameters' shapes."""

    functions: Functions
    forward: Forward
    parts: Parts


@frozen
class Written(Model):
    """A model made of the user's functions. The fields are the arguments of `custom`."""

    init: Any = static()
    predict: Callable[..., Any] = static()
    loss: Callable[..., Any] = static()
    log_prior: Callable[..., Any] | None = static()
    preprocess: Preprocessor | None = static()
    solver: Solver | None
    stochastic: bool = static()
    kind: Kind = static()

    def checked(self) -> Self:
        """The model with its options read, unless one of them is wrong."""
        callables(init=self.init, predict=self.predict, loss=self.loss)
        solver, stochastic = checked_solver(self.solver), bool(self.stochastic)
        if stochastic and not isinstance(solver, Descent):
            raise ValueError("A stochastic model needs solver=solvers.descent(...).")
        steps = as_preprocessor(self.preprocess)
        return dataclasses.replace(self, preprocess=steps, stochastic=stochastic)

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        def bind() -> tuple[Bound, Data, Predictor]:
            traced = self._trace(inputs, init)
            bound, data, predictor = self._bind(inputs, init, traced)
            solver = self.solver or self._default_solver(traced.parts)
            solver = solver.bind(bound, data, traced.forward.skeleton.trainable)
            return dataclasses.replace(bound, solver=solver), data, predictor

        # A solver that runs until rounding stops it must not meet TF32 or bfloat16.
        return bind() if isinstance(self.solver, Descent) else exact_matmul(bind)()

    @abc.abstractmethod
    def _bind(
        self, inputs: Inputs, init: Any, traced: Traced
    ) -> tuple[BoundWritten, Data, Predictor]:
        """Adds the targets and the loss, and leaves out the solver."""

    def _trace(self, inputs: Inputs, init: Any) -> Traced:
        dtype, steps = inputs.precision.dtype, self.preprocess
        skeletons: list[Skeleton] = []

        def first_arrays(key: jax.Array) -> Parts:
            parts, skeleton = split(self.init(key) if init is None else init, dtype)
            skeletons.append(skeleton)
            return parts

        def penalty(parts: Parts) -> jax.Array:
            prior = 0.0 if self.log_prior is None else self.log_prior(skeletons[0].join(parts))
            return -returned_scalar("log_prior", prior, dtype)

        start = stage(first_arrays, abstract_key())
        learn = None if steps is None else stage(steps.fit, inputs.x, inputs.weight)
        parts = dataclasses.replace(start.shape, state=None if learn is None else learn.shape)
        forward = Forward(skeletons[0], self.predict, steps and steps.apply, self.stochastic)
        predict = stage(forward, parts, *abstract((inputs.x, inputs.offset), 1))
        require_no_overflow(predict.program.jaxpr, (inputs.x, inputs.offset), inputs.all_weight)
        return Traced(Functions(start, learn, predict, stage(penalty, parts)), forward, parts)

    def _default_solver(self, parts: Parts) -> Solver:
        found = jax.tree.leaves(self.log_prior, is_leaf=lambda p: isinstance(p, priors.Prior))
        kinked = any(getattr(prior, "family", None) is likelihoods.laplace for prior in found)
        return Coordinate() if kinked else default_solver(sum(leaf.size for leaf in parts.free))
