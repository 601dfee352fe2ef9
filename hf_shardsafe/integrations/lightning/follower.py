"""How far Lightning has come in one of our loaders, which is not as far as it has fetched."""

from __future__ import annotations

import logging
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from hf_shardsafe.errors import StateError

if TYPE_CHECKING:
    from hf_shardsafe.integrations.torch.loader import DataLoader
    from hf_shardsafe.loading.bookmarks import Bookmark

logger = logging.getLogger("hf_shardsafe")


class Place(NamedTuple):
    """A point in one of Lightning's epochs."""

    bookmark: Bookmark
    #: Whether the loader has come to an end in this epoch. Beside a longer loader, it then cycles or gives None.
    ran_out: bool = False


class Follower:
    """Tracks which of one loader's batches Lightning has trained on.

    A batch is first *fetched*, then *used* in a training step, and *trained* on once the optimizer has stepped.
    """

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self._epochs, self._trail = loader._epochs, loader._trail
        self._fetched: deque[tuple[int, Bookmark]] = deque()
        self._start_at(Place(self._trail.start or self._epochs.bookmark()))

    def _start_at(self, place: Place) -> None:
        self.trained = self._used = place
        self._fetched.clear()
        self._iteration: int | None = None

    def start_here(self, *, ran_out: bool = False) -> None:
        """Count from the loader's present position."""
        # Lightning does not save which of several loaders have run out. An empty iteration tells it again.
        self._trail.forget(repeat_end=ran_out)
        self._start_at(Place(self._epochs.bookmark(), ran_out))

    # Within an epoch.

    def collect(self) -> None:
        """Note the batches that Lightning has fetched, before a new iteration makes the loader forget them."""
        while self._trail.after_batches:
            self._fetched.append((self._trail.iterations, self._trail.after_batches.popleft()))

    def use(self, *, all_fetched: bool) -> None:
        """Note that a training step has used the oldest fetched batch, or all of them."""
        self.collect()
        while self._fetched:
            iteration, bookmark = self._fetched.popleft()
            has_cycled = self._iteration not in (None, iteration)
            self._used = Place(bookmark, self._used.ran_out or has_cycled or not bookmark.is_within_epoch)
            self._iteration = iteration
            if not all_fetched:
                break

    def commit(self, *, for_long: bool) -> None:
        """Mark the used batches as trained on. With `for_long`, their position must outlast several more batches."""
        self.trained = self._used
        if for_long:
            self.loader._passes.keep_positions(self.trained.bookmark.progress)

    def state_dict(self) -> dict[str, Any]:
        """The loader's state after the batches that were trained on."""
        with self._trail.looking_back(self.trained.bookmark):
            return self.loader.state_dict()

    def steps(self) -> int | None:
        """The batches of a whole epoch of this loader, or None if they are not known ahead."""
        return self._epochs.steps()

    def steps_left(self) -> int | None:
        """The batches that it has left in Lightning's epoch, or None if they are not known ahead."""
        return 0 if self.trained.ran_out else self._epochs.steps_left()

    # Between two epochs.

    def begin_epoch(self, epoch: int) -> None:
        """Make the loader's next iteration the one that follows the used batches, however many more were fetched."""
        self.loader._catch_up()
        last = self._used.bookmark
        if self._epochs.goes_on and self._epochs.bookmark() != last:
            self.loader.load_state_dict(self.state_dict())
        self._epochs.begin_epoch(max(last.next_epoch, epoch))  # a loader that cycles is ahead of Lightning's count
        self.start_here()

    def take_over(self, earlier: Follower, epoch: int) -> None:
        """Continue where a loader stopped that this one replaces."""
        if self._epochs.goes_on:
            self.load_between_epochs(earlier.state_dict(), epoch, data_may_change=True)
        else:
            self._epochs.begin_epoch(max(earlier._used.bookmark.next_epoch, self._used.bookmark.epoch))
            self.start_here()

    def load_between_epochs(self, state: Any, epoch: int, *, data_may_change: bool) -> None:
        """Load the state that the last epoch ended with. Other data than the state's starts from its beginning."""
        self.loader._catch_up()
        if self._epochs.is_set_by_user:
            return
        try:
            self.loader.load_state_dict(state)
        except StateError as refusal:
            if self._epochs.goes_on and not data_may_change:
                raise
            logger.info("Epoch %d starts at the beginning of its data. (%s)", epoch, refusal)
            self._epochs.start_over(epoch)
        self.start_here()
