"""The host's cores, for NumPy code."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import joblib
import scipy.linalg  # noqa: F401  (The controller finds only the libraries that are loaded.)
import threadpoolctl

T = TypeVar("T")
R = TypeVar("R")

_blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
# These libraries have a setting for each thread. The others have one for the process.
_per_thread = _blas.select(internal_api="mkl", threading_layer="openmp")
_lock = threading.Lock()
# A stack with an entry for each caller, so that the last to leave restores what the first found.
_limits: list[Any] = []
_in_worker = contextvars.ContextVar("in_worker", default=False)


def cores() -> int:
    """How many cores to use, within the affinity, a container's quota and `OMP_NUM_THREADS`."""
    available = _cores_of(os.getpid())
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(asked) or available, available) if asked.isdecimal() else available


@functools.cache
def _cores_of(process: int) -> int:
    return joblib.cpu_count()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's own threads slow small products down, and spin on cores that `parallel` needs."""
    with _lock:
        this_thread = _per_thread.limit(limits=None)
        _limits.append(_blas.limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            process = _limits.pop()
            # threadpoolctl lets only one thread set OpenBLAS, until that leaves a `with` block.
            with this_thread if _limits else process:
                pass


def are_idle() -> bool:
    """Whether the caller is not itself one of the threads of `parallel`."""
    return not _in_worker.get()


def parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Maps over the items with a thread per core. An error or an interrupt drops those left."""
    # The cores share the odd items of a few, so that none is idle at the end.
    odd = len(items) % cores() if len(items) < 3 * cores() else 0
    workers = min(cores() + odd, len(items)) if are_idle() else 1
    if workers <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    waiting = list(enumerate(items))[::-1]

    @one_blas_thread()
    def work() -> None:
        _in_worker.set(True)
        try:
            while True:
                with _lock:
                    if not waiting:
                        return
                    place, item = waiting.pop()
                results[place] = function(item)
        finally:
            with _lock:
                waiting.clear()

    pool = _pool_of(os.getpid())  # A forked process has none of its parent's threads.
    others = [pool.submit(contextvars.copy_context().run, work) for _ in range(workers - 1)]
    try:
        contextvars.copy_context().run(work)
    finally:
        # One that has not started has nothing left to do, and may be queued behind long work.
        errors = [other.exception() for other in others if not other.cancel()]
    for error in filter(None, errors):
        raise error
    return results


@functools.cache
def _pool_of(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2 * cores(), "jaxml")
