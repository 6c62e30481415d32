"""The host's cores, for NumPy code."""

import contextlib
import contextvars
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


def parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Maps over the items with a thread per core. An error or an interrupt drops those left."""
    workers = 1 if _in_worker.get() else min(cores(), len(items))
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

    with one_blas_thread(), ThreadPoolExecutor(workers - 1) as pool:
        others = [pool.submit(contextvars.copy_context().run, work) for _ in range(workers - 1)]
        contextvars.copy_context().run(work)
        for other in others:
            other.result()
    return results
