"""Every Python block in the README and the manual runs, in order within its page."""

import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    with jax.numpy_rank_promotion("allow"):
        for number, block in enumerate(blocks(page)):
            exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    assert len(names) > 2


def test_the_quickstart_is_the_readmes_example():
    assert (ROOT / "docs/quickstart.py").read_text().endswith(blocks(ROOT / "README.md")[0])
