"""Counts the operations that one call executes: `python -m bench.operations [workload ...]`.

A device pays for each kernel that it launches and each loop that it tests, whatever its size. The
count is from JAX's profiler. On a CPU, `--accelerator` takes the path that a GPU or TPU would.
"""

import argparse
import collections
import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import jax

from bench.contenders import ON_JAX
from bench.measure import prepare
from bench.workloads import KNOWN


def executed(run):
    """How often each operation ran, in a call that compiles nothing."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        lines = (line for plane in profile.planes for line in plane.lines)
        stats = (dict(event.stats) for line in lines for event in line.events)
        return collections.Counter(
            (s.get("hlo_module"), s["hlo_op"]) for s in stats if "hlo_op" in s
        )


@contextlib.contextmanager
def as_an_accelerator():
    """A batch of factorisations is then one operation too, as it is on a device."""
    with (
        mock.patch("jax.default_backend", lambda: "gpu"),
        mock.patch("jaxml._programs.guards._batch_shape", lambda eqn: ()),
    ):
        yield


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.operations", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["logistic", "small", "wide", "network"])
    parser.add_argument("--accelerator", action="store_true")
    options = parser.parse_args()
    with as_an_accelerator() if options.accelerator else contextlib.nullcontext():
        for name in options.workloads:
            run = prepare(KNOWN[name].task(), ON_JAX).run
            run()
            print(f"{name}: {executed(run).total():,} operations", flush=True)
