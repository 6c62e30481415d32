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
def compiled(monkeypatch):
    """Sends linear models to JAX even with NumPy data, as an accelerator does with large work."""
    monkeypatch.setattr("jaxml.fitting._training._REPAYS_COMPILING", 0)
    monkeypatch.setattr("jaxml.fitting._training.on_cpu", lambda: False)


@pytest.fixture(params=["numpy", "jax"])
def namespace(request):
    """Runs a test of linear models on each."""
    if request.param == "jax":
        request.getfixturevalue("compiled")
    return request.param


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Linux allows a process 65,530 memory maps, and every compiled kernel holds a few."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()
