"""What a rank's workers are told to read, and the reading itself."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal, NamedTuple, Protocol

from hf_shardsafe.errors import JobError, ShardSafeError
from hf_shardsafe.pipeline.chunks import chunked
from hf_shardsafe.pipeline.in_flight import found_unrepeatable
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
class Setting(NamedTuple):
    """What all the tasks of one rank's pass have in common. `shuffled_for` is as in a progress's `Details`."""

    epoch: int
    shuffled_for: int
    rank: int
    topology: Topology


class WorkerReport(NamedTuple):
    """Comes with each batch: which worker made it, of how many rows, and what that worker has left.

    The last report of a `StreamTask` is `final` and has no batch. Its `rows` are those that `drop_last` left out.
    """

    worker: int
    rows: int
    position: Position | None = None
    final: bool = False
    #: Whether a step has given other rows when it was run again.
    unrepeatable: bool = False


Batches = Iterator[tuple[WorkerReport, list[Row]]]


@storable
class PlannedTask(NamedTuple):
    """Read a rank's part of a planned epoch: what is left after `history`, less the first `done` steps."""

    setting: Setting
    order: Order
    history: tuple[Stage, ...]
    done: int

    def batches(self, node: Node, context: Context, process: int, present: Present) -> Batches:
        rank, topology = self.setting.rank, self.setting.topology
        worker = (process + self.done) % topology.num_workers
        plan = PLANS[self.order](by_index(node).length(context.session), self.history, topology)
        rows = present(by_index(node).read(context, plan.reads(rank, worker, self.done)))
        for size in plan.schedule.batch_sizes(rank, worker, self.done):
            if len(batch := list(islice(rows, size))) < size:
                raise ShardSafeError("The dataset ended before its planned length. Run `hf-shardsafe verify`.")
            yield WorkerReport(worker, size), batch


@storable
class StreamTask(NamedTuple):
    """Stream each worker's position to its end. `turn` is the worker whose batch comes first."""

    setting: Setting
    positions: tuple[Position | None, ...]
    turn: int
    #: Whether the positions are what a resume or rebalancing has left, and not whole shares.
    is_rest: bool

    def batches(self, node: Node, context: Context, process: int, present: Present) -> Batches:
        topology = self.setting.topology
        worker = (process + self.turn) % topology.num_workers
        position, left_out = self.positions[worker], 0
        stream = node.streamer.resume(context, position)
        for batch in chunked(present(stream.rows), topology.batch_size):
            if len(batch) < topology.batch_size and topology.drop_last:
                left_out = len(batch)  # they stay unread, so that rebalancing can unite them with others
                break
            position = stream.position()
            yield WorkerReport(worker, len(batch), position, unrepeatable=found_unrepeatable(context)), batch
        position = position if left_out else stream.position()
        yield WorkerReport(worker, left_out, position, final=True, unrepeatable=found_unrepeatable(context)), []


@storable
class PaddingTask(NamedTuple):
    """Repeat rows without end, in batches of `size`. They begin at `pads_from`, less the first `done` batches."""

    setting: Setting
    pads_from: str
    size: int
    done: int

    def batches(self, node: Node, context: Context, process: int, present: Present) -> Batches:
        if process == 0:
            rows = islice(self._rows(node, context), self.done * self.size, None)
            yield from ((WorkerReport(0, self.size), batch) for batch in chunked(present(rows), self.size))

    def _places(self, node: Node, context: Context) -> Iterator[Position | None]:
        if self.pads_from:
            yield load_position(self.pads_from)
        yield node.streamer.start(context, Consumer(self.setting.rank, self.setting.topology.world_size))
        yield node.streamer.start(context, Consumer())

    def _rows(self, node: Node, context: Context) -> Iterator[Row]:
        """Over and over, the rows from the first place that has any."""
        context = replace(context, error_budget=ErrorBudget(quiet=True))
        for position in self._places(node, context):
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


Task = PlannedTask | StreamTask | PaddingTask


@closed_at_exit
def read_task(node: Node, task: Task, process: int, present: Present) -> Batches:
    """The batches of a task that the worker process with the number `process` makes."""
    is_rest = isinstance(task, StreamTask) and task.is_rest
    with reading(task.setting.epoch, task.setting.shuffled_for, is_rest=is_rest) as context:
        yield from task.batches(node, context, process, present)


class Delivery(NamedTuple):
    """A collated batch, as it reaches the rank's main process."""

    report: WorkerReport
    batch: object


class Workers(Protocol):
    """The processes that read for one rank. They do one task at a time."""

    def run(self, node: Node, task: Task) -> Generator[Delivery, None, None]:
        """Every worker's `read_task`, with the rows collated, taken from the workers in turn."""

    def rest(self) -> None:
        """Say that the pass is over, so that workers which are not persistent can end."""
