"""One device, several, and two processes all give the same results."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from devices import job
from numpy.testing import assert_allclose


def run(*argument_lists):
    environment = os.environ | {
        "PYTHONPATH": str(Path(job.__file__).parents[1]),
        "JAX_PLATFORMS": "cpu",
    }
    commands = [
        [sys.executable, job.__file__, *map(str, arguments)] for arguments in argument_lists
    ]
    processes = [
        subprocess.Popen(c, env=environment, stdout=subprocess.PIPE, text=True) for c in commands
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [result for output in outputs for result in json.loads(output.splitlines()[-1])]


@pytest.fixture(scope="module")
def expected():
    return job.results(None)


def test_one_two_and_eight_devices_agree(expected):
    assert_allclose([job.results(job.mesh(1, "fits")), *run([])], [expected] * 4, 1e-6, 1e-9)


def test_two_processes_that_hold_different_rows_agree(expected):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    assert_allclose(run([port, 0], [port, 1]), [expected] * 4, 1e-6, 1e-9)
