import gzip
import json

import pytest
from support.launch import python
from support.shard_cases import basic, pack, picture
from support.shards import by_rank, flat, load, numbers, write_shards
from support.written import members

import hf_shardsafe
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tfrecord.format import TFRecords
from hf_shardsafe.storage.shard import Shard


@pytest.mark.slow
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
    members += [("0019.txt", b"again"), ("0020.cls", b"20"), ("0020.png", picture(0)[:-30]), ("0001.json", b"{}")]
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
    refusal = command("repack", tmp_path / "*.tar", out, status=2)
    assert "truncated" in refusal
    assert "--on-error skip" in refusal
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


@pytest.mark.slow
def test_help_names_every_command():
    text = python("-m", "hf_shardsafe", "--help").stdout
    assert all(name in text for name in ("index", "inspect", "explain", "verify", "repack", "pack"))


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


def test_repack_leaves_no_tar_out_unasked(tmp_path, command):
    (tmp_path / "in").mkdir()
    for name in ("train-0", "extra"):
        (tmp_path / "in" / f"{name}.tar").write_bytes(pack([(f"{name}.cls", b"1")]))
    assert "extra.tar" in command("repack", tmp_path / "in", tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()
    assert command("repack", tmp_path / "in" / "*.tar", tmp_path / "all", "--json")["records"] == {"train": 2}
    assert command("repack", tmp_path / "in", tmp_path / "one", "--split", "train", "--json")["records"] == {"train": 1}


@pytest.mark.parametrize("extra", ["extra.tar", "more/0.tar"])
def test_repack_leaves_out_no_tar_that_the_card_does_not_name(tmp_path, command, extra):
    hf_shardsafe.write([{"cls": 1}], tmp_path / "in")
    (tmp_path / "in" / "more").mkdir()
    (tmp_path / "in" / extra).write_bytes(pack([("a.cls", b"1")]))
    assert extra in command("repack", tmp_path / "in", tmp_path / "out", status=2)
    assert command("repack", tmp_path / "in", tmp_path / "out", "--config", "default", "--json")["records"] == {
        "train": 1
    }


def test_repack_keeps_members_inside_the_folder(tmp_path, command):
    (tmp_path / "a.tar").write_bytes(pack([("/data/a.cls", b"1"), ("../b.cls", b"2")]))
    assert "outside the folder" in command("repack", tmp_path / "a.tar", tmp_path / "out")
    assert members(tmp_path / "out") == {"data/a.cls": b"1", "b.cls": b"2"}


def test_inspect_shows_100_percent_only_for_all(tmp_path, command):
    (tmp_path / "a.tar").write_bytes(pack([(f"{n}.cls", b"1") for n in range(2399)] + [("x.txt", b"")]))
    text = command("inspect", tmp_path)
    assert ">99.9%  2,399" in text
    assert "<0.1%  1" in text


@pytest.mark.parametrize("name", ["a.png", "a.csv", "a.unknown"])
@pytest.mark.parametrize("arguments", [["verify"], ["repack", "out"], ["inspect"], ["index"]])
def test_a_folder_of_loose_files_gets_one_line(tmp_path, command, name, arguments, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loose").mkdir()
    (tmp_path / "loose" / name).write_bytes(picture(0))
    output = command(arguments[0], "loose", *arguments[1:], status=2)
    assert output.startswith("error: No tar or TFRecord shards in 'loose'. To make shards of loose files")
    assert len(output) < 200


def test_shards_with_shard_size_is_not_silent(tmp_path, command, uneven):
    output = command("repack", uneven, tmp_path / "out", "--shards", 2, "--shard-size", "1KB")
    assert "--shard-size is ignored" in output
    assert "in 2 shards" in output


def test_repack_skips_broken_pictures(tmp_path, command):
    members = [(f"{n}.png", picture(n)[: -30 if n == 1 else None]) for n in range(3)]
    (tmp_path / "a.tar").write_bytes(pack(members))
    result = command("repack", tmp_path / "a.tar", tmp_path / "out", "--on-error", "skip", "--json")
    assert ["record '1'" in problem for problem in result["skipped"]] == [True]
    assert command("verify", tmp_path / "out", "--json") == {"shards": 1, "records": 2, "problems": []}


def test_push_needs_the_shards_to_be_in_the_repo(tmp_path, command, hub):
    write_shards(tmp_path / "local", [2, 2])
    write_shards(hub.root, [2])
    assert "'shard-001.tar' is not there" in command("index", tmp_path / "local", "--push", hub.repo, status=2)
    write_shards(hub.root, [2, 20])
    assert "another size" in command("index", tmp_path / "local", "--push", hub.repo, status=2)
    assert "commits" not in hub.stats()
    write_shards(hub.root, [2, 2])
    command("index", tmp_path / "local", "--push", hub.repo)
    assert "index    published" in command("inspect", hub.repo)


def test_dots_in_names_are_a_problem_until_the_last_dot_is_chosen(tmp_path, command):
    (tmp_path / "in").mkdir()
    members = [(f"{animal}.{n}.png", picture(n)) for animal in ("cat", "dog") for n in range(20)]
    (tmp_path / "in" / "a.tar").write_bytes(pack(members))
    (problem,) = command("verify", tmp_path / "in", "--json", status=1)["problems"]
    assert "cat.0.png" in problem["problem"]
    for arguments in (["inspect"], ["index", "--output", tmp_path / "index"], ["repack", tmp_path / "merged"]):
        status = 2 if arguments == ["inspect"] else 0
        assert "--key-split last" in command(arguments[0], tmp_path / "in", *arguments[1:], status=status)
        assert "warning" not in command(
            arguments[0],
            tmp_path / "in",
            *arguments[1:],
            "--key-split",
            "first",
            *["--overwrite"] * ("repack" in arguments),
        )
    assert "40 records in 1 shard: 0 problems" in command("verify", tmp_path / "in", "--key-split", "last")
    assert command("index", tmp_path / "in", "--key-split", "last", "--metadata", "--json")["records"] == 40
    command("repack", tmp_path / "in", tmp_path / "out", "--key-split", "last")
    assert command("index", tmp_path / "out", "--force", "--json")["records"] == 40
    assert command("verify", tmp_path / "out", "--json") == {"shards": 1, "records": 40, "problems": []}


def test_verify_finds_fields_that_are_never_together(tmp_path, command):
    write_shards(tmp_path, [12], name="images", members=lambda n: [(f"{n}.png", picture(n))])
    write_shards(tmp_path, [12], name="texts", members=lambda n: [(f"{n}.txt", b"a")])
    (problem,) = command("verify", tmp_path, "--json", status=1)["problems"]
    assert "join" in problem["problem"]
    assert "join" in command("repack", tmp_path / "*.tar", tmp_path / "out", status=2)


def test_numbered_frames_raise_no_alarm(tmp_path, command):
    write_shards(tmp_path / "in", [40], members=lambda n: [(f"clip{n}.{frame}.txt", b"a") for frame in range(12)])
    for arguments in (["verify"], ["inspect"], ["index"], ["repack", tmp_path / "out"]):
        assert "warning" not in command(arguments[0], tmp_path / "in", *arguments[1:])


def test_verify_finds_features_that_no_member_fills(tmp_path, command):
    write_shards(tmp_path, [3])
    header = {"dataset_info": {"features": [{"name": "jpg", "dtype": "image"}, {"name": "txt", "dtype": "string"}]}}
    (tmp_path / "README.md").write_text(f"---\n{json.dumps(header)}\n---\n")
    (problem,) = command("verify", tmp_path, "--json", status=1)["problems"]
    assert "jpg" in problem["problem"]


def test_tfrecords_of_another_message_need_a_flag(tmp_path, command):
    record = Record("", ("record",), [b"\x09" + bytes(8) + b"\x2a\x04scn1"], 0, Shard(""))
    (tmp_path / "a.tfrecord").write_bytes(b"".join(TFRecords().encode(record)))
    assert "--no-parse" in command("verify", tmp_path, status=1)
    assert "1 record in 1 shard: 0 problems" in command("verify", tmp_path, "--no-parse")


def test_verify_finds_a_shard_named_twice(tmp_path, command):
    write_shards(tmp_path, [2])
    assert "more than once" in command("verify", tmp_path / "shard-{000,000}.tar", status=1)


def test_verify_notes_repeated_keys_and_identical_media(tmp_path, command):
    write_shards(tmp_path / "train", [3, 2], members=lambda n: [(f"{n % 3}.png", picture(n))])
    write_shards(tmp_path / "test", [1], members=lambda n: [("0.png", picture(4))])
    assert "keys repeat in the split train, 2 in all" in command("verify", tmp_path)
    result = command("verify", tmp_path, "--duplicates", "--json")
    assert (result["problems"], list(result["repeated_keys"])) == ([], ["train"])
    (group,) = result["identical_media"]
    places = [(place["name"], place["shard"].removeprefix(str(tmp_path))) for place in group]
    assert places == [("1.png", "/train/shard-001.tar"), ("0.png", "/test/shard-000.tar")]


def test_verify_fetches_the_index_once(hub, command):
    write_shards(hub.root, [2])
    command("index", hub.root)
    manifest = hub.root / ".shardsafe" / "index.parquet"
    manifest.write_bytes(manifest.read_bytes()[:-1])
    assert command("verify", hub.repo).count("is not used") == 1
