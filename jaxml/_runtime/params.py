"""Splits a user's parameters into the arrays to fit, the arrays to keep, and everything else."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input.checks import require_parameters
from jaxml._programs import nested
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.trees import frozen, is_float, is_plain, static

CHANGES_STATE = (
    "The network changes its own state as it runs, as BatchNorm and a dropout layer's random "
    "stream do, and that change would be lost. Use models.stateful, with the state apart from the "
    "parameters."
)


@frozen
class Parts:
    """The array leaves of some parameters: those that are fitted are `free`, the rest `fixed`.

    `state` is what preprocessing learnt.
    """

    free: list[Any]
    fixed: list[Any]
    state: Any = None


@frozen
class Carried:
    """Marks a model's state, none of which is fitted."""

    value: Any


def carried(state: Any) -> Carried:
    """A model's state, in which an integer is a counter, unless it is a module's Python setting."""
    counters = jax.tree.map(
        lambda a: np.array(a) if type(a) in (int, bool) else a, state, is_leaf=_is_module
    )
    return Carried(
        jax.tree.map(lambda a: np.array(a) if isinstance(a, np.generic) else a, counters)
    )


@frozen
class Skeleton:
    """The structure of some parameters, and their leaves that are not arrays.

    A random key is held as its raw data among the fixed arrays, and its kind among the `statics`.
    """

    structure: Any = static()
    roles: tuple[str, ...] = static()
    statics: tuple[Any, ...] = static()

    def join(self, parts: Parts) -> Any:
        """The parameters as the user wrote them."""
        fixed, statics = iter(parts.fixed), iter(self.statics)
        keys = (jax.random.wrap_key_data(data, impl=next(statics)) for data in fixed)
        pools = {"free": iter(parts.free), "fixed": fixed, "static": statics, "key": keys}
        return jax.tree.unflatten(self.structure, [next(pools[role]) for role in self.roles])

    def fits(self, params: Any) -> bool:
        """Whether other parameters differ from these in their arrays alone."""
        found = []
        jax.eval_shape(lambda: found.append(split(params, np.float32)[1]))
        return len({jax.tree.structure(each) for each in (self, *found)}) == 1

    def trainable(self, free: list[Any]) -> Any:
        """The user's structure with None for all that is not fitted, as Optax wants it."""
        pool = iter(free)
        leaves = [next(pool) if role == "free" else None for role in self.roles]
        return jax.tree.unflatten(self.structure, leaves)

    def running_statistics(self) -> list[int]:
        """The places of Linen's `batch_stats` among the leaves of the `Parts`."""
        arrays = [r for r in self.roles if r != "static"]
        places = iter(np.argsort(np.argsort([r != "free" for r in arrays], stable=True)).tolist())
        leaves = [None if role == "static" else next(places) for role in self.roles]
        marked = jax.tree.leaves_with_path(jax.tree.unflatten(self.structure, leaves))
        return [place for path, place in marked if _in_batch_stats(path)]

    def paths(self) -> list[Any]:
        """The key path of each array that is fitted."""
        marked = self.trainable([0] * self.roles.count("free"))
        return [path for path, _ in jax.tree.leaves_with_path(marked)]


def split(params: Any, dtype: Any) -> tuple[Parts, Skeleton]:
    """Takes parameters apart, and casts their float arrays to `dtype`.

    Float arrays are fitted, except for a network's state. So is a Python float, unless it is a
    setting of a callable module (a dropout rate).
    """
    require_parameters(params)
    for path, node in jax.tree.leaves_with_path(params, is_leaf=_is_module):
        if type(node) is int:
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is the Python integer {node}. Write {node}.0 "
                f"to fit it, or numpy.int64({node}) to keep it as it is."
            )
    settings = [callable(n) for n in jax.tree.leaves(params, callable) for _ in jax.tree.leaves(n)]
    states = [
        _is_state(node) or _in_batch_stats(path)
        for path, node in jax.tree.leaves_with_path(params, is_leaf=_is_state)
        for _ in jax.tree.leaves(node)
    ]
    pools: dict[str, list[Any]] = {"free": [], "fixed": [], "static": []}
    roles = []
    for leaf, setting, state in zip(jax.tree.leaves(params), settings, states, strict=True):
        if is_float(leaf) or (isinstance(leaf, float) and not setting):
            role, leaf = "fixed" if state else "free", jnp.asarray(_fresh(leaf), dtype)
        elif not isinstance(leaf, jax.Array | np.ndarray):
            role = "static"
        elif is_plain(leaf):
            role, leaf = "fixed", jnp.asarray(_fresh(leaf))
        else:
            pools["static"].append(jax.random.key_impl(leaf))
            role, leaf = "key", jax.random.key_data(leaf)
        roles.append(role)
        pools["fixed" if role == "key" else role].append(leaf)
    if not pools["free"]:
        raise ValueError("The parameters hold no floats, so there is nothing to fit.")
    skeleton = Skeleton(jax.tree.structure(params), tuple(roles), tuple(pools["static"]))
    return Parts(pools["free"], pools["fixed"]), skeleton


@contextlib.contextmanager
def unchanging(params: Any) -> Iterator[None]:
    """Refuses code that changes the parameters in place, or tries to, since that would be lost."""

    def leaves() -> list[Any]:
        return jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Carried))

    before, again = leaves(), leaves()  # Some pytrees make new leaves whenever they are flattened.
    carries = any(isinstance(leaf, Carried) for leaf in before)
    try:
        yield
    except Exception as error:
        # Equinox's BatchNorm asks for the name of the batch's axis.
        unbound = isinstance(error, NameError) and "axis name" in str(error) and not carries
        if unbound or "flax.ModifyScopeVariableError" in _ancestry(error):
            raise ValueError(CHANGES_STATE) from error
        raise
    after = leaves()
    if len(after) != len(before) or any(
        old is same and old is not new for old, same, new in zip(before, again, after, strict=True)
    ):
        raise ValueError(CHANGES_STATE)


def all_float32(init: Callable[[jax.Array], Any]) -> bool:
    """Whether `init(key)` asks for float32, and for nothing wider, even where float64 is on."""
    widths: set[int] = set()

    def note(key: jax.Array) -> None:
        floats = filter(is_float, jax.tree.leaves(init(key)))
        widths.update(a.dtype.itemsize for a in floats if not getattr(a, "weak_type", False))

    with jax.enable_x64(True), nested():
        jax.eval_shape(note, jax.eval_shape(fixed_key))
    return max(widths, default=8) <= 4


def with_floats_for_integers(params: Any) -> Any:
    """A start that was typed as whole numbers. Beside floats, an array of integers is kept."""
    no_floats = not any(is_float(a) or isinstance(a, float) for a in jax.tree.leaves(params))

    def convert(node: Any) -> Any:
        if type(node) is int:
            return float(node)
        whole = isinstance(node, jax.Array | np.ndarray | np.integer) and is_plain(node)
        return node * 1.0 if no_floats and whole and node.dtype.kind in "iu" else node

    return jax.tree.map(convert, params, is_leaf=_is_module)


def _ancestry(node: Any) -> set[str]:
    """Such as `flax.Param`. Neither Flax nor Equinox needs to be installed."""
    return {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(node).__mro__}


def is_network(node: Any) -> bool:
    """Whether a node is a module of Equinox's or Flax's."""
    return not _ancestry(node).isdisjoint({"equinox.Module", "flax.Module"})


def _is_module(node: Any) -> bool:
    return callable(node) or is_network(node)


def _is_state(node: Any) -> bool:
    """Whether a node holds running statistics or the like, which no gradient should change."""
    kinds = _ancestry(node)
    of_flax = "flax.Variable" in kinds and "flax.Param" not in kinds
    return of_flax or not kinds.isdisjoint({"equinox.State", "equinox.StateIndex", "jaxml.Carried"})


def _in_batch_stats(path: Any) -> bool:
    return any(getattr(step, "key", None) == "batch_stats" for step in path)


def _fresh(leaf: Any) -> Any:
    """A new object for JAX to convert; see `precision.to_device`."""
    return leaf.view() if isinstance(leaf, np.ndarray) else leaf
