"""Running a rank's tasks on torch's DataLoader workers."""

from __future__ import annotations

import gc
import os
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

from torch.utils import data

from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.distributed import job
from hf_shardsafe.distributed.spawning import with_functions
from hf_shardsafe.integrations.torch.hand_over import HandOver
from hf_shardsafe.loading.stats import LoaderStats, Work, WorkerMeter, counting_sources
from hf_shardsafe.loading.task import Delivery, PlannedTask, Task, Worker, WorkerReport
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Row, dump_position, load_position

_PASSED_ON = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
)
_WITH_QUEUES_KEPT: weakref.WeakSet[object] = weakref.WeakSet()


@dataclass(slots=True)
class _Sealed:
    """Keeps `pin_memory` from walking through a position, and turning its tuples into lists."""

    report: WorkerReport | None
    #: None from a rank's own process, whose meter is read directly.
    work: Work | None = None

    def pin_memory(self) -> _Sealed:
        return self


@dataclass(frozen=True)
class _Single:
    """With `batch_size=None`, torch gives `collate_fn` one row at a time."""

    convert: Callable[[Row], object]

    def __call__(self, rows: list[Row]) -> object:
        return self.convert(rows[0])


@dataclass
class _WorkerInit:
    """A `worker_init_fn` that reaches a spawned worker even if it is a lambda."""

    function: Callable[[int], object]

    def __getstate__(self) -> object:
        return with_functions(self.__dict__)

    def __call__(self, worker: int) -> None:
        self.function(worker)


def _unchanged(item: object) -> object:
    return item


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a worker that was forked from it
        with suppress(OSError):
            os.remove(path)


@cache
def _spare_the_collector(process: int) -> None:
    """Once in each worker. The records in shuffle windows set off full collections, which would walk all of torch."""
    gc.freeze()


def _started(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`, with the queues to its workers kept out of any garbage cycle that the iterator ends up in.

    The collector would close those first, and torch would then wait five seconds for each worker that it cannot reach.
    """
    iterator = iter(loader)
    if iterator not in _WITH_QUEUES_KEPT:
        _WITH_QUEUES_KEPT.add(iterator)
        weakref.finalize(iterator, _unchanged, getattr(iterator, "_index_queues", None))
    return iterator


class WorkerDataset(data.IterableDataset[tuple[_Sealed, object]]):
    """The dataset that torch's workers iterate over. It gives the collated batches of a task.

    Running workers keep their copy of it, so a further task reaches them through a file. An empty file pauses them.
    """

    def __init__(
        self,
        node: Node,
        output_format: OutputFormat,
        collate: Callable[[list[Row]], object],
        task: Task,
        meter: WorkerMeter,
    ):
        self.node, self._collate, self._meter = node, collate, meter
        self.worker = Worker(counting_sources(node), output_format.rows)
        self._task: Task | None = task
        self._owner = os.getpid()
        self._task_file: str | None = None

    def __getstate__(self) -> object:
        return with_functions(self.__dict__)

    def make_reusable(self) -> None:
        descriptor, self._task_file = tempfile.mkstemp(prefix="hf_shardsafe-task-")
        os.close(descriptor)
        weakref.finalize(self, _remove, self._task_file, os.getpid())

    def assign(self, task: Task | None) -> None:
        self._task = task
        if self._task_file:
            draft = Path(f"{self._task_file}.new")
            draft.write_text(dump_position(task) if task else "")
            draft.replace(self._task_file)  # a worker that is still starting may be reading the last one

    def _must_pause(self) -> bool:
        return not (os.path.getsize(self._task_file) if self._task_file else self._task)

    def __iter__(self) -> Generator[tuple[_Sealed, object], None, None]:
        if data.get_worker_info():
            _spare_the_collector(os.getpid())
        task = self._task
        if self._task_file:
            task = cast("Task | None", load_position(Path(self._task_file).read_text() or "null"))
        if task is None:
            return
        is_child = self._owner != os.getpid()
        items = self.worker.read(task, job.worker().id, self._must_pause)
        for report, batch in self._meter.collated(items, self._collate, self.node, task.setting.rank):
            yield _Sealed(report, self._meter.take() if is_child else None), batch


class TorchWorkers:
    """Runs tasks on torch's workers, which last for an epoch, or with `persistent_workers`, for all."""

    def __init__(self, output_format: OutputFormat, stats: LoaderStats) -> None:
        self._output_format, self._stats = output_format, stats
        #: What a further task can use again. There is no torch loader where this process reads by itself.
        self._running: tuple[WorkerDataset, data.DataLoader[Any] | None] | None = None

    def configure(self, loader: data.DataLoader[Any]) -> None:
        """Use the options of `loader` for the workers that are started from now on."""
        self._options = {name: getattr(loader, name) for name in _PASSED_ON}
        if loader.worker_init_fn:
            self._options["worker_init_fn"] = _WorkerInit(loader.worker_init_fn)
        collate: Any = loader.collate_fn
        collate = collate if loader.batch_size else _Single(collate)
        self._collate = HandOver(collate) if loader.num_workers else collate
        self._persistent = loader.persistent_workers

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_running": None}

    def run(self, node: Node, task: Task) -> Generator[Delivery, None, None]:
        with closing(self._items(node, task)) as items:
            for sealed, batch in items:
                if sealed.work:
                    self._stats.add(sealed.work)
                if sealed.report:
                    yield Delivery(sealed.report, batch)

    def _items(self, node: Node, task: Task) -> Generator[tuple[_Sealed, object], None, None]:
        if self._running and self._running[0].node is node:
            dataset, loader = self._running
        else:
            meter = WorkerMeter() if self._options["num_workers"] else self._stats.meter
            dataset, loader = WorkerDataset(node, self._output_format, self._collate, task, meter), None
            # Rebalancing gives the workers new tasks within an epoch.
            reusable = self._persistent or not isinstance(task, PlannedTask)
            if persistent := reusable and bool(self._options["num_workers"]):
                dataset.make_reusable()
            if self._options["num_workers"] or self._options["pin_memory"]:
                options = {**self._options, "persistent_workers": persistent}
                loader = data.DataLoader(dataset, None, collate_fn=_unchanged, **options)
            self._running = (dataset, loader) if reusable else None
        dataset.assign(task)
        # Without a torch loader in between, leaving the loop closes its files at once.
        yield from dataset if loader is None else _started(loader)

    def pause(self) -> None:
        if self._running:
            self._running[0].assign(None)

    def rest(self) -> None:
        if self._running:
            self._running[0].worker.close()
        if not self._persistent:
            self._running = None
