"""Tables in CSV, TSV and JSON Lines files, as programs and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import NamedTuple

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from hf_shardsafe.errors import ShardSafeError, printable, redact, warn
from hf_shardsafe.tables.values import feature_of, infer_array, with_features

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30
_CHUNK_ROWS = 4096
_LONGEST_MATCHED = 2**31  # Arrow's regular expressions count bytes in 32 bits
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

#: Gives the proper name of a heading that names a column of keys, and None for any other.
KeyNamer = Callable[[str], str | None]


def _refusal(name: str, cause: str) -> ShardSafeError:
    return ShardSafeError(printable(f"{redact(name)}: {cause}"))


def as_utf8(data: bytes, name: str) -> bytes:
    """Excel on Windows saves plain CSV in Windows-1252, and "Unicode text" in UTF-16."""
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise _refusal(name, "this is a workbook or an archive, not text. Save it as CSV UTF-8.")
    encoding = next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data if encoding == "utf-8" and data.isascii() else data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    partly_utf8 = not data.decode("utf-8", "ignore").isascii()
    text = data.decode("cp1252", "replace")
    if encoding != "utf-8" or partly_utf8 or "\ufffd" in text:
        raise _refusal(name, f"line {line} is not valid {encoding}. Save the file as UTF-8.")
    example = re.search(r"\w*[^\0-\x7f]\w*", text)
    warn(f"{name} is not UTF-8, so it is read as Windows-1252: line {line} has '{example and example[0]}'.")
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


def _read_regular_cells(data: bytes, header: _Header, *, quoted: bool) -> list[pa.ChunkedArray] | None:
    """The columns as text, by Arrow's far quicker reader. It declines all that `_read_cells` might read otherwise."""
    above = list(islice(_lines(data), header.line + 1))
    if f"{header.delimiter} " in above[-1]:
        return None
    body = pa.py_buffer(data)[len("".join(above).encode()) :]
    if body[: len(codecs.BOM_UTF8)] == codecs.BOM_UTF8 or (quoted and not _quotes_pair_up(body, header.delimiter)):
        return None
    names = list(map(str, range(len(header.names))))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, quote_char='"' if quoted else False, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowException:
        return None
    return list(table.columns)


def _quotes_pair_up(body: pa.Buffer, delimiter: str) -> bool:
    """Arrow would let a quote that is never closed swallow the rest of the file."""
    if body.size >= _LONGEST_MATCHED:
        return False
    ends = rf"{delimiter}\r\n"
    cell = rf'(?:"(?:[^"]|"")*"|[^"{ends}][^{ends}]*)?'
    offsets = pa.array([0, body.size], pa.int64()).buffers()[1]
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, body])
    return bool(pc.match_substring_regex(whole, rf"^{cell}(?:[{ends}]{cell})*$")[0].as_py())


def _read_cells(data: bytes, name: str, header: _Header, *, quoted: bool) -> list[pa.ChunkedArray]:
    """The columns as text. Raises csv.Error, naming the line, where quotes do not pair up."""
    lines = _lines(data)
    heading = next(islice(lines, header.line, None))
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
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
            raise csv.Error(f"line {header.line + ended + 2}") from None

    rows = full_rows()
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        for column, cells in zip(chunks, zip(*chunk, strict=True), strict=True):
            column.append(pa.array(cells, pa.string()))
    return [pa.chunked_array(column, pa.string()) for column in chunks]


def _quotes_are_text(data: bytes, header: _Header) -> bool:
    """Many TSV files have no quoting, and a caption in them may begin with a quotation mark."""
    if header.delimiter != "\t" or b'"' not in data:
        return False
    for cell in re.finditer(rb'(?:^|[\t\r])"([^"]*(?:""[^"]*)*)("?)([^\t\r\n]?)', data, re.MULTILINE):
        inside, closing, after = cell.groups()
        spans_rows = b"\n" in inside and b"\t" in inside.partition(b"\n")[2]
        if not closing or after or spans_rows:
            return True
    return False


def read_delimited(data: bytes, name: str, key_name: KeyNamer, wanted: str) -> tuple[pa.Table, str]:
    """Every cell as text, and the delimiter. `wanted` describes the key column, for the error if there is none."""
    data = as_utf8(data, name).rstrip(b"\x1a")
    with _cells_of_any_length():
        header = _find_header(data, name, key_name, wanted)
        quoted = not _quotes_are_text(data, header)
        try:
            columns = _read_regular_cells(data, header, quoted=quoted) or _read_cells(data, name, header, quoted=quoted)
        except csv.Error as error:
            fix = 'Put quotes around the whole cell, and write a quote inside it as "".'
            raise _refusal(name, f"a quote in the row at {error} is not closed where its cell ends. {fix}") from None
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


def read_json(data: bytes, name: str) -> pa.Table:
    """One object a line, or one list of objects."""
    data = as_utf8(data, name)
    try:
        options = pyarrow.json.ReadOptions(block_size=16 << 20)
        table = pyarrow.json.read_json(pa.BufferReader(data), options)
        if not any(map(_may_have_changed, table.columns)):
            return table
    except pa.ArrowException:
        pass
    rows = list(_json_objects(data, name))
    arrays, features = {}, {}
    for column in dict.fromkeys(chain.from_iterable(rows)):
        arrays[column], shape = infer_array([row.get(column) for row in rows])
        features[column] = feature_of(shape)
    return with_features(pa.table(arrays), datasets.Features(features).arrow_schema)


def _may_have_changed(column: pa.ChunkedArray) -> bool:
    """Arrow takes some strings for dates, and rounds integers that are too long for it."""
    if pa.types.is_struct(column.type):
        return any(map(_may_have_changed, column.flatten()))
    if pa.types.is_list(column.type):
        return _may_have_changed(pc.list_flatten(column))
    if pa.types.is_floating(column.type):
        return bool(pc.any(pc.greater(pc.abs(column), 2.0**53)).as_py())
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
