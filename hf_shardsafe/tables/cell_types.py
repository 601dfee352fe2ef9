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
_PLAIN_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?(e[+-]\d+)?$"
#: These only ever stand between thousands. An ordinary space also stands between the numbers of a box.
_THOUSANDS = "'\u00a0\u202f\u2019"
#: What `3,14` may have that a list of two labels does not: a sign, an exponent, groups, a leading zero, many digits.
_NO_PAIR_OF_LABELS = rf"^-\d+,|,0\d|,\d{{5}}|[e.{_THOUSANDS}]"


class _Notation(NamedTuple):
    """How numbers are spelled: `1,234.5` has the `decimal` mark "." and the `group` mark ","."""

    decimal: str
    group: str

    def fits(self, cells: pa.ChunkedArray) -> bool:
        # A number with leading zeros is a name, such as a postal code.
        whole = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}([{self.group}{_THOUSANDS}]\d{{3}})+)"
        return _all(cells, rf"^[+-]?({whole}([{self.decimal}]\d*)?|[{self.decimal}]\d+|inf)(e[+-]?\d+)?$")

    def plain(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """The same numbers with a decimal point, and with no groups."""
        cells = pc.replace_substring_regex(cells, rf"^\+|[{self.group}{_THOUSANDS}]", "")
        return pc.replace_substring(cells, self.decimal, ".")


_POINT, _COMMA = _Notation(".", ","), _Notation(",", ".")


def _any(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _all(cells: pa.ChunkedArray, pattern: str) -> bool:
    """Whether every cell that has a value matches the pattern. False if none has a value."""
    return bool(pc.all(pc.match_substring_regex(cells, pattern)).as_py())


def _none_where(unwanted: pa.ChunkedArray, cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(unwanted, pa.scalar(None, cells.type), cells)


def _cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The cells trimmed and in lower case, with None for those that mean "no value"."""
    cells = pc.utf8_lower(pc.replace_substring(pc.utf8_trim_whitespace(column), "\u2212", "-"))
    return _none_where(pc.is_in(cells, _MISSING), cells)


def _numbers(cells: pa.ChunkedArray, otherwise: pa.ChunkedArray) -> pa.ChunkedArray:
    """Plainly spelled numbers as integers or floats, or `otherwise` if that would change one."""
    if not _any(cells, r"\.|e[+-]|inf"):  # so the code 12e34 is no float
        for kind in (pa.int64(), pa.uint64()):
            try:
                return cells.cast(kind)
            except pa.ArrowInvalid:
                continue
        return otherwise
    floats = cells.cast(pa.float64())
    size = pc.abs(floats)
    rounded = _any(cells.filter(pc.greater_equal(size, 2.0**53)), r"^[-\d.]+$")
    overflowed = _any(cells.filter(pc.is_inf(size)), r"\d")
    vanished = _any(cells.filter(pc.equal(size, 0)), r"^[^e]*[1-9]")
    return otherwise if rounded or overflowed or vanished else floats


def _notations(cells: pa.ChunkedArray) -> list[_Notation]:
    """The notations in which every cell is a number and some have decimals. The box `100,200,300` has none."""
    return [notation for notation in (_POINT, _COMMA) if _any(cells, f"[{notation.decimal}]") and notation.fits(cells)]


def _certain_notation(cells: pa.ChunkedArray, delimiter: str) -> _Notation | None:
    """The notation that a column shows by itself. `1.200` and `1,200` may be thousands, and `3,14` two labels."""
    fits_point, fits_comma = _POINT.fits(cells), _COMMA.fits(cells)
    if fits_point == fits_comma:
        return None
    if fits_comma and delimiter != ";" and not _any(cells, _NO_PAIR_OF_LABELS):
        return None
    return next(iter(_notations(cells)), None)


def _typed(column: pa.ChunkedArray, usual: _Notation | None, delimiter: str, place: str) -> pa.ChunkedArray:
    text = _none_where(pc.equal(column, ""), column)
    first_cells = _cells(column[:_SAMPLE])
    if not first_cells.null_count and not _any(first_cells, r"^\W*(\d|true|false|inf)"):
        return text  # spares long captions all that follows
    if usual is _POINT and _all(text, _PLAIN_NUMBER):  # spares long files most passes
        return _numbers(text, otherwise=text)
    cells = _cells(column)
    if _all(cells, "^(true|false)$"):
        return pc.equal(cells, "true")
    if not _any(cells, "[.,]") and _POINT.fits(cells):
        return _numbers(_POINT.plain(cells), otherwise=text)
    if notation := _certain_notation(cells, delimiter) or (usual if usual in _notations(cells) else None):
        return _numbers(notation.plain(cells), otherwise=text)
    numeric = pc.match_substring_regex(cells, r"^[+-]?[\d.,]+$")
    if _POINT.fits(cells) or _COMMA.fits(cells):
        example = cells.filter(pc.match_substring_regex(cells, "[.,]"))[0]
        fix = "If it holds numbers, save them with a decimal point, no groups, and commas between cells."
        warn(f"{place} stays text, since '{example}' may have decimals or thousands, or be a list. {fix}")
    elif 0.5 < (pc.mean(numeric).as_py() or 0) < 1:
        warn(f"{place} holds mostly numbers, but stays text because of '{column.filter(pc.invert(numeric))[0]}'.")
    return text


def with_types(table: pa.Table, names: Sequence[str], delimiter: str, file: str) -> pa.Table:
    """The table with the columns `names` as numbers, booleans or text, and None for their empty cells.

    A column whose decimal mark is in doubt takes that of the other columns, if they agree.
    """
    certain = {_certain_notation(_cells(table[name][:_SAMPLE]), delimiter) for name in names} - {None}
    default = None if delimiter == ";" else _POINT  # spreadsheets use semicolons where commas mark decimals
    usual = certain.pop() if len(certain) == 1 else default
    for name in names:
        column = _typed(table[name], usual, delimiter, f"The column '{name}' of {file}")
        table = table.set_column(table.column_names.index(name), name, column)
    return table
