"""Runs a jaxpr under `checkify`, to find indices out of range and signed integers that overflow.

`checkify`'s own index checks also refuse what was clipped or dropped on purpose, so each operation
at risk gets a check from here.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.extend.core.primitives import closed_call_p

from jaxml._programs import indices, jaxprs
from jaxml._programs.staging import Staged

OVERFLOWS = "overflows"

_ARITHMETIC = {"add", "sub", "mul", "neg", "abs", "square", "integer_pow", "convert_element_type"}
_ARITHMETIC |= {"reduce_sum", "reduce_prod", "cumsum", "cumprod", "dot_general"}
# The operations that `checkify` looks into.
_CALLS = {"jit", "remat2", "scan", "while", "cond", closed_call_p.name, *jaxprs.CUSTOM_RULES}


def can_fail(function: Staged) -> bool:
    """Whether `first_error` has anything to check."""
    return function.program.has_variable_index or _may_overflow(function)


def has_while(function: Staged) -> bool:
    """Whether it has a loop of unknown length, whose checks JAX cannot vectorise."""
    return any(eqn.primitive.name == "while" for eqn in jaxprs.equations(function.program.jaxpr))


def first_error(function: Staged, *args: Any) -> checkify.Error:
    """What goes wrong first in a function. Compiled, it computes only what the checks need."""
    jaxpr, overflow = function.program.jaxpr, _may_overflow(function)
    powers = dict(item for each in jaxprs.walk(jaxpr) for item in _integer_powers(each))

    def rule(eqn: Any, parent: Any) -> Any:
        if indices.is_unguarded(eqn):
            return _checked(eqn, parent, _check_indices)
        if id(eqn) in powers:
            operands = powers[id(eqn)]
            return _checked(eqn, parent, _check_power, *operands) if operands else eqn
        if overflow and _is_arithmetic(eqn):
            return _checked(eqn, parent, _check_arithmetic)
        return None if eqn.primitive.name in _CALLS else eqn

    checked = checkify.checkify(jaxprs.as_function(jaxprs.rewritten(jaxpr, rule)))
    return checked(*function.operands(*args))[0]


def _may_overflow(function: Staged) -> bool:
    """Whether a function has signed integers among its arguments, and does arithmetic on such."""
    signed = any(map(_is_signed, function.program.jaxpr.invars[len(function.consts) :]))
    return signed and any(map(_is_arithmetic, jaxprs.equations(function.program.jaxpr)))


def _is_signed(atom: jaxprs.Atom) -> bool:
    return jaxprs.has_dtype(atom.aval, np.signedinteger)


def _is_arithmetic(eqn: Any) -> bool:
    return eqn.primitive.name in _ARITHMETIC and all(map(_is_signed, (*eqn.invars, *eqn.outvars)))


def _integer_powers(jaxpr: Any) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The `id` of each equation of a `base ** exponent`, with those two for the first of them.

    JAX tests `base == 0` and `exponent != 0`, and then squares the base as it shifts the exponent.
    The squares that it does not use may overflow.
    """
    for first, (one, two) in enumerate(itertools.pairwise(jaxpr.eqns)):
        if (one.primitive.name, two.primitive.name) == ("eq", "ne"):
            bits, last = two.invars[0], first
            for place, eqn in enumerate(jaxpr.eqns):
                if eqn.primitive.name == "shift_right_logical" and eqn.invars[0] is bits:
                    bits, last = eqn.outvars[0], place
            for eqn in jaxpr.eqns[first:last]:
                yield id(eqn), (one.invars[0], two.invars[0]) if eqn is one else ()


def _checked(eqn: Any, parent: Any, check: Callable[..., None], *others: Any) -> Any:
    """An equation that also runs `check(eqn, operands, result, *others)`."""
    plain, count = jaxprs.as_function(jaxprs.alone(eqn, parent)), len(eqn.invars)

    def call(*operands: jax.Array) -> list[jax.Array]:
        (result,) = plain(*operands[:count])
        check(eqn, operands[:count], result, *operands[count:])
        return [result]

    return jaxprs.as_jit(call, [*eqn.invars, *others], eqn.outvars)


def _check_indices(eqn: Any, operands: Sequence[jax.Array], _: jax.Array) -> None:
    for starts, size, length in indices.by_axis(eqn, operands):
        if starts.size:
            outside, index = indices.first_outside(starts, size, length)
            checkify.check(~outside, indices.OUT_OF_RANGE.format("{}", size), index)


def _check_arithmetic(eqn: Any, operands: Sequence[jax.Array], result: jax.Array) -> None:
    """Repeats the operation on floats. A result that wrapped differs by its type's whole range."""
    dtypes = {"new_dtype", "preferred_element_type", "out_dtype"} & set(eqn.params)
    params = eqn.params | dict.fromkeys(dtypes, np.dtype("float32"))
    unwrapped = eqn.primitive.bind(*map(_floats, operands), **params)
    _check_size(unwrapped - _floats(result), result.dtype)


def _check_power(_: Any, __: Any, ___: jax.Array, base: jax.Array, exponent: jax.Array) -> None:
    _check_size(jnp.power(_floats(base), _floats(exponent)) * (1 + 1e-6), base.dtype)


def _check_size(values: jax.Array, dtype: np.dtype) -> None:
    checkify.check(jnp.all(abs(values) < float(np.iinfo(dtype).max)), f"{OVERFLOWS} {dtype}")


def _floats(array: jax.Array) -> jax.Array:
    return jnp.asarray(array, "float32")
