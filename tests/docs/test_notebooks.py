"""The notebooks assert their own claims, so running them is the test.

To store new outputs in them: python tests/docs/test_notebooks.py [notebook ...]
"""

import re
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))
SECONDS_PER_CELL = 90

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shown(notebook, mime_type):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    return [output.data[mime_type] for output in outputs if mime_type in output.get("data", {})]


def printed(notebook):
    return "".join(output.get("text", "") for cell in code_cells(notebook) for output in cell.outputs)


def assert_shows_a_picture_and_a_plan(notebook):
    assert shown(notebook, "image/png")
    assert any("<table>" in html and "global batch size" in html for html in shown(notebook, "text/html"))


def test_the_notebooks_are_numbered_without_gaps():
    assert [path.name[0] for path in NOTEBOOKS] == ["1", "2", "3", "4", "5"]


@each_notebook
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    # The user's own kernels, start-up files and plot settings stay out of it.
    for name in "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR", "MPLCONFIGDIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    folder = tmp_path / "work"
    folder.mkdir()
    notebook = nbformat.read(path, as_version=4)

    NotebookClient(notebook, timeout=SECONDS_PER_CELL, resources={"metadata": {"path": folder}}).execute()

    assert_shows_a_picture_and_a_plan(notebook)
    assert not list(folder.iterdir())


@each_notebook
def test_a_notebook_reads_well_without_running(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not [output for cell in cells for output in cell.outputs if output.output_type == "error"]
    assert_shows_a_picture_and_a_plan(notebook)
    tables = [re.sub("<[^>]*>", " ", html) for html in shown(notebook, "text/html")]
    text = "\n".join([printed(notebook), *shown(notebook, "text/plain"), *tables])
    assert not re.findall(r"(?<!\w)/[\w.]+/\S*|\w*Warning\b", text)


@each_notebook
def test_a_notebook_links_to_files_that_exist(path):
    prose = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "markdown")
    assert not [link for link in re.findall(r"\]\(([^)]+)\)", prose) if not (path.parent / link).exists()]


def store_outputs(path):
    """Plans and messages name files by absolute path, so the notebook's temporary folder is stored as "data"."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=SECONDS_PER_CELL, record_timing=False).execute()
    scratch = re.escape(tempfile.gettempdir()) + r"/tmp\w{8}(?=/)"
    path.write_text(re.sub(scratch, "data", nbformat.writes(notebook)) + "\n", encoding="utf-8")


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        store_outputs(Path(path))
