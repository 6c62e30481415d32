"""Each of JAX's ways to place data gives the same result.

All the models in all the ways take ten minutes, so that is run only with `EVERY_PLACEMENT=1`.
"""

import os

import pytest
from numpy.testing import assert_allclose
from runtime import placed
from runtime.processes import run

SOME = [["ridge"], ["network:committed:jit, set_mesh", "k-means:sharded", "logistic:both axes"]]
ALL = [[name] for name in placed.MODELS]


@pytest.mark.parametrize("cases", ALL if os.environ.get("EVERY_PLACEMENT") else SOME, ids=str)
def test_results_do_not_depend_on_the_place(cases):
    found = run(placed, cases)
    assert len(found) == len(cases)
    for plain, *others in found:
        assert_allclose(others, [plain] * len(others), 1e-3, 1e-4)
