"""Rows that know their record, and rows whose costly values are decoded when they are first read.

Both kinds exist only between steps. Whoever iterates over a dataset gets plain dicts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hf_shardsafe.decode.aliases import Convert, Row
from hf_shardsafe.errors import ShardError, printable, redact
from hf_shardsafe.storage.shard import Shard


class Origin(NamedTuple):
    """The record that a row came from. `visit` is the epoch, followed by the lap of each repeat."""

    shard: Shard
    key: str
    offset: int
    visit: tuple[int, ...]
    #: Set for a row that a step made from several. It tells such rows apart, and the record is the first of them.
    made: str | None = None

    def describe(self) -> str:
        key = f"record '{self.key[:200]}', " if self.key else ""
        place = printable(f"{redact(self.shard.url)}, {key}offset {self.offset}")
        return place if self.made is None else f"a row made from the batch that begins at {place}"


class SkippableError(ShardError):
    """A field cannot be decoded, in a dataset that was loaded with `on_error="skip"`."""

    max_error_rate: float | None = None


class Pending:
    """A value that is computed when it is first asked for.

    `stored` gives media in its encoded form, which lets a later cast start from the bytes.
    """

    __slots__ = ("_compute", "_value", "stored")

    def __init__(self, compute: Callable[[], Any], stored: Callable[[], Any] | None = None) -> None:
        self._compute: Callable[[], Any] | None = compute
        self.stored = stored

    @property
    def is_done(self) -> bool:
        return self._compute is None

    def get(self) -> Any:
        if self._compute is not None:
            self._value = self._compute()
            self._compute = None
        return self._value

    def then(self, convert: Convert) -> Pending:
        return Pending(lambda: convert(self.get()))


def resolved(value: Any) -> Any:
    return value.get() if type(value) is Pending else value


class TracedRow(dict[str, Any]):
    """A dict with an `origin`."""

    __slots__ = ("origin",)
    origin: Origin | None

    def copy(self) -> Row:
        return row_like(self, stored_values(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled or deep-copied, it is a plain dict."""
        return dict, (dict(self),)


class LazyRow(TracedRow):
    """A dict in which some values are `Pending`. Every way of reading a value gives the decoded one."""

    __slots__ = ()

    def __getitem__(self, column: str) -> Any:
        value = dict.__getitem__(self, column)
        if type(value) is Pending:
            self[column] = value = value.get()
        return value

    def __iter__(self) -> Iterator[str]:
        """With an `__iter__` of its own, `dict(row)` and `**row` go through `__getitem__`."""
        return dict.__iter__(self)

    def get(self, column: str, default: Any = None) -> Any:
        return self[column] if column in self else default  # noqa: SIM401

    def setdefault(self, column: str, default: Any = None) -> Any:
        return resolved(dict.setdefault(self, column, default))

    def pop(self, column: str, *default: Any) -> Any:
        return resolved(dict.pop(self, column, *default))

    def popitem(self) -> tuple[str, Any]:
        column, value = dict.popitem(self)
        return column, resolved(value)

    def items(self) -> Any:
        return dict.items(decode_all(self))

    def values(self) -> Any:
        return dict.values(decode_all(self))

    def __eq__(self, other: object) -> bool:
        return dict(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        return merged

    def __repr__(self) -> str:
        return repr(dict(self))


#: A row's columns and values, with nothing decoded on the way.
stored_values = dict.items


def origin_of(row: Row) -> Origin | None:
    return getattr(row, "origin", None)


def row_like(row: Row, values: Any) -> Row:
    """A row with other values (a dict or pairs), and the kind and origin of `row`."""
    if not isinstance(row, TracedRow):
        return dict(values)
    new = type(row)(values)
    new.origin = origin_of(row)
    return new


def decode_all(row: Row) -> Row:
    """Decode what is pending, in place."""
    if type(row) is LazyRow:
        for column, value in stored_values(row):
            if type(value) is Pending:
                row[column] = value.get()
        row.__class__ = TracedRow  # type: ignore[assignment]
    return row
