"""What everything that reads during one pass shares."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from hf_shardsafe.formats.base import CHUNK_BYTES
from hf_shardsafe.reader.policy import Tally
from hf_shardsafe.storage.prefetch import ALONE, SIDE_BY_SIDE, Pace
from hf_shardsafe.storage.session import Session

_LANE_CHUNK_BYTES = 1 << 18


@dataclass(frozen=True)
class Context:
    """`epoch` is followed by the lap of each repeat above the reader. `crowded`: many spans are open at once."""

    session: Session
    epoch: tuple[int, ...] = (0,)
    crowded: bool = False
    tally: Tally = field(default_factory=Tally)

    @property
    def pace(self) -> Pace:
        return SIDE_BY_SIDE if self.crowded else ALONE

    @property
    def chunk(self) -> int:
        return _LANE_CHUNK_BYTES if self.crowded else CHUNK_BYTES

    def lap(self, number: int) -> Context:
        return replace(self, epoch=(*self.epoch, number)) if number else self

    def frozen(self) -> Context:
        """The order of epoch 0, which decides what `take`, `skip` and `shard` select."""
        return replace(self, epoch=(0,))


@contextmanager
def reading(epoch: int = 0) -> Iterator[Context]:
    with Session() as session:
        context = Context(session, (epoch,))
        yield context
        context.tally.finish()
