"""Steps agreed at run time, where no plan can know how many batches each rank has."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from hf_shardsafe.distributed import job
from hf_shardsafe.errors import JobError, warn
from hf_shardsafe.integrations.assignment import RankAssignment
from hf_shardsafe.integrations.workers import Item, Task
from hf_shardsafe.loading.progress import Progress, RankProgress

_STEPS_KEPT = 1024  # replicas in later pipeline stages read a step long after the first
_DRY, _LEFT, _FAILED = "dry", "left", "failed"

Run = Callable[[Task, bool], Generator[Item, None, None]]


class _Roll:
    """One key for each step, to which every rank appends a line. The first line of a rank counts."""

    def __init__(self, seat: RankAssignment, number: int) -> None:
        self._seat, self._rank = seat, seat.spec.whole_split[0]
        self._board = seat.channel and seat.channel.under("pass", number)
        self._step = 0

    def say(self, word: Any) -> None:
        if self._board:
            self._board.append(self._step, b"%d %s" % (self._rank, json.dumps(word).encode()))

    def call(self, word: Any, expected: set[int]) -> dict[int, Any]:
        if (board := self._board) is None:
            return {self._rank: word}
        self.say(word)
        heard: dict[int, bytes] = {}

        def look() -> bool | None:
            for line in board.lines(self._step):
                rank, _, text = line.partition(b" ")
                heard.setdefault(int(rank), text)
            if expected <= heard.keys() or any(text.startswith(b'["%s"' % _FAILED.encode()) for text in heard.values()):
                return True
            self._seat.check()
            return None

        if job.poll(look, self._seat.seconds) is None:
            raise JobError(
                f"Rank(s) {sorted(expected - heard.keys())[:8]} did not ask for their next batch within "
                f"{self._seat.seconds:g} s. Iterate the loader on every rank, or raise limits={{'wait_seconds': ...}}."
            )
        if self._rank == min(expected) and self._step >= _STEPS_KEPT:
            board.erase(self._step - _STEPS_KEPT)
        self._step += 1
        return {rank: json.loads(text) for rank, text in heard.items() if rank in expected}


def _repeats(run: Run, task: Task) -> Generator[Any, None, None]:
    while True:
        empty = True
        with closing(run(task, False)) as items:
            for _, _, batch in items:
                empty = False
                yield batch
        if empty:
            raise JobError("There is no batch to pad with: a second reading gave none. Make the filter repeatable.")


def agreed_pass(
    seat: RankAssignment, run: Run, task: Task, progress: Progress, number: int
) -> Generator[tuple[Progress, Any], None, bool]:
    """Each batch with the progress that it makes. Returns whether the epoch reached its end."""
    spec, topology = seat.spec, task.topology
    (me, world_size), remainder = spec.whole_split, spec.remainder
    roll = _Roll(seat, number)
    expected = set(range(world_size)) if seat.channel else {me}
    ranks = list(progress.ranks) or [RankProgress() if rank in expected else None for rank in range(world_size)]
    mine = ranks[me] or RankProgress()
    parting: Any = [_LEFT]
    spare: Iterator[Any] | None = None
    try:
        with closing(run(replace(task, positions=mine.positions, turn=mine.turn), True)) as own:
            while True:
                item = next(own, None)
                taken = sum(steps for _, steps in progress.history)
                words = roll.call([_DRY, taken] if item is None else [item[0], taken, item[1]], expected)
                if stopped := _someone_stopped(words, taken):
                    warn(stopped)
                    return False
                active = {rank for rank, word in words.items() if word[0] != _DRY}
                if not active or (remainder == "drop" and active != expected):
                    return True
                for rank, word in words.items():
                    ranks[rank] = _advanced(
                        ranks[rank] or RankProgress(), word, topology.num_workers, remainder == "pad"
                    )
                progress = progress.stepped(topology, ranks=tuple(ranks))
                if remainder == "keep":
                    expected = active
                    if item is None:
                        warn(f'Rank {me} ends first, after {taken} steps: remainder="keep" leaves ranks uneven.')
                        return True
                if item is None and spare is None:
                    donor = _donor(seat, ranks)
                    repeats = _repeats(run, replace(task.from_the_start(task.epoch), rank=donor))
                    spare = islice(repeats, (ranks[me] or mine).padded - 1, None)
                yield progress, item[2] if item else next(spare or iter(()))
    except Exception as error:
        parting = [_FAILED, type(error).__name__]  # the message may hold anything, and that rank prints it
        raise
    finally:
        with suppress(JobError):
            roll.say(parting)


def _someone_stopped(words: dict[int, Any], taken: int) -> str | None:
    for rank, word in sorted(words.items(), key=lambda entry: entry[1][0] != _FAILED):
        if word[0] == _FAILED:
            raise JobError(f"Rank {rank} failed with {word[1]} while loading a batch. Its own log has the cause.")
        if word[0] == _LEFT:
            return f"Rank {rank} left the loop after {taken} steps, so this rank stops too. The epoch is not complete."
        if word[1] != taken:
            raise JobError(f"Rank {rank} is at step {word[1]} and this rank at {taken}. Load the state on every rank.")
    return None


def _advanced(rank: RankProgress, word: Any, workers: int, pads: bool) -> RankProgress:
    if word[0] == _DRY:
        return rank._replace(padded=rank.padded + pads)
    positions = list(rank.positions) or [None] * workers
    positions[word[0]] = word[2]
    return RankProgress(tuple(positions), (word[0] + 1) % workers, rank.padded)


def _donor(seat: RankAssignment, ranks: list[RankProgress | None]) -> int:
    """Whose batches to repeat: this rank's own, or else those of the first that has any."""
    (me, _), (local, width) = seat.spec.whole_split, seat.spec.split
    for candidate in (local, *range(width)):
        if (rank := ranks[me - local + candidate]) and rank.positions:
            return candidate
    raise JobError(
        f"Rank {me} has no record to pad with, and cannot borrow one from a dataset that was split before a step "
        'that counts rows. Give the loader the whole dataset, or use remainder="drop".'
    )
