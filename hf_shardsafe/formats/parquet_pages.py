"""Entering a Parquet column at a later page, which pyarrow has no call for.

Some files are one row group of a gigabyte, and a reader of its last rows would have to fetch all that comes before.
So we find the page that holds the first wanted row, and show pyarrow one tiny page of nulls in place of the earlier
ones. Every row keeps its number. The structures are those of parquet.thrift, in Thrift's compact protocol.

Like the other fast paths, this declines anything unusual, and never reports an error.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

#: Gives bytes of the file, by offset and size.
Read = Callable[[int, int], bytes]
#: A Thrift structure's values, by the numbers of its fields.
Struct = dict[int, Any]

MALFORMED = (IndexError, KeyError, TypeError, ValueError, RecursionError)

_HEADER_LOOKS = (1 << 12, 1 << 16)  # a header's statistics may hold two long values
_MOST_FILLER_ROWS = 2**31 - 1
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _DICTIONARY_ENCODINGS = 0, (2, 8)


class _Kind(IntEnum):
    TRUE = 1
    FALSE = 2
    BYTE = 3
    I16 = 4
    I32 = 5
    I64 = 6
    DOUBLE = 7
    BINARY = 8
    LIST = 9
    STRUCT = 12


class _Thrift:
    """Reads structures. Byte strings and floats are passed over, since none is needed."""

    def __init__(self, data: bytes) -> None:
        self._data, self.position = data, 0

    def _byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def _unsigned(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")

    def _value(self, kind: int) -> Any:
        if _Kind.I16 <= kind <= _Kind.I64:
            zigzag = self._unsigned()
            return (zigzag >> 1) ^ -(zigzag & 1)
        if kind == _Kind.STRUCT:
            return self.struct()
        if kind == _Kind.LIST:
            count, item = divmod(self._byte(), 16)
            return [self._value(item) for _ in range(self._unsigned() if count == 15 else count)]
        length = self._unsigned() if kind == _Kind.BINARY else 8 if kind == _Kind.DOUBLE else 1
        if kind > _Kind.LIST or self.position + length > len(self._data):
            raise ValueError("an unknown kind of value, or the end of the data")
        self.position += length
        return None

    def struct(self) -> Struct:
        found, field = {}, 0
        while byte := self._byte():
            step, kind = divmod(byte, 16)
            field = field + step if step else self._value(_Kind.I16)
            found[field] = kind == _Kind.TRUE if kind in (_Kind.TRUE, _Kind.FALSE) else self._value(kind)
        return found


class _Header(NamedTuple):
    #: Of the header and its page together.
    size: int
    is_dictionary: bool = False
    needs_dictionary: bool = False
    values: int = 0
    #: Only a page of version 2 states this.
    rows: int | None = None


def _header_at(read: Read, offset: int) -> _Header:
    try:
        header = (thrift := _Thrift(read(offset, _HEADER_LOOKS[0]))).struct()
    except MALFORMED:
        header = (thrift := _Thrift(read(offset, _HEADER_LOOKS[1]))).struct()
    kind, stored_size = header[1], header[3]
    if stored_size < 0:
        raise ValueError("a negative size")
    size = thrift.position + stored_size
    if kind == _DICTIONARY_PAGE:
        return _Header(size, is_dictionary=True)
    if kind == _DATA_PAGE:
        values, encoding = header[5][1], header[5][2]
        return _Header(size, False, encoding in _DICTIONARY_ENCODINGS, values)
    values, rows, encoding = header[8][1], header[8][3], header[8][4]
    return _Header(size, False, encoding in _DICTIONARY_ENCODINGS, values, rows)


class Page(NamedTuple):
    """A page of values, and the size of the dictionary at its column's start if the page refers to that."""

    offset: int
    first_row: int
    dictionary_bytes: int


def offset_indexes(footer: bytes) -> list[list[tuple[int, int]]]:
    """The offset and the size of the list of pages, for each leaf of each row group. They are 0 where it has none."""
    row_groups = _Thrift(footer).struct()[4]
    return [[(chunk.get(4, 0), chunk.get(5, 0)) for chunk in group[1]] for group in row_groups]


def page_by_index(read: Read, index: bytes, column_start: int, row: int) -> Page:
    """The page that holds a row, from the column's list of pages."""
    pages = [(location[3], location[1]) for location in _Thrift(index).struct()[1]]
    first_row, offset = pages[bisect_right(pages, row, key=lambda page: page[0]) - 1]
    dictionary_bytes = pages[0][1] - column_start
    return Page(offset, first_row, dictionary_bytes * _header_at(read, offset).needs_dictionary)


def page_by_headers(read: Read, column_start: int, row: int, *, has_lists: bool, smallest_page: int) -> Page:
    """The page that holds a row, or the last one before it that can be told, by hopping from header to header.

    It stops at a page below `smallest_page`, since reading on is then cheaper than a request for each header.
    """
    offset, first_row, dictionary_bytes = column_start, 0, 0
    while True:
        header = _header_at(read, offset)
        rows = header.rows if has_lists else header.values
        if header.is_dictionary:
            dictionary_bytes = header.size
        elif rows is None or rows <= 0 or first_row + rows > row or (header.size < smallest_page and first_row):
            return Page(offset, first_row, dictionary_bytes * header.needs_dictionary)
        else:
            first_row += rows
        offset += header.size


def _unsigned(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _unsigned(value >> 7)


def _next_integers(*values: int) -> bytes:
    """Consecutive fields of a structure."""
    return b"".join(bytes([16 + _Kind.I32]) + _unsigned(2 * value) for value in values)


def page_of_nulls(rows: int, max_definition: int, max_repetition: int) -> bytes:
    """An uncompressed page of version 2, which holds nothing but a run of zeros for each kind of level."""
    if rows > _MOST_FILLER_ROWS:
        raise ValueError("too many rows for a page")

    def zeros(max_level: int) -> bytes:
        return _unsigned(2 * rows) + bytes(-(-max_level.bit_length() // 8)) if max_level else b""

    repetitions, definitions = zeros(max_repetition), zeros(max_definition)
    size = len(repetitions) + len(definitions)
    counts = _next_integers(rows, rows, rows, _PLAIN, len(definitions), len(repetitions))
    not_compressed, field_8, end = bytes([16 + _Kind.FALSE]), bytes([5 * 16 + _Kind.STRUCT]), b"\0"
    header = _next_integers(_DATA_PAGE_V2, size, size) + field_8 + counts + not_compressed + end + end
    return header + repetitions + definitions
