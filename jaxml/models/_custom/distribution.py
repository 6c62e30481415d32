"""A distribution of the rows of `x`, as a model with no targets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml import likelihoods
from jaxml._core.contracts import Bound, Model, Predictor, Solution, Solver
from jaxml._core.status import Status
from jaxml._data import classes as _classes
from jaxml._data.inputs import Inputs, column
from jaxml._data.reading import trials_of
from jaxml._data.rows import Data
from jaxml._input import domains, tables
from jaxml._input.checks import is_traced
from jaxml._input.indexes import RowLabels, require_one_order, row_labels
from jaxml._math.arrays import namespace
from jaxml._programs.staging import abstract
from jaxml._runtime.snapshots import Snapshots
from jaxml._runtime.trees import frozen, host, static
from jaxml.models._custom.constructor import Custom, custom
from jaxml.models._custom.recipes import RECIPES, Params
from jaxml.models._custom.staged import CustomPredictor
from jaxml.solvers._coordinate import Coordinate
from jaxml.solvers._generic import OneByOne


@frozen
class _ClosedForm(OneByOne):
    """For a problem that starts at its optimum, if it has one."""

    def fit(self, model: Bound, data: Data, groups: Any, key: jax.Array) -> Solution:
        problem = model.problem(data, key)
        value = problem.objective(problem.start, data.masked())
        status = jnp.where(jnp.isfinite(value), jnp.int32(0), jnp.int32(Status.NO_OPTIMUM))
        return Solution(problem.params(problem.start), status, jnp.int32(0), value)


@dataclasses.dataclass(frozen=True, eq=False)
class _LogDensity:
    """One row's log-density. Unlike a closure, it pickles."""

    name: str
    known: Params

    def __call__(self, params: Params, y: jax.Array) -> jax.Array:
        return RECIPES[self.name].log_density(y, **params, **self.known)


def _negated(output: jax.Array, y: None) -> jax.Array:
    return -output


@frozen
class Distribution(Model):
    """See `distribution`. `labels` are classes other than the positions 0, 1, ...

    `index` is that of `trials`, and `snapshots` are as in `FunctionModel`.
    """

    fixed: Params
    name: str = static()
    log_prior: Callable[[Any], Any] | None = static()
    size: int | None = static()
    labels: _classes.Classes | None = static()
    index: RowLabels | None = static(default=None, repr=False)
    snapshots: Snapshots = dataclasses.field(default_factory=dict, repr=False)

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        if inputs.raw_y is not None or inputs.offset is not None:
            raise ValueError("A distribution takes its sample as x, and no y or offset.")
        model = self._sized(inputs)
        rows = model.read(inputs)
        bound, data, inner = model._custom(rows).bind(rows, init)
        return bound, data, model._predictor(inner)

    def restored(self, rows: Inputs, kind: Any, classes: Any) -> tuple[CustomPredictor, Any]:
        """As for a `FunctionModel`, given rows that have been `read`."""
        inner, parts = self._custom(rows).restored(rows, kind, None)
        return self._predictor(inner), parts

    def _predictor(self, inner: Any) -> CustomPredictor:
        # The inner model's closures would not pickle.
        model = dataclasses.replace(self, snapshots=inner.model.snapshots)
        classes = model.labels or (model.size and tuple(range(model.size))) or None
        return _Predictor(inner.forward, inner.traces, "mean", classes, inner.row, model)

    def read(self, inputs: Inputs, fitting: bool = True) -> Inputs:
        """The inputs with `x` checked, and in the shape that the family takes."""
        recipe = RECIPES[self.name]
        y = inputs.matrix if recipe.rank else column("The sample", inputs.matrix)
        support = domains.labels_below(self.size) if self.size else recipe.support
        ignored = (inputs.weight == 0).reshape(-1, *[1] * recipe.rank) | (not fitting)
        inputs.require(support.contains(y) | ignored, "The sample", y, support.rule)
        if self.name == "dirichlet":
            total = y.sum(axis=1)
            ok = (abs(total - 1) <= 1e-3) | (inputs.weight == 0)
            inputs.require(ok, "The sample", total, "have rows that sum to 1")
        if self.name == "binomial":
            trials = trials_of(self.fixed["trials"], self.index, inputs)
            inputs.require((y <= trials) | ignored, "The sample", y, "not exceed trials")
            y = namespace(y, trials).stack([y, trials + 0 * y], axis=1)
        return inputs.isolated(x=y)

    def _sized(self, inputs: Inputs) -> "Distribution":
        if self.name != "categorical" or self.size is not None:
            return self
        if is_traced(inputs.matrix):
            raise ValueError("The sample is traced, so its classes are unknown. Give classes=.")
        size = max(2, int(np.max(inputs.matrix)) + 1)
        if size > max(inputs.n, 10_000):
            raise ValueError(
                f"The sample holds the position {size - 1}. Give its labels as classes=."
            )
        return dataclasses.replace(self, size=size)

    @property
    def constraints(self) -> dict[str, Any]:
        """Those of the parameters that are fitted."""
        return {
            k: rule for k, rule in RECIPES[self.name].constraints.items() if k not in self.fixed
        }

    def _custom(self, rows: Inputs) -> Custom:
        recipe, size = RECIPES[self.name], self.size
        known = rows.floats({k: v for k, v in self.fixed.items() if k != "trials"})
        free = self.constraints
        exact = recipe.exact and self.log_prior is None

        def guess(y: jax.Array, weight: jax.Array) -> Params:
            found = recipe.guess(y, weight / weight.sum(), known | {"classes": size})
            return {k: found[k] if exact else _inside(k, found[k], y.dtype) for k in free}

        shapes = jax.eval_shape(guess, *abstract((rows.x, rows.weight)))
        solver: Solver | None = Coordinate() if self.name == "laplace" else None
        model: Any = custom(
            lambda key: jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes),
            _LogDensity(self.name, known),
            _negated,
            log_prior=self.log_prior,
            constraints=free,
            solver=_ClosedForm() if exact else solver,
        )
        return dataclasses.replace(model, guess=guess, snapshots=self.snapshots)


def _inside(name: str, value: Any, dtype: Any) -> jax.Array:
    """A guess moved off the edge of its constraint, where a solver could not start."""
    value = jnp.asarray(value, dtype)
    if name.startswith("probabilit"):
        return 0.99 * value + 0.01 / (len(value) if value.ndim else 2)
    if name == "cov":
        return value + jnp.diag(jnp.where(jnp.diag(value) > 0, jnp.diag(value) / 100, 1))
    return value if name == "loc" else jnp.where((value > 0) & (value < jnp.inf), value, 1)


@frozen
class _Predictor(CustomPredictor):
    def predict(self, params: Any, inputs: Inputs) -> jax.Array:
        assert isinstance(self.model, Distribution)
        return super().predict(params, self.model.read(inputs, fitting=False))


def distribution(
    family: Callable[..., jax.Array] | str,
    *,
    log_prior: Callable[[Any], Any] | None = None,
    classes: Any = None,
    **fixed: Any,
) -> Model:
    """One distribution for all rows of `x`. `jm.predict` gives new rows' log-densities.

    The parameters are a dict, named as the likelihood's arguments are. But logits and logarithms
    give way to the quantities that priors are stated in: a Bernoulli's or binomial's `probability`,
    a categorical's `probabilities`, a Poisson's `rate` and a negative binomial's `mean`.

    Args:
        family: A function of `jaxml.likelihoods`, or its name.
        log_prior: A function of the dict of the parameters that are fitted.
        classes: A categorical's number of classes, if the sample does not hold the last.
        **fixed: Parameters that are known. A binomial needs `trials`: a number, or one per row.

    Examples:
        >>> import jaxml as jm
        >>> coin = distribution(likelihoods.bernoulli, log_prior=jm.priors.beta(2, 2))
        >>> float(jm.fit(coin, [1, 1, 1]).params["probability"].round(6))
        0.8
    """
    name = next((n for n in RECIPES if family in (n, getattr(likelihoods, n))), None)
    if name is None:
        raise ValueError(
            f"family must be one of {list(RECIPES)} from jaxml.likelihoods, but it is "
            f"{family!r:.60}. For a mixture or any other, use models.custom with constraints."
        )
    rules = RECIPES[name].constraints
    allowed = [*rules, *["trials"] * (name == "binomial")]
    if unknown := sorted(set(fixed) - set(allowed)):
        raise ValueError(f"{name} has the parameters {allowed}, and not {unknown}.")
    if name == "binomial" and "trials" not in fixed:
        raise ValueError("trials is missing, and a binomial needs it.")
    if set(rules) <= set(fixed):
        raise ValueError(f"All of {list(rules)} are fixed, so there is nothing to fit.")
    require_one_order(**fixed)
    index = row_labels(fixed.get("trials"))
    fixed = {key: host(tables.numbers(key, value)) * 1.0 for key, value in fixed.items()}
    for key, value in fixed.items():
        domains.FINITE(key, value)
        if key in rules:
            if value.ndim and not RECIPES[name].rank:
                raise ValueError(f"{key} must be one number, but it has shape {value.shape}.")
            rules[key].check(key, value)
    labels = _classes.declared(classes)
    if labels is not None and name != "categorical" and (name, len(labels)) != ("bernoulli", 2):
        raise ValueError(f"A {name} distribution cannot have the classes {labels}.")
    size = None if labels is None else len(labels)
    positions = labels == tuple(range(size or 0))
    return Distribution(fixed, name, log_prior, size, None if positions else labels, index)
