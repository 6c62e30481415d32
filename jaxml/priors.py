"""Log-priors: functions from a pytree of parameters to a scalar, constants included.

A prior treats every element of every float leaf as independent, and ignores other leaves. `parts`
gives different parts of the pytree different priors. A hyperparameter is a scalar or broadcasts to
each leaf, and may be traced. Outside its support a prior is `-inf`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxml import likelihoods
from jaxml._input.checks import callables, is_traced, require_parameters
from jaxml._input.domains import FINITE, POSITIVE, as_array, broadcasts_to, no_nan
from jaxml._input.indexes import require_one_order

__all__ = [
    "Parts",
    "Prior",
    "beta",
    "dirichlet",
    "flat",
    "gamma",
    "half_cauchy",
    "half_normal",
    "laplace",
    "log_normal",
    "normal",
    "parts",
    "student_t",
]


def _is_parameter(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, float)


def _total(terms: list[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0]) if terms else jnp.asarray(0.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Prior:
    """One family's prior. A pytree whose leaves are the hyperparameters.

    Attributes:
        hyper: The family's parameters by name.
        family: Any log-likelihood `family(value, **hyper)`, or None for a flat prior.
    """

    hyper: dict[str, Any]
    family: Callable[..., jax.Array] | None = dataclasses.field(metadata={"static": True})

    def __call__(self, params: Any) -> jax.Array:
        """The log-density of all the float leaves of `params`."""
        require_parameters(params)
        if self.family is None:
            return _total([])
        terms = []
        for path, leaf in jax.tree.leaves_with_path(params):
            if not _is_parameter(leaf):
                continue
            name, shape = "params" + jax.tree_util.keystr(path), np.shape(leaf)
            no_nan(**{name: leaf})
            hyper = {key: _matched(key, value, name, leaf) for key, value in self.hyper.items()}
            if 0 not in shape:
                terms.append(self.family(leaf, **hyper).sum())
        return _total(terms)


def _matched(key: str, value: Any, name: str, leaf: Any) -> Any:
    """A hyperparameter in the leaf's precision. It may not repeat the leaf by broadcasting."""
    value, shape = as_array(value), np.shape(leaf)
    if not broadcasts_to(value.shape, shape):
        raise ValueError(f"{name} has shape {shape} but {key} has shape {value.shape}.")
    return value.astype(jnp.promote_types(jnp.result_type(leaf), jnp.float32))


def _prior(family: Callable[..., jax.Array], **hyper: Any) -> Prior:
    require_one_order(**hyper)
    for name, value in hyper.items():
        if not is_traced(value):
            (FINITE if name == "loc" else POSITIVE)(name, value)
    numbers = {k: v if isinstance(v, float) else as_array(v) * 1.0 for k, v in hyper.items()}
    return Prior(numbers, family)


def flat() -> Prior:
    """0 everywhere: no prior.

    Examples:
        >>> float(flat()({"w": jnp.ones(3)}))
        0.0
    """
    return Prior({}, None)


def normal(loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Prior:
    """`likelihoods.normal` on each element: an `l2` penalty of `1 / scale**2`.

    Args:
        loc: The mean.
        scale: The standard deviation.

    Examples:
        >>> round(float(normal(0, 1)({"w": jnp.ones(2)})), 4)
        -2.8379
    """
    return _prior(likelihoods.normal, loc=loc, scale=scale)


def laplace(loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Prior:
    """`likelihoods.laplace` on each element: an `l1` penalty of `1 / scale`.

    Args:
        loc: The median.
        scale: The mean absolute deviation.

    Examples:
        >>> float(laplace(scale=0.5)(jnp.array([1.0, -2.0])))
        -6.0
    """
    return _prior(likelihoods.laplace, loc=loc, scale=scale)


def student_t(loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, df: ArrayLike = 3.0) -> Prior:
    """`likelihoods.student_t` on each element.

    Args:
        loc: The median.
        scale: The width.
        df: Degrees of freedom. 1 gives the Cauchy prior.

    Examples:
        >>> round(float(student_t(df=1)(0.0)), 4)
        -1.1447
    """
    return _prior(likelihoods.student_t, loc=loc, scale=scale, df=df)


def half_cauchy(scale: ArrayLike = 1.0) -> Prior:
    """`likelihoods.half_cauchy` on each element, which must not be negative.

    Args:
        scale: The median.

    Examples:
        >>> round(float(half_cauchy()(1.0)), 4)
        -1.1447
    """
    return _prior(likelihoods.half_cauchy, scale=scale)


def half_normal(scale: ArrayLike = 1.0) -> Prior:
    """`likelihoods.half_normal` on each element, which must not be negative.

    Args:
        scale: The standard deviation of the normal that is folded.

    Examples:
        >>> float(half_normal()(-1.0))
        -inf
    """
    return _prior(likelihoods.half_normal, scale=scale)


def log_normal(loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Prior:
    """`likelihoods.log_normal` on each element, which must be positive.

    Args:
        loc: The mean of its logarithm.
        scale: The standard deviation of its logarithm.

    Examples:
        >>> round(float(log_normal()(1.0)), 4)
        -0.9189
    """
    return _prior(likelihoods.log_normal, loc=loc, scale=scale)


def gamma(shape: ArrayLike, rate: ArrayLike) -> Prior:
    """`likelihoods.gamma` on each element, which must not be negative.

    Args:
        shape: Positive. The mean is `shape / rate`.
        rate: The reciprocal of the scale.

    Examples:
        >>> round(float(gamma(2, 1)(1.0)), 4)
        -1.0
    """
    return _prior(likelihoods.gamma, shape=shape, rate=rate)


def beta(a: ArrayLike, b: ArrayLike) -> Prior:
    """`likelihoods.beta` on each element, which must lie between 0 and 1.

    Args:
        a: Positive. The mean is `a / (a + b)`.
        b: Positive.

    Examples:
        >>> round(float(beta(2, 2)(0.5)), 4)
        0.4055
    """
    return _prior(likelihoods.beta, a=a, b=b)


def dirichlet(concentration: ArrayLike) -> Prior:
    """`likelihoods.dirichlet` on the last axis of each leaf, which must sum to 1.

    Args:
        concentration: Positive: a scalar, or one per component.

    Examples:
        >>> round(float(dirichlet(1.0)(jnp.array([0.2, 0.3, 0.5]))), 4)
        0.6931
    """
    return _prior(likelihoods.dirichlet, concentration=concentration)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """The prior that `parts` returns. A pytree whose leaves are the hyperparameters.

    Attributes:
        named: Each name's prior.
        default: The prior of the leaves that no name matches, if there is one.
    """

    named: dict[str, Callable[[Any], jax.Array]]
    default: Callable[[Any], jax.Array] | None

    def __call__(self, params: Any) -> jax.Array:
        """The sum of each part's log-prior."""
        require_parameters(params)

        def dotted(path: Any) -> str:
            return jax.tree_util.keystr(path, simple=True, separator=".")

        def match(path: Any) -> str | None:
            names = [name for name in self.named if f".{dotted(path)}".endswith(f".{name}")]
            return max(names, key=len, default=None)

        pieces = jax.tree.leaves_with_path(
            params, is_leaf=lambda path, _: match(path) is not None, is_leaf_takes_path=True
        )
        if unused := sorted(set(self.named) - {match(path) for path, _ in pieces}):
            paths = [dotted(path) for path, _ in pieces]
            raise ValueError(f"The prior names {unused}, but the parts of params are {paths}.")
        terms = []
        for path, part in pieces:
            name = match(path)
            if name is None and not _is_parameter(part):
                continue
            prior = self.default if name is None else self.named[name]
            if prior is None:
                raise ValueError(
                    f"params has no prior for {dotted(path)!r}. Name it, or pass "
                    "default=priors.flat() to leave the rest free."
                )
            terms.append(jnp.asarray(prior(part)))
            if terms[-1].ndim:
                raise ValueError(
                    f"The prior for {dotted(path)!r} must be a scalar, but has shape "
                    f"{terms[-1].shape}."
                )
        return _total(terms)


def parts(
    named: Mapping[str, Callable[[Any], jax.Array]],
    default: Callable[[Any], jax.Array] | None = None,
) -> Parts:
    """Different priors for different parts of the parameters.

    A name is a dictionary key, an attribute or an index, or several joined by dots. It matches
    every part whose path ends with it, so `"bias"` covers the bias of each layer, and the longer
    `"layers.0.bias"` overrides it for one. A matched part is taken whole; nest `parts` to divide
    it. A name that matches nothing is an error.

    Args:
        named: For each name, a prior or any function from that part to a scalar.
        default: The prior of each remaining float leaf. Without it, none may remain.

    Examples:
        >>> prior = parts({"w": laplace(scale=0.5)}, default=flat())
        >>> float(prior({"w": jnp.array([1.0, -2.0]), "b": 100.0}))
        -6.0
    """

    def as_tree(name: str, prior: Any) -> Any:
        callables(**{f"The prior for {name!r}": prior})
        is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(prior))
        return jax.tree_util.Partial(prior) if is_leaf and not isinstance(prior, Prior) else prior

    trees = {str(name): as_tree(name, prior) for name, prior in named.items()}
    return Parts(trees, None if default is None else as_tree("default", default))
