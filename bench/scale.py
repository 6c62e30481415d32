"""Import time, growth in time and memory, and the disk cache: `python -m bench.scale`."""

import json
import resource
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np

from bench import contenders, networks, workloads
from bench.__main__ import in_a_process


def _peak_gb():
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024)
        / 1e9
    )


def _float32(task):
    return task._replace(x=task.x.astype(np.float32))


def rows(n):
    task = _float32(workloads.synthetic("logistic", int(n)))
    seconds = min(timeit.repeat(lambda: contenders.jaxml(task), number=1, repeat=3))
    return {"seconds": seconds, "data": task.x.nbytes / 1e9, "peak": _peak_gb()}


def many_networks():
    networks.EPOCHS = 1
    networks.jaxml(_float32(workloads.digits()), seeds=500)
    return _peak_gb()


def first_call(cache):
    import jax

    from jaxml import cross_validate  # noqa: F401

    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.devices()
    task, start = _float32(workloads.breast_cancer()), time.perf_counter()
    contenders.jaxml(task)
    seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        "reference": contenders.jaxml(task._replace(x=task.x.astype(float))).tolist(),
    }


def import_time(statement):
    """The median of what a statement adds to importing JAX, Optax and Chex."""
    script = (
        f"import time, jax, optax, chex; start = time.perf_counter(); {statement}; "
        "print(time.perf_counter() - start)"
    )
    command = [sys.executable, "-c", script]
    return np.median([float(subprocess.check_output(command)) for _ in range(9)])


def main():
    for statement in "import jaxml", "from jaxml import *":
        print(f"{statement}: {import_time(statement):.3f} s beyond jax, optax and chex")
    small, large = (in_a_process("bench.scale", "rows", n) for n in ("50000", "500000"))
    print(f"logistic, 500,000 rows: {large['seconds'] / small['seconds']:.1f}x the time of 50,000")
    print(f"  peak memory {large['peak']:.2f} GB for {large['data']:.2f} GB of data")
    peak = in_a_process("bench.scale", "many_networks")
    print(f"10,000 networks, one epoch each: peak memory {peak:.2f} GB")
    with tempfile.TemporaryDirectory() as cache:
        _, warm = (in_a_process("bench.scale", "first_call", cache) for _ in range(2))
    peer = in_a_process(
        "bench.measure",
        "small",
        "scikit-learn newton-cholesky",
        given=warm["reference"],
        one_thread=True,
    )
    ratio = warm["seconds"] / peer["later"]
    print(
        f"small, first call with a warm cache: {warm['seconds']:.2f} s, {ratio:.2f}x scikit-learn's"
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
