"""A pass whose steps the ranks agree on at run time, since no plan can know how many batches each has."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from hf_shardsafe.checkpoint import state
from hf_shardsafe.checkpoint.progress import Details, Progress, RankProgress
from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.errors import JobError, Once, warn
from hf_shardsafe.loading.barrier import Barrier, Decision, StepReport, Verdict, copies_positions
from hf_shardsafe.loading.planned import BatchRows, Step
from hf_shardsafe.loading.rebalancing import PADDING_TOLERATED, Referee, deal_out
from hf_shardsafe.loading.task import Delivery, PaddingTask, Setting, StreamTask, Workers
from hf_shardsafe.loading.workload import Workload
from hf_shardsafe.pipeline.batch import MakesBatches
from hf_shardsafe.pipeline.filter import judges_each_row
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.pipeline.streaming import Consumer, damaged_state, dump_position
from hf_shardsafe.plan.schedule import Topology
from hf_shardsafe.reader.context import Context, reading
from hf_shardsafe.storage.session import Session

logger = logging.getLogger("hf_shardsafe")

_ALL_HAVE_A_BATCH = Decision(Verdict())


def _continues(progress: Progress, topology: Topology, me: RankInfo) -> bool:
    """Whether the progress was saved on this topology, so that each worker can take up its own position."""
    texts = progress.ranks()
    workers_fit = all(text is None or RankProgress.workers_in(text) == topology.num_workers for text in texts)
    return progress.history[-1].topology == topology and len(texts) == me.world_size and workers_fit


def describe_start(progress: Progress, topology: Topology, me: RankInfo) -> str:
    """Where a pass begins, in words, which the ranks compare.

    After a change of topology it names the new one too, since each rank divides the unread rows by itself.
    """
    where = f"step {progress.steps_taken} of epoch {progress.epoch}"
    if not progress.history or _continues(progress, topology, me):
        return where
    return f"{where}, changing to {topology.num_workers} worker(s) and batches of {topology.batch_size}"


def check_can_continue(node: Node, progress: Progress, topology: Topology, me: RankInfo) -> None:
    """Raise if this rank cannot resume from `progress` on `topology`."""
    if not progress.history or progress.finished:
        return
    texts, continues = progress.ranks(), _continues(progress, topology, me)
    if not texts:
        raise damaged_state()
    if not continues and (obstacle := node.tied_to_topology()):
        saved = {**progress.history[-1].topology._asdict(), "world_size": len(texts)}
        fix = f"After {obstacle}, only the same topology can continue an epoch."
        raise state.refusal("the topology", saved, {**topology._asdict(), "world_size": me.world_size}, fix)
    if texts[me.rank] is None if continues else None in texts:
        held = [rank for rank, text in enumerate(texts) if text is not None]
        fix = "Without a process group, a state only holds its own rank. Pass the list of all ranks' states."
        raise state.refusal("the rank", held, me.rank if continues else "a new topology", fix)


def starting_point(node: Node, progress: Progress, topology: Topology, me: RankInfo) -> RankProgress:
    """A rank's positions before its next step: its first shares, its saved ones, or a new part of what is unread."""
    check_can_continue(node, progress, topology, me)
    texts, workers = [text or "" for text in progress.ranks()], topology.num_workers
    if progress.history and _continues(progress, topology, me):
        return RankProgress.load(texts[me.rank])
    with reading(progress.epoch, progress.details.shuffled_for) as context:
        if progress.history:
            positions = [position for text in texts for position in RankProgress.load(text).positions]
            return deal_out(node, context, positions, me.world_size, workers, workers)[me.rank]
        consumers = first_consumers(topology, me)
        return RankProgress(tuple(node.streamer.start(context, consumer) for consumer in consumers))


def first_consumers(topology: Topology, me: RankInfo) -> list[Consumer]:
    """A rank's workers as consumers. Of a split that the dataset holds itself, `topology` knows nothing."""
    rank, workers = me.rank % topology.world_size, topology.num_workers
    return [Consumer(rank, topology.world_size, worker, workers, topology.batch_size) for worker in range(workers)]


def _gives_batches(node: Node) -> bool:
    """Whether each of its rows is a batch of records."""
    while node.inputs and (node.maps_each_row or judges_each_row(node) or not node.handles_rows):
        node = node.inputs[0]
    return isinstance(node, MakesBatches) and node.rows_per_batch > 1


class _OwnBatches:
    """Gets a rank's batches from its workers, and keeps the positions after them in `progress`."""

    def __init__(self, node: Node, setting: Setting, workers: Workers) -> None:
        self._node, self._setting, self._workers = node, setting, workers
        self._running: Generator[Delivery, None, None] | None = None
        self.has_rebalanced = False

    def move_to(self, progress: RankProgress, *, is_rest: bool = True) -> None:
        self.close()
        self.progress, self.left_out, self._is_rest = progress, 0, is_rest
        self._exhausted = not any(progress.positions)

    def close(self) -> None:
        if self._running:
            self._running.close()
        self._running = None

    def next(self, *, step: int, may_move: bool) -> Delivery | None:
        if self._exhausted:
            return None
        if self._running is None:
            task = StreamTask(self._setting, self.progress.positions, self.progress.turn, self._is_rest)
            self._running = self._workers.run(self._node, task)
        for delivery in self._running:
            report, positions = delivery.report, list(self.progress.positions)
            before, positions[report.worker] = positions[report.worker], report.position
            turn = self.progress.turn if report.final else (report.worker + 1) % len(positions)
            self.progress = self.progress._replace(positions=tuple(positions), turn=turn)
            if report.unrepeatable and self.has_rebalanced:  # after a resume, a changed function is no sign
                self.progress = self.progress._replace(rows_must_stay=True)
            if not report.final:
                if may_move and self._is_good_to_pad_from(step, report.rows):
                    self.progress = self.progress._replace(pads_from=dump_position(before))
                return delivery
            self.left_out += report.rows
        self._running, self._exhausted = None, True
        return None

    def _is_good_to_pad_from(self, step: int, rows: int) -> bool:
        """Whether padding should begin where this batch did.

        Best is a worker's second batch: many rows follow it, and no long run that a filter drops comes before it.
        """
        topology = self._setting.topology
        return not self.progress.pads_from or (step <= topology.num_workers and rows == topology.batch_size)

    def next_padding(self, size: int) -> Delivery:
        if self._running is None:
            task = PaddingTask(self._setting, self.progress.pads_from, size, self.progress.padded)
            self._running = self._workers.run(self._node, task)
        self.progress = self.progress._replace(padded=self.progress.padded + 1)
        return next(self._running)


class AgreedSteps:
    """Meets the other ranks before each step. Where one has no batch, a `Referee` decides what all of them do."""

    def __init__(
        self,
        workload: Workload,
        setting: Setting,
        start: Progress,
        workers: Workers,
        barrier: Barrier,
        once: Once,
        evaluating: bool,
    ) -> None:
        self._workload, self._topology, self.progress = workload, setting.topology, start
        self._barrier, self._once, self._me = barrier, once, workload.whole_split
        # A repeated row counts twice in a metric, so an evaluation pads as late and as little as it can.
        self._evaluating = evaluating
        self._padding_size = 1 if evaluating and not self._topology.drop_last else self._topology.batch_size
        self._context = Context(Session(), (start.epoch,), ranks=setting.shuffled_for, visit=(start.epoch,))
        self._own, self._has_begun = _OwnBatches(workload.node, setting, workers), False
        self._obstacle = workload.node.tied_to_topology()
        self._last_steps: deque[Progress] = deque(maxlen=2)

    def take(self) -> Step | None:
        if not self._has_begun:  # only now, so that `close` tells the others if it fails
            start = starting_point(self._workload.node, self.progress, self._topology, self._me)
            self._own.move_to(start, is_rest=not self.progress.is_fresh)
            self._has_begun = True
        delivery, report, verdict, details = self._agree()
        if self._stops(verdict, report, details):
            return None
        if self._workload.remainder == "keep":
            self._barrier.go_on_without(verdict.exhausted)
        elif verdict.exhausted:
            details = details._replace(repeated=details.repeated + verdict.exhausted * self._padding_size)
        given = delivery or self._own.next_padding(self._padding_size)
        stepped = self.progress.stepped(self._topology)
        self.progress = replace(stepped, details=details, ranks=partial(self._barrier.ranks_at, report))
        self._last_steps.append(self.progress)
        return Step(given.batch, BatchRows(given.report.rows, report.rows))

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):  # its message may hold anything, and this rank prints it anyway
            self._barrier.leave("failed", type(error).__name__)
        elif error:
            self._barrier.leave("left")
        self._own.close()
        self._context.session.close()

    def _agree(self) -> tuple[Delivery | None, StepReport, Verdict, Details]:
        """Meet until no more rows change hands. A rank that has a batch for this step keeps it meanwhile."""
        own, step, details = self._own, self.progress.steps_taken, self.progress.details
        delivery: Delivery | None = None
        rounds: list[int] = []
        while True:
            delivery = delivery or own.next(step=step, may_move=not self._obstacle)
            if delivery:
                report = StepReport(step, own.progress, delivery.report.rows, own.left_out)
            else:  # if the step is taken all the same, it is with padding
                report = StepReport(step, own.progress._replace(padded=own.progress.padded + 1), 0, own.left_out)
            verdict, moved = self._barrier.exchange(report, partial(self._decide, rounds))
            if moved is None:
                return delivery, report, verdict, details
            rounds.append(verdict.exhausted)
            own.move_to(moved)
            own.has_rebalanced = True
            if self._workload.channel:  # among one rank's workers, it concerns no other rank's state
                details = details._replace(redistributions=details.redistributions + 1)

    def _decide(self, rounds: list[int], exhausted: int, reports: Callable[[], Mapping[int, StepReport]]) -> Decision:
        if not exhausted:
            return _ALL_HAVE_A_BATCH
        rows_to_spare = PADDING_TOLERATED * self.progress.rows_delivered - self.progress.details.repeated
        referee = Referee(
            node=self._workload.node,
            context=self._context,
            topology=self._topology,
            may_move=not self._obstacle,
            present=self._barrier.present,
            rows_to_spare=0 if self._evaluating else rows_to_spare,
            earlier_rounds=rounds,
        )
        return referee.decide(exhausted, reports)

    def _stops(self, verdict: Verdict, report: StepReport, details: Details) -> bool:
        """Whether the pass ends here for this rank. If so, it signs off."""
        if verdict.outcome == "failed":
            raise JobError(
                f"Rank {verdict.rank} failed with {verdict.cause} while loading a batch. Its own log has the cause."
            )
        if verdict.outcome == "left":
            self._barrier.leave("left")
            warn(
                f"Rank {verdict.rank} left the loop after {report.step} steps, so this rank stops too. "
                "The epoch is not complete."
            )
            return True
        if self._obstacle and 0 < verdict.exhausted < self._barrier.present:
            self._mention_stuck(self._obstacle)
        if verdict.outcome == "end":
            self._finish("finished", details)
            self._log_ending(self.progress, verdict)
        elif self._workload.remainder == "keep" and report.exhausted:
            self._finish("exhausted", details)
            warn(
                f'Rank {self._me.rank} ends first, after {report.step} steps: remainder="keep" leaves ranks uneven.'
                + (f" drop_last has left out {report.left_out} of its rows." if report.left_out else "")
            )
        return self.progress.finished

    def _finish(self, how: Literal["finished", "exhausted"], details: Details) -> None:
        # A framework that fetches ahead may still save the last steps once their keys have left the store.
        if copies_positions(self._me):
            for progress in self._last_steps:
                with suppress(JobError):  # a replica may be far behind
                    progress.ranks()
        self._barrier.leave(how)
        self.progress = replace(self.progress.ended(), details=details)

    def _mention_stuck(self, obstacle: str) -> None:
        effect = {
            "pad": "it repeats rows until the last rank is done, however many that takes",
            "drop": "the epoch ends there, and all that the others have not read is lost",
            "keep": "it ends there, long before the others perhaps",
        }[self._workload.remainder]
        if not self._me.rank:
            self._once.warn("stuck", f"A rank has run out, and cannot take over rows after {obstacle}. So {effect}.")

    def _log_ending(self, progress: Progress, verdict: Verdict) -> None:
        effects, rows = [], "batches" if _gives_batches(self._workload.node) else "rows"
        if progress.details.repeated:
            effects.append(f"repeated {progress.details.repeated} {rows}")
        if verdict.dropped:
            effects.append(f"left out {verdict.dropped} {rows}")
        if verdict.unread:
            effects.append(f"left about {verdict.unread} more unread")
        if effects and not self._me.rank:
            causes = f'remainder="{self._workload.remainder}"' + (" and drop_last" * self._topology.drop_last)
            logger.warning("In epoch %d, %s %s.", progress.epoch, causes, " and ".join(effects))
        if progress.details.redistributions and not self._me.rank:
            self._log_rereading(progress)

    def _log_rereading(self, progress: Progress) -> None:
        message = "In epoch %d, unread rows changed hands %d time(s). Each time, %s read again."
        if any(source.is_compressed for source in sources_of(self._workload.node)):
            level, what = logging.WARNING, "the compressed shards that were open were, from their last restart point,"
        else:
            level, what = logging.INFO, "the workers' buffers were"
        logger.log(level, message, progress.epoch, progress.details.redistributions, what)
