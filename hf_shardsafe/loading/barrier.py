"""Where the ranks meet before each step.

A meeting is a round. Each rank leaves a report in the store and adds itself to one counter. The last to arrive decides,
and the others read its verdict. So a rank reads the same few bytes on any world size. Reports are only read by that
last rank when someone has run out, and by `state_dict()`, which needs no other rank's help.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import starmap
from time import perf_counter
from typing import Literal, NamedTuple, Protocol

from hf_shardsafe.checkpoint.progress import RankProgress, RankTexts
from hf_shardsafe.distributed.job import RankInfo, process_id
from hf_shardsafe.distributed.store import poll
from hf_shardsafe.errors import JobError
from hf_shardsafe.loading.workload import Channel
from hf_shardsafe.pipeline.streaming import Position, dump_position, load_position

# No rank is more than one step ahead of another, and Lightning saves the state of one step before.
_STEPS_KEPT = 3
# A replica in a later pipeline stage reads a step long after the first.
_STEPS_KEPT_FOR_REPLICAS = 128
_VERDICTS_KEPT_FOR_REPLICAS = 1024
#: Up to this size, every rank copies the positions when it leaves the loop. All doing so costs the square of it.
_SMALL_WORLD = 64
#: How long rank 0 keeps the store up for ranks that are still in its last pass.
_LINGER_SECONDS = 10
_EXHAUSTED = 1 << 24  # the counter holds the arrivals, and above them, the ranks that have run out


class StepReport(NamedTuple):
    """What a rank tells the others before `step`.

    `rows` is the size of its next batch, and `progress` is where it stands once it has handed that out.
    `left_out` counts the rows in short batches that are held back, by `drop_last` or `num_streams`.
    """

    step: int
    progress: RankProgress
    rows: int
    left_out: int = 0
    #: With `num_streams`, the batch may be taken back. This is its stream, and that stream's position before it.
    stream: int | None = None
    before: Position | None = None

    @property
    def exhausted(self) -> bool:
        return not self.rows

    def taken_back(self) -> RankProgress:
        """Where the rank stands if it does not hand out the batch."""
        if self.stream is None:
            return self.progress
        positions = list(self.progress.positions)
        positions[self.stream] = self.before
        return self.progress._replace(positions=tuple(positions), turn=self.stream)


class Verdict(NamedTuple):
    """What all ranks do after a round.

    "step": hand out the batch. "again": take up new positions, and meet again. "end": the epoch is over.
    "last": only the ranks below `rank` have a batch, and the epoch is over after it.
    "left" and "failed": stop, because another rank has left its loop or raised.
    """

    outcome: Literal["step", "again", "last", "end", "left", "failed"] = "step"
    #: How many ranks had no batch.
    exhausted: int = 0
    #: At the end: the rows that were read and not handed out, and an estimate of those that were not read.
    dropped: int = 0
    unread: int = 0
    #: Who left or failed, and how. With `num_streams`, otherwise the first rank that has no batch.
    rank: int = 0
    cause: str = ""


class Decision(NamedTuple):
    verdict: Verdict
    #: For "again": each rank's new positions.
    moved: Mapping[int, RankProgress] | None = None


#: Decides a round, given the number of ranks that have run out and a function that fetches all ranks' reports.
Decide = Callable[[int, Callable[[], Mapping[int, StepReport]]], Decision]


class Barrier(Protocol):
    """Makes the ranks of one pass take each step together."""

    #: How many ranks are expected.
    present: int

    def exchange(self, report: StepReport, decide: Decide) -> tuple[Verdict, RankProgress | None]:
        """Wait for the others. Returns the verdict, and for "again", this rank's new positions."""

    def go_on_without(self, ranks: int) -> None:
        """Expect so many ranks fewer from the next round on."""

    def ranks_at(self, report: StepReport) -> RankTexts:
        """Where all ranks stood at the step of a recent report."""

    def leave(self, how: Literal["finished", "exhausted", "left", "failed"], cause: str = "") -> None: ...


class LoneBarrier:
    """The barrier of a rank that has no other to wait for. It decides every round by itself."""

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


def copies_positions(me: RankInfo) -> bool:
    """Whether this rank copies all ranks' positions out of the store, so that it can save them once that is gone."""
    return not me.rank or me.world_size <= _SMALL_WORLD


class _StoredReport(NamedTuple):
    """A report whose positions are still text. `stream` is -1 for None."""

    step: int
    rows: int
    left_out: int
    stream: int
    before: str
    progress: str

    def dump(self) -> bytes:
        return f"{self.step} {self.rows} {self.left_out} {self.stream}\n{self.before}\n{self.progress}".encode()

    @classmethod
    def parse(cls, data: bytes) -> _StoredReport:
        head, before, progress = data.decode().split("\n", 2)
        step, rows, left_out, stream = map(int, head.split())
        return cls(step, rows, left_out, stream, before, progress)

    def load(self) -> StepReport:
        stream, progress = None if self.stream < 0 else self.stream, RankProgress.load(self.progress)
        return StepReport(self.step, progress, self.rows, self.left_out, stream, load_position(self.before))


class StepBarrier:
    """The barrier of pass `number` of the ranks that share `channel`. All must give the same `start`, a description."""

    #: How long this process has spent at all barriers.
    seconds_waited = 0.0

    def __init__(self, channel: Channel, me: RankInfo, number: int, start: str) -> None:
        self._channel, self._me, self._start = channel, me, start
        self._store = channel.store.under("pass", number)
        self.present = me.world_size
        self.has_replicas = channel.processes > me.world_size
        self._steps_kept = _STEPS_KEPT_FOR_REPLICAS if self.has_replicas else _STEPS_KEPT
        self._verdicts_kept = _VERDICTS_KEPT_FOR_REPLICAS if self.has_replicas else 1
        self._round = 0
        self._waiting = False
        self._latest: list[StepReport] = []
        self._claim = ""
        self._farewells: list[int] = []
        self._report_slots: set[int] = set()
        self._moved_slots: set[int] = set()
        self._dumped: dict[int, tuple[Position | None, str]] = {}
        self._copied: dict[int, RankTexts] = {}

    # A round.

    def exchange(self, report: StepReport, decide: Decide) -> tuple[Verdict, RankProgress | None]:
        began = perf_counter()
        self.arrive(report, decide)
        outcome = self.await_verdict(report.step)
        StepBarrier.seconds_waited += perf_counter() - began
        return outcome

    def arrive(self, report: StepReport, decide: Decide) -> None:
        if not self._round:
            self._check_start()
            self._store.before_closing[self._store.prefix] = self._copy_positions
        self._latest = [*(one for one in self._latest[-2:] if one.step < report.step), report]
        self._report_slots.add(slot := report.step % self._steps_kept)
        self._waiting = True
        if self._speaks_for_rank():
            self._store.put(f"report/{slot}/{self._me.rank}", self._dump(report))
            exhausted, arrived = divmod(
                self._store.add(f"count/{self._round}", 1 + _EXHAUSTED * report.exhausted), _EXHAUSTED
            )
            if arrived == self.present:
                self._announce(decide(exhausted, lambda: self._reports(report.step)))

    def await_verdict(self, step: int) -> tuple[Verdict, RankProgress | None]:
        verdict, progress = self._read_verdict(step), None
        if verdict.outcome == "again":
            self._moved_slots.add(slot := self._round % self._steps_kept)
            progress = self._moved_to_me(slot)
        self._waiting = False
        self._round += 1
        return verdict, progress

    def go_on_without(self, ranks: int) -> None:
        """Expect so many ranks fewer. Their last verdict stays in the store, since they may not have read it yet."""
        if ranks:
            self.present -= ranks
            self._farewells.append(self._round - 1)

    def _check_start(self) -> None:
        first = self._store.settle("start", f"{self._me.rank} {self._start}")
        rank, _, theirs = first.partition(" ")
        if theirs != self._start:
            raise JobError(
                f"Rank {rank} is at {theirs}, and this rank at {self._start}. "
                "Load the state on every rank, and resume with the same num_workers and batch_size on all."
            )

    def _speaks_for_rank(self) -> bool:
        """Whether this process reports for its rank. Of several replicas, the first to reach a round does."""
        if not self.has_replicas:
            return True
        mine = f"{self._round} {process_id()}"
        while not self._claim or int(self._claim.split()[0]) < self._round:
            self._claim = self._store.settle(f"claim/{self._me.rank}", mine, expected=self._claim)
        return self._claim == mine

    def _announce(self, decision: Decision) -> None:
        for rank, progress in (decision.moved or {}).items():
            self._store.put(
                f"moved/{self._round % self._steps_kept}/{rank}", f"{self._round}\n{progress.dump()}".encode()
            )
        self._settle(self._round, decision.verdict)
        if (old := self._round - self._verdicts_kept) >= 0 and old not in self._farewells:
            self._store.erase(f"verdict/{old}")
            self._store.erase(f"count/{old}")

    def _settle(self, round_number: int, verdict: Verdict) -> None:
        said = {name: value for name, value in verdict._asdict().items() if value != Verdict._field_defaults[name]}
        self._store.settle(f"verdict/{round_number}", json.dumps(said))

    def _read_verdict(self, step: int) -> Verdict:
        name, seconds = f"verdict/{self._round}", self._channel.seconds
        if not self._round:  # a rank that holds other data will never come, and says so elsewhere

            def look() -> bool | None:
                if self._store.has(name):
                    return True
                self._channel.check()
                return None

            poll(look, seconds)
            seconds = 0
        if (text := self._store.settled(name, seconds)) is None:
            missing = sorted(set(range(self._me.world_size)) - self._reports(step).keys())
            raise JobError(
                f"Rank(s) {missing[:8]} did not ask for their next batch within {self._channel.seconds:g} s, or are "
                "still making it, in which case their log names the stage and the shard. "
                "Iterate the loader on every rank, or raise limits={'wait_seconds': ...}."
            )
        return Verdict(**json.loads(text))

    def _moved_to_me(self, slot: int) -> RankProgress:
        round_number, _, text = (self._store.peek(f"moved/{slot}/{self._me.rank}") or b"").decode().partition("\n")
        if round_number != str(self._round):
            raise self._too_far_behind()
        return RankProgress.load(text)

    def _too_far_behind(self) -> JobError:
        return JobError(
            f"This process is over {self._steps_kept} steps behind the others, whose positions for its step are gone. "
            "Give each set of data-parallel ranks its own group=."
        )

    # Reports.

    def _dump(self, report: StepReport) -> bytes:
        stream = -1 if report.stream is None else report.stream
        before = self._dump_position(stream, report.before)
        progress = report.progress.dump(list(starmap(self._dump_position, enumerate(report.progress.positions))))
        return _StoredReport(report.step, report.rows, report.left_out, stream, before, progress).dump()

    def _dump_position(self, stream: int, position: Position | None) -> str:
        if stream not in self._dumped or self._dumped[stream][0] is not position:  # only one changes in a step
            self._dumped[stream] = position, dump_position(position)
        return self._dumped[stream][1]

    def _stored_reports(self, step: int) -> dict[int, _StoredReport]:
        names = [f"report/{step % self._steps_kept}/{rank}" for rank in range(self._me.world_size)]
        stored = {rank: _StoredReport.parse(data) for rank, data in enumerate(self._store.peek_many(names)) if data}
        return {rank: report for rank, report in stored.items() if report.step == step}

    def _reports(self, step: int) -> dict[int, StepReport]:
        return {rank: stored.load() for rank, stored in self._stored_reports(step).items()}

    def ranks_at(self, report: StepReport) -> RankTexts:
        if report.step not in self._copied:
            stored, texts = self._stored_reports(report.step), []
            for rank in range(self._me.world_size):
                if rank in stored:
                    texts.append(stored[rank].progress)
                elif self._store.has(f"gone/{rank}"):
                    texts.append(RankProgress((None,) * len(report.progress.positions)).dump())
                else:
                    raise self._too_far_behind()
            recent = {step: old for step, old in self._copied.items() if step > report.step - _STEPS_KEPT}
            self._copied = {**recent, report.step: tuple(texts)}
        return self._copied[report.step]

    # The end.

    def leave(self, how: Literal["finished", "exhausted", "left", "failed"], cause: str = "") -> None:
        """Tell the others, so that none waits. With "exhausted", this rank is done while they go on."""
        self._store.before_closing.pop(self._store.prefix, None)
        if how in ("finished", "exhausted") and not self._me.rank:
            self._store.before_closing["last pass"] = self._let_others_finish
        with suppress(JobError):  # without a store, there is no one left to tell
            if how == "exhausted":
                self._store.put(f"gone/{self._me.rank}", b"")
            elif how != "finished":
                # A rank that is interrupted while it waits has been counted, so the others may get one round further.
                for round_number in range(self._round, self._round + 1 + self._waiting):
                    self._settle(round_number, Verdict(how, rank=self._me.rank, cause=cause))
            if self._farewells:  # a rank that ended earlier may be the last to sign off
                self._store.put("keys", json.dumps(self._keys()).encode())
            still_needed = how in ("left", "failed") and not self._copy_positions()
            if not still_needed and self._store.add("departed", 1) == self._channel.processes:
                self.erase()

    def _let_others_finish(self) -> None:
        """Wait for the others to read their last verdict, since the store may end with this process."""
        poll(lambda: not self._store.has("departed") or None, _LINGER_SECONDS)  # the last to sign off erases it

    def _copy_positions(self) -> bool:
        """Copy all ranks' positions, so that `state_dict()` works without the store. Returns whether this rank does."""
        if not copies_positions(self._me):
            return False
        for report in self._latest:
            with suppress(JobError):  # the last step may not have been taken
                self.ranks_at(report)
        return True

    def erase_if_left_behind(self) -> None:
        """Erase the keys of a pass that every process has left, if some could not sign off from it."""
        if self._store.has("start"):
            self.erase()

    def erase(self) -> None:
        for name in {*self._keys(), *json.loads(self._store.peek("keys") or b"[]"), "keys", "departed", "start"}:
            self._store.erase(name)

    def _keys(self) -> list[str]:
        ranks = range(self._me.world_size)
        rounds = [*range(max(self._round - self._verdicts_kept - 2, 0), self._round + 3), *self._farewells]
        return [
            *(f"report/{slot}/{rank}" for slot in {*self._report_slots, *range(_STEPS_KEPT)} for rank in ranks),
            *(f"moved/{slot}/{rank}" for slot in self._moved_slots for rank in ranks),
            *(f"gone/{rank}" for rank in ranks if self._farewells),
            *(f"claim/{rank}" for rank in ranks if self.has_replicas),
            *(f"{kind}/{number}" for kind in ("verdict", "count") for number in rounds),
        ]
