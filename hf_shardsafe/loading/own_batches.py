"""A rank's side of an agreed pass: getting batches from its workers, and knowing where its streams stand."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator

from hf_shardsafe.checkpoint.progress import RankProgress
from hf_shardsafe.loading.task import Delivery, PaddingTask, Setting, StreamTask, Workers
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import dump_position


class OwnBatches:
    """A batch is first looked at, and only moves `progress` on once it is accepted.

    When unread rows change hands, a stream whose position stays keeps its buffers and the batches made ahead.
    """

    def __init__(self, node: Node, setting: Setting, workers: Workers, *, must_keep_up: bool) -> None:
        """`must_keep_up` says that the streams have others to keep up with, and so take over rows to do so."""
        self._node, self._setting, self._workers = node, setting, workers
        self._rows_may_move = not node.tied_to_topology()
        self._may_be_cut = must_keep_up and not node.is_endless
        self.progress = RankProgress((None,) * setting.topology.num_workers)
        self._arrived: list[deque[Delivery]] = [deque() for _ in self.progress.positions]
        #: For each stream that has ended, the rows that `drop_last` left out.
        self._ended: dict[int, int] = {}
        self._running: Generator[Delivery, None, None] | None = None
        self._padding: Generator[Delivery, None, None] | None = None
        self._is_rest = self._has_rebalanced = self._is_paused = False

    @property
    def left_out(self) -> int:
        return sum(self._ended.values())

    def begin_at(self, progress: RankProgress, *, is_rest: bool) -> None:
        self.progress, self._is_rest = progress, is_rest

    def move_to(self, progress: RankProgress) -> None:
        """Take up the positions that rebalancing has given this rank."""
        pairs = enumerate(zip(self.progress.positions, progress.positions, strict=True))
        changed = [stream for stream, (old, new) in pairs if old != new]
        if self._padding:
            self.close()
        if changed and self._running:
            self._workers.pause()
            for delivery in self._running:
                self._arrived[delivery.report.stream].append(delivery)
            self._running, self._is_paused = None, True
        for stream in changed:
            self._arrived[stream].clear()
            self._ended.pop(stream, None)
        self.progress, self._is_rest, self._has_rebalanced = progress, True, True

    def _deliveries(self) -> Generator[Delivery, None, None]:
        if self._running is None:
            positions = [None if n in self._ended else one for n, one in enumerate(self.progress.positions)]
            for stream, arrived in enumerate(self._arrived):
                if arrived:
                    positions[stream] = None if arrived[-1].report.final else arrived[-1].report.position
            held = tuple(map(len, self._arrived))
            task = StreamTask(
                self._setting, tuple(positions), self.progress.turn, held, self._is_rest, self._may_be_cut
            )
            self._running, self._is_paused = self._workers.run(self._node, task), False
        return self._running

    def next_of(self, stream: int) -> Delivery | None:
        """The stream's next batch, or its final report. None if it is known to have nothing left."""
        if stream in self._ended or self.progress.positions[stream] is None:
            return None
        while not self._arrived[stream]:
            delivery = next(self._deliveries())
            self._arrived[delivery.report.stream].append(delivery)
        return self._arrived[stream][0]

    def next_of_any(self, step: int) -> Delivery | None:
        """The next batch of the first stream, from the one whose turn it is, that has one."""
        count, turn = len(self.progress.positions), self.progress.turn
        for stream in range(turn, turn + count):
            if (delivery := self.next_of(stream % count)) and not delivery.report.final:
                return delivery
            if delivery:
                self.accept(delivery, step)
        self.let_workers_finish()
        return None

    def after(self, delivery: Delivery, step: int) -> RankProgress:
        """What `progress` becomes if the delivery is accepted."""
        report, progress = delivery.report, self.progress
        positions = list(progress.positions)
        before, positions[report.stream] = positions[report.stream], report.position
        progress = progress._replace(positions=tuple(positions))
        if report.unrepeatable and self._has_rebalanced:  # after a resume, a changed function is no sign
            progress = progress._replace(rows_must_stay=True)
        if report.final:
            return progress
        if self._rows_may_move and self._is_good_to_pad_from(step, report.rows):
            progress = progress._replace(pads_from=dump_position(before))
        return progress._replace(turn=(report.stream + 1) % len(positions))

    def _is_good_to_pad_from(self, step: int, rows: int) -> bool:
        """Whether padding should begin where this batch did.

        Best is a stream's second batch: many rows follow it, and no long run that a filter drops comes before it.
        """
        topology = self._setting.topology
        return not self.progress.pads_from or (step <= topology.num_workers and rows == topology.batch_size)

    def accept(self, delivery: Delivery, step: int) -> None:
        self.progress = self.after(delivery, step)
        self._arrived[delivery.report.stream].popleft()
        if delivery.report.final:
            self._ended[delivery.report.stream] = delivery.report.rows

    def let_workers_finish(self) -> None:
        """Run the workers to their end once no batch is left, since only then do they report skipped records."""
        if self._running or self._is_paused:
            deque(self._deliveries(), maxlen=0)
        self._running = None

    def next_padding(self, size: int) -> Delivery:
        if self._padding is None:
            self.close()
            task = PaddingTask(self._setting, self.progress.pads_from, size, self.progress.padded)
            self._padding = self._workers.run(self._node, task)
        self.progress = self.progress._replace(padded=self.progress.padded + 1)
        return next(self._padding)

    def close(self) -> None:
        for running in filter(None, (self._running, self._padding)):
            running.close()
        self._running = self._padding = None
