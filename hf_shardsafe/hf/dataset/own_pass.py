"""One iteration over a dataset itself, and the position that `ds.state_dict()` gives during it or after an error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from time import perf_counter
from typing import NamedTuple

from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Position, Row, storable
from hf_shardsafe.plan.runs import END
from hf_shardsafe.reader.context import Context

#: Noting a position takes at most about this share of the time, unless that leaves too many rows between notes.
_COST_OF_NOTES = 0.01
_MOST_ROWS_BETWEEN_NOTES = 256


@storable
class RowsAfter(NamedTuple):
    """What is unread at `input`, less its first `passed` rows."""

    input: Position | None
    passed: int


class OwnPass:
    """Gives the rows of `node` from `start`, to a consumer that hands them on `batch_size` at a time.

    A step that raises has already taken its row from the stream, so the stream's position is then too far on. The pass
    falls back on one that it noted earlier, with the number of rows that were handed on since.
    """

    def __init__(self, node: Node, context: Context, start: Position | None, batch_size: int) -> None:
        noted = start if isinstance(start, RowsAfter) else RowsAfter(start, 0)
        stream = node.streamer.resume(context, noted.input)
        self._rows = islice(stream.rows, noted.passed, None) if noted.passed else stream.rows
        self.position: Callable[[], Position | None] = stream.position
        self.stand_ins = stream.stand_ins
        #: How many rows have been given.
        self.rows = 0
        self._batch_size = batch_size
        # An indexed node moves on only once it has made a row.
        self._survives_errors = node.is_indexed and batch_size == 1 and not noted.passed
        self._noted, self._noted_after, self._noted_at = noted.input, -noted.passed, perf_counter()

    def __iter__(self) -> Iterator[Row]:
        next_note = END if self._survives_errors else self._batch_size
        numbered = enumerate(self._rows, 1)
        try:
            for self.rows, row in numbered:
                yield row
                if self.rows == next_note:
                    next_note += self._note()
        except GeneratorExit:
            self._end_at(self.position())
            raise
        except BaseException:
            self.rows -= self.rows % self._batch_size
            passed = self.rows - self._noted_after
            self._end_at(self.position() if self._survives_errors else RowsAfter(self._noted, passed))
            raise
        self._end_at(self.position())

    def _note(self) -> int:
        """Note the position, and return after how many rows to do so again. Slow rows are each noted."""
        began = perf_counter()
        seconds_per_row = (began - self._noted_at) / (self.rows - self._noted_after)
        self._noted, self._noted_after = self.position(), self.rows
        self._noted_at = perf_counter()
        rows = (self._noted_at - began) / _COST_OF_NOTES / max(seconds_per_row, 1e-9)
        return (int(min(rows, _MOST_ROWS_BETWEEN_NOTES)) // self._batch_size + 1) * self._batch_size

    def _end_at(self, position: Position | None) -> None:
        """Keep the last position, and drop the stream with its open files."""
        stand_ins = self.stand_ins()
        self.position, self.stand_ins, self._rows = lambda: position, lambda: stand_ins, iter(())
