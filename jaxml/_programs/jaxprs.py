"""Reads and rewrites jaxprs, with those that are nested in them."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import copy_p

CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")

Atom: TypeAlias = core.Var | core.Literal
Operand: TypeAlias = jax.Array | np.ndarray
# From an equation and its jaxpr to another equation, or to None if it should be searched instead.
Rule = Callable[[core.JaxprEqn, core.Jaxpr], core.JaxprEqn | None]


def has_dtype(value: object, kind: type) -> bool:
    """Whether an array or an abstract value has a dtype of this kind. A token has none."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, kind)


def inner(value: Any) -> Iterator[Any]:
    """The jaxprs in a parameter of an equation, or in a tuple of them."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from inner(item)


def walk(jaxpr: Any) -> Iterator[Any]:
    """A jaxpr and all those within it, once for each use."""
    yield jaxpr
    for eqn in jaxpr.eqns:
        for child in inner(list(eqn.params.values())):
            yield from walk(child)


def equations(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> Iterator[core.JaxprEqn]:
    """The equations of a jaxpr, and of all those within it."""
    return (eqn for each in walk(jaxpr) for eqn in each.eqns)


def live(jaxpr: core.Jaxpr) -> tuple[list[core.JaxprEqn], list[core.Var]]:
    """The equations that lead to a result, and the variables that the results depend on."""
    eqns, needed = [], dict.fromkeys(v for v in jaxpr.outvars if isinstance(v, core.Var))
    for eqn in reversed(jaxpr.eqns):
        if any(var in needed for var in eqn.outvars):
            eqns.append(eqn)
            needed |= dict.fromkeys(v for v in eqn.invars if isinstance(v, core.Var))
    return eqns[::-1], list(needed)


def alone(eqn: core.JaxprEqn, parent: core.Jaxpr) -> core.Jaxpr:
    """One equation of an open jaxpr, as a jaxpr of all its operands."""
    invars, outvars = ([core.Var(v.aval) for v in side] for side in (eqn.invars, eqn.outvars))
    return core.Jaxpr(
        [],
        invars,
        outvars,
        [eqn.replace(invars=[*invars], outvars=outvars)],
        eqn.effects,
        parent.debug_info.with_unknown_names(),
    )


def as_function(jaxpr: core.Jaxpr) -> Callable[..., list[Any]]:
    """An open jaxpr without constants as a function of its operands."""
    return lambda *args: jax.core.eval_jaxpr(jaxpr, [], *args)


def rewriting(function: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    """A function of arrays with its equations `rewritten`."""

    def call(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = core.jaxpr_as_fun(rewritten(closed, rule))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def as_jit(
    function: Callable[..., list[jax.Array]], invars: list[Atom], outvars: list[core.Var]
) -> core.JaxprEqn:
    """An equation that calls a jitted function."""
    (eqn,) = jax.make_jaxpr(jax.jit(function))(*(atom.aval for atom in invars)).eqns
    return eqn.replace(invars=invars, outvars=outvars)


def ignore_stop_gradient(eqn: core.JaxprEqn, parent: core.Jaxpr) -> core.JaxprEqn:
    """A rule that lets derivatives through each outermost `stop_gradient`."""
    return eqn.replace(primitive=copy_p) if eqn.primitive.name == "stop_gradient" else eqn


def rewritten(value: Any, rule: Rule) -> Any:
    """Replaces each equation for which the rule gives another, at any depth."""
    done: dict[int, Any] = {}

    def equation(eqn: core.JaxprEqn, parent: core.Jaxpr) -> core.JaxprEqn:
        if (replacement := rule(eqn, parent)) is not None:
            return replacement
        params = {name: visit(param) for name, param in eqn.params.items()}
        return eqn if _same(params.values(), eqn.params.values()) else eqn.replace(params=params)

    def visit(value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            if id(value) not in done:
                eqns = [equation(eqn, value) for eqn in value.eqns]
                done[id(value)] = value if _same(eqns, value.eqns) else value.replace(eqns=eqns)
            return done[id(value)]
        if isinstance(value, core.ClosedJaxpr):
            jaxpr = visit(value.jaxpr)
            return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
        if isinstance(value, tuple) and not _same(items := list(map(visit, value)), value):
            return getattr(value, "_make", tuple)(items)
        return value

    result = visit(value)
    done.clear()  # These closures form a cycle, which must not keep the constants alive.
    return result


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
