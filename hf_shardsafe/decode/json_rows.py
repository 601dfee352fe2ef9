"""A line of JSON as a row."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta, timezone
from functools import cached_property, partial
from itertools import chain, repeat
from operator import itemgetter, or_
from typing import Any

import datasets
import numpy as np
import orjson

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Convert, Feature, Row
from hf_shardsafe.decode.base import RowMaker
from hf_shardsafe.decode.inference import Shape, shape_of
from hf_shardsafe.decode.members import json_decoder
from hf_shardsafe.decode.named_values import DecodeNamedValues, fill_column
from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import AlikeRecords, Record
from hf_shardsafe.formats.deferred import Deferred
from hf_shardsafe.limits import Limits

_SHOWN_BYTES = 60
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def object_in(line: bytes | Deferred, limits: Limits) -> Row:
    """The JSON object that a line holds. Raises ShardError, with the cause alone, if it holds anything else."""
    line = line.read() if isinstance(line, Deferred) else line
    try:
        value = json_decoder(limits)(line)
    except UnicodeDecodeError as error:
        cause = f"it is not UTF-8 (byte {line[error.start : error.start + 1]!r} at column {error.start + 1})"
        raise ShardError(f"{cause}. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.doc[error.pos] == "{":
            cause = f"a second object begins at column {error.pos + 1}, as when files with no last newline are joined"
            raise ShardError(f"{cause}. Give each object a line") from None
        cut = "" if line.endswith(b"\n") else " The file ends here, so it may be truncated."
        finding = f"{error.msg.removesuffix(' at')}, column {error.pos + 1}"
        cause = f"it is not JSON ({finding}): {line.strip()[:_SHOWN_BYTES]!r}"
        raise ShardError(f"{cause}.{cut} Mend the line") from None
    except ShardError as error:
        raise ShardError(f"{error.cause} Or mend the line") from None
    except (ValueError, RecursionError) as error:
        raise ShardError(f"it cannot be read as JSON ({str(error)[:200]}). Mend the line") from None
    if not isinstance(value, dict):
        raise ShardError(f"it is not a JSON object: {line.strip()[:_SHOWN_BYTES]!r}. Mend the line")
    return value


@dataclass(frozen=True)
class DecodeJson(DecodeNamedValues):
    """Gives a column for each key of a line's object."""

    #: Gives the number of a record's line, or None where finding it would take too long.
    line_number: Callable[[Record], int | None] | None = field(default=None, repr=False, compare=False)
    #: Whether the lines are known to hold integers past 64 bits, which orjson would round.
    has_long_integers: bool = False

    @property
    def _loads(self) -> Callable[[bytes], Any]:
        return json_decoder(self.limits) if self.has_long_integers else orjson.loads

    def place_of(self, record: Record) -> str:
        number = self.line_number and self.line_number(record)
        return f"line {number} (offset {record.offset})" if number else f"the line at offset {record.offset}"

    def shapes(self, record: Record, fetched: set[str]) -> dict[str, Shape]:
        try:
            return {name: shape_of(value) for name, value in object_in(record.payloads[0], self.limits).items()}
        except ShardError:  # whoever reads this record reports it
            return {}

    def values_reader(self) -> RowMaker:
        template, loads = dict.fromkeys(self.features), self._loads
        width, float_columns = len(template), self._float_columns

        def values(record: Record) -> Row:
            try:
                row: Row = template | loads(record.payloads[0])
            except (
                ValueError,
                TypeError,
                RecursionError,
                ShardError,
            ):  # such as NaN, which only the standard library reads
                row = template | self._unusual(record)
            if len(row) > width:
                self.handle_late_columns(row, record)
            for column in float_columns:
                if type(row[column]) is int:
                    row[column] = _as_float(row[column])
            return row

        return values

    def values_at_once(self, batch: AlikeRecords) -> list[Row] | None:
        rows: list[Row] = list(map(self._loads, batch.columns[0]))
        if set(map(type, rows)) != {dict}:
            return None
        # orjson gives all rows the same objects as keys, so those of the first row are the quickest to compare with.
        columns, keys = list(self.features), list(rows[0])
        if keys != columns or list(chain.from_iterable(rows)) != keys * len(rows):
            rows = list(map(or_, repeat(dict.fromkeys(columns)), rows))
            if max(map(len, rows)) > len(columns):
                if self.selection != "chosen":
                    return None
                rows = [{column: row[column] for column in columns} for row in rows]
        for column in self._float_columns:
            if int in set(map(type, map(itemgetter(column), rows))):
                fill_column(rows, column, map(_as_float, map(itemgetter(column), rows)))
        return rows

    @cached_property
    def _float_columns(self) -> list[str]:
        """JSON may spell their values as integers. They are so common that they are mended without a finisher."""
        return [column for column, feature in self.features.items() if _typer(feature) is _as_float]

    def _unusual(self, record: Record) -> Row:
        try:
            return object_in(record.payloads[0], self.limits)
        except ShardError as error:
            raise self.damage_in(record, f'{error.cause}, or pass on_error="skip".') from None

    def finisher(self, column: str) -> Convert | None:
        typed = None if column in self._float_columns else _typer(self.features[column])
        declared = super().finisher(column)
        if declared and self.target == "python" and getattr(self.features[column], "shape", None):
            return lambda value: declared(value).tolist()  # as in stock
        if typed and declared:
            return lambda value: declared(typed(value))
        return typed or declared


def _typer(feature: Feature) -> Convert | None:
    """Gives a JSON value the types of its feature, as Arrow would. A value that does not fit stays as it is.

    So 1 among floats is 1.0, and an object has all of its feature's keys. None if there is nothing to do.
    """
    if isinstance(feature, dict):
        members = {name: typer for name, member in feature.items() if (typer := _typer(member))}
        return partial(_as_object, dict.fromkeys(feature), members)
    if (element := compat.element_of(feature)) is not None:
        item = _typer(element)
        return item and partial(_as_list, item)
    dtype = feature.dtype if isinstance(feature, datasets.Value) else ""
    if dtype.startswith("timestamp"):
        unit = dtype.removeprefix("timestamp[").rstrip("]").partition(",")[0]
        return partial(_as_time, _TICKS_PER_SECOND[unit], has_zone="tz=" in dtype)
    return _SCALAR_TYPERS.get(dtype)


def _as_object(template: Row, members: dict[str, Convert], value: Any) -> Any:
    if type(value) is not dict:
        return value
    value = template | value
    for name, typer in members.items():
        value[name] = typer(value[name])
    return value


def _as_list(item: Convert, value: Any) -> Any:
    if type(value) is not list or (item is _as_float and int not in map(type, value)):
        return value
    return list(map(item, value))


def _as_float(value: Any) -> Any:
    return float(value) if type(value) is int and abs(value) <= 2**53 else value


def _as_float32(value: Any) -> Any:
    return float(np.float32(value)) if type(value) in (int, float) and abs(value) < 3e38 else value


def _begins_with_date(value: Any) -> bool:
    """Python also takes "20200102" and "2020-W01-1" for dates, and Arrow does not."""
    return type(value) is str and value[4:8:3] == "--"


def _as_time(ticks_per_second: int, value: Any, *, has_zone: bool) -> Any:
    """An integer counts ticks since 1970, as pandas and `Dataset.to_json` write times."""
    try:
        if type(value) is int:
            time = datetime(1970, 1, 1) + timedelta(microseconds=value * 10**6 // ticks_per_second)
        elif _begins_with_date(value):
            time = datetime.fromisoformat(value.replace("Z", "+00:00"))
        else:
            return value
        time = time.astimezone(timezone.utc) if time.tzinfo else time
    except (ValueError, OverflowError):
        return value
    return time.replace(tzinfo=timezone.utc if has_zone else None)


def _as_date(value: Any) -> Any:
    try:
        return date.fromisoformat(value) if _begins_with_date(value) else value
    except ValueError:
        return value


_SCALAR_TYPERS: dict[str, Convert] = {
    "float64": _as_float,
    "float32": _as_float32,
    "date32": _as_date,
    "date64": _as_date,
}
