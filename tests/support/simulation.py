"""A job of many ranks and workers in one process: a thread for each rank, and a dict for the store.

It runs the real epochs, barrier and rebalancing, at a speed that property tests can afford. tests/loading/test_job.py
has the same in real processes.
"""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest

from hf_shardsafe.distributed.store import JobStore
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.loading.epochs import Epochs, LoaderOptions
from hf_shardsafe.loading.fixed_epochs import FixedEpochs
from hf_shardsafe.loading.task import Delivery, PaddingTask, Worker
from hf_shardsafe.loading.workload import Channel
from support.shards import flat, through_json


class DictStore:
    def __init__(self):
        self.values, self.bytes_read = {}, 0
        self._changed = threading.Condition()

    def set(self, key, value):
        with self._changed:
            self.values[key] = value
            self._changed.notify_all()

    def get(self, key):
        with self._changed:
            self.bytes_read += len(self.values[key])
            return self.values[key]

    def multi_get(self, keys):
        return list(map(self.get, keys))

    def add(self, key, amount):
        with self._changed:
            self.set(key, b"%d" % (int(self.values.get(key, 0)) + amount))
            return int(self.get(key))

    def compare_set(self, key, expected, desired):
        with self._changed:
            if self.values.get(key, b"") == expected.encode():
                self.set(key, desired.encode())
            return self.get(key)

    def check(self, keys):
        return all(key in self.values for key in keys)

    def wait(self, keys, timeout):
        with self._changed:
            if not self._changed.wait_for(lambda: self.check(keys), timeout.total_seconds()):
                raise RuntimeError("timed out")

    def delete_key(self, key):
        return self.values.pop(key, None) is not None


class Padding(list):
    """A batch that a rank repeats, in a pass whose steps are agreed."""


class WorkersInTurn:
    """A batch is the list of its rows' numbers. As in torch, each of several workers is two items ahead."""

    def __init__(self):
        self._workers, self._is_paused = {}, False

    def run(self, node, task):
        self._is_paused, count = False, task.setting.processes
        workers = [self._workers.setdefault((node, process), Worker(node, iter)) for process in range(count)]
        running = [worker.read(task, process, lambda: self._is_paused) for process, worker in enumerate(workers)]
        queues = deque((items, deque(islice(items, 2 * (count > 1)))) for items in running)
        while queues:
            items, ahead = queues[0]
            ahead.extend(islice(items, 1))
            if not ahead:
                queues.popleft()
                continue
            queues.rotate(-1)
            if item := ahead.popleft():
                report, rows = item
                batch = flat(_numbers(row["cls"]) for row in rows)
                yield Delivery(report, Padding(batch) if isinstance(task, PaddingTask) else batch)

    def pause(self):
        self._is_paused = True

    def rest(self):
        while self._workers:
            self._workers.popitem()[1].close()


def _numbers(value):
    return flat(map(_numbers, value)) if isinstance(value, list) else [value]


class FixedAssignment:
    def __init__(self, spec, channel):
        spec.prepare()
        self.latest = spec.workload(channel)
        self.own_seeds = spec.node.seeds()

    def current(self, common_seeds=False):
        return self.latest

    prepared = current

    def use_seeds(self, seeds):
        self.latest = replace(self.latest, written=self.latest.written.with_seeds(seeds))


@dataclass
class Run:
    """For each rank: its batches, and its state afterwards."""

    batches: list = field(default_factory=list)
    states: list = field(default_factory=list)
    store: DictStore = field(default_factory=DictStore)

    @property
    def rows(self):
        return flat(flat(self.batches))

    @property
    def rows_without_padding(self):
        return flat(batch for batch in flat(self.batches) if not isinstance(batch, Padding))

    @property
    def sequence(self):
        """The batches that are not padding, step by step in the order of the ranks."""
        in_order = flat(zip_longest(*self.batches))
        return [batch for batch in in_order if batch is not None and not isinstance(batch, Padding)]

    @property
    def steps(self):
        return [len(batches) for batches in self.batches]


def simulate(
    dataset,
    ranks,
    workers=1,
    batch_size=4,
    state=None,
    steps=None,
    *,
    group=True,
    drop_last=False,
    epoch=0,
    num_streams=None,
    steps_per_epoch=None,
    most_steps=5000,
    **options,
):
    """`dataset` may be a function of the rank, for one that is split already. `steps` may be a list, for each rank."""
    run, before_leaving = Run(), threading.Barrier(ranks)

    def rank_main(rank):
        spec = spec_of(dataset(rank), "") if callable(dataset) else spec_of(dataset, "").split_again(rank, ranks)
        channel = Channel(JobStore(run.store, "job", True), 10, ranks, lambda: None) if group and ranks > 1 else None
        chosen = LoaderOptions(
            workers, batch_size, drop_last, **{"global_order": False, **options}, num_streams=num_streams
        )
        spec = spec.alike_on_any_cluster() if num_streams else spec
        epochs = Epochs(FixedAssignment(spec, channel), WorkersInTurn(), chosen, epoch)
        outer = FixedEpochs(epochs, steps_per_epoch, epoch) if steps_per_epoch else epochs
        if state:
            outer.load_state_dict(state)
        running = outer.batches(notice_replays=True, evaluating=False)
        limit = steps[rank] if isinstance(steps, list) else steps
        taken = list(islice(running, most_steps if limit is None else limit))
        assert len(taken) < most_steps
        if not isinstance(steps, list):
            before_leaving.wait(20)
        running.close()
        return taken, through_json(epochs.state_dict(outer.bookmark().progress))

    def guarded(rank):
        try:
            return rank_main(rank)
        except BaseException:
            before_leaving.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(guarded, rank) for rank in range(ranks)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:  # the cause, and not what it did to the other ranks
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError) + ("Rank" in str(error)))
    run.batches, run.states = map(list, zip(*(future.result() for future in futures), strict=True))
    return run
