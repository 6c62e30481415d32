"""The posterior density on an unconstrained space, for MCMC and variational inference."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._core.contracts import Model, Predictor
from jaxml._core.display import Table, Tabular, cell, path_name
from jaxml._core.user_losses import returned_scalar
from jaxml._data.inputs import Inputs
from jaxml._data.read_inputs import read_tree
from jaxml._input import tables
from jaxml._input.checks import is_traced, require_parameters
from jaxml._input.frames import is_raw
from jaxml._math.arrays import Array
from jaxml._math.special import HALF_LOG_TWO_PI
from jaxml._programs import jit
from jaxml._programs.staging import Staged, abstract, stage
from jaxml._runtime.copies import copied
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.params import split
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.snapshots import recalled, snapshot
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml._runtime.vmapped import leading
from jaxml.fitting import _training
from jaxml.inference._bindings import Bindings, bound_to, given_scale, require_posterior
from jaxml.inference._density import Theta, fitted, refilled
from jaxml.inference._weights import read_kind
from jaxml.models._custom.staged import BoundCustom, CustomPredictor
from jaxml.models._groups import all_in_float32
from jaxml.models._linear.predictor import LinearPredictor


class Scaled(NamedTuple):
    """A model's parameters and its noise scale, or their unconstrained forms."""

    params: Any
    scale: Any


class _Arguments(NamedTuple):
    """A copy of what `log_posterior` was given. Each call reads it again, in its own precision."""

    model: Model
    rows: tuple[Any, Any, Any, Any, Any]
    init: Any
    scale: Any
    weight_kind: str | None

    @contextlib.contextmanager
    def bound(self, params: Any = None) -> Iterator[tuple[Inputs, Bindings, Predictor]]:
        """Reads the rows, and binds the model with `params` or else with `init`."""
        float32 = functools.partial(all_in_float32, [self.model], self.init)
        with _training.reading(*self.rows, float32=float32) as inputs:
            kind, inputs = read_kind(self.weight_kind, inputs)
            params = self.init if params is None else params
            yield inputs, *bound_to(self.model, inputs, params, kind)


@dataclasses.dataclass(frozen=True)
class _Traced:
    """Stands among the arguments for an array of this rank that was traced."""

    rank: int


@frozen
class Posterior(Tabular):
    """The result of `jm.log_posterior`.

    A position is a pytree of unconstrained arrays. Get the first one from `unconstrain`.

    Attributes:
        samples_scale: Whether positions and parameters are `Scaled`, with a noise scale.
        traced: The arrays of the `arguments` that were traced. Only as leaves can they come out of
            `jax.jit` or `jax.vmap`.
    """

    arguments: Identical = static()
    samples_scale: bool = static()
    traced: tuple[jax.Array, ...] = ()

    def logdensity(self, position: Any) -> Array:
        """The log of likelihood x prior x Jacobian at one position, constants included."""
        with self._given.bound() as (inputs, bindings, _):
            theta, log_scale = self._read(position, bindings, inputs, batched=False)
            given, prior = self._given.scale, None
            if log_scale is not None and given is not None:
                prior = stage(lambda a: returned_scalar("scale", given(a), a.dtype), log_scale)
            known = given_scale(None if callable(given) else given, bindings, inputs)
            arrays = to_device((bindings, theta, log_scale, known, prior))
            return inputs.deliver(_logdensity(*arrays))

    def constrain(self, position: Any) -> Any:
        """The model's own parameters at a position, which may lead with axes of draws."""
        with self._given.bound() as (inputs, bindings, predictor):
            theta, log_scale = self._read(position, bindings, inputs, batched=True)
            params, scale = inputs.deliver(_constrain(*to_device((bindings, theta, log_scale))))
        params = predictor.unpack(params)
        return Scaled(params, scale) if self.samples_scale else params

    def unconstrain(self, params: Any) -> Any:
        """The position of some parameters, such as a fit's.

        If the scale is sampled and `params` is not `Scaled`, it is that of the residuals.
        """
        require_parameters(params)
        params, scale = params if isinstance(params, Scaled) else (params, None)
        with self._given.bound(copied(params)) as (inputs, bindings, predictor):
            scale = None if scale is None else given_scale(scale, bindings, inputs)
            theta, log_scale = inputs.deliver(_unconstrain(*to_device((bindings, scale))))
        position = _structured(theta, predictor)
        return Scaled(position, log_scale) if self.samples_scale else position

    def log_likelihood(self, params: Any) -> Array:
        """Each row's weighted log-likelihood, shape `(*draws, n)`, as ArviZ takes it.

        Args:
            params: As `constrain` gives them, which may lead with axes of draws.
        """
        require_parameters(params)
        if isinstance(params, Scaled) != self.samples_scale:
            form = "jm.Scaled(params, scale)" if self.samples_scale else "given without a scale"
            raise ValueError(f"params must be {form}, as constrain gives them.")
        params, scale = params if self.samples_scale else (params, self._given.scale)
        with self._given.bound() as (inputs, bindings, predictor):
            if bindings.likelihood.noise == "quasi":
                raise ValueError("This family's loss is a deviance, and gives no log-likelihood.")
            arrays = jax.tree.leaves(params, is_leaf=tables.is_array)
            if isinstance(predictor, CustomPredictor):
                arrays = split(params, inputs.precision.dtype)[0].free
            given = [*arrays, scale] if self.samples_scale else arrays
            wanted = self._shapes(bindings, constrained=True)
            leaves, lead = _with_shapes("params", given, wanted, inputs, batched=True)
            known = None if self.samples_scale else given_scale(scale, bindings, inputs)
            draws = [leaf.reshape(-1, *shape) for leaf, shape in zip(leaves, wanted, strict=True)]
            by_row = host(_by_row(*to_device((bindings, draws, known))))
            return inputs.deliver(by_row.reshape(*lead, -1))

    @property
    def _given(self) -> _Arguments:
        arguments, traced = self.arguments.value, iter(self.traced)
        if not self.traced:
            return arguments
        return jax.tree.map(lambda a: next(traced) if isinstance(a, _Traced) else a, arguments)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        if not self.traced:
            return ()
        first = next(a for a in jax.tree.leaves(self.arguments.value) if isinstance(a, _Traced))
        return leading(self.traced[0], first.rank)

    def _read(
        self, position: Any, bindings: Bindings, inputs: Inputs, batched: bool
    ) -> tuple[Theta, Array | None]:
        require_parameters(position, "position")
        given, wanted = jax.tree.leaves(position), self._shapes(bindings)
        leaves = _with_shapes("position", given, wanted, inputs, batched)[0]
        return (leaves[:-1], leaves[-1]) if self.samples_scale else (leaves, None)

    def _shapes(self, bindings: Bindings, constrained: bool = False) -> list[tuple[int, ...]]:
        arrays = _first.eval_shape(abstract(bindings))[constrained]
        return [a.shape for a in arrays] + [bindings.likelihood.scale_shape] * self.samples_scale

    def _table(self) -> Table:
        with self._given.bound() as (inputs, bindings, predictor):
            shapes = self._shapes(bindings)
        count = len(shapes) - self.samples_scale
        position = _structured(list(range(count)), predictor)
        position = Scaled(position, count) if self.samples_scale else position
        places = jax.tree.leaves_with_path(position)
        parts = [path_name(path, "position") for path, _ in places]
        size = sum(int(np.prod(shape)) for shape in shapes)
        title = f"Posterior: {size} unconstrained numbers; {inputs.n} rows"
        if predictor.kind == "logit" and predictor.classes:
            title += f"; positive class {cell(predictor.classes[-1])}"
        return Table(title, [("part", parts), ("shape", [shapes[i] for _, i in places])])


def _with_shapes(
    name: str, given: list[object], wanted: list[tuple[int, ...]], inputs: Inputs, batched: bool
) -> tuple[list[Array], tuple[int, ...]]:
    """Arrays of the wanted shapes as floats, and the axes of draws with which they all lead."""
    leaves = [tables.numbers(name, leaf) for leaf in given]
    shapes = [leaf.shape for leaf in leaves]
    lead = shapes[0][: len(shapes[0]) - len(wanted[0])] if shapes and batched else ()
    if shapes != [lead + shape for shape in wanted]:
        source = "unconstrain" if name == "position" else "constrain"
        raise ValueError(
            f"{name} must hold arrays of shapes {wanted}, but it holds {shapes}. Make one with "
            f"{source}."
        )
    return inputs.floats(copied(leaves)), lead


def _structured(theta: list[Any], predictor: Predictor) -> Any:
    if isinstance(predictor, CustomPredictor):
        return predictor.forward.skeleton.trainable(theta)
    return Coefficients._make([*theta, None][:2])


@jit
def _first(bindings: Bindings) -> tuple[Theta, Sequence[Array]]:
    """The first parameters' coordinates, and their fitted arrays."""
    density = bindings.density()
    return density.coordinates(density.start), fitted(density.start)


@jit
@exact_matmul
def _logdensity(
    bindings: Bindings, theta: Theta, log_scale: Array | None, known: Array, prior: Staged | None
) -> Array:
    density = bindings.density()
    scale = known if log_scale is None else jnp.exp(log_scale)
    value = density.log_likelihoods(density.losses(theta), scale).sum()
    value += density.log_prior(theta, scale)
    if prior is not None and log_scale is not None:
        value += prior(scale) + log_scale.sum()
    # A coordinate with no effect gets a density of its own, or a sampler would drift along it.
    for array, live in zip(theta, density.live(theta), strict=True):
        value -= jnp.sum(jnp.where(live, 0, array**2 / 2 + HALF_LOG_TWO_PI))
    return value + density.log_jacobian(theta)


@jit
@exact_matmul
def _by_row(bindings: Bindings, draws: list[Array], known: Array | None) -> Array:
    """Each draw holds the fitted arrays and then, unless it is `known`, the scale."""
    density = bindings.density()

    def of_draw(arrays: list[Array]) -> Array:
        *arrays, scale = arrays if known is None else (*arrays, known)
        params = refilled(density.start, arrays)
        local = density.at(params)
        return local.log_likelihoods(local.losses(local.coordinates(params)), scale)

    return jax.lax.map(of_draw, draws)


@jit
@exact_matmul
def _constrain(
    bindings: Bindings, theta: Theta, log_scale: Array | None
) -> tuple[Any, Array | None]:
    density = bindings.density()
    first = density.coordinates(density.start)
    draw: Callable[[Theta], Theta] = lambda theta: fitted(density.params(theta))  # noqa: E731
    for _ in range(theta[0].ndim - first[0].ndim):
        draw = jax.vmap(draw)
    return refilled(density.params(first), draw(theta)), jax.tree.map(jnp.exp, log_scale)


@jit
@exact_matmul
def _unconstrain(bindings: Bindings, scale: Array | None) -> tuple[Theta, Array | None]:
    density = bindings.density()
    theta = density.coordinates(density.start)
    if scale is None and density.likelihood.noise in ("normal", "gamma"):
        share = bindings.data.weight / density.n
        scale = jnp.sqrt(share @ density.pearson(theta, density.losses(theta)))
    return theta, jax.tree.map(jnp.log, scale)


@jit
def _start(start: Staged) -> Any:
    return start(fixed_key())


def log_posterior(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    weight: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
    scale: Any = None,
    init: Any = None,
    labelled: Any = None,
) -> Posterior:
    """The posterior of a model's parameters, as a density of unconstrained numbers.

    It includes the Jacobian of the constraints, so `logdensity` can go straight to BlackJAX.

    Args:
        model: A generalised linear model, a distribution, or a custom model whose loss is a
            negative log-likelihood or `losses.squared_error`.
        x: Features, as for `jm.fit`.
        y: Targets or class labels.
        weight: One per row.
        weight_kind: Needed for weights other than 0 and 1. `"frequency"` for repeats of a row, or
            `"precision"` for inverse variances or exposures.
        offset: Added to each row's raw output.
        scale: For least squares, the noise's standard deviation; for the gamma family, its
            coefficient of variation. A number fixes it, and a log-prior such as
            `priors.half_normal(1)` samples it. By default it is sampled, with prior `1 / scale`.
            A custom family needs a number, for which `loss / scale**2` is a negative
            log-likelihood.
        init: Parameters that supply a custom model's leaves that are not fitted.
        labelled: False for the rows whose `y` is unknown.

    Examples:
        >>> import jaxml as jm
        >>> posterior = log_posterior(jm.models.distribution(jm.likelihoods.poisson), [2, 4, 3])
        >>> position = posterior.unconstrain({"rate": 3.0})
        >>> round(float(jax.grad(posterior.logdensity)(position)["rate"]), 4)  # The Jacobian's.
        1.0
    """
    require_parameters(init, "init")
    arguments = _Arguments(model, (x, y, weight, offset, labelled), init, scale, weight_kind)
    with arguments.bound() as (inputs, bindings, predictor):
        require_posterior(bindings, scale)
        bound, noise = bindings.model, bindings.likelihood.noise
        if (family := bindings.family) is not None and family.couples_rows:
            raise ValueError(
                f"The {family.name} family couples its rows, or fits numbers that have no prior. "
                "Use jm.sample, or write the model and its priors with models.custom."
            )
        if scale is not None and not callable(scale):
            given_scale(scale := tables.numbers("scale", scale), bindings, inputs)
        elif callable(scale):
            shape = jax.ShapeDtypeStruct(bindings.likelihood.scale_shape, inputs.precision.dtype)
            scale = jax.tree_util.Partial(recalled, snapshot(scale, shape), scale)
        if init is None and isinstance(bound, BoundCustom) and bound.functions.guess is None:
            # The model that a predictor keeps has no `init` of its own.
            init = predictor.unpack(host(_start(to_device(bound.functions.start))))
        weight = None if weight is None else inputs.all_weight
        encoded = isinstance(predictor, LinearPredictor) and (is_raw(x) or predictor.features.steps)
        kept = predictor.model  # type: ignore[attr-defined]
        if getattr(kept, "reader", None) is not None:
            encoded, kept = True, dataclasses.replace(kept, reader=None)
        x = bindings.data.x if encoded else read_tree("x", x)
        rows = x, y, weight, inputs.offset, inputs.labelled
    sampled = noise != "fixed" and (scale is None or callable(scale))
    arguments = copied(_Arguments(kept, rows, init, scale, weight_kind))
    traced = tuple(filter(is_traced, jax.tree.leaves(arguments)))
    arguments = jax.tree.map(lambda a: _Traced(a.ndim) if is_traced(a) else a, arguments)
    return Posterior(Identical(arguments), sampled, traced)
