"""How to run a batch on the backend at hand.

On a CPU, factorisations must not be vectorised. jaxlib spreads a batch of them over XLA's own
threads and waits, so as many such batches as there are cores wait for each other for ever.
"""

import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxml._runtime import progress
from jaxml._runtime.precision import transforming
from jaxml._runtime.trees import host

AT_ONCE = 256

_BATCHED_FACTORISATION = re.compile(r'num_batch_dims = "[1-9]')


def on_cpu() -> bool:
    """Whether JAX computes on a CPU."""
    return jax.default_backend() == "cpu"


def each(function: Callable[[Any], Any], items: Any) -> Any:
    """Maps over the leading axis: in a loop on a CPU, and vectorised elsewhere."""
    return jax.lax.map(function, items) if on_cpu() else jax.vmap(function)(items)


def looped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a caller's `vmap` of a solver into a loop on a CPU."""
    return jax.custom_batching.sequential_vmap(function) if on_cpu() else function


def in_chunks(program: Any, shared: Any, count: int) -> Any:
    """Calls the jitted `program(shared, indices)` on chunks of `range(count)`, and joins them.

    It compiles once. Between chunks it reports progress and lets an interrupt through. On a CPU,
    where a small program leaves most cores idle, each core takes its own chunks.
    """
    if transforming() or count == 1:
        return program(shared, np.arange(count, dtype=np.int32))
    workers = _cores() if on_cpu() else 1
    size = int(np.clip(count // (16 * workers), 1, 16)) if on_cpu() else min(count, AT_ONCE)
    # The last chunk is padded with repeats of the last index.
    indices = np.minimum(np.arange(-(-count // size) * size, dtype=np.int32), count - 1)
    chunks = indices.reshape(-1, size)
    lowered = program.lower(shared, chunks[0])
    compiled = lowered.compile()
    if _BATCHED_FACTORISATION.search(lowered.as_text()):
        workers = 1
    results = []
    pool = ThreadPoolExecutor(workers)
    try:
        for result in pool.map(lambda chunk: host(compiled(shared, chunk)), chunks):
            results.append(result)
            progress.report(len(results) / len(chunks))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
