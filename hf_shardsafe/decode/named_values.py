"""Records that hold a value for each of some named columns, as Parquet rows and JSON objects do."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Convert, Row
from hf_shardsafe.decode.base import Decode, RowMaker
from hf_shardsafe.decode.conform import MisfitError
from hf_shardsafe.decode.convert import converter
from hf_shardsafe.decode.lazy import LazyRow, Pending
from hf_shardsafe.decode.tables import misfit
from hf_shardsafe.errors import ShardSafeError, raise_if_machine_fault, redact
from hf_shardsafe.formats.base import Record
from hf_shardsafe.pipeline.origin import TracedRow, Visit


@dataclass(frozen=True)
class DecodeNamedValues(Decode):
    """A subclass gives the stored values. This decodes and converts those that need it, when they are needed."""

    @abstractmethod
    def values_reader(self) -> RowMaker:
        """Gives a record's stored values, with None for each feature that it lacks."""

    @abstractmethod
    def place_of(self, record: Record) -> str:
        """Where the record lies in its file, such as "row 7"."""

    def finisher(self, column: str) -> Convert | None:
        """What makes a column's value of the stored one. None if they are the same."""
        if column not in self.declared:
            return None
        return converter(self.features[column], None if self.target == "arrow" else self.codec)

    def damage_in(self, record: Record, cause: str) -> ShardSafeError:
        return self.damage(f"{self.place_of(record)}: {cause}", record.shard.url, None, None)

    def handle_late_columns(self, row: Row, record: Record) -> None:
        for column in [column for column in row if column not in self.features]:
            self.mention_late(column, record)
            if self.selection:
                del row[column]

    def row_maker(self, visit: Visit = ()) -> RowMaker:
        values = self.values_reader()
        unused = dict.fromkeys(self.unused & self.features.keys())
        used = (column for column in self.features if column not in unused)
        finishers = {column: finish for column in used if (finish := self.finisher(column))}
        media = {column for column in finishers if compat.require_decoding(self.features[column])}
        lazy = media if self.row_kind == "lazy" else set()
        is_plain, new_row = self.row_kind == "plain", LazyRow if lazy else TracedRow
        if is_plain and not finishers and not unused:
            return values

        def make(record: Record) -> Row:
            row = values(record)
            if unused:
                row.update(unused)
            for column, finish in finishers.items():
                if (value := row[column]) is None:
                    continue
                if column in lazy:
                    row[column] = Pending(partial(self._finished, finish, value, column, record))
                else:
                    row[column] = self._finished(finish, value, column, record)
            if is_plain:
                return row
            traced = new_row(row)
            traced.origin = record.shard, record.key, record.offset, visit
            return traced

        return make

    def _finished(self, finish: Convert, value: Any, column: str, record: Record) -> Any:
        try:
            return finish(value)
        except MisfitError as error:
            if self.skips:
                raise self.damage_in(record, f"'{column}' does not fit its feature: {error}.") from None
            raise misfit({}, column, error, f"{redact(record.shard.url)}, {self.place_of(record)}") from None
        except Exception as error:
            raise_if_machine_fault(error)
            cause = f"cannot decode '{column}': {str(error)[:200]}. decode(False) leaves media as it is stored."
            raise self.damage_in(record, f'{cause} Or check the file, or pass on_error="skip".') from error
