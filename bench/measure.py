"""Times one contender on one workload, in a process of its own. Prints the result as JSON.

The contender is "jaxml", "jaxml on JAX", or a peer. It reads the reference from standard input.
"""

import argparse
import gc
import json
import os
import resource
import statistics
import subprocess
import sys
import warnings
from functools import partial

import numpy as np

from bench.contenders import ON_JAX, PATHS, PEERS
from bench.tasks import timed
from bench.workloads import KNOWN

_FRESH_PROCESSES = 3
# A peer that is this slow and still not accurate is not tried at a tighter tolerance.
_PATIENCE = 30


def in_a_process(*arguments, given=None, one_thread=False, **settings):
    settings |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"] * one_thread, "1")
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        input=json.dumps(given),
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def peer_in_a_process(name, peer, reference):
    one_thread = PEERS[peer].one_thread
    return in_a_process("bench.measure", name, peer, given=reference, one_thread=one_thread)


def reference_on_the_host(name):
    """JAX is kept from any accelerator, which may have no float64."""
    return in_a_process("bench.measure", name, "reference", JAX_PLATFORMS="cpu")


def peak_gb():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def prepare(task, path, cache=None):
    """Imports jaxml, starts JAX, and gives the task as a user on this path would hold it."""
    import jax

    from jaxml import cross_validate, fit, laplace, models  # noqa: F401

    jax.config.update("jax_enable_compilation_cache", cache is not None)
    if cache is not None:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.devices()
    gc.collect()  # The imports have left a full collection due, which takes as long as a small fit.
    return task.on_jax() if path == ON_JAX else task


def later(run, seconds):
    """The median of enough calls to fill about three seconds."""
    return statistics.median(timed(run).seconds for _ in range(int(np.clip(3 / seconds, 1, 25))))


def _accuracy(task, result, reference):
    error = float(task.error(result, np.asarray(reference)))
    return {"error": error, "accurate": error <= task.limit}


def first_call(held):
    """Its result, and what it cost. `compiling` is the part that XLA took, without the tracing."""
    import jax

    spans = []

    def record(event, start, end, **_):
        if event.endswith("backend_compile_duration"):
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(record)
    result, seconds = timed(held.run)
    jax.monitoring.unregister_event_time_span_listener(record)
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return result, {
        "first": seconds,
        "compiling": sum(end - start for start, end in spans),
        "peak": peak_gb(),
        "device_peak": on_device and on_device / 1e9,
    }


def measure_jaxml(name, path, reference):
    """The first call is the median over fresh processes, of which this one is the last."""
    firsts = [
        in_a_process("bench.measure", name, path, "--first") for _ in range(_FRESH_PROCESSES - 1)
    ]
    task = KNOWN[name].task()
    result, costs = first_call(held := prepare(task, path))
    firsts.append(costs)
    runs = {"later": held.run}
    if task.may_standardize:
        runs["standardized"] = partial(held.run, True)
        held.run(True)
    # Taking turns exposes both settings to the same noise.
    seconds = timed(held.run).seconds
    turns = 1 if seconds > 10 else int(np.clip(3 / seconds, 3, 25))
    times = np.median([[timed(run).seconds for run in runs.values()] for _ in range(turns)], 0)
    return {
        **costs,
        **{key: statistics.median(each[key] for each in firsts) for key in ("first", "compiling")},
        "firsts": [each["first"] for each in firsts],
        **dict(zip(runs, times, strict=True)),
        **_accuracy(task, result, reference),
        **held.work(),
    }


def measure_peer(name, peer, reference):
    warnings.simplefilter("ignore")
    task = KNOWN[name].task()
    held, firsts = prepare(task, ON_JAX) if peer.on_jax else task, []
    for tol in peer.tolerances:
        run = partial(peer.run, held, tol)
        result, seconds = timed(run)
        firsts.append(seconds)
        if (accuracy := _accuracy(task, result, reference))["accurate"] or seconds > _PATIENCE:
            break
    # Only the very first call pays for imports and for starting workers.
    repeat = peer.on_jax or seconds < 3 or (tol == peer.tolerances[0] and seconds < 15)
    costs = {"later": later(run, seconds) if repeat else seconds, "peak": peak_gb()}
    if peer.on_jax:  # It compiled at the first tolerance, whichever it ended at.
        loosest = timed(partial(peer.run, held, peer.tolerances[0])).seconds
        costs["first"] = costs["later"] + firsts[0] - loosest
    return {**costs, **accuracy, "tol": tol}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.measure", description=__doc__)
    parser.add_argument("workload", choices=list(KNOWN))
    parser.add_argument("contender", choices=[*PATHS, *PEERS, "reference"])
    parser.add_argument("--first", action="store_true", help="time only one first call of jaxml")
    options = parser.parse_args()
    name, contender = options.workload, options.contender
    if contender == "reference":
        found = np.asarray(KNOWN[name].task().reference()).tolist()
    elif options.first:
        found = first_call(prepare(KNOWN[name].task(), contender))[1]
    elif contender in PATHS:
        found = measure_jaxml(name, contender, json.load(sys.stdin))
    else:
        found = measure_peer(name, PEERS[contender], json.load(sys.stdin))
    print(json.dumps(found))
