import gzip
import json
import math

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.data_files import rows_of, stock_rows, write_files, write_rows
from support.memory_file import Memory
from support.shards import by_rank, flat, load, numbers
from support.simulation import simulate

from hf_shardsafe import ShardError, ShardSafeWarning
from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.formats.compression import zstd
from hf_shardsafe.formats.json_lines import JsonLines
from hf_shardsafe.hf.dataset.streaming import StreamingDataset

ROWS = rows_of(0, 40)
CLEAN = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def test_rows_and_features_are_as_in_stock(tmp_path):
    rows = [
        {"score": 1, "day": "2020-01-02", "meta": {"at": "2020-01-02T03:04:05Z", "x": [1, 2]}, "text": "é\u2028"},
        {"score": 0.5, "day": None, "meta": {"at": None, "x": [0.5]}, "tags": [{"a": 1}], "none": None},
        *({"score": number, "text": "x"} for number in range(200)),
        {"tags": [{"b": 2}], "flag": True},
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    ours, stock = load(path, "json"), stock_rows("json", path)
    assert repr(list(ours)) == repr(list(stock))
    assert ours.features == (stock.features or load(path, "json", streaming=False).features)


def test_flat_rows_are_as_in_stock_whatever_the_order_of_their_keys(tmp_path):
    rows = [{"a": 1, "b": "2020-01-02", "c": [0.5]}, {"c": [1], "b": "2021-01-02 03:04:05", "a": 0.5}] * 3
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert repr(list(load(path, "json"))) == repr(list(stock_rows("json", path)))


def test_values_that_only_the_standard_library_reads_and_mixed_types(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"x": NaN, "y": 1}\n{"x": -Infinity, "y": "one\\ud83d"}\n')
    first, second = load(path, "json")
    assert math.isnan(first["x"])
    assert (first["y"], second) == (1, {"x": -math.inf, "y": "one\ud83d"})


FORMS = {
    "mark.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "mark-then-blank.jsonl": b"\xef\xbb\xbf\r\n" + CLEAN,
    "joined.jsonl": CLEAN.replace(b'{"cls": 20', b'\xef\xbb\xbf{"cls": 20'),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "blank.ndjson": b"\n" + CLEAN.replace(b"\n", b"\n \t\r\n\n") + b"  ",
    "no-end.json": CLEAN.rstrip(),
    "gzip.json.gz": gzip.compress(CLEAN[:100]) + gzip.compress(CLEAN[100:]),
    "zstd.jsonl.zst": zstd.compress(CLEAN),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.filterwarnings("ignore:.*(is compressed|different numbers of steps)")
def test_files_as_people_save_them(tmp_path, name):
    (path := tmp_path / name).write_bytes(FORMS[name])
    dataset = load(path, "json")
    assert (list(dataset), len(dataset)) == (ROWS, 40)
    assert sorted(flat(by_rank(dataset.shuffle(seed=0), 4))) == list(range(40))
    assert sorted(simulate(load(path, "json", index="off"), 3).rows_without_padding) == list(range(40))


@settings(max_examples=50)
@given(st.lists(st.sampled_from([b"{}", b"x" * 30, b"\n", b"\r\n", b" "]), min_size=1), st.integers(1, 40), st.data())
def test_any_cut_and_any_chunk_give_each_line_once(pieces, chunk, data):
    file, lines, parsing = Memory(b"".join(pieces), "rows.jsonl"), JsonLines(), ParseOptions()
    cut = lines.boundary(file, data.draw(st.integers(0, file.size)), parsing)
    spans = [(0, cut), (cut, None)] if cut else [(0, None)]
    records = [record for span in spans for batch in lines.read(file, *span, parsing, chunk) for record in batch]
    assert [record.payloads[0].strip() for record in records] == [
        line.strip() for line in file.data.split(b"\n") if line.strip()
    ]
    assert all(file.data.startswith(record.payloads[0], record.offset) for record in records)


@pytest.mark.parametrize(
    ("line", "cause"),
    [(b'{"cls": 20, "te', "not JSON"), (b'["cls", "text"]', "not a JSON object"), (b'{"text": "\xe9"}', "not UTF-8")],
)
@pytest.mark.parametrize("index", ["auto", "off"])
def test_a_damaged_line_is_named_or_skipped(tmp_path, line, cause, index):
    lines = CLEAN.splitlines()
    (path := tmp_path / "rows.jsonl").write_bytes(b"\n".join([*lines[:20], b"", line, *lines[21:]]))
    with pytest.raises(ShardError, match=rf"rows.jsonl: line 22 \(offset \d+\): it is {cause}.*on_error"):
        list(load(path, "json", index=index).shuffle(seed=0))
    with pytest.warns(ShardSafeWarning, match="Skipped"):
        dataset = load(path, "json", index=index, on_error="skip")
        assert sorted(simulate(dataset, 3).rows_without_padding) == numbers(dataset) == [*range(20), *range(21, 40)]


def test_a_truncated_gzip_gives_the_lines_before_the_cut(tmp_path):
    (path := tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(CLEAN)[:-60])
    with pytest.raises(ShardError, match=r"rows.jsonl.gz.*truncated"):
        list(load(path, "json"))
    with pytest.warns(ShardSafeWarning, match="Skipped"):
        saved = list(load(path, "json", on_error="skip"))
    assert saved == ROWS[: len(saved)]
    assert len(saved) > 25


@pytest.mark.parametrize(
    ("content", "cause"), [(CLEAN.decode().encode("utf-16"), "UTF-16"), (b"<!DOCTYPE html><p>Sign in", "HTML")]
)
def test_a_file_of_something_else_is_refused_by_name(tmp_path, content, cause):
    (path := tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(ShardError, match=cause):
        load(path, "json")


def test_an_endless_line_is_refused(tmp_path):
    (path := tmp_path / "rows.jsonl").write_bytes(CLEAN + b'{"text": "' + b"x" * 500_000)
    with pytest.raises(ShardError, match="the length of a line is past the limit"):
        list(load(path, "json", limits={"expanded_bytes": 100_000}))


@pytest.mark.parametrize("text", [json.dumps(ROWS), json.dumps(ROWS, indent=1), json.dumps(ROWS[0], indent=1)])
def test_documents_stay_with_stock(tmp_path, text):
    (path := tmp_path / "rows.json").write_text(text)
    with pytest.warns(ShardSafeWarning, match="rows.json does not hold one JSON object on each line"):
        dataset = load(path, "json")
    assert not isinstance(dataset, StreamingDataset)
    assert next(iter(dataset)) == ROWS[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*different numbers of steps")
def test_a_file_too_large_to_scan_is_cut_by_bytes(hub):
    write_files(hub.root, "json", [12_000], text_bytes=1000)
    seen = []
    for rank in range(4):
        dataset = load(f"{hub.files_url}/train-0.jsonl", "json", limits={"remote_scan_bytes": 1 << 20})
        seen += numbers(datasets.distributed.split_dataset_by_node(dataset.shuffle(seed=0), rank, 4))
    assert sorted(seen) == list(range(12_000))
    assert hub.stats()["body_bytes"] <= 1.3 * (hub.root / "train-0.jsonl").stat().st_size


def test_integers_past_64_bits_stay_whole(tmp_path):
    rows = [{"hash": 2**100 + n, "meta": {"hashes": [-(2**63) - n]}} for n in (1, 2)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert list(load(path, "json")) == list(load(path, "json", index="off")) == rows
    as_text = load(path, "json", features=datasets.Features({"hash": datasets.Value("string")}))
    assert [row["hash"] for row in as_text] == [str(row["hash"]) for row in rows]


def test_what_to_json_wrote_is_read_with_its_features(tmp_path):
    features = datasets.Features({"when": datasets.Value("timestamp[ms]"), "grid": datasets.Array2D((1, 2), "int8")})
    path = write_rows(tmp_path / "rows.jsonl", [{"when": 1577923200001, "grid": [[1, 2]]}])
    assert repr(list(load(path, "json", features=features))) == repr(list(stock_rows("json", path, features=features)))


def test_later_text_is_only_a_date_where_it_would_have_been_one_at_first(tmp_path):
    write_rows(tmp_path / "0.jsonl", [{"title": "2020-01-02"}])
    write_rows(tmp_path / "1.jsonl", later := [{"title": "20200102"}, {"title": "2020-W01-1"}])
    assert list(load(tmp_path / "*.jsonl", "json"))[1:] == later


@pytest.mark.parametrize(
    ("content", "cause"), [(b'{"cls": 1, "te', "may be truncated"), (b'{"cls": 1}{"cls": 2}\n', "a second object")]
)
def test_damage_in_a_files_only_line_does_not_leave_all_files_to_stock(tmp_path, content, cause):
    write_rows(tmp_path / "0.jsonl", ROWS)
    (tmp_path / "1.jsonl").write_bytes(content)
    with pytest.raises(ShardError, match=f"1.jsonl: line 1 .*{cause}"):
        list(load(tmp_path / "*.jsonl", "json"))
