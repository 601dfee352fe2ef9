"""A reader's buffers stay within `buffer_bytes`, and the order is the one that an ample limit gives."""

import gzip
import io
import json
import random
import tempfile
import tracemalloc
from contextlib import contextmanager, nullcontext
from itertools import islice

import numpy as np
import pytest
from datasets import interleave_datasets
from support.shard_cases import pack
from support.shards import flat, load, members_of, numbers, through_json, write_shards
from tfrecord.writer import TFRecordWriter

from hf_shardsafe import ShardSafeError, ShardSafeWarning
from hf_shardsafe.cli.main import main
from hf_shardsafe.storage.shard import traffic

pytestmark = pytest.mark.slow

MIB = 1 << 20
BUDGET = 8 * MIB
TIGHT = {"buffer_bytes": BUDGET, "local_scan_bytes": 0, "remote_scan_bytes": 0}
AMPLE = {**TIGHT, "buffer_bytes": 1 << 40}
COUNTS, PAYLOAD = [50, 40, 30], 300_000


@contextmanager
def at_most(size):
    """Counts the loopback server's copies too."""
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size


def checked_numbers(rows, payload=PAYLOAD):
    found = []
    for row in rows:
        assert row["bin"] == random.Random(row["cls"]).randbytes(payload)
        found.append(row["cls"])
    return found


def prepared(hub, place, level, **options):
    pattern = write_shards(hub.root, COUNTS, payload=PAYLOAD, **options)
    if level == "offsets":
        assert main(["index", str(hub.root)]) == 0
    elif level == "counts":
        (hub.root / "sizes.json").write_text(
            str({f"shard-00{n}.tar": c for n, c in enumerate(COUNTS)}).replace("'", '"')
        )
    return pattern if place == "local" else f"hf://datasets/{hub.repo}/shard-*"


@pytest.mark.parametrize("level", ["offsets", "counts", "bytes"])
@pytest.mark.parametrize("place", ["local", "remote"])
def test_a_shuffle_of_large_records(hub, place, level):
    files = prepared(hub, place, level)
    expected = numbers(iter(load(files, limits=AMPLE).shuffle(seed=3)))
    dataset, before = load(files, limits=TIGHT).shuffle(seed=3), traffic.total
    with at_most(BUDGET + 4 * PAYLOAD):
        assert checked_numbers(iter(dataset)) == expected
    if level != "bytes":  # there, finding the cuts reads a part of a record for each
        assert traffic.total - before < 1.1 * sum(COUNTS) * PAYLOAD


@pytest.mark.parametrize("level", ["offsets", "bytes"])
def test_a_position_does_not_depend_on_the_limit(hub, level):
    files = prepared(hub, "remote", level)
    tight, ample = (load(files, limits=limits).shuffle(seed=3, buffer_size=50) for limits in (TIGHT, AMPLE))
    rows = iter(tight)
    seen = numbers(next(rows) for _ in range(70))
    ample.load_state_dict(through_json(tight.state_dict()))
    assert (rest := numbers(iter(ample))) == numbers(rows)
    assert sorted(seen + rest) == list(range(sum(COUNTS)))


def test_the_sources_of_a_mix_share_the_limit(hub):
    files, budget = prepared(hub, "local", "offsets"), 32 * MIB
    sources = [load(files, limits={"buffer_bytes": budget}).shuffle(seed=seed, buffer_size=50) for seed in range(4)]
    with at_most(budget):
        assert len(checked_numbers(iter(interleave_datasets(sources)))) > 3 * sum(COUNTS)


def test_records_that_are_far_larger_than_the_sampled_ones(tmp_path):
    files = write_shards(tmp_path, [200], members=lambda n: members_of(n, 1 if n < 40 else PAYLOAD))
    expected = numbers(iter(load(files, limits=AMPLE).shuffle(seed=0)))
    dataset = load(files, limits=TIGHT).shuffle(seed=0)
    with at_most(BUDGET + 4 * PAYLOAD):
        assert numbers(iter(dataset)) == expected


def test_records_in_order_that_are_each_a_large_part_of_the_limit(hub):
    write_shards(hub.root, [1] * 3 + [2], payload=10 * MIB)
    files, limits = f"hf://datasets/{hub.repo}/shard-*", {**TIGHT, "buffer_bytes": 16 * MIB}
    dataset = load(files, limits=limits)
    with at_most(16 * MIB + 12 * MIB):  # and the row in hand
        assert [len(row["bin"]) for row in iter(dataset)] == [10 * MIB] * 5


@pytest.mark.parametrize("level", ["offsets", "bytes"])
def test_a_window_of_very_many_small_records(tmp_path, level):
    files = write_shards(tmp_path, [3000], payload=3000)
    options = {"index": "build" if level == "offsets" else "off"}
    expected = numbers(iter(load(files, limits=AMPLE, **options).shuffle(seed=0, buffer_size=3000)))
    dataset = load(files, limits=TIGHT, **options).shuffle(seed=0, buffer_size=3000)
    with (
        at_most(BUDGET),
        pytest.warns(ShardSafeWarning, match="about 8 MiB") if level == "offsets" else nullcontext(),
    ):
        assert checked_numbers(iter(dataset), 3000) == expected


def test_compressed_records_are_fetched_from_their_restart_points(hub):
    files = prepared(hub, "remote", "offsets", compress=True)
    expected = numbers(iter(load(files, limits=AMPLE).shuffle(seed=3)))
    dataset = load(files, limits=TIGHT).shuffle(seed=3)
    with at_most(BUDGET + 4 * PAYLOAD):
        assert checked_numbers(iter(dataset)) == expected


def spilling():
    return pytest.warns(ShardSafeWarning, match=r"buffer_bytes \(8 MiB\).*temporary file")


@pytest.mark.parametrize(("place", "level"), [("local", "counts"), ("remote", "bytes")])
def test_the_window_of_a_compressed_stream_waits_in_a_file(hub, place, level):
    files = prepared(hub, place, level, compress=True)
    if level == "counts":
        (hub.root / "sizes.json").write_text(json.dumps({f"shard-00{n}.tar.gz": c for n, c in enumerate(COUNTS)}))
    expected = numbers(iter(load(files, limits=AMPLE).shuffle(seed=3, buffer_size=60)))
    dataset = load(files, limits=TIGHT).shuffle(seed=3, buffer_size=60)
    with at_most(BUDGET + 4 * PAYLOAD), spilling():
        assert checked_numbers(iter(dataset)) == expected


def test_a_window_stays_in_memory_if_no_file_can_be_written(hub, monkeypatch):
    dataset = load(prepared(hub, "local", "bytes", compress=True), limits=TIGHT).shuffle(seed=3)
    monkeypatch.setattr(tempfile, "tempdir", str(hub.root / "missing"))
    with spilling(), pytest.warns(ShardSafeWarning, match="cannot write.*TMPDIR"):
        assert sorted(checked_numbers(iter(dataset))) == list(range(sum(COUNTS)))


def with_payload(row, *_):
    return {"bin": random.Random(row["cls"]).randbytes(PAYLOAD)}


def in_pieces(batch):
    pieces = [3 * number + part for number in batch["cls"] for part in range(3)]
    return {"cls": pieces, "bin": [with_payload({"cls": piece})["bin"] for piece in pieces]}


GROWING = {
    "batched map": lambda ds: ds.map(in_pieces, batched=True, batch_size=1, remove_columns=ds.column_names),
    "map with indices": lambda ds: ds.map(with_payload, with_indices=True),
}


@pytest.mark.parametrize("step", GROWING)
def test_a_shuffle_of_rows_that_a_function_made_large(tmp_path, step):
    files = write_shards(tmp_path, [70])
    ample, tight, resumed = (
        GROWING[step](load(files, limits=limits, index="build")).shuffle(seed=0, buffer_size=60)
        for limits in (AMPLE, TIGHT, TIGHT)
    )
    rows = iter(ample)
    first = numbers(islice(rows, 10))
    resumed.load_state_dict(through_json(ample.state_dict()))
    rest = numbers(rows)
    with at_most(BUDGET), spilling():
        assert checked_numbers(iter(tight)) == first + rest
    with spilling():
        assert checked_numbers(iter(resumed)) == rest


def test_a_shuffle_of_rows_that_are_not_decoded_yet(tmp_path):
    def members(number):
        np.save(array := io.BytesIO(), np.full(PAYLOAD, number, np.uint8))
        return [*members_of(number), (f"{number:06d}.npy", array.getvalue())]

    dataset = load(write_shards(tmp_path, [80], members=members), limits=TIGHT).with_format("numpy")
    dataset = dataset.map(lambda batch: {"n": batch["cls"]}, batched=True, batch_size=1).shuffle(seed=0)
    with at_most(BUDGET + 4 * PAYLOAD), spilling():
        assert sorted(int(row["n"]) for row in iter(dataset) if row["npy"][-1] == row["cls"]) == list(range(80))


def test_a_shuffle_of_records_that_another_step_has_chosen(hub):
    files = prepared(hub, "local", "counts")
    ample, tight = (load(files, limits=limits).repeat(2).skip(5).shuffle(seed=0) for limits in (AMPLE, TIGHT))
    expected = numbers(iter(ample))
    with at_most(BUDGET + 4 * PAYLOAD), spilling():
        assert checked_numbers(iter(tight)) == expected


def test_a_deferred_tfrecord_is_still_checked(tmp_path):
    writer = TFRecordWriter(str(path := tmp_path / "a.tfrecord"))
    for number in range(40):
        writer.write({"cls": (number, "int"), "bin": (bytes(PAYLOAD), "byte")})
    writer.close()
    data = bytearray(path.read_bytes())
    data[int(20.5 * PAYLOAD)] = 1
    path.write_bytes(data)
    with pytest.raises(ShardSafeError, match="bad CRC"):
        list(iter(load(path, "tfrecord", limits=TIGHT).shuffle(seed=0)))
    with pytest.warns(ShardSafeWarning, match="Skipped"):
        rows = list(iter(load(path, "tfrecord", limits=TIGHT, on_error="skip").shuffle(seed=0)))
    assert sorted(flat(row["cls"] for row in rows)) == [number for number in range(40) if number != 20]


@pytest.mark.parametrize("field", ["bin", "jpg"])
def test_loading_reads_no_large_payload(hub, field):
    write_shards(hub.root, [6, 2], members=lambda n: [*members_of(n), (f"{n:06d}.{field}", bytes(8 * MIB))])
    dataset = load(f"hf://datasets/{hub.repo}/shard-*", limits=TIGHT)
    assert set(dataset.features) == {"cls", "json", field, "__key__", "__url__"}
    assert hub.stats()["body_bytes"] < 2 * MIB


def test_loading_says_what_a_compressed_stream_made_it_read(tmp_path):
    members = flat([*members_of(n), (f"{n:06d}.jpg", bytes(40 * MIB))] for n in range(4))
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(pack(members), 1))
    with pytest.warns(ShardSafeWarning, match="took 80 MiB of inflating"), at_most(BUDGET):
        assert "jpg" in load(tmp_path / "a.tar.gz").features
