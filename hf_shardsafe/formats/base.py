"""What every shard format provides."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, ClassVar, Literal, NamedTuple

from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.compression import InflatedFile, detect
from hf_shardsafe.limits import Limits
from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.storage.shard import File, Shard

HEAD_BYTES = 512
CHUNK_BYTES = 3 << 20
BULK_RECORD_BYTES = 160 << 10  # beyond this, a second copy of the bytes costs more than parsing headers one by one

KeySplit = Literal["first", "last"]


class Record(NamedTuple):
    """One stored record, not yet decoded. `payloads` has each field's bytes, or None where they were not wanted."""

    key: str
    fields: tuple[str, ...]
    payloads: Sequence[Any]
    offset: int
    shard: Shard


def as_records(values: Iterable[tuple[Any, ...]]) -> Iterator[Record]:
    """Name the fields of many plain tuples. Calling `Record` for each would cost three times as much."""
    return map(tuple.__new__, repeat(Record), values)  # type: ignore[arg-type,unused-ignore]


@dataclass(frozen=True)
class CorruptRecord:
    """Stands in for what could not be read, and holds one position, so that counts stay well defined."""

    offset: int
    error: ShardError


Batch = list[Any]  # of Record and, when skipping, Damage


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
    #: The rule of version 1 indexes and states: hidden files and links to folders count as members.
    keep_hidden: bool = False
    #: Called with the name of each member that only `keep_hidden` would count.
    on_hidden: Callable[[str], object] | None = None


class RecordRun(NamedTuple):
    """Adjacent records with the same fields, found in a buffer but not yet copied out of it.

    `starts` and `stops` have a row for each record and a column for each field. `offsets` ends with the run's end.
    """

    keys: list[str]
    fields: tuple[str, ...]
    starts: Integers
    stops: Integers
    offsets: Integers

    def payloads(self, data: Any, parsing: ParseOptions) -> Iterator[tuple[Any, ...]]:
        columns = [
            (data[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True))
            if parsing.wanted is None or parsing.wanted(name)
            else repeat(None, len(self.keys))
            for name, starts, stops in zip(self.fields, self.starts.T, self.stops.T, strict=True)
        ]
        return zip(*columns, strict=True)


class Format(ABC):
    name: ClassVar[str]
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
        """Whole records from many places, laid end to end, if they can be parsed at once. Keys may repeat."""
        return None

    def nests(self, record: Record) -> bool:
        """Whether the record holds a file of this format, whose headers could fool `boundary`."""
        return False

    def compression(self, file: File) -> str | None:
        head = file.read(0, HEAD_BYTES)
        return None if self.recognises(head) else detect(head)

    @contextmanager
    def opened(self, file: File) -> Iterator[File]:
        """The file's content, inflated if its first bytes say so. Closes the file."""
        with closing(file):
            codec = self.compression(file)
            yield InflatedFile(file, codec) if codec else file

    def foreign_start(self, file: File) -> str | None:
        """What the file is, if it is a known impostor."""
        head = file.read(0, HEAD_BYTES)
        if not head:
            return "the file is empty (0 bytes). Download or write it again, or leave it out."
        if head.startswith(b"version https://git-lfs"):
            return "this is a Git LFS pointer, not the data. Run `git lfs pull`, or load the repo by its Hub id."
        if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
            return (
                f"this is an HTML or XML page, not a {self.name} file: a download saved a sign-in or error page. "
                "Fetch it again with the right credentials."
            )
        if head.startswith(b"PK\3\4"):
            return f"this is a zip archive, not a {self.name} file. Extract it, or use a zip://*::URL pattern."
        return None


def overrun(shard: Shard, offset: int, stop: int) -> MisalignedError:
    return MisalignedError(
        f"a record runs past offset {stop}, where the next reader starts. A member that holds a nested archive "
        'can mislead a cut by bytes: run `hf-shardsafe index`, or pass index="build".',
        shard=shard.url,
        offset=offset,
    )


class MisalignedError(ShardError):
    """Where records begin and end is in doubt, so skipping one would not make the rest right."""
