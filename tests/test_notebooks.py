"""Runs each notebook from top to bottom. They assert their own claims; this checks what they display and store."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "notebooks"
REFRESH = runpy.run_path(str(FOLDER / "refresh.py"))
#: How often each text stands in a notebook's HTML and printed outputs. Unless it is listed, there is no warning.
SHOWN = {
    "explore": {"Streaming dataset": 1, "<img ": 6 + 5 + 12 + 12, 'class="broken"': 1, "ShardSafeWarning": 1},
    "few_shards": {"<svg": 1, ">rank 7</text>": 1, ">stock: steps</th>": 2},
    "resume": {"<svg": 1, ">rank 3</text>": 1},
    "subset_and_join": {"<img ": 6 + 6, "<svg": 1, "wrote 300 records in 3 shards": 1, "held-out crops are right": 1},
}
MOST_BYTES = 400_000


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def text_of(notebook):
    """All that it displays or prints, but for pictures."""
    outputs = outputs_of(notebook)
    shown = [output.get("data", {}).get(kind, "") for output in outputs for kind in ("text/html", "text/plain")]
    return "".join(shown + [output.get("text", "") for output in outputs])


def pictures_by_cell(notebook):
    kinds = ([kind for output in cell.get("outputs", []) for kind in output.get("data", {})] for cell in notebook.cells)
    return [[kind for kind in of_a_cell if kind.startswith("image/")] for of_a_cell in kinds]


def test_every_notebook_is_listed():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == SHOWN.keys()


@pytest.mark.parametrize("name", SHOWN)
def test_stored_outputs_are_small_free_of_local_paths_and_fit_for_github(name):
    notebook = read(name)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "Run `make notebooks`."
    assert (FOLDER / f"{name}.ipynb").stat().st_size < MOST_BYTES
    assert re.findall(r"/(?:tmp|home|root|Users|var|opt|usr)/\S*|\S*\.py:\d+|site-packages", text_of(notebook)) == []
    assert re.findall("<svg|<img", text_of(notebook)) == []
    assert any(pictures_by_cell(notebook))


@pytest.mark.slow
@pytest.mark.parametrize("name", SHOWN)
def test_a_notebook_runs_and_shows_its_views(name, tmp_path):
    notebook, expected = read(name), {"ShardSafeWarning": 0} | SHOWN[name]
    REFRESH["execute"](notebook, tmp_path)
    assert {text: text_of(notebook).count(text) for text in expected} == expected
    # A view that fails to render does not fail its cell.
    assert [output for output in outputs_of(notebook) if output.output_type == "error"] == []
    fresh = REFRESH["make_storable"](notebook, tmp_path)
    assert str(tmp_path) not in text_of(fresh)
    assert pictures_by_cell(fresh) == pictures_by_cell(read(name)), "Run `make notebooks`."
