"""What every shard format provides."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, ClassVar, Literal, NamedTuple, cast

import numpy as np

from hf_shardsafe.errors import FETCH_AGAIN, ShardError
from hf_shardsafe.formats.compression import InflatedFile, detect
from hf_shardsafe.formats.deferred import DeferPayload, Deferred
from hf_shardsafe.limits import Limits
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.shard import File, Shard

HEAD_BYTES = 512
CHUNK_BYTES = 3 << 20
FIRST_CHUNK_BYTES = 1 << 15
#: An offset past the end of any file.
FAR = 1 << 62
BULK_RECORD_BYTES = 160 << 10  # beyond this, a second copy of the bytes costs more than parsing headers one by one
_SHOWN_BYTES = 48
_SHORT_PAYLOAD_BYTES = 512
_MANY_PAYLOADS = 256  # for fewer, setting numpy to work costs more than it saves

KeySplit = Literal["first", "last"]
#: A member's bytes, unless `ParseOptions` asked for less: a promise of them, their number, or nothing.
Payload = bytes | Deferred | int | None


class Record(NamedTuple):
    """One stored record, not yet decoded. `payloads` has a `Payload` for each field."""

    key: str
    fields: tuple[str, ...]
    payloads: Sequence[Any]
    offset: int
    shard: Shard


def as_records(values: Iterable[tuple[Any, ...]]) -> Iterator[Record]:
    """A `Record` for each plain tuple. Calling the class for each would cost three times as much."""
    return map(tuple.__new__, repeat(Record), values)  # type: ignore[arg-type,unused-ignore]


@dataclass(frozen=True)
class CorruptRecord:
    """Stands in for a record or a stretch that could not be read. It takes one position, so counts stay defined."""

    offset: int
    error: ShardError


#: What stands at one position of a shard.
Item = Record | CorruptRecord
#: Holds `Record` and, only when skipping, `CorruptRecord`. A union would cost every reader a check of each item.
Batch = Sequence[Any]


def no_field(_: str) -> bool:
    return False


@dataclass(frozen=True)
class ParseOptions:
    """How the bytes of a shard become records."""

    limits: Limits = field(default_factory=Limits)
    #: Give a `CorruptRecord` for damage, and read on.
    skip: bool = False
    #: Read on past a tar's end blocks.
    ignore_zeros: bool = False
    #: Allow a key to return with other fields.
    unsorted: bool = False
    #: The fields of a whole record. Next to damage, only such records are trusted.
    usual: frozenset[str] | None = None
    #: Which fields to read the bytes of, if not all.
    wanted: Callable[[str], bool] | None = None
    #: The dot of a member's file name at which its key ends.
    key_split: KeySplit = "first"
    #: The rule of version 1 indexes and states: hidden files, and links that add nothing, count as members.
    keep_hidden: bool = False
    #: Called with the name of each member that only `keep_hidden` would count.
    on_hidden: Callable[[str], object] | None = None
    #: Give the size of a tar member that is not wanted as its payload, in place of None.
    sizes: bool = False
    #: The fields that the decoder can take as `Deferred` payloads, because a filter may never look at them.
    deferred: Callable[[str], bool] | None = None
    #: Set by the reader for one span. The parser asks it before it reads a payload on its own (not in bulk).
    defer_payload: DeferPayload | None = None


class RecordRun(NamedTuple):
    """Adjacent records with the same fields, found in a buffer but not yet copied out of it.

    `starts` and `stops` have a row for each record and a column for each field. `offsets` ends with the run's end.
    """

    keys: list[str]
    fields: tuple[str, ...]
    starts: Integers
    stops: Integers
    offsets: Integers

    def columns(self, data: Any, parsing: ParseOptions) -> list[Sequence[Payload]]:
        """Each field's payloads. `data` is any buffer whose slices are bytes, and must outlast their reading."""
        columns: list[Sequence[Payload]] = []
        wanted_bytes, sizes = 0, (self.stops - self.starts).T
        for column, (name, total) in enumerate(zip(self.fields, sizes.sum(axis=1).tolist(), strict=True)):
            if parsing.wanted is None or parsing.wanted(name):
                columns.append(_payloads(data, self.starts[:, column], self.stops[:, column]))
                wanted_bytes += total
            elif parsing.sizes:
                columns.append(sizes[column].tolist())
            else:
                columns.append([None] * len(self.keys))
        # Payloads that are a small part of the buffer must not keep all of it alive.
        return columns if 2 * wanted_bytes > len(data) else list(map(list, columns))


def _payloads(data: Any, starts: Integers, stops: Integers) -> Sequence[bytes]:
    """The bytes of `data` from each start to its stop."""
    longest = int((stops - starts).max()) if len(starts) >= _MANY_PAYLOADS else 0
    if 0 < longest <= min(_SHORT_PAYLOAD_BYTES, len(data) - starts[-1]):
        # numpy cuts strings from their padding of zeros more quickly than Python slices.
        padded = np.ndarray(len(data) - longest + 1, f"S{longest}", data, 0, (1,))[starts]
        if np.array_equal(np.char.str_len(padded), stops - starts):
            return cast(list[bytes], padded.tolist())
    return _Slices(data, starts.tolist(), stops.tolist())


@dataclass
class _Slices(Sequence[bytes]):
    """Payloads, each copied at its turn. So it takes the memory of the last, which the processor has cached."""

    data: Any
    starts: list[int]
    stops: list[int]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return _Slices(self.data, self.starts[place], self.stops[place])
        return self.data[self.starts[place] : self.stops[place]]

    def __iter__(self) -> Iterator[bytes]:
        data = self.data
        return (data[start:stop] for start, stop in zip(self.starts, self.stops, strict=True))


@dataclass
class AlikeRecords(Sequence[Record]):
    """A batch of records with the same fields, which makes each `Record` at its turn.

    Thousands of them at a time would set off the garbage collector again and again.
    """

    keys: list[str]
    fields: tuple[str, ...]
    columns: list[Sequence[Any]]
    offsets: list[int]
    shard: Shard

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, place: Any) -> Any:
        kind = AlikeRecords if isinstance(place, slice) else Record
        payloads = [column[place] for column in self.columns]
        return kind(self.keys[place], self.fields, payloads, self.offsets[place], self.shard)

    def __iter__(self) -> Iterator[Record]:
        payloads = zip(*self.columns, strict=True)
        return as_records(zip(self.keys, repeat(self.fields), payloads, self.offsets, repeat(self.shard)))


class BatchedRecords(chain[Any]):
    """An iterator over records. Before it is first advanced, a decoder may take its `batches` instead."""

    batches: Iterator[Batch]

    @classmethod
    def of(cls, batches: Iterator[Batch]) -> BatchedRecords:
        records = cast(BatchedRecords, cls.from_iterable(batches))
        records.batches = batches
        return records


class Format(ABC):
    """How records are stored in one kind of file."""

    name: ClassVar[str]
    #: Finds the end of a name that says that the file has this format.
    file_names: ClassVar[re.Pattern[str]]
    #: How a written file is named, and what ends it.
    suffix: ClassVar[str]
    trailer: ClassVar[bytes] = b""
    #: Whether `parse_joined` is worth trying.
    parses_joined: ClassVar[bool] = False
    #: Suffixes of a text file beside each shard that lists its records' offsets and lengths.
    offset_sidecars: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def recognises(self, head: bytes) -> bool:
        """Whether an uncompressed file of this format can begin so."""

    @abstractmethod
    def read(self, file: File, start: int, stop: int | None, parsing: ParseOptions, chunk: int) -> Iterator[Batch]:
        """The records from offset `start` to exactly `stop`, or to a checked end of file, `chunk` bytes at a time."""

    @abstractmethod
    def boundary(self, file: File, offset: int, parsing: ParseOptions) -> int | None:
        """The start of a record soon after `offset`, if any. It never decreases as `offset` grows."""

    @abstractmethod
    def encode(self, record: Record) -> Iterator[bytes]:
        """The record as it is stored."""

    def parse_joined(self, data: memoryview, parsing: ParseOptions) -> RecordRun | None:
        """Parses whole records from many places that were laid end to end, so keys may repeat.

        Returns None if they cannot be parsed at once.
        """
        return None

    def nests(self, record: Record) -> bool:
        """Whether the record holds a file of this format, whose headers could fool `boundary`."""
        return False

    def compression(self, file: File) -> str | None:
        """The name of the codec that the file is compressed with, or None."""
        head = file.read(0, HEAD_BYTES)
        return None if self.recognises(head) else detect(head)

    @contextmanager
    def opened(self, file: File) -> Iterator[File]:
        """The file's content, inflated if its first bytes say so. Closes the file."""
        with closing(file):
            codec = self.compression(file)
            yield InflatedFile(file, codec) if codec else file

    def foreign_start(self, file: File) -> str | None:
        return foreign_start(self.name, file.read(0, HEAD_BYTES))


def foreign_start(format_name: str, head: bytes) -> str | None:
    """The cause and the fix, if a file begins as something that is often mistaken for a shard, such as a web page."""
    if not head:
        return "the file is empty (0 bytes). Download or write it again, or leave it out."
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the data. Run `git lfs pull`, or load the repo by its Hub id."
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return (
            f"this is an HTML or XML page, not a {format_name} file: a download saved a sign-in or error page. "
            "Fetch it again with the right credentials."
        )
    if head.startswith(b"PK\3\4"):
        return f"this is a zip archive, not a {format_name} file. Extract it, or use a zip://*::URL pattern."
    return None


def wrong_start(format_name: str, damage: str, head: bytes) -> str:
    """The cause and the fix for a file that does not begin as its format does."""
    return (
        f"this is not a {format_name} file, or {damage}. It begins with {bytes(head[:_SHOWN_BYTES])!r}. {FETCH_AGAIN}"
    )


def overrun(shard: Shard, offset: int, stop: int) -> MisalignedError:
    return MisalignedError(
        f"a record runs past offset {stop}, where the next reader starts. A member that holds a nested archive "
        'can mislead a cut by bytes: run `hf-shardsafe index`, or pass index="build".',
        shard=shard.url,
        offset=offset,
    )


class MisalignedError(ShardError):
    """Where records begin and end is in doubt, so skipping one would not make the rest right."""
