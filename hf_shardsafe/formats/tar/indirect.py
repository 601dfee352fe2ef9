"""Members whose bytes are not simply after their header: links and sparse files."""

from __future__ import annotations

import io
import posixpath
import tarfile
import tempfile
import weakref
from typing import IO

from hf_shardsafe.errors import FETCH_AGAIN, ShardError
from hf_shardsafe.formats.tar.headers import BLOCK, HARD_LINK, REGULAR, SPARSE, SYMBOLIC_LINK, Headers, Member, text

_MOST_HOPS = 40


class _Seekable(io.RawIOBase):
    """A window on one member, for `tarfile`, which knows the four sparse layouts."""

    def __init__(self, headers: Headers, start: int, stop: int) -> None:
        self._headers, self._start, self._size = headers, start, stop - start
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset
        return offset

    def read(self, size: int = -1, /) -> bytes:
        if self._position < 0 or size < 0:
            raise tarfile.ReadError("negative offset")
        data = self._headers.bytes_at(self._start + self._position, max(0, min(size, self._size - self._position)))
        self._position += len(data)
        return data


class Indirect:
    """Links resolve inside the shard, never on the file system. The first one costs a pass over its headers."""

    def __init__(self, headers: Headers) -> None:
        self._headers = headers
        self._members: dict[bytes, list[tuple[int, Member]]] | None = None
        self._spool: IO[bytes] | None = None
        self._spooled: dict[int, tuple[int, int]] = {}

    def payload(self, start: int, member: Member, key: str, wanted: bool) -> bytes | None:
        headers, name = self._headers, text(member[0])
        if (found := self._resolved(start, member)) is None:
            raise headers.error(
                f"{name} is a link to {text(member[5])}, which is not a file in this shard. "
                "Pack it again with `tar --dereference --hard-dereference`.",
                start,
                key,
            )
        if found[1][1] == SPARSE:
            return self._expand(*found, key, wanted)
        _, _, offset, size, *_ = found[1]
        if size > headers.limits.member_bytes:
            raise headers.error(headers.limits.refusal("member_bytes", f"the size of {name}"), start, key)
        if wanted and len(data := self._bytes_at(offset, size)) < size:
            raise headers.truncated(f"inside the target of the link {name}", start, key)
        return data if wanted else None

    def _resolved(self, start: int, member: Member) -> tuple[int, Member] | None:
        found: tuple[int, Member] | None = start, member
        for _ in range(_MOST_HOPS):
            if found is None or found[1][1] in (REGULAR, SPARSE):
                return found
            found = self._target(*found)
        return None

    def _bytes_at(self, offset: int, size: int) -> bytes:
        """Going back in a compressed or remote shard means starting over, so all targets are put aside in one pass."""
        headers = self._headers
        if headers.file.shard.is_local and headers.file.size is not None:
            return headers.bytes_at(offset, size)
        if self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
            links = (link for named in self._table().values() for link in named if link[1][5])
            targets = {found[1][2:4] for link in links if (found := self._resolved(*link)) and found[1][1] == REGULAR}
            for at, length in sorted(target for target in targets if target[1] <= headers.limits.member_bytes):
                self._spooled[at] = self._spool.tell(), self._spool.write(headers.bytes_at(at, length))
        if offset not in self._spooled:
            return headers.bytes_at(offset, size)
        self._spool.seek(self._spooled[offset][0])
        return self._spool.read(self._spooled[offset][1])

    def _target(self, start: int, member: Member) -> tuple[int, Member] | None:
        name, kind, *_, link = member
        if kind == SYMBOLIC_LINK:
            matches = self._table().get(posixpath.normpath(posixpath.join(posixpath.dirname(name), link)), [])
        else:
            matches = [found for found in self._table().get(posixpath.normpath(link), []) if found[0] < start]
        return matches[-1] if matches and kind in (SYMBOLIC_LINK, HARD_LINK) else None

    def _table(self) -> dict[bytes, list[tuple[int, Member]]]:
        if self._members is None:
            self._members = {}
            offset: int | None = 0
            while offset is not None:
                try:
                    member = self._headers.member(offset)
                except ShardError:  # the reader that reaches this place reports it
                    member = None
                if member:
                    self._members.setdefault(posixpath.normpath(member[0]), []).append((offset, member))
                offset = member[4] if member else self._headers.next_header(offset + BLOCK)
        return self._members

    def _expand(self, start: int, member: Member, key: str, wanted: bool) -> bytes | None:
        headers, name = self._headers, text(member[0])
        try:
            with tarfile.TarFile(fileobj=_Seekable(headers, start, member[4])) as archive:
                info = archive.next()
                if info is None or info.size < 0 or (content := archive.extractfile(info)) is None:
                    raise tarfile.ReadError("no file")
                if info.size <= min(headers.limits.expanded_bytes + member[3], headers.limits.member_bytes):
                    return content.read() if wanted else None
        except (tarfile.TarError, ValueError, IndexError, OverflowError) as error:
            if isinstance(error, OSError):
                raise
            raise headers.error(
                f"the sparse member {name} is corrupt or truncated. {FETCH_AGAIN}", start, key
            ) from None
        raise headers.error(headers.limits.refusal("expanded_bytes", f"the expanded size of {name}"), start, key)
