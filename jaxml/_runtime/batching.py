"""How to run a batch on the backend at hand."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxml._math import row_passes, threads
from jaxml._math.arrays import on_cpu, padded_range
from jaxml._programs import Jitted, jit, lanes, memory, transforming
from jaxml._runtime import devices, progress
from jaxml._runtime.trees import host, room_for

AT_ONCE = 1024
# Fewer fits than this gain too little from vectorising to pay for waiting on each other.
_MANY = 4
_TINY_AT_ONCE = 16
# A vectorised fit may hold several copies of the data. All of them may take this share of memory.
_COPIES, _SHARE = 4, 0.25

_SMALLER_FITS = "Use minibatches, float32, or a mesh with a 'rows' axis."


def looped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a caller's `vmap` of a solver into a loop on a CPU."""
    return (
        jax.custom_batching.sequential_vmap(function) if transforming() and on_cpu() else function
    )


def at_once(count: int, data: Any, tiny: bool = False) -> int:
    """How many of some fits to vectorise. A CPU does so only if their steps are `tiny`."""
    if on_cpu():
        return min(count, _TINY_AT_ONCE) if tiny else 1
    room = _SHARE * memory.on_device() * devices.row_shards() / (_COPIES * memory.size_of(data))
    most = int(min(count, AT_ONCE, room))
    return -(-count // -(-count // most)) if most >= _MANY else 1


def over_fits(one: Callable[[Any], Any], indices: jax.Array, data: Any, tiny: bool = False) -> Any:
    """Maps a fit to some data over its indices, `at_once`."""
    count = len(indices)
    if (size := at_once(count, data, tiny)) == 1:
        return jax.lax.map(one, indices)
    # A shorter last batch would be compiled apart.
    padded = indices[padded_range(count, size)] if count % size else indices
    return jax.tree.map(lambda leaf: leaf[:count], lanes.side_by_side(one, padded, size))


def in_chunks(
    program: Jitted, shared: Any, items: int | np.ndarray, size: int | None = None
) -> Any:
    """Calls the jitted `program(shared, indices)` on chunks of the items, and joins the results.

    It compiles once. Between chunks it reports progress and lets an interrupt through. A mesh's
    devices each take a chunk at a time. So do a CPU's cores, which one small program leaves idle.

    Args:
        program: Its results lead with the indices' axis.
        shared: What all chunks take.
        items: Their indices, or how many there are.
        size: Items per chunk and device. By default, what suits the backend and fits in memory.
    """
    mesh, ways = devices.current(devices.FITS), devices.count(devices.FITS)
    indices = (items if isinstance(items, np.ndarray) else np.arange(items)).astype(np.int32)
    count = len(indices)
    if transforming():
        if mesh is None:
            return program(shared, indices)
        indices = indices[padded_range(count, ways)]
        return jax.tree.map(lambda leaf: leaf[:count], _spread(program, mesh, shared, indices))
    workers = min(count, threads.cores()) if on_cpu() and devices.current() is None else 1
    if size is None:
        on_cores = min(4 ** (max(count // (16 * workers * ways), 1).bit_length() // 2), 16)
        size = on_cores if on_cpu() else min(room_for(-(-count // ways)), AT_ONCE)
    while True:
        chunks = indices[padded_range(count, size * ways)].reshape(-1, size * ways)
        runner, *fixed = (program,) if mesh is None else (_spread, program, mesh)
        lowered = runner.lower(*fixed, shared, chunks[0])
        results = 2 * len(chunks) * memory.size_of(lowered.out_info)
        memory.require_room(results, memory.on_host(), f"Holding {count:,} fits", memory.FEWER_FITS)
        compiled, needs = lowered.compile(), runner.memory(*fixed, shared, chunks[0])
        working = needs.temp_size_in_bytes + needs.output_size_in_bytes
        held = needs.argument_size_in_bytes
        if size == 1 or held + working <= memory.on_device():
            break
        size = int(np.clip(size * (memory.on_device() - held) // working, 1, size // 2))
    memory.require_room(held + working, memory.on_device(), "One fit", _SMALLER_FITS)
    workers = min(workers, max(1, (memory.on_device() // 2 - held) // max(working, 1)))
    by_chunk = _run(compiled, shared, chunks, workers)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *by_chunk)


def on_each_device(function: Callable[[Any, np.ndarray], Any], shared: Any, count: int) -> Any:
    """Like `in_chunks` on a mesh, for a function that loops on the host.

    Each share of the fits has a thread, in which its own devices are the current mesh.
    """
    x64, shares = jax.enable_x64.value, min(count, devices.count(devices.FITS))

    def run(mesh: jax.sharding.Mesh, indices: np.ndarray) -> Any:
        row_passes.abandoned.set(done)
        with jax.enable_x64(x64), devices.alone(mesh):
            return function(shared, indices)

    parts = np.array_split(np.arange(count, dtype=np.int32), shares)
    pool, done = ThreadPoolExecutor(shares), threading.Event()
    try:
        results = list(pool.map(run, devices.shares(), parts))
    finally:
        done.set()
        pool.shutdown(wait=False)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *results)


def _run(compiled: Any, shared: Any, chunks: np.ndarray, workers: int) -> list[Any]:
    x64, results, pool = jax.config.jax_enable_x64, [], ThreadPoolExecutor(workers)  # type: ignore[attr-defined]

    def run(chunk: np.ndarray) -> Any:
        with jax.enable_x64(x64):
            return host(compiled([*jax.tree.leaves(shared), chunk]))

    try:
        for result in pool.map(run, chunks):
            results.append(result)
            progress.report(len(results) / len(chunks))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results


@jit(static=("program", "mesh"))
def _spread(program: Jitted, mesh: jax.sharding.Mesh, shared: Any, indices: jax.Array) -> Any:
    def share(shared: Any, indices: jax.Array) -> Any:
        with devices.within_fits():
            return program(shared, indices)

    outer = jax.sharding.get_abstract_mesh()
    over, axes = (mesh, (devices.FITS,)) if outer.empty else (outer, outer.axis_names)
    specs: Any = {"in_specs": (jax.P(), jax.P(axes)), "out_specs": jax.P(axes)}
    spread = jax.shard_map(share, mesh=over, **specs, axis_names=set(axes), check_vma=False)
    if not outer.explicit_axes:
        return spread(shared, indices)
    found = spread(shared, jax.sharding.reshard(indices, jax.P(outer.explicit_axes)))
    return jax.sharding.reshard(found, jax.P())
