"""What a jaxpr computes, as a value that is equal for two that compute the same."""

import re
import weakref
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxml._programs import jaxprs

# Solvers take two derivatives, so they meet a rule, and the rules of the functions that it calls.
_ORDERS = 2

# JAX traces a jitted function once for each shape, so most inner jaxprs come round again.
_known: weakref.WeakKeyDictionary[Any, dict[int, Hashable]] = weakref.WeakKeyDictionary()


def describe(value: object, orders: int = _ORDERS) -> Hashable:
    """A hashable account of a jaxpr, or of a parameter of one, and of its derivative rules."""
    if isinstance(value, tuple | list):
        return tuple(describe(item, orders) for item in value)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value
    known = _known.setdefault(value, {})
    if orders not in known:
        known[orders] = _of_jaxpr(value, orders)
    return known[orders]


def derivation(function: Callable[[], object]) -> tuple[Hashable, list[jaxprs.Operand]]:
    """The operations that lead to a function's results, and the arrays that they start from."""
    try:
        closed = jax.make_jaxpr(function)()
    except jax.errors.JAXTypeError:  # It needs values, as `grad` allows. It then equals no other.
        return object(), []
    consts = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    eqns, variables = jaxprs.live(closed.jaxpr)
    sources = [var for var in variables if var in consts]
    pruned = closed.jaxpr.replace(constvars=[], invars=sources).replace(eqns=eqns)
    return describe(pruned), [consts[var] for var in sources]


def _of_jaxpr(value: Any, orders: int) -> Hashable:
    jaxpr = getattr(value, "jaxpr", value)
    numbers: dict[core.Var, int] = {}

    def name(atom: jaxprs.Atom) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, contents(atom.val)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def operation(eqn: core.JaxprEqn) -> Hashable:
        options = [(key, describe(param, orders)) for key, param in _options(eqn).items()]
        if orders and eqn.primitive.name in jaxprs.CUSTOM_RULES:
            options.append(("rule", _of_rule(eqn, jaxpr, orders - 1)))
        return eqn.primitive, tuple(options), tuple(map(name, [*eqn.invars, *eqn.outvars]))

    return (
        tuple(map(contents, getattr(value, "consts", ()))),
        tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(map(operation, jaxpr.eqns)),
        tuple(map(name, jaxpr.outvars)),
    )


def _options(eqn: core.JaxprEqn) -> dict[str, Any]:
    custom = eqn.primitive.name in jaxprs.CUSTOM_RULES
    return {"call_jaxpr": eqn.params["call_jaxpr"]} if custom else eqn.params


def _of_rule(eqn: core.JaxprEqn, parent: core.Jaxpr, orders: int) -> Hashable:
    """A custom rule is a Python closure, which shows what it computes only when it is traced."""
    function = jaxprs.as_function(jaxprs.alone(eqn, parent))
    avals = [var.aval for var in eqn.invars]
    places = [i for i in range(eqn.params["num_consts"], len(avals)) if _is_inexact(avals[i])]

    def derivative(*args: Any) -> Any:
        def of_floats(floats: dict[int, Any]) -> list[Any]:
            return list(filter(_is_inexact, function(*(floats.get(*a) for a in enumerate(args)))))

        point = {place: args[place] for place in places}
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(of_floats, (point,), (point,))
        results, pull_back = jax.vjp(of_floats, point)
        return results, pull_back(results)

    try:
        traced = jax.make_jaxpr(derivative)(*avals)
    except Exception:  # A rule may refuse some of its operands. It then equals no other.
        return object()
    return describe(traced, orders)


def _is_inexact(array: object) -> bool:
    return jaxprs.has_dtype(array, np.inexact)


def contents(array: Any) -> Hashable:
    """An array's bytes. A traced array equals no other."""
    if isinstance(array, jax.core.Tracer):
        return object()
    keyed = jaxprs.has_dtype(array, jax.dtypes.extended)
    return np.asarray(jax.random.key_data(array) if keyed else array).tobytes()


def checksum(jaxpr: core.Jaxpr) -> int:
    """A summary of the operations and inner constants that is the same in another process."""
    inner = [contents(c) for each in jaxprs.walk(jaxpr) for c in getattr(each, "consts", ())]
    return zlib.crc32(repr((re.sub("0x[0-9a-f]+", "", str(jaxpr)), inner)).encode())
