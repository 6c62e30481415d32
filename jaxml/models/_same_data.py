"""Tells whether two candidates take the same data, even when those are traced."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._runtime.trees import host, signature


def same_arrays(a: Any, b: Any) -> bool:
    """Whether two pytrees are known to hold the same values. A tracer equals only itself."""

    def same(p: Any, q: Any) -> bool:
        if p is q or is_traced(p, q):
            return p is q
        p, q = map(np.asarray, host((p, q)))
        if p.dtype != q.dtype or p.shape != q.shape:
            return False
        views = p.__array_interface__ == q.__array_interface__
        return views or (np.array_equal(p, q) if p.ndim else p.tobytes() == q.tobytes())

    (ours, structure), (theirs, other) = map(jax.tree.flatten, (a, b))
    return (structure,) == (other,) and all(map(same, ours, theirs))


class Reading:
    """The data as one candidate takes them.

    Tracers have no values to compare, and each candidate makes its own, if only by casting `y`.
    They are equal if the same operations made them from the same arrays.
    """

    def __init__(self, data: Data, read_again: Callable[[], Data]) -> None:
        self.data, self.read_again = data, read_again

    def matches(self, other: "Reading") -> bool:
        if same_arrays(self.data, other.data):
            return True
        if not is_traced(self.data) or signature(self.data) != signature(other.data):
            return False
        pairs = zip(*map(jax.tree.leaves, (self.data, other.data)), strict=True)
        if not all((is_traced(p) and is_traced(q)) or same_arrays(p, q) for p, q in pairs):
            return False
        ours, theirs = self.derivation, other.derivation
        if ours is None or theirs is None:
            return False
        return ours[0] == theirs[0] and same_arrays(ours[1], theirs[1])

    @functools.cached_property
    def derivation(self) -> tuple[list[Any], list[Any]] | None:
        """The operations that make the traced leaves and the arrays that they read, if known."""
        traced = [is_traced(leaf) for leaf in jax.tree.leaves(self.data)]

        def leaves() -> list[Any]:
            again = zip(jax.tree.leaves(self.read_again()), traced, strict=True)
            return [leaf for leaf, wanted in again if wanted]

        try:
            closed = jax.make_jaxpr(leaves)()
        except jax.errors.JAXTypeError:  # The user's function needs values, as `grad` allows.
            return None
        consts = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
        makers = {var: eqn for eqn in closed.jaxpr.eqns for var in eqn.outvars}
        steps: list[Any] = []
        arrays: list[Any] = []
        numbers: dict[Any, int] = {}

        def number(atom: Any) -> int:
            if isinstance(atom, core.Literal) or atom in consts:
                arrays.append(atom.val if isinstance(atom, core.Literal) else consts[atom])
                steps.append(atom.aval)
                return len(steps)
            if atom not in numbers:
                eqn = makers[atom]
                operands = list(map(number, eqn.invars))
                steps.append((eqn.primitive, eqn.params, operands, eqn.outvars.index(atom)))
                numbers[atom] = len(steps)
            return numbers[atom]

        return [list(map(number, closed.jaxpr.outvars)), steps], arrays
