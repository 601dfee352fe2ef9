"""What a rank's workers are told to read, and the reading itself.

A task has a number of streams, which give their batches in turn. Without `num_streams`, each worker has one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Literal, NamedTuple, Protocol

from hf_shardsafe.errors import JobError, ShardSafeError
from hf_shardsafe.pipeline.batch import records_per_row
from hf_shardsafe.pipeline.chunks import chunked
from hf_shardsafe.pipeline.in_flight import found_unrepeatable
from hf_shardsafe.pipeline.indexed import by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.pipeline.streaming import Consumer, Position, Row, load_position, storable
from hf_shardsafe.plan.schedule import EpochPlan, GlobalPlan, Stage, Topology
from hf_shardsafe.reader.context import Context, reading
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.recent import RecentBytes
from hf_shardsafe.storage.stopping import closed_at_exit

Order = Literal["planned", "global", "agreed"]
PLANS: dict[str, type[EpochPlan] | type[GlobalPlan]] = {"planned": EpochPlan, "global": GlobalPlan}
#: Puts rows into the dataset's output format.
Present = Callable[[Iterator[Row]], Iterator[Row]]

#: With more than this many times its recent bytes still to read, a worker keeps none.
_ROOMS_LEFT = 16

storable(Topology)
storable(Stage)


@storable
class Setting(NamedTuple):
    """What all the tasks of one rank's pass have in common. `shuffled_for` is as in a progress's `Details`.

    The `num_workers` of `topology` is the number of the rank's streams, and `processes` read them.
    """

    epoch: int
    shuffled_for: int
    rank: int
    topology: Topology
    processes: int


class WorkerReport(NamedTuple):
    """Comes with each batch: which stream it is from, how many rows it has, and what that stream has left.

    The last report of a stream in a `StreamTask` is `final` and has no batch. Its `rows` are those that `drop_last`
    left out.
    """

    stream: int
    rows: int
    position: Position | None = None
    final: bool = False
    #: Whether a step has given other rows when it was run again.
    unrepeatable: bool = False


Batches = Iterator[tuple[WorkerReport, list[Row]]]


@storable
class PlannedTask(NamedTuple):
    """Read a part of the plan for `topology` after `history`: the `workers` of its `rank`, less `done` steps."""

    setting: Setting
    order: Order
    history: tuple[Stage, ...]
    topology: Topology
    rank: int
    workers: tuple[int, ...]
    done: int

    def batches(self, node: Node, context: Context, stream: int, present: Present) -> Batches:
        length, worker = by_index(node).length(context.session), self.workers[stream]
        plan = context.session.once("plan", lambda: PLANS[self.order](length, self.history, self.topology))
        rows = present(by_index(node).read(context, plan.reads(self.rank, worker, self.done)))
        for size in plan.schedule.batch_sizes(self.rank, worker, self.done):
            if len(batch := list(islice(rows, size))) < size:
                raise ShardSafeError("The dataset ended before its planned length. Run `hf-shardsafe verify`.")
            yield WorkerReport(stream, size), batch


@storable
class StreamTask(NamedTuple):
    """Stream each of the positions to its end. `turn` is the stream whose batch comes first."""

    setting: Setting
    positions: tuple[Position | None, ...]
    turn: int
    #: For each stream, how many batches before its position the rank still holds. It passes so many turns.
    held: tuple[int, ...]
    #: Whether the positions are what a resume or rebalancing has left, and not whole shares.
    is_rest: bool
    #: Whether rebalancing may come to divide them again.
    may_be_cut: bool

    def batches(self, node: Node, context: Context, stream: int, present: Present) -> Batches:
        topology, position, left_out = self.setting.topology, self.positions[stream], 0
        if position is None:
            return
        below = node.streamer.stream(context, position)
        for batch in chunked(present(below.rows), topology.batch_size):
            if len(batch) < topology.batch_size and topology.drop_last:
                left_out = len(batch)  # they stay unread, so that rebalancing can unite them with others
                break
            position = below.position()
            yield WorkerReport(stream, len(batch), position, unrepeatable=found_unrepeatable(context)), batch
        position = position if left_out else below.position()
        yield WorkerReport(stream, left_out, position, final=True, unrepeatable=found_unrepeatable(context)), []


@storable
class PaddingTask(NamedTuple):
    """Repeat rows without end, in batches of `size`. They begin at `pads_from`, less the first `done` batches."""

    setting: Setting
    pads_from: str
    size: int
    done: int

    def batches(self, node: Node, context: Context, stream: int, present: Present) -> Batches:
        if stream == 0:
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


class _OpenStream(NamedTuple):
    batches: Batches
    #: Where it stands, once it has given a batch of a `StreamTask`.
    position: Position | None = None


class _Reading(NamedTuple):
    """What a process has open."""

    setting: Setting
    context: Context
    streams: dict[int, _OpenStream]
    cleanup: ExitStack

    @classmethod
    def begin(cls, setting: Setting) -> _Reading:
        cleanup, streams = ExitStack(), dict[int, _OpenStream]()
        context = cleanup.enter_context(reading(setting.epoch, setting.shuffled_for))
        cleanup.callback(streams.clear)
        # Its own budget, since only the last of its tasks knows how to judge that.
        return cls(setting, replace(context, error_budget=ErrorBudget()), streams, cleanup)


class Worker:
    """Does one process's part of each task: of P processes, number p has the streams p, p + P, p + 2P and so on.

    The rank takes one item from each process in turn. So where a process has nothing for its turn, it gives None.
    After a task that was paused, the next goes on with those streams that still stand where it needs them.
    """

    def __init__(self, node: Node, present: Present) -> None:
        self._node, self._present = node, present
        self._paused: _Reading | None = None

    @closed_at_exit
    def read(
        self, task: Task, process: int, must_pause: Callable[[], bool]
    ) -> Iterator[tuple[WorkerReport, list[Row]] | None]:
        if self._paused and (self._paused.setting != task.setting or not isinstance(task, StreamTask)):
            self.close()
        _, context, streams, cleanup = current = self._paused or _Reading.begin(task.setting)
        self._paused = None
        try:
            self._open(task, process, context, streams)
            turns = _turns(task, process)
            while streams:
                if must_pause():
                    self._paused = current
                    return
                number, item = next(turns), None
                if number in streams:
                    item = next(streams[number].batches, None)
                    if item is None or item[0].final:
                        del streams[number]
                    else:
                        streams[number] = _OpenStream(streams[number].batches, item[0].position)
                if item or streams:
                    yield item
            # What is left of a share may be too little to judge an error rate by.
            context.error_budget.finish(judge=not (isinstance(task, StreamTask) and task.is_rest))
        finally:
            if self._paused is not current:
                cleanup.close()

    def _open(self, task: Task, process: int, context: Context, streams: dict[int, _OpenStream]) -> None:
        mine = range(process, task.setting.topology.num_workers, task.setting.processes)
        if isinstance(task, StreamTask) and task.may_be_cut and not context.session.recent:
            context.session.recent = _recent_bytes(self._node, context, [task.positions[number] for number in mine])
        context = context.shared_by(len(mine))
        for number in mine:
            wanted = task.positions[number] if isinstance(task, StreamTask) else None
            if wanted is None or number not in streams or streams[number].position != wanted:
                streams[number] = _OpenStream(task.batches(self._node, context, number, self._present))

    def close(self) -> None:
        """Let go of the streams of a paused task."""
        if self._paused:
            self._paused.cleanup.close()
        self._paused = None


def _recent_bytes(node: Node, context: Context, positions: list[Position | None]) -> RecentBytes | None:
    """Room for what a worker has read last, once it has so little left that reading that again would matter.

    It is a quarter of `buffer_bytes`. These are mostly the very bytes that the readers hold in any case.
    """
    sources = sources_of(node)
    room = min((source.limits.buffer_bytes for source in sources), default=0) // 4
    row_bytes = max((source.row_bytes for source in sources), default=0) * records_per_row(node)
    is_near_the_end = node.streamer.total_unread(context, positions) * row_bytes < _ROOMS_LEFT * room
    return RecentBytes(room) if is_near_the_end else None


def _turns(task: Task, process: int) -> Iterator[int]:
    """The stream that a process serves at each of its turns, or a number that is no stream's."""
    processes, streams = task.setting.processes, task.setting.topology.num_workers
    turn, to_pass = 0, Counter[int]()
    if isinstance(task, StreamTask):
        turn = task.turn - task.turn % processes  # the rank always begins with process 0
        to_pass = Counter(dict(enumerate(task.held))) + Counter(range(turn, task.turn))
    while True:
        to_pass[turn + process] -= 1
        yield turn + process if to_pass[turn + process] < 0 else -1
        turn = turn + processes if turn + processes < streams else 0


class Delivery(NamedTuple):
    """A collated batch, as it reaches the rank's main process."""

    report: WorkerReport
    batch: object


class Workers(Protocol):
    """The processes that read for one rank. They do one task at a time."""

    def run(self, node: Node, task: Task) -> Generator[Delivery, None, None]:
        """The batches that `Worker.read` gives in each process, collated, and taken from the processes in turn."""

    def pause(self) -> None:
        """Make the running task end after the batches that are under way, and keep its streams open."""

    def rest(self) -> None:
        """Say that the pass is over, so that workers which are not persistent can end."""
