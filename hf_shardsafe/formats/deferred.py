"""A payload that stays in its shard until it is needed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Deferred:
    """Stands in `Record.payloads` for `size` bytes at `offset`. It is good until the pass that made it ends.

    `fetch(start, stop)` reads a range of the shard. `verify` raises ShardError if the bytes are unsound.

    >>> shard = b"..a caption.."
    >>> payload = Deferred(2, 9, lambda start, stop: shard[start:stop])
    >>> len(payload), payload[2:5], payload.read()
    (9, b'cap', b'a caption')
    """

    offset: int
    size: int
    fetch: Callable[[int, int], bytes]
    verify: Callable[[bytes], None] | None = None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> bytes:
        """Fetch only a part, such as a header. It is not verified."""
        start, stop, _ = part.indices(self.size)
        return self.fetch(self.offset + start, self.offset + stop) if start < stop else b""

    def read(self) -> bytes:
        """Fetch the payload. Nothing is kept, so each call fetches it again."""
        data = self.fetch(self.offset, self.offset + self.size)
        if self.verify:
            self.verify(data)
        return data


#: Given a payload's field, offset and size: what stands in for it, or None if the parser is to read it now.
DeferPayload = Callable[[str, int, int], Deferred | None]
