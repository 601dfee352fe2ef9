"""Cutting an indexed dataset into ranks, workers and batches, and cutting what is left of it again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import Runs, Span, even_part

Remainder = Literal["pad", "drop", "keep"]


class Topology(NamedTuple):
    """The shape of a job. `num_workers` is 1 where the main process reads."""

    world_size: int = 1
    num_workers: int = 1
    batch_size: int = 1
    remainder: Remainder = "keep"
    drop_last: bool = False


class Stage(NamedTuple):
    """The steps that were taken on one topology: by all ranks alike, or by each, where they did not move in step."""

    topology: Topology
    steps: int | tuple[int, ...]

    @property
    def most_steps(self) -> int:
        return self.steps if isinstance(self.steps, int) else max(self.steps)

    def steps_of(self, rank: int) -> int:
        return self.steps if isinstance(self.steps, int) else self.steps[rank]


class Read(NamedTuple):
    """Positions `start` to `stop` of a dataset, in the order that shuffling within `scope` gives them."""

    scope: Span
    start: int
    stop: int


def quota(total: int, world_size: int, rank: int, remainder: Remainder) -> int:
    """How many records a rank delivers."""
    if remainder == "keep":
        start, stop = even_part(total, world_size, rank)
        return stop - start
    return -(-total // world_size) if remainder == "pad" else total // world_size


class Schedule:
    """How `total` records are divided on one topology. Step `t` of a rank comes from its worker `t % num_workers`.

    The workers' shares always partition the dataset. Padding and dropping only change how much of its share the worker
    with the last step delivers, so neither leaves a trace in what a later cut receives.
    """

    def __init__(self, total: int, topology: Topology, *, shorten: bool = True) -> None:
        self.total, self.topology = total, topology
        self._shorten = shorten

    def quota(self, rank: int) -> int:
        shape = self.topology
        if not shape.drop_last:
            return quota(self.total, shape.world_size, rank, shape.remainder)
        smallest = quota(self.total, shape.world_size, shape.world_size - 1, shape.remainder)
        return smallest - smallest % shape.batch_size

    def is_padded(self, rank: int) -> bool:
        """Whether the last row of the rank's last batch is a repeat."""
        return self.quota(rank) > quota(self.total, self.topology.world_size, rank, "keep")

    def steps(self, rank: int) -> int:
        size, records = self.topology.batch_size, self.quota(rank)
        most = -(-self.quota(0) // size)
        return most if self._shorten and records >= most else -(-records // size)

    def _short_batches(self, rank: int) -> dict[int, int]:
        steps, size = self.steps(rank), self.topology.batch_size
        last = self.quota(rank) - (steps - 1) * size
        if not steps:
            return {}
        return {steps - 1: last} if last else {steps - 2: size - 1, steps - 1: 1}

    def batch_sizes(self, rank: int, worker: int, done: int = 0) -> Iterator[int]:
        """The sizes of a worker's batches, after the rank's first `done` steps."""
        short, workers = self._short_batches(rank), self.topology.num_workers
        steps = range(done + (worker - done) % workers, self.steps(rank), workers)
        return (short.get(step, self.topology.batch_size) for step in steps)

    def delivered(self, rank: int, steps: int | None = None) -> Integers:
        """Records that each worker has delivered after `steps` steps, or in the end."""
        workers, size = self.topology.num_workers, self.topology.batch_size
        steps = self.steps(rank) if steps is None else min(steps, self.steps(rank))
        counts = (steps - np.arange(workers, dtype=np.int64) + workers - 1) // workers * size
        for step, short in self._short_batches(rank).items():
            if step < steps:
                counts[step % workers] -= size - short
        return counts

    def _share_sizes(self, rank: int) -> Integers:
        start, stop = even_part(self.total, self.topology.world_size, rank)
        sizes = self.delivered(rank)
        sizes[max(self.steps(rank) - 1, 0) % len(sizes)] += stop - start - self.quota(rank)
        return sizes

    def share(self, rank: int, worker: int) -> Span:
        sizes = self._share_sizes(rank)
        start = even_part(self.total, self.topology.world_size, rank)[0] + int(sizes[:worker].sum())
        return start, start + int(sizes[worker])

    def reads(self, rank: int, worker: int, delivered: int = 0) -> list[Read]:
        """What a worker reads after its first `delivered` records."""
        start, stop = share = self.share(rank, worker)
        end = start + int(self.delivered(rank)[worker])
        reads = [Read(share, start + delivered, min(stop, end))]
        if end > max(stop, start + delivered):
            reads.append(padding(self.total, self.topology.world_size, rank))
        return [read for read in reads if read.start < read.stop]

    def progress(self, steps: int | Sequence[int]) -> tuple[Integers, Integers]:
        """For every consumer of the job: its share's size, and how much of it `steps` steps have used."""
        world = self.topology.world_size
        larger = self.total % world  # ranks come in two sizes only

        def by_rank(first: Integers, last: Integers) -> Integers:
            return np.concatenate([np.tile(first, larger), np.tile(last, world - larger)])

        sizes = by_rank(self._share_sizes(0), self._share_sizes(world - 1))
        if isinstance(steps, int):
            delivered = by_rank(self.delivered(0, steps), self.delivered(world - 1, steps))
        else:
            delivered = np.concatenate([self.delivered(rank, taken) for rank, taken in enumerate(steps)])
        return sizes, np.minimum(sizes, delivered)


def padding(total: int, world_size: int, rank: int) -> Read:
    """The record that a short rank repeats: one of its own, if it has any."""
    start, stop = even_part(total, world_size, rank)
    position = start if start < stop else rank % total
    return Read((position, position + 1), position, position + 1)


History = Sequence[Stage]


class EpochPlan:
    """What `topology` reads of an epoch, after the stages of `history`.

    Say 4 ranks stop after 100 steps and 3 resume. The records that the 4 had not reached are put in a row and
    divided by 3. They keep the order that they had in the first shares.
    """

    def __init__(self, total: int, history: History, topology: Topology) -> None:
        self._unread: list[Runs] = []
        self._first_edges = np.zeros(1, dtype=np.int64)
        for earlier, steps in history:
            sizes, used = Schedule(total, earlier).progress(steps)
            edges = np.concatenate([[0], np.cumsum(sizes)])
            if not self._unread:
                self._first_edges = edges
            self._unread.append(Runs(edges[:-1] + used, sizes - used))
            total = self._unread[-1].total
        self.schedule = Schedule(total, topology)

    def reads(self, rank: int, worker: int, done: int) -> Iterator[Read]:
        for read in self.schedule.reads(rank, worker, int(self.schedule.delivered(rank, done)[worker])):
            if self._unread:
                yield from self._trace(len(self._unread) - 1, read.start, read.stop)
            else:
                yield read

    def _trace(self, depth: int, start: int, stop: int) -> Iterator[Read]:
        for first, end in self._unread[depth].between(start, stop):
            if depth:
                yield from self._trace(depth - 1, first, end)
            else:
                owner = int(self._first_edges.searchsorted(first, "right"))
                yield Read((int(self._first_edges[owner - 1]), int(self._first_edges[owner])), first, end)


class GlobalPlan:
    """An epoch in which each step takes the next `world_size * batch_size` positions of one order, on any topology."""

    def __init__(self, total: int, history: History, topology: Topology) -> None:
        self._total = total
        self._unread = Runs.of([(0, total)])
        for earlier, steps in history:
            before = self._unread
            spans = _GlobalSteps(Schedule(before.total, earlier)).unread(Stage(earlier, steps))
            self._unread = Runs.of(run for span in spans for run in before.between(*span))
        self.schedule = Schedule(self._unread.total, topology)

    def reads(self, rank: int, worker: int, done: int) -> Iterator[Read]:
        workers, steps = self.schedule.topology.num_workers, _GlobalSteps(self.schedule)
        for step in range(done + (worker - done) % workers, self.schedule.steps(rank), workers):
            for span in steps.batch(rank, step):
                yield from (Read((0, self._total), *run) for run in self._unread.between(*span))


class _GlobalSteps:
    """The positions in each step of a `GlobalPlan`.

    Whole steps take theirs rank by rank. What is left after them, the tail, is divided evenly.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._size, self._world = schedule.topology.batch_size, schedule.topology.world_size
        self._whole_steps, self._tail = divmod(schedule.total, self._world * self._size)

    def _position(self, rank: int, index: int) -> int | None:
        """The position of a rank's record number `index`, or None if that is padding."""
        step, within = divmod(index, self._size)
        if step < self._whole_steps:
            return (step * self._world + rank) * self._size + within
        start, stop = even_part(self._tail, self._world, rank)
        return self._schedule.total - self._tail + start + within if within < stop - start else None

    def _delivered(self, rank: int, steps: int) -> int:
        return int(self._schedule.delivered(rank, steps).sum())

    def batch(self, rank: int, step: int) -> list[Span]:
        first, end = self._delivered(rank, step), self._delivered(rank, step + 1)
        if step < self._whole_steps:
            start = (step * self._world + rank) * self._size
            return [(start, start + end - first)]
        repeated = self._schedule.total - self._tail + rank % self._tail
        positions = (self._position(rank, index) for index in range(first, end))
        return [(repeated, repeated + 1) if at is None else (at, at + 1) for at in positions]

    def unread(self, stage: Stage) -> list[Span]:
        """The positions that a stage has left unread, in their order.

        A shortened batch has held its last record back, and a slow rank whole batches.
        """
        delivered = [self._delivered(rank, stage.steps_of(rank)) for rank in range(self._world)]
        untouched = -(-max(delivered) // self._size)  # the first step that no rank has begun
        spans: list[Span] = []
        for step in range(min(delivered) // self._size, min(untouched, self._whole_steps)):
            for rank, count in enumerate(delivered):
                start = (step * self._world + rank) * self._size
                spans.append((start + min(max(count - step * self._size, 0), self._size), start + self._size))
        tail_start = self._schedule.total - self._tail
        if untouched <= self._whole_steps:
            return [*spans, (untouched * self._world * self._size, self._schedule.total)]
        for rank, count in enumerate(delivered):
            start, stop = even_part(self._tail, self._world, rank)
            passed = max(count - self._whole_steps * self._size, 0)
            spans.append((tail_start + start + passed, tail_start + stop))
        return spans
