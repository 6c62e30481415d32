"""Refuses rows on which a user's function indexes out of range, or its integers overflow.

JAX reports neither. A function that can do neither is not run here.
"""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.tree_util import Partial

from jaxml._data.inputs import Inputs
from jaxml._input.checks import is_traced
from jaxml._programs import checks, indices, jit
from jaxml._programs.staging import Staged
from jaxml._runtime.failures import map_traced_floats
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import host, take


def check_integers(
    inputs: Inputs,
    name: str,
    function: Staged,
    shared: tuple[Any, ...] = (),
    rows: tuple[Any, ...] = (),
    weight: Any = None,
    at_once: int | None = None,
) -> None:
    """Checks `function(*shared, *row)` on each row that has weight, or once if there are no rows.

    Concrete values raise, and traced ones are recorded in `inputs.valid`.

    Args:
        inputs: The call's.
        name: The argument to blame.
        function: The user's.
        shared: Its first arguments. A `Partial`, here or in `rows`, stands for what it returns,
            of which only what leads to an integer is computed.
        rows: Its other arguments, which lead with the rows.
        weight: One per row, or None if they are not the user's rows and all count.
        at_once: The most rows to take together.
    """
    if not checks.can_fail(function):
        return
    arguments = map_traced_floats(jax.lax.stop_gradient, (function, shared, rows, weight))
    with contextlib.nullcontext() if is_traced(arguments) else jax.core.eval_context():
        failed, row, error = host(_first_failure(*to_device(arguments), at_once))
    if not inputs.holds(~failed):
        cause = str(error.get()).removesuffix(" (`check` failed)")
        if cause.startswith(checks.OVERFLOWS):
            place = "them" if weight is None else f"row {row}"
            raise ValueError(
                f"{name} holds integers, and your function's arithmetic on {place} {cause}. "
                "Pass those that are quantities as floats."
            )
        place = name if weight is None else f"row {row} of {name}"
        raise ValueError(f"In your function of {place}, {cause}. {indices.REMEDY}")


@jit(static="at_once")
def _first_failure(
    function: Staged,
    shared: tuple[Any, ...],
    rows: tuple[Any, ...],
    weight: jax.Array | None,
    at_once: int | None,
) -> tuple[jax.Array, jax.Array, checkify.Error]:
    """Whether a row failed, the first that did, and its error."""
    shared, rows = (tuple(a() if isinstance(a, Partial) else a for a in s) for s in (shared, rows))
    if weight is None:
        weight = jnp.ones(max(map(len, jax.tree.leaves(rows)), default=1))

    def of_row(each: tuple[tuple[Any, ...], jax.Array]) -> tuple[jax.Array, checkify.Error]:
        error = checks.first_error(function, *shared, *each[0])
        flags = [leaf for leaf in jax.tree.leaves(error) if jnp.result_type(leaf).kind == "b"]
        return jnp.array([False, *flags]).any() & (each[1] > 0), error

    size = None if checks.has_while(function) else at_once or len(weight)
    failed, errors = jax.lax.map(of_row, (rows, weight), batch_size=size)
    return failed.any(), failed.argmax(), take(errors, failed.argmax())
