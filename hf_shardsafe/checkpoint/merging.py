"""One progress from the states of all ranks, for ranks that did not move in step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from hf_shardsafe.checkpoint.progress import KnownRanks, Progress, RankProgress
from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.errors import StateError, warn
from hf_shardsafe.plan.schedule import Stage, Topology

#: Where a rank stands before its first step on a topology.
Begin = Callable[[Progress, Topology, RankInfo], RankProgress]

_PASS_THEM_ALL = "Pass one state for each rank of the run that saved them, in the order of the ranks."


def merged(ranks: Sequence[Progress], begin: Begin, *, planned: bool) -> Progress:
    if len(epochs := sorted({progress.epoch for progress in ranks})) > 1:
        raise StateError(f"Cannot resume: the states are from the epochs {epochs}. {_PASS_THEM_ALL}")
    foremost = max(ranks, key=lambda progress: len(progress.history))
    if not foremost.history:
        return replace(foremost, finished=all(progress.finished for progress in ranks))
    if planned and foremost.details.streams:
        return _oldest_of_pinned_plan(ranks)
    *before, last = foremost.history
    # A rank that has not taken a step since a resume still holds the positions of the topology before.
    moved_on = [progress for progress in ranks if len(progress.history) == len(foremost.history)]
    world_size = last.topology.world_size if planned else max(len(progress.ranks()) for progress in moved_on)
    if len(ranks) != (world_size or len(ranks)):
        raise StateError(
            f"Cannot resume: there are {len(ranks)} states of a run on {world_size} ranks. {_PASS_THEM_ALL}"
        )
    if all(progress.finished for progress in ranks):
        return foremost
    steps = tuple(_steps_in(progress, tuple(before), last) for progress in ranks)
    if planned:
        stage = last._replace(steps=steps[0] if len(set(steps)) == 1 else steps)
        return replace(foremost, finished=False, history=(*before, stage))
    return _merged_positions(ranks, steps, foremost, begin)


def _oldest_of_pinned_plan(ranks: Sequence[Progress]) -> Progress:
    """The progress of the rank that is furthest behind: with `num_streams`, one batch count stands for all ranks."""
    unfinished = [progress for progress in ranks if not progress.finished]
    if len({progress.history for progress in ranks}) > 1 and unfinished:
        warn("With num_streams, only the oldest of the ranks' states is used. The batches after it will come again.")
    return min(unfinished or ranks, key=lambda progress: progress.steps_taken)


def _steps_in(progress: Progress, before: tuple[Stage, ...], last: Stage) -> int:
    if progress.history == before:  # it had not taken a step yet
        return 0
    if progress.history[:-1] != before or progress.history[-1].topology != last.topology:
        raise StateError(f"Cannot resume: the states are from different runs. {_PASS_THEM_ALL}")
    return progress.history[-1].steps_of(0)


def _merged_positions(ranks: Sequence[Progress], steps: tuple[int, ...], foremost: Progress, begin: Begin) -> Progress:
    """One progress for an agreed epoch, with each rank's positions taken from its own state."""
    oldest = min((rank for rank, progress in enumerate(ranks) if not progress.finished), key=steps.__getitem__)
    if len({progress.details.redistributions for progress in ranks}) > 1:
        return _oldest_alone(ranks[oldest], sum(max(taken - steps[oldest], 0) for taken in steps))
    topology = foremost.history[-1].topology
    texts = []
    for rank, progress in enumerate(ranks):
        if progress.finished:
            texts.append(RankProgress((None,) * topology.num_workers).dump())
        elif not steps[rank]:
            texts.append(
                begin(replace(progress, details=foremost.details), topology, RankInfo(rank, len(ranks))).dump()
            )
        elif (text := progress.ranks()[rank]) is None:
            raise StateError(f"Cannot resume: state number {rank} was saved by another rank. {_PASS_THEM_ALL}")
        else:
            texts.append(text)
    return replace(foremost, finished=False, ranks=KnownRanks(tuple(texts)))


def _oldest_alone(oldest: Progress, batches_again: int) -> Progress:
    if None in oldest.ranks():
        raise StateError(f"Cannot resume: the states are from different runs. {_PASS_THEM_ALL}")
    warn(
        "Unread rows changed hands between the moments at which the ranks saved their states, so only the oldest one "
        f"is used. Nothing is lost, but {batches_again} batch(es) will come again."
    )
    return oldest
