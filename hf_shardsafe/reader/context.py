"""What everything that reads during one pass shares."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache

from hf_shardsafe.formats.base import CHUNK_BYTES
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.prefetch import FULL_READ_AHEAD, ReadAhead
from hf_shardsafe.storage.session import Session

_SMALL_RECORD_BYTES = 8 << 10
_LANE_CHUNK_BYTES = 1 << 20
_SHORTEST_CHUNK = 1 << 18
_LARGE_BLOCK = 31 << 20


@dataclass(frozen=True)
class Context:
    """`epoch` is followed by the lap of each repeat above the reader.

    `lane_records` is set where many spans are open at once, to how many records each gives in its turn.

    `ranks` is the world size that the epoch began on. A shuffle cuts finer blocks for a larger job.
    """

    session: Session
    epoch: tuple[int, ...] = (0,)
    lane_records: int = 0
    error_budget: ErrorBudget = field(default_factory=ErrorBudget)
    ranks: int = 1

    def read_ahead(self, record_bytes: int) -> ReadAhead:
        """A lane keeps its part of the next window in flight while the current one is consumed."""
        if not self.lane_records:
            return FULL_READ_AHEAD
        part = self.lane_records * record_bytes
        length = min(max(part * 2 // 3, _LANE_CHUNK_BYTES), FULL_READ_AHEAD.longest)
        return ReadAhead(length, length, 1 if 2 * part <= length else 2)

    def chunk(self, record_bytes: int) -> int:
        """Bytes to parse at a time. Every open span holds a chunk's records, so a lane takes what a window needs."""
        if not self.lane_records:
            return CHUNK_BYTES
        if record_bytes < _SMALL_RECORD_BYTES:  # mostly padding, which is not kept
            return _LANE_CHUNK_BYTES
        return min(max(self.lane_records * record_bytes, _SHORTEST_CHUNK), _LANE_CHUNK_BYTES)

    def lap(self, number: int) -> Context:
        return replace(self, epoch=(*self.epoch, number)) if number else self

    def frozen(self) -> Context:
        """The order of epoch 0, which decides what `take`, `skip` and `shard` select."""
        return replace(self, epoch=(0,), ranks=1)


@cache
def _keep_freed_memory() -> None:
    """glibc hands freed chunks back to the kernel, which must then map them in again, until it has seen a large
    block freed. This one is never touched, so it costs nothing."""
    bytes(_LARGE_BLOCK)


@contextmanager
def reading(epoch: int = 0) -> Iterator[Context]:
    _keep_freed_memory()
    with Session() as session:
        context = Context(session, (epoch,))
        yield context
        context.error_budget.finish()
