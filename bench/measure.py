"""Times one contender on one workload, in a process of its own. Prints the result as JSON."""

import json
import statistics
import sys
import time
import warnings
from functools import partial

import numpy as np

from bench import contenders, networks
from bench.workloads import LARGE, WORKLOADS

# A peer that is this slow and still not accurate is not tried at a tighter tolerance.
_PATIENCE = 30


def _timed(run):
    start = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - start
    return result if isinstance(result, contenders.Timed) else contenders.Timed(result, seconds)


def _later(run, seconds):
    """The median of enough calls to fill about three seconds."""
    return statistics.median(_timed(run).seconds for _ in range(int(np.clip(3 / seconds, 1, 25))))


def _accuracy(task, found, reference):
    """The relative error of a loss, or the absolute gap in a network's accuracy."""
    gap = np.abs(found - np.asarray(reference))
    error, limit = (
        (gap.max(), 0.01) if task.family == "network" else (np.max(gap / reference), 2e-5)
    )
    return {"error": float(error), "accurate": bool(error <= limit)}


def _work(task):
    """Roughly the arithmetic of the passes over the data, and the bytes of data that they read."""
    (n, d), fits = task.x.shape, len(task.grid) * (task.folds.max() + 1)
    if task.family == "network":
        rows = fits * networks.SEEDS * networks.EPOCHS * task.n_train
        weights = np.dot(networks.WIDTHS[:-1], networks.WIDTHS[1:])
        return {"flops": float(6 * weights * rows), "bytes": float(rows * d * task.x.itemsize)}
    if task.family == "linear" and d < n:
        return {"flops": 2.0 * n * d * d, "bytes": task.x.nbytes}
    fitted = contenders.cross_validate(task, False, keep="fits").fits
    flops = 4.0 * n * fitted.params.coef[0, 0].size * fitted.steps.sum()
    return {"flops": float(flops), "bytes": float(task.x.nbytes * int(fitted.steps.max()))}


def measure_jaxml(task):
    import jax

    from jaxml import cross_validate  # noqa: F401

    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()
    run, default = (partial(contenders.jaxml, task, option) for option in (False, True))
    loss, first = _timed(run)
    default()
    # Taking turns exposes both settings to the same noise.
    turns = int(np.clip(3 / _timed(run).seconds, 3, 25))
    later, standardized = np.median(
        [[_timed(f).seconds for f in (run, default)] for _ in range(turns)], 0
    )
    reference = contenders.jaxml(task._replace(x=task.x.astype(float))).tolist()
    return {
        "first": first,
        "later": later,
        "standardized": standardized,
        **_accuracy(task, loss, reference),
        "reference": reference,
        **_work(task),
    }


def measure_peer(peer, task, reference):
    warnings.simplefilter("ignore")
    for tol in peer.tolerances:
        run = partial(peer.run, task, tol)
        loss, seconds = _timed(run)
        if (accuracy := _accuracy(task, loss, reference))["accurate"] or seconds > _PATIENCE:
            break
    # Only the very first call pays for imports and for starting workers.
    repeat = seconds < 3 or (tol == peer.tolerances[0] and seconds < 15)
    return {"later": _later(run, seconds) if repeat else seconds, **accuracy, "tol": tol}


if __name__ == "__main__":
    workload, contender = (WORKLOADS | LARGE)[sys.argv[1]], sys.argv[2]
    task = workload.make()
    task = task._replace(x=task.x.astype(workload.dtype))
    if contender == "jaxml":
        print(json.dumps(measure_jaxml(task)))
    else:
        print(json.dumps(measure_peer(contenders.PEERS[contender], task, json.load(sys.stdin))))
