"""Traces a function into a program of its operations, and the numbers that it closes over."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxml._programs import fingerprints, indices, jaxprs
from jaxml._programs.cache import nested
from jaxml._programs.closures import require_current_width
from jaxml._programs.guards import with_early_guards
from jaxml._programs.jaxprs import Atom, Operand


class Program:
    """A jaxpr that equals any other with the same operations and derivative rules.

    Attributes:
        jaxpr: Its operands are the constants and then the arguments' leaves. Pickling drops it.
        arguments: The shapes and dtypes at which it was traced.
        results: The structure of its results.
        constants: How many of its operands are constants.
        x64: Whether JAX's 64-bit mode was on.
        matmul: JAX's default precision of matrix products, as it was.
        has_variable_index: Whether it has an index that is not a constant.
    """

    def __init__(
        self, jaxpr: core.Jaxpr, arguments: tuple[Any, ...], results: Any, has_variable_index: bool
    ) -> None:
        self.jaxpr, self.arguments, self.results = jaxpr, arguments, results
        self.constants = len(jaxpr.invars) - len(jax.tree.leaves(arguments))
        self.has_variable_index = has_variable_index
        self.x64, self.matmul = jax.enable_x64.value, jax.default_matmul_precision.value
        self.key = fingerprints.describe(jaxpr), results, self.x64
        self.hash = hash(self.key)

    def __call__(self, *operands: Operand) -> Any:
        flat = jaxprs.as_function(self.jaxpr)(*self.cast(operands))
        return jax.tree.unflatten(self.results, flat)

    def cast(self, operands: Sequence[Operand]) -> list[Operand]:
        """Operands in the dtypes at which it was traced."""
        return list(map(_cast, operands, self.jaxpr.invars))

    @property
    def shape(self) -> Any:
        """The shapes and dtypes of the results."""
        avals: list[Any] = [var.aval for var in self.jaxpr.outvars]
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        return jax.tree.unflatten(self.results, shapes)

    @property
    def operations(self) -> list[str]:
        """The names of its outermost operations, other than casts."""
        names = [eqn.primitive.name for eqn in self.jaxpr.eqns]
        return [name for name in names if name != "convert_element_type"]

    def reads(self, position: int) -> bool:
        """Whether the argument leaf at this position leads to any result."""
        return self.jaxpr.invars[self.constants + position] in jaxprs.live(self.jaxpr)[1]

    @property
    def was_pickled(self) -> bool:
        """Whether it can no longer run, and can only be compared by its `checksum`."""
        return self.jaxpr is None

    @functools.cached_property
    def checksum(self) -> int:
        """A summary of the operations that is the same in another process."""
        return fingerprints.checksum(self.jaxpr)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and (self.hash, self.key) == (other.hash, other.key)

    def __getstate__(self) -> dict[str, object]:
        summary = dict.fromkeys(("checksum", "key", "hash"), self.checksum)
        kept = {name: getattr(self, name) for name in ("arguments", "x64", "matmul")}
        return {"jaxpr": None, **kept, **summary}

    def __deepcopy__(self, memo: object) -> "Program":
        return self


def trace(
    function: Callable[..., Any], arguments: tuple[Any, ...]
) -> tuple[list[Operand], Program]:
    """A function's constants, float literals included, and its program at abstract arguments."""
    with nested(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        # The lambda is new each time, which keeps JAX from reusing an earlier trace.
        closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
    require_current_width(closed, function)
    has_variable_index = indices.check_constants(closed)
    jaxpr = with_early_guards(jaxprs.rewritten(closed, _with_copied_constants)).jaxpr
    names, consts = list(jaxpr.constvars), list(map(_detached, closed.consts))

    def lift(atom: Atom) -> Atom:
        aval: Any = atom.aval
        if not isinstance(atom, core.Literal) or not jaxprs.has_dtype(aval, np.floating):
            return atom
        names.append(core.Var(aval))
        consts.append(np.asarray(atom.val, aval.dtype))
        return names[-1]

    eqns = [eqn.replace(invars=[lift(atom) for atom in eqn.invars]) for eqn in jaxpr.eqns]
    outvars = [lift(atom) for atom in jaxpr.outvars]
    lifted = jaxpr.replace(constvars=[], invars=names + list(jaxpr.invars))
    lifted = lifted.replace(eqns=eqns, outvars=outvars)
    with nested():
        return consts, Program(lifted, arguments, jax.tree.structure(shapes), has_variable_index)


def _detached(const: Operand) -> Operand:
    """A constant that shares nothing with an array that the user can change."""
    if isinstance(const, jax.core.Tracer) or jaxprs.has_dtype(const, jax.dtypes.extended):
        return const
    return np.asarray(const).view() if isinstance(const, jax.Array) else np.array(const)


def _with_copied_constants(eqn: core.JaxprEqn, parent: core.Jaxpr) -> core.JaxprEqn | None:
    """Copies the arrays that one of the user's own `jit`s closes over."""
    inner = eqn.params.get("jaxpr")
    consts = getattr(inner, "consts", ())
    if not any(isinstance(const, np.ndarray) for const in consts):
        return None
    inner = jaxprs.rewritten(inner, _with_copied_constants)
    inner = inner.replace(consts=list(map(_detached, consts)))
    return eqn.replace(params=eqn.params | {"jaxpr": inner})


def _cast(operand: Operand, var: Any) -> Operand:
    same = getattr(operand, "dtype", var.aval.dtype) == var.aval.dtype
    return operand if same else jax.lax.convert_element_type(operand, var.aval.dtype)
