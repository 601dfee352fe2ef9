"""Values come out of `metadata` and `join` as they went in."""

import json
import pickle
import uuid

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.shards import load, write_shards

from hf_shardsafe import ShardSafeError, compat, join, metadata

pytestmark = pytest.mark.skipif(not compat.Json, reason="this release of datasets gives JSON text")

COLUMNS = {
    "mixed": [1, "unknown", [2]],
    "empty": [{}, {}, {}],
    "nested": [{"s": 0.3}, {"s": "a"}, {"s": [{}]}],
    "floats among text": [0.12345678901234566, 1.2345678901234567e-12, "n/a"],
    "past 53 bits": [2**53 + 1, 0.5, -(2**53) - 1],
    "past 63 bits": [1, 2**63 + 5, 2**53 + 1],
    "past 64 bits": [1, 2**64 + 1, -(2**100)],
    "reserved": [{"_type": "photo"}, {"_type": "Image"}, {"_type": None}],
}
DOCUMENTS = [dict(zip(COLUMNS, values, strict=True)) for values in zip(*COLUMNS.values(), strict=True)]
ROWS = [{"__key__": f"{n:06d}", "json": document} for n, document in enumerate(DOCUMENTS)]


def documents(rows):
    """As text, since 1 == 1.0."""
    return json.dumps([row["json"] for row in rows])


@pytest.fixture
def three(tmp_path):
    return load(write_shards(tmp_path / "three", [3])).remove_columns("json")


@pytest.mark.parametrize("counts", [[3], [1, 1, 1]])
@pytest.mark.parametrize("is_published", [False, True])
def test_json_in_the_metadata(tmp_path, index, three, counts, is_published):
    files = write_shards(
        tmp_path / "a", counts, members=lambda n: [(f"{n:06d}.json", json.dumps(DOCUMENTS[n]).encode())]
    )
    if is_published:
        index(tmp_path / "a", "--metadata")
    table = metadata(load(files))
    assert table.features["json"]["mixed"] == datasets.Json()
    for copy in (table, table.filter(lambda row: True).sort("__key__"), pickle.loads(pickle.dumps(table))):
        assert documents(copy) == documents(ROWS)
    assert documents(join(three, table.remove_columns("__url__"))) == documents(ROWS)


@pytest.mark.parametrize("kind", ["file", "files", "rows"])
def test_json_in_a_joined_table(tmp_path, three, monkeypatch, kind):
    monkeypatch.setattr("hf_shardsafe.tables.inputs._STREAM_ROWS", 1)
    for n, row in enumerate(ROWS):
        with (tmp_path / f"{n if kind == 'files' else 0}.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
    joined = join(three, ROWS if kind == "rows" else tmp_path / "*.jsonl")
    assert documents(pickle.loads(pickle.dumps(joined))) == documents(ROWS)


@pytest.mark.parametrize("name", COLUMNS)
def test_each_kind_alone_in_json_lines(tmp_path, three, name):
    """One odd column sends the whole file to the general parser, which would hide a fault of the quick one."""
    for n, value in enumerate(COLUMNS[name]):
        (tmp_path / f"{n}.jsonl").write_text(json.dumps({"__key__": f"{n:06d}", "v": value}))
    assert json.dumps([row["v"] for row in join(three, tmp_path / "*.jsonl")]) == json.dumps(COLUMNS[name])


@pytest.mark.skipif(not hasattr(pa, "uuid"), reason="this release of pyarrow has no UUIDs")
@pytest.mark.parametrize("as_file", [False, True])
def test_arrow_types_that_datasets_lacks(tmp_path, as_file):
    one, two = uuid.UUID(int=1), uuid.UUID(int=2**127)
    dataset = load(write_shards(tmp_path, [2], members=lambda n: [(f"{(one, two)[n]}.cls", b"0")]))
    scores = pa.map_(pa.string(), pa.float64())
    table = pa.table(
        {
            "__key__": pa.array([two.bytes, one.bytes], pa.uuid()),
            "parent": pa.array([None, two.bytes], pa.uuid()),
            "scores": pa.array([None, [("cat", 0.5)]], scores),
            "inner": pa.array([None, {"all": [[("dog", 1.0)]]}], pa.struct({"all": pa.list_(scores)})),
            "hash": pa.array([b"ab", b"cd"], pa.binary(2)),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    joined = join(dataset, tmp_path / "a.parquet" if as_file else table).select_columns(table.column_names[1:])
    assert list(joined) == [
        {
            "parent": str(two),
            "scores": [{"key": "cat", "value": 0.5}],
            "inner": {"all": [[{"key": "dog", "value": 1.0}]]},
            "hash": b"cd",
        },
        {"parent": None, "scores": None, "inner": None, "hash": b"ab"},
    ]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"__key__": ["000000", "000001"], "v": [1, "a"]}, "list of dicts"),
        (pd.DataFrame({"__key__": ["000000"], "v": [2**70]}), "list of dicts"),
        (pa.table({"__key__": ["000000"], "v": pa.nulls(1, pa.month_day_nano_interval())}), "column 'v' .* type"),
    ],
)
def test_what_no_column_holds_is_named(three, table, words):
    with pytest.raises(ShardSafeError, match=words):
        join(three, table)
