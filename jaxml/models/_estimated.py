"""What the models that have an algorithm of their own share."""

import abc
from typing import Any

import jax
import numpy as np

from jaxml._core.contracts import Predictor, RowWise, Solution, Work
from jaxml._data.inputs import Inputs
from jaxml._data.reading import matrix_of_width
from jaxml._data.rows import Data
from jaxml._math import threads, threefry
from jaxml._math.arrays import Array, Mode, on_host, running
from jaxml._math.output import Kind
from jaxml._runtime import placement, progress
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import frozen, host, stack, static
from jaxml.solvers._clustering.gaussians import Densities
from jaxml.solvers._generic import OneByOne, at_convergence


@frozen
class _OwnAlgorithm(OneByOne):
    portable = True

    def solve(self, work: Work) -> Solution:
        if not on_host(work):
            return super().solve(work)

        def one(place: tuple[int, ...]) -> Solution:
            candidate, fold, seed = place
            data, key = work.training(fold).drop_zero_weight(), threefry.split(work.keys[seed])[1]
            return work.models[candidate].estimate(data, key)

        places, fits = list(np.ndindex(*work.shape)), []
        with running(Mode.NUMPY), threads.one_blas_thread():
            for done, place in enumerate(places, 1):
                fits.append(one(place))
                progress.report(done / len(places))
        return jax.tree.map(lambda a: a.reshape(*work.shape, *a.shape[1:]), stack(fits))

    @exact_matmul
    def fit(self, model: Any, data: Data, groups: Any, key: jax.Array) -> Solution:
        return model.estimate(data, jax.random.split(key)[1])

    @exact_matmul
    def differentiable_fit(
        self, model: Any, data: Data, groups: Any, key: jax.Array, absent: Any
    ) -> Solution:
        if not model.iterates(data):
            return super().differentiable_fit(model, data, groups, key, absent)
        solution = self.fit(*jax.lax.stop_gradient((model, data)), groups, key)
        data = model.revealing(solution.params, data, absent)
        return at_convergence(solution, *model.follow(solution.params, data))


class Estimated(RowWise):
    """A model that fits itself, to parameters that have a method `logits(x)`."""

    solver = _OwnAlgorithm()

    @property
    def portable(self) -> bool:
        return True

    @abc.abstractmethod
    def estimate(self, data: Data, key: Array) -> Solution:
        """One fit, to the rows that have weight. On the host, the key is its raw data."""

    def iterates(self, data: Data) -> bool:
        """Whether `estimate` is a loop, which `follow` differentiates, and not a formula."""
        return False

    def follow(self, params: Any, data: Data) -> tuple[Any, Array]:
        """Converged parameters and their objective, as functions of the model and the data."""
        raise NotImplementedError

    def outputs(self, params: Any, data: Data) -> Array:
        return params.logits(data.x)


@frozen
class LogitsPredictor(Predictor):
    """Predicts for an `Estimated` model."""

    kind: Kind = static()
    classes: tuple[Any, ...] | None = static()
    width: int = static()

    def features(self, inputs: Inputs) -> Any:
        """The checked rows."""
        return matrix_of_width(inputs, self.width)

    def predict(self, params: Any, inputs: Inputs) -> Array:
        x = self.features(inputs)
        params, x = (host if placement.suits_host(x, len(self.classes or ())) else to_device)(
            (params, x)
        )
        return params.logits(x)

    def unpack(self, params: Any) -> Any:
        return params.gaussians if isinstance(params, Densities) else params


def matrix_of(inputs: Inputs) -> Any:
    """The features of a model that takes no offset."""
    if inputs.offset is not None:
        raise ValueError("offset does not apply to a model of the distribution of x.")
    if not inputs.matrix.shape[1]:
        raise ValueError("x has no columns.")
    return inputs.matrix


def cast(inputs: Inputs, model: Any, *names: str) -> dict[str, Any]:
    """A model's named options in the call's precision. One that is NaN marks the call as bad."""
    options = {name: getattr(model, name) for name in names}
    for name, value in options.items():
        inputs.require(value == value, name, value, "not be NaN")
    return inputs.floats(options)
