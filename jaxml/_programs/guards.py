"""Guards a program's operations against three things that JAX would do to them.

- On a CPU, jaxlib hands a batch of factorisations to XLA's threads, from one of those threads, and
  waits. As many batches as there are cores then wait for each other for ever. A guarded batch is a
  loop over single matrices, which use no other thread.
- When it differentiates a loop, JAX inlines each `custom_jvp` function in it and forgets its
  rule, so that a second derivative is wrong. A guarded function keeps its rule.
- A key gives unrelated draws in float32 and in float64. Guarded draws agree to float32's precision.

A guard is a primitive that holds the one operation. Its derivative, its transpose and its batch are
those of the operation, guarded in turn, so it outlasts any transformation by the caller.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.lax import linalg

from jaxml._programs import draws, jaxprs

# Each with the rank of its first operand, when that is not batched.
_FACTORISATIONS = dict.fromkeys(
    [
        linalg.cholesky_p,
        linalg.eig_p,
        linalg.eigh_p,
        linalg.hessenberg_p,
        linalg.householder_product_p,
        linalg.lu_p,
        linalg.ormqr_p,
        linalg.qr_p,
        linalg.schur_p,
        linalg.svd_p,
        linalg.triangular_solve_p,
        linalg.tridiagonal_p,
    ],
    2,
) | {linalg.tridiagonal_solve_p: 1}


def needs_guard(eqn: Any, final: bool) -> bool:
    """Whether an equation is at risk. A `final` one will not be batched or differentiated again."""
    if eqn.primitive in _FACTORISATIONS:
        return not final or bool(_batch_shape(eqn))
    if eqn.primitive.name in jaxprs.CUSTOM_RULES:
        return not final and not eqn.effects
    return draws.is_wide(eqn)


def guarded(function: Callable[..., Any], final: bool = False) -> Callable[..., Any]:
    """The same function of arrays, with a guard on each operation that is at risk."""
    return jaxprs.rewriting(function, _guarding(lambda eqn: needs_guard(eqn, final)))


def with_early_guards(traced: Any) -> Any:
    """A user's closed jaxpr, guarded against the derivatives and batches that solvers take."""
    of_rules = _guarding(lambda eqn: eqn.primitive.name in jaxprs.CUSTOM_RULES and not eqn.effects)
    of_integers = _guarding(draws.is_wide_randint)

    def in_loops(eqn: Any, parent: Any) -> Any:
        if eqn.primitive.name not in ("scan", "while"):
            return eqn if eqn.primitive is _guard_p else None
        params = {name: jaxprs.rewritten(param, of_rules) for name, param in eqn.params.items()}
        return eqn.replace(params=params)

    return jaxprs.rewritten(jaxprs.rewritten(traced, in_loops), of_integers)


def _guarding(at_risk: Callable[[Any], bool]) -> jaxprs.Rule:
    def guard(eqn: Any, parent: Any) -> Any:
        if eqn.primitive is _guard_p or eqn.params.get("name") == draws.VERBATIM:
            return eqn
        if at_risk(eqn):
            return eqn.replace(primitive=_guard_p, params={"jaxpr": jaxprs.alone(eqn, parent)})
        return None

    return guard


def _batch_shape(eqn: Any) -> tuple[int, ...]:
    return eqn.invars[0].aval.shape[: -_FACTORISATIONS[eqn.primitive]]


def _run(*args: Any, jaxpr: Any, on_cpu: bool = False) -> Sequence[Any]:
    (eqn,), plain = jaxpr.eqns, jaxprs.as_function(jaxpr)
    if eqn.primitive.name in jaxprs.CUSTOM_RULES:
        return guarded(core.jaxpr_as_fun(eqn.params["call_jaxpr"]), final=True)(*args)
    if eqn.primitive.name == "random_bits":
        return draws.bits(eqn, args, plain(*args))
    if eqn.primitive.name == "random_gamma":
        return [draws.gamma(eqn, args, *plain(*args))]
    if draws.is_wide_randint(eqn):
        return [draws.integers(args, *plain(*args))]
    if not (on_cpu and (batch := _batch_shape(eqn))):
        return plain(*args)
    flat = [a.reshape(math.prod(batch), *a.shape[len(batch) :]) for a in args]
    results = jax.lax.map(lambda one: jax.tree.leaves(eqn.primitive.bind(*one, **eqn.params)), flat)
    return [result.reshape(batch + result.shape[1:]) for result in results]


def _of_some(jaxpr: Any, args: Sequence[Any], chosen: Sequence[bool]) -> Callable[..., Any]:
    """The operation as a function of the chosen operands."""

    def function(*some: Any) -> list[Any]:
        given = iter(some)
        operands = (next(given) if on else arg for arg, on in zip(args, chosen, strict=True))
        return jaxprs.as_function(jaxpr)(*operands)

    return function


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any) -> Any:
    moving = [type(t) is not ad.Zero and t.dtype != jax.dtypes.float0 for t in tangents]
    some = [[a for a, on in zip(side, moving, strict=True) if on] for side in (primals, tangents)]

    def derivative(points: list[Any], changes: list[Any]) -> Any:
        results, slopes = jax.jvp(_of_some(jaxpr, primals, moving), points, changes)
        return results, [None if slope.dtype == jax.dtypes.float0 else slope for slope in slopes]

    results, slopes = guarded(derivative)(*some)
    zeros = [ad.Zero(var.aval.to_tangent_aval()) for var in jaxpr.outvars]
    return results, [z if slope is None else slope for slope, z in zip(slopes, zeros, strict=True)]


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, args))
    shapes = [arg.aval for arg, on in zip(args, linear, strict=True) if on]
    transpose = jax.linear_transpose(_of_some(jaxpr, args, linear), *shapes)
    pulled = iter(guarded(transpose)(list(map(ad.instantiate_zeros, cotangents))))
    return [next(pulled) if on else None for on in linear]


def _batch(_: Any, args: Sequence[Any], axes: Sequence[int | None], *, jaxpr: Any) -> Any:
    if all(axis is None for axis in axes):
        return _guard_p.bind(*args, jaxpr=jaxpr), [None] * len(jaxpr.outvars)
    one: Callable[..., Any] = jaxprs.as_function(jaxpr)
    if draws.is_wide_randint(*jaxpr.eqns):  # A batch of keys would hide it.
        one = functools.partial(_run, jaxpr=jaxpr)
    results = guarded(jax.vmap(one, tuple(axes)))(*args)
    return results, [0] * len(results)


_guard_p = core.Primitive("guard")
_guard_p.multiple_results = True
_guard_p.def_abstract_eval(lambda *_, jaxpr: [var.aval for var in jaxpr.outvars])
_guard_p.def_impl(lambda *args, jaxpr: _run(*args, jaxpr=jaxpr, on_cpu=True))
mlir.register_lowering(_guard_p, mlir.lower_fun(_run))
mlir.register_lowering(
    _guard_p, mlir.lower_fun(lambda *args, jaxpr: _run(*args, jaxpr=jaxpr, on_cpu=True)), "cpu"
)
ad.primitive_jvps[_guard_p] = _jvp
ad.primitive_transposes[_guard_p] = _transpose
batching.fancy_primitive_batchers[_guard_p] = _batch
