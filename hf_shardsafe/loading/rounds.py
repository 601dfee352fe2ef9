"""What the ranks tell each other before a step, and what they are told in return."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol

from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.loading.progress import RankProgress, RankTexts


class StepReport(NamedTuple):
    """A rank's situation before `step`. `progress` is where it stands once it has handed out its batch of `rows`.

    `left_out` counts the rows in short batches that `drop_last` has held back.
    """

    step: int
    progress: RankProgress
    rows: int
    left_out: int = 0

    @property
    def exhausted(self) -> bool:
        return not self.rows


class Verdict(NamedTuple):
    """What to do. "step": go on. "again": take up new positions, and meet again. "end": the epoch is over."""

    outcome: Literal["step", "again", "end", "left", "failed"] = "step"
    #: How many ranks had no batch.
    exhausted: int = 0
    #: At the end: the rows that were read and not handed out, and an estimate of those that were not read.
    dropped: int = 0
    unread: int = 0
    #: Who left or failed, and how.
    rank: int = 0
    cause: str = ""


class Decision(NamedTuple):
    verdict: Verdict
    #: For "again": each rank's new positions.
    moved: Mapping[int, RankProgress] | None = None


#: From the number of ranks that have run out, and a way to get the reports.
Decide = Callable[[int, Callable[[], Mapping[int, StepReport]]], Decision]


class Barrier(Protocol):
    #: How many ranks are expected.
    present: int

    def exchange(self, report: StepReport, decide: Decide) -> tuple[Verdict, RankProgress | None]:
        """Wait for the others. Returns the verdict, and for "again", this rank's new positions."""

    def go_on_without(self, ranks: int) -> None:
        """So many ranks end with the round that has just been held."""

    def ranks_at(self, report: StepReport) -> RankTexts:
        """Where all ranks stood at the step of a recent report."""

    def leave(self, how: Literal["finished", "exhausted", "left", "failed"], cause: str = "") -> None: ...


class LoneBarrier:
    """For a rank that has no one to wait for."""

    present = 1

    def __init__(self, me: RankInfo) -> None:
        self._me = me

    def exchange(self, report: StepReport, decide: Decide) -> tuple[Verdict, RankProgress | None]:
        verdict, moved = decide(report.exhausted, lambda: {self._me.rank: report})
        return verdict, moved[self._me.rank] if moved else None

    def go_on_without(self, ranks: int) -> None:
        pass

    def ranks_at(self, report: StepReport) -> RankTexts:
        return tuple(report.progress.dump() if rank == self._me.rank else None for rank in range(self._me.world_size))

    def leave(self, how: str, cause: str = "") -> None:
        pass
