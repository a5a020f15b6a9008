"""Executes every notebook, at small sizes and from another folder."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
SMALL_SIZES = "n_rows, n_runs, step = 2000, 5, 8"


def test_there_are_six_small_notebooks():
    assert len(NOTEBOOKS) == 6
    assert max(path.stat().st_size for path in NOTEBOOKS) < 300_000


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_draws_and_names_its_back_end(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")  # the kernel then draws inline, as it does for users
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += f"\n{SMALL_SIZES}"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert re.search("Back end used: (cuda|numba|numpy)", printed)
    assert "Warning" not in printed
    assert not any(tmp_path.iterdir())
