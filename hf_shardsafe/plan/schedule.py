"""Cutting a line into ranks, workers and batches, and cutting what is left of it again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from hf_shardsafe.plan.hashing import Integers
from hf_shardsafe.plan.runs import Runs, Span, even_part

Remainder = Literal["pad", "drop", "keep"]


@dataclass(frozen=True)
class Topology:
    """`num_workers` is 1 where the main process reads."""

    world_size: int = 1
    num_workers: int = 1
    batch_size: int = 1
    remainder: Remainder = "keep"
    drop_last: bool = False


class Read(NamedTuple):
    """Positions `start` to `stop` of a line, in the order that shuffling within `scope` gives them."""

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
    """One cut of `total` records. Step `t` of a rank comes from its worker `t % num_workers`.

    The workers' shares always partition the line. Padding and dropping only change how much of its share the
    worker with the last step delivers, so neither leaves a trace in what a later cut receives.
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

    def progress(self, steps: int) -> tuple[Integers, Integers]:
        """For every consumer of the job: its share's size, and how much of it `steps` steps have used."""
        world = self.topology.world_size
        larger = self.total % world  # ranks come in two sizes only

        def by_rank(first: Integers, last: Integers) -> Integers:
            return np.concatenate([np.tile(first, larger), np.tile(last, world - larger)])

        sizes = by_rank(self._share_sizes(0), self._share_sizes(world - 1))
        return sizes, np.minimum(sizes, by_rank(self.delivered(0, steps), self.delivered(world - 1, steps)))


def padding(total: int, world_size: int, rank: int) -> Read:
    """The record that a short rank repeats: one of its own, if it has any."""
    start, stop = even_part(total, world_size, rank)
    position = start if start < stop else rank % total
    return Read((position, position + 1), position, position + 1)


History = Sequence[tuple[Topology, int]]


class EpochPlan:
    """What `topology` reads of an epoch, after the (topology, steps) pairs of `history`.

    The first topology fixes the epoch's order. Each later one cuts the unread ends of the shares before it.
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
    """Every step takes the next `world_size * batch_size` positions of one order, whatever the topology."""

    def __init__(self, total: int, history: History, topology: Topology) -> None:
        self._total = total
        self._unread = Runs.of([(0, total)])
        for shape, steps in history:
            left, size = self._unread, shape.batch_size
            earlier, passed = Schedule(left.total, shape), steps * shape.world_size * size
            spans: list[Span] = []
            if 0 < steps == earlier.steps(0) - 1:  # a shortened batch has held its last record back
                for rank in range(shape.world_size):
                    if earlier.delivered(rank, steps).sum() < steps * size:
                        end = passed - (shape.world_size - 1 - rank) * size
                        spans.append((end - 1, end))
            spans.append((passed, left.total))
            self._unread = Runs.of(run for span in spans for run in left.between(*span))
        self.schedule = Schedule(self._unread.total, topology)

    def reads(self, rank: int, worker: int, done: int) -> Iterator[Read]:
        shape, schedule = self.schedule.topology, self.schedule
        size, world = shape.batch_size, shape.world_size
        full_steps = schedule.total // (world * size)
        left = schedule.total - full_steps * world * size
        tail_start, tail_stop = even_part(left, world, rank)

        def position(index: int) -> int:
            """Of the rank's record number `index`."""
            step, within = divmod(index, size)
            if step < full_steps:
                return (step * world + rank) * size + within
            if within < tail_stop - tail_start:
                return schedule.total - left + tail_start + within
            return schedule.total - left + rank % left

        step = done + (worker - done) % shape.num_workers
        for count in schedule.batch_sizes(rank, worker, done):
            first = int(schedule.delivered(rank, step).sum())
            if step < full_steps:
                spans = [(position(first), count)]
            else:
                spans = [(position(index), 1) for index in range(first, first + count)]
            for start, length in spans:
                yield from (Read((0, self._total), *run) for run in self._unread.between(start, start + length))
            step += shape.num_workers
