"""A posterior as a density of one unconstrained vector, and the coordinates that whiten it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxml._core.display import entry_names
from jaxml._core.status import Status, usable
from jaxml._math.arrays import Array
from jaxml._programs import jit
from jaxml._programs.staging import Staged
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import frozen, host, static, take
from jaxml.constraints import Ordered, Real, positive
from jaxml.inference._bindings import Bindings
from jaxml.inference._curvature import MOST_PARAMETERS, Estimates
from jaxml.inference._density import fitted, raveled, refilled, unraveled
from jaxml.inference._expansion import expanded
from jaxml.inference._predictive import Drawn, losses_by_draw
from jaxml.inference._strengths import first_strengths, strength_names, stretched
from jaxml.models._custom.space import Space
from jaxml.models._linear.bound import BoundLinear
from jaxml.penalties._effects import Effects

# Where chains start, if a positive extra parameter's mode is infinite.
_LARGE = 100
# The spread of the first points of chains that have no approximation to start from.
_FIRST_SPREAD = 0.1


class Point(NamedTuple):
    """Some parameters.

    Attributes:
        theta: The free forms of the fitted arrays.
        unstretched: Those arrays, before any sampled strengths make them the `arrays`.
        others: Any sampled scales and strengths.
        log_prior: That of the `others`, with every Jacobian.
    """

    theta: list[Any]
    unstretched: list[Any]
    arrays: list[Any]
    scale: Array
    others: Array
    log_prior: Array


@frozen
class Joint:
    """The vector holds the free forms of the fitted arrays, any noise scale and any strengths.

    Attributes:
        bindings: With the parameters that supply all that is not fitted.
        scale: The noise scale, or if it is `sampled`, a guess.
        prior: That of a sampled scale, or None for `1 / scale`.
        strengths: Whether those of any random effects and smooths are sampled.
    """

    bindings: Bindings
    scale: Array
    prior: Staged | None = None
    sampled: bool = static(default=False)
    strengths: bool = static(default=False)

    @property
    def space(self) -> Space:
        """The constraints of the fitted arrays."""
        if not isinstance(model := self.bindings.model, BoundLinear):
            return model.space
        rule = positive() if model.family.extra.positive else Ordered()
        return Space([Real(), Real(), rule][: len(self.bindings.start)])

    @property
    def effects(self) -> Effects | None:
        """The random effects and smooths whose strengths are sampled."""
        model = self.bindings.model
        parts = (
            model.linear.penalty.parts if isinstance(model, BoundLinear) and self.strengths else ()
        )
        return next((part for part in parts if isinstance(part, Effects)), None)

    @property
    def other_names(self) -> tuple[str, ...]:
        """Those of a point's `others`."""
        scales = entry_names(self.scale, "noise scale") if self.sampled else []
        return *scales, *(strength_names(self.effects) if self.effects else ())

    def point(self, vector: Array) -> Point:
        """What a vector stands for."""
        like = self.space.unconstrain([jnp.asarray(a) for a in fitted(self.bindings.start)])
        theta = list(map(jnp.asarray, unraveled(vector, like)))
        logs, free = jnp.split(
            vector[sum(a.size for a in like) :], [self.sampled * self.scale.size]
        )
        arrays, others = self.space.constrain(theta), jnp.exp(logs)
        scale = others.reshape(self.scale.shape) if self.sampled else self.scale
        value = self.space.log_jacobian(theta) + (
            0 if self.prior is None else self.prior(scale) + logs.sum()
        )
        if self.effects is None:
            return Point(theta, arrays, arrays, scale, others, value)
        unit = scale / self.bindings.likelihood.factor**0.5
        coef, strengths, prior = stretched(self.effects, free, arrays[0], unit)
        return Point(
            theta, arrays, [coef, *arrays[1:]], scale, jnp.append(others, strengths), value + prior
        )

    def log_density(self) -> Callable[[Array], Array]:
        """The log-posterior as a function. What no parameter changes is computed now."""
        bindings, density, family = self.bindings, self.bindings.density(), self.bindings.family
        # A linear model's rows need no masking, so many fits can share them.
        rows = bindings if family else bindings.on(density.data)

        def at(vector: Array) -> Array:
            theta, unstretched, arrays, scale, _, value = self.point(vector)
            losses = losses_by_draw(rows, Drawn(bindings.start, take(arrays, None), scale[None]))
            logs = rows.likelihood.log_likelihoods(losses, scale.reshape(1, -1, 1), rows.data)
            if family is not None:
                params = refilled(bindings.start, unstretched)
                theta, value = (
                    list(density.coordinates(params)),
                    value + family.extra.log_prior(params),
                )
            return value + logs.sum() + density.log_prior(theta, scale)

        return at


class Whitened(NamedTuple):
    """Coordinates `u`, for which a `Joint`'s vector is `centre + root @ u`.

    Attributes:
        idle: The coordinates that move nothing.
        spread: That of `u` at the start: 1 if Laplace's approximation makes it standard normal.
        determined: Which fitted numbers the data and the prior determine.
    """

    joint: Joint
    centre: Array
    root: Array
    idle: Array
    spread: Array
    determined: Array


def whitened(joint: Joint, status: Array, rank: Array | None) -> Whitened | Status:
    """From the mode that the bindings start at, or why a linear model has no posterior."""
    bindings, dtype = joint.bindings, joint.scale.dtype
    if (size := sum(map(np.size, fitted(bindings.start)))) > MOST_PARAMETERS:
        raise ValueError(
            f"The model has {size} parameters, and the limit is {MOST_PARAMETERS}. Give "
            "jm.log_posterior to a sampler of your own."
        )
    if not isinstance(model := bindings.model, BoundLinear):
        return _of_custom(joint) if usable(status) else from_scratch(joint)
    if status >= Status.CLASS_ABSENT:
        return Status.NO_OPTIMUM if usable(status) else Status(int(status))
    finite = [np.where(a == np.inf, dtype.type(_LARGE), a) for a in bindings.start]
    bindings, smooth = bindings.at(refilled(bindings.start, finite)), model.linear.penalty.smooth
    found = expanded(bindings, joint.scale, rank if smooth else None, pearson=joint.sampled)
    estimates, nullity = found.estimates.whole(), _nullity(found.estimates.whole())
    scale = estimates.scale if found.soundness.spare_rows else joint.scale
    root, idle = _root(estimates.working_cov, nullity)
    unused, spread, determined = estimates.null_space.unit == 0, 1.0, estimates.determined
    normal = found.soundness.regular and np.isfinite(root).all()
    if not (normal and (smooth or nullity == unused.sum())):
        root = np.diag(~unused) * scale.mean() / np.sqrt(estimates.n)
        idle, spread, determined = unused, _FIRST_SPREAD, ~estimates.without_errors()
    joint = dataclasses.replace(joint, bindings=bindings, scale=scale)
    centre, root = raveled(finite), estimates.jacobian @ root
    if len(finite) > 2:
        centre, root = host(_freed(*to_device((joint.space, finite, root))))
    return _with_scale(Whitened(joint, centre, root, idle, np.array(spread), determined))


def _of_custom(joint: Joint) -> Whitened:
    estimates, soundness, *_ = expanded(joint.bindings, joint.scale, None, pearson=joint.sampled)
    if not all(soundness) or _nullity(estimates):
        return from_scratch(joint)
    centre = host(_coordinates(to_device(joint.bindings)))
    root, idle = _root(estimates.working_cov, 0)
    joint = dataclasses.replace(joint, scale=estimates.scale)
    return _with_scale(Whitened(joint, centre, root, idle, np.ones(()), estimates.determined))


def from_scratch(joint: Joint) -> Whitened:
    """A custom model's own free coordinates, about its first parameters."""
    centre = host(_coordinates(to_device(joint.bindings.at(None))))
    root, idle = np.eye(len(centre)), np.zeros(len(centre), bool)
    determined = np.ones(sum(map(np.size, fitted(joint.bindings.start))), bool)
    return _with_scale(Whitened(joint, centre, root, idle, np.array(_FIRST_SPREAD), determined))


@jit
def _coordinates(bindings: Bindings) -> Array:
    density = bindings.density()
    return raveled(density.coordinates(density.start))


@jit
def _freed(space: Space, arrays: list[Any], moves: Array) -> tuple[Array, Array]:
    """The free forms of some arrays, and of columns of small moves in them."""
    centre, along = jax.linearize(
        lambda vector: raveled(space.unconstrain(unraveled(vector, arrays))),  # type: ignore[arg-type]
        raveled(arrays),
    )
    return centre, jax.vmap(along, 1, 1)(moves)


def _nullity(estimates: Estimates) -> int:
    basis, unit = estimates.null_space
    return int(basis.any(axis=1).sum() + (unit == 0).sum())


def _root(cov: Array, nullity: int) -> tuple[Array, Array]:
    """A root of a covariance, and which of its columns are 0."""
    unit = np.sqrt(np.maximum(np.nan_to_num(cov.diagonal()), 0))
    safe = np.where(unit > 0, unit, np.inf)
    variances, axes = np.linalg.eigh(np.nan_to_num(cov) / np.outer(safe, safe))
    idle, variances = np.arange(len(cov)) < nullity, np.maximum(variances, np.finfo(cov.dtype).eps)
    return unit[:, None] * axes * np.where(idle, 0, np.sqrt(variances))[None] + 0 * cov, idle


def _with_scale(start: Whitened) -> Whitened:
    """With coordinates for any sampled scale and strengths, and floats of one width."""
    joint, centre, root, idle, spread, determined = start
    if joint.sampled:
        count, (rows, columns) = joint.scale.size, root.shape
        centre, idle = np.append(centre, np.log(joint.scale)), np.append(idle, [False] * count)
        n = joint.bindings.likelihood.size(joint.bindings.data.weight)
        root = np.pad(root, (0, count))
        root[rows:, columns:] = np.eye(count) / np.sqrt(2 * n)
    if joint.effects is not None:  # They are far from normal.
        free, spread = first_strengths(joint.effects), spread / 2
        centre, idle = np.append(centre, free), np.append(idle, [False] * len(free))
        root = scipy.linalg.block_diag(root, np.eye(len(free)) * _FIRST_SPREAD)
    centre, root, spread = (np.asarray(a).astype(joint.scale.dtype) for a in (centre, root, spread))
    return Whitened(joint, centre, root, idle, spread, determined)
