"""The host's cores, for NumPy code."""

import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import scipy.linalg  # noqa: F401  (The controller finds only the libraries that are loaded.)
import threadpoolctl

T = TypeVar("T")
R = TypeVar("R")

_blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
_lock = threading.Lock()
# BLAS has one setting for the process, so the last caller to leave restores what the first found.
_limits: list[Any] = []
_in_worker = contextvars.ContextVar("in_worker", default=False)


def cores() -> int:
    """How many cores the process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's own threads slow small products down, and spin on cores that `parallel` needs."""
    with _lock:
        _limits.append(None if _limits else _blas.limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            if (first := _limits.pop()) is not None:
                first.restore_original_limits()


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

    with one_blas_thread():
        others = [_pool().submit(contextvars.copy_context().run, work) for _ in range(workers - 1)]
        try:
            contextvars.copy_context().run(work)
        finally:
            # One that has not started has nothing left to do, and may be queued behind long work.
            errors = [other.exception() for other in others if not other.cancel()]
    for error in filter(None, errors):
        raise error
    return results


def _pool() -> ThreadPoolExecutor:
    return _pool_of(os.getpid())  # A forked process has none of its parent's threads.


@functools.cache
def _pool_of(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2 * cores(), "jaxml")
