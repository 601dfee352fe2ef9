"""Readers of a part of a compressed shard begin near their first record."""

import gzip
import random
import struct
import zlib
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shard_cases import pack
from support.shards import by_rank, change_unnoticed, flat, load, members_of, numbers, through_json
from tfrecord.writer import TFRecordWriter

from hf_shardsafe import ShardSafeError, ShardSafeWarning
from hf_shardsafe.cli.main import main
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.compression import InflatedFile, zstd
from hf_shardsafe.formats.gzip_blocks import find_blocks
from hf_shardsafe.formats.restart_points import RestartPoints
from hf_shardsafe.formats.tfrecord.format import FIELDS, TFRecords
from hf_shardsafe.index import restarts
from hf_shardsafe.storage.local import LocalFile, describe_local
from hf_shardsafe.storage.shard import traffic

RECORDS = 1600
WORDS = [random.Random(number).randbytes(1 + number % 6).hex().encode() for number in range(3000)]


def prose(seed, words):
    return b" ".join(random.Random(seed).choices(WORDS, k=words))


def tar_of(records):
    return pack(flat([*members_of(n, payload=9000), (f"{n:06d}.txt", prose(n, 300))] for n in range(records)))


def tfrecords_of(records):
    examples = (
        TFRecordWriter.serialize_tf_example({"cls": (n, "int"), "bin": (random.Random(n).randbytes(10_000), "byte")})
        for n in range(records)
    )
    return b"".join(flat(TFRecords().encode(Record("", FIELDS, (one, None), 0, None)) for one in examples))


def in_streams(data, length, compress):
    return b"".join(compress(data[at : at + length]) for at in range(0, len(data), length))


SHARDS = {
    "a.tar.gz": lambda: gzip.compress(tar_of(RECORDS), 1),
    "a.tar.zst": lambda: in_streams(tar_of(RECORDS), 100_000, zstd.compress),
    "a.tfrecord.gz": lambda: gzip.compress(tfrecords_of(RECORDS), 1),
}


def labels(rows):
    return [row["cls"][0] if isinstance(row["cls"], list) else row["cls"] for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARDS)
def test_each_of_32_readers_fetches_little_more_than_its_part(hub, name):
    size = (hub.root / name).write_bytes(SHARDS[name]())
    builder = "tfrecord" if "tfrecord" in name else "webdataset"
    assert main(["index", f"{hub.files_url}/{name}", "--output", str(hub.root / ".shardsafe")]) == 0
    assert sum(path.stat().st_size for path in (hub.root / ".shardsafe").iterdir()) < size / 25
    dataset = load(f"{hub.files_url}/{name}", builder)
    hub.reset()
    assert flat(labels(iter(dataset.shard(32, part))) for part in range(32)) == list(range(RECORDS))
    assert hub.stats()["body_bytes"] < 1.3 * size


@pytest.fixture
def shard(tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(tar_of(300), 1))
    assert main(["index", str(tmp_path)]) == 0
    return tmp_path / "a.tar.gz"


def test_a_resume_seeks(shard):
    dataset = load(shard)
    rows = iter(dataset)
    assert numbers(next(rows) for _ in range(280)) == list(range(280))
    resumed = load(shard)
    resumed.load_state_dict(through_json(dataset.state_dict()))
    before = traffic.total
    assert numbers(iter(resumed)) == list(range(280, 300))
    assert traffic.total - before < shard.stat().st_size / 6


def test_restart_points_do_not_change_a_shuffle(shard, tmp_path, monkeypatch):
    seeking = by_rank(load(shard).shuffle(seed=1, buffer_size=20), 4)
    monkeypatch.setattr(restarts, "can_find_blocks", lambda: False)
    assert main(["index", str(tmp_path), "--force"]) == 0
    with pytest.warns(ShardSafeWarning, match="inflates what comes before.*pip install indexed_gzip"):
        assert by_rank(load(shard).shuffle(seed=1, buffer_size=20), 4) == seeking


def test_a_flipped_bit_is_caught_without_the_checksum_of_the_whole_file(shard):
    dataset, middle = load(shard), shard.stat().st_size * 5 // 8
    change_unnoticed(shard, lambda data: data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
    with pytest.raises(ShardSafeError, match=r"a\.tar\.gz.*corrupt, or is not what was indexed"):
        numbers(iter(dataset.shard(4, 2)))


def test_damaged_restart_points_are_rebuilt(shard, tmp_path):
    offsets = next((tmp_path / ".shardsafe").glob("offsets-*"))
    stored = offsets.read_bytes()
    offsets.write_bytes(stored[: len(stored) // 2].ljust(len(stored), b"\0"))
    with pytest.warns(ShardSafeWarning, match="corrupt in the index"):
        assert flat(by_rank(load(shard), 4)) == list(range(300))


@pytest.mark.slow
@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    level=st.integers(0, 9),
    strategy=st.sampled_from([zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_RLE]),
    member_bytes=st.sampled_from([70_000, 333_333, 1 << 30]),
)
def test_inflating_from_any_point_gives_the_rest_of_the_file(tmp_path_factory, seed, level, strategy, member_bytes):
    def compress(data):
        stream = zlib.compressobj(level, zlib.DEFLATED, 31, 5, strategy)
        return stream.compress(data) + stream.flush()

    data = prose(seed, 60_000) + random.Random(seed).randbytes(150_000) + bytes(99_999) + prose(seed, 30_000)
    path = tmp_path_factory.mktemp("gzip") / "data.gz"
    size = path.write_bytes(in_streams(data, member_bytes, compress))
    points, windows = find_blocks(str(path), 1 << 16, len(data))
    assert len(points) > 5
    found = RestartPoints(points, size, lambda start, stop: windows[start:stop])
    for point in points:
        with closing(InflatedFile(LocalFile(describe_local(str(path))), "gzip", found)) as file:
            assert file.read(point.inflated_offset, len(data)) == data[point.inflated_offset :]
            file.check()


def test_a_zstd_window_of_a_gibibyte(tmp_path):
    frame = bytearray(zstd.compress(tar_of(3), options={zstd.CompressionParameter.content_size_flag: 0}))
    frame[5:6] = struct.pack("B", (30 - 10) << 3)  # as `zstd --long=30` writes it
    (tmp_path / "a.tar.zst").write_bytes(frame)
    with pytest.warns(ShardSafeWarning, match="zstd window of 1,024 MiB"):
        assert numbers(iter(load(tmp_path / "a.tar.zst"))) == [0, 1, 2]
