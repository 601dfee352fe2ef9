"""Running a rank's tasks on torch's DataLoader workers."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from torch.utils import data

from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.distributed import job
from hf_shardsafe.distributed.spawning import with_functions
from hf_shardsafe.integrations.hand_over import HandOver
from hf_shardsafe.loading.task import Delivery, PlannedTask, Task, WorkerReport, read_task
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


@dataclass(frozen=True)
class _Sealed:
    """Keeps `pin_memory` from walking through a position, and turning its tuples into lists."""

    report: WorkerReport

    def pin_memory(self) -> _Sealed:
        return self


@dataclass(frozen=True)
class _Single:
    """With `batch_size=None`, torch gives `collate_fn` one row at a time."""

    convert: Callable[[Row], object]

    def __call__(self, rows: list[Row]) -> object:
        return self.convert(rows[0])


def _unchanged(item: object) -> object:
    return item


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a worker that was forked from it
        with suppress(OSError):
            os.remove(path)


def _started(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """Keeps the queues to its workers out of any garbage cycle that the iterator ends up in.

    The collector would close those first, and torch would then wait five seconds for each worker that it cannot reach.
    """
    iterator = iter(loader)
    if iterator not in _WITH_QUEUES_KEPT:
        _WITH_QUEUES_KEPT.add(iterator)
        weakref.finalize(iterator, _unchanged, getattr(iterator, "_index_queues", None))
    return iterator


class WorkerDataset(data.IterableDataset[tuple[_Sealed, object]]):
    """Running workers keep their copy of this, so a further task reaches them through a file."""

    def __init__(self, node: Node, output_format: OutputFormat, collate: Callable[[list[Row]], object], task: Task):
        self.node, self._output_format, self._collate, self._task = node, output_format, collate, task
        self._task_file: str | None = None

    def __getstate__(self) -> object:
        return with_functions(self.__dict__)

    def make_reusable(self) -> None:
        descriptor, self._task_file = tempfile.mkstemp(prefix="hf_shardsafe-task-")
        os.close(descriptor)
        weakref.finalize(self, _remove, self._task_file, os.getpid())

    def assign(self, task: Task) -> None:
        self._task = task
        if self._task_file:
            draft = Path(f"{self._task_file}.new")
            draft.write_text(dump_position(task))
            draft.replace(self._task_file)  # a worker that is still starting may be reading the last one

    def __iter__(self) -> Generator[tuple[_Sealed, object], None, None]:
        task = self._task
        if self._task_file:
            task = cast(Task, load_position(Path(self._task_file).read_text()))
        for report, rows in read_task(self.node, task, job.worker().id, self._output_format.rows):
            yield _Sealed(report), None if report.final else self._collate(rows)


class TorchWorkers:
    """They last for an epoch, or with `persistent_workers`, for all."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._output_format = output_format
        self._running: tuple[WorkerDataset, data.DataLoader[Any]] | None = None

    def configure(self, loader: data.DataLoader[Any]) -> None:
        """Use its options for the workers that are started from now on."""
        self._options = {name: getattr(loader, name) for name in _PASSED_ON}
        collate: Any = loader.collate_fn
        collate = collate if loader.batch_size else _Single(collate)
        self._collate = HandOver(collate) if loader.num_workers else collate
        self._persistent = loader.persistent_workers

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_running": None}

    def run(self, node: Node, task: Task) -> Generator[Delivery, None, None]:
        with closing(self._items(node, task)) as items:
            for sealed, batch in items:
                yield Delivery(sealed.report, batch)

    def _items(self, node: Node, task: Task) -> Generator[tuple[_Sealed, object], None, None]:
        if self._running and self._running[0].node is node:
            dataset, loader = self._running
            dataset.assign(task)
            yield from _started(loader)
            return
        dataset = WorkerDataset(node, self._output_format, self._collate, task)
        if not self._options["num_workers"] and not self._options["pin_memory"]:
            yield from dataset  # directly, so that leaving the loop closes its files at once
            return
        # Rebalancing gives the workers new tasks within an epoch.
        reusable = bool(self._options["num_workers"]) and (self._persistent or not isinstance(task, PlannedTask))
        loader = data.DataLoader(dataset, None, collate_fn=_unchanged, persistent_workers=reusable, **self._options)
        if reusable:
            dataset.make_reusable()
            dataset.assign(task)
            self._running = dataset, loader
        yield from _started(loader)

    def rest(self) -> None:
        if not self._persistent:
            self._running = None
