import gc
import os
from pathlib import Path

import jax
import pytest

# Compiling takes most of the suite's time, and optimising tiny programs is not worth it.
# Set XLA_FLAGS, even to nothing, to test the code that users get.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK)

jax.config.update("jax_numpy_rank_promotion", "raise")
# Tracing is the rest of the time. It would record a traceback for each operation, and its many
# small objects would keep the garbage collector running.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 20, 20)


@pytest.fixture
def compilations():
    """A list that gains the name of each program that XLA compiles."""
    names = []

    def record(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture
def beside_device(monkeypatch):
    """Has small programs make a linear model's passes, as an accelerator does with large work."""
    monkeypatch.setattr("jaxml._runtime.placement.suits_host", lambda data, fits: False)


@pytest.fixture
def compiled(monkeypatch, beside_device):
    """Compiles a linear model's whole solver, as `jit` does, but with concrete data."""
    monkeypatch.setattr("jaxml.solvers._glm.dispatch._loops_on_host", lambda problems: False)


@pytest.fixture(params=["numpy", "device", "jax"])
def namespace(request):
    """Runs a test of linear models in each of their three ways."""
    if request.param != "numpy":
        request.getfixturevalue("compiled" if request.param == "jax" else "beside_device")
    return request.param


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Linux allows a process 65,530 memory maps, and every compiled kernel holds a few."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()
