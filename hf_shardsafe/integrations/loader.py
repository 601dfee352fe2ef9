"""`hf_shardsafe.DataLoader`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any
from weakref import ref

try:
    from torch.utils import data
except ImportError as error:
    raise ImportError("hf_shardsafe.DataLoader needs PyTorch. Install the package with its [torch] extra.") from error

from hf_shardsafe.distributed import job
from hf_shardsafe.errors import Once, ShardSafeError, warn
from hf_shardsafe.hf.dataset.spec import UNSPLIT, checked_split
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.integrations.agreement import agreed_pass
from hf_shardsafe.integrations.assignment import RankAssignment
from hf_shardsafe.integrations.hooks import callers
from hf_shardsafe.integrations.workers import Item, Task, WorkerDataset
from hf_shardsafe.loading import state
from hf_shardsafe.loading.progress import FIELDS, Progress
from hf_shardsafe.plan.schedule import EpochPlan, GlobalPlan, Schedule, Topology
from hf_shardsafe.storage.session import Session

_PASSED_ON = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
)


def _unchanged(item: Any) -> Any:
    return item


@dataclass(frozen=True)
class _Single:
    convert: Callable[[Any], Any]

    def __call__(self, rows: list[Any]) -> Any:
        return self.convert(rows[0])


class DataLoader(data.DataLoader[Any]):
    """A torch DataLoader that gives each rank its share of the records, and all ranks the same number of steps.

    The rank comes from `rank` and `world_size`, else from `group`, else from the process group or the
    environment. Processes that name the same rank get the same batches. With `global_order`, each step's
    batches together hold the same records for any world size and worker count, at the cost of random reads.

    An iteration starts at the beginning of its epoch, or at the position given to `load_state_dict`.
    The epoch advances once its last batch has been handed out, unless `set_epoch` has been called.
    """

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        global_order: bool = False,
        **torch_options: Any,
    ) -> None:
        self._spec = spec_of(dataset, "hf_shardsafe.DataLoader")
        if (rank is None) != (world_size is None) or (rank is not None and group is not None):
            raise ShardSafeError("Pass both rank and world_size, or group, or none of them.")
        if not torch_options.get("in_order", True):
            raise ShardSafeError("in_order=False would make the position unknowable. Leave it out.")
        if not args and self._spec.batch_size:
            torch_options.setdefault("batch_size", self._spec.batch_size)
        super().__init__(dataset, *args, **torch_options)
        self._explicit = None if rank is None or world_size is None else checked_split(rank, world_size)
        self._group, self._global_order = group, global_order
        self._progress = self._previous = Progress(dataset.epoch)
        self._dataset_epoch = dataset.epoch
        self._loaded: Progress | None = None
        self._epoch_is_manual = False
        self._passes = 0
        self._once = Once()
        self._running: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self._persistent: data.DataLoader[Any] | None = None
        self._seated: tuple[object, RankAssignment] | None = None
        self._seeds_settled = False
        if dataset.has_loaded_state:
            raise ShardSafeError(
                "This loader does not use a dataset's own state. Save and load the loader's state_dict()."
            )
        if global_order and not self._planned:
            raise ShardSafeError("global_order needs a known length: index the shards, and leave out filter().")
        self._seat()

    def _seat(self, *, settle_seeds: bool = False) -> RankAssignment:
        """Taken again if the process group has started since, as it does under Lightning and Trainer."""
        circumstances = job.live(), job.board() is None
        if self._seated is None or (self._seated[0] != circumstances and not self._passes):
            self._seated, self._seeds_settled = (
                (circumstances, RankAssignment.take(self._spec, self._explicit, self._group)),
                False,
            )
        if settle_seeds and not self._seeds_settled:
            self._seated, self._seeds_settled = (circumstances, self._seated[1].with_common_seeds()), True
        return self._seated[1]

    @property
    def _planned(self) -> bool:
        spec = self._spec
        return spec.line is not None and (spec.built_in == UNSPLIT or spec.remainder != "keep")

    def _topology(self) -> Topology:
        spec = self._seat().spec
        return Topology(spec.split[1], self.num_workers or 1, self.batch_size or 1, spec.remainder, self.drop_last)

    def _total(self) -> int:
        spec = self._seat().spec
        spec.prepare()
        with Session() as session:
            return spec.line.length(session) if spec.line else 0

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank. Raises TypeError where they are agreed at run time."""
        if not self._planned:
            raise TypeError(
                "This loader's steps are agreed at run time, because the dataset's length is not known ahead."
            )
        return Schedule(self._total(), self._topology()).steps(self._seat().spec.split[0])

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration delivers."""
        return self._next_start().epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. A loaded position is kept if it lies in that epoch."""
        self._epoch_is_manual = True
        if self._loaded and self._loaded.epoch > epoch:
            warn(f"The loaded state is for epoch {self._loaded.epoch}, but set_epoch({epoch}) was called: not used.")
        if epoch != self._progress.epoch:
            self._progress, self._loaded = Progress(int(epoch)), None

    def _next_start(self) -> Progress:
        dataset: Any = self.dataset
        if dataset.epoch != self._dataset_epoch:  # the stock habit: dataset.set_epoch(epoch)
            self._dataset_epoch = dataset.epoch
            self.set_epoch(dataset.epoch)
        if self._progress.finished and not self._epoch_is_manual:
            return Progress(self._progress.epoch + 1)
        return self._loaded or Progress(self._progress.epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far: small JSON, the same on every rank. Never communicates."""
        held_back = not self._planned and not self._progress.finished and callers.lightning_is_calling()
        progress = self._previous if held_back and self._previous.epoch == self._progress.epoch else self._progress
        node = self._seated[1].spec.node if self._seated else self._spec.node
        return {**state.describe(node, "loader"), "order": self._order, **progress.stored()}

    @property
    def _order(self) -> str:
        return "global" if self._global_order else "planned" if self._planned else "agreed"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a state, by seeking. Where the length is known, any topology can take over."""
        seat = self._seat(settle_seeds=True)
        node = seat.spec.node
        # A state from before the first batch holds the rank's own seeds.
        unstarted = isinstance(state_dict, dict) and not state_dict.get("history")
        own = unstarted and state_dict.get("seeds") == [shuffle.seed for shuffle in self._spec.node.shuffles()]
        seeds = state.check(state_dict, self._spec.node if own else node, "loader", "order", *FIELDS)
        if state_dict["order"] != self._order:
            raise state.refusal(
                "the order", state_dict["order"], self._order, "Use the same global_order and on_error."
            )
        progress = Progress.restored(state_dict)
        if not self._planned and progress.history and not progress.finished:
            self._check_same_readers(progress)
        if self._seated and not own:
            self._seated = self._seated[0], replace(seat, spec=replace(seat.spec, node=node.reseeded(seeds)))
            self._spec = replace(self._spec, node=self._spec.node.reseeded(seeds))  # for a seat taken later
        self._stop_running()
        self._progress = self._previous = self._loaded = progress

    def _check_same_readers(self, progress: Progress) -> None:
        saved, current = progress.history[-1][0], self._topology()
        rank, world_size = self._seat().spec.whole_split
        fix = "Where the length is not known ahead, only the same topology can continue an epoch."
        if saved != current or len(progress.ranks) != world_size:
            raise state.refusal("the topology", asdict(saved), asdict(current), fix)
        if progress.ranks[rank] is None:
            held = [number for number, one in enumerate(progress.ranks) if one]
            raise state.refusal("the rank", held, rank, "Without a process group, each rank must save its own state.")

    def _stop_running(self) -> None:
        if running := self._running():
            running.close()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._stop_running()
        if self._loaded and self._planned and callers.lightning_is_calling():
            # After a resume on more ranks its count ends the epoch early. The rest opens its next one.
            self._loaded = self._progress
        self._running = ref(running := self._pass())
        return running

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_running": type(None), "_persistent": None, "_seated": None}

    def _pass(self) -> Generator[Any, None, None]:
        seat, topology = self._seat(settle_seeds=True), self._topology()
        self._progress = self._previous = start = self._next_start()
        self._loaded = start if start is self._loaded and not start.finished else None
        if start.finished:
            return
        seat.check()
        seat.spec.prepare()
        self._passes += 1
        task = Task(start.epoch, seat.spec.split[0], topology, None)
        steps = self._planned_steps(seat, task, start) if self._planned else self._agreed_steps(seat, task, start)
        with closing(steps):
            for progress, batch in steps:
                self._record(progress)
                yield batch

    def _record(self, progress: Progress) -> None:
        self._previous, self._progress = self._progress, progress
        if progress.finished:
            self._loaded = None

    def _planned_steps(
        self, seat: RankAssignment, task: Task, progress: Progress
    ) -> Generator[tuple[Progress, Any], None, None]:
        total, topology = self._total(), task.topology
        history, done = progress.on(topology)
        kind = GlobalPlan if self._global_order else EpochPlan
        schedule = kind(total, history, topology).schedule
        seat.spec.log_remainder(schedule.total, *seat.spec.split)
        steps, most = schedule.steps(task.rank), schedule.steps(0)
        if schedule.steps(topology.world_size - 1) != most:
            self._once.warn(
                "keep", f'remainder="keep" cannot give every rank {most} steps here, so some take one fewer.'
            )
        task = replace(task, plan=kind, history=history, done=done, turn=done % topology.num_workers)
        if done < steps:
            with closing(self._run(task, True)) as items:
                for step, (_, _, batch) in enumerate(items, done + 1):
                    yield (progress := progress.stepped(topology, finished=step == most)), batch
        if not progress.finished:
            self._record(replace(progress.stepped(topology) if done <= steps < most else progress, finished=True))

    def _agreed_steps(
        self, seat: RankAssignment, task: Task, progress: Progress
    ) -> Generator[tuple[Progress, Any], None, None]:
        if seat.channel is None and seat.spec.whole_split[1] > 1 and seat.spec.remainder != "keep":
            cause = "The dataset's length is not known ahead and there is no process group to agree through"
            self._once.warn("alone", f"{cause}: ranks may take different numbers of steps.")
        if (yield from agreed_pass(seat, self._run, task, progress, self._passes)):
            self._record(replace(self._progress, finished=True))

    def _run(self, task: Task, may_persist: bool) -> Generator[Item, None, None]:
        spec, persist = self._seat().spec, may_persist and self.persistent_workers
        kept: Any = self._persistent if persist else None
        if kept is None or kept.dataset.seeds != spec.node.shuffles() or not kept.dataset.reuse_for(task):
            collate = self.collate_fn if self.batch_size else _Single(self.collate_fn)
            feed = WorkerDataset(spec.decoded_for(spec.output_format).node, spec.output_format, collate, task)
            options = {name: getattr(self, name) for name in _PASSED_ON}
            kept = data.DataLoader(feed, None, collate_fn=_unchanged, persistent_workers=persist, **options)
            if persist:
                feed.make_reusable()
                self._persistent = kept
        # In the main process the feed is read directly, so that leaving the loop closes its files at once.
        direct = not self.num_workers and not self.pin_memory
        yield from iter(kept.dataset if direct else kept)
