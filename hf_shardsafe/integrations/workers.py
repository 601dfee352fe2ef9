"""What runs in the workers: whole batches, each with the position after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.distributed import job
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.pipeline.node import Consumer, IndexedNode, Node
from hf_shardsafe.pipeline.rows import chunks
from hf_shardsafe.plan.schedule import EpochPlan, GlobalPlan, Topology
from hf_shardsafe.reader.context import Context, reading

#: The worker that made the batch, its position afterwards (None when planned), and the batch.
Item = tuple[int, Any, Any]


@dataclass(frozen=True)
class Task:
    """One rank's pass. `turn` is the worker whose batch comes first.

    A planned pass starts after `history` and `done` further steps. Any other starts at `positions`.
    """

    epoch: int
    rank: int
    topology: Topology
    plan: type[EpochPlan] | type[GlobalPlan] | None
    history: tuple[tuple[Topology, int], ...] = ()
    done: int = 0
    positions: tuple[Any, ...] = ()
    turn: int = 0

    def from_the_start(self, epoch: int) -> Task:
        return Task(epoch, self.rank, self.topology, self.plan)


class WorkerDataset(IterableDataset[Item]):
    def __init__(
        self, node: Node, output_format: OutputFormat, collate: Callable[[list[Any]], Any], task: Task
    ) -> None:
        self.node, self.task, self.seeds = node, task, node.shuffles()
        self._output_format, self._collate = output_format, collate
        self._later_epoch: torch.Tensor | None = None

    def make_reusable(self) -> None:
        """Persistent workers keep their copy of the feed, so later epochs reach them through shared memory."""
        self._later_epoch = torch.tensor([0, 0]).share_memory_()  # type: ignore[no-untyped-call,unused-ignore]

    def reuse_for(self, task: Task) -> bool:
        if self._later_epoch is None or task != self.task.from_the_start(task.epoch):
            return False
        self._later_epoch.copy_(torch.tensor([1, task.epoch]))
        return True

    def __iter__(self) -> Iterator[Item]:
        task = self.task
        if self._later_epoch is not None and self._later_epoch[0]:
            task = task.from_the_start(int(self._later_epoch[1]))
        worker = (job.worker()[0] + task.turn) % task.topology.num_workers
        with reading(task.epoch) as context:
            for position, rows in self._batches(context, task, worker):
                yield worker, position, self._collate(rows)

    def _batches(self, context: Context, task: Task, worker: int) -> Iterator[tuple[Any, list[Any]]]:
        node, shape = self.node, task.topology
        if task.plan and isinstance(node, IndexedNode):
            plan = task.plan(node.length(context.session), task.history, shape)
            rows = self._output_format.rows(node.read(context, plan.reads(task.rank, worker, task.done)))
            for size in plan.schedule.batch_sizes(task.rank, worker, task.done):
                if len(batch := list(islice(rows, size))) < size:
                    raise ShardSafeError("The dataset ended before its planned length. Run `hf-shardsafe verify`.")
                yield None, batch
            return
        consumer = Consumer(task.rank, shape.world_size, worker, shape.num_workers, shape.batch_size)
        stream = node.stream(context, consumer, task.positions[worker] if task.positions else None)
        for batch in chunks(self._output_format.rows(stream.rows), shape.batch_size):
            if len(batch) == shape.batch_size or not shape.drop_last:
                yield stream.position(), batch
