"""A NumPyro model as a custom one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Bound, Model, Predictor, Solver
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import callables, is_traced, require
from jaxml._programs import jit
from jaxml._programs.staging import Staged, abstract, stage
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import frozen, host, static, take
from jaxml.constraints import Constraint
from jaxml.models._custom.constructor import custom
from jaxml.models._custom.staged import Forecast
from jaxml.models._custom.tables import Reader, split_steps

_DEPENDENT = (
    "The model's rows are not independent given its parameters: {}. Folds leave rows out one by "
    "one, so each row's density may use only its own x. "
)

Sites = dict[str, Any]


@frozen
class _Support(Constraint):
    """A constraint of NumPyro's, as its transform from free numbers."""

    transform: Any

    def constrain(self, free: jax.Array) -> jax.Array:
        return self.transform(free)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return self.transform.inv(value)

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return jnp.sum(self.transform.log_abs_det_jacobian(free, self.transform(free)))

    def check(self, name: str, value: Any) -> None:
        return None

    def shifted(self, value: jax.Array, change: jax.Array) -> jax.Array:
        free, step = jax.jvp(self.unconstrain, (value,), (change,))
        return self.constrain(free + step)


@dataclasses.dataclass(frozen=True)
class _Program:
    """The user's function, and the name of its observed site."""

    function: Callable[..., Any]
    observed: str

    def sites(self, x: Any, y: Any, params: Sites | None = None, key: Any = None) -> Sites:
        """One run's sample and parameter sites. Without `params`, each is at its prior's median."""
        from numpyro import handlers, infer, validation_enabled

        seeded = handlers.seed(self.function, fixed_key() if key is None else key)
        if params is None:
            start = infer.init_to_median(num_samples=101 if key is None else 1)
            given = handlers.substitute(seeded, substitute_fn=start)
        else:
            given = handlers.substitute(seeded, params)
        with validation_enabled(False), jax.numpy_rank_promotion("allow"):
            trace = handlers.trace(given).get_trace(x, y=y)
        if self.observed not in trace:
            raise ValueError(f"observed is {self.observed!r}, but the sites are {list(trace)}.")
        return {name: site for name, site in trace.items() if site["type"] in ("sample", "param")}

    def latent(self, sites: Sites) -> Sites:
        """Those that are parameters."""
        return {n: s for n, s in sites.items() if n != self.observed and not s.get("is_observed")}

    def values(self, x: Any, key: Any = None) -> Sites:
        """The parameters at their priors' medians or, given a key, a draw from those."""
        sites = self.latent(self.sites(x, None, key=key))
        return {name: jnp.asarray(site["value"]) for name, site in sites.items()}

    def transforms(self, x: Any, params: Sites) -> Sites:
        """From free numbers to each parameter's support."""
        from numpyro.distributions import biject_to, constraints

        found = {}
        for name, site in self.latent(self.sites(x, None, params)).items():
            given = site["kwargs"].get("constraint", constraints.real)
            if (support := site["fn"].support if site["type"] == "sample" else given).is_discrete:
                raise ValueError(f"The site {name!r} is discrete. Sum it out of the likelihood.")
            found[name] = biject_to(support)
        return found

    def log_prior(self, sites: Sites) -> jax.Array:
        """The density of every site but the observed one."""
        others = [s for n, s in sites.items() if s["type"] == "sample" and n != self.observed]
        return sum((_log_density(site, site["value"]).sum() for site in others), jnp.zeros(()))


def _log_density(site: Sites, value: Any) -> jax.Array:
    with jax.numpy_rank_promotion("allow"):
        return site["fn"].log_prob(value) * (1 if site.get("scale") is None else site["scale"])


def _loss(output: Forecast, y: Any) -> jax.Array:
    return -_log_density(output.rest, jnp.reshape(y, output.rest["fn"].shape())).sum()


@jit
def _call(function: Staged, *arguments: Any) -> Any:
    return function(*arguments)


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    return host(_call(*to_device((stage(function, *arguments), *arguments))))


@frozen
class FromNumPyro(Model):
    """See `from_numpyro`."""

    program: _Program = static()
    preprocess: Any = static()
    solver: Solver | None

    def learns(self, inputs: Inputs) -> bool:
        return any(step.learns for step in split_steps(self.preprocess)[0])

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        program, (steps, traced) = self.program, split_steps(self.preprocess)
        rows = Reader.learn(steps, inputs)[1]
        x = rows.x
        if traced is not None:
            x = jax.vmap(traced.apply, (None, 0))(traced.fit(x, rows.weight), x)
        if is_traced(x, rows.y):
            raise ValueError("from_numpyro checks a model on concrete rows. Call it outside jit.")
        some = np.flatnonzero(host(rows.weight))
        start, transforms = _checked(program, *take(host((x, rows.y)), some))
        blank = jax.tree.map(lambda a: np.zeros((1, *a.shape[1:]), a.dtype), x)

        def predict(params: Sites, row: Any) -> Forecast:
            site = program.sites(take(row, None), None, params)[program.observed]
            return Forecast(_mean(site["fn"]), {"fn": site["fn"], "scale": site["scale"]})

        return custom(
            lambda key: start,
            predict,
            _loss,
            log_prior=lambda params: program.log_prior(program.sites(blank, None, params)),
            constraints={
                f"params.{name}": _Support(each)
                for name, each in transforms.items()
                if not _is_identity(each)
            }
            or None,
            preprocess=self.preprocess,
            solver=self.solver,
        ).bind(inputs, init)


def _is_identity(transform: Any) -> bool:
    return type(getattr(transform, "base_transform", transform)).__name__ == "IdentityTransform"


def _mean(law: Any) -> jax.Array:
    """One row's mean, or a categorical's probabilities. NaN if NumPyro knows of neither."""
    from numpyro.distributions import CategoricalLogits, CategoricalProbs

    if isinstance(inner := getattr(law, "base_dist", law), CategoricalLogits | CategoricalProbs):
        return inner.probs.reshape(-1)
    try:
        return jnp.broadcast_to(law.mean, law.shape()).reshape(law.shape()[1:])
    except NotImplementedError:
        return jnp.full(law.shape()[1:], np.nan)


def _require_fixed_shapes(program: _Program, x: Any) -> None:
    """Raises if any site but the observed one grows with the rows."""

    def shapes(x: Any) -> Sites:
        sites = program.sites(x, None).items()
        others = {n: s for n, s in sites if n != program.observed}
        return {
            n: _log_density(s, s["value"]) if s.get("is_observed") else s["value"]
            for n, s in others.items()
        }

    try:
        alone, together = (stage(shapes, abstract(rows)).shape for rows in (take(x, np.s_[:1]), x))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            "The model needs the values in x, as in counting its groups, but it is run on one "
            f"traced row at a time. Give it such sizes by functools.partial. {error}"
        ) from error
    except TypeError as error:
        raise ValueError(
            f"function(x, y=None) failed: {error}. A table reaches it as a matrix, so to read "
            "columns by name, pass dict(table)."
        ) from error
    if grown := [name for name in together if name not in alone or alone[name] != together[name]]:
        raise ValueError(
            _DEPENDENT.format(f"the site {grown[0]!r} has a value for each row")
            + "Sample it in a plate of a fixed size, and index it by a column of x. A second "
            "likelihood must go into the observed site's distribution."
        )


def _same(a: Any, b: Any) -> bool:
    return np.size(a) == np.size(b) and np.allclose(np.ravel(a), np.ravel(b), 1e-3, 1e-3, True)


def _checked(program: _Program, x: Any, y: Any) -> tuple[Sites, Sites]:
    """The first parameters and their transforms, unless the rows show that they interact."""
    _require_fixed_shapes(program, x)

    def probe(x: Any, y: Any) -> Any:
        def densities(x: Any, y: Any, shown: Any) -> tuple[jax.Array, jax.Array]:
            sites = program.sites(x, shown, other)
            return _log_density(sites[program.observed], y).reshape(-1), program.log_prior(sites)

        first = take(x, np.s_[:1])
        start, other = program.values(first), program.values(first, jax.random.key(1))
        by_row = jax.vmap(lambda x, y: densities(take(x, None), y[None], None))(x, y)
        blank = program.log_prior(program.sites(jax.tree.map(jnp.zeros_like, first), None, other))
        supports = [program.transforms(first, each) for each in (start, other)]
        site = program.sites(x, y, start)[program.observed]
        with jax.numpy_rank_promotion("allow"):
            observed = site["value"], site["fn"].support(y)
        return start, supports, by_row, densities(x, y, y), blank, observed

    start, supports, by_row, whole, blank, (value, possible) = _run(probe, x, y)
    if not _same(value, y):
        raise ValueError(f"The site {program.observed!r} must have obs=y. Transform y beforehand.")
    require(possible, "y", y[..., 0] if y.ndim > possible.ndim else y, "be possible for its site")
    if not _same(by_row[0], whole[0]):
        raise ValueError(_DEPENDENT.format(f"the site {program.observed!r} mixes them").strip())
    if not (_same(np.append(by_row[1], blank), np.full(len(y) + 1, whole[1]))):
        raise ValueError(_DEPENDENT.format("a prior, or another site, uses the data").strip())
    for name, transform in supports[0].items():
        if not all(map(_same, jax.tree.leaves(transform), jax.tree.leaves(supports[1][name]))):
            raise ValueError(
                f"The support of the site {name!r} depends on another. Sample it on a fixed one, "
                "and rescale it."
            )
    return start, supports[0]


def from_numpyro(
    function: Callable[..., Any],
    observed: str = "y",
    *,
    preprocess: Any = None,
    solver: Solver | None = None,
) -> Model:
    """A NumPyro model, with its priors and constraints. It starts at the priors' medians.

    Its parameters are a dict by site. `jm.predict` gives the mean of the observed site.

    Args:
        function: `function(x, y=None)`, with the rows in a plate. They must be independent given
            the parameters, whose shapes may not depend on the rows.
        observed: The name of the site that observes `y`.
        preprocess: As for `models.custom`.
        solver: As for `models.custom`.
    """
    callables(function=function)
    return FromNumPyro(_Program(function, observed), preprocess, solver)
