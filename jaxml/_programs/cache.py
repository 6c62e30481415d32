"""`jax.jit`, for a process that goes on meeting new shapes.

JAX keeps a program for as long as its function lives, and Linux kills a process whose programs hold
65,530 memory maps. Here each signature has a function of its own, and those used least lately are
dropped. That frees their programs, and touches none of the user's.
"""

import collections
import contextlib
import contextvars
import functools
import inspect
import os
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, cast

import jax
from jax.extend.core import get_opaque_trace_state

from jaxml._programs import jaxprs, products
from jaxml._programs.guards import guarded, needs_guard

# An operation holds up to about half a memory map, and 10 kB.
MOST_OPERATIONS = 60_000
# What a program holds however little it does, in operations.
_OVERHEAD = 150

# At LLVM's levels 1 and 3, the derivatives of a long likelihood can take three times as long.
_LEVEL = "xla_backend_optimization_level"
_CPU_OPTIONS = None if _LEVEL in os.environ.get("XLA_FLAGS", "") else {_LEVEL: 2}
# Autotuning is nearly all of a small program's time to compile, and short sums gain nothing by it.
_SMALL_GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()

_nested = contextvars.ContextVar("nested", default=False)


class _Entry(NamedTuple):
    function: Any
    size: int


_entries: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
_accounts: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def transforming() -> bool:
    """Whether the caller is inside `jit`, `grad`, `vmap` or another transformation."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def platform() -> str:
    """That of the device on which JAX would compute here."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


@contextlib.contextmanager
def nested() -> Iterator[None]:
    """For tracing what will become part of a program, which is guarded and kept as a whole."""
    token = _nested.set(True)
    try:
        yield
    finally:
        _nested.reset(token)


class Jitted:
    """See `jit`."""

    def __init__(self, function: Callable[..., Any], static: tuple[str, ...], small: bool) -> None:
        functools.update_wrapper(self, function)
        self._function, self._static, self._small = function, static, small
        parameters = inspect.signature(function).parameters.values() if static else ()
        names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        self._places = [place for place, name in enumerate(names) if name in static]
        self._inlined = jax.jit(function, static_argnames=static)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _nested.get():
            return self._inlined(*args, **kwargs)
        function, arrays = self._specialised(args, kwargs)
        return function(arrays)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the results."""
        function, arrays = self._specialised(args, kwargs)
        return function.eval_shape(arrays)

    def lower(self, *args: Any) -> Any:
        """As for `jax.jit`, except that the program takes the arguments' leaves as one list."""
        function, arrays = self._specialised(args, {})
        return function.lower(arrays)

    def memory(self, *args: Any) -> Any:
        """XLA's account of what the compiled program needs, which takes long to draw up."""
        function, arrays = self._specialised(args, {})
        if function not in _accounts:
            _accounts[function] = function.lower(arrays).compile().memory_analysis()
        return _accounts[function]

    def _specialised(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The jitted function of the arguments' leaves, and those leaves."""
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        fixed = {k: given.pop(k) for k in (*self._places, *self._static) if k in given}
        arrays, structure = jax.tree.flatten(list(given.values()))
        names, final = tuple(given), not transforming()
        shapes = tuple((getattr(a, "shape", ()), getattr(a, "dtype", type(a))) for a in arrays)
        small = self._small and final and platform() != "cpu"
        shards = max(map(_shards, arrays), default=1) if small else None
        key: Any = (
            self,
            tuple(fixed.items()),
            names,
            structure,
            shapes,
            final,
            shards,
            jax.enable_x64.value,
            platform(),
        )
        with _lock:
            if (entry := _entries.get(key)) is not None:
                _entries.move_to_end(key)
                return entry.function, arrays
        original, count = self._function, len(args)

        def function(arrays: list[Any]) -> Any:
            values: Any = fixed | dict(
                zip(names, jax.tree.unflatten(structure, arrays), strict=True)
            )
            with nested():
                return original(*[values.pop(place) for place in range(count)], **values)

        function.__name__ = original.__name__
        entry = _entry(function, arrays, final, shards)
        _keep(key, entry)
        return entry.function, arrays


def _shards(array: Any) -> int:
    """Into how many runs an array's rows are split."""
    if not isinstance(array, jax.Array) or array.is_fully_replicated:
        return 1
    return len(array) // array.sharding.shard_shape(array.shape)[0]


def _entry(function: Any, arrays: list[Any], final: bool, shards: int | None) -> _Entry:
    """`shards` is None unless the function is a small program for an accelerator."""
    name, traced = function.__name__, cast(Any, jax.jit(function))
    eqns = list(jaxprs.equations(traced.trace(arrays).jaxpr))
    if any(needs_guard(eqn, final) for eqn in eqns):
        function = traced = guarded(traced, final)
    if shards and any(map(products.is_too_long, eqns)):
        function = products.with_short_sums(traced, shards)
    function.__name__ = name
    options = _CPU_OPTIONS if final and platform() == "cpu" else None
    options = _SMALL_GPU_OPTIONS if shards and platform() == "gpu" else options
    return _Entry(jax.jit(function, compiler_options=options), len(eqns) + _OVERHEAD)


def _keep(key: Hashable, entry: _Entry) -> None:
    with _lock:
        total = sum(kept.size for kept in _entries.values())
        while total > MOST_OPERATIONS:
            total -= _entries.popitem(last=False)[1].size
        _entries[key] = entry


def jit(function: Any = None, *, static: str | tuple[str, ...] = (), small: bool = False) -> Any:
    """Compiles a function as `jax.jit` does, with `guards`, and keeps a bounded number of programs.

    Args:
        function: Leave it out to get a decorator.
        static: The names of the arguments that are not arrays.
        small: Whether it runs too briefly to repay autotuning. On an accelerator its long sums are
            then split into `products`.
    """
    if function is None:
        return functools.partial(jit, static=static, small=small)
    return Jitted(function, (static,) if isinstance(static, str) else static, small)
