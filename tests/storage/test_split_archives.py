"""Archives that were cut into parts."""

import gzip
from itertools import product
from string import ascii_lowercase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shard_cases import pack
from support.shards import by_rank, flat, load, members_of, numbers

import hf_shardsafe
from hf_shardsafe import ShardSafeError, ShardSafeWarning
from hf_shardsafe.cli.main import main
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.local import describe_local
from hf_shardsafe.storage.shard import Shard, StorageConfig
from hf_shardsafe.storage.split_archives import is_part, open_local

EVERYTHING = list(range(30))
LETTERS = ["".join(pair) for pair in product(ascii_lowercase, repeat=2)]


def archive(records=EVERYTHING):
    return pack([member for number in records for member in members_of(number, 700)])


def split(folder, data, names, size=None):
    size = size or -(-len(data) // len(names))
    for number, name in enumerate(names):
        stop = None if name == names[-1] else (number + 1) * size
        (folder / name).write_bytes(data[number * size : stop])


def listed(pattern):
    return Lister(StorageConfig()).resolve([str(pattern)], "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        ["x.tar.aa", "x.tar.ab", "x.tar.ac"],
        ["x.tar.partaa", "x.tar.partab"],
        ["x.tar.gz.00", "x.tar.gz.01", "x.tar.gz.02"],
        ["x.tar.gzaa", "x.tar.gzab"],
        ["x.tgz.001", "x.tgz.002"],
        ["x.tar.part-0-of-2", "x.tar.part-1-of-2"],
        [f"x.tar.part{number}" for number in range(1, 13)],
        [f"x.tar.{number:02d}" for number in (*range(90), 9000, 9001)],
        [f"x.tar.{letters}" for letters in (*LETTERS[:650], "zaaa", "zaab")],  # with .gz, .md and .py among them
    ],
    ids=lambda names: names[-1],
)
def test_parts_are_read_as_one_shard(tmp_path, names):
    split(tmp_path, gzip.compress(archive()) if "gz" in names[0] else archive(), names)
    (shard,) = listed(tmp_path / "*")
    assert [part.name for part in shard.parts] == names
    rows = list(load(tmp_path / "*"))
    assert numbers(rows) == EVERYTHING
    assert {row["__url__"] for row in rows} == {shard.url}


@pytest.mark.slow
@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize("place", ["local", "hf", "http", "http without ranges"])
def test_ranks_share_a_split_archive(hub, place, index):
    split(hub.root, archive(), ["x.tar.00", "x.tar.01", "x.tar.02"], size=10 * 3584)  # between two records
    hub.options.ignore_range = place == "http without ranges"
    patterns = {"local": hub.root / "x.tar.*", "hf": f"hf://datasets/{hub.repo}/x.tar.*"}
    dataset = load(patterns.get(place, f"{hub.files_url}/x.tar.{{00..02}}"), index=index, remainder="keep")
    assert flat(by_rank(dataset, 4)) == EVERYTHING
    assert sorted(flat(by_rank(dataset.shuffle(seed=0), 4))) == EVERYTHING


def test_the_whole_name_finds_the_parts(hub):
    split(hub.root, archive(), ["x.tar.aa", "x.tar.ab"])
    assert numbers(load(hub.root / "x.tar")) == numbers(load(f"hf://datasets/{hub.repo}/x.tar")) == EVERYTHING
    assert numbers(load(hub.root / "x.tar", streaming=False)) == EVERYTHING


@pytest.mark.parametrize(("suffix", "encode"), [("tar", bytes), ("tar.gz", gzip.compress)])
def test_whole_tars_with_numbers_stay_apart(tmp_path, suffix, encode):
    names = [f"x.{suffix}.{number}" for number in ("002", "003", "007")]
    for number, name in enumerate(names):
        (tmp_path / name).write_bytes(encode(archive(range(10 * number, 10 * number + 10))))
    assert [shard.name for shard in listed(tmp_path / "*")] == names
    assert numbers(load(tmp_path / "*")) == EVERYTHING


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["x.tar.aa", "x.tar.ab", "x.tar.ac"], "x.tar.aa"),
        (["x.tar.aa", "x.tar.ab", "x.tar.ac"], "x.tar.ab"),
        (["x.tar.part1", "x.tar.part2", "x.tar.part3"], "x.tar.part1"),
        (["x.tar.00", "x.tar.01", "x.tar.02", "x.tar.03"], "x.tar.02"),
        (["x.tar.1-of-3", "x.tar.2-of-3", "x.tar.3-of-3"], "x.tar.3-of-3"),
    ],
)
@pytest.mark.parametrize("size", [5000, 5 * 3584])
def test_a_missing_part_is_named(tmp_path, names, missing, size):
    split(tmp_path, archive(), names, size)
    (tmp_path / missing).unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks its part {missing}"):
        load(tmp_path / "*")


@pytest.mark.parametrize(
    ("whole", "size"), [("x.tar", 5000), ("x.tar", 5 * 3584), ("x.tar.gz", 5000)], ids=["inside", "between", "gzip"]
)
def test_a_missing_last_part_is_named(tmp_path, whole, size):
    data = gzip.compress(archive()) if whole.endswith("gz") else archive()
    split(tmp_path, data[: 2 * size], [f"{whole}.aa", f"{whole}.ab"])
    with pytest.raises(ShardSafeError, match=f"is {whole}.ac missing"):
        list(load(tmp_path / "*"))


@pytest.mark.parametrize(("name", "advice"), [("x.tar.aa", r"'x\.tar\.\*'"), ("chunk_1", "`cat`")])
def test_a_lone_part_gets_advice(tmp_path, name, advice):
    (tmp_path / name).write_bytes(archive()[:5000])
    with pytest.raises(ShardSafeError, match=advice):
        list(load(tmp_path / name))


def test_a_repo_of_parts_is_indexed_and_verified(hub, scans):
    split(hub.root, archive(), ["x.tar.aa", "x.tar.ab"])
    assert main(["index", str(hub.root)]) == main(["verify", str(hub.root)]) == 0
    scans.clear()
    for source in (str(hub.root), hub.repo):
        dataset = hf_shardsafe.load_dataset(source, split="train", streaming=True)
        assert (len(dataset), numbers(dataset.skip(20))) == (30, EVERYTHING[20:])
    assert scans == []


def test_a_joined_copy_beside_its_parts_is_read_once(tmp_path):
    split(tmp_path, archive(), ["x.tar.aa", "x.tar.ab"])
    (tmp_path / "x.tar").write_bytes(archive())
    with pytest.warns(ShardSafeWarning, match="parts are left out"):
        assert numbers(load(tmp_path / "*")) == EVERYTHING
    (tmp_path / "x.tar").write_bytes(archive([0]))
    with pytest.raises(ShardSafeError, match="either the file or the parts"):
        load(tmp_path / "*")


def test_a_part_that_changes_is_an_error(tmp_path):
    split(tmp_path, archive(), ["x.tar.aa", "x.tar.ab", "x.tar.ac"])
    dataset = load(tmp_path / "*", index="off")
    (tmp_path / "x.tar.ab").write_bytes(bytes(100))
    with pytest.raises(OSError, match=r"x\.tar\.ab was replaced"):
        list(dataset)


@pytest.mark.parametrize(
    "name", ["x.tar", "x.tar.gz", "x.tbz2", "x.tar.zstd", "x.tar.idx", "x.tar.md5", "x.tar.asc", "x.tar.json", "x.00"]
)
def test_ordinary_names_are_no_parts(name):
    assert not is_part(f"data/{name}")


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(st.binary(max_size=9), min_size=1, max_size=5), st.integers(0, 40), st.integers(1, 40))
def test_any_range_is_that_of_the_joined_bytes(tmp_path_factory, contents, offset, size):
    folder, whole = tmp_path_factory.mktemp("parts"), b"".join(contents)
    for number, content in enumerate(contents):
        (folder / str(number)).write_bytes(content)
    parts = tuple(describe_local(str(path)) for path in sorted(folder.iterdir()))
    file, target = open_local(Shard("whole", len(whole), parts=parts)), bytearray(size)
    assert file.read(offset, size) == whole[offset : offset + size]
    assert file.read_into(offset, memoryview(target)) == (offset + size <= len(whole))
    assert target.startswith(whole[offset : offset + size])
    file.close()
