"""How a batch's tensors get from a worker to the main process.

torch makes a new piece of shared memory for every tensor, and the kernel must then find and clear each of its pages.
For images, that costs several times the copy itself. So a worker lends out the same few buffers again and
again, each once the main process has let go of the tensor in it. Small tensors travel with the message.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

#: Below this, a copy through the pipe costs less than passing a file descriptor.
_SMALL_BYTES = 32 << 10
#: A buffer's first byte says whether it is lent. The data starts at a boundary that suits any dtype.
_HEADER_BYTES = 64
#: A buffer that was not lent in this many batches is given up, whether it is spare or the consumer is keeping it.
_KEPT_FOR_BATCHES = 8


class _Forks:
    """Counts this process's forks. A child still sees a lent buffer after its parent has let go of it."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_Forks.note)


@dataclass
class _Buffer:
    memory: torch.Tensor
    last_batch: int

    def __post_init__(self) -> None:
        self.header = self.memory.numpy()[:1]

    def suits(self, size: int) -> bool:
        return not self.header[0] and size <= len(self.memory) - _HEADER_BYTES <= 4 * size


@dataclass
class _Parcel:
    """Stands for a tensor in the worker, and becomes that tensor when the main process unpickles it."""

    unpack: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.unpack, self.arguments


def _give_back(header: np.ndarray[Any, Any], forks_before: int) -> None:
    if _Forks.count == forks_before:
        header[0] = 0


def _borrow(memory: torch.Tensor, size: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    """The tensor in a lent buffer. The buffer goes back to its worker once the tensor and all its views are gone."""
    whole = memory.numpy()
    content = whole[_HEADER_BYTES : _HEADER_BYTES + size]
    weakref.finalize(content, _give_back, whole[:1], _Forks.count).atexit = False
    return torch.from_numpy(content).view(dtype).view(shape).detach()


def _from_bytes(content: bytearray, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape).clone()


def _is_simple(value: Any) -> bool:
    """Whether it is a tensor that its dtype, shape and bytes describe in full."""
    return (
        type(value) is torch.Tensor
        and value.device.type == "cpu"
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested or value.is_conj() or value.is_neg())
        and value.numel() > 0
        and not vars(value)
    )


class HandOver:
    """A collate function for one worker. Its result must go straight to the main process, which gets the real batch.

    Args:
        collate_fn: Makes a batch from a list of rows.
    """

    def __init__(self, collate_fn: Callable[[list[Any]], Any]) -> None:
        self._collate_fn = collate_fn
        self._buffers: list[_Buffer] = []
        self._batches = 0

    def __call__(self, rows: list[Any]) -> Any:
        self._batches += 1
        self._buffers = [one for one in self._buffers if self._batches - one.last_batch <= _KEPT_FOR_BATCHES]
        if self._collate_fn is default_collate:
            return self._packed(collate(rows, collate_fn_map={**default_collate_fn_map, torch.Tensor: self._stack}))
        return self._packed(self._collate_fn(rows))

    def _stack(self, tensors: list[Any], **options: Any) -> Any:
        """Stacks straight into a buffer, where torch would stack into new shared memory."""
        first = tensors[0]
        if not all(_is_simple(one) and one.dtype == first.dtype and one.shape == first.shape for one in tensors):
            return default_collate_fn_map[torch.Tensor](tensors, **options)
        if first.nbytes * len(tensors) < _SMALL_BYTES:
            return torch.stack(tensors)
        place, parcel = self._lend(first.dtype, torch.Size([len(tensors), *first.shape]))
        torch.stack(tensors, out=place)
        return parcel

    def _packed(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self._packed(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            holds_no_tensors = not value or isinstance(value[0], int | float)  # spares a walk over lists of tokens
            return value if holds_no_tensors else type(value)(map(self._packed, value))
        if not _is_simple(value) or not value.is_contiguous() or value.is_shared():
            return value
        if value.nbytes < _SMALL_BYTES:
            content = bytearray(value.nbytes)
            torch.frombuffer(content, dtype=value.dtype).view(value.shape).copy_(value)
            return _Parcel(_from_bytes, (content, value.dtype, value.shape))
        place, parcel = self._lend(value.dtype, value.shape)
        place.copy_(value)
        return parcel

    def _lend(self, dtype: torch.dtype, shape: torch.Size) -> tuple[torch.Tensor, _Parcel]:
        """A tensor to fill, and what to send in its place."""
        size = shape.numel() * dtype.itemsize
        spare = [one for one in self._buffers if one.suits(size)]
        if spare:
            buffer = max(spare, key=lambda one: one.last_batch)  # so that those which are not needed grow old
        else:
            buffer = _Buffer(_shared_bytes(_HEADER_BYTES + size), self._batches)
            self._buffers.append(buffer)
        buffer.header[0], buffer.last_batch = 1, self._batches
        place = buffer.memory[_HEADER_BYTES : _HEADER_BYTES + size].view(dtype).view(shape)
        return place, _Parcel(_borrow, (buffer.memory, size, dtype, shape))


def _shared_bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8).share_memory_()  # type: ignore[no-untyped-call,no-any-return,unused-ignore]
