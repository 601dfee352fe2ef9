"""The last step of a stream that is written: media that no step has read goes into the shards without being decoded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hf_shardsafe.decode.lazy import LazyRow, Pending, SkippableError, stored_values
from hf_shardsafe.hf.transforms.needs import Needs, TakesLazyRows
from hf_shardsafe.pipeline.row_op import RowOp
from hf_shardsafe.pipeline.streaming import Element, Row
from hf_shardsafe.reader.context import Context


@dataclass(frozen=True)
class KeepStoredMedia(RowOp, TakesLazyRows):
    """With `skips`, media is decoded all the same, since only that shows which records the stream leaves out."""

    skips: bool

    def needs(self, above: Needs) -> Needs:
        return replace(above, lazy=True)

    def _keep(self, row: Row) -> None:
        for column, value in stored_values(row):
            if type(value) is Pending and value.stored and not value.is_done:
                if self.skips:
                    value.get()
                row[column] = value.stored()

    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        for row in rows:
            try:
                if type(row) is LazyRow:
                    self._keep(row)
            except SkippableError as damage:
                context.error_budget.skip_late(damage, damage.max_error_rate)
                row = None
            yield row
