"""Times one contender on one workload, in a process of its own. Prints the result as JSON.

The contender is "jaxml", "jaxml on JAX", or a peer, which reads the reference from standard input.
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


def in_a_process(*arguments, given=None, one_thread=False):
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"] * one_thread, "1")
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        input=json.dumps(given),
        env=os.environ | threads,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def peer_in_a_process(name, peer, reference):
    one_thread = PEERS[peer].one_thread
    return in_a_process("bench.measure", name, peer, given=reference, one_thread=one_thread)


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


def _later(run, seconds):
    """The median of enough calls to fill about three seconds."""
    return statistics.median(timed(run).seconds for _ in range(int(np.clip(3 / seconds, 1, 25))))


def _accuracy(task, result, reference):
    error = float(task.error(result, np.asarray(reference)))
    return {"error": error, "accurate": error <= task.limit}


def first_call(name, path):
    seconds = timed(prepare(KNOWN[name].task(), path).run).seconds
    return {"first": seconds, "peak": peak_gb()}


def measure_jaxml(name, path):
    """The first call is the median over fresh processes, of which this one is the last."""
    others = (
        in_a_process("bench.measure", name, path, "--first") for _ in range(_FRESH_PROCESSES - 1)
    )
    firsts = [other["first"] for other in others]
    task = KNOWN[name].task()
    held = prepare(task, path)
    run, default = (partial(held.run, option) for option in (False, True))
    result, seconds = timed(run)
    firsts.append(seconds)
    peak = peak_gb()
    default()
    # Taking turns exposes both settings to the same noise.
    seconds = timed(run).seconds
    turns = 1 if seconds > 10 else int(np.clip(3 / seconds, 3, 25))
    later, standardized = np.median(
        [[timed(f).seconds for f in (run, default)] for _ in range(turns)], 0
    )
    reference = np.asarray(task.reference()).tolist()
    return {
        "first": statistics.median(firsts),
        "firsts": firsts,
        "later": later,
        "standardized": standardized,
        "peak": peak,
        **_accuracy(task, result, reference),
        **held.work(),
        "reference": reference,
    }


def measure_peer(name, peer, reference):
    warnings.simplefilter("ignore")
    task = KNOWN[name].task()
    for tol in peer.tolerances:
        run = partial(peer.run, task, tol)
        result, seconds = timed(run)
        if (accuracy := _accuracy(task, result, reference))["accurate"] or seconds > _PATIENCE:
            break
    # Only the very first call pays for imports and for starting workers.
    repeat = seconds < 3 or (tol == peer.tolerances[0] and seconds < 15)
    later = _later(run, seconds) if repeat else seconds
    return {"later": later, "peak": peak_gb(), **accuracy, "tol": tol}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.measure", description=__doc__)
    parser.add_argument("workload", choices=list(KNOWN))
    parser.add_argument("contender", choices=[*PATHS, *PEERS])
    parser.add_argument("--first", action="store_true", help="time only one first call of jaxml")
    options = parser.parse_args()
    if options.contender in PATHS:
        measure = first_call if options.first else measure_jaxml
        print(json.dumps(measure(options.workload, options.contender)))
    else:
        peer = PEERS[options.contender]
        print(json.dumps(measure_peer(options.workload, peer, json.load(sys.stdin))))
