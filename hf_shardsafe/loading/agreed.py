"""A pass whose steps the ranks agree on at run time, since no plan can know how many batches each has."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from hf_shardsafe.checkpoint import state
from hf_shardsafe.checkpoint.progress import Details, Progress, RankProgress, streams_in_turn
from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.errors import JobError, Once, warn
from hf_shardsafe.loading.barrier import Barrier, Decision, StepReport, Verdict, copies_positions
from hf_shardsafe.loading.own_batches import OwnBatches
from hf_shardsafe.loading.planned import NO_STEP, BatchRows, PassOptions, Step
from hf_shardsafe.loading.rebalancing import PADDING_TOLERATED, PinnedReferee, Referee, Reports
from hf_shardsafe.loading.task import Delivery, Setting, Workers
from hf_shardsafe.loading.workload import Workload
from hf_shardsafe.pipeline.batch import MakesBatches
from hf_shardsafe.pipeline.filter import judges_each_row
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import reads_stock_stream, sources_of
from hf_shardsafe.pipeline.streaming import Consumer, damaged_state
from hf_shardsafe.plan.schedule import Topology
from hf_shardsafe.reader.context import Context, reading
from hf_shardsafe.storage.session import Session

logger = logging.getLogger("hf_shardsafe")

_ALL_HAVE_A_BATCH = Decision(Verdict())
_TURNS_GIVEN_UP = (
    "A step gives other rows when it is run again, so num_streams cannot keep the batches the same on every cluster. "
    "For the rest of this epoch, rows stay with their ranks."
)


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
    if streams := progress.details.streams:
        return f"{where}, with num_streams={streams} and batches of {topology.batch_size}"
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
    keeps_streams = progress.details.streams == len(texts) * progress.history[-1].topology.num_workers
    if not continues and not keeps_streams and (obstacle := node.tied_to_topology()):
        saved = {**progress.history[-1].topology._asdict(), "world_size": len(texts)}
        fix = f"After {obstacle}, only the same topology can continue an epoch."
        raise state.refusal("the topology", saved, {**topology._asdict(), "world_size": me.world_size}, fix)
    if texts[me.rank] is None if continues else None in texts:
        held = [rank for rank, text in enumerate(texts) if text is not None]
        fix = "Without a process group, a state only holds its own rank. Pass the list of all ranks' states."
        raise state.refusal("the rank", held, me.rank if continues else "a new topology", fix)


def starting_point(
    node: Node, progress: Progress, topology: Topology, me: RankInfo, first_rank: int = 0
) -> RankProgress:
    """A rank's positions before its next step: its first shares, its saved ones, or a new part of what is unread.

    With `num_streams`, the streams are dealt to the ranks in the order of their turns, from `first_rank` on.
    """
    check_can_continue(node, progress, topology, me)
    texts, pinned = [text or "" for text in progress.ranks()], progress.details.streams
    if progress.history and _continues(progress, topology, me):
        return RankProgress.load(texts[me.rank])
    streams = me.world_size * topology.num_workers
    mine = range((me.rank - first_rank) % me.world_size, streams, me.world_size)
    with reading(progress.epoch, progress.details.shuffled_for) as context:
        if not progress.history:
            of_one_rank = [Consumer(0, 1, stream, streams, topology.batch_size) for stream in mine]
            consumers = of_one_rank if pinned else first_consumers(topology, me)
            return RankProgress(tuple(node.streamer.start(context, consumer) for consumer in consumers))
        saved = dict(enumerate(map(RankProgress.load, texts)))
        positions = [position for one in saved.values() for position in one.positions]
        if pinned:
            positions = [saved[rank].positions[stream] for rank, stream in streams_in_turn(saved)]
        if len(positions) != pinned:
            positions = node.streamer.divide(context, positions, streams)
        return RankProgress(tuple(positions[stream] for stream in mine))


def first_consumers(topology: Topology, me: RankInfo) -> list[Consumer]:
    """A rank's workers as consumers. Of a split that the dataset holds itself, `topology` knows nothing."""
    rank, workers = me.rank % topology.world_size, topology.num_workers
    return [Consumer(rank, topology.world_size, worker, workers, topology.batch_size) for worker in range(workers)]


def _gives_batches(node: Node) -> bool:
    """Whether each of its rows is a batch of records."""
    while node.inputs and (node.maps_each_row or judges_each_row(node) or not node.handles_rows):
        node = node.inputs[0]
    return isinstance(node, MakesBatches) and node.rows_per_batch > 1


class _Offer(NamedTuple):
    """What a rank brings to a round. `delivery` is its batch, if any. The report may hold a short one back."""

    report: StepReport
    delivery: Delivery | None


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
        options: PassOptions,
    ) -> None:
        self._workload, self._topology, self.progress = workload, setting.topology, start
        self._barrier, self._once, self._me = barrier, once, workload.whole_split
        self._options, self._first_rank, self.next_first_rank = options, options.first_rank, 0
        self._padding_size = options.padding_size(setting.topology)
        self._context = Context(Session(), (start.epoch,), ranks=setting.shuffled_for, visit=(start.epoch,))
        self._obstacle = workload.node.tied_to_topology()
        must_keep_up = workload.channel is not None or start.details.streams > 1
        self._own = OwnBatches(workload.node, setting, workers, must_keep_up=must_keep_up)
        self._has_begun = False
        self._last_steps: deque[Progress] = deque(maxlen=2)

    def take(self) -> Step | None:
        if self.progress.finished:
            return None
        if not self._has_begun:  # only now, so that `close` tells the others if it fails
            start = starting_point(self._workload.node, self.progress, self._topology, self._me, self._first_rank)
            self._own.begin_at(start, is_rest=not self.progress.is_fresh)
            self._has_begun = True
        (report, delivery), verdict, details = self._agree()
        if self._stops(verdict, report.step, delivery, details):
            return None
        is_filled_later = verdict.outcome == "last" and self._options.is_followed
        if is_filled_later:
            self.next_first_rank = verdict.rank % self._me.world_size
        elif self._workload.remainder == "keep":
            self._barrier.go_on_without(verdict.exhausted if verdict.outcome == "step" else 0)
        else:
            details = details._replace(repeated=details.repeated + verdict.exhausted * self._padding_size)
        stepped = replace(self.progress.stepped(self._topology), details=details)
        if verdict.outcome == "last":
            self._finish("finished", stepped, verdict)
        else:
            self.progress = replace(stepped, ranks=partial(self._barrier.ranks_at, report))
            self._last_steps.append(self.progress)
        sits_out, self._first_rank = self._me.rank < self._first_rank, 0
        if delivery:
            return Step(delivery.batch, BatchRows(delivery.report.rows, delivery.report.rows))
        if sits_out or is_filled_later:
            return NO_STEP
        padding = self._own.next_padding(self._padding_size)
        return Step(padding.batch, BatchRows(padding.report.rows, 0))

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and not self.progress.finished:
            self._barrier.leave("failed", type(error).__name__)  # the message may hold anything
        elif error and not self.progress.finished:
            self._barrier.leave("left")
        self._own.close()
        self._context.session.close()

    def _offer(self, step: int) -> _Offer:
        own = self._own
        if self.progress.details.streams and own.progress.rows_must_stay:
            self._once.warn("turns", _TURNS_GIVEN_UP)
        elif self.progress.details.streams:
            stream = own.progress.turn
            report = StepReport(step, own.progress, 0, stream=stream, before=own.progress.positions[stream])
            if (delivery := own.next_of(stream)) is None:
                return _Offer(report, None)
            rows, report = delivery.report.rows, report._replace(progress=own.after(delivery, step))
            if delivery.report.final:
                return _Offer(report._replace(left_out=rows), None)
            is_short = rows < self._topology.batch_size and not self._obstacle
            return _Offer(report._replace(left_out=rows) if is_short else report._replace(rows=rows), delivery)
        if delivery := own.next_of_any(step):
            return _Offer(StepReport(step, own.after(delivery, step), delivery.report.rows, own.left_out), delivery)
        # If the step is taken all the same, it is with padding.
        return _Offer(StepReport(step, own.progress._replace(padded=own.progress.padded + 1), 0, own.left_out), None)

    def _agree(self) -> tuple[_Offer, Verdict, Details]:
        """Meet until no more rows change hands. A rank whose batch for this step is settled keeps it meanwhile."""
        own, step, details = self._own, self.progress.steps_taken, self.progress.details
        is_settled, delivery, rows = self._me.rank < self._first_rank, None, self._topology.batch_size
        earlier: list[Verdict] = []
        while True:
            if is_settled:
                report = StepReport(step, own.progress, rows, own.left_out)
            else:
                report, delivery = self._offer(step)
            verdict, moved = self._barrier.exchange(report, partial(self._decide, earlier))
            stands = report.stream is None or verdict.outcome == "step" or self._me.rank < verdict.rank
            if delivery and stands and not is_settled:
                own.accept(delivery, step)
                is_settled, rows = True, delivery.report.rows
            if moved is None:
                return _Offer(report, delivery if is_settled else None), verdict, details
            earlier.append(verdict)
            if moved.rows_must_stay:  # the streams give up their turns, and the other rule starts afresh
                earlier.clear()
            own.move_to(moved)
            if self._workload.channel:  # among one rank's workers, it concerns no other rank's state
                details = details._replace(redistributions=details.redistributions + 1)

    def _decide(self, earlier: list[Verdict], exhausted: int, reports: Callable[[], Reports]) -> Decision:
        if not exhausted:
            return _ALL_HAVE_A_BATCH
        spare = PADDING_TOLERATED * self.progress.rows_delivered - self.progress.details.repeated
        spare = 0 if self._options.evaluating else spare
        facts = self._workload.node, self._context, self._topology, not self._obstacle, self._barrier.present
        if self.progress.details.streams:
            referee: Referee = PinnedReferee(*facts, spare, earlier, self._first_rank, self._options.is_followed)
        else:
            referee = Referee(*facts, spare, earlier)
        return referee.decide(exhausted, reports)

    def _stops(self, verdict: Verdict, step: int, delivery: Delivery | None, details: Details) -> bool:
        """Whether the pass ends before this step, for this rank. If so, it signs off."""
        if verdict.outcome == "failed":
            raise JobError(
                f"Rank {verdict.rank} failed with {verdict.cause} while loading a batch. Its own log has the cause."
            )
        if verdict.outcome == "left":
            self._barrier.leave("left")
            warn(
                f"Rank {verdict.rank} left the loop after {step} steps, so this rank stops too. "
                "The epoch is not complete."
            )
            return True
        if self._obstacle and not details.streams and 0 < verdict.exhausted < self._barrier.present:
            self._mention_stuck(self._obstacle)
        if verdict.outcome == "end":
            self._finish("finished", replace(self.progress, details=details), verdict)
        elif self._workload.remainder == "keep" and delivery is None:
            left_out = self._own.left_out
            self._finish(
                "finished" if verdict.outcome == "last" else "exhausted", replace(self.progress, details=details)
            )
            warn(
                f'Rank {self._me.rank} ends first, after {step} steps: remainder="keep" leaves ranks uneven.'
                + (f" drop_last has left out {left_out} of its rows." if left_out else "")
            )
        return self.progress.finished

    def _finish(self, how: Literal["finished", "exhausted"], last: Progress, verdict: Verdict | None = None) -> None:
        if last.details.streams and not self._own.progress.rows_must_stay:
            self._own.let_workers_finish()
        # A framework that fetches ahead may still save the last steps once their keys have left the store.
        if copies_positions(self._me):
            for progress in self._last_steps:
                with suppress(JobError):  # a replica may be far behind
                    progress.ranks()
        self._barrier.leave(how)
        self.progress = last.ended()
        if verdict:
            self._log_ending(last, verdict)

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
        if reads_stock_stream(self._workload.written):
            level, what = logging.WARNING, "the shards of the stock dataset that were open were, from their start,"
        elif any(source.is_compressed for source in sources_of(self._workload.node)):
            level, what = logging.WARNING, "the compressed shards that were open were, from their last restart point,"
        else:
            level, what = logging.INFO, "the buffers of the streams that gave or took rows were"
        logger.log(level, message, progress.epoch, progress.details.redistributions, what)
