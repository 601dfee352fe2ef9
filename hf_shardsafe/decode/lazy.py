"""Rows whose costly values are decoded when they are first read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from hf_shardsafe.decode.aliases import Convert, Feature, Row
from hf_shardsafe.errors import ShardError
from hf_shardsafe.pipeline.origin import TracedRow
from hf_shardsafe.stopwatch import DECODE, timed


class SkippableError(ShardError):
    """A field cannot be decoded, in a dataset that was loaded with `on_error="skip"`."""

    max_error_rate: float | None = None


def skippable_cause(error: BaseException) -> SkippableError | None:
    """The damaged field behind an error, also where a user's function has wrapped it in one of its own."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        if isinstance(cause, SkippableError):
            return cause
        seen.add(id(cause))
        cause = cause.__cause__ or cause.__context__
    return None


class Pending:
    """A value that is computed when it is first asked for.

    For media, `stored` gives the encoded form, which lets a later cast start from the bytes, and `feature` is how
    it will be decoded.
    """

    __slots__ = ("_compute", "_value", "feature", "stored")

    def __init__(
        self, compute: Callable[[], Any], stored: Callable[[], Any] | None = None, feature: Feature = None
    ) -> None:
        self._compute: Callable[[], Any] | None = compute
        self.stored = stored
        self.feature = feature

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
    """The value, decoded if it was pending. The time for that is not the time of the function that asks for it."""
    return timed(DECODE, value.get) if type(value) is Pending else value


class LazyRow(TracedRow):
    """A dict in which some values are `Pending`. Every way of reading a value gives the decoded one."""

    __slots__ = ()

    def __getitem__(self, column: str) -> Any:
        value = dict.__getitem__(self, column)
        if type(value) is Pending:
            self[column] = value = timed(DECODE, value.get)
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
        return dict.items(timed(DECODE, decode_all, self))

    def values(self) -> Any:
        return dict.values(timed(DECODE, decode_all, self))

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


def lazy_like(row: Row, values: Row) -> Row:
    """A row with the origin of `row`, whose values may be pending."""
    new = LazyRow(values)
    new.origin = row.origin if isinstance(row, TracedRow) else None
    return new


def decode_all(row: Row) -> Row:
    """Decode what is pending, in place."""
    if type(row) is LazyRow:
        for column, value in stored_values(row):
            if type(value) is Pending:
                row[column] = value.get()
        row.__class__ = TracedRow  # type: ignore[assignment]
    return row
