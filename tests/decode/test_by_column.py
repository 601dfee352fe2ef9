"""Runs of alike records are decoded by column, and must give what decoding each record gives."""

import gzip

import datasets
import pytest
from support.shards import load, members_of, write_shards

from hf_shardsafe import ShardError

RECORDS = 200


def with_json(content, payload=0):
    def members(number):
        usual = dict(members_of(number, payload))
        return list({**usual, f"{number:06d}.json": content}.items() if number == 150 else usual.items())

    return members


@pytest.mark.parametrize("payload", [0, 5000])
@pytest.mark.parametrize("columns", [None, ["__url__"], ["json", "__key__"]])
def test_rows_are_those_of_decoding_each_record(tmp_path, columns, payload):
    files = write_shards(tmp_path, [RECORDS], members=with_json(gzip.compress(b'{"n": 150}'), payload))
    by_column = load(files, columns=columns)
    by_record = load(files, columns=columns, on_error="skip")
    rows = [list(row.items()) for row in by_column]
    assert len(rows) == RECORDS
    assert rows == [list(row.items()) for row in by_record]
    assert [list(row.items()) for row in by_column.skip(70).take(90)] == rows[70:160]


def test_media_has_its_own_path_and_bytes(tmp_path):
    files = write_shards(tmp_path, [RECORDS], members=lambda number: [(f"{number}.jpg", bytes([number]) * 3000)])
    rows = load(files).cast_column("jpg", datasets.Image(decode=False))
    assert [row["jpg"] for row in rows] == [{"bytes": bytes([n]) * 3000, "path": f"{n}.jpg"} for n in range(RECORDS)]


def test_the_rows_before_a_bad_member_come_first_and_the_error_names_it(tmp_path):
    labels = []
    with pytest.raises(ShardError, match=r"000150\.json"):
        labels.extend(row["cls"] for row in load(write_shards(tmp_path, [RECORDS], members=with_json(b"{"))))
    assert labels == list(range(150))
