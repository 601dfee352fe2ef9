"""Members whose bytes are not simply after their header: links and sparse files."""

from __future__ import annotations

import io
import posixpath
import tarfile
import tempfile
import weakref
from functools import cached_property
from typing import IO, NamedTuple

from hf_shardsafe.errors import FETCH_AGAIN, ShardError
from hf_shardsafe.formats.tar.headers import (
    BLOCK,
    FOLDER,
    HARD_LINK,
    REGULAR,
    SPARSE,
    SYMBOLIC_LINK,
    Headers,
    Member,
    text,
)

_MOST_HOPS = 40


class _Located(NamedTuple):
    """A member, and the offset of its first header."""

    start: int
    member: Member


class _Extent(NamedTuple):
    offset: int
    size: int


class _Seekable(io.RawIOBase):
    """A window on one member, for `tarfile`, which knows the four sparse layouts."""

    def __init__(self, headers: Headers, start: int, stop: int) -> None:
        self._headers = headers
        self._start = start
        self._size = stop - start
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset
        return offset

    def read(self, size: int = -1, /) -> bytes:
        if self._position < 0 or size < 0:
            raise tarfile.ReadError("negative offset")
        left = max(0, self._size - self._position)
        data = self._headers.bytes_at(self._start + self._position, min(size, left))
        self._position += len(data)
        return data


class Indirect:
    """Gives the bytes of links and sparse members.

    Links resolve inside the shard, never on the file system. The first one costs a pass over its headers.
    """

    def __init__(self, headers: Headers) -> None:
        self._headers = headers
        self._spool: IO[bytes] | None = None
        self._spooled: dict[int, _Extent] = {}

    def payload(self, start: int, member: Member, key: str, wanted: bool) -> bytes | int:
        """The bytes that the member stands for. If they are not `wanted`, only their number."""
        headers, name = self._headers, text(member.name)
        source = self._resolved(_Located(start, member))
        if source is None:
            raise headers.error(
                f"{name} is a link to {text(member.link_target)}, which is not a file in this shard. "
                "Pack it again with `tar --dereference --hard-dereference`.",
                start,
                key,
            )
        if source.member.kind == SPARSE:
            return self._expanded(source, key, wanted)
        if source.member.size > headers.limits.member_bytes:
            raise headers.error(headers.limits.refusal("member_bytes", f"the size of {name}"), start, key)
        if not wanted:
            return source.member.size
        data = self._data_of(source.member)
        if len(data) < source.member.size:
            raise headers.truncated(f"inside the target of the link {name}", start, key)
        return data

    def adds_nothing(self, start: int, link: Member) -> bool:
        """Whether this is a link to a folder, or a second listing of a file that came before."""
        if link.is_listed_again:
            return self._resolved(_Located(start, link)) is not None
        for _ in range(_MOST_HOPS):
            if link.kind != SYMBOLIC_LINK:
                return False
            path = _target_path(link)
            if path in self._folders or link.link_target.endswith(b"/"):
                return True
            if path not in self._members:
                return False
            link = self._members[path][-1].member
        return False

    def _resolved(self, located: _Located) -> _Located | None:
        """The member that holds the bytes, at the end of any chain of links."""
        found: _Located | None = located
        for _ in range(_MOST_HOPS):
            if found is None or found.member.kind in (REGULAR, SPARSE):
                return found
            found = self._target(found)
        return None

    def _target(self, link: _Located) -> _Located | None:
        if link.member.kind not in (SYMBOLIC_LINK, HARD_LINK):
            return None
        matches = self._members.get(_target_path(link.member), [])
        if link.member.kind == HARD_LINK:
            matches = [match for match in matches if match.start < link.start]
        return matches[-1] if matches else None

    def _data_of(self, member: Member) -> bytes:
        file = self._headers.file
        if file.shard.is_local and file.size is not None:
            return self._headers.bytes_at(member.data_offset, member.size)
        if self._spool is None:
            self._spool = self._spool_targets()
        if (spooled := self._spooled.get(member.data_offset)) is None:
            return self._headers.bytes_at(member.data_offset, member.size)
        self._spool.seek(spooled.offset)
        return self._spool.read(spooled.size)

    def _spool_targets(self) -> IO[bytes]:
        """Copies all links' targets to a temporary file in one pass, for a shard in which going back is costly."""
        spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, spool.close)
        links = [one for named in self._members.values() for one in named if one.member.link_target]
        targets = [target.member for link in links if (target := self._resolved(link))]
        extents = {_Extent(target.data_offset, target.size) for target in targets if target.kind == REGULAR}
        for extent in sorted(extents):
            if extent.size <= self._headers.limits.member_bytes:
                place = spool.tell()
                written = spool.write(self._headers.bytes_at(extent.offset, extent.size))
                self._spooled[extent.offset] = _Extent(place, written)
        return spool

    @cached_property
    def _members(self) -> dict[bytes, list[_Located]]:
        """Every member of the shard, by path. A path can occur more than once."""
        members: dict[bytes, list[_Located]] = {}
        offset: int | None = 0
        while offset is not None:
            try:
                member = self._headers.member(offset)
            except ShardError:  # the reader that reaches this place reports it
                member = None
            if member is None:
                offset = self._headers.next_header(offset + BLOCK)
            else:
                members.setdefault(posixpath.normpath(member.name), []).append(_Located(offset, member))
                offset = member.end
        return members

    @cached_property
    def _folders(self) -> set[bytes]:
        """The paths of the shard's folders, including those that have no member of their own."""
        folders = {b".", b"..", b"/"}
        for path, named in self._members.items():
            folder = path if named[-1].member.kind == FOLDER else posixpath.dirname(path)
            while folder and folder not in folders:
                folders.add(folder)
                folder = posixpath.dirname(folder)
        return folders

    def _expanded(self, sparse: _Located, key: str, wanted: bool) -> bytes | int:
        headers, limits = self._headers, self._headers.limits
        start, member = sparse
        name = text(member.name)
        try:
            with tarfile.TarFile(fileobj=_Seekable(headers, start, member.end)) as archive:
                info = archive.next()
                if info is None or info.size < 0 or (content := archive.extractfile(info)) is None:
                    raise tarfile.ReadError("no file")
                if info.size <= min(limits.expanded_bytes + member.size, limits.member_bytes):
                    return content.read() if wanted else info.size
        except (tarfile.TarError, ValueError, IndexError, OverflowError) as error:
            if isinstance(error, OSError):
                raise
            cause = f"the sparse member {name} is corrupt or truncated. {FETCH_AGAIN}"
            raise headers.error(cause, start, key) from None
        raise headers.error(limits.refusal("expanded_bytes", f"the expanded size of {name}"), start, key)


def _target_path(link: Member) -> bytes:
    """The path that a link names. A symbolic one counts from its own folder, and a hard one from the top."""
    folder = posixpath.dirname(link.name) if link.kind == SYMBOLIC_LINK else b""
    return posixpath.normpath(posixpath.join(folder, link.link_target))
