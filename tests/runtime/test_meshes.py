"""One device, several, and two processes all give the same results."""

import socket

import pytest
from numpy.testing import assert_allclose
from runtime import job
from runtime.processes import run


@pytest.fixture(scope="module")
def expected():
    return job.results(None)


def test_one_two_and_eight_devices_agree(expected):
    *several, passes = run(job, [])
    assert_allclose([job.results(job.mesh(1, "fits")), *several], [expected] * 4, 1e-6, 1e-9)
    assert passes == job.passes_from_a_sample(None)


def test_two_processes_that_hold_different_rows_agree(expected):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    assert_allclose(run(job, [port, 0], [port, 1]), [expected] * 4, 1e-6, 1e-9)
