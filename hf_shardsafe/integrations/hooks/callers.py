"""What other libraries do to a dataset without telling it, read off the call stack.

Each of these closes a way to lose records silently for which the library offers no hook.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

_DEPTH = 12


def _frames(module: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEPTH):
        if frame is None:
            return
        if module in frame.f_globals.get("__name__", ""):
            yield frame
        frame = frame.f_back


def torch_batch_size() -> int | None:
    """The batch size of the torch DataLoader that is asking for a row."""
    for frame in _frames("torch.utils.data._utils.fetch"):
        if isinstance(indexes := frame.f_locals.get("possibly_batched_index"), list):
            return len(indexes) or None
    return None


def accelerate_divides() -> bool:
    """Whether the caller is an Accelerate wrapper that will divide this dataset's rows among the ranks."""
    callers = (type(frame.f_locals.get("self")).__name__ for frame in _frames("accelerate.data_loader"))
    return any(name in ("DataLoaderDispatcher", "IterableDatasetShard") for name in callers)


def lightning_is_calling() -> bool:
    """It holds back one batch of a loader with no length, and ends an epoch by its own count of steps."""
    return any(_frames("utilities.combined_loader"))
