"""Lets one function run eagerly on NumPy arrays, or compiled on JAX's.

XLA takes seconds to compile what NumPy runs in milliseconds. A `portable` function takes its
operations from `namespace`, and its loops from here. All that differs is in this package.
"""

import contextlib
import contextvars
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.typing import DTypeLike

from jaxml._input.checks import is_traced
from jaxml._math import threads
from jaxml._programs import jit, lanes, memory, platform, transforming

Array: TypeAlias = np.ndarray | jax.Array
# NumPy reduces an array to a scalar, where JAX gives an array with no axes.
Flag: TypeAlias = Array | np.bool_ | bool
Numeric: TypeAlias = Array | np.number | np.bool_ | float

T = TypeVar("T")

# An accelerator pays for each operation that it launches, so its blocks are as many times a CPU's
# as it has this many bytes. Their temporaries then take a few hundredths of its memory.
_BYTES_PER_CPU_BLOCK = 2**27


class Mode(enum.IntEnum):
    """Where code runs. In any mode but `JAX` nothing is traced, which saves looking."""

    JAX = 0
    NUMPY = 1
    BESIDE_DEVICE = 2


_eager = contextvars.ContextVar("eager", default=Mode.JAX)


@contextlib.contextmanager
def running(mode: Mode) -> Iterator[None]:
    """Enters a mode. Overflow and invalid operations give their infinities and NaN in silence."""
    _keep_freed_memory()
    token = _eager.set(mode)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _eager.reset(token)


def beside_device() -> bool:
    """Whether this is a loop on the host whose rows lie on a device, as in `row_passes`."""
    return _eager.get() is Mode.BESIDE_DEVICE


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if anything is traced, else NumPy, whose operations need no compiling."""
    return np if _eager.get() or not is_traced(*trees) else jnp


def special_functions(*trees: Any) -> Any:
    """The `scipy.special` that goes with `namespace`."""
    return scipy.special if namespace(*trees) is np else jax.scipy.special


def on_host(*trees: Any) -> bool:
    """Whether a `portable` function of these would run on NumPy."""
    leaves = jax.tree.leaves(trees)
    return not any(isinstance(leaf, jax.Array) for leaf in leaves) and not transforming()


def portable(function: Any = None, *, static: str | tuple[str, ...] = ()) -> Any:
    """Like `jit`, but a call with no JAX array and no transformation around it runs on NumPy."""
    if function is None:
        return functools.partial(portable, static=static)
    compiled = jit(function, static=static, small=True)

    @functools.wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if _eager.get():
            return function(*args, **options)
        if on_host(args, options):
            with running(Mode.NUMPY):
                return function(*args, **options)
        args, options = fresh_views((args, options))
        return compiled(*args, **options)

    run.compiled = compiled  # type: ignore[attr-defined]
    return run


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands temporaries back to the system, and faults them in again, until it has freed one
    block of their size. Freeing the largest that counts can halve the time of a first call.
    """
    np.empty(31 * 2**20, np.uint8)


def compiling() -> bool:
    """Whether a loop here would be traced."""
    return not _eager.get() and transforming()


def on_cpu() -> bool:
    """Whether JAX computes on a CPU."""
    return platform() == "cpu"


def sized_for_device(in_cache: int) -> int:
    """The size of a block of work here, given the one that suits a CPU's cache."""
    if not (compiling() or beside_device()) or on_cpu():
        return in_cache
    return in_cache * max(1, memory.on_device() // _BYTES_PER_CPU_BLOCK)


def fresh_views(tree: T) -> T:
    """JAX remembers how it converted each array object, whichever float width was in force."""
    return jax.tree.map(lambda a: a.view() if isinstance(a, np.ndarray) else a, tree)


def stop_gradient(tree: T) -> T:
    """The same values, as constants."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def widest(dtype: DTypeLike) -> np.dtype:
    """The float dtype in which to do delicate work on data of this one."""
    return np.dtype(np.float64 if _eager.get() is Mode.NUMPY else dtype)


def put(array: Array, index: Any, values: Numeric) -> Array:
    """A copy of an array with other values at an index."""
    if namespace(array, index, values) is jnp:
        return jnp.asarray(array).at[index].set(values)
    array = array.copy()
    array[index] = values
    return array


def added(array: Array, index: Any, values: Numeric) -> Array:
    """A copy of an array with values added at an index, which may repeat."""
    if namespace(array, index, values) is jnp:
        return jnp.asarray(array).at[index].add(values)
    array = np.array(array)
    np.add.at(array, index, values)
    return array


def segment_sum(values: Array, segments: Array, count: int) -> Array:
    """Adds up the entries of the first axis that share a segment, from 0 to `count - 1`."""
    if namespace(values, segments) is jnp:
        return jax.ops.segment_sum(values, segments, count)
    width, bins = int(np.prod(values.shape[1:])), segments.astype(np.intp, copy=False)
    bins = bins if width == 1 else bins[:, None] * width + np.arange(width)
    sums = np.bincount(bins.ravel(), values.ravel(), count * width)
    return sums.astype(values.dtype, copy=False).reshape(count, *values.shape[1:])


def segment_max(values: Array, segments: Array, count: int) -> Array:
    """The largest of the entries of the first axis that share a segment, or `-inf` of none."""
    if namespace(values, segments) is jnp:
        return jax.ops.segment_max(values, segments, count)
    largest = np.full((count, *values.shape[1:]), -np.inf, values.dtype)
    np.maximum.at(largest, segments, values)
    return largest


def cond(condition: Flag, yes: Callable[[], T], no: Callable[[], T]) -> T:
    """Runs one of two functions."""
    if not _eager.get() and is_traced(condition):
        return lanes.either(jnp.asarray(condition), yes, no)
    return yes() if condition else no()


def if_any(condition: Flag, costly: Callable[[], T], cheap: Callable[[], T]) -> T:
    """`cond`, for code that may be differentiated."""
    if not _eager.get() and is_traced(condition):
        return lanes.if_any(jnp.asarray(condition), costly, cheap)
    return costly() if condition else cheap()


def while_loop(going: Callable[[T], Flag], advance: Callable[[T], T], state: T) -> T:
    """Advances a state for as long as it is going."""
    if compiling():
        return jax.lax.while_loop(going, advance, state)
    while going(state):
        state = advance(state)
    return state


def fori_loop(start: Any, stop: Any, advance: Callable[[Any, T], T], state: T) -> T:
    """Advances a state once for each index."""
    if compiling():
        return jax.lax.fori_loop(start, stop, advance, state)
    for index in range(start, stop):
        state = advance(index, state)
    return state


def _split(items: T) -> list[T]:
    leaves, structure = jax.tree.flatten(items)
    return [jax.tree.unflatten(structure, each) for each in zip(*leaves, strict=True)]


def _stacked(results: list[T]) -> T:
    structure = jax.tree.structure(results[0])
    leaves = zip(*map(jax.tree_util.tree_leaves, results), strict=True)
    return jax.tree.unflatten(structure, map(np.array, leaves))


def scan(advance: Callable[[T, Any], tuple[T, Any]], state: T, items: Any) -> tuple[T, Any]:
    """Advances a state over the first axis of the items, and stacks each step's second result."""
    if compiling():
        return jax.lax.scan(advance, state, items)
    results = []
    for item in _split(items):
        state, result = advance(state, item)
        results.append(result)
    return state, _stacked(results)


def loop_map(function: Callable[[Any], T], items: Any, *, heavy: bool = False) -> T:
    """Maps over the first axis, an item at a time. The host gives `heavy` items to its cores."""
    if compiling():
        return jax.lax.map(function, items)
    each = _split(items)
    return _stacked(threads.parallel(function, each) if heavy else list(map(function, each)))


def vmap(function: Callable[[Any], T], items: Any, most: int | None = None) -> T:
    """Maps over the first axis: in a loop on the host, and in JAX on at `most` so many at once."""
    if not compiling():
        return loop_map(function, items)
    if most is None or len(jax.tree.leaves(items)[0]) <= most:
        return jax.vmap(function)(items)
    return jax.lax.map(function, items, batch_size=most)


def while_any(going: Callable[[T], Any], advance: Callable[[T, Any], T], state: T, fixed: Any) -> T:
    """Advances a batch until none of it is going, and drops finished items to save work.

    Args:
        going: Which items of a state are unfinished.
        advance: Takes any subset of the state and of `fixed`, and leaves finished items alone.
        state: Every leaf leads with the items.
        fixed: Likewise, for what does not change.
    """
    if compiling() or beside_device():  # Each size of batch would be another program to compile.
        return while_loop(lambda s: going(s).any(), lambda s: advance(s, fixed), state)
    fewer = len(going(state)) * 4 // 5
    state = while_loop(lambda s: going(s).sum() > fewer, lambda s: advance(s, fixed), state)
    if not len(index := np.flatnonzero(going(state))):
        return state
    some = while_any(going, advance, *jax.tree.map(lambda leaf: leaf[index], (state, fixed)))
    return jax.tree.map(lambda old, new: put(old, index, new), state, some)


def on_largest(function: Callable[[Array], T], keys: Array, count: Array, most: int) -> T:
    """A function of the places of the `count` largest keys, in order, and for JAX maybe of more.

    Its results' shapes must not depend on how many there are, which is never above `most`.
    """
    sizes = padded_sizes(most, 96)
    if not compiling():
        size = next(size for size in sizes if size >= count) if beside_device() else count
        return function((top := np.argpartition(-keys, size - 1)[:size])[np.argsort(-keys[top])])
    ranked = jax.lax.top_k(keys.astype("float32"), most)[1]
    branches = [lambda size=size: function(ranked[:size]) for size in sizes]
    return jax.lax.switch(lanes.largest(jnp.sum(count > np.array(sizes))), branches)


def padded_range(count: int, size: int) -> np.ndarray:
    """`range(count)`, with the last index repeated until it fills whole runs of a size."""
    return np.minimum(np.arange(count + -count % size, dtype=np.int32), count - 1)


def padded_sizes(most: int, least: int) -> list[int]:
    """The few sizes to which JAX pads a subset. Each is another branch to compile."""
    return [size for size in (least, 8 * least // 3) if 3 * size < 2 * most] + [most]


def weighted_sum(values: Array, weight: Array) -> Array:
    """The sum along the last axis, to which a weight of 0 adds 0 even if its value is infinite."""
    xp = namespace(values, weight)
    if xp is np and not np.isnan(total := np.vecdot(values, weight)).any():
        return total
    return (xp.where(weight > 0, values, 0) * weight).sum(axis=-1)


def reverse_cummin(values: Array) -> Array:
    """The least of each entry and those after it, along the last axis."""
    if is_traced(values):
        return jax.lax.cummin(jnp.asarray(values), values.ndim - 1, reverse=True)
    return np.minimum.accumulate(values[..., ::-1], axis=-1)[..., ::-1]


def running_sums(values: Array) -> Array:
    """The sums of the first 0, 1, ... `n` entries of the last axis. The host adds in float64."""
    if is_traced(values):
        return jnp.pad(jnp.cumsum(values, -1), [(0, 0)] * (values.ndim - 1) + [(1, 0)])
    sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    sums[..., 1:] = values
    return np.cumsum(sums, -1, out=sums).astype(values.dtype, copy=False)


def running_log_sums(logs: Array) -> Array:
    """`log(running_sums(exp(logs)))`, with no overflow or underflow. `logs` must be finite."""
    if is_traced(logs):
        sums = jax.lax.associative_scan(jnp.logaddexp, logs, axis=logs.ndim - 1)
        return jnp.pad(sums, [(0, 0)] * (logs.ndim - 1) + [(1, 0)], constant_values=-np.inf)
    top = logs.max(axis=-1, keepdims=True)
    sums = running_sums(np.exp(logs - top))
    log_sums = np.log(sums) + top
    # Only the first few sums can be too small for that.
    lost = np.count_nonzero(sums < np.finfo(logs.dtype).tiny ** 0.5, axis=-1).max() - 1
    log_sums[..., 1 : lost + 1] = np.logaddexp.accumulate(logs[..., :lost], -1)
    return log_sums


def places_in(rising: Array, values: Array) -> Array:
    """`searchsorted` for a few values. JAX compares all pairs in one operation."""
    if namespace(rising, values) is np:
        return np.searchsorted(rising, values)
    return jnp.searchsorted(rising, values, method="compare_all")


def _flat_index(index: Array, batch: tuple[int, ...], count: int) -> Array:
    """Turns positions on the last axis of an array of shape `(*batch, count)` into flat ones."""
    size = int(np.prod(batch))
    return index if size == 1 else index + count * namespace(index).arange(size).reshape(*batch, 1)


def take_last(values: Array, index: Array) -> Array:
    """`take_along_axis` on the last axis, for an index that is in bounds and not negative."""
    if namespace(values, index) is jnp:
        return jnp.take_along_axis(values, index, -1, mode="promise_in_bounds")
    return values.take(_flat_index(index, values.shape[:-1], values.shape[-1]))


def bin_last(values: Array, bins: Array, count: int) -> Array:
    """`segment_sum` on the last axis, with separate bins for each entry of the leading axes."""
    batch, values = bins.shape[:-1], namespace(values, bins).broadcast_to(values, bins.shape)
    flat = _flat_index(bins, batch, count).ravel()
    return segment_sum(values.ravel(), flat, int(np.prod(batch)) * count).reshape(*batch, count)


def distances(a: Array, b: Array) -> Array:
    """The Euclidean distance of each row of `a` from each row of `b`, from their differences."""
    if namespace(a, b) is jnp:
        return jnp.sqrt(jnp.sum((a[:, :, None] - b.T[None]) ** 2, axis=1))
    from scipy.spatial.distance import cdist  # Slow to load, and seldom needed.

    return cdist(a, b).astype(a.dtype, copy=False)
