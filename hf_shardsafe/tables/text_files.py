"""Tables in CSV, TSV and JSON Lines files, as programs and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import NamedTuple

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import webencodings

from hf_shardsafe.errors import ShardSafeError, printable, redact
from hf_shardsafe.tables.values import feature_of, infer_array, with_features

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30
_CHUNK_CELLS = 1 << 16
_SOME_ENCODINGS = "Common ones are windows-1252, windows-1251, shift_jis, gbk and utf-16le."

#: Gives the proper name of a heading that names a column of keys, and None for any other.
KeyNamer = Callable[[str], str | None]


def _refusal(name: str, cause: str) -> ShardSafeError:
    return ShardSafeError(printable(f"{redact(name)}: {cause}"))


def _codec(encoding: str) -> webencodings.Encoding:
    """The codec of this name. The web's comes before Python's, since it has what Windows adds to Shift JIS."""
    try:
        return webencodings.lookup(encoding) or webencodings.Encoding(encoding, codecs.lookup(encoding))
    except LookupError:
        raise ShardSafeError(printable(f"There is no encoding {encoding!r}. {_SOME_ENCODINGS}")) from None


def as_utf8(data: bytes, name: str, encoding: str | None = None) -> bytes:
    """The text of the file `name`, which is in the encoding of its byte order mark, or else `encoding`, or UTF-8."""
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise _refusal(name, "this is a workbook or an archive, not text. Save it as CSV UTF-8.")
    fix = f"Save the file as UTF-8, or name its encoding with encoding= (--encoding). {_SOME_ENCODINGS}"
    try:
        text, _ = webencodings.decode(data, _codec(encoding or "utf-8"), errors="strict")
    except UnicodeDecodeError as error:
        line = max(error.object.count(end, 0, error.start) for end in b"\n\r") + 1
        expected = encoding if error.encoding == "charmap" else error.encoding
        raise _refusal(name, f"line {line} is not valid {expected}. {fix}") from None
    if "\0" in text[:2]:
        raise _refusal(name, f"line 1 has NUL bytes, as UTF-16 without a byte order mark and UTF-32 do. {fix}")
    return text.encode()


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _find_header(data: bytes, name: str, key_name: KeyNamer, wanted: str) -> _Header:
    """The first line that has a heading for the keys. What stands above it is a title or a comment."""
    lines = list(islice(_lines(data), _HEADER_WITHIN_LINES))
    headers = []
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            headers.append(_Header(number, delimiter, [key_name(cell) or cell for cell in cells]))
    keyed = [header for header in headers if any(map(key_name, header.names))]
    if not keyed:
        widest = max(headers[: len(_DELIMITERS)], key=lambda header: len(header.names), default=None)
        found = f"its first line has {[cell[:40] for cell in widest.names[:20]]}" if widest else "it is empty"
        raise _refusal(name, f"no column is named {wanted}: {found}. The file needs a line of column names.")
    return max((header for header in keyed if header.line == keyed[0].line), key=lambda header: len(header.names))


def _read_cells(data: bytes, name: str, header: _Header) -> list[pa.ChunkedArray]:
    """The columns below the header, as text. A short row is filled with empty cells."""
    lines = _lines(data)
    heading = next(islice(lines, header.line, None))
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if _quotes_are_text(data, header) else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{header.delimiter} " in heading,
        strict=True,
    )
    width = len(header.names)

    def full_rows() -> Iterator[list[str]]:
        ended = 0
        try:
            for row in reader:
                if len(row) != width:
                    if any(cell.strip() for cell in row[width:]):
                        raise _refusal(
                            name,
                            f"line {header.line + ended + 2} has {len(row)} cells, and the header has {width}. "
                            f"Put quotes around text that holds {header.delimiter!r}.",
                        )
                    row = (row + [""] * width)[:width]
                ended = reader.line_num
                yield row
        except csv.Error:
            raise _refusal(
                name,
                f"a quote in the row at line {header.line + ended + 2} is not closed where its cell ends. "
                'Put quotes around the whole cell, and write a quote inside it as "".',
            ) from None

    cells = chain.from_iterable(full_rows())
    columns: list[list[pa.Array]] = [[] for _ in range(width)]
    while chunk := list(islice(cells, width * max(_CHUNK_CELLS // width, 1))):
        for number, column in enumerate(columns):
            column.append(pa.array(chunk[number::width], pa.string()))
    return [pa.chunked_array(column, pa.string()) for column in columns]


def _quotes_are_text(data: bytes, header: _Header) -> bool:
    """Whether a TSV file has no quoting, as is common. A caption in it may then begin with a quotation mark."""
    if header.delimiter != "\t" or b'"' not in data:
        return False
    for cell in re.finditer(rb'(?:^|[\t\r])"([^"]*(?:""[^"]*)*)("?)([^\t\r\n]?)', data, re.MULTILINE):
        inside, closing, after = cell.groups()
        spans_rows = b"\n" in inside and b"\t" in inside.partition(b"\n")[2]
        if not closing or after or spans_rows:
            return True
    return False


def read_delimited(data: bytes, name: str, key_name: KeyNamer, wanted: str) -> tuple[pa.Table, str]:
    """The cells of a UTF-8 file as text, and its delimiter. `wanted` describes the key column, for errors."""
    data = data.rstrip(b"\x1a")
    with _cells_of_any_length():
        header = _find_header(data, name, key_name, wanted)
        columns = _read_cells(data, name, header)
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in columns]
    named = {}
    for number, (heading, column) in enumerate(zip(header.names, columns, strict=True)):
        if heading in named:
            raise _refusal(name, f"two columns are named '{heading}'. Rename one.")
        if heading or pc.any(filled[number]).as_py():
            named[heading or f"Unnamed: {number}"] = pc.utf8_trim_whitespace(column) if key_name(heading) else column
    has_values, repeats_header = filled[0], pc.equal(columns[0], header.names[0])
    for heading, column, cells in zip(header.names, columns, filled, strict=True):
        has_values = pc.or_(has_values, cells)
        repeats_header = pc.and_(repeats_header, pc.equal(column, heading))
    table, is_row = pa.table(named), pc.and_not(has_values, repeats_header)
    return table if pc.all(is_row).as_py() else table.filter(is_row), header.delimiter


def read_json(files: Mapping[str, bytes]) -> pa.Table:
    """The rows of UTF-8 files, given by name. Each has one object a line, or one list of objects."""
    try:
        options = pyarrow.json.ReadOptions(block_size=16 << 20)
        tables = [pyarrow.json.read_json(pa.BufferReader(data), options) for data in files.values()]
        table = pa.concat_tables(tables, promote_options="permissive")
        if not any(map(_may_have_changed, table.columns)):
            return table
    except pa.ArrowException:
        pass
    rows = [row for name, data in files.items() for row in _json_objects(data, name)]
    arrays, features = {}, {}
    for column in dict.fromkeys(chain.from_iterable(rows)):
        arrays[column], shape = infer_array([row.get(column) for row in rows])
        features[column] = feature_of(shape)
    return with_features(pa.table(arrays), datasets.Features(features).arrow_schema)


def _may_have_changed(column: pa.ChunkedArray) -> bool:
    """Whether Arrow's JSON reader may have taken strings for dates, or rounded long integers, in this column."""
    if pa.types.is_struct(column.type):
        return any(map(_may_have_changed, column.flatten()))
    if pa.types.is_list(column.type):
        return _may_have_changed(pc.list_flatten(column))
    if pa.types.is_floating(column.type):
        return bool(pc.any(pc.greater_equal(pc.abs(column), 2.0**53)).as_py())
    return bool(pa.types.is_temporal(column.type))


def _json_objects(data: bytes, name: str) -> Iterator[dict[str, object]]:
    text, decoder, not_space = data.decode(), json.JSONDecoder(), re.compile(r"\S")
    end = 0
    while start := not_space.search(text, end):
        position = start.start()
        try:
            value, end = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            line = getattr(error, "lineno", text.count("\n", 0, position) + 1)
            raise _refusal(name, f"line {line} is not JSON ({getattr(error, 'msg', error)}). Mend it.") from None
        objects: Sequence[object] = value if isinstance(value, list) else [value]
        for item in objects:
            if not isinstance(item, dict):
                line = text.count("\n", 0, position) + 1
                raise _refusal(name, f"line {line} holds a {type(item).__name__}. Give one JSON object for each row.")
            yield item
