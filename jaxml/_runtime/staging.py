"""Turns a user's Python function into a pytree, so that `jit` can cache on what it computes.

`jit` knows a function by its identity. A fresh closure or Optax optimiser would then recompile,
and a function whose globals changed would run stale. Here the function is traced on every call.
The operations become the pytree's structure, and every number that it closed over becomes a leaf.
Two closures that differ only in numbers share one program and can be stacked into a batch.
"""

import zlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxml._checks import is_traced
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.trees import frozen, is_float, is_plain, static

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


class _Program:
    """A jaxpr that equals any other with the same operations and derivative rules."""

    def __init__(self, jaxpr: Any, results: Any) -> None:
        self.jaxpr, self.results = jaxpr, results
        rules: list[str] = []
        self.key: Hashable = (_describe(jaxpr, rules), results)
        if rules:
            # A custom rule is a Python closure that the forward operations do not show.
            self.key = (self.key, _describe(_derivative(jaxpr), []))
        self.hash = hash(self.key)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self.key == other.key


@frozen
class Staged:
    """A traced function. Call it with arguments shaped like those it was staged with."""

    consts: list[Any]
    program: _Program = static()

    def __call__(self, *args: Any) -> Any:
        flat = jax.core.eval_jaxpr(self.program.jaxpr, [], *self.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.program.results, flat)

    @property
    def shape(self) -> Any:
        """The shapes and dtypes of the results."""
        avals = [var.aval for var in self.program.jaxpr.outvars]
        return jax.tree.unflatten(self.program.results, abstract(avals))

    def digest(self) -> str:
        """A short name for the operations and, unless they are traced, the numbers."""
        numbers = [] if is_traced(self.consts) else [_contents(_narrow(c)) for c in self.consts]
        names = [eqn.primitive.name for eqn in self.program.jaxpr.eqns]
        operations = [name for name in names if name != "convert_element_type"]
        return f"{zlib.crc32(repr((operations, numbers)).encode()):08x}"

    def reads(self, position: int) -> bool:
        """Whether any operation takes the argument leaf at this position."""
        jaxpr = self.program.jaxpr
        operands = [var for eqn in jaxpr.eqns for var in eqn.invars] + list(jaxpr.outvars)
        return any(var is jaxpr.invars[len(self.consts) + position] for var in operands)


def abstract(tree: Any, drop: int = 0) -> Any:
    """The shapes and dtypes of a pytree, less `drop` leading axes."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[drop:], leaf.dtype), tree)


def abstract_key() -> Any:
    """The shape and dtype of the random keys that solvers use."""
    return jax.eval_shape(fixed_key)


def stage(function: Callable[..., Any], *args: Any) -> Staged:
    """Traces `function` at arguments with the shapes and dtypes of `args`."""
    # The lambda is new each time, which keeps JAX from reusing an earlier trace.
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*abstract(args))
    jaxpr = closed.jaxpr
    names = list(jaxpr.constvars)
    consts = [c if is_traced(c) or not is_plain(c) else np.asarray(c).view() for c in closed.consts]

    def lift(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or not is_float(atom.aval):
            return atom
        aval: Any = atom.aval
        names.append(core.Var(aval))
        consts.append(np.asarray(atom.val, aval.dtype))
        return names[-1]

    eqns = [eqn.replace(invars=[lift(atom) for atom in eqn.invars]) for eqn in jaxpr.eqns]
    outvars = [lift(atom) for atom in jaxpr.outvars]
    lifted = jaxpr.replace(constvars=[], invars=names + list(jaxpr.invars))
    lifted = lifted.replace(eqns=eqns, outvars=outvars)
    return Staged(consts, _Program(lifted, jax.tree.structure(shapes)))


def _describe(value: Any, rules: list[str]) -> Hashable:
    """A hashable account of a jaxpr or of one of its parameters. Notes custom rules in `rules`."""
    if isinstance(value, tuple | list):
        return tuple(_describe(item, rules) for item in value)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value
    jaxpr: Any = getattr(value, "jaxpr", value)
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, _contents(atom.val)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def operation(eqn: Any) -> Hashable:
        params = eqn.params
        if eqn.primitive.name in _CUSTOM_RULES:
            rules.append(eqn.primitive.name)
            params = {"call_jaxpr": params["call_jaxpr"]}
        options = tuple((key, _describe(param, rules)) for key, param in params.items())
        return eqn.primitive, options, tuple(map(name, [*eqn.invars, *eqn.outvars]))

    return (
        tuple(map(_contents, getattr(value, "consts", ()))),
        tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(map(operation, jaxpr.eqns)),
        tuple(map(name, jaxpr.outvars)),
    )


def _narrow(array: Any) -> Any:
    return np.asarray(array, np.float32) if is_float(array) else array


def _contents(array: Any) -> Hashable:
    if is_traced(array):
        return object()
    keyed = hasattr(array, "dtype") and not is_plain(array)
    return np.asarray(jax.random.key_data(array) if keyed else array).tobytes()


def _derivative(jaxpr: Any) -> Any:
    """The jaxpr of the reverse-mode derivative with respect to every float input."""

    def pull_back(*args: Any) -> Any:
        def total(floats: dict[int, jax.Array]) -> jax.Array:
            results = jax.core.eval_jaxpr(jaxpr, [], *(floats.get(*a) for a in enumerate(args)))
            return sum((jnp.sum(r) for r in results if is_float(r)), jnp.zeros(()))

        return jax.grad(total)({i: arg for i, arg in enumerate(args) if is_float(arg)})

    try:
        return jax.make_jaxpr(pull_back)(*abstract([var.aval for var in jaxpr.invars]))
    except ValueError:  # A `while_loop` has no reverse mode, so no rule in it can matter.
        return None
