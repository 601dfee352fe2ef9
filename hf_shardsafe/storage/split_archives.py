"""Archives that `split` or a like tool cut into parts, such as x.tar.aa, x.tar.gz.00 or x.tar.part1.

The names suggest which files are parts, and a few bytes confirm it. The parts then become one shard, which is read as
one file.
"""

from __future__ import annotations

import re
import tarfile
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol, TypeVar

from hf_shardsafe.errors import MissingFileError, ShardSafeError, printable, redact, warn
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.local import LocalFile
from hf_shardsafe.storage.shard import Remote, RemoteMetadata, Shard, StorageConfig, is_http, split_folder

T = TypeVar("T")
R = TypeVar("R")

_ARCHIVE = r".+\.(?:tar(?:\.(?:gz|bz2|xz|zstd|zst|lz4))?|tgz|tbz2|tbz|txz|tzst)"
_PART = re.compile(
    rf"(?P<whole>{_ARCHIVE})(?P<separator>[._-]?(?:part[._-]?)?)"
    r"(?P<counter>[0-9]{1,9}|(?-i:[a-z]{2,6}))(?P<total>[._-]?of[._-]?[0-9]{1,9})?",
    re.IGNORECASE,
)
#: Endings that look like a counter, and far more often mean a kind of file.
_EXTENSIONS = frozenset(
    {"gz", "xz", "bz", "lz", "br", "sz", "md", "py", "sh", "db", "ok", "pt", "asc", "age", "aes", "ann"}
)

_BLOCK = tarfile.BLOCKSIZE
_MAGIC_BYTES = 3


class PartName(NamedTuple):
    """The name of a part, in pieces: `x.tar.part01-of-12` is ("x.tar", ".part", "01", "-of-12")."""

    whole: str
    separator: str
    counter: str
    total: str

    def __str__(self) -> str:
        return "".join(self)

    @property
    def is_numbered(self) -> bool:
        return self.counter.isdigit()

    @property
    def is_plausible(self) -> bool:
        """Whether the name alone suggests a part. `x.tar.gz` does not, though it is the one after `x.tar.gy`."""
        if re.fullmatch(_ARCHIVE, str(self), re.IGNORECASE):
            return False
        if self.is_numbered or "part" in self.separator.lower():
            return True
        return self.counter not in _EXTENSIONS and (len(self.counter) == 2 or self.counter.startswith(("a", "za")))

    def following(self) -> list[PartName]:
        """The names that the next part may have, the usual one first."""
        counter = self.counter
        if self.is_numbered:
            counters = [str(int(counter) + 1).zfill(len(counter))]
        else:
            kept = counter.rstrip("z") or "z"
            counters = [(kept[:-1] + chr(ord(kept[-1]) + 1)).ljust(len(counter), "a")]
        # GNU split grows its counter in a way that keeps the names sorted: 89 to 9000, and yz to zaaa.
        if re.fullmatch(r"9*89+|z*yz+", counter):
            counters.append(counters[0] + ("00" if self.is_numbered else "aa"))
        return [self._replace(counter=following) for following in counters]

    def first(self) -> PartName:
        """The lowest name of the series. Numbers may also begin at 1."""
        return self._replace(counter=("0" if self.is_numbered else "a") * len(self.counter))


#: Files whose names differ only in their counter, in the counter's order.
Series = dict[PartName, Shard]


def parse_part(url: str) -> PartName | None:
    if "::" in url and not is_http(url):  # a chained URL ends in the name of its container
        return None
    match = _PART.fullmatch(split_folder(url)[1])
    return match and PartName(**match.groupdict(default=""))


def is_part(url: str) -> bool:
    """Whether the file is named like a part. Only its bytes tell whether `x.tar.000` is a whole tar instead."""
    name = parse_part(url)
    return name is not None and name.is_plausible


def advice_on_parts(shard: Shard) -> str:
    """A sentence for the end of an error about an archive that lacks its start or its end."""
    first, last = parse_part(shard.files[0].url), parse_part(shard.files[-1].url)
    if shard.parts and first and last:
        starts_at_one = first.is_numbered and int(first.counter) == 1
        missing = f"{first.first()} or {last.following()[0]}" if starts_at_one else last.following()[0]
        return f" It was joined from the parts {first} to {last}: is {missing} missing?"
    if first and first.is_plausible:
        pattern = f"{first.whole}{first.separator}*"
        return f" If it is one part of a split archive, name all the parts in data_files, as in '{pattern}'."
    return (
        " If it is one part of a split archive, join the parts with `cat`, or rename them to x.tar.00, x.tar.01 "
        "and so on, which are read as one."
    )


class _Session(Protocol):
    """The methods of `Session` that are used here. That class imports this module."""

    def read(self, shard: Shard, storage: StorageConfig, start: int, stop: int) -> bytes: ...

    def probe(self, shard: Shard, storage: StorageConfig) -> Shard: ...

    def each(self, call: Callable[[T], R], items: Iterable[T], *, parallel: bool) -> Iterable[R]: ...


def join_parts(shards: list[Shard], session: _Session, storage: StorageConfig) -> list[Shard]:
    """Put one shard in the place of each split archive's parts. A missing part is an error."""
    candidates = _find_series(shards)
    if not candidates:
        return shards
    remote = not all(shard.is_local for shard in shards)
    are_whole = session.each(lambda series: _are_whole(series, session, storage), candidates, parallel=remote)
    split = [series for series, whole in zip(candidates, are_whole, strict=True) if not whole]
    for series in split:
        _check_complete(series)
    archives = [_joined(series, session, storage) for series in split]

    by_url = {shard.url: shard for shard in shards}
    replacements: dict[str, Shard | None] = {}
    for archive in archives:
        replacements |= dict.fromkeys(part.url for part in archive.parts)
        if archive.url in by_url:
            _check_is_copy(archive, by_url[archive.url])
        else:
            replacements[archive.parts[0].url] = archive
    return [kept for shard in shards if (kept := replacements.get(shard.url, shard))]


def _find_series(shards: Sequence[Shard]) -> list[Series]:
    groups: dict[object, dict[Shard, PartName]] = defaultdict(dict)
    for shard in shards:
        if name := parse_part(shard.url):
            groups[split_folder(shard.url)[0], name._replace(counter=""), name.is_numbered][shard] = name
    found = []
    for group in groups.values():
        if len(set(group.values())) < len(group):  # links that differ only in their query
            continue
        series: Series = {}
        expected: list[PartName] = []
        for shard, name in sorted(group.items(), key=lambda item: (len(item[1].counter), item[1].counter)):
            if name.is_plausible or name in expected:
                series[name] = shard
                expected = name.following()
        if len(series) > 1:
            found.append(series)
    return found


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except (tarfile.HeaderError, ValueError):
        return False
    return True


def _are_whole(series: Series, session: _Session, storage: StorageConfig) -> bool:
    """Whether each file is an archive of its own, going by the first seam and the last."""
    files = list(series.values())
    start = session.read(files[0], storage, 0, _BLOCK)

    def new_archive_begins(before: Shard, after: Shard) -> bool:
        head = session.read(after, storage, 0, _BLOCK)
        if not _is_tar_header(head):
            # Compressed archives all begin with their codec's magic number, and a cut hardly ever falls on it.
            magic = start[:_MAGIC_BYTES]
            return not _is_tar_header(start) and any(magic) and head.startswith(magic)
        # A cut may fall just before a member's header, but then the file before it has no end blocks.
        size = session.probe(before, storage).size or 0
        if size == 0 or size % _BLOCK:
            return _is_tar_header(start)
        return not any(session.read(before, storage, max(size - 2 * _BLOCK, 0), size))

    seams = list(pairwise(files))
    return any(new_archive_begins(*seam) for seam in dict.fromkeys([seams[0], seams[-1]]))


def _first_missing(names: Sequence[PartName]) -> PartName | None:
    first, last = names[0], names[-1]
    start = int(first.counter) if first.is_numbered else 0
    if first != first.first() and start != 1:
        return first._replace(counter="1".zfill(len(first.counter))) if first.is_numbered else first.first()
    for name, successor in pairwise(names):
        if successor not in name.following():
            return name.following()[0]
    if last.total and len(names) < int(last.total.lower().strip("._-of")):
        return last.following()[0]
    return None


def _check_complete(series: Series) -> None:
    if missing := _first_missing(list(series)):
        folder = split_folder(next(iter(series.values())).url)[0]
        raise MissingFileError(
            printable(
                f"The split archive {redact(folder)}/{missing.whole} lacks its part {missing}. "
                "Fetch that part, and see that data_files names all the parts."
            )
        )


def _joined(series: Series, session: _Session, storage: StorageConfig) -> Shard:
    files = list(series.values())
    unsized = any(file.size is None for file in files)
    parts = tuple(session.each(lambda file: session.probe(file, storage), files, parallel=unsized))
    url = f"{split_folder(parts[0].url)[0]}/{next(iter(series)).whole}"
    versioned = all(part.version for part in parts)
    version = f"parts:{digest([(part.url, part.size, part.version) for part in parts])}" if versioned else None
    return Shard(url, sum(part.size or 0 for part in parts), version, parts=parts)


def _check_is_copy(archive: Shard, whole: Shard) -> None:
    """Raises unless a file has the size of the parts beside it, as it has if `cat` made it from them."""
    parts = f"{archive.parts[0].name} to {archive.parts[-1].name}"
    if whole.size not in (None, archive.size):
        raise ShardSafeError(
            printable(
                f"{redact(whole.url)} has {whole.size:,} bytes, but its parts {parts} have {archive.size:,}. "
                "Name either the file or the parts in data_files."
            )
        )
    warn(f"Both {whole.url} and its parts {parts} are named. The parts are left out, so that no record comes twice.")


class _Stretch(NamedTuple):
    """Bytes of one part, counted from that part's start."""

    part: Shard
    start: int
    stop: int


class _Layout:
    def __init__(self, shard: Shard) -> None:
        self._parts = shard.parts
        self._starts = [0, *accumulate(part.size or 0 for part in shard.parts)]

    def stretches(self, start: int, stop: int) -> Iterator[_Stretch]:
        """Where the archive's bytes from `start` to `stop` lie."""
        stop = min(stop, self._starts[-1])
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            base, end = self._starts[number], min(self._starts[number + 1], stop)
            yield _Stretch(self._parts[number], start - base, end - base)
            start = end


class JoinedFile:
    """The local parts of an archive as one `File`. One part is open at a time, for there may be thousands."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.size = shard.size or 0
        self._layout = _Layout(shard)
        self._current: LocalFile | None = None
        self._lock = threading.Lock()

    def _open(self, part: Shard) -> LocalFile:
        if self._current is None or self._current.shard is not part:
            if self._current is not None:
                self._current.check()
            self.close()
            self._current = LocalFile(part)
            self._current.check()  # a part of another size would shift all that follows it
        return self._current

    def read(self, offset: int, size: int) -> bytes:
        pieces = []
        with self._lock:
            for part, start, stop in self._layout.stretches(offset, offset + size):
                pieces.append(self._open(part).read(start, stop - start))
        return b"".join(pieces)

    def read_into(self, offset: int, target: memoryview) -> bool:
        with self._lock:
            for part, start, stop in self._layout.stretches(offset, offset + len(target)):
                if not self._open(part).read_into(start, target[: stop - start]):
                    return False
                target = target[stop - start :]
        return len(target) == 0

    def check(self) -> None:
        with self._lock:
            if self._current is not None:
                self._current.check()

    def close(self) -> None:
        if self._current is not None:
            self._current.close()
            self._current = None


def open_local(shard: Shard) -> LocalFile | JoinedFile:
    return JoinedFile(shard) if shard.parts else LocalFile(shard)


class JoinedRemote:
    """The remote parts of an archive as one `Remote`. Each part is checked against its listed size and version."""

    def __init__(self, shard: Shard, metadata: RemoteMetadata, open_part: Callable[[Shard], Remote]) -> None:
        self.metadata = metadata
        self._layout = _Layout(shard)
        self._open_part = open_part
        self._remotes: dict[Shard, Remote] = {}

    def fetch(self, start: int, stop: int) -> bytes:
        pieces = []
        for stretch in self._layout.stretches(start, stop):
            remote = self._remotes.get(stretch.part) or self._open(stretch.part)
            pieces.append(remote.fetch(stretch.start, stretch.stop))
            self.metadata.ignores_range |= remote.metadata.ignores_range
        return b"".join(pieces)

    def _open(self, part: Shard) -> Remote:
        return self._remotes.setdefault(part, self._open_part(part))

    def probe(self) -> None:
        """Does nothing, since the parts were measured when they were joined."""

    def close(self) -> None:
        for remote in list(self._remotes.values()):
            remote.close()
