"""Every Python block in the README and the manual runs, in order within its page."""

import importlib
import re
from pathlib import Path

import jax
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris

import jaxml as jm

ROOT = Path(__file__).parents[1]
# A line that prints, with a comment that gives the number or the list of numbers.
CLAIM = re.compile(r"^print\((.*)\)  # (\[?-?\d[-\d.e, ]*\]?)$", re.M)


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks(page)]


def imports(module):
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def check_claim(value, claimed):
    assert_allclose(jax.tree.leaves(value)[0], claimed, 5e-3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__", "check_claim": check_claim}
    with jax.numpy_rank_promotion("allow"):
        for number, block in enumerate(blocks(page)):
            if "import nnx" in block and not imports("flax.nnx"):
                continue
            code = CLAIM.sub(r"check_claim(\1, \2)", block)
            exec(compile(code, f"{page.name}, block {number}", "exec"), names)
    assert len(names) > 3
    assert page.name != "functions.md" or CLAIM.search(page.read_text())


def test_the_quickstart_is_the_readmes_example():
    assert (ROOT / "docs/quickstart.py").read_text().endswith(blocks(ROOT / "README.md")[0])


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    assert {*jm.__all__, "plot"} <= set(re.findall(r"^::: jaxml\.(\w+)$", pages, re.M))


def test_the_conversion_from_glmnet():
    """The expected values are glmnet 4.1's, for iris with alpha = 0.3 and lambda = 0.05."""
    data = load_iris().data
    x, y, l2, l1 = data[:, :3], data[:, 3], 150 * 0.05 * 0.7, 150 * 0.05 * 0.3
    line = jm.fit(jm.models.linear(l2 / y.std(), l1), x, y).to_frame()
    assert_allclose(line["coef"], [-0.41781807, 0.03524751, 0, 0.37551582], 1e-5)
    odds = jm.fit(jm.models.logistic(l2, l1), x, y > 1.5).to_frame()
    assert_allclose(odds["coef"], [-9.4466385, 0.6326212, 0.4428906, 0.8663102], 1e-5)
