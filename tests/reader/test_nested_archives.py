"""A cut by bytes may fall inside a member that is itself an archive. Its members are no records of the dataset."""

import pytest
from datasets.distributed import split_dataset_by_node
from support.shard_cases import pack
from support.shards import flat, load, members_of, numbers

from hf_shardsafe import ShardError, ShardSafeWarning
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tfrecord.format import TFRecords


def records(first, stop):
    return flat(map(members_of, range(first, stop)))


def framed(payloads):
    return b"".join(flat(TFRecords().encode(Record("", (), [payload], 0, None)) for payload in payloads))


def second_half(path, *builder, **options):
    return split_dataset_by_node(load(path, *builder, index="off", remainder="keep", **options), 1, 2)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("place", ["local", "remote"])
def test_a_reader_that_begins_in_a_nested_tar_gives_nothing(hub, place, on_error):
    inner = pack(records(9000, 9400))
    (hub.root / "a.tar").write_bytes(pack([*records(0, 100), ("000099.tar", inner), *records(100, 200)]))
    path = hub.root / "a.tar" if place == "local" else f"{hub.files_url}/a.tar"
    with pytest.raises(ShardError, match=r"nested archive.*hf-shardsafe index"):
        next(iter(second_half(path, on_error=on_error)))


def test_a_reader_that_begins_in_a_nested_tfrecord_file_gives_nothing(tmp_path):
    outer = [b"outer" * 20] * 100
    (path := tmp_path / "a.tfrecord").write_bytes(framed([*outer, framed([b"inner" * 20] * 400), *outer]))
    with pytest.raises(ShardError, match="nested archive"):
        next(iter(second_half(path, "tfrecord", parse=False)))


def test_damage_just_after_a_cut_is_still_damage(tmp_path):
    blob = bytearray(pack(records(0, 200)))
    blob[120 * 2048 : 122 * 2048] = bytes(2 * 2048)
    (path := tmp_path / "a.tar").write_bytes(blob)
    with pytest.warns(ShardSafeWarning, match="Skipped"):
        found = numbers(second_half(path, on_error="skip", max_error_rate=1))
    assert found == [*range(found[0], 120), *range(122, 200)]
    rows = iter(second_half(path))
    assert next(rows)["cls"] == found[0]
    with pytest.raises(ShardError, match="zeroed"):
        list(rows)
