import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_shardsafe import ShardSafeError, ShardSafeWarning
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig
from hf_shardsafe.tables import text_files
from hf_shardsafe.tables.inputs import input_table
from hf_shardsafe.tables.text_files import read_delimited

ROWS = [{"key": "007", "caption": "café, au lait", "score": 1.5}, {"key": "008", "caption": "NA", "score": None}]


@pytest.fixture
def read(tmp_path):
    def run(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with Session() as session:
            table = input_table(tmp_path / name, "key", session, StorageConfig())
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


def test_windows_1252_is_read_with_a_word(read):
    with pytest.warns(ShardSafeWarning, match="Windows-1252: line 2 has 'café'"):
        assert read('key,caption,score\n007,"café, au lait",1.5\n008,NA,\n'.encode("cp1252")) == ROWS


def test_a_quote_in_a_plain_tsv_swallows_nothing(read):
    rows = read('key\tcaption\n1\t"Hello\n2\tplain\n3\t12"\n', "table.tsv")
    assert [row["caption"] for row in rows] == ['"Hello', "plain", '12"']


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["01234", "56789"], ["01234", "56789"]),
        (["1" * 25, "2"], ["1" * 25, "2"]),
        (["TRUE", "false"], [True, False]),
        (["+1", "-2"], [1, -2]),
        (["1,234.5", "1e3"], [1234.5, 1000.0]),
        (["2024-01-02", ""], ["2024-01-02", None]),
    ],
)
def test_a_column_changes_type_only_without_loss(read, cells, expected):
    rows = read("key,value\n" + "".join(f'{n},"{cell}"\n' for n, cell in enumerate(cells)))
    assert [(type(row["value"]), row["value"]) for row in rows] == [(type(value), value) for value in expected]


def test_an_ambiguous_number_stays_text_with_a_word(read):
    with pytest.warns(ShardSafeWarning, match="'1,234' may have decimals or thousands"):
        assert read("key;n\na;1,234\n") == [{"key": "a", "n": "1,234"}]


def test_other_columns_show_the_decimal_mark(read):
    assert read("key\tn\tx\na\t1.200\t0,5\n") == [{"key": "a", "n": 1200, "x": 0.5}]
    assert read("key\tn\tx\na\t1.200\t0.5\n") == [{"key": "a", "n": 1.2, "x": 0.5}]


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


@settings(max_examples=400)
@given(st.text('a,,"\n\r é\ufeff\0', max_size=12), st.booleans())
def test_the_quick_reader_agrees_or_declines(body, quoted):
    def filled(columns):
        return [row for row in zip(*(column.to_pylist() for column in columns), strict=True) if any(row)]

    data, header = f"key,cell\n{body}".encode(), text_files._Header(0, ",", ["key", "cell"])
    if quick := text_files._read_regular_cells(data, header, quoted=quoted):
        assert filled(quick) == filled(text_files._read_cells(data, "a.csv", header, quoted=quoted))


def test_the_quick_reader_takes_an_ordinary_file():
    header = text_files._Header(1, "|", ["key", "cell"])
    columns = text_files._read_regular_cells('é\nkey|cell\r\n007|"é|""\n"\r\n8|\r\n'.encode(), header, quoted=True)
    assert [column.to_pylist() for column in columns] == [["007", "8"], ['é|"\n', ""]]
