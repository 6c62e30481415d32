"""A custom model with some parameters integrated out, by Laplace's approximation.

The others maximise what remains. That adds half the log-determinant of the integrated parameters'
Hessian, at their mode given the others, to the objective.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Problem
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math.special import HALF_LOG_TWO_PI
from jaxml._programs import jit
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.params import Parts, Skeleton
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import frozen, static
from jaxml.constraints import Real
from jaxml.models._custom.space import Space
from jaxml.models._custom.staged import BoundCustom

_MOST_JOINT = 2000
_MOST_STEPS = 100

Function = Callable[[jax.Array], jax.Array]


def _blocks(product: Function, like: jax.Array) -> jax.Array:
    """A Hessian's diagonal blocks, shape `(groups, width, width)`, if it has no other entries."""
    units = jnp.eye(like.shape[1], dtype=like.dtype)
    columns = jax.vmap(lambda unit: product(jnp.broadcast_to(unit, like.shape)))(units)
    return columns.transpose(1, 2, 0)


def _solve(blocks: jax.Array, vectors: jax.Array) -> jax.Array:
    if vectors.shape[1] == 1:
        return vectors / blocks[:, 0]
    return jnp.linalg.solve(blocks, vectors[..., None])[..., 0]


def _roots(blocks: jax.Array) -> jax.Array:
    """The diagonals of the Cholesky factors."""
    return (
        jnp.sqrt(blocks[:, 0])
        if blocks.shape[1] == 1
        else jnp.linalg.cholesky(blocks).diagonal(0, 1, 2)
    )


def _minimum(objective: Function, start: jax.Array) -> jax.Array:
    """By Newton's method, or NaN. A block that is not positive definite takes a gradient step."""
    eps = jnp.finfo(start.dtype).eps

    def advance(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        point, _, steps = state
        (value, slope), product = jax.linearize(jax.value_and_grad(objective), point)
        blocks = _blocks(lambda move: product(move)[1], point)
        convex, size = (_roots(blocks) > 0).all(axis=1), abs(blocks).max(axis=(1, 2)) + eps
        step = -jnp.where(convex[:, None], _solve(blocks, slope), slope / size[:, None])
        slack = 100 * eps * abs(value)

        def too_long(length: jax.Array) -> jax.Array:
            return ~(objective(point + length * step) <= value + slack) & (length > eps)

        length = jax.lax.while_loop(too_long, lambda length: length / 2, jnp.ones_like(value))
        return point + length * step, -jnp.vdot(slope, step) / len(point), steps + 1

    def going(state: tuple[jax.Array, ...]) -> jax.Array:
        return (state[1] > eps**0.6) & (state[2] < _MOST_STEPS)

    first: tuple[jax.Array, ...] = start, jnp.ones((), start.dtype), jnp.int32(0)
    point, decrement, _ = jax.lax.while_loop(going, advance, first)
    return jnp.where(decrement <= eps**0.6, point, jnp.nan)


@frozen
class BoundIntegrated(BoundCustom):
    """A model whose `penalty` includes the volume of the integrated parameters.

    Attributes:
        integrated: The places of those among the fitted arrays.
        groups: Into how many independent groups their first axes divide them.
    """

    integrated: tuple[int, ...] = static(default=())
    groups: int = static(default=1)

    @staticmethod
    def of(
        bound: BoundCustom, data: Data, names: Sequence[str], skeleton: Skeleton
    ) -> "BoundIntegrated":
        """Finds the named parameters, and whether their Hessian is block-diagonal."""
        marker = Real()
        try:
            marked = Space.of(dict.fromkeys(names, marker), skeleton).each
        except ValueError as error:
            raise ValueError(str(error).replace("constraints", "integrate")) from None
        places = tuple(place for place, rule in enumerate(marked) if rule is marker)
        if len(places) == len(marked) or any(bound.space.constrained[place] for place in places):
            raise ValueError(
                "integrate must leave some parameter to fit, and name none that is constrained."
            )
        if bound.meaning != "unknown" and bound.meaning != "likelihood":
            raise ValueError(
                "integrate needs a loss that is a negative log-likelihood, with its scale."
            )
        fields = {field.name: getattr(bound, field.name) for field in dataclasses.fields(bound)}
        model = BoundIntegrated(**fields, integrated=places)
        shapes = [bound.functions.start.shape.free[place].shape for place in places]
        if len(leading := {shape[:1] for shape in shapes}) == 1 and not is_traced(data):
            grouped = dataclasses.replace(model, groups=math.prod(*leading))
            model = grouped if _is_block_diagonal(*to_device((grouped, data))) else model
        if (size := sum(map(math.prod, shapes)) // model.groups) > _MOST_JOINT:
            raise ValueError(
                f"{size} integrated parameters are coupled, and the limit is {_MOST_JOINT}. "
                "Independent groups must lie along the first axis of each array."
            )
        return model

    def packed(self, params: Parts) -> jax.Array:
        """The integrated parameters, shape `(groups, width)`."""
        return jnp.hstack(
            [params.free[place].reshape(self.groups, -1) for place in self.integrated]
        )

    def unpacked(self, params: Parts, point: jax.Array) -> Parts:
        """The parameters with other values for the integrated ones."""
        free, ends = (
            list(params.free),
            np.cumsum([params.free[p].size // self.groups for p in self.integrated]),
        )
        for place, piece in zip(self.integrated, jnp.split(point, ends[:-1], axis=1), strict=True):
            free[place] = piece.reshape(free[place].shape)
        return dataclasses.replace(params, free=free)

    def joint(self, params: Parts, data: Data) -> Function:
        """The negative log-posterior of `masked` data, in the packed parameters."""

        def objective(point: jax.Array) -> jax.Array:
            moved = self.unpacked(params, point)
            return jnp.vdot(data.weight, self.evaluate(moved, data)[1]) + self.functions.penalty(
                moved
            )

        return objective

    @exact_matmul
    def at_mode(self, params: Parts, data: Data) -> tuple[Parts, jax.Array]:
        """With the integrated parameters at their mode, and the negative log of their volume."""
        gradient, start = jax.grad(objective := self.joint(params, data)), self.packed(params)
        point = jax.lax.custom_root(
            gradient,
            start,
            lambda _, start: _minimum(objective, start),
            lambda product, vectors: _solve(_blocks(product, vectors), vectors),
        )
        roots = _roots(_blocks(jax.linearize(gradient, point)[1], point))
        return self.unpacked(params, point), (jnp.log(roots) - HALF_LOG_TWO_PI).sum()

    def penalty(self, params: Parts, data: Data) -> jax.Array:
        return self.functions.penalty(params) + self.at_mode(params, data.masked())[1]

    def problem(self, data: Data, key: jax.Array) -> Problem:
        first, model = self.initial(data, key), dataclasses.replace(self, solver=None)
        theta = self.space.unconstrain(first.free)
        kept = [place for place in range(len(theta)) if place not in self.integrated]
        return _Marginal([theta[place] for place in kept], first, model, data.masked(), tuple(kept))


@jit
@exact_matmul
def _is_block_diagonal(model: BoundIntegrated, data: Data) -> jax.Array:
    """Tried along one direction, near the first parameters but off any zeros among them."""
    params, data = model.initial(data, fixed_key()), data.masked()
    rng = np.random.default_rng(0)
    theta = [
        a + rng.uniform(0.05, 0.1, a.shape).astype(a.dtype)
        for a in model.space.unconstrain(params.free)
    ]
    params = dataclasses.replace(params, free=model.space.constrain(theta))
    point = model.packed(params)
    product = jax.linearize(jax.grad(model.joint(params, data)), point)[1]
    blocks, move = _blocks(product, point), rng.normal(size=point.shape).astype(point.dtype)
    error = product(move) - jnp.einsum("gab,gb->ga", blocks, move)
    return (abs(error) <= jnp.finfo(point.dtype).eps ** 0.6 * abs(blocks).sum(axis=2)).all()


@frozen
class _Marginal(Problem):
    """In the arrays that are `kept`. No row has a loss of its own, so all is in the penalty."""

    start: list[jax.Array]
    first: Parts
    model: BoundIntegrated
    data: Data
    kept: tuple[int, ...] = static()

    @property
    def _space(self) -> Space:
        return Space([self.model.space.each[place] for place in self.kept])

    @property
    def constrained(self) -> list[bool]:
        return self._space.constrained

    def constrain(self, theta: list[jax.Array]) -> list[jax.Array]:
        return self._space.constrain(theta)

    def unconstrain(self, values: list[jax.Array]) -> list[jax.Array]:
        return self._space.unconstrain(values)

    def losses(self, theta: list[jax.Array], data: Data, key: jax.Array | None) -> jax.Array:
        return jnp.zeros_like(data.weight)

    def penalty(self, theta: list[jax.Array]) -> jax.Array:
        params, volume = self._at_mode(theta)
        return self.model.joint(params, self.data)(self.model.packed(params)) + volume

    def params(self, theta: list[jax.Array]) -> Parts:
        return self._at_mode(theta)[0]

    def _at_mode(self, theta: list[jax.Array]) -> tuple[Parts, jax.Array]:
        values = dict(enumerate(self.first.free)) | dict(
            zip(self.kept, self.constrain(theta), strict=True)
        )
        return self.model.at_mode(
            dataclasses.replace(self.first, free=[*values.values()]), self.data
        )
