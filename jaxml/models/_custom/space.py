"""Gives each of a custom model's parameters its constraint."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxml._runtime.params import Skeleton, is_network
from jaxml._runtime.trees import frozen
from jaxml.constraints import Constraint, Real

Named = dict[str, Constraint]

# Stands before a path, so that a name which starts with it matches from the root only.
_ROOT = "params"


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_constraint(node: Any) -> bool:
    return isinstance(node, Constraint)


def _stands_for_one(node: Any) -> bool:
    """Whether a node is meant as a constraint. Another library's may be a pytree with no leaves."""
    if node is None or isinstance(node, Mapping | tuple | list) or is_network(node):
        return False
    leaves = jax.tree.leaves(node, _is_constraint)
    if not leaves:  # Unless it is shaped like the parameters, with None for each.
        return not jax.tree.leaves(node, lambda child: child is None)
    return _is_constraint(node) or not any(map(_is_constraint, leaves))


def named(constraints: Any) -> Named:
    """Reads the `constraints=` option: one constraint, a dict of them by name, or a pytree."""
    found = {}
    root = [] if isinstance(constraints, Mapping) else [_ROOT]
    for path, node in jax.tree.leaves_with_path(constraints, _stands_for_one):
        if not isinstance(node, Constraint):
            hint = " Call it." if inspect.isfunction(node) else ""
            raise ValueError(
                f"constraints{jax.tree_util.keystr(path)} must come from jaxml.constraints, such "
                f"as constraints.positive(), but it is {node!r:.60}.{hint}"
            )
        found[".".join(root + [_dotted(path)] * bool(path))] = node
    return found


@frozen
class Space:
    """One constraint for each array that is fitted."""

    each: list[Constraint]

    @staticmethod
    def of(constraints: Named, skeleton: Skeleton) -> "Space":
        """Matches names as `priors.parts` does. The innermost, longest name wins."""
        each, used = [], set()
        for path in skeleton.paths():
            matches = [
                name
                for depth in range(len(path) + 1)
                for name in sorted(constraints, key=len)
                if f".{_ROOT}.{_dotted(path[:depth])}".rstrip(".").endswith(f".{name}")
            ]
            used.update(matches)
            each.append(constraints[matches[-1]] if matches else Real())
        if unused := sorted(set(constraints) - used):
            paths = [_dotted(path) for path in skeleton.paths()]
            raise ValueError(f"constraints names {unused}, but the fitted parameters are {paths}.")
        return Space(each)

    @property
    def constrained(self) -> list[bool]:
        """Which arrays have a constraint."""
        return [not isinstance(constraint, Real) for constraint in self.each]

    def constrain(self, theta: list[jax.Array]) -> list[jax.Array]:
        return [c.constrain(free) for c, free in zip(self.each, theta, strict=True)]

    def unconstrain(self, values: list[jax.Array]) -> list[jax.Array]:
        return [c.unconstrain(value) for c, value in zip(self.each, values, strict=True)]

    def log_jacobian(self, theta: list[jax.Array]) -> jax.Array:
        return jnp.stack([c.log_jacobian(a) for c, a in zip(self.each, theta, strict=True)]).sum()

    def check(self, values: list[Any], skeleton: Skeleton) -> None:
        """Raises for a wrong shape, or a concrete value outside its set."""
        for constraint, value, path in zip(self.each, values, skeleton.paths(), strict=True):
            with jax.numpy_rank_promotion("allow"):
                constraint.check("params" + jax.tree_util.keystr(path), value)
