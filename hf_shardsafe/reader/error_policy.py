"""What happens to a record that cannot be read."""

from __future__ import annotations

from hf_shardsafe.errors import ShardError, ShardSafeError, warn

_DEFAULT_RATE = 0.1
_TOLERATED_BY_DEFAULT = 10
_EARLY_SAMPLE = 1000
_REPORTED_IN_FULL = 100


class ErrorBudget:
    """Counts what one consumer skips in one pass, and stops it when too much fails."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self.read = self.skipped = 0
        self._rate: float | None = None
        self._last = ""

    def skip(self, error: ShardError, rate: float | None) -> None:
        self.skipped += 1
        if self._quiet:  # a second look at records that are reported elsewhere
            return
        self._rate, self._last = rate, str(error)
        if self.skipped <= _REPORTED_IN_FULL or self.skipped % _REPORTED_IN_FULL == 0:
            warn(f"Skipped ({self.skipped} so far) {error}")
        self._judge(max(self.read + self.skipped, _EARLY_SAMPLE))

    def mention(self, error: ShardError) -> None:
        """Damage that cost no record."""
        if not self._quiet:
            warn(f"Read past {error}")

    def finish(self) -> None:
        if self.skipped:
            total = self.read + self.skipped
            if self._rate is not None or self.skipped > _TOLERATED_BY_DEFAULT:
                self._judge(total)
            warn(f"Skipped {self.skipped} of {total} records or damaged stretches. `hf-shardsafe verify` lists them.")

    def _judge(self, total: int) -> None:
        rate = _DEFAULT_RATE if self._rate is None else self._rate
        if self.skipped > rate * total:
            raise ShardSafeError(
                f"{self.skipped} of {self.read + self.skipped} records failed, more than max_error_rate={rate}. "
                f"Find them with `hf-shardsafe verify`, or raise max_error_rate. The last one: {self._last}"
            )
