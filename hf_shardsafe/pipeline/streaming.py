"""Positions, their stored form, and the four things that every node can do with one.

A position says what one consumer has not read yet. It is a named tuple of numbers, strings, tuples and further
positions. It holds no payload and is complete in itself, so any consumer can finish it. None means "nothing left".
"""

from __future__ import annotations

import base64
import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from hf_shardsafe.errors import StateError
from hf_shardsafe.plan.byte_ranges import ByteRange, Place
from hf_shardsafe.plan.schedule import Read, Remainder
from hf_shardsafe.reader.context import Context

Position = tuple[object, ...]
P = TypeVar("P", bound=Position)

_TYPES: dict[str, Any] = {}
_TAG = "is"
_COMPRESSED = "zlib:"
_LONGEST_PLAIN = 600
_LONGEST = 1 << 28


def storable(kind: type[P]) -> type[P]:
    """Allow a named tuple in saved states. Its name and its fields are then part of the state format."""
    if _TYPES.setdefault(kind.__name__, kind).__module__ != kind.__module__:
        raise TypeError(f"Two stored classes are called {kind.__name__}.")
    _TYPES[kind.__name__] = kind
    return kind


@storable
class Consumer(NamedTuple):
    """One DataLoader worker of one rank. The default is a lone reader of everything."""

    rank: int = 0
    world_size: int = 1
    worker: int = 0
    num_workers: int = 1
    batch_size: int = 1
    remainder: Remainder = "keep"

    @property
    def total(self) -> int:
        """How many consumers the job has."""
        return self.world_size * self.num_workers

    @property
    def number(self) -> int:
        """This one's place among them."""
        return self.worker * self.world_size + self.rank


for _kind in (ByteRange, Place, Read):
    storable(_kind)


def expect(kind: type[P], position: Position) -> P:
    """A step's own position, which a state from a different pipeline would not be."""
    if not isinstance(position, kind):
        found = type(position).__name__
        raise StateError(f"Cannot resume: the state has a {found} where this pipeline needs a {kind.__name__}.")
    return position


def has_passed(position: Position | None, end: Position | None) -> bool:
    """Whether a stream that stands at `position` has given every row before `end`, which lies on the same stream.

    A position's class may answer with a `has_passed` method. That lets a stream notice an end that it has stepped over.
    """
    if position is None or end is None:
        return position is None
    method = getattr(position, "has_passed", None)
    return position == end or bool(method and method(end))


def _to_json(value: Any) -> object:
    if not isinstance(value, tuple):
        return value
    kind: Any = type(value)
    if kind is tuple:
        return [_to_json(item) for item in value]
    if kind.__name__ not in _TYPES:
        raise TypeError(f"{kind.__name__} is part of a position, so it needs the @storable decorator.")
    stored: dict[str, object] = {_TAG: kind.__name__}
    for name, item in zip(kind._fields, value, strict=True):
        if name not in kind._field_defaults or item != kind._field_defaults[name]:
            stored[name] = _to_json(item)
    return stored


def _from_json(value: Any, types: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return tuple(_from_json(item, types) for item in value)
    if isinstance(value, dict):
        kind = types[value.pop(_TAG)]
        return kind(**{name: _from_json(item, types) for name, item in value.items()})
    return value


def dump_position(position: Position | None, zlib_level: int = 1) -> str:
    """One line of JSON with named fields. A long one is compressed, since a large job saves thousands."""
    text = json.dumps(_to_json(position), separators=(",", ":"))
    if len(text) <= _LONGEST_PLAIN:
        return text
    return _COMPRESSED + base64.b64encode(zlib.compress(text.encode(), zlib_level)).decode()


def load_position(text: str, old_types: Mapping[str, Any] | None = None) -> Position | None:
    """The position that `dump_position` wrote. `old_types` makes those classes whose stored fields have changed."""
    try:
        if text.startswith(_COMPRESSED):
            text = zlib.decompressobj().decompress(base64.b64decode(text.removeprefix(_COMPRESSED)), _LONGEST).decode()
        position: Position | None = _from_json(json.loads(text), {**_TYPES, **old_types} if old_types else _TYPES)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, zlib.error):
        raise damaged_state() from None
    return position


def damaged_state(finding: str = "") -> StateError:
    cause = f"the state is damaged: {finding}" if finding else "the state is damaged"
    return StateError(f"Cannot resume: {cause}. Pass it on as state_dict() returned it.")


#: A decoded record: a value for each column.
Row = dict[str, Any]
#: What a node gives: a `Record` below the decoder, and a `Row` above it. An indexed node gives None for a skipped one.
Element = Any


class Stream(NamedTuple):
    """`position()` tells what is unread after the last row that was taken from `rows`."""

    rows: Iterator[Element]
    position: Callable[[], Position | None]
    #: How many of the rows so far were repeats that make up for skipped records. They come last.
    stand_ins: Callable[[], int] = lambda: 0


class Streamer(ABC):
    """Streams from positions, and divides them again. All but `stream` are pure, and read no record."""

    @abstractmethod
    def start(self, context: Context, consumer: Consumer) -> Position | None:
        """The consumer's whole share. The shares of all consumers hold every row once."""

    @abstractmethod
    def stream(self, context: Context, position: Position) -> Stream:
        """The rows that `position` stands for. The same position always gives the same rows in the same order."""

    @abstractmethod
    def unread(self, context: Context, position: Position) -> float:
        """About how many rows are left."""

    @abstractmethod
    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        """The rows of all `positions`, as `parts` about equal ones. Where there are too few, the first get them."""

    def resume(self, context: Context, position: Position | None) -> Stream:
        """Like `stream`, and empty for None."""
        return Stream(iter(()), lambda: None) if position is None else self.stream(context, position)

    def read_all(self, context: Context) -> Stream:
        """Everything, as a lone reader gets it."""
        return self.resume(context, self.start(context, Consumer()))

    def total_unread(self, context: Context, positions: Iterable[Position | None]) -> float:
        return sum(self.unread(context, position) for position in positions if position is not None)

    def divide(self, context: Context, positions: Iterable[Position | None], parts: int) -> list[Position | None]:
        """Like `redistribute`, where some positions or all may be None."""
        unfinished = [position for position in positions if position is not None]
        return self.redistribute(context, unfinished, parts) if unfinished else [None] * parts
