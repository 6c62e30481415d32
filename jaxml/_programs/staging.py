"""Turns a user's Python function into a pytree, so that `jit` can cache on what it computes.

`jit` knows a function by its identity. A fresh closure or Optax optimiser would then recompile,
and a function whose globals changed would run stale. Here the function is traced on every call.
The operations become the pytree's structure, and every number that it closed over becomes a leaf.
Two closures that differ only in numbers share one program and can be stacked into a batch.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxml._input.checks import is_traced
from jaxml._programs import fingerprints, indices, jaxprs
from jaxml._programs.cache import jit, nested
from jaxml._programs.closures import require_current_width
from jaxml._programs.guards import with_early_guards
from jaxml._programs.jaxprs import Atom, Operand


class Program:
    """A jaxpr that equals any other with the same operations and derivative rules.

    Attributes:
        jaxpr: Its operands are the constants and then the arguments' leaves.
        arguments: The shapes and dtypes at which it was traced.
        results: The structure of its results.
        x64: Whether JAX's 64-bit mode was on.
        matmul: JAX's default precision of matrix products, as it was.
        has_variable_index: Whether it has an index that is not a constant.
        was_pickled: Whether it has lost its jaxpr so, and can only be compared by its `checksum`.
    """

    was_pickled = False

    def __init__(
        self, jaxpr: core.Jaxpr, arguments: tuple[Any, ...], results: Any, has_variable_index: bool
    ) -> None:
        self.jaxpr, self.arguments, self.results = jaxpr, arguments, results
        self.has_variable_index = has_variable_index
        self.x64, self.matmul = jax.enable_x64.value, jax.default_matmul_precision.value
        self.key = fingerprints.describe(jaxpr), results, self.x64
        self.hash = hash(self.key)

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
        return {"was_pickled": True, **kept, **summary}

    def __deepcopy__(self, memo: object) -> "Program":
        return self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """A traced function. Call it with arguments shaped like those it was staged with."""

    consts: list[Operand]
    program: Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        flat = jaxprs.as_function(self.program.jaxpr)(*self.operands(*args))
        return jax.tree.unflatten(self.program.results, flat)

    def operands(self, *args: Any) -> list[Operand]:
        """The constants and the arguments, as the jaxpr takes them."""
        return list(map(_cast, [*self.consts, *jax.tree.leaves(args)], self.program.jaxpr.invars))

    @property
    def shape(self) -> Any:
        """The shapes and dtypes of the results."""
        avals = [var.aval for var in self.program.jaxpr.outvars]
        return jax.tree.unflatten(self.program.results, abstract(avals))

    def digest(self) -> str:
        """A short name for the operations and, unless they are traced, the numbers."""
        numbers = [] if is_traced(self.consts) else list(map(_narrowed, self.consts))
        names = [eqn.primitive.name for eqn in self.program.jaxpr.eqns]
        operations = [name for name in names if name != "convert_element_type"]
        return f"{zlib.crc32(repr((operations, numbers)).encode()):08x}"

    def has_numbers_of(self, other: "Staged") -> bool:
        """Whether the constants that are known agree, to the precision that any call keeps."""
        pairs = zip(self.consts, other.consts, strict=True)
        return all(is_traced(a, b) or _narrowed(a) == _narrowed(b) for a, b in pairs)

    def reads(self, position: int) -> bool:
        """Whether the argument leaf at this position leads to any result."""
        jaxpr = self.program.jaxpr
        return jaxpr.invars[len(self.consts) + position] in jaxprs.live(jaxpr)[1]


@jit
def map_rows(function: Staged, *rows: Any) -> Any:
    """Applies a function of one row to each."""
    return jax.vmap(function)(*rows)


def abstract(tree: Any, drop: int = 0) -> Any:
    """The shapes and dtypes of a pytree, less `drop` leading axes."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[drop:], leaf.dtype), tree)


def stage(function: Callable[..., Any], *args: Any, weak: bool = False) -> Staged:
    """Traces `function` at arguments with the shapes and dtypes of `args`.

    They are `weak` in type if they stand for Python's numbers. A constant index that is out of
    range is an error.
    """
    arguments = jax.tree.map(lambda leaf: leaf.update(weak_type=weak), abstract(args))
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
        program = Program(lifted, arguments, jax.tree.structure(shapes), has_variable_index)
    return Staged(consts, program)


def _detached(const: Operand) -> Operand:
    """A constant that shares nothing with an array that the user can change."""
    if is_traced(const) or jaxprs.has_dtype(const, jax.dtypes.extended):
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


def _narrowed(const: Operand) -> Hashable:
    """The bytes of a constant's numbers in float32."""
    is_key = jaxprs.has_dtype(const, jax.dtypes.extended)
    with np.errstate(over="ignore"):
        return fingerprints.contents(const if is_key else np.asarray(const).astype(np.float32))


def _cast(operand: Operand, var: Any) -> Operand:
    same = getattr(operand, "dtype", var.aval.dtype) == var.aval.dtype
    return operand if same else jax.lax.convert_element_type(operand, var.aval.dtype)
