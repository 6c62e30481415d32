"""Memory limits and interrupts."""

import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from datasets import FOLDS, simulate
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import losses, models, solvers
from jaxml._programs import jit, memory
from jaxml._runtime import batching, progress


def test_too_many_results_are_refused_before_compiling(compilations):
    model = models.custom(
        lambda key: jnp.zeros((40_000, 4)),
        lambda w, row: jnp.sum(w @ row),
        losses.squared_error,
        solver=solvers.descent(optax.sgd(0.1), steps=1),
    )
    with pytest.raises(MemoryError, match=r"Holding 4,000,000 fits needs about 10,2\d\d\.\d GB"):
        jm.cross_validate(model, *simulate("linear"), FOLDS, seeds=1_000_000)
    assert not any("lambda" in name for name in compilations)


def test_data_that_cannot_fit_are_refused(monkeypatch, namespace):
    monkeypatch.setattr(memory, "on_device" if namespace == "jax" else "on_host", lambda: 5000)
    with pytest.raises(MemoryError, match="Fitting 120 x 4 features needs about"):
        jm.fit(models.linear(), *simulate("linear"))


def test_chunks_shrink_to_fit(monkeypatch):
    program = jit(
        lambda v, index: (jnp.sin(index[:, None] * v[None]), jnp.full(index.shape, len(index)))
    )
    monkeypatch.setattr(memory, "on_device", lambda: 25_000)
    values, sizes = batching.in_chunks(program, jnp.ones(1000), 50, size=16)
    assert_allclose(values[:, 0], np.sin(np.arange(50)), atol=1e-6)
    assert set(sizes) == {5}


def test_an_interrupt_stops_the_remaining_chunks(monkeypatch):
    seen, interrupted = [], threading.Event()

    def note(indices):
        seen.append(indices)
        if indices[0] > 0:
            interrupted.wait(60)
        return indices

    def interrupt(done):
        raise KeyboardInterrupt

    monkeypatch.setattr(progress, "report", interrupt)
    program = jit(lambda _, indices: jax.pure_callback(note, indices, indices))
    with pytest.raises(KeyboardInterrupt):
        batching.in_chunks(program, None, 5000, size=1)
    interrupted.set()
    assert len(seen) <= 1 + os.cpu_count()


def test_an_interrupt_stops_a_bootstrap(monkeypatch):
    seen = []

    def estimator(rows):
        jax.debug.callback(seen.append, rows[0])
        return rows.mean()

    def interrupt(done):
        raise KeyboardInterrupt

    monkeypatch.setattr(progress, "report", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jm.bootstrap(estimator, np.arange(9.0), key=jax.random.key(0), repeats=100_000)
    jax.effects_barrier()
    assert len(seen) < 50_000


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/one", {"jobs/one/memory.max": "max", "jobs/memory.max": "4096"}),
        ("3:cpu:/a\n2:memory:/elsewhere", {"memory/memory.limit_in_bytes": "4096"}),
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limit_is_found(membership, files, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(memory.cgroup_limits(tmp_path)) == [4096]
