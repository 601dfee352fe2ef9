"""`steps_per_epoch`: epochs of one length, cut from a stream of passes over the data that never starts over."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace

from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.loading.epochs import Epochs
from hf_shardsafe.loading.progress import Progress


class FixedEpochs:
    """The workers go on running from one epoch to the next. `data` counts the passes, and holds the position."""

    def __init__(self, data: Epochs, steps: int, epoch: int) -> None:
        self._data, self.steps = data, steps
        self.epoch, self._step = epoch, 0
        self._resumes_within_epoch = False
        self._stream: Generator[object, None, None] | None = None
        self._stream_start: tuple[Progress, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_stream": None, "_stream_start": None}

    def set_epoch(self, epoch: int) -> None:
        """Only changes the count. Frameworks call it every epoch, and the stream must go on."""
        if epoch != self.epoch:
            self.epoch, self._step = int(epoch), 0

    def counted(self, progress: Progress) -> Progress:
        return replace(progress, details=progress.details._replace(fixed_epoch=self.epoch, fixed_step=self._step))

    def loaded(self) -> None:
        """Take the counts from the state that `data` has just loaded."""
        details = self._data.progress.details
        if details.fixed_step >= self.steps:
            warn(
                f"The state is {details.fixed_step} steps into its epoch, and "
                f"steps_per_epoch={self.steps}, so a new epoch begins."
            )
        self.epoch, self._step = details.fixed_epoch + (details.fixed_step >= self.steps), details.fixed_step
        self._resumes_within_epoch = details.fixed_step < self.steps
        self._stream_start = None

    def stop(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def regroup(self, *, was_alone: bool) -> None:
        """For when the process group has changed. What a process saw before there was one was only a look."""
        self.stop()
        if was_alone and self._stream_start:
            progress, self._step = self._stream_start
            self._data.continue_from(progress)
            self._resumes_within_epoch = True
        self._stream_start = None

    def _passes(self) -> Generator[object, None, None]:
        self._stream_start = self._stream_start or (self._data.progress, self._step)
        self._data.continue_from(self._data.progress)
        while True:
            is_whole_pass = not self._data.next_start().history
            before = self._data.progress
            yield from self._data.batches(notice_replays=False)
            if not self._data.progress.finished:
                return  # another rank has left
            if is_whole_pass and not self._data.progress.history:
                self._data.continue_from(before)
                raise ShardSafeError("steps_per_epoch needs a dataset that gives at least one batch on every rank.")

    def batches(self) -> Generator[object, None, None]:
        if not self._resumes_within_epoch:
            self._step = 0
        self._resumes_within_epoch = False
        stream = self._stream = self._stream or self._passes()
        for step in range(self._step + 1, self.steps + 1):
            try:
                batch = next(stream)
            except StopIteration:
                self._stream = None
                return
            except BaseException:
                self._stream = None
                raise
            self.epoch, self._step = (self.epoch + 1, 0) if step == self.steps else (self.epoch, step)
            if step == self.steps:
                self._data.copy_positions()
            try:
                yield batch
            except GeneratorExit:
                if step < self.steps and stream is self._stream:
                    self.stop()  # which tells the other ranks; the next epoch continues from here
                raise
