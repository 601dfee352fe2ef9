"""The manual's Python and `hf-shardsafe` commands are run, a page at a time, in a folder of sample data."""

import inspect
import re
import shlex
import sys
from dataclasses import fields

import pytest
import tfrecord
from support.launch import ROOT
from support.shard_cases import npy, pack

import hf_shardsafe
from hf_shardsafe.cli.main import main
from hf_shardsafe.hf.builder.options import ShardConfig
from hf_shardsafe.limits import Limits

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    found = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language == "python" or code.startswith("hf-shardsafe")]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    for folder in (tmp_path / "data", hub.root):
        __import__("digits").write_shards(folder, (50, 30, 23))
    del sys.modules["digits"]
    (tmp_path / "tokens.tar").write_bytes(pack([(f"{i}.npy", npy(list(range(500 + i)))) for i in range(20)]))
    for name in ("web", "books"):
        writer = tfrecord.TFRecordWriter(f"{name}.tfrecord")
        for number in range(50):
            writer.write({"tokens": ([number, 1, 2], "int"), "label": (number, "int")})
        writer.close()
    names = {"__name__": "page"}
    for language, code in blocks(page):
        code = code.replace("org/name", hub.repo).replace("https://example.org", hub.files_url)
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            assert [main(shlex.split(line, comments=True)[1:]) for line in code.splitlines()] == [0] * code.count("\n")


def test_every_option_and_limit_is_documented():
    text = (ROOT / "docs" / "options.md").read_text()
    names = [*ShardConfig.__annotations__, *(field.name for field in fields(Limits))]
    assert [name for name in names if f"| `{name}` |" not in text] == []


@pytest.mark.parametrize("name", [*hf_shardsafe.__all__, "DataLoader", "TrainerMixin"])
def test_every_public_name_is_in_the_reference_and_has_an_example(name):
    public = getattr(hf_shardsafe, name)
    (arguments,) = re.findall(
        rf"^\|[^|]*`{name}(\(.*?\))?`", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE
    )
    assert "Example:" in public.__doc__
    if inspect.isfunction(public) or name == "DataLoader":
        parameters = [one for one in inspect.signature(public).parameters if one != "args"]
        assert re.findall(r"(?:\(|, )\**(\w+)", arguments) == parameters
        assert [one for one in parameters if one not in public.__doc__] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
