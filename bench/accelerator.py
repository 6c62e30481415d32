"""Holds the accelerator's way through a workload to four measures, on a machine that has none.

The passes are slow on a CPU, and are left out of the time. The targets are for `logistic-large`.
Prints the result as JSON.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import time
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from bench.contenders import ON_JAX
from bench.measure import prepare
from bench.tasks import timed
from bench.workloads import KNOWN
from jaxml._programs import cache, jaxprs, products

EQUATIONS, LONGEST_SUM, HOST_SECONDS = 600, 8192, 0.1
_SETTLE = 0.2


class Launch(NamedTuple):
    """One run of a program. `sent` is the bytes of its arguments that were on the host."""

    name: str
    seconds: float
    sent: int
    results: int


@contextlib.contextmanager
def as_an_accelerator():
    """Yields the jaxprs of the programs that are compiled, and their launches, as they grow."""
    programs, launches, entry, call = [], [], cache._entry, cache.Jitted.__call__

    def compiled(function, arrays, *options):
        made = entry(function, arrays, *options)
        programs.append((function.__name__, made.function.trace(arrays).jaxpr))
        return made

    def launched(self, *args, **options):
        if cache.transforming():
            return call(self, *args, **options)
        start = time.perf_counter()
        results = jax.block_until_ready(call(self, *args, **options))
        # XLA frees a program's temporaries after its results are ready, and that stalls the host's
        # allocations. A device's would not.
        time.sleep(min(time.perf_counter() - start, _SETTLE))
        seconds, given = time.perf_counter() - start, jax.tree.leaves((args, options))
        sent = sum(leaf.nbytes for leaf in given if isinstance(leaf, np.ndarray))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(results))
        launches.append(Launch(self.__name__, seconds, sent, size))
        return results

    with (
        mock.patch("jax.default_backend", lambda: "gpu"),
        mock.patch("jaxml._runtime.placement.suits_host", lambda data, fits: False),
        mock.patch.object(cache, "_entry", compiled),
        mock.patch.object(cache.Jitted, "__call__", launched),
    ):
        yield programs, launches


def _iteration_bytes(launches):
    """The most that goes to the programs and comes from them, from one shared pass to the next."""
    places = [place for place, launch in enumerate(launches) if launch.name == "_by_block"]
    runs = (launches[begin:end] for begin, end in itertools.pairwise(places))
    return max((sum(each.sent + each.results for each in run) for run in runs), default=0)


def measured(task):
    with as_an_accelerator() as (programs, launches):
        held, outside = prepare(task, ON_JAX), []
        held.run()
        for _ in range(3):
            launches.clear()
            outside.append(timed(held.run).seconds - sum(each.seconds for each in launches))
    equations = [(name, list(jaxprs.equations(jaxpr))) for name, jaxpr in programs]
    return {
        "programs": [(name, len(eqns)) for name, eqns in equations],
        "longest sum": max(products.summed_length(e) for _, eqns in equations for e in eqns),
        "host seconds": statistics.median(outside),
        "bytes": _iteration_bytes(launches),
    }


def measures(name):
    """Each measure's value and target, and the sizes of the programs."""
    task = KNOWN[name].task()
    whole, tenth = measured(task), slice(len(task.y) // 10)
    fewer = measured(replace(task, x=task.x[tenth], y=task.y[tenth], folds=task.folds[tenth]))
    equations = sum(size for _, size in whole["programs"])
    return {
        "programs": whole["programs"],
        "measures": {
            "equations in all the programs": (equations, EQUATIONS),
            "rows that any one product sums over": (whole["longest sum"], LONGEST_SUM),
            "host seconds outside the passes": (whole["host seconds"], HOST_SECONDS),
            "bytes an iteration, against a tenth of the rows": (whole["bytes"], fewer["bytes"]),
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.accelerator", description=__doc__)
    parser.add_argument("workload", nargs="?", default="logistic-large", choices=list(KNOWN))
    print(json.dumps(measures(parser.parse_args().workload)))
