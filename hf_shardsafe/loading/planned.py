"""A pass whose steps follow from the dataset's length, so that the ranks need not talk."""

from __future__ import annotations

import logging
from collections.abc import Generator
from typing import NamedTuple, Protocol

from hf_shardsafe.checkpoint.progress import Progress
from hf_shardsafe.errors import Once
from hf_shardsafe.loading.task import PLANS, Delivery, Order, PlannedTask, Setting, Workers
from hf_shardsafe.pipeline.indexed import by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.plan.schedule import Remainder, Schedule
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


class Steps(Protocol):
    """The policy of one pass: it decides whether there is a further step, and gets this rank's batch for it."""

    #: Where the epoch stands after the steps so far. It stays unfinished if another rank cuts the pass short.
    progress: Progress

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

    def __init__(self, node: Node, setting: Setting, order: Order, start: Progress, workers: Workers) -> None:
        self._setting, self.progress = setting, start
        history, self._done = start.on(setting.topology)
        with Session() as session:
            self._schedule: Schedule = PLANS[order](by_index(node).length(session), history, setting.topology).schedule
        self._steps, self._most = self._schedule.steps(setting.rank), self._schedule.steps(0)
        task = PlannedTask(setting, order, history, self._done)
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
