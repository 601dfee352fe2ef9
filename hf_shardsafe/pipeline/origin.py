"""Rows that know which record they came from, so that errors can name it and random draws can follow it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from hf_shardsafe.errors import printable, redact
from hf_shardsafe.pipeline.streaming import Row
from hf_shardsafe.storage.shard import Shard

#: The epoch, followed by the lap of each repeat.
Visit = tuple[int, ...]


class Origin(NamedTuple):
    """A row's record, and which visit to it this is."""

    shard: Shard
    key: str
    offset: int
    visit: Visit
    #: For a row that was made from a batch: its number among those. The record is then the batch's first.
    part: int | None = None
    #: A digest of the row's values. Where it is set, it stands for the row in place of the record.
    content: str | None = None

    def describe(self) -> str:
        """For example "data/0.tar, record 'cat', offset 512". Empty where no record is known."""
        if not self.shard.url:
            return ""
        key = f"record '{self.key[:200]}', " if self.key else ""
        unit = "row" if self.shard.name.endswith(".parquet") else "offset"
        place = printable(f"{redact(self.shard.url)}, {key}{unit} {self.offset}")
        return place if self.part is None else f"the batch that begins at {place}"


class TracedRow(dict[str, Any]):
    """A dict with an `origin`. It exists only between steps: whoever iterates over a dataset gets plain dicts."""

    __slots__ = ("origin",)
    #: Read it with `origin_of`. Few origins are ever read, so a decoder stores just the first fields, as a plain tuple.
    origin: Origin | tuple[Shard, str, int, Visit] | None

    def copy(self) -> Row:
        return row_like(self, dict.items(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled or deep-copied, it is a plain dict."""
        return dict, (dict(self),)


#: A row as a plain dict. It is faster than `dict(row)`, but takes the values as they are stored.
plain_copy = dict.copy


def origin_of(row: Row) -> Origin | None:
    origin = getattr(row, "origin", None)
    return origin if origin is None or isinstance(origin, Origin) else Origin(*origin)


def traced(values: Row, origin: Origin | None) -> Row:
    if origin is None:
        return values
    row = TracedRow(values)
    row.origin = origin
    return row


def batch_origin(rows: list[Row]) -> Origin | None:
    first = origin_of(rows[0])
    return first and first._replace(part=first.part or 0)


def row_like(row: Row, values: Row | Iterable[tuple[str, Any]]) -> Row:
    """A row of the same class and origin as `row`, with other values."""
    if not isinstance(row, TracedRow):
        return dict(values)
    new = type(row)(values)
    new.origin = row.origin
    return new
