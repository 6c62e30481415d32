"""Reads and rewrites jaxprs, with those that are nested in them."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")

# From an equation and its jaxpr to another equation, or to None if it should be searched instead.
Rule = Callable[[Any, Any], Any]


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


def alone(eqn: Any, parent: Any) -> Any:
    """One equation of an open jaxpr, as a jaxpr of all its operands."""
    invars, outvars = ([core.Var(v.aval) for v in side] for side in (eqn.invars, eqn.outvars))
    return core.Jaxpr(
        [],
        invars,
        outvars,
        [eqn.replace(invars=invars, outvars=outvars)],
        eqn.effects,
        parent.debug_info.with_unknown_names(),
    )


def as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    """An open jaxpr without constants as a function of its operands."""
    return lambda *args: jax.core.eval_jaxpr(jaxpr, [], *args)


def rewriting(function: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    """A function of arrays with its equations `rewritten`."""

    def call(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = core.jaxpr_as_fun(rewritten(closed, rule))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def rewritten(value: Any, rule: Rule) -> Any:
    """Replaces each equation for which the rule gives another, at any depth."""
    done: dict[int, Any] = {}

    def equation(eqn: Any, parent: Any) -> Any:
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
