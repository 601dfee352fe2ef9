"""What a rank's workers are told to read, and the reading itself."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal, NamedTuple, Protocol

from hf_shardsafe.errors import JobError, ShardSafeError
from hf_shardsafe.pipeline.checksum import found_unrepeatable
from hf_shardsafe.pipeline.chunks import chunked
from hf_shardsafe.pipeline.indexed import by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Consumer, Position, Row, load_position, storable
from hf_shardsafe.plan.schedule import EpochPlan, GlobalPlan, Stage, Topology
from hf_shardsafe.reader.context import Context, reading
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.stopping import closed_at_exit

Order = Literal["planned", "global", "agreed"]
PLANS: dict[str, type[EpochPlan] | type[GlobalPlan]] = {"planned": EpochPlan, "global": GlobalPlan}
#: Puts rows into the dataset's output format.
Present = Callable[[Iterator[Row]], Iterator[Row]]

storable(Topology)
storable(Stage)


@storable
class Task(NamedTuple):
    """One rank's reading. `turn` is the worker whose batch comes first.

    A planned order starts after `history` and `done` further steps. An agreed one starts at `positions`, or with
    `padding`, repeats rows without end, from that number of batches on, counted from `pads_from`.
    """

    order: Order
    epoch: int
    shuffled_for: int
    rank: int
    topology: Topology
    turn: int = 0
    history: tuple[Stage, ...] = ()
    done: int = 0
    positions: tuple[Position | None, ...] = ()
    padding: int | None = None
    pads_from: str = ""
    padding_size: int = 0
    #: Whether the positions are what a resume or rebalancing has left, and not whole shares.
    is_rest: bool = False


class WorkerReport(NamedTuple):
    """Comes with each batch: who made it, of how many rows, and what that worker has left.

    In an agreed order a worker's last report is `final` and has no batch. Its `rows` are those that `drop_last` left.
    """

    worker: int
    rows: int
    position: Position | None = None
    final: bool = False
    #: Whether a step has given other rows when it was run again.
    unrepeatable: bool = False


class Delivery(NamedTuple):
    report: WorkerReport
    batch: object


class Workers(Protocol):
    """The processes that read for one rank. They do one task at a time."""

    def run(self, node: Node, task: Task) -> Generator[Delivery, None, None]:
        """Every worker's `read_task`, with the rows collated, taken from the workers in turn."""

    def rest(self) -> None:
        """The epoch is over."""


@closed_at_exit
def read_task(node: Node, task: Task, process: int, present: Present) -> Iterator[tuple[WorkerReport, list[Row]]]:
    """What the worker process with the number `process` reads."""
    worker = (process + task.turn) % task.topology.num_workers
    with reading(task.epoch, task.shuffled_for, is_rest=task.is_rest) as context:
        if task.order != "agreed":
            yield from _planned(node, context, task, worker, present)
        elif task.padding is None:
            yield from _streamed(node, context, task, worker, present)
        elif worker == 0:
            size = task.padding_size
            rows = islice(_padding_rows(node, context, task), task.padding * size, None)
            yield from ((WorkerReport(worker, size), batch) for batch in chunked(present(rows), size))


def _planned(
    node: Node, context: Context, task: Task, worker: int, present: Present
) -> Iterator[tuple[WorkerReport, list[Row]]]:
    plan = PLANS[task.order](by_index(node).length(context.session), task.history, task.topology)
    rows = present(by_index(node).read(context, plan.reads(task.rank, worker, task.done)))
    for size in plan.schedule.batch_sizes(task.rank, worker, task.done):
        if len(batch := list(islice(rows, size))) < size:
            raise ShardSafeError("The dataset ended before its planned length. Run `hf-shardsafe verify`.")
        yield WorkerReport(worker, size), batch


def _streamed(
    node: Node, context: Context, task: Task, worker: int, present: Present
) -> Iterator[tuple[WorkerReport, list[Row]]]:
    position, size = task.positions[worker], task.topology.batch_size
    stream = node.streamer.resume(context, position)
    for batch in chunked(present(stream.rows), size):
        if len(batch) < size and task.topology.drop_last:
            # These rows stay unread, so that rebalancing can unite them with those of other workers.
            yield WorkerReport(worker, len(batch), position, final=True, unrepeatable=found_unrepeatable(context)), []
            return
        position = stream.position()
        yield WorkerReport(worker, len(batch), position, unrepeatable=found_unrepeatable(context)), batch
    yield WorkerReport(worker, 0, stream.position(), final=True, unrepeatable=found_unrepeatable(context)), []


def _places_to_pad_from(node: Node, context: Context, task: Task) -> Iterator[Position | None]:
    if task.pads_from:
        yield load_position(task.pads_from)
    yield node.streamer.start(context, Consumer(task.rank, task.topology.world_size))
    yield node.streamer.start(context, Consumer())


def _padding_rows(node: Node, context: Context, task: Task) -> Iterator[Row]:
    """Over and over, the rows from the first place that has any."""
    context = replace(context, error_budget=ErrorBudget(quiet=True))
    for position in _places_to_pad_from(node, context, task):
        has_rows = True
        while has_rows:
            has_rows = False
            for row in node.streamer.resume(context, position).rows:
                has_rows = True
                yield row
    raise JobError(
        "This rank has no record to pad with. Either its filter is not repeatable, or the dataset was split "
        "before a step that counts rows, so that it cannot borrow one. Give the loader the whole dataset, or use "
        'remainder="drop".'
    )
