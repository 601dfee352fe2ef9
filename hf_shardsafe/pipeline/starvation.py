"""Noticing a step that keeps no row of an endless input, and so would spin for ever."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Row
from hf_shardsafe.reader.context import Context

# A shuffle deals a reader other records in each lap. The chance to miss one record in so many sweeps is e ** -32.
_SWEEPS_TO_GIVE_UP = 32
_SWEEPS_TO_WARN = 8
_ROWS_BEFORE_WATCHING = 16


def sweeps(context: Context) -> dict[Node, float]:
    """For each endless repeat, how many times this reader has read as much as the whole of its input."""
    return context.session.once("sweeps", lambda: defaultdict(float))


@dataclass
class StarvationWatch:
    _step: str
    _sweeps: dict[Node, float]
    _at_start: dict[Node, float]
    _warned: bool = False

    @classmethod
    def over(cls, node: Node, context: Context, step: str) -> StarvationWatch | None:
        """A watch on the input `node` from now on, or None if that ends by itself. After a row, make a new one."""
        if not node.is_endless:
            return None
        counts = sweeps(context)
        repeats = [one for one in node.walk() if one.is_endless and not any(i.is_endless for i in one.inputs)]
        return cls(step, counts, {repeat: counts[repeat] for repeat in repeats})

    def nothing_yet(self) -> None:
        done = min(self._sweeps[repeat] - before for repeat, before in self._at_start.items())
        if done < _SWEEPS_TO_WARN:
            return
        problem = f"{self._step} has kept no row in {int(done)} passes over an endless dataset"
        if done >= _SWEEPS_TO_GIVE_UP:
            raise ShardSafeError(f"{problem}, and would never give one. Check its condition.")
        if not self._warned:
            self._warned = True
            warn(f"{problem}. Check its condition.")


def watched(
    step: Callable[[Iterator[Row]], Iterator[Row]], rows: Iterator[Row], new_watch: Callable[[], StarvationWatch | None]
) -> Iterator[Row]:
    """What `step` makes of `rows`, with a watch over every long run of rows that it drops."""
    dropped = 0

    def inputs() -> Iterator[Row]:
        nonlocal dropped
        watch = None
        for row in rows:
            dropped += 1
            yield row
            if dropped == _ROWS_BEFORE_WATCHING:
                watch = new_watch()
            elif watch and dropped > _ROWS_BEFORE_WATCHING:
                watch.nothing_yet()

    for row in step(inputs()):
        dropped = 0
        yield row
