"""What happens to a record that cannot be read, or to a row on which a function raises."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from hf_shardsafe.errors import ShardError, ShardSafeError, warn
from hf_shardsafe.stopwatch import count_skipped

_DEFAULT_RATE = 0.1
_TOLERATED_BY_DEFAULT = 10
_EARLY_SAMPLE = 1000
_REPORTED_IN_FULL = 100


class _Wording(NamedTuple):
    items: str
    summary: str
    fix: str


_OF_RECORDS = _Wording(
    "records",
    "records or damaged stretches. `hf-shardsafe verify` lists them.",
    "Find them with `hf-shardsafe verify`, or raise max_error_rate.",
)
_OF_A_FUNCTION = _Wording(
    "rows",
    "rows on which the function given to map() raised.",
    "Mend the function, or raise max_error_rate in load_dataset.",
)


class ErrorBudget:
    """Counts what one consumer skips in one pass, and stops it when too much fails."""

    def __init__(self, *, quiet: bool = False, warns: bool = True, wording: _Wording = _OF_RECORDS) -> None:
        """A `quiet` one neither warns nor stops."""
        self._quiet, self._warns, self._wording = quiet, warns and not quiet, wording
        self.read = self.skipped = 0
        self._rate: float | None = None
        self._last = ""
        self._of_steps: dict[Hashable, ErrorBudget] = {}

    def of_step(self, step: Hashable) -> ErrorBudget:
        """The separate budget of one map, since the steps before it change how many rows there are."""
        if step not in self._of_steps:
            self._of_steps[step] = ErrorBudget(quiet=self._quiet, warns=self._warns, wording=_OF_A_FUNCTION)
        return self._of_steps[step]

    def skip(self, error: ShardError, rate: float | None) -> None:
        self.skipped += 1
        if self._quiet:  # a second look at records that are reported elsewhere
            return
        self._rate, self._last = rate, str(error)
        count_skipped()
        if self._warns and (self.skipped <= _REPORTED_IN_FULL or self.skipped % _REPORTED_IN_FULL == 0):
            warn(f"Skipped ({self.skipped} so far) {error}")
        self._judge(max(self.read + self.skipped, _EARLY_SAMPLE))

    def skip_late(self, error: ShardError, rate: float | None) -> None:
        """Skips a record that was already counted as read, because a field failed when it was first used."""
        self.read = max(self.read - 1, 0)
        self.skip(error, rate)

    def mention(self, error: ShardError) -> None:
        """Warns of damage that cost no record."""
        if self._warns:
            warn(f"Read past {error}")

    def finish(self, *, judge: bool = True) -> None:
        if self.skipped:
            total = self.read + self.skipped
            if judge and (self._rate is not None or self.skipped > _TOLERATED_BY_DEFAULT):
                self._judge(total)
            warn(f"Skipped {self.skipped} of {total} {self._wording.summary}")
        for budget in self._of_steps.values():
            budget.finish(judge=judge)

    def _judge(self, total: int) -> None:
        rate = _DEFAULT_RATE if self._rate is None else self._rate
        if self.skipped > rate * total:
            raise ShardSafeError(
                f"{self.skipped} of {self.read + self.skipped} {self._wording.items} failed, more than "
                f"max_error_rate={rate}. {self._wording.fix} The last one: {self._last}"
            )
