"""A loader's recent positions, for a framework that fetches batches before it trains on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple, Protocol

from hf_shardsafe.checkpoint.progress import Progress

Batches = Generator[object, None, None]

#: More batches than a training step fetches.
_KEPT = 4


class Bookmark(NamedTuple):
    """A position that is cheap to take at every step, and that can be made into a state for a few steps more."""

    progress: Progress
    #: The epoch of the next batch, and whether that epoch has had batches already.
    epoch: int
    is_within_epoch: bool

    @property
    def next_epoch(self) -> int:
        """The first epoch that has had no batch."""
        return self.epoch + self.is_within_epoch


class Bookmarked(Protocol):
    def bookmark(self) -> Bookmark:
        """The position after the batches that were handed out."""

    def opening(self) -> Bookmark:
        """The position that the next iteration starts from."""


class Trail:
    """Where a loader's latest iteration began, and where it stood after each of its last batches."""

    def __init__(self) -> None:
        self.iterations = 0
        self.start: Bookmark | None = None
        self.after_batches: deque[Bookmark] = deque(maxlen=_KEPT)
        #: The position that `state_dict()` gives in place of the present one.
        self.looked_back_at: Bookmark | None = None
        self._repeats_end = self._is_cycling = False

    def __reduce__(self) -> tuple[object, ...]:
        return Trail, ()  # a bookmark may refer to the job's store

    def forget(self, *, repeat_end: bool = False) -> None:
        """Drop the bookmarks. With `repeat_end`, the next iteration is empty, and the one after it is not."""
        self.after_batches.clear()
        self._repeats_end = self._is_cycling = repeat_end

    def iteration(self, epochs: Bookmarked, batches: Callable[[], Batches]) -> Batches:
        """`batches()`, with a bookmark taken now and after each batch."""
        if self._repeats_end:
            self._repeats_end, attempts = False, 0
        else:  # a loaded position may be the very end of its epoch
            attempts, self._is_cycling = 1 + self._is_cycling, False
        self.iterations += 1
        self.start = epochs.opening()
        self.after_batches.clear()
        return self._marked(epochs, batches, attempts)

    def _marked(self, epochs: Bookmarked, batches: Callable[[], Batches], attempts: int) -> Batches:
        is_empty = True
        for _ in range(attempts):
            if is_empty:
                with closing(batches()) as running:
                    for batch in running:
                        self.after_batches.append(epochs.bookmark())
                        is_empty = False
                        yield batch

    @contextmanager
    def looking_back(self, bookmark: Bookmark) -> Iterator[None]:
        self.looked_back_at = bookmark
        try:
            yield
        finally:
            self.looked_back_at = None
