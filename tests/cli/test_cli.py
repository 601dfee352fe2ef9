import gzip
import json

import pytest
from support.launch import python
from support.shard_cases import basic, pack, picture
from support.shards import by_rank, flat, load, numbers, write_shards

import hf_shardsafe
from hf_shardsafe.cli.main import main


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        returned = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert returned == status, err
        return json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.mark.parametrize("kind", ["folder", "glob", "url", "repo"])
def test_every_kind_of_source(hub, command, kind):
    write_shards(hub.root, [50, 30, 23])
    source = {
        "folder": hub.root,
        "glob": hub.root / "*.tar",
        "url": f"{hub.files_url}/shard-{{000..002}}.tar",
        "repo": hub.repo,
    }[kind]
    train = command("inspect", source, "--json")["splits"]["train"]
    assert (train["shards"], train["records"], train["fields"]) == (3, 103, {"cls": 103, "json": 103})
    ranks = command("explain", source, "--world-size", 4, "--batch-size", 8, "--json")["ranks"]
    assert [(rank["records"], rank["steps"], rank["padded"]) for rank in ranks] == [(26, 4, 0)] * 3 + [(26, 4, 1)]
    assert command("verify", source, "--json") == {"shards": 3, "records": 103, "problems": []}
    assert command("repack", source, hub.root.parent / "out", "--shards", 2, "--json")["records"] == {"train": 103}
    assert command("index", source, "--output", hub.root.parent / "index", "--json")["records"] == 103


def test_inspect_shows_coverage_and_the_index(tmp_path, command):
    (tmp_path / "a.tar").write_bytes(pack([*basic(3)[0], ("0003.cls", b"3"), ("0003.\x1b[2J", b"")]))
    text = command("inspect", tmp_path)
    assert "75.0%" in text
    assert "none; scanned on first use" in text
    assert "\x1b" not in text
    command("index", tmp_path)
    assert "index    published" in command("inspect", tmp_path)


def test_verify_lists_every_problem(tmp_path, command):
    members = basic(20)[0]
    members[6] = ("0003.cls", b"three")
    members += [("0019.txt", b"again"), ("0020.png", picture(0)[:-30]), ("0001.json", b"{}")]
    (tmp_path / "a.tar").write_bytes(pack(members))
    (tmp_path / "b.tar").write_bytes(pack(basic(8)[0])[:5000])
    (tmp_path / "c.tar").write_text("<html>")
    problems = command("verify", tmp_path, "--json", status=1)["problems"]
    found = [(problem["shard"][-5:], problem["key"]) for problem in problems]
    assert found == [*(("a.tar", key) for key in ("0003", "0019", "0020", "0001")), ("b.tar", "0002"), ("c.tar", None)]
    assert "6 problems" in command("verify", tmp_path, status=1)


def test_verify_checks_indexes_and_counts(tmp_path, command):
    write_shards(tmp_path, [5])
    (tmp_path / "sizes.json").write_text('{"shard-000.tar": 6}')
    assert "sizes.json says 6" in command("verify", tmp_path, status=1)
    (tmp_path / "sizes.json").unlink()
    command("index", tmp_path)
    write_shards(tmp_path, [5], first=9)
    assert "its index is stale" in command("verify", tmp_path, status=1)


def test_repack_evens_inflates_sorts_and_indexes(tmp_path, command):
    source = tmp_path / "in"
    write_shards(source / "train", [50, 3], compress=True)
    members = basic(8, 53)[0]
    (source / "train" / "z.tar.gz").write_bytes(gzip.compress(pack(members[0::2] + members[1::2])))
    write_shards(source / "test", [4], first=100)
    before = {path: path.read_bytes() for path in source.rglob("*.*")}
    command("repack", source, tmp_path / "out", "--shards", 3)
    assert {path: path.read_bytes() for path in source.rglob("*.*")} == before
    assert [len(load(path)) for path in sorted((tmp_path / "out").glob("train-*"))] == [21, 20, 20]
    splits = hf_shardsafe.load_dataset(
        str(tmp_path / "out"), streaming=True, remainder="keep", limits={"local_scan_bytes": 0}
    )
    assert (flat(by_rank(splits["train"], 4)), numbers(splits["test"])) == (list(range(61)), [100, 101, 102, 103])
    assert list(splits["train"])[-1]["txt"] == "caption 60"


def test_repack_with_damage_and_repeated_keys(tmp_path, command):
    (tmp_path / "a.tar").write_bytes(pack(basic(1)[0]))
    (tmp_path / "b.tar").write_bytes(pack(basic(8)[0])[:5000])
    out = tmp_path / "out"
    assert "truncated" in command("repack", tmp_path / "*.tar", out, status=2)
    assert "--prefix-keys" in command("repack", tmp_path / "*.tar", out, "--on-error", "skip", status=2)
    assert not list(out.iterdir())
    assert "skipped" in command("repack", tmp_path / "*.tar", out, "--on-error", "skip", "--prefix-keys")
    assert [row["__key__"] for row in load(out / "*.tar")] == ["000000/0000", "000001/0000", "000001/0001"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["inspect", "@/typo-*.tar"], "typo"),
        (["inspect", "@/no/such/folder"], "no/such/folder"),
        (["inspect", "@", "--split", "test"], "['train']"),
        (["verify", "pipe:cat x.tar"], "never run"),
        (["index", "nosuch://bucket/x"], "nosuch"),
        (["repack", "@", "@/out"], "inside SOURCE"),
        (["repack", "@/*.tar", "@"], "new or empty"),
        (["index", "@", "--push"], "--push REPO"),
        (["index", "@", "--output", "@/shard-000.tar/x"], "--output"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, command, arguments, words):
    write_shards(tmp_path, [2])
    output = command(*(argument.replace("@", str(tmp_path)) for argument in arguments), status=2)
    assert output.startswith("error: ")
    assert output.count("\n") == 1
    assert words in output


def test_help_names_every_command():
    text = python("-m", "hf_shardsafe", "--help").stdout
    assert all(name in text for name in ("index", "inspect", "explain", "verify", "repack"))


def test_repack_keeps_splits_of_any_name(tmp_path, command):
    for first, name in enumerate(["a", "b"]):
        write_shards(tmp_path / "in", [1], first, name=name)
    files = [{"split": "test_clean", "path": "a-*"}, {"split": "test_other", "path": "b-*"}]
    (tmp_path / "in" / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'default', 'data_files': files}])}\n---\n"
    )
    command("repack", tmp_path / "in", tmp_path / "out")
    splits = hf_shardsafe.load_dataset(str(tmp_path / "out"), streaming=True)
    assert {name: numbers(split) for name, split in splits.items()} == {"test_clean": [0], "test_other": [1]}
