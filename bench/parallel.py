"""Later calls as the folds, fits, cores and devices grow in number. Prints them as JSON."""

import json
import os
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from unittest import mock

import joblib
import numpy as np

from bench import networks, workloads
from bench.contenders import ON_JAX
from bench.measure import later, prepare
from bench.tasks import timed


def _seconds(run):
    run()
    return later(run, timed(run).seconds)


def _linear(task, **options):
    return np.asarray(task.cross_validate(False, **options).mean["loss"])


def _on_cores(task, cores):
    with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(cores)):
        return _linear(task)


def _doublings(most):
    return sorted({*(2**power for power in range(most.bit_length())), most})


def _network(task, **options):
    return np.asarray(networks.jaxml(task, **options))


def measured():
    """By the name of what grows, the seconds for each count."""
    import jax

    rows = 50_000 if jax.default_backend() == "cpu" else 1_000_000
    linear = prepare(workloads.synthetic("logistic", rows).astype("float32"), ON_JAX)
    sizes = _doublings(jax.device_count())
    tall = workloads.synthetic("logistic", 500_000).astype("float32")

    def over_devices(run, axis):
        meshes = {int(n): jax.sharding.Mesh(jax.devices()[:n], (axis,)) for n in sizes}
        return {n: partial(run, mesh=mesh if n > 1 else None) for n, mesh in meshes.items()}

    by_folds = {k: replace(linear, folds=np.arange(rows) % k) for k in (2, 5, 10, 20, 40)}
    series = {
        f"folds, logistic of {rows:,} rows": {k: partial(_linear, a) for k, a in by_folds.items()},
        "devices, over its rows": over_devices(partial(_linear, linear), "rows"),
    }
    with jax.default_device(jax.devices("cpu")[0]):
        by_cores = {
            n: _seconds(partial(_on_cores, tall, n)) for n in _doublings(joblib.cpu_count())
        }
    if find_spec("sklearn"):
        small = partial(_network, prepare(workloads.network([1e-3, 1e-2]).astype("f4"), ON_JAX))
        series["small networks"] = {n: partial(small, seeds=n // 10) for n in (10, 100, 1000)}
        series["devices, over 160 networks"] = over_devices(partial(small, seeds=16), "fits")
    return {"cores, logistic of 500,000 rows on NumPy": by_cores} | {
        name: {count: _seconds(run) for count, run in runs.items()}
        for name, runs in series.items()
        if len(runs) > 1
    }


if __name__ == "__main__":
    print(json.dumps(measured()))
