"""A pass whose steps follow from the dataset's length, so that the ranks need not talk."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple, Protocol

from hf_shardsafe.checkpoint.progress import Progress
from hf_shardsafe.errors import Once
from hf_shardsafe.loading.task import PLANS, Delivery, Order, PaddingTask, PlannedTask, Setting, Workers
from hf_shardsafe.pipeline.indexed import by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.plan.schedule import EpochPlan, Remainder, Schedule, Stage, Topology
from hf_shardsafe.storage.session import Session

logger = logging.getLogger("hf_shardsafe")


class BatchRows(NamedTuple):
    """A batch's size, and how many of its first rows are not padding."""

    rows: int = 0
    records: int = 0


class Step(NamedTuple):
    """What a rank hands out at one step."""

    batch: object
    rows: BatchRows


#: A step at which this rank's batch is from the pass before or after. See `PassOptions`.
NO_STEP = Step(object(), BatchRows())


class PassOptions(NamedTuple):
    """With both `num_streams` and `steps_per_epoch`, passes follow each other without padding, even within a step."""

    evaluating: bool = False
    #: Whether the ranks that get no batch at the last step will get one from the next pass.
    is_followed: bool = False
    #: The ranks below this one already have their batch for the first step.
    first_rank: int = 0

    def padding_size(self, topology: Topology) -> int:
        """A repeated row counts twice in a metric, so an evaluation pads as little as it can."""
        return 1 if self.evaluating and not topology.drop_last else topology.batch_size


class Steps(Protocol):
    """The policy of one pass: it decides whether there is a further step, and gets this rank's batch for it."""

    #: Where the epoch stands after the steps so far. It stays unfinished if another rank cuts the pass short.
    progress: Progress
    #: The `first_rank` of the pass that follows. It is 0 until the last step.
    next_first_rank: int

    def take(self) -> Step | None:
        """The next step, or None at the end of the pass."""

    def close(self, error: BaseException | None) -> None:
        """Stop reading. `error` is what ended the loop early, if anything did."""


def log_remainder(once: Once, total: int, world_size: int, remainder: Remainder) -> None:
    if (extra := total % world_size) and once.first(("remainder", total, world_size)):
        effect = {
            "pad": f"repeats {world_size - extra}",
            "drop": f"leaves out {extra}",
            "keep": f"gives {extra} of the ranks one more",
        }[remainder]
        message = '%d records do not divide among %d ranks: remainder="%s" %s in each epoch.'
        logger.warning(message, total, world_size, remainder, effect)


class PlannedSteps:
    """Takes as many steps as the plan has for this rank."""

    next_first_rank = 0

    def __init__(self, node: Node, setting: Setting, order: Order, start: Progress, workers: Workers) -> None:
        self._setting, self.progress = setting, start
        history, self._done = start.on(setting.topology)
        with Session() as session:
            self._schedule: Schedule = PLANS[order](by_index(node).length(session), history, setting.topology).schedule
        self._steps, self._most = self._schedule.steps(setting.rank), self._schedule.steps(0)
        count = setting.topology.num_workers
        in_turn = tuple((self._done + stream) % count for stream in range(count))
        task = PlannedTask(setting, order, history, setting.topology, setting.rank, in_turn, self._done)
        self._deliveries: Generator[Delivery, None, None] = workers.run(node, task)

    @property
    def steps_left(self) -> int:
        return self._steps - self._done

    def mention_remainder(self, once: Once) -> None:
        topology = self._setting.topology
        if not self._setting.rank:
            log_remainder(once, self._schedule.total, topology.world_size, topology.remainder)
        if self._schedule.steps(topology.world_size - 1) != self._most:
            once.warn(
                "keep", f'remainder="keep" cannot give every rank {self._most} steps here, so some take one fewer.'
            )

    def take(self) -> Step | None:
        topology = self._setting.topology
        if self.steps_left <= 0:
            sits_out = self._done == self._steps < self._most  # the state counts the step that other ranks still take
            self.progress = self.progress.stepped(topology, finished=True) if sits_out else self.progress.ended()
            return None
        report, batch = next(self._deliveries)
        self._done += 1
        self.progress = self.progress.stepped(topology, finished=self._done == self._most)
        if not self.steps_left:  # a loop that counts up to `len` never asks again, which would leave the workers idle
            next(self._deliveries, None)
        padding = not self.steps_left and self._schedule.is_padded(self._setting.rank)
        return Step(batch, BatchRows(report.rows, report.rows - padding))

    def close(self, error: BaseException | None) -> None:
        self._deliveries.close()


class PinnedPlannedSteps:
    """With `num_streams`, the plan is that of one rank with so many workers. Its batches go to the ranks in turn.

    The progress counts those batches, so it says nothing of the world size.
    """

    def __init__(self, node: Node, setting: Setting, start: Progress, workers: Workers, options: PassOptions) -> None:
        self._node, self._setting, self._workers, self._options = node, setting, workers, options
        self.progress, self.next_first_rank = start, 0
        topology, streams = setting.topology, start.details.streams
        self._lone_rank = Topology(1, streams, topology.batch_size, "keep", topology.drop_last)
        self._history, self._done = start.on(self._lone_rank)
        with Session() as session:
            self._total = EpochPlan(by_index(node).length(session), self._history, self._lone_rank).schedule.steps(0)
        #: The number of rank 0's batch at the next step.
        self._step_start = self._done - options.first_rank
        first = self._done + (setting.rank - options.first_rank) % topology.world_size
        mine = tuple(batch % streams for batch in range(first, first + streams, topology.world_size))
        task = PlannedTask(setting, "planned", self._history, self._lone_rank, 0, mine, self._done)
        self._deliveries = workers.run(node, task)

    def _steps_left(self, rank: int) -> int:
        topology = self._setting.topology
        whole, rest = divmod(max(self._total - self._step_start, 0), topology.world_size)
        takes_rest = self._options.is_followed or topology.remainder == "pad"
        return whole + (rest > 0 if takes_rest else rank < rest and topology.remainder == "keep")

    @property
    def steps_left(self) -> int:
        return self._steps_left(self._setting.rank)

    def mention_remainder(self, once: Once) -> None:
        topology = self._setting.topology
        rest = (self._total - self._step_start) % topology.world_size
        if rest and not self._options.is_followed and not self._setting.rank and once.first(("last step", rest)):
            message = 'The last step has batches for %d of %d ranks: remainder="%s" %s.'
            effect = {"pad": "repeats rows on the others", "drop": "leaves it out", "keep": "ends the others before it"}
            logger.warning(message, rest, topology.world_size, topology.remainder, effect[topology.remainder])

    def take(self) -> Step | None:
        setting = self._setting
        if not self.steps_left:
            self.progress = self.progress.ended()
            return None
        mine = self._step_start + setting.rank
        self._step_start += setting.topology.world_size
        history = (*self._history, Stage(self._lone_rank, min(self._step_start, self._total)))
        delivery = next(self._deliveries) if self._done <= mine < self._total else None
        if is_last := not self._steps_left(0):
            deque(self._deliveries, maxlen=0)  # which lets the workers end
            if self._options.is_followed:
                self.next_first_rank = (self._total - self._step_start) % setting.topology.world_size
        self.progress = replace(self.progress, finished=is_last, history=history)
        if delivery:
            return Step(delivery.batch, BatchRows(delivery.report.rows, delivery.report.rows))
        if self._options.is_followed:
            return NO_STEP
        size = self._options.padding_size(setting.topology)
        self._deliveries = self._workers.run(self._node, PaddingTask(setting, "", size, 0))
        return Step(next(self._deliveries).batch, BatchRows(size, 0))

    def close(self, error: BaseException | None) -> None:
        self._deliveries.close()
