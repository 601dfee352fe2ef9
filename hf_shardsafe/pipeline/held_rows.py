"""Rows that wait in a buffer: how much memory they hold, and where they go when a shuffle has no room for them."""

from __future__ import annotations

import gc
import io
import pickle
import sys
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from hf_shardsafe.errors import Once
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.deferred import Deferred, Spill
from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.origin import Origin, origin_of, row_like, traced
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.sizes import spill_notice

_NUMBERS = frozenset({int, float, bool})
#: The large payloads of records that are read as values, as those of Parquet are.
_OTHER_THAN_BYTES = frozenset({str, list, dict, np.ndarray})
_ITEMS_SAMPLED = 16
_POINTER_BYTES = 8
_SCALAR_BYTES = 28
_HARMLESS_SLACK_BYTES = 4096
_ONE_BYTE_IMAGE_MODES = ("1", "L", "P")


def weighed(row: Element) -> tuple[Element, int]:
    """The row as it should wait, and about how many bytes of memory it holds.

    A short slice keeps its whole array alive, so the row that is returned has copies of such slices.
    """
    scale = _Scale()
    size = scale.weigh(row)
    if scale.met_slice and isinstance(row, dict):
        row = row_like(row, [(column, _without_slices(value)) for column, value in dict.items(row)])
        size = _Scale().weigh(row)
    return row, size


class _Scale:
    """Adds up the memory that a value keeps alive. Code, and what only code refers to, is shared and does not count."""

    def __init__(self) -> None:
        self.met_slice = False
        self._seen: set[int] = set()

    def weigh(self, value: Any) -> int:
        kind = type(value)
        if kind is bytes or kind is str:
            return len(value)
        if kind in _NUMBERS or value is None:
            return _SCALAR_BYTES
        if id(value) in self._seen:
            return 0
        self._seen.add(id(value))
        if isinstance(value, dict):
            return sum(map(self.weigh, dict.values(value)))  # as stored, so that a lazy row is not decoded
        if kind is Record:
            return self.weigh(value.payloads)
        if isinstance(value, list | tuple):
            # A sample will do for numbers, such as tokens. A look at each would cost as much as making them.
            if _NUMBERS.issuperset(map(type, value[:: len(value) // _ITEMS_SAMPLED + 1])):
                return len(value) * (_POINTER_BYTES + _SCALAR_BYTES)
            return len(value) * _POINTER_BYTES + sum(map(self.weigh, value))
        return self._weigh_object(value)

    def _weigh_object(self, value: Any) -> int:
        if isinstance(value, partial):  # a value that is yet to be decoded keeps its stored bytes in the arguments
            return self.weigh(value.args)
        if isinstance(value, Deferred):
            return value.held
        if callable(value) or isinstance(value, ModuleType):
            return 0
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return sum(map(self.weigh, value.flat))
        if whole := _bytes_behind_slice(value):
            self.met_slice = True
            return whole
        if hasattr(value, "getbands"):  # an image of Pillow's
            return int(value.width * value.height) * (1 if value.mode in _ONE_BYTE_IMAGE_MODES else 4)
        if isinstance(value, io.BytesIO):
            return len(value.getvalue())
        if hasattr(value, "get_total_buffer_size"):  # a slice of Arrow's keeps all of its buffers
            return int(value.get_total_buffer_size())
        if isinstance(size := getattr(value, "nbytes", None), int):
            return size
        return sys.getsizeof(value) + sum(map(self.weigh, gc.get_referents(value)))


def _bytes_behind_slice(value: Any) -> int:
    """For an array, a tensor or a memoryview that may show only a part of a larger one, the size of that. Else 0."""
    if isinstance(value, np.ndarray | memoryview):
        owner = value.base if isinstance(value, np.ndarray) else value.obj
        own_size = len(owner) if isinstance(owner, bytes | bytearray) else getattr(owner, "nbytes", 0)
        whole = _bytes_behind_slice(owner) or own_size
    elif hasattr(value, "untyped_storage") and not value.is_sparse:
        storage = value.untyped_storage()
        whole = storage.nbytes()
        if not storage.resizable():  # as after `torch.from_numpy`, which hides how large the array is
            return int(whole)
    else:
        return 0
    return whole if whole > value.nbytes + _HARMLESS_SLACK_BYTES else 0


def _without_slices(value: Any) -> Any:
    if type(value) is dict:
        return {name: _without_slices(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_slices, value))
    if not _bytes_behind_slice(value) or isinstance(value, memoryview):
        return value
    return value.copy() if isinstance(value, np.ndarray) else value.clone()


class _SpilledRow(NamedTuple):
    pickled: Deferred
    origin: Origin | None


class _SpilledRecord(NamedTuple):
    record: Record
    spill: Spill


class _SpilledValues(NamedTuple):
    record: Record
    pickled: Deferred


def held_within(context: Context, limits: Limits, room: int, rows: Iterable[Element]) -> list[Element]:
    """A shuffle's window of rows. Those past `room` bytes wait in a temporary file: pass each to `brought_back`."""
    warnings = context.session.once("shuffle warnings", Once)
    held, spill = [], Spill(warnings)
    for given in rows:
        row, size = weighed(given)
        if size <= room:
            room -= size
        else:
            warnings.warn("spill", spill_notice(limits))
            row = spilled(row, spill)
        held.append(row)
    return held


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_decoder = type(value).__name__ in ("AudioDecoder", "VideoDecoder")
        if is_decoder and "__reduce_ex__" not in vars(value):  # ours have one; torchcodec's would come back broken
            raise pickle.PicklingError(f"it has a {type(value).__name__} that was made elsewhere")
        return NotImplemented


def _pickled(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def spilled(row: Element, spill: Spill) -> Element:
    """What stands for a row while it waits in `spill`. Pass it to `brought_back`."""
    if type(row) is Record and not _OTHER_THAN_BYTES.isdisjoint(map(type, row.payloads)):
        values = spill.put(pickle.dumps(row.payloads, pickle.HIGHEST_PROTOCOL))
        return _SpilledValues(row._replace(payloads=()), values) if isinstance(values, Deferred) else row
    if type(row) is Record:
        return _SpilledRecord(row._replace(payloads=list(map(spill.put, row.payloads))), spill)
    if not isinstance(row, dict):
        return row
    try:
        pickled = spill.put(_pickled(dict(row)))
    except Exception as error:  # a value that cannot be decoded fails again at its turn, where `on_error` applies
        spill.warnings.warn("stays", f"A row cannot wait in a file, so it is held past buffer_bytes: {error}")
        return row
    return _SpilledRow(pickled, origin_of(row)) if isinstance(pickled, Deferred) else row


def peeked(row: Element) -> Element:
    """Like `brought_back`, but a record's payloads stay where they are."""
    return row.record if type(row) is _SpilledRecord else brought_back(row)


def brought_back(row: Element) -> Element:
    """The row that an item of `held_within` stands for."""
    if type(row) is _SpilledRow:  # this process pickled it, into a file that has no name
        return traced(pickle.loads(row.pickled.read()), row.origin)
    if type(row) is _SpilledValues:
        return row.record._replace(payloads=pickle.loads(row.pickled.read()))
    if type(row) is _SpilledRecord:
        return row.record._replace(payloads=list(map(row.spill.take, row.record.payloads)))
    return row
