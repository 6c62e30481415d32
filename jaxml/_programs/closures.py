"""Refuses a closed-over NumPy array that JAX holds at the wrong float width.

For as long as any trace refers to an array, JAX reuses its first conversion of it, whichever width
is in force. So an array that one of the user's float32 `jit`s holds arrives rounded in float64.
"""

import gc
import sysconfig
import types
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend import core

from jaxml._programs import jaxprs

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def require_current_width(traced: core.ClosedJaxpr, function: object) -> None:
    """Raises if a constant of the closed jaxpr of `function` came from such a conversion."""
    wrong = np.float32 if jax.enable_x64.value else np.float64
    suspects = [
        const
        for jaxpr in jaxprs.walk(traced)
        for const in getattr(jaxpr, "consts", ())
        if isinstance(const, np.ndarray) and const.dtype == wrong
    ]
    if suspects and wrong is np.float32:
        # It may have been float32 all along. Only finding the original shows otherwise.
        originals = [array for array in _arrays_behind(function) if array.dtype == np.float64]
        suspects = [s for s in suspects if any(_converts_to(array, s) for array in originals)]
    if suspects:
        raise ValueError(
            f"A function closes over a NumPy array of shape {suspects[0].shape} that JAX holds as "
            f"{np.dtype(wrong)}, since a jax.jit or a loop was traced with it at that width, and "
            f"this call needs the other. Pass x as {np.dtype(wrong)}, close over a copy of the "
            "array, or call jax.clear_caches()."
        )


def _converts_to(array: np.ndarray, const: np.ndarray) -> bool:
    if array.shape != const.shape:
        return False
    return any(held is const for held in jax.make_jaxpr(lambda s: s * array)(1.0).consts)


def _arrays_behind(root: object) -> Iterator[np.ndarray]:
    """The NumPy arrays that a function can reach, other than through a library's globals."""
    seen, pending = {}, [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, types.ModuleType | types.CodeType):
            continue
        seen[id(item)] = item
        if isinstance(item, np.ndarray):
            yield item
        elif isinstance(item, types.FunctionType):
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__, *_globals(item)]
        else:
            pending += vars(item).values() if isinstance(item, type) else gc.get_referents(item)


def _globals(function: types.FunctionType) -> list[object]:
    """What a function of the user's names in its module, and in the modules that it names."""
    ours = function.__globals__.get("__name__", "").startswith("jaxml.")
    if ours or function.__code__.co_filename.startswith(_LIBRARIES):
        return []
    codes = [function.__code__]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    names = {name for code in codes for name in code.co_names}
    named = [function.__globals__.get(name) for name in names]
    modules = [item for item in named if isinstance(item, types.ModuleType)]
    return named + [vars(module).get(name) for module in modules for name in names]
