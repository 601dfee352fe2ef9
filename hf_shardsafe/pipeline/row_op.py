"""What a `Map` step does to each row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.reader.context import Context


class RowOp(ABC):
    """Turns each row into one row, or into None for a record that is skipped. None passes through."""

    #: Whether a row's result depends on its index, which keeps reordering steps from moving below it.
    indexed = False
    #: Whether it only moves values about, so that it does not matter in what form they were decoded.
    ignores_values = False
    #: Whether it takes further rows before it has given the result of the first.
    reads_ahead = False
    skips = False

    @abstractmethod
    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        """`first` is the index of the first row."""
