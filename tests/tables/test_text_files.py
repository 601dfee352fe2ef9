import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.shards import load, numbers, write_shards

from hf_shardsafe import ShardSafeError, ShardSafeWarning, join, subset
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig
from hf_shardsafe.tables.inputs import input_table
from hf_shardsafe.tables.text_files import read_delimited

ROWS = [{"key": "007", "caption": "café, au lait", "score": 1.5}, {"key": "008", "caption": "NA", "score": None}]


@pytest.fixture
def read(tmp_path):
    def run(content, name="table.csv", encoding=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with Session() as session:
            table = input_table(tmp_path / name, "key", session, StorageConfig(), encoding=encoding)
            return table.read(table.schema.names).to_pylist()

    return run


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffkey,caption,score\r\n007,"café, au lait",1.5\r\n008,NA,\r\n,,\r\n',
        "sep=;\nkey;caption;score;;\n007;café, au lait;1,5;;\n008;NA;#N/A;;\n",
        'Captions, 2024\n\n Key , caption, score\n007 , "café, au lait", 1.5\n\n008, NA\n',
        'key\tcaption\tscore\r\n007\t"café, au lait"\t1.5\r\n008\tNA\t\r\n'.encode("utf-16"),
        'key,caption,score\r007,"café, au lait",1.5\rkey,caption,score\r008,NA,\r',
    ],
)
def test_as_spreadsheets_save_it(read, content):
    assert read(content) == ROWS


@pytest.mark.parametrize("name", ["table.csv", "table.jsonl"])
@pytest.mark.parametrize(
    ("encoding", "saved_as", "word", "line"),
    [
        ("windows-1252", "cp1252", "café", 3),
        ("latin-1", "latin-1", "café", 3),
        ("cp1251", "cp1251", "две собаки", 3),
        ("shift_jis", "cp932", "犬①", 3),
        ("utf-16le", "utf-16le", "dog", 1),
    ],
)
def test_an_encoding_is_named_and_never_guessed(read, name, encoding, saved_as, word, line):
    text = f"key,v\r\na,x\r\nb,{word}" if "csv" in name else f'{{"key":"a","v":"x"}}\n\n{{"key":"b","v":"{word}"}}'
    with pytest.raises(ShardSafeError, match=rf"{name}: line {line} .* encoding="):
        read(text.encode(saved_as), name)
    for content in (text.encode(saved_as), text.encode("utf-8-sig")):
        assert read(content, name, encoding) == [{"key": "a", "v": "x"}, {"key": "b", "v": word}]


def test_join_and_subset_take_the_encoding(tmp_path):
    dataset = load(write_shards(tmp_path, [2], members=lambda n: [(f"ключ{n}.cls", b"%d" % n)]))
    (tmp_path / "keys.txt").write_text("ключ1", "cp1251")
    assert numbers(subset(dataset, tmp_path / "keys.txt", encoding="cp1251")) == [1]
    (tmp_path / "a.csv").write_bytes(b"__key__,v\n000000,\xe9")
    dataset = load(write_shards(tmp_path / "plain", [1]))
    found = [next(iter(join(dataset, tmp_path / "a.csv", encoding=name)))["v"] for name in ("cp1251", "cp1252")]
    assert found == ["й", "é"]
    with pytest.raises(ShardSafeError, match="no encoding 'ansi-ish'"):
        join(dataset, tmp_path / "a.csv", encoding="ansi-ish")


def test_a_quote_in_a_plain_tsv_swallows_nothing(read):
    rows = read('key\tcaption\n1\t"Hello\n2\tplain\n3\t12"\n', "table.tsv")
    assert [row["caption"] for row in rows] == ['"Hello', "plain", '12"']


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["TRUE", "false"], [True, False]),
        (["+1", "-2"], [1, -2]),
        (["1,234.5", "1e3"], [1234.5, 1000.0]),
        (["1.234,5", "-2"], [1234.5, -2.0]),
        (["0,05", "3,1"], [0.05, 3.1]),
        (["1\u202f234", "5"], [1234, 5]),
        (["1e-05", "inf", "0.0"], [1e-05, float("inf"), 0.0]),
        (["1.000000000000000056e-01", "6.02e+23"], [0.1, 6.02e23]),
        (["2024-01-02", ""], ["2024-01-02", None]),
    ],
)
def test_a_column_changes_type_only_without_loss(read, cells, expected):
    rows = read("key,value\n" + "".join(f'{n},"{cell}"\n' for n, cell in enumerate(cells)))
    assert [(type(row["value"]), row["value"]) for row in rows] == [(type(value), value) for value in expected]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "cells",
    [
        ["01234", "56789"],
        ["1" * 25, "2"],
        ["120 200 300 400", "5 100 200 300"],
        ["120,200,300,400", "5,100,200,300"],
        ["192.168.100.200", "10.100.200.250"],
        ["12e400", "123456"],
        ["12e034", "123456"],
        ["1.2e400", "0.5"],
        ["1.2e-400", "0.5"],
        ["1234567890123456789", "7.0"],
        [str(2**53 + 1), "0.5"],
    ],
)
@pytest.mark.filterwarnings("ignore:.*stays text")
def test_what_only_looks_like_a_number_stays_text(read, cells, delimiter):
    rows = read(
        "key,value,score\n".replace(",", delimiter) + "".join(f'a{delimiter}"{c}"{delimiter}0.5\n' for c in cells)
    )
    assert [row["value"] for row in rows] == cells


@pytest.mark.parametrize(
    ("content", "cell"),
    [
        ("key;n\na;1,234\n", "1,234"),
        ("key;n\na;1.234\n", "1.234"),
        ("key\tn\na\t1,10\n", "1,10"),
        ('key,n,x\na,"100,200",0.5\n', "100,200"),
        ("key;n;x\na;1.200;0,5\n", "1.200"),
    ],
)
def test_an_ambiguous_number_stays_text_with_a_word(read, content, cell):
    with pytest.warns(ShardSafeWarning, match=f"'{cell}' may have decimals or thousands, or be a list"):
        assert read(content)[0]["n"] == cell


def test_other_columns_show_the_decimal_mark(read):
    assert read("key\tn\tx\na\t1,2\t0,05\n") == [{"key": "a", "n": 1.2, "x": 0.05}]
    assert read("key;n;x\na;1,200;0,5\n") == [{"key": "a", "n": 1.2, "x": 0.5}]
    assert read("key;n;x\na;1.200;0.5\n") == [{"key": "a", "n": 1.2, "x": 0.5}]
    assert read("key,n\na,1.200\n") == [{"key": "a", "n": 1.2}]


def test_json_values_stay_as_they_are(read):
    rows = read(f'{{"key": "a", "day": "2024-01-02", "id": {2**63 + 1}}}\n\n{{"key": "b"}}', "table.jsonl")
    assert rows == [{"key": "a", "day": "2024-01-02", "id": 2**63 + 1}, {"key": "b", "day": None, "id": None}]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "key,caption\n1,a\n2,b, c\n", "line 3 has 3 cells"),
        ("a.csv", 'key,caption\n1,"a\n2,b\n', "line 2 is not closed"),
        ("a.csv", "1,a\n2,b\n", "no column is named 'key'"),
        ("a.csv", "", "it is empty"),
        ("a.csv", "key,a,a\n1,2,3\n", "two columns"),
        ("a.csv", "key,a\n1,é\n".encode() + b"2,\xe9\n", "line 3 is not valid utf-8"),
        ("a.jsonl", '{"key": 1}\n{"key": \n', "line 3 is not JSON"),
        ("a.csv.gz", gzip.compress(b"key,v\na,1\n", mtime=0)[:-12], "a.csv.gz is not a whole gzip file"),
        ("a.jsonl.zst", "{}", "a.jsonl.zst is not a whole zstd file"),
        ("a.parquet", "key\n1\n", "not a whole Parquet file"),
        ("a.xlsx", "PK", "not named as"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, content, words):
    with pytest.raises(ShardSafeError, match=words):
        read(content, name)


@pytest.mark.slow
@given(st.lists(st.text('ab,;"\n\r é'), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_cell_that_a_csv_writer_wrote_comes_back(cells, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("key", "cell"), *enumerate(cells)])
    table, _ = read_delimited(text.getvalue().encode(), "a.csv", {"key": "key"}.get, "key")
    assert table["cell"].to_pylist() == cells
