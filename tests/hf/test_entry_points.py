import json
import pickle
import warnings
from pathlib import Path

import datasets
import pytest
from support.launch import ROOT, python
from support.shard_cases import pack
from support.shards import by_rank, load, numbers, unregistered, write_shards

import hf_shardsafe
from hf_shardsafe import ShardSafeError, ShardSafeWarning, compat
from hf_shardsafe.hf.dataset.streaming import StreamingDataset


def card(folder, options="", files="data/*.tar"):
    header = f"configs:\n- config_name: default\n  data_files:\n  - split: train\n    path: {files}\n"
    (folder / "README.md").write_text(f"---\n{header}{options}---\n# A card\n")


def test_importing_changes_and_loads_nothing():
    python("-c", "import sys, hf_shardsafe; assert not {'datasets', 'torch', 'numpy'} & set(sys.modules)")


def test_register_and_unregister_are_idempotent(uneven):
    def kind():
        return type(datasets.load_dataset("webdataset", data_files=uneven, split="train", streaming=True))

    before = dict(compat.PACKAGED_MODULES)
    for switch, expected in [
        (hf_shardsafe.register, StreamingDataset),
        (hf_shardsafe.unregister, datasets.IterableDataset),
    ]:
        switch()
        switch()
        assert kind() is expected
    assert before == compat.PACKAGED_MODULES


def test_a_loaded_dataset_still_splits_after_unregister(uneven):
    dataset = load(uneven)
    with unregistered():
        for world_size, share in [(3, 35), (4, 26)]:
            parts = by_rank(dataset, world_size)
            assert [len(part) for part in parts] == [share] * world_size
            assert {number for part in parts for number in part} == set(range(103))


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("place", ["folder", "hub"])
def test_folders_and_repos(hub, place, streaming):
    write_shards(hub.root / "train", [4, 2])
    write_shards(hub.root / "test", [3], first=6)
    source = str(hub.root) if place == "folder" else hub.repo
    splits = hf_shardsafe.load_dataset(source, streaming=streaming)
    assert {name: numbers(split) for name, split in splits.items()} == {"train": [*range(6)], "test": [6, 7, 8]}
    assert numbers(hf_shardsafe.load_dataset(source, split="train+test", streaming=streaming)) == list(range(9))
    assert numbers(hf_shardsafe.load_dataset(source, data_dir="test", streaming=streaming)["train"]) == [6, 7, 8]
    ranged = hf_shardsafe.load_dataset(source, data_files="train/shard-{000..001}.tar", streaming=streaming)
    assert numbers(ranged["train"]) == list(range(6))
    assert numbers(hf_shardsafe.load_dataset(source, data_files=[], streaming=streaming)["train"]) == []
    some = hf_shardsafe.load_dataset(source, data_files={"a": [], "b": "test/*.tar"}, streaming=streaming)
    assert (numbers(some["a"]), numbers(some["b"])) == ([], [6, 7, 8])


def test_the_builder_used_directly_and_data_dir(uneven, tmp_path):
    builder = hf_shardsafe.WebDataset(data_files=uneven)
    assert [len(part) for part in by_rank(builder.as_streaming_dataset("train"), 5)] == [21] * 5
    builder.download_and_prepare()
    assert numbers(builder.as_dataset("train")) == list(range(103))
    assert (
        len(hf_shardsafe.load_dataset("webdataset", data_dir=str(tmp_path / "uneven"), streaming=True)["train"]) == 103
    )


@pytest.mark.slow
def test_num_proc_and_a_changed_shard(uneven, tmp_path):
    assert numbers(load(uneven, streaming=False, num_proc=2)) == list(range(103))
    write_shards(tmp_path / "uneven", [49])
    assert len(load(uneven, streaming=False, num_proc=2)) == 102
    (tmp_path / "uneven" / "shard-002.tar").write_bytes(pack([("1.cls", b"x")]))
    with pytest.raises(hf_shardsafe.ShardError, match=r"shard-002\.tar, record '1'"):
        load(uneven, streaming=False, num_proc=2)


def test_tgz_folders(tmp_path):
    write_shards(tmp_path, [2, 3], compress=True)
    for path in tmp_path.glob("*.tar.gz"):
        path.rename(str(path).replace(".tar.gz", ".tgz"))
    assert numbers(hf_shardsafe.load_dataset(str(tmp_path), split="train", streaming=True)) == list(range(5))


def test_other_formats_behave_as_before(tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"cls": 1}))
    (tmp_path / "extra.tgz").write_bytes(b"")
    with pytest.warns(ShardSafeWarning, match="extra.tgz"):
        hf_shardsafe.register()
        dataset = datasets.load_dataset(str(tmp_path), split="train", streaming=True)
    assert (type(dataset), numbers(dataset), by_rank(dataset, 2)) == (datasets.IterableDataset, [1, 1], [[1], [1]])
    card(tmp_path, files="'*'")
    with pytest.warns(ShardSafeWarning, match="extra.tgz"):
        assert numbers(hf_shardsafe.load_dataset(str(tmp_path), split="train")) == [1, 1]
    with pytest.raises(ValueError, match="Empty 'data_files'"):
        hf_shardsafe.load_dataset("json", data_files=[])


@pytest.mark.parametrize("streaming", [True, False])
def test_empty_splits(uneven, tmp_path, streaming):
    for files in ([], {"train": []}):
        empty = load(files, streaming=streaming)
        assert (list(empty), len(empty)) == ([], 0)
    hollow = [str(tmp_path / f"hollow-{number}.tar") for number in range(9)]
    for path in hollow:
        Path(path).write_bytes(pack([]))
    files = {
        "none": [],
        "hollow": hollow[:1],
        "full": [*hollow, uneven],
    }
    splits = hf_shardsafe.load_dataset("webdataset", data_files=files, streaming=streaming)
    assert {name: len(list(split)) for name, split in splits.items()} == {"none": 0, "hollow": 0, "full": 103}
    assert splits["none"].features == splits["hollow"].features == load(uneven).features


def test_an_empty_dataset_is_true_and_takes_every_step():
    empty = load([])
    assert empty
    assert by_rank(empty.shuffle(seed=0).rename_column("a", "b").decode(False).map(dict).take(3), 2) == [[], []]


def test_a_pattern_that_matches_nothing_is_named(uneven, tmp_path):
    for missing in (str(tmp_path / "typo-*.tar"), str(tmp_path / "typo.tar")):
        with pytest.raises(FileNotFoundError, match="typo"):
            load([uneven, missing])
    card(tmp_path, "  - split: test\n    path: typo/*.tar\n", "uneven/*.tar")
    with pytest.raises(FileNotFoundError, match="typo"):
        hf_shardsafe.load_dataset(str(tmp_path), streaming=True)


def test_a_rank_with_no_files_and_no_process_group_warns_once(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        empty = load([])
        assert (list(empty), list(empty), empty.features) == ([], [], None)
    assert sum("pool_ranks" in str(warning.message) for warning in caught) == 1
    with pytest.raises(ShardSafeError, match="process group"):
        load([], pool_ranks=True)


def test_options_in_a_card_which_stock_still_loads(hub):
    write_shards(hub.root / "data", [5, 2])
    card(hub.root, "  remainder: drop\n  columns: [cls]\n")
    dataset = hf_shardsafe.load_dataset(hub.repo, split="train", streaming=True)
    assert (by_rank(dataset, 3), dataset.column_names) == ([[0, 1], [3, 4], [5, 6]], ["cls", "__key__", "__url__"])
    assert by_rank(hf_shardsafe.load_dataset(hub.repo, split="train", streaming=True, remainder="keep"), 3)[0] == [
        0,
        1,
        2,
    ]
    with unregistered():
        assert numbers(datasets.load_dataset(hub.repo, split="train", streaming=True)) == list(range(7))


@pytest.mark.parametrize(
    "line",
    [
        "index: /etc",
        "index: ../x",
        "index: http://127.0.0.1:9/x",
        "pool_ranks: true",
        "limits: {retries: 99}",
        "shard_cache_bytes: 9",
        "decode_size: 9",
    ],
)
def test_a_card_cannot_reach_outside_its_repo(hub, line):
    write_shards(hub.root / "data", [2])
    card(hub.root, f"  {line}\n")
    with pytest.raises(ShardSafeError, match="card may"):
        hf_shardsafe.load_dataset(hub.repo, streaming=True)


def test_a_card_cannot_name_local_files(hub, uneven):
    write_shards(hub.root / "data", [2])
    card(hub.root, f"  - split: test\n    path: {uneven}\n")
    with pytest.raises(ShardSafeError, match="outside its own repo"):
        hf_shardsafe.load_dataset(hub.repo, streaming=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("remainder", "even"),
        ("batch_size", 0),
        ("on_error", "warn"),
        ("columns", "cls"),
        ("key_split", "middle"),
        ("decode_size", 0),
        ("parse", "no"),
        ("limits", {"size": 1}),
        ("columns", ["typo"]),
    ],
)
def test_bad_options_are_named(uneven, name, value):
    with pytest.raises(ShardSafeError, match=name.rstrip("s")):
        load(uneven, **{name: value})


def test_the_example_script(tmp_path, monkeypatch):
    folder = tmp_path / "boxes"
    (folder / "data").mkdir(parents=True)
    members = [
        (f"{i}.{field}", data) for i in range(5) for field, data in (("cls", b"%d" % i), ("csv", b"cat,1,2,3,4\n"))
    ]
    (folder / "data" / "train-000.tar").write_bytes(pack(members))
    (folder / "boxes.py").write_text((ROOT / "examples" / "boxes.py").read_text())
    if datasets.__version__.startswith("3."):
        dataset = datasets.load_dataset(str(folder), split="train", streaming=True, trust_remote_code=True)
        assert len(datasets.load_dataset(str(folder), split="train", trust_remote_code=True)) == 5
    else:
        monkeypatch.syspath_prepend(folder)
        dataset = __import__("boxes").Boxes(base_path=str(folder)).as_streaming_dataset("train")
    assert next(iter(dataset))["csv"] == [{"label": "cat", "box": [1.0, 2.0, 3.0, 4.0]}]
    assert by_rank(dataset, 2) == [[0, 1, 2], [3, 4, 3]]


def test_nothing_is_written_beside_the_package(uneven):
    load(uneven)
    pickle.loads(pickle.dumps(hf_shardsafe.WebDataset(data_files=uneven)))
    assert not [*ROOT.glob("hf_shardsafe.lock"), *(ROOT / "hf_shardsafe").rglob("*.lock")]
