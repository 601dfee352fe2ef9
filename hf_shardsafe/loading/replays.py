"""Noticing a training loop that reads the same first batches again and again."""

from __future__ import annotations

from dataclasses import dataclass, field

from hf_shardsafe.errors import Once


@dataclass
class ReplayWatch:
    """A peek at one batch, or a short check before a whole pass, is no reason to warn."""

    _start: object = None
    _steps: int = 0
    _times: int = 0
    _once: Once = field(default_factory=Once)

    def beginning(self, start: object, *, endless: bool) -> None:
        """`start` is equal for passes that give the same batches."""
        if start != self._start:
            self._start, self._steps, self._times = start, 0, 0
        elif endless and self._steps > 1:
            self._warn()

    def left_early(self, steps: int) -> None:
        if steps:
            self._times = self._times + 1 if steps == self._steps else 1
            self._steps = steps
            if self._times >= (2 if steps > 1 else 3):
                self._warn()

    def finished(self) -> None:
        self._start = None

    def _warn(self) -> None:
        self._once.warn(
            "replay",
            f"This loop stops after {self._steps} step(s), and each new pass starts with the same batches again. To "
            f"train on new records in every epoch, pass steps_per_epoch={self._steps} to hf_shardsafe.DataLoader.",
        )
