"""A loader without the framework: which epoch comes next, how far it has come, and its saved state."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Protocol

from hf_shardsafe.checkpoint.description import copied, describe
from hf_shardsafe.checkpoint.progress import Details, Progress
from hf_shardsafe.checkpoint.restoring import Resumer, restore
from hf_shardsafe.checkpoint.state import State
from hf_shardsafe.distributed.job import UNSPLIT
from hf_shardsafe.errors import Once, ShardSafeError, warn
from hf_shardsafe.loading.agreed import AgreedSteps, check_can_continue, describe_start, starting_point
from hf_shardsafe.loading.barrier import Barrier, LoneBarrier, StepBarrier, copies_positions
from hf_shardsafe.loading.bookmarks import Bookmark
from hf_shardsafe.loading.planned import NO_STEP, BatchRows, PassOptions, PinnedPlannedSteps, PlannedSteps, Steps
from hf_shardsafe.loading.task import Order, Setting, Workers
from hf_shardsafe.loading.workload import Channel, Workload
from hf_shardsafe.plan.schedule import Topology

logger = logging.getLogger("hf_shardsafe")
#: With `num_streams`, a shuffle cuts its blocks as for a job of such ranks that has a worker for each stream.
_WORKERS_OF_A_USUAL_RANK = 8


class Assignment(Protocol):
    """Gives the rank's workload, which changes when a process group starts."""

    @property
    def latest(self) -> Workload:
        """The workload as it was last worked out. Getting it never waits for another rank."""

    @property
    def own_seeds(self) -> list[int]:
        """The shuffle seeds that this rank was given, before the ranks agreed on common ones."""

    def current(self, *, common_seeds: bool = False) -> Workload:
        """The workload for the present process group. With `common_seeds`, it waits for rank 0's seeds."""

    def prepared(self) -> Workload:
        """The workload with its shards counted, so that each worker need not count them."""

    def use_seeds(self, seeds: list[int]) -> None: ...


@dataclass(frozen=True)
class LoaderOptions:
    """The loader's arguments. `num_workers` is 1 if the main process reads, and `batch_size` 1 for single rows."""

    num_workers: int
    batch_size: int
    drop_last: bool
    global_order: bool
    num_streams: int | None = None
    allow_missing: bool = False


@dataclass
class _ReplayWatch:
    """Warns of a training loop that reads the same first batches again and again.

    A peek at one batch, or a short check before a whole pass, is no reason to warn.
    """

    _start: object = None
    _steps: int = 0
    _times: int = 0
    _once: Once = field(default_factory=Once)

    def beginning(self, start: object, *, endless: bool) -> None:
        """Note that a pass begins. `start` is any value that is equal for passes that give the same batches."""
        if start != self._start:
            self._start, self._steps, self._times = start, 0, 0
        elif endless and self._steps > 1:
            self._warn()

    def left_early(self, steps: int) -> None:
        if steps:
            self._times = self._times + 1 if steps == self._steps else 1
            self._steps = steps
            if self._times >= (2 if steps > 1 else 3):
                self._warn()

    def finished(self) -> None:
        self._start = None

    def _warn(self) -> None:
        self._once.warn(
            "replay",
            f"This loop stops after {self._steps} step(s), and each new pass starts with the same batches again. To "
            f"train on new records in every epoch, pass steps_per_epoch={self._steps} to hf_shardsafe.DataLoader.",
        )


def _streams_per_rank(streams: int, workload: Workload) -> int:
    if workload.built_in != UNSPLIT:
        raise ShardSafeError(
            "With num_streams, the loader must split the dataset itself, but a step such as take() or batch() comes "
            "after split_dataset_by_node. Give the loader the whole dataset."
        )
    if streams % (world_size := workload.split.world_size):
        sizes = ", ".join(str(size) for size in range(1, streams + 1) if streams % size == 0)
        raise ShardSafeError(
            f"num_streams={streams} cannot be divided among {world_size} ranks. It suits the world sizes {sizes}. "
            "A resume with another num_streams, or with none, still gives each record once."
        )
    return streams // world_size


def _bookmark(progress: Progress) -> Bookmark:
    return Bookmark(progress, progress.epoch + progress.finished, progress.has_begun and not progress.finished)


class Epochs:
    """Runs one pass after another, and knows where the latest stands.

    A pass starts at the beginning of its epoch, or at a loaded position. The epoch advances when a pass ends.
    """

    def __init__(self, assignment: Assignment, workers: Workers, options: LoaderOptions, epoch: int) -> None:
        self._assignment, self._workers, self.options = assignment, workers, options
        self.progress = Progress(epoch)
        self._loaded: Progress | None = None
        self.is_set_by_user = False
        self.latest_rows = BatchRows()
        #: After a step: the `first_rank` of the next pass, if that is to fill the step up. Else 0.
        self.next_first_rank = 0
        self._once, self._replays = Once(), _ReplayWatch()
        self._channel: Channel | None = None
        self._passes = 0
        self._old_barriers: deque[StepBarrier] = deque()
        if options.global_order and not assignment.latest.is_planned:
            raise ShardSafeError(
                "global_order needs a known length: index the shards, and leave out filter() and stock datasets. "
                "Or pass num_streams= in its place, which gives the same batches on any cluster for any pipeline."
            )
        self._topology(self._for_epoch(assignment.latest, self.progress))  # an unsuitable num_streams raises at once

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_channel": None, "_old_barriers": deque()}

    def _order(self, workload: Workload) -> Order:
        return "agreed" if not workload.is_planned else "global" if self.options.global_order else "planned"

    def _topology(self, workload: Workload) -> Topology:
        """With `num_streams`, its workers are the streams of one rank."""
        options, world_size = self.options, workload.split.world_size
        workers = _streams_per_rank(options.num_streams, workload) if options.num_streams else options.num_workers
        return Topology(world_size, workers, options.batch_size, workload.remainder, options.drop_last)

    def _as_begun(self, workload: Workload, progress: Progress) -> Progress:
        """The progress with the details of a pass that this loader begins there."""
        details, streams = progress.details, self.options.num_streams or 0
        if progress.is_fresh and not self.options.global_order:
            ranks = max(2, streams // _WORKERS_OF_A_USUAL_RANK) if streams else workload.split.world_size
            details = Details(shuffled_for=ranks)
        return replace(progress, details=details._replace(streams=streams))

    def _for_epoch(self, workload: Workload, progress: Progress) -> Workload:
        if course := progress.details.course:
            return workload.of(course.node)
        return workload if workload.is_planned else workload.with_split_lifted

    def steps(self) -> int | None:
        """The steps of a whole epoch. None where they are agreed at run time."""
        return self._steps_after(Progress())

    def steps_left(self) -> int | None:
        """The steps of the next pass, which are fewer after a resume."""
        return self._steps_after(self.next_start())

    def _steps_after(self, progress: Progress) -> int | None:
        if not self._for_epoch(self._assignment.latest, progress).is_planned:
            return None
        workload = self._for_epoch(self._assignment.prepared(), progress)
        return self._planned(workload, self._as_begun(workload, progress), PassOptions()).steps_left

    # Which epoch.

    @property
    def epoch(self) -> int:
        return self.next_start().epoch

    def next_start(self) -> Progress:
        if self.progress.finished and not self.is_set_by_user:
            return Progress(self.progress.epoch + 1)
        return self._loaded or Progress(self.progress.epoch)

    def set_epoch(self, epoch: int) -> None:
        self.is_set_by_user = True
        if self._loaded and self._loaded.epoch > epoch:
            warn(f"The loaded state is for epoch {self._loaded.epoch}, but set_epoch({epoch}) was called: not used.")
        if epoch != self.progress.epoch:
            self.start_over(int(epoch))

    @property
    def goes_on(self) -> bool:
        """Whether a framework's next epoch should continue the data where its last one stopped."""
        return self._assignment.latest.node.is_endless and not self.is_set_by_user

    def begin_epoch(self, epoch: int) -> None:
        """Follow a framework to its next epoch, even if the pass has not ended. An epoch that the user set stays."""
        if self.goes_on:
            self.continue_from(self.progress)
        elif not self.is_set_by_user:
            self.start_over(epoch)

    def start_over(self, epoch: int) -> None:
        self.progress, self._loaded = Progress(epoch), None

    @property
    def is_resuming(self) -> bool:
        return self._loaded is not None

    def continue_from(self, progress: Progress) -> None:
        """Make the next pass start at `progress`, and not where the last one did."""
        self.progress = progress
        self._loaded = None if progress.finished else progress

    # Saving.

    def bookmark(self) -> Bookmark:
        """The position after the batches that were handed out."""
        return _bookmark(self.progress)

    def opening(self) -> Bookmark:
        """The position that the next pass starts from."""
        return _bookmark(self.next_start())

    def go_back_to(self, bookmark: Bookmark) -> None:
        """Forget the batches since `bookmark`, which a framework fetched and did not use."""
        self.progress = bookmark.progress

    def keep_positions(self, progress: Progress) -> None:
        """Copy the ranks' positions from the store, which only holds those of the last few steps."""
        if copies_positions(self._assignment.latest.whole_split):
            progress.ranks()

    def state_dict(self, progress: Progress) -> State:
        workload = self._for_epoch(self._assignment.latest, progress)
        course = progress.details.course
        described = copied(course.description) if course else describe(workload.settled, "loader")
        return {**described, "order": self._order(workload), **progress.stored()}

    def load_state_dict(self, saved: object) -> None:
        self._assignment.current(common_seeds=True)
        workload = self._assignment.prepared()
        run = Resumer(
            written=workload.written,
            settled=workload.settle,
            own_seeds=self._assignment.own_seeds,
            order_of=lambda node: self._order(workload.of(node)),
            begin=starting_point,
            allow_missing=self.options.allow_missing,
        )
        progress, seeds, report = restore(saved, run)
        if not (running := self._for_epoch(workload, progress)).is_planned:
            start = self._as_begun(running, progress)
            check_can_continue(running.node, start, self._topology(running), running.whole_split)
        if report and not workload.whole_split.rank:
            logger.warning("%s", report)
        if seeds is not None:
            self._assignment.use_seeds(seeds)
        self.progress = self._loaded = progress

    # A pass.

    def batches(
        self, *, notice_replays: bool = True, evaluating: bool = False, first_rank: int | None = None
    ) -> Generator[object, None, None]:
        """One pass. A `first_rank` says that it is one of many without a break, as `PassOptions` describes."""
        self._assignment.current(common_seeds=True)
        self.progress = start = self.next_start()
        self._loaded = start if start is self._loaded and not start.finished else None
        if start.finished:
            return
        workload = self._for_epoch(self._assignment.prepared(), start)
        order = start.epoch if workload.node.shuffles() else None
        replays = self._replays if notice_replays else _ReplayWatch()
        replays.beginning((order, start.history, workload.split), endless=workload.node.is_endless)
        may_follow = bool(self.options.num_streams) and (workload.is_planned or workload.channel is not None)
        options = PassOptions(evaluating, first_rank is not None and may_follow, first_rank or 0)
        try:
            yield from self._run(self._steps(workload, self._as_begun(workload, start), options), replays)
        finally:
            self._workers.rest()

    def _run(self, steps: Steps, replays: _ReplayWatch) -> Generator[object, None, None]:
        """The loop of a pass."""
        taken = 0
        try:
            while step := steps.take():
                self._record(steps.progress)
                self.next_first_rank, taken = steps.next_first_rank, taken + 1
                self.latest_rows = self.latest_rows if step is NO_STEP else step.rows
                yield step.batch
        except BaseException as error:
            steps.close(error)
            if isinstance(error, GeneratorExit) and not self.progress.finished:
                replays.left_early(taken)
            raise
        steps.close(None)
        if steps.progress.finished:
            self._record(steps.progress)

    def _record(self, progress: Progress) -> None:
        self.progress = progress
        if progress.finished:
            self._loaded = None
            self._replays.finished()

    def _setting(self, workload: Workload, start: Progress) -> Setting:
        topology = self._topology(workload)
        return Setting(start.epoch, start.details.shuffled_for, workload.split.rank, topology, self.options.num_workers)

    def _planned(self, workload: Workload, start: Progress, options: PassOptions) -> PlannedSteps | PinnedPlannedSteps:
        setting = self._setting(workload, start)
        if self.options.num_streams:
            return PinnedPlannedSteps(workload.node, setting, start, self._workers, options)
        return PlannedSteps(workload.node, setting, self._order(workload), start, self._workers)

    def _steps(self, workload: Workload, start: Progress, options: PassOptions) -> Steps:
        setting = self._setting(workload, start)
        if setting.processes > (streams := setting.topology.num_workers):
            self._once.warn(
                "idle",
                f"num_streams={self.options.num_streams} leaves each rank {streams} stream(s), so only that many of "
                f"its {setting.processes} workers read.",
            )
        if not workload.is_planned:
            barrier = self._barrier(workload, start)
            return AgreedSteps(workload, setting, start, self._workers, barrier, self._once, options)
        steps = self._planned(workload, start, options)
        steps.mention_remainder(self._once)
        return steps

    def _barrier(self, workload: Workload, start: Progress) -> Barrier:
        if workload.channel is None:
            if workload.whole_split.world_size > 1 and workload.remainder != "keep" and not workload.node.is_endless:
                self._once.warn(
                    "alone",
                    "The dataset's length is not known ahead and there is no process group to agree through. Each rank "
                    "gives just its own rows, so they may take different numbers of steps, and a collective may hang."
                    + (
                        " Once a stream runs out, the batches depend on the world size."
                        if start.details.streams
                        else ""
                    ),
                )
            return LoneBarrier(workload.whole_split)
        if workload.channel is not self._channel:
            self._channel, self._passes = workload.channel, 0
            self._old_barriers.clear()
        self._passes += 1
        where = describe_start(start, self._topology(workload), workload.whole_split)
        barrier = StepBarrier(workload.channel, workload.whole_split, self._passes, where)
        self._old_barriers.append(barrier)
        if len(self._old_barriers) > 3:  # not even a replica is still in that pass
            oldest = self._old_barriers.popleft()
            if not workload.whole_split.rank:
                oldest.erase_if_left_behind()
        return barrier
