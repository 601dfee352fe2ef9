"""The type of a CSV column, from its text. A column stays text unless every cell is clearly of another type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hf_shardsafe.errors import warn

#: Among numbers, these mean "no value". In a column of text they are text.
_MISSING = pa.array(["", "-", "na", "n/a", "nan", "null", "none", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"])
_SAMPLE = 100
_PLAIN_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?(e-?\d+)?$"


class _Notation(NamedTuple):
    """How numbers are spelled: `1,234.5` has the decimal mark "." and the group mark ","."""

    decimal: str
    groups: str

    @property
    def pattern(self) -> str:
        # A number with leading zeros is a name, such as a postal code.
        whole = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}([{self.groups}]\d{{3}})+)"
        return rf"^[+-]?({whole}([{self.decimal}]\d*)?|[{self.decimal}]\d+|inf)(e[+-]?\d+)?$"

    def parse(self, cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
        """None where a number would lose digits."""
        if _any(cells, f"[+{self.groups}]"):
            cells = pc.replace_substring_regex(cells, rf"^\+|[{self.groups}]", "")
        cells = pc.replace_substring(cells, self.decimal, ".")
        for kind in (pa.float64(),) if _any(cells, "[.ei]") else (pa.int64(), pa.uint64()):
            try:
                return cells.cast(kind)
            except pa.ArrowInvalid:
                continue
        return None


_POINT = _Notation(".", ", '\u00a0\u202f\u2019")
_COMMA = _Notation(",", ". '\u00a0\u202f\u2019")


def _any(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _all(cells: pa.ChunkedArray, pattern: str) -> bool:
    """False where there is no cell at all."""
    return bool(pc.all(pc.match_substring_regex(cells, pattern)).as_py())


def _none_where(unwanted: pa.ChunkedArray, cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(unwanted, pa.scalar(None, cells.type), cells)


def _cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trimmed and in lower case, with None for what means "no value"."""
    cells = pc.utf8_lower(pc.replace_substring(pc.utf8_trim_whitespace(column), "\u2212", "-"))
    return _none_where(pc.is_in(cells, _MISSING), cells)


def _notations(cells: pa.ChunkedArray) -> list[_Notation]:
    """Those in which every cell is a number."""
    return [notation for notation in (_POINT, _COMMA) if _all(cells, notation.pattern)]


def _typed(column: pa.ChunkedArray, usual: _Notation | None, delimiter: str, place: str) -> pa.ChunkedArray:
    text = _none_where(pc.equal(column, ""), column)
    first_cells = _cells(column[:_SAMPLE])
    if not first_cells.null_count and not _any(first_cells, r"^\W*(\d|true|false|inf)"):
        return text  # spares long captions all that follows
    if usual is not _COMMA and delimiter != ";" and _all(text, _PLAIN_NUMBER):  # spares long files most passes
        numbers = _POINT.parse(text)
        return text if numbers is None else numbers
    cells = _cells(column)
    if _all(cells, "^(true|false)$"):
        return pc.equal(cells, "true")
    notations = _notations(cells)
    if len(notations) == 2 and usual:
        notations = [usual]
    elif len(notations) == 2 and _any(cells, "[.,]" if delimiter == ";" else ","):
        example = cells.filter(pc.match_substring_regex(cells, "[.,]"))[0]
        warn(f"{place} stays text, since '{example}' may have decimals or thousands. Save it without grouping.")
        return text
    if notations:
        numbers = notations[0].parse(cells)
        return text if numbers is None else numbers
    numeric = pc.match_substring_regex(cells, r"^[+-]?[\d.,]+$")
    if 0.5 < (pc.mean(numeric).as_py() or 0) < 1:
        warn(f"{place} holds mostly numbers, but stays text because of '{column.filter(pc.invert(numeric))[0]}'.")
    return text


def with_types(table: pa.Table, names: Sequence[str], delimiter: str, file: str) -> pa.Table:
    """The table with these columns as numbers, booleans or text, and None for their empty cells.

    `1.200` can be read in two ways, so it goes by the columns that can be read in only one.
    """
    possible = [_notations(_cells(table[name][:_SAMPLE])) for name in names]
    certain = {notations[0] for notations in possible if len(notations) == 1}
    usual = certain.pop() if len(certain) == 1 else None
    for name in names:
        column = _typed(table[name], usual, delimiter, f"The column '{name}' of {file}")
        table = table.set_column(table.column_names.index(name), name, column)
    return table
