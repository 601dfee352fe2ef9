import json
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support.shard_cases import pack
from support.shards import change_unnoticed, load, write_shards

import hf_shardsafe
from hf_shardsafe import ShardError, ShardSafeError, ShardSafeWarning, compat, metadata
from hf_shardsafe.tables import published, scanning

SAMPLES = Path(__file__).parents[1] / "samples"
NO_SCAN = {"limits": {"local_scan_bytes": 0, "remote_scan_bytes": 0}}


def values(table, column):
    return [row[column] for row in table]


def test_a_row_for_each_record_as_in_the_stream_built_once(tmp_path, reads):
    files = write_shards(tmp_path, [5, 0, 3], payload=700)
    table = metadata(load(files).shuffle(seed=0))
    assert list(table) == [{"bin_bytes": len(row.pop("bin")), **row} for row in load(files)]
    assert table.cache_files
    assert list(metadata(load(files))) == list(table)
    assert len(hf_shardsafe.subset(load(files), table.select([1, 6]))) == 2
    assert sorted(reads) == ["shard-000.tar", "shard-001.tar", "shard-002.tar"]


@pytest.mark.slow
def test_processes_build_the_same_table(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "_WORTH_PROCESSES", 0)
    monkeypatch.setattr(scanning.os, "cpu_count", lambda: 2)
    assert values(metadata(load(write_shards(tmp_path, [5, 4, 3]))), "cls") == list(range(12))


@pytest.mark.parametrize("is_published", [False, True])
def test_types_hold_every_record_of_every_shard(tmp_path, index, is_published):
    documents = [{"n": 1, "e": {}}, {"n": 0.5, "m": "x"}, {"m": [1], "big": 2**63}]
    files = write_shards(tmp_path, [1, 1, 1], members=lambda n: [(f"{n}.json", json.dumps(documents[n]).encode())])
    if is_published:
        index(tmp_path, "--metadata")
    found = values(metadata(load(files, **NO_SCAN if is_published else {})), "json")
    shown = (lambda value: value) if compat.Json else json.dumps
    assert found == [
        {"n": 1, "e": shown({}), "m": None, "big": None},
        {"n": 0.5, "e": None, "m": shown("x"), "big": None},
        {"n": None, "e": None, "m": shown([1]), "big": 2**63},
    ]


def test_declared_features_and_columns_count(tmp_path, index):
    files = write_shards(tmp_path, [2], members=lambda n: [(f"{n}.cls", b"00%d" % n), (f"{n}.txt", b"a")])
    index(tmp_path, "--metadata")
    labels = datasets.ClassLabel(names=["no", "yes"])
    table = metadata(load(files, **NO_SCAN).cast_column("cls", labels))
    assert (table.features["cls"], values(table, "cls")) == (labels, [0, 1])
    assert metadata(load(files, columns=["txt"], **NO_SCAN)).column_names == ["__key__", "__url__", "txt"]
    with pytest.raises(ShardSafeError, match="other types"):
        metadata(load(files, **NO_SCAN).cast_column("cls", datasets.Value("string")))
    assert values(metadata(load(files).cast_column("cls", datasets.Value("string"))), "cls") == ["000", "001"]


def test_past_the_limits_it_asks_for_the_command(hub, index):
    write_shards(hub.root, [5])
    index(hub.root)
    with pytest.raises(ShardSafeError, match=r"hf-shardsafe index SOURCE --metadata"):
        metadata(load(f"{hub.files_url}/shard-000.tar", **NO_SCAN))
    assert len(metadata(load(f"{hub.files_url}/shard-000.tar", index="build", **NO_SCAN))) == 5


@pytest.mark.slow
@pytest.mark.parametrize("way", ["uploaded", "pushed", "elsewhere"])
def test_readers_of_a_published_table_fetch_no_shard(hub, index, tmp_path, way):
    write_shards(hub.root, [30, 20], payload=20_000)
    place = {"index": str(tmp_path / "place")} if way == "elsewhere" else {}
    flags = {"pushed": ["--push"], "elsewhere": ["--output", tmp_path / "place"]}.get(way, [])
    index(hub.repo if flags else hub.root, "--metadata", *flags)
    dataset = load(f"hf://datasets/{hub.repo}/*.tar", **place, **NO_SCAN)
    hub.reset()
    table = metadata(dataset)
    assert hub.stats().get("body_bytes", 0) < 20_000
    assert [(row["cls"], row["__url__"]) for row in table] == [(row["cls"], row["__url__"]) for row in dataset]


def test_pandas_reads_the_published_table_and_subset_takes_its_rows(tmp_path, index):
    files = write_shards(tmp_path, [3, 3], members=lambda n: [(f"{n % 3}.cls", b"%d" % n)])
    index(tmp_path, "--metadata")
    frame = pd.read_parquet(tmp_path / ".shardsafe" / "metadata.parquet")
    assert frame.iloc[4].to_dict() == {"__key__": "1", "__url__": "shard-001.tar", "cls": 4}
    assert values(hf_shardsafe.subset(load(files, **NO_SCAN), frame[frame.cls % 2 == 0]), "cls") == [0, 2, 4]
    assert values(metadata(load(tmp_path / "shard-001.tar", **NO_SCAN)), "cls") == [3, 4, 5]


@pytest.mark.parametrize("is_published", [False, True])
def test_a_stale_table_is_never_trusted(tmp_path, index, is_published):
    files = write_shards(tmp_path, [40, 3], payload=20_000)
    if is_published:
        index(tmp_path, "--metadata")
    metadata(load(files))
    change_unnoticed(tmp_path / "shard-000.tar", lambda data: data.replace(b'{"n": 21}', b'{"n": 77}'))
    if is_published:
        with pytest.warns(ShardSafeWarning, match="stale or reordered for 1 shard"):
            assert metadata(load(files))[21]["json"] == {"n": 77}
    else:
        assert metadata(load(files))[21]["json"] == {"n": 77}


def sevens(dataset):
    return values(hf_shardsafe.subset(dataset, metadata(dataset).filter(lambda row: row["cls"] == 7)), "cls")


@pytest.mark.parametrize("order", [[("cls", "ascending")], [("__url__", "ascending"), ("cls", "ascending")]])
@pytest.mark.parametrize("keys", [10, 20])
def test_a_table_that_was_sorted_is_set_aside_and_built_anew(tmp_path, index, order, keys):
    """With 10 keys, they repeat across the shards."""
    files = write_shards(tmp_path, [10, 10], members=lambda n: [(f"{n % keys}.cls", b"%d" % (n * 3 % 11))])
    index(tmp_path, "--metadata")
    path = tmp_path / ".shardsafe" / "metadata.parquet"
    sound = pq.read_table(path)
    pq.write_table(sound.sort_by(order), path)
    with pytest.warns(ShardSafeWarning, match="stale or reordered for 2"):
        assert sevens(load(files)) == [7, 7]
    index(tmp_path, "--metadata")
    assert pq.read_table(path) == sound


def test_rows_that_changed_shards_and_kept_their_keys_are_noticed(tmp_path, index):
    files = write_shards(tmp_path, [2, 2], members=lambda n: [(f"{n % 2}.cls", b"%d" % n)])
    index(tmp_path, "--metadata")
    path = tmp_path / ".shardsafe" / "metadata.parquet"
    pq.write_table(pq.read_table(path).take([2, 3, 0, 1]), path)
    with pytest.warns(ShardSafeWarning, match="stale or reordered for 2"):
        assert values(metadata(load(files)), "cls") == [0, 1, 2, 3]


def test_a_key_that_is_not_utf8_leaves_the_table_in_use(tmp_path, index):
    files = write_shards(tmp_path, [2], members=lambda n: [(f"caf\udce9{n}.cls", b"%d" % n)])
    index(tmp_path, "--metadata")
    assert values(metadata(load(files, **NO_SCAN)), "__key__") == ["caf\\xe90", "caf\\xe91"]


@pytest.mark.slow
def test_values_are_not_trusted_for_a_copy_that_cannot_be_compared(hub, index, tmp_path):
    def write(shift):
        write_shards(hub.root, [10], members=lambda n: [(f"{n}.cls", b"%d" % ((n + shift) % 10))])

    write(0)
    index(hub.root, "--metadata")
    write(1)
    url = f"{hub.files_url}/shard-000.tar"
    with pytest.raises(ShardSafeError, match="may be stale"):
        metadata(load(url, **NO_SCAN))
    assert sevens(load(url)) == [7]
    index(url, "--metadata", "--output", tmp_path / "tied")
    assert sevens(load(url, index=str(tmp_path / "tied"), cache_dir=str(tmp_path / "cache"), **NO_SCAN)) == [7]


@pytest.mark.slow
def test_the_keys_of_such_a_copy_are_checked_against_the_index_in_one_request(hub, index):
    write_shards(hub.root, [2] * 12, payload=20_000)
    index(hub.root, "--metadata")
    dataset = load(f"{hub.files_url}/shard-{{000..011}}.tar", **NO_SCAN)
    frame = pd.read_parquet(hub.root / ".shardsafe" / "metadata.parquet")
    hub.reset()
    chosen = hf_shardsafe.subset(dataset, frame[frame.cls == 7])
    assert hub.stats()["body_bytes"] < 20_000
    assert hub.stats()["requests"] <= 12 + 4  # each shard is asked for its version
    assert values(chosen, "cls") == [7]


def test_long_integers_that_were_published_are_not_rounded_to_suit_a_new_shard(tmp_path, index):
    def members(n):
        return [(f"{n}.json", json.dumps([2**53 + 1, 0.5][n]).encode())]

    write_shards(tmp_path, [1], members=members, name="a")
    index(tmp_path, "--metadata")
    write_shards(tmp_path, [1], first=1, members=members, name="b")
    with pytest.raises(ShardSafeError, match="--metadata --force"):
        metadata(load(tmp_path / "*.tar"))


def test_a_copy_is_recognised_and_only_changed_shards_are_read_again(tmp_path, index, reads):
    write_shards(tmp_path / "a", [2, 2])
    index(tmp_path / "a", "--metadata")
    write_shards(tmp_path / "a", [1], first=4, name="shard-new")
    reads.clear()
    index(tmp_path / "a" / "shard-new*", "--metadata")
    index(tmp_path / "a", "--metadata")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert values(metadata(load(tmp_path / "b" / "*.tar", **NO_SCAN)), "cls") == list(range(5))
    assert reads == ["shard-new-000.tar"]


def test_an_index_that_leaves_the_table_behind_says_so(tmp_path, index, capsys):
    files = write_shards(tmp_path, [2])
    index(tmp_path, "--metadata")
    index(tmp_path)
    assert "warning" not in capsys.readouterr().err
    write_shards(tmp_path, [2], first=5)
    index(tmp_path)
    assert "Add --metadata" in capsys.readouterr().err
    with pytest.warns(ShardSafeWarning, match="stale or reordered for 1 shard"):
        assert values(metadata(load(files)), "cls") == [5, 6]


def write_sample_shards(folder):
    """The shards behind tests/samples/metadata-v1.parquet."""

    def members(n):
        document = {"score": n / 2, "mixed": n if n % 2 else "even"}
        return [
            (f"{n % 2}.json", json.dumps(document).encode()),
            (f"{n % 2}.bin", bytes(n)),
            (f"{n % 2}.cls", b"%d" % n),
        ]

    return write_shards(folder, [2, 1], members=members)


def test_a_version_1_table(tmp_path, index):
    files = write_sample_shards(tmp_path)
    index(tmp_path)
    shutil.copy(SAMPLES / "metadata-v1.parquet", tmp_path / ".shardsafe" / "metadata.parquet")
    table = metadata(load(files, **NO_SCAN))
    shown = (lambda value: value) if compat.Json else json.dumps
    assert [(row["__key__"], row["cls"], row["bin_bytes"], row["json"]) for row in table] == [
        ("0", 0, 0, {"score": 0.0, "mixed": shown("even")}),
        ("1", 1, 1, {"score": 0.5, "mixed": shown(1)}),
        ("0", 2, 2, {"score": 1.0, "mixed": shown("even")}),
    ]
    assert values(hf_shardsafe.subset(load(files, **NO_SCAN), table.select([2])), "cls") == [2]


def test_a_table_of_a_later_version_is_set_aside(tmp_path, index, monkeypatch):
    files = write_shards(tmp_path, [2])
    with monkeypatch.context() as later:
        later.setattr(published, "_VERSION", 2)
        index(tmp_path, "--metadata")
    with pytest.warns(ShardSafeWarning, match="format version 2"):
        assert values(metadata(load(files)), "cls") == [0, 1]


def test_a_corrupt_table_is_set_aside(tmp_path, index):
    files = write_shards(tmp_path, [3])
    index(tmp_path, "--metadata")
    table = tmp_path / ".shardsafe" / "metadata.parquet"
    table.write_bytes(table.read_bytes()[:-20])
    with pytest.warns(ShardSafeWarning, match="cut or corrupt"):
        assert values(metadata(load(files)), "cls") == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_damage_is_an_error_or_is_left_out(tmp_path):
    (tmp_path / "a.tar").write_bytes(pack([(f"{n}.cls", b"x" if n == 7 else b"%d" % n) for n in range(9)]))
    with pytest.raises(ShardError, match="record '7'"):
        metadata(load(tmp_path / "a.tar"))
    dataset = load(tmp_path / "a.tar", on_error="skip")
    with pytest.warns(ShardSafeWarning, match="leaves out 1 damaged"):
        table = metadata(dataset)
    assert values(table, "cls") == [0, 1, 2, 3, 4, 5, 6, 8]
    assert values(hf_shardsafe.subset(dataset, table.select([7])), "cls") == [8]


@pytest.mark.parametrize("step", [lambda ds: ds.take(5), lambda ds: ds.filter(bool)])
def test_steps_that_drop_rows_are_refused(uneven, step):
    with pytest.raises(ShardSafeError, match="before those steps"):
        metadata(step(load(uneven)))
