"""A pass whose steps follow from the dataset's length, so that the ranks need not talk."""

from __future__ import annotations

import logging
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

from hf_shardsafe.errors import Once
from hf_shardsafe.loading.progress import Progress
from hf_shardsafe.loading.task import PLANS, Task, Workers
from hf_shardsafe.pipeline.indexed import by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.plan.schedule import Remainder, Schedule
from hf_shardsafe.storage.session import Session

logger = logging.getLogger("hf_shardsafe")


class BatchRows(NamedTuple):
    """A batch's size, and how many of its first rows are not padding."""

    rows: int = 0
    records: int = 0


class LoaderStep(NamedTuple):
    """A batch, and the progress once it is handed out."""

    progress: Progress
    batch: object
    rows: BatchRows


#: Returns the progress at the end of the epoch, or None if another rank cut it short.
Pass = Generator[LoaderStep, None, Progress | None]


def log_remainder(once: Once, total: int, world_size: int, remainder: Remainder) -> None:
    if (extra := total % world_size) and once.first(("remainder", total, world_size)):
        effect = {
            "pad": f"repeats {world_size - extra}",
            "drop": f"leaves out {extra}",
            "keep": f"gives {extra} of the ranks one more",
        }[remainder]
        message = '%d records do not divide among %d ranks: remainder="%s" %s in each epoch.'
        logger.warning(message, total, world_size, remainder, effect)


def planned_pass(node: Node, task: Task, progress: Progress, workers: Workers, once: Once) -> Pass:
    topology = task.topology
    history, done = progress.on(topology)
    with Session() as session:
        schedule: Schedule = PLANS[task.order](by_index(node).length(session), history, topology).schedule
    if not task.rank:
        log_remainder(once, schedule.total, topology.world_size, topology.remainder)
    steps, most = schedule.steps(task.rank), schedule.steps(0)
    if schedule.steps(topology.world_size - 1) != most:
        once.warn("keep", f'remainder="keep" cannot give every rank {most} steps here, so some take one fewer.')
    if done < steps:
        task = task._replace(history=history, done=done, turn=done % topology.num_workers)
        with closing(workers.run(node, task)) as deliveries:
            for step, delivery in enumerate(deliveries, done + 1):
                progress = progress.stepped(topology, finished=step == most)
                if step == steps:  # a loop that counts up to `len` never asks again, which would leave the workers idle
                    next(deliveries, None)
                rows = delivery.report.rows
                padding = step == steps and schedule.is_padded(task.rank)
                yield LoaderStep(progress, delivery.batch, BatchRows(rows, rows - padding))
    return progress.stepped(topology, finished=True) if done <= steps < most else progress.ended()
