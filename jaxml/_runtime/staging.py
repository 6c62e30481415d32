"""Turns a user's Python function into a pytree, so that `jit` can cache on what it computes.

`jit` knows a function by its identity. A fresh closure or Optax optimiser would then recompile,
and a function whose globals changed would run stale. Here the function is traced on every call.
The operations become the pytree's structure, and every number that it closed over becomes a leaf.
Two closures that differ only in numbers share one program and can be stacked into a batch.
"""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._programs import fingerprints, jit
from jaxml._programs.traces import Program, trace
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.trees import frozen, is_plain, static


@frozen
class Staged:
    """A traced function. Call it with arguments shaped like those it was staged with."""

    consts: list[Any]
    program: Program = static()

    def __call__(self, *args: Any) -> Any:
        return self.program(*self.consts, *jax.tree.leaves(args))

    @property
    def shape(self) -> Any:
        """The shapes and dtypes of the results."""
        return self.program.shape

    def digest(self) -> str:
        """A short name for the operations and, unless they are traced, the numbers."""
        numbers = [] if is_traced(self.consts) else _numbers(self.consts)
        return f"{zlib.crc32(repr((self.program.operations, numbers)).encode()):08x}"

    def has_numbers_of(self, other: "Staged") -> bool:
        """Whether the constants that are known agree, to the precision that any call keeps."""
        pairs = zip(self.consts, other.consts, strict=True)
        return all(is_traced(a, b) or _numbers([a]) == _numbers([b]) for a, b in pairs)

    def reads(self, position: int) -> bool:
        """Whether the argument leaf at this position leads to any result."""
        return self.program.reads(position)


@jit
def map_rows(function: Staged, *rows: Any) -> Any:
    """Applies a function of one row to each."""
    return jax.vmap(function)(*rows)


def abstract(tree: Any, drop: int = 0) -> Any:
    """The shapes and dtypes of a pytree, less `drop` leading axes."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[drop:], leaf.dtype), tree)


def abstract_key() -> Any:
    """The shape and dtype of the random keys that solvers use."""
    return jax.eval_shape(fixed_key)


def stage(function: Callable[..., Any], *args: Any) -> Staged:
    """Traces `function` at arguments with the shapes and dtypes of `args`.

    A constant index that is out of range is an error.
    """
    return Staged(*trace(function, abstract(args)))


def _numbers(consts: list[Any]) -> list[Any]:
    def narrow(array: Any) -> Any:
        with np.errstate(over="ignore"):
            return np.asarray(array).astype(np.float32) if is_plain(array) else array

    return [fingerprints.contents(narrow(const)) for const in consts]
