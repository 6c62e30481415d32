"""A family that the user wrote as functions of one row, and that JAX differentiates."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import custom_loss_name
from jaxml._core.user_losses import meaning_of, returned_scalar
from jaxml._data.classes import Classes
from jaxml._data.inputs import Inputs
from jaxml._data.integers import check_integers
from jaxml._data.stager import Stager
from jaxml._math.arrays import Array
from jaxml._math.output import Kind
from jaxml._programs.staging import Staged, abstract, map_rows
from jaxml._runtime.precision import to_device
from jaxml._runtime.snapshots import Snapshots, recall, snapshot
from jaxml._runtime.trees import frozen, static
from jaxml.families._family import Family, Targets, has_one_column, measurements, two_classes

# The `noise` of a loss with each meaning.
NOISES = {"likelihood": "fixed", "squares": "normal", "other": "none", "unknown": "unknown"}

_SAMPLE = 2048
_DECADES = 10.0 ** np.arange(-24, 24.1, 0.5)
_LEVELS = np.concatenate([-_DECADES[::-1], [0], _DECADES])


@frozen
class Custom(Family):
    """Neither its units nor its convexity are known.

    Attributes:
        functions: The user's loss and inverse link, until it is bound.
        traces: Their traces, once it is bound.
        names: What to call several outputs.
        row: The shape of one row of `y`.
        noise: Also `"none"` for a loss that is no likelihood, or `"unknown"`.
    """

    name, convex = "custom", False
    functions: tuple[Callable[..., Any], Callable[[Any], Any] | None] | None = static()
    kind: Kind = static()  # type: ignore[misc]
    shape: tuple[int, ...] = static(default=())
    names: tuple[str, ...] | None = static(default=None)
    traces: tuple[Staged, Staged | None] = dataclasses.field(default=(), repr=False)  # type: ignore[assignment]
    row: tuple[int, ...] = static(default=(), repr=False)
    noise: str = static(default="unknown", repr=False)  # type: ignore[misc]

    @property
    def loss_name(self) -> str:
        return custom_loss_name(self.loss_identity)

    @property
    def loss_identity(self) -> Staged:
        return self.traces[0]

    @property
    def loss_factor(self) -> float:
        return 0.5 if self.noise == "normal" else 1.0

    def output(self, z: Array) -> Array:
        link = self.traces[1]
        return z if link is None else jax.vmap(link)(z.ravel()).reshape(z.shape)

    def fitted_output(self, z: Array, snapshots: Snapshots) -> Array:
        if (link := self._checked_link) is None:
            return z
        trace = recall(snapshots.get("inverse_link", ()), link, abstract(z, z.ndim))
        return map_rows(*to_device((trace, z.ravel()))).reshape(z.shape)

    def link_snapshots(self, dtype: np.dtype) -> Snapshots:
        """What `fitted_output` needs, as the inverse link is now."""
        link, z = self._checked_link, jax.ShapeDtypeStruct((), dtype)
        return {} if link is None else {"inverse_link": snapshot(link, z)}

    def loss(self, z: Array, y: Array) -> Array:
        rows = jnp.broadcast_to(y, (*z.shape[:-2], *y.shape[-2:])).swapaxes(-1, -2)
        outputs = self.output(z).swapaxes(-1, -2).reshape(-1, *self.shape)
        losses = jax.vmap(self.traces[0])(outputs, rows.reshape(-1, *self.row))
        return losses.reshape(*z.shape[:-2], 1, z.shape[-1])

    def slope(self, z: Array, y: Array) -> Array:
        value, pull_back = jax.vjp(lambda z: self.loss(z, y), z)
        # A slope can be finite outside the loss's domain, as that of a logarithm is.
        return jnp.where(jnp.isnan(value), jnp.nan, pull_back(jnp.ones_like(value))[0])

    def curvature(self, z: Array, y: Array) -> Array:
        units = np.eye(self.outputs, dtype=z.dtype).reshape(
            -1, *[1] * (z.ndim - 2), self.outputs, 1
        )
        return sum(unit * self._turn(z, y, jnp.broadcast_to(unit, z.shape)) for unit in units)  # type: ignore[return-value]

    def mixing(self, z: Array, y: Array) -> Callable[[Array], Array] | None:
        if self.outputs == 1:
            return None
        curvature = self.curvature(z, y)
        return lambda move: self._turn(z, y, move) - curvature * move

    def _turn(self, z: Array, y: Array, move: Array) -> Array:
        """What a move adds to the slope."""
        return jax.jvp(lambda z: self.slope(z, y), (z,), (move,))[1]

    def information(self, z: Array, y: Array) -> Array | None:
        if self.noise != "normal" or self.shape:
            return None
        return self.curvature(z, jnp.broadcast_to(self.output(z), y.shape))

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        """Takes each output in turn to its best level, on a sample of many rows."""
        if len(weight) > (size := _SAMPLE // min(self.outputs, 2) ** 2):
            places = (np.arange(size, dtype=weight.dtype) + 0.5) / size
            index = jnp.searchsorted(running := jnp.cumsum(weight), places * running[-1])
            # The extreme rows have next to no weight, but keep the level in the loss's domain.
            ends = jnp.where(weight[None] > 0, jnp.vstack([y, -y, offset, -offset]), -np.inf)
            index = jnp.append(index, ends.argmax(axis=1))
            weight = np.r_[np.full(size, 1 / size), np.full(len(ends), size**-3)].astype(y.dtype)
            y, offset = y[:, index], offset[:, index]

        def advance(levels: jax.Array, unit: Array) -> tuple[jax.Array, None]:
            others = (levels * (1 - unit))[:, None] + offset
            return jnp.where(unit, self._best_level(unit[:, None], others, y, weight), levels), None

        units = np.tile(np.eye(self.outputs, dtype=y.dtype), (min(self.outputs, 2), 1))
        return jax.lax.scan(advance, jnp.zeros(self.outputs, y.dtype), units)[0]

    def _best_level(self, unit: Array, offset: Array, y: Array, weight: Array) -> Array:
        """Scans each order of magnitude and the mean of `y`. One output's best is then refined."""

        def total(level: Array) -> Array:
            return total_loss(self, level * unit + offset, y, weight)

        def rising(level: Array) -> Array:
            slope = jnp.where(unit, self.slope(level * unit + offset, y), 0).sum(axis=0)
            return jnp.sum(jnp.where(weight > 0, weight * slope, 0))

        mean = (y[0] - (unit * offset).sum(axis=0)) @ weight
        levels = jnp.sort(jnp.append(_LEVELS.astype(y.dtype), mean))
        values = jax.lax.map(total, levels)
        best = jnp.argmin(values)
        # If the loss falls all the way to one end, a solver must be left to find that out.
        inside = values[best] < jnp.minimum(values[0], values[-1])
        if self.shape:
            return jnp.where(inside, levels[best], 0)
        beside = levels[jnp.clip(jnp.where(rising(levels[best]) > 0, best - 1, best + 1), 0)]

        def halve(_: Any, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            near, far = ends
            middle = (near + far) / 2
            falling = rising(middle) * jnp.sign(far - near) < 0
            return jnp.where(falling, middle, near), jnp.where(falling, far, middle)

        level = jax.lax.fori_loop(0, 50, halve, (levels[best], beside))[0]
        level = jnp.where(total(level) <= values[best], level, levels[best])
        return jnp.where(inside, level, 0)

    def bind(self, inputs: Inputs, classes: Classes | None, stage: Stager) -> Targets:
        if self.kind == "logit" and has_one_column(inputs):
            codes, classes = two_classes(self.name, classes, inputs)
            y = inputs.floats(codes)
        else:
            y, classes = measurements(inputs), None
        assert self.functions is not None
        given, link = self.functions[0], self._checked_link
        z, row = np.zeros(self.shape, inputs.precision.dtype), abstract(y, 1)

        def checked(output: Array, y: Array) -> Array:
            return returned_scalar("loss", given(output, y), output.dtype)

        loss = stage("loss", checked, z, row)
        check_integers(inputs, "y", loss, (z,), (y,), inputs.weight)
        traces = loss, None if link is None else stage("inverse_link", link, z.sum())
        noise = "unknown" if self.shape else NOISES[meaning_of(given)]
        bound = Custom(None, self.kind, self.shape, self.names, traces, row.shape, noise)
        return Targets(bound, y, classes)

    @property
    def _checked_link(self) -> Callable[[Array], Array] | None:
        link = self.functions and self.functions[1]
        return None if link is None else lambda z: returned_scalar("inverse_link", link(z), z.dtype)


def total_loss(family: Family, z: Array, y: Array, weight: Array) -> Array:
    """The weighted loss at `z` of shape `(outputs, n)`, which is infinite outside its domain."""
    value = jnp.sum(jnp.where(weight > 0, weight * family.loss(z, y)[0], 0))
    return jnp.where(jnp.isfinite(value), value, jnp.inf)
