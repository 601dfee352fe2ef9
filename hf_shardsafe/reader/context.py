"""What everything that reads during one pass shares, and how it divides `buffer_bytes`.

A shuffle gives half of its bytes to the window that it fills. The lanes that feed the window get what the window
leaves of three quarters. The rest is for payloads that are fetched just before their turn, and for the allocator,
which cannot reuse on one thread what was freed from another.
None of this changes the order of records: it only decides when their bytes are fetched.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache

from hf_shardsafe.formats.base import CHUNK_BYTES, FAR
from hf_shardsafe.formats.deferred import Spill
from hf_shardsafe.limits import Limits
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.prefetch import FULL_READ_AHEAD, ReadAhead
from hf_shardsafe.storage.session import Session

_SMALL_RECORD_BYTES = 8 << 10
_LONG_CHUNK_BYTES = 5 << 20  # for photos, of which a usual chunk holds too few to spread the cost of a parse
_LANE_CHUNK_BYTES = 1 << 20
_LONG_LANE_READ_BYTES = 4 << 20
_SHORTEST_CHUNK = 1 << 18
_SHORTEST_READ = 1 << 16
_READS_IF_SHORT = 32
_LARGE_BLOCK = 31 << 20
_DEFAULT_LIMITS = Limits()


@dataclass
class Window:
    """The shuffle window that is being filled."""

    records: int
    sharers: int
    #: The bytes of the large payloads that were read into it.
    held: int = 0
    #: Whether a lane has ever deferred a payload for lack of room.
    defers: bool = False
    #: Takes the payloads for which there is no room, where their shard cannot seek.
    spill: Spill | None = None

    def room(self, limits: Limits) -> int:
        return limits.buffer_bytes // self.sharers // 2


@dataclass(frozen=True)
class Context:
    """What a reader needs to know of the pass, and of the steps above it."""

    session: Session
    #: The epoch, followed by the lap of each repeat above the reader.
    epoch: tuple[int, ...] = (0,)
    #: Set where many spans are open at once, to how many records each gives in its turn.
    lane_records: int = 0
    error_budget: ErrorBudget = field(default_factory=ErrorBudget)
    #: The world size that the epoch began on. A shuffle cuts finer blocks for a larger job.
    ranks: int = 1
    #: How many readers are open at once, and so divide `buffer_bytes`.
    sharers: int = 1
    #: Set by a shuffle that hands its records out through `fetch_deferred`, so that lanes may defer any payload.
    window: Window | None = None
    #: Like `epoch`, but with lap 0 spelled out, and kept by `frozen`. It tells one visit to a record from the next.
    visit: tuple[int, ...] = (0,)
    #: Set where a step above will stop after about this many bytes, so that little is fetched beyond them.
    expected_bytes: int | None = None

    def shared_by(self, readers: int) -> Context:
        """The context of each of several inputs that are read side by side, and so divide the memory."""
        readers = max(readers, 1)
        expected_bytes = self.expected_bytes and self.expected_bytes // readers
        return replace(self, sharers=self.sharers * readers, expected_bytes=expected_bytes)

    def for_lanes(self, lanes: int, buffer_size: int, *, may_defer: bool = False) -> Context:
        """The context of each of the lanes that fill a shuffle's windows of `buffer_size` records."""
        window = Window(buffer_size, self.sharers) if may_defer else None
        if lanes == 1:  # it reads as one does in order, with the half that the window leaves
            return replace(self.shared_by(2), lane_records=0, window=window)
        return replace(self.shared_by(lanes), lane_records=-(-buffer_size // lanes), window=window)

    def buffer_bytes(self, limits: Limits) -> int:
        """This reader's share of the limit `buffer_bytes`."""
        return limits.buffer_bytes // self.sharers

    def _lane_bytes(self, record_bytes: int, limits: Limits) -> int:
        share = self.buffer_bytes(limits)
        return share * 3 // 4 - min(self.lane_records * record_bytes, share // 2)

    def _longest_expected_read(self) -> int:
        return FAR if self.expected_bytes is None else max(self.expected_bytes // _READS_IF_SHORT, _SHORTEST_READ)

    def read_ahead(self, record_bytes: int, limits: Limits = _DEFAULT_LIMITS, span_bytes: int = FAR) -> ReadAhead:
        """How long and how many the requests for a remote span may be, within this reader's memory."""
        usual, longest = self._usual_read_ahead(record_bytes, limits, span_bytes), self._longest_expected_read()
        if self.expected_bytes is None or longest >= usual.longest:
            return usual
        depth = _clamped(self.expected_bytes // 8 // longest, 1, usual.depth)
        return ReadAhead(min(usual.first, longest), longest, depth)

    def _usual_read_ahead(self, record_bytes: int, limits: Limits, span_bytes: int) -> ReadAhead:
        """The read-ahead of a reader that is not expected to stop soon.

        A lane keeps its part of the next window in flight while the current one is consumed. Its first request is
        short, since a window waits for every lane. Later ones grow, since each costs CPU time.
        """
        if not self.lane_records:
            longest = _clamped(self.buffer_bytes(limits) // 16, _SHORTEST_READ, FULL_READ_AHEAD.longest)
            return ReadAhead(min(FULL_READ_AHEAD.first, longest), longest, FULL_READ_AHEAD.depth)
        part, room = self.lane_records * record_bytes, self._lane_bytes(record_bytes, limits)
        first = _clamped(part * 2 // 3, _LANE_CHUNK_BYTES, FULL_READ_AHEAD.longest)
        longest = _clamped(2 * part, _LONG_LANE_READ_BYTES, FULL_READ_AHEAD.longest)
        ample_room = room - self.buffer_bytes(limits) // 8  # long requests leave the allocator more to keep
        if span_bytes <= ample_room:  # it fits even if all of it is held at once
            return ReadAhead(first, longest, 1 if span_bytes <= 4 * first else 2)
        depth = 1 if 2 * part <= room // 4 else 2
        # Besides those in flight, a lane holds up to two ranges and the records of a chunk.
        short = _clamped(room // (depth + 3), _SHORTEST_READ, _LANE_CHUNK_BYTES)
        longest = _clamped(ample_room // (depth + 3), short, longest)
        return ReadAhead(min(first, longest), longest, depth)

    def chunk(self, record_bytes: int, limits: Limits = _DEFAULT_LIMITS, *, remote: bool = False) -> int:
        """How many bytes to parse at a time."""
        return min(self._usual_chunk(record_bytes, limits, remote), self._longest_expected_read())

    def _usual_chunk(self, record_bytes: int, limits: Limits, remote: bool) -> int:
        """The chunk of a reader that is not expected to stop soon.

        Every open span holds a chunk's records, so a lane takes only about what a window needs.
        """
        if not self.lane_records:
            longest = CHUNK_BYTES if remote or record_bytes < _SMALL_RECORD_BYTES else _LONG_CHUNK_BYTES
            return _clamped(self.buffer_bytes(limits) // 16, _SHORTEST_READ, longest)
        # A remote lane holds this many bytes in any case. Small records are mostly padding, which is not kept.
        if remote or record_bytes < _SMALL_RECORD_BYTES:
            chunk = _LANE_CHUNK_BYTES
        else:
            chunk = _clamped(self.lane_records * record_bytes, _SHORTEST_CHUNK, _LANE_CHUNK_BYTES)
        return _clamped(self._lane_bytes(record_bytes, limits) // 5, _SHORTEST_READ, chunk)

    def lap(self, number: int) -> Context:
        epoch = (*self.epoch, number) if number else self.epoch
        return replace(self, epoch=epoch, visit=(*self.visit, number))

    def frozen(self) -> Context:
        """This context with the order of epoch 0, which decides what `take`, `skip` and `shard` select."""
        return replace(self, epoch=(0,), ranks=1)


def _clamped(value: int, lowest: int, highest: int) -> int:
    return min(max(value, lowest), highest)


@cache
def _keep_freed_memory() -> None:
    """Makes glibc keep freed chunks, and not hand them back to the kernel, which must then map them in again.

    It does so once it has seen a large block freed. This one is never touched, so it costs nothing.
    """
    bytes(_LARGE_BLOCK)


@contextmanager
def reading(epoch: int = 0, ranks: int = 1, *, is_rest: bool = False) -> Iterator[Context]:
    """The context of one pass. On leaving, it reports skipped records and closes the threads and connections.

    `is_rest` says that the pass reads only what was left of a share, which may be too little to judge an error rate by.
    """
    _keep_freed_memory()
    with Session() as session:
        context = Context(session, (epoch,), ranks=ranks, visit=(epoch,))
        yield context
        context.error_budget.finish(judge=not is_rest)
