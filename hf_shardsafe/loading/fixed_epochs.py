"""`steps_per_epoch`: epochs of one length, cut from a stream of passes over the data that never starts over."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from hf_shardsafe.checkpoint.progress import Progress
from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.loading.bookmarks import Bookmark
from hf_shardsafe.loading.epochs import Epochs
from hf_shardsafe.loading.planned import NO_STEP


def _passes(data: Epochs, *, evaluating: bool) -> Generator[object, None, None]:
    """The batches of one pass after another. As a method it would keep its loader, and so the workers, in a cycle."""
    data.continue_from(data.progress)
    first_rank, batch = 0, None
    while True:
        is_whole_pass = not data.next_start().has_begun
        before = data.progress
        with closing(data.batches(notice_replays=False, evaluating=evaluating, first_rank=first_rank)) as running:
            for given in running:
                batch = batch if given is NO_STEP.batch else given
                if not (first_rank := data.next_first_rank):  # else the next pass completes this step
                    yield batch
        if not data.progress.finished:
            return  # another rank has left
        if is_whole_pass and not data.progress.has_begun:
            data.continue_from(before)
            raise ShardSafeError("steps_per_epoch needs a dataset that gives at least one batch on every rank.")


class FixedEpochs:
    """Has the interface of `Epochs`, and cuts the passes of `data` into epochs of `steps`. The workers run on."""

    goes_on = True
    is_set_by_user = False

    def __init__(self, data: Epochs, steps: int, epoch: int) -> None:
        self._data, self._steps = data, steps
        self.epoch, self._step = epoch, 0
        self._resumes_within_epoch = False
        self._stream: Generator[object, None, None] | None = None
        self._stream_start: tuple[Progress, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_stream": None, "_stream_start": None}

    def steps(self) -> int:
        return self._steps

    def steps_left(self) -> int:
        return self._steps - self._first_step

    @property
    def _first_step(self) -> int:
        """The step of its epoch at which the next iteration begins."""
        return self._step if self._resumes_within_epoch else 0

    # Which epoch.

    def set_epoch(self, epoch: int) -> None:
        """Change the epoch's number and nothing else, since frameworks call this every epoch and the data goes on."""
        if epoch != self.epoch:
            self.epoch, self._step = int(epoch), 0

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self._step = epoch, 0

    def start_over(self, epoch: int) -> None:
        self._stop()
        self._stream_start = None
        self._data.start_over(epoch)
        self.begin_epoch(epoch)

    def regroup(self, *, was_alone: bool) -> None:
        """Follow a change of the process group. The batches that a process took before it had one come again."""
        self._stop()
        if was_alone and self._stream_start:
            progress, self._step = self._stream_start
            self._data.continue_from(progress)
            self._resumes_within_epoch = True
        self._stream_start = None

    # Saving.

    def _bookmark_at(self, step: int) -> Bookmark:
        progress = self._data.progress
        details = progress.details._replace(fixed_epoch=self.epoch, fixed_step=step)
        return Bookmark(replace(progress, details=details), self.epoch, step > 0)

    def bookmark(self) -> Bookmark:
        return self._bookmark_at(self._step)

    def opening(self) -> Bookmark:
        return self._bookmark_at(self._first_step)

    def go_back_to(self, bookmark: Bookmark) -> None:
        self._stop()
        self._data.continue_from(bookmark.progress)
        self.epoch, self._step = bookmark.epoch, bookmark.progress.details.fixed_step

    def load_state_dict(self, saved: object) -> None:
        self._stop()
        self._data.load_state_dict(saved)
        details = self._data.progress.details
        self.epoch, self._step = details.fixed_epoch, details.fixed_step
        if self._step >= self._steps:
            warn(
                f"The state is {self._step} steps into its epoch, and "
                f"steps_per_epoch={self._steps}, so a new epoch begins."
            )
            self.begin_epoch(self.epoch + 1)
        self._resumes_within_epoch, self._stream_start = True, None

    # An epoch.

    def _stop(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def batches(self, *, notice_replays: bool, evaluating: bool) -> Generator[object, None, None]:
        self._step, self._resumes_within_epoch = self._first_step, False
        self._stream_start = self._stream_start or (self._data.progress, self._step)
        stream = self._stream = self._stream or _passes(self._data, evaluating=evaluating)
        for step in range(self._step + 1, self._steps + 1):
            try:
                batch = next(stream)
            except StopIteration:
                self._stream = None
                return
            except BaseException:
                self._stream = None
                raise
            self.epoch, self._step = (self.epoch + 1, 0) if step == self._steps else (self.epoch, step)
            if step == self._steps:  # the pass now rests, and the store may end before it goes on
                self._data.keep_positions(self._data.progress)
            try:
                yield batch
            except GeneratorExit:
                if step < self._steps and stream is self._stream:
                    self._stop()  # which tells the other ranks; the next epoch continues from here
                raise
