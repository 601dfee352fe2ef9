"""A pass whose steps the ranks agree on at run time, since no plan can know how many batches each has."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.errors import JobError, Once, warn
from hf_shardsafe.loading import state
from hf_shardsafe.loading.barrier import Barrier, Decision, StepReport, Verdict, copies_positions
from hf_shardsafe.loading.planned import BatchRows, LoaderStep, Pass
from hf_shardsafe.loading.progress import Progress, RankProgress
from hf_shardsafe.loading.rebalancing import PADDING_TOLERATED, Referee, deal_out
from hf_shardsafe.loading.task import Delivery, Task, Workers
from hf_shardsafe.loading.workload import Workload
from hf_shardsafe.pipeline.batch import MakesBatches
from hf_shardsafe.pipeline.filter import judges_each_row
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.pipeline.streaming import Consumer, damaged_state, dump_position
from hf_shardsafe.plan.schedule import Stage, Topology
from hf_shardsafe.reader.context import Context, reading

logger = logging.getLogger("hf_shardsafe")

_ALL_HAVE_A_BATCH = Decision(Verdict())


def why_rows_stay(node: Node, progress: Progress) -> str:
    """What keeps unread rows from changing hands, if anything."""
    return "a state of version 1" if progress.details.rules == 1 else node.tied_to_topology()


def _continues(progress: Progress, topology: Topology, me: RankInfo) -> bool:
    """Whether each worker can take up one saved position as it is."""
    texts = progress.ranks()
    workers_fit = all(text is None or RankProgress.workers_in(text) == topology.num_workers for text in texts)
    return progress.history[-1].topology == topology and len(texts) == me.world_size and workers_fit


def describe_start(progress: Progress, topology: Topology, me: RankInfo) -> str:
    """All ranks of a pass must say the same. Rows are only dealt out alike by ranks with one topology."""
    where = f"step {progress.steps_taken} of epoch {progress.epoch}"
    if not progress.history or _continues(progress, topology, me):
        return where
    return f"{where}, changing to {topology.num_workers} worker(s) and batches of {topology.batch_size}"


def check_can_continue(node: Node, progress: Progress, topology: Topology, me: RankInfo) -> None:
    if not progress.history or progress.finished:
        return
    texts, continues = progress.ranks(), _continues(progress, topology, me)
    if not texts:
        raise damaged_state()
    if not continues and (obstacle := why_rows_stay(node, progress)):
        saved = {**progress.history[-1].topology._asdict(), "world_size": len(texts)}
        fix = f"After {obstacle}, only the same topology can continue an epoch."
        raise state.refusal("the topology", saved, {**topology._asdict(), "world_size": me.world_size}, fix)
    if texts[me.rank] is None if continues else None in texts:
        held = [rank for rank, text in enumerate(texts) if text is not None]
        fix = "Without a process group, a state only holds its own rank. Pass the list of all ranks' states."
        raise state.refusal("the rank", held, me.rank if continues else "a new topology", fix)


def starting_point(node: Node, progress: Progress, topology: Topology, me: RankInfo) -> RankProgress:
    """Where a rank stands before its next step. On the same topology, nothing is cut."""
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
    """A rank's workers. If the dataset holds part of the split itself, the topology is only the rest of it."""
    rank, workers = me.rank % topology.world_size, topology.num_workers
    return [Consumer(rank, topology.world_size, worker, workers, topology.batch_size) for worker in range(workers)]


def _gives_batches(node: Node) -> bool:
    """Whether each of its rows is a batch of records."""
    while node.inputs and (node.maps_each_row or judges_each_row(node) or not node.handles_rows):
        node = node.inputs[0]
    return isinstance(node, MakesBatches) and node.rows_per_batch > 1


class _OwnBatches:
    """A rank's batches, and where it stands after them."""

    def __init__(self, node: Node, task: Task, workers: Workers, start: RankProgress) -> None:
        self._node, self._task, self._workers = node, task, workers
        self._running: Generator[Delivery, None, None] | None = None
        self._begin_at(start)

    def move_to(self, progress: RankProgress) -> None:
        self.close()
        self._task = self._task._replace(is_rest=True)
        self._begin_at(progress)

    def _begin_at(self, progress: RankProgress) -> None:
        self.progress, self.left_out = progress, 0
        self._exhausted = not any(progress.positions)

    def close(self) -> None:
        if self._running:
            self._running.close()
        self._running = None

    def next(self, *, step: int, may_move: bool) -> Delivery | None:
        if self._exhausted:
            return None
        if self._running is None:
            task = self._task._replace(positions=self.progress.positions, turn=self.progress.turn)
            self._running = self._workers.run(self._node, task)
        for delivery in self._running:
            report, positions = delivery.report, list(self.progress.positions)
            before, positions[report.worker] = positions[report.worker], report.position
            turn = self.progress.turn if report.final else (report.worker + 1) % len(positions)
            self.progress = self.progress._replace(positions=tuple(positions), turn=turn)
            if report.unrepeatable:
                self.progress = self.progress._replace(rows_must_stay=True)
            if not report.final:
                if may_move and self._is_good_to_pad_from(step, report.rows):
                    self.progress = self.progress._replace(pads_from=dump_position(before))
                return delivery
            self.left_out += report.rows
        self._running, self._exhausted = None, True
        return None

    def _is_good_to_pad_from(self, step: int, rows: int) -> bool:
        """Best is a worker's second batch: many rows follow, and none that a filter drops in bulk comes first."""
        topology = self._task.topology
        return not self.progress.pads_from or (step <= topology.num_workers and rows == topology.batch_size)

    def next_padding(self) -> Delivery:
        if self._running is None:
            task = self._task._replace(padding=self.progress.padded, pads_from=self.progress.pads_from)
            self._running = self._workers.run(self._node, task)
        self.progress = self.progress._replace(padded=self.progress.padded + 1)
        return next(self._running)


class AgreedPass:
    def __init__(
        self, workload: Workload, task: Task, barrier: Barrier, workers: Workers, once: Once, evaluating: bool
    ) -> None:
        # A repeated row counts twice in a metric, so an evaluation pads as late and as little as it can.
        self._evaluating = evaluating
        task = task._replace(padding_size=1 if evaluating and not task.topology.drop_last else task.topology.batch_size)
        self._workload, self._task, self._barrier = workload, task, barrier
        self._workers, self._once = workers, once
        self._me = workload.whole_split

    def run(self, progress: Progress) -> Pass:
        own: _OwnBatches | None = None
        try:
            start = starting_point(self._workload.node, progress, self._task.topology, self._me)
            task = self._task._replace(is_rest=bool(progress.history))
            own = _OwnBatches(self._workload.node, task, self._workers, start)
            with reading(progress.epoch, progress.details.shuffled_for) as context:
                return (yield from self._steps(context, own, progress))
        except Exception as error:
            # The message may hold anything, and this rank prints it anyway.
            self._barrier.leave("failed", type(error).__name__)
            raise
        except BaseException:
            self._barrier.leave("left")
            raise
        finally:
            if own:
                own.close()

    def _steps(self, context: Context, own: _OwnBatches, progress: Progress) -> Pass:
        topology, remainder, barrier = self._task.topology, self._workload.remainder, self._barrier
        step = progress.steps_taken
        obstacle = why_rows_stay(self._workload.node, progress)
        last_steps: deque[Progress] = deque(maxlen=2)
        while True:
            delivery, report, verdict, progress = self._agree(context, own, progress, step, not obstacle)
            if verdict.outcome == "failed":
                raise JobError(
                    f"Rank {verdict.rank} failed with {verdict.cause} while loading a batch. Its own log has the cause."
                )
            if verdict.outcome == "left":
                barrier.leave("left")
                warn(
                    f"Rank {verdict.rank} left the loop after {step} steps, so this rank stops too. "
                    "The epoch is not complete."
                )
                return None
            if verdict.exhausted and obstacle and verdict.exhausted < barrier.present:
                self._mention_stuck(obstacle)
            if verdict.outcome == "end":
                self._keep_positions(last_steps)
                barrier.leave("finished")
                self._log_ending(progress, verdict)
                return progress.ended()
            if remainder == "keep" and delivery is None:
                self._keep_positions(last_steps)
                barrier.leave("exhausted")
                warn(
                    f'Rank {self._me.rank} ends first, after {step} steps: remainder="keep" leaves ranks uneven.'
                    + (f" drop_last has left out {own.left_out} of its rows." if own.left_out else "")
                )
                return progress.ended()
            details = progress.details
            if remainder == "keep":
                barrier.go_on_without(verdict.exhausted)
            elif verdict.exhausted:
                details = details._replace(repeated=details.repeated + verdict.exhausted * self._task.padding_size)
            given = delivery or own.next_padding()
            before, done = progress.on(topology)
            history = (*before, Stage(topology, done + 1))
            progress = Progress(progress.epoch, False, history, details, partial(barrier.ranks_at, report))
            step += 1
            last_steps.append(progress)
            yield LoaderStep(progress, given.batch, BatchRows(given.report.rows, report.rows))

    def _keep_positions(self, steps: Iterable[Progress]) -> None:
        """A framework that fetches ahead may still save these steps once the pass has ended, and its keys are gone."""
        if copies_positions(self._me):
            for progress in steps:
                with suppress(JobError):  # a replica may be far behind
                    progress.ranks()

    def _agree(
        self, context: Context, own: _OwnBatches, progress: Progress, step: int, may_move: bool
    ) -> tuple[Delivery | None, StepReport, Verdict, Progress]:
        """Meet until no more rows change hands. A rank that has a batch for this step keeps it meanwhile."""
        delivery: Delivery | None = None
        rounds: list[int] = []

        def decide(exhausted: int, reports: Callable[[], Mapping[int, StepReport]]) -> Decision:
            if not exhausted:
                return _ALL_HAVE_A_BATCH
            referee = Referee(
                node=self._workload.node,
                context=context,
                topology=self._task.topology,
                remainder=self._workload.remainder,
                may_move=may_move,
                present=self._barrier.present,
                rows_to_spare=0
                if self._evaluating
                else PADDING_TOLERATED * progress.rows_delivered - progress.details.repeated,
                earlier_rounds=rounds,
            )
            return referee.decide(exhausted, reports)

        while True:
            delivery = delivery or own.next(step=step, may_move=may_move)
            if delivery:
                report = StepReport(step, own.progress, delivery.report.rows, own.left_out)
            else:  # if the step is taken all the same, it is with padding
                report = StepReport(step, own.progress._replace(padded=own.progress.padded + 1), 0, own.left_out)
            verdict, moved = self._barrier.exchange(report, decide)
            if moved is None:
                return delivery, report, verdict, progress
            rounds.append(verdict.exhausted)
            own.move_to(moved)
            if self._workload.channel:  # among one rank's workers, it concerns no other rank's state
                details = progress.details._replace(redistributions=progress.details.redistributions + 1)
                progress = replace(progress, details=details)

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
            causes = f'remainder="{self._workload.remainder}"' + (" and drop_last" * self._task.topology.drop_last)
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
