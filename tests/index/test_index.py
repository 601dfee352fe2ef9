import json
import shutil

import datasets
import pyarrow.parquet as pq
import pytest
from datasets.distributed import split_dataset_by_node
from support.launch import torchrun
from support.shard_cases import pack
from support.shards import by_rank, change_unnoticed, flat, load, members_of, numbers, unregistered, write_shards
from tfrecord.writer import TFRecordWriter

import hf_shardsafe
from hf_shardsafe import ShardSafeError, ShardSafeWarning
from hf_shardsafe.cli.main import main
from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.index import lookup
from hf_shardsafe.index.manifest import encode_index
from hf_shardsafe.storage.local import describe_local
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig

COUNTS = [50, 30, 20]
EVERYTHING = list(range(100))
NEVER_SCAN = {"limits": {"local_scan_bytes": 0, "remote_scan_bytes": 0}}


@pytest.fixture
def indexed(tmp_path, cache):
    pattern = write_shards(tmp_path / "data", COUNTS)
    assert main(["index", str(tmp_path / "data")]) == 0
    shutil.rmtree(cache / "shardsafe")
    return pattern


def test_an_index_survives_a_copy_and_stock_ignores_it(indexed, tmp_path, scans):
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copy)
    dataset = hf_shardsafe.load_dataset(str(tmp_path / "copy"), split="train", streaming=True, **NEVER_SCAN)
    assert (len(dataset), sorted(flat(by_rank(dataset.shuffle(seed=0), 4))), scans) == (100, EVERYTHING, [])
    with unregistered():
        assert numbers(datasets.load_dataset(str(tmp_path / "copy"), split="train", streaming=True)) == EVERYTHING


def test_only_new_and_changed_shards_are_scanned(indexed, tmp_path, scans):
    write_shards(tmp_path / "data", [49])
    write_shards(tmp_path / "data", [7], first=100, name="shard-new")
    assert main(["index", str(tmp_path / "data" / "shard-new-*.tar")]) == main(["index", str(tmp_path / "data")]) == 0
    assert scans == ["shard-new-000.tar", "shard-000.tar"]
    assert len(load(indexed, **NEVER_SCAN)) == 106
    assert len(list((tmp_path / "data" / ".shardsafe").iterdir())) == 3


def test_indexing_continues_after_an_interruption(tmp_path, scans, monkeypatch):
    write_shards(tmp_path, COUNTS)

    def interrupted(*args, real=lookup.scan):
        if args[2].name == "shard-002.tar":
            raise KeyboardInterrupt
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(lookup, "scan", interrupted)
        assert main(["index", str(tmp_path), "--jobs", "1"]) == 130
    assert main(["index", str(tmp_path)]) == 0
    assert scans == ["shard-000.tar", "shard-001.tar", "shard-002.tar"]


@pytest.mark.slow
def test_indexing_in_processes_and_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_shardsafe.tables.scanning._WORTH_PROCESSES", 0)
    patterns = [write_shards(tmp_path / name, COUNTS) for name in ("processes", "ranks")]
    assert main(["index", str(tmp_path / "processes"), "--jobs", "2"]) == 0
    output = torchrun(2, "-m", "hf_shardsafe", "index", tmp_path / "ranks").stdout
    assert output.count("100 records in 3 shards") == 1
    assert [flat(by_rank(load(pattern, **NEVER_SCAN), 4)) for pattern in patterns] == [EVERYTHING] * 2


def test_an_index_elsewhere(tmp_path, hub):
    for split, first in (("train", 0), ("test", 100)):
        write_shards(tmp_path / "data" / split, COUNTS if not first else [4], first)
    assert main(["index", str(tmp_path / "data"), "--output", str(hub.root / "index")]) == 0
    assert not list((tmp_path / "data").rglob(".shardsafe"))
    for place in (hub.root / "index", f"{hub.files_url}/index/index.parquet"):
        splits = hf_shardsafe.load_dataset(str(tmp_path / "data"), streaming=True, index=place, **NEVER_SCAN)
        assert (flat(by_rank(splits["train"], 4)), len(splits["test"])) == (EVERYTHING, 4)
    with pytest.raises(FileNotFoundError, match="No index at"):
        load(tmp_path / "data" / "test" / "*.tar", index=str(tmp_path / "typo"))


@pytest.mark.slow
def test_push_and_card(hub, scans, capsys):
    write_shards(hub.root / "data", COUNTS)
    card = "---\n# keep me\nlicense: mit\ndataset_info:\n  features: []\ntags: [a,   b]\n---\n# Title\n\n---\ntext\n"
    (hub.root / "README.md").write_text(card)
    assert main(["index", hub.repo]) == 2
    assert "--push" in capsys.readouterr().err
    assert main(["index", hub.repo, "--push", "--card"]) == 0
    assert hub.stats()["commits"] == 1
    written = (hub.root / "README.md").read_text()
    assert written.startswith("---\n# keep me\nlicense: mit\ndataset_info:\n")
    assert written.endswith("tags: [a,   b]\n---\n# Title\n\n---\ntext\n")
    assert "num_examples: 100" in written
    dataset = hf_shardsafe.load_dataset(hub.repo, split="train", streaming=True, **NEVER_SCAN)
    assert (flat(by_rank(dataset, 4)), len(scans)) == (EVERYTHING, 3)
    with unregistered():
        stock = datasets.load_dataset(hub.repo, split="train")
    assert (len(stock), stock.features) == (100, dataset.features)


def test_a_local_folder_gets_a_card_and_is_pushed(hub, tmp_path):
    write_shards(tmp_path / "mine", COUNTS)
    shutil.copytree(tmp_path / "mine", hub.root, dirs_exist_ok=True)
    assert main(["index", str(tmp_path / "mine"), "--card", "--push", hub.repo]) == 0
    assert (hub.root / "README.md").read_text() == (tmp_path / "mine" / "README.md").read_text()
    assert len(hf_shardsafe.load_dataset(hub.repo, split="train", streaming=True, **NEVER_SCAN)) == 100


@pytest.mark.slow
def test_an_index_is_small_and_a_rank_fetches_only_its_part(hub):
    (hub.root / "a.tar").write_bytes(pack([(f"{i}.cls", b"%d" % i + b" " * (i * 7919 % 1500)) for i in range(50_000)]))
    main(["index", str(hub.root)])
    size = sum(path.stat().st_size for path in (hub.root / ".shardsafe").iterdir())
    assert size < 8 * 50_000
    dataset = load(f"{hub.files_url}/a.tar")
    hub.reset()
    assert (len(dataset), hub.stats()) == (50_000, {})
    assert numbers(split_dataset_by_node(dataset, 5000, 10_000)) == list(range(25_000, 25_005))
    assert hub.stats()["body_bytes"] < size / 3


def rewritten(path, **changes):
    table = pq.read_table(path)
    about = {**json.loads(table.schema.metadata[b"hf_shardsafe"]), **changes}
    pq.write_table(table.replace_schema_metadata({"hf_shardsafe": json.dumps(about)}), path)


def spoil(path, keep):
    content = path.read_bytes()
    path.write_bytes(content[:keep] if keep > 0 else content[:keep] + bytes(-keep))


SPOILERS = {
    "stale": lambda folder, _: write_shards(folder.parent, [50], first=500),
    "cut or corrupt": lambda folder, _: spoil(folder / "index.parquet", 300),
    "missing or cut": lambda _, offsets: spoil(offsets, 100),
    "corrupt in the index": lambda _, offsets: spoil(offsets, -30),
    "version 3": lambda folder, _: rewritten(folder / "index.parquet", version=3),
    "missing": lambda folder, _: rewritten(folder / "index.parquet", pack="../shard-000.tar"),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", SPOILERS)
def test_an_unsound_index_is_announced_and_rebuilt(indexed, tmp_path, words):
    folder = tmp_path / "data" / ".shardsafe"
    SPOILERS[words](folder, next(folder.glob("offsets-*")))
    expected = numbers(iter(load(indexed, index="off")))
    with pytest.warns(ShardSafeWarning, match=words):
        assert flat(by_rank(load(indexed), 4)) == expected
    main(["index", str(tmp_path / "data")])
    assert flat(by_rank(load(indexed, **NEVER_SCAN), 4)) == expected


@pytest.mark.parametrize(("count", "first"), [(50, 500), (51, 0), (70, 0)])
def test_a_stale_index_over_http_is_an_error(hub, count, first):
    write_shards(hub.root, [50])
    main(["index", str(hub.root)])
    write_shards(hub.root, [count], first)
    with pytest.raises(ShardSafeError, match=r"shard-000\.tar does not match its index.*hf-shardsafe index"):
        by_rank(load(f"{hub.files_url}/shard-000.tar"), 2)


def test_a_damaged_or_vanished_cache_is_rebuilt(tmp_path, cache):
    pattern = write_shards(tmp_path, COUNTS)
    dataset = load(pattern)
    len(dataset)
    for keep, path in zip(
        (20, -9, 150), [path for path in cache.rglob("index-v2/*/*") if not path.suffix], strict=True
    ):
        spoil(path, keep)
    assert flat(by_rank(load(pattern), 4)) == EVERYTHING
    shutil.rmtree(cache / "shardsafe")
    assert flat(by_rank(dataset, 4)) == EVERYTHING


def test_a_warm_cache_does_not_change_the_level(tmp_path):
    pattern = write_shards(tmp_path, COUNTS)
    assert len(load(pattern, index="build", **NEVER_SCAN)) == 100
    with pytest.raises(TypeError):
        len(load(pattern, **NEVER_SCAN))


def sidecars(kind, counts):
    named = {f"shard-{number:03d}.tar": count for number, count in enumerate(counts)}
    return {
        "timm": {"_info.json": {"splits": {"train": {"filenames": list(named), "shard_lengths": counts}}}},
        "open_clip": {"sizes.json": named},
        "wids": {"shardindex.json": {"shardlist": [{"url": name, "nsamples": n} for name, n in named.items()]}},
        "img2dataset": {
            **{name.replace(".tar", "_stats.json"): {"count": 99, "successes": n} for name, n in named.items()},
            **{name.replace(".tar", ".parquet"): "metadata" for name in named},
        },
        "energon": {".nv-meta/.info.json": {"shard_counts": named}, **{f"{name}.idx": 0 for name in named}},
        "old energon": {".nv-meta/.info.yaml": {"shard_counts": named}},
    }[kind]


def write_sidecars(folder, kind, counts):
    for name, document in sidecars(kind, counts).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(document))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "glob", "hub", "http"])
@pytest.mark.parametrize("kind", ["timm", "open_clip", "wids", "img2dataset", "energon", "old energon"])
def test_counts_from_other_tools(hub, scans, kind, place):
    write_shards(hub.root, COUNTS)
    write_sidecars(hub.root, kind, COUNTS)
    if place in ("folder", "hub"):
        source = hub.repo if place == "hub" else str(hub.root)
        dataset = hf_shardsafe.load_dataset(source, split="train", streaming=True, **NEVER_SCAN)
    else:
        dataset = load(hub.root / "*" if place == "glob" else f"{hub.files_url}/shard-{{000..002}}.tar", **NEVER_SCAN)
    assert (len(dataset), flat(by_rank(dataset, 2)), scans) == (100, EVERYTHING, [])
    assert (flat(by_rank(dataset, 4)), scans) == (EVERYTHING, ["shard-000.tar", "shard-001.tar"])


@pytest.mark.parametrize("counts", [[49, 30, 20], [50, 31, 20], [50, 30, 19]])
@pytest.mark.parametrize("world_size", [1, 4])
def test_wrong_counts_are_caught_while_reading(tmp_path, counts, world_size):
    pattern = write_shards(tmp_path, COUNTS)
    write_sidecars(tmp_path, "open_clip", counts)
    with pytest.raises(ShardSafeError, match=r"does not match the count in .*sizes\.json"):
        by_rank(load(pattern, remainder="keep").shuffle(seed=0), world_size)


def test_a_count_of_zero_is_not_trusted(tmp_path):
    pattern = write_shards(tmp_path, COUNTS)
    write_sidecars(tmp_path, "open_clip", [50, 0, 20])
    assert (numbers(iter(load(pattern))), flat(by_rank(load(pattern), 2))) == (EVERYTHING, EVERYTHING)


def test_a_change_that_keeps_size_and_time_is_caught(tmp_path):
    pattern, path = write_shards(tmp_path, [50]), tmp_path / "shard-000.tar"
    before = path.stat()
    len(load(pattern))
    change_unnoticed(path, lambda _: pack(flat(map(members_of, range(100, 151)))))
    assert path.stat().st_size == before.st_size
    assert flat(by_rank(load(pattern, remainder="keep"), 2)) == list(range(100, 151))


def test_a_reader_in_order_passes_a_stale_count_with_a_warning(tmp_path):
    pattern = write_shards(tmp_path, COUNTS)
    write_sidecars(tmp_path, "open_clip", [51, 29, 20])
    with pytest.warns(ShardSafeWarning, match=r"sizes\.json, which is stale: it has 50 records, not 51.*len\(\)"):
        assert numbers(iter(load(pattern))) == EVERYTHING


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["timm without its underscore", "DALI"])
def test_counts_that_serve_only_where_a_scan_is_too_costly(hub, scans, kind):
    write_shards(hub.root, COUNTS)
    if kind == "DALI":
        for number, count in enumerate(COUNTS):
            (hub.root / f"shard-{number:03d}.idx").write_text(f"v1.2 {count}\ncls 512 1 000000.cls\n")
    else:
        (hub.root / "info.json").write_text(json.dumps(sidecars("timm", COUNTS)["_info.json"]))
    dataset = hf_shardsafe.load_dataset(hub.repo, split="train", streaming=True, **NEVER_SCAN)
    assert (len(dataset), flat(by_rank(dataset, 2)), scans) == (100, EVERYTHING, [])
    assert (len(load(hub.root / "*.tar")), len(scans)) == (100, 3)


def test_an_info_json_of_another_program_is_passed_over(tmp_path):
    pattern = write_shards(tmp_path, COUNTS)
    (tmp_path / "info.json").write_text('{"fps": 30}')
    assert numbers(iter(load(pattern, **NEVER_SCAN))) == EVERYTHING


def test_the_offsets_that_dali_lists(tmp_path, scans):
    writer, lines = TFRecordWriter(str(tmp_path / "a.tfrecord")), []
    for number in range(9):
        start = writer.file.tell()
        writer.write({"cls": (number, "int")})
        lines.append(f"{start} {writer.file.tell() - start}\n")
    writer.close()
    (tmp_path / "a.tfrecord.idx").write_text("".join(lines))
    dataset = load(tmp_path / "a.tfrecord", "tfrecord", **NEVER_SCAN)
    assert (len(dataset), [row["cls"] for row in dataset.shard(3, 1)], scans) == (9, [[3], [4], [5]], [])


def test_an_index_records_its_key_rule(tmp_path):
    pattern = write_shards(tmp_path, [6], members=lambda n: [(f"cat.{n}.cls", b"%d" % n)])
    assert main(["index", str(tmp_path), "--key-split", "last"]) == 0
    for options in ({}, {"key_split": "last"}):
        dataset = load(pattern, **options, **NEVER_SCAN)
        assert (len(dataset), flat(by_rank(dataset, 3))) == (6, list(range(6)))
    with pytest.warns(ShardSafeWarning) as caught:
        assert len(load(pattern, key_split="first")) == 1
    assert any("not made with key_split='first'" in str(warning.message) for warning in caught)


def test_a_version_1_index_keeps_counting_hidden_members(tmp_path):
    members = [*members_of(0), (".000000.txt.swp", b"draft"), *members_of(1)]
    (tmp_path / "a.tar").write_bytes(pack(members))
    with Session() as session:
        shard = describe_local(str(tmp_path / "a.tar"))
        entry = lookup.scan(session, StorageConfig(), shard, Tar(), ParseOptions(keep_hidden=True))
    (tmp_path / ".shardsafe").mkdir()
    for name, content in encode_index([("a.tar", entry, entry.pages)], "tar").items():
        (tmp_path / ".shardsafe" / name).write_bytes(content)
    manifest = tmp_path / ".shardsafe" / "index.parquet"
    table = pq.read_table(manifest)
    pq.write_table(table.select(table.column_names[: table.column_names.index("base") + 1]), manifest)
    rewritten(manifest, version=1)

    def keys():
        return [row["__key__"] for row in load(tmp_path / "a.tar", **NEVER_SCAN)]

    assert keys() == ["000000", ".000000", "000001"]
    assert main(["index", str(tmp_path)]) == 0
    assert keys() == ["000000", ".000000", "000001"]
    assert main(["index", str(tmp_path), "--force"]) == 0
    assert keys() == ["000000", "000001"]
