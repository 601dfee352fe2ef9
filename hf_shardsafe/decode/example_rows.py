"""A TFRecord record as a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.base import Decode, converter
from hf_shardsafe.decode.conform import MisfitError
from hf_shardsafe.decode.inference import Shape, shape_of
from hf_shardsafe.decode.tables import Row, misfit
from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tfrecord.example import parse_example


def _to_lists(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [_to_lists(item) for item in value] if isinstance(value, list) else value


def _shaped(value: Any, feature: Any) -> Any:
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
    def shapes(self, record: Record) -> dict[str, Shape]:
        try:
            return {name: shape_of(value) for name, value in sorted(parse_example(record.payloads[0]).items())}
        except ShardError:  # whoever reads this record reports it
            return {}

    def _finisher(self, column: str) -> Callable[[Any], Any]:
        feature = self.features[column]
        convert = converter(feature, self.token_per_repo_id, decode=self.target != "arrow")
        return lambda value: convert(_shaped(value, feature))

    def row_maker(self) -> Callable[[Record], Row]:
        blank, known = dict.fromkeys(self.features), self.features.keys()
        finishers = [(column, self._finisher(column)) for column in self.features if column in self.declared]
        listed = self.target == "python"

        def make(record: Record) -> Row:
            column = ""
            try:
                data, parsed = record.payloads
                row = {**blank, **(parsed or parse_example(data))}
                if len(row) > len(blank):
                    for column in row.keys() - known:
                        self.mention_late(column, record)
                        if self.selection:
                            del row[column]
                for column, finish in finishers:
                    row[column] = finish(row[column])
            except (ImportError, MemoryError):
                raise
            except MisfitError as error:
                raise misfit({}, column, error, f"{record.shard.url}, offset {record.offset}") from None
            except Exception as error:
                cause = (
                    error.cause if isinstance(error, ShardError) else f"cannot decode '{column}': {str(error)[:200]}."
                )
                fix = 'Check the file and features=, or pass on_error="skip".'
                raise ShardError(f"{cause} {fix}", shard=record.shard.url, offset=record.offset) from error
            return {name: _to_lists(value) for name, value in row.items()} if listed else row

        return make
