"""Every notebook runs cleanly, and is stored with the outputs of one run from top to bottom."""

from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

import jaxml

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def complaints(notebook):
    """The errors, and whatever was written to stderr."""
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    return [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]


def kinds(notebook):
    """Whether each cell printed, showed a value, or drew."""
    return [{output.output_type for output in cell.outputs} for cell in code_cells(notebook)]


@each_notebook
def test_outputs_are_saved_in_order(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert any("display_data" in cell for cell in kinds(notebook))
    assert not complaints(notebook)


@each_notebook
def test_it_runs_and_shows_what_is_saved(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(jaxml.__file__).parents[1]))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("TQDM_DISABLE", "1")  # A slow machine would draw progress bars on stderr.
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # More would only spin, on matrices this small.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    if "research" in path.stem:  # It trains for long enough to repay XLA's optimiser.
        monkeypatch.delenv("XLA_FLAGS")
    notebook = nbformat.read(path, as_version=4)
    saved = kinds(notebook)

    # With no folders to search, the only kernel is that of this interpreter.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, kernel, timeout=600, startup_timeout=300)
    client.execute(cwd=tmp_path, cleanup_kc=True)

    assert not complaints(notebook)
    assert kinds(notebook) == saved
