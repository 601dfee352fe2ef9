"""A TFRecord record as a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Convert, Feature, Row
from hf_shardsafe.decode.base import Decode, RowMaker
from hf_shardsafe.decode.conform import MisfitError
from hf_shardsafe.decode.convert import converter
from hf_shardsafe.decode.inference import Shape, shape_of
from hf_shardsafe.decode.lazy import LazyRow, Pending
from hf_shardsafe.decode.media import checked_for_table
from hf_shardsafe.errors import ShardError, raise_if_machine_fault
from hf_shardsafe.formats.base import Record, no_field
from hf_shardsafe.formats.deferred import Deferred
from hf_shardsafe.formats.tfrecord.example import parse_example
from hf_shardsafe.pipeline.origin import TracedRow, Visit

#: The only column of records that are not parsed.
RAW_COLUMN = "record"


def _to_lists(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [_to_lists(item) for item in value] if isinstance(value, list) else value


def _shaped(value: Any, feature: Feature) -> Any:
    """An Example holds only flat lists. The feature says which are single values and which have axes."""
    if not isinstance(value, list | np.ndarray):
        return value
    if (element := compat.element_of(feature)) is not None:
        return [_shaped(step, element) for step in value] if isinstance(value, list) else value
    if shape := getattr(feature, "shape", None):
        try:
            return np.reshape(value, [-1 if length is None else length for length in shape])
        except ValueError:
            raise MisfitError(value, f"the shape {shape}") from None
    if len(value) > 1:
        raise MisfitError(value, "a single value")
    return value[0] if len(value) else None


@dataclass(frozen=True)
class DecodeExample(Decode):
    """Gives a column for each feature of an `Example` or `SequenceExample`, or without `parse`, the record's bytes."""

    parse: bool = True

    def wanted(self, *, sampling: bool = False) -> Callable[[str], bool] | None:
        """A record's bytes are always read. Wanting no field spares the reader the parsing of its messages."""
        return None if self.parse else no_field

    def _values(self, record: Record) -> Row:
        data, parsed_ahead = record.payloads
        if not self.parse:
            return {RAW_COLUMN: bytes(data)}
        try:
            return parsed_ahead or parse_example(data)
        except ShardError as error:
            fix = f'parse=False gives each record\'s bytes as {{"{RAW_COLUMN}": bytes}}. Or pass on_error="skip".'
            raise self.damage(f"{error.cause} {fix}", record.shard.url, None, record.offset) from error

    def shapes(self, record: Record, fetched: set[str]) -> dict[str, Shape]:
        if not self.parse:
            return {RAW_COLUMN: "binary"}
        if isinstance(data := record.payloads[0], Deferred):
            if fetched:
                return {}
            fetched.add(RAW_COLUMN)
            record = record._replace(payloads=(data.read(), None))
        try:
            return {name: shape_of(value) for name, value in sorted(self._values(record).items())}
        except ShardError:  # whoever reads this record reports it
            return {}

    def _finisher(self, feature: Feature) -> Convert:
        for_table = self.target == "arrow"
        convert = converter(feature, None if for_table else self.codec)
        if for_table and isinstance(feature, datasets.Image) and feature.decode:
            check = partial(checked_for_table, thorough=self.skips, once=self.once)
            return lambda value: (stored := convert(_shaped(value, feature))) and check(stored)
        if self.target == "python":
            return lambda value: _to_lists(convert(_shaped(value, feature)))
        return lambda value: convert(_shaped(value, feature))

    def _finished(self, finish: Convert, value: Any, column: str, record: Record) -> Any:
        try:
            return finish(value)
        except MisfitError as error:
            raise self.unfit(column, error, record.shard.url, None, record.offset) from None
        except Exception as error:
            raise_if_machine_fault(error)
            cause = (
                f"cannot decode '{column}': {str(error)[:200]}. To get its bytes, give it Value(\"binary\") in "
                'features=. Or check the file, or pass on_error="skip".'
            )
            raise self.damage(cause, record.shard.url, None, record.offset) from error

    def row_maker(self, visit: Visit = ()) -> RowMaker:
        template = dict.fromkeys(self.features)
        unused = dict.fromkeys(self.unused & template.keys())
        declared = [column for column in template if column in self.declared and column not in unused]
        finishers = {column: self._finisher(self.features[column]) for column in declared}
        media = {column for column in declared if compat.require_decoding(self.features[column])}
        lazy = media if self.row_kind == "lazy" else set()
        is_plain, new_row = self.row_kind == "plain", LazyRow if lazy else TracedRow
        as_lists = self.target == "python"

        def make(record: Record) -> Row:
            row = {**template, **self._values(record), **unused}
            if len(row) > len(template):
                self._handle_late_columns(row, record)
            for column, value in row.items():
                if column in lazy:
                    row[column] = Pending(partial(self._finished, finishers[column], value, column, record))
                elif column in finishers:
                    row[column] = self._finished(finishers[column], value, column, record)
                elif as_lists:
                    row[column] = _to_lists(value)
            if is_plain:
                return row
            traced = new_row(row)
            traced.origin = record.shard, record.key, record.offset, visit
            return traced

        return make

    def _handle_late_columns(self, row: Row, record: Record) -> None:
        for column in row.keys() - self.features.keys():
            self.mention_late(column, record)
            if self.selection:
                del row[column]
