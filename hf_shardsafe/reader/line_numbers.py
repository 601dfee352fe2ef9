"""The number of a record's line, for a message. Readers know only offsets, so the lines before it are counted."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field

from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.compression import InflatedFile
from hf_shardsafe.formats.json_lines import JsonLines, line_ends_between
from hf_shardsafe.storage.prefetch import FULL_READ_AHEAD
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig

#: What a process may read in all for this purpose. A run that skips many lines must not be slowed by naming them.
_LOCAL_BYTES = 2 << 30
_REMOTE_BYTES = 32 << 20
_MOST_LINES_NAMED = 1000


@dataclass(eq=False)
class LineNumbers:
    storage: StorageConfig
    #: For each file, the offsets and numbers of the lines that were named, in order.
    _known: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    _read_bytes: int = 0
    _named: int = 0

    def __call__(self, record: Record) -> int | None:
        """The line's number, from 1. None if finding it would cost too much."""
        shard, offset = record.shard, record.offset
        allowed = (_LOCAL_BYTES if shard.is_local else _REMOTE_BYTES) - self._read_bytes
        if self._named >= _MOST_LINES_NAMED:
            return None
        self._named += 1
        known = self._known.setdefault(shard.url, [(0, 1)])
        place = bisect_right(known, offset, key=lambda line: line[0])
        start, number = known[place - 1]
        if offset - start > allowed:
            return None
        try:
            with Session() as session:
                raw = session.open(shard, self.storage, FULL_READ_AHEAD, offset)
                with JsonLines().opened(raw) as file:
                    cost = offset if isinstance(file, InflatedFile) else offset - start
                    if cost > allowed:
                        return None
                    self._read_bytes += cost
                    number += line_ends_between(file, start, offset)
        except ShardSafeError:  # the message that this is for matters more
            return None
        known.insert(place, (offset, number))
        return number
