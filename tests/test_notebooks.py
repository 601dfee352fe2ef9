"""Runs each notebook from top to bottom. They assert their own claims; this checks what they display."""

import os
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
SHOWN = {
    "explore": {"Streaming dataset": 1, "not counted yet": 1, '<img src="data:image/png': 5 + 4 + 5},
    "few_shards": {"<svg": 1, ">rank 7</text>": 1, ">stock: steps</th>": 2},
    "resume": {"<svg": 1, ">rank 3</text>": 1},
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def execute(notebook, scratch):
    # With no folder to search, the only kernel is ipykernel's own, on this interpreter.
    manager = AsyncKernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), connection_file=str(scratch / "kernel.json")
    )
    client = NotebookClient(notebook, manager, timeout=120, resources={"metadata": {"path": FOLDER}})
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "IPYTHONDIR": str(scratch), "TMPDIR": str(scratch)}
    client.execute(env=environment, cleanup_kc=True)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_every_notebook_is_listed_and_stored_without_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == SHOWN.keys()
    for notebook in map(read, SHOWN):
        nbformat.validate(notebook)
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.parametrize("name", SHOWN)
def test_a_notebook_runs_and_shows_its_views(name, tmp_path):
    outputs = execute(read(name), tmp_path)
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert {text: html.count(text) for text in SHOWN[name]} == SHOWN[name]
    # A view that fails to render does not fail its cell.
    assert [output for output in outputs if output.output_type == "error"] == []
    assert [output.text for output in outputs if "ShardSafeWarning" in output.get("text", "")] == []
